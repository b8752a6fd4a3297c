//! The memory, the disk use and the goroutines of the target's processes, in a strip on the Overview.

use ratatui::layout::Rect;
use ratatui::text::Line;

use crate::formats::report::{byte_rate, growth_rate};
use crate::model::{Figure, Format};
use crate::query::{Growth, ProcessFigures, goroutine_count};
use crate::tui::canvas::Canvas;
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::{chart, names, strip};

const HISTORY_STEPS: u64 = 8;
const NAME_WIDTH: usize = 16;
/// A history shows changes of this share of the level at its full height, so that noise stays flat.
const LEAST_RANGE: f64 = 0.05;

/// A level with its history and its growth.
fn level(canvas: &Canvas, label: &str, growth: &Growth, value: Figure, format: Format) -> Line<'static> {
    let tone = if growth.is_steady() { Tone::Warning } else { Tone::Faint };
    let steps = growth.steps(HISTORY_STEPS);
    let lowest = steps.iter().copied().fold(f64::INFINITY, f64::min);
    let above_lowest = Vec::from_iter(steps.iter().map(|step| Some(step - lowest)));
    let mut item = strip::item(canvas, label, value.show(format).into());
    item.push_span(canvas.span(chart::spark(&above_lowest, (growth.last() * LEAST_RANGE).max(1.0)), tone));
    if growth.per_second().value().is_some() {
        item.push_span(canvas.span(format!(" {}", growth_rate(growth, format)), tone));
    }
    item.push_span(" ");
    item
}

fn memory(canvas: &Canvas, label: &str, process: &ProcessFigures) -> Line<'static> {
    level(canvas, label, &process.resident, Figure::Measured(process.resident.last()), Format::Bytes)
}

/// Draws as many figures as fit in a twentieth of `area`, and returns the rest of it.
pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) -> Rect {
    let mut processes = Vec::from_iter(state.data.processes());
    if processes.iter().any(|process| !process.has_ended) {
        processes.retain(|process| !process.has_ended);
    }
    // One that keeps growing matters more than one that is large.
    processes.sort_by_key(|process| !process.anonymous.is_steady());
    let mut items = Vec::new();
    for process in &processes {
        let label = match processes.len() {
            1 => "memory".into(),
            _ => format!("{} {}", process.pid, names::cut(&process.name, NAME_WIDTH)),
        };
        items.push(memory(canvas, &label, process));
    }
    let mut totals = Vec::new();
    if let Some(count) = goroutine_count(&state.data.scope()) {
        totals.push(level(
            canvas,
            "goroutines",
            &count,
            Figure::Estimated(count.last().round()),
            Format::Count,
        ));
    }
    let all = state.data.processes();
    let reads: f64 = all.iter().filter_map(|process| process.disk_reads.value()).sum();
    let writes: f64 = all.iter().filter_map(|process| process.disk_writes.value()).sum();
    for (label, rate) in [("disk read", reads), ("disk write", writes)] {
        if rate > 0.0 || (processes.len() == 1 && totals.len() < 2) {
            totals.push(strip::item(canvas, label, byte_rate(&Figure::Measured(rate)).into()));
        }
    }
    let first = items.len().min(1);
    items.splice(first..first, totals);
    strip::draw(canvas, area, items, usize::from(area.height / 20).max(1))
}
