//! Folds resolved events into a [`Recording`]: weighs samples, and times waits, calls and system calls.
//!
//! A live recording is cut into intervals by its ticks, and an imported file by its [`Imported::End`].
//! The aggregator does no I/O and reads no clock, so the same events always give the same recording.
//!
//! May import `query` and `model`.
//!
//! [`Imported::End`]: crate::model::Imported::End

mod calls;
mod coverage;
mod data;
mod goroutines;
mod imported;
mod offcpu;
mod probe_costs;
mod reconcile;
mod samples;
mod syscalls;
mod threads;
mod traces;
mod uncounted;
mod unfreed;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::data::DataLabels;
use self::goroutines::Goroutines;
use self::imported::ImportedSamples;
use self::offcpu::{Sighting, Waits};
use self::reconcile::Reconciler;
use self::threads::Threads;
use self::traces::Traces;
use self::unfreed::Block;
use crate::model::{
    FrameId, Hit, Id, Interval, Location, Meta, Nanos, Observation, Recorder, Recording, Resolved,
    ResolvedEvent, ResolvedSample, SampledEvent, StackId, TaskId, Text, Tid, Tracer, Tracing, Usage, Weight,
};
use crate::query::SpikeTracker;

const MAX_NOTICES: usize = 20;

#[derive(Default)]
pub struct Aggregator {
    recorder: Recorder,
    /// The recording's id for each frame key and each stack key.
    frames: Vec<FrameId>,
    stacks: Vec<StackId>,
    threads: Threads,
    /// The task of each thread that has samples whose stacks are yet to come. The thread may end before they do.
    awaiting_stacks: FxHashMap<Tid, TaskId>,
    waits: Waits,
    goroutines: Goroutines,
    traces: Traces,
    data: DataLabels,
    reconciler: Reconciler,
    spikes: SpikeTracker,
    imported: ImportedSamples,
    /// What the inherited counters have counted in the open interval.
    total_counts: Usage,
    open: Interval,
    /// The open interval is the last.
    is_ending: bool,
}

impl Aggregator {
    pub fn new(meta: Meta) -> Self {
        Self { recorder: Recorder::new(meta), ..Self::default() }
    }

    /// Keeps only the last `time` of the recording, and all of that at full resolution.
    pub fn keep_only_last(&mut self, time: Nanos) {
        self.recorder.keep_only_last(time);
    }

    /// The recording so far, whose intervals go up to the last tick.
    pub fn recording(&self) -> &Recording {
        self.recorder.recording()
    }

    pub fn finish(self) -> Recording {
        self.recorder.finish()
    }

