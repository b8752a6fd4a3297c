//! The flame graph, with its cursor, zoom and search.

mod labels;

use ratatui::layout::Rect;

use self::labels::{classes, detail, draw_notes, frame_note, name_note, reasons};
pub use self::labels::{footnote, hidden, legend, line_or_module, matched};
use crate::model::{Ability, Basis, Function, SeriesId};
use crate::query::{CallTree, Folds, LabelFilter, Matches, NodeId, is_programs_own};
use crate::tui::canvas::{Canvas, Element, Labels};
use crate::tui::keymap::{Action, Direction, Motion};
use crate::tui::state::{FlameState, FramePath, State};
use crate::tui::theme::Fill;
use crate::tui::widgets::flame::Flame;
use crate::tui::widgets::names;

/// A search zooms in on a frame that has less than this share of the zoomed frame.
const LEGIBLE: f64 = 0.04;
/// A frame with less than this share of the tree is a sliver. A large file has millions of them.
const SLIVER: f64 = 0.0001;
const MAX_SLIVERS: usize = 1000;
/// Frames are folded down to this share of the zoomed frame, but not below this share of the whole tree.
const FOLDED_OF_ZOOM: f64 = 0.003;
const FOLDED_OF_TREE: f64 = 0.0005;

fn zoom(state: &State) -> NodeId {
    state.flame.zooms.last().map_or(CallTree::ROOT, |frame_path| state.data.flame().nearest(frame_path))
}

fn cursor(state: &State) -> Option<NodeId> {
    state.flame.cursor.as_ref().map(|frame_path| state.data.flame().nearest(frame_path))
}

/// The runs of frames in `tree` that take one row each, unless the user has opened them.
pub fn folds(state: &State, tree: &CallTree, zoom: NodeId) -> Folds {
    if state.shows_all_frames {
        return Folds::default();
    }
    let part = (tree.nodes[zoom].total / tree.total() * FOLDED_OF_ZOOM).max(FOLDED_OF_TREE);
    Folds::of(tree, part, |function| is_programs_own(function, state.data.line(function)))
}

/// The folds of the main flame. None of them hides the zoomed frame or the cursor.
fn main_folds(state: &State) -> Folds {
    if state.data.query().inverted {
        return Folds::default();
    }
    let mut folds = folds(state, state.data.flame(), zoom(state));
    for node in cursor(state).into_iter().chain([zoom(state)]) {
        folds.reveal(node);
    }
    folds
}

fn is_found(state: &State, node: NodeId) -> bool {
    let function = state.data.flame().nodes[node].function;
    state.data.matches().zip(function).is_some_and(|(matches, function)| matches.contains(function))
}

