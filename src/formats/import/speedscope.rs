//! speedscope's JSON, which py-spy, rbspy, dotnet-trace and many other profilers write.
//!
//! Each of its profiles becomes a thread, and each kind of unit an event. Most writers leave idle time out, so the
//! position of a sample says nothing of when it was taken.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::events::Import;
use super::json::{self, List};
use super::py_spy::MaskedCommands;
use super::{limits, names};
use crate::model::{FrameKey, Pid, Series, SourceLine, StackKey, SummedSamples, Task, Tid, Unit};

const DAMAGED: &str = "its frames, samples and events do not fit together; copy or record it again";

#[derive(Deserialize)]
struct File {
    shared: Shared,
    profiles: List<Profile>,
}

#[derive(Deserialize)]
struct Shared {
    frames: List<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
    file: Option<String>,
    line: Option<i64>,
}

/// A profile has either samples with weights, or events.
#[derive(Deserialize)]
struct Profile {
    name: Option<String>,
    unit: ValueUnit,
    /// Each sample is a list of frames, from the root.
    #[serde(default)]
    samples: List<List<u32>>,
    #[serde(default)]
    weights: List<f64>,
    #[serde(default)]
    events: List<Event>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ValueUnit {
    None,
    Nanoseconds,
    Microseconds,
    Milliseconds,
    Seconds,
    Bytes,
}

impl ValueUnit {
    /// The name and unit of the event, and what a value is multiplied by to have that unit.
    fn event(self) -> (&'static str, Unit, f64) {
        let time = |nanos| ("time", Unit::Nanoseconds, nanos);
        match self {
            Self::None => (Series::SAMPLES, Unit::Count, 1.0),
            Self::Bytes => ("bytes", Unit::Bytes, 1.0),
            Self::Nanoseconds => time(1.0),
            Self::Microseconds => time(1e3),
            Self::Milliseconds => time(1e6),
            Self::Seconds => time(1e9),
        }
    }
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: EventKind,
    at: f64,
    frame: u32,
}

#[derive(Deserialize)]
enum EventKind {
    #[serde(rename = "O")]
    Open,
    #[serde(rename = "C")]
    Close,
}

fn define_frames(frames: &[Frame], import: &mut Import) -> Result<Vec<FrameKey>> {
    let mut commands = MaskedCommands::default();
    let mut keys = Vec::new();
    for Frame { name, file, line } in frames {
        let name = commands.mask(name.as_bytes(), import);
        let file = file.as_deref().filter(|file| !file.is_empty());
        let mut function = names::function(&String::from_utf8_lossy(&name), None);
        // Functions of one name in two files are two functions.
        if let Some(module) = file.filter(|_| function.unnamed.is_none()).map(names::module) {
            function.module = module.name;
            function.origin = module.origin;
        }
        let line = line.and_then(|line| u32::try_from(line).ok()).filter(|&line| line > 0);
        let source = file.zip(line).map(|(file, line)| SourceLine { file: file.into(), line });
        keys.push(import.frame_at_line(function, source)?);
    }
    Ok(keys)
}

/// Gives `add` each stack that was open between two events, and for how long.
fn replay(
    events: &[Event],
    frames: &[FrameKey],
    import: &mut Import,
    add: impl Fn(StackKey, f64, &mut Import) -> Result<()>,
) -> Result<()> {
    let mut open: Vec<(u32, StackKey)> = Vec::new();
    let mut since = f64::MIN;
    for event in events {
        ensure!(event.at >= since, DAMAGED);
        let running = open.last().map(|&(_, stack)| stack);
        if let Some(stack) = running {
            add(stack, event.at - since, import)?;
        }
        since = event.at;
        match event.kind {
            EventKind::Open => {
                let frame = *frames.get(event.frame as usize).context(DAMAGED)?;
                open.push((event.frame, import.call(running, frame)));
                limits::check_depth(open.len())?;
                import.check_footprint()?;
            }
            EventKind::Close => ensure!(open.pop().is_some_and(|(frame, _)| frame == event.frame), DAMAGED),
        }
    }
    ensure!(open.is_empty(), DAMAGED);
    Ok(())
}

pub fn matches(head: &str) -> bool {
    let marks = ["speedscope.app", "\"shared\"", "\"profiles\""];
    !head.contains("\"gc_samples\"") && marks.iter().any(|mark| head.contains(mark))
}

pub fn read(head: &str, input: &mut dyn Read, import: &mut Import) -> Result<()> {
    let file: File = json::parse(input, head.contains("speedscope"))?;
    ensure!(!file.profiles.0.is_empty(), "it has no profiles; check the command that wrote it");
    let frames = define_frames(&file.shared.frames.0, import)?;
    let has_threads = file.profiles.0.len() > 1;
    for (number, profile) in (1..).zip(&file.profiles.0) {
        let (event, unit, factor) = profile.unit.event();
        let column = import.columns.named(event, unit)?;
        let task = match &profile.name {
            _ if !has_threads => import.all_threads(),
            name => import.task(Pid(0), Tid(number), name.as_deref().unwrap_or(Task::ALL).into()),
        };
        let add = |stack, value: f64, import: &mut Import| {
            ensure!(value >= 0.0, "it has a negative weight; compare two files with stalltop diff");
            let weight = if unit == Unit::Count { value } else { (value * factor).round() };
            let count = if unit == Unit::Count { (weight.round() as u32).max(1) } else { 1 };
            if weight > 0.0 {
                import.add(SummedSamples { time: None, column, task, stack, count, weight })?;
            }
            Ok(())
        };
        ensure!(profile.samples.0.len() == profile.weights.0.len(), DAMAGED);
        for (sample, &weight) in profile.samples.0.iter().zip(&profile.weights.0) {
            let path: Option<Vec<_>> = sample.0.iter().map(|&at| frames.get(at as usize).copied()).collect();
            let stack = import.stack(path.context(DAMAGED)?)?;
            add(stack, weight, import)?;
        }
        replay(&profile.events.0, &frames, import, add)?;
        import.check_footprint()?;
    }
    Ok(())
}
