//! The one model that the screen, snapshots, reports and exports all query.

pub(super) mod entries;
mod excerpt;
pub(super) mod interval;
pub(super) mod labels;
pub(super) mod meta;
pub mod order;
pub mod recorder;
pub(super) mod retention;
mod rolling;
pub(super) mod spike;

use std::sync::Arc;

use crate::model::{
    Ability, AccessedData, DataId, Endpoint, EndpointId, Frame, FrameId, Function, FunctionId, Id, Interval,
    LabelSet, LabelSetId, Listings, Lock, LockId, Meta, Module, ModuleId, Nanos, Pid, Sampler, SeriesId,
    Spike, StackId, Table, TaskId, Text, Tid, Tracer, WaitReason,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Unit {
    Nanoseconds,
    /// Occurrences of the event that the series is named for.
    Count,
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Provenance {
    Measured,
    Estimated,
}

/// Where the entries of a series come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Basis {
    Samples,
    /// Samples of threads that are off the CPU.
    Waits,
    /// The series has no entries of its own. It is the sum of CPU time and the waits.
    Wall,
    Allocations,
    /// The part of wall time that was in calls of the function that the series is named for.
    Calls,
    /// Waits for other threads. An entry's task is the waiter, and its stack says what the blocker was doing.
    Holders,
    /// The same, but where the blocker itself waited for a thread, the stack is that of the last in the chain.
    Blockers,
    Goroutines,
    /// The bytes that have been allocated and not freed.
    Unfreed,
}

impl Basis {
    /// Whether the series is a level and not a sum over time. Its weights are multiplied by [`Interval::millis`],
    /// so that merged intervals hold its mean.
    pub fn is_level(self) -> bool {
        matches!(self, Self::Goroutines | Self::Unfreed)
    }

    /// Whether the series holds time that threads have waited.
    pub fn has_waits(self) -> bool {
        matches!(self, Self::Waits | Self::Wall | Self::Holders | Self::Blockers)
    }
}

/// A quantity that is attributed to stacks.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Series {
    pub name: Text,
    pub unit: Unit,
    pub basis: Basis,
    pub provenance: Provenance,
    /// Whether the entries have call stacks. If not, each has only the running function, which gives no flame
    /// graph.
    pub has_stacks: bool,
    /// Weights are stored as integers, so fractional weights are multiplied by ten to this power.
    pub decimals: u8,
}

impl Series {
    pub const CYCLES: &str = "cycles";
    pub const INSTRUCTIONS: &str = "instructions";
    pub const PAGE_FAULTS: &str = "page-faults";
    pub const OFF_CPU: &str = "off-CPU";
    pub const WALL: &str = "wall";
    pub const HOLDERS: &str = "holders";
    pub const BLOCKERS: &str = "blockers";
    pub const GOROUTINES: &str = "goroutines";
    pub const UNFREED: &str = "unfreed";
    pub const ALLOCATED: &str = "allocated";
    pub const ALLOCATIONS: &str = "allocations";
    /// The series of an imported file that does not say what it counts.
    pub const SAMPLES: &str = "samples";

    /// The name without perf's PMU prefix and modifiers: `cpu_core/cycles:ppp/` and `cycles:u` are both `cycles`.
    pub fn event(&self) -> &str {
        let name =
            self.name.split('/').nth(1).and_then(|inner| inner.split(',').next()).unwrap_or(&self.name);
        let is_modifier = |letter| "ukhIGHpPSDWeb".contains(letter);
        name.rsplit_once(':').filter(|split| split.1.chars().all(is_modifier)).map_or(name, |split| split.0)
    }

    /// Whether the weights are bare sample counts, from a file that does not say what was sampled.
    pub fn is_sample_count(&self) -> bool {
        *self.name == *Self::SAMPLES
    }

    /// The tracer that produces this series, if it comes from one.
    pub fn tracer(&self) -> Option<Tracer> {
        match self.basis {
            Basis::Allocations => Some(Tracer::Allocations),
            Basis::Calls => Some(Tracer::Calls(self.name.clone())),
            _ => None,
        }
    }

