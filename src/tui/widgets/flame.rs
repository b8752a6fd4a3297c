//! A flame graph with its root at the top: a row for each depth, and a frame as wide as its share.

use ratatui::layout::Rect;
use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use super::names;
use crate::model::Origin;
use crate::query::{CallTree, Fold, Folds, FrameClass, NodeId, is_programs_own};
use crate::tui::canvas::{Canvas, Element, row};
use crate::tui::theme::{Colors, Fill};

/// A frame with this share of the zoomed frame belongs to the trunk, which can scroll out of view with little loss.
const TRUNK: f64 = 0.8;
/// The flame graph scrolls by itself only once it is more than this many rows from its best position.
const SLACK: usize = 2;

struct Placed {
    node: NodeId,
    x: u16,
    width: u16,
}

pub struct Flame<'a> {
    tree: &'a CallTree,
    folds: Folds,
    zoom: NodeId,
    /// The frames that are wide enough to draw, by depth.
    rows: Vec<Vec<Placed>>,
}

/// How one frame is drawn.
pub struct FrameLook {
    pub fill: Fill,
    /// The run of frames that it stands for.
    pub fold: Option<Fold>,
    pub is_selected: bool,
}

/// As much as fits of `5 frames: start → poll`.
fn fold_label(tree: &CallTree, fold: Fold, width: usize) -> String {
    const LEAST_NAME: usize = 10;
    let name = |node, width| names::shorten(tree.function(node).map_or("", |function| &function.name), width);
    let count = format!("{} frames", fold.frames);
    match width.checked_sub(count.len() + ":  → ".chars().count()) {
        Some(room) if room >= 2 * LEAST_NAME => {
            let first = name(fold.first, room / 2);
            format!("{count}: {first} → {}", name(fold.last, room - first.width()))
        }
        Some(room) if room >= LEAST_NAME => format!("{count}: → {}", name(fold.last, room + 1)),
        _ if count.len() <= width => count,
        _ => names::cut(&format!("+{}", fold.frames), width),
    }
}

pub fn draw_frame(canvas: &mut Canvas, place: Rect, tree: &CallTree, node: NodeId, look: FrameLook) {
    let name = tree.function(node).map_or("all", |function| &function.name);
    let fill = match look.fill {
        Fill::Class(class) if look.fold.is_some() && class != FrameClass::Code(Origin::Kernel) => {
            Fill::Context
        }
        fill => fill,
    };
    let (style, padding) = canvas.theme.fill(fill, name);
    let free_width = usize::from(place.width).saturating_sub(1);
    let mut text = match look.fold {
        _ if free_width < 2 => String::new(),
        Some(fold) => fold_label(tree, fold, free_width),
        None => names::shorten(name, free_width),
    };
    if padding != ' ' && !text.is_empty() && text.width() < free_width {
        text.push(' ');
    }
    text.extend(std::iter::repeat_n(padding, free_width.saturating_sub(text.width())));
    let (edge, style) = match canvas.theme.colors {
        _ if look.is_selected => ('▶', canvas.theme.selected()),
        _ if tree.inferred_share(node).is_some() => ('~', style),
        Colors::None => ('│', style),
        _ => ('▏', style),
    };
    canvas.line(place, Span::styled(format!("{edge}{text}"), style));
}

impl<'a> Flame<'a> {
    pub fn new(tree: &'a CallTree, mut folds: Folds, zoom: NodeId, width: u16) -> Self {
        folds.reveal(zoom);
        let above = folds.rows_above(tree, zoom);
        let mut rows: Vec<_> = above.map(|node| vec![Placed { node, x: 0, width }]).collect();
        rows.reverse();
        // Edges are rounded instead of widths, so that errors never add up along a row.
        let column =
            |weight: f64| ((weight / tree.nodes[zoom].total * f64::from(width)).round() as u16).min(width);
        let mut level = vec![(zoom, 0.0)];
        let sliver = tree.nodes[zoom].total / f64::from(width) / 2.0;
        while !level.is_empty() {
            let mut next = Vec::new();
            let mut placed = Vec::new();
            for (parent, mut start) in level {
                for (node, total) in folds.callees(tree, parent) {
                    let end = start + total;
                    // A sliver would come and go with the rounding.
                    if total >= sliver && column(end) > column(start) {
                        placed.push(Placed { node, x: column(start), width: column(end) - column(start) });
                        next.push((node, start));
                    }
                    start = end;
                }
            }
            if !placed.is_empty() {
                rows.push(placed);
            }
            level = next;
        }
        Self { tree, folds, zoom, rows }
    }

