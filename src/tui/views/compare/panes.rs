//! The panes of a comparison that are not about functions: figures, pools, waits and histograms.

use ratatui::layout::{Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use crate::formats::diff;
use crate::model::{Figure, Format};
use crate::query::{Comparison, Difference, Rates};
use crate::tui::canvas::{Canvas, Labels, List};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::table::{Column, Table};
use crate::tui::widgets::{histogram, names};

const METRICS: [Column; 5] = [
    Column::text("", 9, 24, 0),
    Column::number("A", 7, 0),
    Column::number("B", 7, 0),
    Column::number("B/A ", 5, 0),
    Column::text("99% CI", 12, 22, 1),
];
const POOLS: [Column; 7] = [
    Column::text("", 8, 24, 0),
    Column::number("THR", 4, 2),
    Column::number("A", 7, 0),
    Column::number("B", 7, 0),
    Column::number("B-A ", 8, 0),
    Column::number("STALL", 10, 3),
    Column::number("IPC", 11, 4),
];
const WAITS: [Column; 4] = [
    Column::text("", 12, 60, 0),
    Column::text("KIND", 7, 15, 1),
    Column::number("A", 8, 0),
    Column::number("B", 8, 0),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Page {
    Metrics,
    Pools,
    Waits,
    Latency(usize),
}

pub fn pages(comparison: &Comparison) -> Vec<Page> {
    let pools = (!comparison.pools.is_empty()).then_some(Page::Pools);
    [Page::Metrics]
        .into_iter()
        .chain(pools)
        .chain((0..comparison.latencies.len()).map(Page::Latency))
        .chain((!comparison.waits.is_empty()).then_some(Page::Waits))
        .collect()
}

pub fn tone(difference: &Difference) -> Tone {
    match (difference.is_significant, difference.delta() > 0.0) {
        (false, _) => Tone::Faint,
        (true, true) => Tone::Bad,
        (true, false) => Tone::Kernel,
    }
}

pub fn change(canvas: &Canvas, comparison: &Comparison, difference: &Difference) -> Span<'static> {
    canvas.span(comparison.show_change(difference), tone(difference))
}

fn metrics(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let table = Table::new(List::Metrics, &METRICS, comparison.metrics.len(), &state.drawn);
    table.draw(canvas, area, |canvas, row, column, width| {
        let metric = &comparison.metrics[row];
        let tone =
            metric.is_worse().map_or(Tone::Faint, |is_worse| if is_worse { Tone::Bad } else { Tone::Good });
        match column {
            0 => canvas.span(names::cut(&metric.label, width), Tone::Faint).into(),
            1 | 2 => metric.shown(column - 1).trim_end_matches("/s").to_owned().into(),
            3 => canvas.span(diff::ratio(metric), tone).into(),
            _ => canvas
                .span(
                    names::cut(diff::verdict(metric).split(", ").next().unwrap_or_default(), width),
                    Tone::Faint,
                )
                .into(),
        }
    });
}

fn pools(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let mut columns = POOLS;
    let mut sides = comparison.pools.iter().flat_map(|pool| pool.sides.iter().flatten());
    columns[6] = columns[6].shown_if(sides.any(|side| side.rates.ipc.value().is_some()));
    if comparison.shows_percentages() {
        for column in &mut columns[2..5] {
            *column = column.with_width(column.min_width - 2);
        }
    }
    Table::new(List::Pools, &columns, comparison.pools.len(), &state.drawn).draw(
        canvas,
        area,
        |canvas, row, column, width| {
            let pool = &comparison.pools[row];
            let both = |read: fn(&Rates) -> &Figure, format| {
                let [a, b] = pool
                    .sides
                    .each_ref()
                    .map(|side| side.as_ref().map_or("-".into(), |side| read(&side.rates).show(format)));
                Line::from(canvas.span(format!("{a}→{b}"), Tone::Faint))
            };
            match column {
                0 => names::cut(&pool.name, width).into(),
                1 => canvas.span(diff::threads(pool), Tone::Faint).into(),
                2 => comparison.show(pool.difference.a).into(),
                3 => comparison.show(pool.difference.b).into(),
                4 => change(canvas, comparison, &pool.difference).into(),
                5 => both(|rates| &rates.stalled, Format::Count),
                _ => both(|rates| &rates.ipc, Format::Ratio),
            }
        },
    );
}

fn waits(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let table = Table::new(List::Waits, &WAITS, comparison.waits.len(), &state.drawn);
    table.draw(canvas, area, |canvas, row, column, width| {
        let change = &comparison.waits[row];
        match column {
            0 => names::cut_start(&change.name, width).into(),
            1 => canvas.span(names::cut(&change.kind, width), Tone::Faint).into(),
            _ => diff::waited(change)[column - 2].clone().into(),
        }
    });
}

/// Draws one page. If `has_more` is set, arrows show that left and right lead to other pages.
pub fn draw(
    state: &State,
    canvas: &mut Canvas,
    area: Rect,
    comparison: &Comparison,
    page: Page,
    has_more: bool,
) {
    let labels = Labels {
        top_right: canvas.span(if has_more { "←→" } else { "" }, Tone::Faint).into(),
        ..Labels::default()
    };
    let free_width = usize::from(area.width).saturating_sub(17);
    let who = names::cut(&state.data.who(state.data.shared_filter()), free_width);
    match page {
        Page::Metrics => {
            let inside = canvas.pane(area, Labels { title: "Compare", subject: &who, ..labels });
            metrics(state, canvas, inside, comparison);
        }
        Page::Pools => {
            let inside = canvas.pane(
                area,
                Labels { title: "Pools", subject: &names::cut(&comparison.subject(), free_width), ..labels },
            );
            pools(state, canvas, inside, comparison);
        }
        Page::Waits => {
            let inside = canvas.pane(area, Labels { title: "Waits", subject: "each second", ..labels });
            waits(state, canvas, inside, comparison);
        }
        Page::Latency(at) => {
            let (kind, both) = &comparison.latencies[at];
            let [a, b] = both.each_ref().map(|it| it.show(99.0).bold());
            let outline = format!("{} A ", histogram::OUTLINE);
            let column = format!(" {} B ", canvas.theme.bar_symbol("█"));
            let bottom = vec![
                canvas.span("p99 ", Tone::Faint),
                canvas.span(outline, Tone::Warning),
                a,
                canvas.span(column, Tone::Accent),
                b,
            ];
            let subject = names::shorten(&kind.label(), free_width);
            let inside = canvas
                .pane(area, Labels { title: "Latency", subject: &subject, bottom: bottom.into(), ..labels });
            histogram::overlaid(
                canvas,
                inside.inner(Margin::new(1, 0)),
                both.each_ref().map(|it| &it.histogram),
            );
        }
    }
}
