//! Defines uprobes in tracefs's `uprobe_events`. Each set of them becomes one tracepoint.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::OFlags;

use super::tracepoint::{
    ALLOCATED, ALLOCATION, ENTRY, ENTRY_OR_JUMP, FREE, RETURN, RETURNED, RecordLayout, Tracepoint, WRAPPER,
};
use super::uprobe_cleanup::UprobeCleanup;
use crate::model::{Hit, Pid, Probe, ProbePurpose, SizeFactor};
use crate::process::proc;
use crate::source::tracefs::Tracefs;

/// Where a probe finds the first three arguments, the return address, and at a `ret` the result.
const ARGUMENTS: [&str; 3] =
    if cfg!(target_arch = "x86_64") { ["%di", "%si", "%dx"] } else { ["%x0", "%x1", "%x2"] };
const RETURN_ADDRESS: &str = if cfg!(target_arch = "x86_64") { "+0(%sp)" } else { "%lr" };
const RESULT: &str = if cfg!(target_arch = "x86_64") { "%ax" } else { "%x0" };
const ONE: &str = "\\1";

/// The uprobes of one tracer. They are removed when this is dropped, or by the cleanup process when we die.
pub struct UprobeDefinitions {
    tracefs: Tracefs,
    cleanup: UprobeCleanup,
    /// `uprobe_events`, opened to append, because truncating it would remove everyone's uprobes.
    list: File,
}

/// Process ids are unique only within their namespace.
fn group_prefix() -> String {
    format!("stalltop_{}_", std::fs::metadata("/proc/self/ns/pid").map_or(0, |about| about.ino()))
}

fn fetch_arguments(purpose: ProbePurpose, hit: Hit) -> String {
    let hit = Hit::PROBES.iter().position(|&known| known == hit).unwrap_or_default();
    let fetch = |factor| if let SizeFactor::Argument(at) = factor { ARGUMENTS[at] } else { ONE };
    let (kind, [a, b]) = match purpose {
        ProbePurpose::Entry { is_jumped_to } => (if is_jumped_to { ENTRY_OR_JUMP } else { ENTRY }, [ONE; 2]),
        ProbePurpose::Return => (RETURN, [ONE; 2]),
        ProbePurpose::Returned => (RETURNED, [ONE; 2]),
        ProbePurpose::Allocation { size, wraps, .. } => {
            (if wraps { WRAPPER } else { ALLOCATION }, size.map(fetch))
        }
        ProbePurpose::AllocationReturn => (ALLOCATED, [RESULT, ONE]),
        ProbePurpose::AllocationClear => (ALLOCATED, [ARGUMENTS[0], ONE]),
        ProbePurpose::Free => (FREE, [ONE; 2]),
    };
    let frees = matches!(purpose, ProbePurpose::Free | ProbePurpose::Allocation { frees: true, .. });
    let freed = if frees { ARGUMENTS[0] } else { "\\0" };
    format!(
        "kind=\\{kind}:u64 frame=%sp:u64 returns={RETURN_ADDRESS}:u64 a={a}:u64 b={b}:u64 hit=\\{hit}:u64 freed={freed}:u64"
    )
}

impl UprobeDefinitions {
    pub fn new() -> io::Result<Self> {
        let tracefs = Tracefs::open()?;
        let mut list = tracefs.file("uprobe_events", OFlags::WRONLY | OFlags::APPEND)?;
        // Removes the uprobes of any stalltop that was killed together with its cleanup process.
        let prefix = format!("p:{}", group_prefix());
        for name in tracefs.read("uprobe_events")?.lines().filter_map(|line| line.split(' ').next()) {
            let owner = name.strip_prefix(&prefix).and_then(|rest| rest.split('/').next()?.parse().ok());
            if owner.is_some_and(|owner| proc::stat(Pid(owner)).is_err()) {
                match list.write_all(format!("-{}\n", &name[1..]).as_bytes()) {
                    Ok(()) => log::info!("removed the stale uprobe {name}"),
                    Err(error) => log::warn!("cannot remove the stale uprobe {name}: {error}"),
                }
            }
        }
        Ok(Self { cleanup: UprobeCleanup::start(list.try_clone()?)?, tracefs, list })
    }

    /// Makes one tracepoint of all these uprobes.
    pub fn define(&mut self, probes: &[(&File, Probe)]) -> io::Result<Tracepoint> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name =
            format!("{}{}/probe{}", group_prefix(), proc::own_pid(), NEXT.fetch_add(1, Ordering::Relaxed));
        self.cleanup.register(&name)?;
        let mut entries = BTreeSet::new();
        let mut exits = BTreeSet::new();
        for (file, Probe { offset, purpose }) in probes {
            let mut instruction = [0; 4];
            file.read_at(&mut instruction, offset.0)?;
            let hit = Hit::of_instruction(instruction);
            match purpose {
                ProbePurpose::Return
                | ProbePurpose::Returned
                | ProbePurpose::AllocationReturn
                | ProbePurpose::AllocationClear => exits.insert(hit),
                ProbePurpose::Entry { .. } | ProbePurpose::Allocation { .. } | ProbePurpose::Free => {
                    entries.insert(hit)
                }
            };
            // The file is named by its descriptor, so that it is the very file that was read, wherever
            // its path leads by now.
            let line = format!(
                "p:{name} /proc/self/fd/{}:{:#x} {}\n",
                file.as_raw_fd(),
                offset.0,
                fetch_arguments(*purpose, hit)
            );
            self.list.write_all(line.as_bytes()).inspect_err(|error| {
                log::warn!("the kernel refuses a uprobe at offset {:#x}: {error}", offset.0);
            })?;
        }
        log::info!("defined {} uprobes as the tracepoint {name}", probes.len());
        let layout = RecordLayout::Probe(self.tracefs.offset(&name, "kind")?);
        Ok(Tracepoint {
            id: self.tracefs.id(&name)?,
            layout,
            idle_process: Some(self.cleanup.pid()),
            copies_stacks: probes.iter().any(|(_, probe)| probe.purpose.needs_stack()),
            entries,
            exits,
        })
    }
}
