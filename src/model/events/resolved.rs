//! What the resolver and the importers report. A recording is a function of these events alone.
//!
//! Frames and stacks are defined once, and later events refer to them by their keys. [`EventWriter`] keeps track of
//! that. Times count from the start of the recording.
//!
//! [`EventWriter`]: crate::model::EventWriter

use std::sync::Arc;

use crate::model::{
    AccessedData, Endpoint, Event, Excerpt, Flags, FrameKey, Function, Imported, Location, Lock, Module,
    Nanos, Observation, Pid, ProcessState, Site, SourceLine, StackKey, Text, Tid, Tier, WaitReason, Weight,
};

pub type ResolvedEvent = Event<Resolved>;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Resolved {
    /// Defines the next module id.
    Module(Box<Module>),
    /// Defines the next frame key, for code or a marker. Code has no name until [`Self::Symbols`] gives it one.
    Frame(Location),
    /// Defines the next frame key, for a function that is known only by its name.
    NamedFrame(Box<Function>),
    /// Defines the next stack key.
    Stack {
        caller: Option<StackKey>,
        frame: FrameKey,
    },
    /// What the instructions around a frame say about the samples there.
    Site {
        frame: FrameKey,
        site: Box<Site>,
    },
    /// How a runtime executed the function of a frame.
    Tier {
        frame: FrameKey,
        tier: Tier,
    },
    /// Gives the frame at `location` a name, or a better one. The chain has its function, and then the functions that
    /// are inlined there.
    Symbols {
        location: Location,
        chain: Box<[(Function, Option<SourceLine>)]>,
    },
    /// The same from a symbol table. It does not replace a name, which debug data may have given before a compaction.
    ProvisionalSymbols {
        location: Location,
        chain: Box<[(Function, Option<SourceLine>)]>,
    },
    /// The machine code of a hot routine.
    Routine {
        start: Location,
        code: Arc<[u8]>,
    },
    /// Further lines of a source file.
    SourceLines {
        file: Text,
        lines: Box<Excerpt>,
    },
    /// Lets the recording drop its rare stacks. Frame and stack keys count from 0 again.
    Compact,

    /// A thread exists and has this name.
    ThreadNamed {
        pid: Pid,
        tid: Tid,
        name: Text,
    },
    /// A runtime has a better name for a thread, if that still lives.
    ThreadRenamed {
        tid: Tid,
        name: Text,
    },
    ThreadStarted {
        parent: Tid,
        pid: Pid,
        tid: Tid,
    },
    ThreadEnded {
        tid: Tid,
    },
    /// A process has replaced its program.
    Exec {
        pid: Pid,
    },
    ProcessState {
        pid: Pid,
        state: Box<ProcessState>,
    },
    /// All goroutines of a process. They stay as they are until its next such event.
    Goroutines {
        pid: Pid,
        groups: Vec<GoroutineGroup>,
    },
    Sample(Box<ResolvedSample>),
    /// The stack of an earlier sample of CPU time that could not be unwound at once. The event has that sample's time.
    LateStack {
        tid: Tid,
        cpu_time: Nanos,
        stack: UnwoundStack,
    },
    /// What an earlier sample of CPU time accessed. The event has that sample's time.
    DataAccess {
        tid: Tid,
        verdict: Box<AccessVerdict>,
    },
    /// A thread was found blocked. It counts as blocked until its next such event or [`Observation::Moved`].
    Waiting(Box<ResolvedWait>),
    /// Who held the locks that had waiters, in the round of off-CPU samples that ends now.
    LockOwners(Vec<LockOwner>),
    /// The runtime of a process has stopped its threads for this long, to collect garbage.
    GcPause {
        pid: Pid,
        length: Nanos,
    },
    /// This descriptor is a connection that the process has accepted.
    AcceptedSocket {
        pid: Pid,
        descriptor: i32,
    },
    /// Withdraws a notice that is out of date.
    RetractNotice(Text),
    Observed(Observation),
    Imported(Imported),
    /// Ends an interval, in which stalltop itself used `cost` of CPU time.
    Tick {
        cost: Nanos,
    },
}

impl Resolved {
    pub fn at(self, time: Nanos) -> ResolvedEvent {
        Event { time, kind: self }
    }
}

impl From<Observation> for Resolved {
    fn from(observation: Observation) -> Self {
        Self::Observed(observation)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct UnwoundStack {
    pub key: StackKey,
    /// Whether the stack is cut or stitched.
    pub flags: Flags,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct ResolvedSample {
    pub pid: Pid,
    pub tid: Tid,
    pub weight: Weight,
    pub in_kernel: bool,
    pub stack_pointer: Option<u64>,
    /// If a sample of CPU time has no stack, a [`Resolved::LateStack`] follows within the interval.
    pub stack: Option<UnwoundStack>,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct ResolvedWait {
    pub tid: Tid,
    pub reason: WaitReason,
    pub lock: Option<Lock>,
    pub endpoint: Option<Endpoint>,
    /// The thread whose end it waits for.
    pub joined: Option<Tid>,
    /// The part of the stack that is in user mode.
    pub user_stack: UnwoundStack,
    /// The whole stack, with the kernel's frames.
    pub full_stack: StackKey,
    /// About how far apart the off-CPU samples are.
    pub period: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct LockOwner {
    /// These two identify the [`Lock`].
    pub pid: Pid,
    pub address: u64,
    /// This is absent if the lock was free, or its owner is not known.
    pub owner: Option<Tid>,
}

/// Goroutines that have the same stack and state. The state is the innermost frame.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct GoroutineGroup {
    pub stack: UnwoundStack,
    /// The mutex that they wait for.
    pub lock: Option<Lock>,
    pub count: u64,
}

/// Whether the core's own caches held the data that a sample waited for.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct AccessVerdict {
    /// [`Flags::CACHED`] or [`Flags::UNCACHED`], or neither if that is not known.
    pub flags: Flags,
    /// What the sample was stalled on.
    pub data: Option<AccessedData>,
    /// About how many bytes of `data` are in use.
    pub touched: Option<u64>,
}
