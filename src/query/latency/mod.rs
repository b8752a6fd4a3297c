//! Latency histograms: of the load's requests, timed functions, system calls and the scheduler.

mod slow_calls;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

pub use self::slow_calls::{SlowCalls, growth};
use crate::model::{Ability, Basis, Figure, Format, Histogram, Interval, Span, Text, Timing, Tracer};
use crate::query::scope::{DutyCycle, TracedAmount};
use crate::query::{NO_LOAD, NOT_IN_FILE, Rates, Scope};

/// A duration counts as measured if its upper and lower bounds are within this factor.
const EXACT: f64 = 1.05;
/// Waits for a CPU matter from this percentage of a core on, and other waits make a histogram from this number on.
const QUEUED_PERCENT: f64 = 10.0;
const LEAST_WAITS: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Latency {
    Requests,
    /// The load's requests, timed from when they were sent. It exists only if the load had a set rate.
    Sent,
    Of(Span),
}

/// The durations of one kind of [`Latency`].
pub struct Durations {
    /// The durations that were traced. Where the cost of probes makes them uncertain, these are their upper bounds.
    pub histogram: Histogram,
    /// Their lower bounds, as in [`Timing`].
    shortest: Histogram,
    /// The mean number of durations that each traced one stands for.
    pub scale: f64,
    /// These are scaled to the whole time, if only a part of it was traced.
    pub count: Figure,
    pub per_second: Figure,
    pub bytes: Figure,
    pub missed: u64,
    pub nested: u64,
    /// The tracer's duty cycle. The load generator's durations have none.
    pub duty_cycle: Option<DutyCycle>,
}

impl Durations {
    /// Returns `None` if there are no durations.
    pub fn percentile(&self, percent: f64) -> Option<Figure> {
        if self.shortest.count() == 0 {
            return Some(Figure::Measured(self.histogram.percentile(percent)?.0 as f64));
        }
        let rank = self.shortest.rank(percent);
        let least = self.shortest.nth(rank)?.0 as f64;
        // The longest of all may have fallen into a pause.
        let is_open = percent >= 100.0 && self.duty_cycle.as_ref().is_some_and(DutyCycle::is_estimated);
        Some(match self.histogram.nth(rank).filter(|_| !is_open).map(|most| most.0 as f64) {
            Some(most) if self.may_be_of_probes(percent, most) => Figure::AtMost(most),
            Some(most) if most <= least * EXACT => Figure::Measured(most),
            Some(most) => Figure::between(least, most).unwrap_or(Figure::AtMost(most)),
            None if least > 0.0 => Figure::AtLeast(least),
            None => Figure::absent("the longest were not traced to their end"),
        })
    }

    /// Whether the probes themselves may have caused this percentile. They make a short call many times longer, so
    /// it meets many more interrupts and preemptions. A tail that holds less time than the probes took may consist
    /// only of those.
    fn may_be_of_probes(&self, percent: f64, duration: f64) -> bool {
        let probes =
            self.duty_cycle.as_ref().map_or(0.0, |duty_cycle| 2.0 * duty_cycle.cost_per_record().0 as f64);
        let median = self.histogram.percentile(50.0).unwrap_or_default().0 as f64;
        let is_in_tail = percent < 100.0 && duration > 2.0 * median;
        is_in_tail && median < probes && duration * (1.0 - percent / 100.0) < probes
    }

    /// A percentile as text, with a dash if there are no durations.
    pub fn show(&self, percent: f64) -> String {
        self.percentile(percent).map_or("-".into(), |figure| figure.show(Format::Time))
    }

    /// Whether most durations are too short to be told from the cost of their probes.
    pub fn are_upper_bounds(&self) -> bool {
        matches!(self.percentile(50.0), Some(Figure::AtMost(_)))
    }

