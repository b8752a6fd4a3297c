//! The whole machine and each of its processes, from /proc alone and without privileges.

mod ledger;
mod thread_waits;
mod totals;

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustc_hash::FxHashMap;

pub use self::ledger::{Account, Ledger, ProcFs};
use self::thread_waits::{DiskWaits, QueueTimes};
use self::totals::MachineTotals;
#[cfg(test)]
pub use self::totals::{CpuShares, DiskUse, MemoryUse};
pub use self::totals::{MachineFigures, busy_time, stall_time};
use super::attach::user_name;
use super::cgroup::{self, Memberships};
use super::{proc, redact};
use crate::model::{Nanos, Pid, Text};
use crate::sys::clock;

/// A process that runs can change its title, its user and its cgroup, so they are read at one scan in this many.
const SCANS_PER_DESCRIPTION: u32 = 4;

/// What a process, or a group of them, uses. A figure is absent until it has been read twice, or if it is forbidden.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Consumption {
    /// These three are in percent of one core. CPU time includes that of the children which have ended.
    pub cpu: Option<f64>,
    pub queued: Option<f64>,
    pub disk_wait: Option<f64>,
    pub resident_bytes: u64,
    /// In bytes a second, from disks and to them.
    pub reads: Option<f64>,
    pub writes: Option<f64>,
    pub threads: u64,
}

impl Consumption {
    pub fn add(&mut self, other: &Self) {
        let sum =
            |mine: Option<f64>, theirs: Option<f64>| mine.into_iter().chain(theirs).reduce(|a, b| a + b);
        *self = Self {
            cpu: sum(self.cpu, other.cpu),
            queued: sum(self.queued, other.queued),
            disk_wait: sum(self.disk_wait, other.disk_wait),
            resident_bytes: self.resident_bytes + other.resident_bytes,
            reads: sum(self.reads, other.reads),
            writes: sum(self.writes, other.writes),
            threads: self.threads + other.threads,
        };
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessDescription {
    pub name: Text,
    pub user: Text,
    /// The command line, masked.
    pub command: Text,
    /// The path of its container's cgroup if it has a container, and otherwise that of its own.
    pub cgroup: Text,
    pub container: Option<Text>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessRow {
    pub pid: Pid,
    pub description: ProcessDescription,
    pub consumption: Consumption,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineScan {
    pub figures: MachineFigures,
    pub processes: Vec<ProcessRow>,
}

#[derive(Default)]
struct Describer {
    users: FxHashMap<u32, Text>,
    containers: FxHashMap<String, Text>,
}

impl Describer {
    fn describe(&mut self, pid: Pid, account: &Account) -> ProcessDescription {
        let uid = fs::metadata(format!("/proc/{pid}")).map(|about| about.uid());
        let memberships = Memberships::of(pid);
        let container = memberships.container().map(|id| {
            self.containers.entry(id.into()).or_insert_with(|| cgroup::container_label(id).into()).clone()
        });
        let name = Text::new(&account.facts.name);
        let (name, command) = if account.facts.is_kernel_thread {
            (name, "[kernel thread]".into())
        } else {
            let command = redact::command_for_list(&proc::command_line(pid)).join(" ");
            (redact::thread_name(pid, pid.main_thread(), name), command.into())
        };
        let user = uid.map(|uid| self.users.entry(uid).or_insert_with(|| user_name(uid)).clone());
        ProcessDescription {
            name,
            user: user.unwrap_or_default(),
            command,
            cgroup: memberships.path().into(),
            container,
        }
    }
}

/// What is remembered of a process besides its account.
#[derive(Default)]
struct KnownProcess {
    /// The name as the kernel had it when the process was described.
    raw_name: String,
    description: ProcessDescription,
    queue_times: QueueTimes,
}

#[derive(Default)]
pub struct MachineScanner {
    ledger: Ledger,
    known: FxHashMap<Pid, KnownProcess>,
    describer: Describer,
    disk_waits: DiskWaits,
    totals: Option<MachineTotals>,
    scanned_at: Nanos,
    scans: u32,
    are_disks_busy: bool,
}

impl MachineScanner {
    /// Whether [`Self::sample_disk_waits`] is worth calling before the next scan.
    pub fn wants_disk_samples(&self) -> bool {
        self.are_disks_busy || self.disk_waits.is_any_blocked()
    }

    pub fn sample_disk_waits(&mut self) {
        self.disk_waits.sample();
    }

    /// The figures since the last scan. Kernel threads are listed only while they run or are blocked.
    pub fn scan(&mut self) -> MachineScan {
        let now = Nanos::from(clock::monotonic());
        let elapsed = now - std::mem::replace(&mut self.scanned_at, now);
        self.scans = self.scans.wrapping_add(1);
        let totals = MachineTotals::read();
        self.ledger.scan(&ProcFs { reads_disk_bytes: true });
        let figures = totals.figures(self.totals.as_ref(), elapsed);
        self.are_disks_busy = figures.disk.is_some_and(|disk| disk.busy >= 1.0);
        let mut processes = self.list(elapsed);
        self.totals = Some(totals);

        self.disk_waits.sample();
        let disk_waits = self.disk_waits.take_percentages();
        for process in &mut processes {
            process.consumption.disk_wait = Some(disk_waits.get(&process.pid).copied().unwrap_or(0.0));
        }
        MachineScan { figures, processes }
    }

    fn list(&mut self, elapsed: Nanos) -> Vec<ProcessRow> {
        self.known.retain(|&pid, _| self.ledger.contains(pid));
        let has_rates = self.ledger.has_increases();
        let is_any_blocked = !has_rates && totals::blocked_threads() > 0;
        let percent = |time: Nanos| time.seconds() / elapsed.seconds() * 100.0;
        let mut active = Vec::new();
        let mut blocked = Vec::new();
        let mut processes = Vec::new();
        for (pid, account) in self.ledger.accounts() {
            let facts = &account.facts;
            if facts.state == 'D' {
                blocked.push(pid);
            } else if (facts.is_kernel_thread || facts.has_ended()) && !account.has_run {
                continue;
            }
            if account.is_new {
                self.known.remove(&pid);
            }
            let known = self.known.entry(pid).or_default();
            let is_due =
                account.has_run && self.scans.is_multiple_of(SCANS_PER_DESCRIPTION) && !facts.has_ended();
            if is_due || known.raw_name != facts.name {
                known.raw_name.clone_from(&facts.name);
                known.description = self.describer.describe(pid, account);
            }
            // The first scan reads only the threads that may matter at the second.
            let may_matter = !has_rates && (facts.state == 'R' || (is_any_blocked && facts.threads > 1));
            let queued = if account.has_run || may_matter {
                known.queue_times.read(pid, facts.threads, account.is_new && has_rates, &mut active)
            } else {
                has_rates.then_some(Nanos::ZERO)
            };
            let disk_rates = account.disk_bytes().filter(|_| has_rates);
            let disk_rates = disk_rates.map(|bytes| bytes.map(|bytes| bytes as f64 / elapsed.seconds()));
            let consumption = Consumption {
                cpu: has_rates.then(|| percent(account.cpu())),
                queued: queued.map(percent),
                disk_wait: None,
                resident_bytes: facts.resident_bytes,
                reads: disk_rates.map(|rates| rates[0]),
                writes: disk_rates.map(|rates| rates[1]),
                threads: facts.threads,
            };
            processes.push(ProcessRow { pid, description: known.description.clone(), consumption });
        }
        self.disk_waits.choose(&blocked, active);
        processes
    }
}
