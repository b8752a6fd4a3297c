//! The controller thread, which turns one tracer's uprobes or tracepoints on and off.
//!
//! It adds up the tracer's cost after every millisecond or two of it, and ends a traced period as soon as the
//! allowance is spent. So a hot function is traced in bursts of a few milliseconds from the very start, and a rare
//! one is never paused. Nothing slow, such as reading symbols or records, happens on this thread, and it does not
//! log while events are armed.

mod period;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};

use self::period::PeriodEnd;
use super::calibrate::{SyscallCalibrator, UprobeCalibrator};
use super::events::TracepointEvents;
use super::messages::{ControllerCommand, ControllerHandle, ControllerStatus};
use super::tracepoint::Tracepoint;
use crate::model::{Hit, HitCost, Nanos, NanosRange, Pid, Tracer};
use crate::source::now;
use crate::source::overhead::{Allowance, TracerBudget};
use crate::sys::random::jitter;
use crate::sys::waker::Waker;
use crate::sys::{self, pending_suspend};

/// The cost is added up at least this often, in case a full ring gives no wake-up.
const CHECK_PERIOD: Nanos = Nanos::millis(25);
/// Preparing events, and reading them on a timer, each take at most one part in this many of the time.
const OWN_SHARE: u64 = 100;
/// The tracepoints of system calls are torn down after each period, which holds up all other tracers.
const MIN_SYSCALL_PAUSE: Nanos = Nanos::millis(800);

enum Calibrator {
    Probes(Arc<UprobeCalibrator>),
    Syscalls(Box<SyscallCalibrator>),
}

pub struct TracerController {
    tracer: Tracer,
    /// This is dropped before the calibrator, whose events must be the last on their tracepoints.
    events: TracepointEvents,
    calibrator: Calibrator,
    allowance: Allowance,
    tracepoints: Vec<Tracepoint>,
    /// The price of one record, and when that was worked out.
    price: NanosRange,
    priced_at: Nanos,
    commands: Receiver<ControllerCommand>,
    waker: Arc<Waker>,
    status: Sender<ControllerStatus>,
    /// Wakes the event loop, which reads the rings.
    event_loop_waker: Arc<Waker>,
    /// The records since the event loop was last woken.
    unread: u64,
    pids: Vec<Pid>,
    is_launched: bool,
    is_late: bool,
    must_reopen: bool,
    is_stopped: bool,
}

impl TracerController {
    /// The thread ends on [`ControllerCommand::Stop`] or on an error, with all its events closed.
    pub fn spawn(
        tracer: Tracer,
        events: TracepointEvents,
        budget: Arc<TracerBudget>,
        status: Sender<ControllerStatus>,
        event_loop_waker: Arc<Waker>,
    ) -> io::Result<(ControllerHandle, JoinHandle<()>)> {
        let (sender, commands) = channel();
        let waker = Arc::new(Waker::new()?);
        let handle = ControllerHandle { commands: sender, waker: waker.clone() };
        let thread = thread::Builder::new().name("trace-control".into()).spawn(move || {
            let allowance = Allowance::new(budget, tracer.clone(), now());
            let calibrator = match tracer {
                Tracer::Syscalls => Ok(Calibrator::Syscalls(Box::default())),
                _ => UprobeCalibrator::shared().map(Calibrator::Probes),
            };
            let result = calibrator.and_then(|calibrator| {
                let mut controller = Self {
                    tracer,
                    events,
                    calibrator,
                    allowance,
                    tracepoints: Vec::new(),
                    price: NanosRange::default(),
                    priced_at: Nanos::ZERO,
                    commands,
                    waker,
                    status: status.clone(),
                    event_loop_waker,
                    unread: 0,
                    pids: Vec::new(),
                    is_launched: false,
                    is_late: false,
                    must_reopen: false,
                    is_stopped: false,
                };
                controller.run()
            });
            if let Err(error) = result {
                let _ = status.send(ControllerStatus::Failed(error));
            }
        })?;
        Ok((handle, thread))
    }

    fn report(&self, status: ControllerStatus) {
        let _ = self.status.send(status);
    }

    fn handle_command(&mut self, command: ControllerCommand) {
        match command {
            ControllerCommand::Follow(pids) => self.pids = pids,
            ControllerCommand::Add { tracepoint, is_late } => {
                self.tracepoints.push(tracepoint);
                self.is_late |= is_late;
            }
            ControllerCommand::Start { .. } => {}
            ControllerCommand::Reopen => self.must_reopen = true,
            ControllerCommand::Stop => self.is_stopped = true,
        }
    }

