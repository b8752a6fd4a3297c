//! Verdicts on synthetic addresses, for a core with 1 MiB of cache.

use std::ops::Range;

use super::classifier::{AccessClassifier, SampledAccess};
use super::*;
use crate::model::{
    AccessVerdict, DataKind, FileId, FileOffset, Flags, Mapping, Observation, Switch, Tid, Tracer, Tracing,
};
use crate::process::proc::MappedRegion;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const CACHE: u64 = MIB;
const HEAP: u64 = 0x7000_0000_0000;
const FILE: u64 = 0x7100_0000_0000;
const STACK: u64 = 0x7200_0000_0000;
const SAMPLES: u64 = 500;

/// A number below `bound` that depends on `step` as if by chance.
fn random(step: u64, bound: u64) -> u64 {
    let mixed = (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) % bound
}

fn area(range: Range<u64>, path: &str, is_readable: bool) -> MappedRegion {
    let mapping = Mapping { range, offset: FileOffset(0), file: FileId::default(), path: path.into() };
    MappedRegion { mapping, is_readable, is_executable: false, is_writable: is_readable }
}

fn classifier() -> AccessClassifier {
    let mut classifier = AccessClassifier::default();
    classifier.memory_map.replace(&[
        area(HEAP..HEAP + 4096 * MIB, "", true),
        area(FILE..FILE + 64 * MIB, "/var/lib/shop/orders.db", true),
        area(STACK - 4 * KIB..STACK, "", false),
        area(STACK..STACK + 32 * MIB, "", true),
    ]);
    classifier
}

/// A load by one thread, one millisecond after the one before.
fn load(step: u64, address: u64) -> SampledAccess {
    SampledAccess {
        tid: Tid(1),
        time: Nanos::millis(step),
        weight: Nanos::millis(1),
        instruction: 0x1000,
        stack_pointer: STACK + 64,
        address: Address::Exact(address),
        bytes: 8,
        is_write: false,
        always_stalls: false,
    }
}

fn verdicts_of(
    mut classifier: AccessClassifier,
    access: impl Fn(u64) -> SampledAccess,
) -> Vec<AccessVerdict> {
    let accesses = Vec::from_iter((0..SAMPLES).map(access));
    classifier.classify(&ProcessImage::new(Pid(1), None), &accesses, CACHE, &Concurrency::default())
}

fn verdicts(access: impl Fn(u64) -> SampledAccess) -> Vec<AccessVerdict> {
    verdicts_of(classifier(), access)
}

fn percent(verdicts: &[AccessVerdict], flags: Flags) -> usize {
    verdicts.iter().filter(|verdict| verdict.flags == flags).count() * 100 / verdicts.len()
}

fn uncached(access: impl Fn(u64) -> SampledAccess) -> usize {
    percent(&verdicts(access), Flags::UNCACHED)
}

/// The name, the kind and the mebibytes touched of the first object that is stalled on.
fn object(verdicts: &[AccessVerdict]) -> (&str, DataKind, Option<u64>) {
    let verdict = verdicts.iter().find(|verdict| verdict.data.is_some()).unwrap();
    let datum = verdict.data.as_ref().unwrap();
    (&datum.object.name, datum.object.kind, verdict.touched.map(|bytes| bytes / MIB))
}

#[test]
fn data_is_uncached_as_far_as_it_exceeds_the_cache() {
    let over = |bytes| uncached(|step| load(step, HEAP + random(step, bytes)));
    assert_eq!([8 * KIB, 512 * KIB, MIB].map(over), [0, 0, 0]);
    assert!((70..90).contains(&over(4 * MIB)), "{}", over(4 * MIB));
    assert!(over(32 * MIB) >= 98 && over(4096 * MIB) == 100);
}

#[test]
fn a_few_lines_are_cached_however_far_apart_they_are() {
    assert_eq!(uncached(|step| load(step, HEAP + random(step, 32) * 100 * MIB)), 0);
}

#[test]
fn each_thread_and_each_loop_may_fill_a_cache_of_its_own() {
    let address = |step: u64| HEAP + step % 10 * 16 * MIB + random(step, 256 * KIB);
    assert_eq!(
        uncached(|step| SampledAccess { tid: Tid((step % 10) as i32), ..load(step, address(step)) }),
        0
    );
    assert_eq!(uncached(|step| SampledAccess { instruction: step % 10, ..load(step, address(step)) }), 0);
    assert!(uncached(|step| load(step, address(step))) > 30);
}

