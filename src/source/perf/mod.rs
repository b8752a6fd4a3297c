//! Sampling with perf events.
//!
//! An inherited event cannot have a ring of its own, so each thread gets an event on each CPU, and
//! all of a CPU's events write to one ring. Switch records have events and rings of their own: a
//! storm of them then costs no samples, and a loss says which kind was lost.

mod record;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use perf_event::events::{Hardware, Software};
use perf_event::{Builder, Clock, Counter, SampleFlag};
use rustc_hash::FxHashMap;

use self::record::{Layout, Origin};
use super::{counters, machine};
use crate::model::{Ability, Access, Event, EventKind, Nanos, Sampler, Tid};
use crate::sys;

/// The kernel's limit, less room for the rest of the record.
const MAX_STACK_BYTES: usize = 63 << 10;
const MIN_STACK_BYTES: usize = 8 << 10;
/// A sample takes its whole stack allowance in the ring, used or not. Fit at least this many.
const SAMPLES_IN_A_RING: usize = 32;
const MIN_RING_BYTES: usize = 64 << 10;
/// Fields that every record ends or begins with.
const IDENTITY: SampleFlag = SampleFlag::TID.union(SampleFlag::TIME).union(SampleFlag::ID);

struct Ring {
    buffer: perf_event::Sampler,
    cpu: usize,
    switches: bool,
}

pub struct PerfSampler {
    rings: Vec<Ring>,
    sample: Builder<'static>,
    switch: Builder<'static>,
    layout: Layout,
    events: Vec<Counter>,
    spare_descriptors: usize,
    /// A thread that starts during attach may both inherit events and get its own. For each
    /// thread and ring, only the event that was heard first is listened to.
    voices: FxHashMap<(Tid, usize), u64>,
    /// Read already, but later than the last drain's cut-off.
    held: Vec<Event>,
    scratch: Vec<u8>,
    /// Records were dropped, and mappings may have been among them.
    pub overflowed: bool,
}

fn on_our_clock(mut builder: Builder<'static>) -> Builder<'static> {
    builder.clockid(Clock::MONOTONIC).sample(IDENTITY).sample_id_all(true);
    builder
}

pub fn switch_event() -> Builder<'static> {
    let mut builder = on_our_clock(Builder::new(Software::DUMMY));
    builder.context_switch(true);
    builder
}

/// Whether cycles give samples on every CPU. A guest may count them and still never interrupt.
pub fn cycles_sample(per_second: u64, kernel: bool) -> bool {
    let mut builder = Builder::new(Hardware::CPU_CYCLES);
    builder.exclude_kernel(!kernel).sample(SampleFlag::IP).sample_period((per_second / 1000).max(10_000));
    // On a hybrid CPU the generic event covers only one kind of core.
    if !machine::online_cpus().into_iter().all(|cpu| builder.clone().one_cpu(cpu).build().is_ok()) {
        return false;
    }
    let Ok(mut ring) = builder.enabled(true).build().and_then(|event| event.sampled(4096)) else {
        return false;
    };
    counters::spin(Duration::from_millis(6));
    ring.disable().is_ok() && ring.next_record().is_some_and(|record| record.ty() == record::SAMPLE)
}

/// Rings belong to events of our own, so that they outlive any thread of the target.
fn map_rings(cpus: &[usize], bytes: usize, switches: bool) -> io::Result<Vec<Ring>> {
    let kinds = [(false, bytes), (true, bytes / 8)].into_iter().take(1 + usize::from(switches));
    let ring = |cpu: usize, (switches, bytes): (bool, usize)| {
        let mut owner = on_our_clock(Builder::new(Software::DUMMY));
        owner.one_cpu(cpu).wakeup_watermark(bytes / 4);
        Ok(Ring { buffer: owner.build()?.sampled(bytes)?, cpu, switches })
    };
    cpus.iter().flat_map(|&cpu| kinds.clone().map(move |kind| ring(cpu, kind))).collect()
}

