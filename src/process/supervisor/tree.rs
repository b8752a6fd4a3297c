//! The processes below a supervisor: finding them, adding up their CPU time, and signalling them.

use std::time::Duration;

use procfs::process::Stat;
use rustc_hash::FxHashMap;
use rustix::process::{Signal, kill_process};

use crate::model::{Nanos, Pid};
use crate::process::proc;
use crate::sys;

/// How long processes get between TERM and KILL.
pub const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Lists each parent before its children. Zombies are included.
pub fn descendants(ancestor: Pid) -> Vec<Stat> {
    let mut by_parent: FxHashMap<i32, Vec<Stat>> = FxHashMap::default();
    for stat in proc::all().filter_map(|pid| proc::stat(pid).ok()) {
        by_parent.entry(stat.ppid).or_default().push(stat);
    }
    let mut found = by_parent.remove(&ancestor.0).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(by_parent.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

pub fn living_descendants(ancestor: Pid) -> Vec<Stat> {
    descendants(ancestor).into_iter().filter(proc::is_alive).collect()
}

/// The CPU time of a process and of the children that it has reaped.
pub fn cpu_time(stat: &Stat) -> Nanos {
    sys::clock::cpu_of_process(stat.pid)
        .map_or(Nanos::ZERO, |own| Nanos::from(own) + proc::reaped_cpu_time(stat))
}

/// Also sends SIGCONT, since a stopped process would not act on the signal.
pub fn signal(pid: i32, signal: Signal) {
    if let Some(pid) = rustix::process::Pid::from_raw(pid) {
        let _ = kill_process(pid, signal);
        let _ = kill_process(pid, Signal::CONT);
    }
}

/// Kills what can still be found of a command whose supervisor was killed.
pub fn end_unsupervised(command: Pid) {
    let descendants = living_descendants(command);
    for pid in std::iter::once(command.0).chain(descendants.iter().map(|stat| stat.pid)) {
        signal(pid, Signal::KILL);
    }
}
