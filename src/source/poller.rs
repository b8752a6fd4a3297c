//! Reads each thread's totals from /proc and from its counters.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use procfs::process::Stat as ProcStat;
use rustc_hash::FxHashMap;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::machine::field;
use super::pmu::{CounterSet, ThreadCounters};
use crate::model::{Event, EventKind, Nanos, Pid, Stat, Text, Tid, Usage};
use crate::target::process;

/// A thread's `schedstat`, by far the cheapest way to learn whether it has run.
pub struct Schedstat {
    path: String,
    /// Kept open where descriptors allow: that is four times as fast, and never reads a new thread
    /// that has the old one's id.
    file: Option<File>,
}

impl Schedstat {
    pub fn new(pid: Pid, tid: Tid, keep_open: bool) -> Self {
        let path = process::thread_file(pid, tid, "schedstat");
        Self { file: keep_open.then(|| File::open(&path).ok()).flatten(), path }
    }

    /// Nanoseconds on a CPU, nanoseconds queued for one, and turns on one.
    pub fn read(&self) -> Option<[u64; 3]> {
        let mut buffer = [0; 80];
        let length = match &self.file {
            Some(file) => file.read_at(&mut buffer, 0),
            None => File::open(&self.path).and_then(|file| file.read_at(&mut buffer, 0)),
        };
        let mut fields = std::str::from_utf8(&buffer[..length.ok()?]).ok()?.split_ascii_whitespace();
        let mut next = || fields.next()?.parse().ok();
        Some([next()?, next()?, next()?])
    }
}

/// User and system time by the clock tick, in nanoseconds.
pub fn tick_times(stat: &ProcStat) -> [u64; 2] {
    [stat.utime, stat.stime].map(|ticks| process::ticks(ticks).0)
}

fn reaped(stat: &ProcStat) -> u64 {
    let ticks = if stat.exit_signal == Some(-1) { 0 } else { stat.cutime + stat.cstime };
    process::ticks(ticks.max(0) as u64).0
}

struct Thread {
    pid: Pid,
    name: Text,
    /// Absent on a kernel that keeps none.
    schedstat: Option<Schedstat>,
    counters: Option<ThreadCounters>,
    descriptors: usize,
    totals: Usage,
    last_schedstat: Option<[u64; 3]>,
    /// For a process's first thread, the CPU time of the children that it has waited for.
    reaped: u64,
    /// When it was first missed. Its exit is reported a poll later, after any samples in flight.
    gone: Option<Nanos>,
    /// Between the last two polls.
    ran: bool,
}

pub struct Poller {
    threads: FxHashMap<Tid, Thread>,
    counters: Option<CounterSet>,
    has_schedstat: bool,
    spare_descriptors: usize,
    /// CPU time of the children that were waited for, and of the threads that were seen before they ended.
    reaped: u64,
    seen: u64,
}

impl Poller {
    pub fn new(counters: Option<CounterSet>, has_schedstat: bool, spare_descriptors: usize) -> Self {
        Self { threads: FxHashMap::default(), counters, has_schedstat, spare_descriptors, reaped: 0, seen: 0 }
    }

    pub fn knows(&self, tid: Tid) -> bool {
        self.threads.contains_key(&tid)
    }

    pub fn living(&self) -> impl Iterator<Item = (Pid, Tid)> {
        self.threads
            .iter()
            .filter(|(_, thread)| thread.gone.is_none())
            .map(|(&tid, thread)| (thread.pid, tid))
    }

    /// Those that ran between the last two polls.
    pub fn stirring(&self) -> impl Iterator<Item = (Pid, Tid)> {
        self.living().filter(|(_, tid)| self.threads[tid].ran)
    }

    /// Starts following a thread. A `newborn` one's totals so far all belong to the recording.
    pub fn follow(&mut self, pid: Pid, tid: Tid, name: Text, newborn: bool) {
        let wanted = 1 + self.counters.as_ref().map_or(0, CounterSet::descriptors);
        let affordable = self.spare_descriptors >= wanted;
        let mut thread = Thread {
            pid,
            name,
            schedstat: self.has_schedstat.then(|| Schedstat::new(pid, tid, affordable)),
            counters: self.counters.as_ref().filter(|_| affordable).map(|set| set.open(tid)),
            descriptors: if affordable { wanted } else { 0 },
            totals: Usage::default(),
            last_schedstat: None,
            reaped: 0,
            gone: None,
            ran: false,
        };
        if !newborn {
            thread.last_schedstat = thread.schedstat.as_ref().and_then(Schedstat::read);
            (thread.totals, thread.reaped) =
                thread.read_totals(tid).map(|(totals, stat)| (totals, reaped(&stat))).unwrap_or_default();
        }
        self.spare_descriptors -= thread.descriptors;
        self.spare_descriptors += self.threads.insert(tid, thread).map_or(0, |old| old.descriptors);
    }

