//! Reports the load generator's requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::loadgen::{Load, LoadPhase};
use crate::model::{Nanos, Observation};
use crate::process::backends;
use crate::source::{Context, Ending, Message, Source, now};

/// How long a launched server may take to listen before the user is told.
const SERVER_TIMEOUT: Nanos = Nanos::millis(5000);
/// How often the target's own connections are examined. The shortest window then has one such check.
const BACKEND_CHECK_PERIOD: Nanos = Nanos::millis(1900);
/// A check reads the kernel's whole table of connections. After this many that found none, they are this many times rarer.
const EMPTY_CHECKS: u64 = 3;
const EMPTY_CHECK_BACKOFF: u64 = 4;
/// Requests that are quicker than this wait for nothing worth finding.
const SLOW_REQUEST: Nanos = Nanos::millis(1);
/// The kernel times a connection's idleness in ticks, and the check itself takes time.
const IDLE_MARGIN: Nanos = Nanos::millis(50);
/// How long the requests in flight are waited for, unless the recording has reached its deadline.
const LAST_ANSWERS_TIMEOUT: Nanos = Nanos::millis(250);

pub struct LoadSource {
    load: Arc<Load>,
    start: Nanos,
    next_backend_check: Nanos,
    empty_checks: u64,
    /// The user has asked for the end of the recording.
    is_interrupted: Arc<AtomicBool>,
}

impl LoadSource {
    pub fn new(load: Arc<Load>, start: Nanos, is_interrupted: Arc<AtomicBool>) -> Self {
        Self { load, start, next_backend_check: start, empty_checks: 0, is_interrupted }
    }
}

impl Source for LoadSource {
    fn poll(&mut self, context: &mut Context) {
        let time = context.time;
        // The requests that are still in flight are the slowest, and must not be missing from the tail.
        match context.ending {
            None | Some(Ending::Abandoned) => {}
            Some(Ending::Deadline) => self.load.finish(|| self.is_interrupted.load(Ordering::Relaxed)),
            Some(Ending::TargetEnded | Ending::Stopped) => {
                self.load.finish(|| now() - time > LAST_ANSWERS_TIMEOUT)
            }
        }
        let mut requests = self.load.take();
        if time >= self.next_backend_check
            && requests.is_held_back()
            && requests.service_time().percentile(50.0) > Some(SLOW_REQUEST)
        {
            // A connection that has carried nothing for longer than any request took is not what they wait for.
            let longest = requests.service_time().percentile(100.0).unwrap_or_default();
            requests.backends = backends(&context.table.processes(), longest + IDLE_MARGIN);
            self.empty_checks = if requests.backends.is_empty() { self.empty_checks + 1 } else { 0 };
            let periods = if self.empty_checks >= EMPTY_CHECKS { EMPTY_CHECK_BACKOFF } else { 1 };
            self.next_backend_check = time + Nanos(BACKEND_CHECK_PERIOD.0 * periods);
        }
        context.report(Observation::Requests(requests.into()));
        match self.load.phase() {
            LoadPhase::Failed(why) => context.notice(why),
            LoadPhase::Waiting(Some(why))
                if context.ending.is_some() || time - self.start > SERVER_TIMEOUT =>
            {
                context.notice(format!("the load had to wait for its server: {why}"));
            }
            LoadPhase::Waiting(_) | LoadPhase::Running => {}
        }
    }

    fn handle(&mut self, message: &Message, _: &mut Context) {
        if let Message::ChangeLoad(adjustment) = *message {
            self.load.adjust(adjustment);
        }
    }
}
