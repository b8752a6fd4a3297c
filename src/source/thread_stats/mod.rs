//! Reports what each thread, and the whole target, has used since the last poll.

mod execs;
mod process_clocks;
mod thread;

use procfs::process::Stat as ProcStat;
use rustc_hash::{FxHashMap, FxHashSet};

use self::execs::ExecDetector;
use self::process_clocks::ProcessClocks;
use self::thread::{Progress, ThreadTotals};
use super::pmu::TargetCounters;
use super::{Context, Source};
use crate::model::{Ability, Nanos, Observation, Pid, Stat, Tid, Usage};
use crate::process::cgroup::Cgroup;
use crate::process::schedstat::Schedstat;
use crate::process::{Arrival, Change, proc};
use crate::sys::clock;

/// With more threads than this, those that hardly run are read in turns, and not in full.
const MANY_THREADS: usize = 256;
/// How many polls it then takes to read them all.
const TURNS: u32 = 12;
/// If a process used this much more than the threads that were read, the rest are read too.
const UNEXPLAINED_CPU: Nanos = Nanos::millis(25);
const DISCARDED_CHILDREN: &str = "the CPU time of brief child processes is missing, because their parent ignores SIGCHLD and the kernel then keeps no total; only perf events can follow those";

fn ignores_sigchld(pid: Pid) -> bool {
    proc::thread_stat(pid, pid.main_thread())
        .is_ok_and(|stat| stat.sigignore & (1 << (libc::SIGCHLD - 1)) != 0)
}

/// Why a thread is read.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Poll,
    BetweenPolls,
    /// A record has reported its end.
    End,
}

pub struct ThreadStats {
    threads: FxHashMap<Tid, ThreadTotals>,
    clocks: ProcessClocks,
    execs: ExecDetector,
    counters: Option<TargetCounters>,
    /// The context switches of the threads that were read since the last poll.
    switches: u64,
    has_schedstat: bool,
    spare_descriptors: usize,
    has_started: bool,
    polls: u32,
    /// While threads are read in turns, the CPU time of each process at the last poll.
    process_cpu: FxHashMap<Pid, Nanos>,
}

impl ThreadStats {
    pub fn new(
        context: &mut Context,
        counters: Option<TargetCounters>,
        group: Option<&Cgroup>,
        spare_descriptors: usize,
    ) -> Self {
        Self {
            threads: FxHashMap::default(),
            clocks: ProcessClocks::new(group, context.table.scanner().supervisors()),
            execs: ExecDetector::default(),
            counters,
            switches: 0,
            has_schedstat: context.access.gap(Ability::QueueTime).is_none(),
            spare_descriptors,
            has_started: false,
            polls: 0,
            process_cpu: FxHashMap::default(),
        }
    }

    fn add(&mut self, pid: Pid, tid: Tid, arrival: Arrival, stat: Option<&ProcStat>) {
        if let Some(counters) = &mut self.counters {
            // A thread that has only changed its id still has the counters that it inherited.
            counters.include(tid, arrival != Arrival::Existing, &mut self.spare_descriptors);
        }
        let descriptors = 1 + self.counters.as_ref().map_or(0, TargetCounters::descriptors);
        let is_affordable = self.spare_descriptors >= descriptors;
        let schedstat = self.has_schedstat.then(|| Schedstat::new(pid, tid, is_affordable));
        let mut thread = ThreadTotals::new(pid, tid, schedstat);
        if is_affordable {
            thread.counters = self.counters.as_ref().map(|counters| counters.open(tid));
            thread.descriptors = descriptors;
            self.spare_descriptors -= descriptors;
        }
        if tid == pid.main_thread() {
            self.execs.forget(pid);
        }
        let needs_stat = stat.is_none() && !arrival.is_newborn();
        let fresh_stat = needs_stat.then(|| proc::thread_stat(pid, tid).ok()).flatten();
        if let Some(stat) = stat.or(fresh_stat.as_ref()) {
            thread.last_cpu = stat.processor.map(|cpu| cpu as u32);
            self.execs.may_be_replaced(pid, tid, stat);
            if !arrival.is_newborn() {
                thread.take_baseline(stat, self.threads.len() <= MANY_THREADS || stat.state == 'R');
            }
        }
        self.threads.insert(tid, thread);
    }

