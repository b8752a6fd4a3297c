//! One traced period: it arms a tracer's events, charges for their records as they come, and disarms them in time.

use std::io;

use super::{CHECK_PERIOD, Calibrator, OWN_SHARE, TracerController};
use crate::model::{MissedEvents, Nanos, Tracer};
use crate::source::now;
use crate::source::tracefs::teardown::{self, Announcement};
use crate::source::uprobe::calibrate;
use crate::source::uprobe::messages::ControllerStatus;
use crate::source::uprobe::rates::{self, EventCounts, Rate};
use crate::sys::pending_suspend::{self, SuspendBlocker};
use crate::sys::{self, probing};

/// The event loop is woken to read the rings after this many records, which fill at most half of the smallest ring.
const RECORDS_TO_READ: u64 = 4096;
/// About every third record of an allocator has a copy of the stack.
const ALLOCATOR_RECORDS_TO_READ: u64 = 12;
/// A period that lasts longer is not a burst. Until then, a hot target may only be waiting in the run queue.
const LONGEST_BURST: Nanos = Nanos::millis(200);
/// The start of a period, up to this long, shows the rate of the pause before it.
const HEAD: Nanos = Nanos::millis(200);

/// Why a traced period ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PeriodEnd {
    Spent,
    /// The tracer pauses while another tracepoint is torn down.
    Yielded,
    /// Ctrl-Z or a command has ended the period, so nothing is known of the rate in the pause.
    Interrupted,
}

pub(super) struct Pause {
    pub began: Nanos,
    /// The target's CPU time when the pause began.
    cpu_time: Nanos,
    /// The rates at the start and at the end of the period before. This is empty if they say nothing about the pause.
    rates: Vec<Rate>,
}

/// The readings of one traced period.
struct Period {
    first: EventCounts,
    latest: EventCounts,
    /// The last reading at which the tracer cost no more than it earned. The rate since then is what ends the period.
    last_affordable: EventCounts,
    /// The pause before this period and the CPU time in it, until it has been accounted for.
    pause: Option<(Pause, Nanos)>,
    head: Option<Rate>,
}

impl TracerController {
    /// Runs one traced period, from arming the prepared events to closing them.
    pub(super) fn trace(&mut self, pause: Option<Pause>, on_exec: bool) -> io::Result<(PeriodEnd, Pause)> {
        let teardown_postponed = (self.tracer != Tracer::Syscalls).then(teardown::postpone);
        let suspend_blocker = SuspendBlocker::take();
        let may_have_to_pause = teardown_postponed.is_some() && !self.allowance.is_unlimited();
        let mut announcement = if may_have_to_pause && !on_exec { Announcement::of_probing() } else { None };
        let pause = pause.map(|pause| {
            let used = self.events.cpu_time() - pause.cpu_time;
            (pause, used)
        });
        probing::set_realtime(true);
        self.allowance.charge(Nanos::ZERO, now());
        let arming = now();
        if !on_exec && !pending_suspend::is_pending() {
            self.events.arm(&self.tracepoints)?;
        }
        self.report(ControllerStatus::Opened(now()));
        if on_exec {
            self.report(ControllerStatus::Ready);
        }
        let first = self.events.read();
        let mut period =
            Period { latest: first.clone(), last_affordable: first.clone(), first, pause, head: None };
        // The records of the arming itself are of no use, but they too must be paid for.
        let early = self.cost_of(period.first.records(), now() - arming);
        self.allowance.charge(early, now());

        let mut armed = self.tracepoints.len();
        let ending = loop {
            self.report_missed_records();
            self.wait_and_charge(&mut period);
            let length = period.latest.time - period.first.time;
            if self.allowance.is_spent() {
                break PeriodEnd::Spent;
            }
            // Uprobes on a launched command's rare functions stay armed during others' teardowns, so
            // that their counts are exact.
            if self.is_launched && length >= LONGEST_BURST {
                announcement = None;
            }
            if length >= HEAD && period.head.is_none() {
                self.account_for_pause(&mut period);
            }
            self.waker.reset();
            while let Ok(command) = self.commands.try_recv() {
                self.handle_command(command);
            }
            if self.is_stopped || self.must_reopen || pending_suspend::is_pending() {
                break PeriodEnd::Interrupted;
            }
            let yields_to_others =
                !self.is_launched && announcement.as_ref().is_some_and(Announcement::delays_teardown);
            if yields_to_others || teardown_postponed.is_some() && teardown::is_waiting() {
                break PeriodEnd::Yielded;
            }
            if armed < self.tracepoints.len() || now() >= self.priced_at + calibrate::PERIOD {
                self.update_prices()?;
            }
            if armed < self.tracepoints.len() {
                self.events.adopt(&std::mem::take(&mut self.pids));
                self.events.prepare(&self.tracepoints[armed..], false)?;
                self.events.arm(&self.tracepoints[armed..])?;
                armed = self.tracepoints.len();
            }
        };

        let closing = now();
        self.report(ControllerStatus::Paused(closing));
        self.events.disarm();
        probing::set_realtime(false);
        drop((announcement, teardown_postponed));
        // Until its events were closed, the target went on as it had before.
        let records = period.latest.records() - period.last_affordable.records();
        let share = (now() - period.latest.time).seconds()
            / (period.latest.time - period.last_affordable.time).seconds();
        let late = Nanos((self.cost_of(records, Nanos::ZERO).0 as f64 * share) as u64);
        self.allowance.charge(late, now());

        if period.head.is_none() {
            self.account_for_pause(&mut period);
        }
        let mut rates = Vec::new();
        if self.events.is_partial {
            self.report(ControllerStatus::Partial);
        } else if ending != PeriodEnd::Interrupted {
            let tail = if ending == PeriodEnd::Spent { &period.last_affordable } else { &period.first };
            rates.extend(period.head);
            rates.push(Rate::between(tail, &period.latest, self.price));
        }
        let cpu_time = self.events.cpu_time();
        self.events.close();
        if let Calibrator::Syscalls(calibrator) = &mut self.calibrator {
            teardown::close_in_background(calibrator.close());
        }
        drop(suspend_blocker);
        Ok((ending, Pause { began: closing, cpu_time, rates }))
    }

