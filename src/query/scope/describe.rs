//! Describes a scope in words: the name of its series, its weights, and notices about its accuracy.

use super::{LabelFilter, RANGE_TOLERANCE, Scope, Window};
use crate::model::{Basis, Coverage, Format, Nanos, Provenance, Series, Tracer, Unit};
use crate::query::share;

impl Scope<'_> {
    /// A sentence on the time that the scope covers, if the user has not asked for just that.
    pub fn range_notice(&self) -> Option<String> {
        let Window::Range(from, to) = self.window else { return None };
        if self.recording.moment() == Some((from, to)) {
            return Some(format!(
                "this is the moment of the trigger, {:.1} to {:.1} s of {:.1} s; --from 0 takes the whole file",
                self.start().seconds(),
                self.end().seconds(),
                self.recording.duration().seconds(),
            ));
        }
        let to = to.min(self.recording.duration());
        let is_off = |asked: Nanos, got: Nanos| asked.0.abs_diff(got.0) > RANGE_TOLERANCE.0;
        (is_off(from, self.start()) || is_off(to, self.end())).then(|| {
            format!(
                "this covers {:.1} to {:.1} s instead of {:.1} to {:.1} s: the recording has that time only in longer steps",
                self.start().seconds(),
                self.end().seconds(),
                from.seconds(),
                to.seconds(),
            )
        })
    }

    /// A notice that the series was traced too sparsely for its weights to count as estimates, if that is so.
    pub fn bursts_notice(&self) -> Option<String> {
        let duty_cycle = self.duty_cycle(self.series_info(self.series)?.tracer()?);
        duty_cycle.lower_bound(0.0)?;
        Some(format!(
            "{} could be traced only in part, so the weights and their shares are rough",
            self.measure()
        ))
    }

    /// Why allocations were traced and yet the unfreed bytes are not known, if that is so.
    pub fn unfreed_gap(&self) -> Option<String> {
        let Coverage { wanted, traced, .. } = self.duty_cycle(Tracer::Allocations).total;
        let series = self.recording.series_of(Basis::Unfreed)?;
        if wanted == Nanos::ZERO || !self.last_with(series).is_empty() {
            return None;
        }
        if traced == wanted {
            return Some("no second has been traced in which every free is known to have been seen".into());
        }
        Some(format!("frees could not be traced for a second on end; {}", self.budget_for_all_frees()))
    }

    fn budget_for_all_frees(&self) -> String {
        let Coverage { traced, cost, .. } = self.duty_cycle(Tracer::Allocations).total;
        // Context switches may take as much again, and from 100 on there is no limit.
        let percent = (share(cost.0 as f64, traced.0 as f64) * 2.0).ceil().clamp(3.0, 100.0);
        format!("tracing all of them takes about --max-overhead {percent}")
    }

    /// Whether the tracer of allocations has paused, so that the unfreed bytes are only those of its last span.
    fn has_missed_frees(&self) -> bool {
        let Coverage { wanted, traced, .. } = self.duty_cycle(Tracer::Allocations).total;
        traced < wanted && self.recording.series_of(Basis::Unfreed).is_some()
    }

    /// Why the unfreed bytes are not known, or not all of them.
    pub fn unfreed_notice(&self) -> Option<String> {
        match self.unfreed_gap() {
            Some(gap) => Some(format!("the unfreed bytes are not known: {gap}")),
            None => self.has_missed_frees().then(|| {
                let budget = self.budget_for_all_frees();
                format!("the unfreed bytes are those of the last burst in which frees were traced; {budget}")
            }),
        }
    }

    /// The recording's warnings, and the scope's own.
    pub fn notices(&self) -> Vec<String> {
        self.range_notice()
            .into_iter()
            .chain(self.bursts_notice())
            .chain(self.unfreed_notice())
            .chain(self.hides_idle().then(|| "waits for work are left out".into()))
            .chain(self.recording.meta.warnings())
            .collect()
    }

    /// Formats a weight in the series' unit, marked if it is an estimate or a bound.
    pub fn show(&self, weight: f64) -> String {
        let is_scaled =
            |series: &Series| series.tracer().is_some_and(|tracer| self.duty_cycle(tracer).is_estimated());
        let is_estimate = self
            .series_info(self.series)
            .is_some_and(|series| series.provenance == Provenance::Estimated || is_scaled(series))
            || self.has_lost_samples(self.series);
        let format = match self.unit() {
            Unit::Nanoseconds => Format::Time,
            Unit::Count => Format::Count,
            Unit::Bytes => Format::Bytes,
        };
        let tracer = self.series_info(self.series).and_then(Series::tracer);
        if let Some(least) = tracer.and_then(|tracer| self.duty_cycle(tracer).lower_bound(weight)) {
            return format!("≥{}", format.show(least.round()));
        }
        let is_unfreed = self.series_info(self.series).is_some_and(|series| series.basis == Basis::Unfreed);
        if is_unfreed && self.has_missed_frees() {
            return format!("≥{}", format.show(weight.round()));
        }
        format!(
            "{}{}",
            if is_estimate { "~" } else { "" },
            format.show(if self.has_fractions() { weight } else { weight.round() })
        )
    }

    /// The name of the quantity that stacks are weighted by, such as `CPU time` or `page-faults`.
    pub fn measure(&self) -> String {
        let Some(series) = self.series_info(self.series).filter(|_| !self.is_cpu_time()) else {
            return "CPU time".into();
        };
        let idle = if self.hides_idle { " less idle" } else { "" };
        let waits_for = if series.basis == Basis::Holders { "who held up waits for" } else { "waits for" };
        match (series.basis, &self.label_filter) {
            (_, Some(LabelFilter::Latency(buckets))) => {
                format!("{} from {}", series.name, Format::Time.show(buckets.start().least().0 as f64))
            }
            (_, Some(LabelFilter::Lock(lock))) => format!("{waits_for} {}", self.recording.locks[*lock]),
            (_, Some(LabelFilter::Endpoint(endpoint))) => {
                format!("{waits_for} {}", self.recording.endpoints[*endpoint])
            }
            (_, Some(LabelFilter::Thread(key))) => format!("{waits_for} thread {}", key.tid),
            (Basis::Calls, None) => format!("calls of {}", series.name),
            (Basis::Waits | Basis::Wall | Basis::Holders | Basis::Blockers, _) => {
                format!("{}{idle}", series.name)
            }
            (Basis::Allocations, _) if series.unit == Unit::Bytes => "native bytes allocated".into(),
            (Basis::Allocations, _) => "native allocations".into(),
            (Basis::Unfreed, _) => "native bytes not freed".into(),
            (Basis::Samples | Basis::Goroutines, _) => series.name.to_string(),
        }
    }
}
