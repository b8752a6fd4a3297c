//! The moments that stand out from the rest of a recording, and what ran or waited in them.

mod detect;
mod tracker;

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;

pub use self::tracker::SpikeTracker;
use super::{Attribution, Contributor, Latency, Scope, SlowCalls, Window};
use crate::model::{Format, LatencyBucket, Meta, Nanos, Series, SeriesId, Spike, SpikeSubject};

pub struct ExplainedSpike {
    pub spike: Spike,
    /// The function whose time exceeded its usual time by the most.
    pub contributor: Option<Contributor>,
}

impl ExplainedSpike {
    /// The latency whose maximum spiked, if the spike is in one.
    pub fn latency(&self) -> Option<Latency> {
        detect::latency_of(&self.spike.subject)
    }

    /// The name of what spiked, for JSON.
    pub fn name(&self) -> String {
        match self.latency() {
            Some(kind) => kind.name(),
            None if self.spike.subject == SpikeSubject::Cpu => "CPU".into(),
            None => "locks and disk".into(),
        }
    }

    /// The name for the screen and the report, marked if the latency is an estimate.
    pub fn label(&self) -> String {
        self.latency().map_or_else(|| self.name(), |kind| kind.label())
    }

    /// Formats the peak and the usual value.
    pub fn shown(&self) -> [String; 2] {
        [self.spike.peak, self.spike.usual].map(|value| {
            if self.spike.subject.is_duration() {
                Format::Time.show(value.0 as f64)
            } else {
                Format::Percent.show(value.seconds() * 100.0)
            }
        })
    }

    /// The start of the spike in RFC 3339 and UTC, if the recording has a date.
    pub fn clock_time(&self, meta: &Meta) -> Option<String> {
        (meta.started > 0).then(|| meta.clock_time(self.spike.from))
    }
}

fn contributor(scope: &Scope, spike: &Spike, usual: &Attribution) -> Option<Contributor> {
    let during = scope.within(Window::Range(spike.from, spike.to));
    let kind = detect::latency_of(&spike.subject);
    let slowest = LatencyBucket::of(Nanos(spike.peak.0 / 2));
    let calls = kind
        .as_ref()
        .and_then(Latency::function)
        .and_then(|name| SlowCalls::of(&during, name, Some(slowest)));
    let contributors = match calls {
        Some(calls) => calls.contributors,
        None => per_second(&during).beyond(usual, scope.recording),
    };
    contributors
        .into_iter()
        .find(|contributor| spike.subject != SpikeSubject::Cpu || contributor.reason.is_none())
}

fn per_second(scope: &Scope) -> Attribution {
    Attribution::of(scope).scaled(1.0 / scope.length().seconds())
}

/// Ranks spikes in durations first, and then by size.
fn rank(spike: &Spike) -> Reverse<(bool, Nanos)> {
    Reverse((spike.subject.is_duration(), spike.excess()))
}

/// The spikes that stand out within `scope`, whether or not they were detected while recording.
fn found_in(scope: &Scope) -> Vec<Spike> {
    let subjects: BTreeSet<_> =
        scope.intervals.iter().flat_map(|interval| detect::subjects(interval)).collect();
    let mut spikes = Vec::new();
    for subject in subjects {
        let measurements =
            scope.intervals.iter().filter_map(|interval| detect::measure(&subject, scope, interval));
        spikes.extend(detect::detect(&subject, &Vec::from_iter(measurements), scope));
    }
    spikes
}

/// The spikes of `scope`, most important first. Of overlapping spikes, only one is listed.
pub fn spikes(scope: &Scope) -> Vec<ExplainedSpike> {
    explain(scope, |kept| kept.from < scope.end() && scope.start() < kept.to)
}

/// The spikes of `scope`, and those that were detected at any other time of the recording.
pub fn spikes_at_any_time(scope: &Scope) -> Vec<ExplainedSpike> {
    explain(scope, |_| true)
}

fn explain(scope: &Scope, is_wanted: impl Fn(&Spike) -> bool) -> Vec<ExplainedSpike> {
    let recording = scope.recording;
    let wall = recording.series_named(Series::WALL).or(recording.waits());
    let scope = scope.clone().showing(wall.unwrap_or(SeriesId::PRIMARY)).hiding_idle(true);
    // The stored spikes were measured over all threads. They come first, because they were detected at full
    // resolution.
    let mut kept = recording.spikes.clone();
    kept.retain(|spike| scope.is_unfiltered() && is_wanted(spike));
    kept.sort_by_key(rank);
    let mut found = found_in(&scope);
    found.sort_by_key(rank);

    let usual_in_recording = LazyCell::new(|| per_second(&scope.within(Window::Whole)));
    let usual_in_scope = LazyCell::new(|| per_second(&scope));
    let mut listed = Vec::<ExplainedSpike>::new();
    let kept_count = kept.len();
    for (at, spike) in kept.into_iter().chain(found).enumerate() {
        if listed.len() < tracker::MAX_KEPT && listed.iter().all(|other| !other.spike.overlaps(&spike)) {
            let usual = if at < kept_count { &*usual_in_recording } else { &*usual_in_scope };
            listed.push(ExplainedSpike { contributor: contributor(&scope, &spike, usual), spike });
        }
    }
    listed.sort_by_key(|explained| rank(&explained.spike));
    listed
}
