//! Draws the Code view: its layout, and the panes of code.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::{CodeCursors, data, selection};
use crate::formats::report;
use crate::model::{Format, Origin};
use crate::query::{LineTime, ListingRow, share};
use crate::tui::canvas::{Canvas, Labels, List};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::views::flame;
use crate::tui::widgets::table::{Column, Table};
use crate::tui::widgets::{chart, names};

const REGIONS: [Column; 6] = [
    Column::number("SELF%", 5, 0),
    Column::graphic("", 8, 20, 3),
    Column::text("STALL%", 15, 15, 1),
    Column::text("FUNCTION", 16, 400, 0),
    Column::text("AT", 16, 36, 2),
    Column::text("ADDRESSES", 21, 29, 4),
];
const ROWS: [Column; 6] = [
    Column::number("SELF%", 5, 0),
    Column::number("CALLS", 5, 2),
    Column::text("STALL", 7, 7, 1),
    Column::number("LINE", 5, 3),
    Column::number("ADDRESS", 7, 4),
    Column::text("", 24, 400, 0),
];
/// From this width on, source and instructions are side by side.
const WIDE: u16 = 130;

fn regions(state: &State, canvas: &mut Canvas, area: Rect, cursor: Option<usize>) {
    let regions = state.data.regions();
    let subject = state.data.subject();
    let inside = canvas.pane(area, Labels { title: "Hottest code", subject: &subject, ..Labels::default() });
    if regions.is_empty() {
        return canvas.explain(inside, &["No sample is in user code whose instructions could be read."]);
    }
    let mut columns = REGIONS;
    columns[2] = columns[2].shown_if(state.data.scope().is_time());
    let table = Table {
        cursor,
        has_focus: state.code.focus == List::Regions,
        ..Table::new(List::Regions, &columns, regions.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, at, column, width| {
        let region = &regions[at];
        let stalled = region.stalls.percent().value().unwrap_or(0.0) / 100.0;
        match column {
            0 => Format::Share.show(region.share).into(),
            1 => {
                let parts = [(1.0 - stalled, "█", Tone::Good), (stalled, "▓", Tone::Bad)];
                chart::bar(
                    canvas,
                    &parts.map(|(part, symbol, tone)| (part * region.share / 100.0, symbol, tone)),
                    width,
                )
            }
            2 => canvas
                .span(
                    report::stalled(&region.stalls.percent(), &region.stalls, Format::Share),
                    Tone::of_share(stalled * 100.0),
                )
                .into(),
            3 => names::shorten(&region.function.name, width).into(),
            4 => {
                let place =
                    region.line.as_ref().map_or(region.function.module.to_string(), ToString::to_string);
                canvas.span(names::cut(&place, width), Tone::Faint).into()
            }
            _ => {
                let addresses =
                    region.addresses.as_ref().map(|range| format!("{:x}-{:x}", range.start(), range.end()));
                canvas.span(names::cut(&addresses.unwrap_or_default(), width), Tone::Faint).into()
            }
        }
    });
}

/// The main cause of a row's stalls, if it has enough samples. A wait for the cache is marked too, though it is no
/// stall.
fn cause(canvas: &Canvas, time: &LineTime) -> Span<'static> {
    match time.stalls.main_cause() {
        _ if !time.stalls.can_name_cause() => Span::raw(""),
        Some(cause) => canvas.span(cause.name(), Tone::of_share(time.stalls.percent_of(cause))),
        None if time.stalls.percent_cached() >= 50.0 => canvas.span("cached", Tone::Faint),
        None => Span::raw(""),
    }
}

/// Describes the selected row, for the pane's border.
fn detail(canvas: &Canvas, row: &ListingRow) -> Line<'static> {
    let mut line = Line::from_iter(row.line.iter().map(|line| line.to_string().bold()));
    let stalled = row.time.stalls.percent();
    if stalled.value().is_some() {
        line.push_span(canvas.span(if row.line.is_some() { "  stalled " } else { "stalled " }, Tone::Faint));
        line.push_span(report::stalled(&stalled, &row.time.stalls, Format::Percent).bold());
    }
    line
}

/// The marker before a row's text: the direction of a jump, the target of the selected jump, or a gap before the
/// row.
fn margin(rows: &[ListingRow], at: usize, cursor: usize) -> &'static str {
    let address = |at: usize| rows[at].location.and_then(|location| location.address());
    match (rows[at].target, address(at)) {
        (_, Some(here)) if rows[cursor].target == Some(here) => "→",
        (Some(target), Some(here)) if target <= here => "↑",
        (Some(_), _) => "↓",
        _ if rows[at].is_apart => "…",
        _ => " ",
    }
}

