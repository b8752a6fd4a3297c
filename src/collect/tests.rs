//! The collector on synthetic events, which need no kernel support.

use super::*;
use crate::model::{FileId, FileOffset, Gap, Mapping, Span, Switch, Tid};

pub const PID: Pid = Pid(i32::MAX);
const TID: Tid = Tid(i32::MAX);

/// Feeds one thread's `events`, timed in milliseconds, and ticks at 100.
pub fn collect(access: Access, events: Vec<(u64, EventKind)>) -> Recording {
    let mut collector =
        Collector::new(Meta::default(), Nanos::SECOND, Vec::new(), Wishes::default()).unwrap();
    let first =
        [EventKind::Access(access.into()), EventKind::Named { pid: PID, tid: TID, name: "main".into() }];
    let last = (100, EventKind::Tick { cost: Nanos::ZERO });
    for (millis, kind) in first.map(|kind| (0, kind)).into_iter().chain(events).chain([last]) {
        collector.ingest(kind.at(Nanos::SECOND + Nanos::millis(millis)));
    }
    collector.finish()
}

pub fn with(sampler: Sampler) -> Access {
    Access { sampler, ..Access::default() }
}

pub fn sample(pid: Pid, weight: Weight) -> EventKind {
    let registers = Some([(Registers::PC, 0x1010), (Registers::SP, 0x8000)].into_iter().collect());
    let sample = Sample {
        pid,
        tid: pid.main_thread(),
        weight,
        registers,
        stack: Vec::new(),
        callers: Vec::new(),
        kernel: Vec::new(),
        in_kernel: false,
    };
    EventKind::Sample(sample.into())
}

fn tick_sample(pid: Pid) -> EventKind {
    sample(pid, Weight::Time(Nanos::millis(1)))
}

fn switch(switch: Switch) -> EventKind {
    EventKind::Switch { tid: TID, switch }
}

pub fn used(stats: &[(Stat, u64)]) -> EventKind {
    let mut usage = Usage::default();
    stats.iter().for_each(|&(stat, value)| usage[stat] = value);
    EventKind::Used { tid: TID, usage: usage.into(), cpu: Some(0) }
}

/// Each entry of the first series as its innermost function and weight.
fn leaves(recording: &Recording) -> Vec<(&str, u64)> {
    let entries = recording.intervals[0].tracks[0].entries.iter();
    entries.map(|entry| (&*recording.functions[recording.chain(entry.stack)[0]].name, entry.weight)).collect()
}

#[test]
fn waits_are_timed_by_their_cause_and_never_across_a_loss() {
    let events = vec![
        (10, switch(Switch::Preempted)),
        (12, switch(Switch::In)),
        (20, switch(Switch::Blocked)),
        (50, switch(Switch::In)),
        (60, switch(Switch::Blocked)),
        (90, EventKind::LostSwitches(4)),
        (95, switch(Switch::In)),
    ];
    let recording = collect(with(Sampler::CpuClock), events);
    let activity = &recording.intervals[0].activity[0].1;
    assert_eq!(
        activity.timings[&Span::Runqueue].histogram.buckets().collect::<Vec<_>>(),
        [(Nanos::millis(2), 1)]
    );
    assert_eq!(
        activity.timings[&Span::Blocked].histogram.buckets().collect::<Vec<_>>(),
        [(Nanos::millis(30), 1)]
    );
}

#[test]
fn a_thread_that_ends_between_polls_keeps_its_cpu_time() {
    let polled = used(&[(Stat::Cpu, 10_000_000)]);
    let events = vec![(0, switch(Switch::In)), (10, polled), (17, EventKind::Exit { tid: TID })];
    let recording = collect(with(Sampler::CpuClock), events);
    let usage = recording.intervals[0].activity[0].1.usage;
    assert_eq!((usage[Stat::Cpu], usage[Stat::CpuInferred]), (10_000_000, 7_000_000));
}

#[test]
fn a_reused_id_is_another_task() {
    let again = EventKind::Named { pid: PID, tid: TID, name: "second".into() };
    let recording = collect(with(Sampler::CpuClock), vec![(5, EventKind::Exit { tid: TID }), (9, again)]);
    let tasks: Vec<_> = recording.tasks.rows().map(|task| (&*task.name, task.end)).collect();
    assert_eq!(tasks, [("main", Some(Nanos::millis(5))), ("second", None)]);
}

#[test]
fn a_fork_inherits_mappings_and_an_exec_drops_them() {
    let child = Pid(PID.0 - 1);
    let file = FileId { inode: 1, ..FileId::default() };
    let mapping =
        Mapping { range: 0x1000..0x2000, offset: FileOffset(0), file, path: "/gone/libx.so".into() };
    let events = vec![
        (1, EventKind::Map { pid: PID, mapping: mapping.into() }),
        (2, EventKind::Fork { parent_pid: PID, parent_tid: TID, pid: child, tid: child.main_thread() }),
        (3, EventKind::Exec { pid: PID }),
        (4, tick_sample(PID)),
        (5, tick_sample(child)),
    ];
    assert_eq!(
        leaves(&collect(with(Sampler::CpuClock), events)),
        [("[cut]", 1_000_000), ("[libx.so]", 1_000_000)]
    );
}

#[test]
fn lost_samples_shorten_the_observed_time() {
    let recording =
        collect(with(Sampler::CpuClock), vec![(1, tick_sample(PID)), (2, EventKind::LostSamples(3))]);
    assert_eq!(recording.intervals[0].tracks[0].observed, Nanos::millis(25));
}

#[test]
fn system_time_becomes_a_kernel_frame_only_where_it_is_not_sampled() {
    let events = || vec![(50, used(&[(Stat::System, 30_000_000)]))];
    let blind = Access { gaps: [(Ability::KernelStacks, Gap::new("no"))].into(), ..with(Sampler::CpuClock) };
    assert_eq!(leaves(&collect(blind, events())), [("[kernel]", 30_000_000)]);
    assert_eq!(leaves(&collect(with(Sampler::CpuClock), events())), []);
}

#[test]
fn cycles_become_time_at_the_rate_that_the_counters_show() {
    let at_two_gigahertz = used(&[(Stat::Cycles, 200_000_000_000), (Stat::Cpu, 100_000_000_000)]);
    let events = vec![(1, at_two_gigahertz), (2, sample(PID, Weight::Cycles(1_000_000)))];
    let recording = collect(with(Sampler::Cycles { per_second: 1_000_000_000 }), events);
    assert!(leaves(&recording)[0].1.abs_diff(500_000) < 1000);
    assert_eq!(recording.intervals[0].tracks[1].entries[0].weight, 1_000_000);
}
