//! Knows the waits that a signal ends with EINTR, and how to wait for the rest of their timeouts.

use std::io;
use std::time::Duration;

use super::transfer::{Call, SCRATCH_DEPTH, SYS_IO_PGETEVENTS, words};
use crate::model::Nanos;
use crate::source::now;
use crate::sys::ptrace::Tracee;

/// How an argument gives a timeout.
#[derive(Clone, Copy)]
enum Form {
    Milliseconds,
    /// The address of a `timespec`.
    Timespec,
}

/// An interrupted wait that has a timeout.
pub struct TimedWait {
    arguments: [u64; 6],
    /// The argument that gives the timeout.
    index: usize,
    form: Form,
    timeout: Duration,
    began: Nanos,
    /// Where a shorter `timespec` goes.
    scratch: u64,
}

impl TimedWait {
    /// `None` if the call is not one, or waits for ever.
    pub fn of(tracee: &Tracee, call: Call, began: Nanos, sp: u64) -> Option<Self> {
        let (index, form) = match call.number {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => (3, Form::Milliseconds),
            libc::SYS_epoll_pwait => (3, Form::Milliseconds),
            libc::SYS_rt_sigtimedwait => (2, Form::Timespec),
            libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => (3, Form::Timespec),
            libc::SYS_io_getevents | SYS_IO_PGETEVENTS => (4, Form::Timespec),
            _ => return None,
        };
        let timeout = match form {
            Form::Milliseconds => Duration::from_millis((call.arguments[index] as i32).try_into().ok()?),
            Form::Timespec => {
                let [seconds, nanos] = words(tracee, call.arguments[index])?;
                Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanos))?
            }
        };
        let scratch = sp.checked_sub(SCRATCH_DEPTH)? & !0xf;
        Some(Self { arguments: call.arguments, index, form, timeout, began, scratch })
    }

    /// The arguments with which the call waits for the time that is left.
    pub fn rest(&self, tracee: &Tracee) -> io::Result<[u64; 6]> {
        let left = self.timeout.saturating_sub((now() - self.began).into());
        let mut arguments = self.arguments;
        arguments[self.index] = match self.form {
            Form::Milliseconds => left.as_nanos().div_ceil(1_000_000) as u64,
            Form::Timespec => {
                tracee.write_words(self.scratch, &[left.as_secs(), left.subsec_nanos().into()])?;
                self.scratch
            }
        };
        Ok(arguments)
    }
}
