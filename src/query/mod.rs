//! Queries of a [`Recording`](crate::model::Recording), with a folder for each topic. Every query is a pure function.
//!
//! A query starts from a [`Scope`], which selects a time, some threads and a series. `stalls` lies below it, and the
//! other topics build on it; `findings` and `compare` draw on most of them.
//!
//! May import `resolve::disasm` and `model`.

mod attribution;
mod chart;
mod code;
mod compare;
mod data;
mod findings;
mod latency;
mod processes;
mod scope;
mod spikes;
mod stalls;
pub mod stats;
mod summary;
mod threads;
mod tree;
mod triggers;
mod waits;

pub use attribution::{Attribution, Contributor, author, is_managed, is_own, own_functions};
pub use chart::{FlameChart, busiest_thread};
pub use code::{
    Allocated, Cost, Costs, HotRegion, LineTime, Listing, ListingRow, allocations, busiest_lines, regions,
};
pub use compare::{
    Comparison, Difference, FunctionChange, NameMatcher, Normalisation, PoolChange, WaitChange, metric,
};
pub use data::{SharedLine, SharedOffset, StalledData, Waiter, cache_sizes, shared_lines, stalled_data};
pub use findings::{BACKEND_SATURATED, Finding, findings};
pub use latency::{Durations, Latency, SlowCalls, default_latency, growth, latencies, spans};
pub use processes::{Growth, ProcessFigures, goroutine_count, goroutine_growth, processes, program_names};
pub use scope::{Group, LabelFilter, Scope, ScopeCache, WaitKind, WaitSite, Window};
pub use spikes::{ExplainedSpike, SpikeTracker, spikes, spikes_at_any_time};
pub use stalls::Stalls;
pub use summary::{PerRequest, Quality, Resource, ResourcePressure, Summary, history};
pub use threads::{GroupStats, Grouping, Rates, StallBasis, busy_rows, rows};
pub use tree::{
    CallEdges, CallTree, CallersAndCallees, CodeSource, Fold, Folds, FrameClass, Hot, HotFunction, Matches,
    NodeId, RuntimeWork, SearchIndex, is_programs_own, sources,
};
pub use triggers::{Condition, Firing, Triggers};
pub use waits::{
    Awaited, Contention, DeadlockedThread, Holder, ThreadStates, ThreadStatus, awaited, blocked_by,
    deadlocks, is_beneath_reader, spinners,
};

/// Reasons for an absent figure that several topics give.
const NO_LOAD: &str = "no load is running; add --load URL";
const NOT_IN_FILE: &str = "the imported file does not say";

/// `part` as a percentage of `whole`, or zero if `whole` is not above zero.
pub fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole * 100.0 } else { 0.0 }
}

#[cfg(test)]
mod tests;
