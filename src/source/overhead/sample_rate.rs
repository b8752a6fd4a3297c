//! Chooses the sampling rate that fits the budget. Two costs limit it: the share of its time that the target
//! loses to sampling, and stalltop's own CPU time for the samples of all threads together.

use std::collections::VecDeque;

use super::slowdown::{SlowdownModel, TargetActivity};
use crate::model::Nanos;
use crate::source::Context;

/// The assumed cost of a sample to stalltop. `cargo bench --bench peers` measures it.
const OWN_SAMPLE_COST: Nanos = Nanos(5000);
/// How long a sample is assumed to interrupt the target, until that has been measured.
const ASSUMED_INTERRUPTION: Nanos = Nanos(10_000);
/// For the target's sake, the rate is divided by one of these. Below the last, too few samples would be left, and
/// what still costs the target is mostly independent of the rate.
const DIVISORS: [u32; 9] = [1, 2, 3, 4, 6, 8, 10, 14, 20];
/// The part of the budget that samples may take. The rest is for the records of context switches.
pub const SAMPLING_SHARE: f64 = 0.75;
/// The full rate lasts for this many samples or this long, so that the first flame and short runs have all of it.
const SAMPLES_AT_FULL_RATE: u64 = 3000;
const TIME_AT_FULL_RATE: Nanos = Nanos::millis(15_000);
/// On a VM, an interrupt can cost three times as much in one hour as in the next. So it is measured this often, and
/// the median of the last few counts.
const MEASURING_PERIOD: Nanos = Nanos::millis(30_000);
const MEASUREMENTS_KEPT: usize = 3;
const MIN_FREQUENCY: u32 = 10;
/// A change needs new perf events for every thread, so the rate goes up again only after this many polls in a row
/// with room to spare.
const CALM_POLLS: u32 = 6;
const ROOM_TO_SPARE: f64 = 1.25;

pub struct SampleRateLimiter {
    /// As a part of one core.
    budget: f64,
    frequency: u32,
    /// This is 1 if the rate is never to change.
    max_divisor: u32,
    /// The requested frequency is divided by this.
    pub rate_divisor: u32,
    has_given_up: bool,
    samples: u64,
    model: SlowdownModel,
    /// The last measurements of how long a sample interrupts a thread, and when the next is due.
    interruptions: VecDeque<Nanos>,
    measure_at: Nanos,
    checked_at: Nanos,
    calm_polls: u32,
}

impl SampleRateLimiter {
    /// `budget` is in percent of a core, and from 100 on has no limit. A frequency that the user has chosen is kept.
    pub fn new(budget: f64, frequency: u32, is_chosen: bool, tick: Nanos, time: Nanos) -> Self {
        let is_kept = is_chosen || budget >= 100.0;
        Self {
            budget: budget / 100.0,
            frequency,
            max_divisor: if is_kept { 1 } else { 1 << (frequency / MIN_FREQUENCY).max(1).ilog2() },
            rate_divisor: 1,
            has_given_up: false,
            samples: 0,
            model: SlowdownModel::new(tick),
            interruptions: VecDeque::new(),
            measure_at: time + TIME_AT_FULL_RATE,
            checked_at: time,
            calm_polls: 0,
        }
    }

    /// Whether the start is over, so that the budget bounds the target's slowdown.
    fn is_settled(&self) -> bool {
        !self.interruptions.is_empty()
    }

    /// Calls `measure` if it is time to. That gives the length of the interruption that a sample makes.
    pub fn measure_if_due(&mut self, time: Nanos, measure: impl FnOnce() -> Option<Nanos>) {
        let is_due = time >= self.measure_at || !self.is_settled() && self.samples >= SAMPLES_AT_FULL_RATE;
        if !is_due || self.max_divisor == 1 {
            return;
        }
        self.measure_at = time + MEASURING_PERIOD;
        self.interruptions.push_front(measure().unwrap_or(ASSUMED_INTERRUPTION));
        self.interruptions.truncate(MEASUREMENTS_KEPT);
    }

