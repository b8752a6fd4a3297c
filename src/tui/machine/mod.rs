//! The screen without a target: the whole machine's figures, over a table of its processes or cgroups.

mod draw;
mod help_page;
mod rows;

use crossterm::event::{KeyCode, MouseButton, MouseEvent, MouseEventKind};

use self::rows::{Field, Row, RowKey};
use super::canvas::{Element, HitMap, List};
use super::keymap::{self, Action, Direction, Motion};
use super::widgets::help;
use super::widgets::table::Column;
use crate::model::{Pid, Text};
use crate::process::machine::MachineScan;

/// This key chooses every process. It is in no name, so it is never a part of the filter.
const ALL_KEY: KeyCode = KeyCode::Char('*');

const PROCESS_COLUMNS: [(Field, Column); 13] = [
    (Field::Pid, Column::number("PID", 7, 0)),
    (Field::User, Column::text("USER", 8, 12, 4)),
    (Field::Cpu, Column::number("CPU%", 5, 0)),
    (Field::CpuBar, Column::graphic("", 6, 12, 7)),
    (Field::Queued, Column::number("QUEUE%", 6, 1)),
    (Field::DiskWait, Column::number("~DISK%", 6, 2)),
    (Field::Memory, Column::number("MEM", 4, 1)),
    (Field::Reads, Column::number("READ/s", 6, 3)),
    (Field::Writes, Column::number("WRITE/s", 7, 3)),
    (Field::Threads, Column::number("THR", 4, 6)),
    (Field::Name, Column::text("NAME", 14, 15, 0)),
    (Field::Container, Column::text("CONTAINER", 12, 20, 2)),
    (Field::Command, Column::text("COMMAND", 18, 400, 5)),
];

const CGROUP_COLUMNS: [(Field, Column); 11] = [
    (Field::Processes, Column::number("PROCS", 5, 4)),
    (Field::Cpu, Column::number("CPU%", 5, 0)),
    (Field::CpuBar, Column::graphic("", 6, 12, 6)),
    (Field::Queued, Column::number("QUEUE%", 6, 1)),
    (Field::DiskWait, Column::number("~DISK%", 6, 2)),
    (Field::Memory, Column::number("MEM", 4, 1)),
    (Field::Reads, Column::number("READ/s", 6, 3)),
    (Field::Writes, Column::number("WRITE/s", 7, 3)),
    (Field::Cgroup, Column::text("CGROUP", 20, 70, 0)),
    (Field::Container, Column::text("CONTAINER", 12, 20, 2)),
    (Field::Name, Column::text("BUSIEST", 15, 15, 5)),
];

/// What the user wants to profile.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Process(Pid),
    /// The path of a cgroup.
    Cgroup(Text),
    All,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Profile(Choice),
    Quit,
}

#[derive(Default)]
pub struct MachineView {
    pub host: Text,
    pub scan: MachineScan,
    by_cgroup: bool,
    sort: Field,
    /// This is `None` until something is typed. Until then, `q` quits.
    filter: Option<String>,
    cursor: Option<RowKey>,
    /// The first line shown, while the help is open.
    help: Option<usize>,
    /// Why the last choice failed.
    pub error: Option<String>,
    pub drawn: HitMap,
}

fn profile(key: RowKey) -> Decision {
    Decision::Profile(match key {
        RowKey::Process(pid) => Choice::Process(pid),
        RowKey::Cgroup(path) if &*path == "/" => Choice::All,
        RowKey::Cgroup(path) => Choice::Cgroup(path),
    })
}

impl MachineView {
    pub fn new(host: Text) -> Self {
        Self { host, ..Self::default() }
    }

