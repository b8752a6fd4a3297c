//! The flame against the CPU time, on synthetic events. A period is 1 ms.

use std::collections::BTreeMap;

use crate::aggregate::tests::{PID, collect, feed, sample, with};
use crate::model::{
    Ability, Access, CgroupStats, Delay, Flags, Limitation, Nanos, Observation, Pid, Recording, Resolved,
    ResolvedSample, SampledEvent, Sampler, Series, SeriesId, Stat, Switch, Usage, Weight,
};

const OTHER: Pid = Pid(PID.0 - 1);

fn user_only() -> Access {
    Access { gaps: [(Ability::KernelStacks, Limitation::new("no"))].into(), ..with(Sampler::CpuClock) }
}

fn samples(pid: Pid, count: usize) -> Vec<Resolved> {
    vec![sample(pid, Weight::Time(Nanos::millis(1))); count]
}

/// Each in milliseconds.
fn used(pid: Pid, stats: &[(Stat, u64)]) -> Vec<Resolved> {
    let mut usage = Usage::default();
    for &(stat, millis) in stats {
        usage[stat] = Nanos::millis(millis).0;
    }
    vec![Resolved::Observed(Observation::Used { tid: pid.main_thread(), usage: usage.into(), cpu: Some(0) })]
}

/// A recording of one interval, with the processes `main` and `other`.
fn record(access: Access, events: &[Vec<Resolved>]) -> Recording {
    let other = Resolved::ThreadNamed { pid: OTHER, tid: OTHER.main_thread(), name: "other".into() };
    let all = [other].into_iter().chain(events.concat()).chain([Resolved::Observed(Observation::Ending)]);
    collect(access, all.map(|kind| (50, kind)).collect())
}

/// The weight of each thread and innermost frame, in `unit`s. A `~` marks one that was scaled.
fn flame(recording: &Recording, series: SeriesId, unit: u64) -> Vec<String> {
    let mut weights = BTreeMap::<String, u64>::new();
    for entry in recording.intervals[0].track(series).unwrap().entries.iter() {
        let leaf = &recording.functions[recording.chain(entry.stack)[0]].name;
        let mark = if entry.flags.contains(Flags::SCALED) { "~" } else { "" };
        *weights.entry(format!("{};{leaf} {mark}", recording.tasks[entry.task].name)).or_default() +=
            entry.weight;
    }
    weights.into_iter().map(|(stack, weight)| format!("{stack}{}", weight as f64 / unit as f64)).collect()
}

fn millis(recording: &Recording) -> Vec<String> {
    flame(recording, SeriesId::PRIMARY, 1_000_000)
}

fn modes(recording: &Recording) -> [u64; 2] {
    [Stat::User, Stat::System].map(|mode| recording.intervals[0].activity[0].1.usage[mode] / 1_000_000)
}

#[test]
fn cpu_time_without_samples_gets_a_frame_unless_it_is_slight() {
    let of = |sampled| {
        millis(&record(with(Sampler::CpuClock), &[samples(PID, sampled), used(PID, &[(Stat::Cpu, 100)])]))
    };
    assert_eq!(of(60), ["main;[cut] 60", "main;[unsampled] 40"]);
    assert_eq!(of(99), ["main;[cut] 99"]);
}

#[test]
fn a_period_that_the_kernel_handed_to_another_thread_is_not_counted_twice() {
    let events = [used(PID, &[(Stat::Cpu, 5)]), samples(OTHER, 5), used(OTHER, &[(Stat::Cpu, 2)])];
    assert_eq!(millis(&record(with(Sampler::CpuClock), &events)), ["main;[unsampled] 2", "other;[cut] 5"]);
}

#[test]
fn lost_faults_scale_only_the_faults_of_their_own_thread() {
    let faults = |count| Weight::Count(SampledEvent::Faults, count);
    let recording = record(
        with(Sampler::CpuClock),
        &[
            samples(PID, 50),
            used(PID, &[(Stat::Cpu, 50)]),
            vec![sample(PID, faults(127)), sample(OTHER, faults(127))],
            vec![
                Resolved::Observed(Observation::Missed { tid: OTHER.main_thread(), weight: faults(1270) }),
                Resolved::Observed(Observation::LostSamples(10)),
            ],
        ],
    );
    assert_eq!(millis(&recording), ["main;[cut] 50"]);
    let series = recording.series_named(Series::PAGE_FAULTS).unwrap();
    assert_eq!(flame(&recording, series, 1), ["main;[cut] 127", "other;[cut] ~1397"]);
}

#[test]
fn lost_time_never_gives_a_thread_more_than_it_used() {
    let missed = |pid: Pid| {
        vec![Resolved::Observed(Observation::Missed {
            tid: pid.main_thread(),
            weight: Weight::Time(Nanos::millis(20)),
        })]
    };
    let events = [
        [samples(PID, 30), missed(PID), used(PID, &[(Stat::Cpu, 30)])].concat(),
        [samples(OTHER, 30), missed(OTHER), used(OTHER, &[(Stat::Cpu, 70)])].concat(),
    ];
    assert_eq!(
        millis(&record(with(Sampler::CpuClock), &events)),
        ["main;[cut] 30", "other;[cut] ~50", "other;[unsampled] 20"]
    );
}

