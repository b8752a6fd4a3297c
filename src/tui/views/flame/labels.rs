//! What a flame's border and its footnotes say.

use std::collections::BTreeSet;

use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use crate::formats::report;
use crate::model::{Format, Function, Origin, Text, WaitReason};
use crate::query::{CallTree, Folds, FrameClass, Group, NodeId, share};
use crate::tui::canvas::{Canvas, row, wrap};
use crate::tui::state::State;
use crate::tui::theme::{Fill, Tone};
use crate::tui::widgets::names;

/// The search and its share, for a pane's border.
pub fn matched(state: &State, canvas: &Canvas) -> Option<Line<'static>> {
    let matches = state.data.matches()?;
    let search = Text::new(&state.data.query().search);
    let share = format!(" matches {}", Format::Percent.show(matches.share));
    Some(vec![canvas.span(names::cut(&search, 16), Tone::Found), share.bold()].into())
}

/// A legend that shows each fill beside its meaning.
pub fn legend(
    canvas: &Canvas,
    entries: impl IntoIterator<Item = (Fill, impl std::fmt::Display)>,
) -> Line<'static> {
    let mut line = Line::default();
    for (fill, meaning) in entries {
        let sample = match canvas.theme.fill(fill, "") {
            (style, ' ') => "■".fg(style.bg.unwrap_or_default()),
            (_, pattern) => pattern.to_string().into(),
        };
        if !line.spans.is_empty() {
            line.push_span(Span::raw(" "));
        }
        line.extend([sample, canvas.span(format!(" {meaning}"), Tone::Faint)]);
    }
    line
}

/// The classes in the tree. If not all fit in `width`, the commonplace ones are left out.
pub(super) fn classes(tree: &CallTree, canvas: &Canvas, width: usize) -> Line<'static> {
    let visible = tree.wider_than(0.005).skip(1);
    let classes: BTreeSet<_> = visible
        .map(|node| tree.class(node))
        .filter(|&class| class != FrameClass::Code(Origin::Marker))
        .collect();
    let short = |class: FrameClass| class.label().replace("application", "app");
    let from =
        |first| legend(canvas, classes.iter().skip(first).map(|&class| (Fill::Class(class), short(class))));
    (0..classes.len()).map(from).find(|line| line.width() <= width).unwrap_or_default()
}

/// As many of the largest reasons for waiting as fit in `width`. In a deep flame they are out of sight.
pub(super) fn reasons(state: &State, canvas: &Canvas, width: usize) -> Line<'static> {
    let mut line = Line::default();
    for source in state.data.sources().iter().filter(|source| source.own >= 0.5) {
        let name = format!(
            "{}{} ",
            if line.spans.is_empty() { "" } else { "  " },
            source.name.replace(WaitReason::Cpu.name(), "queued")
        );
        let item = [canvas.span(name, Tone::Faint), format!("{:.0}%", source.own).bold()];
        if line.width() + item.iter().map(Span::width).sum::<usize>() > width {
            break;
        }
        line.extend(item);
    }
    line
}

/// Where a function is from: its line if that is known, or else its module.
pub fn line_or_module(state: &State, function: &Function) -> String {
    state.data.line(function).map_or(function.module.to_string(), ToString::to_string)
}

/// Draws a note at the foot of `area` that does not fit in the border: why a function has no name, or the full name
/// if `border` had to shorten it. Returns the rest of the area.
pub fn footnote(canvas: &mut Canvas, area: Rect, function: Option<&Function>, border: &str) -> Rect {
    draw_notes(canvas, area, function.and_then(|function| name_note(function, border)))
}

pub(super) fn name_note(function: &Function, border: &str) -> Option<String> {
    match function.unnamed {
        Some(why) => Some(format!("{}: {}", function.name, why.reason())),
        None => (!border.starts_with(&*function.name)).then(|| function.name.to_string()),
    }
}

pub(super) fn draw_notes(canvas: &mut Canvas, area: Rect, notes: impl IntoIterator<Item = String>) -> Rect {
    let mut lines =
        Vec::from_iter(notes.into_iter().flat_map(|note| wrap(&note, area.width.saturating_sub(2))));
    lines.truncate(usize::from(area.height / 3));
    let rest = Rect { height: area.height - lines.len() as u16, ..area };
    for (at, line) in lines.into_iter().enumerate() {
        let place = row(area, usize::from(rest.height) + at);
        canvas.clear(place);
        canvas.line(place, format!(" {line}"));
    }
    rest
}

pub(super) fn detail(state: &State, canvas: &Canvas, node: NodeId, width: usize) -> Line<'static> {
    let tree = state.data.flame();
    let total = tree.nodes[node].total;
    let function = tree.function(node);
    let percent = |weight| Format::Percent.show(share(weight, tree.total())).bold();
    let mut figures = vec![
        canvas.span("  total ", Tone::Faint),
        percent(total),
        format!(" {}", state.data.window().show(total)).into(),
    ];
    let scope = state.data.window();
    if scope.basis().has_waits() && !matches!(state.data.query().filter, Some(Group::Thread(_))) {
        figures.push(canvas.span(" summed", Tone::Faint));
    }
    if function.is_some() && !state.data.query().inverted {
        figures.splice(0..0, [canvas.span("  self ", Tone::Faint), percent(tree.nodes[node].own)]);
    }
    let stalls = &tree.breakdown(node).stalls;
    let stalled = [
        canvas.span("  stalled ", Tone::Faint),
        report::stalled(&stalls.percent(), stalls, Format::Percent).bold(),
    ];
    // The name and the line come first.
    let fits = figures.iter().chain(&stalled).map(Span::width).sum::<usize>()
        + if function.is_some() { 36 } else { 3 }
        <= width;
    figures.extend(stalled.into_iter().filter(|_| fits && stalls.percent().value().is_some()));
    let mut free_width = width.saturating_sub(figures.iter().map(Span::width).sum());
    let module = function.map(|function| {
        canvas.span(
            format!("  {}", names::cut(&line_or_module(state, function), free_width * 2 / 5)),
            Tone::Faint,
        )
    });
    free_width = free_width.saturating_sub(module.as_ref().map_or(0, Span::width));
    let name = names::shorten(function.map_or("all", |function| &function.name), free_width).bold();
    [name].into_iter().chain(module).chain(figures).collect()
}

/// How many rows of frames are out of sight.
pub fn hidden(canvas: &Canvas, above: usize, below: usize) -> Line<'static> {
    let counts = [("↑", above), ("↓", below)].into_iter().filter(|side| side.1 > 0);
    let text: Vec<_> = counts.map(|(arrow, count)| format!("{arrow}{count}")).collect();
    canvas.span(text.join(" "), Tone::Faint).into()
}

/// Explains a row that is a fold, or whose callers are inferred.
pub(super) fn frame_note(tree: &CallTree, folds: &Folds, node: NodeId) -> Option<String> {
    if let Some(fold) = folds.at(node) {
        return Some(format!("{} frames are folded into this row; F shows them", fold.frames));
    }
    let percent = tree.inferred_share(node)? * 100.0;
    Some(format!("~ {percent:.0}% of these stacks were cut or stitched here, and joined to their callers"))
}
