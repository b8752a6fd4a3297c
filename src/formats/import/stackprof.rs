//! The JSON of StackProf, Ruby's sampling profiler. Weights are samples.

use std::io::{self, BufRead};

use anyhow::{Context, Result, anyhow, ensure};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::builder::{Import, Sample};
use super::{CUT, UNKNOWN, frames};
use crate::model::{Function, Location, Module, Nanos, Origin, SourceLine, Unit, Unnamed};

const DAMAGED: &str = "its raw samples are damaged; copy or record it again";

#[derive(Deserialize)]
struct Profile {
    mode: Option<String>,
    frames: Option<FxHashMap<u64, Frame>>,
    /// For each run of equal samples: the depth, the frames from the root, and how many there were.
    raw: Option<Vec<u64>>,
    /// Microseconds since the sample before.
    #[serde(default)]
    raw_timestamp_deltas: Vec<i64>,
    missed_samples: Option<u64>,
    samples: Option<u64>,
}

#[derive(Deserialize)]
struct Frame {
    name: Option<String>,
    file: Option<String>,
    line: Option<u32>,
}

fn explain(error: serde_json::Error) -> anyhow::Error {
    match error.classify() {
        serde_json::error::Category::Io => io::Error::from(error).into(),
        serde_json::error::Category::Eof => anyhow!(CUT),
        serde_json::error::Category::Data => anyhow!(UNKNOWN),
        serde_json::error::Category::Syntax => {
            anyhow!("its JSON is damaged ({error}); copy or record it again")
        }
    }
}

pub fn read(input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let profile: Profile = serde_json::from_reader(input).map_err(explain)?;
    let (mode, described) = profile.mode.zip(profile.frames).context(UNKNOWN)?;
    ensure!(
        profile.raw.is_some() || profile.samples == Some(0),
        "this StackProf profile has no stacks; record it with raw: true"
    );
    let (series, task) = (import.series(&format!("{mode} samples"), Unit::Count)?, import.all_threads());
    import.lost = profile.missed_samples.unwrap_or(0);

    let ruby = Module { origin: Origin::Interpreter, ..frames::module("interpreted") };
    let module = import.recorder.add_module(ruby.clone());
    let mut described = Vec::from_iter(described);
    described.sort_by_key(|frame| frame.0);
    let frames = FxHashMap::from_iter(described.into_iter().map(|(address, Frame { name, file, line })| {
        let function = name.map_or(Function::unnamed(&ruby, None, Unnamed::Imported), |name| {
            Function::named(&ruby, name.into())
        });
        let line = file.zip(line).map(|(file, line)| SourceLine { file: file.into(), line });
        let place = Location::Native { module, address };
        let frame = import.recorder.frame(place).0;
        import.recorder.name(place, [(function, line)]);
        (address, frame)
    }));

    let mut times = profile.raw_timestamp_deltas.iter().scan(Nanos::ZERO, |time, &micros| {
        *time += Nanos(u64::try_from(micros).unwrap_or(0).saturating_mul(1000));
        Some(*time)
    });
    let mut raw = profile.raw.as_deref().unwrap_or_default();
    while let Some(&depth) = raw.split_off_first() {
        let path: Option<Vec<_>> = raw
            .split_off(..depth as usize)
            .context(DAMAGED)?
            .iter()
            .map(|id| frames.get(id).copied())
            .collect();
        let stack = import.stack(path.context(DAMAGED)?)?;
        let mut count = u32::try_from(*raw.split_off_first().context(DAMAGED)?).ok().context(DAMAGED)?;
        for time in times.by_ref().take(count as usize) {
            import.add(Sample { time: Some(time), series, task, stack, count: 1, weight: 1.0 })?;
            count -= 1;
        }
        if count > 0 {
            import.add(Sample { time: None, series, task, stack, count, weight: count.into() })?;
        }
    }
    Ok(())
}
