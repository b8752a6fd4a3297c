//! A scrolling page of terms and what they mean, in sections.

use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::table::scrollbar;
use crate::tui::canvas::{Canvas, Element, Labels, List, row, wrap};
use crate::tui::theme::Tone;

/// A bound on the page's number of lines. Drawing stops the scrolling at the real end.
pub const MAX_LINES: usize = 10_000;
const TERM_WIDTH: u16 = 20;
/// From this width on, the keys and the other sections stand side by side.
const TWO_COLUMNS: u16 = 150;

pub struct Section {
    title: String,
    entries: Vec<(&'static str, String)>,
}

impl Section {
    pub fn new(
        title: impl Into<String>,
        entries: impl IntoIterator<Item = (&'static str, impl Into<String>)>,
    ) -> Self {
        Self {
            title: title.into(),
            entries: entries.into_iter().map(|(term, text)| (term, text.into())).collect(),
        }
    }

    fn lines(&self, canvas: &Canvas, width: u16) -> Vec<Line<'_>> {
        let mut lines = vec![canvas.span(&*self.title, Tone::Accent).bold().into()];
        for (term, text) in &self.entries {
            for (at, part) in wrap(text, width.saturating_sub(TERM_WIDTH)).into_iter().enumerate() {
                let term = format!("{:<1$}", if at == 0 { term } else { "" }, TERM_WIDTH.into());
                lines.push(vec![term.bold(), part.into()].into());
            }
        }
        lines.push(Line::default());
        lines
    }
}

pub fn draw(canvas: &mut Canvas, area: Rect, keys: &[Section], others: &[Section], top: usize) {
    let hint = canvas.span("↑↓ scroll, Esc closes", Tone::Faint).into();
    let pane = canvas.pane(area, Labels { title: "Help", top_right: hint, ..Labels::default() });
    let inside = pane.inner(Margin::new(1, 0));
    let count = 1 + usize::from(inside.width >= TWO_COLUMNS);
    let areas = Layout::horizontal(vec![Constraint::Fill(1); count]).spacing(2).split(inside);
    let [keys, others] = [keys, others].map(|sections| {
        Vec::from_iter(sections.iter().flat_map(|section| section.lines(canvas, areas[0].width)))
    });
    let columns = if count == 1 { vec![[keys, others].concat()] } else { vec![keys, others] };
    let length = columns.iter().map(Vec::len).max().unwrap_or(1) - 1;
    let top = top.min(length.saturating_sub(inside.height.into()));
    for (lines, &area) in columns.into_iter().zip(areas.iter()) {
        for (at, line) in lines.into_iter().skip(top).take(area.height.into()).enumerate() {
            canvas.line(row(area, at), line);
        }
    }
    for at in 0..inside.height.into() {
        canvas.mark(row(inside, at), Element::Row(List::Help, top + at));
    }
    scrollbar(canvas, pane, top, length);
}
