//! Starts a command, held until profiling is on, and ends it with its whole process group.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::process::{PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::metrics::Pattern;
use super::{Output, process};
use crate::model::{Nanos, Pid};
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
    /// The user's, which win over those.
    pub variables: Vec<(String, String)>,
    /// Where it starts, instead of where we are.
    pub folder: Option<PathBuf>,
    /// Under sudo, stay root instead of becoming the user who ran it.
    pub as_root: bool,
    /// Collect its output for the screen, instead of letting it share our terminal.
    pub capture: bool,
    /// Gets its output, whether or not that is collected too.
    pub log: Option<File>,
    /// To look for in its output. If that is not collected, it is then read on its way to ours.
    pub metrics: Option<Vec<Pattern>>,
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
        command.args(&self.arguments).envs(self.environment).envs(self.variables);
        self.folder.iter().for_each(|folder| _ = command.current_dir(folder));
        let (mut output, metrics) = (None::<Output>, self.metrics.as_deref().unwrap_or_default());
        let mut capture = |copy| output.get_or_insert_default().capture(metrics, copy);
        let writer =
            if self.capture { Some(capture(self.log).map_err(fail)?) } else { self.log.map(OwnedFd::from) };
        if writer.is_none() && self.metrics.is_some() {
            let mut relay = |ours: BorrowedFd| capture(Some(ours.try_clone_to_owned()?.into()));
            command.stdout(relay(io::stdout().as_fd()).map_err(fail)?);
            command.stderr(relay(io::stderr().as_fd()).map_err(fail)?);
        }
        if let Some(writer) = writer {
            command.stdin(Stdio::null()).stdout(writer.try_clone().map_err(fail)?).stderr(writer);
        }
        if let Some(input) = self.input {
            command.stdin(input);
        }
        let identity = Identity::behind_sudo().filter(|_| !self.as_root);
        if let Some(account) = identity.as_ref().and_then(|identity| users::account(identity.uid.as_raw())) {
            command.env("HOME", account.home).env("USER", &account.name).env("LOGNAME", &account.name);
        }
        let held = spawn::hold(command, identity).map_err(fail)?;
        Ok(Prepared { held, program: self.program, output })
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
    pub fn pid(&self) -> Pid {
        Pid(self.child.id() as i32)
    }

    /// The processes of its session, and their descendants.
    pub fn members(&self) -> Vec<Pid> {
        let mut others: Vec<_> = process::all().filter_map(|pid| process::stat(pid).ok()).collect();
        let mut members = Vec::new();
        while let Some(at) = others
            .iter()
            .position(|stat| Pid(stat.session) == self.pid() || members.contains(&Pid(stat.ppid)))
        {
            members.push(Pid(others.swap_remove(at).pid));
        }
        members
    }

    /// Of its members, and of the children that they have waited for.
    pub fn cpu_time(&self) -> Nanos {
        // /proc has only clock ticks, which are too coarse for a short run.
        let of_member = |pid: Pid| {
            let ended = sys::wait::peek_cpu_time(pid.0).map(Nanos::from);
            ended.or_else(|| {
                let children =
                    process::stat(pid).map(|stat| (stat.cutime + stat.cstime).max(0) as u64).ok()?;
                Some(Nanos::from(sys::clock::cpu_of_process(pid.0)?) + process::ticks(children))
            })
        };
        self.members().into_iter().filter_map(of_member).fold(Nanos::ZERO, |sum, time| sum + time)
    }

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

    /// Ends its process group, unless that has ended by itself.
    pub fn end(&self) {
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
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        self.end();
        // Reaped last, so that the group's id was ours throughout.
        let _ = self.child.try_wait();
    }
}