    /// Short remarks on how the durations were traced.
    pub fn remarks(&self) -> Vec<String> {
        let counted = |count: u64, what: &str| {
            (count > 0).then(|| format!("{} {what}", Format::Count.show(count as f64)))
        };
        let duty_cycle = self.duty_cycle.as_ref();
        let traced = duty_cycle
            .filter(|duty_cycle| duty_cycle.total.traced < duty_cycle.total.wanted)
            .map(|duty_cycle| format!("{} traced", Format::Percent.show(duty_cycle.traced_percent())));
        let has_bytes = matches!(self.bytes, Figure::Measured(bytes) | Figure::Estimated(bytes) | Figure::AtLeast(bytes) if bytes > 0.0);
        let bytes = has_bytes.then(|| self.bytes.show(Format::Bytes));
        let lost = counted(duty_cycle.map_or(0, |duty_cycle| duty_cycle.total.lost), "records lost");
        let bounds = self.are_upper_bounds().then(|| "too short to time exactly".into());
        [
            bytes,
            traced,
            bounds,
            counted(self.missed, "with no end seen"),
            counted(self.nested, "nested"),
            lost,
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

#[derive(Default)]
struct Sum {
    timing: Timing,
    count: TracedAmount,
    bytes: TracedAmount,
}

impl Sum {
    fn add(&mut self, timing: &Timing, interval: &Interval) {
        self.timing.merge(timing);
        self.count.add(interval, timing.count());
        self.bytes.add(interval, timing.bytes);
    }

    fn finish(self, duty_cycle: &DutyCycle) -> Durations {
        let seen = self.count.total();
        let Timing { histogram, shortest, missed, nested, .. } = self.timing;
        let count = duty_cycle.figure(&self.count, seen);
        let bytes = duty_cycle.figure(&self.bytes, seen);
        let seconds = duty_cycle.total.wanted.seconds();
        let per_second = match count {
            Figure::Measured(count) => Figure::Measured(count / seconds),
            Figure::Estimated(count) => Figure::Estimated(count / seconds),
            Figure::AtLeast(count) => Figure::AtLeast(count / seconds),
            _ => count.clone(),
        };
        let scale = if seen > 0.0 { duty_cycle.scaled(&self.count) / seen } else { 1.0 };
        Durations {
            histogram,
            shortest,
            scale,
            count,
            per_second,
            bytes,
            missed,
            nested,
            duty_cycle: Some(duty_cycle.clone()),
        }
    }
}

/// The durations of every span that `tracer` measures.
pub fn spans(scope: &Scope, tracer: Tracer) -> BTreeMap<Span, Durations> {
    let duty_cycle = scope.duty_cycle(tracer.clone());
    let mut sums = BTreeMap::<&Span, Sum>::new();
    for interval in scope.intervals {
        for (span, timing) in scope
            .activity_in(interval)
            .flat_map(|row| &row.1.timings)
            .filter(|found| found.0.tracer().as_ref() == Some(&tracer))
        {
            sums.entry(span).or_default().add(timing, interval);
        }
    }
    sums.into_iter().map(|(span, sum)| (span.clone(), sum.finish(&duty_cycle))).collect()
}

impl Latency {
    pub const RUNQUEUE: Self = Self::Of(Span::Runqueue);

    /// The name in files and options.
    pub fn name(&self) -> String {
        match self {
            Self::Requests => "requests".into(),
            Self::Sent | Self::Of(Span::Service) => "service time".into(),
            Self::Of(Span::Call(function)) => function.to_string(),
            Self::Of(Span::GcPause) => "GC pauses".into(),
            Self::Of(Span::Runqueue) => "run-queue waits".into(),
            Self::Of(Span::Wakeup) => "wake-ups".into(),
            Self::Of(Span::Blocked) => "blocked time".into(),
            Self::Of(Span::Syscall(name)) => format!("syscall {name}"),
        }
    }

    /// The name on the screen and in the report, marked with `~` if the latency is only an estimate.
    pub fn label(&self) -> String {
        if *self == Self::Of(Span::Service) { format!("~{}", self.name()) } else { self.name() }
    }

    /// Says where each duration begins and ends.
    pub fn meaning(&self) -> &'static str {
        match self {
            Self::Requests => "due until answered",
            Self::Sent => "sent until answered",
            Self::Of(Span::Service) => "read until the next write",
            Self::Of(Span::Call(_)) => "entry until return",
            Self::Of(Span::GcPause) => "stopped until resumed",
            Self::Of(Span::Runqueue) => "preempted until running",
            Self::Of(Span::Wakeup) => "woken until running",
            Self::Of(Span::Blocked) => "asleep until running",
            Self::Of(Span::Syscall(_)) => "entry until exit",
        }
    }

    /// The name of the timed function, if this is the latency of one.
    pub fn function(&self) -> Option<&Text> {
        if let Self::Of(Span::Call(function)) = self { Some(function) } else { None }
    }

    /// Whether this is the latency of a whole piece of work, rather than of one step in it.
    pub fn is_work(&self) -> bool {
        matches!(self, Self::Requests | Self::Of(Span::Service | Span::Call(_)))
    }

    pub fn histogram(&self, scope: &Scope) -> Histogram {
        let mut histogram = Histogram::default();
        for interval in scope.intervals {
            histogram.merge(&self.within(scope, interval));
        }
        histogram
    }

    /// The histogram of the scope's threads during `interval`, which may lie outside of the scope.
    pub fn within(&self, scope: &Scope, interval: &Interval) -> Histogram {
        let mut total = Histogram::default();
        match self {
            Self::Requests | Self::Sent => {
                if let Some(requests) = &interval.requests {
                    total.merge(if *self == Self::Sent { &requests.service } else { &requests.latency });
                }
            }
            Self::Of(span) => {
                for timing in
                    scope.activity_in(interval).filter_map(|(_, activity)| activity.timings.get(span))
                {
                    total.merge(&timing.histogram);
                }
            }
        }
        total
    }
}

fn requests(scope: &Scope, kind: &Latency) -> Result<Durations, Text> {
    scope.intervals.iter().find(|interval| interval.requests.is_some()).ok_or(NO_LOAD)?;
    Ok(untraced(scope, kind.histogram(scope)))
}

/// Durations that have all been timed, by the load generator or by a runtime.
fn untraced(scope: &Scope, histogram: Histogram) -> Durations {
    let count = histogram.count() as f64;
    let per_second = Figure::ratio(count, scope.length().seconds(), 1.0, NO_LOAD);
    Durations {
        histogram,
        shortest: Histogram::default(),
        scale: 1.0,
        count: Figure::Measured(count),
        per_second,
        bytes: Figure::absent("only system calls have bytes"),
        missed: 0,
        nested: 0,
        duty_cycle: None,
    }
}

/// The histogram of `all` to show first, if any says much about the target: the time that its work takes, or else the pauses
/// of its collector, or else its waits for a CPU if those are long, or else its other waits if it has many.
pub fn default_latency(all: &[(Latency, Result<Durations, Text>)], rates: &Rates) -> Option<Latency> {
    let is_queued = rates.queued.value() >= Some(QUEUED_PERCENT);
    let measured =
        || all.iter().filter_map(|(kind, found)| Some((kind, found.as_ref().ok()?.histogram.count())));
    let count =
        |span: Span| measured().find(|(kind, _)| **kind == Latency::Of(span.clone())).map_or(0, |it| it.1);
    let is_work = |&(kind, count): &(&Latency, u64)| kind.is_work() && count > 0;
    if let Some((kind, _)) = measured().find(is_work) {
        return Some(kind.clone());
    }
    let commoner_queue =
        if count(Span::Wakeup) > count(Span::Runqueue) { Span::Wakeup } else { Span::Runqueue };
    let span = match () {
        _ if count(Span::GcPause) > 0 => Span::GcPause,
        // Without switch records, that pane still gives the mean wait.
        _ if is_queued => commoner_queue,
        _ if count(Span::Blocked) >= LEAST_WAITS => Span::Blocked,
        _ => return None,
    };
    Some(Latency::Of(span))
}

/// Each kind of latency with its durations, or the reason why it has none. System calls come last, most frequent
/// first.
pub fn latencies(scope: &Scope) -> Vec<(Latency, Result<Durations, Text>)> {
    let recording = scope.recording;
    let meta = &scope.recording.meta;
    let series = recording
        .series
        .iter()
        .filter(|series| series.basis == Basis::Calls)
        .filter_map(|series| series.tracer());
    let tracers: BTreeSet<_> = series.chain(meta.refusals.keys().cloned()).collect();
    let mut wanted = vec![Span::Runqueue, Span::Wakeup, Span::Blocked];
    for tracer in &tracers {
        if let Tracer::Calls(function) = tracer {
            wanted.push(Span::Call(function.clone()));
        }
    }
    if tracers.contains(&Tracer::Syscalls) || scope.duty_cycle(Tracer::Syscalls).total.wanted.0 > 0 {
        wanted.push(Span::Service);
    }
    wanted.sort();

    let tracers: BTreeSet<_> = wanted.iter().filter_map(Span::tracer).collect();
    let mut found: BTreeMap<_, _> = tracers.into_iter().flat_map(|tracer| spans(scope, tracer)).collect();
    let sent = meta.settings.contains_key(&"rate".into()).then_some(Latency::Sent);
    let of_load = [Latency::Requests].into_iter().chain(sent);
    let mut all = Vec::from_iter(of_load.map(|kind| (kind.clone(), requests(scope, &kind))));
    let pauses = Latency::Of(Span::GcPause);
    let mut activity = recording.intervals.iter().flat_map(|interval| &interval.activity);
    if activity.any(|(_, activity)| activity.timings.contains_key(&Span::GcPause)) {
        all.push((pauses.clone(), Ok(untraced(scope, pauses.histogram(&scope.clone().only(None))))));
    }
    for (span, tracer) in wanted.into_iter().filter_map(|span| Some((span.clone(), span.tracer()?))) {
        let gap = match span {
            _ if !recording.has_latencies() => Some(NOT_IN_FILE.into()),
            Span::Runqueue | Span::Blocked => {
                meta.access.gap(Ability::Switches).map(|gap| format!("no switch records: {}", gap.reason))
            }
            Span::Wakeup => {
                meta.access.gap(Ability::Wakeups).map(|gap| format!("no wake-up records: {}", gap.reason))
            }
            _ => meta.refusals.get(&tracer).map(|why| format!("cannot {}: {why}", tracer.task())),
        };
        let none = || {
            gap.map_or_else(|| Ok(Sum::default().finish(&scope.duty_cycle(tracer))), |why| Err(why.into()))
        };
        all.push((Latency::Of(span.clone()), found.remove(&span).map_or_else(none, Ok)));
    }
    let mut syscalls = Vec::from_iter(found);
    syscalls.sort_by_key(|(_, durations)| Reverse(durations.histogram.count()));
    all.extend(syscalls.into_iter().map(|(span, durations)| (Latency::Of(span), Ok(durations))));
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;
    use crate::model::{Nanos, NanosRange, Stat};

    /// The median of the calls that `ended` with these lower and upper bounds, and of those that a pause `cut`
    /// short.
    fn median(ended: &[[u64; 2]], cut: &[u64]) -> String {
        let mut sum = Sum::default();
        for &[least, most] in ended {
            sum.timing.record(NanosRange { least: Nanos(least), most: Nanos(most) });
        }
        for &so_far in cut {
            sum.timing.shortest.record(Nanos(so_far));
        }
        sum.finish(&DutyCycle::of(Tracer::Syscalls, &[])).show(50.0)
    }

    #[test]
    fn a_duration_is_a_figure_only_as_far_as_the_cost_of_its_probes_allows() {
        assert_eq!(median(&[[995_000, 1_000_000]], &[]), "1.00 ms");
        assert_eq!(median(&[[12_000, 16_000]], &[]), "~13.7 µs");
        assert_eq!(median(&[[0, 2000]], &[]), "<2.00 µs");
        assert_eq!(median(&[], &[]), "-");
    }

    #[test]
    fn the_default_histogram_is_of_work_then_of_pauses_then_of_long_queues_then_of_waits() {
        let telling = |spans: &[Span], queued_millis: u64| {
            let mut run = Fixture::new();
            let thread = run.thread(1, 1, "main");
            run.call(thread, "handle", "main", 1, 0);
            let activity = run.spend(thread, "main", 100).recorder.activity(thread);
            activity.usage[Stat::Queued] = Nanos::millis(queued_millis).0;
            for span in spans {
                activity.timing(span.clone()).histogram.record_many(Nanos(1000), 50);
            }
            let recording = run.tick().finish();
            let scope = Scope::whole(&recording);
            default_latency(&latencies(&scope), &Rates::of(&scope)).map(|kind| kind.name())
        };
        let all = [Span::Runqueue, Span::Blocked, Span::GcPause, Span::Call("handle".into())];
        let found = [(4, 200), (3, 200), (2, 200), (2, 5), (1, 5)]
            .map(|(count, queued)| telling(&all[..count], queued));
        assert_eq!(
            found.each_ref().map(Option::as_deref),
            [Some("handle"), Some("GC pauses"), Some("run-queue waits"), Some("blocked time"), None]
        );
    }

    #[test]
    fn calls_that_outlast_the_bursts_are_not_left_out() {
        assert_eq!(median(&[[900, 1000]], &[4_000_000, 4_000_000]), "≥4.00 ms");
    }
}
