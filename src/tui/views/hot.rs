//! Functions by their share, the callers and callees of one, and the share of each source.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::flame;
use crate::formats::report;
use crate::model::{Format, Function, Origin, Unit};
use crate::query::{CallersAndCallees, CodeSource, FrameClass, HotFunction};
use crate::tui::canvas::{Canvas, Element, Labels, List};
use crate::tui::keymap::{Action, Direction, Motion, ViewId};
use crate::tui::state::{Focus, State};
use crate::tui::theme::Tone;
use crate::tui::widgets::table::{self, Column, SortOrder, Table};
use crate::tui::widgets::{chart, names};

const COLUMNS: [Column; 11] = [
    Column::number("SELF%", 6, 0),
    Column::number("TOTAL%", 7, 0),
    Column::number("WAIT SUM", 9, 1),
    Column::number("TIME", 8, 6),
    Column::graphic("", 10, 20, 3),
    Column::text("STALL%", 14, 14, 1),
    Column::number("IPC", 5, 1),
    Column::number("CYCLES", 6, 4),
    Column::number("INSTR", 6, 4),
    Column::text("FUNCTION", 26, 400, 0),
    Column::text("MODULE", 12, 20, 2),
];
/// The columns of the side panes. The last three are for sources, and need hardware counters.
const SHARES: [Column; 6] = [
    Column::number("", 5, 0),
    Column::graphic("", 8, 10, 3),
    Column::text("", 10, 400, 0),
    Column::number("IPC", 5, 1),
    Column::number("CYCLES", 6, 2),
    Column::number("INSTR", 6, 2),
];
const PANES: [List; 4] = [List::Functions, List::Callers, List::Callees, List::Sources];

/// The column of waits, the last that can be sorted by.
const WAIT: usize = 2;
const STALL: usize = 5;

fn wait(state: &State, function: &Function) -> f64 {
    state.data.waits().get(function).copied().unwrap_or(0.0)
}

fn functions(state: &State) -> Vec<&HotFunction> {
    let mut functions: Vec<_> = state.data.hot().functions.iter().chain(state.data.only_waiting()).collect();
    match state.hot.sort {
        0 => {}
        WAIT => functions.sort_by(|a, b| wait(state, &b.function).total_cmp(&wait(state, &a.function))),
        _ => functions.sort_by(|a, b| b.total.total_cmp(&a.total)),
    }
    functions
}

fn cursor(state: &State, functions: &[&HotFunction]) -> usize {
    functions.iter().position(|hot| Some(&hot.function) == state.hot.cursor.as_ref()).unwrap_or(0)
}

fn tone(class: FrameClass) -> Tone {
    match class {
        FrameClass::Code(Origin::Application | Origin::ManagedProgram) => Tone::Warning,
        FrameClass::Code(Origin::Library | Origin::ManagedPackage) => Tone::Accent,
        FrameClass::Code(Origin::Kernel) => Tone::Kernel,
        FrameClass::Code(
            Origin::Jit | Origin::Interpreter | Origin::Interpreted | Origin::ManagedRuntime,
        ) => Tone::Good,
        FrameClass::Code(Origin::Marker) => Tone::Faint,
        FrameClass::RuntimeWork(_) => Tone::Bad,
        FrameClass::Wait => Tone::Faint,
    }
}

