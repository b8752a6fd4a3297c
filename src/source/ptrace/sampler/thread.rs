//! One thread of the target: when it is worth pausing, and how much CPU time a sample of it stands for.

use std::time::Duration;

use procfs::process::Stat;

use super::bystanders;
use super::ticks::Ticks;
use crate::model::{EventKind, Nanos, Observation, Pid, Tid};
use crate::process::proc;
use crate::process::proc::tick_times;
use crate::process::schedstat::Schedstat;
use crate::source::now;
use crate::source::ptrace::messages::Bystander;
use crate::source::ptrace::phases::Phases;

/// At most this much system time is saved up for later samples in the kernel.
const MAX_UNCLAIMED: Nanos = Nanos::millis(200);
/// After an unbiased sample, the other samples are dropped for this much of the thread's CPU time. Where CPUs are
/// scarce, no further unbiased one may come.
const MAX_BIASED: Nanos = Nanos::millis(200);
/// A notice says when so much of a thread's CPU time in a row has had only biased samples.
const BIASED_WORTH_A_NOTICE: Nanos = Nanos::millis(500);
/// An unbiased sample gets the CPU time that has no sample yet, divided by this.
const UNBIASED_SPREAD: u64 = 4;
/// While a thread is in step with the clock ticks, the aggregator is told so this often.
const IN_STEP_REPORT_PERIOD: Nanos = Nanos::millis(20);
/// A thread that stays idle is checked less and less often, down to one round in this many.
const MAX_IDLE_STRIDE: u64 = 20;
/// After this many samples in a row have restarted a system call, the thread is not paused until it has
/// run in user mode.
const MAX_RESTARTS: u32 = 2;
/// No wait that sleeps also uses this much CPU time.
const MAX_CPU_IN_WAIT: Nanos = Nanos::millis(50);
/// A thread that had a child this recently may well start another during a pause.
const PARENT_MEMORY: Nanos = Nanos::SECOND;
/// A thread that ran this recently may well leave a harmless wait during a pause.
const ACTIVE_MEMORY: Nanos = Nanos::millis(100);
/// The CPU time of a running thread may stand still for this long.
const MAX_CLOCK_TICK: Nanos = Nanos::millis(10);
/// The thread is being killed by a signal. A stop would cut its core dump short.
const PF_SIGNALED: u32 = 0x400;

pub struct Thread {
    pub pid: Pid,
    tid: Tid,
    /// The start time in clock ticks, which tells the thread from a later one with the same id.
    pub start_time: u64,
    schedstat: Option<Schedstat>,
    /// The thread's CPU time at the last check, and the part of it that samples have accounted for.
    checked_cpu: Nanos,
    sampled_cpu: Nanos,
    idle_rounds: u64,
    /// The thread's system time at the last check, and how much of that no sample in the kernel has accounted for.
    system: Option<Nanos>,
    unclaimed: Nanos,
    in_step: Option<InStep>,
    pub phases: Phases,
    /// The timeslices that the thread had had when it was last found asleep.
    asleep_after: Option<u64>,
    /// The thread's user time at the last check, and the samples in a row that have restarted a system
    /// call since that changed.
    user_ticks: u64,
    restarts: u32,
    /// The thread's CPU time at the last of those restarts.
    restarted_at: Nanos,
    /// When the thread was last seen with a child whose SIGCHLD it ignores.
    had_child: Option<Nanos>,
    /// Where the process's main stack began at the last check. An exec moves that.
    main_stack: Option<u64>,
    idle_period: IdlePeriod,
}

/// A thread that is worth a pause. [`Request`](crate::source::ptrace::messages::Request) explains the last two fields.
pub struct PauseCandidate {
    pub stat: Stat,
    pub phase: Option<Duration>,
    pub asleep_after: u64,
}

/// What is known of a thread while it works in step with the clock ticks. `ticks` explains that.
#[derive(Default)]
struct InStep {
    /// The thread's CPU time at its last unbiased sample. Other samples weigh nothing for a while after that.
    unbiased_at: Option<Nanos>,
    /// What the other samples have weighed since then.
    biased: Nanos,
    /// What the unbiased samples have weighed since the last report.
    user: Nanos,
    system: Nanos,
    reported_at: Nanos,
}

/// How much a thread has run.
#[derive(Clone, Copy, Default, PartialEq)]
struct Progress {
    cpu: Nanos,
    /// The number of timeslices, if the kernel counts them.
    timeslices: Option<u64>,
}

