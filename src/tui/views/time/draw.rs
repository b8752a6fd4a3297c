//! Draws the timeline and the heat map over one axis, and the spikes below them.

use std::sync::Arc;

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::{Line, Span};

use super::cursor;
use crate::model::{Format, Histogram, Interval, Nanos, WaitReason};
use crate::query::{Group, Scope, ThreadStates};
use crate::tui::canvas::{Canvas, Element, Labels, List, row};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::table::{Column, Table, scrollbar};
use crate::tui::widgets::{chart, names};

/// A state that took less than this share of a column's time is not drawn.
const VISIBLE: f64 = 0.03;
/// From the smallest share of a column to the largest.
const SHADES: [&str; 4] = ["░", "▒", "▓", "█"];
/// Each state has a name, a letter for terminals without colour, a tone, and the waits that it covers.
const STATES: [(&str, &str, Tone, &[WaitReason]); 5] = [
    ("running", "#", Tone::Good, &[]),
    ("queued", "q", Tone::Warning, &[WaitReason::Cpu]),
    ("lock", "L", Tone::Bad, &[WaitReason::Lock]),
    ("I/O", "o", Tone::Kernel, &[WaitReason::Disk, WaitReason::Network, WaitReason::Pipe]),
    ("asleep", "z", Tone::Border, &[WaitReason::Sleep, WaitReason::Other]),
];
const SPIKES: [Column; 6] = [
    Column::number("AT", 8, 0),
    Column::number("UTC", 8, 3),
    Column::text("OF", 13, 30, 1),
    Column::number("PEAK", 7, 0),
    Column::number("USUAL", 7, 2),
    Column::text("MOST OF IT IN", 20, 400, 0),
];

/// The width of the names to the left of the columns, in a pane of this width.
fn margin(width: u16) -> u16 {
    if width >= 120 { 28 } else { 20 }
}

struct TimeColumn<'a> {
    /// The middle of the column's time.
    time: Nanos,
    intervals: &'a [Arc<Interval>],
    is_selected: bool,
}

fn steps<'a>(state: &State, scope: &Scope<'a>, width: u16) -> Vec<TimeColumn<'a>> {
    let at = |halves: u16| {
        scope.start() + Nanos((scope.length().0 as f64 * f64::from(halves) / f64::from(2 * width)) as u64)
    };
    let step = |column: u16| {
        let all = scope.intervals;
        let time = at(2 * column + 1);
        let around = all.partition_point(|interval| interval.end <= time).min(all.len().saturating_sub(1));
        // Each interval is in at least one column, however many there are.
        let before = |time: Nanos| {
            all.partition_point(|interval| Nanos(interval.start.0.midpoint(interval.end.0)) < time)
        };
        let intervals = &all
            [before(at(2 * column)).min(around)..before(at(2 * column + 2)).max(around + 1).min(all.len())];
        let is_inside = |(from, to): (Nanos, Nanos)| {
            intervals.iter().any(|interval| interval.start < to && from < interval.end)
        };
        TimeColumn { time, intervals, is_selected: state.data.query().range.is_some_and(is_inside) }
    };
    (0..width).map(step).collect()
}

/// Draws the largest state that is not idle, as high as its share. Sleep is drawn low.
fn cell(canvas: &Canvas, states: &ThreadStates) -> Span<'static> {
    let part = |reasons: &[WaitReason]| {
        if reasons.is_empty() {
            states.running
        } else {
            reasons.iter().map(|&reason| states.held_up(reason)).sum()
        }
    };
    let shares = STATES.map(|(_, letter, tone, reasons)| (part(reasons) / states.total(), letter, tone));
    // A little work matters more than much sleep.
    let rank = |state: &(f64, &str, Tone)| if state.2 == Tone::Border { state.0 / 8.0 } else { state.0 };
    match shares.into_iter().filter(|state| state.0 >= VISIBLE).max_by(|a, b| rank(a).total_cmp(&rank(b))) {
        Some(state) if canvas.theme.has_shades() => {
            canvas.span(chart::spark(&[Some(rank(&state))], 1.0), state.2)
        }
        Some((_, letter, tone)) => canvas.span(letter, tone),
        None => canvas.span(if states.total() > 0.0 { "·" } else { " " }, Tone::Border),
    }
}

