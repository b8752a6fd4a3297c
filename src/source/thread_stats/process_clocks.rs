//! Adds up the CPU time of the whole target, with the threads and children that ended before they were read.
//!
//! A process's CPU clock includes its ended threads, and its `cutime` and `cstime` have the children that it has
//! waited for. A cgroup that counts CPU time needs none of that, and also includes the processes that entered it
//! and ended between two searches.

use rustc_hash::FxHashMap;

use crate::model::{Nanos, Pid};
use crate::process::cgroup::Cgroup;
use crate::process::proc;
use crate::sys::clock;

/// `cutime` and `cstime` are each rounded down to a clock tick, so this much of a child may appear only with a later one.
const ROUNDING: Nanos = Nanos::millis(20);

/// What `/proc/PID/stat` says of a process's ended children.
#[derive(Clone, Copy)]
struct ChildTotals {
    /// The start time in clock ticks, which tells the process from a later one with the same id.
    start_time: u64,
    children_cpu: Nanos,
}

/// Where the totals come from. Tests replace it.
trait CpuTimeSource {
    fn own_cpu(&self, pid: Pid) -> Option<Nanos>;
    fn child_totals(&self, pid: Pid) -> Option<ChildTotals>;
}

struct ProcFs;

impl CpuTimeSource for ProcFs {
    fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
        clock::cpu_of_process(pid.0).map(Nanos::from)
    }

    fn child_totals(&self, pid: Pid) -> Option<ChildTotals> {
        // The main thread's file has the same figures, and is faster because it does not add up every thread.
        let stat = proc::thread_stat(pid, pid.main_thread()).ok()?;
        let children_cpu = proc::reaped_cpu_time(&stat);
        Some(ChildTotals { start_time: stat.starttime, children_cpu })
    }
}

struct Process {
    own_cpu: Nanos,
    child_totals: ChildTotals,
    /// The process is not part of the target, but waits for the target's orphans.
    is_reaper: bool,
}

/// A cgroup's own count of its CPU time.
struct GroupClock {
    group: Cgroup,
    last: Nanos,
}

#[derive(Default)]
pub struct ProcessClocks {
    group: Option<GroupClock>,
    processes: FxHashMap<Pid, Process>,
    /// The CPU time of ended processes that was counted while they lived, and must not count again when it appears
    /// in the parent that waited for them. The first element is for those that were gone before the last read, and
    /// the second for those that the last read found gone.
    already_counted: [Nanos; 2],
    total: Nanos,
}

impl ProcessClocks {
    /// `reapers` are the supervisors of launched commands.
    pub fn new(group: Option<&Cgroup>, reapers: &[Pid]) -> Self {
        let group = group.filter(|group| !group.contains_stalltop());
        let group =
            group.and_then(|group| Some(GroupClock { group: group.clone(), last: group.cpu_time()? }));
        let mut clocks = Self { group, ..Self::default() };
        for &pid in reapers {
            clocks.follow_reaper_in(&ProcFs, pid);
        }
        clocks
    }

    /// All the CPU time of a `newborn` process belongs to the recording.
    /// Of any other, only what it uses from now on does.
    pub fn follow(&mut self, pid: Pid, newborn: bool) {
        if self.group.is_none() {
            self.follow_in(&ProcFs, pid, newborn);
        }
    }

    /// Goes on with `group`, if that has taken the place of the one that has been counted. All of its time is new.
    pub fn follow_group(&mut self, group: &Cgroup) {
        if let Some(clock) = self.group.as_mut().filter(|clock| clock.group != *group) {
            *clock = GroupClock { group: group.clone(), last: Nanos::ZERO };
        }
    }

    /// Starts the count again. Called once the first threads have their baselines, this leaves out what they used in
    /// the meantime, which would otherwise be taken for the time of threads that ended unseen.
    pub fn restart(&mut self) {
        if let Some(clock) = &mut self.group {
            clock.last = clock.group.cpu_time().unwrap_or(clock.last);
        }
        self.restart_in(&ProcFs);
    }

    fn restart_in(&mut self, kernel: &impl CpuTimeSource) {
        for (&pid, process) in &mut self.processes {
            process.own_cpu = kernel.own_cpu(pid).unwrap_or(process.own_cpu);
        }
    }

    /// The CPU time since the start of the recording.
    pub fn read(&mut self) -> Nanos {
        let Some(clock) = &mut self.group else { return self.read_from(&ProcFs) };
        // A group that is removed and made anew counts from zero again.
        let now = clock.group.cpu_time().unwrap_or_default();
        self.total += if now >= clock.last { now - clock.last } else { now };
        clock.last = now;
        self.total
    }

    fn follow_reaper_in(&mut self, kernel: &impl CpuTimeSource, pid: Pid) {
        self.follow_in(kernel, pid, false);
        if let Some(process) = self.processes.get_mut(&pid) {
            process.is_reaper = true;
        }
    }

    fn follow_in(&mut self, kernel: &impl CpuTimeSource, pid: Pid, newborn: bool) {
        if self.processes.contains_key(&pid) {
            return;
        }
        let Some((mut own_cpu, mut child_totals)) = kernel.own_cpu(pid).zip(kernel.child_totals(pid)) else {
            return;
        };
        if newborn {
            own_cpu = Nanos::ZERO;
            child_totals.children_cpu = Nanos::ZERO;
        }
        self.processes.insert(pid, Process { own_cpu, child_totals, is_reaper: false });
    }

