//! Turns cycles into time, at the clock rate that the target's counters show.

use crate::model::Nanos;

/// How much CPU time the average looks back over.
const MEMORY: f64 = 2e9;
/// How much CPU time the first guess counts for.
const FIRST_GUESS: f64 = 1e8;

#[derive(Default)]
pub struct Pace {
    cycles: f64,
    nanos: f64,
}

impl Pace {
    pub fn new(cycles_per_second: u64) -> Self {
        Self { cycles: cycles_per_second as f64 * FIRST_GUESS / 1e9, nanos: FIRST_GUESS }
    }

    pub fn observe(&mut self, cycles: u64, time: Nanos) {
        let fade = (MEMORY / self.nanos).min(1.0);
        self.cycles = self.cycles * fade + cycles as f64;
        self.nanos = self.nanos * fade + time.0 as f64;
    }

    pub fn time_of(&self, cycles: u64) -> Nanos {
        Nanos((cycles as f64 * self.nanos / self.cycles) as u64)
    }
}
