//! Tells threads that run at the same time from threads that take turns, at any sampling rate.
//!
//! Context switch records show when each thread ran. They pause for a target that switches often, and the ptrace
//! sampler has none. There, threads must have run together if their CPU time exceeds what one CPU could give them.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::model::{Nanos, Observation, Switch, Tid, Tracer, Tracing};

/// The recent past is long enough for this many samples of a busy thread, within the two bounds that follow.
const RECENT_SAMPLES: u64 = 500;
const MIN_RECENT: Nanos = Nanos::millis(2000);
const MAX_RECENT: Nanos = Nanos::millis(10_000);
/// A shorter run does not count. A thread that waits for its turn also runs briefly, in system calls and to see
/// whether the turn has come.
const MIN_RUN: Nanos = Nanos::millis(1);
/// Threads run in parallel if they use this many CPUs, after taking off [`NOISE_MARGIN`] standard deviations of
/// their number of samples.
const PARALLEL_CPUS: f64 = 1.05;
const NOISE_MARGIN: f64 = 3.0;

/// How far back samples count as recent, if each stands for `weight` of CPU time.
pub fn recent_past(weight: Nanos) -> Nanos {
    Nanos(weight.0.saturating_mul(RECENT_SAMPLES)).clamp(MIN_RECENT, MAX_RECENT)
}

#[derive(Default)]
struct RecentThread {
    /// The CPU time that each sample of user code stands for, as the range that ends with the sample.
    samples: VecDeque<Range<Nanos>>,
    /// The sum of their lengths.
    user_time: Nanos,
    /// The times from a switch in to the next switch out, in order.
    runs: VecDeque<Range<Nanos>>,
    /// The run that has not ended, as far as a sample has confirmed it.
    open_run: Option<Range<Nanos>>,
}

impl RecentThread {
    /// Ends the run at its last sample, because the switch that really ends it may be missing.
    fn end_open_run(&mut self) {
        self.runs.extend(self.open_run.take().filter(is_long));
    }

    fn forget_old(&mut self, now: Nanos) {
        let Some(last) = self.samples.back() else { return };
        let since = now - recent_past(last.end - last.start);
        while let Some(old) = self.samples.pop_front_if(|sample| sample.end < since) {
            self.user_time = self.user_time - (old.end - old.start);
        }
        self.runs.retain(|run| run.end >= since);
    }
}

/// When the recently sampled threads ran.
#[derive(Default)]
pub struct Concurrency {
    threads: FxHashMap<Tid, RecentThread>,
    are_switches_recorded: bool,
}

fn is_long(run: &Range<Nanos>) -> bool {
    run.end - run.start >= MIN_RUN
}

impl Concurrency {
    /// Takes note of any sample of user code, whether or not it accessed memory.
    pub fn sampled(&mut self, tid: Tid, time: Nanos, weight: Nanos) {
        let thread = self.threads.entry(tid).or_default();
        let sample = time - weight..time;
        thread.user_time += sample.end - sample.start;
        thread.samples.push_back(sample);
        if self.are_switches_recorded {
            thread.open_run.get_or_insert(time..time).end = time;
        }
    }

    pub fn observe(&mut self, observation: &Observation, time: Nanos) {
        match *observation {
            Observation::Switch { tid, switch } => self.switched(tid, switch, time),
            Observation::Unsampled { tid } => {
                if let Some(thread) = self.threads.get_mut(&tid) {
                    thread.end_open_run();
                }
            }
            Observation::LostSwitches(_) => self.end_open_runs(),
            Observation::Tracing { tracer: Tracer::Switches, ref state } => {
                self.are_switches_recorded = *state == Tracing::On;
                self.end_open_runs();
            }
            _ => {}
        }
    }

    fn switched(&mut self, tid: Tid, switch: Switch, time: Nanos) {
        let Some(thread) = self.threads.get_mut(&tid).filter(|_| self.are_switches_recorded) else { return };
        match switch {
            Switch::In => thread.open_run = Some(time..time),
            Switch::Preempted | Switch::Blocked => {
                thread.runs.extend(thread.open_run.take().map(|run| run.start..time).filter(is_long));
            }
            Switch::Woken | Switch::WokenBy(_) => {}
        }
    }

    fn end_open_runs(&mut self) {
        for thread in self.threads.values_mut() {
            thread.end_open_run();
        }
    }

    pub fn forget_old(&mut self, now: Nanos) {
        self.threads.retain(|_, thread| {
            thread.forget_old(now);
            !thread.samples.is_empty()
        });
    }

    /// Whether context switch records show that the thread was on a CPU at `time`.
    pub fn was_running(&self, tid: Tid, time: Nanos) -> bool {
        let Some(thread) = self.threads.get(&tid) else { return false };
        let ended_run = thread.runs.get(thread.runs.partition_point(|run| run.end <= time));
        ended_run.or(thread.open_run.as_ref()).is_some_and(|run| is_long(run) && run.contains(&time))
    }

    /// Whether the threads have recently run more user code than they could have by taking turns.
    pub fn are_parallel(&self, tids: impl IntoIterator<Item = Tid>) -> bool {
        let mut samples = 0;
        let mut user_time = Nanos::ZERO;
        let mut start = Nanos(u64::MAX);
        let mut end = Nanos::ZERO;
        for thread in tids.into_iter().filter_map(|tid| self.threads.get(&tid)) {
            let Some((first, last)) = thread.samples.front().zip(thread.samples.back()) else { continue };
            samples += thread.samples.len();
            user_time += thread.user_time;
            start = start.min(first.start);
            end = end.max(last.end);
        }
        let least_user_time = user_time.seconds() * (1.0 - NOISE_MARGIN / (samples as f64).sqrt());
        least_user_time > (end - start).seconds() * PARALLEL_CPUS
    }
}
