//! Threads, pools or processes in a table.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::thread_detail::{self, usage_history};
use crate::formats::report::process_cells;
use crate::model::{Cause, Figure, Format, Task, Usage};
use crate::query::{Group, GroupStats, Grouping, Rates, StallBasis, ThreadStatus};
use crate::tui::canvas::{Canvas, Element, Labels, List};
use crate::tui::keymap::{Action, ViewId};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::table::{Column, Content, SortOrder, Table, figure};
use crate::tui::widgets::{chart, names};

#[derive(Clone, Copy)]
enum Field {
    Id,
    Name,
    Bar,
    History,
    LastCpu,
    Cause,
    Status,
    /// A figure of the row's process, by its place in [`process_cells`].
    Process(usize),
    Rate(Format, fn(&Rates) -> &Figure),
    /// A figure from a hardware counter. Its column is left out where there is no such counter.
    Counted(Format, fn(&Rates) -> &Figure),
}

const NAME: usize = 1;
const CPU: usize = 2;
const BAR: usize = 3;
const STATUS: usize = 4;
/// A target that uses less than this percentage of a core has next to empty bars.
const IDLE_PERCENT: f64 = 5.0;
/// A column of titles is at least this wide, and at most that.
const TITLE_WIDTHS: (u16, u16) = (18, 44);
/// This is added to the rank of a column that has nothing in it.
const EMPTY_COLUMN_RANK: u8 = 15;
const FIELDS: [(Column, Field); 27] = [
    (Column::number("TID", 7, 2), Field::Id),
    (Column::text("NAME", 10, 16, 0), Field::Name),
    (Column::number("CPU%", 5, 0), Field::Rate(Format::Share, |rates| &rates.cpu)),
    (Column::graphic("", 8, 30, 1), Field::Bar),
    (Column::text("STATE", 14, 36, 3), Field::Status),
    (Column::number("RSS", 8, 4), Field::Process(0)),
    (Column::number("GROWTH", 10, 6), Field::Process(1)),
    (Column::number("USER", 5, 8), Field::Rate(Format::Share, |rates| &rates.user)),
    (Column::number("SYS", 5, 6), Field::Rate(Format::Share, |rates| &rates.system)),
    (Column::number("QUEUE", 5, 5), Field::Rate(Format::Share, |rates| &rates.queued)),
    (Column::number("IPC", 5, 3), Field::Counted(Format::Ratio, |rates| &rates.ipc)),
    (Column::number("STALL", 5, 3), Field::Rate(Format::Share, |rates| &rates.stalled)),
    (Column::graphic("CAUSE", 7, 7, 7), Field::Cause),
    (Column::number("FRONT", 5, 7), Field::Counted(Format::Share, |rates| &rates.frontend)),
    (Column::number("BACK", 5, 7), Field::Counted(Format::Share, |rates| &rates.backend)),
    (Column::number("GHz", 5, 10), Field::Counted(Format::Ratio, |rates| &rates.ghz)),
    (Column::number("BRMIS", 5, 9), Field::Counted(Format::Share, |rates| &rates.branch_misses)),
    (Column::number("$MISS", 5, 9), Field::Counted(Format::Share, |rates| &rates.cache_misses)),
    (Column::number("CNTD%", 5, 13), Field::Counted(Format::Share, |rates| &rates.counted)),
    (Column::number("CS/s", 5, 4), Field::Rate(Format::Count, |rates| &rates.switches)),
    (Column::number("MIG/s", 5, 11), Field::Rate(Format::Count, |rates| &rates.migrations)),
    (Column::number("FLT/s", 5, 9), Field::Rate(Format::Count, |rates| &rates.faults)),
    (Column::number("MAJ/s", 5, 13), Field::Rate(Format::Count, |rates| &rates.major_faults)),
    (Column::number("CYC/s", 5, 14), Field::Counted(Format::Count, |rates| &rates.cycles)),
    (Column::number("INS/s", 5, 14), Field::Counted(Format::Count, |rates| &rates.instructions)),
    (Column::number("ON", 3, 12), Field::LastCpu),
    (Column::graphic("HISTORY", 8, 30, 10), Field::History),
];

