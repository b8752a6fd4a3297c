//! Decides when `stalltop watch` saves a snapshot, and which moment that opens on.

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::attribution::host_of_author;
use super::{
    Attribution, CallTree, ExplainedSpike, Latency, Scope, Window, busiest_lines, deadlocks, findings, share,
};
use crate::model::{Format, Meta, Nanos, Origin, Pid, Recording, SeriesId, Spike, SpikeSubject, Trigger};

/// A snapshot has this much time after its trigger.
const TIME_AFTER: Nanos = Nanos::millis(3000);
/// A snapshot waits this long at most for its spike to end.
const LONGEST_WAIT: Nanos = Nanos::millis(10_000);
/// CPU time and latency are held against their limits over this much time.
const SPAN: Nanos = Nanos::millis(2000);

/// A program is busy as it starts, which is no spike.
const START_UP: Nanos = Nanos::millis(2000);
/// The Time view marks smaller spikes than these, which a steady server has too.
const SHORTEST_RATE_SPIKE: Nanos = Nanos::millis(900);
const LEAST_LATENCY_EXCESS: Nanos = Nanos::millis(100);
const LEAST_LATENCY_FACTOR: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Spike,
    Deadlock,
    Exit,
    /// In percent of one core.
    Cpu(f64),
    P99(Nanos),
    /// The resident bytes of any one process.
    Rss(u64),
    Every(Nanos),
    /// SIGUSR1.
    Signal,
}

impl Condition {
    /// The name without the limit, for file names.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Spike => "spike",
            Self::Deadlock => "deadlock",
            Self::Exit => "exit",
            Self::Cpu(_) => "cpu",
            Self::P99(_) => "p99",
            Self::Rss(_) => "rss",
            Self::Every(_) => "every",
            Self::Signal => "signal",
        }
    }
}

/// The condition as `--on` takes it.
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Nanos| humantime::format_duration(time.into()).to_string().replace(' ', "");
        match *self {
            Self::Cpu(percent) => write!(f, "cpu>{percent}"),
            Self::P99(limit) => write!(f, "p99>{}", time(limit)),
            Self::Rss(bytes) => {
                let units = [(30, "G"), (20, "M"), (10, "K")];
                let (shift, unit) =
                    units.into_iter().find(|unit| bytes % (1 << unit.0) == 0).unwrap_or((0, ""));
                write!(f, "rss>{}{unit}", bytes >> shift)
            }
            Self::Every(period) => write!(f, "every={}", time(period)),
            _ => f.write_str(self.kind()),
        }
    }
}

/// A condition that has come true.
#[derive(Clone, Debug, PartialEq)]
pub struct Firing {
    pub condition: Condition,
    /// The length of the recording when it did.
    pub time: Nanos,
    /// The time that the snapshot opens on, if that is not all of it.
    pub moment: Option<(Nanos, Nanos)>,
    /// What was seen, in a few words.
    evidence: Option<String>,
}

impl Firing {
    fn is_due(&self, now: Nanos) -> bool {
        let end = self.moment.map_or(self.time, |(_, to)| to.max(self.time));
        matches!(self.condition, Condition::Every(_))
            || now >= (end + TIME_AFTER).min(self.time + LONGEST_WAIT)
    }

    /// The recording to save, with this trigger in its description. `recording` ends at `clock_time`, in seconds
    /// since the Unix epoch.
    pub fn snapshot(&self, recording: &Recording, clock_time: u64) -> Recording {
        let from = match self.condition {
            Condition::Every(period) => recording.duration() - period,
            _ => Nanos::ZERO,
        };
        let mut excerpt = recording.excerpt(from);
        let origin = recording.duration() - excerpt.duration();
        let moment = self.moment.map(|(from, to)| (from - origin, to - origin));
        let scope = Scope::new(&excerpt, moment.map_or(Window::Whole, |(from, to)| Window::Range(from, to)));
        let scope = scope.showing(SeriesId::PRIMARY);
        let first = findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope)).into_iter().next();
        let trigger = Trigger {
            name: self.condition.to_string().into(),
            time: self.time - origin,
            moment,
            summary: self.summary(&scope).into(),
            finding: first.map(|first| first.evidence).unwrap_or_default().into(),
        };
        let started = clock_time.saturating_sub(excerpt.duration().seconds().round() as u64);
        excerpt.meta = Meta { trigger: Some(trigger), started, ..Meta::clone(&excerpt.meta) }.into();
        excerpt
    }

    /// The evidence, and the busiest function.
    fn summary(&self, scope: &Scope) -> String {
        let recording = scope.recording;
        let busiest = Attribution::by(scope, |stack| host_of_author(recording, stack)).ranked(recording);
        let busiest = busiest.first().filter(|busiest| busiest.function.origin != Origin::Marker);
        let busiest = busiest.filter(|_| self.condition != Condition::Deadlock).map(|busiest| {
            let part = Format::Percent.show(share(busiest.weight, scope.total()));
            format!("{} has {part} of the CPU time", busiest.function.name)
        });
        self.evidence.iter().chain(&busiest).map(|sentence| format!("{sentence}.")).join(" ")
    }
}

