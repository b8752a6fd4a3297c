//! The cycles of threads that wait for each other.

use std::collections::BTreeMap;

use crate::model::{Entry, Flags, Function, Lock, SourceLine, TaskId, TaskKey, Text};
use crate::query::Scope;
use crate::query::attribution::author_and_line;

/// One thread of a cycle. It waits for the next one, and the last for the first.
pub struct DeadlockedThread {
    pub thread: TaskKey,
    pub name: Text,
    /// The lock of its own that the thread before it wants, and the one that it wants itself. Each is absent where
    /// a thread waits for another's end.
    pub holds: Option<Lock>,
    pub wants: Option<Lock>,
    /// Where it waits.
    pub function: Function,
    pub line: Option<SourceLine>,
}

impl DeadlockedThread {
    /// Reads as in `report (12) holds audit and wants accounts, in print_report (bank.c:40)`.
    pub fn describe(&self) -> String {
        let holds = self.holds.as_ref().map(|lock| format!("holds {lock} and ")).unwrap_or_default();
        let wants =
            self.wants.as_ref().map_or("joins the next thread".into(), |lock| format!("wants {lock}"));
        let place = self.function.name_at(self.line.as_ref());
        format!("{} ({}) {holds}{wants}, in {place}", self.name, self.thread.tid)
    }
}

/// The deadlocked waits of the last interval of `scope` that has any, by their threads, whatever its filter.
fn last_waits(scope: &Scope) -> BTreeMap<TaskKey, Entry> {
    let recording = scope.recording;
    let mut tracks = scope.intervals.iter().rev().filter_map(|interval| interval.track(recording.waits()?));
    let Some(track) = tracks.find(|track| track.entries.has(Flags::DEADLOCKED)) else {
        return BTreeMap::new();
    };
    let has_blocker = |entry: &Entry| recording.labels(entry.labels).blocker.is_some();
    let mut waits = Vec::from_iter(
        track.entries.iter().filter(|it| it.flags.contains(Flags::DEADLOCKED) && has_blocker(it)),
    );
    // The heaviest of a thread's entries is the one that stays.
    waits.sort_by_key(|entry| entry.weight);
    waits.into_iter().map(|entry| (recording.tasks[entry.task].key, entry)).collect()
}

/// The cycles that have a thread in `scope`. Each begins with its lowest thread id.
pub fn deadlocks(scope: &Scope) -> Vec<Vec<DeadlockedThread>> {
    let recording = scope.recording;
    let mut waits = last_waits(scope);
    let mut cycles = Vec::new();
    while let Some((first, entry)) = waits.pop_first() {
        let blocker = |entry: &Entry| recording.labels(entry.labels).blocker;
        let cycle =
            Vec::from_iter(std::iter::successors(Some(entry), |entry| waits.remove(&blocker(entry)?)));
        let is_included = |task: TaskId| scope.includes(task);
        if cycle.last().and_then(blocker) != Some(first) || !cycle.iter().any(|entry| is_included(entry.task))
        {
            continue;
        }
        let lock =
            |entry: &Entry| recording.labels(entry.labels).lock.map(|lock| recording.locks[lock].clone());
        let member = |(index, entry): (usize, &Entry)| {
            let task = &recording.tasks[entry.task];
            let (function, line) = author_and_line(recording, entry.stack);
            DeadlockedThread {
                thread: task.key,
                name: task.name.clone(),
                holds: lock(&cycle[(index + cycle.len() - 1) % cycle.len()]),
                wants: lock(entry),
                function: recording.functions[function].clone(),
                line: line.cloned(),
            }
        };
        cycles.push(cycle.iter().enumerate().map(member).collect());
    }
    cycles
}