/// What is known of the time since a thread last ran.
#[derive(Default)]
struct IdlePeriod {
    /// The thread's progress, and when that value was first seen.
    progress: Progress,
    since: Nanos,
    is_in_resumed_wait: Option<bool>,
}

impl Thread {
    pub fn new(pid: Pid, tid: Tid, start_time: u64, schedstat: Option<Schedstat>) -> Self {
        let mut thread = Self {
            pid,
            tid,
            start_time,
            schedstat,
            checked_cpu: Nanos::ZERO,
            sampled_cpu: Nanos::ZERO,
            idle_rounds: 0,
            system: None,
            unclaimed: Nanos::ZERO,
            in_step: None,
            phases: Phases::default(),
            asleep_after: None,
            user_ticks: 0,
            restarts: 0,
            restarted_at: Nanos::ZERO,
            had_child: None,
            main_stack: (tid == pid.main_thread())
                .then(|| Some(proc::thread_stat(pid, tid).ok()?.startstack))
                .flatten(),
            idle_period: IdlePeriod::default(),
        };
        thread.sampled_cpu = thread.note_progress().map_or(Nanos::ZERO, |progress| progress.cpu);
        thread
    }

    fn progress(&self) -> Option<Progress> {
        match &self.schedstat {
            Some(schedstat) => schedstat
                .read()
                .map(|[cpu, _, timeslices]| Progress { cpu: Nanos(cpu), timeslices: Some(timeslices) }),
            None => {
                let stat = proc::thread_stat(self.pid, self.tid).ok()?;
                Some(Progress { cpu: Nanos(tick_times(&stat).iter().sum()), timeslices: None })
            }
        }
    }

    fn note_progress(&mut self) -> Option<Progress> {
        let progress = self.progress()?;
        if progress != self.idle_period.progress {
            self.idle_period = IdlePeriod { progress, since: now(), is_in_resumed_wait: None };
        }
        Some(progress)
    }

    /// Returns the thread's `stat` and its number of timeslices, if it has run since its last sample.
    pub fn check(&mut self, round: u64) -> Option<(Stat, Option<u64>)> {
        self.idle_rounds += 1;
        if !round.is_multiple_of((self.idle_rounds / 16).clamp(1, MAX_IDLE_STRIDE)) {
            return None;
        }
        let Progress { cpu, timeslices } =
            self.note_progress().filter(|progress| progress.cpu > self.sampled_cpu)?;
        if std::mem::replace(&mut self.checked_cpu, cpu) != cpu {
            self.idle_rounds = 0;
        }
        let stat =
            proc::thread_stat(self.pid, self.tid).ok().filter(|stat| stat.starttime == self.start_time)?;
        // A thread that execs takes over the main thread's id, and brings along CPU time that has been sampled already.
        if self.main_stack.replace(stat.startstack).is_some_and(|old| old != stat.startstack) {
            self.sampled_cpu = cpu;
            self.system = None;
        }
        let system = Nanos(tick_times(&stat)[1]);
        let gained = system - self.system.replace(system).unwrap_or(system);
        self.unclaimed = (self.unclaimed + gained).min(MAX_UNCLAIMED);
        // Work that is in step with the clock ticks may never get a tick in user mode.
        let has_moved_on = stat.state != 'R' && cpu - self.restarted_at > MAX_CPU_IN_WAIT;
        if std::mem::replace(&mut self.user_ticks, stat.utime) != stat.utime || has_moved_on {
            self.restarts = 0;
        }
        Some((stat, timeslices))
    }

    /// Returns `None` unless the thread should be paused now.
    ///
    /// A pause makes a wait start over, and its timeout with it. That costs nothing when the wait has just
    /// begun, so the threads to leave alone are those that have been in one for long.
    pub fn pause_candidate(&mut self, round: u64, ticks: &mut Ticks) -> Option<PauseCandidate> {
        let (stat, timeslices) = self.check(round)?;
        let is_in_step = timeslices.is_some() && ticks.are_in_step_with(self.pid);
        if is_in_step != self.in_step.is_some() {
            self.in_step = is_in_step.then(InStep::default);
        }
        if stat.state != 'R' {
            self.asleep_after = timeslices;
        }
        if proc::is_ending(&stat) || stat.flags & PF_SIGNALED != 0 {
            return None;
        }
        let asleep_after = self.asleep_after.unwrap_or(0);
        // A pause comes a while after this check, so a pause that depended on the check would miss the start of
        // each burst of work.
        if is_in_step && self.restarts < MAX_RESTARTS {
            return Some(PauseCandidate { stat, phase: Some(self.phases.choose()), asleep_after });
        }
        let has_only_woken = timeslices.is_some() && timeslices == self.asleep_after;
        let is_running = stat.state == 'R' && !has_only_woken && self.restarts < MAX_RESTARTS;
        is_running.then_some(PauseCandidate { stat, phase: None, asleep_after })
    }

