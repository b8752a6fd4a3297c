//! Builds a [`Recording`]: interns what it is given and seals it into intervals.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::retention::{self, Limits};
use super::{order, rolling};
use crate::model::base::lookup::{Keyed, Lookup};
use crate::model::{
    AccessedData, Activity, DataId, Endpoint, EndpointId, Entry, Flags, Frame, FrameId, Function, FunctionId,
    Id, Interval, LabelSet, LabelSetId, Listings, Location, Lock, LockId, Marker, Meta, Module, ModuleId,
    Nanos, Recording, Series, SeriesId, Site, Slice, SourceLine, Spike, StackId, StackNode, Stat, Table,
    Task, TaskId, Text, Tier, Track, Unnamed, Usage,
};

impl Keyed for Function {
    type Key = Self;
    fn key(&self) -> &Self {
        self
    }
}

impl Keyed for Frame {
    type Key = Location;
    fn key(&self) -> &Location {
        &self.location
    }
}

impl Keyed for StackNode {
    type Key = Self;
    fn key(&self) -> &Self {
        self
    }
}

#[derive(Default)]
pub struct Recorder {
    pub(super) recording: Recording,
    functions: Lookup<FunctionId>,
    frames: Lookup<FrameId>,
    stacks: Lookup<StackId>,
    label_sets: FxHashMap<LabelSet, LabelSetId>,
    /// The paths of source files, for their lines to share.
    files: FxHashSet<Text>,
    /// Entries not yet sealed, with the time of each.
    log: Vec<(Nanos, SeriesId, Entry)>,
    /// The waits of the open interval whose times are known.
    timed_waits: Vec<Slice>,
    activity: FxHashMap<TaskId, Activity>,
    limits: Limits,
    /// If this is set, older intervals are dropped instead of merged.
    kept_time: Option<Nanos>,
}

impl Recorder {
    pub fn new(meta: Meta) -> Self {
        Self { recording: Recording { meta: Arc::new(meta), ..Recording::default() }, ..Self::default() }
    }

