//! The loops that connect the terminal, a session and the disk to the pure parts of the screen.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::data::Baseline;
use super::effect::Effect;
use super::keymap::ViewId;
use super::state::State;
use super::terminal::{Input, Screen};
use super::{frame, menu, update};
use crate::formats::snapshot::SnapshotInfo;
use crate::formats::{self, snapshot};
use crate::model::{Nanos, Recording};
use crate::process::{Output, Supervisor};
use crate::session::{Session, Setup, Status};
use crate::sys::clock;

/// After a refresh, the next one waits this many times the CPU time that it took.
const REFRESH_BACKOFF: u32 = 60;
const MAX_REFRESH_BACKOFF: Duration = Duration::from_millis(1900);

/// How often the output is read while the user types to the command.
const ECHO_PERIOD: Duration = Duration::from_millis(50);

/// What the user is told once the screen has closed.
#[derive(Default)]
pub struct Outcome {
    pub saved: Vec<PathBuf>,
    /// For each recording that was pushed to a store, a line on how that went.
    pub pushes: Vec<String>,
}

pub(super) struct LiveSession {
    session: Session,
    /// The maps of a launched runtime are read after it has ended, and stay for as long as this is held.
    supervisor: Option<Arc<Supervisor>>,
    output: Output,
}

pub(super) fn start_session(screen: &Screen, setup: Setup) -> Result<LiveSession> {
    let supervisor = setup.supervisor();
    let output = setup.output().unwrap_or_default();
    Ok(LiveSession { session: Session::start(setup, screen.waker())?, supervisor, output })
}

/// Shows a recording as it is made.
pub fn live(screen: Screen, setup: Setup) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    let session = start_session(&screen, setup)?;
    show_live(screen, session, false, &mut outcome)?;
    Ok(outcome)
}

/// Gives the screen back if the user wants to return to the list that they came from.
pub(super) fn show_live(
    screen: Screen,
    live: LiveSession,
    can_return: bool,
    outcome: &mut Outcome,
) -> Result<Option<Screen>> {
    let LiveSession { session, supervisor, output } = live;
    let state = State { can_return, ..State::new(session.status(), None) };
    let screen = show(screen, state, Some(&session), &output, outcome);
    let recording = session.status().recording;
    if let Some(supervisor) = &supervisor {
        supervisor.note_descendants(&recording);
    }
    let pusher = session.pusher();
    drop(session);
    outcome.pushes.extend(pusher.map(|pusher| pusher.finish(recording)));
    screen
}

/// Shows a snapshot, against `baseline` if there is one.
pub fn view(
    screen: Screen,
    shown: (PathBuf, Recording),
    baseline: Option<(PathBuf, Recording)>,
) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    show_file(screen, shown, baseline, false, &mut outcome)?;
    Ok(outcome)
}

pub(super) fn show_file(
    screen: Screen,
    (path, recording): (PathBuf, Recording),
    baseline: Option<(PathBuf, Recording)>,
    can_return: bool,
    outcome: &mut Outcome,
) -> Result<Option<Screen>> {
    let status = Status { recording: Arc::new(recording), ..Status::default() };
    let mut state = State { can_return, ..State::new(status, Some(path)) };
    if let Some((path, recording)) = baseline {
        update::opened(&mut state, Ok(Baseline::file(path, recording)));
        state.view = ViewId::Compare;
    }
    show(screen, state, None, &Output::default(), outcome)
}

/// The result of work on the disk, which is done on other threads so that the screen goes on.
enum JobResult {
    Saved(Result<PathBuf>),
    Opened(Result<Baseline>),
    Listed(Vec<SnapshotInfo>),
    Exported(Result<PathBuf>),
}

impl JobResult {
    fn apply(self, state: &mut State) {
        match self {
            Self::Saved(result) => update::saved(state, result),
            Self::Opened(result) => update::opened(state, result),
            Self::Listed(snapshots) => menu::listed(state, snapshots),
            Self::Exported(result) => update::exported(state, result),
        }
    }
}

fn start<'a>(
    jobs: &'a Scope<'a, '_>,
    screen: &Screen,
    results: &Sender<JobResult>,
    job: impl FnOnce() -> JobResult + Send + 'a,
) {
    let results = results.clone();
    let wake = screen.waker();
    jobs.spawn(move || {
        let _ = results.send(job());
        wake();
    });
}