    pub fn ingest(&mut self, event: ResolvedEvent) {
        let time = event.time;
        let recorder = &mut self.recorder;
        match event.kind {
            Resolved::Module(module) => _ = recorder.add_module(*module),
            Resolved::Frame(location) => self.frames.push(recorder.frame(location).0),
            Resolved::NamedFrame(function) => {
                let function = recorder.function(*function);
                self.frames.push(recorder.frame(Location::Named(function)).0);
            }
            Resolved::Stack { caller, frame } => {
                let caller = caller.map(|caller| self.stacks[caller.index()]);
                let frame = self.frames[frame.index()];
                // Without the kernel's totals, every stack comes from one of these events, and each is defined once.
                let is_new = !recorder.recording().has_thread_stats();
                self.stacks.push(if is_new {
                    recorder.add_stack(caller, frame)
                } else {
                    recorder.stack(caller, frame)
                });
            }
            Resolved::Site { frame, site } => recorder.set_site(self.frames[frame.index()], Some(*site)),
            Resolved::Tier { frame, tier } => recorder.set_tier(self.frames[frame.index()], Some(tier)),
            Resolved::GcPause { pid, length } => self.threads.paused(recorder, pid, length),
            Resolved::Symbols { location, chain } => recorder.name(location, chain),
            Resolved::ProvisionalSymbols { location, chain } => {
                if recorder.awaits_name(location) {
                    recorder.name(location, chain);
                }
            }
            Resolved::Routine { start, code } => _ = recorder.listings_mut().routines.insert(start, code),
            Resolved::SourceLines { file, lines } => {
                let excerpt = Arc::make_mut(recorder.listings_mut().sources.entry(file).or_default());
                excerpt.is_newer |= lines.is_newer;
                excerpt.lines.extend(lines.lines);
            }
            Resolved::Compact => self.compact(),
            Resolved::ThreadNamed { pid, tid, name } => self.threads.name(recorder, pid, tid, name, time),
            Resolved::ThreadRenamed { tid, name } => {
                if let Some(task) = self.threads.task(tid) {
                    recorder.task_mut(task).name = name;
                }
            }
            Resolved::ThreadStarted { parent, pid, tid } => {
                self.threads.fork(recorder, parent, pid, tid, time)
            }
            Resolved::ThreadEnded { tid } => {
                if let Some(task) = self.threads.task(tid) {
                    self.traces.exit(recorder, tid, task);
                }
                self.threads.exit(recorder, tid, time);
            }
            Resolved::Exec { pid } => {
                self.goroutines.forget(pid);
                self.traces.unfreed.forget(pid);
            }
            Resolved::ProcessState { pid, state } => {
                if let Some(task) = self.threads.representative(recorder, pid) {
                    recorder.activity(task).process = Some(state);
                }
            }
            Resolved::Goroutines { pid, groups } => {
                self.goroutines.replace(recorder, &mut self.waits, &self.stacks, pid, groups);
            }
            Resolved::Sample(sample) => self.sample(&sample, time),
            Resolved::LateStack { tid, cpu_time, stack } => {
                if let Some(&task) = self.awaiting_stacks.get(&tid) {
                    let id = self.stacks[stack.key.index()];
                    samples::enter(recorder, time, task, id, stack.flags, Weight::Time(cpu_time));
                }
            }
            Resolved::DataAccess { tid, verdict } => self.data.add(recorder, tid, time, *verdict),
            Resolved::Waiting(wait) => {
                if let Some(task) = self.threads.task(wait.tid) {
                    let joined = wait.joined.and_then(|tid| self.threads.task(tid));
                    let began = self.threads.blocked_since(wait.tid);
                    self.waits.seen(
                        recorder,
                        Sighting { task, joined, began, seen: time },
                        *wait,
                        &self.stacks,
                    );
                }
            }
            Resolved::LockOwners(readings) => {
                for reading in readings {
                    self.waits.owned(reading, reading.owner.and_then(|tid| self.threads.task(tid)), time);
                }
            }
            Resolved::AcceptedSocket { pid, descriptor } => self.traces.syscalls.accepted(pid, descriptor),
            Resolved::RetractNotice(notice) => recorder.meta_mut().notices.retain(|old| *old != notice),
            Resolved::Observed(observation) => self.observe(observation, time),
            Resolved::Imported(event) => self.imported.ingest(recorder, &self.stacks, event),
            Resolved::Tick { cost } => self.tick(time, cost),
        }
    }

    fn observe(&mut self, observation: Observation, time: Nanos) {
        let recorder = &mut self.recorder;
        match observation {
            Observation::CgroupStats(stats) => self.open.cgroup.absorb(&stats),
            Observation::Switch { tid, switch } => {
                self.traces.coverage.of(Tracer::Switches).kept += 1;
                self.threads.switch(recorder, &mut self.waits, tid, switch, time);
            }
            Observation::Moved { tid } => {
                if let Some(task) = self.threads.task(tid) {
                    self.waits.moved(task, time);
                }
            }
            Observation::Traced { pid, tid, trace } => {
                if let Some(task) = self.threads.task(tid) {
                    self.traces.trace(recorder, (pid, tid, task), trace, time);
                }
            }
            Observation::Tracing { tracer, state } => {
                if tracer == Tracer::Switches && state != Tracing::On {
                    self.threads.forget_switches();
                }
                self.traces.change(recorder, &self.threads, tracer, state, time);
            }
            Observation::HitCosts(costs) => self.traces.costs.prices.extend(costs),
            Observation::MissedEvents { tracer, unseen } => {
                // Without a pause, this says that some threads or some code had no probes.
                if tracer == Tracer::Allocations && unseen.pause == Nanos::ZERO {
                    self.traces.unfreed.restart(time);
                }
                self.traces.coverage.of(tracer).unseen.merge(&unseen)
            }
            Observation::LostTraces { tracer, count } => self.traces.lose(recorder, tracer, count, time),
            Observation::Used { tid, usage, cpu } => {
                self.threads.used(recorder, &mut self.waits, tid, &usage, cpu, time);
            }
            Observation::Unsampled { tid } => {
                if let Some(task) = self.threads.task(tid) {
                    self.reconciler.has_no_events(task);
                }
            }
            Observation::InStep { tid, user, system } => {
                if let Some(task) = self.threads.task(tid) {
                    self.reconciler.replace_ticks(task, user, system);
                }
            }
            Observation::TotalCpu(total) => self.reconciler.set_total_cpu(total),
            Observation::TotalCounts(counts) => self.total_counts += &counts,
            Observation::Allowed(cpus) => {
                if cpus != recorder.recording().meta.allowed_cpus {
                    recorder.meta_mut().allowed_cpus = cpus;
                }
            }
            Observation::Neighbours(neighbours) => self.open.neighbours.absorb(&neighbours),
            Observation::LostSamples(count) => self.open.lost_samples += count,
            Observation::Missed { tid, weight } => self.missed(tid, weight),
            Observation::LostSwitches(count) => {
                self.open.lost_switches += count;
                self.traces.lose(recorder, Tracer::Switches, count, time);
                self.threads.forget_switches();
            }
            Observation::ReportedMetric(metric) => metric.update(&mut self.open.readings),
            Observation::Requests(requests) => self.open.requests.get_or_insert_default().merge(&requests),
            Observation::Access(access) => samples::adopt_access(recorder, *access),
            Observation::Notice(notice) => self.notify(notice),
            Observation::Ending => self.is_ending = true,
        }
    }

