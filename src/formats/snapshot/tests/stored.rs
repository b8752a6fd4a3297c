//! The files in `tests/snapshots`, which must never be written again.

use super::*;
use crate::formats::json;
use crate::model::*;
use crate::query::Scope;

const FOLDER_0_1_0: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/snapshots/0.1.0");
pub const VERSION_1: &[u8] = include_bytes!("../../../../tests/snapshots/0.1.0/fixture.stall");
pub const VERSION_2: &[u8] = include_bytes!("../../../../tests/snapshots/0.2.0/fixture.stall");

fn recorded_by_0_1_0(name: &str) -> Recording {
    opened(&fs::read(format!("{FOLDER_0_1_0}/{name}.stall")).unwrap())
}

/// The recording that [`VERSION_1`] holds.
fn version_1() -> Fixture {
    let mut run = Fixture::new();
    let worker = run.thread(100, 101, "worker-1");
    let meta = run.recorder.meta_mut();
    meta.label = "v1".into();
    meta.note = "a note".into();
    meta.exit_status = Some(7);
    meta.started = 1_800_000_000;
    meta.command = vec!["shop".into(), "--fast".into()];
    meta.refusals.insert(Tracer::Syscalls, "it needs root".into());
    meta.machine.arch = "x86_64".into();
    meta.machine.caches = None;
    run.access = Default::default();
    let lock = run.recorder.add_lock(Lock {
        pid: Pid(100),
        address: 0x4040,
        name: Some("accounts".into()),
        kind: LockKind::Futex,
    });
    let lock = run.recorder.label_set(LabelSet::of_lock(lock));
    let excerpt = Excerpt { lines: [(11, "node = node.next;".into())].into(), is_newer: true };
    run.recorder.listings_mut().sources.insert("/src/shop.rs".into(), excerpt.into());
    for _ in 0..2 {
        run.spend_in_block(worker, "run;lookup", &[(Role::Ordinary, 10), (Role::After(Cause::Memory), 90)]);
        run.call(worker, "handle", "run;handle;kernel`vfs_write", 2, 50);
        run.wait(worker, "run", WaitReason::Lock, lock, 300);
        run.load(1000).latency.record_many(Nanos::millis(4), 1000);
        run.open.readings = vec![ReportedMetric {
            name: "orders".into(),
            better: Better::Higher,
            unit: "/s".into(),
            value: 0.5,
        }];
        run.open.cgroup.quota = Some(1500);
        run.open.lost_samples = 3;
        run.open.cost = Nanos::millis(2);
        run.tick();
    }
    run
}

/// The recording that [`VERSION_2`] holds. It sets every field that the first files of version 2 had.
pub fn version_2() -> Recording {
    let mut run = version_1();
    let task = run.thread(200, 201, "worker-2");
    run.recorder.task_mut(task).end = Some(Nanos::millis(1400));
    describe(run.recorder.meta_mut());
    add_code(&mut run, task);
    add_figures(&mut run, task);
    let mut recording = run.tick().finish();
    let call = SpikeSubject::Span(Span::Call("handle".into()));
    for subject in [SpikeSubject::Requests, call, SpikeSubject::Cpu, SpikeSubject::Blocked] {
        let to = Nanos::SECOND;
        recording.spikes.push(Spike {
            from: Nanos::millis(500),
            to,
            subject,
            peak: Nanos(900),
            usual: Nanos(100),
        });
    }
    recording
}

fn describe(meta: &mut Meta) {
    meta.version = "0.2.0".into();
    meta.machine = Machine {
        host: "shop-1".into(),
        kernel: "6.8.0".into(),
        arch: "x86_64".into(),
        cpu: "Zen 5".into(),
        cpus: 4,
        topology: vec![Cpu { number: 3, core: 2, node: 1 }],
        caches: Some(Caches { core: Some(1 << 20), last: Some(32 << 20) }),
    };
    meta.settings.insert("rate".into(), "200".into());
    meta.allowed_cpus = vec![0, 3];
    meta.notices = vec!["a notice".into()];
    meta.refusals.insert(Tracer::Calls("parse".into()), "it is inlined".into());
    meta.access = Access {
        sampler: Sampler::Cycles { per_second: 3_000_000_000 },
        perf_scope: PerfScope::Threads,
        frequency: 499,
        lowered_from: Some(999),
        uncovered: (12, true),
        event: Some("cache-misses".into()),
        stall_unit: StallUnit::Slots,
        gaps: [(
            Ability::Wakeups,
            Limitation { reason: "it needs root".into(), remedy: Some("sudo".into()) },
        )]
        .into(),
    };
}

