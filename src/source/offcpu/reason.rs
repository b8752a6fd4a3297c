//! Tells what a thread waits for from its system call, or else from where it is in the kernel.

use std::path::Path;

use crate::model::WaitReason;

#[rustfmt::skip]
const CALLS: [(WaitReason, &[&str]); 6] = [
    (WaitReason::Lock, &["futex", "futex_wait", "futex_waitv", "flock", "fcntl", "semop", "semtimedop"]),
    (WaitReason::Poll, &[
        "epoll_wait", "epoll_pwait", "epoll_pwait2", "poll", "ppoll", "select", "pselect6", "io_uring_enter", "pause",
        "rt_sigsuspend", "rt_sigtimedwait",
    ]),
    (WaitReason::Sleep, &["nanosleep", "clock_nanosleep"]),
    (WaitReason::Network, &["accept", "accept4", "connect", "recvfrom", "recvmsg", "recvmmsg", "sendto", "sendmsg", "sendmmsg"]),
    (WaitReason::Child, &["wait4", "waitid", "vfork", "clone", "clone3"]),
    (WaitReason::Disk, &[
        "fsync", "fdatasync", "sync", "syncfs", "sync_file_range", "msync", "fallocate", "ftruncate", "io_getevents",
        "io_pgetevents", "io_submit", "readahead", "getdents64", "copy_file_range",
    ]),
];

/// Substrings of the kernel functions that appear as a thread's wait channel.
#[rustfmt::skip]
const CHANNELS: [(WaitReason, &[&str]); 7] = [
    (WaitReason::Lock, &["futex", "locks_", "semtimedop"]),
    (WaitReason::Poll, &["poll", "select", "sigsuspend", "sigtimedwait", "pause", "io_cqring"]),
    (WaitReason::Sleep, &["nanosleep"]),
    (WaitReason::Pipe, &["pipe", "tty", "wait_for_partner"]),
    (WaitReason::Network, &["sk_", "sock", "tcp", "inet_", "unix_", "skb_"]),
    (WaitReason::Child, &["do_wait", "kernel_clone"]),
    (WaitReason::Disk, &[
        "io_schedule", "folio", "filemap", "page_bit", "buffer", "blk", "bio_", "jbd2", "ext4", "xfs", "xlog", "btrfs", "nfs",
        "rpc_wait", "fuse", "rq_qos", "dirty_pages", "swap",
    ]),
];

/// `file` is what the call's descriptor links to, and `channel` the thread's `wchan`.
pub fn reason(call: Option<&str>, file: Option<&Path>, channel: &str) -> WaitReason {
    let by_call = CALLS.iter().find(|row| call.is_some_and(|call| row.1.contains(&call))).map(|row| row.0);
    let by_file = file.map(|file| match file.as_os_str().as_encoded_bytes() {
        link if link.starts_with(b"socket:") => WaitReason::Network,
        link if link.starts_with(b"anon_inode:") => WaitReason::Poll,
        link if link.starts_with(b"/dev/pts") || link.starts_with(b"/dev/tty") => WaitReason::Pipe,
        // A named pipe has a path like any file's.
        link if link.starts_with(b"pipe:") || channel.contains("pipe") => WaitReason::Pipe,
        _ => WaitReason::Disk,
    });
    let by_channel =
        || CHANNELS.iter().find(|row| row.1.iter().any(|part| channel.contains(part))).map(|row| row.0);
    by_call.or(by_file).or_else(by_channel).unwrap_or(WaitReason::Other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_is_told_by_its_file_and_the_rest_by_the_kernel() {
        let read = |file: &str, channel| reason(Some("read"), Some(file.as_ref()), channel);
        assert_eq!(read("socket:[7]", "wait_woken"), WaitReason::Network);
        assert_eq!(read("/var/db", "0"), WaitReason::Disk);
        assert_eq!(read("/run/fifo", "pipe_read"), WaitReason::Pipe);
        assert_eq!(reason(None, None, "folio_wait_bit_common"), WaitReason::Disk);
        assert_eq!(reason(Some("restart_syscall"), None, "hrtimer_nanosleep_restart"), WaitReason::Sleep);
        assert_eq!(reason(Some("ioctl"), None, "0"), WaitReason::Other);
    }
}
