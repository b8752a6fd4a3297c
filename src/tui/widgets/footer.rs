//! The last lines of a screen that is only a list: an error, and the keys.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;

use crate::model::Text;
use crate::tui::canvas::{Canvas, wrap};
use crate::tui::theme::Tone;

/// Each hint is a key and what it does. Returns the part of the screen that is left above them.
pub fn draw(canvas: &mut Canvas, error: Option<&str>, hints: &[(&str, &str)]) -> Rect {
    let area = canvas.buffer.area;
    let lines = error.map(|error| wrap(&Text::new(error), area.width.saturating_sub(2))).unwrap_or_default();
    let heights = [Constraint::Fill(1), Constraint::Length(lines.len() as u16), Constraint::Length(1)];
    let [rest, below, bottom] = Layout::vertical(heights).areas(area);
    for (line, area) in lines.into_iter().zip(below.rows()) {
        canvas.line(area, canvas.span(format!(" {line}"), Tone::Bad));
    }
    let hints = hints.iter().flat_map(|(key, word)| {
        [canvas.span(format!(" {key}"), Tone::Accent).bold(), format!(" {word} ").into()]
    });
    canvas.line(bottom, hints.collect::<Vec<_>>());
    rest
}
