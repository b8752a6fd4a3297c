//! Turns the raw events of a running target into resolved ones: unwinds stacks, names frames, decodes the code
//! around samples and finds the data that they wait for.

mod capture_needs;
mod data;
mod dormant;
mod frame_list;
mod frames;
mod goroutines;
mod hot_code;
mod locks;
mod module_cache;
mod namespace_ids;
mod partial_stack;
mod process_image;
mod processes;
mod runtime_link;
mod sites;
mod sockets;
mod stacks;
mod stitch;
mod waits;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use self::data::DataAccesses;
use self::frames::FrameResolver;
use self::hot_code::HotCodeCapture;
use self::processes::Processes;
use self::runtime_link::MemoryOf;
use self::sockets::AcceptedSockets;
use self::stacks::{SampleKind, StackResolver};
use self::waits::WaitResolver;
use super::symbolize::Symbolizer;
use crate::model::{
    Ability, Event, EventKind, EventWriter, HintSenders, Meta, Nanos, Observation, Recording, Registers,
    Resolved, ResolvedEvent, ResolvedSample, Sample, SampledEvent, Wait, Weight,
};
use crate::process::{redact, stalled_mounts};
use crate::runtime::MapRequests;

/// How long the end of an interval waits for symbols, so that a frame seldom shows without its name.
const SYMBOL_TIMEOUT: Duration = Duration::from_millis(40);
/// How long the end of the recording waits for symbols and debug data.
const FINAL_SYMBOL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ResolverSettings {
    /// The start of the recording on the monotonic clock.
    pub start: Nanos,
    pub debug_folders: Vec<PathBuf>,
    /// How many of the target's files may be open at once.
    pub max_files: usize,
    /// The event that the user chose to sample is one that an instruction raises itself, as a page fault is.
    pub chosen_event_traps: bool,
    /// The user has agreed that runtimes are asked to write their perf maps.
    pub may_request_maps: Arc<AtomicBool>,
    pub hints: HintSenders,
    /// The memory that runtimes are read from.
    pub memory_of: MemoryOf,
}

pub struct Resolver {
    start: Nanos,
    chosen_event_traps: bool,
    may_request_maps: Arc<AtomicBool>,
    out: EventWriter,
    processes: Processes,
    frames: FrameResolver,
    stacks: StackResolver,
    data: DataAccesses,
    waits: WaitResolver,
    sockets: AcceptedSockets,
    hot_code: HotCodeCapture,
    map_requests: MapRequests,
}

impl Resolver {
    pub fn new(meta: &Meta, settings: ResolverSettings) -> io::Result<Self> {
        let mut out = EventWriter::default();
        let symbolizer = Symbolizer::start(settings.debug_folders.clone())?;
        Ok(Self {
            start: settings.start,
            chosen_event_traps: settings.chosen_event_traps,
            may_request_maps: settings.may_request_maps,
            frames: FrameResolver::new(symbolizer, settings.memory_of, &mut out),
            out,
            processes: Processes::new(&meta.pids, settings.max_files, meta.is_of_all()),
            waits: WaitResolver::new(settings.hints.lock_words.clone()),
            stacks: StackResolver::new(settings.debug_folders, settings.hints),
            data: DataAccesses::new(meta.machine.caches.unwrap_or_default().core_or_usual()),
            sockets: AcceptedSockets::default(),
            hot_code: HotCodeCapture::default(),
            map_requests: MapRequests::default(),
        })
    }