/// Draws a row's name, and returns the area for its columns.
fn heading(canvas: &mut Canvas, line: Rect, name: Line) -> Rect {
    let [left, columns] = Layout::horizontal([Constraint::Length(margin(line.width)), Constraint::Fill(1)])
        .spacing(1)
        .areas(line);
    canvas.line(left, name);
    columns
}

fn axis(canvas: &mut Canvas, line: Rect, scope: &Scope, steps: &[TimeColumn]) {
    let line = heading(canvas, line, Line::default());
    let seconds = scope.length().seconds();
    let lengths = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 86_400].map(f64::from);
    let every = lengths
        .into_iter()
        .find(|every| every / seconds * steps.len() as f64 >= 8.0)
        .unwrap_or(seconds / 4.0);
    for tick in ((scope.start().seconds() / every).ceil() as u64..)
        .take(steps.len())
        .map(|count| count as f64 * every)
    {
        let column = ((tick - scope.start().seconds()) / seconds * steps.len() as f64).round() as u16;
        let label = format!("{tick:.0} s");
        if usize::from(column) + label.len() < steps.len() {
            canvas.line(
                Rect { x: line.x + column, width: line.width - column, ..line },
                vec![canvas.span("▏", Tone::Border), canvas.span(label, Tone::Faint)],
            );
        }
    }
    for (_, place) in steps.iter().zip(line.columns()).filter(|step| step.0.is_selected) {
        canvas.buffer.set_style(place, canvas.theme.selected());
    }
}

fn mark(canvas: &mut Canvas, inside: Rect, steps: &[TimeColumn]) {
    for (step, place) in steps.iter().zip(inside.columns().skip(usize::from(margin(inside.width)) + 1)) {
        canvas.mark(place, Element::Moment(step.time));
    }
}

fn threads(state: &State, canvas: &mut Canvas, area: Rect, scope: &Scope, steps: &[TimeColumn]) {
    let mut legend = Line::default();
    for (meaning, letter, tone, _) in STATES {
        let sample = if canvas.theme.has_shades() { "■" } else { letter };
        legend.extend([
            canvas.span(sample, tone),
            canvas.span(format!(" {meaning}"), Tone::Faint),
            Span::raw(" "),
        ]);
    }
    legend.extend([canvas.span("·", Tone::Border), canvas.span(" idle", Tone::Faint)]);
    let subject = state.data.time_and_threads();
    let inside =
        canvas.pane(area, Labels { title: "Time", subject: &subject, bottom: legend, ..Labels::default() });
    let rows = state.data.timeline_rows();
    let height = usize::from(inside.height.saturating_sub(1));
    let top = state.timeline_top.min(rows.len().saturating_sub(height));
    for (at, thread) in rows.iter().enumerate().skip(top).take(height) {
        let line = row(inside, at - top);
        let id = match thread.group {
            Group::Thread(key) => format!(" {}", key.tid),
            Group::Process(pid) => format!(" {pid}"),
            Group::Pool(_) => String::new(),
        };
        let room = usize::from(margin(inside.width)).saturating_sub(1 + id.len());
        let name = format!(" {:<room$}", names::cut(thread.label(), room));
        let columns = heading(canvas, line, vec![name.into(), canvas.span(id, Tone::Faint)].into());
        let cells: Line = steps
            .iter()
            .map(|step| cell(canvas, &ThreadStates::of(scope, step.intervals, &thread.members)))
            .collect();
        canvas.line(columns, cells);
        canvas.mark(line, Element::Row(List::Timeline, at));
    }
    scrollbar(canvas, Rect { height: height as u16, ..inside }, top, rows.len());
    axis(canvas, row(inside, height), scope, steps);
    mark(canvas, inside, steps);
}

