//! Copies the last part of a recording into one that starts at zero, and has only the stacks and threads of that time.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::recorder::Recorder;
use super::{retention, rolling};
use crate::model::{
    Entry, Id, Interval, LabelSet, Nanos, Recording, Slice, Spike, StackId, Task, TaskId, TaskKey, Track,
};

struct Copier<'a> {
    source: &'a Recording,
    /// The time in `source` at which the copy starts.
    origin: Nanos,
    recorder: Recorder,
    stacks: FxHashMap<StackId, StackId>,
    tasks: Vec<Option<TaskId>>,
}

impl Copier<'_> {
    fn key(&self, key: TaskKey) -> TaskKey {
        TaskKey { start: key.start - self.origin, ..key }
    }

    fn task(&mut self, id: TaskId) -> TaskId {
        let task = &self.source.tasks[id];
        let key = self.key(task.key);
        let end = task.end.map(|end| end - self.origin);
        *self.tasks[id.index()]
            .get_or_insert_with(|| self.recorder.add_task(Task { key, end, ..task.clone() }))
    }

    fn stack(&mut self, id: StackId) -> StackId {
        *self.stacks.entry(id).or_insert_with(|| self.recorder.copy_stack(self.source, id))
    }

    fn entry(&mut self, entry: Entry) -> Entry {
        let labels = self.source.labels(entry.labels);
        let labels = LabelSet { blocker: labels.blocker.map(|key| self.key(key)), ..labels };
        let stack = self.stack(entry.stack);
        Entry { task: self.task(entry.task), stack, labels: self.recorder.label_set(labels), ..entry }
    }

    fn interval(&mut self, interval: &Interval) -> Interval {
        let mut copy = interval.clone();
        copy.start = interval.start - self.origin;
        copy.end = interval.end - self.origin;
        for Track { entries } in &mut copy.tracks {
            *entries = entries.iter().map(|entry| self.entry(entry)).collect();
        }
        for slice in &mut copy.order {
            *slice = Slice {
                task: self.task(slice.task),
                start: slice.start - self.origin,
                end: slice.end - self.origin,
                stack: self.stack(slice.stack),
            };
        }
        for (task, _) in &mut copy.activity {
            *task = self.task(*task);
        }
        copy.fold();
        copy
    }
}

impl Recording {
    /// A recording of the intervals that end after `from`, or else of the last one.
    pub fn excerpt(&self, from: Nanos) -> Self {
        let mut source = self.clone();
        let earlier = self.intervals.partition_point(|interval| interval.end <= from);
        rolling::drop_first(&mut source, earlier.min(self.intervals.len().saturating_sub(1)));
        let origin = source.start();

        let mut recorder = Recorder::default();
        recorder.recording = Self {
            meta: self.meta.clone(),
            series: self.series.clone(),
            modules: self.modules.clone(),
            locks: self.locks.clone(),
            endpoints: self.endpoints.clone(),
            data: self.data.clone(),
            ..Self::default()
        };
        recorder.meta_mut().started += origin.seconds().round() as u64;
        let tasks = vec![None; self.tasks.len()];
        let mut copier = Copier { source: &source, origin, recorder, stacks: FxHashMap::default(), tasks };
        for (id, _) in self.tasks.iter().filter(|(_, task)| task.end.is_none_or(|end| end >= origin)) {
            copier.task(id);
        }
        let intervals = source.intervals.iter().map(|interval| Arc::new(copier.interval(interval))).collect();

        let spikes = self.spikes.iter().filter(|spike| spike.to > origin);
        let shifted =
            |spike: &Spike| Spike { from: spike.from - origin, to: spike.to - origin, ..spike.clone() };
        let mut excerpt =
            Self { intervals, spikes: spikes.map(shifted).collect(), ..copier.recorder.finish() };
        excerpt.listings = retention::listings_in_use(&self.listings, &excerpt).into();
        excerpt
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;
    use crate::model::{ProcessState, SeriesId};

    fn leaves(recording: &Recording) -> Vec<(String, String, u64)> {
        let tracks = recording.intervals.iter().filter_map(|interval| interval.track(SeriesId::PRIMARY));
        let describe = |entry: Entry| {
            let function = &recording.functions[recording.chain(entry.stack)[0]];
            (
                recording.tasks[entry.task].name.to_string(),
                function.name.to_string(),
                entry.weight / 1_000_000,
            )
        };
        tracks.flat_map(|track| track.entries.iter()).map(describe).collect()
    }

    #[test]
    fn an_excerpt_starts_at_zero_and_has_only_its_own_stacks_and_threads() {
        let mut run = Fixture::new();
        run.recorder.meta_mut().started = 1000;
        let early = run.thread(100, 101, "early");
        let sleeper = run.thread(200, 200, "sleeper");
        let state = ProcessState { title: Some("idle".into()), ..ProcessState::default() };
        run.recorder.activity(sleeper).process = Some(state.clone().into());
        run.recorder.task_mut(early).end = Some(Nanos::millis(400));
        run.spend(early, "main;setup", 300).tick().tick().tick();
        let late = run.thread(100, 102, "late");
        let recording = run.spend(late, "main;serve", 200).tick().finish();

        let excerpt = recording.excerpt(Nanos::SECOND);
        assert_eq!(
            (excerpt.start(), excerpt.duration(), excerpt.meta.started),
            (Nanos::ZERO, Nanos::SECOND, 1001)
        );
        assert_eq!(leaves(&excerpt), [("late".into(), "serve".into(), 200)]);
        assert!(excerpt.functions.rows().all(|function| &*function.name != "setup"));
        let tasks = Vec::from_iter(excerpt.tasks.rows().map(|task| (&*task.name, task.key.start)));
        assert_eq!(tasks, [("sleeper", Nanos::ZERO), ("late", Nanos::millis(500))]);
        assert_eq!(excerpt.intervals[0].activity[0].1.process.as_deref(), Some(&state));
    }

    #[test]
    fn a_rolling_recording_keeps_its_last_intervals_unmerged() {
        let mut run = Fixture::new();
        run.recorder.keep_only_last(Nanos::millis(100_000));
        let task = run.thread(100, 100, "shop");
        for round in 0..1000 {
            run.spend(task, "main;serve", 1 + round % 400).tick();
        }
        let recording = run.finish();
        assert_eq!((recording.start(), recording.intervals.len()), (Nanos::millis(400_000), 200));
        assert_eq!(Vec::from_iter(leaves(&recording).iter().map(|leaf| leaf.2)), Vec::from_iter(1..=200));
    }

    #[test]
    fn very_many_busy_threads_shorten_what_a_rolling_recording_keeps() {
        let mut run = Fixture::new();
        run.recorder.keep_only_last(Nanos::millis(300_000));
        let tasks = Vec::from_iter((0..4000).map(|tid| run.thread(100, 100 + tid, "worker")));
        for _ in 0..30 {
            for &task in &tasks {
                run.recorder.activity(task).place(0, Nanos(1));
            }
            run.tick();
        }
        assert!((8..30).contains(&run.finish().intervals.len()));
    }
}
