//! The snapshots in a folder, such as those that `stalltop watch` has saved.

use std::path::PathBuf;

use crossterm::event::{KeyCode, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;

use super::canvas::{Canvas, Element, HitMap, Labels, List, wrap};
use super::keymap::{self, Action, Motion};
use super::theme::Tone;
use super::widgets::table::{Column, Table};
use super::widgets::{footer, names};
use crate::formats::snapshot::SnapshotInfo;
use crate::formats::{report, shown};

const COLUMNS: [Column; 4] = [
    Column::text("TIME (UTC)", 19, 19, 0),
    Column::text("TRIGGER", 9, 12, 0),
    Column::text("TARGET", 10, 20, 2),
    Column::text("WHAT WAS SEEN", 24, 400, 1),
];
const DETAIL_LINES: u16 = 3;

pub enum Decision {
    Open(PathBuf),
    Quit,
}

pub struct SnapshotList {
    folder: PathBuf,
    snapshots: Vec<SnapshotInfo>,
    cursor: usize,
    /// Why the last choice could not be opened.
    pub error: Option<String>,
    pub drawn: HitMap,
}

impl SnapshotList {
    pub fn new(folder: PathBuf, snapshots: Vec<SnapshotInfo>) -> Self {
        Self { folder, snapshots, cursor: 0, error: None, drawn: HitMap::default() }
    }

    fn open(&self) -> Option<Decision> {
        self.snapshots.get(self.cursor).map(|info| Decision::Open(info.path.clone()))
    }

    fn move_cursor(&mut self, motion: Motion) {
        self.cursor = self.drawn.moved(List::Menu, self.cursor, self.snapshots.len(), motion);
    }

    pub fn key(&mut self, key: KeyCode) -> Option<Decision> {
        self.error = None;
        match keymap::action(key)? {
            Action::Move(motion) => self.move_cursor(motion),
            Action::Enter => return self.open(),
            Action::Quit => return Some(Decision::Quit),
            _ => {}
        }
        None
    }

    pub fn mouse(&mut self, event: MouseEvent) -> Option<Decision> {
        match (event.kind, self.drawn.at((event.column, event.row).into())) {
            (MouseEventKind::ScrollUp, _) => self.move_cursor(Motion::Up),
            (MouseEventKind::ScrollDown, _) => self.move_cursor(Motion::Down),
            (MouseEventKind::Down(MouseButton::Left), Some(Element::Row(_, row))) => {
                let is_second_click = std::mem::replace(&mut self.cursor, row) == row;
                return self.open().filter(|_| is_second_click);
            }
            _ => {}
        }
        None
    }

    pub fn draw(&self, canvas: &mut Canvas) {
        let area =
            footer::draw(canvas, self.error.as_deref(), &[("↑↓", "move"), ("Enter", "open"), ("q", "quit")]);
        let [body, below] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(DETAIL_LINES)]).areas(area);
        let selected = self.snapshots.get(self.cursor);
        let folder = names::cut_start(&shown(&self.folder), usize::from(area.width) / 2);
        let subject = format!("{} in {folder}, newest first", self.snapshots.len());
        let file =
            selected.and_then(|info| info.path.file_name()).map(|name| shown(name.as_ref()).to_string());
        let bottom = canvas.span(file.unwrap_or_default(), Tone::Faint).into();
        let inside =
            canvas.pane(body, Labels { title: "Snapshots", subject: &subject, bottom, ..Labels::default() });
        let table = Table {
            cursor: Some(self.cursor),
            ..Table::new(List::Menu, &COLUMNS, self.snapshots.len(), &self.drawn)
        };
        table.draw(canvas, inside, |canvas, row, column, width| {
            let text = names::cut(&report::listing(&self.snapshots[row])[column], width);
            match column {
                1 => canvas.span(text, Tone::Warning).bold().into(),
                _ => text.into(),
            }
        });
        let [.., summary] = selected.map(report::listing).unwrap_or_default();
        for (line, area) in wrap(&summary, area.width.saturating_sub(2)).into_iter().zip(below.rows()) {
            canvas.line(area, format!(" {line}"));
        }
    }
}
