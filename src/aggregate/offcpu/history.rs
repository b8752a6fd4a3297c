//! What each thread has done in the last few seconds, and who has held each lock.

use std::ops::RangeInclusive;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::wait_stacks::WaitStack;
use crate::model::{Flags, Id, LockId, Nanos, StackId, TaskId};

/// A thread's waker is known only once its wait is over, so that wait can be explained only this far back.
pub const HISTORY: Nanos = Nanos::millis(5000);

#[derive(Clone, Copy)]
pub struct CpuSample {
    pub time: Nanos,
    pub stack: StackId,
    pub flags: Flags,
}

/// One wait that the off-CPU sampler has found.
#[derive(Clone, Copy)]
pub struct SeenWait {
    pub stack: WaitStack,
    pub lock: Option<LockId>,
    /// The thread whose end it is for.
    pub joined: Option<TaskId>,
    pub seen: Nanos,
    /// When the thread blocked, by a switch record.
    pub began: Option<Nanos>,
    pub end: Option<WaitEnd>,
    /// The weight of its parts in earlier intervals, which waits for its waker to be known.
    pub uncharged: f64,
}

#[derive(Clone, Copy)]
pub struct WaitEnd {
    pub time: Nanos,
    /// A switch record gave the time. Otherwise the wait was over by the sample at that time.
    pub is_exact: bool,
    pub waker: Option<TaskId>,
}

impl SeenWait {
    pub fn start(&self) -> Nanos {
        self.began.unwrap_or(self.seen)
    }

    /// When the wait began and ended, if switch records have shown both.
    pub fn exact_span(&self) -> Option<RangeInclusive<Nanos>> {
        Some(self.began?..=self.end.filter(|end| end.is_exact)?.time)
    }
}

/// Who held a lock in one round of off-CPU samples.
#[derive(Clone, Copy)]
pub struct OwnerReading {
    pub time: Nanos,
    pub owner: Option<TaskId>,
}

/// Each list is in the order of time.
#[derive(Default)]
pub struct History {
    waits: FxHashMap<TaskId, Vec<SeenWait>>,
    samples: FxHashMap<TaskId, Vec<CpuSample>>,
    owners: FxHashMap<LockId, Vec<OwnerReading>>,
}

impl History {
    pub fn begin_wait(&mut self, task: TaskId, wait: SeenWait) {
        self.end_wait(task, WaitEnd { time: wait.seen, is_exact: false, waker: None });
        self.waits.entry(task).or_default().push(wait);
    }

    pub fn end_wait(&mut self, task: TaskId, end: WaitEnd) {
        if let Some(last) = self.waits.get_mut(&task).and_then(|waits| waits.last_mut()) {
            last.end.get_or_insert(end);
        }
    }

    pub fn add_owner(&mut self, lock: LockId, reading: OwnerReading) {
        self.owners.entry(lock).or_default().push(reading);
    }

    pub fn add_samples(&mut self, task: TaskId, samples: &[CpuSample]) {
        let all = self.samples.entry(task).or_default();
        let known = all.len();
        all.extend(samples);
        // The samples with deep stacks come late.
        all[known..].sort_by_key(|sample| sample.time);
    }

    /// The wait of `task` that was `seen` at this time.
    pub fn wait_mut(&mut self, task: TaskId, seen: Nanos) -> Option<&mut SeenWait> {
        self.waits.get_mut(&task)?.iter_mut().rfind(|wait| wait.seen == seen)
    }

    pub fn open_waits(&self) -> impl Iterator<Item = (TaskId, &SeenWait)> {
        let last = self.waits.iter().filter_map(|(&task, waits)| Some((task, waits.last()?)));
        last.filter(|(_, wait)| wait.end.is_none())
    }

    /// The wait that `task` was in at `time`, as far as the samples show.
    pub fn wait_at(&self, task: TaskId, time: Nanos) -> Option<&SeenWait> {
        let waits = self.waits.get(&task)?;
        let wait = waits[..waits.partition_point(|wait| wait.start() <= time)].last()?;
        wait.end.is_none_or(|end| time < end.time).then_some(wait)
    }

    /// The sample of `task` that is nearest to `time`, among those in `window`.
    pub fn sample_near(
        &self,
        task: TaskId,
        time: Nanos,
        window: &RangeInclusive<Nanos>,
    ) -> Option<CpuSample> {
        let samples = self.samples.get(&task)?;
        let next = samples.partition_point(|sample| sample.time < time);
        let neighbours = samples[next.saturating_sub(1)..].iter().take(2);
        neighbours
            .filter(|sample| window.contains(&sample.time))
            .min_by_key(|it| it.time.0.abs_diff(time.0))
            .copied()
    }

    /// The readings of the lock of `wait`, from the round that found it up to `time`.
    pub fn owners_during(&self, wait: &SeenWait, time: Nanos) -> &[OwnerReading] {
        let all = wait.lock.and_then(|lock| self.owners.get(&lock)).map_or(&[][..], Vec::as_slice);
        let later = &all[all.partition_point(|reading| reading.time < wait.seen)..];
        &later[..later.partition_point(|reading| reading.time <= time)]
    }

    /// Whether all readings of `lock` since `time` show the same owner.
    pub fn has_kept_owner(&self, lock: LockId, time: Nanos) -> bool {
        let readings = self.owners.get(&lock).into_iter().flatten();
        readings.filter(|reading| reading.time >= time).map(|reading| reading.owner).all_equal()
    }

    /// Forgets what was over before `time`.
    pub fn forget_before(&mut self, time: Nanos) {
        self.waits.retain(|_, waits| {
            waits.retain(|wait| wait.end.is_none_or(|end| end.time >= time));
            !waits.is_empty()
        });
        self.samples.retain(|_, samples| {
            samples.drain(..samples.partition_point(|sample| sample.time < time));
            !samples.is_empty()
        });
        self.owners.retain(|_, readings| {
            readings.drain(..readings.partition_point(|reading| reading.time < time));
            !readings.is_empty()
        });
    }

    /// Forgets all but the open waits, and returns their stacks.
    pub fn held(&mut self) -> impl Iterator<Item = &mut WaitStack> {
        self.forget_before(Nanos(u64::MAX));
        self.waits.values_mut().flatten().map(|wait| &mut wait.stack)
    }

    /// Call [`Self::held`] first.
    pub fn renumber(&mut self, tasks: &[TaskId]) {
        for wait in self.waits.values_mut().flatten() {
            wait.joined = wait.joined.map(|task| tasks[task.index()]);
        }
        self.waits = self.waits.drain().map(|(task, waits)| (tasks[task.index()], waits)).collect();
    }
}
