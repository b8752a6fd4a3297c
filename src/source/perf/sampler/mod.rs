//! Owns the perf events and their ring buffers: opens events on threads or on a shared scope, and closes them.

mod read;
mod replace;

use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;

use perf_event::Counter;
use rustc_hash::FxHashMap;

use super::Ring;
use super::capture_size::CaptureSizer;
use super::coverage::DescriptorNeeds;
use super::losses::LossCounters;
use super::ring::{self, map_ring};
use super::shared_scope::SharedScope;
use super::streams::{self, ExtraEvents, Stream};
use super::wakeups::Wakeups;
use crate::model::{Ability, Access, Capture, Nanos, PerfScope, StackRoot, Tid};
use crate::source::pmu::{CpuInfo, EventCode};
use crate::source::proc_files::machine;
use crate::sys;

const MAX_SWAP_BLOCKERS: usize = 128;

pub struct PerfSampler {
    rings: Vec<Ring>,
    cpu: CpuInfo,
    streams: Vec<Stream>,
    /// What the events are opened on, unless that is each thread.
    scope: Option<SharedScope>,
    /// All events from this id on are shared ones.
    first_shared_event: u64,
    are_switches_traced: bool,
    wakeups: Option<Wakeups>,
    /// The stream of each event, by its id. The events that sample CPU time or record context switches are left out.
    streams_of_events: FxHashMap<u64, usize>,
    spare_descriptors: usize,
    pub capture_sizer: CaptureSizer,
    /// The outermost frame of each thread's stack. The bytes above it are not copied out of the rings.
    pub roots: FxHashMap<Tid, StackRoot>,
    /// The requested frequency is divided by this.
    rate_divisor: u32,
    /// The divisor of the events from before the last replacement, whose records may still be in the rings.
    previous_rate_divisor: u32,
    /// The ring of each sampling event, by its id.
    rings_of_events: FxHashMap<u64, usize>,
    /// The samples of CPU time, kept or lost, since this was last reset.
    pub samples: u64,
    replacement: Replacement,
    /// The events of context switch records are replaced only for another scope.
    switch_replacement: Replacement,
    /// A thread that starts during the attach may both inherit events and get its own, and then has each record
    /// twice. So for each thread, ring and stream, only the first event that gave a record counts.
    chosen_events: FxHashMap<RecordKey, u64>,
    /// The events of [`Self::prevent_context_swap`], by their thread.
    swap_blockers: FxHashMap<Tid, Counter>,
    /// The parent of each living thread that was started during the recording.
    parents: FxHashMap<Tid, Tid>,
    /// The context switch records and wake-ups since this was last reset.
    pub switch_records: u64,
    scratch: Vec<u8>,
    /// The size of each ring of samples.
    ring_bytes: usize,
    losses: Option<LossCounters>,
    /// Records were dropped, and mappings may have been among them.
    pub overflowed: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct RecordKey {
    tid: Tid,
    ring: usize,
    stream: usize,
}

/// The last time that the sampling events were replaced. Old and new ones overlap for a moment.
#[derive(Clone, Copy, Default)]
struct Replacement {
    /// The lowest id among the new events. The kernel gives out ids in ascending order.
    first_event: u64,
    time: Nanos,
}

impl Replacement {
    /// Whether `event` was the one in force at `time`.
    fn is_in_force(self, event: u64, time: Nanos) -> bool {
        (event >= self.first_event) == (time >= self.time)
    }
}

/// What one set of events is opened on.
#[derive(Clone, Copy)]
enum Subject {
    Thread(Tid),
    Scope,
}

impl PerfSampler {
    /// With `on_exec`, a thread's events start at its next exec instead of at once.
    pub fn new(
        access: &Access,
        cpu: CpuInfo,
        extras: ExtraEvents,
        on_exec: bool,
        spare_descriptors: usize,
    ) -> io::Result<Self> {
        let map = |cpu, bytes, switches| Ok(Ring { buffer: map_ring(cpu, bytes, bytes / 4)?, cpu, switches });
        let (rings, bytes) =
            ring::fit_rings(&machine::online_cpus(), access.gap(Ability::Switches).is_none(), map)?;
        let mut streams = streams::streams(access, extras, on_exec);
        let losses = LossCounters::new();
        if losses.is_some() {
            for stream in &mut streams {
                stream.builder.read_format(LossCounters::FORMAT);
            }
        } else {
            log::info!("this kernel counts lost samples only for a whole ring");
        }
        let mut sampler = Self {
            rings,
            cpu,
            streams,
            scope: None,
            first_shared_event: u64::MAX,
            are_switches_traced: true,
            wakeups: extras.wakeups.map(Wakeups::new),
            streams_of_events: FxHashMap::default(),
            spare_descriptors,
            capture_sizer: CaptureSizer::new(bytes, access.frequency),
            roots: FxHashMap::default(),
            rate_divisor: 1,
            previous_rate_divisor: 1,
            rings_of_events: FxHashMap::default(),
            samples: 0,
            replacement: Replacement::default(),
            switch_replacement: Replacement::default(),
            chosen_events: FxHashMap::default(),
            swap_blockers: FxHashMap::default(),
            parents: FxHashMap::default(),
            switch_records: 0,
            scratch: Vec::new(),
            ring_bytes: bytes,
            losses,
            overflowed: false,
        };
        sampler.configure(sampler.capture_sizer.current, 1);
        log::info!(
            "mapped a ring of {} KiB for samples on each of {} CPUs; a sample copies {} bytes of stack at first",
            bytes >> 10,
            sampler.cpu_count(),
            sampler.capture_sizer.current.stack_bytes
        );
        Ok(sampler)
    }

