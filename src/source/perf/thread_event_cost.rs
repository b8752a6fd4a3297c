//! What events on threads cost the target and what they miss, and whether shared events would do better.
//!
//! A thread has an event for each CPU and stream. The kernel walks all of them at each of the thread's context
//! switches, even the disabled ones, and copies them for each thread that it starts. A thread that ends within its
//! first period is never sampled.

use rustc_hash::FxHashSet;

use crate::model::{Event, EventKind, Nanos, Observation, Stat, Tid, Weight};

/// What each of a thread's events adds to a context switch, and to starting a thread.
const SWITCH_COST: Nanos = Nanos(13);
const BIRTH_COST: Nanos = Nanos(2200);
/// Shared events cost about as much as this many events on each thread.
const FREE_EVENTS: usize = 12;
/// What a sample costs the process that it interrupts.
const SAMPLE_COST: Nanos = Nanos(20_000);

/// Threads that end without a sample matter from this many in a window, and this many in a second.
const LEAST_MISSED_THREADS: u64 = 16;
const LEAST_MISSED_RATE: f64 = 50.0;
/// To see those, other processes are sampled too if they use no more cores than this.
const MAX_OTHER_CORES: f64 = 4.0;

/// Whether each thread has so many events that they slow it down.
pub fn are_costly(events_per_thread: usize) -> bool {
    events_per_thread > FREE_EVENTS
}

/// What has happened to the threads that have events, over some time.
#[derive(Clone, Copy, Default)]
pub struct ThreadActivity {
    pub births: u64,
    pub switches: u64,
    /// The threads that began and ended without a sample.
    pub missed_threads: u64,
    pub sampled: Nanos,
}

impl ThreadActivity {
    pub fn cost(&self, events_per_thread: usize) -> Nanos {
        let events = events_per_thread.saturating_sub(FREE_EVENTS) as u64;
        Nanos(events * (self.births * BIRTH_COST.0 + self.switches * SWITCH_COST.0))
    }

    pub fn add(&mut self, other: &Self) {
        self.births += other.births;
        self.switches += other.switches;
        self.missed_threads += other.missed_threads;
        self.sampled += other.sampled;
    }
}

/// Counts a [`ThreadActivity`] from raw events.
#[derive(Default)]
pub struct ActivityMeter {
    activity: ThreadActivity,
    unsampled_newborns: FxHashSet<Tid>,
}

impl ActivityMeter {
    /// `has_events` tells the threads that have any.
    pub fn observe(&mut self, event: &Event, has_events: impl Fn(Tid) -> bool) {
        match event.kind {
            EventKind::Fork { tid, .. } => {
                self.activity.births += 1;
                self.unsampled_newborns.insert(tid);
            }
            EventKind::Sample(ref sample) => {
                if let Weight::Time(time) = sample.weight {
                    self.activity.sampled += time;
                    self.unsampled_newborns.remove(&sample.tid);
                }
            }
            EventKind::Exit { tid } => {
                self.activity.missed_threads += u64::from(self.unsampled_newborns.remove(&tid))
            }
            EventKind::Observed(Observation::Used { tid, ref usage, .. }) if has_events(tid) => {
                self.activity.switches += usage[Stat::Switches];
            }
            _ => {}
        }
    }

    pub fn take(&mut self) -> ThreadActivity {
        std::mem::take(&mut self.activity)
    }
}

/// How events on threads have done over a window of time.
pub struct Assessment {
    pub activity: ThreadActivity,
    pub length: Nanos,
    pub events_per_thread: usize,
    pub frequency: u32,
    /// The overhead budget, as a part of one core.
    pub budget: f64,
    /// Busy threads have had to go without events.
    pub lacks_descriptors: bool,
}

impl Assessment {
    fn cost_in_cores(&self) -> f64 {
        self.activity.cost(self.events_per_thread).seconds() / self.length.seconds()
    }

    fn misses_threads(&self) -> bool {
        let missed = self.activity.missed_threads;
        self.lacks_descriptors
            || (missed >= LEAST_MISSED_THREADS && missed as f64 / self.length.seconds() >= LEAST_MISSED_RATE)
    }

    /// Whether shared events could be better at all.
    pub fn is_poor(&self) -> bool {
        self.misses_threads() || self.cost_in_cores() > self.budget / 4.0
    }

    /// Whether they are better, in a scope whose processes use `scope_cores` together with the target's.
    pub fn favours_sharing(&self, scope_cores: f64) -> bool {
        let other_cores = (scope_cores - self.activity.sampled.seconds() / self.length.seconds()).max(0.0);
        let cost_to_others = other_cores * f64::from(self.frequency) * SAMPLE_COST.seconds();
        self.is_poor()
            && (cost_to_others < self.cost_in_cores()
                || (self.misses_threads() && other_cores <= MAX_OTHER_CORES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A second of a target that keeps one core busy, with three streams.
    fn second(cpus: usize, births: u64, switches: u64, missed_threads: u64) -> Assessment {
        Assessment {
            activity: ThreadActivity { births, switches, missed_threads, sampled: Nanos::SECOND },
            length: Nanos::SECOND,
            events_per_thread: 3 * cpus,
            frequency: 999,
            budget: 0.02,
            lacks_descriptors: false,
        }
    }

    #[test]
    fn a_small_machine_keeps_its_thread_events_unless_they_miss_threads() {
        assert!(!second(4, 40, 500_000, 40).is_poor());
        assert!(second(2, 1200, 2400, 1100).favours_sharing(2.0));
    }

    #[test]
    fn a_large_machine_shares_events_unless_its_other_processes_would_pay_more() {
        assert!(!second(192, 0, 100, 0).is_poor());
        let switching = second(192, 0, 20_000, 0);
        assert_eq!(switching.activity.cost(switching.events_per_thread), Nanos(146_640_000));
        assert!(switching.favours_sharing(1.0) && switching.favours_sharing(8.0));
        assert!(!switching.favours_sharing(100.0));
        assert!(second(192, 2000, 4000, 2000).favours_sharing(100.0));
        assert!(!second(192, 60, 120, 60).favours_sharing(100.0));
    }
}