/// The thread's id, the process's, or the size of the pool.
fn id(row: &GroupStats) -> i64 {
    match &row.group {
        Group::Thread(key) => key.tid.0.into(),
        Group::Process(pid) => pid.0.into(),
        Group::Pool(_) => row.members.len() as i64,
    }
}

/// Names and ids start ascending, and figures descending.
fn order(state: &State) -> SortOrder {
    let column = state.threads.sort.unwrap_or(CPU);
    SortOrder {
        column,
        is_ascending: matches!(FIELDS[column].1, Field::Id | Field::Name) != state.threads.reversed,
    }
}

fn rows(state: &State) -> Vec<&GroupStats> {
    let mut rows = state.data.rows().iter().collect::<Vec<_>>();
    let SortOrder { column, is_ascending } = order(state);
    rows.sort_by(|a, b| {
        let order = match FIELDS[column].1 {
            Field::Name => a.label().cmp(b.label()),
            Field::LastCpu => a.last_cpu.cmp(&b.last_cpu),
            Field::Rate(_, read) | Field::Counted(_, read) => {
                read(&a.rates).value().unwrap_or(-1.0).total_cmp(&read(&b.rates).value().unwrap_or(-1.0))
            }
            Field::Process(cell) => {
                let amount = |row: &GroupStats| {
                    let resident =
                        &state.data.processes().iter().find(|process| process.pid == row.pid)?.resident;
                    Some(if cell == 0 { resident.last() } else { resident.increase() })
                };
                amount(a).unwrap_or(0.0).total_cmp(&amount(b).unwrap_or(0.0))
            }
            _ => id(a).cmp(&id(b)),
        };
        if is_ascending { order } else { order.reverse() }
    });
    rows
}

fn cursor(state: &State, rows: &[&GroupStats]) -> usize {
    rows.iter().position(|row| Some(&row.group) == state.threads.cursor.as_ref()).unwrap_or(0)
}

fn is_found(state: &State, row: &GroupStats) -> bool {
    state.data.matches().is_some_and(|search| {
        search.finds(row.label()) || search.finds(&row.name) || search.finds(&id(row).to_string())
    })
}

/// Draws a thread's time as a bar, whose whole width stands for `full` percent of a core.
fn bar(canvas: &Canvas, rates: &Rates, full: f64, width: usize) -> Line<'static> {
    let part = |(percent, (symbol, _, tone)): (f64, (_, &str, _))| (percent / full, symbol, tone);
    let parts: Vec<_> = rates.time_parts().into_iter().zip(PARTS).map(part).collect();
    chart::bar(canvas, &parts, width)
}

const PARTS: [(&str, &str, Tone); 5] = [
    ("█", "user", Tone::Good),
    ("▓", "stalled", Tone::Bad),
    ("▒", "kernel", Tone::Kernel),
    ("·", "unknown", Tone::Faint),
    ("░", "queued", Tone::Warning),
];

fn cause(rates: &Rates) -> Option<Cause> {
    rates.estimate.main_cause().filter(|_| rates.estimate.percent().value().is_some())
}

