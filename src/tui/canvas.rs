//! The surface that a screen is drawn on. Beside the characters it records where each element was drawn, which the
//! mouse, paging and scrolling depend on.

use std::borrow::Cow;

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Position, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Clear, Widget};
use unicode_width::UnicodeWidthStr;

use super::keymap::{Action, Motion};
use super::theme::{self, Theme, Tone};
use crate::model::Nanos;
use crate::query::NodeId;

/// The lists that have a cursor or scroll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    Threads,
    Functions,
    Callers,
    Callees,
    Sources,
    Metrics,
    Pools,
    Changes,
    Menu,
    Output,
    Help,
    Processes,
    Findings,
    Regions,
    Data,
    DataWaiters,
    SharedLines,
    Source,
    Instructions,
    Latencies,
    Contributors,
    Locks,
    Waits,
    Spinners,
    Timeline,
    Spikes,
}

/// Something on the screen that can be clicked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Button(Action),
    Row(List, usize),
    Heading(List, usize),
    Frame {
        node: NodeId,
        depth: usize,
    },
    /// The frame `at` a place in a row of the flame chart, which is `width` columns wide.
    ChartFrame {
        depth: usize,
        at: usize,
        width: usize,
    },
    /// A column of the timeline, and a column of a histogram.
    Moment(Nanos),
    Duration(Nanos),
}

pub struct DrawnFrame {
    pub node: NodeId,
    pub depth: usize,
    pub area: Rect,
}

/// Where each element was drawn.
#[derive(Default)]
pub struct HitMap(Vec<(Rect, Element)>);

impl HitMap {
    pub fn at(&self, position: Position) -> Option<Element> {
        self.0.iter().rev().find(|(area, _)| area.contains(position)).map(|found| found.1)
    }

    /// The rows of `list` that were on screen.
    pub fn rows(&self, list: List) -> std::ops::Range<usize> {
        let mut rows = self.0.iter().filter_map(|(_, element)| match *element {
            Element::Row(of, row) if of == list => Some(row),
            _ => None,
        });
        rows.next().map_or(0..0, |first| first..rows.next_back().unwrap_or(first) + 1)
    }

    /// The columns of `list` that were on screen.
    pub fn headings(&self, list: List) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(move |(_, element)| match *element {
            Element::Heading(of, column) if of == list => Some(column),
            _ => None,
        })
    }

    /// Where `motion` takes the cursor of a list of `length`.
    pub fn moved(&self, list: List, cursor: usize, length: usize, motion: Motion) -> usize {
        let page = self.rows(list).len().max(1);
        let to = match motion {
            Motion::Up => cursor.saturating_sub(1),
            Motion::Down => cursor + 1,
            Motion::PageUp => cursor.saturating_sub(page),
            Motion::PageDown => cursor + page,
            Motion::First => 0,
            Motion::Last => length,
            Motion::Left | Motion::Right => cursor,
        };
        to.min(length.saturating_sub(1))
    }

    /// The first row on screen after `motion` scrolls a list that has no cursor.
    pub fn scrolled(&self, list: List, length: usize, motion: Motion) -> usize {
        let shown = self.rows(list);
        self.moved(list, shown.start, length.saturating_sub(shown.len()) + 1, motion)
    }

    pub fn chart_width(&self) -> Option<usize> {
        self.0.iter().find_map(|(_, element)| match *element {
            Element::ChartFrame { width, .. } => Some(width),
            _ => None,
        })
    }

    /// The frames of the flame graph, row by row from the left.
    pub fn frames(&self) -> impl Iterator<Item = DrawnFrame> {
        self.0.iter().filter_map(|&(area, element)| match element {
            Element::Frame { node, depth } => Some(DrawnFrame { node, depth, area }),
            _ => None,
        })
    }
}

pub struct Canvas {
    pub buffer: Buffer,
    pub theme: Theme,
    pub hit_map: HitMap,
}

/// The labels in a pane's border. A label on the right is left out when it does not fit.
#[derive(Default)]
pub struct Labels<'a> {
    pub title: &'a str,
    /// The part of the recording that is shown. It follows the title.
    pub subject: &'a str,
    pub top_right: Line<'a>,
    pub bottom: Line<'a>,
    pub bottom_right: Line<'a>,
}

/// The `index`th row of `area`, which is empty if there is none.
pub fn row(area: Rect, index: usize) -> Rect {
    let y = area.y.saturating_add(index.try_into().unwrap_or(u16::MAX));
    Rect { y, height: 1, ..area }.intersection(area)
}

