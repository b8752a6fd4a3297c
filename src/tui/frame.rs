//! Draws a whole screen: the header, the current view, a notice and the keys.

use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::canvas::{Canvas, row, wrap};
use super::keymap::{Action, BINDINGS, ViewId};
use super::state::State;
use super::theme::Tone;
use super::views::{self, help, load};
use super::{header, menu};
use crate::model::{Requests, Text};
use crate::session::End;

const SMALLEST: (u16, u16) = (40, 12);
const MAX_NOTICE_LINES: usize = 2;

pub fn draw(state: &State, canvas: &mut Canvas) {
    let area = canvas.buffer.area;
    if area.width < SMALLEST.0 || area.height < SMALLEST.1 {
        return canvas.explain(area, &[format!("stalltop needs {}x{}; q quits", SMALLEST.0, SMALLEST.1)]);
    }
    let (tone, notice) = notice(state);
    let mut lines = if notice.is_empty() { Vec::new() } else { wrap(&notice, area.width - 4) };
    if lines.len() > MAX_NOTICE_LINES {
        lines = wrap(&notice, area.width - 16);
        lines.truncate(MAX_NOTICE_LINES);
        lines[MAX_NOTICE_LINES - 1] += "… (more: ?)";
    }
    let heights = [
        Constraint::Length(header::HEIGHT),
        Constraint::Fill(1),
        Constraint::Length(lines.len() as u16),
        Constraint::Length(1),
    ];
    let [top, body, below, bottom] = Layout::vertical(heights).areas(area);
    header::draw(state, canvas, top);
    match state.help {
        Some(top) => help::draw(state, canvas, body, views::of(state.view).title, top),
        None => (views::of(state.view).draw)(state, canvas, body),
    }
    if let Some(menu) = &state.menu {
        menu::draw(state, menu, canvas, body);
    }

    // A message covers the view instead of squeezing it, so that nothing moves.
    let (tone, lines) = match &state.message {
        Some((tone, message)) => (*tone, wrap(&Text::new(message), area.width - 4)),
        None => (tone, lines),
    };
    let height = (lines.len() as u16).clamp(below.height, body.height.max(below.height));
    let below = Rect { y: below.bottom() - height, height, ..below };
    canvas.clear(below);
    for (index, line) in lines.into_iter().enumerate().filter(|(_, line)| !line.is_empty()) {
        let sign = if index > 0 {
            "   "
        } else if matches!(tone, Tone::Faint | Tone::Good) {
            " · "
        } else {
            " ! "
        };
        let text = if tone == Tone::Faint { canvas.span(line, tone) } else { line.into() };
        canvas.line(row(below, index), vec![canvas.span(sign, tone).bold(), text]);
    }
    footer(state, canvas, bottom.inner(Margin::new(1, 0)));
}

/// The most important thing to know about this recording. The help screen has the rest.
fn notice(state: &State) -> (Tone, String) {
    let meta = &state.data.recording().meta;
    let ending = state.status.end.map(|end| match end {
        End::Exited(status) => format!("{} ended with status {status}", meta.name),
        End::Gone => format!("{} has ended", meta.name),
        End::Duration | End::Stopped => "recording has ended".into(),
    });
    let requests = state.data.summary().requests.as_ref();
    let errors = requests.filter(|requests| requests.error_count() > 0);
    // A generator that is short of CPU time is reported as a finding instead.
    let warning = requests.and_then(Requests::warning).filter(|warning| !warning.is_generator);
    if let Some(comparison) = (state.view == ViewId::Compare).then(|| state.data.comparison()).flatten() {
        if comparison.warnings.is_empty() {
            (Tone::Faint, "* is beyond the noise, but two single runs cannot show run-to-run noise".into())
        } else {
            (Tone::Warning, comparison.warnings.join("; "))
        }
    } else if let Some(trigger) = meta.trigger.as_ref().filter(|it| state.data.query().range == it.moment) {
        (Tone::Warning, format!("saved on {}. {}", trigger.name, trigger.summary))
    } else if let Some(ending) = ending {
        let output = if state.output.as_ref().is_some_and(|output| !output.lines.is_empty()) {
            "o shows its output, "
        } else {
            ""
        };
        (Tone::Warning, format!("{ending}; {output}s saves the run, q quits"))
    } else if state.status.offers_ptrace {
        (Tone::Warning, "no stacks from perf; p samples with ptrace, which pauses threads briefly".into())
    } else if state.status.offers_perf_maps {
        (Tone::Warning, "Java methods have no names; J asks the JVM for them with jcmd".into())
    } else if let Some(requests) = errors {
        (Tone::Bad, format!("requests failed: {}", requests.error_list()))
    } else if let Some(warning) = warning {
        (Tone::Warning, warning.evidence)
    } else if state.data.window().hides_idle() {
        (Tone::Warning, "waits for work are left out of every view; z shows them".into())
    } else if let Some(gap) = state.data.window().unfreed_gap() {
        (Tone::Warning, format!("no unfreed flame: {gap}"))
    } else {
        state.notes.current(meta).unwrap_or((Tone::Faint, String::new()))
    }
}

fn footer(state: &State, canvas: &mut Canvas, mut area: Rect) {
    if state.typing {
        let search = Text::new(&state.data.query().search).to_string();
        let hint = canvas.span("   Enter finds, Esc cancels", Tone::Faint);
        canvas.line(area, vec![canvas.span("/", Tone::Accent).bold(), search.into(), " ".reversed(), hint]);
        return;
    }
    if state.types_to_command() {
        canvas.line(area, canvas.span("Keys go to the command; Esc takes them back", Tone::Accent));
        return;
    }
    let mut hints: Vec<(Line, Action)> = BINDINGS
        .iter()
        .filter(|binding| {
            !matches!(binding.keys[0].1, Action::Pause | Action::TimeCalls) || state.is_live() || state.paused
        })
        .filter(|binding| !matches!(binding.keys[0].1, Action::AdjustLoad(_)) || load::is_running(state))
        .filter_map(|binding| {
            let (_, word) =
                binding.hints.iter().find(|(view, _)| view.is_none_or(|view| view == state.view))?;
            let key = match binding.keys[0].1 {
                Action::Sort(_) | Action::Shift(_) | Action::Stretch(_) | Action::AdjustLoad(_) => {
                    binding.label.replace(", ", "")
                }
                _ => binding.label.split(", ").next()?.into(),
            };
            let line = vec![canvas.span(key, Tone::Accent).bold(), format!(" {word}  ").into()];
            Some((line.into(), binding.keys[0].1))
        })
        .collect();
    if state.can_return && state.view != ViewId::Flame {
        let line = vec![canvas.span("Esc", Tone::Accent).bold(), " back  ".into()];
        hints.insert(0, (line.into(), Action::Back));
    }
    while hints.len() > 2
        && hints.iter().map(|hint| hint.0.width()).sum::<usize>() > usize::from(area.width) + 2
    {
        hints.remove(hints.len() - 3);
    }
    for (line, action) in hints {
        area = canvas.button(area, line, action);
    }
}
