//! pprof's protocol buffer. Each sample type in it becomes a series.
//!
//! Decoded whole, a profile takes up to 40 times its size. So its records are decoded one at a time, in a pass
//! for each table.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use rustc_hash::FxHashMap;

use super::events::Import;
use super::input::read_whole;
use super::limits::{MAX_EVENTS, MAX_FUNCTIONS, MAX_LOCATIONS, MAX_SAMPLES};
use super::names;
use crate::formats::profile_proto as proto;
use crate::model::{
    Column, Fields, FrameKey, Function, Location, ModuleId, Nanos, Pid, Series, SourceLine, SummedSamples,
    TaskId, Text, Tid, Unit,
};

const MAX_BYTES: u64 = 128 << 20;
/// The size of one sample or location. The deepest stack takes a sixth of this.
const MAX_RECORD_BYTES: usize = 1 << 20;
const MAX_MAPPINGS: usize = 100_000;
const DAMAGED: &str =
    "it begins like a pprof profile, but is cut short, damaged or something else; copy or record it again";

/// The numbers of the fields of a profile.
const SAMPLE_TYPE: u32 = 1;
const SAMPLE: u32 = 2;
const MAPPING: u32 = 3;
const LOCATION: u32 = 4;
const FUNCTION: u32 = 5;
const STRING: u32 = 6;
const TIME: u32 = 9;
const DURATION: u32 = 10;
const DEFAULT_SAMPLE_TYPE: u32 = 14;

/// The most rows of each table from [`SAMPLE_TYPE`] to [`STRING`], and what an error calls them.
const ROW_LIMITS: [(usize, &str); 6] = [
    (MAX_EVENTS, "events"),
    (MAX_SAMPLES, "samples"),
    (MAX_MAPPINGS, "mappings"),
    (MAX_LOCATIONS, "places in code"),
    (MAX_FUNCTIONS, "functions"),
    (3 * MAX_FUNCTIONS, "strings"),
];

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
    sample_types: Vec<proto::Kind>,
    /// The name of the sample type that pprof would show. Without such a name, it shows the last.
    default_type: u64,
}

impl<'a> Reader<'a> {
    /// Counts the rows of each table, and reads the strings, the sample types and the times.
    fn new(bytes: &'a [u8], import: &mut Import) -> Result<Self> {
        let mut reader = Self { bytes, ..Self::default() };
        let mut row_counts = [0; ROW_LIMITS.len()];
        let mut rest = bytes;
        while !rest.is_empty() {
            let (number, value) = take_field(&mut rest).context(DAMAGED)?;
            let table = (number - SAMPLE_TYPE) as usize;
            if let Some(&(limit, what)) = ROW_LIMITS.get(table) {
                row_counts[table] += 1;
                ensure!(row_counts[table] <= limit, "it has more than {limit} {what}; record less");
            }
            match (number, value) {
                (SAMPLE_TYPE, Value::Bytes(row)) => reader.sample_types.push(decode(row)?),
                (STRING, Value::Bytes(row)) => {
                    import.footprint.name_bytes += row.len();
                    reader.strings.push(Text::from_bytes(row));
                }
                (SAMPLE_TYPE..=STRING, Value::Number(_)) => bail!(DAMAGED),
                (TIME, Value::Number(nanos)) => {
                    import.summary.started = non_negative(nanos) / Nanos::SECOND.0;
                }
                (DURATION, Value::Number(nanos)) => import.summary.length = Nanos(non_negative(nanos)),
                (DEFAULT_SAMPLE_TYPE, Value::Number(name)) => reader.default_type = name,
                _ => {}
            }
        }
        Ok(reader)
    }

    fn string(&self, row: u64) -> Result<&Text> {
        self.strings.get(row as usize).context(DAMAGED)
    }

    /// The column of each sample type. The one that pprof would show is defined first, so that it is shown here too.
    fn columns(&self, import: &mut Import) -> Result<Vec<Column>> {
        let mut column = |kind: &proto::Kind| {
            let name = self.string(kind.name)?;
            match &**self.string(kind.unit)? {
                "nanoseconds" => import.columns.named(name, Unit::Nanoseconds),
                "bytes" => import.columns.named(name, Unit::Bytes),
                "count" | "" => import.columns.named(name, Unit::Count),
                unit => import.columns.named(&format!("{name} in {unit}"), Unit::Count),
            }
        };
        let shown =
            self.sample_types.iter().find(|kind| kind.name == self.default_type).or(self.sample_types.last());
        column(shown.context(DAMAGED)?)?;
        self.sample_types.iter().map(column).collect()
    }

