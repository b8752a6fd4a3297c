//! Starts a command, held until profiling is on, and ends it with its whole process group.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::process::{PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::{Output, process};
use crate::model::Pid;
use crate::sys::users::{self, Identity};
use crate::sys::{self, spawn};

/// How long a command gets between TERM and KILL.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// Added to our own.
    pub environment: Vec<(&'static str, OsString)>,
    /// Under sudo, stay root instead of becoming the user who ran it.
    pub as_root: bool,
    /// Collect its output for the screen, instead of letting it share our terminal.
    pub capture: bool,
    /// Replaces the usual standard input: ours, or none when the output is captured.
    pub input: Option<OwnedFd>,
}

/// A command that is forked but has not run yet, and never will if this is dropped.
pub struct Prepared {
    held: spawn::Held,
    program: OsString,
    pub output: Option<Output>,
}

/// A running command. Dropping this ends its process group.
pub struct Launched {
    child: Child,
    /// Readable once the command has ended. Absent before Linux 5.3.
    pidfd: Option<OwnedFd>,
}

fn failure(program: &OsString, error: &io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        ErrorKind::NotFound => "check the name and PATH",
        ErrorKind::PermissionDenied if Identity::behind_sudo().is_some() => {
            "check its permissions, or add --as-root"
        }
        ErrorKind::PermissionDenied => "check that it is an executable file",
        _ => "check that it runs without stalltop",
    };
    anyhow!("cannot run {}: {}; {remedy}", program.display(), sys::describe(error))
}

/// For a helper program. Its supplementary groups are dropped.
pub(super) fn act_as(command: &mut Command, identity: Option<&Identity>) {
    if let Some(identity) = identity {
        command.uid(identity.uid.as_raw()).gid(identity.gid.as_raw());
    }
}

impl Launch {
    pub fn prepare(self) -> Result<Prepared> {
        let fail = |error| failure(&self.program, &error);
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(self.environment);
        let output = self.capture.then(Output::capture).transpose().map_err(fail)?;
        if let Some((_, writer)) = &output {
            command.stdin(Stdio::null());
            command.stdout(writer.try_clone().map_err(fail)?).stderr(writer.try_clone().map_err(fail)?);
        }
        if let Some(input) = self.input {
            command.stdin(input);
        }
        let identity = Identity::behind_sudo().filter(|_| !self.as_root);
        if let Some(account) = identity.as_ref().and_then(|identity| users::account(identity.uid.as_raw())) {
            command.env("HOME", account.home).env("USER", &account.name).env("LOGNAME", &account.name);
        }
        let held = spawn::hold(command, identity).map_err(fail)?;
        Ok(Prepared { held, program: self.program, output: output.map(|(output, _)| output) })
    }
}

impl Prepared {
    pub fn pid(&self) -> Pid {
        Pid(self.held.pid)
    }

    pub fn release(self) -> Result<Launched> {
        let child = self.held.release().map_err(|error| failure(&self.program, &error))?;
        let pidfd = pidfd_open(rustix::process::Pid::from_child(&child), PidfdFlags::empty()).ok();
        Ok(Launched { child, pidfd })
    }
}

impl Launched {
    /// Its exit status, or 128 plus the signal that killed it, once it has ended.
    pub fn status(&self) -> Option<i32> {
        sys::wait::peek_status(self.child.id() as i32).ok().flatten()
    }

    pub fn end_descriptor(&self) -> Option<RawFd> {
        self.pidfd.as_ref().map(AsRawFd::as_raw_fd)
    }

    fn group_is_alive(&self) -> bool {
        let group = self.child.id() as i32;
        self.status().is_none()
            || process::all()
                .filter_map(|pid| process::stat(pid).ok())
                .any(|s| s.pgrp == group && process::is_alive(&s))
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        let group = rustix::process::Pid::from_child(&self.child);
        for signal in [Signal::TERM, Signal::KILL] {
            let _ = kill_process_group(group, signal);
            // A stopped process would sit on its TERM.
            let _ = kill_process_group(group, Signal::CONT);
            let deadline = Instant::now() + GRACE;
            while self.group_is_alive() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        // Reaped last, so that the group's id was ours throughout.
        let _ = self.child.try_wait();
    }
}