    /// After an [`EventKind::Tick`], aggregate what [`Self::take`] gives and call [`Self::after_interval`].
    pub fn resolve(&mut self, event: Event) {
        let time = event.time - self.start;
        let out = &mut self.out;
        match event.kind {
            // The perf events open a moment before the recording starts. A wait from then would be cut to nothing.
            EventKind::Sample(_)
            | EventKind::Observed(Observation::Switch { .. } | Observation::Missed { .. })
                if event.time < self.start => {}
            EventKind::Named { pid, tid, name } => {
                out.push(time, Resolved::ThreadNamed { pid, tid, name: redact::thread_name(pid, tid, name) });
                self.processes.note_thread(pid, tid);
            }
            EventKind::Fork { parent_pid, parent_tid, pid, tid } => {
                out.push(time, Resolved::ThreadStarted { parent: parent_tid, pid, tid });
                if pid != parent_pid {
                    self.processes.fork(parent_pid, pid);
                }
                self.processes.note_thread(pid, tid);
            }
            EventKind::Exec { pid } => {
                if let Some(process) = self.processes.get(pid) {
                    self.data.end(out, process);
                }
                self.processes.exec(pid);
                out.push(time, Resolved::Exec { pid });
            }
            EventKind::Exit { tid } => out.push(time, Resolved::ThreadEnded { tid }),
            EventKind::ProcessExit { pid } => {
                if let Some(mut process) = self.processes.exit(pid) {
                    self.data.end(out, &process);
                    process.check_runtime(out, false);
                }
            }
            EventKind::Map { pid, mapping } => self.processes.map(out, pid, &mapping, event.time),
            EventKind::Maps { pid, mappings } => self.processes.map_all(out, pid, &mappings),
            EventKind::Sample(sample) => self.sample(&sample, event.time),
            EventKind::StackRead { tid, read } => {
                self.stacks.stitch(out, &mut self.frames, &mut self.processes, tid, read, event.time);
            }
            EventKind::Waiting(wait) => self.wait(&wait, event.time),
            EventKind::LockWords(words) => {
                let owners = self.waits.locks.owners(&mut self.processes, &words);
                if !owners.is_empty() {
                    out.push(time, Resolved::LockOwners(owners));
                }
            }
            EventKind::Resident { pid, size } => {
                if let Some(process) = self.processes.get_mut(pid) {
                    out.push(time, Resolved::ProcessState { pid, state: process.state(size).into() });
                }
            }
            EventKind::Observed(observation) => {
                if let Observation::Access(access) = &observation
                    && access.sampler.is_perf()
                    && access.gap(Ability::KernelStacks).is_none()
                {
                    self.frames.symbolizer.prepare_kernel();
                }
                self.sockets.observe(out, &observation);
                self.data.concurrency.observe(&observation, time);
                out.push(time, observation.into());
            }
            EventKind::Tick { cost } => self.tick(time, cost, event.time),
        }
    }

    /// `clock_time` is on the monotonic clock.
    fn sample(&mut self, sample: &Sample, clock_time: Nanos) {
        let time = clock_time - self.start;
        let kind = match sample.weight {
            Weight::Time(_) => SampleKind::Interrupt,
            Weight::Count(SampledEvent::Cycles | SampledEvent::Instructions, _) => {
                SampleKind::InnermostFrameOnly
            }
            Weight::Count(SampledEvent::Chosen, _) if !self.chosen_event_traps => SampleKind::Interrupt,
            Weight::Count(SampledEvent::Chosen | SampledEvent::Faults, _) => SampleKind::Trap,
            Weight::Count(SampledEvent::Allocated, _) => SampleKind::Probe,
        };
        let out = &mut self.out;
        let mut process = self.processes.wake(out, sample.pid);
        let unwound = self.stacks.unwind(
            out,
            &mut self.frames,
            process.as_deref_mut(),
            sample,
            kind,
            (time, clock_time),
        );
        if let Weight::Time(_) = sample.weight
            && !sample.in_kernel
            && let Some((process, frame)) = process.zip(self.stacks.innermost_frame())
        {
            self.data.observe(out, &mut self.frames, process, sample, frame, (time, clock_time));
        }
        let resolved = ResolvedSample {
            pid: sample.pid,
            tid: sample.tid,
            weight: sample.weight,
            in_kernel: sample.in_kernel,
            stack_pointer: sample.registers.as_ref().and_then(|registers| registers.get(Registers::SP)),
            stack: unwound,
        };
        out.push(time, Resolved::Sample(resolved.into()));
    }

    fn wait(&mut self, wait: &Wait, clock_time: Nanos) {
        let out = &mut self.out;
        let process = self.processes.wake(out, wait.pid);
        let blocked = self.stacks.unwind_blocked(out, &mut self.frames, process, wait, clock_time);
        let resolved = self.waits.resolve(out, self.processes.get(wait.pid), wait, blocked, clock_time);
        out.push(clock_time - self.start, Resolved::Waiting(resolved.into()));
    }

