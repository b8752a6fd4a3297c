//! The locks, files, peers and threads that were waited for, the stacks of the selected one's waiters and holders,
//! and the code that spins.

use ratatui::layout::{Constraint, Layout, Rect};

use super::{code, flame};
use crate::formats::report::main_holder;
use crate::model::{Ability, Basis, Format};
use crate::query::{Awaited, CallTree, Contention, WaitKind, share};
use crate::tui::canvas::{Canvas, Element, Labels, List};
use crate::tui::keymap::{Action, Motion, ViewId};
use crate::tui::state::State;
use crate::tui::theme::{Fill, Tone};
use crate::tui::widgets::table::{Column, Table};
use crate::tui::widgets::{chart, names};

const LOCKS: [Column; 8] = [
    Column::number("WAITED", 8, 0),
    Column::graphic("", 8, 20, 3),
    Column::number("THREADS", 7, 2),
    Column::text("KIND", 12, 15, 1),
    Column::text("FOR", 16, 50, 0),
    Column::text("WAITER", 12, 50, 0),
    Column::text("HOLDER", 12, 50, 1),
    Column::number("PID", 7, 4),
];
const KIND: usize = 3;
const HOLDER: usize = 6;
const PID: usize = 7;
const SPINNERS: [Column; 3] =
    [Column::number("CPU", 8, 0), Column::text("ON", 6, 6, 1), Column::text("FUNCTION", 12, 400, 0)];

fn cursor(state: &State) -> usize {
    state.data.awaited().iter().position(|it| Some(&it.filter) == state.lock.as_ref()).unwrap_or(0)
}

fn list(state: &State, canvas: &mut Canvas, area: Rect) {
    let awaited = state.data.awaited();
    let subject = state.data.time_and_threads();
    let bottom = canvas
        .span(if awaited.is_empty() { "" } else { "WAITED is the sum over all waiting threads" }, Tone::Faint)
        .into();
    let labels = Labels { title: "Locks, files and peers", subject: &subject, bottom, ..Labels::default() };
    let inside = canvas.pane(area, labels);
    if awaited.is_empty() {
        let why = match state.data.recording().meta.access.gap(Ability::WaitStacks) {
            Some(gap) => format!("Locks cannot be told apart: {}", gap.advice()),
            None => "No thread was seen waiting for a lock, a file or a peer.".into(),
        };
        return canvas.explain(inside, &[why]);
    }
    let longest = awaited.iter().map(|it| it.waited).fold(0.0, f64::max);
    let mut columns = LOCKS;
    let widest_kind = awaited.iter().map(|it| it.full_kind().len()).max().unwrap_or(0);
    columns[KIND] = columns[KIND].with_width(widest_kind as u16);
    columns[HOLDER] = columns[HOLDER].shown_if(awaited.iter().any(|it| !it.holders.is_empty()));
    columns[PID] = columns[PID].shown_if(awaited.iter().any(|it| it.lock().is_some()));
    let table = Table {
        cursor: Some(cursor(state)),
        ..Table::new(List::Locks, &columns, awaited.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let it = &awaited[row];
        let (symbol, tone) =
            if it.wait_kind == WaitKind::Idle { ("░", Tone::Border) } else { ("█", Tone::Bad) };
        match column {
            0 => format!("~{}", Format::Time.show(it.waited)).into(),
            1 => chart::bar(canvas, &[(share(it.waited, longest) / 100.0, symbol, tone)], width),
            2 if it.threads == 0 => "-".into(),
            2 => it.threads.to_string().into(),
            KIND => canvas.span(names::cut(&it.full_kind(), width), Tone::Faint).into(),
            4 => match &it.awaited {
                Awaited::Lock(lock) => names::shorten(&lock.to_string(), width).into(),
                Awaited::Endpoint(endpoint) => names::cut_start(&endpoint.to_string(), width).into(),
                thread => names::cut(&thread.to_string(), width).into(),
            },
            5 => names::shorten(it.main_waiter().map_or("", |waiter| &waiter.name), width).into(),
            HOLDER => names::cut_before(&main_holder(it).unwrap_or_default(), " (", width).into(),
            _ => canvas
                .span(it.lock().map(|lock| lock.pid.to_string()).unwrap_or_default(), Tone::Faint)
                .into(),
        }
    });
}