/// Why there are no stacks to show.
pub fn empty_reason(state: &State) -> Vec<String> {
    let recording = state.data.recording();
    match recording.meta.access.gap(Ability::Stacks).filter(|_| state.data.window().basis() == Basis::Samples)
    {
        Some(gap) => {
            let offer = state.status.offers_ptrace.then(|| "Press p to sample with ptrace.".into());
            let remedy = gap.remedy.as_ref().map(|command| format!("For stacks from perf, run: {command}"));
            [format!("No stacks: {}.", gap.reason)].into_iter().chain(offer).chain(remedy).collect()
        }
        None if recording.intervals.is_empty() && state.is_live() => {
            vec!["Waiting for the first samples.".into()]
        }
        None if !state.data.window().is_cpu_time() => {
            vec![format!("No samples ({}); m shows another flame.", state.data.subject())]
        }
        None => vec![format!("No samples ({}): the target hardly ran.", state.data.subject())],
    }
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let tree = state.data.flame();
    let zoom = zoom(state);
    let cursor = cursor(state);
    let title = if state.data.query().inverted { "Flame, inverted" } else { "Flame" };
    let subject = format!("{}{}", state.data.subject(), if zoom == CallTree::ROOT { "" } else { ", zoomed" });
    if tree.total() == 0.0 {
        let inside = canvas.pane(area, Labels { title, subject: &subject, ..Labels::default() });
        return canvas.explain(inside, &empty_reason(state));
    }
    let width = area.width.saturating_sub(2);
    let height = usize::from(area.height.saturating_sub(2));
    let folds = main_folds(state);
    let note = cursor.and_then(|node| frame_note(tree, &folds, node));
    let flame = Flame::new(tree, folds, zoom, width);
    // With a cursor, a footnote may cover the last rows.
    let top = flame.top(
        height - if cursor.is_some() { height / 6 } else { 0 },
        cursor,
        state.drawn.frames().next().map_or(0, |first| first.depth),
    );
    let hidden = hidden(canvas, top, flame.depths().saturating_sub(top + height));
    // A long subject must not push the matched share out.
    let top_right = matched(state, canvas);
    let free_width = usize::from(width)
        .saturating_sub(title.len() + 4 + top_right.as_ref().map_or(0, |line| line.width() + 2));
    let labels = Labels {
        title,
        subject: &names::cut(&subject, free_width),
        top_right: top_right.unwrap_or_else(|| {
            let width = free_width.saturating_sub(subject.len() + 2);
            if state.colours_stalls {
                legend(
                    canvas,
                    [(Fill::Stall(0.0), "running"), (Fill::Stall(1.0), "~stalled"), (Fill::Context, "n/a")],
                )
            } else if state.data.window().basis() == Basis::Waits {
                reasons(state, canvas, width)
            } else {
                classes(tree, canvas, width)
            }
        }),
        bottom: detail(
            state,
            canvas,
            cursor.unwrap_or(zoom),
            usize::from(width).saturating_sub(hidden.width() + 5),
        ),
        bottom_right: hidden,
    };
    let border = labels.bottom.to_string();
    let inside = canvas.pane(area, labels);
    flame.draw(canvas, inside, top, cursor, |node| match tree.breakdown(node).stalls.percent().value() {
        _ if is_found(state, node) => Fill::Found,
        _ if !state.colours_stalls => Fill::Class(tree.class(node)),
        stalled => stalled.map_or(Fill::Context, |percent| Fill::Stall(percent / 100.0)),
    });
    let name_note = cursor.and_then(|node| name_note(tree.function(node)?, &border));
    draw_notes(canvas, inside, name_note.into_iter().chain(note));
}

fn heaviest(tree: &CallTree, nodes: impl IntoIterator<Item = NodeId>) -> Option<NodeId> {
    nodes.into_iter().max_by(|&a, &b| tree.nodes[a].total.total_cmp(&tree.nodes[b].total).then(b.cmp(&a)))
}

fn moved(state: &State, from: NodeId, motion: Motion) -> NodeId {
    let tree = state.data.flame();
    let zoom = zoom(state);
    let folds = main_folds(state);
    let towards_zoom: Vec<_> = folds.rows_above(tree, zoom).collect();
    let down = |&node: &NodeId| match towards_zoom.iter().position(|&step| step == node) {
        Some(above @ 1..) => Some(towards_zoom[above - 1]),
        _ => heaviest(tree, folds.callees(tree, node).map(|(callee, _)| callee)),
    };
    let depths = || state.drawn.frames().map(|frame| frame.depth);
    let page = depths().max().unwrap_or(0) - depths().min().unwrap_or(0) + 1;
    let neighbours = || {
        let level = folds.rows_above(tree, from).count() - 1;
        state.drawn.frames().filter(move |frame| frame.depth == level).map(|frame| frame.node)
    };
    let to = match motion {
        Motion::Up => folds.rows_above(tree, from).nth(1),
        Motion::PageUp => folds.rows_above(tree, from).take(page + 1).last(),
        Motion::First => Some(CallTree::ROOT),
        Motion::Down => down(&from),
        Motion::PageDown => std::iter::successors(Some(from), down).take(page + 1).last(),
        Motion::Last => std::iter::successors(Some(from), down).last(),
        Motion::Left => neighbours().take_while(|&node| node != from).last(),
        Motion::Right => neighbours().skip_while(|&node| node != from).nth(1),
    };
    to.unwrap_or(from)
}

/// Pushes a zoom, and drops the earlier ones that do not contain it.
pub fn push_zoom(zooms: &mut Vec<FramePath>, frame_path: FramePath) {
    zooms.retain(|outer| outer.len() < frame_path.len() && frame_path.starts_with(outer));
    if !frame_path.is_empty() {
        zooms.push(frame_path);
    }
}

fn zoom_to(state: &mut State, node: NodeId) {
    push_zoom(&mut state.flame.zooms, state.data.flame().path(node));
}

