//! The profiles of StackProf, Ruby's sampling profiler, as JSON or as its own Marshal dump. Weights are samples.

mod marshal;

use std::io::Read;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use self::marshal::Value;
pub use self::marshal::matches as matches_dump;
use super::events::Import;
use super::input::read_whole;
use super::json::{self, ById, List};
use super::limits::{self, MAX_FUNCTIONS};
use super::{TOO_LONG, UNKNOWN_FORMAT, names};
use crate::model::{
    FrameKey, Function, Location, Module, Nanos, Origin, SourceLine, SummedSamples, Text, Unit, Unnamed,
};

const MAX_DUMP_BYTES: u64 = 256 << 20;
const DAMAGED: &str = "its raw samples are damaged; copy or record it again";

#[derive(Deserialize)]
struct Profile {
    mode: Option<Rc<str>>,
    frames: Option<ById<Frame>>,
    /// For each run of equal samples: the depth, the frames from the root, and how many there were.
    raw: Option<List<u64>>,
    /// Microseconds since the sample before.
    raw_timestamp_deltas: Option<List<i64>>,
    missed_samples: Option<u64>,
    samples: Option<u64>,
}

#[derive(Deserialize)]
struct Frame {
    name: Option<Rc<str>>,
    file: Option<Rc<str>>,
    line: Option<u32>,
}

impl Profile {
    fn from_dump(dump: &Value) -> Result<Self> {
        fn list<T>(array: &Value, item: fn(&Value) -> Option<T>) -> Result<List<T>> {
            array.items().iter().map(item).collect::<Option<_>>().map(List).context(DAMAGED)
        }
        let frame = |[id, described]: &[Value; 2]| {
            let text = |key| described.get(key)?.text();
            let line = described.get("line").and_then(|line| line.integer()?.try_into().ok());
            Some((id.unsigned()?, Frame { name: text("name"), file: text("file"), line }))
        };
        let frames = |hash: &Value| {
            ensure!(hash.entries().len() <= MAX_FUNCTIONS, TOO_LONG);
            hash.entries().iter().map(frame).collect::<Option<_>>().map(ById).context(DAMAGED)
        };
        Ok(Self {
            mode: dump.get("mode").and_then(Value::text),
            frames: dump.get("frames").map(frames).transpose()?,
            raw: dump.get("raw").map(|raw| list(raw, Value::unsigned)).transpose()?,
            raw_timestamp_deltas: (dump.get("raw_timestamp_deltas"))
                .map(|deltas| list(deltas, Value::integer))
                .transpose()?,
            missed_samples: dump.get("missed_samples").and_then(Value::unsigned),
            samples: dump.get("samples").and_then(Value::unsigned),
        })
    }
}

pub fn read_json(head: &str, input: &mut dyn Read, import: &mut Import) -> Result<()> {
    read(json::parse(input, head.contains("\"gc_samples\""))?, import)
}

pub fn read_dump(input: &mut dyn Read, import: &mut Import) -> Result<()> {
    let dump = marshal::parse(&read_whole(input, MAX_DUMP_BYTES, "a StackProf dump")?)?;
    let profile = Profile::from_dump(&dump)?;
    drop(dump);
    read(profile, import)
}

fn read(profile: Profile, import: &mut Import) -> Result<()> {
    let (mode, described) = profile.mode.zip(profile.frames).context(UNKNOWN_FORMAT)?;
    ensure!(
        profile.raw.is_some() || profile.samples == Some(0),
        "this StackProf profile has no stacks; record it with raw: true"
    );
    let column = import.columns.named(&format!("{mode} samples"), Unit::Count)?;
    let task = import.all_threads();
    import.summary.lost_samples = profile.missed_samples.unwrap_or(0);
    let frames = define_frames(described.0, import)?;

    let deltas = profile.raw_timestamp_deltas.map_or(Vec::new(), |deltas| deltas.0);
    let mut times = deltas.into_iter().scan(Nanos::ZERO, |time, micros| {
        *time += Nanos(u64::try_from(micros).unwrap_or(0).saturating_mul(1000));
        Some(*time)
    });
    let mut raw = profile.raw.as_ref().map_or(&[][..], |raw| &raw.0);
    while let Some(&depth) = raw.split_off_first() {
        limits::check_depth(depth.min(raw.len() as u64) as usize)?;
        let ids = raw.split_off(..depth as usize).context(DAMAGED)?;
        let path: Option<Vec<_>> = ids.iter().map(|id| frames.get(id).copied()).collect();
        let stack = import.stack(path.context(DAMAGED)?)?;
        let mut count = u32::try_from(*raw.split_off_first().context(DAMAGED)?).ok().context(DAMAGED)?;
        for time in times.by_ref().take(count as usize) {
            import.add(SummedSamples { time: Some(time), column, task, stack, count: 1, weight: 1.0 })?;
            count -= 1;
        }
        if count > 0 {
            import.add(SummedSamples { time: None, column, task, stack, count, weight: count.into() })?;
        }
    }
    Ok(())
}

/// Returns the frame for each of StackProf's ids.
fn define_frames(mut described: Vec<(u64, Frame)>, import: &mut Import) -> Result<FxHashMap<u64, FrameKey>> {
    let ruby = Module { origin: Origin::Interpreted, ..names::module("interpreted") };
    let module = import.add_module(ruby.clone());
    for (_, Frame { name, file, .. }) in &described {
        import.footprint.name_bytes +=
            [name, file].into_iter().flatten().map(|text| text.len()).sum::<usize>();
    }
    ensure!(described.len() <= MAX_FUNCTIONS, TOO_LONG);
    import.check_footprint()?;
    described.sort_by_key(|(id, _)| *id);
    let mut frames = FxHashMap::default();
    for (id, Frame { name, file, line }) in described {
        let function = match name {
            Some(name) if !name.is_empty() => Function::named(&ruby, Text::new(&name)),
            _ => Function::unnamed(&ruby, None, Unnamed::Imported),
        };
        let line = file.zip(line).map(|(file, line)| SourceLine { file: Text::new(&file), line });
        let location = Location::Native { module, address: id };
        frames.insert(id, import.symbolized_frame(location, vec![(function, line)]));
    }
    Ok(frames)
}
