//! Stops a thread, reads and changes its registers, and steps it from one system call to the next.

mod holds;
mod registers;

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use libc::{c_int, c_void};

use self::holds::CountedTracee;
pub use self::holds::await_release;
pub(super) use self::holds::release_all;
pub use self::registers::Registers;
use super::check;
use super::wait::{Change, wait};

/// With these options, a thread that exits while it is traced stops once more, so that it can be detached first.
const OPTIONS: c_int = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXIT;
/// These options wait for any tracee of the calling thread, and for none of another thread.
const OWN_TRACEES: c_int = libc::WEXITED | libc::WSTOPPED | libc::__WALL | libc::__WNOTHREAD;
const SYSTEM_CALL_TRAP: c_int = libc::SIGTRAP | 0x80;

/// A request whose arguments are plain numbers.
fn request(request: libc::c_uint, tid: i32, data: c_int) -> io::Result<()> {
    let data = data as usize as *mut c_void;
    // SAFETY: no request that comes here treats `data` as a pointer.
    check(unsafe { libc::ptrace(request as _, tid, null_mut::<c_void>(), data) }).map(drop)
}

/// Whether the `ptrace` system call exists and passes any seccomp filter.
pub fn is_callable() -> bool {
    // We are not our own tracee, so a kernel that sees the request finds no such process.
    request(libc::PTRACE_CONT as _, std::process::id() as i32, 0)
        .is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

/// Copies another process's memory up to the first unmapped page, without stopping it. That takes the same
/// permission as tracing it.
pub fn read_memory(tid: i32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: buffer.len() };
    // SAFETY: `local` describes `buffer`; `remote` is checked by the kernel in the other process.
    check(unsafe { libc::process_vm_readv(tid, &local, 1, &remote, 1, 0) }).map(|length| length as usize)
}

/// Works as [`read_memory`] does for several addresses, in their order and in one system call.
pub fn read_memory_parts(tid: i32, parts: &mut [(u64, &mut [u8])]) -> io::Result<usize> {
    let mut local = Vec::new();
    let mut remote = Vec::new();
    for (address, buffer) in parts {
        local.push(libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() });
        remote.push(libc::iovec { iov_base: *address as *mut c_void, iov_len: buffer.len() });
    }
    let count = local.len() as libc::c_ulong;
    // SAFETY: `local` describes the buffers of `parts`; `remote` is checked by the kernel in the other process.
    check(unsafe { libc::process_vm_readv(tid, local.as_ptr(), count, remote.as_ptr(), count, 0) })
        .map(|length| length as usize)
}

/// Whether the calling thread still traces something, such as a process that was killed while it was stopped.
pub fn has_tracee() -> bool {
    wait(libc::P_ALL, 0, OWN_TRACEES | libc::WNOHANG | libc::WNOWAIT).is_ok()
}

/// Why a traced thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// We asked for the stop, with `PTRACE_INTERRUPT`.
    Pause,
    /// This signal is about to be delivered.
    Signal(i32),
    /// The whole process is in a group-stop, as after SIGSTOP.
    Job,
    /// The thread is entering or leaving a system call.
    Call,
    Exit,
}

/// A thread that the calling thread traces.
/// Dropping this detaches it, and passes on any signal that it was about to get.
pub struct Tracee {
    pid: i32,
    tid: i32,
    stop: Stop,
    is_abandoned: bool,
    _counted: CountedTracee,
}

impl Tracee {
    /// Starts to trace a thread, which runs on. Until [`Self::clear_exit_kill`], the kernel kills its process
    /// if the calling thread dies. The calling thread must have no children of its own.
    pub fn seize(pid: i32, tid: i32) -> io::Result<Self> {
        Self::seize_with(pid, tid, OPTIONS | libc::PTRACE_O_EXITKILL)
    }

    /// Like [`Self::seize`], but the tracer's death does the thread no harm until [`Self::set_exit_kill`].
    pub fn seize_without_exit_kill(pid: i32, tid: i32) -> io::Result<Self> {
        Self::seize_with(pid, tid, OPTIONS)
    }

    fn seize_with(pid: i32, tid: i32, options: c_int) -> io::Result<Self> {
        let _counted = CountedTracee::begin();
        request(libc::PTRACE_SEIZE as _, tid, options)?;
        Ok(Self { pid, tid, stop: Stop::Pause, is_abandoned: false, _counted })
    }

    /// From now on the kernel kills the stopped thread's process if its tracer dies.
    pub fn set_exit_kill(&self) -> io::Result<()> {
        request(libc::PTRACE_SETOPTIONS as _, self.tid, OPTIONS | libc::PTRACE_O_EXITKILL)
    }