    /// Handles commands until `end`, and then for as long as there is nothing to trace or stalltop is being suspended.
    fn idle_until(&mut self, end: Nanos) {
        while !self.is_stopped
            && (now() < end || self.tracepoints.is_empty() || pending_suspend::is_pending())
        {
            let timeout = if now() < end { end - now() } else { CHECK_PERIOD };
            match self.commands.recv_timeout(timeout.into()) {
                Ok(command) => self.handle_command(command),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => self.is_stopped = true,
            }
        }
    }

    /// Returns whether the target is held before its exec.
    fn await_start(&mut self) -> bool {
        while !self.is_stopped {
            match self.commands.recv().unwrap_or(ControllerCommand::Stop) {
                ControllerCommand::Start { on_exec } => return on_exec,
                command => self.handle_command(command),
            }
        }
        false
    }

    fn run(&mut self) -> io::Result<()> {
        self.is_launched = self.await_start();
        if self.is_launched {
            self.allowance.grant(now());
        }
        let mut on_exec = self.is_launched && !self.tracepoints.is_empty();
        if !on_exec {
            self.report(ControllerStatus::Ready);
        }
        let mut pause = None;
        let mut has_paused = false;
        let mut resume = now();
        loop {
            self.idle_until(resume);
            if self.is_stopped {
                return Ok(());
            }
            let spent_before = Nanos::from(sys::clock::thread_cpu());
            self.prepare(on_exec)?;
            let effort = Nanos::from(sys::clock::thread_cpu()) - spent_before;
            let (ending, next) = self.trace(pause, std::mem::take(&mut on_exec))?;
            let mut length = Nanos::ZERO;
            if ending == PeriodEnd::Spent {
                if !has_paused {
                    has_paused = true;
                    log::info!(
                        "{:?} is too frequent for the budget at about {} ns a record, so it is traced in bursts",
                        self.tracer,
                        self.price.middle().0
                    );
                }
                let least = if self.tracer == Tracer::Syscalls { MIN_SYSCALL_PAUSE } else { Nanos::ZERO };
                let needed = self.allowance.pause().max(least).max(Nanos(effort.0 * OWN_SHARE));
                // An uneven pause cannot fall in step with a loop in the target.
                length = jitter(needed.into()).into();
            }
            resume = next.began + length;
            pause = Some(next);
        }
    }

    fn prepare(&mut self, on_exec: bool) -> io::Result<()> {
        if let (Calibrator::Syscalls(calibrator), [enter, exit]) =
            (&mut self.calibrator, &self.tracepoints[..])
        {
            calibrator.open(enter.id, exit.id)?;
        }
        self.update_prices()?;
        self.must_reopen = false;
        self.events.adopt(&std::mem::take(&mut self.pids));
        self.events.prepare(&self.tracepoints, on_exec)
    }

    fn update_prices(&mut self) -> io::Result<()> {
        let mut prices = match &mut self.calibrator {
            Calibrator::Probes(calibrator) => calibrator.prices(),
            Calibrator::Syscalls(calibrator) => calibrator.prices()?,
        };
        let price_where = |copies_stacks: bool| {
            let chosen =
                self.tracepoints.iter().filter(|tracepoint| tracepoint.copies_stacks == copies_stacks);
            chosen.map(|tracepoint| tracepoint.price(&prices)).reduce(NanosRange::union).unwrap_or_default()
        };
        let plain = price_where(false);
        self.price = plain;
        if self.tracer == Tracer::Allocations {
            // The target's stack may be deeper than ours, and its ring is too large to stay in a cache.
            let copy = prices[&Hit::StackCopy];
            let allocation = price_where(true)
                + NanosRange { least: copy.after.least, most: copy.after.most + copy.after.most };
            // Each allocation is followed by its return, and mostly by a free.
            let least = Nanos((allocation.least + plain.least + plain.least).0 / 3);
            self.price = NanosRange { least, most: (allocation + plain).half().most };
            prices.insert(
                Hit::Allocation,
                HitCost { before: allocation.half(), after: allocation.half(), ..copy },
            );
        }
        self.priced_at = now();
        self.report(ControllerStatus::HitCosts(self.priced_at, prices));
        Ok(())
    }
}