/// One condition, and what it has seen so far.
struct Watched {
    condition: Condition,
    last_firing: Option<Nanos>,
    /// A limit has fired, and is still exceeded. It fires again only after it has not been.
    is_reported: bool,
    pending: Option<Firing>,
}

pub struct Triggers {
    watched: Vec<Watched>,
    cooldown: Nanos,
    /// The length of the recording at the last look.
    observed: Nanos,
    /// The processes whose end is an exit. When none is left, the oldest process of the target takes their place.
    main_processes: Option<Vec<Pid>>,
    /// The processes that were last seen over each limit of their size.
    oversized: FxHashSet<(Pid, u64)>,
}

fn is_large(spike: &Spike) -> bool {
    if spike.subject.is_duration() {
        spike.excess() >= LEAST_LATENCY_EXCESS && spike.peak.0 >= spike.usual.0 * LEAST_LATENCY_FACTOR
    } else {
        spike.to - spike.from >= SHORTEST_RATE_SPIKE
    }
}

fn describe_spike(spike: &Spike) -> String {
    let explained = ExplainedSpike { spike: spike.clone(), contributor: None };
    let [peak, usual] = explained.shown();
    let what = match spike.subject {
        SpikeSubject::Cpu => "",
        SpikeSubject::Blocked => "The wait for ",
        SpikeSubject::Requests | SpikeSubject::Span(_) => "The maximum of ",
    };
    format!("{what}{} rose from {usual} to {peak}", explained.label())
}

/// The worst 99th percentile among the latencies of whole pieces of work.
fn worst_p99(scope: &Scope) -> Option<(Nanos, Latency)> {
    let spans = scope.activity().flat_map(|(_, activity)| activity.timings.keys());
    let mut kinds = Vec::from_iter(spans.cloned().map(Latency::Of).filter(Latency::is_work));
    kinds.push(Latency::Requests);
    kinds.sort();
    kinds.dedup();
    kinds.into_iter().filter_map(|kind| Some((kind.histogram(scope).percentile(99.0)?, kind))).max()
}

impl Triggers {
    /// Without `main_processes`, only the end of the whole target is an exit.
    pub fn new(conditions: &[Condition], cooldown: Nanos, main_processes: Option<Vec<Pid>>) -> Self {
        let mut watched = Vec::<Watched>::new();
        for &condition in conditions.iter().chain(&[Condition::Signal]) {
            if watched.iter().all(|known| known.condition != condition) {
                watched.push(Watched { condition, last_firing: None, is_reported: false, pending: None });
            }
        }
        Self { watched, cooldown, observed: Nanos::ZERO, main_processes, oversized: FxHashSet::default() }
    }

    /// Fires a condition that only the caller can see, whatever its cool-down.
    pub fn fire(&mut self, condition: Condition, recording: &Recording, evidence: Option<String>) {
        let time = recording.duration();
        let moment = (condition != Condition::Signal).then(|| (time - SPAN, time));
        for watched in self.watched.iter_mut().filter(|watched| watched.condition == condition) {
            let firing = watched.pending.get_or_insert(Firing { condition, time, moment, evidence: None });
            firing.evidence.clone_from(&evidence);
        }
    }

    /// Looks at what is new in `recording`, and returns the firings whose snapshots are due now.
    pub fn observe(&mut self, recording: &Recording) -> Vec<Firing> {
        let now = recording.duration();
        if now <= self.observed {
            return Vec::new();
        }
        for index in 0..self.watched.len() {
            let condition = self.watched[index].condition;
            let firing = self.check(condition, recording);
            self.watched[index].update(firing, self.cooldown);
        }
        self.observed = now;
        let due = self.watched.iter_mut().filter_map(|it| it.pending.take_if(|firing| firing.is_due(now)));
        due.collect()
    }

    /// The firings that still wait for the time after them.
    pub fn take_pending(&mut self) -> Vec<Firing> {
        self.watched.iter_mut().filter_map(|watched| watched.pending.take()).collect()
    }

