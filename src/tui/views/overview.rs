//! Threads, one histogram and the flame together.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;

use super::{findings, flame, latency, load, processes, threads};
use crate::query::{Resource, ResourcePressure};
use crate::tui::canvas::{Canvas, Element};
use crate::tui::keymap::{Action, Direction, Motion};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::strip;

/// Draws the cgroup's figures if they matter or the screen is tall enough, and returns the rest of `area`.
fn cgroup_figures(state: &State, canvas: &mut Canvas, area: Rect) -> Rect {
    let pressure = ResourcePressure::of(&state.data.window());
    let has_steal = pressure.figures.iter().any(|item| item.resource == Resource::Steal && item.is_tight);
    if !(pressure.is_confined || area.height >= 30 || has_steal) {
        return area;
    }
    let mut items = Vec::<Line>::new();
    for known in pressure.figures.iter().filter(|item| item.figure.value().is_some()) {
        let value = if known.is_tight { canvas.span(known.show(), Tone::Bad) } else { known.show().into() };
        let label = match known.resource {
            Resource::CpuPressure if area.width < 110 => "PSI CPU",
            Resource::MemoryPressure if area.width < 110 => "mem",
            Resource::Memory if area.width < 110 => "cgroup mem",
            resource => resource.label(),
        };
        let item = strip::item(canvas, label, value);
        // The memory limit stays on the same line as the memory usage.
        match items.last_mut().filter(|_| known.resource == Resource::MemoryLimit) {
            Some(usage) => usage.extend(item),
            None => items.push(item),
        }
    }
    strip::draw(canvas, area, items, usize::MAX)
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    if !state.data.recording().has_threads() {
        return flame::draw(state, canvas, area);
    }
    let area = load::draw(state, canvas, area, 1);
    let area = cgroup_figures(state, canvas, area);
    let area = processes::draw(state, canvas, area);
    let rest = findings::draw(state, canvas, area);
    let most = area.height * 2 / 5 + 1;
    let upper = (state.data.rows().len().min(99) as u16 + 3).max(area.height / 4).max(7).min(most);
    let [upper, lower] = Layout::vertical([Constraint::Length(upper), Constraint::Fill(1)]).areas(rest);
    let side = if area.width < 70 || state.telling_latency().is_none() { 0 } else { area.width * 3 / 8 };
    let [left, right] = Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).areas(upper);
    threads::list(state, canvas, left);
    latency::small(state, canvas, right);
    flame::draw(state, canvas, lower);
}

pub fn act(state: &mut State, action: Action) -> bool {
    match action {
        _ if !state.data.recording().has_threads() => flame::act(state, action),
        _ if findings::act(state, action) => true,
        Action::Move(side @ (Motion::Left | Motion::Right)) => {
            let direction = if side == Motion::Left { Direction::Backward } else { Direction::Forward };
            latency::cycle(state, direction);
            true
        }
        Action::Find(_) | Action::Back => flame::act(state, action),
        _ => threads::act(state, action),
    }
}

pub fn click(state: &mut State, element: Element) {
    findings::click(state, element);
    threads::click(state, element);
    flame::click(state, element);
}