pub fn list(state: &State, canvas: &mut Canvas, area: Rect) {
    let rows = rows(state);
    let has_stalls = state.data.summary().rates.stalled.value().is_some();
    let (title, id_title) = match state.data.query().grouping {
        Grouping::Thread => ("Threads", "TID"),
        Grouping::Pool => ("Pools", "THREADS"),
        Grouping::Process => ("Processes", "PID"),
    };
    let mut legend = Line::default();
    let has_unknown_mode = |row: &&GroupStats| {
        row.rates.system.value().is_none() && row.rates.cpu.value().is_some_and(|cpu| cpu >= 1.0)
    };
    let is_drawn = |tone| match tone {
        Tone::Bad => has_stalls,
        Tone::Faint => rows.iter().any(has_unknown_mode),
        _ => true,
    };
    for (symbol, meaning, tone) in PARTS.into_iter().filter(|part| is_drawn(part.2)) {
        if !legend.spans.is_empty() {
            legend.push_span(Span::raw(" "));
        }
        legend.extend([
            canvas.span(canvas.theme.bar_symbol(symbol), tone),
            canvas.span(format!(" {meaning}"), Tone::Faint),
        ]);
    }
    let unit = match state.data.summary().rates.stall_basis {
        StallBasis::UserTime => String::new(),
        StallBasis::Counted(unit) => format!("stalls in {}", unit.name()),
    };
    let subject = format!("{}, {}", rows.len(), state.data.when());
    let inside = canvas.pane(
        area,
        Labels {
            title,
            subject: &subject,
            bottom: legend,
            bottom_right: canvas.span(unit, Tone::Faint).into(),
            ..Labels::default()
        },
    );

    let sorted = order(state);
    let mut columns = FIELDS.map(|(column, field)| {
        let any = |has: &dyn Fn(&Rates) -> bool| rows.iter().any(|row| has(&row.rates));
        match field {
            Field::Cause => column.shown_if(any(&|rates| cause(rates).is_some())),
            // A column of zeros or of n/a is the first to be dropped for lack of width.
            Field::Rate(_, read) if !any(&|rates| read(rates).value() > Some(0.0)) => {
                Column { rank: column.rank + EMPTY_COLUMN_RANK, ..column }
            }
            _ => column.shown_if(exists(state, field)),
        }
    });
    let longest_name = rows.iter().map(|row| row.label().width()).max().unwrap_or(0).min(999) as u16;
    columns[NAME].min_width = columns[NAME].min_width.max(longest_name.min(inside.width / 3));
    columns[NAME].max_width = columns[NAME].max_width.max(longest_name);
    columns[0].title = id_title;
    if rows.iter().any(|row| row.title.is_some()) {
        let (least, most) = TITLE_WIDTHS;
        (columns[NAME].min_width, columns[NAME].max_width) = ((inside.width / 4).clamp(least, most), most);
    }
    // The threads' states say more than empty bars do.
    if state.data.summary().rates.cpu.value().is_some_and(|cpu| cpu < IDLE_PERCENT) {
        (columns[STATUS].rank, columns[BAR].rank) = (columns[BAR].rank, columns[STATUS].rank);
        if columns[STATUS].min_width > 0 {
            columns[STATUS].min_width =
                (inside.width / 3).clamp(columns[STATUS].min_width, columns[STATUS].max_width);
        }
    }
    columns[sorted.column].rank = 0;
    let full = (rows.iter().map(|row| row.rates.demand()).fold(0.0, f64::max) / 100.0 - 0.05).ceil().max(1.0)
        * 100.0;
    let table = Table {
        cursor: Some(cursor(state, &rows)),
        sorted: Some(sorted),
        ..Table::new(List::Threads, &columns, rows.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, at, column, width| {
        let row = rows[at];
        match FIELDS[column].1 {
            Field::Id => canvas.span(id(row).to_string(), Tone::Faint).into(),
            Field::Name => name(state, canvas, row, width).into(),
            Field::Bar => bar(canvas, &row.rates, full, width),
            Field::History => canvas
                .span(chart::spark(&usage_history(state, row, width, Usage::cpu).0, full), Tone::Good)
                .into(),
            Field::LastCpu => row.last_cpu.map_or("-".into(), |cpu| cpu.to_string()).into(),
            Field::Status => status(state, canvas, row, width).into(),
            Field::Process(cell) => {
                let process = state.data.processes().iter().find(|process| process.pid == row.pid);
                process.map(|process| process_cells(process)[cell].clone()).unwrap_or_default().into()
            }
            Field::Cause => canvas.span(cause(&row.rates).map_or("", Cause::name), Tone::Faint).into(),
            Field::Rate(format, read) | Field::Counted(format, read) => {
                figure(canvas, read(&row.rates), format).into()
            }
        }
    });
}

fn status(state: &State, canvas: &Canvas, row: &GroupStats, width: usize) -> Span<'static> {
    let Some(status) = ThreadStatus::of(&state.data.window(), &row.members) else { return Span::default() };
    let tone = match status {
        ThreadStatus::Running => Tone::Good,
        ThreadStatus::Idle => Tone::Faint,
        ThreadStatus::Waiting { is_deadlocked: true, .. } => Tone::Bad,
        ThreadStatus::Waiting { .. } => Tone::Warning,
    };
    canvas.span(names::cut_before(&status.to_string(), " ← ", width), tone)
}

