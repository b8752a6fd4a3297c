//! The records of the section TIME.

use std::collections::BTreeMap;

use prost::Message;

use super::Tracer;

/// Entries of one series in the next [`Interval`], as columns of equal length.
#[derive(Message)]
pub struct Entries {
    #[prost(uint32, tag = 1)] pub series: u32,
    #[prost(uint32, repeated, tag = 2)] pub tasks: Vec<u32>,
    /// Each entry's stack minus that of the entry before it in this record. Small numbers compress far better.
    #[prost(sint32, repeated, tag = 3)] pub stack_steps: Vec<i32>,
    #[prost(uint32, repeated, tag = 4)] pub flags: Vec<u32>,
    /// A [`LabelSet`](super::LabelSet) counted from 1, or 0 for no labels.
    #[prost(uint32, repeated, tag = 5)] pub label_sets: Vec<u32>,
    #[prost(uint32, repeated, tag = 6)] pub counts: Vec<u32>,
    #[prost(uint64, repeated, tag = 7)] pub weights: Vec<u64>,
}

/// What one thread did in the next [`Interval`].
#[derive(Message)]
pub struct Activity {
    #[prost(uint32, tag = 1)] pub task: u32,
    /// The values are in the order of `Stat`.
    #[prost(uint64, repeated, tag = 2)] pub usage: Vec<u64>,
    #[prost(message, repeated, tag = 3)] pub timings: Vec<Timing>,
    #[prost(btree_map = "uint32, uint64", tag = 4)] pub placement: BTreeMap<u32, u64>,
    #[prost(message, optional, tag = 5)] pub process: Option<ProcessState>,
}

#[derive(Message)]
pub struct ProcessState {
    #[prost(uint64, tag = 1)] pub resident_bytes: u64,
    #[prost(uint64, tag = 2)] pub anonymous_bytes: u64,
    #[prost(string, optional, tag = 3)] pub title: Option<String>,
}

#[derive(Message)]
pub struct Timing {
    #[prost(message, required, tag = 1)] pub span: Span,
    #[prost(message, required, tag = 2)] pub histogram: Histogram,
    #[prost(message, required, tag = 3)] pub shortest: Histogram,
    #[prost(uint64, tag = 4)] pub missed: u64,
    #[prost(uint64, tag = 5)] pub nested: u64,
    #[prost(uint64, tag = 6)] pub bytes: u64,
}

#[derive(Message)]
pub struct Span {
    #[prost(uint32, tag = 1)] pub kind: u32,
    /// The name of the function or the system call.
    #[prost(string, tag = 2)] pub name: String,
}

/// The buckets that are in use, as columns of equal length.
#[derive(Message)]
pub struct Histogram {
    /// Each bucket's highest value minus that of the bucket before it.
    #[prost(uint64, repeated, tag = 1)] pub value_steps: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)] pub counts: Vec<u64>,
}

/// Closes an interval. The [`Entries`] and [`Activity`] records since the previous one belong to it.
#[derive(Message)]
pub struct Interval {
    #[prost(uint64, tag = 1)] pub length: u64,
    /// How many series had begun by then.
    #[prost(uint32, tag = 2)] pub tracks: u32,
    #[prost(message, optional, tag = 3)] pub requests: Option<Requests>,
    #[prost(message, repeated, tag = 4)] pub metrics: Vec<ReportedMetric>,
    #[prost(message, required, tag = 5)] pub cgroup: CgroupStats,
    #[prost(btree_map = "uint32, uint64", tag = 6)] pub touched: BTreeMap<u32, u64>,
    #[prost(message, repeated, tag = 7)] pub coverage: Vec<Coverage>,
    #[prost(uint64, tag = 8)] pub lost_samples: u64,
    #[prost(uint64, tag = 9)] pub lost_switches: u64,
    #[prost(uint64, tag = 10)] pub cost: u64,
    #[prost(uint64, tag = 11)] pub neighbours_measured: u64,
    #[prost(message, repeated, tag = 12)] pub neighbours: Vec<Neighbour>,
    #[prost(message, optional, tag = 13)] pub order: Option<Order>,
}

