//! The pipeline on a synthetic large machine, and on a synthetic week.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use std::path::PathBuf;

use super::*;
use crate::formats::snapshot::CappedFolder;
use crate::model::{Interval, Tid};
use crate::process::proc::own_pid;
use crate::query::{Condition, Triggers};
use crate::session::FlightRecorder;

/// Above any that the kernel gives out.
const FIRST_ID: i32 = 5_000_000;
/// What `docs/production.md` promises.
const MAX_MEBIBYTES: u64 = 300;

struct Machine {
    pipeline: Pipeline,
    time: Nanos,
    random: u64,
    /// Of all samples.
    weight: u64,
}

impl Machine {
    fn new() -> Self {
        let start = crate::source::now();
        Self { pipeline: Pipeline::new(own_pid(), start), time: start, random: 7, weight: 0 }
    }

    fn emit(&mut self, kind: EventKind) {
        self.pipeline.feed(kind.at(self.time));
    }

    fn random(&mut self, below: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) % below
    }

    fn fork(&mut self, pid: Pid, tid: Tid) {
        self.emit(EventKind::Fork { parent_pid: own_pid(), parent_tid: own_pid().main_thread(), pid, tid });
    }

    fn map(&mut self, pid: Pid, start: u64, inode: u64, path: PathBuf) {
        let mapping = Mapping {
            range: start..start + (1 << 30),
            offset: FileOffset(0),
            file: FileId { inode, ..FileId::default() },
            path,
        };
        self.emit(EventKind::Map { pid, mapping: mapping.into() });
    }

    /// A sample at `pc`, the switches around it, and the totals that follow.
    fn run(&mut self, pid: Pid, tid: Tid, pc: u64, weight: Nanos, cpu: u32) {
        let EventKind::Sample(mut taken) = sample(pid, Weight::Time(weight)) else { unreachable!() };
        (taken.tid, taken.registers) =
            (tid, Some([(Registers::PC, pc), (Registers::SP, 0x8000)].into_iter().collect()));
        let mut usage = Usage::default();
        (usage[Stat::Cpu], self.weight) = (weight.0, self.weight + weight.0);
        let switch = |switch| EventKind::Observed(Observation::Switch { tid, switch });
        let used = EventKind::Observed(Observation::Used { tid, usage: usage.into(), cpu: Some(cpu) });
        [switch(Switch::In), EventKind::Sample(taken), switch(Switch::Blocked), used]
            .into_iter()
            .for_each(|kind| self.emit(kind));
    }

    fn tick(&mut self, length: Nanos) {
        self.time += length;
        self.emit(EventKind::Tick { cost: Nanos::ZERO });
    }

    /// Checks that no weight was lost.
    fn finish(self) -> Recording {
        let recording = self.pipeline.finish();
        let entries = recording.intervals.iter().flat_map(|interval| interval.tracks[0].entries.iter());
        assert_eq!(entries.map(|entry| entry.weight).sum::<u64>(), self.weight);
        recording
    }
}

#[test]
fn five_thousand_threads_on_128_cpus_keep_their_time_as_the_rate_falls() {
    let (mut machine, pid) = (Machine::new(), own_pid());
    machine.map(pid, 1 << 30, 0, PathBuf::new());
    (0..5000).for_each(|at| machine.fork(pid, Tid(FIRST_ID + at)));
    for period in [1, 32, 32, 32].map(Nanos::millis) {
        for cpu in (0..64).chain(256..320) {
            for _ in 0..480 * Nanos::millis(1).0 / period.0 {
                let (tid, pc) =
                    (Tid(FIRST_ID + machine.random(5000) as i32), (1 << 30) + machine.random(1000));
                machine.run(pid, tid, pc, period, cpu);
            }
        }
        machine.tick(Nanos::millis(480));
    }
    let recording = machine.finish();
    let cores = |interval: &Interval| {
        interval.tracks[0].entries.iter().map(|entry| entry.weight).sum::<u64>() / interval.length().0
    };
    assert_eq!(Vec::from_iter(recording.intervals.iter().map(|interval| cores(interval))), [128; 4]);
    assert_eq!(
        (recording.tasks.len(), recording.tasks.rows().filter_map(|task| task.last_cpu).max()),
        (5001, Some(319))
    );
}

