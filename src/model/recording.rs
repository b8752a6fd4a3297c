//! The one model that the screen, snapshots, reports and exports all query.

use std::sync::Arc;

use super::{
    Frame, FrameId, Function, FunctionId, Id, Interval, Listings, Meta, Module, ModuleId, Nanos, Pid,
    SeriesId, StackId, Table, TaskId, Text, Tid,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    /// Of the event that the series is named for.
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    Measured,
    Estimated,
}

/// A quantity that is attributed to stacks.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub name: Text,
    pub unit: Unit,
    pub provenance: Provenance,
    /// Otherwise each entry has only the running function, which makes no flame.
    pub has_stacks: bool,
}

impl Series {
    pub const CYCLES: &str = "cycles";
    pub const INSTRUCTIONS: &str = "instructions";
    pub const PAGE_FAULTS: &str = "page-faults";
}

/// Identifies a thread for good: the kernel reuses ids, and compaction renumbers [`TaskId`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskKey {
    pub tid: Tid,
    /// When it started or was first seen, since the start of the recording.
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
    /// In order and without gaps.
    pub intervals: Vec<Arc<Interval>>,
}

impl Recording {
    pub fn duration(&self) -> Nanos {
        self.intervals.last().map_or(Nanos::ZERO, |last| last.end)
    }

    pub fn series_named(&self, name: &str) -> Option<SeriesId> {
        self.series.iter().position(|series| *series.name == *name).map(SeriesId::from_index)
    }

    /// The series that can be shown as a flame.
    pub fn flames(&self) -> impl Iterator<Item = (SeriesId, &Series)> {
        (0..).map(SeriesId).zip(&self.series).filter(|(_, series)| series.has_stacks)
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
