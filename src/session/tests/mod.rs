//! The resolver and the aggregator together, on synthetic and on stored events.

mod garbage;
mod replay;
mod scale;

use std::sync::{Arc, mpsc};

use super::End;
use super::event_loop::EventLoop;
use super::pipeline::{self, Downstream, LastBatch};
use crate::aggregate::Aggregator;
use crate::formats::json;
use crate::model::{
    Access, Event, EventKind, FileId, FileOffset, Mapping, Meta, Nanos, Observation, Pid, Recording,
    Registers, ResolvedEvent, Sample, SampledEvent, Sampler, Span, Stat, Switch, Usage, Weight,
    hint_channels,
};
use crate::query::Scope;
use crate::resolve::{Resolver, ResolverSettings};
use crate::runtime::{self, Memory};
use crate::source::{self, SourceSettings};

pub const PID: Pid = Pid(i32::MAX);

impl Downstream for Aggregator {
    fn send(&mut self, events: Vec<ResolvedEvent>) {
        for event in events {
            self.ingest(event);
        }
    }

    fn exchange(&mut self, events: Vec<ResolvedEvent>) -> Option<Recording> {
        self.send(events);
        Some(self.recording().clone())
    }

    fn publish(&mut self, events: Vec<ResolvedEvent>, _: bool, _: Option<End>) {
        self.send(events);
    }
}

fn resolver_settings(start: Nanos) -> ResolverSettings {
    ResolverSettings {
        start,
        debug_folders: Vec::new(),
        max_files: 64,
        chosen_event_traps: false,
        may_request_maps: Arc::default(),
        hints: hint_channels().0,
        memory_of: runtime::memory_of,
    }
}

/// Records the first process of `meta` with the real sources and the real resolver.
fn record_live(
    meta: &Meta,
    duration: Nanos,
    memory_of: fn(Pid) -> Arc<dyn Memory>,
    downstream: &mut impl Downstream,
) {
    let (hints, hint_receivers) = hint_channels();
    let started =
        source::start(&SourceSettings::attached_to(meta.pids[0]), hint_receivers, Vec::new()).unwrap();
    let mut resolver =
        Resolver::new(meta, ResolverSettings { hints, memory_of, ..resolver_settings(started.time) })
            .unwrap();
    let (event_loop, _commands) =
        EventLoop::new(started.sources, None, None, started.time, Some(duration)).unwrap();
    let (sender, batches) = mpsc::sync_channel(64);
    std::thread::spawn(move || event_loop.run(&sender));
    for batch in batches {
        pipeline::resolve(&mut resolver, batch.events, downstream);
        if let Some(last) = batch.last {
            pipeline::finish(&mut resolver, last, downstream);
        }
    }
}

/// Both stages on one thread, for a process that is sampled at 1000 Hz.
struct Pipeline {
    resolver: Resolver,
    aggregator: Aggregator,
}

impl Pipeline {
    fn new(pid: Pid, start: Nanos) -> Self {
        Self::with(pid, Meta { pids: vec![pid], ..Meta::default() }, resolver_settings(start))
    }

    fn with(pid: Pid, meta: Meta, settings: ResolverSettings) -> Self {
        let start = settings.start;
        let resolver = Resolver::new(&meta, settings).unwrap();
        let mut pipeline = Self { resolver, aggregator: Aggregator::new(meta) };
        let access = Access { sampler: Sampler::CpuClock, frequency: 1000, ..Access::default() };
        pipeline.feed(Observation::Access(access.into()).at(start));
        pipeline.feed(EventKind::Named { pid, tid: pid.main_thread(), name: "main".into() }.at(start));
        pipeline
    }

    fn feed(&mut self, event: Event) {
        pipeline::resolve(&mut self.resolver, vec![event], &mut self.aggregator);
    }

    fn finish(mut self) -> Recording {
        let last = LastBatch { end: End::Stopped, target_in_use: mpsc::channel().0 };
        pipeline::finish(&mut self.resolver, last, &mut self.aggregator);
        self.aggregator.recording().clone()
    }
}

