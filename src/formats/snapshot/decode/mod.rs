//! Builds a recording from records. Files are untrusted, so every reference to a row is checked.
//!
//! An enum number that this release does not know comes from a later one, and is no error. It becomes the variant that
//! claims the least, or the item that has it is left out.

mod values;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;

use self::values::{
    cgroup, coverage, endpoint, function, histogram, lock, marker, meta, metric, module, neighbours,
    process_state, requests, site, span, task,
};
use super::error::Error;
use super::limits::MemoryBudget;
use super::schema::{self, Record};
use super::{enums, records};
use crate::model::{
    AccessedData, Activity, Basis, DataKind, DataObject, Entry, Excerpt, Flags, Frame, Id, Interval,
    LabelSet, LabelSetId, LatencyBucket, Location, Meta, Nanos, Pid, Provenance, Recording, Series,
    SharedWord, Slice, SourceLine, Spike, StackNode, Table, TaskId, TaskKey, Text, Tid, Timing, Track, Unit,
    Usage,
};

/// A century. The limit keeps arithmetic on times clear of overflow.
const MAX_DURATION: Nanos = Nanos(100 * 365 * 86_400 * Nanos::SECOND.0);

#[derive(Default)]
pub struct Decoder {
    recording: Recording,
    budget: MemoryBudget,
    meta: Option<Meta>,
    label: Text,
    note: Text,
    source_files: Vec<Text>,
    /// The id of each stored label set. Sets that differ only in labels that this release does not know share an id.
    label_set_ids: Vec<LabelSetId>,
    interned_label_sets: FxHashMap<LabelSet, LabelSetId>,
    /// The entries, by series, and the activity that the next interval takes.
    open_entries: BTreeMap<u32, Vec<Entry>>,
    open_activity: Vec<(TaskId, Activity)>,
}

/// Each `add_` method that returns an `Option` gives `None` if its record is not valid.
impl Decoder {
    pub fn add_section(&mut self, mut content: &[u8]) -> Result<(), Error> {
        while !content.is_empty() {
            if let Some(record) = records::parse(records::split_off(&mut content)?)? {
                self.add(record)?;
            }
        }
        Ok(())
    }

    pub fn add(&mut self, record: Record) -> Result<(), Error> {
        self.budget.charge(&record)?;
        let check = |added: Option<()>, problem| added.ok_or(Error::Damaged(problem));
        match record {
            Record::Label(label) => self.label = label.into(),
            Record::Note(note) => self.note = note.into(),
            Record::Meta(stored) => self.meta = Some(meta(*stored)),
            Record::Series(stored) => check(self.add_series(stored), "a series is not valid")?,
            Record::Module(stored) => _ = self.recording.modules.push(module(stored)),
            Record::Function(stored) => _ = self.recording.functions.push(function(stored)),
            Record::SourceFile(stored) => self.source_files.push(stored.path.into()),
            Record::Frame(stored) => check(self.add_frame(stored), "a frame is not valid")?,
            Record::Stacks(stored) => check(self.add_stacks(stored), "a stack is not valid")?,
            Record::Task(stored) => _ = self.recording.tasks.push(task(stored)),
            Record::Lock(stored) => _ = self.recording.locks.push(lock(stored)),
            Record::Endpoint(stored) => _ = self.recording.endpoints.push(endpoint(stored)),
            Record::AccessedData(stored) => check(self.add_data(stored), "a data object is not valid")?,
            Record::LabelSet(stored) => check(self.add_label_set(stored), "a label is not valid")?,
            Record::Entries(stored) => check(self.add_entries(stored), "a sample is not valid")?,
            Record::Activity(stored) => check(self.add_activity(stored), "a thread's activity is not valid")?,
            Record::Interval(stored) => check(self.add_interval(*stored), "an interval is not valid")?,
            Record::Spike(stored) => check(self.add_spike(stored), "a spike lies outside the recording")?,
            Record::Routine(stored) => check(self.add_routine(stored), "machine code has no module")?,
            Record::Excerpt(stored) => self.add_excerpt(stored),
        }
        Ok(())
    }

    /// The recording so far. Its `meta` is filled in by [`Self::finish`].
    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    pub fn finish(self) -> Result<Recording, Error> {
        let meta = self.meta.ok_or(Error::Damaged("it has no description"))?;
        if !self.open_entries.is_empty() || !self.open_activity.is_empty() {
            return Err(Error::Damaged("its last interval is not closed"));
        }
        Ok(Recording { meta: Meta { label: self.label, note: self.note, ..meta }.into(), ..self.recording })
    }

    fn add_series(&mut self, stored: schema::Series) -> Option<()> {
        self.recording.series.push(Series {
            name: stored.name.into(),
            unit: enums::unit::variant(stored.unit).unwrap_or(Unit::Count),
            basis: enums::basis::variant(stored.basis).unwrap_or(Basis::Samples),
            provenance: enums::provenance::variant(stored.provenance).unwrap_or(Provenance::Estimated),
            has_stacks: stored.has_stacks,
            decimals: stored.decimals.try_into().ok()?,
        });
        Some(())
    }

