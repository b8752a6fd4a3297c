//! The ways to narrow a scope: by time, by threads and by the labels of entries.

use std::ops::RangeInclusive;

use crate::model::{EndpointId, LabelSet, LatencyBucket, LockId, Nanos, Pid, Task, TaskKey, Text};

/// Selects the entries of a series by their labels.
#[derive(Clone, Debug, PartialEq)]
pub enum LabelFilter {
    Lock(LockId),
    Endpoint(EndpointId),
    /// The waits for this thread that were for no lock or endpoint.
    Thread(TaskKey),
    Latency(RangeInclusive<LatencyBucket>),
}

impl LabelFilter {
    pub fn at_least(shortest: LatencyBucket) -> Self {
        Self::Latency(shortest..=LatencyBucket(u16::MAX))
    }

    pub fn below(limit: LatencyBucket) -> Self {
        Self::Latency(LatencyBucket(0)..=LatencyBucket(limit.0.saturating_sub(1)))
    }

    pub(super) fn accepts(&self, labels: LabelSet) -> bool {
        match self {
            Self::Lock(lock) => labels.lock == Some(*lock),
            Self::Endpoint(endpoint) => labels.endpoint == Some(*endpoint),
            Self::Thread(key) => labels == LabelSet { blocker: Some(*key), ..LabelSet::default() },
            Self::Latency(buckets) => labels.latency.is_some_and(|bucket| buckets.contains(&bucket)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Last(Nanos),
    Range(Nanos, Nanos),
    Whole,
}

/// Threads that belong together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    Thread(TaskKey),
    Process(Pid),
    /// The threads that have this [`pool_name`].
    Pool(Text),
}

/// `worker-1` and `worker-2` are both `worker-*`.
pub fn pool_name(thread: &Text) -> Text {
    match thread.trim_end_matches(|c: char| c.is_ascii_digit()) {
        stem if stem.len() == thread.len() => thread.clone(),
        stem => format!("{stem}*").into(),
    }
}

impl Group {
    pub fn contains(&self, task: &Task) -> bool {
        match self {
            Self::Thread(key) => task.key == *key,
            Self::Process(pid) => task.pid == *pid,
            Self::Pool(name) => pool_name(&task.name) == *name,
        }
    }
}