    fn interruption(&self) -> Nanos {
        let mut sorted = Vec::from(self.interruptions.clone());
        sorted.sort_unstable();
        sorted.get(sorted.len() / 2).copied().unwrap_or(ASSUMED_INTERRUPTION)
    }

    fn frequency_at(&self, divisor: u32) -> f64 {
        f64::from(self.frequency) / f64::from(divisor)
    }

    /// The part of a core that sampling costs the target at the current rate.
    pub fn cost_to_target(&self) -> f64 {
        self.model.cost(self.frequency_at(self.rate_divisor), self.interruption())
    }

    /// The cores that the target has used lately, once the start is over.
    pub fn settled_cores(&self) -> Option<f64> {
        self.is_settled().then(|| self.model.cores())
    }

    /// The divisor that keeps the target's slowdown within the budget, or else comes nearest to that without losing
    /// sight of brief threads. Everything counts `margin` times.
    fn divisor_for_target(&self, margin: f64) -> u32 {
        let interruption = self.interruption();
        let mut chosen = 1;
        for divisor in DIVISORS.into_iter().filter(|_| self.is_settled()) {
            let frequency = self.frequency_at(divisor);
            if self.model.would_miss_time(frequency * margin) {
                break;
            }
            chosen = divisor;
            if self.model.slowdown(frequency, interruption) * margin <= self.budget * SAMPLING_SHARE {
                break;
            }
        }
        chosen
    }

    /// The divisor to use from now on, given the `activity` since the last call. Without `spares_target`, only
    /// stalltop's own cost counts.
    pub fn advise(&mut self, activity: TargetActivity, spares_target: bool, time: Nanos) -> u32 {
        let seconds = (time - std::mem::replace(&mut self.checked_at, time)).seconds().max(0.1);
        self.samples += activity.samples;
        self.model.observe(activity, seconds);
        if self.has_given_up {
            return self.rate_divisor;
        }
        let samples_at_full_rate = activity.samples as f64 / seconds * f64::from(self.rate_divisor);
        let own_cost = samples_at_full_rate * OWN_SAMPLE_COST.seconds();
        let divisor_with = |margin: f64| {
            // The number of busy threads changes all the time, so its steps are large.
            let for_own = (own_cost * margin / self.budget).ceil().min(self.max_divisor.into()) as u32;
            let for_target = if spares_target { self.divisor_for_target(margin) } else { 1 };
            for_own.next_power_of_two().max(for_target).min(self.max_divisor)
        };
        let needed = divisor_with(1.0);
        let generous = divisor_with(ROOM_TO_SPARE);
        self.calm_polls = if generous < self.rate_divisor { self.calm_polls + 1 } else { 0 };
        if self.calm_polls >= CALM_POLLS { generous } else { needed.max(self.rate_divisor) }
    }

    /// Keeps the current rate for good. Replacing the perf events has failed, and would fail again.
    pub fn give_up(&mut self) {
        self.has_given_up = true;
    }
}

