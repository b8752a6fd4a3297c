//! The flame chart: one thread's stacks from left to right in the order of time. It takes the place of the flame.

use std::ops::Range;
use std::rc::Rc;

use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::flame;
use crate::model::{Format, Nanos, SPIKE_SURROUNDINGS, TaskId};
use crate::query::{CallTree, FlameChart, Folds, Group, NodeId, busiest_thread};
use crate::tui::canvas::{Canvas, Element, Labels, row};
use crate::tui::keymap::{Action, Motion, ViewId};
use crate::tui::state::{ChartCursor, ChartState, State};
use crate::tui::theme::{Fill, Tone};
use crate::tui::widgets::flame::{FrameLook, draw_frame};
use crate::tui::widgets::names;

/// Without a selected range, the chart shows this much of the newest time.
const USUAL_LENGTH: Nanos = Nanos::millis(2000);
/// A zoom shows the selected frame, and at least this part of the time that was shown before.
const ZOOM_FACTOR: u64 = 4;
const SHORTEST_ZOOM: Nanos = Nanos::millis(20);
/// The columns between two labels of the axis.
const LABEL_SPACING: usize = 16;

/// Neighbouring columns that have the same frame in one row.
struct Block {
    node: NodeId,
    columns: Range<usize>,
}

struct ChartLayout {
    chart: Rc<FlameChart>,
    folds: Folds,
    width: usize,
    rows: Vec<Vec<Block>>,
}

fn shown_time(state: &State) -> Range<Nanos> {
    let recording = state.data.recording();
    let zoom = state.chart.as_ref().and_then(|chart| chart.zooms.last());
    let (from, to) = match (zoom, state.data.query().range) {
        (Some(zoom), _) => return zoom.clone(),
        (None, Some((from, to))) => (from - SPIKE_SURROUNDINGS, to + SPIKE_SURROUNDINGS),
        (None, None) => (recording.duration() - USUAL_LENGTH, recording.duration()),
    };
    from.max(recording.start())..to.min(recording.duration())
}

/// The thread that the chart was opened on, as long as the thread filter allows it, or else the busiest.
fn thread(state: &State) -> Option<TaskId> {
    let scope = state.data.scope();
    let pinned = state.chart.as_ref().and_then(|chart| chart.thread);
    let pinned =
        scope.recording.tasks.iter().find(|(id, task)| Some(task.key) == pinned && scope.includes(*id));
    pinned.map(|(id, _)| id).or_else(|| busiest_thread(&scope, state.data.query().range.is_some()))
}

impl ChartLayout {
    fn of(state: &State, task: TaskId, width: usize) -> Self {
        let chart = state.data.chart(task, shown_time(state));
        let folds = flame::folds(state, &chart.tree, CallTree::ROOT);
        let mut rows = Vec::<Vec<Block>>::new();
        for column in 0..width {
            let Some(leaf) = chart.main_stack(&chart.time_of(column..column + 1, width)) else { continue };
            let stack = Vec::from_iter(folds.rows_above(&chart.tree, leaf));
            for (depth, &node) in stack.iter().rev().skip(1).enumerate() {
                rows.resize_with(rows.len().max(depth + 1), Vec::new);
                match rows[depth].last_mut().filter(|last| last.node == node && last.columns.end == column) {
                    Some(last) => last.columns.end += 1,
                    None => rows[depth].push(Block { node, columns: column..column + 1 }),
                }
            }
        }
        Self { chart, folds, width, rows }
    }

    fn time_of(&self, block: &Block) -> Range<Nanos> {
        self.chart.time_of(block.columns.clone(), self.width)
    }

    /// The row of the cursor, and its place in that row. Where that time has no frame so deep, it is in a higher row.
    fn find(&self, cursor: ChartCursor) -> Option<(usize, usize)> {
        let rows = self.rows.iter().enumerate().take(cursor.depth.saturating_add(1));
        let mut found = rows.rev().filter_map(|(depth, blocks)| {
            Some((depth, blocks.iter().position(|block| self.time_of(block).contains(&cursor.time))?))
        });
        found.next()
    }

    fn cursor_on(&self, depth: usize, block: &Block) -> ChartCursor {
        let middle = block.columns.start.midpoint(block.columns.end - 1);
        let time = self.chart.time_of(middle..middle + 1, self.width);
        ChartCursor { depth, time: Nanos(time.start.0.midpoint(time.end.0)) }
    }