    fn notify(&mut self, notice: Text) {
        let notices = &self.recording().meta.notices;
        if notices.len() < MAX_NOTICES && !notices.contains(&notice) {
            self.recorder.meta_mut().notices.push(notice);
        }
    }

    fn missed(&mut self, tid: Tid, weight: Weight) {
        let Some(task) = self.threads.task(tid) else { return };
        match weight {
            Weight::Time(time) => self.reconciler.lost_time(task, time),
            Weight::Count(_, count) => {
                let series = samples::series_of(&mut self.recorder, weight);
                self.reconciler.lost_count(task, series, count);
            }
        }
    }

    fn sample(&mut self, sample: &ResolvedSample, time: Nanos) {
        let recorder = &mut self.recorder;
        let cpu_time = if let Weight::Time(cpu_time) = sample.weight { cpu_time } else { Nanos::ZERO };
        if let Weight::Count(SampledEvent::Allocated, _) = sample.weight {
            self.traces.charge(Tracer::Allocations, sample.tid, Hit::Allocation, time);
        }
        let task = self.threads.sampled(recorder, sample.pid, sample.tid, cpu_time, time);
        self.reconciler.sampled(task, cpu_time, sample.in_kernel);
        if let Some(stack_pointer) = sample.stack_pointer {
            self.traces.calls.seen_at(recorder, task, stack_pointer);
        }
        if let Some(stack) = sample.stack {
            let id = self.stacks[stack.key.index()];
            samples::enter(recorder, time, task, id, stack.flags, sample.weight);
            if let (Weight::Count(SampledEvent::Allocated, bytes), Some(frame)) =
                (sample.weight, sample.stack_pointer)
            {
                self.traces.unfreed.requested(frame, Block { task, stack: id, flags: stack.flags, bytes });
            }
        } else {
            self.awaiting_stacks.insert(sample.tid, task);
        }
    }

    fn tick(&mut self, end: Nanos, cost: Nanos) {
        let recorder = &mut self.recorder;
        let coverage = self.traces.coverage.take(end);
        let mut interval = Interval { end, cost, coverage, ..std::mem::take(&mut self.open) };
        self.awaiting_stacks.clear();
        self.reconciler.tick(recorder, &interval, self.is_ending);
        uncounted::distribute(recorder, &std::mem::take(&mut self.total_counts));
        let off_cpu = samples::off_cpu_series(recorder);
        self.waits.tick(recorder, off_cpu, end);
        self.traces.tick(recorder, off_cpu, end);
        interval.start = recorder.recording().duration();
        self.goroutines.tick(recorder, &self.threads, &interval);
        let of_blocks = self.traces.unfreed.tick(recorder, &self.threads, &interval);
        interval.touched = self.data.tick(recorder);
        recorder.seal(interval);
        let spikes = self.spikes.observe(recorder.recording());
        recorder.keep_spikes(spikes);
        let of_samples = self.reconciler.notice(recorder.recording().meta.access.sampler);
        for notice in of_samples.map(Text::from).into_iter().chain(of_blocks.map(Text::from)) {
            self.notify(notice);
        }
    }

    fn compact(&mut self) {
        self.frames.clear();
        self.stacks.clear();
        let of_traces = self.traces.calls.held().chain(self.traces.unfreed.held());
        if let Some(tasks) =
            self.recorder.compact(self.waits.held().chain(self.goroutines.held()).chain(of_traces))
        {
            self.traces.unfreed.renumber(&tasks);
            self.threads.renumber(&tasks);
            self.waits.renumber(&tasks);
            self.reconciler.renumber(&tasks);
            self.traces.calls.renumber(&tasks);
        }
    }
}

#[cfg(test)]
mod tests;
