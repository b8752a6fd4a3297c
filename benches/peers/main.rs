//! What stalltop costs, beside its peers. Prints the table in `docs/figures.md`.
//!
//! It takes under ten minutes. After `--`, the word `long` gives more and longer rounds, and other words pick parts.
//! The target runs on the last CPU, and all else on the first.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../../tests/cli/support/mod.rs"]
mod support;

mod cost;
mod machine;
#[path = "../perf/mod.rs"]
mod perf;
mod screen;
mod slowdown;

use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};
use support::{Lab, Level, Process, Server, nth_cpu, pin};

const LONG: &str = "long";

type Part = (&'static str, fn(&Lab));

fn row(what: &str, measured: String, goal: &str) {
    println!("| {what} | {measured} | {goal} |");
}

/// `quick`, or `long` if that has been asked for.
fn sized<T>(quick: T, long: T) -> T {
    if std::env::args().any(|word| word == LONG) { long } else { quick }
}

fn sleep(seconds: u64) {
    std::thread::sleep(Duration::from_secs(seconds));
}

/// Whatever `start` starts runs apart from us.
fn apart<T>(start: impl FnOnce() -> T) -> T {
    pin(usize::MAX);
    let started = start();
    pin(0);
    started
}

/// Whatever `start` starts may use our CPU and the target's.
fn unpinned<T>(start: impl FnOnce() -> T) -> T {
    let mut both = CpuSet::new();
    for nth in [0, usize::MAX] {
        both.set(nth_cpu(nth));
    }
    sched_setaffinity(None, &both).unwrap();
    let started = start();
    pin(0);
    started
}

/// Redis, under a load that lasts as long as the second process is kept.
fn busy_redis(lab: &Lab) -> (Server, Process) {
    let redis = apart(|| Server::redis(lab)).unwrap();
    let mut load = redis.load(lab);
    load.arg("-l").stdout(std::process::Stdio::null());
    (redis, lab.spawn(load))
}

fn main() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    ["mix", "steps", "crowd"].into_iter().for_each(|program| lab.build(program, &[]));
    pin(0);
    let parts: [Part; 10] = [
        ("cpu", cost::cpu),
        ("compute", slowdown::compute),
        ("redis", slowdown::redis),
        ("nginx", slowdown::nginx),
        ("screen", screen::pace),
        ("memory", cost::memory),
        ("jvm", cost::jvm_memory),
        ("demo", screen::demo),
        ("crowd", screen::crowd),
        ("machine", machine::beside_top),
    ];
    let wanted =
        Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-') && word != LONG));
    println!("| at default settings | measured | goal |\n|---|---|---|");
    parts
        .into_iter()
        .filter(|part| wanted.is_empty() || wanted.iter().any(|word| word == part.0))
        .for_each(|part| part.1(&lab));
}
