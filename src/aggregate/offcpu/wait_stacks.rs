//! Gives each wait its stack and its labels.

use rustc_hash::FxHashSet;

use super::slots::Slots;
use crate::model::{
    Endpoint, EndpointId, Flags, Function, Id, LabelSet, LabelSetId, Location, Lock, LockId, LockKind,
    Marker, Nanos, Pid, Recorder, ResolvedWait, StackId, TaskId, WaitReason,
};

/// Beyond this many locks, or endpoints, a new one gets no label.
const MAX_LOCKS: usize = 4096;
const MAX_ENDPOINTS: usize = 4096;
/// Beyond this many pairs of what was waited for and who had it, a new pair gets no label for the thread.
const MAX_BLOCKERS: usize = 16_384;
/// Looking for unused labels reads every entry, so that is done only after this much time has been dropped.
const RELEASE_PERIOD: Nanos = Nanos::millis(10_000);

/// Where a thread waits.
#[derive(Clone, Copy)]
pub struct WaitStack {
    /// The part in user mode.
    pub user: StackId,
    /// The whole, with the kernel's frames, what is waited for, and the reason.
    pub whole: StackId,
    pub flags: Flags,
    pub labels: LabelSetId,
}

fn ending_in(recorder: &mut Recorder, caller: StackId, reason: WaitReason) -> StackId {
    let (frame, _) = recorder.frame(Location::Marker(Marker::Wait(reason)));
    recorder.stack(Some(caller), frame)
}

impl WaitStack {
    pub fn without_kernel_frames(
        recorder: &mut Recorder,
        user: StackId,
        flags: Flags,
        reason: WaitReason,
    ) -> Self {
        Self { user, whole: ending_in(recorder, user, reason), flags, labels: LabelSetId::NONE }
    }

    pub fn held(&mut self) -> [&mut StackId; 2] {
        [&mut self.user, &mut self.whole]
    }

    pub fn unknown(recorder: &mut Recorder) -> Self {
        let cut = recorder.marker_stack(Marker::Cut);
        Self::without_kernel_frames(recorder, cut, Flags::CUT, WaitReason::Other)
    }
}

#[derive(Default)]
pub struct WaitLabels {
    locks: Slots<(Pid, u64), LockId, MAX_LOCKS>,
    endpoints: Slots<Endpoint, EndpointId, MAX_ENDPOINTS>,
    with_blockers: Slots<LabelSet, LabelSetId, MAX_BLOCKERS>,
    /// Where the recording started when unused labels were last released.
    start_at_release: Nanos,
}

impl WaitLabels {
    pub fn known_lock(&self, pid: Pid, address: u64) -> Option<LockId> {
        self.locks.get(&(pid, address))
    }

    pub fn lock(&mut self, recorder: &mut Recorder, lock: Lock) -> Option<LockId> {
        if let Some(id) = self.known_lock(lock.pid, lock.address) {
            // The first wait may have had no stack to tell the kind by.
            if lock.kind != LockKind::Futex && recorder.recording().locks[id].kind == LockKind::Futex {
                *recorder.lock_mut(id) = lock;
            }
            return Some(id);
        }
        self.locks.add((lock.pid, lock.address), |free| match free {
            Some(id) => {
                *recorder.lock_mut(id) = lock;
                id
            }
            None => recorder.add_lock(lock),
        })
    }

    fn endpoint(&mut self, recorder: &mut Recorder, endpoint: Endpoint) -> Option<EndpointId> {
        if let Some(id) = self.endpoints.get(&endpoint) {
            return Some(id);
        }
        self.endpoints.add(endpoint.clone(), |free| match free {
            Some(id) => {
                *recorder.endpoint_mut(id) = endpoint;
                id
            }
            None => recorder.add_endpoint(endpoint),
        })
    }

    /// `stacks` are the recording's, by their keys.
    pub fn stack_of(&mut self, recorder: &mut Recorder, wait: ResolvedWait, stacks: &[StackId]) -> WaitStack {
        let lock = wait.lock.and_then(|lock| self.lock(recorder, lock));
        let endpoint = wait.endpoint.and_then(|endpoint| self.endpoint(recorder, endpoint));
        let recording = recorder.recording();
        let lock_name = lock.and_then(|lock| recording.locks[lock].name.as_ref());
        let name = lock_name.or(endpoint.map(|endpoint| &recording.endpoints[endpoint].name));
        let mut inner = stacks[wait.full_stack.index()];
        if let Some(function) = name.map(|name| Function::awaited(name)) {
            let function = recorder.function(function);
            let (frame, _) = recorder.frame(Location::Named(function));
            inner = recorder.stack(Some(inner), frame);
        }
        WaitStack {
            user: stacks[wait.user_stack.key.index()],
            whole: ending_in(recorder, inner, wait.reason),
            flags: wait.user_stack.flags,
            labels: recorder.label_set(LabelSet { lock, endpoint, ..LabelSet::default() }),
        }
    }

    /// The labels of a wait, with the thread that it was for.
    pub fn with_blocker(
        &mut self,
        recorder: &mut Recorder,
        labels: LabelSetId,
        blocker: TaskId,
    ) -> LabelSetId {
        let recording = recorder.recording();
        let wanted = LabelSet { blocker: Some(recording.tasks[blocker].key), ..recording.labels(labels) };
        if let Some(id) = self.with_blockers.get(&wanted) {
            return id;
        }
        let added = self.with_blockers.add(wanted, |free| match free {
            Some(id) => {
                recorder.replace_label_set(id, wanted);
                id
            }
            None => recorder.add_label_set(wanted),
        });
        added.unwrap_or(labels)
    }

    /// Makes room for new labels in a recording that drops its old intervals, by releasing those that only the dropped
    /// ones had. The labels in `held` stay too.
    pub fn release_unused(&mut self, recorder: &Recorder, held: impl Iterator<Item = LabelSetId>) {
        let recording = recorder.recording();
        let is_crowded =
            self.locks.is_half_full() || self.endpoints.is_half_full() || self.with_blockers.is_half_full();
        if !is_crowded || recording.start() < self.start_at_release + RELEASE_PERIOD {
            return;
        }
        self.start_at_release = recording.start();
        let tracks = recording.intervals.iter().flat_map(|interval| &interval.tracks);
        let mut used = FxHashSet::from_iter(held);
        used.extend(tracks.flat_map(|track| track.entries.iter()).map(|entry| entry.labels));
        used.extend(recorder.logged().iter().map(|(_, _, entry)| entry.labels));
        let sets = || used.iter().map(|&id| recording.labels(id));
        let locks = FxHashSet::from_iter(sets().filter_map(|labels| labels.lock));
        let endpoints = FxHashSet::from_iter(sets().filter_map(|labels| labels.endpoint));
        self.locks.release(|id| !locks.contains(&id));
        self.endpoints.release(|id| !endpoints.contains(&id));
        self.with_blockers.release(|id| !used.contains(&id));
    }
}
