//! One thread of the generator: its connections, and a task for each request that may be in flight.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Mutex as Queue, Notify, Semaphore, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::alarm::Alarm;
use super::book::Book;
use super::connection::{Connection, Fault, Sender, connect};
use super::opening::Route;
use super::plan::Pace;
use super::{Plan, now};
use crate::model::Nanos;

const RECONNECT_DELAY: Duration = Duration::from_millis(50);
/// More at once would overflow a server's backlog, and each dropped SYN costs a second.
const HANDSHAKES: usize = 64;
/// A request may leave this long before it is due, so that the time a timer takes to wake its
/// thread is not counted as latency.
const LEAD: Nanos = Nanos(200_000);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Worker {
    plan: Arc<Plan>,
    routes: Vec<Route>,
    book: Arc<Mutex<Book>>,
    pace: Cell<Pace>,
    /// Free lanes line up here for the next request that falls due.
    turn: Queue<Alarm>,
    pace_changed: Notify,
    handshakes: Semaphore,
}

/// A place for one connection, which is filled again whenever that closes.
struct Link {
    /// Among those of all threads.
    number: u32,
    /// The HTTP/2 connection that its lanes share, and how many there have been.
    shared: Queue<Option<Sender>>,
    generation: Cell<u64>,
}

impl Worker {
    pub fn new(plan: Arc<Plan>, routes: Vec<Route>, book: Arc<Mutex<Book>>) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            pace: Cell::new(plan.pace),
            plan,
            routes,
            book,
            turn: Queue::new(Alarm::new()?),
            pace_changed: Notify::new(),
            handshakes: Semaphore::new(HANDSHAKES),
        }))
    }

    /// Keeps its share of the connections going, until there are to be none and the last request has ended.
    pub async fn run(self: Rc<Self>, thread: u32, mut pace: watch::Receiver<Pace>) {
        let mut links: Vec<(std::rc::Weak<Link>, Vec<JoinHandle<()>>)> = Vec::new();
        loop {
            self.pace.set(*pace.borrow_and_update());
            self.pace_changed.notify_waiters();
            let numbers = (thread..self.pace.get().connections).step_by(self.plan.threads as usize);
            for (at, number) in numbers.enumerate() {
                links.resize_with(links.len().max(at + 1), Default::default);
                // Lanes that were dismissed may not have noticed yet, and then just carry on.
                let (known, lanes) = &mut links[at];
                let fresh = || Rc::new(Link { number, shared: Queue::default(), generation: Cell::new(0) });
                let link = known.upgrade().unwrap_or_else(fresh);
                *known = Rc::downgrade(&link);
                lanes.retain(|lane| !lane.is_finished());
                lanes.resize_with(self.plan.streams.unwrap_or(1) as usize, || {
                    spawn_local(self.clone().lane(link.clone()))
                });
            }
            if self.pace.get().connections == 0 || pace.changed().await.is_err() {
                break;
            }
        }
        while lock(&self.book).in_flight > 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn wants(&self, link: &Link) -> bool {
        link.number < self.pace.get().connections
    }

    fn route(&self, link: &Link) -> &Route {
        &self.routes[link.number as usize % self.routes.len()]
    }

    /// Waits for the next request to fall due, and returns when that was. `None` if the link is dismissed first.
    async fn claim(&self, link: &Link) -> Option<Nanos> {
        let mut alarm = self.turn.lock().await;
        while self.wants(link) {
            let claim = lock(&self.book).claim(now() + LEAD);
            match claim {
                Ok(due) => return Some(due),
                Err(due) => tokio::select! {
                    () = alarm.until(due.unwrap_or_default() - LEAD), if due.is_some() => {}
                    () = self.pace_changed.notified() => {}
                },
            }
        }
        None
    }

    /// A connection newer than that of the generation `stale`, and its own generation.
    async fn open(&self, link: &Link, stale: u64) -> Option<(Sender, u64)> {
        let mut shared = link.shared.lock().await;
        if let Some(sender) =
            shared.as_ref().filter(|_| link.generation.get() > stale).and_then(Sender::share)
        {
            return Some((sender, link.generation.get()));
        }
        *shared = None;
        let permit = self.handshakes.acquire().await.ok().filter(|_| self.wants(link))?;
        let connected = timeout(self.plan.timeout, Box::pin(connect(&self.plan, &self.route(link).0))).await;
        drop(permit);
        match connected.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())) {
            Ok(Connection { sender, driver, .. }) => {
                let book = self.book.clone();
                spawn_local(async move {
                    lock(&book).open += 1;
                    driver.await;
                    lock(&book).open -= 1;
                });
                *shared = sender.share();
                link.generation.set(link.generation.get() + 1);
                Some((sender, link.generation.get()))
            }
            Err(error) => {
                lock(&self.book).fail(match error.kind() {
                    ErrorKind::TimedOut => "connect timeout",
                    ErrorKind::InvalidData => "TLS",
                    ErrorKind::AddrNotAvailable => "no free port",
                    _ if error.raw_os_error() == Some(libc::EMFILE) => "no free descriptor",
                    _ => "connect",
                });
                sleep(RECONNECT_DELAY).await;
                None
            }
        }
    }

    /// Sends one request after another.
    async fn lane(self: Rc<Self>, link: Rc<Link>) {
        let templates = &self.route(&link).1;
        let mut round = link.number as usize / self.routes.len();
        let (mut sender, mut generation, mut due, mut was_declined) = (None, 0, None, false);
        let mut was_answered = false;
        // Moving one timer on is far cheaper than making one for each request.
        let mut deadline = pin!(sleep(self.plan.timeout));
        while self.wants(&link) {
            let Some(current) = &mut sender else {
                if let Some(opened) = self.open(&link, generation).await {
                    (sender, generation) = (Some(opened.0), opened.1);
                }
                continue;
            };
            if due.is_none() && self.pace.get().rate.is_some() {
                due = self.claim(&link).await;
                continue;
            }
            deadline.as_mut().reset(Instant::now() + self.plan.timeout);
            let sent = now();
            lock(&self.book).send(sent);
            let result = tokio::select! {
                biased;
                result = current.exchange(&templates[round % templates.len()], |_| ()) => result.map(Some),
                () = &mut deadline => Ok(None),
            };
            // A server may close a connection between requests, but not each one before its first.
            if result.is_err_and(|fault| fault == Fault::Declined) && !was_declined {
                lock(&self.book).recall(now());
                (sender, was_declined) = (None, true);
                continue;
            }
            match result {
                Ok(answer) => {
                    lock(&self.book).end(answer, due, sent, now());
                    was_answered = true;
                    // In HTTP/1.1, closing is the only way to give up on a request.
                    sender.take_if(|_| answer.is_none() && self.plan.streams.is_none());
                }
                Err(fault) => {
                    lock(&self.book).lose(fault.kind(), now());
                    sender.take_if(|_| fault != Fault::Reset);
                    // A server that drops every connection is not hammered.
                    if !std::mem::take(&mut was_answered) && sender.is_none() {
                        sleep(RECONNECT_DELAY).await;
                    }
                }
            }
            (round, due, was_declined) = (round + 1, None, false);
        }
    }
}