    /// Whether `condition` holds at the end of `recording`.
    fn check(&mut self, condition: Condition, recording: &Recording) -> Option<Firing> {
        let time = recording.duration();
        let last = Scope::new(recording, Window::Last(SPAN));
        let mut moment = Some((last.start(), time));
        let evidence = match condition {
            Condition::Spike => {
                let spike = self.newest_spike(recording)?;
                moment = Some((spike.from, spike.to));
                Some(describe_spike(spike))
            }
            Condition::Deadlock => {
                let newest = Scope::new(recording, Window::Range(self.observed, time));
                deadlocks(&newest).first()?;
                None
            }
            Condition::Exit => Some(self.ended_process(recording)?),
            Condition::Cpu(limit) => {
                let percent = share(last.usage().cpu() as f64, last.length().0 as f64);
                if time < SPAN || percent <= limit {
                    return None;
                }
                Some(format!("CPU is {}", Format::Percent.show(percent)))
            }
            Condition::P99(limit) => {
                let (p99, kind) = worst_p99(&last).filter(|(p99, _)| *p99 > limit)?;
                Some(format!("The p99 of {} is {}", kind.label(), Format::Time.show(p99.0 as f64)))
            }
            Condition::Rss(limit) => {
                moment = None;
                Some(self.oversized_process(recording, limit)?)
            }
            Condition::Every(period) if time.0 / period.0 > self.observed.0 / period.0 => {
                moment = None;
                None
            }
            Condition::Every(_) | Condition::Signal => return None,
        };
        Some(Firing { condition, time, moment, evidence })
    }

    /// A large spike that has gone on since the last look. An older one stands out only because the usual level has
    /// fallen since.
    fn newest_spike<'a>(&self, recording: &'a Recording) -> Option<&'a Spike> {
        let is_new = |spike: &&Spike| spike.from >= START_UP && spike.to > self.observed;
        let spikes = recording.spikes.iter().filter(is_new).filter(|spike| is_large(spike));
        spikes.min_by_key(|spike| spike.from)
    }

    fn ended_process(&mut self, recording: &Recording) -> Option<String> {
        let main_processes = self.main_processes.as_mut()?;
        let living = || recording.tasks.rows().filter(|task| task.end.is_none());
        let ended = main_processes.extract_if(.., |pid| living().all(|task| task.pid != *pid)).last();
        if main_processes.is_empty() {
            main_processes
                .extend(living().min_by_key(|task| (task.key.start, task.pid)).map(|task| task.pid));
        }
        ended.map(|pid| format!("Process {pid} has ended"))
    }

    /// A process reports its size only when it has run, so the last one that it reported counts.
    fn oversized_process(&mut self, recording: &Recording, limit: u64) -> Option<String> {
        let newest = Scope::new(recording, Window::Range(self.observed, recording.duration()));
        for (task, activity) in newest.activity() {
            let key = (recording.tasks[*task].pid, limit);
            match &activity.process {
                Some(state) if state.resident.bytes > limit => _ = self.oversized.insert(key),
                Some(_) => _ = self.oversized.remove(&key),
                None => {}
            }
        }
        let is_alive = |pid: Pid| recording.tasks.rows().any(|task| task.pid == pid && task.end.is_none());
        self.oversized.retain(|&(pid, _)| is_alive(pid));
        let (pid, _) = self.oversized.iter().filter(|(_, exceeded)| *exceeded == limit).min()?;
        Some(format!("Process {pid} has over {} resident", Format::Bytes.show(limit as f64)))
    }
}

impl Watched {
    /// Takes in whether the condition holds now.
    fn update(&mut self, firing: Option<Firing>, cooldown: Nanos) {
        let Some(firing) = firing else {
            self.is_reported = false;
            return;
        };
        if let Some(pending) = &mut self.pending {
            // The moment grows for as long as its spike goes on.
            if self.condition == Condition::Spike && self.is_reported {
                pending.moment = pending.moment.zip(firing.moment).map(|((from, _), (_, to))| (from, to));
                pending.evidence = firing.evidence;
            }
            return;
        }
        let is_periodic = matches!(self.condition, Condition::Every(_));
        let is_cooling = self.last_firing.is_some_and(|last| firing.time < last + cooldown);
        if is_periodic || !(is_cooling || self.is_reported) {
            self.last_firing = Some(firing.time);
            self.is_reported = true;
            self.pending = Some(firing);
        }
    }
}

#[cfg(test)]
mod tests;
