//! Divides the machine's CPU time and disk traffic among its processes, from one scan to the next.
//!
//! What a child has used appears in its parent's totals once the parent has waited for it. That covers the children
//! that no scan has seen. Of the others, the part that they were charged while they lived is taken off again.
//!
//! A process's CPU clock costs one system call, so its files in /proc are read only if that clock has moved.

use procfs::FromRead;
use procfs::process::Io;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Nanos, Pid};
use crate::process::proc;
use crate::sys::clock;

/// A process that does not run can still lose memory, so it is read at one scan in this many.
const SCANS_PER_READ: u32 = 32;

/// What /proc says of a process.
#[derive(Clone, Default)]
pub struct ProcessFacts {
    pub name: String,
    pub parent: Option<Pid>,
    /// In clock ticks. It tells the process from a later one with its id.
    pub start_time: u64,
    /// The state of the main thread, and the CPU that it last ran on.
    pub state: char,
    pub last_cpu: Option<u32>,
    pub threads: u64,
    pub resident_bytes: u64,
    pub is_kernel_thread: bool,
    children_cpu: Nanos,
    /// The bytes that it and its ended children have read from disks and written to them. Only its user may see those.
    disk_bytes: Option<[u64; 2]>,
}

impl ProcessFacts {
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }

    /// The totals that grow when a child is waited for.
    fn inherited(&self) -> Amounts {
        let [read, written] = self.disk_bytes.unwrap_or_default();
        [self.children_cpu.0, read, written]
    }
}

/// Nanoseconds of CPU time, bytes read and bytes written.
type Amounts = [u64; 3];

/// Where the totals come from. Tests replace it.
pub trait ProcessReader {
    fn pids(&self) -> Vec<Pid>;
    fn own_cpu(&self, pid: Pid) -> Option<Nanos>;
    fn facts(&self, pid: Pid) -> Option<ProcessFacts>;
}

pub struct ProcFs {
    pub reads_disk_bytes: bool,
}

impl ProcessReader for ProcFs {
    fn pids(&self) -> Vec<Pid> {
        proc::all().collect()
    }

    fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
        clock::cpu_of_process(pid.0).map(Nanos::from)
    }

    fn facts(&self, pid: Pid) -> Option<ProcessFacts> {
        // The main thread's file has the same figures, and is faster because it does not add up every thread.
        let stat = proc::thread_stat(pid, pid.main_thread()).ok()?;
        let io = self.reads_disk_bytes.then(|| proc::read(&format!("/proc/{pid}/io")).ok()).flatten();
        Some(ProcessFacts {
            parent: (stat.ppid > 0).then_some(Pid(stat.ppid)),
            start_time: stat.starttime,
            state: stat.state,
            last_cpu: stat.processor.map(|cpu| cpu as u32),
            threads: stat.num_threads.max(0).cast_unsigned(),
            resident_bytes: stat.rss * procfs::page_size(),
            is_kernel_thread: proc::is_kernel_thread(&stat),
            children_cpu: proc::reaped_cpu_time(&stat),
            disk_bytes: io
                .and_then(|io| Io::from_read(&io[..]).ok())
                .map(|io| [io.read_bytes, io.write_bytes]),
            name: stat.comm,
        })
    }
}

#[derive(Default)]
pub struct Account {
    pub facts: ProcessFacts,
    /// It has run, or has been started, since the scan before the last.
    pub has_run: bool,
    /// The last scan was the first to see it.
    pub is_new: bool,
    own_cpu: Nanos,
    /// Its totals at the scan before the last, all of which have been charged or are older than the first scan.
    charged: Amounts,
    /// What it has used between the last two scans, itself and through its children.
    own_increase: Nanos,
    inherited_increase: Amounts,
    /// Its parent has ended, so any of its ancestors may be the one that waits for it.
    is_orphan: bool,
}

impl Account {
    /// Its CPU time between the last two scans, with that of the children which have ended.
    pub fn cpu(&self) -> Nanos {
        self.own_increase + Nanos(self.inherited_increase[0])
    }

    /// The bytes read and written between the last two scans.
    pub fn disk_bytes(&self) -> Option<[u64; 2]> {
        let [_, read, written] = self.inherited_increase;
        self.facts.disk_bytes.map(|_| [read, written])
    }

    fn begin_scan(&mut self) {
        self.charged = self.facts.inherited();
        self.charged[0] += self.own_cpu.0;
        self.own_increase = Nanos::ZERO;
        self.inherited_increase = Amounts::default();
        self.has_run = false;
        self.is_new = false;
    }

