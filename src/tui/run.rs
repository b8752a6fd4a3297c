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
use super::picker::{Choice, Picker};
use super::state::State;
use super::terminal::{Input, Screen};
use super::{frame, menu, update};
use crate::formats::snapshot::SnapshotInfo;
use crate::formats::{self, snapshot};
use crate::model::{Nanos, Pid, Recording};
use crate::process::{Output, ProcessLister, check_attachable};
use crate::session::{Session, Setup, Status};
use crate::sys::clock;

/// The second scan comes soon, because the first cannot tell which process is busy.
const SCAN_PERIODS: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(1500)];

/// After a refresh, the next one waits this many times the CPU time that it took.
const REFRESH_BACKOFF: u32 = 60;
const MAX_REFRESH_BACKOFF: Duration = Duration::from_millis(1900);

/// How often the output is read while the user types to the command.
const ECHO_PERIOD: Duration = Duration::from_millis(50);

/// Lets the user choose a process. `None` means that they quit instead.
pub fn pick(screen: &mut Screen) -> Result<Option<Pid>> {
    let mut picker = Picker::default();
    let mut scanner = ProcessLister::default();
    let mut due = Instant::now();
    let mut period = SCAN_PERIODS[0];
    loop {
        if Instant::now() >= due {
            picker.candidates = scanner.scan();
            due = Instant::now() + std::mem::replace(&mut period, SCAN_PERIODS[1]);
        }
        picker.drawn = screen.draw(|canvas| picker.draw(canvas))?;
        let choice = match screen.next(due.saturating_duration_since(Instant::now())) {
            Input::Key(key) => picker.key(key),
            Input::Mouse(event) => picker.mouse(event),
            Input::Quit | Input::Hangup => Some(Choice::Quit),
            Input::Wake => None,
            Input::Repaint => {
                screen.forget();
                None
            }
        };
        match choice {
            None => {}
            Some(Choice::Quit) => return Ok(None),
            Some(Choice::Process(pid)) => match check_attachable(pid) {
                Ok(pid) => return Ok(Some(pid)),
                Err(error) => picker.error = Some(error.to_string()),
            },
        }
    }
}

/// Shows a recording as it is made. Returns the snapshots that were saved.
pub fn watch(screen: Screen, setup: Setup) -> Result<Vec<PathBuf>> {
    // The maps of a launched runtime are read after it has ended, and must stay until then.
    let supervisor = setup.supervisor();
    let output = setup.output().unwrap_or_default();
    let session = Session::start(setup, screen.waker())?;
    let saved = show(screen, State::new(session.status(), None), Some(&session), &output);
    if let Some(supervisor) = &supervisor {
        supervisor.note_descendants(&session.status().recording);
    }
    saved
}

/// Shows a snapshot, against `baseline` if there is one. Returns the snapshots that were saved.
pub fn view(
    screen: Screen,
    shown: (PathBuf, Recording),
    baseline: Option<(PathBuf, Recording)>,
) -> Result<Vec<PathBuf>> {
    let mut state = State::new(Status { recording: Arc::new(shown.1), ..Status::default() }, Some(shown.0));
    if let Some((path, recording)) = baseline {
        update::opened(&mut state, Ok(Baseline::file(path, recording)));
        state.view = ViewId::Compare;
    }
    show(screen, state, None, &Output::default())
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
) -> Result<Vec<PathBuf>> {
    let (results, done) = channel::<JobResult>();
    // The thread scope lets a save finish after the terminal has been restored.
    thread::scope(|jobs| {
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
                Some(Effect::Quit) => return anyhow::Ok(()),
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
    Ok(state.saved)
}

fn open(path: PathBuf) -> JobResult {
    JobResult::Opened(formats::open(&path).map(|recording| Baseline::file(path, recording)))
}

fn lister(state: &State) -> impl FnOnce() -> Vec<SnapshotInfo> + Send + use<> {
    let saved = state.saved.clone();
    let shown = state.file.clone();
    move || snapshot::list(&saved, shown.as_deref())
}
