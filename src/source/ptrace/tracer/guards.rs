//! Protects the system calls of a process's other threads while one of them is paused.
//!
//! The kernel drops an ignored signal, unless the thread that it is addressed to is traced: the main thread for `kill`,
//! or the parent for SIGCHLD. While that thread is paused, the signal wakes another one instead, and may give it EINTR.
//! So each such bystander gets a guard: a thread of ours that traces it without stopping it, and repairs its system
//! call if a signal does stop it. Detaching would need a stop, so a guard releases its bystander by exiting.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::model::{Nanos, Pid};
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::source::now;
use crate::source::ptrace::messages::Bystander;
use crate::source::ptrace::repair::{Claim, Paused, ResumeHook};
use crate::source::ptrace::signals::Signals;
use crate::sys::clock;
use crate::sys::ptrace::Tracee;

/// A bystander that has stopped stays stopped until the pause is over, but no longer than this.
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// A guarded thread cannot be sampled, so guards do not stay for all of a long call that is being completed.
const GUARD_TIMEOUT: Duration = Duration::from_millis(250);
const EXIT_POLL_PERIOD: Duration = Duration::from_micros(20);

static COST_NANOS: AtomicU64 = AtomicU64::new(0);

/// The CPU time of the guards that have ended since the last call.
pub fn take_cost() -> Nanos {
    Nanos(COST_NANOS.swap(0, Ordering::Relaxed))
}

/// A guard drops this sender to acknowledge that it has done what was asked.
type Ack = Sender<()>;

/// The guards of one pause. They end when this is dropped.
pub struct Guards {
    /// Each message says that a signal is queued.
    alerts: Vec<Sender<Ack>>,
    /// The ids of guards that are about to end.
    ending: Receiver<i32>,
}

impl Guards {
    /// Returns when all bystanders are traced, except those that already have a tracer.
    pub fn start(pid: Pid, bystanders: &[Bystander]) -> io::Result<Self> {
        let (ack, acks) = channel();
        let (ending, guards_ending) = channel();
        let mut alerts = Vec::new();
        for &bystander in bystanders {
            let (alert, guard_alerts) = channel();
            alerts.push(alert);
            let guard = Guard { pid, bystander, alerts: guard_alerts, ending: ending.clone() };
            let ack = ack.clone();
            thread::Builder::new().spawn(move || {
                // This fails only if the thread has ended, or has another tracer.
                let _ = guard.run(ack);
                COST_NANOS.fetch_add(Nanos::from(clock::thread_cpu()).0, Ordering::Relaxed);
            })?;
        }
        drop(ack);
        let _ = acks.recv();
        Ok(Self { alerts, ending: guards_ending })
    }
}

impl ResumeHook for Guards {
    /// The paused thread takes any queued signal as soon as it runs. A bystander that the signal has woken would
    /// then find no signal, and return EINTR without a ptrace stop. So that bystander is made to stop first.
    fn before_resuming(&self, tracee: &Tracee) {
        if self.alerts.is_empty() || !tracee.has_shared_signal() {
            return;
        }
        let (ack, acks) = channel();
        for alert in &self.alerts {
            let _ = alert.send(ack.clone());
        }
        drop(ack);
        let _ = acks.recv_timeout(GUARD_TIMEOUT);
    }
}

impl Drop for Guards {
    /// Waits until the bystanders can be traced again. Joining a thread returns too early for that.
    fn drop(&mut self) {
        self.alerts.clear();
        let began = Instant::now();
        while let Ok(guard) = self.ending.recv_timeout(GUARD_TIMEOUT) {
            while Path::new(&format!("/proc/self/task/{guard}")).exists() && began.elapsed() < GUARD_TIMEOUT {
                thread::sleep(EXIT_POLL_PERIOD);
            }
        }
    }
}

struct WatchOutcome {
    /// The bystander has stopped, or is about to.
    is_stopping: bool,
    /// The pause does not need this guard any longer.
    is_over: bool,
}

struct Guard {
    pid: Pid,
    bystander: Bystander,
    alerts: Receiver<Ack>,
    ending: Sender<i32>,
}

impl Guard {
    fn run(self, ack: Ack) -> io::Result<()> {
        let began = Instant::now();
        let mut tracee = self.seize(Some(ack), began)?;
        loop {
            let WatchOutcome { is_stopping, is_over } = self.watch(&tracee, began);
            if !is_stopping {
                break;
            }
            tracee.wait()?;
            let paused = Paused::adopt(tracee, self.waiting_since())?;
            if paused.has_work_left() {
                // Nobody waits for this guard any longer.
                drop(self);
                return paused.finish();
            }
            drop(paused);
            if is_over {
                return Ok(());
            }
            tracee = self.seize(None, began)?;
        }
        tracee.abandon();
        let _ = self.ending.send(rustix::thread::gettid().as_raw_pid());
        Ok(())
    }

    /// While the bystander has another tracer, this keeps trying until the pause is over.
    /// The pause does not wait for that.
    fn seize(&self, mut ack: Option<Ack>, began: Instant) -> io::Result<Tracee> {
        let _claim = Claim::on(self.bystander.tid.0);
        loop {
            let error = match Tracee::seize_without_exit_kill(self.pid.0, self.bystander.tid.0) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
                result => return result,
            };
            drop(ack.take());
            let is_over =
                matches!(self.alerts.recv_timeout(POLL_PERIOD), Err(RecvTimeoutError::Disconnected));
            if is_over || began.elapsed() > GUARD_TIMEOUT {
                return Err(error);
            }
        }
    }

    /// Waits until the bystander has stopped or the pause is over.
    fn watch(&self, tracee: &Tracee, began: Instant) -> WatchOutcome {
        let mut is_stopping = false;
        while began.elapsed() < GUARD_TIMEOUT {
            match self.alerts.recv_timeout(POLL_PERIOD) {
                Ok(_ack) => is_stopping = is_stopping || self.stop_if_awake(tracee),
                Err(RecvTimeoutError::Timeout) if tracee.has_stopped() => {
                    return WatchOutcome { is_stopping: true, is_over: false };
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        // While it is traced, the ignored signals that are addressed to the bystander itself are queued too.
        let has_ignored_signal =
            || Signals::of(tracee.tid()).is_ok_and(|signals| signals.is_ignored_one_deliverable());
        is_stopping =
            is_stopping || has_ignored_signal() && self.stop_if_awake(tracee) || tracee.has_stopped();
        WatchOutcome { is_stopping, is_over: true }
    }

    fn stop_if_awake(&self, tracee: &Tracee) -> bool {
        let is_awake = proc::thread_stat(self.pid, self.bystander.tid).is_ok_and(|stat| stat.state == 'R');
        if is_awake {
            tracee.interrupt();
        }
        is_awake
    }

    /// The latest time at which the wait that the stop has interrupted can have begun.
    fn waiting_since(&self) -> Nanos {
        match Schedstat::new(self.pid, self.bystander.tid, false).read() {
            // The bystander's only timeslice since then has been the one that took it to the stop.
            Some([_, _, timeslices]) if timeslices == self.bystander.timeslices + 1 => {
                self.bystander.idle_since
            }
            _ => now(),
        }
    }
}
