//! Measures what one sample costs the thread that it interrupts. That is mostly the timer's interrupt, which takes a
//! microsecond or two on hardware, and up to 30 on a VM.

use std::io;
use std::time::Instant;

use super::streams::with_user_stack;
use crate::model::Nanos;
use crate::source::pmu::EventCode;

const SAMPLES: usize = 15;
/// The measurement takes [`SAMPLES`] times this much CPU time.
const PERIOD: Nanos = Nanos(250_000);
/// Reading the clock takes less than this.
const LEAST_GAP: Nanos = Nanos(500);

/// The typical length of the interruptions that the samples made. Other interrupts make `gaps` too, but fewer.
fn typical(mut gaps: Vec<Nanos>) -> Nanos {
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    gaps.get(SAMPLES / 2).copied().unwrap_or(LEAST_GAP)
}

/// Samples the calling thread while it reads the clock in a loop. Each sample shows as a gap between two readings.
pub fn measure(has_kernel_stacks: bool) -> io::Result<Nanos> {
    let mut builder = EventCode::CPU_CLOCK.builder();
    with_user_stack(&mut builder, has_kernel_stacks).exclude_kernel(!has_kernel_stacks);
    let _event = builder.sample_period(PERIOD.0).enabled(true).build()?;
    let mut gaps = Vec::new();
    let mut time_run = Nanos::ZERO;
    let mut previous = Instant::now();
    while time_run.0 < PERIOD.0 * SAMPLES as u64 {
        let now = Instant::now();
        let gap = Nanos::from(now - previous);
        previous = now;
        if gap >= PERIOD {
            // Something else had the CPU, and no sample was due meanwhile.
            time_run += Nanos(PERIOD.0 / 10);
            continue;
        }
        time_run += gap;
        if gap >= LEAST_GAP {
            gaps.push(gap);
        }
    }
    Ok(typical(gaps))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_interrupts_do_not_count_whether_they_are_shorter_or_longer() {
        let gaps = [[Nanos(900)].repeat(40), [Nanos(20_000)].repeat(SAMPLES), [Nanos(90_000)].repeat(3)];
        assert_eq!(typical(gaps.concat()), Nanos(20_000));
        assert_eq!(typical(vec![Nanos(90_000)]), LEAST_GAP);
    }
}