fn name(state: &State, canvas: &Canvas, row: &GroupStats, width: usize) -> Span<'static> {
    let is_filter = state.data.query().filter.as_ref() == Some(&row.group);
    let name = format!(
        "{}{}{}",
        if is_filter { "● " } else { "" },
        row.label(),
        if row.ended && *row.name != *Task::ENDED { " (ended)" } else { "" }
    );
    let name = names::cut(&name, width);
    if is_found(state, row) {
        canvas.span(name, Tone::Found)
    } else if is_filter {
        canvas.span(name, Tone::Accent).bold()
    } else if row.ended {
        canvas.span(name, Tone::Faint)
    } else {
        name.into()
    }
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let rows = rows(state);
    let selected = rows.get(cursor(state, &rows)).filter(|_| area.height >= 16);
    let spare = area.height.saturating_sub(rows.len().min(999) as u16 + 3);
    let height = if selected.is_some() { spare.clamp(10, (area.height / 2).max(10)) } else { 0 };
    let [upper, lower] = Layout::vertical([Constraint::Fill(1), Constraint::Length(height)]).areas(area);
    list(state, canvas, upper);
    if let Some(selected) = selected {
        thread_detail::draw(state, canvas, lower, selected);
    }
}

fn select(state: &mut State, at: usize) {
    state.threads.cursor = rows(state).get(at).map(|row| row.group.clone());
}

/// Narrows every pane to the row, or widens them again. The Threads view has no pane that would
/// show it, so it goes on to the flame.
fn narrow(state: &mut State, at: usize) {
    select(state, at);
    let filter =
        state.threads.cursor.clone().filter(|group| Some(group) != state.data.query().filter.as_ref());
    if filter.is_some() && state.view == ViewId::Threads {
        state.view = ViewId::Flame;
    }
    state.data.query_mut().filter = filter;
}

fn sort(state: &mut State, column: usize) {
    state.threads.reversed = column == order(state).column && !state.threads.reversed;
    state.threads.sort = Some(column);
}

fn exists(state: &State, field: Field) -> bool {
    match field {
        Field::Counted(_, read) => read(&state.data.summary().rates).value().is_some(),
        Field::Status => state.data.recording().waits().is_some(),
        Field::Process(_) => {
            state.data.query().grouping == Grouping::Process && !state.data.processes().is_empty()
        }
        _ => true,
    }
}

fn is_sortable(state: &State, column: usize) -> bool {
    let (Column { content, .. }, field) = FIELDS[column];
    content != Content::Graphic && !matches!(field, Field::Status) && exists(state, field)
}

pub fn act(state: &mut State, action: Action) -> bool {
    let rows = rows(state);
    let at = cursor(state, &rows);
    let length = rows.len();
    match action {
        Action::Move(motion) => select(state, state.drawn.moved(List::Threads, at, length, motion)),
        Action::Enter => narrow(state, at),
        Action::Sort(direction) => sort(
            state,
            direction
                .find(Some(order(state).column), FIELDS.len(), |column| is_sortable(state, column))
                .unwrap_or(CPU),
        ),
        Action::Reverse => state.threads.reversed ^= true,
        Action::Find(direction) => {
            match direction
                .find(state.threads.cursor.as_ref().map(|_| at), length, |at| is_found(state, rows[at]))
            {
                Some(at) => select(state, at),
                None => state.found_nothing(),
            }
        }
        _ => return false,
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    match element {
        Element::Row(List::Threads, at)
            if state.view == ViewId::Overview || at == cursor(state, &rows(state)) =>
        {
            narrow(state, at)
        }
        Element::Row(List::Threads, at) => select(state, at),
        Element::Heading(List::Threads, column) if is_sortable(state, column) => sort(state, column),
        _ => {}
    }
}
