//! Runs the sources together: merges their events, and keeps them in step with the process table.

use std::os::fd::RawFd;
use std::time::Duration;

use super::{Context, Ending, Message, Source};
use crate::model::{Event, EventKind, Nanos, Pid};
use crate::process::Change;
use crate::sys;

/// The time between two searches for new threads, for each thread that has to be listed again. Only a target of
/// very many threads is not searched at every poll.
const SEARCH_PAUSE_PER_THREAD: Nanos = Nanos(400_000);
/// Events on a cgroup or the CPUs report every new thread, unless a ring was full.
const SHARED_EVENTS_PAUSE_FACTOR: u64 = 16;

pub struct Sources {
    sources: Vec<Box<dyn Source>>,
    context: Context,
    roots: Vec<Pid>,
    have_roots_ended: bool,
    /// Drained already, but later than the last drain's time.
    held: Vec<Event>,
    /// How many of the context's events the sources have observed.
    observed: usize,
    searched: Nanos,
}

impl Sources {
    pub(super) fn new(sources: Vec<Box<dyn Source>>, context: Context, roots: Vec<Pid>) -> Self {
        let mut all = Self {
            sources,
            context,
            roots,
            have_roots_ended: false,
            held: Vec::new(),
            observed: 0,
            searched: Nanos::ZERO,
        };
        all.settle();
        all.each(|source, context| source.after_drain(context));
        all
    }

    /// The source has missed the events so far.
    pub fn add(&mut self, source: Box<dyn Source>) {
        self.sources.push(source);
    }

    /// The events since the last call.
    pub fn take(&mut self) -> Vec<Event> {
        self.observed = 0;
        std::mem::take(&mut self.context.out)
    }

    /// Returns when a source should be drained or one of `others` is readable, and after `timeout` at the latest.
    pub fn wait(&self, timeout: Duration, others: impl IntoIterator<Item = RawFd>) {
        let mut descriptors = Vec::from_iter(others);
        for source in &self.sources {
            source.descriptors(&mut descriptors);
        }
        sys::perf::wait_readable(descriptors.into_iter(), timeout);
    }

    pub fn are_idle(&self) -> bool {
        self.context.table.has_records && self.sources.iter().all(|source| source.is_idle())
    }

    /// Hands the process table's changes to the sources, and reports them.
    fn dispatch_changes(&mut self) {
        while let Some(change) = self.context.table.next_change() {
            for source in &mut self.sources {
                source.on_change(&change, &mut self.context);
            }
            let event = match change {
                Change::ThreadNamed { pid, tid, name } => {
                    EventKind::Named { pid, tid, name }.at(self.context.time)
                }
                Change::ThreadEnded { tid, time, .. } => EventKind::Exit { tid }.at(time),
                Change::ProcessEnded { pid, time } => EventKind::ProcessExit { pid }.at(time),
                Change::Joining(_) | Change::ProcessFound { .. } | Change::ThreadAdded { .. } => continue,
            };
            self.context.out.push(event);
        }
    }

    /// Lets every source see the changes and the events that it has not seen.
    fn settle(&mut self) {
        self.dispatch_changes();
        let new = &self.context.out[self.observed..];
        self.observed = self.context.out.len();
        if !new.is_empty() {
            for source in &mut self.sources {
                source.observe(new, &self.context.table);
            }
        }
    }

    fn each(&mut self, step: impl Fn(&mut dyn Source, &mut Context)) {
        for index in 0..self.sources.len() {
            step(&mut *self.sources[index], &mut self.context);
            self.settle();
        }
    }

    /// Collects what has been gathered up to `time`. If that was read from the clock before this call, then
    /// whatever an event depends on has been gathered too, and so comes before it. It is cheap, and must be frequent.
    pub fn drain(&mut self, time: Nanos) {
        self.context.time = time;
        let reported = self.context.out.len();
        for source in &mut self.sources {
            source.drain(&mut self.context);
        }
        self.held.extend(self.context.out.drain(reported..));
        self.held.sort_by_key(|event| event.time);
        self.context.table.preview(&self.held);
        let later = self.held.split_off(self.held.partition_point(|event| event.time <= time));
        let ready = std::mem::replace(&mut self.held, later);
        for event in ready {
            self.context.time = event.time;
            let is_passed_on = self.context.table.apply(&event);
            self.dispatch_changes();
            if is_passed_on {
                self.context.out.push(event);
            }
        }
        self.context.time = time;
        self.settle();
        self.each(|source, context| source.after_drain(context));
    }

    /// Reads the totals of an interval that ends at the time of the last drain. With `ends_with_target`, the
    /// recording is over once the target has no threads. Returns why this poll was the last, if it was.
    pub fn poll(&mut self, ending: Option<Ending>, ends_with_target: bool) -> Option<Ending> {
        let Context { time, table, .. } = &mut self.context;
        table.end_missed();
        table.search_newcomers();
        let factor = if table.sees_other_processes { SHARED_EVENTS_PAUSE_FACTOR } else { 1 };
        let pause = Nanos(table.living().count() as u64 * SEARCH_PAUSE_PER_THREAD.0 * factor);
        if ending.is_some() || *time - self.searched >= pause {
            table.search();
            self.searched = *time;
        }
        self.context.ending = ending;
        self.settle();
        self.each(|source, context| {
            source.poll(context);
            // No drain may follow this: a process that has just ended still has its last records in the rings.
            if (ends_with_target || ending.is_some()) && context.table.has_target_ended() {
                context.table.end_missed();
                if context.table.has_target_ended() {
                    context.ending.get_or_insert(Ending::TargetEnded);
                }
            }
        });
        self.context.ending
    }

    /// Whether the processes that were asked for have just ended, so that the next poll should not wait.
    pub fn have_roots_just_ended(&mut self) -> bool {
        let table = &mut self.context.table;
        let have_ended = if table.has_records {
            table.has_target_ended()
        } else {
            !self.roots.iter().any(|&pid| table.scanner().is_alive(pid))
        };
        have_ended && !std::mem::replace(&mut self.have_roots_ended, true)
    }

    pub fn handle(&mut self, message: &Message, time: Nanos) {
        self.context.time = time;
        self.each(|source, context| source.handle(message, context));
    }

    /// Stops every source, the last one first, and takes in their last words.
    pub fn finish(&mut self) {
        while let Some(mut source) = self.sources.pop() {
            source.finish(&mut self.context);
        }
    }
}

impl Drop for Sources {
    /// The load stops before the samplers do.
    fn drop(&mut self) {
        while self.sources.pop().is_some() {}
    }
}
