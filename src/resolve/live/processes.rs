//! Follows the address space of each process through its mappings, forks and execs.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::dormant::DormantMappings;
use super::module_cache::ModuleCache;
use super::process_image::ProcessImage;
use crate::model::{EventWriter, Mapping, Nanos, Pid, Tid};
use crate::process::Opener;
use crate::resolve::address_space::AddressSpace;
use crate::resolve::elf::moved;

/// The source lines of a process that has ended are read later, so its opener is kept among this many.
const MAX_ENDED_PROCESSES: usize = 32;
/// Among all processes, those that have run least lately give up their binaries once more than these are mapped.
const MAX_MAPPED_BINARIES: usize = 256;

pub struct Processes {
    living: FxHashMap<Pid, ProcessImage>,
    ended: VecDeque<(Pid, Arc<Opener>)>,
    pub modules: ModuleCache,
    /// A process is dormant until it has a sample.
    is_lazy: bool,
    intervals: u64,
}

/// The image of a process whose mappings are not known yet.
fn blank(pid: Pid, is_dormant: bool) -> ProcessImage {
    let mut process = ProcessImage::new(pid, None);
    process.dormant = is_dormant.then(DormantMappings::default);
    process
}

fn image(living: &mut FxHashMap<Pid, ProcessImage>, pid: Pid, is_lazy: bool) -> &mut ProcessImage {
    living.entry(pid).or_insert_with(|| blank(pid, is_lazy))
}

impl Processes {
    pub fn new(roots: &[Pid], max_files: usize, is_lazy: bool) -> Self {
        // The openers are made now, because a command may be gone by the time that its first mapping is reported.
        let root = |&pid| (pid, ProcessImage::new(pid, Opener::of(pid).ok().map(Arc::new)));
        Self {
            living: roots.iter().map(root).collect(),
            ended: VecDeque::new(),
            modules: ModuleCache::new(max_files),
            is_lazy,
            intervals: 0,
        }
    }

    pub fn get(&self, pid: Pid) -> Option<&ProcessImage> {
        self.living.get(&pid)
    }

    pub fn get_mut(&mut self, pid: Pid) -> Option<&mut ProcessImage> {
        self.living.get_mut(&pid)
    }

    /// The process, with its binaries open.
    pub fn wake(&mut self, out: &mut EventWriter, pid: Pid) -> Option<&mut ProcessImage> {
        let process = self.living.get_mut(&pid)?;
        process.last_needed = self.intervals;
        process.list_mappings();
        if let Some(dormant) = process.dormant.take() {
            self.map_all(out, pid, dormant.listed());
            for (mapping, time) in dormant.recorded() {
                self.map(out, pid, mapping, *time);
            }
        }
        self.living.get_mut(&pid)
    }

    /// Closes binaries if too many are open. Call it after each interval.
    pub fn release_unused(&mut self) {
        if self.is_lazy && self.modules.mapped_binaries() > MAX_MAPPED_BINARIES {
            let interval = self.intervals;
            let mut idle = Vec::from_iter(self.living_mut().filter(|process| process.last_needed < interval));
            idle.sort_by_key(|process| process.last_needed);
            let count = idle.len().div_ceil(2);
            for process in &mut idle[..count] {
                **process = blank(process.pid, true);
            }
        }
        self.intervals += 1;
        self.modules.release_unused();
    }

    /// The living processes that are not dormant.
    pub fn living_mut(&mut self) -> impl Iterator<Item = &mut ProcessImage> {
        self.living.values_mut().filter(|process| process.dormant.is_none())
    }

    /// The opener of a process that lives, or has ended lately.
    pub fn opener(&self, pid: Pid) -> Option<&Opener> {
        match self.living.get(&pid) {
            Some(process) => process.opener.as_deref(),
            None => self.ended.iter().find(|(ended, _)| *ended == pid).map(|(_, opener)| &**opener),
        }
    }