    /// Sets the capture and the rate of the events that are opened from now on.
    fn configure(&mut self, capture: Capture, rate_divisor: u32) {
        for stream in &mut self.streams {
            stream.configure(capture, rate_divisor);
        }
    }

    /// A CPU that came online after the start has no ring and no events.
    pub fn covers_cpu(&self, cpu: u32) -> bool {
        self.rings.iter().any(|ring| ring.cpu == cpu as usize)
    }

    pub fn cpu_count(&self) -> usize {
        self.rings.iter().filter(|ring| !ring.switches).count()
    }

    pub fn scope(&self) -> Option<&SharedScope> {
        self.scope.as_ref()
    }

    pub fn scope_kind(&self) -> PerfScope {
        self.scope().map_or(PerfScope::Threads, SharedScope::kind)
    }

    pub fn events_per_thread(&self) -> usize {
        self.cpu_count() * self.streams.len()
    }

    pub fn descriptor_needs(&self) -> DescriptorNeeds {
        let open: usize = self.streams.iter().map(|stream| stream.events.len()).sum();
        DescriptorNeeds {
            per_thread: self.cpu_count() * self.streams.iter().filter(|stream| !stream.is_optional).count(),
            left: self.spare_descriptors.saturating_sub(open),
        }
    }

    /// Opens one stream's event on each CPU.
    fn open(&mut self, subject: Subject, index: usize) -> io::Result<()> {
        if self.descriptor_needs().left < self.cpu_count() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let Stream { code, builder, layout, events, .. } = &mut self.streams[index];
        for (number, ring) in
            self.rings.iter().enumerate().filter(|(_, ring)| ring.switches == layout.is_none())
        {
            let Some(code) = self.cpu.on(ring.cpu, *code) else { continue };
            code.set(builder);
            // The event is opened enabled, because a child that is forked before a later enable could
            // inherit it disabled.
            let event = match (subject, &self.scope) {
                (Subject::Thread(tid), _) => builder.observe_pid(tid.0).one_cpu(ring.cpu).build()?,
                (Subject::Scope, Some(scope)) => {
                    scope.open(builder, ring.cpu, layout.is_some() || self.are_switches_traced)?
                }
                (Subject::Scope, None) => return Err(io::ErrorKind::InvalidInput.into()),
            };
            sys::perf::redirect(&event, &ring.buffer)?;
            if layout.is_some() {
                self.rings_of_events.insert(event.id(), number);
                if index > 0 {
                    self.streams_of_events.insert(event.id(), index);
                }
            }
            events.push(event);
        }
        Ok(())
    }