/// Adds each kind of function, frame, site and data, so that the stored file pins their numbers.
fn add_code(run: &mut Fixture, task: TaskId) {
    let jit = Module {
        name: "JIT".into(),
        path: "/tmp/perf-200.map".into(),
        build_id: Some("c0de".into()),
        origin: Origin::Jit,
    };
    let location =
        Location::Jit { module: run.recorder.add_module(jit.clone()), address: 0x7000, generation: 2 };
    run.recorder.frame(location);
    let line = SourceLine { file: "/src/shop.js".into(), line: 3 };
    let chain =
        [(Function::named(&jit, "serve".into()), None), (Function::named(&jit, "price".into()), Some(line))];
    run.recorder.name(location, chain);
    for origin in [Origin::Library, Origin::Interpreter, Origin::Interpreted] {
        run.recorder.function(Function { origin, ..Function::named(&jit, "step".into()) });
    }
    use Unnamed::{HiddenKernel, Imported, NotInJitMap, Probed, Replaced, Reused, Stripped, Unreadable};
    for why in [Stripped, Unreadable, Replaced, HiddenKernel, NotInJitMap, Reused, Probed, Imported] {
        run.recorder.function(Function::unnamed(&jit, None, why));
    }
    for marker in [Marker::Cut, Marker::Kernel, Marker::Other, Marker::Stitched, Marker::Unsampled] {
        run.recorder.marker_stack(marker);
    }
    use WaitReason::{Child, Disk, Network, Pipe, Poll, Sleep};
    for reason in [Disk, Network, Poll, Sleep, Pipe, Child, WaitReason::Other, WaitReason::Cpu] {
        run.wait(task, "run", reason, LabelSetId::NONE, 10);
    }
    run.pattern = CodePattern::SipHash;
    for cause in [Cause::Atomic, Cause::Spin, Cause::Divide, Cause::Clock, Cause::Branch, Cause::Unknown] {
        run.spend_in_block(task, "run;hash", &[(Role::After(cause), 5), (Role::Within(cause), 5)]);
    }
    run.pattern = CodePattern::Unoptimised;
    for kind in [DataKind::Heap, DataKind::Stack, DataKind::File] {
        run.stall_on("index", kind, 240 << 20, None).spend_around_branch(task, "run;filter", 20, [5, 5]);
    }
    run.share(task, 8, true, 50);
}

/// Gives each figure of an interval a value of its own, so that two which are swapped show.
fn add_figures(run: &mut Fixture, task: TaskId) {
    run.recorder.series(Series::new(Series::ALLOCATED, Unit::Bytes, Basis::Allocations));
    run.recorder.series(Series {
        has_stacks: false,
        decimals: 3,
        ..Series::new("cycles", Unit::Count, Basis::Samples)
    });
    let activity = run.recorder.activity(task);
    for stat in 0..=Stat::Reads as usize {
        activity.usage.0[stat] += 1 + stat as u64;
    }
    activity.place(3, Nanos(70));
    let spans = [Span::Service, Span::Runqueue, Span::Wakeup, Span::Blocked, Span::Syscall("read".into())];
    for (span, least) in spans.into_iter().zip(10..) {
        let timing = activity.timing(span);
        *timing = Timing { missed: 1, nested: 2, bytes: 3, ..Timing::default() };
        timing.record(NanosRange { least: Nanos(least), most: Nanos(90) });
        timing.record(NanosRange { least: Nanos(1000), most: Nanos(9000) });
    }
    for (tracer, kept) in [(Tracer::Switches, 3), (Tracer::Allocations, 9)] {
        let unseen = MissedEvents { pause: Nanos(6), least: 7, most: u64::MAX };
        let coverage = Coverage { wanted: Nanos(2), traced: Nanos(1), kept, lost: 4, cost: Nanos(5), unseen };
        run.open.coverage.insert(tracer, coverage);
    }
    let requests = run.load(50);
    requests.service.record_many(Nanos::millis(80), 50);
    requests.errors.insert("timeout".into(), 1);
    requests.backends.insert((Pid(200), "127.0.0.1:5432".into()));
    *requests = Requests {
        bytes: 550,
        due: 100,
        late: 2,
        queued: Nanos(3),
        open: 7,
        rate: Some(200.0),
        ..requests.clone()
    };
    run.open.readings =
        vec![ReportedMetric { name: "pause".into(), better: Better::Lower, unit: "s".into(), value: 0.1 }];
    run.open.cgroup = CgroupStats {
        contained: true,
        memory: Some(1 << 20),
        memory_limit: Some(1 << 30),
        ..CgroupStats::default()
    };
    run.open.cgroup.delays[Delay::Throttled as usize] = Some(Nanos::ZERO);
    run.open.cgroup.delays[Delay::Idle as usize] = Some(Nanos(8));
    run.open.lost_switches = 4;
}