    /// Names what the runtimes' maps have gained, and notes which of those maps are out of date.
    fn check_runtimes(&mut self) {
        for process in self.processes.living_mut() {
            process.check_runtime(&mut self.out, true);
            if std::mem::take(&mut process.generated.wants_names)
                && let Some(runtime) = process.runtime
            {
                self.map_requests.want(process.pid, runtime.facts());
            }
        }
    }

    fn tick(&mut self, end: Nanos, cost: Nanos, clock_time: Nanos) {
        self.stacks.tick(&mut self.out, clock_time);
        self.check_runtimes();
        for process in self.processes.living_mut() {
            let Some(link) = &mut process.link else { continue };
            link.tick(&mut self.out, &mut process.ids, end);
            if let Some(groups) = goroutines::resolve(&mut self.out, &mut self.frames, process, clock_time) {
                self.out.push(end, Resolved::Goroutines { pid: process.pid, groups });
            }
        }
        if self.may_request_maps.load(Ordering::Relaxed) {
            for notice in self.map_requests.poll() {
                self.out.notice(notice);
            }
        }
        self.data.tick(&mut self.out, &self.processes, end);
        self.frames.symbolizer.wait_for_symbols(&mut self.out, SYMBOL_TIMEOUT);
        self.processes.modules.report_unread(&mut self.out);
        self.report_stalled_mounts();
        self.sockets.tick();
        self.out.push(end, Resolved::Tick { cost });
    }

    /// Copies the code that is hot in `recording`, which holds every event so far, and frees what is unused.
    pub fn after_interval(&mut self, recording: &Recording) {
        self.hot_code.capture_recent(&mut self.out, recording, &self.frames.sites, &self.processes);
        self.frames.sites.tick();
        self.processes.release_unused();
        if recording.needs_compaction() {
            log::info!("folding rare stacks and dead threads, of {} stacks", recording.stacks.len());
            self.out.compact();
            self.frames.forget_keys();
            self.data.forget_keys();
            self.waits.forget_keys();
        }
    }

    /// Starts naming the frames found so far, instead of waiting for the next tick.
    pub fn flush(&mut self) {
        self.frames.symbolizer.flush();
    }

    /// How many resolved events wait to be taken.
    pub fn pending(&self) -> usize {
        self.out.pending()
    }

    pub fn take(&mut self) -> Vec<ResolvedEvent> {
        self.out.take()
    }

    /// Some code has no name, and its runtime would give one if the user agreed to ask it.
    pub fn could_request_maps(&self) -> bool {
        self.map_requests.is_any_wanted() && !self.may_request_maps.load(Ordering::Relaxed)
    }

    /// Asks the runtimes for the names that are still missing, which may take seconds. The target must be alive.
    pub fn request_last_maps(&mut self) {
        if self.may_request_maps.load(Ordering::Relaxed) {
            for notice in self.map_requests.finish() {
                self.out.notice(notice);
            }
        }
        self.check_runtimes();
    }

    /// Waits for the symbols and debug data that are still being read.
    pub fn wait_for_last_symbols(&mut self) {
        if !self.frames.symbolizer.wait_for_debug_data(&mut self.out, FINAL_SYMBOL_TIMEOUT) {
            self.out.notice("some debug data was still being read or downloaded at the end");
        }
    }

    /// Copies the code that is hot in all of `recording`, which holds every event so far.
    pub fn capture_last_code(&mut self, recording: &Recording) {
        self.hot_code.capture_all(&mut self.out, recording, &self.frames.sites, &self.processes);
        self.report_stalled_mounts();
    }

    fn report_stalled_mounts(&mut self) {
        for stall in stalled_mounts() {
            self.out.notice(format!("{stall}, so code on it may lack names, callers and source lines"));
        }
    }

    #[cfg(test)]
    pub fn living_processes(&mut self) -> usize {
        self.processes.living_mut().count()
    }
}
