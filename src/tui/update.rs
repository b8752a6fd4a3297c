//! Changes the state for each input, and returns the [`Effect`] that the caller has to carry out.

use std::path::PathBuf;

use crossterm::event::{KeyCode, MouseButton, MouseEvent, MouseEventKind};

use super::canvas::{Element, List};
use super::data::Baseline;
use super::effect::Effect;
use super::keymap::{self, Action, Direction, Motion, ViewId};
use super::state::{Choices, FlameState, Menu, State, WINDOWS};
use super::theme::Tone;
use super::views::{self, findings, time};
use super::widgets::help;
use super::{export, menu};
use crate::formats::shown;
use crate::model::{Origin, Span, Tracer};
use crate::process::OutputLines;
use crate::query::{Grouping, Latency, Window};
use crate::session::{Command, Status};

pub fn published(state: &mut State, status: Status, output: Option<OutputLines>) {
    // When the run ends, widen the default window to the whole run.
    if status.end.is_some()
        && state.status.end.is_none()
        && state.data.query().window == WINDOWS[0]
        && !state.paused
    {
        state.data.query_mut().window = Window::Whole;
    }
    state.status = status;
    if !state.paused {
        state.data.set_recording(&state.status.recording);
        state.output = output;
        state.notes.advance(&state.status.recording.meta, state.status.recording.duration());
    }
}

pub fn saved(state: &mut State, result: anyhow::Result<PathBuf>) {
    match result {
        Ok(path) => {
            state.say(Tone::Good, format!("saved {}; c compares with it", shown(&path)));
            state.saved.push(path);
            state.stale_baseline = true;
        }
        Err(error) => state.say(Tone::Bad, format!("{error:#}")),
    }
}

pub fn opened(state: &mut State, result: anyhow::Result<Baseline>) {
    match result {
        Ok(baseline) => state.set_baseline(baseline),
        Err(error) => state.say(Tone::Warning, format!("{error:#}")),
    }
}

pub fn exported(state: &mut State, result: anyhow::Result<PathBuf>) {
    match result {
        Ok(path) => state.say(Tone::Good, format!("wrote {}", shown(&path))),
        Err(error) => state.say(Tone::Bad, format!("{error:#}")),
    }
}

pub fn key(state: &mut State, key: KeyCode) -> Option<Effect> {
    state.message = None;
    // A file has no clock to time its notes by.
    if state.file.is_some() {
        state.notes.dismiss(&state.status.recording.meta);
    }
    if state.menu.is_some() {
        return menu::key(state, key);
    } else if state.types_to_command() {
        return views::output::type_key(state, key).map(Effect::Type);
    } else if state.typing {
        if keymap::edit(&mut state.data.query_mut().search, key) {
            return None;
        }
        state.typing = false;
        match key {
            KeyCode::Esc => state.data.query_mut().search.clear(),
            KeyCode::Enter if state.data.query().search.is_empty() => {}
            KeyCode::Enter => return act(state, Action::Find(Direction::Forward)),
            _ => return act(state, keymap::action(key)?),
        }
        return None;
    }
    act(state, keymap::action(key)?)
}

pub fn mouse(state: &mut State, event: MouseEvent) -> Option<Effect> {
    let action = match event.kind {
        MouseEventKind::ScrollUp => Action::Move(Motion::Up),
        MouseEventKind::ScrollDown => Action::Move(Motion::Down),
        MouseEventKind::Down(MouseButton::Right) => Action::Back,
        MouseEventKind::Down(MouseButton::Left) => match state.drawn.at((event.column, event.row).into())? {
            Element::Button(action) => action,
            element if state.menu.is_some() => return menu::click(state, element),
            element => {
                state.message = None;
                state.typing = false;
                (views::of(state.view).click)(state, element);
                return None;
            }
        },
        _ => return None,
    };
    state.message = None;
    state.typing = false;
    act(state, action)
}

