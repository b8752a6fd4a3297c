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
        // A pause that begins with an interval leaves only the whole ones to stand for it.
        let peers = match () {
            _ if self.limited.traced.0 == 0 => &self.total,
            _ if own.traced < own.wanted => &self.limited,
            _ => own,
        };
        let paused = peers.wanted.0.max(1) as f64 / peers.traced.0.max(1) as f64;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Nanos;

    /// Of intervals of 100 ms, each traced for so many.
    fn scales(traced: [u64; 3]) -> [f64; 3] {
        let intervals = traced.map(|millis| {
            let own =
                Coverage { wanted: Nanos::millis(100), traced: Nanos::millis(millis), kept: 0, lost: 0 };
            Arc::new(Interval { coverage: [(Tracer::Syscalls, own)].into(), ..Interval::default() })
        });
        let duty = Duty::of(Tracer::Syscalls, &intervals);
        intervals.map(|interval| duty.scale(&interval))
    }

    #[test]
    fn a_pause_is_made_good_wherever_it_begins() {
        assert_eq!(scales([100, 100, 100]), [1.0; 3]);
        assert_eq!(scales([100, 50, 0])[..2], [1.0, 4.0]);
        assert_eq!(scales([100, 0, 0])[0], 3.0);
    }
}
