//! Hands each tracer's records to what times them, and keeps track of when it runs.

use super::calls::{self, Calls};
use super::coverage::Coverages;
use super::syscalls::Syscalls;
use crate::model::{
    Basis, Nanos, Pid, Recorder, Series, SeriesId, TaskId, Tid, Trace, Tracer, Tracing, Unit,
};

#[derive(Default)]
pub struct Traces {
    pub coverage: Coverages,
    pub calls: Calls,
    syscalls: Syscalls,
}

/// The bytes, and the count.
pub fn allocation_series(recorder: &mut Recorder) -> [SeriesId; 2] {
    [(Series::ALLOCATED, Unit::Bytes), (Series::ALLOCATIONS, Unit::Count)]
        .map(|(name, unit)| recorder.series(Series::new(name, unit, Basis::Allocations)))
}

impl Traces {
    pub fn trace(
        &mut self,
        recorder: &mut Recorder,
        (pid, tid, task): (Pid, Tid, TaskId),
        trace: Trace,
        time: Nanos,
    ) {
        self.coverage.of(trace.tracer()).kept += 1;
        match trace {
            Trace::SyscallEnter { number, descriptor } => self.syscalls.enter(tid, number, descriptor, time),
            Trace::SyscallExit { number, result } => {
                self.syscalls.exit(recorder.activity(task), (pid, tid), number, result, time)
            }
            Trace::Call { function, edge, frame } => {
                self.calls.edge(recorder, task, function, edge, frame, time)
            }
        }
    }

    pub fn change(&mut self, recorder: &mut Recorder, tracer: Tracer, state: Tracing, time: Nanos) {
        self.coverage.change(&tracer, &state, time);
        match (&state, &tracer) {
            (Tracing::On, Tracer::Allocations) => _ = allocation_series(recorder),
            (Tracing::On, Tracer::Calls(function)) => _ = calls::series(recorder, function),
            (Tracing::On, _) => {}
            _ => self.interrupt(recorder, &tracer, false),
        }
        if let Tracing::Off(Some(reason)) = state {
            recorder.meta_mut().refusals.insert(tracer, reason);
        } else if recorder.recording().meta.refusals.contains_key(&tracer) {
            recorder.meta_mut().refusals.remove(&tracer);
        }
    }

    pub fn lose(&mut self, recorder: &mut Recorder, tracer: Tracer, count: u64) {
        self.interrupt(recorder, &tracer, true);
        self.coverage.of(tracer).lost += count;
    }

    fn interrupt(&mut self, recorder: &mut Recorder, tracer: &Tracer, is_loss: bool) {
        match tracer {
            Tracer::Syscalls => self.syscalls.interrupt(),
            Tracer::Calls(function) => self.calls.interrupt(recorder, function, is_loss),
            Tracer::Switches | Tracer::Allocations => {}
        }
    }

    pub fn exit(&mut self, recorder: &mut Recorder, tid: Tid, task: TaskId) {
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
