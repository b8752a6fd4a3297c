//! Measures each interval, and finds those that are far above the median.

use crate::model::{Entry, Interval, Nanos, Spike, SpikeSubject, WaitReason};
use crate::query::{Latency, Scope, WaitKind};

/// A spike is at least this many times the median.
const FACTOR: u64 = 3;
/// A spike also exceeds the median by at least this much: one limit for durations, and one for time per second.
const LEAST_EXCESS_OF_DURATION: Nanos = Nanos::millis(1);
const LEAST_EXCESS_OF_RATE: Nanos = Nanos::millis(200);
/// With fewer intervals, the median is meaningless.
const MIN_INTERVALS: usize = 5;
/// The first intervals and the last can be shorter than this, which is too short to measure a rate.
const MIN_LENGTH: Nanos = Nanos::millis(200);
/// A duration longer than this may have begun in an earlier interval than the one in which it ended.
const LONG_DURATION: Nanos = Nanos::millis(100);

/// The value of one subject in one interval.
#[derive(Clone, Copy)]
pub struct IntervalValue {
    start: Nanos,
    end: Nanos,
    value: Nanos,
}

/// The latency whose maximum `subject` measures, if it measures one.
pub fn latency_of(subject: &SpikeSubject) -> Option<Latency> {
    match subject {
        SpikeSubject::Requests => Some(Latency::Requests),
        SpikeSubject::Span(span) => Some(Latency::Of(span.clone())),
        SpikeSubject::Cpu | SpikeSubject::Blocked => None,
    }
}

/// Every subject that `interval` can have a value of.
pub fn subjects(interval: &Interval) -> impl Iterator<Item = SpikeSubject> {
    let spans = interval.activity.iter().flat_map(|row| row.1.timings.keys());
    let work = spans.filter(|&span| Latency::Of(span.clone()).is_work()).cloned().map(SpikeSubject::Span);
    work.chain([SpikeSubject::Requests, SpikeSubject::Cpu, SpikeSubject::Blocked])
}

pub fn measure(subject: &SpikeSubject, scope: &Scope, interval: &Interval) -> Option<IntervalValue> {
    let measured = |value| IntervalValue { start: interval.start, end: interval.end, value };
    if let Some(kind) = latency_of(subject) {
        return kind.within(scope, interval).percentile(100.0).map(measured);
    }
    let time: f64 = if *subject == SpikeSubject::Cpu {
        scope.activity_in(interval).map(|row| row.1.usage.cpu() as f64).sum()
    } else {
        let waits = interval.track(scope.recording.waits()?)?.entries.among(|task| scope.includes(task));
        let is_held_up = |entry: &Entry| {
            scope.recording.reason(entry.stack) == Some(WaitReason::Disk)
                || scope.wait_kind(entry) == WaitKind::Contended
        };
        waits.filter(is_held_up).map(|entry| entry.weight as f64).sum()
    };
    (interval.length() >= MIN_LENGTH).then(|| measured(Nanos((time / interval.length().seconds()) as u64)))
}

/// Finds the spikes among `measurements`, which are in order of time. `scope` supplies the interval in which a long
/// duration began.
pub fn detect(subject: &SpikeSubject, measurements: &[IntervalValue], scope: &Scope) -> Vec<Spike> {
    if measurements.len() < MIN_INTERVALS {
        return Vec::new();
    }
    let mut values = Vec::from_iter(measurements.iter().map(|measured| measured.value));
    let usual = *values.select_nth_unstable(measurements.len() / 2).1;
    let least_excess = if subject.is_duration() { LEAST_EXCESS_OF_DURATION } else { LEAST_EXCESS_OF_RATE };
    let least = Nanos(usual.0.saturating_mul(FACTOR)).max(usual + least_excess);

    let mut spikes = Vec::<Spike>::new();
    for measured in measurements.iter().filter(|measured| measured.value >= least) {
        let mut from = measured.start;
        if subject.is_duration() && measured.value > LONG_DURATION {
            let began = measured.start - measured.value;
            let first = scope.intervals.partition_point(|interval| interval.end <= began);
            from = scope.intervals.get(first).map_or(from, |interval| interval.start.min(from));
        }
        match spikes.last_mut().filter(|last| last.to >= from) {
            Some(last) => {
                last.to = measured.end;
                last.peak = last.peak.max(measured.value);
            }
            None => spikes.push(Spike {
                from,
                to: measured.end,
                subject: subject.clone(),
                peak: measured.value,
                usual,
            }),
        }
    }
    spikes
}
