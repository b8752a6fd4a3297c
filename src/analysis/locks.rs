//! The futexes that threads waited on, and the code that spins instead.

use std::collections::{BTreeMap, BTreeSet};

use super::Scope;
use super::blame::{Blame, Culprit};
use super::idleness::Purpose;
use crate::model::{Cause, Lock, SeriesId};

pub struct Contention {
    pub tag: u16,
    pub lock: Lock,
    /// That of most of its waits.
    pub purpose: Purpose,
    /// In nanoseconds, over all threads.
    pub waited: f64,
    pub threads: usize,
    /// The longest first.
    pub waiters: Vec<Culprit>,
}

impl Contention {
    pub fn kind(&self) -> &'static str {
        match self.purpose {
            Purpose::Contended => "mutex",
            Purpose::Idle => "condition",
            Purpose::Other => "futex",
        }
    }
}

/// The longest waited for first. Conditions come after all others, since idle threads wait on those.
pub fn locks(scope: &Scope) -> Vec<Contention> {
    let Some(scope) = scope.waiting() else { return Vec::new() };
    let mut tags = BTreeMap::<u16, Vec<_>>::new();
    scope
        .entries(scope.series)
        .filter(|(entry, _)| entry.tag > 0)
        .for_each(|wait| tags.entry(wait.0.tag).or_default().push(wait));
    let mut locks = Vec::new();
    for (tag, lock, waits) in
        tags.into_iter().filter_map(|(tag, waits)| Some((tag, scope.recording.lock(tag)?.clone(), waits)))
    {
        let time = |purpose| {
            waits.iter().filter(|wait| scope.purpose(wait.0.stack) == purpose).map(|wait| wait.1).sum::<f64>()
        };
        let times =
            [Purpose::Contended, Purpose::Idle, Purpose::Other].map(|purpose| (purpose, time(purpose)));
        let waiters =
            Blame::of_stacks(scope.recording, waits.iter().map(|(entry, weight)| (entry.stack, *weight)));
        locks.push(Contention {
            tag,
            lock,
            purpose: times.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Purpose::Other, |most| most.0),
            waited: times.iter().map(|time| time.1).sum(),
            threads: waits.iter().map(|wait| wait.0.task).collect::<BTreeSet<_>>().len(),
            waiters: waiters.ranked(scope.recording),
        });
    }
    locks.sort_by(|a, b| {
        (a.purpose == Purpose::Idle).cmp(&(b.purpose == Purpose::Idle)).then(b.waited.total_cmp(&a.waited))
    });
    locks
}

/// CPU time in spin loops and on atomics by the stall estimate, the most first.
pub fn spinners(scope: &Scope) -> Vec<(Cause, Culprit)> {
    let scope = scope.clone().showing(SeriesId::PRIMARY);
    let mut spinners = Vec::new();
    if !scope.is_cpu_time() {
        return spinners;
    }
    for cause in [Cause::Spin, Cause::Atomic] {
        let stalled = scope
            .weighed()
            .map(|(entry, _, stalls)| (entry.stack, stalls.time_of(cause)))
            .filter(|stack| stack.1 > 0.0);
        spinners.extend(
            Blame::of_stacks(scope.recording, stalled)
                .ranked(scope.recording)
                .into_iter()
                .map(|culprit| (cause, culprit)),
        );
    }
    spinners.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight));
    spinners
}
