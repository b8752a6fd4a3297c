//! The pop-up menus: the flames to show, the formats to export, and the baselines to compare with.

use crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::canvas::{Canvas, Element, Labels, List};
use super::data::Baseline;
use super::effect::Effect;
use super::export;
use super::keymap::{self, Action, Direction, ViewId};
use super::state::{Choices, Menu, State};
use super::theme::Tone;
use super::views::flame;
use super::widgets::names;
use super::widgets::table::{Column, Table};
use crate::formats::snapshot::SnapshotInfo;
use crate::formats::{report, shown};
use crate::model::{Basis, Series, SeriesId, Text};

const EXPORTS: [Column; 2] = [Column::text("", 11, 11, 0), Column::text("", 10, 400, 0)];
const FLAMES: [Column; 2] = [Column::text("", 14, 20, 0), Column::text("", 10, 400, 0)];
const BASELINES: [Column; 4] = [
    Column::text("FILE", 20, 40, 0),
    Column::text("LABEL", 10, 24, 0),
    Column::text("RECORDED", 16, 16, 2),
    Column::text("NOTE", 14, 400, 1),
];
const MAX_WIDTH: u16 = 130;

/// The number of rows before the snapshots: one if a time range is selected.
fn ranges(state: &State) -> usize {
    usize::from(state.data.query().range.is_some())
}

pub fn listed(state: &mut State, snapshots: Vec<SnapshotInfo>) {
    if snapshots.is_empty() && ranges(state) == 0 {
        return state.say(
            Tone::Warning,
            "there is no snapshot to compare with; s saves one, and [ or ] selects a time",
        );
    }
    let cursor = state.menu.as_ref().map_or(0, |menu| menu.cursor).min(snapshots.len() + ranges(state) - 1);
    state.menu = Some(Menu { choices: Choices::Baselines(snapshots), cursor, draft: None });
}

/// Opens the list of flames, on the one that is shown.
pub fn list_flames(state: &mut State) {
    let shown = state.data.window().series;
    let cursor = state.data.recording().flames().position(|(series, _)| series == shown).unwrap_or(0);
    state.menu = Some(Menu { choices: Choices::Flames, cursor, draft: None });
}

/// The name of a flame, and what it shows.
fn describe(state: &State, id: SeriesId, series: &Series) -> Vec<String> {
    let scope = state.data.window().hiding_idle(false).showing(id);
    let meaning = match series.basis {
        _ if scope.is_cpu_time() => "where the threads run",
        Basis::Waits => "where they wait, and for what",
        Basis::Wall => "running and waiting together",
        Basis::Blockers | Basis::Holders => "what the threads that were waited for were doing",
        Basis::Allocations => "where memory is allocated",
        Basis::Unfreed => "where the memory that is still held was allocated",
        Basis::Goroutines => "where each goroutine is",
        Basis::Samples if *series.name == *Series::PAGE_FAULTS => "where memory is first touched",
        Basis::Samples | Basis::Calls => "",
    };
    vec![scope.measure(), meaning.into()]
}

/// Makes the selected time the baseline, which leaves the range free to select B.
pub fn compare_with_range(state: &mut State) {
    let baseline =
        Baseline { path: None, recording: state.data.recording().clone(), window: state.data.query().time() };
    state.say(Tone::Good, format!("A is {}; [ ] and {{ }} select the time of B", baseline.name()));
    state.set_baseline(baseline);
    state.data.query_mut().range = None;
    state.view = ViewId::Compare;
    state.help = None;
}

fn rows(state: &State, menu: &Menu) -> Vec<Vec<String>> {
    let snapshots = match &menu.choices {
        Choices::Exports => {
            return export::formats(state).into_iter().map(|choice| vec![choice.name, choice.help]).collect();
        }
        Choices::Flames => {
            return state.data.recording().flames().map(|(id, series)| describe(state, id, series)).collect();
        }
        Choices::Baselines(snapshots) => snapshots,
    };
    let range = vec![state.data.when(), String::new(), String::new(), "the selected time of this run".into()];
    let info = |info: &SnapshotInfo| match &info.meta {
        Ok(meta) => vec![
            shown(&info.path).to_string(),
            meta.label.to_string(),
            report::started(meta)[..16].replace('T', " "),
            meta.note.to_string(),
        ],
        Err(why) => vec![shown(&info.path).to_string(), String::new(), "unreadable".into(), why.clone()],
    };
    std::iter::repeat_n(range, ranges(state)).chain(snapshots.iter().map(info)).collect()
}

fn selected_snapshot(state: &State) -> Option<&SnapshotInfo> {
    let Menu { choices: Choices::Baselines(snapshots), cursor, .. } = state.menu.as_ref()? else {
        return None;
    };
    snapshots.get(cursor.checked_sub(ranges(state))?)
}

