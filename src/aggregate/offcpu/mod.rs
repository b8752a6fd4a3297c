//! Gives the time that each thread spent off the CPU to stacks.
//!
//! How long that was is known exactly, from the thread's totals. Where it was is sampled: an off-CPU sample
//! stands for the time until the next one, or for the whole wait if switch records have timed it.

mod blockers;
mod deadlocks;
mod history;
mod slots;
#[cfg(test)]
mod tests;
mod wait_stacks;
mod writer;

use std::ops::Range;

use rustc_hash::FxHashMap;

use self::blockers::Blockers;
use self::deadlocks::Deadlocks;
use self::history::{CpuSample, HISTORY, OwnerReading, SeenWait, WaitEnd};
use self::wait_stacks::WaitStack;
use self::writer::{WaitContext, WaitPart, WaitWriter};
use crate::model::{
    Ability, Id, Lock, LockId, LockOwner, Nanos, Recorder, ResolvedWait, SeriesId, StackId, Stat, TaskId,
    Usage,
};

/// CPU time is counted a little late. This much of it may be taken from the next interval's waits.
const MAX_DEBT: Nanos = Nanos::millis(50);

/// What the aggregator knows of a wait beyond its event.
pub struct Sighting {
    pub task: TaskId,
    /// The thread whose end it waits for.
    pub joined: Option<TaskId>,
    /// When the thread blocked, by a switch record.
    pub began: Option<Nanos>,
    pub seen: Nanos,
}

/// The wait that a thread was last seen in.
struct OpenWait {
    stack: WaitStack,
    seen: Nanos,
    /// When the thread blocked, by a switch record.
    began: Option<Nanos>,
    /// A wait of this length cannot fall between two samples. Shorter ones stand for those that did.
    certain_length: Nanos,
}

impl OpenWait {
    fn exact_start(&self, time: Nanos) -> Option<Nanos> {
        self.began.filter(|&began| time - began >= self.certain_length)
    }

    /// The part of the wait between the start of the interval and `time`.
    fn part(&self, interval_start: Nanos, time: Nanos) -> WaitPart {
        let start = self.exact_start(time).unwrap_or(self.seen).max(interval_start);
        WaitPart {
            stack: self.stack,
            time: self.seen.max(interval_start),
            length: (time - start).0 as f64,
            sampled: Some((self.seen, start..time)),
        }
    }
}

#[derive(Default)]
struct ThreadWaits {
    open: Option<OpenWait>,
    last_stack: Option<WaitStack>,
    /// Where it last waited for a client.
    client_wait: Option<StackId>,
    is_running: bool,
    /// These three are of the open interval.
    parts: Vec<WaitPart>,
    preemptions: Vec<Range<Nanos>>,
    stolen: Nanos,
    /// CPU time that did not fit into the last interval.
    debt: Nanos,
}

impl ThreadWaits {
    fn close(&mut self, interval_start: Nanos, time: Nanos) {
        if let Some(open) = self.open.take() {
            self.parts.push(open.part(interval_start, time));
        }
    }

    /// Enters all of the time that the thread `lived` in this interval and did not run.
    fn write(&mut self, writer: &mut WaitWriter, lived: Range<Nanos>, usage: &Usage) {
        let preemptions = std::mem::take(&mut self.preemptions);
        let stolen = std::mem::take(&mut self.stolen);
        let mut parts = std::mem::take(&mut self.parts);
        if let Some(open) = &self.open {
            parts.push(open.part(lived.start, lived.end));
        }
        parts.retain(|part| part.length > 0.0);

        let length = lived.end - lived.start;
        let ran = Nanos(usage.cpu()) + self.debt;
        self.debt = (ran - length).min(MAX_DEBT);
        let off_cpu = (length - ran).0 as f64;
        let was_seen = !parts.is_empty();
        let has_slept = was_seen || usage[Stat::Sleeps] > 0 || (usage.cpu() == 0 && !self.is_running);
        let queued = if has_slept { off_cpu.min((usage[Stat::Queued] + stolen.0) as f64) } else { off_cpu };
        if !was_seen {
            let stack = self.last_stack.unwrap_or_else(|| WaitStack::unknown(writer.recorder));
            parts.push(WaitPart { stack, time: lived.end, length: 1.0, sampled: None });
        }
        writer.spread(&parts, off_cpu - queued, was_seen.into());
        if queued > 0.0 {
            let woken_share = usage[Stat::Sleeps] as f64 / usage[Stat::Switches].max(1) as f64;
            writer.run_queue(queued, woken_share.min(1.0), &parts, &preemptions);
        }
    }
}

#[derive(Default)]
pub struct Waits {
    threads: FxHashMap<TaskId, ThreadWaits>,
    context: WaitContext,
    deadlocks: Deadlocks,
    interval_start: Nanos,
}

impl Waits {
    pub fn lock(&mut self, recorder: &mut Recorder, lock: Lock) -> Option<LockId> {
        self.context.labels.lock(recorder, lock)
    }

    /// The lock of `reading` had this `owner` at `time`.
    pub fn owned(&mut self, reading: LockOwner, owner: Option<TaskId>, time: Nanos) {
        if let Some(lock) = self.context.labels.known_lock(reading.pid, reading.address) {
            self.context.history.add_owner(lock, OwnerReading { time, owner });
        }
    }

