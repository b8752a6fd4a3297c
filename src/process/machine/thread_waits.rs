//! The time that a process's threads spend in the run queue, and blocked on a disk.
//!
//! The kernel counts the former for each thread. It counts the latter only if `task_delayacct` is set, which it
//! seldom is, so that is estimated from how often a thread is found in state `D` while the machine waits for I/O.

use std::cell::LazyCell;
use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::totals;
use crate::model::{Nanos, Pid, Tid};
use crate::process::proc;
use crate::process::schedstat::Schedstat;

/// At most this many threads are sampled: those that are blocked, and then those that switch most often.
const MAX_SAMPLED_THREADS: usize = 64;

/// A thread that has run since its last read.
pub struct ActiveThread {
    pid: Pid,
    tid: Tid,
    switches: u64,
}

/// The last `schedstat` of each thread of one process.
#[derive(Default)]
pub struct QueueTimes(FxHashMap<Tid, [u64; 3]>);

impl QueueTimes {
    /// Returns the time for which the threads were queued since the last call, and adds those that ran to `active`.
    /// At the first call, that time is known only of a `newborn` process.
    pub fn read(
        &mut self,
        pid: Pid,
        threads: u64,
        is_newborn: bool,
        active: &mut Vec<ActiveThread>,
    ) -> Option<Nanos> {
        let before = std::mem::take(&mut self.0);
        let tids = if threads > 1 { proc::threads(pid).collect() } else { vec![pid.main_thread()] };
        let mut queued = 0;
        for tid in tids {
            let Some(now) = Schedstat::new(pid, tid, false).read() else { continue };
            let earlier = before.get(&tid).copied().unwrap_or_default();
            queued += now[1].saturating_sub(earlier[1]);
            if now != earlier {
                active.push(ActiveThread { pid, tid, switches: now[2].saturating_sub(earlier[2]) });
            }
            self.0.insert(tid, now);
        }
        (!self.0.is_empty() && (is_newborn || !before.is_empty())).then_some(Nanos(queued))
    }
}

struct SampledThread {
    pid: Pid,
    tid: Tid,
    is_blocked: bool,
}

impl SampledThread {
    /// A shell is in state `D` from each `vfork` until its child's exec. Only its own user may see where it waits.
    fn waits_for_exec(&self) -> bool {
        let channel = proc::read(&proc::thread_file(self.pid, self.tid, "wchan")).unwrap_or_default();
        ["clone", "vfork"].iter().any(|part| String::from_utf8_lossy(&channel).contains(part))
    }
}

#[derive(Default)]
pub struct DiskWaits {
    threads: Vec<SampledThread>,
    rounds: u32,
    /// How often a thread of each process has been found blocked in those rounds.
    sightings: FxHashMap<Pid, u32>,
}

impl DiskWaits {
    pub fn is_any_blocked(&self) -> bool {
        self.threads.iter().any(|thread| thread.is_blocked)
    }

    pub fn sample(&mut self) {
        self.rounds += 1;
        let is_any_waiting_for_io = LazyCell::new(|| totals::blocked_threads() > 0);
        for thread in &mut self.threads {
            thread.is_blocked = proc::thread_state(thread.pid, thread.tid) == Some('D')
                && *is_any_waiting_for_io
                && !thread.waits_for_exec();
            if thread.is_blocked {
                *self.sightings.entry(thread.pid).or_default() += 1;
            }
        }
    }

    /// Chooses the threads to sample from now on. The main threads of `blocked` have just been found in state `D`.
    pub fn choose(&mut self, blocked: &[Pid], mut active: Vec<ActiveThread>) {
        self.threads.retain(|thread| thread.is_blocked);
        active.sort_by_key(|thread| Reverse(thread.switches));
        let blocked = blocked.iter().map(|&pid| (pid, pid.main_thread()));
        for (pid, tid) in blocked.chain(active.iter().map(|thread| (thread.pid, thread.tid))) {
            if self.threads.len() < MAX_SAMPLED_THREADS && self.threads.iter().all(|thread| thread.tid != tid)
            {
                self.threads.push(SampledThread { pid, tid, is_blocked: false });
            }
        }
    }

    /// The time for which each process was blocked since the last call, in percent of one thread's.
    pub fn take_percentages(&mut self) -> FxHashMap<Pid, f64> {
        let rounds = f64::from(std::mem::take(&mut self.rounds));
        self.sightings.drain().map(|(pid, count)| (pid, f64::from(count) / rounds * 100.0)).collect()
    }
}
