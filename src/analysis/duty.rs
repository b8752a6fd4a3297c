//! Makes good what a tracer missed while it was paused, and the records that it lost.

use std::sync::Arc;

use super::share;
use crate::model::{Coverage, Figure, Interval, Tracer};

/// Of one tracer over some intervals.
#[derive(Clone)]
pub struct Duty {
    tracer: Tracer,
    pub total: Coverage,
    /// Of the intervals with a pause. Some have no traced period at all, so they are scaled together.
    limited: Coverage,
}

impl Duty {
    pub fn of(tracer: Tracer, intervals: &[Arc<Interval>]) -> Self {
        let (mut total, mut limited) = (Coverage::default(), Coverage::default());
        for coverage in intervals.iter().filter_map(|interval| interval.coverage.get(&tracer)) {
            total.merge(coverage);
            if coverage.traced < coverage.wanted {
                limited.merge(coverage);
            }
        }
        Self { tracer, total, limited }
    }

    /// What each thing that was seen in `interval` stands for.
    pub fn scale(&self, interval: &Interval) -> f64 {
        let Some(own) = interval.coverage.get(&self.tracer) else { return 1.0 };
        let paused = if own.traced < own.wanted {
            self.limited.wanted.0 as f64 / self.limited.traced.0.max(1) as f64
        } else {
            1.0
        };
        paused * (1.0 + own.lost as f64 / own.kept.max(1) as f64)
    }

    pub fn is_estimated(&self) -> bool {
        self.limited.wanted.0 > 0 || self.total.lost > 0
    }

    /// A count that was scaled.
    pub fn figure(&self, value: f64) -> Figure {
        match self.total.traced.0 {
            0 if self.total.wanted.0 > 0 => {
                Figure::absent("tracing was paused to stay within --max-overhead")
            }
            0 => Figure::absent("it was not traced then"),
            _ => Figure::Measured(value).estimated_if(self.is_estimated()),
        }
    }

    pub fn traced_percent(&self) -> f64 {
        share(self.total.traced.0 as f64, self.total.wanted.0 as f64)
    }
}