fn show(
    screen: Screen,
    mut state: State,
    session: Option<&Session>,
    output: &Output,
    outcome: &mut Outcome,
) -> Result<Option<Screen>> {
    let (results, done) = channel::<JobResult>();
    // The thread scope lets a save finish after the terminal has been restored.
    let screen = thread::scope(|jobs| {
        let mut screen = screen;
        let mut next_refresh = Instant::now();
        loop {
            let began = clock::thread_cpu();
            let mut is_refresh = false;
            if let Some((session, status)) = session.map(|session| (session, session.status())) {
                let is_new = !Arc::ptr_eq(&status.recording, state.data.recording());
                // The first second and the end of a run are shown without delay.
                is_refresh = is_new
                    && (Instant::now() >= next_refresh
                        || status.end.is_some()
                        || status.recording.duration() < Nanos::SECOND);
                let recording = if is_refresh || state.paused {
                    status.recording.clone()
                } else {
                    state.data.recording().clone()
                };
                update::published(&mut state, Status { recording, ..status }, session.output());
            }
            for done in done.try_iter() {
                done.apply(&mut state);
            }
            state.drawn = screen.draw(|canvas| frame::draw(&state, canvas))?;
            if is_refresh {
                next_refresh = Instant::now()
                    + ((clock::thread_cpu() - began) * REFRESH_BACKOFF).min(MAX_REFRESH_BACKOFF);
            }
            if let Some(trees) = state.data.unprepared().filter(|_| session.is_none()) {
                // The thread is detached, so that quitting does not wait for it.
                thread::spawn(move || trees.prepare());
            }
            let effect = match screen.next(if state.types_to_command() { ECHO_PERIOD } else { Duration::MAX })
            {
                Input::Key(key) => update::key(&mut state, key),
                Input::Mouse(event) => update::mouse(&mut state, event),
                Input::Wake => None,
                Input::Repaint => Some(Effect::Repaint),
                Input::Quit => Some(Effect::Quit),
                Input::Hangup => {
                    if let Some(recording) = session.map(|session| session.status().recording) {
                        start(jobs, &screen, &results, move || {
                            JobResult::Saved(snapshot::save_new(&recording))
                        });
                    }
                    Some(Effect::Quit)
                }
            };
            match effect {
                None => {}
                Some(Effect::Quit) => return anyhow::Ok(None),
                Some(Effect::Return) => return Ok(Some(screen)),
                Some(Effect::Repaint) => screen.forget(),
                Some(Effect::Send(command)) => {
                    if let Some(session) = session {
                        session.send(command);
                    }
                }
                Some(Effect::AllowMapRequests) => {
                    if let Some(session) = session {
                        session.allow_map_requests();
                    }
                }
                Some(Effect::Save(shown)) => {
                    // What is shown may be a moment behind.
                    let recording =
                        session.filter(|_| !state.paused).map_or(shown, |session| session.status().recording);
                    start(jobs, &screen, &results, move || JobResult::Saved(snapshot::save_new(&recording)))
                }
                Some(Effect::Type(keys)) => output.type_in(keys.as_bytes()),
                Some(Effect::Copy(text)) => screen.copy(&text),
                Some(Effect::Export(job)) => start(jobs, &screen, &results, || JobResult::Exported(job())),
                Some(Effect::Open(path)) => start(jobs, &screen, &results, || open(path)),
                Some(Effect::List { quick }) => {
                    let list = lister(&state);
                    start(jobs, &screen, &results, move || match list() {
                        snapshots if quick && snapshots.len() == 1 => open(snapshots[0].path.clone()),
                        snapshots => JobResult::Listed(snapshots),
                    });
                }
                Some(Effect::Annotate(path, [label, note])) => {
                    let list = lister(&state);
                    start(jobs, &screen, &results, move || match snapshot::annotate(&path, &label, &note) {
                        Ok(()) => JobResult::Listed(list()),
                        Err(error) => JobResult::Exported(Err(error)),
                    });
                }
            }
        }
    })?;
    for done in done.try_iter() {
        if let JobResult::Saved(result) | JobResult::Exported(result) = done {
            state.saved.push(result?);
        }
    }
    outcome.saved.append(&mut state.saved);
    Ok(screen)
}

fn open(path: PathBuf) -> JobResult {
    JobResult::Opened(formats::open(&path).map(|recording| Baseline::file(path, recording)))
}

fn lister(state: &State) -> impl FnOnce() -> Vec<SnapshotInfo> + Send + use<> {
    let saved = state.saved.clone();
    let shown = state.file.clone();
    move || snapshot::list(&saved, shown.as_deref())
}