    /// Samples `tid` and every thread and process that it starts.
    pub fn cover(&mut self, tid: Tid) -> io::Result<()> {
        let needs = self.descriptor_needs();
        if needs.per_thread > needs.left {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        for index in 0..self.streams.len() {
            let Stream { is_optional, ref events, .. } = self.streams[index];
            if !is_optional {
                self.open(Subject::Thread(tid), index)?;
            } else if events.len() < self.spare_descriptors / 8
                && let Err(error) = self.open(Subject::Thread(tid), index)
                && error.raw_os_error() != Some(libc::ESRCH)
            {
                // The same error would come for every thread.
                static LOGGED: Once = Once::new();
                let code = self.streams[index].code;
                LOGGED.call_once(|| log::warn!("cannot sample {code:x?} on thread {tid}: {error}"));
            }
        }
        Ok(())
    }

    /// Where a child has inherited all of its parent's events, the kernel swaps the two sets at a context switch.
    /// The parent's progress towards its next sample then ends with each child, and a shell is hardly ever sampled.
    /// One event that is not inherited prevents the swap. It is opened only once the first child has ended, because
    /// the swap also makes a context switch between the two far cheaper.
    fn prevent_context_swap(&mut self, parent: Tid) {
        if self.swap_blockers.len() < MAX_SWAP_BLOCKERS
            && let Entry::Vacant(vacant) = self.swap_blockers.entry(parent)
            && let Ok(event) = EventCode::DUMMY.builder().observe_pid(parent.0).build()
        {
            vacant.insert(event);
        }
    }

    pub fn trace_wakeups_of_all(&mut self) {
        if let Some(wakeups) = &mut self.wakeups {
            wakeups.is_of_all = true;
        }
    }

    /// Times the wake-ups of these threads from now on, if that is allowed.
    pub fn trace_wakeups(&mut self, threads: impl Iterator<Item = Tid>) -> io::Result<()> {
        let Some(wakeups) = &mut self.wakeups else { return Ok(()) };
        let result = wakeups.cover(threads, &self.rings);
        if let Err(error) = &result {
            log::warn!("cannot trace wake-ups, so they stay off: {error}");
            self.wakeups = None;
        }
        result
    }

    /// Pauses context switch records and wake-ups, or resumes the former. That affects inherited events too.
    pub fn trace_switches(&mut self, on: bool) {
        self.are_switches_traced = on;
        if !on && let Some(wakeups) = &mut self.wakeups {
            wakeups.close();
        }
        for stream in self.streams.iter_mut().filter(|stream| stream.layout.is_none()) {
            stream.builder.enable_on_exec(false).enabled(on);
            for event in &mut stream.events {
                let _ = if on { event.enable() } else { event.disable() };
            }
        }
    }

    /// Closes each event whose thread has ended, along with every thread that inherited the event.
    pub fn release_ended(&mut self) {
        for stream in &mut self.streams {
            for ended in stream.events.extract_if(.., |event| sys::perf::has_hung_up(event)) {
                self.streams_of_events.remove(&ended.id());
                self.rings_of_events.remove(&ended.id());
            }
        }
    }

    /// Closes the events of all threads, which is the only way to stop them costing anything.
    pub fn close_thread_events(&mut self) {
        for stream in &mut self.streams {
            stream.events.clear();
            stream.builder.enable_on_exec(false).enabled(stream.layout.is_some() || self.are_switches_traced);
        }
        self.swap_blockers.clear();
    }

    /// Forgets the events that were closed. All their records must have been read.
    pub fn forget_closed_events(&mut self) {
        self.streams_of_events.clear();
        self.rings_of_events.clear();
        self.chosen_events.clear();
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.rings.iter().map(|ring| ring.buffer.as_raw_fd())
    }

    pub fn thread_started(&mut self, parent: Tid, tid: Tid) {
        self.parents.insert(tid, parent);
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        if let Some(parent) = self.parents.remove(&tid).filter(|_| self.scope.is_none()) {
            self.prevent_context_swap(parent);
        }
        self.swap_blockers.remove(&tid);
        for ring in 0..self.rings.len() {
            for stream in 0..self.streams.len() {
                self.chosen_events.remove(&RecordKey { tid, ring, stream });
            }
        }
    }
}