    /// The frames that are wide enough to draw.
    pub fn frames(&self) -> impl Iterator<Item = NodeId> {
        self.rows.iter().flatten().map(|frame| frame.node)
    }

    fn depth(&self, node: NodeId) -> usize {
        self.folds.rows_above(self.tree, node).count() - 1
    }

    pub fn depths(&self) -> usize {
        self.rows.len()
    }

    /// The depth of the last large frame that the program's authors wrote.
    fn last_own_depth(&self) -> usize {
        let whole = self.tree.nodes[self.zoom].total;
        let is_large_and_own = |frame: &Placed| {
            self.tree.nodes[frame.node].total >= whole * (1.0 - TRUNK)
                && self.tree.function(frame.node).is_some_and(|function| is_programs_own(function, None))
        };
        let last = self
            .rows
            .iter()
            .rposition(|row| row.iter().any(is_large_and_own))
            .filter(|&last| last >= self.depth(self.zoom));
        last.map_or(usize::MAX, |last| last.max(1))
    }

    /// The depth of the top row, given that it was `before` in the last frame. Without a cursor to keep in view,
    /// just enough of the trunk is hidden for the branches to fit.
    pub fn top(&self, height: usize, cursor: Option<NodeId>, before: usize) -> usize {
        if let Some(cursor) = cursor.map(|node| self.depth(node)) {
            let lowest = (cursor + height.min(3)).saturating_sub(height);
            return before.clamp(lowest, cursor.max(lowest)).min(self.depths().saturating_sub(height));
        }
        let whole = self.tree.nodes[self.zoom].total;
        let weights = |row: &'_ Vec<Placed>| {
            row.iter().map(|frame| self.tree.nodes[frame.node].total / whole).collect::<Vec<_>>()
        };
        let trunk =
            self.rows.iter().take_while(|row| weights(row).iter().any(|&share| share >= TRUNK)).count();
        let needed =
            self.rows.iter().take_while(|row| weights(row).iter().sum::<f64>() >= 1.0 - TRUNK).count();
        // A wait is all trunk, and the kernel's part of it must not push the program's out of sight.
        let best = (needed + 1)
            .min(self.depths())
            .saturating_sub(height)
            .min(trunk.min(self.last_own_depth()).saturating_sub(1));
        if before.abs_diff(best) <= SLACK
            && before < trunk
            && best > 0
            && (before > best || before + height >= needed)
        {
            before
        } else {
            best
        }
    }

    pub fn draw(
        &self,
        canvas: &mut Canvas,
        area: Rect,
        top: usize,
        cursor: Option<NodeId>,
        fill: impl Fn(NodeId) -> Fill,
    ) {
        let zoomed = self.depth(self.zoom);
        for (depth, frames) in self.rows.iter().enumerate().skip(top).take(area.height.into()) {
            for &Placed { node, x, width } in frames {
                let is_context = depth < zoomed || node == CallTree::ROOT;
                let hides_match =
                    || self.folds.members(self.tree, node).any(|member| fill(member) == Fill::Found);
                let fill = match () {
                    _ if is_context => Fill::Context,
                    _ if hides_match() => Fill::Found,
                    _ => fill(node),
                };
                let look = FrameLook { fill, fold: self.folds.at(node), is_selected: cursor == Some(node) };
                let place = Rect { x: area.x + x, width, ..row(area, depth - top) };
                draw_frame(canvas, place, self.tree, node, look);
                canvas.mark(place, Element::Frame { node, depth });
            }
        }
    }
}