    /// Reports what a thread has used, and returns its CPU time.
    fn read(&mut self, tid: Tid, occasion: Occasion, context: &mut Context) -> Nanos {
        let may_skim = occasion == Occasion::Poll && self.threads.len() > MANY_THREADS;
        let Some(thread) = self.threads.get_mut(&tid) else { return Nanos::ZERO };
        let mut entry = context.table.thread_mut(tid);
        thread.seen = Some(context.time);
        let progress = thread.read(entry.as_ref().and_then(|entry| entry.born), may_skim);
        thread.has_run |= matches!(progress, Progress::Ran { .. } | Progress::Gone);
        if let Some(entry) = entry.as_mut().filter(|_| occasion == Occasion::Poll) {
            entry.has_run = std::mem::take(&mut thread.has_run);
        }
        let mut usage = match progress {
            Progress::Idle => return Nanos::ZERO,
            Progress::Slight(usage) => usage,
            Progress::Gone => {
                if let Some(entry) = entry {
                    entry.missed = Some(context.time);
                }
                report_counters(tid, thread, context);
                return Nanos::ZERO;
            }
            // Another thread is in the middle of an exec, and has taken the id.
            Progress::Ran { stat, .. } if occasion == Occasion::End && !proc::is_ending(&stat) => {
                return Nanos::ZERO;
            }
            Progress::Ran { usage, stat } => {
                if let Some(entry) = entry {
                    entry.born = Some(stat.starttime);
                    entry.missed = matches!(stat.state, 'Z' | 'X').then_some(context.time);
                }
                context.table.rename(tid, &stat.comm);
                if self.execs.may_be_replaced(thread.pid, tid, &stat) { Usage::default() } else { usage }
            }
        };
        self.switches += usage[Stat::Switches];
        usage += &thread.read_counters();
        context.report(Observation::Used { tid, usage: usage.into(), cpu: thread.last_cpu });
        Nanos(usage.cpu())
    }

    /// Reads the threads that are due. Returns every process, with the CPU time that was found in it.
    fn read_where(
        &mut self,
        is_due: impl Fn(Tid, &ThreadTotals, &Context) -> bool,
        context: &mut Context,
    ) -> FxHashMap<Pid, Nanos> {
        let mut found = FxHashMap::<Pid, Nanos>::default();
        let mut due = Vec::new();
        for (&tid, thread) in &mut self.threads {
            found.entry(thread.pid).or_default();
            if is_due(tid, thread, context) {
                thread.polled = self.polls;
                due.push((thread.pid, tid));
            }
        }
        for (pid, tid) in due {
            *found.entry(pid).or_default() += self.read(tid, Occasion::Poll, context);
        }
        found
    }

    /// Reads the threads that ran lately, those whose turn it is, and all of any process that these do not explain.
    fn read_in_turns(&mut self, context: &mut Context) {
        let poll = self.polls;
        let is_due = |tid: Tid, _: &ThreadTotals, context: &Context| {
            tid.0.cast_unsigned() % TURNS == poll % TURNS
                || context.table.thread(tid).is_some_and(|thread| thread.has_run)
        };
        let found = self.read_where(is_due, context);
        let previous = std::mem::take(&mut self.process_cpu);
        let mut explained = FxHashSet::default();
        for (pid, found) in found {
            let Some(cpu) = clock::cpu_of_process(pid.0).map(Nanos::from) else { continue };
            self.process_cpu.insert(pid, cpu);
            if previous.get(&pid).is_some_and(|&previous| cpu - previous - found < UNEXPLAINED_CPU) {
                explained.insert(pid);
            }
        }
        self.read_where(|_, thread, _| thread.polled != poll && !explained.contains(&thread.pid), context);
    }