    /// The first row to show. It keeps the cursor in view, or else leaves out as many rows of a single frame as it takes.
    fn top(&self, height: usize, cursor: Option<usize>) -> usize {
        let trunk =
            self.rows.iter().take_while(|row| row.iter().all(|block| block.node == row[0].node)).count();
        let top = self.rows.len().saturating_sub(height).min(trunk.saturating_sub(1));
        cursor.map_or(top, |depth| top.clamp((depth + 1).saturating_sub(height.max(1)), depth))
    }
}

fn axis(canvas: &mut Canvas, line: Rect, layout: &ChartLayout) {
    let step = layout.chart.time_of(0..LABEL_SPACING, layout.width);
    let decimals = (1.0 - (step.end - step.start).seconds().log10()).clamp(1.0, 4.0) as usize + 1;
    for column in (0..layout.width.saturating_sub(LABEL_SPACING / 2)).step_by(LABEL_SPACING) {
        let time = layout.chart.time_of(column..column, layout.width).start;
        let label = canvas.span(format!("{:.decimals$} s", time.seconds()), Tone::Faint);
        let place = Rect { x: line.x + column as u16, width: line.width - column as u16, ..line };
        canvas.line(place, vec![canvas.span("▏", Tone::Border), label]);
    }
}

fn detail(canvas: &Canvas, layout: &ChartLayout, block: &Block, width: usize) -> Line<'static> {
    let time = layout.time_of(block);
    let length = Format::Time.show((time.end - time.start).0 as f64);
    let figures = Line::from(vec![
        canvas.span("  for ", Tone::Faint),
        format!("~{length}").bold(),
        canvas.span(format!(" from {:.3} s", time.start.seconds()), Tone::Faint),
    ]);
    let name = layout.chart.tree.function(block.node).map_or("", |function| &function.name);
    let name = names::shorten(name, width.saturating_sub(figures.width())).bold();
    [name].into_iter().chain(figures.spans).collect()
}

pub fn draw(state: &State, chart_state: &ChartState, canvas: &mut Canvas, area: Rect) {
    let width = usize::from(area.width.saturating_sub(2)).max(1);
    let task = thread(state);
    let subject =
        task.map(|task| state.data.who(Some(&Group::Thread(state.data.recording().tasks[task].key))));
    let mut labels =
        Labels { title: "Flame chart", subject: subject.as_deref().unwrap_or(""), ..Labels::default() };
    let Some(layout) = task.map(|task| ChartLayout::of(state, task, width)).filter(|it| !it.rows.is_empty())
    else {
        let inside = canvas.pane(area, labels);
        let why = if state.data.recording().has_thread_stats() {
            "The order of samples is kept for the last 10 s and around spikes. None are known for this time and thread."
        } else {
            "An imported file has no flame chart."
        };
        return canvas.explain(inside, &[why, "C goes back to the flame."]);
    };
    let height = usize::from(area.height.saturating_sub(3));
    let cursor = chart_state.cursor.and_then(|cursor| layout.find(cursor));
    let top = layout.top(height, cursor.map(|(depth, _)| depth));
    let column = layout.chart.time_of(0..1, width);
    let scale = format!("a column is {}", Format::Time.show((column.end - column.start).0 as f64));
    labels.top_right = canvas.span(scale, Tone::Faint).into();
    labels.bottom_right = flame::hidden(canvas, top, layout.rows.len().saturating_sub(top + height));
    labels.bottom = match cursor {
        Some((depth, at)) => detail(canvas, &layout, &layout.rows[depth][at], width.saturating_sub(12)),
        None => canvas.span("each column has the stack that took most of its time", Tone::Faint).into(),
    };
    let inside = canvas.pane(area, labels);
    axis(canvas, row(inside, 0), &layout);
    let tree = &layout.chart.tree;
    for (depth, blocks) in layout.rows.iter().enumerate().skip(top).take(height) {
        for (at, &Block { node, ref columns }) in blocks.iter().enumerate() {
            let matches = state.data.matches().zip(tree.function(node));
            let is_found = matches.is_some_and(|(matches, function)| matches.finds(&function.name));
            let look = FrameLook {
                fill: if is_found { Fill::Found } else { Fill::Class(tree.class(node)) },
                fold: layout.folds.at(node),
                is_selected: cursor == Some((depth, at)),
            };
            let line = row(inside, depth - top + 1);
            let place = Rect { x: line.x + columns.start as u16, width: columns.len() as u16, ..line };
            draw_frame(canvas, place, tree, node, look);
            canvas.mark(place, Element::ChartFrame { depth, at, width });
        }
    }
}