fn spinning(state: &State, canvas: &mut Canvas, area: Rect) {
    let spinners = state.data.spinners();
    let inside = canvas.pane(area, Labels { title: "Spinning", ..Labels::default() });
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

fn stacks(state: &State, canvas: &mut Canvas, area: Rect, labels: Labels, tree: &CallTree) {
    flame::draw_static(state, canvas, area, labels, tree, |node| Fill::Class(tree.class(node)));
}

/// Why nobody is known to have held a lock.
fn no_holders(state: &State, contention: &Contention) -> String {
    match state.data.recording().meta.access.gap(Ability::Wakeups) {
        _ if contention.threads == 0 => "Go's mutexes do not record who holds them.".into(),
        Some(gap) => format!("No owner could be read, and who ends each wait is not known: {}", gap.advice()),
        None => "No owner could be read, and no thread of the target was seen to end these waits.".into(),
    }
}

fn waiters_and_holders(state: &State, canvas: &mut Canvas, area: Rect, contention: &Contention) {
    let [waiters, holders] = &*state.data.waiters_and_holders(contention);
    let holders = holders.as_ref().filter(|tree| tree.total() > 0.0);
    let has_holders =
        holders.is_some() || (contention.lock().is_some() && contention.wait_kind == WaitKind::Contended);
    let [left, right] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Fill(has_holders.into())]).areas(area);
    let subject =
        names::cut_start(&contention.awaited.to_string(), usize::from(left.width).saturating_sub(14));
    if let Some(tree) = waiters {
        stacks(
            state,
            canvas,
            left,
            Labels { title: "Waiters", subject: &subject, ..Labels::default() },
            tree,
        );
    }
    match holders {
        Some(tree) => {
            let subject =
                format!("known for {:.0}% of the wait", share(tree.total(), contention.waited).min(100.0));
            let bottom = canvas.span("→ enlarges", Tone::Faint).into();
            stacks(
                state,
                canvas,
                right,
                Labels { title: "Holders", subject: &subject, bottom, ..Labels::default() },
                tree,
            );
        }
        None if has_holders => {
            let inside = canvas.pane(right, Labels { title: "Holders", ..Labels::default() });
            canvas.explain(inside, &[no_holders(state, contention)]);
        }
        None => {}
    }
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let spinners = state.data.spinners().len();
    let rows = state.data.awaited().len().max(spinners).min(99) as u16;
    let [upper, lower] = Layout::vertical([
        Constraint::Length((rows + 3).max(6).min(area.height * 2 / 5)),
        Constraint::Fill(1),
    ])
    .areas(area);
    if spinners == 0 {
        list(state, canvas, upper);
    } else {
        let [left, right] = Layout::horizontal([Constraint::Fill(2), Constraint::Fill(1)]).areas(upper);
        list(state, canvas, left);
        spinning(state, canvas, right);
    }
    match state.data.awaited().get(cursor(state)) {
        Some(contention) => waiters_and_holders(state, canvas, lower, contention),
        None => _ = canvas.pane(lower, Labels { title: "Waiters", ..Labels::default() }),
    }
}

fn select(state: &mut State, at: usize) {
    state.lock = state.data.awaited().get(at).map(|contention| contention.filter.clone());
}

/// Shows the selected row's waiters in the Flame view, or its holders.
fn follow(state: &mut State, to_holders: bool) {
    let Some(contention) = state.data.awaited().get(cursor(state)) else { return };
    let series =
        if to_holders { state.data.recording().series_of(Basis::Holders) } else { Some(contention.series) };
    flame::set_series(state, series, Some(contention.filter.clone()));
    state.view = ViewId::Flame;
}

pub fn act(state: &mut State, action: Action) -> bool {
    let locks = state.data.awaited();
    match action {
        Action::Move(Motion::Right) if locks.get(cursor(state)).is_some_and(|it| !it.holders.is_empty()) => {
            follow(state, true)
        }
        Action::Move(motion) => {
            select(state, state.drawn.moved(List::Locks, cursor(state), locks.len(), motion))
        }
        Action::Enter => follow(state, false),
        Action::Find(direction) => {
            let names = |at: usize| {
                locks[at]
                    .waiters
                    .iter()
                    .map(|waiter| waiter.function.name.to_string())
                    .chain([locks[at].awaited.to_string()])
            };
            let is_found =
                |at| state.data.matches().is_some_and(|search| names(at).any(|name| search.finds(&name)));
            let Some(at) = direction.find(state.lock.as_ref().map(|_| cursor(state)), locks.len(), is_found)
            else {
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
        Element::Row(List::Locks, _) | Element::Frame { .. } => follow(state, false),
        Element::Row(List::Spinners, at) => {
            if let Some(function) = state.data.spinners().get(at).map(|spinner| spinner.1.function.clone()) {
                code::open(state, function);
            }
        }
        _ => {}
    }
}
