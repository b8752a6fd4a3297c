//! What an entry is about besides its thread and its stack.

use crate::model::{DataId, EndpointId, LatencyBucket, LockId, TaskKey};

/// Equal sets share one [`LabelSetId`]. A new kind of label is a new field here, and a new field in the snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelSet {
    /// The futex that a thread waited on.
    pub lock: Option<LockId>,
    /// The file, peer or pipe that it waited for.
    pub endpoint: Option<EndpointId>,
    /// The thread that it waited for: the owner of the lock, the one that it joined, or the one that woke it.
    pub blocker: Option<TaskKey>,
    /// The data that a sample of CPU time was stalled on.
    pub data: Option<DataId>,
    /// The length of the timed call that the entry is a part of.
    pub latency: Option<LatencyBucket>,
}

impl LabelSet {
    pub fn of_lock(lock: LockId) -> Self {
        Self { lock: Some(lock), ..Self::default() }
    }

    pub fn of_data(data: DataId) -> Self {
        Self { data: Some(data), ..Self::default() }
    }

    pub fn of_latency(latency: LatencyBucket) -> Self {
        Self { latency: Some(latency), ..Self::default() }
    }
}

/// A place in [`Recording::label_sets`](crate::model::Recording::label_sets), counted from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LabelSetId(pub u32);

impl LabelSetId {
    /// The empty set, which is not stored.
    pub const NONE: Self = Self(0);
}
