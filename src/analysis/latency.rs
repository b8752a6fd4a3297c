//! The durations that have a histogram.

use std::collections::{BTreeMap, BTreeSet};

use super::Scope;
use super::duty::Duty;
use super::rates::NOT_IN_FILE;
use crate::model::{Ability, Basis, Figure, Format, Histogram, Interval, Span, Text, Timing, Tracer};

pub const NO_LOAD: &str = "no load is running; add --load URL";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Latency {
    Requests,
    /// The same from when they were sent, if the load had a set rate.
    Sent,
    Of(Span),
}

/// What is known of one kind.
pub struct Durations {
    /// Of those that were seen.
    pub histogram: Histogram,
    /// These are scaled to the whole time, if only a part of it was traced.
    pub count: Figure,
    pub per_second: Figure,
    pub bytes: Figure,
    pub missed: u64,
    pub nested: u64,
    /// Unless it is the load generator's.
    pub duty: Option<Duty>,
}

impl Durations {
    /// What else there is to say, in a few words each.
    pub fn remarks(&self) -> Vec<String> {
        let counted = |count: u64, what: &str| {
            (count > 0).then(|| format!("{} {what}", Format::Count.show(count as f64)))
        };
        let duty = self.duty.as_ref();
        let traced = duty
            .filter(|duty| duty.total.traced < duty.total.wanted)
            .map(|duty| format!("{} traced", Format::Percent.show(duty.traced_percent())));
        let bytes = (self.bytes.value() > Some(0.0)).then(|| self.bytes.show(Format::Bytes));
        let lost = counted(duty.map_or(0, |duty| duty.total.lost), "records lost");
        [bytes, traced, counted(self.missed, "with no end seen"), counted(self.nested, "nested"), lost]
            .into_iter()
            .flatten()
            .collect()
    }
}

#[derive(Default)]
struct Sum {
    timing: Timing,
    count: f64,
    bytes: f64,
}

impl Sum {
    fn add(&mut self, timing: &Timing, scale: f64) {
        self.timing.merge(timing);
        self.count += timing.histogram.count().saturating_add(timing.missed) as f64 * scale;
        self.bytes += timing.bytes as f64 * scale;
    }

    fn finish(self, duty: &Duty) -> Durations {
        let Timing { histogram, missed, nested, .. } = self.timing;
        let (count, bytes) = (duty.figure(self.count.round()), duty.figure(self.bytes.round()));
        let per_second = duty.figure(self.count / duty.total.wanted.seconds());
        Durations { histogram, count, per_second, bytes, missed, nested, duty: Some(duty.clone()) }
    }
}

/// Every span of one tracer.
pub fn spans(scope: &Scope, tracer: Tracer) -> BTreeMap<Span, Durations> {
    let (duty, mut sums) = (scope.duty(tracer.clone()), BTreeMap::<&Span, Sum>::new());
    for interval in scope.intervals {
        let scale = duty.scale(interval);
        for (span, timing) in scope
            .activity_in(interval)
            .flat_map(|row| &row.1.timings)
            .filter(|found| found.0.tracer() == tracer)
        {
            sums.entry(span).or_default().add(timing, scale);
        }
    }
    sums.into_iter().map(|(span, sum)| (span.clone(), sum.finish(&duty))).collect()
}

impl Latency {
    pub const RUNQUEUE: Self = Self::Of(Span::Runqueue);

    pub fn label(&self) -> String {
        match self {
            Self::Requests => "requests".into(),
            Self::Sent => "service time".into(),
            Self::Of(Span::Service) => "~service time".into(),
            Self::Of(Span::Call(function)) => function.to_string(),
            Self::Of(Span::Runqueue) => "run-queue waits".into(),
            Self::Of(Span::Wakeup) => "wake-ups".into(),
            Self::Of(Span::Blocked) => "blocked time".into(),
            Self::Of(Span::Syscall(name)) => format!("syscall {name}"),
        }
    }

