//! Pushes a profile of each period to Grafana Pyroscope.
//!
//! One thread encodes the profiles into a bounded queue, and another sends them. The recording only hands over a
//! clone of itself, so it never waits for the store.

mod client;
mod encoder;
mod queue;

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ureq::http::HeaderMap;

use self::client::Client;
use self::encoder::Encoder;
use self::queue::Queue;
use crate::formats::export::pyroscope::Labels;
use crate::model::{Nanos, Recording, Text};
use crate::source::now;
use crate::sys::{http, random};

/// A period is encoded this long after its end, by when its frames have their names.
const NAMING_DELAY: Nanos = Nanos::millis(1000);
/// How long the end of a recording waits for the store.
const FLUSH_TIMEOUT: Nanos = Nanos::millis(3000);

#[derive(Clone)]
pub struct PushSettings {
    pub url: String,
    pub period: Nanos,
    pub headers: HeaderMap,
    pub tags: Labels,
}

struct Period {
    recording: Arc<Recording>,
    until: Nanos,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// The periods that have been handed over, and are not in the queue yet.
    unencoded: usize,
    next_period_end: Nanos,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>, longest: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, longest).unwrap_or_else(PoisonError::into_inner).0
    }
}

#[derive(Clone)]
pub struct Pusher {
    shared: Arc<Shared>,
    periods: Sender<Period>,
    period: Nanos,
    host: String,
}

fn encode(periods: &Receiver<Period>, mut encoder: Encoder, shared: &Shared) {
    for Period { recording, until } in periods {
        let bodies = encoder.encode(&recording, until);
        let mut state = shared.lock();
        for body in bodies {
            state.queue.add(body, now());
        }
        state.unencoded -= 1;
        shared.changed.notify_all();
    }
    shared.lock().is_closed = true;
    shared.changed.notify_all();
}

fn send(client: &Client, shared: &Shared) {
    let mut state = shared.lock();
    while !state.is_closed {
        let time = now();
        let Some(request) = state.queue.take(time) else {
            let pause = if state.queue.unsent() > 0 {
                (state.queue.not_before() - time).into()
            } else {
                Duration::MAX
            };
            state = shared.wait(state, pause);
            continue;
        };
        drop(state);
        let outcome = client.send(&request.body);
        state = shared.lock();
        state.queue.conclude(request, outcome, now(), |backoff| random::jitter(backoff.into()).into());
        shared.changed.notify_all();
    }
}

fn profiles(count: u64) -> String {
    format!("{count} profile{}", if count == 1 { "" } else { "s" })
}

impl Pusher {
    pub fn start(settings: PushSettings) -> io::Result<Self> {
        let PushSettings { url, period, headers, tags } = settings;
        let shared = Arc::new(Shared::default());
        shared.lock().next_period_end = period;
        let (periods, received) = mpsc::channel();
        let host = http::host_of(&url).unwrap_or_default();
        let [for_encoder, for_sender] = [shared.clone(), shared.clone()];
        thread::Builder::new()
            .name("push-encode".into())
            .spawn(move || encode(&received, Encoder::new(tags), &for_encoder))?;
        thread::Builder::new()
            .name("push-send".into())
            .spawn(move || send(&Client::new(url, headers), &for_sender))?;
        Ok(Self { shared, periods, period, host })
    }

    fn hand_over(&self, state: &mut State, recording: Arc<Recording>, until: Nanos) {
        state.unencoded += usize::from(self.periods.send(Period { recording, until }).is_ok());
    }

    /// Call this after each interval. Returns what the user should know about the pushes.
    pub fn offer(&self, recording: &Recording) -> Vec<Text> {
        let mut state = self.shared.lock();
        let named_until = recording.duration() - NAMING_DELAY;
        if named_until >= state.next_period_end && state.unencoded == 0 {
            state.next_period_end = Nanos((named_until.0 / self.period.0 + 1) * self.period.0);
            self.hand_over(&mut state, recording.clone().into(), named_until);
        }
        let Queue { trouble, dropped, .. } = &state.queue;
        let trouble = trouble.as_ref().map(|reason| format!("cannot push to {}: {reason}", self.host));
        let dropped =
            (*dropped > 0).then(|| format!("{dropped} of the profiles for {} had to be dropped", self.host));
        dropped.into_iter().chain(trouble).map(Text::from).collect()
    }

    /// Pushes the rest of `recording`, unless the store takes too long. Returns a line on how all pushes went.
    pub fn finish(&self, recording: Arc<Recording>) -> String {
        let deadline = now() + FLUSH_TIMEOUT;
        let mut state = self.shared.lock();
        let end = recording.duration();
        self.hand_over(&mut state, recording, end);
        let is_hopeful = |queue: &Queue| queue.unsent() > 0 && queue.not_before() < deadline;
        while (state.unencoded > 0 || is_hopeful(&state.queue)) && now() < deadline {
            state = self.shared.wait(state, (deadline - now()).into());
        }
        state.is_closed = true;
        self.shared.changed.notify_all();
        let queue = &state.queue;
        let pushed = format!("pushed {} to {}", profiles(queue.accepted), self.host);
        match queue.dropped + queue.unsent() {
            0 => pushed,
            dropped => {
                let reason = queue.trouble.as_ref().map(|reason| format!(": {reason}"));
                format!("{pushed}, and dropped {dropped}{}", reason.unwrap_or_default())
            }
        }
    }
}
