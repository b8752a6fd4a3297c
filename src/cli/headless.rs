//! Runs a recording without a screen, for `record` and `watch`: its signals, its messages and its exit status.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use super::interruption::{Interruption, spawn_signal_thread};
use super::options::set_up;
use super::output::print_message;
use crate::model::{Ability, Recording};
use crate::process::{CommandEnd, Supervisor};
use crate::session::{End, Session, Settings, Status, Target};

/// Signals and new intervals wake the main loop. This timeout lets it notice a failed session, which does not.
const WAKE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HeadlessRun {
    session: Session,
    /// That of a launched command.
    supervisor: Option<Arc<Supervisor>>,
    interruption: Interruption,
    woken: Receiver<()>,
    printer: StatusPrinter,
    command_end: Option<CommandEnd>,
}

impl HeadlessRun {
    /// `purpose` says in the first line what becomes of the recording.
    pub fn start(target: Target, settings: Settings, purpose: Option<String>) -> Result<Self> {
        let interruption = Interruption::catch()?;
        let (wake, woken) = mpsc::sync_channel(1);
        let wake = move || _ = wake.try_send(());
        spawn_signal_thread(wake.clone())?;
        let setup = set_up(target, settings)?;
        let supervisor = setup.supervisor();
        let session = Session::start(setup, wake)?;
        let mut printer = StatusPrinter { purpose, ..StatusPrinter::default() };
        // Print the first line at once, so that a prompt from the command comes after it. On a busy machine the prompt
        // may still come first.
        if supervisor.is_some() && io::stderr().is_terminal() {
            printer.print_start(&session.status());
        }
        Ok(Self { session, supervisor, interruption, woken, printer, command_end: None })
    }

    fn is_interrupted(&self) -> bool {
        let shares_group = self.supervisor.as_ref().is_some_and(|supervisor| supervisor.shares_our_group());
        self.interruption.is_requested_during(shares_group.then_some(&self.session))
    }

    /// The signal that stops a recording may kill the command too. Only an end that the command reached by itself
    /// gives the exit status.
    fn note_command_end(&mut self) {
        if self.command_end.is_none() {
            let end = self.supervisor.as_ref().and_then(|supervisor| supervisor.command_end());
            self.command_end = end.filter(|_| !self.is_interrupted());
        }
    }

    /// Waits for the next status, unless the recording is over or has been interrupted.
    pub fn next_status(&mut self) -> Option<Status> {
        while !self.is_interrupted() && !self.session.is_over() {
            if self.woken.recv_timeout(WAKE_TIMEOUT).is_ok() {
                let status = self.session.status();
                self.note_command_end();
                self.printer.print_changes(&status);
                self.printer.print_descendants(&status, self.command_end);
                return Some(status);
            }
        }
        None
    }

    /// Stops recording, and returns all of it.
    pub fn finish(&mut self) -> Result<(Arc<Recording>, End)> {
        if let Some(supervisor) = &self.supervisor
            && self.interruption.was_ctrl_c()
        {
            supervisor.note_interrupt();
        }
        let (mut recording, end) = self.session.finish()?;
        if let Some(supervisor) = &self.supervisor {
            supervisor.note_descendants(&recording);
        }
        self.note_command_end();
        if self.command_end.is_none() && self.is_interrupted() {
            Arc::make_mut(&mut Arc::make_mut(&mut recording).meta).exit_status = None;
        }
        self.printer.print_changes(&self.session.status());
        Ok((recording, end))
    }

    /// Ends a launched command and pushes the last profile. Returns stalltop's exit status.
    pub fn close(self, recording: &Arc<Recording>) -> ExitCode {
        let pusher = self.session.pusher();
        self.session.close();
        if let Some(pusher) = pusher {
            print_message(&pusher.finish(recording.clone()));
        }
        let status = self.command_end.map(|end| end.status).or(recording.meta.exit_status);
        status.map_or(ExitCode::SUCCESS, |status| ExitCode::from(status as u8))
    }
}

/// Prints each message about the recording once, as soon as it applies.
#[derive(Default)]
struct StatusPrinter {
    /// What becomes of the recording, if the first line should say so.
    purpose: Option<String>,
    has_printed_start: bool,
    has_printed_access: bool,
    offered: bool,
    has_printed_descendants: bool,
    /// The warnings of the last status, each without its leading count.
    last_warnings: Vec<String>,
}

/// The count at the start of a warning may keep changing, which does not make it a new warning.
fn without_count(warning: &str) -> String {
    warning.trim_start_matches(|c: char| c.is_ascii_digit()).into()
}

impl StatusPrinter {
    /// Says why the recording goes on after the command has ended.
    fn print_descendants(&mut self, status: &Status, command_end: Option<CommandEnd>) {
        if let Some(end) = command_end
            && end.left_descendants
            && status.end.is_none()
            && !self.has_printed_descendants
        {
            self.has_printed_descendants = true;
            let name = &status.recording.meta.name;
            print_message(&format!(
                "{name} has ended with status {}; recording the processes that it left",
                end.status
            ));
        }
    }

    fn print_start(&mut self, status: &Status) {
        let meta = &status.recording.meta;
        if !self.has_printed_start && status.end.is_none() {
            let pids = if meta.pids.is_empty() {
                String::new()
            } else {
                format!(" ({})", meta.pids.iter().join(","))
            };
            let purpose = self.purpose.as_ref().map(|purpose| format!(", {purpose}")).unwrap_or_default();
            print_message(&format!("recording {}{pids}{purpose}; Ctrl-C stops", meta.name));
        }
        self.has_printed_start = true;
    }

    fn print_changes(&mut self, status: &Status) {
        let meta = &status.recording.meta;
        self.print_start(status);
        if !self.has_printed_access {
            self.has_printed_access = true;
            if !meta.access.sampler.is_perf()
                && let Some(explanation) = meta.access.explanations().first()
            {
                print_message(explanation);
            }
            if status.offers_ptrace && meta.access.gap(Ability::Stacks).is_some() {
                print_message("--sampler ptrace would give stacks, by pausing running threads briefly");
            }
        }
        if status.offers_perf_maps && !std::mem::replace(&mut self.offered, true) {
            print_message("some Java methods have no names; --jit on would fetch them with jcmd");
        }
        let warnings = meta.warnings();
        for warning in &warnings {
            if !self.last_warnings.contains(&without_count(warning)) {
                print_message(warning);
            }
        }
        self.last_warnings = warnings.iter().map(|warning| without_count(warning)).collect();
    }
}
