//! Counts the threads that this process traces, so that it is not suspended with one of them in its hands.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A call that is being completed may block for any time, and Ctrl-Z cannot wait for that.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Holds {
    count: usize,
    is_closed: bool,
}

static HOLDS: Mutex<Holds> = Mutex::new(Holds { count: 0, is_closed: false });
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, Holds> {
    HOLDS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Hold(());

impl Hold {
    pub fn begin() -> Self {
        let holds = CHANGED.wait_while(lock(), |holds| holds.is_closed);
        holds.unwrap_or_else(PoisonError::into_inner).count += 1;
        Self(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock().count -= 1;
        CHANGED.notify_all();
    }
}

/// Waits, for any time, until no thread is traced.
pub fn await_release() {
    drop(CHANGED.wait_while(lock(), |holds| holds.count > 0));
}

/// Waits until no thread is traced. None is traced again until the result is dropped.
pub fn release_all() -> MutexGuard<'static, Holds> {
    let mut holds = lock();
    holds.is_closed = true;
    let waited = CHANGED.wait_timeout_while(holds, RELEASE_TIMEOUT, |holds| holds.count > 0);
    let (mut holds, _) = waited.unwrap_or_else(PoisonError::into_inner);
    holds.is_closed = false;
    CHANGED.notify_all();
    holds
}
