//! Makes good what a tracer missed while it was paused and the records that it lost, or gives a bound.

use std::sync::Arc;

use super::share;
use crate::model::{Coverage, Figure, Interval, Nanos, Tracer};

/// Fewer events say too little about their rate to be scaled up.
const ENOUGH_EVENTS: f64 = 100.0;
/// A lower bound that rests on scaling is lowered to this part, to allow for chance.
const SURE_PART: f64 = 0.8;
/// With more switch records a second, their own cost slows the switching down by a quarter.
const MAX_SWITCH_RATE: f64 = 200_000.0;

/// How the events of the pauses are known.
#[derive(Clone, Copy, PartialEq)]
enum Knowledge {
    /// Scaling gives an estimate of them.
    Estimate,
    /// Scaling gives no more than there were.
    LowerBound,
    /// Scaling only keeps the proportions right.
    Nothing,
}

/// Of one tracer over some intervals.
#[derive(Clone)]
pub struct Duty {
    tracer: Tracer,
    pub total: Coverage,
    /// The starts of the intervals whose events stand for those of the pauses, in order.
    scaled: Vec<Nanos>,
    /// What each of those events stands for.
    factor: f64,
    /// The most that any event stands for, with the records that were lost.
    largest_scale: f64,
    knowledge: Knowledge,
}

type Covered = (Nanos, Coverage);

fn sum(intervals: &[Covered]) -> Coverage {
    let mut total = Coverage::default();
    for (_, coverage) in intervals {
        total.merge(coverage);
    }
    total
}

fn has_pause(coverage: &Coverage) -> bool {
    coverage.traced < coverage.wanted
}

/// What each record that was kept stands for.
fn with_losses(coverage: &Coverage) -> f64 {
    1.0 + coverage.lost as f64 / coverage.kept.max(1) as f64
}

/// Scales by the time that was not traced. Some intervals have no traced period, so they are scaled together.
fn by_time(all: &[Covered]) -> (Vec<Covered>, f64) {
    let mut peers = Vec::from_iter(all.iter().copied().filter(|own| has_pause(&own.1)));
    // A pause that begins with an interval leaves only the whole ones to stand for it.
    if sum(&peers).traced == Nanos::ZERO {
        peers = all.to_vec();
    }
    let total = sum(&peers);
    (peers, total.wanted.0.max(1) as f64 / total.traced.0.max(1) as f64)
}

/// Scales by what the tracer itself worked out for its pauses. `None` if it has no burst to go by.
fn by_bursts(all: &[Covered], total: &Coverage) -> Option<(Vec<Covered>, f64, Knowledge)> {
    // What led to a first pause, such as a program's start, is no sample of what came after it.
    let later = all.windows(2).filter(|pair| has_pause(&pair[0].1) && has_pause(&pair[1].1));
    let peers = Vec::from_iter(later.map(|pair| pair[1]));
    let seen = sum(&peers).kept.saturating_add(sum(&peers).lost) as f64;
    if seen == 0.0 || total.unseen.pause == Nanos::ZERO {
        return None;
    }
    // The last pause has no burst after it, and the first may have begun before these intervals.
    let stretch = (total.wanted - total.traced).seconds() / total.unseen.pause.seconds();
    let least = seen + total.unseen.least as f64 * stretch.min(1.0);
    let most = seen + total.unseen.most as f64 * stretch;
    Some(match Figure::between(least, most).and_then(|estimate| estimate.value()) {
        Some(estimate) => (peers, estimate / seen, Knowledge::Estimate),
        None => (peers, least / seen, Knowledge::LowerBound),
    })
}

impl Duty {
    pub fn of(tracer: Tracer, intervals: &[Arc<Interval>]) -> Self {
        let all =
            Vec::from_iter(intervals.iter().filter_map(|it| Some((it.start, *it.coverage.get(&tracer)?))));
        let total = sum(&all);
        let (peers, factor, knowledge) = by_bursts(&all, &total).unwrap_or_else(|| {
            let (peers, factor) = by_time(&all);
            let limited = sum(&peers);
            let knowledge = match tracer {
                _ if !has_pause(&total) && total.unseen.most < u64::MAX => Knowledge::Estimate,
                Tracer::Switches if limited.kept as f64 > MAX_SWITCH_RATE * limited.traced.seconds() => {
                    Knowledge::LowerBound
                }
                Tracer::Switches => Knowledge::Estimate,
                _ => Knowledge::Nothing,
            };
            (peers, factor, knowledge)
        });
        let largest_scale = factor * all.iter().map(|own| with_losses(&own.1)).fold(1.0, f64::max);
        Self {
            tracer,
            total,
            scaled: peers.into_iter().map(|peer| peer.0).collect(),
            factor,
            largest_scale,
            knowledge,
        }
    }

    /// What each thing that was seen in `interval` stands for.
    pub fn scale(&self, interval: &Interval) -> f64 {
        let Some(own) = interval.coverage.get(&self.tracer) else { return 1.0 };
        let paused = if self.scaled.binary_search(&interval.start).is_ok() { self.factor } else { 1.0 };
        paused * with_losses(own)
    }

    pub fn is_estimated(&self) -> bool {
        has_pause(&self.total) || self.total.lost > 0 || self.knowledge != Knowledge::Estimate
    }

