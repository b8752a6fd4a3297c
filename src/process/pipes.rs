//! Finds the process at the other end of a pipe, among those whose descriptors this user may see.

use procfs::process::{FDPermissions, FDTarget, Process};

use super::{proc, redact};
use crate::model::{Pid, Text};

/// No more descriptors than this are examined, which takes some tens of milliseconds.
const MAX_DESCRIPTORS: usize = 10_000;

/// The id and the name of a process that reads from the pipe `inode` if `pid` writes to it, and the other way round.
/// `pid` itself comes last, since a parent often keeps its copy of the end that it has given to a child.
pub fn other_end_of_pipe(pid: Pid, inode: u64, is_writing: bool) -> Option<(Pid, Text)> {
    let wanted = if is_writing { FDPermissions::READ } else { FDPermissions::WRITE };
    // The processes of a pipeline have ids near each other.
    let mut candidates = Vec::from_iter(proc::all());
    candidates.sort_by_key(|other| (*other == pid, other.0.abs_diff(pid.0)));
    let descriptors = candidates.into_iter().flat_map(|other| {
        let all = Process::new(other.0).and_then(|process| process.fd());
        all.into_iter().flatten().flatten().map(move |descriptor| (other, descriptor))
    });
    let (other, _) = descriptors.take(MAX_DESCRIPTORS).find(|(_, descriptor)| {
        matches!(descriptor.target, FDTarget::Pipe(found) if found == inode)
            && descriptor.mode().contains(wanted)
    })?;
    Some((other, redact::name_without_title(&proc::stat(other).ok()?.comm)))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_other_end_is_the_process_that_has_the_pipe_open_the_other_way() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let cat = Pid(child.id().cast_signed());
        let inode = rustix::fs::fstat(child.stdin.as_ref().unwrap()).unwrap().st_ino;
        let reader = other_end_of_pipe(proc::own_pid(), inode, true).map(|(pid, _)| pid);
        child.wait().unwrap();
        assert_eq!(reader, Some(cat));
    }
}
