//! What a thread that is not on a CPU waits for.

use crate::model::{Pid, Text};

/// Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum WaitReason {
    Lock,
    Disk,
    Network,
    Poll,
    Sleep,
    Pipe,
    Child,
    Other,
    Cpu,
    Gc,
}

impl WaitReason {
    /// Each with the name of its frame, and what that means.
    #[rustfmt::skip]
    const TABLE: [(Self, &str, &str); 10] = [
        (Self::Lock, "lock", "blocked on a mutex, a condition or a file lock"),
        (Self::Disk, "disk", "blocked on a file, or on a page that had to be read"),
        (Self::Network, "network", "blocked on a socket"),
        (Self::Poll, "poll", "waiting for any of several descriptors, or for a signal"),
        (Self::Sleep, "sleep", "asleep for a time that it asked for"),
        (Self::Pipe, "pipe", "blocked on a pipe or a terminal"),
        (Self::Child, "child", "waiting for a process or a thread to end"),
        (Self::Other, "blocked", "blocked on something else, or too briefly to be seen"),
        (Self::Cpu, "waiting for a CPU", "ready to run, while others had the CPUs"),
        (Self::Gc, "GC pause", "stopped by its runtime, which nearly always does so to collect garbage"),
    ];
    pub const COUNT: usize = Self::TABLE.len();

    pub fn all() -> [Self; Self::COUNT] {
        Self::TABLE.map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        Self::TABLE[self as usize].1
    }

    pub fn meaning(self) -> &'static str {
        Self::TABLE[self as usize].2
    }
}

/// Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum LockKind {
    /// Only the stacks of its waiters tell what it is.
    Futex,
    /// A thread needs it to run Python or Ruby code.
    Interpreter,
    /// The lock of a Java object.
    Monitor,
    /// A mutex or an rwlock that records its owner.
    Mutex,
    /// A `sync.Mutex` or a `sync.RWMutex`, for which goroutines wait and no thread does.
    Goroutine,
}

impl LockKind {
    pub const ALL: [Self; 5] = [Self::Futex, Self::Interpreter, Self::Monitor, Self::Mutex, Self::Goroutine];
}

/// A lock that a thread has waited for.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Lock {
    pub pid: Pid,
    pub address: u64,
    /// What its runtime calls it, or the global variable that it is in.
    pub name: Option<Text>,
    pub kind: LockKind,
}

impl std::fmt::Display for Lock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.name {
            Some(name) => name.fmt(f),
            None => write!(f, "{:#x}", self.address),
        }
    }
}
