//! pprof's gzipped protocol buffer, with each sample's thread in its labels.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::{integer_unit, whole};
use crate::formats::profile_proto::{Function, Kind, Label, Line, Location, Mapping, Profile, Sample};
use crate::model::{FrameId, FunctionId, Origin, Recording, Series, StackId, Text, Unit};
use crate::query::Scope;

/// The id of `key`, counted from 1 in order of first use, and whether this is its first use.
fn number<K: Eq + Hash>(known: &mut FxHashMap<K, u64>, key: K) -> (u64, bool) {
    let next = known.len() as u64 + 1;
    let number = *known.entry(key).or_insert(next);
    (number, number == next)
}

#[derive(Default)]
pub(super) struct Writer {
    pub profile: Profile,
    strings: FxHashMap<String, u64>,
    mappings: FxHashMap<Text, u64>,
    functions: FxHashMap<(FunctionId, u64), u64>,
    locations: FxHashMap<FrameId, u64>,
}

impl Writer {
    pub fn new() -> Self {
        let mut writer = Self::default();
        writer.string("");
        writer
    }

    pub fn kind(&mut self, name: &str, unit: &str) -> Kind {
        Kind { name: self.string(name), unit: self.string(unit) }
    }

    /// The locations of the frames of `stack` that `scope` shows, innermost first.
    pub fn locations(&mut self, scope: &Scope, stack: StackId) -> Vec<u64> {
        let recording = scope.recording;
        let folds = scope.folds(stack);
        recording
            .callers(stack)
            .filter(|&step| !(folds && scope.is_foldable(recording.chain(step)[0])))
            .map(|step| self.location(recording, recording.stacks[step].frame))
            .collect()
    }

    fn string(&mut self, text: &str) -> u64 {
        let (row, is_new) = number(&mut self.strings, text.into());
        if is_new {
            self.profile.strings.push(text.into());
        }
        row - 1
    }

    fn location(&mut self, recording: &Recording, frame: FrameId) -> u64 {
        let (id, is_new) = number(&mut self.locations, frame);
        if !is_new {
            return id;
        }
        let frame = &recording.frames[frame];
        let outer = &recording.functions[frame.functions[0]];
        let (mapping, is_new) = number(&mut self.mappings, outer.module.clone());
        let file =
            self.string(if outer.origin == Origin::Kernel { "[kernel.kallsyms]" } else { &outer.module });
        if is_new {
            self.profile.mappings.push(Mapping { id: mapping, file, has_functions: true });
        }
        let line = |(depth, &function): (usize, &FunctionId)| {
            let place = frame.lines.get(depth).and_then(Option::as_ref);
            let [name, file] = [&*recording.functions[function].name, place.map_or("", |place| &place.file)]
                .map(|text| self.string(text));
            let (id, is_new) = number(&mut self.functions, (function, file));
            if is_new {
                self.profile.functions.push(Function { id, name, file });
            }
            Line { function: id, line: place.map_or(0, |place| place.line.into()) }
        };
        let lines = frame.functions.iter().enumerate().rev().map(line).collect();
        self.profile.locations.push(Location { id, mapping, lines });
        id
    }
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let recording = scope.recording;
    let meta = &scope.recording.meta;
    let mut writer = Writer::new();
    let (scale, name, unit) = match scope.unit() {
        _ if scope.has_fractions() => (integer_unit(scope).0, integer_unit(scope).1, "count"),
        Unit::Nanoseconds => {
            (1.0, if scope.is_cpu_time() { "cpu".into() } else { scope.measure() }, "nanoseconds")
        }
        Unit::Bytes => (1.0, scope.measure(), "bytes"),
        Unit::Count => (1.0, scope.measure(), "count"),
    };
    // A file that only counts samples has one value for both.
    let first = usize::from(name == Series::SAMPLES);
    let kinds = [(Series::SAMPLES, "count"), (&name, unit)].map(|(name, unit)| writer.kind(name, unit));
    let mut stacks = BTreeMap::<_, (i64, f64)>::new();
    for (entry, weight) in scope.entries(scope.series) {
        let sums = stacks.entry((entry.task, entry.stack)).or_default();
        *sums = (sums.0 + i64::from(entry.count), sums.1 + weight);
    }
    let has_threads = recording.has_threads();
    let mut rest = 0.0;
    for ((task, stack), (count, weight)) in stacks {
        let locations = writer.locations(scope, stack);
        let task = &recording.tasks[task];
        let labels = [("thread", &*task.name, 0), ("pid", "", task.pid.0), ("tid", "", task.key.tid.0)]
            .into_iter()
            .filter(|_| has_threads);
        let labels = labels
            .map(|(key, text, number)| Label {
                key: writer.string(key),
                text: writer.string(text),
                number: number.into(),
            })
            .collect();
        writer.profile.samples.push(Sample {
            locations,
            values: [count, whole(weight * scale, &mut rest) as i64][first..].into(),
            labels,
        });
    }
    let comments = [&meta.label, &meta.note]
        .into_iter()
        .filter(|text| !text.is_empty())
        .map(|text| writer.string(text))
        .collect();
    // pprof takes the first mapping for the program.
    writer.profile.mappings.sort_by_key(|mapping| writer.mappings.get(&meta.name) != Some(&mapping.id));
    let profile = Profile {
        kinds: kinds[first..].into(),
        time_nanos: meta.started.saturating_mul(1_000_000_000).try_into().unwrap_or(0),
        duration_nanos: scope.length().0.try_into().unwrap_or(0),
        comments,
        ..writer.profile
    };
    pack(&profile, out)
}

pub(super) fn pack(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut packed = GzEncoder::new(out, Compression::default());
    packed.write_all(&profile.encode_to_vec())?;
    packed.finish().map(drop)
}
