//! Looks at a child's or tracee's change of state.

use std::io;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Exited(i32),
    Killed(i32),
    /// In a ptrace stop: the signal, with the ptrace event above its low byte.
    Trapped(i32),
}

/// `waitid`, retried when interrupted. `None` means that `WNOHANG` found nothing.
pub(super) fn wait(kind: libc::idtype_t, id: i32, options: i32) -> io::Result<Option<(i32, Change)>> {
    // SAFETY: siginfo_t is plain data, for which all zeros is a valid value.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: `info` is a live siginfo_t.
    while let Err(error) = super::check(unsafe { libc::waitid(kind, id as libc::id_t, &mut info, options) }) {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    // SAFETY: waitid fills in the SIGCHLD fields, or leaves them zero.
    let (pid, status) = unsafe { (info.si_pid(), info.si_status()) };
    let change = match info.si_code {
        libc::CLD_EXITED => Change::Exited(status),
        libc::CLD_KILLED | libc::CLD_DUMPED => Change::Killed(status),
        _ => Change::Trapped(status),
    };
    Ok((pid != 0).then_some((pid, change)))
}

/// The shell-style status of child `pid` if it has ended. The child is not reaped, so its id and
/// its process group's id cannot pass to another process meanwhile.
pub fn peek_status(pid: i32) -> io::Result<Option<i32>> {
    Ok(match wait(libc::P_PID, pid, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT)? {
        Some((_, Change::Exited(code))) => Some(code),
        Some((_, Change::Killed(signal))) => Some(128 + signal),
        // The sampler's stops are reported to every thread of ours, asked for or not.
        Some((_, Change::Trapped(_))) | None => None,
    })
}

/// The CPU time of child `pid` and of the children that it waited for, if it has ended. It is not reaped.
pub fn peek_cpu_time(pid: i32) -> Option<Duration> {
    // SAFETY: both are plain data, for which all zeros is a valid value.
    let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { std::mem::zeroed() };
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: the system call, unlike its wrapper, takes a fifth argument; both pointers are live.
    let result =
        unsafe { libc::syscall(libc::SYS_waitid, libc::P_PID, pid, &raw mut info, options, &raw mut usage) };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let has_ended =
        result == 0 && matches!(info.si_code, libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED);
    has_ended.then(|| time(usage.ru_utime) + time(usage.ru_stime))
}
