//! Adapts the perf events to the target: which threads have them, how often they sample, how much stack they copy,
//! and when context switch records are paused.

mod retune;
mod scope;

use std::os::fd::RawFd;
use std::sync::mpsc::Receiver;

use itertools::Itertools;

use super::coverage::UncoveredThreads;
use super::open::{self, PerfSettings};
use super::sampler::PerfSampler;
use super::scope_chooser::ScopeChooser;
use super::thread_event_cost::ActivityMeter;
use crate::model::{
    Ability, CaptureNeeds, Event, EventKind, Limitation, Nanos, Observation, Pid, Text, Tid, Tracer, Tracing,
    Usage,
};
use crate::process::{Arrival, Change, ProcessTable, proc};
use crate::source::overhead::{SampleRateLimiter, TokenBucket};
use crate::source::tracefs::tracing_gap;
use crate::source::{Context, Source, now};
use crate::sys;
use crate::sys::pending_suspend::{self, SuspendBlocker};

/// What a context switch record or a wake-up costs the target.
const SWITCH_COST: Nanos = Nanos(1200);
/// A pause is charged like this many more records, because the wake-up tracepoint goes on costing the target for
/// some tens of milliseconds, until the kernel has closed it.
const RECORDS_PER_PAUSE: u64 = 8000;

pub struct PerfSource {
    sampler: PerfSampler,
    chooser: ScopeChooser,
    /// The events have moved to another scope since the last drain, so that the rings hold those of two scopes.
    has_just_moved: bool,
    meter: ActivityMeter,
    /// Pays for what the events on threads cost by being there. While it is paused, they are closed.
    thread_event_bucket: TokenBucket,
    /// What they have cost since the last poll.
    thread_event_cost: Nanos,
    are_closed: bool,
    uncovered: UncoveredThreads,
    /// The threads that have run without events since the last poll.
    unsampled: Vec<Tid>,
    hints: Receiver<CaptureNeeds>,
    needs: CaptureNeeds,
    rate_limiter: SampleRateLimiter,
    /// What the target has used and how many threads it has started since the rate was last tuned, and when that was.
    usage: Usage,
    births: u64,
    tuned_at: Nanos,
    switch_bucket: TokenBucket,
    /// Delays Ctrl-Z until context switch records have been paused.
    suspend_blocker: Option<SuspendBlocker>,
    /// Reports of pausing and resuming context switch records. They wait for the next drain, so that they follow
    /// the earlier records.
    switch_events: Vec<Event>,
    /// The filter of the wake-up tracepoint may lack a thread.
    has_new_threads: bool,
    /// The log has been told of a full ring.
    has_overflowed: bool,
    is_held: bool,
    is_all: bool,
    /// In percent of a core.
    max_overhead: f64,
    sudo: Text,
}

fn switch_tracing(state: Tracing) -> Observation {
    Observation::Tracing { tracer: Tracer::Switches, state }
}

/// perf reports only what is mapped while a thread has events.
fn report_mappings(pid: Pid, context: &mut Context) {
    match proc::mappings(pid) {
        Ok(mappings) if mappings.is_empty() => {}
        Ok(mappings) => context.out.push(EventKind::Maps { pid, mappings }.at(context.time)),
        Err(error) => log::warn!("cannot read the mappings of process {pid}: {error}"),
    }
}

