//! The one list of the target's living processes and threads.
//!
//! It learns of them from perf's records where there are any, and from /proc. Each [`Change`] is handed to every
//! source, so that all agree on who is alive.

use std::collections::VecDeque;

use procfs::process::Stat;
use rustc_hash::{FxHashMap, FxHashSet};

use super::members::MemberScanner;
use super::proc;
use super::selector::Selector;
use crate::model::{Event, EventKind, Nanos, Observation, Pid, Text, Tid};

/// How a thread or a process came into the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    /// It was there at the start, or has come to match the target's selector.
    Existing,
    /// A record has reported its birth.
    Forked,
    /// It was born during the recording, and has been found without such a record.
    Found,
    /// It has run under another id, or for an unknown time. A thread that execs takes the id of its process's
    /// main thread, and brings along its totals, which have been counted.
    Renamed,
}

impl Arrival {
    /// All that it has used so far belongs to the recording, and has not been counted.
    pub fn is_newborn(self) -> bool {
        matches!(self, Self::Forked | Self::Found)
    }
}

pub enum Change {
    /// These threads have come to match the target's selector, and are about to be added.
    Joining(Vec<Tid>),
    /// A process has turned up. It may already have ended, and then gets no threads.
    ProcessFound {
        pid: Pid,
        arrival: Arrival,
    },
    /// `stat` is present if it has just been read.
    ThreadAdded {
        pid: Pid,
        tid: Tid,
        arrival: Arrival,
        stat: Option<Box<Stat>>,
    },
    ThreadNamed {
        pid: Pid,
        tid: Tid,
        name: Text,
    },
    /// With `is_readable`, an ending thread that /proc still shows under that id is this one.
    ThreadEnded {
        tid: Tid,
        time: Nanos,
        is_readable: bool,
    },
    ProcessEnded {
        pid: Pid,
        time: Nanos,
    },
}

pub struct ThreadEntry {
    pub pid: Pid,
    pub name: Text,
    /// In clock ticks. It tells the thread from a later one with its id.
    pub born: Option<u64>,
    /// It ran between the last two polls. Among very many threads, that takes more than a moment.
    pub has_run: bool,
    /// When it was first missed in /proc. It is ended a poll later, after any samples that are still in flight.
    pub missed: Option<Nanos>,
}

pub struct ProcessTable {
    scanner: MemberScanner,
    /// The threads of each process. None is empty.
    processes: FxHashMap<Pid, FxHashSet<Tid>>,
    threads: FxHashMap<Tid, ThreadEntry>,
    changes: VecDeque<Change>,
    /// perf reports each birth and each end.
    pub has_records: bool,
    /// The events are on a cgroup or on the CPUs, and so also have the records of other processes.
    pub sees_other_processes: bool,
    /// Some of perf's records may have been lost.
    has_lost_records: bool,
    /// The time of each process's last exec among the records that are being applied.
    last_execs: FxHashMap<Pid, Nanos>,
}

impl ProcessTable {
    /// The target is `roots` with their descendants, and whatever matches `selector` now or later.
    pub fn new(roots: &[Pid], selector: Option<Selector>) -> Self {
        Self {
            scanner: MemberScanner::new(roots, selector),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            changes: VecDeque::new(),
            has_records: false,
            sees_other_processes: false,
            has_lost_records: false,
            last_execs: FxHashMap::default(),
        }
    }

    /// Lists the target's threads without adding them.
    pub fn scanner(&mut self) -> &mut MemberScanner {
        &mut self.scanner
    }

    pub fn has_selector(&self) -> bool {
        self.scanner.has_selector()
    }

    pub fn thread(&self, tid: Tid) -> Option<&ThreadEntry> {
        self.threads.get(&tid)
    }

    pub fn thread_mut(&mut self, tid: Tid) -> Option<&mut ThreadEntry> {
        self.threads.get_mut(&tid)
    }

    pub fn threads_of(&self, pid: Pid) -> impl Iterator<Item = Tid> {
        self.processes.get(&pid).into_iter().flatten().copied()
    }

    /// The threads that have not been missed.
    pub fn living(&self) -> impl Iterator<Item = (Tid, &ThreadEntry)> {
        self.threads.iter().filter(|(_, thread)| thread.missed.is_none()).map(|(&tid, thread)| (tid, thread))
    }

    /// The living threads that ran between the last two polls.
    pub fn running(&self) -> impl Iterator<Item = (Tid, &ThreadEntry)> {
        self.living().filter(|(_, thread)| thread.has_run)
    }