    /// The CPUs that any of the threads which ran before the last poll may use.
    pub fn allowed_cpus(&self) -> Vec<u32> {
        let ran = self.threads.iter().filter(|(_, thread)| thread.ran && thread.gone.is_none());
        let mut sets: Vec<CpuSet> = ran
            .filter_map(|(tid, _)| sched_getaffinity(rustix::process::Pid::from_raw(tid.0)).ok())
            .collect();
        sets.dedup();
        (0..CpuSet::MAX_CPU)
            .filter(|&cpu| sets.iter().any(|set| set.is_set(cpu)))
            .map(|cpu| cpu as u32)
            .collect()
    }

    pub fn has_missed_children(&self) -> bool {
        self.reaped > self.seen + Nanos::millis(200).0
    }

    /// Stops following a thread that has just ended, after a last look.
    pub fn retire(&mut self, tid: Tid, time: Nanos, out: &mut Vec<Event>) {
        if let Some(mut thread) = self.threads.remove(&tid) {
            thread.poll(tid, time, out);
            self.spare_descriptors += thread.descriptors;
        }
    }

    pub fn poll(&mut self, time: Nanos, out: &mut Vec<Event>) {
        self.threads.retain(|&tid, thread| match thread.gone {
            Some(gone) => {
                out.push(EventKind::Exit { tid }.at(gone));
                self.spare_descriptors += thread.descriptors;
                false
            }
            None => {
                let before = thread.reaped;
                thread.poll(tid, time, out);
                self.reaped += thread.reaped.saturating_sub(before);
                // It may have run for up to a whole interval since it was last read.
                let unread = Nanos::millis(500).0.min(thread.totals.cpu());
                self.seen += thread.gone.map_or(0, |_| thread.totals.cpu() + thread.reaped + unread);
                true
            }
        });
    }
}

impl Thread {
    fn poll(&mut self, tid: Tid, time: Nanos, out: &mut Vec<Event>) {
        let schedstat = self.schedstat.as_ref().map(Schedstat::read);
        self.ran = schedstat.is_none_or(|now| now.is_none() || now != self.last_schedstat);
        if !self.ran {
            return;
        }
        self.last_schedstat = schedstat.flatten();
        let mut usage = self.counters.as_mut().map(ThreadCounters::read).unwrap_or_default();
        let reading = if schedstat == Some(None) { None } else { self.read_totals(tid) };
        let Some((totals, stat)) = reading else {
            // Its counters outlive it.
            self.gone = Some(time);
            out.extend(
                (usage != Usage::default())
                    .then(|| EventKind::Used { tid, usage: usage.into(), cpu: None }.at(time)),
            );
            return;
        };
        usage += &totals.since(&self.totals);
        (self.totals, self.reaped) = (totals, reaped(&stat));
        self.gone = matches!(stat.state, 'Z' | 'X').then_some(time);
        if *self.name != *stat.comm {
            self.name = stat.comm.into();
            out.push(EventKind::Named { pid: self.pid, tid, name: self.name.clone() }.at(time));
        }
        out.push(
            EventKind::Used { tid, usage: usage.into(), cpu: stat.processor.map(|cpu| cpu as u32) }.at(time),
        );
    }

    fn read_totals(&self, tid: Tid) -> Option<(Usage, ProcStat)> {
        let stat = process::thread_stat(self.pid, tid).ok()?;
        let read = |name| fs::read(process::thread_file(self.pid, tid, name)).unwrap_or_default();
        let number = |file: &[u8], key| {
            field(&String::from_utf8_lossy(file), key).and_then(|n| n.parse().ok()).unwrap_or(0)
        };
        let [user, system] = tick_times(&stat);
        let [cpu, queued, switches] = self.last_schedstat.unwrap_or_else(|| {
            let status = read("status");
            [
                user + system,
                0,
                number(&status, "voluntary_ctxt_switches") + number(&status, "nonvoluntary_ctxt_switches"),
            ]
        });
        let (io, sched, mut totals) = (read("io"), read("sched"), Usage::default());
        for (stat, total) in [
            (Stat::Cpu, cpu),
            (Stat::User, user),
            (Stat::System, system),
            (Stat::Queued, queued),
            (Stat::Switches, switches),
            (Stat::Migrations, number(&sched, "se.nr_migrations")),
            (Stat::Sleeps, number(&sched, "nr_voluntary_switches")),
            (Stat::MinorFaults, stat.minflt),
            (Stat::MajorFaults, stat.majflt),
            (Stat::Writes, number(&io, "syscw")),
            (Stat::WrittenBytes, number(&io, "wchar")),
        ] {
            totals[stat] = total;
        }
        Some((totals, stat))
    }
}
