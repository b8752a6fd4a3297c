//! The profiles that wait to be sent, and the count of those that were not. It is given the time, and does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::Nanos;

const MAX_BYTES: usize = 16 << 20;
/// Pyroscope refuses a profile that is an hour old.
const MAX_AGE: Nanos = Nanos::millis(55 * 60_000);
const FIRST_BACKOFF: Nanos = Nanos::SECOND;
const MAX_BACKOFF: Nanos = Nanos::millis(60_000);

pub enum Outcome {
    Accepted,
    /// The store would refuse the same request again.
    Refused(String),
    /// The store may take it later, and may have said how much later.
    Failed {
        reason: String,
        retry_after: Option<Nanos>,
    },
}

pub struct Request {
    pub body: Arc<[u8]>,
    created: Nanos,
}

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Request>,
    bytes: usize,
    /// A request has been taken, and has no outcome yet.
    is_sending: bool,
    failures_in_a_row: u32,
    not_before: Nanos,
    pub accepted: u64,
    pub dropped: u64,
    /// Why the last request was not accepted, if it was not.
    pub trouble: Option<String>,
}

impl Queue {
    /// The requests that have neither been accepted nor dropped.
    pub fn unsent(&self) -> u64 {
        self.waiting.len() as u64 + u64::from(self.is_sending)
    }

    /// The time before which nothing may be sent.
    pub fn not_before(&self) -> Nanos {
        self.not_before
    }

    pub fn add(&mut self, body: Vec<u8>, time: Nanos) {
        self.bytes += body.len();
        self.waiting.push_back(Request { body: body.into(), created: time });
        self.drop_oldest(time);
    }

    fn drop_oldest(&mut self, time: Nanos) {
        while let Some(oldest) =
            self.waiting.pop_front_if(|oldest| self.bytes > MAX_BYTES || time - oldest.created > MAX_AGE)
        {
            self.bytes -= oldest.body.len();
            self.dropped += 1;
        }
    }

    /// The request to send now, if there is one. Give it to [`Self::conclude`] afterwards.
    pub fn take(&mut self, time: Nanos) -> Option<Request> {
        self.drop_oldest(time);
        let request = self.waiting.pop_front_if(|_| time >= self.not_before)?;
        self.bytes -= request.body.len();
        self.is_sending = true;
        Some(request)
    }

    /// `jitter` varies a back-off, so that a fleet does not come back all at once.
    pub fn conclude(
        &mut self,
        request: Request,
        outcome: Outcome,
        time: Nanos,
        jitter: impl FnOnce(Nanos) -> Nanos,
    ) {
        self.is_sending = false;
        let failures = std::mem::take(&mut self.failures_in_a_row);
        match outcome {
            Outcome::Accepted => {
                self.accepted += 1;
                self.trouble = None;
            }
            Outcome::Refused(reason) => {
                self.dropped += 1;
                self.trouble = Some(reason);
            }
            Outcome::Failed { reason, retry_after } => {
                let backoff = jitter(Nanos(FIRST_BACKOFF.0 << failures.min(16)).min(MAX_BACKOFF));
                self.not_before = time + backoff.max(retry_after.unwrap_or_default().min(MAX_AGE));
                self.failures_in_a_row = failures.saturating_add(1);
                self.trouble = Some(reason);
                self.bytes += request.body.len();
                self.waiting.push_front(request);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Nanos {
        Nanos::millis(count * 1000)
    }

    /// Tries to send at each second up to `end`, and returns the seconds at which it has.
    fn attempts(queue: &mut Queue, end: u64, outcome: impl Fn(u64) -> Outcome) -> Vec<u64> {
        let attempt = |&second: &u64| {
            let Some(request) = queue.take(seconds(second)) else { return false };
            queue.conclude(request, outcome(second), seconds(second), |backoff| backoff);
            true
        };
        (0..end).filter(attempt).collect()
    }

    fn failed(retry_after: Option<Nanos>) -> Outcome {
        Outcome::Failed { reason: "it is down".into(), retry_after }
    }

    fn holding(count: usize, bytes: usize) -> Queue {
        let mut queue = Queue::default();
        for number in 0..count {
            queue.add(vec![number as u8; bytes], Nanos::ZERO);
        }
        queue
    }

    #[test]
    fn failures_are_retried_at_doubling_pauses_of_up_to_a_minute() {
        let mut queue = holding(2, 1);
        let outcome = |second| if second < 150 { failed(None) } else { Outcome::Accepted };
        assert_eq!(attempts(&mut queue, 300, outcome), [0, 1, 3, 7, 15, 31, 63, 123, 183, 184]);
        assert_eq!((queue.accepted, queue.dropped, queue.unsent(), queue.trouble), (2, 0, 0, None));
    }

    #[test]
    fn nothing_is_sent_before_the_time_that_the_store_has_named() {
        let outcome = |second| if second == 0 { failed(Some(seconds(90))) } else { Outcome::Accepted };
        assert_eq!(attempts(&mut holding(2, 1), 100, outcome), [0, 90, 91]);
    }

    #[test]
    fn what_is_refused_too_old_or_too_much_is_dropped_and_counted() {
        let mut refused = holding(2, 1);
        assert_eq!(attempts(&mut refused, 9, |_| Outcome::Refused("no".into())), [0, 1]);
        assert_eq!((refused.dropped, refused.unsent()), (2, 0));

        let mut old = holding(3, 1);
        assert!(attempts(&mut old, 4000, |_| failed(None)).iter().all(|&second| second <= 55 * 60));
        assert_eq!((old.dropped, old.unsent()), (3, 0));

        let mut full = holding(20, 1 << 20);
        assert_eq!((full.dropped, full.unsent()), (4, 16));
        assert_eq!(full.take(Nanos::ZERO).map(|request| request.body[0]), Some(4));
    }
}
