//! Finds the threads that wait for each other in a cycle.
//!
//! Waits and owners are read a moment apart, so one look can show a cycle that never was. It counts only if the end of
//! the next interval shows it too, and none of its threads has run in between.

use rustc_hash::{FxHashMap, FxHashSet};

use super::history::{History, SeenWait};
use crate::model::{LockId, LockKind, Nanos, Recorder, Stat, TaskId};

/// A runtime's waiter wakes now and then to try its lock again. That takes under one part in this many of the time.
const RETRY_SHARE: u64 = 50;

/// One thread's wait for another.
#[derive(Clone, Copy)]
struct Edge {
    blocker: TaskId,
    lock: Option<LockId>,
    seen: Nanos,
}

#[derive(Default)]
pub struct Deadlocks {
    /// The cycles at the end of the last interval.
    suspects: FxHashMap<TaskId, Edge>,
}

fn edge(history: &History, wait: &SeenWait, end: Nanos) -> Option<Edge> {
    let blocker = wait.joined.or_else(|| history.owners_during(wait, end).last()?.owner)?;
    Some(Edge { blocker, lock: wait.lock, seen: wait.seen })
}

/// Each thread waits for at most one other, so cycles do not overlap.
fn cycles(edges: &FxHashMap<TaskId, Edge>) -> Vec<Vec<TaskId>> {
    let mut visited = FxHashSet::default();
    let mut cycles = Vec::new();
    for &first in edges.keys() {
        let mut path = Vec::new();
        let mut task = first;
        while let Some(edge) = edges.get(&task).filter(|_| visited.insert(task)) {
            path.push(task);
            task = edge.blocker;
        }
        if let Some(start) = path.iter().position(|&member| member == task) {
            cycles.push(path.split_off(start));
        }
    }
    cycles
}

impl Deadlocks {
    /// The threads that have been deadlocked from `start` to `end`, which is the interval that `recorder` has open.
    pub fn find(
        &mut self,
        recorder: &Recorder,
        history: &History,
        start: Nanos,
        end: Nanos,
    ) -> FxHashSet<TaskId> {
        let edges = history.open_waits().filter_map(|(task, wait)| Some((task, edge(history, wait, end)?)));
        let edges = FxHashMap::from_iter(edges);
        let has_stood_still = |task: &TaskId| {
            let now = edges[task];
            let Some(before) = self.suspects.get(task) else { return false };
            let usage = recorder.usage(*task);
            let kind = now.lock.map(|lock| recorder.recording().locks[lock].kind);
            let has_not_run = match kind {
                Some(LockKind::Monitor | LockKind::Interpreter) => {
                    usage.cpu() * RETRY_SHARE < (end - start).0
                        && now.lock.is_some_and(|lock| history.has_kept_owner(lock, start))
                }
                _ => now.seen == before.seen && usage[Stat::Switches] == 0,
            };
            (now.blocker, now.lock) == (before.blocker, before.lock) && has_not_run
        };
        let cycles = cycles(&edges);
        let confirmed =
            cycles.iter().filter(|cycle| cycle.iter().all(has_stood_still)).flatten().copied().collect();
        self.suspects = cycles.into_iter().flatten().map(|task| (task, edges[&task])).collect();
        confirmed
    }
}
