//! The moments that stand out from the rest of a recording, and what ran or waited in them.

use super::blame::{Blame, Culprit};
use super::idleness::Purpose;
use super::{Contrast, Latency, Scope, Window};
use crate::model::{Format, Interval, Nanos, Reason, Series, SeriesId, Tempo};

const MOST: usize = 8;
/// A spike is this many times the usual.
const FACTOR: f64 = 3.0;
/// And this many nanoseconds above it: for a duration, and for time in each second.
const LEAST_EXCESS: [f64; 2] = [1e6, 2e8];
/// With fewer, nothing is usual.
const MIN_INTERVALS: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// The longest of them.
    Latency(Latency),
    /// Time in each second: on a CPU, and blocked on a lock or the disk.
    Cpu,
    Blocked,
}

pub struct Spike {
    pub from: Nanos,
    pub to: Nanos,
    pub subject: Subject,
    /// In nanoseconds.
    pub peak: f64,
    pub usual: f64,
    /// What took the most time beyond its usual.
    pub culprit: Option<Culprit>,
}

impl Spike {
    pub fn label(&self) -> String {
        match &self.subject {
            Subject::Latency(kind) => kind.label(),
            Subject::Cpu => "CPU".into(),
            Subject::Blocked => "locks and disk".into(),
        }
    }

    /// The peak and the usual, in their unit.
    pub fn shown(&self) -> [String; 2] {
        [self.peak, self.usual].map(|value| match self.subject {
            Subject::Latency(_) => Format::Time.show(value),
            _ => Format::Percent.show(value / 1e7),
        })
    }
}

impl Subject {
    fn value(&self, scope: &Scope, interval: &Interval) -> Option<f64> {
        let time: f64 = match self {
            Self::Latency(kind) => return Some(kind.within(scope, interval).percentile(100.0)?.0 as f64),
            Self::Cpu => scope.activity_in(interval).map(|row| row.1.usage.cpu() as f64).sum(),
            Self::Blocked => {
                let waits =
                    interval.track(scope.recording.waits()?)?.entries.among(|task| scope.includes(task));
                let is_held_up = |stack| {
                    scope.recording.reason(stack) == Some(Reason::Disk)
                        || scope.purpose(stack) == Purpose::Contended
                };
                waits.filter(|entry| is_held_up(entry.stack)).map(|entry| entry.weight as f64).sum()
            }
        };
        // The first intervals and the last are too short to tell.
        (interval.length() >= Nanos::millis(200)).then(|| time / interval.length().seconds())
    }

    fn spikes(&self, scope: &Scope) -> Vec<Spike> {
        let values: Vec<_> = scope
            .intervals
            .iter()
            .filter_map(|interval| Some((interval, self.value(scope, interval)?)))
            .collect();
        let mut sorted: Vec<_> = values.iter().map(|value| value.1).collect();
        sorted.sort_by(f64::total_cmp);
        let Some(&usual) = sorted.get(sorted.len() / 2).filter(|_| sorted.len() >= MIN_INTERVALS) else {
            return Vec::new();
        };
        let is_duration = matches!(self, Self::Latency(_));
        let least = (usual * FACTOR).max(usual + LEAST_EXCESS[usize::from(!is_duration)]);
        let mut spikes = Vec::<Spike>::new();
        for (interval, peak) in values.into_iter().filter(|value| value.1 >= least) {
            // A duration is known at its end, and may have begun in an earlier interval.
            let from = interval.start - Nanos(if is_duration && peak > 1e8 { peak as u64 } else { 0 });
            let from = scope
                .intervals
                .iter()
                .find(|earlier| earlier.end > from)
                .map_or(from, |earlier| earlier.start);
            match spikes.last_mut().filter(|last| last.to >= from) {
                Some(last) => (last.to, last.peak) = (interval.end, last.peak.max(peak)),
                None => spikes.push(Spike {
                    from,
                    to: interval.end,
                    subject: self.clone(),
                    peak,
                    usual,
                    culprit: None,
                }),
            }
        }
        spikes
    }
}

fn culprit(scope: &Scope, spike: &Spike, usual: &Blame) -> Option<Culprit> {
    let during = scope.within(Window::Range(spike.from, spike.to));
    let function = if let Subject::Latency(kind) = &spike.subject { kind.function() } else { None };
    let slowest = Tempo::of(Nanos(spike.peak as u64 / 2));
    let culprits = match function.and_then(|function| Contrast::of(&during, function, Some(slowest))) {
        Some(contrast) => contrast.culprits,
        None => Blame::of(&during).scaled(1.0 / during.length().seconds()).beyond(usual, scope.recording),
    };
    culprits.into_iter().find(|culprit| spike.subject != Subject::Cpu || culprit.reason.is_none())
}

/// Those of `kinds` first, and the largest first. A moment is listed once.
pub fn spikes<'k>(scope: &Scope, kinds: impl IntoIterator<Item = &'k Latency>) -> Vec<Spike> {
    let wall = scope.recording.series_named(Series::WALL).or(scope.recording.waits());
    let scope = scope.clone().showing(wall.unwrap_or(SeriesId::PRIMARY)).hiding_idle(true);
    let work = kinds.into_iter().filter(|kind| kind.is_work()).cloned().map(Subject::Latency);
    let mut all: Vec<_> =
        work.chain([Subject::Cpu, Subject::Blocked]).flat_map(|subject| subject.spikes(&scope)).collect();
    let rank =
        |spike: &Spike| (matches!(spike.subject, Subject::Latency(_)), (spike.peak - spike.usual) as u64);
    all.sort_by_key(|spike| std::cmp::Reverse(rank(spike)));
    let usual = std::cell::LazyCell::new(|| Blame::of(&scope).scaled(1.0 / scope.length().seconds()));
    let mut spikes = Vec::<Spike>::new();
    for spike in all {
        if spikes.len() < MOST
            && spikes.iter().all(|listed| listed.to <= spike.from || spike.to <= listed.from)
        {
            spikes.push(Spike { culprit: culprit(&scope, &spike, &usual), ..spike });
        }
    }
    spikes
}
