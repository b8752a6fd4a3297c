//! Folds [`Event`]s into a [`Recording`]: unwinds, names and weighs samples, and times waits.
//!
//! May import `code`, `target`, `model` and `sys`.

mod memory;
mod names;
mod pace;
mod threads;

use std::time::Duration;

use self::memory::Memory;
use self::names::Namer;
use self::pace::Pace;
use self::threads::Threads;
use crate::code::{Reach, Unwinder};
use crate::model::{
    Ability, Access, Entry, Event, EventKind, FrameId, Interval, Labels, Location, Marker, Meta, Nanos,
    Provenance, Recorder, Recording, Sample, Sampler, Series, SeriesId, Stat, TaskId, Unit, Usage, Weight,
};

/// How long a tick waits for names, so that a frame seldom shows without one. The rings are
/// drained on another thread meanwhile.
const NAMING_PATIENCE: Duration = Duration::from_millis(40);
const FINAL_NAMING_PATIENCE: Duration = Duration::from_secs(20);
const MAX_NOTICES: usize = 20;
const CYCLES: SeriesId = SeriesId(1);

pub struct Collector {
    recorder: Recorder,
    /// The start of the recording on the monotonic clock.
    start: Nanos,
    threads: Threads,
    memory: Memory,
    unwinder: Unwinder,
    namer: Namer,
    pace: Pace,
    open: Interval,
    samples: u64,
    /// The stack being built, innermost first.
    frames: Vec<FrameId>,
}

impl Collector {
    pub fn new(meta: Meta, start: Nanos) -> std::io::Result<Self> {
        let mut recorder = Recorder::new(meta);
        let memory = Memory::new(&mut recorder);
        let (threads, unwinder, pace, open, frames) = Default::default();
        Ok(Self {
            recorder,
            start,
            threads,
            memory,
            unwinder,
            namer: Namer::start()?,
            pace,
            open,
            samples: 0,
            frames,
        })
    }

    /// Up to the last tick.
    pub fn recording(&self) -> &Recording {
        self.recorder.recording()
    }

    /// Waits for the names that are still being read.
    pub fn finish(mut self) -> Recording {
        self.namer.settle(&mut self.recorder, FINAL_NAMING_PATIENCE);
        self.recording().clone()
    }

    pub fn ingest(&mut self, event: Event) {
        let time = event.time - self.start;
        let recorder = &mut self.recorder;
        match event.kind {
            EventKind::Named { pid, tid, name } => self.threads.name(recorder, pid, tid, name, time),
            EventKind::Fork { parent_pid, parent_tid, pid, tid } => {
                self.threads.fork(recorder, parent_tid, pid, tid, time);
                if pid != parent_pid {
                    self.memory.fork(parent_pid, pid);
                }
            }
            EventKind::Exec { pid } => self.memory.exec(pid),
            EventKind::Exit { tid } => {
                if let Some(emptied) = self.threads.exit(recorder, tid, time) {
                    self.memory.forget(emptied);
                }
            }
            EventKind::Map { pid, mapping } => self.memory.map(recorder, pid, &mapping),
            EventKind::Maps { pid, mappings } => {
                self.memory.exec(pid);
                mappings.iter().for_each(|mapping| self.memory.map(recorder, pid, mapping));
            }
            EventKind::Sample(sample) => self.sample(&sample, time),
            EventKind::Switch { tid, switch } => self.threads.switch(recorder, tid, switch, time),
            EventKind::Used { tid, usage, cpu } => {
                if let Some(task) = self.threads.used(recorder, tid, &usage, cpu, time) {
                    self.account_for(task, &usage, time);
                }
            }
            EventKind::LostSamples(count) => self.open.lost_samples += count,
            EventKind::LostSwitches(count) => {
                self.open.lost_switches += count;
                self.threads.forget_switches();
            }
            EventKind::Requests(requests) => self.open.requests.get_or_insert_default().merge(&requests),
            EventKind::Access(access) => self.adopt(*access),
            EventKind::Notice(notice) => {
                let notices = &mut recorder.meta_mut().notices;
                if notices.len() < MAX_NOTICES && !notices.contains(&notice) {
                    notices.push(notice);
                }
            }
            EventKind::Tick { cost } => self.tick(time, cost),
        }
    }