/// Lowers a sampling rate to `limit`, and tells the user so. `limit_name` says where the limit comes from.
pub fn clamp_frequency(wanted: u32, limit: u32, limit_name: &str, context: &mut Context) -> u32 {
    if wanted > limit {
        context.notice(format!("sampling at {limit} Hz instead of {wanted}: that is {limit_name}"));
    }
    wanted.min(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frequency after each half second, in which so many threads are busy, and an interrupt takes so many µs.
    fn frequencies(budget: f64, is_chosen: bool, polls: impl IntoIterator<Item = (f64, u64)>) -> Vec<u32> {
        frequencies_of(budget, is_chosen, TargetActivity::default(), polls)
    }

    /// The same, for a target that also has this activity in each half second.
    fn frequencies_of(
        budget: f64,
        is_chosen: bool,
        other: TargetActivity,
        polls: impl IntoIterator<Item = (f64, u64)>,
    ) -> Vec<u32> {
        let mut limiter = SampleRateLimiter::new(budget, 999, is_chosen, Nanos::millis(4), Nanos::ZERO);
        let poll = |(poll, (busy, micros)): (u64, (f64, u64))| {
            let time = Nanos::millis(500 * poll);
            limiter.measure_if_due(time, || Some(Nanos(micros * 1000)));
            let activity = TargetActivity {
                samples: (busy * 500.0) as u64 / u64::from(limiter.rate_divisor),
                cpu: Nanos::millis((busy * 500.0) as u64),
                ..other
            };
            limiter.rate_divisor = limiter.advise(activity, true, time);
            999 / limiter.rate_divisor
        };
        (1..).zip(polls).map(poll).collect()
    }

    fn last_frequency(other: TargetActivity) -> u32 {
        *frequencies_of(2.0, false, other, [(0.8, 15); 60]).last().unwrap()
    }

    /// Each frequency in turn, with the number of polls that it lasted.
    fn steps(frequencies: &[u32]) -> Vec<(u32, usize)> {
        frequencies.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect()
    }

    #[test]
    fn the_rate_falls_at_once_for_many_busy_threads_and_comes_back_once_it_is_calm() {
        let busy = [4, 5, 128, 1, 1, 128, 1, 1, 1, 1, 1, 1].map(|threads| (f64::from(threads), 1));
        assert_eq!(steps(&frequencies(2.0, false, busy)), [(999, 1), (499, 1), (31, 9), (999, 1)]);
        assert_eq!(frequencies(0.01, false, [(5000.0, 1)]), [15]);
    }

    #[test]
    fn the_rate_settles_at_what_a_sample_costs_here() {
        let settled = |busy, micros| steps(&frequencies(2.0, false, [(busy, micros); 40]));
        assert_eq!(settled(1.0, 2), [(999, 40)]);
        assert_eq!(settled(1.0, 25), [(999, 6), (333, 34)]);
        assert_eq!(settled(0.2, 45), [(999, 29), (249, 11)]);
        assert_eq!(settled(0.05, 45), [(999, 40)]);
    }

    #[test]
    fn a_server_that_often_sleeps_gets_a_lower_rate_but_not_below_49_hz() {
        let last = |switches| last_frequency(TargetActivity { switches, ..TargetActivity::default() });
        assert_eq!([0, 800, 4000, 40_000].map(last), [499, 333, 99, 49]);
    }

    #[test]
    fn the_rate_stays_high_enough_for_brief_threads_and_for_many_timers() {
        let last = |(births, timers)| {
            last_frequency(TargetActivity { switches: 40_000, births, timers, ..TargetActivity::default() })
        };
        assert_eq!([(1, 8), (10, 8), (200, 8), (0, 1000)].map(last), [49, 333, 999, 499]);
    }

    #[test]
    fn the_rate_follows_a_lasting_change_of_that_cost_but_not_one_measurement() {
        let minutes = |micros: [u64; 7]| micros.into_iter().flat_map(|micros| [(1.0, micros); 60]);
        let rates = |micros| {
            Vec::from_iter(steps(&frequencies(2.0, false, minutes(micros))).iter().map(|step| step.0))
        };
        assert_eq!(rates([25, 25, 90, 25, 25, 2, 25]), [999, 333]);
        assert_eq!(rates([25, 25, 45, 45, 2, 2, 2]), [999, 333, 166, 999]);
    }

    #[test]
    fn a_chosen_frequency_is_kept_and_so_is_any_without_a_budget() {
        for (budget, is_chosen) in [(2.0, true), (100.0, false)] {
            assert_eq!(steps(&frequencies(budget, is_chosen, [(5000.0, 30); 40])), [(999, 40)]);
        }
    }
}
