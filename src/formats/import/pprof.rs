//! pprof's protocol buffer. Each kind of value in it becomes a series.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use rustc_hash::FxHashMap;

use super::builder::{Import, Sample};
use super::{UNKNOWN, frames};
use crate::formats::profile_proto::{self as proto, Profile};
use crate::model::{FrameId, Location, Nanos, Pid, Series, SeriesId, SourceLine, TaskId, Text, Tid, Unit};

/// It takes many times its size to decode.
const MAX_BYTES: u64 = 128 << 20;
const DAMAGED: &str = "the pprof profile is cut short or damaged; copy or record it again";
/// How gperftools' files begin, with words of 64 and of 32 bits.
const LEGACY: [&[u8]; 2] =
    [&[0, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0], &[0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0]];

struct Reader<'a> {
    profile: &'a Profile,
    strings: Vec<Text>,
}

impl Reader<'_> {
    fn string(&self, row: u64) -> Result<&Text> {
        self.strings.get(row as usize).context(DAMAGED)
    }

    /// For each kind, with the one that pprof would show as the first of the recording.
    fn series(&self, import: &mut Import) -> Result<Vec<SeriesId>> {
        let kinds = &self.profile.kinds;
        let mut series = |kind: &proto::Kind| {
            let name = self.string(kind.name)?;
            match &**self.string(kind.unit)? {
                "nanoseconds" => import.series(name, Unit::Nanoseconds),
                "bytes" => import.series(name, Unit::Bytes),
                "count" | "" => import.series(name, Unit::Count),
                unit => import.series(&format!("{name} in {unit}"), Unit::Count),
            }
        };
        let shown = kinds.iter().find(|kind| kind.name == self.profile.default_name).or(kinds.last());
        series(shown.context(DAMAGED)?)?;
        kinds.iter().map(series).collect()
    }

    /// By the id of their location.
    fn frames(&self, import: &mut Import) -> Result<FxHashMap<u64, FrameId>> {
        let functions =
            FxHashMap::from_iter(self.profile.functions.iter().map(|function| (function.id, function)));
        let (unmapped, mut modules) =
            (import.recorder.add_module(frames::module("application")), FxHashMap::default());
        for mapping in &self.profile.mappings {
            let path = Some(&**self.string(mapping.file)?).filter(|path| !path.is_empty());
            modules.insert(
                mapping.id,
                path.map_or(unmapped, |path| import.recorder.add_module(frames::module(path))),
            );
        }
        let frame = |location: &proto::Location| {
            let id = modules.get(&location.mapping).copied().unwrap_or(unmapped);
            let module = import.recorder.recording().modules[id].clone();
            let inlined = |line: &proto::Line| {
                let function = functions.get(&line.function).context(DAMAGED)?;
                let place = SourceLine {
                    file: self.string(function.file)?.clone(),
                    line: line.line.try_into().unwrap_or(0),
                };
                Ok((
                    frames::function(self.string(function.name)?, Some(&module)),
                    Some(place).filter(|place| place.line > 0),
                ))
            };
            let mut chain: Vec<_> = location.lines.iter().rev().map(inlined).collect::<Result<_>>()?;
            chain.extend(chain.is_empty().then(|| (frames::function("", Some(&module)), None)));
            // Many files have no addresses, and an id tells places apart as well.
            let place = Location::Native { module: id, address: location.id };
            let frame = import.recorder.frame(place).0;
            import.recorder.name(place, chain);
            Ok((location.id, frame))
        };
        self.profile.locations.iter().map(frame).collect()
    }

    fn task(&self, sample: &proto::Sample, import: &mut Import) -> Result<TaskId> {
        let label = |key: &str| {
            sample.labels.iter().find(|label| self.string(label.key).is_ok_and(|found| **found == *key))
        };
        let id = |key| label(key).map_or(0, |label| label.number as i32);
        Ok(match label("thread") {
            Some(name) => import.task(Pid(id("pid")), Tid(id("tid")), self.string(name.text)?.clone()),
            None => import.all_threads(),
        })
    }
}

pub fn read(head: &[u8], input: &mut dyn Read, import: &mut Import) -> Result<()> {
    if LEGACY.iter().any(|start| head.starts_with(start)) {
        bail!("it is in pprof's legacy binary CPU format; convert it with pprof -proto");
    }
    // The fields that writers begin with.
    ensure!(matches!(head[0], 0x0a | 0x12 | 0x1a | 0x22 | 0x2a | 0x32 | 0x48 | 0x50 | 0x5a | 0x60), UNKNOWN);
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "a pprof profile may hold {} MiB at most; record less",
        MAX_BYTES >> 20
    );
    let profile = Profile::decode(&bytes[..]).ok().context(DAMAGED)?;
    let reader = Reader {
        profile: &profile,
        strings: profile.strings.iter().map(|bytes| Text::from_bytes(bytes)).collect(),
    };
    let (all, frames) = (reader.series(import)?, reader.frames(import)?);
    let counts = profile
        .kinds
        .iter()
        .position(|kind| reader.string(kind.name).is_ok_and(|name| **name == *Series::SAMPLES));
    import.length = Nanos(profile.duration_nanos.try_into().unwrap_or(0));
    import.recorder.meta_mut().started = (profile.time_nanos / 1_000_000_000).try_into().unwrap_or(0);
    for sample in &profile.samples {
        ensure!(sample.values.len() == all.len(), DAMAGED);
        let path: Option<Vec<_>> = sample.locations.iter().rev().map(|id| frames.get(id).copied()).collect();
        let (stack, task) = (import.stack(path.context(DAMAGED)?)?, reader.task(sample, import)?);
        let count = counts.map_or(1, |at| sample.values[at].clamp(0, u32::MAX.into()) as u32);
        for (&series, &value) in all.iter().zip(&sample.values).filter(|column| *column.1 > 0) {
            import.add(Sample { time: None, series, task, stack, count, weight: value as f64 })?;
        }
    }
    match profile.samples.iter().filter(|sample| sample.values.iter().any(|&value| value < 0)).count() {
        0 => {}
        count => import.notice(format!(
            "the negative values of {count} samples were left out; compare two files with stalltop diff"
        )),
    }
    Ok(())
}
