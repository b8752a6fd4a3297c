//! Spends 60%, 30% and 10% of its CPU time in three functions: a known answer for a profiler.
//!
//!     cargo build --release --example split
//!     stalltop -- target/release/examples/split [SECONDS_OF_CPU_TIME]

use std::hint::black_box;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A round is long beside a sample of the ptrace sampler, and fits no whole number of them.
const ROUND: Duration = Duration::from_millis(173);

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// Goes by the thread's CPU clock, so the split holds however busy the machine is.
#[inline(always)]
fn burn(time: Duration) -> u64 {
    let (end, mut state) = (cpu_time() + time, 1_u64);
    while cpu_time() < end {
        let mut step = 0;
        while step < 200_000 {
            state = black_box((state ^ state >> 29 ^ step).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            step += 1;
        }
    }
    state
}

#[inline(never)]
fn sixty() -> u64 {
    burn(ROUND.mul_f64(0.6))
}

#[inline(never)]
fn thirty() -> u64 {
    burn(ROUND.mul_f64(0.3))
}

#[inline(never)]
fn ten() -> u64 {
    burn(ROUND.mul_f64(0.1))
}

fn main() {
    let seconds = std::env::args().nth(1).map_or(Ok(f64::INFINITY), |seconds| seconds.parse());
    let seconds = seconds.expect("the argument is a number of seconds");
    println!("splitting CPU time 60/30/10");
    while cpu_time().as_secs_f64() < seconds {
        black_box([sixty(), thirty(), ten()]);
    }
}
