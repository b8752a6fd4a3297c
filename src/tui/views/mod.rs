//! The views, a file each, and the table that registers them.

pub mod chart;
pub mod code;
mod compare;
pub mod findings;
pub mod flame;
pub mod help;
mod hot;
pub mod latency;
pub mod load;
mod locks;
pub mod output;
mod overview;
mod processes;
mod slow_calls;
mod thread_detail;
mod threads;
pub mod time;

use ratatui::layout::Rect;

use super::canvas::{Canvas, Element};
use super::keymap::{Action, ViewId};
use super::state::State;
use crate::model::Function;

pub struct View {
    pub id: ViewId,
    pub key: char,
    pub title: &'static str,
    pub draw: fn(&State, &mut Canvas, Rect),
    /// Handles an action, and returns whether it applies to this view.
    pub act: fn(&mut State, Action) -> bool,
    pub click: fn(&mut State, Element),
}

fn no_clicks(_: &mut State, _: Element) {}

fn draw_flame(state: &State, canvas: &mut Canvas, area: Rect) {
    match &state.chart {
        Some(chart) => chart::draw(state, chart, canvas, area),
        None => flame::draw(state, canvas, area),
    }
}

fn act_on_flame(state: &mut State, action: Action) -> bool {
    if state.chart.is_some() { chart::act(state, action) } else { flame::act(state, action) }
}

fn click_on_flame(state: &mut State, element: Element) {
    chart::click(state, element);
    flame::click(state, element);
}

#[rustfmt::skip]
static VIEWS: [View; 10] = [
    View { id: ViewId::Overview, key: '1', title: "Overview", draw: overview::draw, act: overview::act, click: overview::click },
    View { id: ViewId::Flame, key: '2', title: "Flame", draw: draw_flame, act: act_on_flame, click: click_on_flame },
    View { id: ViewId::Hot, key: '3', title: "Hot", draw: hot::draw, act: hot::act, click: hot::click },
    View { id: ViewId::Threads, key: '4', title: "Threads", draw: threads::draw, act: threads::act, click: threads::click },
    View { id: ViewId::Latency, key: '5', title: "Latency", draw: latency::draw, act: latency::act, click: latency::click },
    View { id: ViewId::Code, key: '6', title: "Code", draw: code::draw, act: code::act, click: code::click },
    View { id: ViewId::Compare, key: '7', title: "Compare", draw: compare::draw, act: compare::act, click: compare::click },
    View { id: ViewId::Locks, key: '8', title: "Locks", draw: locks::draw, act: locks::act, click: locks::click },
    View { id: ViewId::Time, key: '9', title: "Time", draw: time::draw, act: time::act, click: time::click },
    View { id: ViewId::Output, key: 'o', title: "Output", draw: output::draw, act: output::act, click: no_clicks },
];

pub fn of(id: ViewId) -> &'static View {
    VIEWS.iter().find(|view| view.id == id).unwrap_or(&VIEWS[0])
}

/// The function under the current view's cursor, if that has been put on one.
pub fn selected_function(state: &State) -> Option<Function> {
    match state.view {
        ViewId::Flame if state.chart.is_some() => None,
        ViewId::Flame | ViewId::Overview
            if state.view == ViewId::Flame || !state.data.recording().has_threads() =>
        {
            state.flame.cursor.as_ref()?.last().cloned()
        }
        ViewId::Hot => state.hot.cursor.clone(),
        _ => None,
    }
}

pub fn available(state: &State) -> impl Iterator<Item = &'static View> {
    VIEWS.iter().filter(|view| view.id != ViewId::Output || state.output.is_some())
}
