//! Says in a few words what some threads mainly do.

use std::collections::BTreeMap;
use std::fmt;

use crate::model::{Entry, Flags, Id, LabelSet, TaskId, Text, Tid, WaitReason};
use crate::query::{Scope, WaitKind};

/// Threads that do nothing else for this share of the time are idle.
const MIN_SHARE: f64 = 0.1;

#[derive(Clone, Debug, PartialEq)]
pub enum ThreadStatus {
    Running,
    Idle,
    Waiting {
        reason: WaitReason,
        is_deadlocked: bool,
        /// The lock, file or peer.
        awaited: Option<Text>,
        /// The thread that held it, or that ended the wait, for most of the time.
        blocker: Option<Tid>,
    },
}

impl ThreadStatus {
    /// The status of `tasks` during `scope`. A deadlock at its end counts, however brief it is so far.
    pub fn of(scope: &Scope, tasks: &[TaskId]) -> Option<Self> {
        let recording = scope.recording;
        let series = recording.waits()?;
        let mut waits = Vec::<Entry>::new();
        for track in scope.intervals.iter().filter_map(|interval| interval.track(series)) {
            waits.extend(tasks.iter().flat_map(|&task| track.entries.of(task)));
        }
        let last = scope.intervals.last()?.track(series).into_iter();
        let mut last = last.flat_map(|track| tasks.iter().flat_map(|&task| track.entries.of(task)));
        if let Some(entry) = last.find(|entry| entry.flags.contains(Flags::DEADLOCKED)) {
            return Some(Self::waiting(scope, &[entry]));
        }

        let running: f64 = tasks.iter().map(|task| scope.usages()[task.index()].cpu() as f64).sum();
        let weight = |entries: &[Entry]| entries.iter().map(|entry| entry.weight as f64).sum::<f64>();
        let least = (running + weight(&waits)) * MIN_SHARE;
        let mut by_subject = BTreeMap::<_, Vec<Entry>>::new();
        for entry in waits.into_iter().filter(|entry| scope.wait_kind(entry) != WaitKind::Idle) {
            let LabelSet { lock, endpoint, .. } = recording.labels(entry.labels);
            by_subject.entry((recording.reason(entry.stack), lock, endpoint)).or_default().push(entry);
        }
        Some(match by_subject.values().max_by(|a, b| weight(a).total_cmp(&weight(b))) {
            Some(entries) if weight(entries) > running.max(least) => Self::waiting(scope, entries),
            _ if running > least => Self::Running,
            _ => Self::Idle,
        })
    }

    /// `entries` all have the same reason and subject.
    fn waiting(scope: &Scope, entries: &[Entry]) -> Self {
        let recording = scope.recording;
        let mut blockers = BTreeMap::<Tid, f64>::new();
        for entry in entries {
            if let Some(blocker) = recording.labels(entry.labels).blocker {
                *blockers.entry(blocker.tid).or_default() += entry.weight as f64;
            }
        }
        let first = entries[0];
        let labels = recording.labels(first.labels);
        // The last part of a path says most.
        let endpoint = labels
            .endpoint
            .map(|id| recording.endpoints[id].name.rsplit('/').next().unwrap_or_default().into());
        Self::Waiting {
            reason: recording.reason(first.stack).unwrap_or(WaitReason::Other),
            is_deadlocked: entries.iter().all(|entry| entry.flags.contains(Flags::DEADLOCKED)),
            awaited: labels.lock.and_then(|lock| recording.locks[lock].name.clone()).or(endpoint),
            blocker: blockers.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(tid, _)| tid),
        }
    }

    /// The state alone, in one word.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Idle => "idle",
            Self::Waiting { is_deadlocked: true, .. } => "deadlock",
            Self::Waiting { reason: WaitReason::Cpu, .. } => "queued",
            Self::Waiting { reason, .. } => reason.name(),
        }
    }
}

/// Reads as in `lock accounts ← 4121`, where that is the id of the holder.
impl fmt::Display for ThreadStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let Self::Waiting { awaited, blocker, .. } = self else { return Ok(()) };
        if let Some(awaited) = awaited {
            write!(f, " {awaited}")?;
        }
        if let Some(blocker) = blocker {
            write!(f, " ← {blocker}")?;
        }
        Ok(())
    }
}
