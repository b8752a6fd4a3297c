//! The data that every other layer speaks: [`Event`]s going in and the [`Recording`] they become.
//!
//! No I/O happens here, and nothing else in the crate is imported.

mod base;
mod code;
mod events;
#[cfg(test)]
pub mod fixture;
mod measurements;
mod recording;

pub use base::fields::Fields;
pub use base::figure::{Figure, Format};
pub use base::table::{Id, Table};
pub use base::text::Text;
pub use base::units::{
    DataId, EndpointId, FileOffset, FrameId, FrameKey, FunctionId, LockId, ModuleId, Nanos, NanosRange, Pid,
    SeriesId, StackId, StackKey, TaskId, Tid,
};
pub use code::frame::{Frame, Function, Location, Marker, Module, Origin, SourceLine, Tier, Unnamed};
pub use code::listings::{Excerpt, Listings};
pub use code::site::{Branch, BranchTarget, Cause, CodePattern, Role, Site};
pub use events::hints::{
    Capture, CaptureNeeds, HintReceivers, HintSenders, StackRanges, StackRequest, StackRoot, WaitHints,
    hint_channels,
};
pub use events::imported::{Column, FileSummary, Imported, ImportedSeries, SummedSamples};
pub use events::lock_word::{FutexPattern, LockWord, LockWordRequest};
pub use events::mapping::{FileId, Mapping};
pub use events::perf_record;
pub use events::probe::{Hit, HitCost, HitCosts, Probe, ProbePurpose, SizeFactor};
pub use events::raw::{
    AwaitedIo, CallEdge, Event, EventKind, Observation, Sample, SampledEvent, StackRead, Switch, Trace,
    Tracing, Wait, Weight,
};
pub use events::registers::Registers;
pub use events::resolved::{
    AccessVerdict, GoroutineGroup, LockOwner, Resolved, ResolvedEvent, ResolvedSample, ResolvedWait,
    UnwoundStack,
};
pub use events::syscall::{SyscallEffect, syscall_name};
pub use events::writer::EventWriter;
pub use measurements::cgroup_stats::{CgroupStats, Delay, Delays};
pub use measurements::data::{AccessedData, CACHE_LINE, Caches, DataKind, DataObject, SharedWord};
pub use measurements::endpoint::{Endpoint, EndpointKind, IoOperation};
pub use measurements::histogram::Histogram;
pub use measurements::neighbours::{Neighbour, Neighbours};
pub use measurements::process_state::{ProcessState, ResidentSize};
pub use measurements::reported_metric::{Better, ReportedMetric};
pub use measurements::requests::Requests;
pub use measurements::timing::{Coverage, LatencyBucket, MissedEvents, Span, Timing, Tracer};
pub use measurements::usage::{Stat, Usage};
pub use measurements::wait::{Lock, LockKind, WaitReason};
pub use recording::entries::{Entries, Entry, Flags};
pub use recording::interval::{Activity, Interval, Track};
pub use recording::labels::{LabelSet, LabelSetId};
pub use recording::meta::{
    Ability, Access, Cpu, Limitation, Machine, Meta, PerfScope, Sampler, StallUnit, Trigger,
};
pub use recording::order::{SPIKE_SURROUNDINGS, Slice};
pub use recording::recorder::Recorder;
pub use recording::spike::{Spike, SpikeSubject};
pub use recording::{Basis, Provenance, Recording, Series, StackNode, Task, TaskKey, Unit};
