//! The aggregator on synthetic events.

use super::*;
use crate::model::{
    Access, Basis, CallEdge, Flags, FrameKey, Function, Marker, Module, ModuleId, Observation, Origin, Pid,
    ResolvedWait, Sampler, Span, StackKey, Stat, Switch, Trace, UnwoundStack, WaitReason,
};
use crate::query::Scope;

pub const PID: Pid = Pid(i32::MAX);
const TID: Tid = Tid(i32::MAX);
/// The one stack that [`feed`] defines.
const CUT: UnwoundStack = UnwoundStack { key: StackKey(0), flags: Flags::CUT };

/// Feeds one thread's `events`, timed in milliseconds, and ticks at 100.
pub fn collect(access: Access, mut events: Vec<(u64, Resolved)>) -> Recording {
    events.push((100, Resolved::Tick { cost: Nanos::ZERO }));
    feed(access, events)
}

/// Feeds one thread's `events`, timed in milliseconds, and no tick of its own.
pub fn feed(access: Access, events: Vec<(u64, Resolved)>) -> Recording {
    let mut aggregator = Aggregator::new(Meta::default());
    let first = [
        Observation::Access(access.into()).into(),
        Resolved::ThreadNamed { pid: PID, tid: TID, name: "main".into() },
        Resolved::Frame(Location::Marker(Marker::Cut)),
        Resolved::Stack { caller: None, frame: FrameKey(0) },
    ];
    for (millis, kind) in first.map(|kind| (0, kind)).into_iter().chain(events) {
        aggregator.ingest(kind.at(Nanos::millis(millis)));
    }
    aggregator.recording().clone()
}

pub fn with(sampler: Sampler) -> Access {
    Access { sampler, frequency: 1000, ..Access::default() }
}

pub fn sample(pid: Pid, weight: Weight) -> Resolved {
    let tid = pid.main_thread();
    let sample = ResolvedSample { pid, tid, weight, in_kernel: false, stack_pointer: None, stack: Some(CUT) };
    Resolved::Sample(sample.into())
}

fn switch(switch: Switch) -> Resolved {
    Resolved::Observed(Observation::Switch { tid: TID, switch })
}

pub fn used(stats: &[(Stat, u64)]) -> Resolved {
    let mut usage = Usage::default();
    stats.iter().for_each(|&(stat, value)| usage[stat] = value);
    Resolved::Observed(Observation::Used { tid: TID, usage: usage.into(), cpu: Some(0) })
}

