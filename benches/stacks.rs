//! Whole and named stacks beside `perf record --call-graph dwarf`. Prints the table in `docs/figures.md`.
//!
//! Arguments narrow it to the programs whose names contain them.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

mod perf;

use std::process::Command;

use rustix::process::Signal;
use support::server::{free_port, http_load, listening, redis_load};
use support::{Lab, Level, Process, Server, Workload, example, is_running, text, tool, until};

struct Case {
    /// As anyone would start it, and with the flags that its runtime needs for a profiler.
    plain: String,
    flagged: String,
    /// Its port and the command that loads it. Without those, it ends by itself.
    load: Option<(u16, String)>,
    /// A stack is whole if it has one of these.
    entries: &'static [&'static str],
}

fn native(command: String, load: Option<(u16, String)>, entries: &'static [&'static str]) -> Option<Case> {
    Some(Case { plain: command.clone(), flagged: command, load, entries })
}

fn managed(workload: Workload, entries: &'static [&'static str]) -> Option<Case> {
    let load = workload.port.and_then(|port| Some((port, http_load(port)?)));
    Some(Case { plain: workload.command(""), flagged: workload.command(workload.flags), load, entries })
}

type Preparation = fn(&Lab) -> Option<Case>;

/// Threads other than the first begin in libc. Its functions there have names only with its debug
/// package, so these lists go by the program's own.
const CASES: [(&str, Preparation); 10] = [
    ("Redis", |_| {
        let (command, port) = Server::redis_command()?;
        native(command, Some((port, redis_load(port)?)), &["main", "bioProcessBackgroundJobs"])
    }),
    ("nginx", |lab| {
        let (command, port) = Server::nginx_command(lab)?;
        native(command, Some((port, http_load(port)?)), &["main"])
    }),
    ("tokio server", |_| {
        let port = free_port();
        native(
            format!("{} {port}", example("hello")?.display()),
            Some((port, http_load(port)?)),
            &["main", "thread_start"],
        )
    }),
    ("C++ with exceptions", |lab| {
        lab.shell(&format!("{} -O2 $SOURCES/throwing.cpp -o throwing", tool("c++")?.display()));
        native("./throwing 3".into(), None, &["main"])
    }),
    ("Java server", |lab| managed(Workload::java(lab)?, &["thread_native_entry", "ThreadJavaMain"])),
    ("Node server", |lab| managed(Workload::node(lab)?, &["node::Start", "PlatformWorkerThread"])),
    ("Go server, stripped", |lab| {
        managed(Workload::go(lab)?, &["runtime.goexit", "runtime.mcall", "runtime.mstart", "runtime.rt0_go"])
    }),
    ("Python", |lab| managed(Workload::python(lab)?, &["Py_BytesMain"])),
    ("Ruby", |lab| managed(Workload::ruby(lab)?, &["main"])),
    ("recursion of 150 KB", |lab| {
        lab.build("deep", &[]);
        native("./deep 150 1000 2 1".into(), None, &["main"])
    }),
];

