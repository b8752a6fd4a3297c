//! The three lines above every view: what is recorded and how well, the tabs, and the main figures.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rustc_hash::FxHashSet;

use super::canvas::{Canvas, row};
use super::keymap::Action;
use super::state::State;
use super::theme::Tone;
use super::views;
use super::widgets::{chart, names};
use crate::formats::shown;
use crate::model::{Ability, Figure, Format, Interval, Nanos, Sampler};
use crate::query::{Rates, history};

pub const HEIGHT: u16 = 3;
const MAX_SPARK: usize = 24;
/// From this width on, the first line has room for all its figures.
const ROOMY: u16 = 100;

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    identity(state, canvas, row(area, 0));
    tabs(state, canvas, row(area, 1));
    figures(state, canvas, row(area, 2));
}

fn clock(time: Nanos) -> String {
    match time.0 / Nanos::SECOND.0 {
        seconds @ ..3600 => format!("{:02}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}

/// The figures that say how far the rest of the screen can be trusted. With `is_brief`, those that give no cause for
/// doubt may be left out.
fn quality(state: &State, canvas: &Canvas, is_brief: bool) -> Line<'static> {
    let quality = state.data.quality();
    let below = |figure: &Figure, limit| figure.value().is_some_and(|value| value < limit);
    let faint = |text: &'static str| canvas.span(text, Tone::Faint);
    let value =
        |text: String, is_poor| if is_poor { canvas.span(text, Tone::Warning).bold() } else { text.into() };
    let percent = |figure: &Figure, is_poor| value(figure.show(Format::Percent), is_poor);
    let lost = quality.lost + quality.lost_switches;
    let lacks_names = below(&quality.named, 80.0);
    let mut line = Line::default();
    if quality.cost.value().is_some() {
        line.extend([faint("  own CPU "), percent(&quality.cost, quality.cost.value() > Some(5.0))]);
    }
    if quality.whole.value().is_some() {
        line.extend([
            faint("  stacks "),
            percent(&quality.whole, below(&quality.whole, 95.0)),
            faint(" complete"),
        ]);
    }
    if quality.named.value().is_some() && (lacks_names || !is_brief) {
        let lead = if quality.whole.value().is_some() { ", " } else { "  stacks " };
        line.extend([faint(lead), percent(&quality.named, lacks_names), faint(" named")]);
    }
    if lost > 0 {
        line.extend([faint("  lost "), value(Format::Count.show(lost as f64), true)]);
    }
    line.push_span(" ");
    line
}

fn identity(state: &State, canvas: &mut Canvas, area: Rect) {
    let recording = state.data.recording();
    let is_imported = recording.meta.is_imported();
    let lowered = format!("live, {} Hz", recording.meta.access.frequency);
    let (word, tone) = if state.paused {
        ("paused", Tone::Warning)
    } else if state.is_live() && recording.meta.access.sampler == Sampler::Ptrace {
        ("live, ptrace", Tone::Good)
    } else if state.is_live() && recording.meta.access.lowered_from.is_some() {
        (&*lowered, Tone::Good)
    } else if state.is_live() {
        ("live", Tone::Good)
    } else if is_imported {
        ("imported", Tone::Faint)
    } else if state.file.is_some() {
        ("saved", Tone::Faint)
    } else {
        ("ended", Tone::Warning)
    };
    let length =
        if recording.has_duration() { format!("  {} ", clock(recording.duration())) } else { "  ".into() };
    let time = [length.into(), canvas.span(word.to_owned(), tone).bold()];
    let quality = quality(state, canvas, area.width < ROOMY);
    let free_width = usize::from(area.width)
        .saturating_sub(quality.width() + time.iter().map(Span::width).sum::<usize>() + 1);

    let living = recording.tasks.rows().filter(|task| task.end.is_none());
    let others = living
        .filter(|_| recording.has_thread_stats())
        .map(|task| task.pid)
        .collect::<FxHashSet<_>>()
        .len()
        .saturating_sub(1);
    let mut ids = recording.meta.pids.first().map(|pid| format!(" ({pid})")).unwrap_or_default();
    ids += &if others > 0 { format!(" +{others}") } else { String::new() };
    // The name says more than the id does.
    if recording.meta.name.len() + ids.len() > free_width {
        ids.clear();
    }
    let name =
        Span::from(names::cut(&recording.meta.name, free_width.saturating_sub(ids.len()).max(4))).bold();
    let mut line = Line::from(vec![" ".into(), name, canvas.span(ids, Tone::Faint)]);
    let brand = canvas.span(" stalltop ", Tone::Accent).bold();
    if line.width() + brand.width() <= free_width + 1 {
        line.spans.insert(0, brand);
    }
    line.extend(time);
    let spare = usize::from(area.width).saturating_sub(line.width() + quality.width());
    // An imported recording is already named after its file.
    if let Some(path) = state.file.as_ref().filter(|_| spare >= 12 && !is_imported) {
        line.push_span(canvas.span(names::cut(&format!(" in {}", shown(path)), spare), Tone::Faint));
    }
    canvas.line(area, line);
    let width = (quality.width() as u16).min(area.width);
    let right = Rect { x: area.right() - width, width, ..area };
    canvas.clear(right);
    canvas.line(right, quality);
}

fn tabs(state: &State, canvas: &mut Canvas, mut area: Rect) {
    // If the tabs do not fit, neighbours first share their padding, and then the last tabs show only their keys.
    let mut tabs: Vec<_> = views::available(state).map(|view| (view, format!(" {}", view.title))).collect();
    let width = |tabs: &[(_, String)]| tabs.iter().map(|tab| tab.1.len() + 2).sum::<usize>();
    let is_tight = width(&tabs) + tabs.len() + 7 > area.width.into();
    for at in (0..tabs.len()).rev() {
        if width(&tabs) > area.width.into() && tabs[at].0.id != state.view {
            tabs[at].1.clear();
        }
    }
    let mut lead = " ";
    for (view, title) in tabs {
        let is_current = view.id == state.view;
        let tab = if is_current {
            Line::from(canvas.span(format!(" {}{title} ", view.key), Tone::Accent).reversed().bold())
        } else {
            Line::from(vec![
                canvas.span(format!("{lead}{}", view.key), Tone::Accent),
                format!("{title}{}", if is_tight { "" } else { " " }).into(),
            ])
        };
        lead = if is_tight && is_current { "" } else { " " };
        area = canvas.button(area, tab, Action::Show(view.id));
    }
    let access = &state.data.recording().meta.access;
    let sampler = access.sampler.name();
    let rate = access.frequency;
    let spellings = match access.sampler {
        Sampler::Imported => Default::default(),
        Sampler::None => ["no sampler ".into(), String::new()],
        Sampler::Ptrace => [format!("{sampler} at {rate} Hz "), format!("{sampler} ")],
        _ => [format!("{sampler} at {rate} Hz "), format!("{rate} Hz ")],
    };
    if let Some(text) = spellings.into_iter().find(|text| text.len() <= area.width.into()) {
        canvas.line(area, Line::from(canvas.span(text, Tone::Faint)).right_aligned());
    }
}

/// One of the main figures, with a sparkline of its history.
struct Gauge<'a> {
    name: &'static str,
    figure: Figure,
    format: Format,
    tone: Tone,
    in_interval: ReadInterval<'a>,
}

type ReadInterval<'a> = Box<dyn Fn(&'a Arc<Interval>) -> Option<f64> + 'a>;

