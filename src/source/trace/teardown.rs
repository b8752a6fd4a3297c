//! Keeps the slow closing of a tracepoint apart from the periods in which probes are in.
//!
//! Closing the last event of a tracepoint takes the kernel up to a tenth of a second, under a lock that
//! taking a probe out needs too. A function that became hot meanwhile could not be let go in time.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use crate::sys::standdown::Hold;

static TURN: RwLock<()> = RwLock::new(());
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// No tracepoint is torn down until this is dropped, which should be soon after [`is_waiting`].
pub fn put_off() -> RwLockReadGuard<'static, ()> {
    TURN.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_waiting() -> bool {
    WAITING.load(Ordering::Relaxed) > 0
}

/// For what may hold the last event of a tracepoint.
pub fn close<T>(events: T) {
    WAITING.fetch_add(1, Ordering::Relaxed);
    let _turn = TURN.write().unwrap_or_else(PoisonError::into_inner);
    WAITING.fetch_sub(1, Ordering::Relaxed);
    drop(events);
}

pub fn close_in_background<T: Send + 'static>(events: T) {
    let hold = Hold::take();
    let _ = std::thread::Builder::new().name("close".into()).spawn(move || close((events, hold)));
}