    /// The module for the id of each mapping.
    fn modules(&self, import: &mut Import) -> Result<FxHashMap<u64, ModuleId>> {
        let mut modules = FxHashMap::default();
        for row in rows(self.bytes, MAPPING) {
            let mapping: proto::Mapping = decode(row)?;
            let path = self.string(mapping.file)?;
            if !path.is_empty() {
                import.footprint.name_bytes += path.len();
                import.check_footprint()?;
                modules.insert(mapping.id, import.add_module(names::module(path)));
            }
        }
        Ok(modules)
    }

    /// The frame for the id of each location.
    fn frames(&self, import: &mut Import) -> Result<FxHashMap<u64, FrameKey>> {
        let mut functions = FxHashMap::default();
        for row in rows(self.bytes, FUNCTION) {
            let function: proto::Function = decode(row)?;
            functions.insert(function.id, function);
        }
        let unmapped = import.add_module(names::module("application"));
        let modules = self.modules(import)?;
        let mut named = FxHashMap::<(u64, ModuleId), Function>::default();
        let mut frames = FxHashMap::default();
        for row in rows(self.bytes, LOCATION) {
            let location: proto::Location = decode(row)?;
            let id = modules.get(&location.mapping).copied().unwrap_or(unmapped);
            let module = import.module(id).clone();
            let mut chain = Vec::new();
            for line in location.lines.iter().rev() {
                let described = functions.get(&line.function).context(DAMAGED)?;
                let name = self.string(described.name)?;
                let file = self.string(described.file)?;
                let function = named.entry((described.name, id)).or_insert_with(|| {
                    import.footprint.name_bytes += name.len();
                    names::function(name, Some(&module))
                });
                let source = SourceLine { file: file.clone(), line: line.line.try_into().unwrap_or(0) };
                chain.push((function.clone(), (source.line > 0).then_some(source)));
                // Looking up a long name takes as long as reading many frames.
                import.count_frames_read(1 + (name.len() + file.len() + module.name.len()) / 64)?;
                import.footprint.locations += 1;
                import.check_footprint()?;
            }
            if chain.is_empty() {
                import.footprint.locations += 1;
                chain.push((names::function("", Some(&module)), None));
            }
            import.count_frames_read(1 + module.name.len() / 8)?;
            // Many files have no addresses, and an id tells locations apart just as well.
            let place = Location::Native { module: id, address: location.id };
            frames.insert(location.id, import.symbolized_frame(place, chain));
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

/// The value of a signed field, or 0 if that is negative.
fn non_negative(number: u64) -> u64 {
    number.cast_signed().try_into().unwrap_or(0)
}

/// Whether a binary file begins with one of the fields that writers of pprof begin with.
pub fn matches(head: &[u8]) -> bool {
    matches!(head.first(), Some(0x0a | 0x12 | 0x1a | 0x22 | 0x2a | 0x32 | 0x48 | 0x50 | 0x5a | 0x60))
}

pub fn read(input: &mut dyn Read, import: &mut Import) -> Result<()> {
    let bytes = read_whole(input, MAX_BYTES, "a pprof profile")?;
    let reader = Reader::new(&bytes, import)?;
    let columns = reader.columns(import)?;
    let frames = reader.frames(import)?;
    let is_count = |kind: &proto::Kind| reader.string(kind.name).is_ok_and(|name| **name == *Series::SAMPLES);
    let count_index = reader.sample_types.iter().position(is_count);
    let mut negative = 0;
    for row in rows(&bytes, SAMPLE) {
        let sample: proto::Sample = decode(row)?;
        ensure!(sample.values.len() == columns.len(), DAMAGED);
        let path: Option<Vec<_>> = sample.locations.iter().rev().map(|id| frames.get(id).copied()).collect();
        let stack = import.stack(path.context(DAMAGED)?)?;
        let task = reader.task(&sample, import)?;
        let count = count_index.map_or(1, |index| sample.values[index].clamp(0, u32::MAX.into()) as u32);
        for (&column, &value) in columns.iter().zip(&sample.values) {
            if value > 0 {
                import.add(SummedSamples { time: None, column, task, stack, count, weight: value as f64 })?;
            }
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
