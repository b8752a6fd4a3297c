//! The options that choose what part of a file to report on or export.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::options::parse_duration;
use crate::loadgen::HumanDuration;
use crate::model::{Format, Nanos, Recording, Series, SeriesId, Tracer};
use crate::query::{Scope, SlowCalls, Window};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    /// Time on a CPU
    Cpu,
    /// Time on a CPU and off it
    Wall,
    /// Time off the CPU, with the reason
    Offcpu,
    /// Bytes allocated, if recorded with --alloc; -e allocations gives their count
    Alloc,
    /// Page faults
    Faults,
    /// Waits for other threads, under the stack of the one that was waited for
    Blockers,
    /// Goroutines, as they were at the end
    Goroutines,
    /// Bytes allocated and still held at the end, if recorded with --alloc
    Unfreed,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Selection {
    /// What to weight stacks by [default: the event that was recorded with -e, or cpu]
    #[arg(long, value_enum, group = "weight")]
    mode: Option<Mode>,
    /// Weight stacks by the event with this name
    #[arg(short, long, value_name = "NAME", group = "weight")]
    event: Option<String>,
    /// The wall time of only the slow calls of a function that was recorded with --time
    #[arg(long, value_name = "FUNCTION", group = "weight")]
    slow: Option<String>,
    /// Leave out threads' waits for work
    #[arg(long)]
    hide_idle: bool,
    /// Keep an interpreter's own native frames among the functions that it runs
    #[arg(long)]
    interpreter_frames: bool,
    /// Start this long after the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_start)]
    from: Option<Duration>,
    /// End this long after the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    to: Option<Duration>,
}

fn parse_start(text: &str) -> Result<Duration, &'static str> {
    text.parse().map(|span: HumanDuration| span.0)
}

/// A range of times, measured from the start of a recording.
#[derive(Clone, Copy)]
pub struct Range {
    from: Option<Duration>,
    to: Option<Duration>,
}

impl Range {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (from, to) =
            text.split_once("..").ok_or("give two times, such as 2s..5s; either may be left out")?;
        let end = |text: &str, parse: fn(&str) -> _| (!text.is_empty()).then(|| parse(text)).transpose();
        Ok(Self { from: end(from, parse_start)?, to: end(to, parse_duration)? })
    }

    fn window(self, recording: &Recording) -> Result<Window> {
        let from = self.from.map_or(Nanos::ZERO, Nanos::from);
        let to = self.to.map_or(recording.duration(), Nanos::from);
        if self.from.or(self.to).is_none() {
            return Ok(recording.moment().map_or(Window::Whole, |(from, to)| Window::Range(from, to)));
        } else if !recording.has_sample_times() {
            bail!("the file does not say when its samples were taken; leave out the times");
        } else if from >= to.min(recording.duration()) {
            bail!(
                "those times leave nothing of a recording of {}",
                Format::Time.show(recording.duration().0 as f64)
            );
        }
        Ok(Window::Range(from, to))
    }
}

/// The error for a tracer that left no data in the file.
fn untraced(recording: &Recording, tracer: &Tracer, option: &str) -> anyhow::Error {
    match recording.meta.refusals.get(tracer) {
        Some(why) => anyhow!("the recording could not {}: {why}", tracer.task()),
        None => anyhow!("the recording did not {}; record again with {option}", tracer.task()),
    }
}

fn named(recording: &Recording, event: &str) -> Result<SeriesId> {
    let find = |name: fn(&Series) -> &str| {
        recording.flames().find(|(_, series)| name(series).eq_ignore_ascii_case(event))
    };
    if let Some((series, _)) = find(|series| &series.name).or_else(|| find(Series::event)) {
        return Ok(series);
    }
    if [Series::ALLOCATED, Series::ALLOCATIONS, Series::UNFREED].contains(&event) {
        return Err(untraced(recording, &Tracer::Allocations, "--alloc"));
    }
    let names: Vec<_> = recording.flames().map(|(_, series)| &*series.name).collect();
    let remedy = if !recording.has_settings() {
        "choose one with -e".into()
    } else if event == Series::BLOCKERS {
        "no wait was for a thread that could be told; as root, the thread that ends a wait is known too"
            .into()
    } else if event == Series::GOROUTINES {
        "only a Go program has them".into()
    } else if event == Series::WALL {
        "see: stalltop doctor".into()
    } else {
        format!("record again with -e {event}")
    };
    bail!(
        "the file has no stacks of {event} (it has {}); {remedy}",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    )
}

impl Selection {
    pub fn of<'a>(&self, recording: &'a Recording) -> Result<Scope<'a>> {
        self.within(recording, None)
    }

    /// Selects from `recording`. If `range` is given, it replaces `--from` and `--to`.
    pub fn within<'a>(&self, recording: &'a Recording, range: Option<Range>) -> Result<Scope<'a>> {
        let window = range.unwrap_or(Range { from: self.from, to: self.to }).window(recording)?;
        let scope = Scope::new(recording, window)
            .hiding_idle(self.hide_idle)
            .showing_interpreter(self.interpreter_frames);
        if let Some(function) = &self.slow {
            let missing = || {
                untraced(recording, &Tracer::Calls(function.as_str().into()), &format!("--time {function}"))
            };
            return Ok(SlowCalls::of(&scope, function, None).ok_or_else(missing)?.slow_scope(scope));
        }
        let event = match self.mode {
            Some(Mode::Cpu) => return Ok(scope.showing(SeriesId::PRIMARY)),
            Some(Mode::Wall) => Series::WALL,
            Some(Mode::Offcpu) => Series::OFF_CPU,
            Some(Mode::Alloc) => Series::ALLOCATED,
            Some(Mode::Faults) => Series::PAGE_FAULTS,
            Some(Mode::Blockers) => Series::BLOCKERS,
            Some(Mode::Goroutines) => Series::GOROUTINES,
            Some(Mode::Unfreed) => {
                if let Some(gap) = scope.unfreed_gap() {
                    bail!("the unfreed bytes are not known: {gap}");
                }
                Series::UNFREED
            }
            None => self.event.as_deref().unwrap_or_default(),
        };
        Ok(if event.is_empty() { scope } else { scope.showing(named(recording, event)?) })
    }
}
