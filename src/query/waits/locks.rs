//! The futexes that threads waited on, and the code that spins instead.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Cause, Lock, LockId, LockKind, SeriesId, StackId, TaskId};
use crate::query::{Attribution, Contributor, Scope, WaitKind};

pub struct Contention {
    pub id: LockId,
    pub lock: Lock,
    /// The kind of wait that took most of the time.
    pub wait_kind: WaitKind,
    /// The time waited, in nanoseconds summed over all threads.
    pub waited: f64,
    pub threads: usize,
    /// Sorted by the time waited, longest first.
    pub waiters: Vec<Contributor>,
}

impl Contention {
    pub fn kind(&self) -> &'static str {
        match self.wait_kind {
            _ if self.lock.kind == LockKind::Interpreter => "interpreter",
            _ if self.lock.kind == LockKind::Monitor => "monitor",
            WaitKind::Contended => "mutex",
            WaitKind::Idle => "condition",
            WaitKind::Other => "futex",
        }
    }
}

/// The waits for one lock.
#[derive(Default)]
struct LockWaits {
    stacks: FxHashMap<StackId, f64>,
    tasks: FxHashSet<TaskId>,
}

/// The locks by the time waited, longest first. Condition variables come last, because idle threads wait on them.
pub fn locks(scope: &Scope) -> Vec<Contention> {
    let Some(scope) = scope.waiting() else { return Vec::new() };
    let mut by_lock = BTreeMap::<LockId, LockWaits>::new();
    for (entry, weight) in scope.entries(scope.series) {
        let Some(id) = scope.recording.labels(entry.labels).lock else { continue };
        let waits = by_lock.entry(id).or_default();
        *waits.stacks.entry(entry.stack).or_default() += weight;
        waits.tasks.insert(entry.task);
    }
    let mut locks = Vec::new();
    for (id, waits) in by_lock {
        let lock = &scope.recording.locks[id];
        let kind_of =
            |stack| if lock.kind == LockKind::Futex { scope.wait_kind(stack) } else { WaitKind::Contended };
        let time = |wait_kind| {
            waits.stacks.iter().filter(|wait| kind_of(*wait.0) == wait_kind).map(|wait| wait.1).sum::<f64>()
        };
        let times = [WaitKind::Contended, WaitKind::Idle, WaitKind::Other]
            .map(|wait_kind| (wait_kind, time(wait_kind)));
        let waiters = Attribution::of_stacks(scope.recording, waits.stacks);
        locks.push(Contention {
            id,
            lock: lock.clone(),
            wait_kind: times.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(WaitKind::Other, |most| most.0),
            waited: times.iter().map(|time| time.1).sum(),
            threads: waits.tasks.len(),
            waiters: waiters.ranked(scope.recording),
        });
    }
    locks.sort_by(|a, b| {
        (a.wait_kind == WaitKind::Idle)
            .cmp(&(b.wait_kind == WaitKind::Idle))
            .then(b.waited.total_cmp(&a.waited))
    });
    locks
}

/// The functions with CPU time in spin loops and on atomics, according to the stall estimate, largest first.
pub fn spinners(scope: &Scope) -> Vec<(Cause, Contributor)> {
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
            Attribution::of_stacks(scope.recording, stalled)
                .ranked(scope.recording)
                .into_iter()
                .map(|contributor| (cause, contributor)),
        );
    }
    spinners.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight));
    spinners
}
