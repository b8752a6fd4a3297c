//! How far the samples of a scope can be trusted, and what they cost.

use crate::model::{Basis, Figure, Flags, Interval, SeriesId};
use crate::query::{NOT_IN_FILE, Scope};

pub struct Quality {
    pub samples: u64,
    pub lost: u64,
    pub lost_switches: u64,
    /// Percent of samples whose stack reaches its thread's entry point.
    pub whole: Figure,
    /// Percent of samples that are whole only because their outer part was rebuilt.
    pub stitched: Figure,
    /// Percent of samples whose running function has a name.
    pub named: Figure,
    /// stalltop's own CPU time, in percent of one core.
    pub cost: Figure,
}

impl Quality {
    pub fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut samples = 0;
        let mut whole = 0;
        let mut stitched = 0;
        let mut named = 0;
        // Off-CPU samples say nothing about the sampler, so use the CPU samples for such series.
        let series = if matches!(scope.basis(), Basis::Samples | Basis::Allocations) {
            scope.series
        } else {
            SeriesId::PRIMARY
        };
        for (entry, _) in scope.entries(series) {
            let count = u64::from(entry.count);
            let is_named = scope
                .visible_functions(entry.stack)
                .next()
                .is_some_and(|leaf| recording.functions[leaf].unnamed.is_none());
            samples += count;
            whole += if entry.flags.contains(Flags::CUT) { 0 } else { count };
            stitched += if entry.flags.contains(Flags::STITCHED) { count } else { 0 };
            named += if is_named { count } else { 0 };
        }
        let sum = |field: fn(&Interval) -> u64| {
            scope.intervals.iter().fold(0_u64, |sum, at| sum.saturating_add(field(at)))
        };
        let if_known = |is_known: bool, figure| if is_known { figure } else { Figure::absent(NOT_IN_FILE) };
        let of_samples = |count: u64| Figure::ratio(count as f64, samples as f64, 100.0, "no samples");
        Self {
            samples,
            lost: sum(|interval| interval.lost_samples),
            lost_switches: sum(|interval| interval.lost_switches),
            whole: if_known(recording.has_unwind_status(), of_samples(whole)),
            stitched: if_known(recording.has_unwind_status(), of_samples(stitched)),
            named: of_samples(named),
            cost: if_known(
                recording.has_own_cost(),
                Figure::ratio(
                    sum(|interval| interval.cost.0) as f64,
                    scope.length().0 as f64,
                    100.0,
                    "nothing is recorded yet",
                ),
            ),
        }
    }
}
