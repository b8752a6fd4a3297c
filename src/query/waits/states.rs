//! What threads spent their wall time on.

use std::sync::Arc;

use crate::model::{Interval, Recording, StackId, TaskId, WaitReason};
use crate::query::{Scope, WaitKind, own_functions};

/// Whether a thread that waits in `stack` is handling a request, given that it has waited for a client in
/// `client_wait`. It is if the function that reads from the client has called another of the program's own.
pub fn is_beneath_reader(recording: &Recording, stack: StackId, client_wait: StackId) -> bool {
    let Some(reader) = own_functions(recording, client_wait).next() else { return false };
    own_functions(recording, stack).position(|function| function == reader).is_some_and(|depth| depth > 0)
}

/// The time in each state, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ThreadStates {
    pub running: f64,
    /// The time waited for each [`WaitReason`], and the idle part of each.
    waits: [f64; WaitReason::COUNT],
    idle: [f64; WaitReason::COUNT],
}

impl ThreadStates {
    /// The states of `tasks` during `intervals`.
    pub fn of(scope: &Scope, intervals: &[Arc<Interval>], tasks: &[TaskId]) -> Self {
        let mut states = Self::default();
        for (interval, task) in
            intervals.iter().flat_map(|interval| tasks.iter().map(move |task| (interval, *task)))
        {
            let activity = interval.activity.binary_search_by_key(&task, |row| row.0);
            states.running += activity.map_or(0.0, |at| interval.activity[at].1.usage.cpu() as f64);
            let track = scope.recording.waits().and_then(|waits| interval.track(waits));
            for entry in track.iter().flat_map(|track| track.entries.of(task)) {
                let reason = scope.recording.reason(entry.stack).unwrap_or(WaitReason::Other) as usize;
                states.waits[reason] += entry.weight as f64;
                states.idle[reason] +=
                    if scope.wait_kind(&entry) == WaitKind::Idle { entry.weight as f64 } else { 0.0 };
            }
        }
        states
    }

    pub fn waiting(&self, reason: WaitReason) -> f64 {
        self.waits[reason as usize]
    }

    /// The time waited for `reason`, without idle waits for work.
    pub fn held_up(&self, reason: WaitReason) -> f64 {
        self.waiting(reason) - self.idle[reason as usize]
    }

    pub fn total(&self) -> f64 {
        self.running + self.waits.iter().sum::<f64>()
    }
}