impl PerfSampler {
    /// With `on_exec`, a thread's events start at its next exec instead of at once.
    pub fn new(access: &Access, on_exec: bool, spare_descriptors: usize) -> io::Result<Self> {
        let cpus = machine::online_cpus();
        let mut bytes = ((64 << 20) / cpus.len().next_power_of_two()).clamp(1 << 20, 4 << 20);
        let rings = loop {
            match map_rings(&cpus, bytes, access.gap(Ability::Switches).is_none()) {
                Ok(rings) => break rings,
                Err(_) if bytes > MIN_RING_BYTES => bytes /= 2,
                Err(error) => return Err(error),
            }
        };
        // A fixed period, unlike a frequency, does not over-sample a thread that has just woken.
        let frequency = u64::from(access.frequency);
        let (mut sample, layout) = match access.sampler {
            Sampler::Cycles { per_second } => {
                (Builder::new(Hardware::CPU_CYCLES), Layout::cycles((per_second / frequency).max(10_000)))
            }
            _ => (Builder::new(Software::CPU_CLOCK), Layout::clock(Nanos::SECOND.0 / frequency)),
        };
        let kernel = access.gap(Ability::KernelStacks).is_none();
        // At a high rate a short stack keeps the ring from filling between two drains.
        let stack = (bytes / SAMPLES_IN_A_RING / (frequency as usize / 2000 + 1))
            .clamp(MIN_STACK_BYTES, MAX_STACK_BYTES);
        sample.sample_period(layout.period()).exclude_kernel(!kernel);
        sample.sample(SampleFlag::CALLCHAIN).exclude_callchain_user(true).exclude_callchain_kernel(!kernel);
        sample.sample(SampleFlag::REGS_USER).sample_regs_user(record::REGISTER_MASK);
        sample.sample(SampleFlag::STACK_USER).sample_stack_user(stack as u32 & !7);
        sample.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
        let [sample, switch] = [on_our_clock(sample), switch_event()].map(|mut builder| {
            builder.inherit(true).enable_on_exec(on_exec).enabled(!on_exec);
            builder
        });
        let (events, voices, held, scratch) = Default::default();
        Ok(Self {
            rings,
            sample,
            switch,
            layout,
            events,
            spare_descriptors,
            voices,
            held,
            scratch,
            overflowed: false,
        })
    }

    /// Samples `tid` and every thread and process that it starts.
    pub fn cover(&mut self, tid: Tid) -> io::Result<()> {
        if self.events.len() + self.rings.len() > self.spare_descriptors {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        for ring in &self.rings {
            let builder = if ring.switches { &mut self.switch } else { &mut self.sample };
            // Opened running: a child forked before a later enable could inherit it switched off.
            let event = builder.observe_pid(tid.0).one_cpu(ring.cpu).build()?;
            sys::perf::redirect(&event, &ring.buffer)?;
            self.events.push(event);
        }
        Ok(())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.rings.iter().map(|ring| ring.buffer.as_raw_fd())
    }

    /// Everything up to `cut_off`, in time order. If that was read from the clock before this call,
    /// then whatever an event depends on is in some ring by now, and so comes before it.
    pub fn drain(&mut self, cut_off: Nanos) -> Vec<Event> {
        for (index, ring) in self.rings.iter_mut().enumerate() {
            while let Some(record) = ring.buffer.next_record() {
                let bytes = match record.data() {
                    [whole] => *whole,
                    parts => {
                        self.scratch.clear();
                        parts.iter().for_each(|part| self.scratch.extend_from_slice(part));
                        &self.scratch
                    }
                };
                let Some(Origin { tid, time, event }) = record::origin(record.ty(), bytes) else { continue };
                if let Some(count) = record::lost(record.ty(), bytes) {
                    self.overflowed |= !ring.switches;
                    let lost = if ring.switches { EventKind::LostSwitches } else { EventKind::LostSamples };
                    self.held.push(lost(count).at(time));
                } else if *self.voices.entry((tid, index)).or_insert(event) == event {
                    self.layout
                        .parse(record.ty(), record.misc(), bytes, |kind| self.held.push(kind.at(time)));
                }
                // A target that writes faster than we read must not keep us here.
                if time > cut_off {
                    break;
                }
            }
        }
        self.held.sort_by_key(|event| event.time);
        let later = self.held.split_off(self.held.partition_point(|event| event.time <= cut_off));
        let ready = std::mem::replace(&mut self.held, later);
        for event in &ready {
            if let EventKind::Exit { tid } = event.kind {
                for index in 0..self.rings.len() {
                    self.voices.remove(&(tid, index));
                }
            }
        }
        ready
    }
}
