//! Gives a set-user-ID program the privileges that a pause has cost it.
//!
//! The kernel withholds them from a thread that is traced during its `execve`. The pause then finds that thread
//! before the new program's first instruction. So it is made to repeat the call, once it has been let go.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use procfs::process::Process;
use rustix::fs::getxattr;

use super::transfer::words;
use crate::sys::ptrace::{Registers, Tracee};

/// Does nothing unless the thread has just started a program without its privileges.
pub fn restore(tracee: &Tracee, registers: &Registers) -> io::Result<()> {
    if !registers.are_new() {
        return Ok(());
    }
    let folder = PathBuf::from(format!("/proc/{}", tracee.tid()));
    let program = fs::metadata(folder.join("exe"))?;
    let process = Process::new(tracee.tid()).map_err(io::Error::other)?;
    let status = process.status().map_err(io::Error::other)?;
    let has_capabilities = getxattr(folder.join("exe"), "security.capability", &mut [0; 64]).is_ok();
    let lacks_privileges = program.mode() & libc::S_ISUID != 0 && status.euid != program.uid()
        || program.mode() & libc::S_ISGID != 0 && status.egid != program.gid()
        || has_capabilities && status.capprm == 0;
    if !lacks_privileges || process.stat().map_err(io::Error::other)?.startstack != registers.sp() {
        return Ok(());
    }
    let auxiliary = process.auxv().map_err(io::Error::other)?;
    let path_address = *auxiliary.get(&libc::AT_EXECFN).ok_or(io::ErrorKind::NotFound)?;
    // The path of a script names another file than the program that runs it, and the arguments have been changed.
    let named = fs::metadata(path_in(folder, tracee, path_address)?)?;
    if (named.dev(), named.ino()) != (program.dev(), program.ino()) {
        return Ok(());
    }
    // A new stack holds the number of arguments, their addresses, a zero, and the addresses of the variables.
    let [count] = words(tracee, registers.sp()).ok_or(io::ErrorKind::InvalidData)?;
    let arguments = registers.sp() + 8;
    let variables = arguments + 8 * (count + 1);
    tracee.replace_with_call(registers, libc::SYS_execve, [path_address, arguments, variables, 0, 0, 0])
}

/// The path at `address` as the process sees it, whose folder in `/proc` is `folder`.
fn path_in(folder: PathBuf, tracee: &Tracee, address: u64) -> io::Result<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    tracee.read(address, &mut bytes)?;
    let path = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(match path.strip_prefix(b"/") {
        Some(absolute) => folder.join("root").join(OsStr::from_bytes(absolute)),
        None => folder.join("cwd").join(OsStr::from_bytes(path)),
    })
}