    /// Whether signals for the whole process are addressed to this thread, because it is the main thread or a parent.
    pub fn gets_process_signals(&mut self, stat: &Stat) -> bool {
        if self.tid == self.pid.main_thread() {
            return true;
        }
        if bystanders::has_child_with_ignored_sigchld(self.pid, self.tid, stat) {
            self.had_child = Some(now());
        }
        self.had_child.is_some_and(|seen| now() - seen < PARENT_MEMORY)
    }

    /// Returns `None` if this thread needs no guard while another one is paused.
    pub fn as_bystander(&mut self) -> Option<Bystander> {
        let timeslices = self.note_progress()?.timeslices;
        let idle = now() - self.idle_period.since;
        let Some(timeslices) = timeslices.filter(|_| idle > MAX_CLOCK_TICK) else {
            return Some(Bystander { tid: self.tid, timeslices: 0, idle_since: now() });
        };
        let classify = || bystanders::is_in_resumed_wait(self.pid, self.tid);
        let is_safe =
            idle > ACTIVE_MEMORY && *self.idle_period.is_in_resumed_wait.get_or_insert_with(classify);
        (!is_safe).then_some(Bystander { tid: self.tid, timeslices, idle_since: self.idle_period.since })
    }

    pub fn was_paused(&mut self, is_restarted: bool) {
        self.restarts = if is_restarted { self.restarts + 1 } else { 0 };
        self.restarted_at = self.checked_cpu;
    }

    /// Tells the aggregator now and then that the thread is in step, and what its unbiased samples have found.
    pub fn report_in_step(&mut self) -> Option<EventKind> {
        let in_step = self.in_step.as_mut()?;
        if self.idle_period.since - in_step.reported_at < IN_STEP_REPORT_PERIOD {
            return None;
        }
        in_step.reported_at = self.idle_period.since;
        let user = std::mem::take(&mut in_step.user);
        let system = std::mem::take(&mut in_step.system);
        Some(EventKind::Observed(Observation::InStep { tid: self.tid, user, system }))
    }

    /// Whether the thread is in step, and has had only biased samples for a long time.
    pub fn lacks_unbiased_samples(&self) -> bool {
        self.in_step.as_ref().is_some_and(|in_step| in_step.biased > BIASED_WORTH_A_NOTICE)
    }

    /// The CPU time that an unbiased sample taken just now stands for, if any.
    ///
    /// The gaps between such samples are a matter of chance, so each one is spread over the next few.
    pub fn weigh_unbiased(&mut self, in_kernel: bool) -> Option<Nanos> {
        let cpu = self.progress()?.cpu;
        let in_step = self.in_step.as_mut()?;
        let weight = Nanos((cpu - self.sampled_cpu).0 / UNBIASED_SPREAD);
        in_step.unbiased_at = Some(cpu);
        in_step.biased = Nanos::ZERO;
        if in_kernel {
            in_step.system += weight;
        } else {
            in_step.user += weight;
        }
        self.sampled_cpu += weight;
        (weight > Nanos::ZERO).then_some(weight)
    }

    /// The CPU time that any other sample taken just now stands for, if any.
    ///
    /// A thread in the run queue was mostly preempted in a system call, and so is found there far too
    /// often. Such a sample gets no more than the thread's system time, where the clock ticks have that
    /// right. The rest goes to the next sample.
    pub fn weigh(&mut self, in_kernel: bool) -> Option<Nanos> {
        // A ptrace stop brings the thread's CPU time up to date, which is otherwise up to a clock tick behind.
        let cpu = self.progress()?.cpu;
        let unbiased_at = self.in_step.as_ref().and_then(|in_step| in_step.unbiased_at);
        if unbiased_at.is_some_and(|unbiased_at| cpu - unbiased_at < MAX_BIASED) {
            return None;
        }
        let mut weight = cpu - self.sampled_cpu;
        if let Some(in_step) = &mut self.in_step {
            in_step.biased += weight;
        } else if in_kernel {
            weight = weight.min(self.unclaimed);
            self.unclaimed = self.unclaimed - weight;
        }
        self.sampled_cpu += weight;
        (weight > Nanos::ZERO).then_some(weight)
    }
}
