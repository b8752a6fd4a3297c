//! Threads, one histogram and the flame together.

use ratatui::layout::{Constraint, Layout, Rect};

use super::{flame, latency, threads};
use crate::analysis::Latency;
use crate::tui::canvas::{Canvas, Spot};
use crate::tui::keymap::{Action, Motion, Way};
use crate::tui::state::State;

/// The chosen histogram, or else the first that has anything to show.
fn histogram(state: &State) -> Latency {
    let scope = state.data.scope();
    let first = || Latency::ALL.into_iter().find(|kind| kind.histogram(&scope).is_ok());
    state.latency.or_else(first).unwrap_or(Latency::Runqueue)
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let most = area.height * 2 / 5 + 1;
    let upper = (state.data.rows().len().min(99) as u16 + 3).max(area.height / 4).max(7).min(most);
    let [upper, lower] = Layout::vertical([Constraint::Length(upper), Constraint::Fill(1)]).areas(area);
    let side = if area.width < 70 { 0 } else { area.width * 3 / 8 };
    let [left, right] = Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).areas(upper);
    threads::list(state, canvas, left);
    latency::small(state, canvas, right, histogram(state));
    flame::draw(state, canvas, lower);
}

pub fn act(state: &mut State, action: Action) -> bool {
    match action {
        Action::Move(side @ (Motion::Left | Motion::Right)) => {
            let way = if side == Motion::Left { Way::Backward } else { Way::Forward };
            let current = Latency::ALL.iter().position(|&kind| kind == histogram(state));
            state.latency = way.step(current, Latency::ALL.len()).map(|next| Latency::ALL[next]);
            true
        }
        Action::Find(_) | Action::Back => flame::act(state, action),
        _ => threads::act(state, action),
    }
}

pub fn click(state: &mut State, spot: Spot) {
    threads::click(state, spot);
    flame::click(state, spot);
}