#[test]
fn waits_are_timed_by_their_cause_and_never_across_a_loss() {
    let events = vec![
        (10, switch(Switch::Preempted)),
        (12, switch(Switch::In)),
        (20, switch(Switch::Blocked)),
        (50, switch(Switch::In)),
        (60, switch(Switch::Blocked)),
        (90, Resolved::Observed(Observation::LostSwitches(4))),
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
    let events = vec![(0, switch(Switch::In)), (10, polled), (17, Resolved::ThreadEnded { tid: TID })];
    let recording = collect(with(Sampler::CpuClock), events);
    let usage = recording.intervals[0].activity[0].1.usage;
    assert_eq!((usage[Stat::Cpu], usage[Stat::CpuInferred]), (10_000_000, 7_000_000));
}

#[test]
fn a_reused_id_is_another_task() {
    let again = Resolved::ThreadNamed { pid: PID, tid: TID, name: "second".into() };
    let recording =
        collect(with(Sampler::CpuClock), vec![(5, Resolved::ThreadEnded { tid: TID }), (9, again)]);
    let tasks: Vec<_> = recording.tasks.rows().map(|task| (&*task.name, task.end)).collect();
    assert_eq!(tasks, [("main", Some(Nanos::millis(5))), ("second", None)]);
}

#[test]
fn a_late_stack_reaches_its_sample_after_the_thread_has_ended() {
    let cpu_time = Nanos::millis(1);
    let Resolved::Sample(mut deep) = sample(PID, Weight::Time(cpu_time)) else { unreachable!() };
    deep.stack = None;
    let events = vec![
        (10, Resolved::Sample(deep)),
        (20, Resolved::ThreadEnded { tid: TID }),
        (10, Resolved::LateStack { tid: TID, cpu_time, stack: CUT }),
    ];
    let recording = collect(with(Sampler::CpuClock), events);
    let entries = recording.intervals[0].tracks[0].entries.iter();
    assert_eq!(Vec::from_iter(entries.map(|entry| (entry.count, entry.weight))), [(1, cpu_time.0)]);
}

fn waiting(reason: WaitReason) -> Resolved {
    let period = Nanos::millis(10);
    Resolved::Waiting(
        ResolvedWait {
            tid: TID,
            reason,
            lock: None,
            endpoint: None,
            joined: None,
            user_stack: CUT,
            full_stack: CUT.key,
            period,
        }
        .into(),
    )
}

/// The milliseconds of each reason in the series with that basis.
fn reasons(recording: &Recording, basis: Basis) -> Vec<(WaitReason, u64)> {
    let series = recording.series.iter().position(|series| series.basis == basis).unwrap();
    let entries = || {
        recording
            .intervals
            .iter()
            .filter_map(|interval| interval.tracks.get(series))
            .flat_map(|track| track.entries.iter())
    };
    let time = |reason| {
        entries()
            .filter(|entry| recording.reason(entry.stack) == Some(reason))
            .map(|entry| entry.weight)
            .sum::<u64>()
    };
    WaitReason::all()
        .into_iter()
        .map(|reason| (reason, (time(reason) + 500_000) / 1_000_000))
        .filter(|found| found.1 > 0)
        .collect()
}

#[test]
fn looks_share_out_the_time_that_was_neither_run_nor_queued() {
    let totals =
        used(&[(Stat::Cpu, 10_000_000), (Stat::Queued, 10_000_000), (Stat::Sleeps, 2), (Stat::Switches, 2)]);
    let events = vec![
        (10, waiting(WaitReason::Sleep)),
        (40, waiting(WaitReason::Disk)),
        (50, Resolved::Observed(Observation::Moved { tid: TID })),
        (99, totals),
    ];
    let recording = collect(with(Sampler::CpuClock), events);
    assert_eq!(
        reasons(&recording, Basis::Waits),
        [(WaitReason::Disk, 20), (WaitReason::Sleep, 60), (WaitReason::Cpu, 10)]
    );
}

#[test]
fn switch_records_time_a_long_wait_exactly_and_a_wake_up_apart() {
    let events = vec![
        (0, switch(Switch::Blocked)),
        (9, waiting(WaitReason::Sleep)),
        (71, switch(Switch::Woken)),
        (73, switch(Switch::In)),
        (73, switch(Switch::Blocked)),
        (79, waiting(WaitReason::Disk)),
        (99, used(&[(Stat::Queued, 2_000_000)])),
    ];
    let recording = collect(with(Sampler::CpuClock), events);
    assert_eq!(
        reasons(&recording, Basis::Waits),
        [(WaitReason::Disk, 27), (WaitReason::Sleep, 71), (WaitReason::Cpu, 2)]
    );
    assert_eq!(
        recording.intervals[0].activity[0].1.timings[&Span::Wakeup].histogram.percentile(100.0),
        Some(Nanos::millis(2))
    );
}

#[test]
fn a_call_across_intervals_gets_all_its_waits_and_a_loss_counts_as_a_missed_end() {
    let (tracer, function) = (Tracer::Calls("f".into()), Text::new("f"));
    let call = |edge| {
        Resolved::Observed(Observation::Traced {
            pid: PID,
            tid: TID,
            trace: Trace::Call {
                function: function.clone(),
                edge,
                frame: 0x9000,
                hit: crate::model::Hit::Stepped,
            },
        })
    };
    let events = vec![
        (0, call(CallEdge::Enter)),
        (1, waiting(WaitReason::Disk)),
        (30, Resolved::Tick { cost: Nanos::ZERO }),
        (60, waiting(WaitReason::Poll)),
        (59, call(CallEdge::Leave)),
        (70, call(CallEdge::Enter)),
        (71, Resolved::Observed(Observation::LostTraces { tracer, count: 1 })),
        (80, call(CallEdge::Leave)),
    ];
    let recording = collect(with(Sampler::CpuClock), events);
    assert_eq!(reasons(&recording, Basis::Calls), [(WaitReason::Disk, 60)]);
    let timing = &recording.intervals[1].activity[0].1.timings[&Span::Call(function)];
    assert_eq!((timing.histogram.count(), timing.missed), (1, 1));
}

#[test]
fn a_last_ptrace_sample_does_not_count_again_what_a_poll_has_read() {
    let events = vec![
        (50, used(&[(Stat::Cpu, 40_000_000)])),
        (60, sample(PID, Weight::Time(Nanos::millis(45)))),
        (70, Resolved::ThreadEnded { tid: TID }),
    ];
    let recording = collect(with(Sampler::Ptrace), events);
    assert_eq!(recording.intervals[0].activity[0].1.usage.cpu(), 45_000_000);
}

#[test]
fn a_symbol_table_names_a_new_frame_but_does_not_replace_a_better_name() {
    let module =
        Module { name: "shop".into(), path: "/shop".into(), build_id: None, origin: Origin::Application };
    let location = Location::Native { module: ModuleId(0), address: 16 };
    let chain = |name: &str| [(Function::named(&module, name.into()), None)].into();
    let mut aggregator = Aggregator::default();
    let mut name_after = |events: Vec<Resolved>| {
        for event in events {
            aggregator.ingest(event.at(Nanos::ZERO));
        }
        let recording = aggregator.recording();
        recording.functions[recording.frames[FrameId(0)].functions[0]].name.to_string()
    };
    let provisional = || Resolved::ProvisionalSymbols { location, chain: chain("symbol") };
    assert_eq!(
        name_after(vec![Resolved::Module(module.clone().into()), Resolved::Frame(location), provisional()]),
        "symbol"
    );
    assert_eq!(name_after(vec![Resolved::Symbols { location, chain: chain("debug") }]), "debug");
    assert_eq!(name_after(vec![Resolved::Compact, Resolved::Frame(location), provisional()]), "debug");
}

fn traced(trace: Trace) -> Resolved {
    Observation::Traced { pid: PID, tid: TID, trace }.into()
}

/// The events of one allocation at this time, and of the return of an inner function before its own.
fn allocate(millis: u64, bytes: u64, address: u64) -> Vec<(u64, Resolved)> {
    let Resolved::Sample(mut call) = sample(PID, Weight::Count(SampledEvent::Allocated, bytes)) else {
        unreachable!()
    };
    call.stack_pointer = Some(0x9000);
    let returned = |frame, address| traced(Trace::Allocated { address, frame, hit: Hit::Return });
    [Resolved::Sample(call), returned(0x8000, 0xdead_0000), returned(0x9000, address)]
        .map(|event| (millis, event))
        .into()
}

#[test]
fn unfreed_bytes_come_only_from_spans_in_which_every_free_was_seen() {
    let tracing =
        |millis, state| vec![(millis, Observation::Tracing { tracer: Tracer::Allocations, state }.into())];
    let tick = |millis| vec![(millis, Resolved::Tick { cost: Nanos::ZERO })];
    let free = |millis, address| vec![(millis, traced(Trace::Freed { address, hit: Hit::Stepped }))];
    let events = [
        [
            tracing(0, Tracing::On),
            allocate(1, 100, 0x10000),
            allocate(2, 20, 0x20000),
            free(3, 0x20000),
            tick(500),
        ]
        .concat(),
        [tracing(600, Tracing::Paused), tracing(700, Tracing::On), allocate(800, 7, 0x30000), tick(1000)]
            .concat(),
        tick(2000),
        [free(2100, 0x30000), tick(2500)].concat(),
    ];
    let recording = feed(with(Sampler::CpuClock), events.concat());
    let held = |interval| {
        let whole = Scope::whole(&recording).showing(recording.series_of(Basis::Unfreed).unwrap());
        let scope = whole.during(interval);
        scope.unfreed_gap().is_none().then(|| scope.total().abs())
    };
    assert_eq!(
        Vec::from_iter(recording.intervals.iter().map(held)),
        [Some(100.0), None, Some(7.0), Some(0.0)]
    );
}

#[test]
fn what_the_target_held_at_its_end_outlasts_later_intervals() {
    let on = Observation::Tracing { tracer: Tracer::Allocations, state: Tracing::On };
    let tick = |millis| (millis, Resolved::Tick { cost: Nanos::ZERO });
    let end = vec![(2, Resolved::ThreadEnded { tid: TID }), tick(500), tick(1000)];
    let events = [vec![(0, on.into())], allocate(1, 100, 0x10000), end];
    let recording = feed(with(Sampler::CpuClock), events.concat());
    let unfreed = Scope::whole(&recording).showing(recording.series_of(Basis::Unfreed).unwrap());
    assert_eq!((recording.intervals.len(), unfreed.total()), (2, 100.0));
}