fn heat_map(state: &State, canvas: &mut Canvas, area: Rect, scope: &Scope, steps: &[TimeColumn]) {
    let kind = state.selected_latency();
    let mut legend = Line::from(canvas.span("of each column:", Tone::Faint));
    for (shade, share) in SHADES.into_iter().zip(["<1%", "<10%", "<50%", "more"]) {
        legend.extend([
            " ".into(),
            canvas.span(shade, Tone::Accent),
            canvas.span(format!(" {share}"), Tone::Faint),
        ]);
    }
    let inside = canvas.pane(
        area,
        Labels { title: "Heat map", subject: &kind.label(), bottom: legend, ..Labels::default() },
    );
    let merged = |step: &TimeColumn| {
        let mut histogram = Histogram::default();
        for interval in step.intervals {
            histogram.merge(&kind.within(scope, interval));
        }
        histogram
    };
    let columns: Vec<_> = steps.iter().map(merged).collect();
    let height = usize::from(inside.height);
    let ends = |percent| {
        columns.iter().filter_map(move |column| column.percentile(percent)).map(|end| end.0.max(1) as f64)
    };
    let Some((low, high)) =
        ends(1.0).reduce(f64::min).zip(ends(100.0).reduce(f64::max)).filter(|_| height > 0)
    else {
        return canvas.explain(inside, &["none; < and > show another kind"]);
    };
    let span = (high / low).max(4.0).ln();
    let level =
        |value: Nanos| (((value.0 as f64 / low).ln() / span * height as f64) as usize).min(height - 1);
    let shares = Vec::from_iter(columns.iter().map(|column| {
        let mut counts = vec![0.0; height];
        for (value, count) in column.buckets() {
            counts[level(value)] += count as f64;
        }
        let total = column.count().max(1) as f64;
        Vec::from_iter(counts.into_iter().map(|count| count / total))
    }));
    for at in 0..height {
        let upper = Format::Time.show(low * (span * (at + 1) as f64 / height as f64).exp());
        let place = heading(
            canvas,
            row(inside, height - 1 - at),
            Line::from(canvas.span(format!("to {upper:>7}"), Tone::Faint)).right_aligned(),
        );
        let cell = |share: f64| {
            let shade = SHADES[[0.01, 0.1, 0.5].partition_point(|&limit| share >= limit)];
            canvas.span(if share > 0.0 { shade } else { " " }, Tone::Accent)
        };
        let cells: Line = shares.iter().map(|column| cell(column[at])).collect();
        canvas.line(place, cells);
    }
    mark(canvas, inside, steps);
}

fn spikes(state: &State, canvas: &mut Canvas, area: Rect) {
    let spikes = state.data.spikes();
    let top_right =
        canvas.span(if spikes.is_empty() { "" } else { "↑↓ selects, C charts" }, Tone::Faint).into();
    let inside = canvas.pane(area, Labels { title: "Spikes", top_right, ..Labels::default() });
    if spikes.is_empty() {
        return canvas.explain(inside, &["No moment stands out."]);
    }
    let mut columns = SPIKES;
    columns[1] = columns[1].shown_if(state.data.recording().meta.started > 0);
    let table =
        Table { cursor: cursor(state), ..Table::new(List::Spikes, &columns, spikes.len(), &state.drawn) };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let explained = &spikes[row];
        let [peak, usual] = explained.shown();
        match (column, &explained.contributor) {
            (0, _) => format!("{:.1} s", explained.spike.from.seconds()).into(),
            (1, _) => {
                let date = explained.clock_time(&state.data.recording().meta).unwrap_or_default();
                let time_of_day = date.split(['T', 'Z']).nth(1).unwrap_or_default();
                canvas.span(time_of_day.to_owned(), Tone::Faint).into()
            }
            (2, _) => names::shorten(&explained.label(), width).into(),
            (3, _) => peak.into(),
            (4, _) => canvas.span(usual, Tone::Faint).into(),
            (_, None) => Line::default(),
            (_, Some(contributor)) => {
                let state = canvas.span(format!("  {}", contributor.state()), Tone::Faint);
                vec![
                    names::shorten(&contributor.function.name, width.saturating_sub(state.width())).into(),
                    state,
                ]
                .into()
            }
        }
    });
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    if !state.data.recording().has_duration() {
        let inside = canvas.pane(area, Labels { title: "Time", ..Labels::default() });
        return canvas.explain(inside, &["The imported file does not say when its samples were taken."]);
    }
    let scope = state.data.timeline();
    let steps = steps(state, &scope, area.width.saturating_sub(margin(area.width.saturating_sub(2)) + 4));
    let listed = (state.data.spikes().len() as u16 + 2).max(2).min(area.height / 5) + 1;
    let rows = (state.data.timeline_rows().len().min(999) as u16 + 3)
        .min(area.height.saturating_sub(listed) * 3 / 5);
    let [upper, middle, lower] =
        Layout::vertical([Constraint::Length(rows), Constraint::Fill(1), Constraint::Length(listed)])
            .areas(area);
    threads(state, canvas, upper, &scope, &steps);
    heat_map(state, canvas, middle, &scope, &steps);
    spikes(state, canvas, lower);
}
