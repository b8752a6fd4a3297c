//! The supervisor: a small process between stalltop and each command that it launches.
//!
//! It is the command's parent and a child subreaper, so every descendant stays below it, through a double
//! fork or `setsid` too. When stalltop asks, or when their socket closes because stalltop was killed, it
//! ends them all and removes the files that they wrote for stalltop. It is never part of a recording.
//!
//! This file is stalltop's side. `serve` is the supervisor process itself, and `protocol` has the
//! messages between the two.

mod cleanup;
mod protocol;
mod serve;
mod terminal;
mod tree;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use self::cleanup::{Cleanup, ExpectedFiles};
pub use self::protocol::{CommandEnd, Job};
use self::protocol::{Report, Request};
pub use self::serve::serve_as_supervisor;
pub use self::terminal::{SavedTerminal, TerminalAccess};
use super::proc;
use crate::model::{Nanos, Pid, Recording};
use crate::sys;

/// The supervisor's `argv[0]`, by which it knows its role.
const NAME: &str = "stalltop-supervisor";
/// The supervisor's name in `/proc`. `pkill -9 stalltop` does not match it, and so leaves it alive to end the command.
const SHORT_NAME: &std::ffi::CStr = c"st-supervisor";
/// Stands for the command's status if the supervisor was killed before it could tell.
const KILLED: i32 = 128 + libc::SIGKILL;

/// stalltop's handle on a supervisor. Dropping it ends the command's processes and removes their files.
pub struct Supervisor {
    child: Child,
    socket: UnixStream,
    /// The command's own process, from which all others descend.
    command: Pid,
    terminal: TerminalAccess,
    state: Mutex<State>,
}

/// What the supervisor has reported so far.
#[derive(Clone, Copy, Default)]
struct State {
    /// How the command ended, if it ended by itself.
    command_end: Option<CommandEnd>,
    /// The CPU time of the processes that had ended at the last report.
    cpu_time: Duration,
    all_ended: bool,
    /// No more reports will come.
    is_closed: bool,
}

/// The supervisor of `pid`, if that is a command that we launched or an orphan of one.
pub fn supervisor_of(pid: Pid) -> Option<Pid> {
    let parent = Pid(proc::stat(pid).ok()?.ppid);
    let stat = proc::stat(parent).ok()?;
    (Pid(stat.ppid) == proc::own_pid() && stat.comm.as_bytes() == SHORT_NAME.to_bytes()).then_some(parent)
}

impl Supervisor {
    /// Starts a supervisor, which forks the command and holds it. `redirect` sets the command's standard streams.
    pub(super) fn start(job: Job, redirect: impl FnOnce(&mut Command) -> io::Result<()>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).arg(theirs.as_raw_fd().to_string());
        redirect(&mut command)?;
        let child = sys::spawn::with_descriptor(command, theirs.into())?;
        let mut supervisor =
            Self { child, socket, command: Pid(0), terminal: job.terminal, state: Mutex::default() };
        protocol::send(&supervisor.socket, &job)?;
        supervisor.command = supervisor.answer()?;
        Ok(supervisor)
    }

    /// Waits for the supervisor's answer to a job or to its release.
    fn answer(&self) -> io::Result<Pid> {
        let answer: protocol::Reply = protocol::receive(&self.socket)?;
        answer.map(Pid).map_err(io::Error::from_raw_os_error)
    }

    /// Lets the command run its program, and fails if the exec does.
    pub(super) fn release(&self) -> io::Result<()> {
        protocol::send(&self.socket, &Request::Release)?;
        self.answer().map(drop)
    }

    pub(super) fn command(&self) -> Pid {
        self.command
    }

    /// Whether the command starts in stalltop's process group.
    pub fn shares_our_group(&self) -> bool {
        self.terminal == TerminalAccess::Shared
    }

    fn pid(&self) -> Pid {
        Pid(self.child.id().cast_signed())
    }

    /// Reads the reports that are waiting. Call this only after the command has been released.
    fn state(&self) -> State {
        let mut state: MutexGuard<State> = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        while !state.is_closed && protocol::is_waiting(&self.socket) {
            match protocol::receive(&self.socket) {
                Ok(Report::CommandEnded(end, cpu_time)) => {
                    state.command_end = Some(end);
                    state.cpu_time = cpu_time;
                }
                Ok(Report::AllEnded(cpu_time)) => {
                    state.all_ended = true;
                    state.cpu_time = cpu_time;
                }
                Err(_) => state.is_closed = true,
            }
        }
        *state
    }

    /// How the command itself ended. It is `None` while the command runs, and if stalltop ended it. The command's
    /// descendants may run on.
    pub fn command_end(&self) -> Option<CommandEnd> {
        self.state().command_end
    }

    /// The command's status, once it and all its descendants have ended.
    pub fn final_status(&self) -> Option<i32> {
        let state = self.state();
        (state.all_ended || state.is_closed).then(|| state.command_end.map_or(KILLED, |end| end.status))
    }

    /// A descriptor that is readable while a report is waiting, and stays readable once everything has ended.
    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The processes that are alive, each parent before its children.
    pub(super) fn members(&self) -> Vec<Pid> {
        tree::living_descendants(self.pid()).iter().map(|stat| Pid(stat.pid)).collect()
    }

    /// The members whose parent is the supervisor: the command if it is alive, and then the orphans.
    pub(super) fn roots(&self) -> Vec<Pid> {
        let members = tree::living_descendants(self.pid());
        let children = members.iter().filter(|stat| Pid(stat.ppid) == self.pid());
        let mut roots: Vec<Pid> = children.map(|stat| Pid(stat.pid)).collect();
        roots.sort_by_key(|&pid| pid != self.command);
        roots
    }

    /// The CPU time of the command and all its descendants, whether they are alive or have ended.
    pub(super) fn cpu_time(&self) -> Nanos {
        let state = self.state();
        if state.all_ended {
            return state.cpu_time.into();
        }
        let mut members = tree::descendants(self.pid());
        let mut ended = proc::stat(self.pid()).map_or(Nanos::ZERO, |stat| proc::reaped_cpu_time(&stat));
        if state.command_end.is_some() {
            // The report is exact and includes the command, while /proc has only clock ticks.
            let command = members.iter().position(|stat| Pid(stat.pid) == self.command);
            ended += command.map_or(Nanos::ZERO, |at| tree::cpu_time(&members.remove(at)));
            ended = ended.max(state.cpu_time.into());
        }
        members.iter().map(tree::cpu_time).fold(ended, |sum, time| sum + time)
    }

    /// Says that the user has pressed Ctrl-C. A command that got it too is given time to end in its own way.
    pub fn note_interrupt(&self) {
        let _ = protocol::send(&self.socket, &Request::NoteInterrupt);
    }

    /// Tells the supervisor which processes a recording has seen, so that the perf maps of short-lived
    /// ones are removed too.
    pub fn note_descendants(&self, recording: &Recording) {
        let pids = recording.tasks.rows().map(|task| task.pid.0).collect();
        let _ = protocol::send(&self.socket, &Request::NoteDescendants(pids));
    }

    /// Ends every process that is left, and waits for that.
    pub(super) fn end(&self) {
        let _ = protocol::send(&self.socket, &Request::End);
        while !self.state().is_closed {
            sys::perf::wait_readable([self.descriptor()].into_iter(), Duration::from_secs(1));
        }
        let state = self.state();
        if !state.all_ended && state.command_end.is_none() {
            log::warn!(
                "the supervisor of process {} was killed, so stalltop kills what is left",
                self.command
            );
            tree::end_unsupervised(self.command);
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.child.wait();
    }
}
