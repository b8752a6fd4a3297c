//! The tail of a timed function's histogram: what its slow calls do that the ordinary ones do not.

use std::rc::Rc;

use ratatui::layout::{Constraint, Layout, Rect};

use super::flame;
use crate::formats::diff::STRONG;
use crate::model::{Format, LatencyBucket, Nanos};
use crate::query::LabelFilter;
use crate::tui::canvas::{Canvas, Labels, List};
use crate::tui::data::SlowCallsFlame;
use crate::tui::keymap::{Action, Motion, ViewId};
use crate::tui::state::{SlowCallsState, State};
use crate::tui::theme::{Fill, Tone};
use crate::tui::widgets::names;
use crate::tui::widgets::table::{Column, Table};

const COLUMNS: [Column; 4] = [
    Column::number("SLOW", 8, 0),
    Column::number("ORDINARY", 8, 0),
    Column::text("FUNCTION", 16, 60, 0),
    Column::text("", 17, 17, 1),
];

pub fn shown(state: &State) -> Option<Rc<Option<SlowCallsFlame>>> {
    Some(state.data.slow_calls(state.selected_latency().function()?, state.slow_calls.as_ref()?.threshold))
}

pub fn draw(
    state: &State,
    canvas: &mut Canvas,
    area: Rect,
    SlowCallsFlame { calls, tree, growth }: &SlowCallsFlame,
) {
    let [list, graph] = match area.width {
        130.. => Layout::horizontal([Constraint::Length(64), Constraint::Fill(1)]).areas(area),
        _ => Layout::vertical([Constraint::Length(5), Constraint::Fill(1)]).areas(area),
    };
    let subject = format!(
        "{} from {}, against {}",
        calls.slow,
        Format::Time.show(calls.least().0 as f64),
        calls.ordinary
    );
    let top_right = canvas.span("←→ moves the limit", Tone::Faint).into();
    let inside = canvas
        .pane(list, Labels { title: "In each slow call", subject: &subject, top_right, ..Labels::default() });
    Table::new(List::Contributors, &COLUMNS, calls.contributors.len(), &state.drawn).draw(
        canvas,
        inside,
        |canvas, row, column, width| {
            let contributor = &calls.contributors[row];
            match column {
                0 => contributor.times()[0].clone().into(),
                1 => canvas.span(contributor.times()[1].clone(), Tone::Faint).into(),
                2 => names::shorten(&contributor.function.name, width).into(),
                _ => canvas.span(names::cut(contributor.state(), width), Tone::Faint).into(),
            }
        },
    );
    let labels = Labels {
        title: "Slow calls",
        subject: &format!("wall, {}", state.data.time_and_threads()),
        bottom: flame::legend(
            canvas,
            [(Fill::Change(1.0), "larger share than in ordinary calls"), (Fill::Change(-1.0), "smaller")],
        ),
        ..Labels::default()
    };
    let inside = flame::draw_static(state, canvas, graph, labels, tree, |node| {
        Fill::Change(growth[node] / STRONG / 4.0)
    });
    if tree.total() == 0.0 {
        canvas.explain(
            inside,
            &[if calls.slow == 0 {
                "No call was that slow; ← lowers the limit."
            } else {
                "No sample fell into those calls."
            }],
        );
    }
}

pub fn begin_at(state: &mut State, from: Nanos) {
    if state.selected_latency().function().is_some() {
        state.slow_calls = Some(SlowCallsState { threshold: Some(LatencyBucket::of(from)) });
    }
}

pub fn act(state: &mut State, action: Action) -> bool {
    let kind = state.selected_latency();
    let shown = shown(state);
    match (action, shown.as_deref().and_then(Option::as_ref)) {
        (Action::Enter, None) if kind.function().is_none() => {
            state.say(Tone::Faint, "only a timed function has slow calls: press d on one, or add --time; 9 leads from a spike to its stacks");
        }
        (Action::Enter | Action::Move(Motion::Left | Motion::Right), None) if kind.function().is_some() => {
            state.latency = Some(kind);
            state.slow_calls = Some(SlowCallsState { threshold: None });
        }
        (Action::Move(side @ (Motion::Left | Motion::Right)), Some(SlowCallsFlame { calls, .. })) => {
            // Move the threshold only to where some call changes between slow and ordinary.
            let mut classes = calls.histogram.buckets().map(|bucket| LatencyBucket::of(bucket.0));
            let next = match side {
                Motion::Left => classes.filter(|&class| class < calls.threshold).last(),
                _ => classes
                    .find(|&class| class >= calls.threshold)
                    .and_then(|lowest| classes.find(|&class| class > lowest)),
            };
            state.slow_calls = Some(SlowCallsState { threshold: next.or(Some(calls.threshold)) });
        }
        (Action::Enter, Some(SlowCallsFlame { calls, .. })) => {
            let series = kind.function().and_then(|function| state.data.recording().calls_of(function));
            flame::set_series(state, series, Some(LabelFilter::at_least(calls.threshold)));
            state.view = ViewId::Flame;
        }
        (Action::Back, Some(_)) => state.slow_calls = None,
        _ => return false,
    }
    true
}
