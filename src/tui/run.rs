//! The loops that connect the terminal, a session and the disk to the pure parts of the screen.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::data::Opened;
use super::frame;
use super::keymap::ViewId;
use super::picker::{Choice, Picker};
use super::state::State;
use super::terminal::{Input, Screen};
use super::update::{self, Effect};
use crate::engine::{Session, Setup, Status};
use crate::formats::{self, snapshot};
use crate::model::{Pid, Recording};
use crate::target::{Scanner, check_attachable};

/// The second scan comes soon, because the first cannot tell which process is busy.
const SCAN_PERIODS: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(1500)];

/// Lets the user choose a process. `None` means that they quit instead.
pub fn pick(screen: &mut Screen) -> Result<Option<Pid>> {
    let (mut picker, mut scanner) = (Picker::default(), Scanner::default());
    let (mut due, mut period) = (Instant::now(), SCAN_PERIODS[0]);
    loop {
        if Instant::now() >= due {
            picker.candidates = scanner.scan();
            due = Instant::now() + std::mem::replace(&mut period, SCAN_PERIODS[1]);
        }
        picker.drawn = screen.draw(|canvas| picker.draw(canvas))?;
        let choice = match screen.next(due.saturating_duration_since(Instant::now())) {
            Input::Key(key) => picker.key(key),
            Input::Mouse(event) => picker.mouse(event),
            Input::Quit => Some(Choice::Quit),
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
    let session = Session::start(setup, screen.waker())?;
    show(screen, State::new(session.status(), None), Some(&session))
}

/// Shows a snapshot, against `baseline` if there is one. Returns the snapshots that were saved.
pub fn view(
    screen: Screen,
    shown: (PathBuf, Recording),
    baseline: Option<(PathBuf, Recording)>,
) -> Result<Vec<PathBuf>> {
    let mut state = State::new(Status { recording: Arc::new(shown.1), ..Status::default() }, Some(shown.0));
    if let Some((path, recording)) = baseline {
        update::opened(&mut state, Ok(Opened { path, recording: Arc::new(recording) }));
        state.view = ViewId::Compare;
    }
    show(screen, state, None)
}

/// The result of work on the disk, which is done on other threads so that the screen goes on.
enum Done {
    Saved(Result<PathBuf>),
    Opened(Result<Opened>),
}

impl Done {
    fn apply(self, state: &mut State) {
        match self {
            Self::Saved(result) => update::saved(state, result),
            Self::Opened(result) => update::opened(state, result),
        }
    }
}

fn start<'a>(
    jobs: &'a Scope<'a, '_>,
    screen: &Screen,
    results: &Sender<Done>,
    job: impl FnOnce() -> Done + Send + 'a,
) {
    let (results, wake) = (results.clone(), screen.waker());
    jobs.spawn(move || {
        let _ = results.send(job());
        wake();
    });
}

fn show(screen: Screen, mut state: State, session: Option<&Session>) -> Result<Vec<PathBuf>> {
    let (results, done) = channel::<Done>();
    // The scope lets a save finish, after the terminal has been given back.
    thread::scope(|jobs| {
        let mut screen = screen;
        loop {
            if let Some(session) = session {
                update::published(&mut state, session.status(), session.output());
            }
            done.try_iter().for_each(|done| done.apply(&mut state));
            state.drawn = screen.draw(|canvas| frame::draw(&state, canvas))?;
            let effect = match screen.next(Duration::MAX) {
                Input::Key(key) => update::key(&mut state, key),
                Input::Mouse(event) => update::mouse(&mut state, event),
                Input::Wake => None,
                Input::Repaint => Some(Effect::Repaint),
                Input::Quit => Some(Effect::Quit),
            };
            match effect {
                None => {}
                Some(Effect::Quit) => return anyhow::Ok(()),
                Some(Effect::Repaint) => screen.forget(),
                Some(Effect::Send(command)) => {
                    session.iter().for_each(|session| session.send(command.clone()))
                }
                Some(Effect::Save(recording)) => {
                    start(jobs, &screen, &results, move || Done::Saved(snapshot::save_new(&recording)))
                }
                Some(Effect::OpenBaseline { after }) => {
                    let (saved, shown) = (state.saved.clone(), state.file.clone());
                    start(jobs, &screen, &results, move || {
                        Done::Opened(open_baseline(saved, shown.as_deref(), after.as_deref()))
                    });
                }
            }
        }
    })?;
    for done in done.try_iter() {
        if let Done::Saved(result) = done {
            state.saved.push(result?);
        }
    }
    Ok(state.saved)
}

/// Goes through the snapshots of this run and then those in the working directory, newest first,
/// and passes over any that cannot be read.
fn open_baseline(mut paths: Vec<PathBuf>, shown: Option<&Path>, after: Option<&Path>) -> Result<Opened> {
    paths.reverse();
    let others: Vec<_> = snapshot::at_hand().into_iter().filter(|path| !paths.contains(path)).collect();
    paths.extend(others);
    let shown = shown.and_then(|path| path.canonicalize().ok());
    paths.retain(|path| path.canonicalize().ok() != shown);
    let next = paths.iter().position(|path| Some(path.as_path()) == after).map_or(0, |at| at + 1);
    paths.rotate_left(next);
    let mut attempts =
        paths.into_iter().map(|path| Ok(Opened { recording: Arc::new(formats::open(&path)?), path }));
    let first: Result<Opened> =
        attempts.next().context("there is no snapshot to compare with; s saves one")?;
    first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)))
}