/// Opens the chart on the selected time and thread, or closes it.
pub fn toggle(state: &mut State) {
    if state.chart.take().is_none() || state.view != ViewId::Flame {
        let thread = thread(state).map(|task| state.data.recording().tasks[task].key);
        state.chart = Some(ChartState { thread, ..ChartState::default() });
    }
    state.view = ViewId::Flame;
    state.help = None;
}

fn moved(layout: &ChartLayout, (depth, at): (usize, usize), motion: Motion) -> Option<ChartCursor> {
    let from = layout.cursor_on(depth, &layout.rows[depth][at]);
    Some(match motion {
        Motion::Left => layout.cursor_on(depth, layout.rows[depth].get(at.checked_sub(1)?)?),
        Motion::Right => layout.cursor_on(depth, layout.rows[depth].get(at + 1)?),
        Motion::Up => ChartCursor { depth: depth.checked_sub(1)?, ..from },
        Motion::Down => {
            let above = &layout.rows[depth][at].columns;
            let callees = layout.rows.get(depth + 1)?.iter().filter(|it| above.contains(&it.columns.start));
            layout.cursor_on(depth + 1, callees.max_by_key(|block| block.columns.len())?)
        }
        Motion::First | Motion::PageUp => ChartCursor { depth: 0, ..from },
        Motion::Last | Motion::PageDown => ChartCursor { depth: usize::MAX, ..from },
    })
}

/// The time to show after a zoom on `block`. One that fills the chart is zoomed into as well.
fn zoomed(layout: &ChartLayout, block: &Block) -> Range<Nanos> {
    let shown = &layout.chart.time;
    let time = layout.time_of(block);
    let own_length = if time == *shown { Nanos::ZERO } else { time.end - time.start };
    let length = own_length.max(Nanos((shown.end - shown.start).0 / ZOOM_FACTOR)).max(SHORTEST_ZOOM);
    let middle = Nanos(time.start.0.midpoint(time.end.0));
    let start = (middle - Nanos(length.0 / 2)).min(shown.end - length).max(shown.start);
    start..start + length
}

fn zoom(chart: &mut ChartState, layout: &ChartLayout, (depth, at): (usize, usize)) {
    let Some(block) = layout.rows.get(depth).and_then(|blocks| blocks.get(at)) else { return };
    chart.cursor = Some(layout.cursor_on(depth, block));
    let time = zoomed(layout, block);
    if time != layout.chart.time {
        chart.zooms.push(time);
    }
}

/// The layout that is on the screen.
fn drawn_layout(state: &State) -> Option<ChartLayout> {
    Some(ChartLayout::of(state, thread(state)?, state.drawn.chart_width()?))
}

pub fn act(state: &mut State, action: Action) -> bool {
    let layout = matches!(action, Action::Move(_) | Action::Enter).then(|| drawn_layout(state)).flatten();
    let Some(chart) = &mut state.chart else { return false };
    // The matches have their own colour.
    if matches!(action, Action::Find(_)) {
        return true;
    }
    if action == Action::Back {
        if chart.zooms.pop().is_none() {
            state.chart = None;
        }
        return true;
    }
    let Some(layout) = layout.filter(|layout| !layout.rows.is_empty()) else { return false };
    let place = chart.cursor.and_then(|cursor| layout.find(cursor));
    match (action, place) {
        (Action::Move(_), None) => chart.cursor = Some(layout.cursor_on(0, &layout.rows[0][0])),
        (Action::Move(motion), Some(place)) => chart.cursor = moved(&layout, place, motion).or(chart.cursor),
        _ => zoom(chart, &layout, place.unwrap_or((0, 0))),
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    if let Element::ChartFrame { depth, at, .. } = element
        && let Some(layout) = drawn_layout(state)
        && let Some(chart) = &mut state.chart
    {
        zoom(chart, &layout, (depth, at));
    }
}
