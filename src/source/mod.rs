//! Turns what the kernel knows about a target into raw [`Event`]s, from perf, ptrace and /proc, and finds out which
//! of those this machine allows.
//!
//! Each kind of event has a [`Source`]. [`Sources`] runs them together, over one process table.
//!
//! May import `loadgen`, `process`, `model` and `sys`.

mod access;
mod cgroup_stats;
mod neighbours;
mod offcpu;
mod overhead;
mod perf;
mod pmu;
mod proc_files;
mod process_sizes;
mod ptrace;
mod set;
mod stack_reader;
mod start;
mod thread_stats;
pub mod tracefs;
pub mod uprobe;

use std::os::fd::RawFd;
use std::sync::{Arc, LazyLock};

pub use access::{Capabilities, SamplerChoice};
pub use overhead::TracerBudget;
pub use perf::{PerfScopeChoice, may_share_events};
pub use pmu::{CounterChoice, EventChoice};
pub use proc_files::machine::{machine, sysctl};
pub use ptrace::{
    helper_cpu as ptrace_helper_cpu, refusal as ptrace_refusal, serve_as_helper as serve_as_ptrace_helper,
};
pub use set::Sources;
pub use start::{SourceSettings, Started, start};
pub use tracefs::tracing_gap;

use self::proc_files::machine::online_cpus;
use crate::loadgen::LoadAdjustment;
use crate::model::{Access, Event, Nanos, Observation, Text};
use crate::process::{Change, ProcessTable};
use crate::sys::limits::{self, DescriptorShares};

/// Something that reports events. All its methods run on the event loop's thread, and must not wait for the target
/// or for its files. A source that has to wait does so on a thread of its own.
pub trait Source: Send {
    /// Adds the descriptors that become readable when the source should be drained early.
    fn descriptors(&self, _descriptors: &mut Vec<RawFd>) {}

    /// Nothing but those descriptors calls for a drain before the end of the interval.
    fn is_idle(&self) -> bool {
        true
    }

    /// Reports what has been gathered. The events of all sources are then merged in the order of their times, and
    /// those later than [`Context::time`] are kept for the next drain.
    fn drain(&mut self, _context: &mut Context) {}

    /// Runs after each drain, once the process table is up to date.
    fn after_drain(&mut self, _context: &mut Context) {}

    /// Reports totals, at the end of each interval. Sources are polled in the order in which they were added.
    fn poll(&mut self, _context: &mut Context) {}

    /// Runs for each change to the process table, before the event that reports that change.
    fn on_change(&mut self, _change: &Change, _context: &mut Context) {}

    /// Sees every source's events.
    fn observe(&mut self, _events: &[Event], _table: &ProcessTable) {}

    fn handle(&mut self, _message: &Message, _context: &mut Context) {}

    /// Runs once after the last poll, unless the recording is abandoned. The source is dropped after it.
    fn finish(&mut self, _context: &mut Context) {}
}

/// What the user asks of a source while it runs.
pub enum Message {
    StartPtrace,
    /// Starts timing the calls of a function, or stops.
    ToggleTiming(Text),
    ChangeLoad(LoadAdjustment),
}

/// Why a poll is the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Deadline,
    TargetEnded,
    /// The user has ended the recording, and waits for it.
    Stopped,
    /// Nobody waits for it.
    Abandoned,
}

/// What all sources share.
pub struct Context {
    /// The time of this drain or poll, on the monotonic clock.
    pub time: Nanos,
    pub ending: Option<Ending>,
    pub table: ProcessTable,
    /// What can be measured. Call [`Self::report_access`] after a change.
    pub access: Access,
    pub overhead: Overhead,
    pub out: Vec<Event>,
}

/// What the sources tell each other, to keep within `--max-overhead` together.
pub struct Overhead {
    pub tracers: Arc<TracerBudget>,
    /// The context switches that records have shown, and that the hardware counters have not been charged for.
    pub switches: u64,
    /// About what the hardware counters cost the target between the last two polls.
    pub counters_cost: Nanos,
}

impl Context {
    pub fn report(&mut self, observation: Observation) {
        self.out.push(observation.at(self.time));
    }

    pub fn report_access(&mut self) {
        self.report(Observation::Access(self.access.clone().into()));
    }

    pub fn notice(&mut self, notice: impl Into<Text>) {
        self.report(Observation::Notice(notice.into()));
    }
}

/// Raises the limit on descriptors, and divides it.
pub fn descriptors() -> DescriptorShares {
    static SHARES: LazyLock<DescriptorShares> =
        LazyLock::new(|| DescriptorShares::of(limits::raise_descriptors(), 2 * online_cpus().len()));
    *SHARES
}

pub fn now() -> Nanos {
    crate::sys::clock::monotonic().into()
}