    fn update(&mut self, own_cpu: Nanos, facts: ProcessFacts) {
        let [before, now] = [&self.facts, &facts].map(ProcessFacts::inherited);
        self.inherited_increase = std::array::from_fn(|kind| now[kind].saturating_sub(before[kind]));
        // A process that has changed its user may show its disk totals for the first time.
        if !self.is_new && self.facts.disk_bytes.is_none() {
            self.inherited_increase[1..].fill(0);
        }
        self.own_increase = own_cpu - self.own_cpu;
        self.has_run = own_cpu != self.own_cpu || self.is_new;
        self.own_cpu = own_cpu;
        self.facts = facts;
        self.is_orphan = false;
    }
}

/// What an ended process was charged, and must not be charged again to the one that waits for it.
struct Refund {
    amounts: Amounts,
    /// The nearest ancestor that is still listed.
    ancestor: Pid,
    /// It may have been an orphan, which a more distant ancestor waits for.
    may_go_further: bool,
}

#[derive(Default)]
pub struct Ledger {
    accounts: FxHashMap<Pid, Account>,
    /// A parent may have been read just before it waited, so these get one more scan.
    unclaimed: Vec<Refund>,
    scans: u32,
}

impl Ledger {
    pub fn accounts(&self) -> impl Iterator<Item = (Pid, &Account)> {
        self.accounts.iter().map(|(&pid, account)| (pid, account))
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.accounts.contains_key(&pid)
    }

    /// Whether there have been two scans, so that the accounts have increases.
    pub fn has_increases(&self) -> bool {
        self.scans > 1
    }

    /// `pid` and then its ancestors.
    pub fn lineage(&self, pid: Pid) -> impl Iterator<Item = Pid> {
        let parent = |pid: &Pid| self.accounts.get(pid)?.facts.parent;
        // Ids that have been used again could form a circle.
        std::iter::successors(Some(pid), parent).take(self.accounts.len() + 1)
    }

    pub fn scan(&mut self, reader: &impl ProcessReader) {
        self.scans = self.scans.saturating_add(1);
        let mut ended = std::mem::take(&mut self.accounts);
        self.accounts.reserve(ended.len());
        for account in ended.values_mut() {
            account.begin_scan();
        }
        for pid in reader.pids() {
            if let Some(account) = self.read(pid, &mut ended, reader) {
                self.accounts.insert(pid, account);
            }
        }
        // A child that was waited for after it was read may already be in its parent's totals.
        if self.accounts.values().any(|account| account.inherited_increase[0] > 0) {
            let gone = self.accounts.extract_if(|&pid, _| reader.own_cpu(pid).is_none());
            ended.extend(gone.filter(|(_, account)| !account.is_new));
        }
        self.settle(&ended);
    }

    /// Takes the account of `pid` out of `earlier` and updates it, or makes a new one.
    fn read(
        &self,
        pid: Pid,
        earlier: &mut FxHashMap<Pid, Account>,
        reader: &impl ProcessReader,
    ) -> Option<Account> {
        let own_cpu = reader.own_cpu(pid)?;
        let is_due = pid.0.cast_unsigned() % SCANS_PER_READ == self.scans % SCANS_PER_READ;
        let known = earlier.get(&pid);
        if known.is_some_and(|known| known.own_cpu == own_cpu && !known.is_orphan && !is_due) {
            return earlier.remove(&pid);
        }
        let facts = reader.facts(pid)?;
        let is_same = known.is_some_and(|known| known.facts.start_time == facts.start_time);
        let mut account =
            if is_same { earlier.remove(&pid)? } else { Account { is_new: true, ..Account::default() } };
        account.update(own_cpu, facts);
        if !self.has_increases() {
            account.begin_scan();
            account.is_new = true;
        }
        Some(account)
    }

    fn settle(&mut self, ended: &FxHashMap<Pid, Account>) {
        let zombies = self.accounts().filter(|(_, account)| account.facts.has_ended()).map(|(pid, _)| pid);
        let dead: FxHashSet<Pid> = zombies.chain(ended.keys().copied()).collect();
        let is_orphan = |account: &Account| account.facts.parent.is_some_and(|parent| dead.contains(&parent));

        for mut refund in std::mem::take(&mut self.unclaimed) {
            self.refund(&mut refund);
        }
        let nearest_listed = |account: &Account| {
            let parent_of_ended = |pid: &Pid| ended.get(pid)?.facts.parent;
            std::iter::successors(account.facts.parent, parent_of_ended).take(ended.len() + 1).last()
        };
        for account in ended.values() {
            let Some(ancestor) = nearest_listed(account) else { continue };
            let may_go_further = account.is_orphan || is_orphan(account);
            let mut refund = Refund { amounts: account.charged, ancestor, may_go_further };
            self.refund(&mut refund);
            self.unclaimed.push(refund);
        }
        for account in self.accounts.values_mut().filter(|account| is_orphan(account)) {
            account.is_orphan = true;
            account.facts.parent = nearest_listed(account);
        }
    }