    fn add_frame(&mut self, stored: schema::Frame) -> Option<()> {
        let functions = stored.functions.iter().map(|&index| id_in(&self.recording.functions, index));
        let functions: Arc<[_]> = functions.collect::<Option<_>>()?;
        let by_name = Location::Named(*functions.first()?);
        let location = self.location(stored.location)?.unwrap_or(by_name);
        if stored.files.len() != stored.lines.len() {
            return None;
        }
        let mut lines = Vec::new();
        for (file, line) in stored.files.into_iter().zip(stored.lines) {
            lines.push(match file.checked_sub(1) {
                Some(index) => {
                    Some(SourceLine { file: self.source_files.get(index as usize)?.clone(), line })
                }
                None => None,
            });
        }
        let site = match stored.site.zip(location.address()) {
            Some((stored, address)) => Some(site(stored, address)?),
            None => None,
        };
        let tier = stored.tier.and_then(enums::tier::variant);
        self.recording.frames.push(Frame { location, functions, lines: lines.into(), site, tier });
        Some(())
    }

    /// Gives `None` for a location that is not valid, and `Some(None)` for one of an unknown kind.
    fn location(&self, stored: schema::Location) -> Option<Option<Location>> {
        let schema::Location { address, generation, .. } = stored;
        let module = id_in(&self.recording.modules, stored.module);
        Some(match stored.kind {
            schema::Location::NATIVE => Some(Location::Native { module: module?, address }),
            schema::Location::JIT => Some(Location::Jit { module: module?, address, generation }),
            schema::Location::MANAGED => Some(Location::Managed(address)),
            schema::Location::NAMED => {
                Some(Location::Named(id_in(&self.recording.functions, stored.function)?))
            }
            schema::Location::MARKER => marker(stored.marker?).map(Location::Marker),
            _ => None,
        })
    }

    fn add_stacks(&mut self, stored: schema::Stacks) -> Option<()> {
        if stored.caller_distances.len() != stored.frames.len() {
            return None;
        }
        let Recording { stacks, frames, .. } = &mut self.recording;
        for (distance, frame) in stored.caller_distances.into_iter().zip(stored.frames) {
            let caller = match distance {
                0 => None,
                _ => Some(id_in(stacks, (stacks.len() as u32).checked_sub(distance)?)?),
            };
            stacks.push(StackNode { caller, frame: id_in(frames, frame)? });
        }
        Some(())
    }

    fn add_data(&mut self, stored: schema::AccessedData) -> Option<()> {
        let kind = enums::data_kind::variant(stored.kind).unwrap_or(DataKind::Heap);
        let object = DataObject { name: stored.name.into(), kind, program: stored.program.into() };
        let word = match stored.word {
            Some(word) => Some(SharedWord {
                pid: Pid(word.pid),
                address: word.address,
                bytes: word.bytes.try_into().ok()?,
                is_write: word.is_write,
                offset: word.offset,
            }),
            None => None,
        };
        self.recording.data.push(AccessedData { object, word });
        Some(())
    }

    fn add_label_set(&mut self, stored: schema::LabelSet) -> Option<()> {
        let labels = LabelSet {
            lock: if_present(stored.lock, |index| id_in(&self.recording.locks, index))?,
            data: if_present(stored.data, |index| id_in(&self.recording.data, index))?,
            latency: if_present(stored.latency, |bucket| bucket.try_into().ok().map(LatencyBucket))?,
            endpoint: if_present(stored.endpoint, |index| id_in(&self.recording.endpoints, index))?,
            blocker: stored.blocker.map(|key| TaskKey { tid: Tid(key.tid), start: Nanos(key.start) }),
        };
        let id = if labels == LabelSet::default() {
            LabelSetId::NONE
        } else {
            *self.interned_label_sets.entry(labels).or_insert_with(|| {
                Arc::make_mut(&mut self.recording.label_sets).push(labels);
                LabelSetId(self.recording.label_sets.len() as u32)
            })
        };
        self.label_set_ids.push(id);
        Some(())
    }

    fn add_entries(&mut self, stored: schema::Entries) -> Option<()> {
        let schema::Entries { series, tasks, stack_steps, flags, label_sets, counts, weights } = stored;
        let lengths =
            [tasks.len(), stack_steps.len(), flags.len(), label_sets.len(), counts.len(), weights.len()];
        if !lengths.iter().all_equal() || series as usize >= self.recording.series.len() {
            return None;
        }
        let entries = self.open_entries.entry(series).or_default();
        let mut stack = 0_u32;
        for (task, stack_step, flags, label_set, count, weight) in
            izip!(tasks, stack_steps, flags, label_sets, counts, weights)
        {
            stack = stack.wrapping_add_signed(stack_step);
            entries.push(Entry {
                task: id_in(&self.recording.tasks, task)?,
                stack: id_in(&self.recording.stacks, stack)?,
                // Any higher bits are flags of a later release.
                flags: Flags(flags as u8),
                labels: match label_set.checked_sub(1) {
                    Some(index) => *self.label_set_ids.get(index as usize)?,
                    None => LabelSetId::NONE,
                },
                count,
                weight,
            });
        }
        Some(())
    }

