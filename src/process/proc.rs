//! Reads facts about a process from /proc.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use procfs::FromRead;
use procfs::process::{Stat, Status};
use rustix::thread::{Gid, Uid};
use rustix::time::{ClockId, clock_gettime};

use crate::model::{FileId, FileOffset, Mapping, Nanos, Pid, Tid};
use crate::sys::ptrace;
use crate::sys::users::{self, Identity};

fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Converts a number of clock ticks in /proc to a time.
pub fn ticks(count: u64) -> Nanos {
    Nanos(count.saturating_mul(Nanos::SECOND.0 / procfs::ticks_per_second()))
}

/// User and system time in nanoseconds, at the resolution of clock ticks.
pub fn tick_times(stat: &Stat) -> [u64; 2] {
    [stat.utime, stat.stime].map(|count| ticks(count).0)
}

/// The CPU time of the children that a process has reaped.
pub fn reaped_cpu_time(stat: &Stat) -> Nanos {
    ticks((stat.cutime + stat.cstime).max(0).cast_unsigned())
}

pub fn own_pid() -> Pid {
    Pid(std::process::id() as i32)
}

pub fn all() -> impl Iterator<Item = Pid> {
    numbered_entries("/proc").map(Pid)
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Tid> {
    numbered_entries(&format!("/proc/{pid}/task")).map(Tid)
}

pub fn has_thread(pid: Pid, tid: Tid) -> bool {
    fs::exists(thread_file(pid, tid, "")).unwrap_or(false)
}

pub fn thread_file(pid: Pid, tid: Tid, name: &str) -> String {
    format!("/proc/{pid}/task/{tid}/{name}")
}

/// Reads a small file of /proc, which a single read usually gives whole.
/// This takes half the system calls of [`fs::read`].
pub fn read(path: &str) -> io::Result<Vec<u8>> {
    let mut file = fs::File::open(path)?;
    let mut page = [0; 4096];
    let length = file.read(&mut page)?;
    let mut bytes = page[..length].to_vec();
    if length == page.len() {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// A name may hold any bytes, and the parsers expect UTF-8.
fn parse<T: FromRead>(path: &str) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(&read(path)?).as_bytes()).map_err(io::Error::other)
}

pub fn stat(pid: Pid) -> io::Result<Stat> {
    parse(&format!("/proc/{pid}/stat"))
}

pub fn thread_stat(pid: Pid, tid: Tid) -> io::Result<Stat> {
    parse(&thread_file(pid, tid, "stat"))
}

/// The thread's state as a letter. It is fresher than that of [`thread_stat`], which has to be parsed.
pub fn thread_state(pid: Pid, tid: Tid) -> Option<char> {
    let stat = read(&thread_file(pid, tid, "stat")).ok()?;
    stat.get(memchr::memrchr(b')', &stat)? + 2).copied().map(char::from)
}

/// Whether the thread runs or is ready to.
pub fn is_running(pid: Pid, tid: Tid) -> bool {
    thread_state(pid, tid) == Some('R')
}

pub fn status(pid: Pid) -> io::Result<Status> {
    parse(&format!("/proc/{pid}/status"))
}

/// The process's user, if we are root and the process is not.
pub fn identity(status: &Status) -> Option<Identity> {
    (users::is_root() && status.fuid != 0).then(|| Identity {
        uid: Uid::from_raw(status.fuid),
        gid: Gid::from_raw(status.fgid),
        groups: status.groups.iter().map(|&group| Gid::from_raw(group as _)).collect(),
    })
}

/// The id that the process has in its own pid namespace, and a time just before it started.
pub fn namespace_pid_and_start(pid: Pid) -> Option<(Pid, SystemTime)> {
    let own_id = status(pid).ok()?.nstgid.and_then(|ids| ids.last().copied()).map_or(pid, Pid);
    let after_boot = ticks(stat(pid).ok()?.starttime).into();
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    // Files are stamped by a clock that lags a tick behind.
    Some((own_id, SystemTime::now() - uptime.saturating_sub(after_boot) - Duration::from_millis(20)))
}

/// The id that the thread has in its own pid namespace.
pub fn namespace_tid(tid: Tid) -> Tid {
    status(Pid(tid.0)).ok().and_then(|status| status.nspid?.last().copied()).map_or(tid, Tid)
}

/// Whether the thread has ended, or has begun to exit.
pub fn is_ending(stat: &Stat) -> bool {
    const PF_EXITING: u32 = 0x4;
    stat.flags & PF_EXITING != 0 || matches!(stat.state, 'Z' | 'X')
}

/// A process lives as long as any of its threads, even after its main thread has ended.
pub fn is_alive(stat: &Stat) -> bool {
    !is_ending(stat) || stat.num_threads > 1
}

pub fn is_our_descendant(pid: Pid) -> bool {
    let parent = |&child: &Pid| stat(child).ok().map(|stat| Pid(stat.ppid));
    std::iter::successors(parent(&pid), parent).any(|ancestor| ancestor == own_pid())
}

/// A thread through which the process's memory and files can be reached.
/// The main thread shows neither once it has ended.
pub fn living_thread(pid: Pid) -> Tid {
    let lives = |&tid: &Tid| thread_stat(pid, tid).is_ok_and(|stat| !is_ending(&stat));
    let first = pid.main_thread();
    if lives(&first) { first } else { threads(pid).find(lives).unwrap_or(first) }
}

/// Copies memory up to the first unmapped page, without stopping the process.
pub fn read_memory(pid: Pid, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    match ptrace::read_memory(pid.0, address, buffer) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {
            ptrace::read_memory(living_thread(pid).0, address, buffer)
        }
        result => result,
    }
}

