//! Enters one thread's waits of one interval, and their charges to the threads that they were for.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::blockers::{Blockers, Doing};
use super::history::{CpuSample, History};
use super::wait_stacks::{WaitLabels, WaitStack};
use crate::model::{
    Basis, Entry, Flags, Marker, Nanos, Recorder, Series, SeriesId, Slice, StackId, TaskId, Unit, WaitReason,
};
use crate::query::{WaitKind, WaitSite, is_beneath_reader};

/// How many samples of CPU time share the time on the run queue that no switch record places.
const RUN_QUEUE_SAMPLES: usize = 8;

/// As much of a wait as lies in one interval.
#[derive(Clone)]
pub struct WaitPart {
    pub stack: WaitStack,
    /// A moment within it.
    pub time: Nanos,
    pub length: f64,
    /// When the off-CPU sampler found the wait, and when this part of it began and ended.
    pub sampled: Option<(Nanos, Range<Nanos>)>,
}

/// What the writers of all threads share.
#[derive(Default)]
pub struct WaitContext {
    pub labels: WaitLabels,
    pub history: History,
    pub blockers: Blockers,
    /// This is kept for one interval, since functions get their names late.
    pub sites: FxHashMap<StackId, WaitSite>,
}

pub struct WaitWriter<'a> {
    pub recorder: &'a mut Recorder,
    pub context: &'a mut WaitContext,
    pub series: SeriesId,
    pub task: TaskId,
    pub end: Nanos,
    /// The thread's samples of CPU time in that interval.
    pub samples: &'a [CpuSample],
    pub is_deadlocked: bool,
    /// Where the thread last waited for a client.
    pub client_wait: Option<StackId>,
}

impl WaitWriter<'_> {
    /// Shares `total` among `parts` by their lengths. `count` is 0 if their times are only a guess.
    pub fn spread(&mut self, parts: &[WaitPart], total: f64, count: u32) {
        let sum: f64 = parts.iter().map(|part| part.length).sum();
        for part in parts {
            let weight = (part.length / sum * total) as u64;
            if weight == 0 {
                continue;
            }
            let WaitStack { whole, flags, labels, .. } = part.stack;
            let entry = Entry { task: self.task, stack: whole, flags, labels, count, weight };
            let time = part.time.min(self.end);
            match &part.sampled {
                Some((seen, span)) => {
                    self.place(whole, span);
                    self.sampled_wait(time, entry, *seen, span.clone());
                }
                None => self.recorder.log(time, self.series, entry),
            }
        }
    }

    fn place(&mut self, stack: StackId, span: &Range<Nanos>) {
        self.recorder.place_wait(Slice { task: self.task, start: span.start, end: span.end, stack });
    }

    fn kind_of(&mut self, entry: &Entry) -> WaitKind {
        let recording = self.recorder.recording();
        let site =
            self.context.sites.entry(entry.stack).or_insert_with(|| WaitSite::of(recording, entry.stack));
        site.kind(recording, entry)
    }

    /// Enters a wait in one part for each thread that it was for, and in one for the rest.
    fn sampled_wait(&mut self, time: Nanos, mut entry: Entry, seen: Nanos, span: Range<Nanos>) {
        if self.is_deadlocked {
            entry.flags = entry.flags.with(Flags::DEADLOCKED);
        }
        if let Some(client_wait) = self.client_wait
            && self.kind_of(&entry) == WaitKind::Idle
            && is_beneath_reader(self.recorder.recording(), entry.stack, client_wait)
        {
            entry.flags = entry.flags.with(Flags::IN_REQUEST);
        }
        let WaitContext { history, blockers, .. } = self.context;
        let charges = blockers.charge(history, self.task, seen, span, entry.weight as f64);
        let scale = (entry.weight as f64 / charges.iter().map(|charge| charge.weight).sum::<f64>()).min(1.0);
        let mut rest = entry;
        for (index, charge) in charges.iter().enumerate() {
            let labels = self.context.labels.with_blocker(self.recorder, entry.labels, charge.holder.task);
            let mut weight = ((charge.weight * scale) as u64).min(rest.weight);
            // Rounding must not leave a sliver without a blocker.
            if index + 1 == charges.len() && rest.weight - weight <= charges.len() as u64 {
                weight = rest.weight;
            }
            self.recorder.log(time, self.series, Entry { labels, weight, ..entry });
            rest.weight -= weight;

            let charged = Entry { weight: charge.weight as u64, ..entry };
            self.charge_to(time, charged, charge.holder, Series::HOLDERS, Basis::Holders);
            self.charge_to(time, charged, charge.last, Series::BLOCKERS, Basis::Blockers);
        }
        if rest.weight > 0 {
            self.recorder.log(time, self.series, rest);
        }
    }

    /// Enters `wait` into one of the two series of blockers, under the stack of `blocker`.
    fn charge_to(&mut self, time: Nanos, wait: Entry, blocker: Doing, name: &str, basis: Basis) {
        let series = self.recorder.series(Series::new(name, Unit::Nanoseconds, basis));
        let (stack, mut flags) =
            blocker.stack.unwrap_or_else(|| (self.recorder.marker_stack(Marker::Unsampled), Flags::NONE));
        if self.kind_of(&wait) == WaitKind::Idle {
            flags = flags.with(Flags::IDLE);
        }
        let labels = self.context.labels.with_blocker(self.recorder, wait.labels, blocker.task);
        self.recorder.log(time, series, Entry { stack, flags, labels, ..wait });
    }

    fn queued_at(&mut self, user: StackId, flags: Flags, time: Nanos, length: f64) -> WaitPart {
        let stack = WaitStack::without_kernel_frames(self.recorder, user, flags, WaitReason::Cpu);
        WaitPart { stack, time, length, sampled: None }
    }

    /// Enters `total` time on the run queue, of which `woken_share` followed wake-ups. A thread is preempted near
    /// where it is sampled, and is woken where it waits.
    pub fn run_queue(
        &mut self,
        total: f64,
        woken_share: f64,
        waits: &[WaitPart],
        preemptions: &[Range<Nanos>],
    ) {
        let samples = self.samples;
        let mut timed_parts = Vec::new();
        for preemption in preemptions {
            let before = samples.partition_point(|sample| sample.time <= preemption.start).saturating_sub(1);
            if let Some(sample) = samples.get(before) {
                let length = (preemption.end - preemption.start).0 as f64;
                let part = self.queued_at(sample.stack, sample.flags, preemption.start, length);
                self.place(part.stack.whole, preemption);
                timed_parts.push(part);
            }
        }
        let timed = timed_parts.iter().map(|part| part.length).sum::<f64>().min(total);
        self.spread(&timed_parts, timed, 1);

        let woken_share = if samples.is_empty() { 1.0 } else { woken_share };
        let after_waits = waits
            .iter()
            .map(|wait| self.queued_at(wait.stack.user, wait.stack.flags, wait.time, wait.length));
        let after_waits = Vec::from_iter(after_waits);
        self.spread(&after_waits, (total - timed) * woken_share, 0);

        let chosen = samples.iter().step_by(samples.len().div_ceil(RUN_QUEUE_SAMPLES).max(1));
        let at_samples =
            Vec::from_iter(chosen.map(|sample| self.queued_at(sample.stack, sample.flags, sample.time, 1.0)));
        self.spread(&at_samples, (total - timed) * (1.0 - woken_share), 0);
    }
}