    /// Threads without events hit the breakpoints too, and may have spent all of `elapsed` in them.
    fn cost_of(&self, records: u64, elapsed: Nanos) -> Nanos {
        let seen = Nanos(records.saturating_mul(self.price.middle().0));
        if self.events.is_partial && self.tracer != Tracer::Syscalls { seen.max(elapsed) } else { seen }
    }

    /// Waits until records have come, there is a command, or a check is due.
    /// Then charges the allowance for the new records.
    fn wait_and_charge(&mut self, period: &mut Period) {
        let reading_time = now() - period.latest.time;
        let timeout = match self.cost_of(0, Nanos::SECOND) {
            Nanos::ZERO => CHECK_PERIOD.max(Nanos(reading_time.0 * OWN_SHARE)).min(HEAD),
            _ => Nanos::millis(2),
        };
        let others = pending_suspend::descriptor().into_iter().chain([self.waker.descriptor()]);
        sys::perf::wait_readable(self.events.descriptors().chain(others), timeout.into());
        let reading = self.events.read();
        let records = reading.records().saturating_sub(period.latest.records());
        self.unread += records;
        let limit =
            if self.tracer == Tracer::Allocations { ALLOCATOR_RECORDS_TO_READ } else { RECORDS_TO_READ };
        if self.unread >= limit {
            self.unread = 0;
            self.event_loop_waker.wake();
        }
        let cost = self.cost_of(records, reading.time - period.latest.time);
        if self.allowance.charge(cost, reading.time) {
            period.last_affordable = reading.clone();
        }
        period.latest = reading;
    }

    /// Reports that an unknown number of records is missing, if code was probed only after it could run, or some
    /// threads have no events.
    fn report_missed_records(&mut self) {
        if std::mem::take(&mut self.is_late) || self.events.is_partial {
            self.report(ControllerStatus::MissedEvents(now(), MissedEvents::unknown(Nanos::ZERO)));
        }
    }

    /// Takes the rate of the period so far, and says what was missed in the pause before it.
    fn account_for_pause(&self, period: &mut Period) {
        let head = Rate::between(&period.first, &period.latest, self.price);
        period.head = Some(head);
        let Some((mut pause, cpu_time)) = period.pause.take() else { return };
        let length = period.first.time - pause.began;
        let unseen = if pause.rates.is_empty() {
            MissedEvents::unknown(length)
        } else {
            pause.rates.push(head);
            rates::unseen(length, cpu_time, &pause.rates)
        };
        self.report(ControllerStatus::MissedEvents(period.latest.time, unseen));
    }
}