#[test]
fn a_small_loop_is_told_from_a_large_one_at_the_same_instruction() {
    let verdicts =
        verdicts(|step| load(step, HEAP + random(step, if step % 2 == 0 { 8 * KIB } else { 4096 * MIB })));
    for (step, verdict) in verdicts.iter().enumerate() {
        assert_eq!(verdict.flags, if step % 2 == 0 { Flags::CACHED } else { Flags::UNCACHED });
    }
}

#[test]
fn a_stream_is_a_stall_only_if_it_outruns_the_prefetcher() {
    // One and eight gigabytes a second, and a window of 64 KiB that slides by 20 KiB a sample.
    assert_eq!(uncached(|step| load(step, HEAP + step * MIB)), 0);
    assert_eq!(uncached(|step| load(step, HEAP + step * 8 * MIB)), 100);
    assert_eq!(uncached(|step| load(step, HEAP + step * 20 * KIB + random(step, 64 * KIB))), 0);
}

#[test]
fn an_object_has_its_name_and_the_bytes_that_are_touched_without_the_holes() {
    let two_parts = verdicts(|step| load(step, HEAP + step % 2 * 2048 * MIB + random(step, 100 * MIB)));
    let (name, kind, touched) = object(&two_parts);
    assert_eq!((name, kind), ("heap@0x700000000000", DataKind::Heap));
    assert!((190..=200).contains(&touched.unwrap()), "{touched:?}");
    assert_eq!(
        object(&verdicts(|step| load(step, FILE + random(step, 64 * MIB)))),
        ("orders.db", DataKind::File, Some(63))
    );
    assert_eq!(
        object(&verdicts(|step| load(step, STACK + random(step, 32 * MIB)))),
        ("stack", DataKind::Stack, Some(31))
    );
}

#[test]
fn a_large_mapping_keeps_its_name_as_it_grows() {
    let mut classifier = classifier();
    classifier.memory_map.replace(&[area(HEAP - 512 * MIB..HEAP + 4096 * MIB, "", true)]);
    let verdicts = verdicts_of(classifier, |step| load(step, HEAP - 1 - random(step, 512 * MIB)));
    assert_eq!(object(&verdicts).0, "heap@0x700000000000");
}

#[test]
fn a_lost_address_is_replaced_only_by_one_that_is_mapped() {
    let lost = |step, next, base| SampledAccess {
        address: Address::Lost { next, base, is_chain: false },
        ..load(step, 0)
    };
    let pointer = |step| Some(HEAP + random(step, 4096 * MIB));
    assert_eq!(uncached(|step| lost(step, [pointer(step), None], None)), 100);
    let nonsense = verdicts(|step| lost(step, [Some(random(step, 1 << 40)), None], None));
    assert_eq!(percent(&nonsense, Flags::NONE), 100);
    let unlisted = verdicts_of(AccessClassifier::default(), |step| lost(step, [pointer(step), None], None));
    assert_eq!(percent(&unlisted, Flags::NONE), 100);
    let constant = verdicts(|step| lost(step, [Some(FILE + 8), None], Some(FILE)));
    assert_eq!(percent(&constant, Flags::NONE), 100);
    // The array is what is named, and not where its pointers lead.
    let array = verdicts(|step| lost(step, [None, pointer(step)], Some(FILE)));
    assert_eq!(object(&array), ("orders.db", DataKind::File, None));
}

/// A thread that runs for `run` microseconds in every `period`, from `start` on, and writes the word at `offset`.
#[derive(Clone, Copy)]
struct Worker {
    start: u64,
    run: u64,
    period: u64,
    offset: u64,
    is_write: bool,
}

fn worker(start: u64, run: u64, period: u64) -> Worker {
    Worker { start, run, period, offset: 0, is_write: true }
}

const RATES: [u64; 4] = [999, 499, 99, 49];

#[derive(Clone, Copy, PartialEq)]
enum Switches {
    Recorded,
    Paused,
    /// They are recorded, but all of them are lost.
    Lost,
    /// They are recorded, but the threads have no perf events when they switch.
    Uncovered,
}

