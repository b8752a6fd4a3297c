//! The stall estimate beside the counters, where there are any. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use std::process::Stdio;

use serde_json::Value;
use support::{Lab, Level, Profile, Server, tool};

const WORKLOADS: [&str; 8] = ["chase", "mixed", "cached", "atomic", "spin", "divide", "clock", "arithmetic"];
const REDIS_RUNS: usize = 5;

fn row(name: &str, profile: &Profile) {
    let stall = &profile.report["stall"];
    let cell = |value: &Value, digits| value.as_f64().map_or("-".into(), |value| format!("{value:.digits$}"));
    let causes =
        ["memory", "atomic", "spin", "divide", "clock"].map(|cause| cell(&stall["causes"][cause], 0));
    let counted = match stall["source"] == "counters" {
        true => format!("{} of {}", cell(&stall["pct"], 0), stall["unit"].as_str().unwrap()),
        false => "-".into(),
    };
    let (estimate, ipc) = (cell(&stall["estimate_pct"], 1), cell(&profile.report["ipc"], 2));
    println!(
        "| {name} | {estimate} | {} | {counted} | {} | {ipc} |",
        causes.join(" | "),
        cell(&stall["backend_pct"], 0)
    );
}

fn main() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    println!("| program | estimate | memory | atomic | spin | divide | clock | counted | back end | IPC |");
    println!("|---|---|---|---|---|---|---|---|---|---|");
    // The timer's samples are what a machine without counters has.
    let options = "-e cpu-clock";
    lab.build_example("stalls", "-O");
    for workload in WORKLOADS {
        row(workload, &lab.observe(&format!("stalls {workload}"), options, 3.0));
    }
    lab.shell("head -c 48M /dev/urandom | base64 >text");
    for program in ["md5sum", "sha512sum", "gzip"].into_iter().filter(|program| tool(program).is_some()) {
        row(
            program,
            &lab.record(&format!("{options} -d 3 -- sh -c 'while :; do {program} <text >/dev/null; done'")),
        );
    }
    let Some(redis) = Server::redis(&lab) else { return };
    let mut load = redis.load(&lab);
    load.arg("-l").stdout(Stdio::null());
    let _load = lab.spawn(load);
    for run in 1..=REDIS_RUNS {
        let recorder = lab.attach(&redis.process, &format!("{options} -d 10"));
        let profile = lab.conclude(recorder);
        row(&format!("Redis, run {run}, {:.0} s", profile.number("/duration_s")), &profile);
    }
}
