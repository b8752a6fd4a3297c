//! Adds up the CPU time of the whole target, with the threads and children that ended before they were read.
//!
//! A process's clock keeps the time of its ended threads, and its `cutime` and `cstime` that of the children
//! which it has waited for.

use rustc_hash::FxHashMap;

use crate::model::{Nanos, Pid};
use crate::sys::clock;
use crate::target::process;

/// What `/proc/PID/stat` says of a process's relatives.
#[derive(Clone, Copy)]
struct Relatives {
    /// In clock ticks. It tells the process from a later one with its id.
    born: u64,
    parent: Pid,
    children_cpu: Nanos,
}

/// Where the totals come from.
trait Kernel {
    fn own_cpu(&self, pid: Pid) -> Option<Nanos>;
    fn relatives(&self, pid: Pid) -> Option<Relatives>;
}

struct Proc;

impl Kernel for Proc {
    fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
        clock::cpu_of_process(pid.0).map(Nanos::from)
    }

    fn relatives(&self, pid: Pid) -> Option<Relatives> {
        // The first thread's file has the same figures, and does not add up every thread.
        let stat = process::thread_stat(pid, pid.main_thread()).ok()?;
        let children_cpu = process::ticks((stat.cutime + stat.cstime).max(0).cast_unsigned());
        Some(Relatives { born: stat.starttime, parent: Pid(stat.ppid), children_cpu })
    }
}

struct Process {
    own_cpu: Nanos,
    relatives: Relatives,
    /// The time of ended children that was counted while they lived, and must not count again when it
    /// appears in `children_cpu`.
    counted_children: Nanos,
}

#[derive(Default)]
pub struct ProcessClocks {
    processes: FxHashMap<Pid, Process>,
    total: Nanos,
}

impl ProcessClocks {
    /// All the CPU time of a `newborn` process belongs to the recording, and of any other what it uses from now on.
    pub fn follow(&mut self, pid: Pid, newborn: bool) {
        self.follow_in(&Proc, pid, newborn);
    }

    /// The CPU time since the start of the recording.
    pub fn read(&mut self) -> Nanos {
        self.read_from(&Proc)
    }

    fn follow_in(&mut self, kernel: &impl Kernel, pid: Pid, newborn: bool) {
        if self.processes.contains_key(&pid) {
            return;
        }
        let Some((mut own_cpu, mut relatives)) = kernel.own_cpu(pid).zip(kernel.relatives(pid)) else {
            return;
        };
        if newborn {
            own_cpu = Nanos::ZERO;
            relatives.children_cpu = Nanos::ZERO;
        }
        self.processes.insert(pid, Process { own_cpu, relatives, counted_children: Nanos::ZERO });
    }

    fn read_from(&mut self, kernel: &impl Kernel) -> Nanos {
        // A process that has not run has waited for no child, so its dearer file is not read.
        let ran =
            self.processes.iter().filter(|(pid, process)| kernel.own_cpu(**pid) != Some(process.own_cpu));
        let relatives: FxHashMap<Pid, Option<Relatives>> =
            ran.map(|(&pid, _)| (pid, kernel.relatives(pid))).collect();

        // The clocks are read last. A child that is waited for in between is then missed here and found in its
        // parent at the next read, instead of being found in both.
        let mut ended = Vec::new();
        for (&pid, process) in &mut self.processes {
            let is_replaced = relatives
                .get(&pid)
                .is_some_and(|now| now.is_none_or(|now| now.born != process.relatives.born));
            match kernel.own_cpu(pid).filter(|_| !is_replaced) {
                Some(own_cpu) if relatives.contains_key(&pid) => {
                    self.total += own_cpu - process.own_cpu;
                    process.own_cpu = own_cpu;
                }
                Some(_) => {}
                None => ended.push(pid),
            }
        }
        self.hand_to_parents(&ended);

        for (pid, now) in relatives {
            let Some((process, now)) = self.processes.get_mut(&pid).zip(now) else { continue };
            let gained = now.children_cpu - process.relatives.children_cpu;
            self.total += gained - process.counted_children;
            process.counted_children = process.counted_children - gained;
            process.relatives = now;
        }
        self.total
    }

    /// Forgets the `ended` processes. What was counted of each will appear in its nearest living ancestor.
    fn hand_to_parents(&mut self, ended: &[Pid]) {
        let ended: FxHashMap<Pid, Process> =
            ended.iter().filter_map(|pid| self.processes.remove_entry(pid)).collect();
        for process in ended.values() {
            let counted = process.own_cpu + process.relatives.children_cpu + process.counted_children;
            let mut ancestors = std::iter::successors(Some(process.relatives.parent), |ancestor| {
                Some(ended.get(ancestor)?.relatives.parent)
            })
            .take(ended.len() + 1);
            let heir = ancestors.find(|ancestor| self.processes.contains_key(ancestor));
            if let Some(heir) = heir.and_then(|heir| self.processes.get_mut(&heir)) {
                heir.counted_children += counted;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process with its parent, its own milliseconds and those of the children that it has waited for.
    impl Kernel for &[(i32, i32, u64, u64)] {
        fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
            self.iter().find(|row| row.0 == pid.0).map(|row| Nanos::millis(row.2))
        }

        fn relatives(&self, pid: Pid) -> Option<Relatives> {
            let row = self.iter().find(|row| row.0 == pid.0)?;
            Some(Relatives { born: 0, parent: Pid(row.1), children_cpu: Nanos::millis(row.3) })
        }
    }

    /// The total in milliseconds after each state but the first, in which the processes are found.
    fn totals(states: &[&[(i32, i32, u64, u64)]]) -> Vec<u64> {
        let mut clocks = ProcessClocks::default();
        for row in states[0] {
            clocks.follow_in(&states[0], Pid(row.0), false);
        }
        states[1..].iter().map(|state| clocks.read_from(state).0 / 1_000_000).collect()
    }

    #[test]
    fn children_that_were_never_seen_count_through_their_parent() {
        assert_eq!(totals(&[&[(10, 1, 900, 700)], &[(10, 1, 905, 1000)]]), [305]);
    }

    #[test]
    fn a_child_counts_once_and_only_from_the_start_of_the_recording() {
        let start: &[_] = &[(10, 1, 0, 0), (11, 10, 0, 0), (12, 11, 5000, 0)];
        let running: &[_] = &[(10, 1, 0, 0), (11, 10, 0, 0), (12, 11, 5100, 0)];
        let both_ended: &[_] = &[(10, 1, 1, 5130)];
        assert_eq!(totals(&[start, running, both_ended]), [100, 131]);
    }

    #[test]
    fn a_child_that_nobody_waits_for_keeps_what_was_counted() {
        let start: &[_] = &[(10, 1, 0, 0), (11, 10, 0, 0)];
        assert_eq!(totals(&[start, &[(10, 1, 0, 0), (11, 10, 80, 0)], &[(10, 1, 2, 0)]]), [80, 82]);
    }
}
