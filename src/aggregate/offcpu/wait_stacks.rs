//! Gives each wait its stack and its labels.

use rustc_hash::FxHashMap;

use crate::model::{
    Endpoint, EndpointId, Flags, Function, Id, LabelSet, LabelSetId, Location, Lock, LockId, LockKind,
    Marker, Pid, Recorder, ResolvedWait, StackId, TaskId, WaitReason,
};

/// Beyond this many locks, or endpoints, a new one gets no label.
const MAX_LOCKS: usize = 4096;
const MAX_ENDPOINTS: usize = 4096;
/// Beyond this many pairs of what was waited for and who had it, a new pair gets no label for the thread.
const MAX_BLOCKERS: usize = 16_384;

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
    locks: FxHashMap<(Pid, u64), LockId>,
    endpoints: FxHashMap<Endpoint, EndpointId>,
    with_blockers: FxHashMap<LabelSet, LabelSetId>,
}

impl WaitLabels {
    pub fn known_lock(&self, pid: Pid, address: u64) -> Option<LockId> {
        self.locks.get(&(pid, address)).copied()
    }

    pub fn lock(&mut self, recorder: &mut Recorder, lock: Lock) -> Option<LockId> {
        if let Some(id) = self.known_lock(lock.pid, lock.address) {
            // The first wait may have had no stack to tell the kind by.
            if lock.kind != LockKind::Futex && recorder.recording().locks[id].kind == LockKind::Futex {
                *recorder.lock_mut(id) = lock;
            }
            return Some(id);
        }
        (self.locks.len() < MAX_LOCKS)
            .then(|| *self.locks.entry((lock.pid, lock.address)).or_insert(recorder.add_lock(lock)))
    }

    fn endpoint(&mut self, recorder: &mut Recorder, endpoint: Endpoint) -> Option<EndpointId> {
        if self.endpoints.len() >= MAX_ENDPOINTS {
            return self.endpoints.get(&endpoint).copied();
        }
        Some(
            *self
                .endpoints
                .entry(endpoint)
                .or_insert_with_key(|endpoint| recorder.add_endpoint(endpoint.clone())),
        )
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
        if self.with_blockers.len() >= MAX_BLOCKERS {
            return self.with_blockers.get(&wanted).copied().unwrap_or(labels);
        }
        *self.with_blockers.entry(wanted).or_insert_with(|| recorder.label_set(wanted))
    }
}