    /// Takes as much of `refund` as it can off what was inherited in this scan.
    fn refund(&mut self, refund: &mut Refund) {
        let count = if refund.may_go_further { usize::MAX } else { 1 };
        for pid in Vec::from_iter(self.lineage(refund.ancestor).take(count)) {
            let Some(account) = self.accounts.get_mut(&pid) else { continue };
            for (inherited, left) in account.inherited_increase.iter_mut().zip(&mut refund.amounts) {
                let taken = u64::min(*inherited, *left);
                *inherited -= taken;
                *left -= taken;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Each process is its id, its parent's, its own milliseconds and those of the children that it has waited for.
    struct Listing<'a> {
        processes: &'a [[u64; 4]],
        reads: Cell<usize>,
    }

    impl Listing<'_> {
        fn find(&self, pid: Pid) -> Option<[u64; 4]> {
            self.processes.iter().copied().find(|process| process[0] == pid.0 as u64)
        }
    }

    impl ProcessReader for Listing<'_> {
        fn pids(&self) -> Vec<Pid> {
            self.processes.iter().map(|process| Pid(process[0] as i32)).collect()
        }

        fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
            Some(Nanos::millis(self.find(pid)?[2]))
        }

        fn facts(&self, pid: Pid) -> Option<ProcessFacts> {
            let [_, parent, _, children] = self.find(pid)?;
            self.reads.set(self.reads.get() + 1);
            let parent = (parent > 0).then_some(Pid(parent as i32));
            Some(ProcessFacts { parent, children_cpu: Nanos::millis(children), ..ProcessFacts::default() })
        }
    }

    /// The processes that the last of `scans` has charged, each with its milliseconds.
    fn charges(scans: &[&[[u64; 4]]]) -> Vec<(i32, u64)> {
        let mut ledger = Ledger::default();
        for processes in scans {
            ledger.scan(&Listing { processes, reads: Cell::new(0) });
        }
        let all = ledger.accounts().map(|(pid, account)| (pid.0, account.cpu().0 / 1_000_000));
        let mut charged = Vec::from_iter(all.filter(|charge| charge.1 > 0));
        charged.sort_unstable();
        charged
    }

    #[test]
    fn children_that_no_scan_has_seen_count_for_their_parent() {
        assert_eq!(charges(&[&[[10, 0, 500, 7000]]]), []);
        assert_eq!(
            charges(&[&[[10, 0, 500, 7000]], &[[10, 0, 600, 7900], [11, 10, 3, 0]]]),
            [(10, 1000), (11, 3)]
        );
    }

    #[test]
    fn a_child_that_was_seen_leaves_its_parent_only_its_last_time() {
        let family: &[_] = &[[10, 0, 5, 0], [11, 10, 60_000, 100], [12, 11, 9000, 0]];
        assert_eq!(charges(&[family, &[[10, 0, 6, 69_400]]]), [(10, 301)]);
        // The parent was read just before it waited.
        assert_eq!(charges(&[family, &[[10, 0, 5, 0]], &[[10, 0, 6, 69_400]]]), [(10, 301)]);
    }

    #[test]
    fn an_orphans_time_is_not_charged_again_to_init() {
        let family: &[_] = &[[9, 0, 1, 0], [10, 9, 5, 0], [11, 10, 20, 0], [12, 11, 9000, 0]];
        assert_eq!(charges(&[family, &[[9, 0, 2, 9050], [10, 9, 6, 20]]]), [(9, 51), (10, 1)]);
        let orphaned: &[_] = &[[9, 0, 1, 0], [10, 9, 6, 20], [12, 9, 9000, 0]];
        assert_eq!(charges(&[family, orphaned, &[[9, 0, 2, 9050], [10, 9, 6, 20]]]), [(9, 51)]);
    }

    #[test]
    fn a_child_that_nobody_waits_for_takes_nothing_from_other_ancestors() {
        let family: &[_] = &[[9, 0, 1, 0], [10, 9, 5, 0], [11, 10, 9000, 0]];
        assert_eq!(charges(&[family, &[[9, 0, 2, 400], [10, 9, 5, 0]]]), [(9, 401)]);
    }

    #[test]
    fn idle_processes_are_read_in_turns() {
        let processes = Vec::from_iter((1..=3200).map(|pid| [pid, 0, 5, 0]));
        let listing = Listing { processes: &processes, reads: Cell::new(0) };
        let mut ledger = Ledger::default();
        ledger.scan(&listing);
        listing.reads.set(0);
        ledger.scan(&listing);
        assert_eq!(listing.reads.get(), 100);
    }
}