/// The percentage of the samples that are on a shared line, in the last 5 of 10 s in which `workers` are sampled at `rate`.
fn shared_percent(workers: &[Worker], rate: u64, switches: Switches) -> usize {
    const STEP: u64 = 10;
    const INTERVAL: u64 = 500_000;
    const LENGTH: u64 = 10_000_000;
    let weight = Nanos(Nanos::SECOND.0 / rate);
    let mut classifier = classifier();
    let mut concurrency = Concurrency::default();
    let state = if switches == Switches::Paused { Tracing::Paused } else { Tracing::On };
    concurrency.observe(&Observation::Tracing { tracer: Tracer::Switches, state }, Nanos::ZERO);
    // Each thread has a timer on each of two CPUs, which counts only while the thread runs there.
    let timer = |number| Nanos(random(number, weight.0));
    let mut timers = Vec::from_iter((0..workers.len() as u64).map(|at| [timer(2 * at), timer(2 * at + 1)]));
    let mut accesses = Vec::new();
    let mut verdicts = Vec::new();
    for micros in (0..=LENGTH).step_by(STEP as usize) {
        let time = Nanos(micros * 1000);
        for (at, worker) in workers.iter().enumerate().filter(|(_, worker)| micros >= worker.start) {
            let tid = Tid(at as i32);
            let round = (micros - worker.start) / worker.period;
            let phase = (micros - worker.start) % worker.period;
            let switch = if phase == 0 { Switch::In } else { Switch::Blocked };
            match switches {
                _ if phase != 0 && phase != worker.run => {}
                Switches::Recorded => concurrency.observe(&Observation::Switch { tid, switch }, time),
                Switches::Lost => concurrency.observe(&Observation::LostSwitches(1), time),
                Switches::Uncovered => concurrency.observe(&Observation::Unsampled { tid }, time),
                Switches::Paused => {}
            }
            if phase >= worker.run {
                continue;
            }
            let timer = &mut timers[at][random(round, 2) as usize];
            *timer += Nanos(STEP * 1000);
            if *timer >= weight {
                *timer = *timer - weight;
                concurrency.sampled(tid, time, weight);
                let Worker { offset, is_write, .. } = *worker;
                accesses.push(SampledAccess { tid, time, weight, is_write, ..load(0, HEAP + offset) });
            }
        }
        if micros % INTERVAL == 0 {
            concurrency.forget_old(time);
            let fresh = classifier.classify(&ProcessImage::new(Pid(1), None), &accesses, CACHE, &concurrency);
            verdicts.extend(fresh.into_iter().filter(|_| micros > LENGTH / 2));
            accesses.clear();
        }
    }
    verdicts.iter().filter_map(|verdict| verdict.data.as_ref()?.word).count() * 100 / verdicts.len()
}

#[test]
fn a_line_is_shared_only_if_two_threads_use_it_and_one_writes_it() {
    let busy = worker(0, 60_000_000, 60_000_000);
    let reader = Worker { is_write: false, ..busy };
    let shared = |workers: [Worker; 2]| RATES.map(|rate| shared_percent(&workers, rate, Switches::Recorded));
    assert_eq!(shared([busy, Worker { offset: 8, ..busy }]), [100; 4]);
    assert_eq!(shared([busy, Worker { offset: 8, ..reader }]), [100; 4]);
    assert_eq!(shared([busy, Worker { offset: 64, ..busy }]), [0; 4], "in a line each");
    assert_eq!(shared([reader, reader]), [0; 4], "only read");
}

#[test]
fn threads_that_meet_on_a_busy_machine_share_a_line_at_any_rate() {
    // Each has a slice of 3 ms in every 15, and half of that falls together with the other's.
    let workers = [worker(0, 3000, 15_000), worker(1500, 3000, 15_000)];
    assert_eq!(RATES.map(|rate| shared_percent(&workers, rate, Switches::Recorded)), [100; 4]);
}

#[test]
fn the_threads_of_a_server_that_switches_often_share_a_line_at_any_rate() {
    let workers = Vec::from_iter((0..8).map(|at| worker(at * 30, 50, 250)));
    assert_eq!(RATES.map(|rate| shared_percent(&workers, rate, Switches::Paused)), [100; 4]);
}

#[test]
fn threads_that_take_turns_share_no_line_at_any_rate() {
    for (threads, turn) in [(2, 5000), (2, 1000), (2, 100), (3, 1500), (16, 5000)] {
        let workers = Vec::from_iter((0..threads).map(|at| worker(at * turn, turn, threads * turn)));
        for switches in [Switches::Recorded, Switches::Paused, Switches::Lost, Switches::Uncovered] {
            let shared = RATES.map(|rate| shared_percent(&workers, rate, switches));
            assert_eq!(shared, [0; 4], "{threads} threads with turns of {turn} µs");
        }
    }
}
