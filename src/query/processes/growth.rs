//! A level over time, such as a resident size or a number of goroutines.

use crate::model::{Basis, Entry, Figure, Interval, Nanos};
use crate::query::Scope;

/// A rate needs this much time between the first value and the last.
const MIN_SPAN: Nanos = Nanos::millis(900);
/// Growth is steady if each of this many parts of at least this much time has its share of it.
const PARTS: u64 = 4;
const MIN_STEADY_SPAN: Nanos = Nanos::millis(2400);
/// That share is at least this fraction of an even one.
const MIN_PART: f64 = 0.4;

/// Each value holds from its time until the next, and the last one until the end.
pub struct Growth {
    values: Vec<(Nanos, f64)>,
    end: Nanos,
}

impl Growth {
    pub(super) fn new(values: Vec<(Nanos, f64)>, end: Nanos) -> Self {
        Self { values, end }
    }

    pub fn values(&self) -> &[(Nanos, f64)] {
        &self.values
    }

    /// The value at `time`, unless that is before the first.
    pub fn at(&self, time: Nanos) -> Option<f64> {
        Some(self.values[..self.values.partition_point(|value| value.0 <= time)].last()?.1)
    }

    pub fn last(&self) -> f64 {
        self.values.last().map_or(0.0, |value| value.1)
    }

    pub fn increase(&self) -> f64 {
        self.last() - self.values.first().map_or(0.0, |value| value.1)
    }

    pub fn span(&self) -> Nanos {
        self.end - self.values.first().map_or(self.end, |value| value.0)
    }

    pub fn per_second(&self) -> Figure {
        if self.span() < MIN_SPAN {
            return Figure::absent("it has been watched for under a second");
        }
        Figure::Measured(self.increase() / self.span().seconds())
    }

    /// The values at the ends of `count` equal steps.
    pub fn steps(&self, count: u64) -> Vec<f64> {
        let step = self.span().0 / count.max(1);
        (0..count).rev().filter_map(|back| self.at(self.end - Nanos(back * step))).collect()
    }

    /// Whether it has risen all the time, and not in one step or only at first, as a cache or a pool does.
    pub fn is_steady(&self) -> bool {
        let values =
            Vec::from_iter(self.values.first().map(|first| first.1).into_iter().chain(self.steps(PARTS)));
        let least = self.increase() / PARTS as f64 * MIN_PART;
        self.span() >= MIN_STEADY_SPAN
            && least > 0.0
            && values.windows(2).all(|pair| pair[1] - pair[0] >= least)
    }
}

/// The number of those goroutines in `scope` that `is_wanted` accepts, or `None` if it has no goroutines at all.
pub fn goroutine_growth(scope: &Scope, mut is_wanted: impl FnMut(&Entry) -> bool) -> Option<Growth> {
    let series = scope.recording.series_of(Basis::Goroutines)?;
    let mut count = |interval: &Interval| {
        let mut entries = interval.track(series)?.entries.among(|task| scope.includes(task)).peekable();
        entries.peek().filter(|_| interval.millis() > 0)?;
        let sum: f64 = entries.filter(&mut is_wanted).map(|entry| entry.weight as f64).sum();
        Some((interval.end, sum / interval.millis() as f64))
    };
    let values = Vec::from_iter(scope.intervals.iter().filter_map(|interval| count(interval)));
    (!values.is_empty()).then(|| Growth::new(values, scope.end()))
}

pub fn goroutine_count(scope: &Scope) -> Option<Growth> {
    goroutine_growth(scope, |_| true)
}