    fn add_activity(&mut self, stored: schema::Activity) -> Option<()> {
        let mut activity = Activity {
            usage: Usage(std::array::from_fn(|stat| stored.usage.get(stat).copied().unwrap_or(0))),
            timings: BTreeMap::new(),
            placement: stored.placement.into_iter().map(|(cpu, time)| (cpu, Nanos(time))).collect(),
            process: stored.process.map(process_state).map(Box::new),
        };
        for stored in stored.timings {
            let Some(span) = span(stored.span) else { continue };
            *activity.timing(span) = Timing {
                histogram: histogram(stored.histogram)?,
                shortest: histogram(stored.shortest)?,
                missed: stored.missed,
                nested: stored.nested,
                bytes: stored.bytes,
            };
        }
        self.open_activity.push((id_in(&self.recording.tasks, stored.task)?, activity));
        Some(())
    }

    /// The slices of the interval that begins at `origin`.
    fn order(&self, stored: schema::Order, origin: Nanos) -> Option<Vec<Slice>> {
        let schema::Order { tasks, stacks, gaps, lengths } = stored;
        if ![tasks.len(), stacks.len(), gaps.len(), lengths.len()].iter().all_equal() {
            return None;
        }
        let time = |micros: u64| Some(Nanos(origin.0.checked_add(micros.checked_mul(Slice::TIME_UNIT)?)?));
        let mut slices = Vec::new();
        let mut end = 0_u64;
        for (task, stack, gap, length) in izip!(tasks, stacks, gaps, lengths) {
            let start = end.checked_add_signed(gap)?;
            end = start.checked_add(length)?;
            slices.push(Slice {
                task: id_in(&self.recording.tasks, task)?,
                start: time(start)?,
                end: time(end)?,
                stack: id_in(&self.recording.stacks, stack)?,
            });
        }
        Some(slices)
    }

    fn add_interval(&mut self, stored: schema::Interval) -> Option<()> {
        let start = self.recording.duration();
        let end = start + Nanos(stored.length);
        if end > MAX_DURATION || stored.tracks as usize > self.recording.series.len() {
            return None;
        }
        let mut tracks = vec![Track::default(); stored.tracks as usize];
        for (series, entries) in mem::take(&mut self.open_entries) {
            tracks.get_mut(series as usize)?.entries = entries.into_iter().collect();
        }
        let touched = stored.touched.into_iter();
        let touched = touched.map(|(data, bytes)| Some((id_in(&self.recording.data, data)?, bytes)));
        let mut interval = Interval {
            start,
            end,
            tracks,
            order: if_present(stored.order, |order| self.order(order, start))?.unwrap_or_default(),
            activity: mem::take(&mut self.open_activity),
            requests: if_present(stored.requests, requests)?,
            readings: stored.metrics.into_iter().filter_map(metric).collect(),
            cgroup: cgroup(stored.cgroup),
            neighbours: neighbours(stored.neighbours_measured, stored.neighbours),
            touched: touched.collect::<Option<_>>()?,
            coverage: stored.coverage.into_iter().filter_map(coverage).collect(),
            lost_samples: stored.lost_samples,
            lost_switches: stored.lost_switches,
            cost: Nanos(stored.cost),
        };
        interval.fold();
        self.recording.intervals.push(interval.into());
        Some(())
    }

    fn add_spike(&mut self, stored: schema::Spike) -> Option<()> {
        if stored.from >= stored.to || Nanos(stored.to) > self.recording.duration() {
            return None;
        }
        if let Some(subject) = enums::spike_subject::variant(stored.subject, stored.span.and_then(span)) {
            self.recording.spikes.push(Spike {
                from: Nanos(stored.from),
                to: Nanos(stored.to),
                subject,
                peak: Nanos(stored.peak),
                usual: Nanos(stored.usual),
            });
        }
        Some(())
    }

    fn add_routine(&mut self, stored: schema::Routine) -> Option<()> {
        if let Some(start) = self.location(stored.start)? {
            Arc::make_mut(&mut self.recording.listings).routines.insert(start, stored.machine_code.into());
        }
        Some(())
    }

    fn add_excerpt(&mut self, stored: schema::Excerpt) {
        let lines = stored.lines.into_iter().map(|(number, text)| (number, text.into())).collect();
        let excerpt = Excerpt { lines, is_newer: stored.is_newer };
        Arc::make_mut(&mut self.recording.listings).sources.insert(stored.path.into(), excerpt.into());
    }
}

/// The id of row `index`, if `table` has such a row.
fn id_in<I: Id, T: Clone>(table: &Table<I, T>, index: u32) -> Option<I> {
    ((index as usize) < table.len()).then(|| I::from_index(index as usize))
}

/// Decodes an optional field. Gives `None` only if the field is present and not valid.
fn if_present<S, T>(stored: Option<S>, decode: impl FnOnce(S) -> Option<T>) -> Option<Option<T>> {
    match stored {
        Some(stored) => decode(stored).map(Some),
        None => Some(None),
    }
}
