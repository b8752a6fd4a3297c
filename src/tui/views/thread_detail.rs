//! Every figure of one thread, pool or process, and its history.

use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::text::Line;

use crate::model::{Cause, Figure, Format, Nanos, Stat, Usage};
use crate::query::{Group, GroupStats, history};
use crate::tui::canvas::{Canvas, Labels, row};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::chart;
use crate::tui::widgets::table::figure;

/// Percent of a core that the row's threads spent on `read`, over time.
pub fn usage_history(
    state: &State,
    row: &GroupStats,
    steps: usize,
    read: fn(&Usage) -> u64,
) -> (Vec<Option<f64>>, Nanos) {
    history(&state.data.window(), steps, |interval| {
        let find = |task| interval.activity.binary_search_by_key(task, |entry| entry.0).ok();
        let spent: f64 =
            row.members.iter().filter_map(find).map(|at| read(&interval.activity[at].1.usage) as f64).sum();
        Some(spent / interval.length().0.max(1) as f64 * 100.0)
    })
}

type FigureColumn = Vec<(String, Figure, Format)>;

/// Columns of figures, the most important first.
fn facts(state: &State, selected: &GroupStats) -> Vec<FigureColumn> {
    let rates = &selected.rates;
    let unit = state.data.recording().meta.access.stall_unit.name();
    let column = |facts: &[(&str, &Figure, Format)]| -> FigureColumn {
        facts.iter().map(|&(name, figure, format)| (name.into(), figure.clone(), format)).collect()
    };
    let last_cpu = selected
        .last_cpu
        .map_or(Figure::absent("there are several threads"), |cpu| Figure::Measured(cpu.into()));
    let times = column(&[
        ("user", &rates.user, Format::Percent),
        ("system", &rates.system, Format::Percent),
        ("queued", &rates.queued, Format::Percent),
        ("blocked", &rates.blocked, Format::Percent),
        ("mean wait", &rates.mean_wait, Format::Time),
        ("last CPU", &last_cpu, Format::Count),
    ]);
    let cause =
        |cause: Cause| (format!("  {}", cause.name()), rates.estimate.figure_of(cause), Format::Percent);
    let mut stalls = column(&[("stalled", &rates.stalled, Format::Percent)]);
    stalls.extend(Cause::ALL.map(cause));
    let counters = column(&[
        ("IPC", &rates.ipc, Format::Ratio),
        (&format!("front {unit}"), &rates.frontend, Format::Percent),
        (&format!("back {unit}"), &rates.backend, Format::Percent),
        ("GHz", &rates.ghz, Format::Ratio),
        ("instr/s", &rates.instructions, Format::Count),
        ("branch misses", &rates.branch_misses, Format::Percent),
        ("cache misses", &rates.cache_misses, Format::Percent),
    ]);
    let mut events = column(&[
        ("switches/s", &rates.switches, Format::Count),
        ("migrations/s", &rates.migrations, Format::Count),
        ("faults/s", &rates.faults, Format::Count),
        ("major/s", &rates.major_faults, Format::Count),
    ]);
    let has_counters = state.data.summary().rates.ipc.value().is_some();
    if has_counters {
        events.push(("counted".into(), rates.counted.clone(), Format::Percent));
    }
    [Some(times), Some(stalls), has_counters.then_some(counters), Some(events)]
        .into_iter()
        .flatten()
        .collect()
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect, selected: &GroupStats) {
    let subject = match &selected.group {
        Group::Thread(key) => format!("thread {} of process {}", key.tid, selected.pid),
        _ => {
            format!("{} thread{}", selected.members.len(), if selected.members.len() == 1 { "" } else { "s" })
        }
    };
    let inside =
        canvas.pane(area, Labels { title: selected.label(), subject: &subject, ..Labels::default() });
    let mut charts = inside.inner(Margin::new(1, 0));
    for facts in facts(state, selected) {
        let width = facts
            .iter()
            .map(|fact| fact.0.len() as u16 + if fact.2 == Format::Time { 8 } else { 6 })
            .max()
            .unwrap_or(0)
            .max(15);
        if width > charts.width {
            break;
        }
        let [column, rest] =
            Layout::horizontal([Constraint::Length(width), Constraint::Fill(1)]).spacing(2).areas(charts);
        for (at, (name, value, format)) in facts.into_iter().enumerate() {
            canvas.line(row(column, at), canvas.span(name, Tone::Faint));
            canvas.line(row(column, at), Line::from(figure(canvas, &value, format)).right_aligned());
        }
        charts = rest;
    }
    if charts.width < 12 {
        return;
    }

    let cpu: (_, _, fn(&Usage) -> u64) = ("CPU", Tone::Good, Usage::cpu);
    let mut kinds = vec![cpu];
    if charts.width >= 70 && selected.rates.queued.value().is_some() {
        kinds.push(("queued", Tone::Warning, |usage| usage[Stat::Queued]));
    }
    let areas = Layout::horizontal(vec![Constraint::Fill(1); kinds.len()]).spacing(3).split(charts);
    for ((name, tone, read), &area) in kinds.into_iter().zip(areas.iter()) {
        let (values, span) = usage_history(state, selected, area.width.into(), read);
        let peak = Format::Percent.show(chart::peak(&values, 0.0));
        let title = if area.width < 30 {
            format!("{name}, {:.0} s", span.seconds())
        } else {
            format!("{name} over {:.0} s, peak {peak}", span.seconds())
        };
        chart::titled(canvas, area, &title, &values, 100.0, tone);
    }
}