#[test]
fn among_all_processes_only_the_binaries_of_sampled_ones_are_open_and_not_too_many() {
    let folder = tempfile::tempdir().unwrap();
    let paths = Vec::from_iter((0..1200).map(|number| folder.path().join(format!("program-{number}"))));
    std::fs::copy("/bin/sh", &paths[0]).unwrap();
    for path in &paths[1..] {
        std::fs::hard_link(&paths[0], path).unwrap();
    }
    let open_files = || {
        let links =
            std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.ok()?.path().read_link().ok());
        links.filter(|link| link.starts_with(folder.path())).count()
    };
    let mut machine = Machine::new();
    let meta = Meta { settings: [(Meta::ALL.into(), "true".into())].into(), ..Meta::default() };
    let settings =
        ResolverSettings { max_files: crate::source::descriptors().files, ..resolver_settings(machine.time) };
    machine.pipeline = Pipeline::with(own_pid(), meta, settings);
    let programs = (FIRST_ID..).map(Pid).zip(&paths);
    for (pid, path) in programs.clone() {
        machine.fork(pid, pid.main_thread());
        machine.emit(EventKind::Exec { pid });
        machine.map(pid, 1 << 30, path.metadata().unwrap().ino(), path.clone());
    }
    machine.tick(Nanos::millis(500));
    assert_eq!(open_files(), 0);
    for (count, (pid, _)) in (1..).zip(programs) {
        machine.run(pid, pid.main_thread(), 1 << 30, Nanos::millis(1), 0);
        if count == 10 {
            assert_eq!(open_files(), 10);
        } else if count % 50 == 0 {
            // A binary stays open while its symbols are being read, which takes real time.
            machine.pipeline.resolver.wait_for_last_symbols();
            machine.tick(Nanos::millis(500));
            assert!(open_files() <= 256 + 128 + 50, "{} after {count}", open_files());
        }
    }
    assert!(machine.finish().meta.notices.is_empty());
}

/// Each half minute has five new threads, two new processes with a new program each, and newly generated code.
fn week(machine: &mut Machine, mut after_interval: impl FnMut(&Recording)) {
    let (pid, folder) = (own_pid(), tempfile::tempdir().unwrap());
    let path = folder.path().join("jit-1.dump");
    let mut names = std::fs::File::create(&path).unwrap();
    machine.map(pid, 1 << 30, 0, PathBuf::new());
    machine.map(pid, 1 << 40, path.metadata().unwrap().ino(), path);
    let (mut next, half_minute) = (FIRST_ID, Nanos::millis(30_000));
    for _ in 0..7 * 24 * 120 {
        let starts = Vec::from_iter((0..8).map(|_| (1 << 30) + machine.random(4096) * 256));
        let lines =
            starts.iter().map(|start| format!("{start:x} 100 JS:*handler_{next}_{start} /srv/app.js:1:1\n"));
        names.write_all(String::from_iter(lines).as_bytes()).unwrap();
        for is_process in [false, false, false, false, false, true, true] {
            next += 1;
            let (owner, tid) = (if is_process { Pid(next) } else { pid }, Tid(next));
            machine.fork(owner, tid);
            if is_process {
                machine.emit(EventKind::Exec { pid: owner });
                machine.map(owner, 1 << 30, next as u64, format!("/build/test-{next}").into());
            }
            for start in &starts {
                let pc = start + machine.random(256);
                machine.run(owner, tid, pc, Nanos::millis(1), 0);
            }
            machine.emit(EventKind::Exit { tid });
            if is_process {
                machine.emit(EventKind::ProcessExit { pid: owner });
            }
        }
        machine.tick(half_minute);
        after_interval(machine.pipeline.aggregator.recording());
    }
    assert_eq!(machine.pipeline.resolver.living_processes(), 1);
}

