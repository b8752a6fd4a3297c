//! The raw events that sources report. perf, ptrace, /proc and tests all produce the same ones.

use std::sync::Arc;

use crate::model::{
    Access, CgroupStats, Endpoint, FutexPattern, Hit, HitCosts, LockWord, Mapping, MissedEvents, Nanos,
    Neighbours, Pid, Registers, ReportedMetric, Requests, ResidentSize, Text, Tid, Tracer, Usage, WaitReason,
};

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Event<K = EventKind> {
    /// A raw event's is on the monotonic clock.
    pub time: Nanos,
    pub kind: K,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// A thread exists and has this name.
    Named {
        pid: Pid,
        tid: Tid,
        name: Text,
    },
    /// A new thread, or a new process if `pid` is not the parent's.
    Fork {
        parent_pid: Pid,
        parent_tid: Tid,
        pid: Pid,
        tid: Tid,
    },
    /// The process dropped all its mappings for a new program.
    Exec {
        pid: Pid,
    },
    Exit {
        tid: Tid,
    },
    /// The last thread of the process has ended.
    ProcessExit {
        pid: Pid,
    },
    /// New executable memory, which replaces whatever it overlaps.
    Map {
        pid: Pid,
        mapping: Box<Mapping>,
    },
    /// All of the process's executable memory.
    Maps {
        pid: Pid,
        mappings: Vec<Mapping>,
    },
    Sample(Box<Sample>),
    /// Part of a running thread's stack, read without stopping it.
    StackRead {
        tid: Tid,
        read: StackRead,
    },
    /// The off-CPU sampler found a thread blocked.
    Waiting(Box<Wait>),
    /// What that sampler has read, in the round that ends now, from the locks that have waiters.
    LockWords(Vec<(LockWord, u64)>),
    /// The size of a process that is new or has run.
    Resident {
        pid: Pid,
        size: ResidentSize,
    },
    Observed(Observation),
    /// Ends an interval, in which stalltop itself used `cost` of CPU time.
    Tick {
        cost: Nanos,
    },
}

impl EventKind {
    pub fn at(self, time: Nanos) -> Event {
        Event { time, kind: self }
    }
}

impl From<Observation> for EventKind {
    fn from(observation: Observation) -> Self {
        Self::Observed(observation)
    }
}

/// A measurement that needs nothing of the target's files or memory, and so passes the resolver unchanged.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Observation {
    /// What the target's cgroup allowed it since the last such event.
    CgroupStats(Box<CgroupStats>),
    Switch {
        tid: Tid,
        switch: Switch,
    },
    /// The off-CPU sampler found that the thread has run since it was [`EventKind::Waiting`].
    Moved {
        tid: Tid,
    },
    Traced {
        pid: Pid,
        tid: Tid,
        trace: Trace,
    },
    Tracing {
        tracer: Tracer,
        state: Tracing,
    },
    /// What traced events cost from now on.
    HitCosts(HitCosts),
    /// What a tracer missed in its last pause.
    MissedEvents {
        tracer: Tracer,
        unseen: MissedEvents,
    },
    LostTraces {
        tracer: Tracer,
        count: u64,
    },
    /// What a thread used since its last such event, and the CPU it last ran on.
    Used {
        tid: Tid,
        usage: Box<Usage>,
        cpu: Option<u32>,
    },
    /// The thread had no perf events since its last [`Self::Used`].
    Unsampled {
        tid: Tid,
    },
    /// The thread works in step with the kernel's clock ticks, so their user and system time is wrong.
    InStep {
        tid: Tid,
        /// The CPU time in each mode that unbiased samples have found since the last such event.
        user: Nanos,
        system: Nanos,
    },
    /// The CPU time of the whole target since the start, with the threads and children that ended unseen.
    TotalCpu(Nanos),
    /// The cycles and instructions of the whole target since the last such event, with those of brief threads.
    TotalCounts(Box<Usage>),
    /// The CPUs that the threads which ran may run on.
    Allowed(Vec<u32>),
    /// What other processes have run on those CPUs since the last such event, while the target was queued.
    Neighbours(Box<Neighbours>),
    LostSamples(u64),
    /// What a thread's lost samples would have weighed. It comes beside their count, and is an estimate.
    Missed {
        tid: Tid,
        weight: Weight,
    },
    LostSwitches(u64),
    /// Requests that completed since the last such event.
    Requests(Box<Requests>),
    /// A figure that the target printed.
    ReportedMetric(Box<ReportedMetric>),
    /// What can be measured from now on.
    Access(Box<Access>),
    /// Something the user should know about this recording.
    Notice(Text),
    /// The next tick is the last.
    Ending,
}