    #[cfg(test)]
    pub(in crate::model) fn limited(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Keeps only the last `time` from now on, and all of that at full resolution.
    pub fn keep_only_last(&mut self, time: Nanos) {
        self.kept_time = Some(time);
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    pub fn finish(self) -> Recording {
        self.recording
    }

    pub fn meta_mut(&mut self) -> &mut Meta {
        Arc::make_mut(&mut self.recording.meta)
    }

    pub fn series_mut(&mut self) -> &mut Vec<Series> {
        &mut self.recording.series
    }

    /// The id of the series with that name and basis, which begins now if there is none.
    pub fn series(&mut self, series: Series) -> SeriesId {
        let all = &mut self.recording.series;
        let known = all.iter().position(|known| known.name == series.name && known.basis == series.basis);
        SeriesId::from_index(known.unwrap_or_else(|| {
            all.push(series);
            all.len() - 1
        }))
    }

    pub fn add_lock(&mut self, lock: Lock) -> LockId {
        self.recording.locks.push(lock)
    }

    pub fn lock_mut(&mut self, lock: LockId) -> &mut Lock {
        &mut self.recording.locks[lock]
    }

    pub fn add_endpoint(&mut self, endpoint: Endpoint) -> EndpointId {
        self.recording.endpoints.push(endpoint)
    }

    pub fn endpoint_mut(&mut self, endpoint: EndpointId) -> &mut Endpoint {
        &mut self.recording.endpoints[endpoint]
    }

    pub fn add_data(&mut self, data: AccessedData) -> DataId {
        self.recording.data.push(data)
    }

    pub fn label_set(&mut self, labels: LabelSet) -> LabelSetId {
        if labels == LabelSet::default() {
            return LabelSetId::NONE;
        }
        if let Some(&id) = self.label_sets.get(&labels) {
            return id;
        }
        let id = self.add_label_set(labels);
        self.label_sets.insert(labels, id);
        id
    }

    /// Adds a set that [`Self::label_set`] does not know of, and that the caller may therefore replace.
    pub fn add_label_set(&mut self, labels: LabelSet) -> LabelSetId {
        let all = Arc::make_mut(&mut self.recording.label_sets);
        all.push(labels);
        LabelSetId(all.len() as u32)
    }

    pub fn replace_label_set(&mut self, id: LabelSetId, labels: LabelSet) {
        Arc::make_mut(&mut self.recording.label_sets)[id.0 as usize - 1] = labels;
    }

    pub fn add_module(&mut self, module: Module) -> ModuleId {
        self.recording.modules.push(module)
    }

    pub fn add_task(&mut self, task: Task) -> TaskId {
        self.recording.tasks.push(task)
    }

    pub fn task_mut(&mut self, task: TaskId) -> &mut Task {
        &mut self.recording.tasks[task]
    }

    pub fn function(&mut self, function: Function) -> FunctionId {
        self.functions.intern(&mut self.recording.functions, function)
    }

    /// The frame at `location`, and whether it is new. New code is unnamed until [`Self::name`].
    pub fn frame(&mut self, location: Location) -> (FrameId, bool) {
        if let Some(frame) = self.frames.find(&self.recording.frames, &location) {
            return (frame, false);
        }
        let function = match location {
            Location::Native { module, .. } | Location::Jit { module, .. } => {
                self.function(Function::unnamed(&self.recording.modules[module], None, Unnamed::Pending))
            }
            // A name follows at once.
            Location::Managed(_) => self.function(Marker::Missing.function()),
            Location::Named(function) => function,
            Location::Marker(marker) => self.function(marker.function()),
        };
        let frame = Frame {
            location,
            functions: Arc::new([function]),
            lines: Arc::default(),
            site: None,
            tier: None,
        };
        (self.frames.add(&mut self.recording.frames, frame), true)
    }

    fn shared(&mut self, SourceLine { file, line }: SourceLine) -> SourceLine {
        let known = self.files.get(&file).cloned();
        self.files.extend(known.is_none().then(|| file.clone()));
        SourceLine { file: known.unwrap_or(file), line }
    }

    /// Whether there is a frame at `location` that [`Self::name`] has not been called for.
    pub fn awaits_name(&self, location: Location) -> bool {
        let Recording { frames, functions, .. } = &self.recording;
        let frame = self.frames.find(frames, &location);
        frame.is_some_and(|frame| functions[frames[frame].functions[0]].unnamed == Some(Unnamed::Pending))
    }

    /// Gives the frame at `location` its inline chain, outermost first.
    pub fn name(
        &mut self,
        location: Location,
        chain: impl IntoIterator<Item = (Function, Option<SourceLine>)>,
    ) {
        let Some(frame) = self.frames.find(&self.recording.frames, &location) else { return };
        let (functions, lines): (Vec<_>, Vec<_>) = chain
            .into_iter()
            .map(|(function, line)| (self.function(function), line.map(|line| self.shared(line))))
            .unzip();
        if !functions.is_empty() {
            let lines = if lines.iter().any(Option::is_some) { lines.into() } else { Arc::default() };
            let frame = &mut self.recording.frames[frame];
            (frame.functions, frame.lines) = (functions.into(), lines);
        }
    }

    pub fn set_site(&mut self, frame: FrameId, site: Option<Site>) {
        self.recording.frames[frame].site = site;
    }

    pub fn set_tier(&mut self, frame: FrameId, tier: Option<Tier>) {
        self.recording.frames[frame].tier = tier;
    }

    pub fn listings_mut(&mut self) -> &mut Listings {
        Arc::make_mut(&mut self.recording.listings)
    }

    pub fn stack(&mut self, caller: Option<StackId>, frame: FrameId) -> StackId {
        self.stacks.intern(&mut self.recording.stacks, StackNode { caller, frame })
    }

    /// Adds a stack that is known to be new. That is quicker than [`Self::stack`], and takes less memory.
    pub fn add_stack(&mut self, caller: Option<StackId>, frame: FrameId) -> StackId {
        self.recording.stacks.push(StackNode { caller, frame })
    }

    /// The stack that is `marker` alone.
    pub fn marker_stack(&mut self, marker: Marker) -> StackId {
        let (frame, _) = self.frame(Location::Marker(marker));
        self.stack(None, frame)
    }

    pub fn log(&mut self, time: Nanos, series: SeriesId, entry: Entry) {
        self.log.push((time, series, entry));
    }

    pub fn place_wait(&mut self, wait: Slice) {
        self.timed_waits.push(wait);
    }

    /// What has not been sealed yet.
    pub fn logged(&self) -> &[(Nanos, SeriesId, Entry)] {
        &self.log
    }

    /// The samples of CPU time that have not been sealed yet, each with its time.
    pub fn open_samples(&mut self) -> impl Iterator<Item = (Nanos, &mut Entry)> {
        let samples =
            self.log.iter_mut().filter(|logged| logged.1 == SeriesId::PRIMARY && logged.2.count > 0);
        samples.map(|(time, _, entry)| (*time, entry))
    }

    /// In the open interval.
    pub fn usage(&self, task: TaskId) -> Usage {
        self.activity.get(&task).map(|activity| activity.usage).unwrap_or_default()
    }

    /// Of each thread that has any in the open interval.
    pub fn usages(&self) -> impl Iterator<Item = (TaskId, &Usage)> {
        self.activity.iter().map(|(&task, activity)| (task, &activity.usage))
    }

    pub fn activity(&mut self, task: TaskId) -> &mut Activity {
        self.activity.entry(task).or_default()
    }

    /// Scales up each thread's samples of a series in the open interval by the weight that was `lost` of them.
    /// A thread that has none gets that weight without a stack.
    pub fn make_good(&mut self, lost: &FxHashMap<(TaskId, SeriesId), u64>, end: Nanos) {
        if lost.is_empty() {
            return;
        }
        let is_sample = |logged: &(Nanos, SeriesId, Entry)| logged.0 <= end && logged.2.count > 0;
        let mut kept = FxHashMap::<(TaskId, SeriesId), u64>::default();
        for (_, series, entry) in self.log.iter().filter(|logged| is_sample(logged)) {
            *kept.entry((entry.task, *series)).or_default() += entry.weight;
        }
        let mut left = lost.clone();
        for (_, series, entry) in self.log.iter_mut().filter(|logged| is_sample(logged)) {
            let key = (entry.task, *series);
            let (Some(lost), Some(kept)) = (left.get_mut(&key), kept.get_mut(&key)) else { continue };
            // Each sample takes its part of what is left, so that rounding loses nothing.
            let part = (u128::from(entry.weight) * u128::from(*lost) / u128::from(*kept).max(1)) as u64;
            *lost -= part;
            *kept -= entry.weight;
            entry.weight += part;
            entry.flags = entry.flags.with(Flags::SCALED);
        }
        for (&(task, series), &weight) in lost.iter().filter(|(key, _)| !kept.contains_key(key)) {
            let stack = self.marker_stack(Marker::Unsampled);
            self.log(
                end,
                series,
                Entry { task, stack, flags: Flags::SCALED, labels: LabelSetId::NONE, count: 0, weight },
            );
        }
    }

    /// Takes back the user and system time of a thread's last sealed intervals, as far as they lie within `cpu` of
    /// its CPU time.
    pub fn forget_modes(&mut self, task: TaskId, mut cpu: u64) {
        for interval in self.recording.intervals.iter_mut().rev() {
            let Ok(row) = interval.activity.binary_search_by_key(&task, |row| row.0) else { continue };
            let Some(left) = cpu.checked_sub(interval.activity[row].1.usage.cpu()) else { return };
            let usage = &mut Arc::make_mut(interval).activity[row].1.usage;
            usage[Stat::User] = 0;
            usage[Stat::System] = 0;
            cpu = left;
        }
    }

    /// The intervals of these spikes, and their stacks, are kept apart from now on.
    pub fn keep_spikes(&mut self, spikes: Vec<Spike>) {
        self.recording.spikes = spikes;
    }

    /// Closes the open interval at `interval.end`, filling in its start, tracks and activity.
    pub fn seal(&mut self, mut interval: Interval) {
        interval.start = self.recording.duration();
        let mut logged = vec![Vec::new(); self.recording.series.len()];
        interval.order = std::mem::take(&mut self.timed_waits);
        let has_cpu_time = self.recording.has_cpu_time();
        for (time, series, entry) in self.log.extract_if(.., |logged| logged.0 <= interval.end) {
            if has_cpu_time && series == SeriesId::PRIMARY && entry.count > 0 {
                let Entry { task, stack, weight, .. } = entry;
                interval.order.push(Slice { task, start: time - Nanos(weight), end: time, stack });
            }
            logged[series.index()].push(entry);
        }
        interval.tracks =
            logged.into_iter().map(|entries| Track { entries: entries.into_iter().collect() }).collect();
        interval.activity = self.activity.drain().collect();
        interval.fold();
        self.recording.intervals.push(Arc::new(interval));
        order::forget_old(&mut self.recording);
        if let Some(time) = self.kept_time {
            return rolling::drop_old(&mut self.recording, time);
        }
        for block in retention::merge_old(&mut self.recording, &self.limits) {
            let other = self.marker_stack(Marker::Other);
            retention::fold_rare_entries(&mut self.recording.intervals[block], other, self.limits.entries);
        }
    }

    /// Drops the least busy dead threads, and also rare stacks if there are too many, once the tables have outgrown
    /// their limits. Any id may change then; the result gives the new id of each old task. Call it after a seal.
    /// The stacks in `held` are kept, and given their new ids.
    pub fn compact<'a>(&mut self, held: impl IntoIterator<Item = &'a mut StackId>) -> Option<Vec<TaskId>> {
        if !self.log.is_empty() || !self.limits.exceeded_by(&self.recording) {
            return None;
        }
        let mut kept_tasks = Table::default();
        let tasks = retention::renumber_tasks(&self.recording, &mut kept_tasks, self.limits.dead_tasks / 2);
        self.recording.tasks = kept_tasks;
        // Copying the stacks takes far longer than the rest, and a server may end thousands of threads a minute.
        let has_too_many_stacks = self.recording.stacks.len() > self.limits.stacks;
        let stacks = has_too_many_stacks.then(|| self.drop_rare_stacks(held));
        let new_stack = |stack: StackId| stacks.as_ref().map_or(stack, |stacks| stacks[stack.index()]);
        let renumber =
            |entry: Entry| Entry { task: tasks[entry.task.index()], stack: new_stack(entry.stack), ..entry };
        for interval in &mut self.recording.intervals {
            let interval = Arc::make_mut(interval);
            for track in &mut interval.tracks {
                track.entries = track.entries.iter().map(renumber).collect();
            }
            for slice in &mut interval.order {
                slice.task = tasks[slice.task.index()];
                slice.stack = new_stack(slice.stack);
            }
            for (task, _) in &mut interval.activity {
                *task = tasks[task.index()];
            }
            interval.fold();
        }
        Some(tasks)
    }

    /// Rebuilds the tables of stacks, frames and functions with only the heaviest stacks and those in `held`.
    /// Returns the new id of each old stack, which is that of `[other]` for one that was dropped.
    fn drop_rare_stacks<'a>(&mut self, held: impl IntoIterator<Item = &'a mut StackId>) -> Vec<StackId> {
        let old = self.recording.clone();
        self.recording.functions = Table::default();
        self.recording.frames = Table::default();
        self.recording.stacks = Table::default();
        self.functions = Lookup::default();
        self.frames = Lookup::default();
        self.stacks = Lookup::default();
        self.files.clear();
        let mut stacks = vec![self.marker_stack(Marker::Other); old.stacks.len()];
        for stack in
            retention::stacks_of_spikes(&old).into_iter().chain(retention::stacks_by_weight(&old.intervals))
        {
            if self.recording.stacks.len() >= self.limits.stacks / 2 {
                break;
            }
            stacks[stack.index()] = self.copy_stack(&old, stack);
        }
        for stack in held {
            *stack = self.copy_stack(&old, *stack);
        }
        self.recording.listings = retention::listings_in_use(&old.listings, &self.recording).into();
        stacks
    }

    pub(super) fn copy_stack(&mut self, from: &Recording, stack: StackId) -> StackId {
        let path: Vec<StackId> = from.callers(stack).collect();
        let mut copy = None;
        for &step in path.iter().rev() {
            let old = &from.frames[from.stacks[step].frame];
            let location = match old.location {
                Location::Named(function) => Location::Named(self.function(from.functions[function].clone())),
                location => location,
            };
            let (frame, new) = self.frame(location);
            if new {
                self.set_site(frame, old.site);
                self.set_tier(frame, old.tier);
                let lines = old.lines.iter().cloned().chain(std::iter::repeat(None));
                self.name(location, old.functions.iter().map(|&id| from.functions[id].clone()).zip(lines));
            }
            copy = Some(self.stack(copy, frame));
        }
        copy.unwrap_or_else(|| self.marker_stack(Marker::Other))
    }
}
