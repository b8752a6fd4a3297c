//! The window against a snapshot: figures, the functions that changed most, and a flame of changes.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;

use super::flame;
use crate::analysis::Comparison;
use crate::formats::shown;
use crate::model::Format;
use crate::tui::canvas::{Canvas, Labels, List};
use crate::tui::keymap::Action;
use crate::tui::state::State;
use crate::tui::theme::{Fill, Tone};

use crate::tui::widgets::table::{Column, Table};
use crate::tui::widgets::{chart, names};

const METRICS: [Column; 4] = [
    Column::text("", 11, 14, 0),
    Column::number("A", 7, 0),
    Column::number("B", 7, 0),
    Column::number("B/A", 5, 0),
];
const CHANGES: [Column; 6] = [
    Column::number("A%", 4, 1),
    Column::number("B%", 4, 1),
    Column::number("B-A", 5, 0),
    Column::graphic("", 13, 21, 2),
    Column::text("FUNCTION", 18, 400, 0),
    Column::text("MODULE", 12, 16, 3),
];
/// The change, in points, that gives a frame its strongest colour.
pub const STRONG: f64 = 10.0;

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let Some((baseline, comparison)) = state.data.baseline().zip(state.data.comparison()) else {
        let inside = canvas.pane(area, Labels { title: "Compare", ..Labels::default() });
        return canvas
            .explain(inside, &["Press s to save a snapshot. Later, c shows what has changed since."]);
    };
    let upper = (comparison.metrics.len() as u16 + 3).max(area.height * 2 / 5);
    let [upper, lower] = Layout::vertical([Constraint::Length(upper), Constraint::Fill(1)]).areas(area);
    let [left, right] = Layout::horizontal([Constraint::Length(37), Constraint::Fill(1)]).areas(upper);
    metrics(state, canvas, left, comparison);
    changes(state, canvas, right, comparison);

    let name = baseline.path.file_name().map_or(baseline.path.as_path(), AsRef::as_ref);
    let subject = format!("A is {}", shown(name));
    let tree = &comparison.tree;
    let labels = Labels {
        title: &format!(
            "B is {}",
            state.data.when().replace("last", "the last").replace("whole", "the whole")
        ),
        subject: &subject,
        bottom: flame::legend(
            canvas,
            [(Fill::Change(1.0), "larger share than in A"), (Fill::Change(-1.0), "smaller")],
        ),
        ..Labels::default()
    };
    if comparison.functions.is_empty() {
        let inside = canvas.pane(lower, labels);
        return canvas.explain(inside, &["One of the two has no samples."]);
    }
    flame::still(canvas, lower, labels, tree, |node| Fill::Change(comparison.growth[node] / STRONG));
}

fn metrics(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let inside = canvas.pane(area, Labels { title: "Compare", subject: "all threads", ..Labels::default() });
    Table::new(List::Metrics, &METRICS, comparison.metrics.len(), &state.drawn).draw(
        canvas,
        inside,
        |canvas, row, column, _| {
            let metric = &comparison.metrics[row];
            let ratio = metric.a.value().zip(metric.b.value()).filter(|(a, _)| *a > 0.0).map(|(a, b)| b / a);
            match column {
                0 => canvas.span(metric.name, Tone::Faint).into(),
                1 => metric.a.show(metric.format).into(),
                2 => metric.b.show(metric.format).into(),
                _ => ratio
                    .map_or("-".into(), |ratio| {
                        if ratio < 99.0 { Format::Ratio } else { Format::Count }.show(ratio)
                    })
                    .into(),
            }
        },
    );
}

fn changes(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let inside = canvas
        .pane(area, Labels { title: "Self share", subject: "largest change first", ..Labels::default() });
    let largest = comparison.functions.first().map_or(0.0, |change| (change.b - change.a).abs()).max(STRONG);
    let table = Table {
        top: state.changes_top,
        ..Table::new(List::Changes, &CHANGES, comparison.functions.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let change = &comparison.functions[row];
        let by = change.b - change.a;
        let tone = if by.abs() < 1.0 {
            Tone::Faint
        } else if by > 0.0 {
            Tone::Bad
        } else {
            Tone::Kernel
        };
        match column {
            0 => Format::Share.show(change.a).into(),
            1 => Format::Share.show(change.b).into(),
            2 => canvas
                .span(format!("{}{}", if by < 0.0 { '-' } else { '+' }, Format::Share.show(by.abs())), tone)
                .into(),
            3 => {
                let half = by.abs() / largest / 2.0;
                chart::bar(
                    canvas,
                    &[(if by < 0.0 { 0.5 - half } else { 0.5 }, " ", tone), (half, "█", tone)],
                    width & !1,
                )
            }
            4 if state.data.matches().is_some_and(|search| search.finds(&change.function.name)) => {
                canvas.span(names::shorten(&change.function.name, width), Tone::Found).into()
            }
            4 => Line::from(names::shorten(&change.function.name, width)),
            _ => canvas.span(names::cut(&change.function.module, width), Tone::Faint).into(),
        }
    });
}

pub fn act(state: &mut State, action: Action) -> bool {
    let changes = state.data.comparison().map_or(&[][..], |comparison| &comparison.functions);
    match (action, state.data.matches()) {
        (Action::Move(motion), _) => {
            state.changes_top = state.drawn.scrolled(List::Changes, changes.len(), motion)
        }
        (Action::Find(way), Some(search)) => {
            match way
                .find(Some(state.changes_top), changes.len(), |row| search.finds(&changes[row].function.name))
            {
                Some(row) => state.changes_top = row,
                None => state.found_nothing(),
            }
        }
        _ => return false,
    }
    true
}