impl PerfSource {
    /// Opens events on `threads`, and adds to them those that are started meanwhile.
    pub fn open(
        settings: PerfSettings,
        hints: Receiver<CaptureNeeds>,
        threads: &mut Vec<(Pid, Tid)>,
        context: &mut Context,
    ) -> Result<Self, Limitation> {
        let mut chooser = ScopeChooser::new(settings.scope, now());
        let (mut sampler, uncovered) = open::open(&settings, &mut chooser, threads, context)?;
        if settings.is_all {
            sampler.trace_wakeups_of_all();
        }
        if context.access.gap(Ability::Switches).is_none() {
            context.report(switch_tracing(Tracing::On));
        }
        Ok(Self {
            sampler,
            chooser,
            has_just_moved: false,
            meter: ActivityMeter::default(),
            thread_event_bucket: scope::thread_event_bucket(settings.max_overhead),
            thread_event_cost: Nanos::ZERO,
            are_closed: false,
            uncovered,
            unsampled: Vec::new(),
            hints,
            needs: CaptureNeeds::default(),
            rate_limiter: SampleRateLimiter::new(
                settings.max_overhead,
                context.access.frequency,
                settings.frequency.is_some(),
                sys::clock::tick().into(),
                now(),
            ),
            usage: Usage::default(),
            births: 0,
            tuned_at: now(),
            switch_bucket: TokenBucket::new(settings.max_overhead, SWITCH_COST, Nanos::ZERO, now()),
            suspend_blocker: None,
            switch_events: Vec::new(),
            has_new_threads: false,
            has_overflowed: false,
            is_held: settings.is_held,
            is_all: settings.is_all,
            max_overhead: settings.max_overhead,
            sudo: settings.sudo,
        })
    }

    /// Reports the mappings again, after records of them may have been missed.
    fn report_all_mappings(&self, context: &mut Context) {
        // Of a whole machine's processes, most have not run and so have mapped nothing.
        let threads = context.table.living().filter(|(_, thread)| thread.has_run || !self.is_all);
        for pid in threads.map(|(_, thread)| thread.pid).sorted_unstable().dedup() {
            report_mappings(pid, context);
        }
    }

    /// Opens events on `threads`. Those for which there are no descriptors go without for now.
    fn cover(&mut self, threads: &[Tid], context: &mut Context) {
        for &tid in threads {
            let Err(error) = self.sampler.cover(tid) else { continue };
            match error.raw_os_error() {
                Some(libc::ESRCH) => {}
                Some(libc::EMFILE) => self.uncovered.add(tid),
                _ => context.notice(format!("some threads are not sampled: {}", sys::describe(&error))),
            }
        }
    }

    /// Reports the threads that ran without events, and opens events on the busiest of them.
    fn cover_busy_threads(&mut self, context: &mut Context) {
        for tid in self.unsampled.drain(..) {
            context.report(Observation::Unsampled { tid });
        }
        if self.are_closed {
            return;
        }
        if self.uncovered.is_starved() {
            self.sampler.release_ended();
        }
        let busy = self.uncovered.take_busiest(self.sampler.descriptor_needs());
        self.cover(&busy, context);
        let processes = busy.iter().filter_map(|&tid| context.table.thread(tid)).map(|thread| thread.pid);
        for pid in processes.sorted_unstable().dedup() {
            report_mappings(pid, context);
        }
        let uncovered = (self.uncovered.len() as u32, self.uncovered.is_starved());
        if context.access.uncovered != uncovered {
            context.access.uncovered = uncovered;
            context.report_access();
        }
    }

    /// Pauses or resumes context switch records, as their share of the budget allows. Returns whether that has changed.
    fn limit_switch_records(&mut self, context: &mut Context) -> bool {
        let bucket = &mut self.switch_bucket;
        let sharers = context.overhead.tracers.share_with_switches(bucket.is_short());
        let records = std::mem::take(&mut self.sampler.switch_records);
        // A context switch makes one record as the thread leaves its CPU, and another as it comes back.
        if !bucket.is_paused {
            context.overhead.switches += records / 2;
        }
        let had_paused = bucket.has_paused;
        let has_changed = bucket.charge(records, sharers, context.time);
        if bucket.has_paused && !had_paused {
            log::info!("context switches are too frequent for the budget, so their records pause at times");
        }
        if !has_changed {
            return false;
        }
        self.sampler.trace_switches(!bucket.is_paused);
        if bucket.is_paused {
            self.sampler.switch_records += RECORDS_PER_PAUSE;
        }
        let state = if bucket.is_paused { Tracing::Paused } else { Tracing::On };
        self.switch_events.push(switch_tracing(state).at(now()));
        true
    }
}

impl Source for PerfSource {
    fn descriptors(&self, descriptors: &mut Vec<RawFd>) {
        descriptors.extend(self.sampler.descriptors().chain(pending_suspend::descriptor()));
    }