fn is_found(state: &State, hot: &HotFunction) -> bool {
    state.data.matches().is_some_and(|matches| matches.finds(&hot.function.name))
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let functions = functions(state);
    let subject = state.data.subject();
    let mut labels = Labels { title: "Hot", subject: &subject, ..Labels::default() };
    let at = cursor(state, &functions);
    let Some(selected) = functions.get(at) else {
        let inside = canvas.pane(area, labels);
        return canvas.explain(inside, &flame::empty_reason(state));
    };
    let thirds = [Constraint::Fill(1); 3];
    let (main, sides): (_, [Rect; 3]) = if area.width >= 130 {
        let [main, side] = Layout::horizontal([Constraint::Fill(2), Constraint::Fill(1)]).areas(area);
        (main, Layout::vertical(thirds).areas(side))
    } else {
        let [main, side] = Layout::vertical([Constraint::Fill(2), Constraint::Fill(1)]).areas(area);
        (main, Layout::horizontal(thirds).areas(side))
    };
    labels.top_right = flame::matched(state, canvas).unwrap_or_default();
    let place = canvas.span(format!("  {}", flame::line_or_module(state, &selected.function)), Tone::Faint);
    let name =
        names::shorten(&selected.function.name, usize::from(main.width).saturating_sub(place.width() + 4));
    labels.bottom = vec![name.clone().bold(), place].into();
    let inside = canvas.pane(main, labels);
    let inside = flame::footnote(canvas, inside, Some(&selected.function), &name);
    let mut columns = COLUMNS;
    let costs = state.data.costs();
    columns[WAIT] = columns[WAIT].shown_if(!state.data.waits().is_empty());
    columns[STALL] = columns[STALL].shown_if(state.data.window().is_cpu_time());
    columns[3].title = match state.data.window().unit() {
        Unit::Nanoseconds => "TIME",
        Unit::Count => "COUNT",
        Unit::Bytes => "BYTES",
    };
    for column in &mut columns[6..9] {
        *column = column.shown_if(costs.has_counts);
    }
    let table = Table {
        cursor: Some(at),
        sorted: Some(SortOrder::descending(state.hot.sort)),
        ..Table::new(List::Functions, &columns, functions.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let hot = functions[row];
        let function = &functions[row].function;
        match column {
            0 => Format::Share.show(hot.own).into(),
            1 => Format::Share.show(hot.total).into(),
            WAIT => match wait(state, function) {
                0.0 => canvas.span("-", Tone::Faint).into(),
                time => format!("~{}", Format::Time.show(time)).into(),
            },
            3 => {
                let share = if state.hot.sort == 1 { hot.total } else { hot.own };
                canvas
                    .span(state.data.window().show(share / 100.0 * state.data.tree().total()), Tone::Faint)
                    .into()
            }
            4 => {
                let below = ((hot.total - hot.own) / 100.0, "░", Tone::Border);
                chart::bar(
                    canvas,
                    &[(hot.own / 100.0, "█", tone(FrameClass::Code(function.origin))), below],
                    width,
                )
            }
            5 => {
                let stalls = costs.function(function).stalls;
                let text = report::stalled(&stalls.percent(), &stalls, Format::Share);
                canvas.span(text, Tone::of_share(stalls.percent().value().unwrap_or(0.0))).into()
            }
            6 => table::figure(canvas, &costs.function(function).ipc(), Format::Ratio).into(),
            7 => table::figure(canvas, &costs.function(function).cycles(), Format::Count).into(),
            8 => table::figure(canvas, &costs.function(function).instructions(), Format::Count).into(),
            9 if is_found(state, hot) => {
                canvas.span(names::shorten(&function.name, width), Tone::Found).into()
            }
            9 => names::shorten(&function.name, width).into(),
            _ => canvas
                .span(names::cut(&function.module, width), tone(FrameClass::Code(function.origin)))
                .into(),
        }
    });

    let callers_and_callees = state.data.callers_and_callees(&selected.function);
    let [callers, callees] = [&callers_and_callees.callers, &callers_and_callees.callees].map(|list| {
        list.iter()
            .map(|(function, share)| (&*function.name, FrameClass::Code(function.origin), *share))
            .collect()
    });
    let labels = Vec::from_iter(state.data.sources().iter().map(CodeSource::label));
    let sources = state.data.sources().iter().zip(&labels);
    let sources = sources.map(|(source, label)| (label.as_str(), source.class, source.own)).collect();
    let lists: [(_, Vec<_>); 3] = [("Callers", callers), ("Callees", callees), ("Sources", sources)];
    for (((title, rows), area), &list) in lists.into_iter().zip(sides).zip(&PANES[1..]) {
        let inside = canvas.pane(area, Labels { title, ..Labels::default() });
        shares(state, canvas, inside, list, &rows);
    }
}

fn shares(state: &State, canvas: &mut Canvas, area: Rect, list: List, rows: &[(&str, FrameClass, f64)]) {
    let Some(last) = rows.len().checked_sub(1) else { return canvas.explain(area, &["none"]) };
    let cursor = (state.hot.focus.list == list).then_some(state.hot.focus.row.min(last));
    let columns = &SHARES[..if list == List::Sources && state.data.costs().has_counts { 6 } else { 3 }];
    let table = Table {
        cursor,
        top: cursor.map_or(0, |_| state.drawn.rows(list).start),
        ..Table::new(list, columns, rows.len(), &state.drawn)
    };
    table.draw(canvas, area, |canvas, row, column, width| {
        let (name, class, share) = rows[row];
        match column {
            0 => Format::Percent.show(share).into(),
            1 => chart::bar(canvas, &[(share / 100.0, "█", tone(class))], width),
            2 => Line::from(Span::from(names::shorten(name, width))),
            _ => {
                let cost = state.data.costs().module(&name.into());
                let figures = [
                    (cost.ipc(), Format::Ratio),
                    (cost.cycles(), Format::Count),
                    (cost.instructions(), Format::Count),
                ];
                table::figure(canvas, &figures[column - 3].0, figures[column - 3].1).into()
            }
        }
    });
}

