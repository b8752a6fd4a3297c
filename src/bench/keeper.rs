//! Sees to it that no process outlives a benchmark: not one that left its group, and none if we are killed.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{self as kernel, Signal, WaitOptions};

use crate::model::Pid;
use crate::target::process;

pub const SUBCOMMAND: &str = "bench-keeper";
const GRACE: Duration = Duration::from_secs(2);

/// A process of our own that is told which groups are running, and ends them when our end of its pipe closes.
pub struct Keeper {
    child: Child,
    /// Children that we had from the start, as after a shell's `exec`. They are none of our business.
    inherited: Vec<Pid>,
}

fn children() -> Vec<Pid> {
    process::all()
        .filter(|&pid| process::stat(pid).is_ok_and(|stat| Pid(stat.ppid) == process::own_pid()))
        .collect()
}

/// Sends TERM and then KILL through `signal`, until nothing is `left`.
fn end(signal: impl Fn(kernel::Pid, Signal), left: impl Fn() -> Vec<kernel::Pid>) {
    for kind in [Signal::TERM, Signal::KILL] {
        let (start, mut told) = (Instant::now(), Vec::new());
        while start.elapsed() < GRACE {
            let left = left();
            if left.is_empty() {
                return;
            }
            left.iter().filter(|pid| !told.contains(*pid)).for_each(|&pid| signal(pid, kind));
            told = left;
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Keeper {
    pub fn start() -> Result<Self> {
        // A daemon's orphans then come to us, where they can be found.
        let _ = kernel::set_child_subreaper(Some(kernel::getpid()));
        let mut command =
            Command::new(std::env::current_exe().context("cannot find stalltop's own program; mount /proc")?);
        command
            .arg(SUBCOMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let child = command.spawn().context("cannot start a process")?;
        Ok(Self { child, inherited: children() })
    }

    fn tell(&self, line: &str) {
        self.child.stdin.iter().for_each(|mut pipe| _ = pipe.write_all(line.as_bytes()));
    }

    pub fn watch(&self, group: Pid) {
        self.tell(&format!("{group}\n"));
    }

    /// Daemons that the launched commands have started, and that have come to us as orphans.
    pub fn watch_orphans(&self) {
        let orphans = children().into_iter().filter(|pid| !self.inherited.contains(pid));
        orphans.filter_map(|pid| process::stat(pid).ok()).for_each(|stat| self.watch(Pid(stat.pgrp)));
    }

    /// Once every launched command has been ended: ends what they left behind.
    pub fn sweep(&self) {
        self.tell("\n");
        let strays = || {
            let strays = children().into_iter().filter(|pid| !self.inherited.contains(pid));
            let strays = Vec::from_iter(strays.filter_map(|pid| kernel::Pid::from_raw(pid.0)));
            // One that has just died may have left us children of its own, so it still counts.
            strays.iter().for_each(|&pid| _ = kernel::waitpid(Some(pid), WaitOptions::NOHANG));
            strays
        };
        end(
            |pid, signal| {
                if children().contains(&Pid(pid.as_raw_pid())) {
                    let _ = kernel::kill_process(pid, signal);
                }
            },
            strays,
        );
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

/// Adds the groups that members of `groups` have started. A launched command has a session of its
/// own, so none of those can be anybody else's.
fn add_descendants(groups: &mut Vec<i32>) {
    let mut others = Vec::from_iter(process::all().filter_map(|pid| process::stat(pid).ok()));
    let mut members = Vec::new();
    while let Some(at) =
        others.iter().position(|stat| groups.contains(&stat.pgrp) || members.contains(&stat.ppid))
    {
        let stat = others.swap_remove(at);
        members.push(stat.pid);
        groups.extend((!groups.contains(&stat.pgrp)).then_some(stat.pgrp));
    }
}

/// The keeper's own process. Each line is a group to end, and an empty one takes back all before it.
pub fn keep() -> Result<()> {
    let mut groups = Vec::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        match line.parse::<i32>() {
            Ok(group @ 2..) => groups.push(group),
            _ => groups.clear(),
        }
    }
    add_descendants(&mut groups);
    let groups = Vec::from_iter(groups.into_iter().filter_map(kernel::Pid::from_raw));
    let left =
        || groups.iter().copied().filter(|&group| kernel::test_kill_process_group(group).is_ok()).collect();
    end(|group, signal| _ = kernel::kill_process_group(group, signal), left);
    Ok(())
}