    /// The processes that have a living thread, in the order of their ids.
    pub fn processes(&self) -> Vec<Pid> {
        let mut pids = Vec::from_iter(self.living().map(|(_, thread)| thread.pid));
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    /// A target with a selector never ends: its processes may be restarted.
    pub fn has_target_ended(&self) -> bool {
        !self.has_selector() && self.living().next().is_none()
    }

    pub fn next_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// Adds those of `threads`, as the scanner listed them, that are new and alive.
    pub fn add_listed(&mut self, threads: &[(Pid, Tid)], arrival: Arrival) {
        let mut previous = None;
        for &(pid, tid) in threads {
            if self.threads.contains_key(&tid) {
                continue;
            }
            if previous.replace(pid) != Some(pid) && !self.processes.contains_key(&pid) {
                self.changes.push_back(Change::ProcessFound { pid, arrival });
            }
            if let Ok(stat) = proc::thread_stat(pid, tid)
                && !proc::is_ending(&stat)
            {
                self.add(pid, tid, arrival, Some(stat));
            }
        }
    }

    /// Adds the threads that have been started unseen.
    pub fn search(&mut self) {
        let threads = self.scanner.search();
        self.add_listed(&threads, Arrival::Found);
    }

    /// Whether there is a change that the sources have not heard of yet.
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Adds the processes that have come to match the target's selector.
    pub fn search_newcomers(&mut self) {
        let threads_of = |pid| proc::threads(pid).map(move |tid| (pid, tid));
        let threads = Vec::from_iter(self.scanner.newcomers().into_iter().flat_map(threads_of));
        if !threads.is_empty() {
            self.changes.push_back(Change::Joining(threads.iter().map(|&(_, tid)| tid).collect()));
            self.add_listed(&threads, Arrival::Existing);
        }
    }

    fn add(&mut self, pid: Pid, tid: Tid, mut arrival: Arrival, stat: Option<Stat>) {
        let siblings = self.processes.entry(pid).or_default();
        // A main thread that appears in a known process is another thread that execs.
        if tid == pid.main_thread() && !siblings.is_empty() && arrival.is_newborn() {
            arrival = Arrival::Renamed;
        }
        siblings.insert(tid);
        let entry = ThreadEntry {
            pid,
            name: stat.as_ref().map(|stat| Text::new(&stat.comm)).unwrap_or_default(),
            born: stat.as_ref().map(|stat| stat.starttime),
            has_run: arrival != Arrival::Existing || stat.as_ref().is_some_and(|stat| stat.state == 'R'),
            missed: None,
        };
        if stat.is_some() {
            self.changes.push_back(Change::ThreadNamed { pid, tid, name: entry.name.clone() });
        }
        self.threads.insert(tid, entry);
        self.changes.push_back(Change::ThreadAdded { pid, tid, arrival, stat: stat.map(Box::new) });
    }

    /// Adds a thread that a record has shown.
    fn add_recorded(&mut self, pid: Pid, tid: Tid, arrival: Arrival) {
        if !self.processes.contains_key(&pid) {
            self.scanner.adopt(pid);
            self.changes.push_back(Change::ProcessFound { pid, arrival });
        }
        self.add(pid, tid, arrival, None);
    }

    /// Takes in the name that /proc shows.
    pub fn rename(&mut self, tid: Tid, name: &str) {
        let name = Text::new(name);
        if let Some(thread) = self.threads.get_mut(&tid).filter(|thread| thread.name != name) {
            thread.name = name.clone();
            self.changes.push_back(Change::ThreadNamed { pid: thread.pid, tid, name });
        }
    }

    /// Takes a thread out of the table, and returns its process if it was the last of that.
    fn remove(&mut self, tid: Tid, time: Nanos) -> Option<Pid> {
        let thread = self.threads.remove(&tid)?;
        let siblings = self.processes.get_mut(&thread.pid)?;
        siblings.remove(&tid);
        let is_replaced = tid == thread.pid.main_thread() && self.last_execs.get(&thread.pid) >= Some(&time);
        let is_readable = thread.missed.is_none() && !is_replaced;
        self.changes.push_back(Change::ThreadEnded { tid, time, is_readable });
        siblings.is_empty().then_some(thread.pid)
    }

    pub fn end(&mut self, tid: Tid, time: Nanos) {
        let Some(pid) = self.remove(tid, time) else { return };
        // A process outlives all the threads that are known of it if one of them has exec'ed or, where no record
        // tells of that, has started another.
        if let Some(stat) = self.scanner.living_main_thread(pid) {
            self.add(pid, pid.main_thread(), Arrival::Renamed, Some(stat));
        } else if !self.has_records && self.scanner.is_alive(pid) {
            self.add_listed(&Vec::from_iter(proc::threads(pid).map(|tid| (pid, tid))), Arrival::Found);
        }
        if self.processes[&pid].is_empty() {
            self.processes.remove(&pid);
            self.changes.push_back(Change::ProcessEnded { pid, time });
        }
    }

    /// Ends the threads that have been missed in /proc.
    pub fn end_missed(&mut self) {
        let missed = self.threads.iter().filter_map(|(&tid, thread)| Some((tid, thread.missed?)));
        for (tid, time) in Vec::from_iter(missed) {
            self.end(tid, time);
        }
    }

    /// An exec ends all threads but one, which goes on under the process's id. No record ends its old id.
    fn keep_only_main_thread(&mut self, pid: Pid, time: Nanos) {
        let Some(threads) = self.processes.get(&pid) else { return };
        let first = pid.main_thread();
        let others = Vec::from_iter(threads.iter().copied().filter(|&tid| tid != first));
        let name = others.first().map(|tid| self.threads[tid].name.clone()).unwrap_or_default();
        for tid in others {
            self.remove(tid, time);
        }
        if !self.threads.contains_key(&first) {
            log::info!("another thread than the first of process {pid} has exec'ed");
            self.add(pid, first, Arrival::Renamed, None);
            self.rename(first, &name);
        }
    }

    /// Takes in a record that `tid` wrote, and says whether that thread is known.
    fn saw_running(&mut self, tid: Tid, time: Nanos) -> bool {
        if self.threads.contains_key(&tid) {
            return true;
        }
        // Only the thread that execs can run under the id of a main thread that has ended. The record of the exec
        // itself comes after the old memory has been freed, which may take seconds.
        let pid = Pid(tid.0);
        let is_gone = |&other: &Tid| !proc::has_thread(pid, other);
        let is_exec =
            self.has_records && self.processes.get(&pid).is_some_and(|others| others.iter().all(is_gone));
        if is_exec {
            self.keep_only_main_thread(pid, time);
        }
        is_exec
    }

    /// Looks ahead at the events that are about to be applied. /proc already shows what came of them.
    pub fn preview(&mut self, events: &[Event]) {
        self.last_execs.clear();
        for event in events {
            match event.kind {
                EventKind::Exec { pid } => _ = self.last_execs.insert(pid, event.time),
                EventKind::Observed(Observation::LostSamples(_)) => self.has_lost_records = true,
                _ => {}
            }
        }
    }

    fn is_of_target(&self, event: &Event) -> bool {
        let has_process = |pid: Pid| self.processes.contains_key(&pid);
        match event.kind {
            EventKind::Fork { parent_pid: pid, .. }
            | EventKind::Named { pid, .. }
            | EventKind::Exec { pid }
            | EventKind::Map { pid, .. } => has_process(pid),
            // A thread is still sampled in the kernel for a moment after the record of its end.
            EventKind::Sample(ref sample) => {
                self.threads.contains_key(&sample.tid) || (has_process(sample.pid) && !sample.in_kernel)
            }
            EventKind::Exit { tid }
            | EventKind::Observed(Observation::Switch { tid, .. } | Observation::Missed { tid, .. }) => {
                self.threads.contains_key(&tid) || has_process(Pid(tid.0))
            }
            _ => true,
        }
    }

    /// Takes in a raw event, and says whether to pass it on. An end is passed on as a [`Change`] instead.
    pub fn apply(&mut self, event: &Event) -> bool {
        if self.sees_other_processes && !self.is_of_target(event) {
            return false;
        }
        match event.kind {
            EventKind::Fork { parent_tid, pid, tid, .. } if !self.threads.contains_key(&tid) => {
                self.add_recorded(pid, tid, Arrival::Forked);
                let name = self.threads.get(&parent_tid).map(|parent| parent.name.clone());
                if let Some((thread, name)) = self.threads.get_mut(&tid).zip(name) {
                    thread.name = name;
                }
            }
            EventKind::Named { pid, tid, ref name } => {
                if !self.saw_running(tid, event.time) {
                    self.add_recorded(pid, tid, Arrival::Renamed);
                }
                if let Some(thread) = self.threads.get_mut(&tid) {
                    thread.name = name.clone();
                }
            }
            EventKind::Exec { pid } => self.keep_only_main_thread(pid, event.time),
            EventKind::Exit { tid } if self.threads.contains_key(&tid) => {
                self.end(tid, event.time);
                return false;
            }
            EventKind::Sample(ref sample) if !self.saw_running(sample.tid, event.time) => {
                // Without records, a sample may arrive just after its thread's end was reported.
                if !self.has_records {
                    return false;
                }
                // The record of its birth was lost, and that of its end may be too. Polling finds its name or its end.
                if self.has_lost_records {
                    self.add_recorded(sample.pid, sample.tid, Arrival::Found);
                }
            }
            EventKind::Observed(Observation::Switch { tid, switch }) if !switch.is_wakeup() => {
                self.saw_running(tid, event.time);
            }
            EventKind::Maps { pid, .. } => return self.processes.contains_key(&pid),
            _ => {}
        }
        true
    }
}

#[cfg(test)]
mod tests;
