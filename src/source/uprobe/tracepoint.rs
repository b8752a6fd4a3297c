//! Describes a tracepoint that a tracer listens to: how to read its records, and what one record costs the target.

use std::collections::BTreeSet;
use std::io;

use crate::model::{Hit, HitCosts, NanosRange, Pid};
use crate::source::tracefs::Tracefs;

/// How to read the records of one tracepoint. Each number is the offset at which its own fields begin.
#[derive(Clone, Copy)]
pub enum RecordLayout {
    SyscallEnter(usize),
    SyscallExit(usize),
    Probe(usize),
}

/// The values of a uprobe record's `kind` field, which says what the uprobe is for.
pub const ENTRY: u64 = 0;
pub const ENTRY_OR_JUMP: u64 = 1;
pub const RETURN: u64 = 2;
pub const RETURNED: u64 = 3;
pub const ALLOCATION: u64 = 4;
pub const WRAPPER: u64 = 5;
pub const ALLOCATED: u64 = 6;
pub const FREE: u64 = 7;

/// One of the kernel's tracepoints, or a set of our uprobes.
#[derive(Clone)]
pub struct Tracepoint {
    pub id: u64,
    pub layout: RecordLayout,
    /// For uprobes, a process of ours that does not run, on which an event can keep the tracepoint registered.
    pub(super) idle_process: Option<Pid>,
    /// Its records need a copy of the stack.
    pub(super) copies_stacks: bool,
    /// The kinds of hit that begin a call, and those that end one.
    pub(super) entries: BTreeSet<Hit>,
    pub(super) exits: BTreeSet<Hit>,
}

impl Tracepoint {
    /// The tracepoints at the entry of every system call, and at the exit.
    pub fn syscalls(tracefs: &Tracefs) -> io::Result<[Tracepoint; 2]> {
        let tracepoint = |event, layout: fn(usize) -> RecordLayout| -> io::Result<Tracepoint> {
            Ok(Tracepoint {
                id: tracefs.id(event)?,
                layout: layout(tracefs.offset(event, "id")?),
                idle_process: None,
                copies_stacks: false,
                entries: [Hit::SyscallEnter].into(),
                exits: [Hit::SyscallExit].into(),
            })
        };
        Ok([
            tracepoint("raw_syscalls/sys_enter", RecordLayout::SyscallEnter)?,
            tracepoint("raw_syscalls/sys_exit", RecordLayout::SyscallExit)?,
        ])
    }

    /// The price of the mean record. Where calls have exits, those are taken to be half of the records.
    pub(super) fn price(&self, prices: &HitCosts) -> NanosRange {
        let range =
            |hits: &BTreeSet<Hit>| hits.iter().map(|hit| prices[hit].total()).reduce(NanosRange::union);
        match (range(&self.entries), range(&self.exits)) {
            (Some(entry), Some(exit)) => (entry + exit).half(),
            (entry, exit) => entry.or(exit).unwrap_or_default(),
        }
    }
}