impl Observation {
    pub fn at(self, time: Nanos) -> Event {
        EventKind::Observed(self).at(time)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Switch {
    In,
    /// Left the CPU while still ready to run.
    Preempted,
    Blocked,
    /// Became ready to run, through an interrupt.
    Woken,
    /// Became ready to run, through something that this thread did.
    WokenBy(Tid),
}

impl Switch {
    pub fn is_wakeup(self) -> bool {
        matches!(self, Self::Woken | Self::WokenBy(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub pid: Pid,
    pub tid: Tid,
    pub weight: Weight,
    /// Absent once an exiting thread has dropped its address space.
    pub registers: Option<Registers>,
    /// User memory from the stack pointer up.
    pub stack: Vec<u8>,
    /// Return addresses that the kernel found by following frame pointers, innermost first.
    pub callers: Vec<u64>,
    /// Kernel addresses, innermost first.
    pub kernel: Vec<u64>,
    /// The thread was in the kernel, whether or not its frames there can be seen.
    pub in_kernel: bool,
}

/// What is known of the descriptor that a thread waits for.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum AwaitedIo {
    /// There is none, or it has no name.
    #[default]
    Unknown,
    Known(Endpoint),
    /// Looking it up now would cost too much. If the wait lasts, it is sampled again.
    Postponed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub pid: Pid,
    pub tid: Tid,
    pub reason: WaitReason,
    /// Its address.
    pub futex: Option<u64>,
    pub futex_pattern: Option<FutexPattern>,
    /// The thread whose end it waits for.
    pub joined: Option<Tid>,
    pub io: AwaitedIo,
    /// Only the stack pointer and the program counter, and those only with the right to trace it.
    pub registers: Option<Registers>,
    /// User memory from the stack pointer up.
    pub stack: Vec<u8>,
    /// Names, innermost first.
    pub kernel: Arc<[Text]>,
    /// About how far apart the looks are.
    pub period: Nanos,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Trace {
    SyscallEnter {
        number: u32,
        descriptor: i32,
    },
    SyscallExit {
        number: u32,
        result: i64,
    },
    /// `frame` is the stack pointer that the call began with.
    Call {
        function: Text,
        edge: CallEdge,
        frame: u64,
        hit: Hit,
    },
    /// An allocator's function returns this address. `frame` is the stack pointer that the call began with.
    Allocated {
        address: u64,
        frame: u64,
        hit: Hit,
    },
    Freed {
        address: u64,
        hit: Hit,
    },
}

impl Trace {
    pub fn hit(&self) -> Hit {
        match self {
            Self::SyscallEnter { .. } => Hit::SyscallEnter,
            Self::SyscallExit { .. } => Hit::SyscallExit,
            Self::Call { hit, .. } | Self::Allocated { hit, .. } | Self::Freed { hit, .. } => *hit,
        }
    }

    pub fn tracer(&self) -> Tracer {
        match self {
            Self::Call { function, .. } => Tracer::Calls(function.clone()),
            Self::Allocated { .. } | Self::Freed { .. } => Tracer::Allocations,
            Self::SyscallEnter { .. } | Self::SyscallExit { .. } => Tracer::Syscalls,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum CallEdge {
    Enter,
    /// An entry that a call which has already begun may jump to.
    EnterOrContinue,
    Leave,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Tracing {
    On,
    /// To stay within the budget.
    Paused,
    /// With the reason, unless the user ended it.
    Off(Option<Text>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct StackRead {
    /// The reading began then, and had ended by the time of its event.
    pub began: Nanos,
    /// Addresses and the bytes there, in order. It is the very same allocation as in the thread's previous read, if nothing changed.
    pub parts: Arc<[(u64, Vec<u8>)]>,
}

/// How much running a sample stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Weight {
    Time(Nanos),
    /// No time at all, but so many of another event.
    Count(SampledEvent, u64),
}

impl Weight {
    /// How many of its event a sample stands for.
    pub fn period(self) -> u64 {
        let (Self::Time(Nanos(period)) | Self::Count(_, period)) = self;
        period
    }

    pub fn with_period(mut self, new: u64) -> Self {
        let (Self::Time(Nanos(period)) | Self::Count(_, period)) = &mut self;
        *period = new;
        self
    }

    pub fn times(self, factor: u32) -> Self {
        self.with_period(self.period() * u64::from(factor))
    }
}

/// An event that is sampled beside CPU time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum SampledEvent {
    /// These two have no stacks. They give each function its IPC.
    Cycles,
    Instructions,
    /// The one that [`Access::event`] names.
    Chosen,
    Faults,
    /// Bytes of one allocation.
    Allocated,
}
