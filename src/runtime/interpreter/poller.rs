//! The thread that reads the stacks of busy interpreters, at moments that have nothing to do with the samples.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use crate::sys::clock;
use crate::sys::random::jitter;

/// The shortest times between reads.
const USUAL_PERIOD: Duration = Duration::from_millis(4);
const EAGER_PERIOD: Duration = Duration::from_micros(600);
/// The thread sleeps at least this many times as long as it has run.
const USUAL_SLEEP_FACTOR: u32 = 80;
const EAGER_SLEEP_FACTOR: u32 = 20;
/// Beyond this many processes, they take turns.
const MAX_READS_AT_ONCE: usize = 8;

/// How soon a process should be read again.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Idle,
    Usual,
    /// Many of its samples are still in frames that no read has shown.
    Eager,
}

pub trait Subject: Send + Sync {
    /// Reads a stack.
    fn poll(&self) -> Pace;
}

/// The thread starts when it is first needed, and ends after the last clone of this is dropped.
#[derive(Clone, Default)]
pub struct Poller(Arc<OnceLock<Sender<Weak<dyn Subject>>>>);

impl Poller {
    /// Polls `subject` until that is dropped, or says that it is idle.
    pub fn add(&self, subject: Weak<dyn Subject>) {
        let sender = self.0.get_or_init(|| {
            let (sender, subjects) = mpsc::channel();
            if let Err(error) =
                thread::Builder::new().name("interpreters".into()).spawn(move || run(&subjects))
            {
                log::warn!("cannot start the thread that reads the stacks of interpreters: {error}");
            }
            sender
        });
        let _ = sender.send(subject);
    }
}

fn run(added: &Receiver<Weak<dyn Subject>>) {
    let mut subjects = VecDeque::new();
    let mut period = EAGER_PERIOD;
    let mut spent = clock::thread_cpu();
    loop {
        if subjects.is_empty() {
            let Ok(subject) = added.recv() else { return };
            subjects.push_back(subject);
        }
        subjects.extend(added.try_iter());
        thread::sleep(jitter(period));
        let mut is_eager = false;
        for _ in 0..subjects.len().min(MAX_READS_AT_ONCE) {
            let Some(subject) = subjects.pop_front() else { break };
            let pace = subject.upgrade().map_or(Pace::Idle, |subject| subject.poll());
            is_eager |= pace == Pace::Eager;
            if pace != Pace::Idle {
                subjects.push_back(subject);
            }
        }
        let before = std::mem::replace(&mut spent, clock::thread_cpu());
        period = if is_eager {
            EAGER_PERIOD.max((spent - before) * EAGER_SLEEP_FACTOR)
        } else {
            USUAL_PERIOD.max((spent - before) * USUAL_SLEEP_FACTOR)
        };
    }
}
