//! Keeps the slow closing of a tracepoint apart from the periods in which probes are in.
//!
//! Closing the last event of a tracepoint takes the kernel up to a tenth of a second, under a lock that
//! taking a probe out needs too. A function that became hot meanwhile could not be let go in time.
//! Our own probes make way for a teardown. A teardown and the bursts of other stalltops take turns.

use std::fs::{File, TryLockError};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::tracefs::Tracefs;
use crate::sys::standdown::Hold;

/// Another stalltop may have been stopped during its turn, so it is waited for only so long.
const PATIENCE: Duration = Duration::from_millis(500);
const RETRY_PERIOD: Duration = Duration::from_millis(2);

static TURN: RwLock<()> = RwLock::new(());
static WAITING: AtomicUsize = AtomicUsize::new(0);
/// It ends only after all earlier ones.
static LATEST_CLOSER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// No tracepoint is torn down until this is dropped, which should be soon after [`is_waiting`].
pub fn put_off() -> RwLockReadGuard<'static, ()> {
    TURN.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_waiting() -> bool {
    WAITING.load(Ordering::Relaxed) > 0
}

/// A lock on the root of tracefs, which is the same file for every stalltop on the machine.
pub struct MachineTurn(File);

impl MachineTurn {
    /// No other stalltop tears a tracepoint down until this is dropped.
    pub fn for_burst() -> Option<Self> {
        Self::take(File::try_lock_shared)
    }

    fn take(lock: fn(&File) -> Result<(), TryLockError>) -> Option<Self> {
        static TRACEFS: LazyLock<Option<Tracefs>> = LazyLock::new(|| Tracefs::open().ok());
        let root = TRACEFS.as_ref()?.root().ok()?;
        let began = Instant::now();
        while matches!(lock(&root), Err(TryLockError::WouldBlock)) && began.elapsed() < PATIENCE {
            thread::sleep(RETRY_PERIOD);
        }
        Some(Self(root))
    }
}

impl Drop for MachineTurn {
    /// Closing would not release it while a child that has not run its program yet has a copy.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// For what may hold the last event of a tracepoint.
pub fn close<T>(events: T) {
    WAITING.fetch_add(1, Ordering::Relaxed);
    let _turn = TURN.write().unwrap_or_else(PoisonError::into_inner);
    WAITING.fetch_sub(1, Ordering::Relaxed);
    let _machine_turn = MachineTurn::take(File::try_lock);
    drop(events);
}

pub fn close_in_background<T: Send + 'static>(events: T) {
    let hold = Hold::take();
    let mut latest = LATEST_CLOSER.lock().unwrap_or_else(PoisonError::into_inner);
    let earlier = latest.take();
    let closer = thread::Builder::new().name("close".into()).spawn(move || {
        close((events, hold));
        let _ = earlier.map(JoinHandle::join);
    });
    *latest = closer.ok();
}

/// What is still open when the process exits would be torn down out of turn.
pub fn await_background() {
    let latest = LATEST_CLOSER.lock().unwrap_or_else(PoisonError::into_inner).take();
    let _ = latest.map(JoinHandle::join);
}