fn recorded_week() {
    let mut machine = Machine::new();
    week(&mut machine, |_| ());
    let recording = machine.finish();
    assert!(recording.functions.rows().any(|function| function.name.starts_with("handler_")));
    assert!(
        recording.intervals.len() <= 160 && recording.tasks.len() < 4200 && recording.stacks.len() < 401_000
    );
}

/// A signal comes each hour, and a limit is crossed each minute.
fn watched_week() {
    const MAX_DISK: u64 = 1 << 20;
    let mut machine = Machine::new();
    machine.pipeline.aggregator.keep_only_last(Nanos::millis(300_000));
    let folder = tempfile::tempdir().unwrap();
    let others = ["shop-19700101T000000Z-spike.stall", "shop-kept.stall", "till-19700101T000000Z-cpu.stall"];
    for name in others {
        std::fs::write(folder.path().join(name), "not a snapshot of this watch").unwrap();
    }
    let triggers = Triggers::new(&[Condition::Cpu(0.0)], Nanos::millis(3_600_000), None);
    let mut recorder =
        FlightRecorder::new(triggers, CappedFolder::open(folder.path(), "shop", MAX_DISK).unwrap());
    let files = || Vec::from_iter(std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap));
    let mut lines = Vec::new();
    week(&mut machine, |recording| {
        let seconds = recording.duration().0 / Nanos::SECOND.0;
        if seconds.is_multiple_of(3600) {
            recorder.note_signal(recording);
        }
        let mut seen = recording.clone();
        if let Some(last) = seen.intervals.last_mut().filter(|_| seconds.is_multiple_of(60)) {
            Arc::make_mut(last).activity.clear();
        }
        let new_lines = recorder.observe(&seen, 1_700_000_000 + seconds);
        if !new_lines.is_empty() {
            assert!(files().iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= MAX_DISK);
        }
        lines.extend(new_lines);
        assert!(recording.intervals.len() <= 11);
    });
    assert!(lines.iter().all(|line| line.contains(" Saved ")), "{lines:?}");
    assert_eq!(
        ["Z cpu>0:", "Z signal:"].map(|kind| lines.iter().filter(|it| it.contains(kind)).count()),
        [168, 167]
    );
    let names = Vec::from_iter(files().iter().map(|file| file.file_name().into_string().unwrap()));
    assert!(others.iter().all(|other| names.iter().any(|name| name == other)), "{names:?}");
    let own = names.iter().filter(|name| !others.contains(&name.as_str()));
    let is_among_newest =
        |name: &String| lines.iter().rev().take(names.len()).any(|line| line.ends_with(name));
    assert!(
        names.len() > others.len() + 1 && names.len() < 300 && own.clone().all(is_among_newest),
        "{names:?}"
    );
}

/// Runs `simulate` in a process of its own, whose memory no other test adds to.
fn stays_within_its_memory(test: &str, simulate: fn()) {
    if std::env::var_os("ALONE").is_some() {
        simulate();
        let peak = crate::process::proc::status(own_pid()).unwrap().vmhwm.unwrap() >> 10;
        assert!(peak < MAX_MEBIBYTES, "{peak} MiB");
        return println!("a week took {peak} MiB");
    }
    let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
    let output = alone.args(["--nocapture", test]).env("ALONE", "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("a week took"), "{said}");
    println!("{said}");
}

#[test]
fn a_recorded_week_stays_within_its_memory() {
    stays_within_its_memory("a_recorded_week", recorded_week);
}

#[test]
fn a_watched_week_with_a_storm_of_triggers_stays_within_its_memory_and_its_disk() {
    stays_within_its_memory("a_watched_week", watched_week);
}