    /// A scaled `value`, such as bytes, of events whose scaled number is `count`.
    pub fn figure(&self, value: f64, count: f64) -> Figure {
        self.figure_of_seen(value, value / self.largest_scale, count / self.largest_scale)
    }

    /// The same, where it is known that `events` with the value `seen` were traced.
    pub fn figure_of_seen(&self, value: f64, seen: f64, events: f64) -> Figure {
        if self.total.traced == Nanos::ZERO {
            let is_paused = self.total.wanted > Nanos::ZERO;
            return Figure::absent(if is_paused {
                "tracing was paused to stay within --max-overhead"
            } else {
                "it was not traced then"
            });
        }
        let is_by_chance = events < ENOUGH_EVENTS && self.largest_scale > 1.25;
        match self.knowledge {
            Knowledge::Nothing => Figure::AtLeast(seen.round()),
            _ if is_by_chance => Figure::AtLeast(seen.round()),
            Knowledge::LowerBound => Figure::AtLeast(seen.max(value * SURE_PART).round()),
            Knowledge::Estimate => Figure::Measured(value.round()).estimated_if(self.is_estimated()),
        }
    }

    /// The part of a scaled weight that is certain, if the weight is no estimate.
    pub fn lower_bound(&self, weight: f64) -> Option<f64> {
        (self.knowledge != Knowledge::Estimate).then(|| weight / self.largest_scale)
    }

    /// What one record cost the target, on average.
    pub fn price(&self) -> Nanos {
        Nanos(self.total.cost.0 / self.total.kept.max(1))
    }

    pub fn traced_percent(&self) -> f64 {
        share(self.total.traced.0 as f64, self.total.wanted.0 as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Unseen;

    /// Intervals of 100 ms. Each has its traced milliseconds, its events, and the range of those in its pause.
    fn intervals(tracer: &Tracer, rows: &[(u64, u64, Option<[u64; 2]>)]) -> Vec<Arc<Interval>> {
        let interval = |(at, &(millis, kept, range)): (u64, &(u64, u64, Option<[u64; 2]>))| {
            let (wanted, traced) = (Nanos::millis(100), Nanos::millis(millis));
            let unseen = range.map(|[least, most]| Unseen { pause: wanted - traced, least, most });
            let own =
                Coverage { wanted, traced, kept, unseen: unseen.unwrap_or_default(), ..Coverage::default() };
            Arc::new(Interval {
                start: Nanos::millis(100 * at),
                coverage: [(tracer.clone(), own)].into(),
                ..Interval::default()
            })
        };
        (0..).zip(rows).map(interval).collect()
    }

    fn count(tracer: Tracer, rows: &[(u64, u64, Option<[u64; 2]>)]) -> Figure {
        let intervals = intervals(&tracer, rows);
        let duty = Duty::of(tracer, &intervals);
        let scaled =
            intervals.iter().zip(rows).map(|(interval, row)| row.1 as f64 * duty.scale(interval)).sum();
        let seen = rows.iter().map(|row| row.1 as f64).sum();
        duty.figure_of_seen(scaled, seen, seen)
    }

    #[test]
    fn a_pause_of_switch_records_is_made_good_wherever_it_begins() {
        let switches =
            |traced: [u64; 3]| count(Tracer::Switches, &traced.map(|millis| (millis, millis * 10, None)));
        assert_eq!(switches([100, 100, 100]), Figure::Measured(3000.0));
        assert_eq!(switches([100, 50, 0]), Figure::Estimated(3000.0));
        assert_eq!(switches([100, 0, 0]), Figure::Estimated(3000.0));
        assert_eq!(count(Tracer::Switches, &[(10, 5000, None)]), Figure::AtLeast(40_000.0));
    }

    #[test]
    fn a_count_is_an_estimate_only_if_the_pauses_are_known_closely() {
        let calls = |range| count(Tracer::Syscalls, &[(10, 100, Some(range)); 3]);
        assert_eq!(calls([900, 900]), Figure::Estimated(3000.0));
        assert_eq!(calls([900, 90_000]), Figure::AtLeast(2400.0));
        assert_eq!(calls([0, u64::MAX]), Figure::AtLeast(300.0));
    }

    #[test]
    fn few_events_and_those_before_a_last_pause_are_not_scaled() {
        assert_eq!(count(Tracer::Syscalls, &[(10, 2, Some([18, 18])); 3]), Figure::AtLeast(6.0));
        assert_eq!(count(Tracer::Syscalls, &[(50, 5000, None), (0, 0, None)]), Figure::AtLeast(5000.0));
    }

    #[test]
    fn a_probe_that_came_late_gives_a_bound() {
        assert_eq!(count(Tracer::Allocations, &[(100, 500, Some([0, u64::MAX]))]), Figure::AtLeast(500.0));
    }

    #[test]
    fn what_led_to_the_first_pause_does_not_stand_for_it() {
        let intervals =
            intervals(&Tracer::Syscalls, &[(50, 9000, Some([500, 500])), (10, 100, Some([900, 900]))]);
        let duty = Duty::of(Tracer::Syscalls, &intervals);
        assert_eq!([duty.scale(&intervals[0]), duty.scale(&intervals[1])], [1.0, 15.0]);
    }
}