fn act(state: &mut State, action: Action) -> Option<Effect> {
    state.gives_keys_to_command = false;
    match action {
        Action::Quit => return Some(Effect::Quit),
        Action::Repaint => return Some(Effect::Repaint),
        _ if state.menu.is_some() => return menu::act(state, action),
        Action::Help => state.help = state.help.is_none().then_some(0),
        Action::Back | Action::Enter if state.help.is_some() => state.help = None,
        Action::Move(motion) if state.help.is_some() => {
            state.help = Some(state.drawn.scrolled(List::Help, help::MAX_LINES, motion));
        }
        Action::Compare if state.view == ViewId::Compare && !state.stale_baseline => {
            return Some(Effect::List { quick: false });
        }
        Action::Compare if state.view != ViewId::Compare && state.data.query().range.is_some() => {
            menu::compare_with_range(state)
        }
        Action::Export => state.menu = Some(Menu { choices: Choices::Exports, cursor: 0, draft: None }),
        Action::Copy => return Some(Effect::Copy(export::copy(state))),
        Action::Compare => return show(state, ViewId::Compare),
        Action::Show(view) => return show(state, view),
        Action::CycleView(direction) => {
            let views: Vec<_> = views::available(state).map(|view| view.id).collect();
            let next = direction.step(views.iter().position(|&view| view == state.view), views.len())?;
            return show(state, views[next]);
        }
        Action::Snapshot => {
            state.say(Tone::Faint, "saving");
            return Some(Effect::Save(state.data.recording().clone()));
        }
        Action::Ptrace => return state.status.offers_ptrace.then_some(Effect::Send(Command::UsePtrace)),
        Action::RequestPerfMaps => {
            return state.status.offers_perf_maps.then_some(Effect::AllowMapRequests);
        }
        Action::Pause => state.paused = !state.paused && state.is_live(),
        Action::Search => {
            state.typing = true;
            state.help = None;
            state.data.query_mut().search.clear();
        }
        Action::Find(_) if state.data.query().search.is_empty() => {
            state.say(Tone::Faint, "press / to search")
        }
        Action::Window | Action::Shift(_) | Action::Stretch(_) if !state.data.recording().has_duration() => {
            state.say(Tone::Faint, "the imported file does not say when its samples were taken")
        }
        Action::Window => {
            let current = WINDOWS.iter().position(|&window| window == state.data.query().window);
            let mut query = state.data.query_mut();
            if query.range.take().is_none() {
                query.window = WINDOWS[Direction::Forward.step(current, WINDOWS.len())?];
            }
        }
        Action::Invert => {
            state.data.query_mut().inverted ^= true;
            state.flame = FlameState::default();
            state.chart = None;
        }
        Action::Mode => menu::list_flames(state),
        Action::Chart => views::chart::toggle(state),
        Action::Unfold => toggle_folds(state),
        Action::Idle => toggle_idle(state),
        Action::InterpreterFrames => toggle_interpreter_frames(state),
        Action::AdjustLoad(adjustment) => {
            return views::load::adjust(state, adjustment)
                .then_some(Effect::Send(Command::AdjustLoad(adjustment)));
        }
        Action::TimeCalls => return time_calls(state),
        Action::Shift(direction) => time::shift(state, direction),
        Action::Stretch(direction) => time::stretch(state, direction),
        Action::Colour => {
            state.colours_stalls ^= true;
            if !matches!(state.view, ViewId::Overview | ViewId::Flame) {
                return show(state, ViewId::Flame);
            }
        }
        Action::Finding => {
            findings::next(state);
            return show(state, ViewId::Overview);
        }
        Action::Group => {
            state.data.query_mut().grouping = match state.data.query().grouping {
                Grouping::Thread => Grouping::Pool,
                Grouping::Pool => Grouping::Process,
                Grouping::Process => Grouping::Thread,
            };
        }
        Action::CycleThread(direction) => cycle_filter(state, direction),
        action => match ((views::of(state.view).act)(state, action), action) {
            (false, Action::Back) => return back(state),
            (false, Action::Find(_)) => state.found_nothing(),
            _ => {}
        },
    }
    None
}

