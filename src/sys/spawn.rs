//! Forks a command and holds it just before its exec.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::JoinHandle;

use rustix::process::{Resource, setrlimit, setsid};

use super::users::Identity;

/// A forked child that has not run its program yet. It ends, unrun, if this is dropped or we die.
pub struct Held {
    pub pid: i32,
    gate: Option<(PipeWriter, JoinHandle<io::Result<Child>>)>,
}

/// The child leads a new session: its group can be ended as one, Ctrl-C reaches only us, and it
/// can read an inherited terminal without being stopped as a background job.
pub fn hold(mut command: Command, identity: Option<Identity>) -> io::Result<Held> {
    let (mut pid_reader, pid_writer) = io::pipe()?;
    let (gate_reader, gate_writer) = io::pipe()?;
    let gate_descriptor = gate_writer.as_raw_fd();
    let descriptors = super::limits::original_descriptors();
    let before_exec = move || {
        // SAFETY: this is the child's own copy, and nothing in the child uses it again.
        unsafe { libc::close(gate_descriptor) };
        setsid()?;
        setrlimit(Resource::Nofile, descriptors)?;
        if let Some(identity) = &identity {
            identity.assume_for_good()?;
        }
        (&pid_writer).write_all(&std::process::id().to_ne_bytes())?;
        (&gate_reader).read_exact(&mut [0])
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(before_exec) };
    // `spawn` returns only after the exec, so it waits on a thread of its own.
    let spawner = std::thread::Builder::new().name("launch".into()).spawn(move || command.spawn())?;
    let mut held = Held { pid: 0, gate: Some((gate_writer, spawner)) };
    let mut pid = [0; 4];
    if let Err(error) = pid_reader.read_exact(&mut pid) {
        return Err(held.open(false).err().unwrap_or(error));
    }
    held.pid = i32::from_ne_bytes(pid);
    Ok(held)
}

impl Held {
    /// Lets the child run its program, and fails if the exec does.
    pub fn release(mut self) -> io::Result<Child> {
        self.open(true)
    }

    fn open(&mut self, run: bool) -> io::Result<Child> {
        let (mut gate, spawner) = self.gate.take().ok_or(io::ErrorKind::NotFound)?;
        if run {
            // This fails only if the child is already dead, which its status will tell.
            let _ = gate.write_all(&[1]);
        }
        drop(gate);
        spawner.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.open(false);
    }
}