#[test]
fn a_file_of_each_version_opens_whole() {
    assert_eq!(opened(VERSION_1), version_1().finish());
    assert_eq!(opened(VERSION_2), version_2());
}

#[test]
fn a_file_with_a_runtimes_frames_locks_and_pauses_opens_whole() {
    let stored = opened(include_bytes!("../../../../tests/snapshots/0.2.0/interpreted.stall"));
    assert_eq!(stored, Recording { meta: stored.meta.clone(), ..Fixture::interpreted() });
}

#[test]
fn a_file_of_0_1_0_is_the_same_after_it_is_saved_again() {
    for name in ["cgroup", "fixture", "imported", "lost", "native", "node", "ptrace", "traced"] {
        let recording = recorded_by_0_1_0(name);
        assert!(opened(&saved(&recording)) == recording, "{name}");
    }
}

#[test]
fn samples_that_0_1_0_stored_with_a_loss_are_marked_as_scaled() {
    let recording = recorded_by_0_1_0("lost");
    assert!(recording.intervals.iter().any(|interval| interval.lost_samples > 0));
    for interval in &recording.intervals {
        let entries = &interval.tracks[0].entries;
        assert_eq!(
            entries.has(Flags::SCALED),
            interval.lost_samples > 0 && entries.iter().any(|it| it.count > 0)
        );
    }
}

#[test]
fn interpreted_functions_of_0_1_0_get_their_origin() {
    let recording = recorded_by_0_1_0("imported");
    let interpreted = recording.functions.rows().filter(|function| function.origin == Origin::Interpreted);
    assert_eq!(Vec::from_iter(interpreted.map(|function| &*function.name)), ["Shop.receipt"]);
}

#[test]
fn a_file_of_0_1_0_keeps_its_source_and_machine_code() {
    let recording = recorded_by_0_1_0("native");
    let source = &recording.listings.sources[&"/tmp/shop/shop.c".into()];
    assert_eq!(source.lines[&21].trim(), "return prices[item % (1 << 22)];");
    let is_inlined =
        |frame: &&Frame| frame.functions.iter().any(|&id| &*recording.functions[id].name == "price_of");
    let frame = recording.frames.rows().find(is_inlined).unwrap();
    let site = frame.site.unwrap();
    assert!(recording.listings.routines[&frame.location.at(site.routine)].len() > site.culprit as usize);
}

#[test]
fn a_file_that_0_1_0_sampled_by_cycles_says_so() {
    let file = with_content(VERSION_1, |tag, content| {
        if tag == META {
            let text = String::from_utf8_lossy(content);
            *content = text.replace(r#""sampler":"cpu-clock""#, r#""sampler":{"cycles":3000}"#).into_bytes();
        }
    });
    assert_eq!(opened(&file).meta.access.sampler, Sampler::Cycles { per_second: 3000 });
}

#[test]
fn the_waits_for_loads_in_a_file_without_addresses_have_an_unknown_cause() {
    let mut report = Vec::new();
    json::write(&Scope::whole(&opened(VERSION_1)), &mut report).unwrap();
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let causes = &report["stall"]["causes"];
    assert!(causes["memory"].is_null() && causes["branch"].is_null() && report["data"].is_null(), "{causes}");
    assert_eq!(causes["unknown"], 80.0);
    assert!(!report["findings"].to_string().contains("memory"), "{}", report["findings"]);
}
