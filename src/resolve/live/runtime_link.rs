//! Connects one process to the reader of its runtime.

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::namespace_ids::NamespaceIds;
use crate::model::{EventWriter, Location, ModuleId, Nanos, Pid, Resolved, Tid};
use crate::process::{proc, redact};
use crate::resolve::unwind::RuntimeGuide;
use crate::runtime::{self, AttachError, Image, Memory, Poller, Process, Reader, Runtime};

/// What has been read of a runtime's code is trusted for this long.
const TRUST_PERIOD: Nanos = Nanos::millis(100);
/// A runtime that is still starting is tried again after this time, which doubles up to the second.
const FIRST_RETRY: Nanos = Nanos::millis(5);
const LONGEST_RETRY: Nanos = Nanos::millis(2000);
/// Threads are renamed seldom, so all are named again only this often, and later by this much for each.
const NAMING_PERIOD: Nanos = Nanos::millis(5000);
const NAMING_PERIOD_PER_THREAD: Nanos = Nanos::millis(20);
/// A new thread is tried at this many ticks, since its runtime may not know it yet.
const NAMING_TRIES: u8 = 3;
const MAX_THREAD_IDS: usize = 20_000;

/// Gives the memory of a process.
pub type MemoryOf = fn(Pid) -> Arc<dyn Memory>;

/// What the readers of all processes share.
pub struct RuntimeAccess {
    pub memory_of: MemoryOf,
    pub poller: Poller,
}

enum State {
    NotAttached,
    Reading(Box<dyn Reader>),
    /// The runtime cannot be read, so only a perf map can name its code.
    Failed,
}

pub struct RuntimeLink {
    pid: Pid,
    runtime: &'static dyn Runtime,
    module: ModuleId,
    image: Image,
    state: State,
    /// When to try to attach again, or to check what the reader remembers.
    due: Nanos,
    retry: Nanos,
    /// The threads that are waiting for their names, with the tries that each has left, and when all get new ones.
    unnamed: FxHashMap<Tid, u8>,
    naming_due: Nanos,
}

/// Tries whether the memory of the process can be read.
fn probe(pid: Pid, runtime: &dyn Runtime, image: &Image) -> io::Result<usize> {
    proc::read_memory(pid, image.variable(runtime.facts().marker_symbol).unwrap_or(0), &mut [0])
}

fn report_pauses_and_renames(reader: &mut dyn Reader, pid: Pid, out: &mut EventWriter) {
    for length in reader.pauses() {
        out.define(Resolved::GcPause { pid, length });
    }
    for frame in reader.renamed_frames() {
        out.name(Location::Managed(frame.id), frame.chain);
    }
}

impl RuntimeLink {
    pub fn new(pid: Pid, runtime: &'static dyn Runtime, module: ModuleId, image: Image) -> Self {
        Self {
            pid,
            runtime,
            module,
            image,
            state: State::NotAttached,
            due: Nanos::ZERO,
            retry: FIRST_RETRY,
            unnamed: FxHashMap::default(),
            naming_due: Nanos::ZERO,
        }
    }

    pub fn for_child(&self, child: Pid) -> Self {
        Self::new(child, self.runtime, self.module, self.image.clone())
    }

    pub fn is_at_same_place(&self, other: &Self) -> bool {
        self.module == other.module && self.image.bias == other.image.bias
    }

    /// Whether the frames of the runtime's functions come from its memory, or will once it has started.
    pub fn finds_frames(&self) -> bool {
        self.runtime.facts().has_own_frames && !matches!(self.state, State::Failed)
    }

    fn attach(&self, out: &mut EventWriter, access: &RuntimeAccess) -> State {
        let pid = self.pid;
        let language = self.runtime.facts().language;
        if let Err(error) = probe(pid, self.runtime, &self.image) {
            if error.kind() != io::ErrorKind::PermissionDenied {
                return State::NotAttached;
            }
            log::warn!("cannot read the memory of process {pid}: {error}");
            if self.finds_frames() {
                out.notice(format!(
                    "stalltop may not read the target's memory, which has its {language} functions; try sudo"
                ));
            }
            return State::Failed;
        }
        let process = Process {
            memory: (access.memory_of)(pid),
            image: self.image.clone(),
            poller: access.poller.clone(),
        };
        match runtime::attach(self.runtime, &process) {
            Ok(reader) => {
                log::info!("reading the {language} frames of process {pid} from its memory");
                State::Reading(reader)
            }
            Err(AttachError::NotReady) => State::NotAttached,
            Err(AttachError::Unsupported(version)) => {
                out.notice(format!(
                    "{version} cannot be read from outside, so only a perf map can name its functions"
                ));
                State::Failed
            }
        }
    }

    /// The reader for a sample at `time` on the monotonic clock, if the runtime can be read by now.
    pub fn guide(
        &mut self,
        out: &mut EventWriter,
        access: &RuntimeAccess,
        time: Nanos,
    ) -> Option<RuntimeGuide<'_>> {
        if time >= self.due {
            match &mut self.state {
                State::NotAttached => {
                    self.state = self.attach(out, access);
                    self.due = time + self.retry;
                    self.retry = (self.retry + self.retry).min(LONGEST_RETRY);
                }
                State::Reading(reader) => {
                    // The last samples of a process come after its end, and what is known must do for them.
                    if probe(self.pid, self.runtime, &self.image).is_ok() {
                        reader.expire();
                    }
                    self.due = time + TRUST_PERIOD;
                    report_pauses_and_renames(&mut **reader, self.pid, out);
                }
                State::Failed => {}
            }
        }
        let State::Reading(reader) = &mut self.state else { return None };
        self.runtime
            .facts()
            .has_own_frames
            .then_some(RuntimeGuide { reader: &mut **reader, module: self.module })
    }

    /// The reader, if the runtime is being read.
    pub fn reader(&mut self) -> Option<&mut dyn Reader> {
        if let State::Reading(reader) = &mut self.state { Some(&mut **reader) } else { None }
    }

    /// The thread is new, or the kernel's name for it has changed.
    pub fn note_thread(&mut self, tid: Tid) {
        if self.finds_frames() && self.unnamed.len() < MAX_THREAD_IDS {
            self.unnamed.insert(tid, NAMING_TRIES);
        }
    }

    /// Reports the collector's pauses, and the names that the program has given its threads. `time` counts from the
    /// start of the recording.
    pub fn tick(&mut self, out: &mut EventWriter, ids: &mut NamespaceIds, time: Nanos) {
        let State::Reading(reader) = &mut self.state else { return };
        let pid = self.pid;
        report_pauses_and_renames(&mut **reader, pid, out);
        if time >= self.naming_due && self.finds_frames() {
            self.unnamed = proc::threads(pid).map(|tid| (tid, NAMING_TRIES)).collect();
            self.naming_due =
                time + NAMING_PERIOD + Nanos(NAMING_PERIOD_PER_THREAD.0 * self.unnamed.len() as u64);
        }
        // The main thread's name is that of the process.
        for (tid, tries) in
            std::mem::take(&mut self.unnamed).into_iter().filter(|&(tid, _)| tid != pid.main_thread())
        {
            let State::Reading(reader) = &mut self.state else { return };
            match reader.thread_name(ids.own(tid)) {
                Some(name) => {
                    out.push(time, Resolved::ThreadRenamed { tid, name: redact::runtime_thread_name(&name) })
                }
                None if tries > 1 => _ = self.unnamed.insert(tid, tries - 1),
                None => {}
            }
        }
    }
}
