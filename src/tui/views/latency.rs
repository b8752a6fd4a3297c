//! Histograms of requests, of waits for a CPU and of blocked time.

use std::sync::Arc;

use ratatui::layout::{Constraint, Layout, Margin, Rect};

use crate::analysis::{Latency, history};
use crate::model::{Format, Histogram, Interval, Text};
use crate::tui::canvas::{Canvas, Labels};
use crate::tui::state::State;
use crate::tui::theme::Tone;
use crate::tui::widgets::chart;
use crate::tui::widgets::histogram::{self, Axis};

/// Draws the histogram, or says why there is none.
fn body(
    state: &State,
    canvas: &mut Canvas,
    area: Rect,
    kind: Latency,
    found: &Result<Histogram, Text>,
    axis: Axis,
) {
    let mean = state.data.summary().rates.mean_wait.value().filter(|_| kind == Latency::Runqueue);
    let mean = mean.map(|nanos| format!("mean wait {}", Format::Time.show(nanos)));
    match found {
        Ok(histogram) if histogram.count() > 0 => histogram::draw(canvas, area, histogram, axis),
        Ok(_) => canvas.explain(area, &[format!("none ({})", state.data.when())]),
        Err(reason) => {
            canvas.explain(area, &mean.into_iter().chain([reason.to_string()]).collect::<Vec<_>>())
        }
    }
}

fn labels<'a>(canvas: &Canvas, area: Rect, found: &Result<Histogram, Text>) -> Labels<'a> {
    let percentiles = |histogram| histogram::percentiles(canvas, histogram, area.width.saturating_sub(4));
    Labels { bottom: found.as_ref().map(percentiles).unwrap_or_default(), ..Labels::default() }
}

/// For the Overview.
pub fn small(state: &State, canvas: &mut Canvas, area: Rect, kind: Latency) {
    let found = kind.histogram(&state.data.scope());
    let top_right = canvas.span("←→", Tone::Faint).into();
    let inside = canvas.pane(
        area,
        Labels { title: "Latency", subject: kind.label(), top_right, ..labels(canvas, area, &found) },
    );
    body(state, canvas, inside.inner(Margin::new(1, 0)), kind, &found, Axis::covering(&found));
}

/// The three share one axis, so that a wait can be held against the requests that it delays.
pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let scope = state.data.scope();
    let all = Latency::ALL.map(|kind| kind.histogram(&scope));
    let axis = Axis::covering(all.iter().flatten());
    let heights = all.each_ref().map(|found| match found {
        Err(_) if all.iter().any(Result::is_ok) => Constraint::Length(3),
        _ => Constraint::Fill(1),
    });
    let areas: [Rect; 3] = Layout::vertical(heights).areas(area);
    for ((kind, found), area) in Latency::ALL.into_iter().zip(&all).zip(areas) {
        let (title, subject, meaning) = match kind {
            Latency::Requests => ("Requests", state.data.when(), "sent until answered"),
            Latency::Runqueue => ("Run-queue waits", state.data.subject(), "preempted until running"),
            Latency::Blocked => ("Blocked time", state.data.subject(), "asleep until running"),
        };
        let count =
            found.as_ref().map(|histogram| format!("n {}", Format::Count.show(histogram.count() as f64)));
        let labels = Labels {
            title,
            subject: &subject,
            top_right: canvas.span(meaning, Tone::Faint).into(),
            bottom_right: canvas.span(count.unwrap_or_default(), Tone::Faint).into(),
            ..labels(canvas, area, found)
        };
        let inside = canvas.pane(area, labels).inner(Margin::new(1, 0));
        let side = if inside.width >= 110 && found.is_ok() { inside.width / 4 } else { 0 };
        let columns =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).spacing(side.min(3));
        let [main, side] = columns.areas(inside);
        body(state, canvas, main, kind, found, axis);
        if !side.is_empty() {
            let tail =
                |interval: &Arc<Interval>| Some(kind.within(&scope, interval).percentile(99.0)?.0 as f64);
            let (values, span) = history(&scope, side.width.into(), tail);
            let peak = Format::Time.show(chart::peak(&values, 0.0));
            if values.iter().any(Option::is_some) {
                chart::titled(
                    canvas,
                    side,
                    &format!("p99 over {:.0} s, peak {peak}", span.seconds()),
                    &values,
                    0.0,
                    Tone::Warning,
                );
            }
        }
    }
}
