//! A token bucket that decides when to pause something that costs the target time at each context switch: switch
//! records and wake-ups, or hardware counters.

use super::sample_rate::SAMPLING_SHARE;
use super::slowdown::LEAST_CORES;
use crate::model::Nanos;

/// Paused tracing resumes once it has saved the budget of this many seconds, so that most intervals
/// have a traced period.
const RESUME_SECONDS: f64 = 0.5;

/// Credit is counted in seconds of the target's time.
pub struct TokenBucket {
    /// The share of a core that tracing may take.
    budget: f64,
    /// The assumed cost of one record, in seconds.
    cost: f64,
    /// How many seconds' budget may be spent at once.
    horizon: f64,
    credit: f64,
    /// The part of [`Self::set_other_cost`] that has not been paid yet.
    other_cost: f64,
    /// The part of the budget that is earned, by [`Self::set_busy_cores`].
    earned_share: f64,
    charged_at: Nanos,
    pub is_paused: bool,
    pub has_paused: bool,
    /// While this is set, the bucket is paused whatever its credit.
    pub is_forced_to_pause: bool,
}

impl TokenBucket {
    /// `budget` is in percent of a core. From 100 on, the bucket never pauses.
    pub fn new(budget: f64, cost: Nanos, horizon: Nanos, time: Nanos) -> Self {
        let cost = if budget < 100.0 { cost.seconds() } else { 0.0 };
        let horizon = horizon.seconds().max(RESUME_SECONDS);
        let budget = budget / 100.0;
        Self {
            budget,
            cost,
            horizon,
            credit: budget * horizon,
            other_cost: 0.0,
            earned_share: 1.0,
            charged_at: time,
            is_paused: false,
            has_paused: false,
            is_forced_to_pause: false,
        }
    }

    /// Whether most of the savings are spent, so that this bucket competes with the tracers for the budget.
    pub fn is_short(&self) -> bool {
        self.is_paused || self.credit < self.budget * self.horizon / 2.0
    }

    /// Sets a cost of something else, such as sampling, that this bucket pays too. Until the next call, that may
    /// take up to 75% of what it earns.
    pub fn set_other_cost(&mut self, cost: Nanos) {
        self.other_cost = cost.seconds();
    }

    /// Shrinks the budget for a target that uses less than one core, so that it bounds the target's slowdown.
    pub fn set_busy_cores(&mut self, cores: f64) {
        self.earned_share = cores.clamp(LEAST_CORES, 1.0);
    }

    /// Charges for `records`, and says whether `is_paused` has changed.
    pub fn charge(&mut self, records: u64, sharers: usize, time: Nanos) -> bool {
        let rate = self.budget * self.earned_share / sharers.max(1) as f64;
        let earned = (time - std::mem::replace(&mut self.charged_at, time)).seconds() * rate;
        let paid = self.other_cost.min(earned * SAMPLING_SHARE);
        self.other_cost -= paid;
        self.credit =
            (self.credit + earned - paid - records as f64 * self.cost).min(self.budget * self.horizon);
        let is_paused = self.credit < if self.is_paused { rate * RESUME_SECONDS } else { 0.0 };
        self.has_paused |= is_paused;
        let is_paused = is_paused || self.is_forced_to_pause;
        std::mem::replace(&mut self.is_paused, is_paused) != is_paused
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 100 s that is traced, with so many records and microseconds of other cost in each millisecond.
    /// A record costs 1 µs.
    fn duty(budget: f64, records: u64, other_cost: u64) -> f64 {
        let mut bucket = TokenBucket::new(budget, Nanos(1000), Nanos::ZERO, Nanos::ZERO);
        let is_on = |&millis: &u64| {
            bucket.set_other_cost(Nanos(other_cost * 1000));
            bucket.charge(if bucket.is_paused { 0 } else { records }, 1, Nanos::millis(millis));
            !bucket.is_paused
        };
        (0..100_000).filter(is_on).count() as f64 / 100_000.0
    }

    #[test]
    fn tracing_runs_for_as_much_of_the_time_as_the_budget_pays_for() {
        assert_eq!((duty(2.0, 19, 0), duty(100.0, 5000, 5000)), (1.0, 1.0));
        for (other_cost, share) in [(0, 0.05), (4, 0.04), (900, 0.0125)] {
            let duty = duty(2.0, 400, other_cost);
            assert!((duty - share).abs() < 0.002, "{duty} with {other_cost}");
        }
    }
}
