//! Keeps track of which processes belong to the target: those asked for, and their descendants.

use std::fs;

use rustc_hash::FxHashSet;

use crate::model::{Pid, Tid};
use crate::target::cgroup::Cgroup;
use crate::target::process;

pub struct Family {
    members: FxHashSet<Pid>,
    /// Every process at the last search, so that each is looked at only once.
    examined: FxHashSet<Pid>,
    /// A launched command's session, which also holds its children once they are orphaned.
    session: Option<Pid>,
    /// Whatever enters it joins.
    group: Option<Cgroup>,
    /// The id that the kernel had last given out at the last search.
    newest: Option<String>,
}

impl Family {
    pub fn new(roots: &[Pid], session: Option<Pid>, group: Option<Cgroup>) -> Self {
        Self {
            members: roots.iter().copied().collect(),
            examined: FxHashSet::default(),
            session,
            group,
            newest: None,
        }
    }

    /// Takes in the processes that have entered the cgroup, and returns them.
    pub fn newcomers(&mut self) -> Vec<Pid> {
        let mut newcomers = self.group.as_ref().map(Cgroup::members).unwrap_or_default();
        newcomers.retain(|&pid| self.members.insert(pid));
        if !newcomers.is_empty() {
            self.newest = None;
        }
        newcomers
    }

    /// Every thread of every member.
    pub fn everyone(&mut self) -> Vec<(Pid, Tid)> {
        self.newest = None;
        self.search()
    }

    pub fn adopt(&mut self, pid: Pid) {
        self.members.insert(pid);
    }

    /// Every thread of every member, or none if nothing has been started since the last search.
    pub fn search(&mut self) -> Vec<(Pid, Tid)> {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let newest = load.split_whitespace().nth(4).filter(|&id| id != "0").map(String::from);
        if newest.is_some() && newest == self.newest {
            return Vec::new();
        }
        self.newest = newest;
        let present: FxHashSet<Pid> = process::all().filter(|&pid| pid != process::own_pid()).collect();
        self.members.retain(|pid| present.contains(pid));
        let mut strangers: Vec<_> = present
            .difference(&self.examined)
            .filter_map(|&pid| Some((pid, process::stat(pid).ok()?)))
            .collect();
        // A child may come before its parent in the list, so go on until a pass adds nobody.
        while let Some(at) = strangers.iter().position(|(_, stat)| {
            self.members.contains(&Pid(stat.ppid)) || self.session == Some(Pid(stat.session))
        }) {
            self.members.insert(strangers.swap_remove(at).0);
        }
        self.examined = present;
        let mut threads: Vec<_> =
            self.members.iter().flat_map(|&pid| process::threads(pid).map(move |tid| (pid, tid))).collect();
        threads.sort_unstable_by_key(|&(pid, tid)| (pid, tid != pid.main_thread(), tid));
        threads
    }
}