    pub fn new(name: &str, unit: Unit, basis: Basis) -> Self {
        let is_measured = matches!(basis, Basis::Samples | Basis::Allocations | Basis::Unfreed);
        let provenance = if is_measured { Provenance::Measured } else { Provenance::Estimated };
        Self { name: name.into(), unit, basis, provenance, has_stacks: true, decimals: 0 }
    }
}

/// Identifies a thread for the whole recording. The kernel reuses thread ids, and compaction renumbers [`TaskId`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskKey {
    pub tid: Tid,
    /// When the thread started or was first seen, measured from the start of the recording.
    pub start: Nanos,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub key: TaskKey,
    pub pid: Pid,
    pub name: Text,
    pub end: Option<Nanos>,
    pub last_cpu: Option<u32>,
}

impl Task {
    /// The name of the one task of a file that does not tell threads apart.
    pub const ALL: &str = "[all]";
    /// The name of the task that holds the CPU time of threads and processes which ended before it could be read.
    pub const ENDED: &str = "[ended]";
}

/// A stack is its innermost frame and the stack of its callers, which always has a lower id.
/// The innermost frame of a sample holds the exact address that was running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackNode {
    pub caller: Option<StackId>,
    pub frame: FrameId,
}

/// Cloning is cheap, and a clone does not change while recording goes on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    pub meta: Arc<Meta>,
    pub series: Vec<Series>,
    pub modules: Table<ModuleId, Module>,
    pub functions: Table<FunctionId, Function>,
    pub frames: Table<FrameId, Frame>,
    pub stacks: Table<StackId, StackNode>,
    pub tasks: Table<TaskId, Task>,
    pub listings: Arc<Listings>,
    pub label_sets: Arc<Vec<LabelSet>>,
    pub locks: Table<LockId, Lock>,
    pub endpoints: Table<EndpointId, Endpoint>,
    /// The data that samples were stalled on.
    pub data: Table<DataId, AccessedData>,
    /// The intervals are in order of time and have no gaps.
    pub intervals: Vec<Arc<Interval>>,
    /// The spikes that were detected while recording. Their intervals are never merged with others.
    pub spikes: Vec<Spike>,
}

impl Recording {
    pub fn duration(&self) -> Nanos {
        self.intervals.last().map_or(Nanos::ZERO, |last| last.end)
    }

    /// The start of the first interval. It is zero unless older intervals have been dropped.
    pub fn start(&self) -> Nanos {
        self.intervals.first().map_or(Nanos::ZERO, |first| first.start)
    }

    /// The time that a snapshot opens on, if that is not all of it.
    pub fn moment(&self) -> Option<(Nanos, Nanos)> {
        self.meta.trigger.as_ref()?.moment.filter(|&(_, to)| to <= self.duration())
    }

    /// Whether the target's threads were followed while they ran: when they started and ended, and the CPU time,
    /// context switches and faults that the kernel counted for each. Without that, there are only sums of samples.
    pub fn has_thread_stats(&self) -> bool {
        match self.meta.access.sampler {
            Sampler::None | Sampler::CpuClock | Sampler::Cycles { .. } | Sampler::Ptrace => true,
            Sampler::Imported => false,
        }
    }

    /// Whether the primary series is CPU time that adds up to what the kernel counted. Only such samples have stalls.
    pub fn has_cpu_time(&self) -> bool {
        let is_sampled_time =
            |series: &Series| series.basis == Basis::Samples && series.unit == Unit::Nanoseconds;
        self.has_thread_stats() && self.series.first().is_none_or(is_sampled_time)
    }

    /// Whether there are waits or latencies to show, or a known reason why there are none.
    pub fn has_latencies(&self) -> bool {
        let has_durations = |interval: &Arc<Interval>| {
            interval.requests.is_some()
                || interval.activity.iter().any(|(_, activity)| !activity.timings.is_empty())
        };
        self.has_thread_stats() || self.waits().is_some() || self.intervals.iter().any(has_durations)
    }

    /// Whether the recording knows how long it took.
    pub fn has_duration(&self) -> bool {
        self.intervals.last().is_none_or(|last| last.end > Nanos::ZERO)
    }

    /// Whether the recording knows when its samples were taken, so that a time range can be selected.
    pub fn has_sample_times(&self) -> bool {
        self.has_thread_stats() || self.intervals.len() > 1
    }

