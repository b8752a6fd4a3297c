//! Ctrl-Z, at a moment when it harms nobody: a thread that we hold would stay stopped with us.

use std::sync::{Mutex, MutexGuard, PoisonError};

static AWAKE: Mutex<()> = Mutex::new(());

/// No suspension begins until this is dropped.
pub(super) fn put_off() -> MutexGuard<'static, ()> {
    AWAKE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Does what SIGTSTP would without our handler, and returns once we are continued. Unlike SIGSTOP,
/// that does nothing where there is no shell to continue us.
pub fn now() {
    let _awake = put_off();
    // SAFETY: all zeros is a valid sigaction, and is the default action.
    let (default, mut ours): (libc::sigaction, libc::sigaction) = unsafe { std::mem::zeroed() };
    // SAFETY: each pointer is to a live sigaction or null, and the handler is put back as it was found.
    unsafe {
        libc::sigaction(libc::SIGTSTP, &default, &mut ours);
        libc::raise(libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &ours, std::ptr::null_mut());
    }
}
