//! The records of format version 2, as Protocol Buffers messages.
//!
//! A new field takes one line here, one in `encode/` and one in `decode/`. Give it a tag that its message has never
//! had. It is zero or empty in earlier files, so make it `optional` if zero is a valid value. A released tag keeps its
//! type and its meaning for good.
//!
//! A record refers to a row of a table by its number from 0, and comes after that row. Times are in nanoseconds, and the
//! numbers of enum variants are in `enums.rs`. A field without a comment means what the model's field of that name does.

mod timeline;

use std::collections::BTreeMap;

use prost::{Message, Oneof};

pub use self::timeline::*;

/// A section is a sequence of these, each with one record. `record` is `None` for a kind that this release does not know.
#[derive(Message)]
pub struct Envelope {
    #[prost(oneof = "Record", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20")]
    pub record: Option<Record>,
}

/// A new kind must be a message or a string, and its tag must also be listed in [`Envelope`].
#[derive(Oneof)]
pub enum Record {
    #[prost(string, tag = 1)] Label(String),
    #[prost(string, tag = 2)] Note(String),
    #[prost(message, tag = 3)] Meta(Box<Meta>),
    #[prost(message, tag = 4)] Series(Series),
    #[prost(message, tag = 5)] Module(Module),
    #[prost(message, tag = 6)] Function(Function),
    #[prost(message, tag = 7)] SourceFile(SourceFile),
    #[prost(message, tag = 8)] Frame(Frame),
    #[prost(message, tag = 9)] Stacks(Stacks),
    #[prost(message, tag = 10)] Task(Task),
    #[prost(message, tag = 11)] Lock(Lock),
    #[prost(message, tag = 12)] AccessedData(AccessedData),
    #[prost(message, tag = 13)] LabelSet(LabelSet),
    #[prost(message, tag = 14)] Entries(Entries),
    #[prost(message, tag = 15)] Activity(Activity),
    #[prost(message, tag = 16)] Interval(Box<Interval>),
    #[prost(message, tag = 17)] Spike(Spike),
    #[prost(message, tag = 18)] Routine(Routine),
    #[prost(message, tag = 19)] Excerpt(Excerpt),
    #[prost(message, tag = 20)] Endpoint(Endpoint),
}

/// The most rows that a writer puts into one record of columns.
pub const BATCH_ROWS: usize = 4096;

// The section META.

/// The label and the note are records of their own, so that they can be replaced without decoding this one.
#[derive(Message)]
pub struct Meta {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(int32, optional, tag = 2)] pub exit_status: Option<i32>,
    #[prost(int32, repeated, tag = 3)] pub pids: Vec<i32>,
    #[prost(string, repeated, tag = 4)] pub command: Vec<String>,
    #[prost(uint64, tag = 5)] pub started: u64,
    #[prost(string, tag = 6)] pub version: String,
    #[prost(message, required, tag = 7)] pub machine: Machine,
    #[prost(btree_map = "string, string", tag = 8)] pub settings: BTreeMap<String, String>,
    #[prost(message, required, tag = 9)] pub access: Access,
    #[prost(uint32, repeated, tag = 10)] pub allowed_cpus: Vec<u32>,
    #[prost(string, repeated, tag = 11)] pub notices: Vec<String>,
    #[prost(message, repeated, tag = 12)] pub refusals: Vec<Refusal>,
    #[prost(message, optional, tag = 13)] pub trigger: Option<Trigger>,
}

#[derive(Message)]
pub struct Trigger {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(uint64, tag = 2)] pub time: u64,
    /// The start and the end of the moment. They are equal if there is none.
    #[prost(uint64, tag = 3)] pub from: u64,
    #[prost(uint64, tag = 4)] pub to: u64,
    #[prost(string, tag = 5)] pub summary: String,
    #[prost(string, tag = 6)] pub finding: String,
}

#[derive(Message)]
pub struct Machine {
    #[prost(string, tag = 1)] pub host: String,
    #[prost(string, tag = 2)] pub kernel: String,
    #[prost(string, tag = 3)] pub arch: String,
    #[prost(string, tag = 4)] pub cpu: String,
    #[prost(uint32, tag = 5)] pub cpus: u32,
    #[prost(message, repeated, tag = 6)] pub topology: Vec<Cpu>,
    #[prost(message, optional, tag = 7)] pub caches: Option<Caches>,
}

#[derive(Message)]
pub struct Cpu {
    #[prost(uint32, tag = 1)] pub number: u32,
    #[prost(uint32, tag = 2)] pub core: u32,
    #[prost(uint32, tag = 3)] pub node: u32,
}

