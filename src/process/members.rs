//! Finds the processes that belong to the target: those asked for, and their descendants.

use std::fs;

use procfs::process::Stat;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cgroup::Cgroup;
use super::proc;
use super::selector::Selector;
use super::supervisor::supervisor_of;
use crate::model::{Pid, Tid};

pub struct MemberScanner {
    /// Each member with its start time, which tells it from a later process with the same id.
    members: FxHashMap<Pid, Option<u64>>,
    /// The processes that existed at the last search, so that each one is examined only once.
    examined: FxHashSet<Pid>,
    /// The supervisors of launched commands. They are not members, but they adopt the members' orphans.
    supervisors: Vec<Pid>,
    /// Any process that comes to match this becomes a member.
    selector: Option<Selector>,
    /// The newest process id at the last search, from /proc/loadavg. If that has not changed, nothing has been started.
    newest_pid: Option<String>,
}

/// Reads the main thread's `stat`, because that of the process adds up every thread and is slower.
fn start_time(pid: Pid) -> Option<u64> {
    proc::thread_stat(pid, pid.main_thread()).ok().map(|stat| stat.starttime)
}

impl MemberScanner {
    pub fn new(roots: &[Pid], selector: Option<Selector>) -> Self {
        Self {
            members: roots.iter().map(|&pid| (pid, start_time(pid))).collect(),
            examined: FxHashSet::default(),
            supervisors: roots.iter().copied().filter_map(supervisor_of).collect(),
            selector,
            newest_pid: None,
        }
    }

    pub fn supervisors(&self) -> &[Pid] {
        &self.supervisors
    }

    /// Adds the processes that have come to match the selector, and returns them.
    pub fn newcomers(&mut self) -> Vec<Pid> {
        let is_member = |pid| self.members.contains_key(&pid);
        let newcomers = self.selector.as_mut().map(|it| it.newcomers(is_member)).unwrap_or_default();
        self.members.extend(newcomers.iter().map(|&pid| (pid, start_time(pid))));
        if !newcomers.is_empty() {
            self.newest_pid = None;
        }
        newcomers
    }

    /// Lists every thread of every member.
    pub fn all_threads(&mut self) -> Vec<(Pid, Tid)> {
        self.newest_pid = None;
        self.search()
    }

    pub fn adopt(&mut self, pid: Pid) {
        self.members.insert(pid, start_time(pid));
    }

    pub fn has_selector(&self) -> bool {
        self.selector.is_some()
    }

    /// The cgroup that is the target at present, if one is.
    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.selector.as_ref()?.cgroup()
    }

    /// The `stat` of a member's main thread, if that thread is alive.
    pub fn living_main_thread(&self, pid: Pid) -> Option<Stat> {
        let stat = proc::thread_stat(pid, pid.main_thread()).ok()?;
        (!proc::is_ending(&stat) && self.members.get(&pid) == Some(&Some(stat.starttime))).then_some(stat)
    }

    pub fn is_alive(&self, pid: Pid) -> bool {
        proc::stat(pid)
            .is_ok_and(|stat| proc::is_alive(&stat) && self.members.get(&pid) == Some(&Some(stat.starttime)))
    }

    /// Lists every thread of every member, or nothing if no thread has been started since the last search.
    pub fn search(&mut self) -> Vec<(Pid, Tid)> {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let newest_pid = load.split_whitespace().nth(4).filter(|&id| id != "0").map(String::from);
        if newest_pid.is_some() && newest_pid == self.newest_pid {
            return Vec::new();
        }
        self.newest_pid = newest_pid;
        let mut present: FxHashSet<Pid> = proc::all().collect();
        present.remove(&proc::own_pid());
        self.members.retain(|&pid, started| started.is_some() && start_time(pid) == *started);
        let mut new_processes = Vec::new();
        let mut gone = FxHashSet::default();
        for &pid in present.difference(&self.examined) {
            match proc::stat(pid) {
                Ok(stat) => new_processes.push((pid, stat)),
                Err(_) => _ = gone.insert(pid),
            }
        }
        // A child may come before its parent in the list, so go on until a pass adds nobody.
        while let Some(at) = new_processes.iter().position(|(_, stat)| {
            self.members.contains_key(&Pid(stat.ppid)) || self.supervisors.contains(&Pid(stat.ppid))
        }) {
            let (pid, stat) = new_processes.swap_remove(at);
            self.members.insert(pid, Some(stat.starttime));
        }
        // A process whose parent ended during this search has a new parent by the next one.
        for (pid, _) in new_processes.iter().filter(|(_, stat)| gone.contains(&Pid(stat.ppid))) {
            present.remove(pid);
            self.newest_pid = None;
        }
        self.examined = present;
        let mut threads: Vec<_> =
            self.members.keys().flat_map(|&pid| proc::threads(pid).map(move |tid| (pid, tid))).collect();
        threads.sort_unstable_by_key(|&(pid, tid)| (pid, tid != pid.main_thread(), tid));
        threads
    }
}
