//! stalltop beside `perf record` on Redis and nginx under load. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

mod perf;

use std::time::Instant;

use rustix::process::Signal;
use support::{Lab, Level, Process, Server, Terminal, is_root, is_running, median, until};

const RUNS: usize = 3;

/// CPU seconds, peak megabytes and bytes written of a recorder that lasts as long as the server's load.
fn cost(lab: &Lab, server: &Server, recorder: &Process, file: &str) -> [f64; 3] {
    assert!(lab.spawn(server.load(lab)).finish().status.success());
    let process = procfs::process::Process::new(recorder.id() as i32).unwrap();
    let megabytes = process.status().unwrap().vmhwm.unwrap() as f64 / 1024.0;
    recorder.signal(Signal::INT);
    // A process that has ended keeps its totals until it is waited for.
    until(|| if is_running(recorder.id()) { Err("the recorder's end".into()) } else { Ok(()) });
    let stat = process.stat().unwrap();
    [
        (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
        megabytes,
        lab.path(file).metadata().unwrap().len() as f64,
    ]
}

/// Seconds from starting stalltop until the screen has a flame with named frames.
fn first_flame(lab: &Lab, server: &Server) -> f64 {
    let _load = lab.spawn(server.load(lab));
    let start = Instant::now();
    Terminal::open(lab, &format!("-p {}", server.process.id())).shows(&["all  total 100%", "!named 0.0%"]);
    start.elapsed().as_secs_f64()
}

/// The same three costs for perf, if it starts.
fn perf_cost(lab: &Lab, server: &Server) -> Option<[f64; 3]> {
    let peer = perf::start(lab, &format!("-p {}", perf::family(&server.process)))?;
    Some(cost(lab, server, &peer, "perf.data"))
}

fn main() {
    println!(
        "| server | as | first flame | whole stacks | CPU time / perf's | memory / perf's | file / perf's |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (name, start) in [("Redis", Server::redis as fn(&Lab) -> _), ("nginx", Server::nginx)] {
        for (user, level) in
            [("root", Level::Own), ("user", Level::User)].into_iter().skip((!is_root()).into())
        {
            let Some(lab) = Lab::with_perf(level) else { continue };
            let Some(server) = start(&lab) else { continue };
            let mut columns = [const { Vec::new() }; 5];
            for _ in 0..RUNS {
                let recorder = lab.attach(&server.process, "");
                let ours = cost(&lab, &server, &recorder, "out.stall");
                let profile = lab.conclude(recorder);
                let theirs = perf_cost(&lab, &server);
                let ratios =
                    ours.into_iter().zip(theirs.into_iter().flatten()).map(|(ours, theirs)| ours / theirs);
                let row = [first_flame(&lab, &server), profile.number("/samples/whole_pct")]
                    .into_iter()
                    .chain(ratios);
                columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            }
            let cells = columns.into_iter().zip([(2, " s"), (1, "%"), (2, ""), (2, ""), (4, "")]);
            let cells: Vec<_> = cells
                .map(|(values, (digits, unit))| {
                    median(values).map_or("-".into(), |value| format!("{value:.digits$}{unit}"))
                })
                .collect();
            println!("| {name} | {user} | {} |", cells.join(" | "));
        }
    }
    let lab = Lab::new(Level::Own);
    lab.build_with_huge_debug_data();
    let start = Instant::now();
    let mut terminal = Terminal::open(&lab, "-- ./inlined 60");
    let [first, inlined] = ["▏work", "▏middle"].map(|frame| {
        terminal.shows(&[frame]);
        start.elapsed().as_secs_f64()
    });
    println!(
        "\nWith 200 MB of debug data, named frames show after {first:.2} s and inlined ones after {inlined:.2} s."
    );
}