    /// Lets `decide` pause or resume the hardware counters, and passes that on to each thread's.
    fn control_counters(
        &mut self,
        context: &mut Context,
        decide: impl FnOnce(&mut TargetCounters, &mut Vec<Observation>),
    ) {
        let Some(counters) = &mut self.counters else { return };
        let was_paused = counters.is_paused;
        let mut observations = Vec::new();
        decide(counters, &mut observations);
        for observation in observations {
            context.report(observation);
        }
        context.overhead.counters_cost = counters.cost;
        if counters.is_paused != was_paused {
            for own in self.threads.values_mut().filter_map(|thread| thread.counters.as_mut()) {
                own.pause(counters.is_paused);
            }
        }
    }

    /// Ends the threads that ran lately and are gone. Without perf's records, only this dates an end more closely
    /// than a poll does.
    fn end_vanished(&mut self, context: &mut Context) {
        let mut vanished = Vec::new();
        for (tid, _) in context.table.running() {
            let Some(thread) = self.threads.get_mut(&tid) else { continue };
            if thread.has_vanished() {
                vanished.push((thread.pid, tid, thread.seen.unwrap_or(context.time)));
            } else {
                thread.seen = Some(context.time);
            }
        }
        let mut bereaved = FxHashSet::default();
        for (pid, tid, time) in vanished {
            context.table.end(tid, time);
            // The thread may have exec'ed, and that cannot be told any more once the new program has ended.
            if tid != pid.main_thread() && bereaved.insert(pid) {
                self.read(pid.main_thread(), Occasion::BetweenPolls, context);
            }
        }
    }
}

/// For a thread whose files in /proc cannot be read.
fn report_counters(tid: Tid, thread: &mut ThreadTotals, context: &mut Context) {
    let usage = thread.read_counters();
    if usage != Usage::default() {
        context.report(Observation::Used { tid, usage: usage.into(), cpu: None });
    }
}

impl Source for ThreadStats {
    fn after_drain(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.clocks.restart();
        }
        if !context.table.has_records {
            self.end_vanished(context);
        }
        let switches = std::mem::take(&mut context.overhead.switches);
        self.control_counters(context, |counters, out| out.extend(counters.see_switches(switches)));
    }

    fn poll(&mut self, context: &mut Context) {
        if let Some(group) = context.table.scanner().cgroup() {
            self.clocks.follow_group(group);
        }
        // The processes are read first, so that what they have beyond their threads is that of ended ones.
        let total_cpu = self.clocks.read();
        self.polls = self.polls.wrapping_add(1);
        if self.threads.len() > MANY_THREADS && self.has_schedstat && context.ending.is_none() {
            self.read_in_turns(context);
        } else {
            self.process_cpu.clear();
            self.read_where(|_, _, _| true, context);
        }
        let switches = std::mem::take(&mut self.switches);
        let time = context.time;
        self.control_counters(context, |counters, out| out.extend(counters.poll(switches, time)));
        if self.threads.values().all(|thread| thread.polled == self.polls) {
            context.report(Observation::TotalCpu(total_cpu));
        }
    }

    fn on_change(&mut self, change: &Change, context: &mut Context) {
        match *change {
            // That includes one that has ended: its parent is yet to wait for it, and will then show all its time.
            Change::ProcessFound { pid, arrival } => self.clocks.follow(pid, arrival.is_newborn()),
            Change::ThreadAdded { pid, tid, arrival, ref stat } => {
                self.add(pid, tid, arrival, stat.as_deref());
                let is_unseen_child =
                    arrival == Arrival::Found && tid == pid.main_thread() && !context.table.has_records;
                if is_unseen_child && stat.as_ref().is_some_and(|stat| ignores_sigchld(Pid(stat.ppid))) {
                    context.notice(DISCARDED_CHILDREN);
                }
            }
            Change::ThreadEnded { tid, is_readable, .. } => {
                if is_readable {
                    self.read(tid, Occasion::End, context);
                }
                if let Some(mut thread) = self.threads.remove(&tid) {
                    report_counters(tid, &mut thread, context);
                    self.spare_descriptors += thread.descriptors;
                }
            }
            Change::ProcessEnded { pid, .. } => self.execs.forget(pid),
            Change::Joining(_) | Change::ThreadNamed { .. } => {}
        }
    }
}
