//! pprof's protocol buffer. Each kind of value in it becomes a series.
//!
//! Decoded whole, a profile takes up to 40 times its size. So its records are decoded one at a time, in a pass
//! for each table.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use rustc_hash::FxHashMap;

use super::builder::{Import, Sample};
use super::frames;
use super::limits::{MAX_EVENTS, MAX_FUNCTIONS, MAX_PLACES, MAX_SAMPLES};
use crate::formats::profile_proto as proto;
use crate::model::{
    Fields, FrameId, Function, Location, ModuleId, Nanos, Pid, Series, SeriesId, SourceLine, TaskId, Text,
    Tid, Unit,
};

const MAX_BYTES: u64 = 128 << 20;
/// Of one sample or location. The deepest stack takes a sixth of it.
const MAX_RECORD_BYTES: usize = 1 << 20;
const MAX_MAPPINGS: usize = 100_000;
const DAMAGED: &str =
    "it begins like a pprof profile, but is cut short, damaged or something else; copy or record it again";

/// The numbers of the fields of a profile.
const KIND: u32 = 1;
const SAMPLE: u32 = 2;
const MAPPING: u32 = 3;
const LOCATION: u32 = 4;
const FUNCTION: u32 = 5;
const STRING: u32 = 6;
const TIME: u32 = 9;
const DURATION: u32 = 10;
const DEFAULT_KIND: u32 = 14;

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Value<'a>)> {
    let (number, wire_type) = decode_key(bytes).ok()?;
    let length = match wire_type {
        WireType::Varint => return Some((number, Value::Number(decode_varint(bytes).ok()?))),
        WireType::LengthDelimited => decode_varint(bytes).ok()?,
        WireType::SixtyFourBit => 8,
        WireType::ThirtyTwoBit => 4,
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    let mut rest = Fields(bytes);
    let value = rest.bytes(length)?;
    *bytes = rest.0;
    Some((number, Value::Bytes(value)))
}

/// The rows of one table of a profile that [`Reader::new`] has checked.
fn rows(mut bytes: &[u8], table: u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || take_field(&mut bytes)).filter_map(move |field| match field {
        (number, Value::Bytes(row)) if number == table => Some(row),
        _ => None,
    })
}

fn decode<T: Message + Default>(row: &[u8]) -> Result<T> {
    ensure!(
        row.len() <= MAX_RECORD_BYTES,
        "one of its records takes more than {} MiB; record with a limit on depth",
        MAX_RECORD_BYTES >> 20
    );
    T::decode(row).ok().context(DAMAGED)
}

#[derive(Default)]
struct Reader<'a> {
    bytes: &'a [u8],
    strings: Vec<Text>,
    kinds: Vec<proto::Kind>,
    /// The name of the kind that pprof would show. Without one, that is the last.
    default_kind: u64,
}

impl<'a> Reader<'a> {
    /// Counts the rows of each table, and reads the strings, the kinds and the times.
    fn new(bytes: &'a [u8], import: &mut Import) -> Result<Self> {
        let mut reader = Self { bytes, ..Self::default() };
        let mut room = [
            (MAX_EVENTS, MAX_EVENTS, "events"),
            (MAX_SAMPLES, MAX_SAMPLES, "samples"),
            (MAX_MAPPINGS, MAX_MAPPINGS, "mappings"),
            (MAX_PLACES, MAX_PLACES, "places in code"),
            (MAX_FUNCTIONS, MAX_FUNCTIONS, "functions"),
            (3 * MAX_FUNCTIONS, 3 * MAX_FUNCTIONS, "strings"),
        ];
        let mut rest = bytes;
        while !rest.is_empty() {
            let (number, value) = take_field(&mut rest).context(DAMAGED)?;
            if let Some((left, limit, what)) = room.get_mut((number - KIND) as usize) {
                let Some(fewer) = left.checked_sub(1) else {
                    bail!("it has more than {limit} {what}; record less")
                };
                *left = fewer;
            }
            match (number, value) {
                (KIND, Value::Bytes(row)) => reader.kinds.push(decode(row)?),
                (STRING, Value::Bytes(row)) => {
                    import.size.name_bytes += row.len();
                    reader.strings.push(Text::from_bytes(row));
                }
                (KIND..=STRING, Value::Number(_)) => bail!(DAMAGED),
                (TIME, Value::Number(nanos)) => {
                    import.recorder.meta_mut().started = not_negative(nanos) / Nanos::SECOND.0;
                }
                (DURATION, Value::Number(nanos)) => import.length = Nanos(not_negative(nanos)),
                (DEFAULT_KIND, Value::Number(name)) => reader.default_kind = name,
                _ => {}
            }
        }
        Ok(reader)
    }

    fn string(&self, row: u64) -> Result<&Text> {
        self.strings.get(row as usize).context(DAMAGED)
    }

    /// For each kind, with the one that pprof would show as the first of the recording.
    fn series(&self, import: &mut Import) -> Result<Vec<SeriesId>> {
        let mut series = |kind: &proto::Kind| {
            let name = self.string(kind.name)?;
            match &**self.string(kind.unit)? {
                "nanoseconds" => import.series(name, Unit::Nanoseconds),
                "bytes" => import.series(name, Unit::Bytes),
                "count" | "" => import.series(name, Unit::Count),
                unit => import.series(&format!("{name} in {unit}"), Unit::Count),
            }
        };
        let shown = self.kinds.iter().find(|kind| kind.name == self.default_kind).or(self.kinds.last());
        series(shown.context(DAMAGED)?)?;
        self.kinds.iter().map(series).collect()
    }