    pub fn fork(&mut self, parent: Pid, child: Pid) {
        let copy = self.living.get_mut(&parent).map(|parent| {
            parent.list_mappings();
            parent.fork(child)
        });
        self.living.insert(child, copy.unwrap_or_else(|| blank(child, self.is_lazy)));
    }

    /// Tells the process's runtime that a thread is new, or has been renamed.
    pub fn note_thread(&mut self, pid: Pid, tid: Tid) {
        if self.is_lazy {
            image(&mut self.living, pid, true);
        }
        let Some(process) = self.living.get_mut(&pid) else { return };
        process.ids.note_thread(tid);
        if let Some(link) = &mut process.link {
            link.note_thread(tid);
        }
    }

    pub fn exec(&mut self, pid: Pid) {
        let process = image(&mut self.living, pid, self.is_lazy);
        let has_run = process.has_run;
        *process = ProcessImage::new(pid, process.opener.take());
        process.has_run = has_run;
        process.dormant = self.is_lazy.then(|| DormantMappings::of(&[]));
    }

    /// Forgets a process that has ended, and returns it.
    pub fn exit(&mut self, pid: Pid) -> Option<ProcessImage> {
        let process = self.living.remove(&pid)?;
        if let Some(opener) = &process.opener {
            opener.note_exit();
            if process.has_run {
                self.ended.truncate(MAX_ENDED_PROCESSES - 1);
                self.ended.push_front((pid, opener.clone()));
            }
        }
        Some(process)
    }

    /// Replaces all that is mapped, as read from /proc.
    pub fn map_all(&mut self, out: &mut EventWriter, pid: Pid, mappings: &[Mapping]) {
        let process = image(&mut self.living, pid, self.is_lazy);
        if let Some(dormant) = &mut process.dormant {
            *dormant = DormantMappings::of(mappings);
            return;
        }
        process.space = AddressSpace::default();
        // Without perf's records, an exec shows only in that the runtime's binary is gone or has moved.
        let link = process.link.take();
        process.runtime = None;
        process.has_own_opener = false;
        // The largest come first, in case there are descriptors for only some.
        let mut mappings = Vec::from_iter(mappings);
        mappings
            .sort_by_key(|mapping| (!mapping.is_vdso(), Reverse(mapping.range.end - mapping.range.start)));
        for mapping in &mappings {
            self.modules.map(out, process, mapping, None);
        }
        if let Some(link) =
            link.filter(|old| process.link.as_ref().is_some_and(|new| new.is_at_same_place(old)))
        {
            process.link = Some(link);
        }
        if mappings.iter().any(|mapping| moved::may_be_copy(mapping)) {
            restore_moved_code(&mut self.modules, out, process);
        }
    }

    /// Adds a mapping that was seen being made, at `time` on the monotonic clock.
    pub fn map(&mut self, out: &mut EventWriter, pid: Pid, mapping: &Mapping, time: Nanos) {
        let process = image(&mut self.living, pid, self.is_lazy);
        if let Some(dormant) = &mut process.dormant {
            return dormant.add(mapping, time);
        }
        let covered = if moved::may_be_copy(mapping) {
            process.space.native_code_in(&mapping.range)
        } else {
            Vec::new()
        };
        self.modules.map(out, process, mapping, Some(time));
        for region in covered {
            // A library may have been unloaded to make room, but a program never is.
            if region.binary().is_some_and(|binary| binary.is_program()) {
                process.space.map(region);
            } else {
                restore_moved_code(&mut self.modules, out, process);
            }
        }
    }
}

/// Gives code that the process has copied over itself back to the files that it came from.
fn restore_moved_code(modules: &mut ModuleCache, out: &mut EventWriter, process: &mut ProcessImage) {
    let Some(opener) = process.opener.clone() else { return };
    for original in moved::originals(process.pid, &opener) {
        modules.map(out, process, &original, None);
    }
}
