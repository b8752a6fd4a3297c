//! Stops a thread for as long as it takes to copy its registers and stack.

use std::io;
use std::ptr::null_mut;
use std::sync::MutexGuard;

use libc::{c_void, user_regs_struct};

use super::check;
use super::wait::{Change, wait};

/// A request whose arguments are plain numbers.
fn request(request: libc::c_uint, tid: i32, data: usize) -> io::Result<()> {
    // SAFETY: only SEIZE, INTERRUPT, CONT and DETACH come here, and none treats `data` as a pointer.
    check(unsafe { libc::ptrace(request as _, tid, null_mut::<c_void>(), data as *mut c_void) }).map(drop)
}

fn transfer_registers(request: libc::c_uint, tid: i32, registers: &mut user_regs_struct) -> io::Result<()> {
    let mut buffer = libc::iovec {
        iov_base: std::ptr::from_mut(registers).cast(),
        iov_len: size_of::<user_regs_struct>(),
    };
    // SAFETY: the kernel reads or writes at most `iov_len` bytes of `registers`, which is plain data.
    check(unsafe { libc::ptrace(request as _, tid, libc::NT_PRSTATUS as usize, &raw mut buffer) })?;
    if buffer.iov_len == size_of::<user_regs_struct>() {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::Unsupported, "not a 64-bit process"))
    }
}

/// Whether the system call exists and passes any seccomp filter.
pub fn is_callable() -> bool {
    // We are not our own tracee, so a kernel that sees the request finds no such process.
    request(libc::PTRACE_CONT as _, std::process::id() as i32, 0)
        .is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

/// A thread in a ptrace stop. Dropping this lets it go on, untraced, and so does our death.
pub struct Stopped {
    tid: i32,
    /// A signal that was on its way to the thread, which it must still get.
    signal: i32,
    is_our_child: bool,
    _awake: MutexGuard<'static, ()>,
}

/// The state of a stopped thread.
pub struct Snapshot {
    /// In the order of their DWARF numbers, the program counter last.
    pub registers: Vec<u64>,
    /// It was on its way out of a system call.
    pub in_system_call: bool,
}

/// Copies another process's memory up to the first hole, without stopping it. That takes the same
/// permission as tracing it.
pub fn read_memory(tid: i32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: buffer.len() };
    // SAFETY: `local` describes `buffer`; `remote` is checked by the kernel in the other process.
    check(unsafe { libc::process_vm_readv(tid, &local, 1, &remote, 1, 0) }).map(|length| length as usize)
}

impl Stopped {
    /// `None` if the thread ended instead. The calling thread must have no children of its own.
    /// `is_our_child` keeps the exit status in place for whoever launched the process.
    pub fn seize(tid: i32, is_our_child: bool) -> io::Result<Option<Self>> {
        let _awake = super::suspend::put_off();
        request(libc::PTRACE_SEIZE as _, tid, 0)?;
        // This fails only for a thread that is dying, which the wait below reports.
        let _ = request(libc::PTRACE_INTERRUPT as _, tid, 0);
        // Wait for any tracee, since an exec changes a thread's id. Only peek: a signal whose stop
        // has been reaped is lost if we die before passing it on.
        let options = libc::WEXITED | libc::WSTOPPED | libc::__WALL | libc::__WNOTHREAD;
        match wait(libc::P_ALL, 0, options | libc::WNOWAIT)? {
            Some((tid, Change::Trapped(status))) => Ok(Some(Self {
                tid,
                signal: if status >> 8 == 0 { status } else { 0 },
                is_our_child,
                _awake,
            })),
            Some((tid, _)) if !is_our_child => wait(libc::P_PID, tid, options).map(|_| None),
            _ => Ok(None),
        }
    }

    /// Also repairs a system call that the stop interrupted, where the architecture allows it.
    #[cfg(target_arch = "x86_64")]
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        /// Restarts the call unless a signal handler runs, in which case it becomes EINTR again.
        const ERESTARTNOHAND: i64 = 514;
        let mut r = self.registers()?;
        let call = r.orig_rax as i64;
        // Calls such as epoll_wait fail with EINTR after any stop. `close` must not run twice.
        if call >= 0 && call != libc::SYS_close && r.rax as i64 == -i64::from(libc::EINTR) {
            r.rax = -ERESTARTNOHAND as u64;
            transfer_registers(libc::PTRACE_SETREGSET as _, self.tid, &mut r)?;
        }
        let registers = vec![
            r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13,
            r.r14, r.r15, r.rip,
        ];
        Ok(Snapshot { registers, in_system_call: call >= 0 })
    }

    /// The kernel has overwritten a system call's first argument by now, so one that failed with
    /// EINTR cannot be restarted here.
    #[cfg(target_arch = "aarch64")]
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
        let r = self.registers()?;
        let mut previous = [0; 4];
        let in_system_call = self.read(r.pc.wrapping_sub(4), &mut previous).is_ok() && previous == SVC;
        Ok(Snapshot { registers: r.regs.into_iter().chain([r.sp, r.pc]).collect(), in_system_call })
    }

    fn registers(&self) -> io::Result<user_regs_struct> {
        // SAFETY: the struct is integers only, for which all zeros is a valid value.
        let mut registers = unsafe { std::mem::zeroed() };
        transfer_registers(libc::PTRACE_GETREGSET as _, self.tid, &mut registers)?;
        Ok(registers)
    }

    /// Copies memory until `buffer` is full or a page cannot be read, and returns the length.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
        read_memory(self.tid, address, buffer)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // A thread that was killed meanwhile stays a zombie until its tracer has collected it.
        if request(libc::PTRACE_DETACH as _, self.tid, self.signal as usize).is_err() && !self.is_our_child {
            let _ = wait(libc::P_PID, self.tid, libc::WEXITED | libc::__WALL);
        }
    }
}