/// The functions in a side pane.
fn callers_and_callees(state: &State, list: List) -> Vec<Function> {
    let functions = functions(state);
    let Some(selected) = functions.get(cursor(state, &functions)) else { return Vec::new() };
    let CallersAndCallees { callers, callees } = &*state.data.callers_and_callees(&selected.function);
    (if list == List::Callers { callers } else { callees })
        .iter()
        .map(|neighbour| neighbour.0.clone())
        .collect()
}

fn length(state: &State, list: List) -> usize {
    match list {
        List::Functions => functions(state).len(),
        List::Sources => state.data.sources().len(),
        _ => callers_and_callees(state, list).len(),
    }
}

fn select(state: &mut State, row: usize) {
    state.hot.cursor = functions(state).get(row).map(|hot| hot.function.clone());
    state.hot.focus = Focus::top_of(List::Functions);
}

/// Follows the selected row: from a function to its frame in the flame graph, from a caller or callee to its own
/// callers and callees, and from a source to its hottest function.
fn follow(state: &mut State, at: usize) {
    let Focus { list, row } = state.hot.focus;
    match list {
        List::Functions => {
            if let Some(function) = functions(state).get(at).map(|hot| hot.function.clone()) {
                if state.data.only_waiting().iter().any(|hot| hot.function == function) {
                    flame::set_series(state, state.data.recording().waits(), None);
                }
                flame::go_to(state, &function);
                state.view = ViewId::Flame;
            }
        }
        List::Sources => {
            let Some(source) = state.data.sources().get(row) else { return };
            // A tier of a runtime is no module, so it leads to the hottest function of its class.
            let functions = functions(state);
            let in_module = functions.iter().position(|hot| hot.function.module == source.name);
            let in_class = || functions.iter().position(|hot| FrameClass::of(&hot.function) == source.class);
            select(state, in_module.or_else(in_class).unwrap_or(at));
        }
        _ => {
            state.hot.cursor = callers_and_callees(state, list).into_iter().take(row + 1).next_back();
            state.hot.focus = Focus::top_of(if length(state, list) > 0 { list } else { List::Functions });
        }
    }
}

pub fn act(state: &mut State, action: Action) -> bool {
    let at = cursor(state, &functions(state));
    let Focus { list: focus, row } = state.hot.focus;
    match action {
        Action::Move(side @ (Motion::Left | Motion::Right)) => {
            let direction = if side == Motion::Left { Direction::Backward } else { Direction::Forward };
            select(state, at);
            let next = direction.find(PANES.iter().position(|&pane| pane == focus), PANES.len(), |next| {
                length(state, PANES[next]) > 0
            });
            state.hot.focus = Focus::top_of(PANES[next.unwrap_or(0)]);
        }
        Action::Move(motion) if focus == List::Functions => {
            select(state, state.drawn.moved(focus, at, length(state, focus), motion))
        }
        Action::Move(motion) => {
            state.hot.focus.row = state.drawn.moved(focus, row, length(state, focus), motion)
        }
        Action::Enter => follow(state, at),
        Action::Back if focus != List::Functions => select(state, at),
        Action::Sort(direction) => {
            state.hot.sort = direction.step(Some(state.hot.sort), WAIT + 1).unwrap_or(0)
        }
        Action::Find(direction) => {
            let functions = functions(state);
            let from = state.hot.cursor.as_ref().map(|_| at);
            match direction.find(from, functions.len(), |row| is_found(state, functions[row])) {
                Some(row) => select(state, row),
                None => state.found_nothing(),
            }
        }
        _ => return false,
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    let at = cursor(state, &functions(state));
    match element {
        Element::Heading(List::Functions, column @ ..=WAIT) => state.hot.sort = column,
        Element::Row(List::Functions, row) if row != at || state.hot.focus.list != List::Functions => {
            select(state, row)
        }
        Element::Row(list, row) if PANES.contains(&list) => {
            state.hot.focus = Focus { list, row };
            follow(state, at);
        }
        _ => {}
    }
}
