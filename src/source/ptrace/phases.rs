//! Spreads the pauses of a thread evenly over the time between two clock ticks.
//!
//! A random delay is not enough for work that is in step with the ticks. On a busy machine a tracer gets its CPU at a
//! tick, or when other such work sleeps, and so would find the thread in the same place far too often.

use std::time::Duration;

use crate::sys::clock;
use crate::sys::random::random_part;

/// The time between two ticks is divided into one slot for each bit of [`Phases::used`].
const SLOTS: u32 = u32::BITS;
/// A request takes about this long to reach a tracer.
const LEAD: Duration = Duration::from_micros(200);
/// A tracer that wakes later than this has had to wait for a CPU. The kernel's timer slack alone is 50 µs.
const MAX_LATENESS: Duration = Duration::from_micros(130);
/// A tracer that is late tries again a tick later, this many times in all.
const MAX_TRIES: usize = 4;

/// How far `time` is into a period of `tick`.
fn phase_of(time: Duration, tick: Duration) -> Duration {
    Duration::from_nanos((time.as_nanos() % tick.as_nanos().max(1)) as u64)
}

/// Each slot is used once before any is used again, however many tries that takes.
#[derive(Default)]
pub struct Phases {
    used: u32,
    chosen: u32,
}

impl Phases {
    /// The phase for the next pause.
    pub fn choose(&mut self) -> Duration {
        let slot = clock::tick() / SLOTS;
        let earliest = phase_of(clock::monotonic() + LEAD, clock::tick()).div_duration_f64(slot).ceil();
        slot * self.choose_from(earliest as u32) + random_part(slot)
    }

    /// The first unused slot from `earliest` on, so that the tracer has the least time to wait.
    fn choose_from(&mut self, earliest: u32) -> u32 {
        self.chosen = (earliest + self.used.rotate_right(earliest).trailing_ones()) % SLOTS;
        self.chosen
    }

    /// The tracer has looked at the thread at the phase that was chosen last.
    pub fn mark_used(&mut self) {
        self.used |= 1 << self.chosen;
        if self.used == u32::MAX {
            self.used = 0;
        }
    }
}

/// Sleeps until `phase` comes. Returns whether this thread has woken in time.
pub fn sleep_until(phase: Duration) -> bool {
    let tick = clock::tick();
    (0..MAX_TRIES).any(|_| {
        let start = clock::monotonic();
        let wait = phase_of(phase + tick - phase_of(start, tick), tick);
        std::thread::sleep(wait);
        clock::monotonic() <= start + wait + MAX_LATENESS
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_is_used_equally_often_whenever_the_tracer_is_ready_and_however_often_it_is_late() {
        let mut phases = Phases::default();
        let mut counts = [0; SLOTS as usize];
        let mut round = 0;
        while counts.iter().sum::<u32>() < 3 * SLOTS {
            round += 1;
            let slot = phases.choose_from([5, 6, SLOTS][round % 3]);
            if slot > 8 || round % 7 == 0 {
                phases.mark_used();
                counts[slot as usize] += 1;
            }
        }
        assert_eq!(counts, [3; SLOTS as usize]);
    }
}