    fn read_from(&mut self, kernel: &impl CpuTimeSource) -> Nanos {
        // A process that has not run has waited for no child, so its `stat`, which is slower than its
        // clock, is not read.
        let ran =
            self.processes.iter().filter(|(pid, process)| kernel.own_cpu(**pid) != Some(process.own_cpu));
        let child_totals: FxHashMap<Pid, Option<ChildTotals>> =
            ran.map(|(&pid, _)| (pid, kernel.child_totals(pid))).collect();

        // The clocks are read last. A child that is waited for in between is then missed here and found in its
        // parent at the next read, instead of being found in both.
        let mut just_ended = Nanos::ZERO;
        let mut reaped = Nanos::ZERO;
        self.processes.retain(|pid, process| {
            let read = child_totals.get(pid);
            let is_replaced = read
                .is_some_and(|now| now.is_none_or(|now| now.start_time != process.child_totals.start_time));
            let Some(own_cpu) = kernel.own_cpu(*pid).filter(|_| !is_replaced) else {
                just_ended += process.own_cpu + process.child_totals.children_cpu;
                return false;
            };
            if let Some(&Some(now)) = read {
                if !process.is_reaper {
                    self.total += own_cpu - process.own_cpu;
                }
                reaped += now.children_cpu - process.child_totals.children_cpu;
                process.own_cpu = own_cpu;
                process.child_totals = now;
            }
            true
        });

        // Time that has not appeared in a parent within three reads never will:
        // nobody in the target waited for that process.
        let [oldest, older, newest] =
            [self.already_counted[0], self.already_counted[1], just_ended].map(|already_counted| {
                let repeated = already_counted.min(reaped);
                reaped = reaped - repeated;
                already_counted - repeated
            });
        self.already_counted = [oldest.min(ROUNDING) + older, newest];
        self.total += reaped;
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process with its own milliseconds, and those of the children that it has waited for.
    type State = &'static [(i32, u64, u64)];

    const REAPER: i32 = 1;

    impl CpuTimeSource for State {
        fn own_cpu(&self, pid: Pid) -> Option<Nanos> {
            self.iter().find(|row| row.0 == pid.0).map(|row| Nanos::millis(row.1))
        }

        fn child_totals(&self, pid: Pid) -> Option<ChildTotals> {
            let row = self.iter().find(|row| row.0 == pid.0)?;
            Some(ChildTotals { start_time: 0, children_cpu: Nanos::millis(row.2) })
        }
    }

    /// The total in milliseconds after each state but the first, in which the processes are found.
    fn totals(states: &[State]) -> Vec<u64> {
        let mut clocks = ProcessClocks::default();
        clocks.follow_reaper_in(&states[0], Pid(REAPER));
        for row in states[0] {
            clocks.follow_in(&states[0], Pid(row.0), false);
        }
        states[1..].iter().map(|state| clocks.read_from(state).0 / 1_000_000).collect()
    }

    #[test]
    fn what_a_process_uses_while_its_threads_are_found_does_not_count() {
        let [found, started, polled]: [State; 3] = [&[(10, 900, 0)], &[(10, 960, 0)], &[(10, 1000, 0)]];
        let mut clocks = ProcessClocks::default();
        clocks.follow_in(&found, Pid(10), false);
        clocks.restart_in(&started);
        assert_eq!(clocks.read_from(&polled), Nanos::millis(40));
    }

    #[test]
    fn children_that_were_never_seen_count_through_their_parent() {
        assert_eq!(totals(&[&[(10, 900, 700)], &[(10, 905, 1000)]]), [305]);
    }

    #[test]
    fn a_cgroup_counts_for_itself_and_across_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let write = |millis: u64| {
            std::fs::write(folder.path().join("cpu.stat"), format!("usage_usec {millis}000\n")).unwrap();
        };
        write(5000);
        let mut clocks = ProcessClocks::new(Some(&Cgroup { folder: folder.path().into() }), &[]);
        let totals = [5300, 40].map(|millis| {
            write(millis);
            clocks.read()
        });
        assert_eq!(totals, [300, 340].map(Nanos::millis));

        let successor = tempfile::tempdir().unwrap();
        std::fs::write(successor.path().join("cpu.stat"), "usage_usec 60000\n").unwrap();
        let totals = [(); 2].map(|()| {
            clocks.follow_group(&Cgroup { folder: successor.path().into() });
            clocks.read()
        });
        assert_eq!(totals, [400, 400].map(Nanos::millis));
    }

    #[test]
    fn orphans_count_through_their_reaper_whose_own_time_does_not() {
        assert_eq!(totals(&[&[(REAPER, 3, 0), (10, 0, 0)], &[(REAPER, 50, 400), (10, 7, 0)]]), [407]);
    }

    #[test]
    fn a_child_counts_once_and_only_from_the_start_of_the_recording() {
        let start: State = &[(10, 0, 0), (11, 0, 0), (12, 5000, 0)];
        let running: State = &[(10, 0, 0), (11, 0, 0), (12, 5100, 0)];
        assert_eq!(totals(&[start, running, &[(10, 1, 5130)]]), [100, 131]);
        // Its parent ends first, and it is reaped long after.
        let orphaned: State = &[(10, 1, 0), (12, 5100, 0)];
        let states = [start, orphaned, orphaned, orphaned, orphaned, &[(10, 1, 0)], &[(10, 2, 5130)]];
        assert_eq!(totals(&states), [101, 101, 101, 101, 101, 132]);
    }

    #[test]
    fn a_child_that_nobody_waits_for_keeps_what_was_counted_and_hides_no_later_one() {
        let alone: State = &[(10, 2, 0)];
        let states =
            [&[(10, 0, 0), (11, 0, 0)], &[(10, 0, 0), (11, 800, 0)], alone, alone, alone, &[(10, 3, 500)]];
        assert_eq!(totals(&states), [800, 802, 802, 802, 1283]);
    }
}