    /// Whether the recording tells threads apart.
    pub fn has_threads(&self) -> bool {
        self.has_thread_stats() || self.tasks.rows().any(|task| *task.name != *Task::ALL)
    }

    /// Whether samples in the kernel have the kernel's own stack.
    pub fn has_kernel_stacks(&self) -> bool {
        let access = &self.meta.access;
        access.sampler.is_perf() && access.gap(Ability::KernelStacks).is_none()
    }

    /// Whether each sample says if its stack was unwound to the thread's entry point.
    pub fn has_unwind_status(&self) -> bool {
        self.has_thread_stats()
    }

    /// Whether the recording knows how much CPU time the profiler used.
    pub fn has_own_cost(&self) -> bool {
        self.has_thread_stats() || self.intervals.iter().any(|interval| interval.cost > Nanos::ZERO)
    }

    /// Whether the recording knows the options that it was made with, such as its sampler and its load.
    pub fn has_settings(&self) -> bool {
        self.has_thread_stats() || !self.meta.settings.is_empty()
    }

    /// Whether any frame has a source line or an instruction.
    pub fn has_code(&self) -> bool {
        self.frames.rows().any(|frame| frame.site.is_some() || !frame.lines.is_empty())
    }

    /// Finds a series by its name or its event. The series of timed functions are skipped, because a function may
    /// have any name.
    pub fn series_named(&self, name: &str) -> Option<SeriesId> {
        self.series_where(|series| *series.name == *name && series.basis != Basis::Calls)
            .or_else(|| self.series_where(|series| series.event() == name && series.basis == Basis::Samples))
    }

    pub fn calls_of(&self, function: &str) -> Option<SeriesId> {
        self.series_where(|series| *series.name == *function && series.basis == Basis::Calls)
    }

    pub fn waits(&self) -> Option<SeriesId> {
        self.series_of(Basis::Waits)
    }

    pub fn series_of(&self, basis: Basis) -> Option<SeriesId> {
        self.series_where(|series| series.basis == basis)
    }

    pub fn labels(&self, id: LabelSetId) -> LabelSet {
        match id {
            LabelSetId::NONE => LabelSet::default(),
            LabelSetId(place) => self.label_sets[place as usize - 1],
        }
    }

    /// Whether samples were classified by the data addresses that they accessed. Snapshots of version 0.1 were not.
    pub fn has_addresses(&self) -> bool {
        self.meta.machine.caches.is_some()
    }

    /// The reason for the wait that `stack` ends in, or `None` if it is a stack on the CPU.
    pub fn reason(&self, stack: StackId) -> Option<WaitReason> {
        self.functions[self.chain(stack)[0]].wait_reason()
    }

    fn series_where(&self, wanted: impl Fn(&Series) -> bool) -> Option<SeriesId> {
        self.series.iter().position(wanted).map(SeriesId::from_index)
    }

    /// The series that can be shown as a flame of their own.
    pub fn flames(&self) -> impl Iterator<Item = (SeriesId, &Series)> {
        (0..)
            .map(SeriesId)
            .zip(&self.series)
            .filter(|(_, series)| series.has_stacks && !matches!(series.basis, Basis::Calls | Basis::Holders))
    }

    /// What views and exports show unless asked for another: the event chosen with `-e`, or CPU time.
    pub fn default_series(&self) -> SeriesId {
        let chosen = self.meta.access.event.as_ref();
        chosen.and_then(|name| self.series_named(name)).unwrap_or(SeriesId::PRIMARY)
    }

    pub fn leaf(&self, stack: StackId) -> &Frame {
        &self.frames[self.stacks[stack].frame]
    }

    /// `stack` and the stack of each of its callers, innermost first.
    pub fn callers(&self, stack: StackId) -> impl Iterator<Item = StackId> {
        std::iter::successors(Some(stack), |&stack| self.stacks[stack].caller)
    }

    /// The inline chain of the innermost frame of `stack`, outermost first.
    pub fn chain(&self, stack: StackId) -> &[FunctionId] {
        &self.leaf(stack).functions
    }

    /// Every function in `stack`, innermost first.
    pub fn functions_of(&self, stack: StackId) -> impl Iterator<Item = FunctionId> {
        self.callers(stack).flat_map(|stack| self.chain(stack).iter().rev().copied())
    }
}
