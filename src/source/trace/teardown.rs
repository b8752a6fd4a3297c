//! Keeps the slow closing of a tracepoint apart from the start of a burst.
//!
//! Closing the last event of a tracepoint takes the kernel tens of milliseconds, under a lock that closing
//! any other one needs too. A burst that began just before could not end in time.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::sys::standdown::Hold;

static TURN: Mutex<()> = Mutex::new(());

/// No tracepoint is torn down until this is dropped.
pub fn put_off() -> MutexGuard<'static, ()> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For what may hold the last event of a tracepoint.
pub fn close<T>(events: T) {
    let _turn = put_off();
    drop(events);
}

pub fn close_in_background<T: Send + 'static>(events: T) {
    let hold = Hold::take();
    let _ = std::thread::Builder::new().name("close".into()).spawn(move || close((events, hold)));
}