/// Feeds `events`, timed in milliseconds, to a recording that starts at 1000 and ticks at 1100.
fn record(events: impl IntoIterator<Item = (u64, EventKind)>) -> Recording {
    let mut pipeline = Pipeline::new(PID, Nanos::SECOND);
    for (millis, kind) in events.into_iter().chain([(1100, EventKind::Tick { cost: Nanos::ZERO })]) {
        pipeline.feed(kind.at(Nanos::millis(millis)));
    }
    pipeline.finish()
}

/// A sample of the first thread of `pid`, in what [`library`] maps.
pub fn sample(pid: Pid, weight: Weight) -> EventKind {
    let sample = Sample {
        pid,
        tid: pid.main_thread(),
        weight,
        registers: Some([(Registers::PC, 0x1010), (Registers::SP, 0x8000)].into_iter().collect()),
        stack: Vec::new(),
        callers: Vec::new(),
        kernel: Vec::new(),
        in_kernel: false,
    };
    EventKind::Sample(sample.into())
}

fn library(pid: Pid, path: &str) -> EventKind {
    let file = FileId { inode: 1, ..FileId::default() };
    let mapping = Mapping { range: 0x1000..0x2000, offset: FileOffset(0), file, path: path.into() };
    EventKind::Map { pid, mapping: mapping.into() }
}

#[test]
fn a_fork_inherits_mappings_and_an_exec_drops_them() {
    let child = Pid(PID.0 - 1);
    let millisecond = Weight::Time(Nanos::millis(1));
    let events = [
        library(PID, "/gone/libx.so"),
        EventKind::Fork {
            parent_pid: PID,
            parent_tid: PID.main_thread(),
            pid: child,
            tid: child.main_thread(),
        },
        EventKind::Exec { pid: PID },
        sample(PID, millisecond),
        sample(child, millisecond),
    ];
    let recording = record((1001..).zip(events));
    let entries = recording.intervals[0].tracks[0].entries.iter();
    let leaves =
        entries.map(|entry| (&*recording.functions[recording.chain(entry.stack)[0]].name, entry.weight));
    assert_eq!(Vec::from_iter(leaves), [("[cut]", 1_000_000), ("[libx.so]", 1_000_000)]);
}

#[test]
fn a_wait_from_before_the_start_is_not_cut_to_nothing() {
    let switches =
        [(990, Switch::Preempted), (995, Switch::In), (1010, Switch::Preempted), (1012, Switch::In)];
    let tid = PID.main_thread();
    let recording =
        record(switches.map(|(millis, switch)| (millis, Observation::Switch { tid, switch }.into())));
    let histogram = &recording.intervals[0].activity[0].1.timings[&Span::Runqueue].histogram;
    assert_eq!(Vec::from_iter(histogram.buckets()), [(Nanos::millis(2), 1)]);
}

#[test]
fn two_functions_ipcs_are_recovered_from_samples_of_cycles_and_instructions() {
    let (slow, fast) = (PID, Pid(PID.0 - 1));
    // Instructions had a counter for only half of the time.
    let mut usage = Usage::default();
    usage[Stat::Cycles] = 200_000;
    usage[Stat::Instructions] = 300_000;
    let counted = Observation::Used { tid: PID.main_thread(), usage: usage.into(), cpu: Some(0) }.into();
    let mut events = vec![library(slow, "/gone/slow.so"), library(fast, "/gone/fast.so"), counted];
    for (pid, instructions) in [(slow, 25), (fast, 125)] {
        events.extend(vec![sample(pid, Weight::Time(Nanos(1000))); 100]);
        events.extend(vec![sample(pid, Weight::Count(SampledEvent::Cycles, 1000)); 100]);
        events.extend(vec![sample(pid, Weight::Count(SampledEvent::Instructions, 1000)); instructions]);
    }
    let recording = record(events.into_iter().map(|event| (1001, event)));
    let mut report = Vec::new();
    json::write(&Scope::whole(&recording), &mut report).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    for list in ["functions", "modules"] {
        let found = [0, 1].map(|at| {
            (report[list][at]["name"].to_string().contains("fast"), report[list][at]["ipc"].as_f64())
        });
        assert_eq!(found, [(true, Some(2.5)), (false, Some(0.5))], "{}", report[list]);
    }
}