#[derive(Message)]
pub struct Caches {
    #[prost(uint64, optional, tag = 1)] pub core: Option<u64>,
    #[prost(uint64, optional, tag = 2)] pub last: Option<u64>,
}

#[derive(Message)]
pub struct Access {
    #[prost(uint32, tag = 1)] pub sampler: u32,
    /// Only the sampler `Cycles` has this.
    #[prost(uint64, tag = 2)] pub cycles_per_second: u64,
    #[prost(uint32, tag = 3)] pub frequency: u32,
    #[prost(uint32, optional, tag = 4)] pub lowered_from: Option<u32>,
    #[prost(uint32, tag = 5)] pub uncovered_threads: u32,
    #[prost(bool, tag = 6)] pub has_uncovered_thread_run: bool,
    #[prost(string, optional, tag = 7)] pub event: Option<String>,
    #[prost(uint32, tag = 8)] pub stall_unit: u32,
    /// The keys are those of `Ability::key`.
    #[prost(btree_map = "string, message", tag = 9)] pub gaps: BTreeMap<String, Limitation>,
    #[prost(uint32, tag = 10)] pub perf_scope: u32,
}

#[derive(PartialEq, Message)]
pub struct Limitation {
    #[prost(string, tag = 1)] pub reason: String,
    #[prost(string, optional, tag = 2)] pub remedy: Option<String>,
}

#[derive(Message)]
pub struct Refusal {
    #[prost(message, required, tag = 1)] pub tracer: Tracer,
    #[prost(string, tag = 2)] pub reason: String,
}

#[derive(Message)]
pub struct Tracer {
    #[prost(uint32, tag = 1)] pub kind: u32,
    #[prost(string, tag = 2)] pub function: String,
}

// The section TABL.

#[derive(Message)]
pub struct Series {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(uint32, tag = 2)] pub unit: u32,
    #[prost(uint32, tag = 3)] pub basis: u32,
    #[prost(uint32, tag = 4)] pub provenance: u32,
    #[prost(bool, tag = 5)] pub has_stacks: bool,
    #[prost(uint32, tag = 6)] pub decimals: u32,
}

#[derive(Message)]
pub struct Module {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(string, tag = 2)] pub path: String,
    #[prost(string, optional, tag = 3)] pub build_id: Option<String>,
    #[prost(uint32, tag = 4)] pub origin: u32,
}

#[derive(Message)]
pub struct Function {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(string, tag = 2)] pub module: String,
    #[prost(uint32, tag = 3)] pub origin: u32,
    #[prost(uint32, optional, tag = 4)] pub unnamed: Option<u32>,
    /// Present if the function is unnamed because it is a marker.
    #[prost(message, optional, tag = 5)] pub marker: Option<Marker>,
}

#[derive(Message)]
pub struct Marker {
    #[prost(uint32, tag = 1)] pub kind: u32,
    #[prost(uint32, tag = 2)] pub wait_reason: u32,
}

#[derive(Message)]
pub struct SourceFile {
    #[prost(string, tag = 1)] pub path: String,
}

#[derive(Message)]
pub struct Frame {
    #[prost(message, required, tag = 1)] pub location: Location,
    #[prost(uint32, repeated, tag = 2)] pub functions: Vec<u32>,
    /// For each of `lines`, its [`SourceFile`] counted from 1, or 0 if the line is not known.
    #[prost(uint32, repeated, tag = 3)] pub files: Vec<u32>,
    #[prost(uint32, repeated, tag = 4)] pub lines: Vec<u32>,
    #[prost(message, optional, tag = 5)] pub site: Option<Site>,
    #[prost(uint32, optional, tag = 6)] pub tier: Option<u32>,
}

/// `kind` says which of the other fields apply.
#[derive(Message)]
pub struct Location {
    #[prost(uint32, tag = 1)] pub kind: u32,
    #[prost(uint32, tag = 2)] pub module: u32,
    #[prost(uint64, tag = 3)] pub address: u64,
    #[prost(uint32, tag = 4)] pub generation: u32,
    #[prost(uint32, tag = 5)] pub function: u32,
    #[prost(message, optional, tag = 6)] pub marker: Option<Marker>,
}

impl Location {
    pub const NATIVE: u32 = 0;
    pub const JIT: u32 = 1;
    pub const NAMED: u32 = 2;
    pub const MARKER: u32 = 3;
    /// Its number is in `address`.
    pub const MANAGED: u32 = 4;
}