#[test]
fn samples_divide_user_and_system_time_whatever_the_clock_ticks_say() {
    let totals = used(PID, &[(Stat::Cpu, 80), (Stat::User, 80)]);
    let in_kernel = |kind| match kind {
        Resolved::Sample(sample) => Resolved::Sample(ResolvedSample { in_kernel: true, ..*sample }.into()),
        other => other,
    };
    let kernel: Vec<_> = samples(PID, 50).into_iter().map(in_kernel).collect();
    let paused = [samples(PID, 15), kernel[..25].to_vec(), totals.clone()].concat();
    let in_step = |user, system| {
        let (user, system) = (Nanos::millis(user), Nanos::millis(system));
        vec![Resolved::Observed(Observation::InStep { tid: PID.main_thread(), user, system })]
    };
    assert_eq!(modes(&record(with(Sampler::Ptrace), std::slice::from_ref(&paused))), [80, 0]);
    assert_eq!(modes(&record(with(Sampler::Ptrace), &[paused.clone(), in_step(0, 0)])), [0, 0]);
    assert_eq!(modes(&record(with(Sampler::Ptrace), &[paused, in_step(30, 0), in_step(0, 50)])), [30, 50]);
    assert_eq!(
        modes(&record(with(Sampler::CpuClock), &[samples(PID, 30), kernel, totals.clone()])),
        [30, 50]
    );

    let recording = record(user_only(), &[samples(PID, 30), totals]);
    assert_eq!(modes(&recording), [30, 50]);
    assert_eq!(millis(&recording), ["main;[cut] 30", "main;[kernel] 50"]);
}

#[test]
fn the_ticks_from_just_before_work_was_found_to_be_in_step_are_taken_back() {
    let mut events = Vec::new();
    for second in 0..7 {
        let mut kinds = used(PID, &[(Stat::Cpu, 900), (Stat::User, 900)]);
        if matches!(second, 4 | 6) {
            let (user, system) = (Nanos::millis(400), Nanos::millis(500));
            kinds.push(Observation::InStep { tid: PID.main_thread(), user, system }.into());
        }
        events.extend(kinds.into_iter().map(|kind| (second * 1000 + 1, kind)));
        events.push((second * 1000 + 1000, Resolved::Tick { cost: Nanos::ZERO }));
    }
    let recording = feed(with(Sampler::Ptrace), events);
    let user =
        recording.intervals.iter().map(|interval| interval.activity[0].1.usage[Stat::User] / 1_000_000);
    assert_eq!(Vec::from_iter(user), [900, 900, 0, 0, 400, 0, 400]);
}

#[test]
fn without_the_kernel_a_thread_that_has_no_samples_is_not_taken_to_be_in_it() {
    let of = |stats| millis(&record(user_only(), &[used(PID, stats)]));
    assert_eq!(of(&[(Stat::Cpu, 1)]), ["main;[unsampled] 1"]);
    assert_eq!(
        of(&[(Stat::Cpu, 80), (Stat::User, 60), (Stat::System, 20)]),
        ["main;[kernel] 20", "main;[unsampled] 60"]
    );
    assert_eq!(of(&[(Stat::Cpu, 80), (Stat::System, 80)]), ["main;[kernel] 80"]);
}

#[test]
fn what_the_processes_used_beyond_their_threads_goes_to_one_more_thread() {
    let events = [
        samples(PID, 10),
        used(PID, &[(Stat::Cpu, 10)]),
        vec![Resolved::Observed(Observation::TotalCpu(Nanos::millis(310)))],
    ];
    let recording = record(with(Sampler::Ptrace), &events);
    assert_eq!(millis(&recording), ["[ended];[unsampled] 300", "main;[cut] 10"]);
    assert!(recording.meta.notices[0].contains("ended too soon to be seen"));
}

#[test]
fn only_brief_threads_are_said_to_have_ended_soon() {
    let notices = |threads: i32, micros: u64| {
        let mut events = Vec::new();
        for pid in (1..=threads).map(|number| Pid(OTHER.0 - number)) {
            let tid = pid.main_thread();
            let mut usage = Usage::default();
            usage[Stat::Cpu] = micros * 1000;
            events.push(Resolved::ThreadNamed { pid, tid, name: "worker".into() });
            events.push(Resolved::Observed(Observation::Switch { tid, switch: Switch::In }));
            events.push(Resolved::Observed(Observation::Used { tid, usage: usage.into(), cpu: Some(0) }));
            events.push(Resolved::ThreadEnded { tid });
        }
        record(with(Sampler::CpuClock), &[events]).meta.notices.len()
    };
    assert_eq!([notices(500, 600), notices(3, 100_000)], [1, 0]);
}

#[test]
fn a_hypervisors_pause_is_not_the_cpu_time_of_a_thread_that_ended_unread() {
    let total = |stolen: u64| {
        let tid = OTHER.main_thread();
        let mut cgroup = CgroupStats::default();
        cgroup.delays[Delay::Steal as usize] = Some(Nanos::millis(stolen));
        let events = vec![
            (0, Resolved::ThreadNamed { pid: OTHER, tid, name: "other".into() }),
            (10, Resolved::Observed(Observation::Switch { tid, switch: Switch::In })),
            (90, Resolved::ThreadEnded { tid }),
            (95, Resolved::Observed(Observation::TotalCpu(Nanos::millis(5)))),
            (95, Resolved::Observed(Observation::CgroupStats(cgroup.into()))),
        ];
        millis(&collect(with(Sampler::CpuClock), events))
    };
    assert_eq!([total(90), total(0)], [["other;[unsampled] 5"], ["other;[unsampled] 80"]]);
}