/// What each thread did when, as columns of equal length. Times are in microseconds since the start of the interval.
#[derive(Message)]
pub struct Order {
    #[prost(uint32, repeated, tag = 1)] pub tasks: Vec<u32>,
    #[prost(uint32, repeated, tag = 2)] pub stacks: Vec<u32>,
    /// Each slice's start minus the end of the slice before it.
    #[prost(sint64, repeated, tag = 3)] pub gaps: Vec<i64>,
    #[prost(uint64, repeated, tag = 4)] pub lengths: Vec<u64>,
}

#[derive(Message)]
pub struct Neighbour {
    #[prost(int32, tag = 1)] pub pid: i32,
    #[prost(string, tag = 2)] pub name: String,
    #[prost(uint64, tag = 3)] pub cpu: u64,
}

#[derive(Message)]
pub struct Requests {
    #[prost(message, required, tag = 1)] pub latency: Histogram,
    #[prost(message, required, tag = 2)] pub service: Histogram,
    #[prost(btree_map = "string, uint64", tag = 3)] pub errors: BTreeMap<String, u64>,
    #[prost(btree_map = "string, uint64", tag = 4)] pub statuses: BTreeMap<String, u64>,
    #[prost(uint64, tag = 5)] pub bytes: u64,
    #[prost(uint64, tag = 6)] pub due: u64,
    #[prost(uint64, tag = 7)] pub sent: u64,
    #[prost(uint64, tag = 8)] pub late: u64,
    #[prost(uint64, tag = 9)] pub length: u64,
    #[prost(uint64, tag = 10)] pub flight: u64,
    #[prost(uint64, tag = 11)] pub running: u64,
    #[prost(uint64, tag = 12)] pub queued: u64,
    #[prost(uint32, tag = 13)] pub open: u32,
    #[prost(uint32, tag = 14)] pub connections: u32,
    #[prost(double, optional, tag = 15)] pub rate: Option<f64>,
    #[prost(message, repeated, tag = 16)] pub backends: Vec<Backend>,
}

#[derive(Message)]
pub struct Backend {
    #[prost(int32, tag = 1)] pub pid: i32,
    #[prost(string, tag = 2)] pub address: String,
}

#[derive(Message)]
pub struct ReportedMetric {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(uint32, tag = 2)] pub better: u32,
    #[prost(string, tag = 3)] pub unit: String,
    #[prost(double, tag = 4)] pub value: f64,
}

#[derive(Message)]
pub struct CgroupStats {
    #[prost(bool, tag = 1)] pub contained: bool,
    #[prost(uint64, optional, tag = 2)] pub quota: Option<u64>,
    #[prost(uint64, optional, tag = 3)] pub memory: Option<u64>,
    #[prost(uint64, optional, tag = 4)] pub memory_limit: Option<u64>,
    /// The keys are places in the order of `Delay`.
    #[prost(btree_map = "uint32, uint64", tag = 5)] pub delays: BTreeMap<u32, u64>,
}

#[derive(Message)]
pub struct Coverage {
    #[prost(message, required, tag = 1)] pub tracer: Tracer,
    #[prost(uint64, tag = 2)] pub wanted: u64,
    #[prost(uint64, tag = 3)] pub traced: u64,
    #[prost(uint64, tag = 4)] pub kept: u64,
    #[prost(uint64, tag = 5)] pub lost: u64,
    #[prost(uint64, tag = 6)] pub cost: u64,
    #[prost(uint64, tag = 7)] pub unseen_pause: u64,
    #[prost(uint64, tag = 8)] pub unseen_least: u64,
    #[prost(uint64, tag = 9)] pub unseen_most: u64,
}

/// A spike comes after the intervals that it lies in.
#[derive(Message)]
pub struct Spike {
    #[prost(uint64, tag = 1)] pub from: u64,
    #[prost(uint64, tag = 2)] pub to: u64,
    #[prost(uint32, tag = 3)] pub subject: u32,
    /// Only the subject `Span` has this.
    #[prost(message, optional, tag = 4)] pub span: Option<Span>,
    #[prost(uint64, tag = 5)] pub peak: u64,
    #[prost(uint64, tag = 6)] pub usual: u64,
}