pub fn draw(state: &State, menu: &Menu, canvas: &mut Canvas, area: Rect) {
    let rows = rows(state, menu);
    let subject = state.data.subject();
    let (title, subject, columns, hint, most) = match menu.choices {
        Choices::Exports => ("Export", &*subject, &EXPORTS[..], "Enter writes a file here, Esc closes", 76),
        Choices::Flames => {
            ("Show a flame of", "", &FLAMES[..], "m or ↓ moves, Enter shows it, Esc closes", 76)
        }
        Choices::Baselines(_) => (
            "Compare with",
            "newest first",
            &BASELINES[..],
            "Enter compares, a labels, Esc closes",
            MAX_WIDTH,
        ),
    };
    let width = area.width.saturating_sub(4).min(most);
    let height = (rows.len().min(999) as u16 + 2 + u16::from(columns.len() > 2)).min(area.height);
    let area =
        Rect { x: area.x + (area.width - width) / 2, y: area.y + (area.height - height) / 3, width, height };
    let bottom: Line = match &menu.draft {
        Some(draft) => {
            let draft = Text::new(draft);
            let from = draft
                .char_indices()
                .rev()
                .nth(usize::from(width).saturating_sub(20))
                .map_or(0, |found| found.0);
            vec![canvas.span("label: note  ", Tone::Accent), draft[from..].to_owned().into(), " ".reversed()]
                .into()
        }
        None => canvas.span(hint, Tone::Faint).into(),
    };
    canvas.clear(area);
    let inside = canvas.pane(area, Labels { title, subject, bottom, ..Labels::default() });
    let table =
        Table { cursor: Some(menu.cursor), ..Table::new(List::Menu, columns, rows.len(), &state.drawn) };
    table.draw(canvas, inside, |canvas, row, column, width| match names::cut(&rows[row][column], width) {
        text if column == 0 || columns.len() > 2 && column == 1 => text.into(),
        text => canvas.span(text, Tone::Faint).into(),
    });
}

fn choose(state: &mut State) -> Option<Effect> {
    let path = selected_snapshot(state).map(|info| info.path.clone());
    let menu = state.menu.take()?;
    if let Choices::Flames = menu.choices {
        let (series, _) = state.data.recording().flames().nth(menu.cursor)?;
        flame::set_series(state, Some(series), None);
        if !matches!(state.view, ViewId::Overview | ViewId::Hot | ViewId::Compare) {
            state.view = ViewId::Flame;
        }
        state.help = None;
        return None;
    }
    if let Choices::Exports = menu.choices {
        let format = export::formats(state).get(menu.cursor)?.format;
        state.say(Tone::Faint, "writing");
        return Some(Effect::Export(Box::new(export::export(state, format))));
    }
    state.view = ViewId::Compare;
    if path.is_none() {
        compare_with_range(state);
    }
    path.map(Effect::Open)
}

pub fn act(state: &mut State, action: Action) -> Option<Effect> {
    match action {
        Action::Quit => return Some(Effect::Quit),
        Action::Repaint => return Some(Effect::Repaint),
        Action::Enter => return choose(state),
        Action::Move(motion) => {
            let length = rows(state, state.menu.as_ref()?).len();
            let menu = state.menu.as_mut()?;
            menu.cursor = state.drawn.moved(List::Menu, menu.cursor, length, motion);
            menu.draft = None;
        }
        Action::Mode if matches!(state.menu.as_ref()?.choices, Choices::Flames) => {
            let length = state.data.recording().flames().count();
            let menu = state.menu.as_mut()?;
            menu.cursor = Direction::Forward.step(Some(menu.cursor), length)?;
        }
        Action::Annotate => {
            let meta = selected_snapshot(state)?.meta.as_ref().ok()?;
            let draft = if meta.note.is_empty() {
                meta.label.to_string()
            } else {
                format!("{}: {}", meta.label, meta.note)
            };
            state.menu.as_mut()?.draft = Some(draft);
        }
        _ => state.menu = None,
    }
    None
}

pub fn key(state: &mut State, key: KeyCode) -> Option<Effect> {
    let draft = &mut state.menu.as_mut()?.draft;
    if draft.as_mut().is_some_and(|draft| keymap::edit(draft, key)) {
        return None;
    }
    match (draft.take(), key) {
        (Some(draft), KeyCode::Enter) => {
            let (label, note) = draft.split_once(':').unwrap_or((&draft, ""));
            Some(Effect::Annotate(
                selected_snapshot(state)?.path.clone(),
                [label, note].map(|text| text.trim().into()),
            ))
        }
        (Some(_), KeyCode::Esc) => None,
        _ => act(state, keymap::action(key)?),
    }
}

pub fn click(state: &mut State, element: Element) -> Option<Effect> {
    let Element::Row(List::Menu, row) = element else { return state.menu.take().and(None) };
    state.menu.as_mut()?.cursor = row;
    choose(state)
}