    fn adopt(&mut self, access: Access) {
        let series = |name: &str, unit, provenance| Series { name: name.into(), unit, provenance };
        let estimate = series("cpu-time", Unit::Nanoseconds, Provenance::Estimated);
        *self.recorder.series_mut() = match access.sampler {
            Sampler::None => Vec::new(),
            Sampler::CpuClock => vec![series("cpu-clock", Unit::Nanoseconds, Provenance::Measured)],
            Sampler::Ptrace => vec![estimate],
            Sampler::Cycles { per_second } => {
                self.pace = Pace::new(per_second);
                vec![estimate, series("cycles", Unit::Cycles, Provenance::Measured)]
            }
        };
        if access.sampler.is_perf() && access.gap(Ability::KernelStacks).is_none() {
            self.namer.prepare_kernel();
        }
        self.recorder.meta_mut().access = access;
    }

    fn sample(&mut self, sample: &Sample, time: Nanos) {
        let Self { recorder, namer, frames, .. } = self;
        let marker = |recorder: &mut Recorder, marker| recorder.frame(Location::Marker(marker)).0;
        let mut frame = |recorder: &mut Recorder, location, binary| {
            let (frame, new) = recorder.frame(location);
            if new {
                namer.request(location, binary);
            }
            frame
        };
        frames.clear();
        for (depth, &address) in sample.kernel.iter().enumerate() {
            let address = address.wrapping_sub(u64::from(depth > 0));
            frames.push(frame(
                recorder,
                Location::Native { module: self.memory.kernel, address },
                names::Source::Kernel,
            ));
        }
        if sample.in_kernel && frames.is_empty() {
            frames.push(marker(recorder, Marker::Kernel));
        }
        let reach = match (&sample.registers, self.memory.space(sample.pid)) {
            (Some(registers), Some(space)) => {
                self.unwinder.unwind(space, registers, &sample.stack, |region, location| {
                    frames.push(frame(
                        recorder,
                        location,
                        region.binary().map_or(names::Source::None, names::Source::File),
                    ));
                })
            }
            _ => Reach::Cut,
        };
        if reach == Reach::Cut {
            frames.push(marker(recorder, Marker::Cut));
        }
        let Some(stack) =
            frames.iter().rev().fold(None, |caller, &frame| Some(recorder.stack(caller, frame)))
        else {
            return;
        };

        let nanos = match sample.weight {
            Weight::Time(nanos) => nanos,
            Weight::Cycles(cycles) => self.pace.time_of(cycles),
        };
        let task = self.threads.sampled(recorder, sample.pid, sample.tid, nanos, time);
        let labels = if reach == Reach::Cut { Labels::CUT } else { Labels::NONE };
        let entry = Entry { task, stack, labels, count: 1, weight: nanos.0 };
        recorder.log(time, SeriesId::PRIMARY, entry);
        if let Weight::Cycles(weight) = sample.weight {
            recorder.log(time, CYCLES, Entry { weight, ..entry });
        }
        self.samples += 1;
    }

    /// Gives the flame the kernel time that perf was not allowed to sample.
    fn account_for(&mut self, task: TaskId, usage: &Usage, time: Nanos) {
        let access = &self.recorder.recording().meta.access;
        let blind = access.sampler.is_perf() && access.gap(Ability::KernelStacks).is_some();
        if usage[Stat::Cycles] > 0 {
            self.pace
                .observe(usage[Stat::Cycles], Nanos(if blind { usage[Stat::User] } else { usage.cpu() }));
        }
        if blind && usage[Stat::System] > 0 {
            let stack = self.recorder.marker_stack(Marker::Kernel);
            let entry = Entry { task, stack, labels: Labels::NONE, count: 0, weight: usage[Stat::System] };
            self.recorder.log(time, SeriesId::PRIMARY, entry);
        }
    }

    fn tick(&mut self, end: Nanos, cost: Nanos) {
        let interval = Interval { end, cost, ..std::mem::take(&mut self.open) };
        let (kept, lost) = (std::mem::take(&mut self.samples) as f64, interval.lost_samples as f64);
        self.recorder.seal(interval, if lost > 0.0 { kept / (kept + lost) } else { 1.0 });
        self.namer.settle(&mut self.recorder, NAMING_PATIENCE);
        self.memory.release_unused();
        if let Some(tasks) = self.recorder.compact() {
            self.threads.renumber(&tasks);
        }
    }

    /// Starts naming the frames found so far, instead of waiting for the next tick.
    pub fn flush(&mut self) {
        self.namer.flush();
    }
}

#[cfg(test)]
mod tests;