    /// By the id of their mapping.
    fn modules(&self, import: &mut Import) -> Result<FxHashMap<u64, ModuleId>> {
        let mut modules = FxHashMap::default();
        for row in rows(self.bytes, MAPPING) {
            let mapping: proto::Mapping = decode(row)?;
            let path = self.string(mapping.file)?;
            if !path.is_empty() {
                import.size.name_bytes += path.len();
                import.check_size()?;
                modules.insert(mapping.id, import.recorder.add_module(frames::module(path)));
            }
        }
        Ok(modules)
    }

    /// By the id of their location.
    fn frames(&self, import: &mut Import) -> Result<FxHashMap<u64, FrameId>> {
        let mut functions = FxHashMap::default();
        for row in rows(self.bytes, FUNCTION) {
            let function: proto::Function = decode(row)?;
            functions.insert(function.id, function);
        }
        let unmapped = import.recorder.add_module(frames::module("application"));
        let modules = self.modules(import)?;
        let mut named = FxHashMap::<(u64, ModuleId), Function>::default();
        let mut frames = FxHashMap::default();
        for row in rows(self.bytes, LOCATION) {
            let location: proto::Location = decode(row)?;
            let id = modules.get(&location.mapping).copied().unwrap_or(unmapped);
            let module = import.recorder.recording().modules[id].clone();
            let mut chain = Vec::new();
            for line in location.lines.iter().rev() {
                let described = functions.get(&line.function).context(DAMAGED)?;
                let (name, file) = (self.string(described.name)?, self.string(described.file)?);
                let function = named.entry((described.name, id)).or_insert_with(|| {
                    import.size.name_bytes += name.len();
                    frames::function(name, Some(&module))
                });
                let place = SourceLine { file: file.clone(), line: line.line.try_into().unwrap_or(0) };
                chain.push((function.clone(), Some(place).filter(|place| place.line > 0)));
                // Looking up a long name takes as long as reading many frames.
                import.count_frames_read(1 + (name.len() + file.len() + module.name.len()) / 64)?;
                import.size.places += 1;
                import.check_size()?;
            }
            if chain.is_empty() {
                import.size.places += 1;
                chain.push((frames::function("", Some(&module)), None));
            }
            import.count_frames_read(1 + module.name.len() / 8)?;
            // Many files have no addresses, and an id tells places apart as well.
            let place = Location::Native { module: id, address: location.id };
            frames.insert(location.id, import.recorder.frame(place).0);
            import.recorder.name(place, chain);
        }
        Ok(frames)
    }

    fn task(&self, sample: &proto::Sample, import: &mut Import) -> Result<TaskId> {
        let label = |key: &str| {
            sample.labels.iter().find(|label| self.string(label.key).is_ok_and(|found| **found == *key))
        };
        let id = |key| label(key).map_or(0, |label| label.number as i32);
        let Some(name) = label("thread") else { return Ok(import.all_threads()) };
        let name = self.string(name.text)?;
        import.count_frames_read(name.len() / 64)?;
        Ok(import.task(Pid(id("pid")), Tid(id("tid")), name.clone()))
    }
}

/// Of a signed field.
fn not_negative(number: u64) -> u64 {
    number.cast_signed().try_into().unwrap_or(0)
}

/// Whether a binary file begins with one of the fields that writers of pprof begin with.
pub fn is_one(head: &[u8]) -> bool {
    matches!(head.first(), Some(0x0a | 0x12 | 0x1a | 0x22 | 0x2a | 0x32 | 0x48 | 0x50 | 0x5a | 0x60))
}

pub fn read(input: &mut dyn Read, import: &mut Import) -> Result<()> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "a pprof profile may hold {} MiB at most; record less",
        MAX_BYTES >> 20
    );
    let reader = Reader::new(&bytes, import)?;
    let all = reader.series(import)?;
    let frames = reader.frames(import)?;
    let is_count = |kind: &proto::Kind| reader.string(kind.name).is_ok_and(|name| **name == *Series::SAMPLES);
    let counts = reader.kinds.iter().position(is_count);
    let mut negative = 0;
    for row in rows(&bytes, SAMPLE) {
        let sample: proto::Sample = decode(row)?;
        ensure!(sample.values.len() == all.len(), DAMAGED);
        let path: Option<Vec<_>> = sample.locations.iter().rev().map(|id| frames.get(id).copied()).collect();
        let stack = import.stack(path.context(DAMAGED)?)?;
        let task = reader.task(&sample, import)?;
        let count = counts.map_or(1, |at| sample.values[at].clamp(0, u32::MAX.into()) as u32);
        for (&series, &value) in all.iter().zip(&sample.values).filter(|column| *column.1 > 0) {
            import.add(Sample { time: None, series, task, stack, count, weight: value as f64 })?;
        }
        negative += usize::from(sample.values.iter().any(|&value| value < 0));
    }
    if negative > 0 {
        import.notice(format!(
            "the negative values of {negative} samples were left out; compare two files with stalltop diff"
        ));
    }
    Ok(())
}
