//! stalltop beside `perf record` on Redis and nginx under load. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use std::time::Instant;

use rustix::process::Signal;
use support::{Lab, Level, Process, Server, Terminal, is_root, is_running, tool, until};

const RUNS: usize = 3;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// CPU seconds and peak megabytes of a recorder that lasts as long as the server's load.
fn cost(lab: &Lab, server: &Server, recorder: &Process) -> [f64; 2] {
    assert!(lab.spawn(server.load(lab)).finish().status.success());
    let process = procfs::process::Process::new(recorder.id() as i32).unwrap();
    let megabytes = process.status().unwrap().vmhwm.unwrap() as f64 / 1024.0;
    recorder.signal(Signal::INT);
    // A process that has ended keeps its totals until it is waited for.
    until(|| if is_running(recorder.id()) { Err("the recorder's end".into()) } else { Ok(()) });
    let stat = process.stat().unwrap();
    [(stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64, megabytes]
}

/// Seconds from starting stalltop until the screen has a flame with named frames.
fn first_flame(lab: &Lab, server: &Server) -> f64 {
    let _load = lab.spawn(server.load(lab));
    let start = Instant::now();
    Terminal::open(lab, &format!("-p {}", server.process.id())).shows(&["all  total 100%", "!named 0.0%"]);
    start.elapsed().as_secs_f64()
}

fn main() {
    let Some(perf) = tool("perf") else { return };
    println!(
        "| server | as | first flame | whole stacks | CPU time / perf's | memory / perf's | file / perf's |"
    );
    println!("|---|---|---|---|---|---|---|");
    let starts: [(_, fn(&Lab) -> Option<Server>); 2] = [("Redis", Server::redis), ("nginx", Server::nginx)];
    for (name, start) in starts {
        for (user, level) in
            [("root", Level::Own), ("user", Level::User)].into_iter().skip((!is_root()).into())
        {
            let Some(lab) = Lab::with_perf(level) else { continue };
            let Some(server) = start(&lab) else { continue };
            let mut columns = [const { Vec::new() }; 5];
            for _ in 0..RUNS {
                let recorder = lab.attach(&server.process, "");
                let ours = cost(&lab, &server, &recorder);
                let profile = lab.conclude(recorder);
                let threads = profile.report["threads"].as_array().unwrap();
                let pids: std::collections::BTreeSet<_> =
                    threads.iter().map(|thread| thread["pid"].to_string()).collect();
                let pids = Vec::from_iter(pids).join(",");
                let peer =
                    lab.spawn(lab.command(
                        &perf,
                        &format!("record -N -F 999 --call-graph dwarf -o perf.data -p {pids}"),
                    ));
                until(|| {
                    lab.path("perf.data")
                        .metadata()
                        .ok()
                        .filter(|file| file.len() > 0)
                        .ok_or("perf's start".into())
                });
                let theirs = cost(&lab, &server, &peer);
                let [our_file, their_file] =
                    ["out.stall", "perf.data"].map(|file| lab.path(file).metadata().unwrap().len() as f64);
                std::fs::remove_file(lab.path("perf.data")).unwrap();
                let whole = profile.number("/samples/whole_pct");
                let row = [
                    first_flame(&lab, &server),
                    whole,
                    ours[0] / theirs[0],
                    ours[1] / theirs[1],
                    our_file / their_file,
                ];
                columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            }
            let [flame, whole, cpu, memory, file] = columns.map(median);
            println!("| {name} | {user} | {flame:.2} s | {whole:.1}% | {cpu:.2} | {memory:.2} | {file:.4} |");
        }
    }
}
