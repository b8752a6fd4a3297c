//! Keeps the goroutines of each process, and enters them into every interval.

use std::collections::BTreeMap;

use super::offcpu::Waits;
use super::threads::Threads;
use crate::model::{
    Basis, Entry, Flags, GoroutineGroup, Id, Interval, LabelSet, LabelSetId, Pid, Recorder, Series, StackId,
    Unit,
};

struct Group {
    stack: StackId,
    flags: Flags,
    labels: LabelSetId,
    count: u64,
}

#[derive(Default)]
pub struct Goroutines(BTreeMap<Pid, Vec<Group>>);

impl Goroutines {
    /// `stacks` are the recording's, by their keys.
    pub fn replace(
        &mut self,
        recorder: &mut Recorder,
        waits: &mut Waits,
        stacks: &[StackId],
        pid: Pid,
        groups: Vec<GoroutineGroup>,
    ) {
        let group = |GoroutineGroup { stack, lock, count }| {
            let lock = lock.and_then(|lock| waits.lock(recorder, lock));
            let labels = lock.map_or(LabelSetId::NONE, |lock| recorder.label_set(LabelSet::of_lock(lock)));
            Group { stack: stacks[stack.key.index()], flags: stack.flags, labels, count }
        };
        self.0.insert(pid, groups.into_iter().map(group).collect());
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }

    pub fn tick(&mut self, recorder: &mut Recorder, threads: &Threads, interval: &Interval) {
        self.0.retain(|&pid, groups| {
            let Some(task) = threads.representative(recorder, pid) else { return false };
            let series = recorder.series(Series::new(Series::GOROUTINES, Unit::Count, Basis::Goroutines));
            for &Group { stack, flags, labels, count } in &*groups {
                let weight = count.saturating_mul(interval.millis());
                recorder.log(interval.end, series, Entry { task, stack, flags, labels, count: 1, weight });
            }
            true
        });
    }

    /// The stacks that are kept from one interval to the next.
    pub fn held(&mut self) -> impl Iterator<Item = &mut StackId> {
        self.0.values_mut().flatten().map(|group| &mut group.stack)
    }
}
