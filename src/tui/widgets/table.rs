//! A scrolling table that gives up its least important columns when it is narrow.

use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use crate::model::{Figure, Format};
use crate::tui::canvas::{Canvas, Element, HitMap, List, row};
use crate::tui::theme::Tone;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Number,
    Text,
    /// A bar or a sparkline.
    Graphic,
}

#[derive(Clone, Copy)]
pub struct Column {
    pub title: &'static str,
    pub content: Content,
    /// A column whose minimum width is zero is hidden.
    pub min_width: u16,
    pub max_width: u16,
    /// When the table is too narrow, the column with the highest rank is dropped first.
    pub rank: u8,
}

impl Column {
    pub const fn number(title: &'static str, width: u16, rank: u8) -> Self {
        Self { title, content: Content::Number, min_width: width, max_width: width, rank }
    }

    pub fn with_width(self, width: u16) -> Self {
        Self { min_width: width, max_width: width, ..self }
    }

    pub fn shown_if(self, shown: bool) -> Self {
        if shown { self } else { self.with_width(0) }
    }

    pub const fn text(title: &'static str, min_width: u16, max_width: u16, rank: u8) -> Self {
        Self { title, content: Content::Text, min_width, max_width, rank }
    }

    pub const fn graphic(title: &'static str, min_width: u16, max_width: u16, rank: u8) -> Self {
        Self { title, content: Content::Graphic, min_width, max_width, rank }
    }
}

/// The space between two columns. A heading on the right of its column and one on the left of the next would
/// otherwise read as one.
fn gap(before: &Column, after: &Column) -> u16 {
    let would_join =
        before.content == Content::Number && after.content != Content::Number && !after.title.is_empty();
    1 + u16::from(would_join)
}

/// The index and width of each column that fits.
fn arrange(columns: &[Column], free_width: u16) -> Vec<(usize, u16)> {
    let mut kept: Vec<(usize, u16)> =
        columns.iter().map(|column| column.min_width).enumerate().filter(|column| column.1 > 0).collect();
    let used = |kept: &[(usize, u16)]| {
        let gaps = kept.windows(2).map(|pair| gap(&columns[pair[0].0], &columns[pair[1].0]));
        kept.iter().map(|column| column.1).chain(gaps).sum::<u16>()
    };
    while used(&kept) > free_width
        && let Some(least) = (0..kept.len()).max_by_key(|&at| columns[kept[at].0].rank)
    {
        kept.remove(least);
    }
    for _ in used(&kept)..free_width {
        let growing = kept.iter_mut().filter(|(index, width)| *width < columns[*index].max_width);
        if let Some((_, width)) =
            growing.min_by_key(|(index, width)| u32::from(*width) * 64 / u32::from(columns[*index].min_width))
        {
            *width += 1;
        }
    }
    kept
}

#[derive(Clone, Copy)]
pub struct SortOrder {
    pub column: usize,
    pub is_ascending: bool,
}

impl SortOrder {
    pub fn descending(column: usize) -> Self {
        Self { column, is_ascending: false }
    }
}

pub struct Table<'a> {
    pub list: List,
    pub columns: &'a [Column],
    pub length: usize,
    /// The first row to show, unless that would hide the cursor.
    pub top: usize,
    pub cursor: Option<usize>,
    /// Without the focus, the cursor's row has a pointer but no highlight.
    pub has_focus: bool,
    pub sorted: Option<SortOrder>,
}

impl<'a> Table<'a> {
    /// A table that is scrolled to where it was in the last frame, `drawn`.
    pub fn new(list: List, columns: &'a [Column], length: usize, drawn: &HitMap) -> Self {
        Self {
            list,
            columns,
            length,
            top: drawn.rows(list).start,
            cursor: None,
            has_focus: true,
            sorted: None,
        }
    }

    /// `cell` is given the row, the column and its width. A table whose columns have no titles has no heading.
    pub fn draw<'c>(
        &self,
        canvas: &mut Canvas,
        area: Rect,
        cell: impl Fn(&Canvas, usize, usize, usize) -> Line<'c>,
    ) {
        let mut widened = self.columns.to_vec();
        if let Some(column) =
            self.sorted.map(|sorted| &mut widened[sorted.column]).filter(|it| it.min_width > 0)
        {
            // The arrow must not take the gap between two headings.
            column.min_width = column.min_width.max(column.title.len() as u16 + 1);
            column.max_width = column.max_width.max(column.min_width);
        }
        let columns = arrange(&widened, area.width.saturating_sub(2));
        let mut spans = Vec::<(usize, Rect)>::new();
        for (index, width) in columns {
            let after_previous =
                |&(previous, place): &(usize, Rect)| place.right() + gap(&widened[previous], &widened[index]);
            let x = spans.last().map_or(area.x + 1, after_previous);
            spans.push((index, Rect { x, width, ..area }));
        }
        let places = |line: Rect| {
            spans.iter().map(move |&(index, span)| (index, Rect { x: span.x, width: span.width, ..line }))
        };
        let align = |line: Line<'c>, column: &Column| {
            if column.content == Content::Number { line.right_aligned() } else { line }
        };
        let headed = usize::from(self.columns.iter().any(|column| !column.title.is_empty()));
        for (index, place) in places(row(area, 0)).filter(|_| headed > 0) {
            let column = &self.columns[index];
            let title = match self.sorted.filter(|sorted| sorted.column == index) {
                Some(sorted) => canvas.span(
                    format!("{}{}", if sorted.is_ascending { "▲" } else { "▼" }, column.title),
                    Tone::Accent,
                ),
                None => canvas.span(column.title, Tone::Faint),
            };
            canvas.line(place, align(title.bold().into(), column));
            canvas.mark(place, Element::Heading(self.list, index));
        }

        let height = usize::from(area.height).saturating_sub(headed);
        let top = self.top.min(self.length.saturating_sub(height));
        let top = self.cursor.map_or(top, |cursor| top.max((cursor + 1).saturating_sub(height)).min(cursor));
        for at in (top..self.length).take(height) {
            let line = row(area, at - top + headed);
            canvas.mark(line, Element::Row(self.list, at));
            for (index, place) in places(line) {
                let column = &self.columns[index];
                canvas.line(place, align(cell(canvas, at, index, place.width.into()), column));
            }
            if self.cursor == Some(at) {
                if self.has_focus {
                    canvas.highlight(line);
                }
                canvas.line(line, canvas.span("▶", Tone::Accent));
            }
        }
        scrollbar(
            canvas,
            Rect { y: area.y + headed as u16, height: height as u16, ..area },
            top,
            self.length,
        );
    }
}

/// Formats a figure, in a faint tone if it is absent or zero.
pub fn figure(canvas: &Canvas, figure: &Figure, format: Format) -> Span<'static> {
    match figure.value() {
        Some(value) if value > 0.0 => figure.show(format).into(),
        _ => canvas.span(figure.show(format), Tone::Faint),
    }
}

/// Draws a scrollbar on the border to the right of `area`, which shows the rows from `top` of a list of `length`.
pub fn scrollbar(canvas: &mut Canvas, area: Rect, top: usize, length: usize) {
    let height = usize::from(area.height);
    if length <= height || height == 0 {
        return;
    }
    let size = (height * height / length).max(1);
    let start = top * (height - size) / (length - height);
    for at in start..start + size {
        let place = Rect { x: area.right(), width: 1, ..row(area, at) };
        canvas.clear(place);
        canvas.line(place, canvas.span("┃", Tone::Accent));
    }
}