/// Puts the cursor on `node`, and changes the zoom only if it could not be read otherwise.
fn reveal(state: &mut State, node: NodeId) {
    let tree = state.data.flame();
    let zoom = zoom(state);
    let legible = |within: &NodeId| tree.nodes[node].total >= tree.nodes[*within].total * LEGIBLE;
    let widest = tree.ancestry(node).take_while(legible).last().unwrap_or(node);
    let stays = tree.ancestry(node).take_while(legible).any(|outer| outer == zoom);
    state.flame.cursor = Some(tree.path(node));
    if !stays {
        zoom_to(state, widest);
    }
}

/// Changes the series that stacks are weighted by. A lock's waiters and the slow calls form another tree, so the
/// zoom is reset.
pub fn set_series(state: &mut State, series: Option<SeriesId>, label_filter: Option<LabelFilter>) {
    state.chart = None;
    if label_filter.is_some() {
        state.flame = FlameState::default();
    }
    let mut query = state.data.query_mut();
    query.series = series;
    query.label_filter = label_filter;
}

/// Draws a flame graph without a cursor, in a pane of another view.
pub fn draw_static(
    state: &State,
    canvas: &mut Canvas,
    area: Rect,
    labels: Labels,
    tree: &CallTree,
    fill: impl Fn(NodeId) -> Fill,
) -> Rect {
    let flame =
        Flame::new(tree, folds(state, tree, CallTree::ROOT), CallTree::ROOT, area.width.saturating_sub(2));
    let height = usize::from(area.height.saturating_sub(2));
    let top = flame.top(height, None, 0);
    let inside = canvas.pane(
        area,
        Labels { bottom_right: hidden(canvas, top, flame.depths().saturating_sub(top + height)), ..labels },
    );
    if tree.total() > 0.0 {
        flame.draw(canvas, inside, top, None, fill);
    }
    inside
}

/// The frames that are `wanted`, widest first. Slivers are searched only if no wider frame matches.
pub fn widest(tree: &CallTree, wanted: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
    let mut found = Vec::from_iter(tree.wider_than(SLIVER).filter(|&node| wanted(node)));
    if found.is_empty() {
        found.extend((0..tree.nodes.len()).filter(|&node| wanted(node)).take(MAX_SLIVERS));
    }
    found.sort_by(|&a, &b| tree.nodes[b].total.total_cmp(&tree.nodes[a].total).then(a.cmp(&b)));
    found
}

/// The widest frame of `function`.
pub fn frame_of(tree: &CallTree, function: &Function) -> Option<NodeId> {
    let id = tree.functions.iter().find(|(_, candidate)| *candidate == function)?.0;
    widest(tree, |node| tree.nodes[node].function == Some(id)).first().copied()
}

/// Goes to the widest frame of `function`.
pub fn go_to(state: &mut State, function: &Function) {
    state.chart = None;
    if let Some(node) = frame_of(state.data.flame(), function) {
        reveal(state, node);
    }
}

/// Visits the matches from the widest to the narrowest.
fn find(state: &mut State, direction: Direction) {
    let tree = state.data.flame();
    let matches = state.data.matches().filter(|matches| matches.share > 0.0);
    let is_match = |matches: &Matches, node: NodeId| {
        tree.nodes[node].function.is_some_and(|function| matches.contains(function))
    };
    let found = matches.map(|matches| widest(tree, |node| is_match(matches, node))).unwrap_or_default();
    let cursor = cursor(state);
    match direction.step(found.iter().position(|&node| Some(node) == cursor), found.len()) {
        Some(next) => reveal(state, found[next]),
        None => state.found_nothing(),
    }
}

pub fn act(state: &mut State, action: Action) -> bool {
    let first_shown = || {
        let top = state.drawn.frames().next()?.depth;
        state
            .drawn
            .frames()
            .filter(|frame| frame.depth == top)
            .max_by_key(|frame| frame.area.width)
            .map(|frame| frame.node)
    };
    match (action, cursor(state).or_else(first_shown)) {
        (Action::Move(motion), Some(from)) => {
            state.flame.cursor = Some(state.data.flame().path(moved(state, from, motion)))
        }
        (Action::Enter, Some(node)) => click(state, Element::Frame { node, depth: 0 }),
        (Action::Back, _) => return state.flame.zooms.pop().is_some(),
        (Action::Find(direction), _) => find(state, direction),
        _ => return false,
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    if let Element::Frame { node, .. } = element {
        state.flame.cursor = Some(state.data.flame().path(node));
        zoom_to(state, node);
    }
}
