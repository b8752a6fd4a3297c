//! Reads one thread's totals from /proc and from its counters.

use procfs::process::Stat as ProcStat;

use crate::model::{Nanos, Pid, Stat, Tid, Usage};
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::source::pmu::ThreadCounters;
use crate::source::proc_files::machine::field;

/// Among very many threads, this much CPU time makes one worth reading in full, and at every poll.
const NOTABLE_CPU: Nanos = Nanos::millis(1);

/// These take two more files. For an idle thread among very many, they count from when it is first read in full.
const COSTLY_STATS: [Stat; 7] = [
    Stat::Migrations,
    Stat::Sleeps,
    Stat::Reads,
    Stat::Writes,
    Stat::WrittenBytes,
    Stat::DiskReadBytes,
    Stat::DiskWrittenBytes,
];

/// What one read of a thread has found.
pub enum Progress {
    /// It has not run since the last read.
    Idle,
    /// It has hardly run, and so only its `schedstat` was read.
    Slight(Usage),
    Ran {
        usage: Usage,
        stat: Box<ProcStat>,
    },
    /// It is not in /proc, or another thread has its id.
    Gone,
}

pub struct ThreadTotals {
    pub pid: Pid,
    tid: Tid,
    /// Absent on a kernel that keeps none.
    schedstat: Option<Schedstat>,
    pub counters: Option<ThreadCounters>,
    /// How many descriptors those two hold.
    pub descriptors: usize,
    totals: Usage,
    last_schedstat: Option<[u64; 3]>,
    /// Its CPU time when it was last read in full.
    cpu_at_full_read: u64,
    /// Its [`COSTLY_STATS`] were not read when it was found.
    lacks_baseline: bool,
    pub last_cpu: Option<u32>,
    /// When it was last known to be alive.
    pub seen: Option<Nanos>,
    /// The number of the last poll that read it.
    pub polled: u32,
    /// A read since that poll has found that it ran.
    pub has_run: bool,
}

impl ThreadTotals {
    /// All its totals count, until [`Self::take_baseline`].
    pub fn new(pid: Pid, tid: Tid, schedstat: Option<Schedstat>) -> Self {
        Self {
            pid,
            tid,
            schedstat,
            counters: None,
            descriptors: 0,
            totals: Usage::default(),
            last_schedstat: None,
            cpu_at_full_read: 0,
            lacks_baseline: false,
            last_cpu: None,
            seen: None,
            polled: 0,
            has_run: false,
        }
    }

    /// Only what it uses from now on counts.
    pub fn take_baseline(&mut self, stat: &ProcStat, with_costly_stats: bool) {
        self.last_schedstat = self.schedstat.as_ref().and_then(Schedstat::read);
        self.lacks_baseline = !with_costly_stats;
        self.totals = self.read_totals(stat, with_costly_stats);
        self.cpu_at_full_read = self.totals.cpu();
    }

    /// It is known not to be in /proc any more.
    pub fn has_vanished(&self) -> bool {
        self.schedstat.as_ref().is_some_and(|schedstat| schedstat.read().is_none())
    }

    /// What its hardware counters have counted since the last call. They outlive the thread.
    pub fn read_counters(&mut self) -> Usage {
        self.counters.as_mut().map(ThreadCounters::read).unwrap_or_default()
    }

    /// `born` is the thread's start time, if that is known. With `may_skim`, little progress is not read in full.
    pub fn read(&mut self, born: Option<u64>, may_skim: bool) -> Progress {
        if let Some(schedstat) = &self.schedstat {
            let Some(fields) = schedstat.read() else { return Progress::Gone };
            if self.last_schedstat.replace(fields) == Some(fields) {
                return Progress::Idle;
            }
            let [cpu, queued, switches] = fields;
            if may_skim && born.is_some() && cpu.saturating_sub(self.cpu_at_full_read) < NOTABLE_CPU.0 {
                let before = self.totals;
                self.totals[Stat::Cpu] = cpu;
                self.totals[Stat::Queued] = queued;
                self.totals[Stat::Switches] = switches;
                return Progress::Slight(self.totals.since(&before));
            }
        }
        let stat = proc::thread_stat(self.pid, self.tid).ok();
        let Some(stat) = stat.filter(|stat| born.is_none_or(|born| born == stat.starttime)) else {
            return Progress::Gone;
        };
        let totals = self.read_totals(&stat, true);
        if std::mem::take(&mut self.lacks_baseline) {
            for costly in COSTLY_STATS {
                self.totals[costly] = totals[costly];
            }
        }
        let usage = totals.since(&self.totals);
        self.totals = totals;
        self.cpu_at_full_read = totals.cpu();
        self.last_cpu = stat.processor.map(|cpu| cpu as u32);
        Progress::Ran { usage, stat: stat.into() }
    }

    fn read_totals(&self, stat: &ProcStat, with_costly_stats: bool) -> Usage {
        let read = |name| {
            let bytes = proc::read(&proc::thread_file(self.pid, self.tid, name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let number = |file: &str, key| field(file, key).and_then(|value| value.parse().ok()).unwrap_or(0);
        let [user, system] = proc::tick_times(stat);
        let [cpu, queued, switches] = self.last_schedstat.unwrap_or_else(|| {
            let status = read("status");
            let switches =
                number(&status, "voluntary_ctxt_switches") + number(&status, "nonvoluntary_ctxt_switches");
            [user + system, 0, switches]
        });
        let [io, sched] = if with_costly_stats { ["io", "sched"].map(read) } else { Default::default() };
        let mut totals = Usage::default();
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
            (Stat::Reads, number(&io, "syscr")),
            (Stat::Writes, number(&io, "syscw")),
            (Stat::WrittenBytes, number(&io, "wchar")),
            (Stat::DiskReadBytes, number(&io, "read_bytes")),
            (Stat::DiskWrittenBytes, number(&io, "write_bytes")),
        ] {
            totals[stat] = total;
        }
        totals
    }
}