fn listing(state: &State, canvas: &mut Canvas, area: Rect, shown: &CodeCursors, list: List) {
    let rows = shown.rows(list);
    let is_source = list == List::Source;
    let cursor = if is_source { shown.line } else { shown.instruction };
    let remark = if is_source && shown.listing.is_stale {
        canvas.span("the file is newer than the build", Tone::Warning)
    } else if is_source && rows.iter().all(|row| row.text.is_none()) {
        canvas.span("the source is not available", Tone::Faint)
    } else {
        "".into()
    };
    let subject = names::shorten(&shown.function.name, usize::from(area.width).saturating_sub(20));
    let labels = Labels {
        title: if is_source { "Source" } else { "Instructions" },
        subject: &subject,
        bottom: rows.get(cursor).map(|row| detail(canvas, row)).unwrap_or_default(),
        bottom_right: remark.into(),
        ..Labels::default()
    };
    let inside = canvas.pane(area, labels);
    if rows.is_empty() {
        let reason = match shown.function.origin {
            Origin::Kernel => "The kernel's instructions are not read.",
            _ => "None were kept: the function has too little self time, or is unreadable.",
        };
        return canvas.explain(inside, &[reason]);
    }

    let mut columns = ROWS;
    columns[1] = columns[1].shown_if(rows.iter().any(|row| row.time.calls > 0.0));
    columns[2] = columns[2].shown_if(state.data.scope().is_time());
    columns[3] = columns[3].shown_if(!shown.listing.source.is_empty());
    columns[4] = columns[4].shown_if(!is_source);
    let most = rows.iter().map(|row| row.time.total()).fold(0.0, f64::max);
    let texts = rows.iter().filter_map(|row| row.text.as_deref()).filter(|text| !text.is_empty());
    let indent = texts.map(|text| text.len() - text.trim_start_matches(' ').len()).min().unwrap_or(0);
    // What comes before a hot line matters as much as what follows it.
    let height = usize::from(inside.height.saturating_sub(1));
    let before = state.drawn.rows(list);
    let is_inside = (before.start + 1..before.end.saturating_sub(1)).contains(&cursor);
    let step = match cursor {
        _ if is_inside => before.start,
        _ if cursor == before.start && !before.is_empty() => cursor.saturating_sub(1),
        _ if cursor + 1 == before.end => before.start + 1,
        _ => cursor.saturating_sub(height / 2),
    };
    let table = Table {
        top: step,
        cursor: Some(cursor),
        has_focus: state.code.focus == list,
        ..Table::new(list, &columns, rows.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, at, column, width| {
        let row = &rows[at];
        let percent = |value: f64| match value {
            0.0 => Span::raw(""),
            _ => canvas.span(Format::Share.show(value), Tone::of_share(share(value, most))),
        };
        match column {
            0 => percent(row.time.own).into(),
            1 => percent(row.time.calls).into(),
            2 => cause(canvas, &row.time).into(),
            3 => canvas
                .span(row.line.as_ref().map(|line| line.line.to_string()).unwrap_or_default(), Tone::Faint)
                .into(),
            4 => {
                let address =
                    format!("{:x}", row.location.and_then(|location| location.address()).unwrap_or_default());
                canvas.span(address[address.len().saturating_sub(width)..].to_owned(), Tone::Faint).into()
            }
            _ => {
                let fallback = row.line.as_ref().map_or("", |line| line.file_name());
                let text =
                    row.text.as_deref().map_or(fallback, |text| text.get(indent..).unwrap_or_default());
                let is_found = state.data.matches().is_some_and(|search| search.finds(text));
                let text = names::cut(text, width.saturating_sub(2));
                let text = if is_found {
                    canvas.span(text, Tone::Found)
                } else if row.time.total() > 0.0 {
                    text.into()
                } else {
                    canvas.span(text, Tone::Faint)
                };
                vec![canvas.span(format!("{} ", margin(rows, at, cursor)), Tone::Accent), text].into()
            }
        }
    });
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let Some(shown) = selection(state) else {
        let inside =
            canvas.pane(area, Labels { title: "Code", subject: &state.data.subject(), ..Labels::default() });
        return canvas.explain(inside, &flame::empty_reason(state));
    };
    let focus = state.code.focus;
    let objects = state.data.stalled_data().len();
    let most = if matches!(focus, List::Regions | List::Data) { area.height / 3 } else { area.height / 5 };
    let height = (state.data.regions().len().max(objects) + 3).min(most.into()).max(4) as u16;
    let [upper, lower] = Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area);
    if objects == 0 {
        regions(state, canvas, upper, shown.region);
    } else {
        let [left, right] = Layout::horizontal([Constraint::Fill(11), Constraint::Fill(9)]).areas(upper);
        regions(state, canvas, left, shown.region);
        data::objects(state, canvas, right);
        if focus == List::Data {
            return data::detail(state, canvas, lower);
        }
    }

    let size = |list| Constraint::Fill(if focus == list && area.width < WIDE { 3 } else { 2 });
    let sizes = [List::Source, List::Instructions].map(size);
    match (shown.listing.source.is_empty(), area.width >= WIDE) {
        (true, _) => listing(state, canvas, lower, &shown, List::Instructions),
        (false, _) if shown.function.origin.is_managed() && shown.listing.instructions.is_empty() => {
            listing(state, canvas, lower, &shown, List::Source)
        }
        (false, is_wide) => {
            let [first, second] =
                if is_wide { Layout::horizontal(sizes) } else { Layout::vertical(sizes) }.areas(lower);
            listing(state, canvas, first, &shown, List::Source);
            listing(state, canvas, second, &shown, List::Instructions);
        }
    }
}
