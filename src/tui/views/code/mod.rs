//! The hottest regions, the data that stalls are on, and one function's source and instructions. Their cursors follow each other.

mod data;
mod draw;

use std::rc::Rc;

pub use self::draw::draw;
use super::flame;
use crate::model::{Function, SourceLine};
use crate::query::{Listing, ListingRow};
use crate::tui::canvas::{Element, List};
use crate::tui::keymap::{Action, Direction, Motion, ViewId};
use crate::tui::state::{CodeState, State};

const PANES: [List; 4] = [List::Regions, List::Data, List::Source, List::Instructions];

/// The function that is shown, and the cursor in each list.
struct CodeCursors {
    function: Function,
    listing: Rc<Listing>,
    region: Option<usize>,
    line: usize,
    instruction: usize,
}

fn hottest(rows: &[ListingRow], wanted: impl Fn(&ListingRow) -> bool) -> Option<usize> {
    let candidates = (0..rows.len()).filter(|&at| wanted(&rows[at]));
    candidates.min_by(|&a, &b| rows[b].time.total().total_cmp(&rows[a].time.total()))
}

fn selection(state: &State) -> Option<CodeCursors> {
    let regions = state.data.regions();
    let code = &state.code;
    let hottest_function = || state.data.hot().functions.first().map(|hot| &hot.function);
    let function = code
        .function
        .as_ref()
        .or(regions.first().map(|region| &region.function))
        .or_else(hottest_function)?;
    let listing = state.data.listing(function);
    let is_chosen = |row: &ListingRow| code.line.is_some() && row.line == code.line;
    let line =
        hottest(&listing.source, is_chosen).or_else(|| hottest(&listing.source, |_| true)).unwrap_or(0);
    let location = code.location.or_else(|| listing.source.get(line)?.location);
    let instruction = hottest(&listing.instructions, |row| row.location == location)
        .or_else(|| {
            hottest(&listing.instructions, |row| {
                row.line.is_some() && Some(&row.line) == listing.source.get(line).map(|row| &row.line)
            })
        })
        .or_else(|| hottest(&listing.instructions, |_| true))
        .unwrap_or(0);
    let location = code.location.or_else(|| listing.instructions.get(instruction)?.location).or(location);
    let region = regions.iter().position(|region| location.is_some_and(|location| region.contains(location)));
    Some(CodeCursors { function: function.clone(), listing, region, line, instruction })
}

/// Shows `function`, with the cursor on its hottest line.
pub fn open(state: &mut State, function: Function) {
    open_at(state, function, None);
}

/// Shows `function`, with the cursor on `line` if one is given.
pub fn open_at(state: &mut State, function: Function, line: Option<SourceLine>) {
    let has_source = !state.data.listing(&function).source.is_empty();
    let focus = if has_source { List::Source } else { List::Instructions };
    state.code = CodeState { function: Some(function), focus, line, ..CodeState::default() };
    state.view = ViewId::Code;
}

impl CodeCursors {
    fn rows(&self, list: List) -> &[ListingRow] {
        if list == List::Source { &self.listing.source } else { &self.listing.instructions }
    }

    /// The cursor and the length of `list`.
    fn extent(&self, state: &State, list: List) -> (Option<usize>, usize) {
        match list {
            List::Regions => (self.region, state.data.regions().len()),
            List::Data => (Some(data::cursor(state)), state.data.stalled_data().len()),
            List::Source => (Some(self.line), self.listing.source.len()),
            _ => (Some(self.instruction), self.listing.instructions.len()),
        }
    }

    fn select(&self, state: &mut State, focus: List, at: usize) {
        if focus == List::Data {
            state.code.object = state.data.stalled_data().get(at).map(|data| data.object.clone());
            state.code.focus = focus;
            return;
        }
        let shown = |list, at| self.rows(list).get(at);
        let (function, line, location) = match (focus, state.data.regions().get(at), shown(focus, at)) {
            (List::Regions, Some(region), _) => {
                (region.function.clone(), region.line.clone(), Some(region.peak))
            }
            (List::Regions, None, _) | (_, _, None) => return,
            (_, _, Some(row)) => (
                self.function.clone(),
                row.line.clone().or_else(|| shown(List::Source, self.line)?.line.clone()),
                row.location.or_else(|| shown(List::Instructions, self.instruction)?.location),
            ),
        };
        state.code = CodeState { function: Some(function), focus, line, location, object: None };
    }
}

pub fn act(state: &mut State, action: Action) -> bool {
    let Some(shown) = selection(state) else { return false };
    let focus = state.code.focus;
    let (cursor, length) = shown.extent(state, focus);
    let change_pane = |state: &mut State, direction: Direction| {
        let is_filled = |next: usize| shown.extent(state, PANES[next]).1 > 0;
        let next = direction.find(PANES.iter().position(|&pane| pane == focus), PANES.len(), is_filled);
        state.code.focus = PANES[next.unwrap_or(0)];
        state.code.function = Some(shown.function.clone());
    };
    match action {
        Action::Move(Motion::Left) => change_pane(state, Direction::Backward),
        Action::Move(Motion::Right) => change_pane(state, Direction::Forward),
        Action::Move(motion) => {
            shown.select(state, focus, cursor.map_or(0, |at| state.drawn.moved(focus, at, length, motion)))
        }
        Action::Enter if focus == List::Regions => {
            state.code.focus =
                if shown.listing.source.is_empty() { List::Instructions } else { List::Source };
            state.code.function = Some(shown.function.clone());
        }
        Action::Enter if focus == List::Data => {
            let data = state.data.stalled_data().get(data::cursor(state));
            let Some(waiter) = data.and_then(|data| data.waiters.first()).cloned() else { return false };
            open_at(state, waiter.function, waiter.line);
        }
        Action::Enter => {
            flame::go_to(state, &shown.function);
            state.view = ViewId::Flame;
        }
        Action::Back if state.code.function.is_some() => state.code = CodeState::default(),
        Action::Sort(direction) if matches!(focus, List::Source | List::Instructions) => {
            let rows = shown.rows(focus);
            let mut hot: Vec<_> = (0..rows.len()).filter(|&at| rows[at].time.total() > 0.0).collect();
            hot.sort_by(|&a, &b| rows[b].time.total().total_cmp(&rows[a].time.total()));
            let next = direction.step(hot.iter().position(|&at| Some(at) == cursor), hot.len());
            if let Some(next) = next {
                shown.select(state, focus, hot[next]);
            }
        }
        Action::Find(direction) => {
            let text = |at: usize| match focus {
                List::Regions => Some(&state.data.regions()[at].function.name),
                List::Data => Some(&state.data.stalled_data()[at].object.name),
                _ => shown.rows(focus)[at].text.as_ref(),
            };
            let is_found =
                |at| state.data.matches().zip(text(at)).is_some_and(|(search, text)| search.finds(text));
            let Some(at) = direction.find(cursor, length, is_found) else { return false };
            shown.select(state, focus, at);
        }
        _ => return false,
    }
    true
}

pub fn click(state: &mut State, element: Element) {
    if let (Element::Row(list, at), Some(shown)) = (element, selection(state))
        && PANES.contains(&list)
    {
        shown.select(state, list, at);
    }
}