    fn drain(&mut self, context: &mut Context) {
        self.has_just_moved = false;
        context.out.append(&mut self.switch_events);
        self.sampler.drain(context.time, &mut context.out);
    }

    fn after_drain(&mut self, context: &mut Context) {
        self.assess_thread_events(context);
        self.suspend_blocker = Some(SuspendBlocker::take());
        let is_suspending = pending_suspend::is_pending();
        self.switch_bucket.is_forced_to_pause = is_suspending || self.are_closed;
        let has_changed = self.limit_switch_records(context);
        let has_new_threads = std::mem::take(&mut self.has_new_threads);
        if (has_changed || has_new_threads)
            && !self.switch_bucket.is_paused
            && let Err(error) = self.sampler.trace_wakeups(context.table.living().map(|(tid, _)| tid))
        {
            context.access.gaps.insert(Ability::Wakeups, tracing_gap(&error, &self.sudo));
            context.report_access();
        }
        if is_suspending {
            self.suspend_blocker = None;
        }
    }

    fn poll(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.sampler.overflowed) {
            if !std::mem::replace(&mut self.has_overflowed, true) {
                log::warn!(
                    "a ring buffer was full; after each such loss, the mappings of all processes are read again"
                );
            }
            self.report_all_mappings(context);
        }
        self.follow_out_of_scope(context);
        self.resume_thread_events();
        self.cover_busy_threads(context);
        if context.ending.is_none() && !self.has_just_moved && !self.are_closed {
            self.retune(context);
        }
    }

    fn on_change(&mut self, change: &Change, context: &mut Context) {
        match *change {
            Change::Joining(_) if self.sampler.scope().is_some() => {}
            Change::Joining(ref threads) => {
                self.sampler.release_ended();
                if self.are_closed
                    || UncoveredThreads::are_too_many(threads.len(), self.sampler.descriptor_needs())
                {
                    for &tid in threads {
                        self.uncovered.add(tid);
                    }
                } else {
                    self.cover(threads, context);
                }
            }
            Change::ProcessFound { pid, arrival: Arrival::Existing } => {
                self.chooser.note_newcomer(pid);
                // A child that is held before its exec still has our own mappings. Among all processes, the resolver
                // reads those of each one when it needs them.
                if !self.is_held && !self.is_all {
                    report_mappings(pid, context);
                }
            }
            // If the record of its birth was lost, then its other records were taken for those of another process.
            Change::ProcessFound { pid, arrival: Arrival::Found } if self.sampler.scope().is_some() => {
                report_mappings(pid, context)
            }
            Change::ThreadAdded { tid, arrival, ref stat, .. } => {
                self.has_new_threads = true;
                // It may be the child of a thread without events. If it is not, its fork record is still to come.
                if arrival == Arrival::Found && stat.is_some() && !self.uncovered.is_empty() {
                    self.uncovered.add(tid);
                }
            }
            _ => {}
        }
    }

    fn observe(&mut self, events: &[Event], _: &ProcessTable) {
        for event in events {
            if self.sampler.scope().is_none() {
                self.meter.observe(event, |tid| !self.uncovered.contains(tid));
            }
            self.births += u64::from(matches!(event.kind, EventKind::Fork { .. }));
            match event.kind {
                EventKind::Fork { tid, .. } if self.are_closed => self.uncovered.add(tid),
                EventKind::Fork { parent_tid, tid, .. } => {
                    self.uncovered.remove(tid);
                    self.sampler.thread_started(parent_tid, tid);
                }
                EventKind::Exit { tid } => {
                    self.uncovered.remove(tid);
                    self.sampler.thread_ended(tid);
                }
                EventKind::Observed(Observation::Used { tid, ref usage, cpu }) => {
                    self.usage += usage;
                    let was_uncovered = self.uncovered.charge(tid, Nanos(usage.cpu()));
                    if was_uncovered || cpu.is_some_and(|cpu| !self.sampler.covers_cpu(cpu)) {
                        self.unsampled.push(tid);
                    }
                }
                _ => {}
            }
        }
    }
}
