//! The locks that threads waited for, the stacks of the selected one's waiters, and the code that spins.

use ratatui::layout::{Constraint, Layout, Rect};

use super::{code, flame};
use crate::model::{Ability, Format};
use crate::query::{LabelFilter, WaitKind, share};
use crate::tui::canvas::{Canvas, Element, Labels, List};
use crate::tui::keymap::{Action, ViewId};
use crate::tui::state::State;
use crate::tui::theme::{Fill, Tone};
use crate::tui::widgets::table::{Column, Table};
use crate::tui::widgets::{chart, names};

const LOCKS: [Column; 7] = [
    Column::number("WAITED", 8, 0),
    Column::graphic("", 8, 20, 3),
    Column::number("THR", 3, 2),
    Column::text("KIND", 11, 11, 1),
    Column::text("LOCK", 14, 30, 0),
    Column::text("WAITER", 12, 60, 0),
    Column::number("PID", 7, 4),
];
const SPINNERS: [Column; 3] =
    [Column::number("CPU", 8, 0), Column::text("ON", 6, 6, 1), Column::text("FUNCTION", 12, 400, 0)];

fn cursor(state: &State) -> usize {
    state.data.locks().iter().position(|lock| Some(lock.id) == state.lock).unwrap_or(0)
}

fn list(state: &State, canvas: &mut Canvas, area: Rect) {
    let locks = state.data.locks();
    let subject = state.data.time_and_threads();
    let inside = canvas.pane(area, Labels { title: "Locks", subject: &subject, ..Labels::default() });
    if locks.is_empty() {
        let why = match state.data.recording().meta.access.gap(Ability::WaitStacks) {
            Some(gap) => format!("Locks cannot be told apart: {}", gap.advice()),
            None => "No thread was seen waiting for a lock.".into(),
        };
        return canvas.explain(inside, &[why]);
    }
    let longest = locks.iter().map(|lock| lock.waited).fold(0.0, f64::max);
    let table =
        Table { cursor: Some(cursor(state)), ..Table::new(List::Locks, &LOCKS, locks.len(), &state.drawn) };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let it = &locks[row];
        let tone = if it.wait_kind == WaitKind::Idle { Tone::Border } else { Tone::Bad };
        match column {
            0 => format!("~{}", Format::Time.show(it.waited)).into(),
            1 => chart::bar(
                canvas,
                &[(share(it.waited, longest) / 100.0, if tone == Tone::Bad { "█" } else { "░" }, tone)],
                width,
            ),
            2 => it.threads.to_string().into(),
            3 => canvas.span(it.kind(), Tone::Faint).into(),
            4 => names::shorten(&it.lock.to_string(), width).into(),
            5 => names::shorten(it.waiters.first().map_or("", |waiter| &waiter.function.name), width).into(),
            _ => canvas.span(it.lock.pid.to_string(), Tone::Faint).into(),
        }
    });
}

fn spinning(state: &State, canvas: &mut Canvas, area: Rect) {
    let spinners = state.data.spinners();
    let inside = canvas.pane(area, Labels { title: "Spinning", ..Labels::default() });
    if spinners.is_empty() {
        return canvas.explain(inside, &["No sample was in a spin loop or on an atomic."]);
    }
    Table::new(List::Spinners, &SPINNERS, spinners.len(), &state.drawn).draw(
        canvas,
        inside,
        |canvas, row, column, width| {
            let (cause, spinner) = &spinners[row];
            match column {
                0 => format!("~{}", Format::Time.show(spinner.weight)).into(),
                1 => canvas.span(cause.name(), Tone::Faint).into(),
                _ => names::shorten(&spinner.function.name, width).into(),
            }
        },
    );
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let rows = state.data.locks().len().max(state.data.spinners().len()).min(99) as u16;
    let [upper, lower] = Layout::vertical([
        Constraint::Length((rows + 3).max(6).min(area.height * 2 / 5)),
        Constraint::Fill(1),
    ])
    .areas(area);
    let [left, right] = Layout::horizontal([Constraint::Fill(2), Constraint::Fill(1)]).areas(upper);
    list(state, canvas, left);
    spinning(state, canvas, right);
    let lock = state.data.locks().get(cursor(state));
    let subject = lock.map(|lock| lock.lock.to_string()).unwrap_or_default();
    let labels = Labels { title: "Waiters", subject: &subject, ..Labels::default() };
    match lock.map(|lock| state.data.waiters(lock.id)).as_deref() {
        Some(Some(tree)) => {
            flame::draw_static(canvas, lower, labels, tree, |node| Fill::Class(tree.class(node)))
        }
        _ => canvas.pane(lower, labels),
    };
}

fn select(state: &mut State, at: usize) {
    state.lock = state.data.locks().get(at).map(|lock| lock.id);
}

fn follow(state: &mut State) {
    if let Some(id) = state.data.locks().get(cursor(state)).map(|lock| lock.id) {
        flame::set_series(state, state.data.recording().waits(), Some(LabelFilter::Lock(id)));
        state.view = ViewId::Flame;
    }
}

pub fn act(state: &mut State, action: Action) -> bool {
    let locks = state.data.locks();
    match action {
        Action::Move(motion) => {
            select(state, state.drawn.moved(List::Locks, cursor(state), locks.len(), motion))
        }
        Action::Enter => follow(state),
        Action::Find(direction) => {
            let names = |at: usize| {
                locks[at]
                    .waiters
                    .iter()
                    .map(|waiter| waiter.function.name.to_string())
                    .chain([locks[at].lock.to_string()])
            };
            let is_found =
                |at| state.data.matches().is_some_and(|search| names(at).any(|name| search.finds(&name)));
            let Some(at) = direction.find(state.lock.map(|_| cursor(state)), locks.len(), is_found) else {
                return false;
            };
            select(state, at);
        }
        _ => return false,
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    match element {
        Element::Row(List::Locks, at) if at != cursor(state) => select(state, at),
        Element::Row(List::Locks, _) | Element::Frame { .. } => follow(state),
        Element::Row(List::Spinners, at) => {
            if let Some(function) = state.data.spinners().get(at).map(|spinner| spinner.1.function.clone()) {
                code::open(state, function);
            }
        }
        _ => {}
    }
}
