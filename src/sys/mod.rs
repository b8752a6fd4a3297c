//! Thin wrappers around the kernel calls that no dependency offers safely, and the settings of the HTTP client.
//!
//! All of the crate's unsafe code is here. Nothing else in the crate is imported, so ids are plain
//! integers and times are [`Duration`](std::time::Duration)s.

#![allow(unsafe_code)]

pub mod byte_lock;
pub mod clock;
pub mod http;
pub mod limits;
pub mod memory;
pub mod pending_suspend;
pub mod perf;
pub mod probing;
pub mod ptrace;
pub mod pty;
pub mod random;
pub mod signals;
pub mod spawn;
pub mod suspend;
pub mod users;
pub mod wait;
pub mod waker;

use std::io;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// What the kernel said, without the `(os error 2)` that the standard library appends.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().to_lowercase()
}