    /// Leaves the thread to be detached when the calling thread exits, which needs no stop. It must not have
    /// `PTRACE_O_EXITKILL` set.
    pub fn abandon(mut self) {
        self.is_abandoned = true;
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn has_stopped(&self) -> bool {
        !matches!(wait(libc::P_ALL, 0, OWN_TRACEES | libc::WNOHANG | libc::WNOWAIT), Ok(None))
    }

    /// Whether a signal is queued for the stopped thread's process as a whole.
    pub fn has_shared_signal(&self) -> bool {
        /// `struct ptrace_peeksiginfo_args`, which musl lacks.
        #[repr(C)]
        struct Range {
            offset: u64,
            flags: u32,
            count: i32,
        }
        const PTRACE_PEEKSIGINFO_SHARED: u32 = 1;
        let range = Range { offset: 0, flags: PTRACE_PEEKSIGINFO_SHARED, count: 1 };
        let mut first = MaybeUninit::<libc::siginfo_t>::uninit();
        // SAFETY: the kernel reads `range`, and writes at most the one siginfo_t that it asks for.
        unsafe {
            libc::ptrace(libc::PTRACE_PEEKSIGINFO as _, self.tid, &raw const range, first.as_mut_ptr()) > 0
        }
    }

    /// From now on the thread outlives its tracer.
    pub fn clear_exit_kill(&self) -> io::Result<()> {
        request(libc::PTRACE_SETOPTIONS as _, self.tid, OPTIONS)
    }

    pub fn tid(&self) -> i32 {
        self.tid
    }

    pub fn stop(&self) -> Stop {
        self.stop
    }

    /// Asks for a stop. To a system call that is under way, that looks like a signal.
    pub fn interrupt(&self) {
        // This fails only for a thread that is dying, which the next wait reports.
        let _ = request(libc::PTRACE_INTERRUPT as _, self.tid, 0);
    }

    /// Waits for the next stop, and fails if the thread has ended instead.
    pub fn wait(&mut self) -> io::Result<Stop> {
        // Any id will do, since an exec changes a thread's. The stop is not reaped, because its
        // signal would then be lost if we died before passing it on.
        match wait(libc::P_ALL, 0, OWN_TRACEES | libc::WNOWAIT)? {
            Some((tid, Change::Trapped(status))) => {
                self.tid = tid;
                self.stop = match (status >> 8, status & 0xff) {
                    (0, SYSTEM_CALL_TRAP) => Stop::Call,
                    (0, signal) => Stop::Signal(signal),
                    (libc::PTRACE_EVENT_EXIT, _) => Stop::Exit,
                    (_, libc::SIGTRAP) => Stop::Pause,
                    _ => Stop::Job,
                };
                Ok(self.stop)
            }
            // A process's exit status is left for its parent, which may be another thread of ours.
            Some((tid, _)) if tid != self.pid => {
                wait(libc::P_PID, tid, OWN_TRACEES)?;
                Err(io::Error::from_raw_os_error(libc::ESRCH))
            }
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    /// Runs the thread to its next stop, at the latest at the next entry or exit of a system call. A signal that it
    /// had stopped for is discarded.
    pub fn step(&mut self) -> io::Result<Stop> {
        request(libc::PTRACE_SYSCALL as _, self.tid, 0)?;
        self.wait()
    }

    /// The signal that the thread has stopped for will not be delivered.
    pub fn discard_signal(&mut self) {
        self.stop = Stop::Pause;
    }

    /// Copies memory until `buffer` is full or a page cannot be read, and returns the length.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
        read_memory(self.tid, address, buffer)
    }

    /// Unlike `process_vm_writev`, this makes a stack grow where it has to.
    pub fn write_words(&self, address: u64, words: &[u64]) -> io::Result<()> {
        for (address, &word) in (address..).step_by(8).zip(words) {
            let address = address as *mut c_void;
            let word = word as *mut c_void;
            // SAFETY: the address is one in the other process, and the word is only a value.
            check(unsafe { libc::ptrace(libc::PTRACE_POKEDATA as _, self.tid, address, word) })?;
        }
        Ok(())
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        while !self.is_abandoned {
            let signal = if let Stop::Signal(signal) = self.stop { signal } else { 0 };
            // A thread that was killed meanwhile cannot be detached until it has stopped again.
            if request(libc::PTRACE_DETACH as _, self.tid, signal).is_ok() || self.wait().is_err() {
                return;
            }
        }
    }
}