    fn columns(&self) -> &'static [(Field, Column)] {
        if self.by_cgroup { &CGROUP_COLUMNS } else { &PROCESS_COLUMNS }
    }

    fn all_rows(&self) -> Vec<Row<'_>> {
        rows::all_rows(&self.scan.processes, self.by_cgroup)
    }

    fn shown(&self) -> Vec<Row<'_>> {
        let mut shown = self.all_rows();
        rows::arrange(&mut shown, self.sort, self.filter.as_deref().unwrap_or_default());
        shown
    }

    fn cursor_in(&self, shown: &[Row]) -> usize {
        shown.iter().position(|row| Some(&row.key) == self.cursor.as_ref()).unwrap_or(0)
    }

    fn move_cursor(&mut self, motion: Motion) {
        if let Some(top) = &mut self.help {
            *top = self.drawn.scrolled(List::Help, help::MAX_LINES, motion);
            return;
        }
        let shown = self.shown();
        let to = self.drawn.moved(List::Processes, self.cursor_in(&shown), shown.len(), motion);
        self.cursor = shown.get(to).map(|row| row.key.clone());
    }

    fn sort_by(&mut self, field: Field) {
        self.sort = if field == Field::CpuBar { Field::Cpu } else { field };
        self.cursor = None;
    }

    /// Sorts by the next of the columns that are on the screen.
    fn cycle_sort(&mut self, direction: Direction) {
        let fields = self.drawn.headings(List::Processes).filter_map(|index| self.columns().get(index));
        let fields = Vec::from_iter(fields.map(|column| column.0).filter(|&field| field != Field::CpuBar));
        if let Some(next) = direction.step(fields.iter().position(|&field| field == self.sort), fields.len())
        {
            self.sort_by(fields[next]);
        }
    }

    fn toggle_cgroups(&mut self) {
        self.by_cgroup ^= true;
        let has_column = self.columns().iter().any(|column| column.0 == self.sort);
        self.sort_by(if has_column { self.sort } else { Field::Cpu });
    }

    pub fn key(&mut self, key: KeyCode) -> Option<Decision> {
        self.error = None;
        let action = keymap::action(key);
        match (self.help, action) {
            (None, Some(Action::Help)) => self.help = Some(0),
            (Some(_), Some(Action::Move(motion))) => self.move_cursor(motion),
            (Some(_), Some(Action::Quit)) => return Some(Decision::Quit),
            (Some(_), _) => self.help = None,
            (None, _) => return self.key_in_table(key, action),
        }
        None
    }

    fn key_in_table(&mut self, key: KeyCode, action: Option<Action>) -> Option<Decision> {
        if key == ALL_KEY {
            return Some(Decision::Profile(Choice::All));
        }
        let is_command =
            self.filter.is_none() && matches!(action, Some(Action::Quit | Action::Search | Action::Sort(_)));
        let mut filter = self.filter.clone().unwrap_or_default();
        if !is_command && keymap::edit(&mut filter, key) {
            self.filter = Some(filter).filter(|filter| !filter.is_empty());
            self.cursor = None;
            return None;
        }
        match action? {
            Action::Search => self.filter = Some(String::new()),
            Action::Sort(direction) => self.cycle_sort(direction),
            Action::Move(Motion::Left) => self.cycle_sort(Direction::Backward),
            Action::Move(Motion::Right) => self.cycle_sort(Direction::Forward),
            Action::Move(motion) => self.move_cursor(motion),
            Action::CycleView(_) => self.toggle_cgroups(),
            Action::Enter => {
                let shown = self.shown();
                return shown.get(self.cursor_in(&shown)).map(|row| profile(row.key.clone()));
            }
            // Esc does not quit, since it is also the key that comes back here from a profile.
            Action::Back => {
                self.filter = None;
                self.cursor = None;
            }
            Action::Quit => return Some(Decision::Quit),
            _ => {}
        }
        None
    }

    pub fn mouse(&mut self, event: MouseEvent) -> Option<Decision> {
        match (event.kind, self.drawn.at((event.column, event.row).into())) {
            (MouseEventKind::ScrollUp, _) => self.move_cursor(Motion::Up),
            (MouseEventKind::ScrollDown, _) => self.move_cursor(Motion::Down),
            (MouseEventKind::Down(MouseButton::Left), Some(Element::Heading(_, index))) => {
                self.sort_by(self.columns().get(index)?.0)
            }
            (MouseEventKind::Down(MouseButton::Left), Some(Element::Row(List::Processes, row))) => {
                let clicked = self.shown().get(row)?.key.clone();
                return self.cursor.replace(clicked.clone()).filter(|before| *before == clicked).map(profile);
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests;