impl Case {
    fn is_whole<'a>(&self, mut frames: impl Iterator<Item = &'a str>) -> bool {
        let is_entry = |frame: &str, entry: &str| {
            frame.strip_suffix(entry).is_some_and(|outer| outer.is_empty() || outer.ends_with("::"))
        };
        frames.any(|frame| self.entries.iter().any(|entry| is_entry(frame.trim_end_matches(".abi0"), entry)))
    }

    fn start(&self, lab: &Lab) -> Process {
        let mut process = lab.spawn(lab.line(&self.flagged));
        match self.load {
            Some((port, _)) => return listening(process, port),
            None => process.await_output("ready"),
        };
        process
    }

    /// Lets the recorder run through the load, or to the program's end.
    fn drive(&self, lab: &Lab, mut recorder: Process, before_end: impl FnOnce(&Process)) {
        if let Some((port, load)) = &self.load {
            recorder = listening(recorder, *port);
            assert!(lab.spawn(lab.line(load)).finish().status.success());
            before_end(&recorder);
            recorder.signal(Signal::INT);
        }
        recorder.wait();
    }

    /// Whole, named, and named where names exist.
    fn ours(&self, lab: &Lab, attach: bool) -> [f64; 3] {
        let target = attach.then(|| self.start(lab));
        let recorder = match &target {
            Some(target) => lab.attach(target, "--jit on"),
            None => lab.spawn(lab.stalltop(&format!("record --jit on -o out.stall -- {}", self.plain))),
        };
        self.drive(lab, recorder, |_| {});
        let profile = lab.selection("--interpreter-frames");
        let whole: f64 = profile
            .stacks
            .iter()
            .filter(|(stack, _)| self.is_whole(stack.split(';').skip(2)))
            .map(|stack| stack.1)
            .sum();
        [
            whole / profile.seconds(&[]) * 100.0,
            profile.number("/samples/named_pct"),
            profile.named_where_names_exist(),
        ]
    }

    /// Whole and named. perf is given the runtime's flags, and a JVM's map.
    fn theirs(&self, lab: &Lab, attach: bool) -> Option<[f64; 2]> {
        let target = attach.then(|| self.start(lab));
        let recorder = perf::start(
            lab,
            &target
                .as_ref()
                .map_or(format!("-- {}", self.flagged), |target| format!("-p {}", perf::family(target))),
        )?;
        let mut pids = String::new();
        self.drive(lab, recorder, |recorder| {
            pids = perf::family(target.as_ref().unwrap_or(recorder));
            let is_java =
                |pid: &&str| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"java\n");
            if let Some((pid, jcmd)) =
                pids.split(',').find(is_java).and_then(|pid| Some((pid, tool("jcmd")?)))
            {
                Command::new(jcmd).args([pid, "Compiler.perfmap"]).output().unwrap();
            }
        });
        drop(target);
        until(|| {
            if pids.split(',').filter_map(|pid| pid.parse().ok()).any(is_running) {
                Err("the server's end".into())
            } else {
                Ok(())
            }
        });
        let script = lab
            .command(tool("perf")?, "script -i perf.data -F tid,ip,sym --no-inline --max-stack 4000")
            .output()
            .unwrap();
        let script = text(&script.stdout);
        let samples: Vec<Vec<&str>> = script
            .split("\n\n")
            .filter(|sample| !sample.trim().is_empty())
            .map(|sample| {
                sample.lines().skip(1).filter_map(|line| Some(line.trim().split_once(' ')?.1)).collect()
            })
            .collect();
        let share = |holds: &dyn Fn(&[&str]) -> bool| {
            samples.iter().filter(|frames| holds(frames)).count() as f64 / samples.len() as f64 * 100.0
        };
        Some([
            share(&|frames| self.is_whole(frames.iter().copied())),
            share(&|frames| frames.first().is_some_and(|&leaf| leaf != "[unknown]")),
        ])
    }
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    println!("| program | how | whole | perf's | named | perf's | named where names exist |");
    println!("|---|---|---|---|---|---|---|");
    for (name, prepare) in
        CASES.into_iter().filter(|case| wanted.is_empty() || wanted.iter().any(|word| case.0.contains(word)))
    {
        let Some(lab) = Lab::with_perf(Level::Own) else { return };
        let Some(case) = prepare(&lab) else { continue };
        for (how, attach) in [("launched", false), ("attached", true)] {
            let [whole, named, nameable] = case.ours(&lab, attach);
            let theirs = case
                .theirs(&lab, attach)
                .map_or(["-", "-"].map(String::from), |shares| shares.map(|share| format!("{share:.1}")));
            println!(
                "| {name} | {how} | {whole:.1} | {} | {named:.1} | {} | {nameable:.1} |",
                theirs[0], theirs[1]
            );
        }
    }
}