fn show(state: &mut State, view: ViewId) -> Option<Effect> {
    if !views::available(state).any(|available| available.id == view) {
        state.say(Tone::Faint, "only a command that stalltop launched has its output here");
        return None;
    }
    if let Some(function) = views::selected_function(state).filter(|_| view == ViewId::Code) {
        views::code::open(state, function);
    }
    state.view = view;
    state.help = None;
    match state.saved.last().filter(|_| state.stale_baseline) {
        _ if view != ViewId::Compare => None,
        Some(path) => Some(Effect::Open(path.clone())),
        None => state.data.baseline().is_none().then_some(Effect::List { quick: true }),
    }
}

fn toggle_folds(state: &mut State) {
    state.shows_all_frames ^= true;
    let what = if state.shows_all_frames {
        "every frame has its own row"
    } else {
        "runs of frames that say little are folded"
    };
    state.say(Tone::Faint, what);
}

fn toggle_idle(state: &mut State) {
    state.data.query_mut().hides_idle ^= true;
    let has_waits = state.data.window().basis().has_waits() || state.view == ViewId::Locks;
    let what = if state.data.query().hides_idle { "hidden" } else { "shown" };
    state.say(
        Tone::Faint,
        format!("waits for work are {what}{}", if has_waits { "" } else { "; m goes to the off-CPU flame" }),
    );
}

fn toggle_interpreter_frames(state: &mut State) {
    if !state.data.window().can_fold() {
        return state.say(Tone::Faint, "no Java, Python, Ruby or JavaScript functions have been recorded");
    }
    state.data.query_mut().shows_interpreter ^= true;
    let what = if state.data.query().shows_interpreter { "shown" } else { "folded" };
    state.say(Tone::Faint, format!("the interpreter's own frames are {what}"));
}

fn time_calls(state: &mut State) -> Option<Effect> {
    let selected = views::selected_function(state);
    let is_native = selected.as_ref().is_none_or(|function| {
        matches!(function.origin, Origin::Application | Origin::Library)
            || function.origin == Origin::Interpreter
    });
    let shown = state.selected_latency().function().filter(|_| state.view == ViewId::Latency).cloned();
    let complaint = match selected.map(|function| function.name).or(shown) {
        _ if !state.is_live() => "only a running target can be timed",
        None => "select a function in the Flame or Hot view first",
        Some(_) if !is_native => "only native code in user mode can be timed",
        Some(name) => {
            let last = state.status.recording.intervals.last();
            let is_timed = last.is_some_and(|last| last.coverage.contains_key(&Tracer::Calls(name.clone())));
            state.say(
                Tone::Good,
                if is_timed { format!("stopped timing {name}") } else { format!("timing {name}; d stops") },
            );
            state.view = ViewId::Latency;
            state.help = None;
            state.slow_calls = None;
            state.latency = Some(Latency::Of(Span::Call(name.clone())));
            return Some(Effect::Send(Command::Time(name)));
        }
    };
    state.say(Tone::Faint, complaint);
    None
}

/// Moves the filter through the threads that are in the flame graph, in a stable order, and then back to all
/// threads.
fn cycle_filter(state: &mut State, direction: Direction) {
    let has_waits = state.data.window().basis().has_waits();
    let has_threads = state.data.recording().has_threads();
    let ran = state
        .data
        .rows()
        .iter()
        .filter(|row| has_threads && (has_waits || row.rates.cpu.value() != Some(0.0)));
    let mut filters: Vec<_> = ran.map(|row| Some(row.group.clone())).chain([None]).collect();
    filters.sort();
    let current = filters.iter().position(|filter| *filter == state.data.query().filter);
    state.data.query_mut().filter =
        direction.step(current, filters.len()).and_then(|next| filters.swap_remove(next));
}

fn back(state: &mut State) -> Option<Effect> {
    if !state.data.query().search.is_empty() {
        state.data.query_mut().search.clear();
    } else if state.data.query().label_filter.is_some() {
        views::flame::set_series(state, None, None);
    } else if state.data.query_mut().range.take().is_none()
        && state.data.query_mut().filter.take().is_none()
        && state.flame.cursor.take().is_none()
    {
        return state.can_return.then_some(Effect::Return);
    }
    None
}
