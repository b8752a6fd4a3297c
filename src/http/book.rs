//! One thread's accounts: when its requests are due, and what became of them.

use super::connection::{Answer, Status};
use crate::model::{Nanos, Requests};

/// Evenly spaced times at which requests are due. It never waits for them to be sent.
#[derive(Clone, Copy)]
pub struct Schedule {
    first: Nanos,
    per_second: f64,
    claimed: u64,
}

impl Schedule {
    pub fn new(first: Nanos, per_second: f64) -> Self {
        Self { first, per_second, claimed: 0 }
    }

    fn next(&self) -> Nanos {
        self.first + Nanos((self.claimed as f64 * 1e9 / self.per_second) as u64)
    }

    fn due_by(&self, time: Nanos) -> u64 {
        ((time - self.first).seconds() * self.per_second).ceil() as u64
    }
}

#[derive(Default)]
pub struct Book {
    schedule: Option<Schedule>,
    /// How many of its requests have been reported as due.
    reported: u64,
    page: Requests,
    /// Few enough to search, and no text is made for each request.
    statuses: Vec<(Status, u64)>,
    pub in_flight: u64,
    /// When that last changed.
    changed: Nanos,
    pub open: u32,
}

impl Book {
    /// What the old schedule had due and unsent is never sent.
    pub fn reschedule(&mut self, schedule: Option<Schedule>, now: Nanos) {
        self.count_due(now);
        (self.schedule, self.reported) = (schedule, 0);
    }

    fn count_due(&mut self, now: Nanos) {
        let due = self.schedule.map_or(0, |schedule| schedule.due_by(now)).max(self.reported);
        self.page.due += due - std::mem::replace(&mut self.reported, due);
    }

    /// Takes the next request if it is due by `time`, and otherwise says when it will be.
    pub fn claim(&mut self, time: Nanos) -> Result<Nanos, Option<Nanos>> {
        let schedule = self.schedule.as_mut().ok_or(None)?;
        let due = schedule.next();
        if due > time {
            return Err(Some(due));
        }
        schedule.claimed += 1;
        Ok(due)
    }

    fn fly(&mut self, now: Nanos, change: i64) {
        self.page.flight += Nanos((now - self.changed).0.saturating_mul(self.in_flight));
        (self.changed, self.in_flight) =
            (now.max(self.changed), self.in_flight.saturating_add_signed(change));
    }

    pub fn send(&mut self, now: Nanos) {
        self.fly(now, 1);
        self.page.sent += 1;
    }

    /// The request did not reach the server, and will be sent again.
    pub fn recall(&mut self, now: Nanos) {
        self.fly(now, -1);
        self.page.sent = self.page.sent.saturating_sub(1);
    }

    /// The request ended without an answer.
    pub fn lose(&mut self, kind: &str, now: Nanos) {
        self.fly(now, -1);
        self.fail(kind);
    }

    pub fn fail(&mut self, kind: &str) {
        *self.page.errors.entry(kind.into()).or_default() += 1;
    }

    /// Without an answer, it timed out. Leaving that out would make a hung server look fast.
    pub fn end(&mut self, answer: Option<Answer>, due: Option<Nanos>, sent: Nanos, now: Nanos) {
        self.fly(now, -1);
        self.page.latency.record(now - due.map_or(sent, |due| due.min(sent)));
        if due.is_some() {
            self.page.service.record(now - sent);
        }
        let Some(Answer { status, bytes }) = answer else { return self.fail(Requests::TIMEOUT) };
        self.page.bytes += bytes;
        match self.statuses.iter_mut().find(|seen| seen.0 == status) {
            Some(seen) => seen.1 += 1,
            None => self.statuses.push((status, 1)),
        }
    }

    /// Everything since the last call.
    pub fn turn_page(&mut self, now: Nanos) -> Requests {
        self.fly(now, 0);
        self.count_due(now);
        let mut page = std::mem::take(&mut self.page);
        for (status, count) in self.statuses.drain(..) {
            page.statuses.insert(status.name().into(), count);
            page.errors.extend(status.error().map(|kind| (kind.into(), count)));
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OK: Option<Answer> = Some(Answer { status: Status::Http(200), bytes: 2 });

    /// Ten seconds at `rate` over one connection, to a server that answers at the time that `serve` gives.
    fn run(rate: f64, serve: impl Fn(Nanos) -> Nanos) -> Requests {
        let (mut book, mut now, end) = (Book::default(), Nanos::ZERO, Nanos::millis(10_000));
        book.reschedule(Some(Schedule::new(now, rate)), now);
        while now < end {
            match book.claim(now) {
                Ok(due) => {
                    book.send(now);
                    book.end(OK, Some(due), now, serve(now));
                    now = serve(now);
                }
                Err(later) => now = later.unwrap(),
            }
        }
        Requests { length: end, ..book.turn_page(end) }
    }

    fn millis(histogram: &crate::model::Histogram, percent: f64) -> f64 {
        histogram.percentile(percent).unwrap().seconds() * 1000.0
    }

    #[test]
    fn a_pause_of_a_second_in_ten_puts_p99_near_nine_tenths_of_it() {
        let pause = Nanos::millis(4000)..Nanos::millis(5000);
        let total = run(1000.0, |sent| if pause.contains(&sent) { pause.end } else { sent + Nanos(10_000) });
        assert!((890.0..=910.0).contains(&millis(&total.latency, 99.0)), "{}", millis(&total.latency, 99.0));
        assert!(millis(&total.service, 99.0) < 0.011);
        assert_eq!((total.due, total.sent, total.strain()), (10_000, 10_000, None));
    }

    #[test]
    fn at_twice_what_the_server_manages_latency_grows_and_service_time_does_not() {
        let total = run(200.0, |sent| sent + Nanos::millis(10));
        assert_eq!((total.throughput().value(), total.in_flight().value()), (Some(100.0), Some(1.0)));
        assert_eq!((millis(&total.latency, 100.0), millis(&total.service, 100.0)), (5005.0, 10.0));
        assert_eq!((total.unsent(), total.strain().map(|strain| strain.is_generator)), (1000, Some(false)));
    }

    #[test]
    fn a_request_that_leaves_early_is_timed_from_when_it_left() {
        let mut book = Book::default();
        book.send(Nanos(100));
        book.end(OK, Some(Nanos(150)), Nanos(100), Nanos(130));
        assert_eq!(book.turn_page(Nanos(200)).latency.percentile(100.0), Some(Nanos(30)));
    }
}