/// Only a 32-bit program has its main stack in the lowest 4 GiB. /proc shows zero to a user who may not
/// trace the process.
pub fn is_32_bit(stat: &Stat) -> bool {
    (1..=u32::MAX.into()).contains(&stat.startstack)
}

/// Whether this is a worker thread of io_uring, which never leaves the kernel.
pub fn is_io_worker(stat: &Stat) -> bool {
    const PF_IO_WORKER: u32 = 0x10;
    stat.flags & PF_IO_WORKER != 0
}

pub fn is_kernel_thread(stat: &Stat) -> bool {
    const PF_KTHREAD: u32 = 0x20_0000;
    stat.flags & PF_KTHREAD != 0
}

/// The process's working directory, as a path from its own root.
pub fn working_folder(pid: Pid) -> Option<PathBuf> {
    let [root, folder] = ["root", "cwd"].map(|link| fs::read_link(format!("/proc/{pid}/{link}")).ok());
    Some(Path::new("/").join(folder?.strip_prefix(root?).ok()?))
}

pub fn command_line(pid: Pid) -> Vec<String> {
    let raw = fs::read(thread_file(pid, living_thread(pid), "cmdline")).unwrap_or_default();
    // A server that rewrites its title pads it with NULs or spaces.
    let text = String::from_utf8_lossy(&raw);
    text.trim_end_matches(['\0', ' ']).split_terminator('\0').map(str::to_owned).collect()
}

/// A mapping with its permissions, whether it holds code or data.
pub struct MappedRegion {
    pub mapping: Mapping,
    pub is_readable: bool,
    pub is_executable: bool,
    pub is_writable: bool,
}

/// All the mappings of `pid`, in address order.
pub fn areas(pid: Pid) -> io::Result<Vec<MappedRegion>> {
    let maps = fs::read(thread_file(pid, living_thread(pid), "maps"))?;
    Ok(maps.split(|&byte| byte == b'\n').filter_map(parse_area).collect())
}

/// The executable mappings of `pid`, in address order.
pub fn mappings(pid: Pid) -> io::Result<Vec<Mapping>> {
    Ok(areas(pid)?.into_iter().filter(|area| area.is_executable).map(|area| area.mapping).collect())
}

fn parse_area(line: &[u8]) -> Option<MappedRegion> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || std::str::from_utf8(fields.next()?).ok();
    let (start, end) = field()?.split_once('-')?;
    let permissions = field()?;
    let offset = field()?;
    let (major, minor) = field()?.split_once(':')?;
    let inode = field()?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();

    let mapping = Mapping {
        range: hex(start)?..hex(end)?,
        offset: FileOffset(hex(offset)?),
        file: FileId { major: hex(major)? as u32, minor: hex(minor)? as u32, inode: inode.parse().ok()? },
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    };
    Some(MappedRegion {
        mapping,
        is_readable: permissions.contains('r'),
        is_executable: permissions.contains('x'),
        is_writable: permissions.contains('w'),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_path_may_hold_spaces_and_any_bytes() {
        let mapping =
            parse_area(b"7f00-7f80 r-xp 00002000 fe:01 42      /a b/\xff.so (deleted)").unwrap().mapping;
        assert_eq!((mapping.range, mapping.offset), (0x7f00..0x7f80, FileOffset(0x2000)));
        assert_eq!(mapping.file, FileId { major: 0xfe, minor: 1, inode: 42 });
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/a b/\xff.so (deleted)");
        assert!(!parse_area(b"7f00-7f80 rw-p 00000000 00:00 0 ").unwrap().is_executable);
    }
}