/// Each place in the code is stored as its distance back from the frame's address, which keeps the numbers short.
#[derive(Message)]
pub struct Site {
    #[prost(uint64, tag = 1)] pub routine: u64,
    #[prost(sint64, tag = 2)] pub block: i64,
    #[prost(sint64, tag = 3)] pub culprit: i64,
    #[prost(uint32, tag = 4)] pub ordinary: u32,
    #[prost(uint32, tag = 5)] pub loads: u32,
    #[prost(uint32, tag = 6)] pub role: u32,
    /// Only the roles `After` and `Within` have this.
    #[prost(uint32, tag = 7)] pub cause: u32,
    #[prost(uint32, tag = 8)] pub pattern: u32,
    #[prost(message, optional, tag = 9)] pub target: Option<BranchTarget>,
}

#[derive(Message)]
pub struct BranchTarget {
    #[prost(sint64, tag = 1)] pub offset: i64,
    #[prost(message, optional, tag = 2)] pub branch: Option<Branch>,
}

#[derive(Message)]
pub struct Branch {
    #[prost(sint64, tag = 1)] pub offset: i64,
    #[prost(sint64, tag = 2)] pub block: i64,
}

/// The next rows of the table of stacks, as columns of equal length.
#[derive(Message)]
pub struct Stacks {
    /// How many rows back the caller is, or 0 for a root.
    #[prost(uint32, repeated, tag = 1)] pub caller_distances: Vec<u32>,
    #[prost(uint32, repeated, tag = 2)] pub frames: Vec<u32>,
}

#[derive(Message)]
pub struct Task {
    #[prost(int32, tag = 1)] pub pid: i32,
    #[prost(int32, tag = 2)] pub tid: i32,
    #[prost(string, tag = 3)] pub name: String,
    #[prost(uint64, tag = 4)] pub start: u64,
    #[prost(uint64, optional, tag = 5)] pub end: Option<u64>,
    #[prost(uint32, optional, tag = 6)] pub last_cpu: Option<u32>,
}

#[derive(Message)]
pub struct Lock {
    #[prost(int32, tag = 1)] pub pid: i32,
    #[prost(uint64, tag = 2)] pub address: u64,
    #[prost(string, optional, tag = 3)] pub name: Option<String>,
    #[prost(uint32, tag = 4)] pub kind: u32,
}

#[derive(Message)]
pub struct Endpoint {
    #[prost(uint32, tag = 1)] pub kind: u32,
    #[prost(string, tag = 2)] pub name: String,
    #[prost(uint32, tag = 3)] pub operation: u32,
    #[prost(int32, optional, tag = 4)] pub pid: Option<i32>,
}

#[derive(Message)]
pub struct AccessedData {
    #[prost(string, tag = 1)] pub name: String,
    #[prost(uint32, tag = 2)] pub kind: u32,
    #[prost(string, tag = 3)] pub program: String,
    #[prost(message, optional, tag = 4)] pub word: Option<SharedWord>,
}

#[derive(Message)]
pub struct SharedWord {
    #[prost(int32, tag = 1)] pub pid: i32,
    #[prost(uint64, tag = 2)] pub address: u64,
    #[prost(uint32, tag = 3)] pub bytes: u32,
    #[prost(bool, tag = 4)] pub is_write: bool,
    #[prost(uint64, optional, tag = 5)] pub offset: Option<u64>,
}

#[derive(Message)]
pub struct LabelSet {
    #[prost(uint32, optional, tag = 1)] pub lock: Option<u32>,
    #[prost(uint32, optional, tag = 2)] pub data: Option<u32>,
    #[prost(uint32, optional, tag = 3)] pub latency: Option<u32>,
    #[prost(uint32, optional, tag = 4)] pub endpoint: Option<u32>,
    #[prost(message, optional, tag = 5)] pub blocker: Option<TaskKey>,
}

#[derive(Message)]
pub struct TaskKey {
    #[prost(int32, tag = 1)] pub tid: i32,
    #[prost(uint64, tag = 2)] pub start: u64,
}

// The section CODE.

#[derive(Message)]
pub struct Routine {
    #[prost(message, required, tag = 1)] pub start: Location,
    #[prost(bytes = "vec", tag = 2)] pub machine_code: Vec<u8>,
}

#[derive(Message)]
pub struct Excerpt {
    #[prost(string, tag = 1)] pub path: String,
    #[prost(bool, tag = 2)] pub is_newer: bool,
    #[prost(btree_map = "uint32, string", tag = 3)] pub lines: BTreeMap<u32, String>,
}