/// Breaks `text` into lines at spaces, and inside any word that is longer than a line.
pub fn wrap(text: &str, width: u16) -> Vec<String> {
    let width = usize::from(width.max(2));
    let mut lines = Vec::new();
    let mut line = String::new();
    for word in text.split_inclusive(' ') {
        if !line.is_empty() && line.width() + word.trim_end().width() > width {
            lines.push(std::mem::take(&mut line));
        }
        for letter in word.chars() {
            if letter != ' ' && line.width() >= width {
                lines.push(std::mem::take(&mut line));
            }
            line.push(letter);
        }
    }
    lines.into_iter().chain([line]).map(|line| line.trim_end().to_owned()).collect()
}

impl Canvas {
    pub fn new(area: Rect, theme: Theme) -> Self {
        Self { buffer: Buffer::empty(area), theme, hit_map: HitMap::default() }
    }

    pub fn span<'a>(&self, text: impl Into<Cow<'a, str>>, tone: Tone) -> Span<'a> {
        Span::styled(text, self.theme.tone(tone))
    }

    pub fn mark(&mut self, area: Rect, element: Element) {
        self.hit_map.0.push((area, element));
    }

    pub fn clear(&mut self, area: Rect) {
        Clear.render(area, &mut self.buffer);
    }

    /// Draws on the first row of `area`, and returns what is left of it to the right.
    pub fn line<'a>(&mut self, area: Rect, line: impl Into<Line<'a>>) -> Rect {
        let line = line.into();
        let width = line.width().min(area.width.into()) as u16;
        line.render(row(area, 0), &mut self.buffer);
        Rect { x: area.x + width, width: area.width - width, ..area }
    }

    /// Marks a whole row that has been drawn as the selected one.
    pub fn highlight(&mut self, row: Rect) {
        for position in row.positions() {
            self.theme.highlight(&mut self.buffer[position]);
        }
    }

    /// Draws a line that does `action` when clicked.
    pub fn button<'a>(&mut self, area: Rect, line: impl Into<Line<'a>>, action: Action) -> Rect {
        let rest = self.line(area, line);
        self.mark(Rect { width: area.width - rest.width, ..area }, Element::Button(action));
        rest
    }

    /// Says in the middle of an empty pane why it is empty.
    pub fn explain(&mut self, area: Rect, sentences: &[impl AsRef<str>]) {
        let lines: Vec<_> =
            sentences.iter().flat_map(|text| wrap(text.as_ref(), area.width.saturating_sub(2))).collect();
        let top = usize::from(area.height).saturating_sub(lines.len()) / 2;
        for (index, line) in lines.into_iter().enumerate() {
            self.line(row(area, top + index), Line::from(self.span(line, Tone::Faint)).centered());
        }
    }

    /// Draws a border, and returns its inside.
    pub fn pane(&mut self, area: Rect, labels: Labels) -> Rect {
        let border = self.theme.tone(Tone::Border);
        Block::bordered()
            .border_type(BorderType::Rounded)
            .border_style(border)
            .render(area, &mut self.buffer);
        let mut title = Line::from(self.span(labels.title, Tone::Accent).bold());
        if !labels.subject.is_empty() {
            title.extend([Span::raw(": "), Span::raw(labels.subject)]);
        }
        let edges = area.inner(Margin::new(1, 0));
        let last = usize::from(area.height.saturating_sub(1));
        for (at, left, right) in [(0, title, labels.top_right), (last, labels.bottom, labels.bottom_right)] {
            let rest = self.label(row(edges, at), left);
            if let Some(gap) = usize::from(rest.width).checked_sub(right.width() + 2) {
                self.label(Rect { x: rest.x + gap as u16, width: rest.width - gap as u16, ..rest }, right);
            }
        }
        area.inner(Margin::new(1, 1))
    }

    fn label(&mut self, area: Rect, mut label: Line) -> Rect {
        if label.width() == 0 {
            return area;
        }
        label.spans.insert(0, " ".into());
        label.push_span(" ");
        self.clear(Rect { width: label.width().min(area.width.into()) as u16, ..area });
        self.line(area, label)
    }

    pub fn finish(mut self) -> (Buffer, HitMap) {
        for cell in
            self.buffer.content.iter_mut().filter(|cell| self.theme.ascii && !cell.symbol().is_ascii())
        {
            let plain = theme::ascii(cell.symbol()).to_owned();
            cell.set_symbol(&plain);
        }
        (self.buffer, self.hit_map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_loses_no_letter() {
        assert_eq!(wrap("saved to /a/very/long/path now", 10), ["saved to", "/a/very/lo", "ng/path", "now"]);
        assert_eq!(wrap("just fits!", 10), ["just fits!"]);
    }
}