    /// A thread was seen in a wait. `stacks` are by their keys.
    pub fn seen(
        &mut self,
        recorder: &mut Recorder,
        sighting: Sighting,
        wait: ResolvedWait,
        stacks: &[StackId],
    ) {
        let Sighting { task, joined, began, seen } = sighting;
        let certain_length = Nanos(wait.period.0 / 3 * 4);
        let is_for_client = wait.endpoint.as_ref().is_some_and(|endpoint| endpoint.brings_work());
        let stack = self.context.labels.stack_of(recorder, wait, stacks);
        let thread = self.threads.entry(task).or_default();
        // A second sample of one wait, with more of its stack, must not count its start again.
        let is_new = |began: Nanos| thread.open.as_ref().is_none_or(|open| open.seen < began);
        let began = began.filter(|&began| began <= seen && is_new(began));
        thread.close(self.interval_start, seen);
        thread.open = Some(OpenWait { stack, seen, began, certain_length });
        if is_for_client {
            thread.client_wait = Some(stack.user);
        }
        let lock = recorder.recording().labels(stack.labels).lock;
        let wait = SeenWait { stack, lock, joined, seen, began, end: None, uncharged: 0.0 };
        self.context.history.begin_wait(task, wait);
        thread.last_stack = Some(stack);
        thread.is_running = false;
    }

    /// The off-CPU sampler has found that the thread has run since its last wait.
    pub fn moved(&mut self, task: TaskId, time: Nanos) {
        let thread = self.threads.entry(task).or_default();
        thread.close(self.interval_start, time);
        thread.is_running = true;
        self.context.history.end_wait(task, WaitEnd { time, is_exact: false, waker: None });
    }

    /// A switch record has ended the thread's wait.
    pub fn woke(&mut self, task: TaskId, waker: Option<TaskId>, time: Nanos) {
        let Some(thread) = self.threads.get_mut(&task) else { return };
        self.context.history.end_wait(task, WaitEnd { time, is_exact: true, waker });
        match &mut thread.open {
            Some(open) if open.exact_start(time).is_some() => thread.close(self.interval_start, time),
            Some(open) => open.began = None,
            None => {}
        }
    }

    pub fn preempted(&mut self, task: TaskId, span: Range<Nanos>) {
        self.threads.entry(task).or_default().preemptions.push(span.start.max(self.interval_start)..span.end);
    }

    /// The thread was on a CPU for this long beyond its CPU time, since a hypervisor or interrupts had that CPU.
    pub fn stolen(&mut self, task: TaskId, time: Nanos) {
        self.threads.entry(task).or_default().stolen += time;
    }

    /// Enters the interval that ends at `end`, once all its samples and totals are in.
    pub fn tick(&mut self, recorder: &mut Recorder, series: SeriesId, end: Nanos) {
        let start = std::mem::replace(&mut self.interval_start, end);
        let mut samples = FxHashMap::<TaskId, Vec<CpuSample>>::default();
        for (time, entry) in recorder.open_samples() {
            samples.entry(entry.task).or_default().push(CpuSample {
                time,
                stack: entry.stack,
                flags: entry.flags,
            });
        }
        let context = &mut self.context;
        for (&task, samples) in &samples {
            context.history.add_samples(task, samples);
        }
        let tasks = recorder.recording().tasks.clone();
        for &task in self.threads.keys() {
            if let Some(time) = tasks[task].end {
                context.history.end_wait(task, WaitEnd { time, is_exact: false, waker: None });
            }
        }
        let deadlocked = self.deadlocks.find(recorder, &context.history, start, end);
        // The file that has a thread's migrations also tells its sleeps from its other context switches.
        let counts_sleeps = recorder.recording().meta.access.gap(Ability::Migrations).is_none();
        for (id, task) in tasks.iter().filter(|(_, task)| task.end.is_none_or(|ended| ended > start)) {
            let mut usage = recorder.usage(id);
            if !counts_sleeps {
                usage[Stat::Sleeps] = usage[Stat::Switches];
            }
            let lived = task.key.start.max(start)..task.end.unwrap_or(end).min(end);
            let samples = samples.get(&id).map_or(&[][..], Vec::as_slice);
            let thread = self.threads.entry(id).or_default();
            let is_deadlocked = deadlocked.contains(&id);
            let client_wait = thread.client_wait;
            let mut writer =
                WaitWriter { recorder, context, series, task: id, end, samples, is_deadlocked, client_wait };
            thread.write(&mut writer, lived, &usage);
        }
        context.history.forget_before(end - HISTORY);
        context.sites.clear();
        self.threads.retain(|&task, _| tasks[task].end.is_none());
        let last_stacks = self.threads.values().filter_map(|thread| thread.last_stack);
        context.labels.release_unused(recorder, last_stacks.map(|stack| stack.labels));
    }

    /// Forgets the past, and returns the stacks that are still kept from one interval to the next.
    pub fn held(&mut self) -> impl Iterator<Item = &mut StackId> {
        self.context.blockers = Blockers::default();
        self.deadlocks = Deadlocks::default();
        let of_threads = self.threads.values_mut().flat_map(|thread| {
            let open = thread.open.as_mut().map(|open| &mut open.stack);
            let waits = open.into_iter().chain(&mut thread.last_stack);
            waits.flat_map(WaitStack::held).chain(&mut thread.client_wait)
        });
        of_threads.chain(self.context.history.held().flat_map(WaitStack::held))
    }

    pub fn renumber(&mut self, tasks: &[TaskId]) {
        self.context.history.renumber(tasks);
        self.threads = self.threads.drain().map(|(task, waits)| (tasks[task.index()], waits)).collect();
    }
}