fn figures(state: &State, canvas: &mut Canvas, area: Rect) {
    let scope = state.data.scope();
    let summary = state.data.summary();
    let known = RefCell::new(BTreeMap::<Nanos, Rates>::new());
    let rate = |name, format, tone, read: fn(&Rates) -> &Figure| {
        let scope = &scope;
        let known = &known;
        let in_interval: ReadInterval = Box::new(move |interval| {
            let rates = || Rates::of(&scope.during(interval));
            read(known.borrow_mut().entry(interval.start).or_insert_with(rates)).value()
        });
        Gauge { name, figure: read(&summary.rates).clone(), format, tone, in_interval }
    };
    let mut items = vec![rate("CPU", Format::Percent, Tone::Good, |rates| &rates.cpu)];
    if scope.recording.meta.access.gap(Ability::Counters).is_none() {
        items.push(rate("IPC", Format::Ratio, Tone::Accent, |rates| &rates.ipc));
    }
    items.push(rate("stalled", Format::Percent, Tone::Bad, |rates| &rates.stalled));
    if summary.requests.is_some() {
        items.push(Gauge {
            name: "req/s",
            figure: summary.requests_per_second.clone(),
            format: Format::Count,
            tone: Tone::Accent,
            in_interval: Box::new(|interval| interval.requests.as_ref()?.throughput().value()),
        });
        items.push(Gauge {
            name: "p99",
            figure: summary.request_percentile(99.0),
            format: Format::Time,
            tone: Tone::Warning,
            in_interval: Box::new(|interval| {
                Some(interval.requests.as_ref()?.latency.percentile(99.0)?.0 as f64)
            }),
        });
    }
    items.push(rate("queued", Format::Percent, Tone::Warning, |rates| &rates.queued));
    items.push(rate("CS/s", Format::Count, Tone::Kernel, |rates| &rates.switches));
    items.truncate(if area.width < 130 { 5 } else { items.len() });

    // Each value has a fixed width, so that nothing shifts as it changes.
    let free_width = |figure: &Figure, format| match (figure.value(), format) {
        (None, _) => 3,
        (_, Format::Time) => 7,
        (_, Format::Ratio) => 4 + usize::from(matches!(figure, Figure::Estimated(_))),
        _ if matches!(figure, Figure::Estimated(_)) => 6,
        _ => 5,
    };
    let words: usize =
        items.iter().map(|item| item.name.len() + free_width(&item.figure, item.format) + 3).sum();
    let sparks = items.iter().filter(|item| item.figure.value().is_some()).count().max(1);
    let spark = (usize::from(area.width).saturating_sub(words) / sparks).saturating_sub(1).min(MAX_SPARK);
    let mut line = Line::default();
    for Gauge { name, figure, format, tone, in_interval } in items {
        line.push_span(canvas.span(format!(" {name} "), Tone::Faint));
        let value = format!("{:<1$} ", figure.show(format), free_width(&figure, format));
        line.push_span(if figure.value().is_some() { value.bold() } else { canvas.span(value, Tone::Faint) });
        if figure.value().is_some() && spark >= 3 {
            line.push_span(
                canvas.span(chart::spark(&history(&scope, spark, in_interval).0, 0.0) + " ", tone),
            );
        }
    }
    canvas.line(area, line);
}
