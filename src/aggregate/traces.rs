//! Hands each tracer's records to what times them, and keeps track of when it runs.

use super::calls::{self, Calls};
use super::coverage::Coverages;
use super::probe_costs::{ProbeCosts, Stamp};
use super::samples::allocation_series;
use super::syscalls::Syscalls;
use super::threads::Threads;
use super::unfreed::{Unfreed, unfreed_series};
use crate::model::{Hit, Nanos, Pid, Recorder, SeriesId, Span, TaskId, Tid, Trace, Tracer, Tracing};

#[derive(Default)]
pub struct Traces {
    pub coverage: Coverages,
    pub calls: Calls,
    pub costs: ProbeCosts,
    pub syscalls: Syscalls,
    pub unfreed: Unfreed,
}

impl Traces {
    /// Counts one record, and what it cost its thread.
    pub fn charge(&mut self, tracer: Tracer, tid: Tid, hit: Hit, time: Nanos) -> Stamp {
        let is_counted = tracer != Tracer::Allocations || hit == Hit::Allocation;
        let coverage = self.coverage.of(tracer);
        // Allocations are scaled up by their own number, without their returns and frees.
        coverage.kept += u64::from(is_counted);
        coverage.cost += self.costs.typical(hit);
        self.costs.hit(tid, hit, time)
    }

    pub fn trace(
        &mut self,
        recorder: &mut Recorder,
        (pid, tid, task): (Pid, Tid, TaskId),
        trace: Trace,
        time: Nanos,
    ) {
        let stamp = self.charge(trace.tracer(), tid, trace.hit(), time);
        match trace {
            Trace::SyscallEnter { number, descriptor } => self.syscalls.enter(number, descriptor, stamp),
            Trace::SyscallExit { number, result } => {
                self.syscalls.exit(recorder.activity(task), pid, number, result, stamp)
            }
            Trace::Call { function, edge, frame, .. } => {
                self.calls.edge(recorder, task, function, edge, frame, stamp)
            }
            Trace::Allocated { address, frame, .. } => self.unfreed.returned(pid, task, frame, address),
            Trace::Freed { address, .. } => self.unfreed.freed(pid, address),
        }
    }

    pub fn change(
        &mut self,
        recorder: &mut Recorder,
        threads: &Threads,
        tracer: Tracer,
        state: Tracing,
        time: Nanos,
    ) {
        self.coverage.change(&tracer, &state, time);
        match (&state, &tracer) {
            (Tracing::On, Tracer::Allocations) => self.unfreed.start(time),
            (Tracing::Paused, Tracer::Allocations) => self.unfreed.pause(),
            (_, Tracer::Allocations) => self.unfreed.stop(),
            _ => {}
        }
        match (&state, &tracer) {
            (Tracing::On, Tracer::Allocations) => {
                allocation_series(recorder);
                unfreed_series(recorder);
            }
            (Tracing::On, Tracer::Calls(function)) => _ = calls::series(recorder, function),
            (Tracing::On, _) => {}
            _ => {
                for (span, start) in self.interrupt(&tracer) {
                    if let Some(task) = threads.task(start.tid) {
                        let so_far = self.costs.at(start.tid, time).since(start);
                        recorder.activity(task).timing(span).shortest.record(so_far.least);
                    }
                }
            }
        }
        if let Tracing::Off(Some(reason)) = state {
            recorder.meta_mut().refusals.insert(tracer, reason);
        } else if recorder.recording().meta.refusals.contains_key(&tracer) {
            recorder.meta_mut().refusals.remove(&tracer);
        }
    }

    pub fn lose(&mut self, recorder: &mut Recorder, tracer: Tracer, count: u64, time: Nanos) {
        if tracer == Tracer::Allocations {
            self.unfreed.restart(time);
        }
        if let Tracer::Calls(function) = &tracer {
            self.calls.lose(recorder, function);
        }
        self.interrupt(&tracer);
        self.coverage.of(tracer).lost += count;
    }

    /// Forgets what is in progress, and returns each with its start.
    fn interrupt(&mut self, tracer: &Tracer) -> Vec<(Span, Stamp)> {
        match tracer {
            Tracer::Syscalls => self.syscalls.interrupt(),
            Tracer::Calls(function) => self.calls.interrupt(function),
            Tracer::Switches | Tracer::Allocations => Vec::new(),
        }
    }

    pub fn exit(&mut self, recorder: &mut Recorder, tid: Tid, task: TaskId) {
        self.costs.forget(tid);
        self.calls.seen_at(recorder, task, u64::MAX);
        if let Some(span) = self.syscalls.abandon(tid) {
            recorder.activity(task).timing(span).missed += 1;
        }
    }

    pub fn tick(&mut self, recorder: &mut Recorder, waits: SeriesId, end: Nanos) {
        self.calls.tick(recorder, waits, end);
        self.syscalls.tick();
    }
}
