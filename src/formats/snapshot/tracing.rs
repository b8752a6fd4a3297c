//! The section with what tracing cost and what it missed. Its lists follow those of the timeline, item for item.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::timeline::StoredHistogram;
use crate::model::{Interval, Nanos, Recording, Tracer, Unseen};

#[derive(Serialize, Deserialize)]
pub struct Tracing(Vec<StoredInterval>);

#[derive(Serialize, Deserialize)]
struct StoredInterval {
    /// For each tracer: its cost, the paused time accounted for, and the fewest and the most events in that time.
    coverage: Vec<[u64; 4]>,
    /// For each timing of each thread, the lower ends of its durations.
    shortest: Vec<StoredHistogram>,
}

impl Tracing {
    /// `None` if no probe and no system call was traced.
    pub fn of(recording: &Recording) -> Option<Self> {
        let mut tracers = recording.intervals.iter().flat_map(|interval| interval.coverage.keys());
        tracers.find(|tracer| **tracer != Tracer::Switches)?;
        let store = |interval: &Arc<Interval>| {
            let coverage = interval.coverage.values();
            let timings = interval.activity.iter().flat_map(|row| row.1.timings.values());
            StoredInterval {
                coverage: coverage
                    .map(|it| [it.cost.0, it.unseen.pause.0, it.unseen.least, it.unseen.most])
                    .collect(),
                shortest: timings.map(|timing| StoredHistogram::of(&timing.shortest)).collect(),
            }
        };
        Some(Self(recording.intervals.iter().map(store).collect()))
    }

    /// `None` if it does not match the timeline.
    pub fn restore(self, recording: &mut Recording) -> Option<()> {
        if self.0.len() != recording.intervals.len() {
            return None;
        }
        for (interval, stored) in recording.intervals.iter_mut().zip(self.0) {
            let interval = Arc::make_mut(interval);
            let mut figures = stored.coverage.into_iter();
            for coverage in interval.coverage.values_mut() {
                let [cost, pause, least, most] = figures.next()?;
                coverage.cost = Nanos(cost);
                coverage.unseen = Unseen { pause: Nanos(pause), least, most };
            }
            let mut histograms = stored.shortest.into_iter();
            for timing in interval.activity.iter_mut().flat_map(|row| row.1.timings.values_mut()) {
                timing.shortest = histograms.next()?.restore();
            }
        }
        Some(())
    }
}
