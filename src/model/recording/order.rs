//! The order in which each thread ran and waited. It takes far more room than sums do, so it is kept only for the last
//! seconds, and around spikes.

use std::sync::Arc;

use crate::model::{Nanos, Recording, StackId, TaskId};

/// The order is kept for this much of the newest time.
const KEPT_TIME: Nanos = Nanos::millis(10_000);
/// It is kept for good this long before and after a spike.
pub const SPIKE_SURROUNDINGS: Nanos = Nanos::millis(500);
/// An interval with more slices than this keeps none.
const MAX_SLICES: usize = 32_768;

/// A stretch of one thread's time: a sample and the period before it, or a wait that has been seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slice {
    pub task: TaskId,
    pub start: Nanos,
    pub end: Nanos,
    pub stack: StackId,
}

impl Slice {
    /// Slices are timed in microseconds, which have this many nanoseconds.
    pub const TIME_UNIT: u64 = 1000;

    /// Sorts the slices of the interval from `start` to `end`, and cuts them so that they lie in it and do not overlap.
    ///
    /// A sampled wait is known only to have lasted until the thread's next sample at most, so it ends where that begins.
    pub fn arranged(mut slices: Vec<Self>, start: Nanos, end: Nanos) -> Vec<Self> {
        let inside = |time: Nanos| {
            start + Nanos((time.clamp(start, end) - start).0 / Self::TIME_UNIT * Self::TIME_UNIT)
        };
        slices.sort_unstable();
        let mut arranged = Vec::<Self>::new();
        for slice in slices {
            let slice = Self { start: inside(slice.start), end: inside(slice.end), ..slice };
            match arranged.last_mut().filter(|last| last.task == slice.task && last.end >= slice.start) {
                Some(last) if last.stack == slice.stack => last.end = last.end.max(slice.end),
                Some(last) => {
                    last.end = slice.start;
                    arranged.push(slice);
                }
                None => arranged.push(slice),
            }
        }
        arranged.retain(|slice| slice.end > slice.start);
        if arranged.len() > MAX_SLICES {
            arranged.clear();
        }
        arranged.shrink_to_fit();
        arranged
    }
}

/// Drops the order of the intervals that are neither recent nor near a spike.
pub fn forget_old(recording: &mut Recording) {
    let oldest_kept = recording.duration() - KEPT_TIME;
    let Recording { intervals, spikes, .. } = recording;
    for interval in intervals.iter_mut().filter(|it| it.end <= oldest_kept && !it.order.is_empty()) {
        let mut around = spikes.iter().map(|it| (it.from - SPIKE_SURROUNDINGS, it.to + SPIKE_SURROUNDINGS));
        if !around.any(|(from, to)| interval.start < to && from < interval.end) {
            Arc::make_mut(interval).order = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;
    use crate::model::{Spike, SpikeSubject};

    #[test]
    fn slices_are_cut_to_their_interval_and_to_each_other() {
        let slice = |(task, start, end, stack)| Slice {
            task: TaskId(task),
            start: Nanos::millis(start),
            end: Nanos::millis(end),
            stack: StackId(stack),
        };
        let found =
            [(1, 12, 13, 0), (0, 14, 15, 2), (0, 5, 18, 1), (0, 15, 16, 2), (0, 19, 25, 2)].map(slice);
        assert_eq!(
            Slice::arranged(found.into(), Nanos::millis(10), Nanos::millis(20)),
            [(0, 10, 14, 1), (0, 14, 16, 2), (0, 19, 20, 2), (1, 12, 13, 0)].map(slice)
        );
    }

    #[test]
    fn only_the_last_seconds_and_those_around_a_spike_keep_their_order() {
        let mut run = Fixture::new();
        let thread = run.thread(1, 1, "main");
        let (from, to) = (Nanos::millis(3000), Nanos::millis(3500));
        run.recorder.keep_spikes(vec![Spike { from, to, subject: SpikeSubject::Cpu, peak: to, usual: from }]);
        for _ in 0..200 {
            run.in_order(thread, &[("main;work", 400)]).tick();
        }
        let recording = run.finish();
        let ordered = recording.intervals.iter().filter(|interval| !interval.order.is_empty());
        let starts = Vec::from_iter(ordered.map(|interval| interval.start.0 / 500_000_000));
        assert_eq!(starts, Vec::from_iter((5..8).chain(180..200)));
    }
}
