//! The loops of the two screens that lead to others: the machine view, and the list of a folder's snapshots. Enter
//! opens the selection, and Esc comes back.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossterm::event::KeyCode;

use super::keymap::{self, Action};
use super::machine::{self, Choice, MachineView};
use super::run::{self, Outcome};
use super::snapshot_list::{self, SnapshotList};
use super::terminal::{Input, Screen};
use crate::formats;
use crate::formats::snapshot::SnapshotInfo;
use crate::model::{Format, Text};
use crate::process::machine::MachineScanner;
use crate::session::Setup;

/// The second scan comes soon, because the first cannot tell which process is busy.
const SCAN_PERIODS: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(1500)];
/// While the disks are busy, threads are sampled this often for their waits.
const DISK_SAMPLE_PERIOD: Duration = Duration::from_millis(100);

/// Shows the machine until the user quits. `prepare` finds what they have chosen to profile.
pub fn browse_machine(mut screen: Screen, prepare: impl Fn(Choice) -> Result<Setup>) -> Result<Outcome> {
    let mut view = MachineView::new(Text::from_bytes(rustix::system::uname().nodename().to_bytes()));
    let mut outcome = Outcome::default();
    while let machine::Decision::Profile(choice) = decide(&mut screen, &mut view)? {
        let started = prepare(choice).and_then(|setup| warm_up(&mut screen, setup));
        match started.and_then(|setup| run::start_session(&screen, setup)) {
            Ok(live) => match run::show_live(screen, live, true, &mut outcome)? {
                Some(returned) => screen = returned,
                None => break,
            },
            Err(error) => view.error = Some(format!("{error:#}")),
        }
    }
    Ok(outcome)
}

fn decide(screen: &mut Screen, view: &mut MachineView) -> Result<machine::Decision> {
    let mut scanner = MachineScanner::default();
    let mut next_scan = Instant::now();
    let mut period = SCAN_PERIODS[0];
    let mut next_sample = Instant::now();
    let mut is_drawn = false;
    loop {
        if Instant::now() >= next_scan {
            view.scan = scanner.scan();
            next_scan = Instant::now() + std::mem::replace(&mut period, SCAN_PERIODS[1]);
            next_sample = Instant::now() + DISK_SAMPLE_PERIOD;
            is_drawn = false;
        }
        if !is_drawn {
            view.drawn = screen.draw(|canvas| view.draw(canvas))?;
        }
        let is_sampling = scanner.wants_disk_samples() && next_sample < next_scan;
        let wake = if is_sampling { next_sample } else { next_scan };
        let input = screen.next(wake.saturating_duration_since(Instant::now()));
        // A sample changes nothing on the screen.
        is_drawn = is_sampling && Instant::now() >= next_sample && matches!(input, Input::Wake);
        if is_drawn {
            scanner.sample_disk_waits();
            next_sample = Instant::now() + DISK_SAMPLE_PERIOD;
        }
        let decision = match input {
            Input::Key(key) => view.key(key),
            Input::Mouse(event) => view.mouse(event),
            Input::Quit | Input::Hangup => Some(machine::Decision::Quit),
            Input::Wake => None,
            Input::Repaint => {
                screen.forget();
                None
            }
        };
        if let Some(decision) = decision {
            return Ok(decision);
        }
    }
}

/// Runs the warm-up of `setup`, if it has one.
fn warm_up(screen: &mut Screen, mut setup: Setup) -> Result<Setup> {
    setup.warm_up(|elapsed, _| {
        let text = format!("warming up, {}; Esc cancels", Format::Time.show(elapsed.as_nanos() as f64));
        let is_drawn = screen.draw(|canvas| canvas.explain(canvas.buffer.area, &[text])).is_ok();
        match screen.next(Duration::ZERO) {
            Input::Key(key) => is_drawn && key != KeyCode::Esc && keymap::action(key) != Some(Action::Quit),
            input @ (Input::Quit | Input::Hangup) => {
                screen.put_back(input);
                false
            }
            _ => is_drawn,
        }
    })?;
    Ok(setup)
}

/// Lists the `snapshots` of `folder` until the user quits.
pub fn browse_folder(mut screen: Screen, folder: &Path, snapshots: Vec<SnapshotInfo>) -> Result<Outcome> {
    let mut list = SnapshotList::new(folder.into(), snapshots);
    let mut outcome = Outcome::default();
    loop {
        list.drawn = screen.draw(|canvas| list.draw(canvas))?;
        let decision = match screen.next(Duration::MAX) {
            Input::Key(key) => list.key(key),
            Input::Mouse(event) => list.mouse(event),
            Input::Quit | Input::Hangup => Some(snapshot_list::Decision::Quit),
            Input::Wake => None,
            Input::Repaint => {
                screen.forget();
                None
            }
        };
        match decision {
            None => {}
            Some(snapshot_list::Decision::Quit) => return Ok(outcome),
            Some(snapshot_list::Decision::Open(path)) => match formats::open(&path) {
                Ok(recording) => match run::show_file(screen, (path, recording), None, true, &mut outcome)? {
                    Some(returned) => screen = returned,
                    None => return Ok(outcome),
                },
                Err(error) => list.error = Some(format!("{error:#}")),
            },
        }
    }
}