    /// Which durations it covers.
    pub fn meaning(&self) -> &'static str {
        match self {
            Self::Requests => "due until answered",
            Self::Sent => "sent until answered",
            Self::Of(Span::Service) => "read until the next write",
            Self::Of(Span::Call(_)) => "entry until return",
            Self::Of(Span::Runqueue) => "preempted until running",
            Self::Of(Span::Wakeup) => "woken until running",
            Self::Of(Span::Blocked) => "asleep until running",
            Self::Of(Span::Syscall(_)) => "entry until exit",
        }
    }

    /// The timed function.
    pub fn function(&self) -> Option<&Text> {
        if let Self::Of(Span::Call(function)) = self { Some(function) } else { None }
    }

    /// It is that of a whole piece of work, and not of a step in it.
    pub fn is_work(&self) -> bool {
        matches!(self, Self::Requests | Self::Of(Span::Service | Span::Call(_)))
    }

    /// Of the threads in `scope`, during any one interval.
    pub fn within(&self, scope: &Scope, interval: &Interval) -> Histogram {
        let mut total = Histogram::default();
        match self {
            Self::Requests => interval.requests.iter().for_each(|requests| total.merge(&requests.latency)),
            Self::Sent => interval.requests.iter().for_each(|requests| total.merge(&requests.service)),
            Self::Of(span) => scope
                .activity_in(interval)
                .filter_map(|row| row.1.timings.get(span))
                .for_each(|timing| total.merge(&timing.histogram)),
        }
        total
    }
}

fn requests(scope: &Scope, kind: &Latency) -> Result<Durations, Text> {
    scope.intervals.iter().find(|interval| interval.requests.is_some()).ok_or(NO_LOAD)?;
    let mut histogram = Histogram::default();
    scope.intervals.iter().for_each(|interval| histogram.merge(&kind.within(scope, interval)));
    let count = histogram.count() as f64;
    let per_second = Figure::ratio(count, scope.length().seconds(), 1.0, NO_LOAD);
    Ok(Durations {
        histogram,
        count: Figure::Measured(count),
        per_second,
        bytes: Figure::absent("only system calls have bytes"),
        missed: 0,
        nested: 0,
        duty: None,
    })
}

/// Each kind with its durations, or why there are none. The system calls come last, the most frequent first.
pub fn latencies(scope: &Scope) -> Vec<(Latency, Result<Durations, Text>)> {
    let (recording, meta) = (scope.recording, &scope.recording.meta);
    let series = recording
        .series
        .iter()
        .filter(|series| series.basis == Basis::Calls)
        .filter_map(|series| series.tracer());
    let tracers: BTreeSet<_> = series.chain(meta.refusals.keys().cloned()).collect();
    let mut wanted = vec![Span::Runqueue, Span::Wakeup, Span::Blocked];
    wanted.extend(tracers.iter().filter_map(|tracer| {
        if let Tracer::Calls(function) = tracer { Some(Span::Call(function.clone())) } else { None }
    }));
    wanted.extend(
        (tracers.contains(&Tracer::Syscalls) || scope.duty(Tracer::Syscalls).total.wanted.0 > 0)
            .then_some(Span::Service),
    );
    wanted.sort();

    let tracers: BTreeSet<_> = wanted.iter().map(Span::tracer).collect();
    let mut found: BTreeMap<_, _> = tracers.into_iter().flat_map(|tracer| spans(scope, tracer)).collect();
    let sent = meta.settings.contains_key(&"rate".into()).then_some(Latency::Sent);
    let of_load = [Latency::Requests].into_iter().chain(sent);
    let mut all = Vec::from_iter(of_load.map(|kind| (kind.clone(), requests(scope, &kind))));
    for span in wanted {
        let gap = match span {
            _ if meta.is_imported() => Some(NOT_IN_FILE.into()),
            Span::Runqueue | Span::Blocked => {
                meta.access.gap(Ability::Switches).map(|gap| format!("no switch records: {}", gap.reason))
            }
            Span::Wakeup => {
                meta.access.gap(Ability::Wakeups).map(|gap| format!("no wake-up records: {}", gap.reason))
            }
            _ => {
                meta.refusals.get(&span.tracer()).map(|why| format!("cannot {}: {why}", span.tracer().task()))
            }
        };
        let none = || {
            gap.map_or_else(|| Ok(Sum::default().finish(&scope.duty(span.tracer()))), |why| Err(why.into()))
        };
        all.push((Latency::Of(span.clone()), found.remove(&span).map_or_else(none, Ok)));
    }
    let mut syscalls = Vec::from_iter(found);
    syscalls.sort_by_key(|(_, durations)| std::cmp::Reverse(durations.histogram.count()));
    all.extend(syscalls.into_iter().map(|(span, durations)| (Latency::Of(span), Ok(durations))));
    all
}
