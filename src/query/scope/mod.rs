//! The part of a recording that a query covers: a stretch of time, some of the threads, and one series.

mod describe;
mod duty_cycle;
mod filter;
mod folding;
mod wait_kind;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::duty_cycle::{DutyCycle, TracedAmount};
pub use self::filter::{Group, LabelFilter, Window, pool_name};
pub use self::wait_kind::{WaitKind, WaitSite};
use crate::model::{
    Activity, Basis, CgroupStats, Entry, Flags, Id, Interval, Nanos, Neighbours, Recording, Series, SeriesId,
    StackId, TaskId, Tracer, Unit, Usage,
};
use crate::query::Stalls;
use crate::query::stalls::StallEstimator;

/// A range is always rounded to half seconds, so a difference of up to this much needs no notice.
const RANGE_TOLERANCE: Nanos = Nanos::millis(300);

/// Results that are computed once for a stretch of time, and that hold for any choice of threads and series.
#[derive(Clone, Default)]
pub struct ScopeCache {
    estimator: Rc<OnceCell<StallEstimator>>,
    wait_sites: Rc<RefCell<FxHashMap<StackId, WaitSite>>>,
    can_fold: Rc<OnceCell<bool>>,
    sums: Rc<Sums>,
}

/// Totals over every thread. Unlike the rest of a [`ScopeCache`], they cannot be reused for a part of the time.
#[derive(Default)]
struct Sums {
    usage: OnceCell<Usage>,
    usages: OnceCell<Vec<Usage>>,
    stalls: OnceCell<FxHashMap<TaskId, Stalls>>,
}

#[derive(Clone)]
pub struct Scope<'a> {
    pub recording: &'a Recording,
    /// The time that was asked for, and the intervals that come nearest to it.
    window: Window,
    pub intervals: &'a [Arc<Interval>],
    /// Whether each task is included, indexed by task id. `None` includes every thread.
    members: Option<Vec<bool>>,
    /// The series that stacks are weighted by.
    pub series: SeriesId,
    /// Restricts that series to one lock, or to calls of certain durations.
    label_filter: Option<LabelFilter>,
    hides_idle: bool,
    shows_interpreter: bool,
    cache: ScopeCache,
}

impl<'a> Scope<'a> {
    /// The scope takes each ordinary interval that is mostly inside `window`, and each merged one that `window`
    /// reaches into. It always takes at least one interval, if there are any.
    pub fn new(recording: &'a Recording, window: Window) -> Self {
        let (from, to) = match window {
            Window::Last(length) => (recording.duration() - length, recording.duration()),
            Window::Range(from, to) => (from, to),
            Window::Whole => (Nanos::ZERO, recording.duration()),
        };
        let all = &recording.intervals;
        let margin = |interval: &Interval| Nanos(interval.length().0 / 2).min(RANGE_TOLERANCE);
        let mut inside = all.partition_point(|at| at.end - margin(at) < from)
            ..all.partition_point(|at| at.start + margin(at) <= to);
        if inside.is_empty() {
            let around = all
                .partition_point(|at| at.end <= Nanos(from.0.midpoint(to.0)))
                .min(all.len().saturating_sub(1));
            inside = around..all.len().min(around + 1);
        }
        Self {
            recording,
            window,
            intervals: &all[inside],
            members: None,
            series: recording.default_series(),
            label_filter: None,
            hides_idle: false,
            shows_interpreter: false,
            cache: ScopeCache::default(),
        }
    }

    pub fn whole(recording: &'a Recording) -> Self {
        Self::new(recording, Window::Whole)
    }

    pub fn only(self, group: Option<&Group>) -> Self {
        let members =
            group.map(|group| self.recording.tasks.rows().map(|task| group.contains(task)).collect());
        Self { members, ..self }
    }

    pub fn showing(self, series: SeriesId) -> Self {
        Self { series, label_filter: None, ..self }
    }

    pub fn labelled(self, label_filter: Option<LabelFilter>) -> Self {
        Self { label_filter, ..self }
    }

    pub fn hiding_idle(self, hides_idle: bool) -> Self {
        Self { hides_idle, ..self }
    }

    /// The same threads and series at another time.
    pub fn within(&self, window: Window) -> Self {
        let Self { intervals, cache, .. } = Self::new(self.recording, window);
        Self {
            window,
            intervals,
            cache: ScopeCache { wait_sites: self.cache.wait_sites.clone(), ..cache },
            ..self.clone()
        }
    }

    /// The same scope weighted by time off the CPU, if the recording has that.
    pub fn waiting(&self) -> Option<Self> {
        Some(self.clone().showing(self.recording.waits()?))
    }

    fn wait_site(&self, stack: StackId) -> WaitSite {
        *self
            .cache
            .wait_sites
            .borrow_mut()
            .entry(stack)
            .or_insert_with(|| WaitSite::of(self.recording, stack))
    }

    /// Classifies an entry of time off the CPU.
    pub fn wait_kind(&self, entry: &Entry) -> WaitKind {
        self.wait_site(entry.stack).kind(self.recording, entry)
    }

    /// Whether `stack` is that of a wait, and has a function that handles a request.
    pub fn is_beneath_handler(&self, stack: StackId) -> bool {
        self.wait_site(stack).is_beneath_handler
    }

    pub fn hides_idle(&self) -> bool {
        self.hides_idle && self.recording.waits().is_some()
    }

    pub fn duty_cycle(&self, tracer: Tracer) -> DutyCycle {
        DutyCycle::of(tracer, self.intervals)
    }

    fn series_info(&self, series: SeriesId) -> Option<&'a Series> {
        self.recording.series.get(series.index())
    }

    pub fn basis(&self) -> Basis {
        self.series_info(self.series).map_or(Basis::Samples, |series| series.basis)
    }

    /// `cache` must be new, or from a scope of the same recording and window.
    pub fn with_cache(self, cache: &ScopeCache) -> Self {
        Self { cache: cache.clone(), ..self }
    }

    /// The same scope over any one interval of the recording. It keeps the whole scope's stall estimator.
    pub fn during(&self, interval: &'a Arc<Interval>) -> Self {
        self.part(std::slice::from_ref(interval))
    }

    fn part(&self, intervals: &'a [Arc<Interval>]) -> Self {
        self.estimator();
        Self { intervals, cache: ScopeCache { sums: Rc::default(), ..self.cache.clone() }, ..self.clone() }
    }

    /// Cuts the scope into at most `most` consecutive parts of about equal length. A level is no sum of parts, and
    /// so stays whole.
    pub fn blocks(&self, most: u64) -> Vec<Self> {
        let most = if self.basis().is_level() { 1 } else { most };
        let length = self.length().0 / most + 1;
        let block =
            |interval: &Interval| (interval.start.0.midpoint(interval.end.0) - self.start().0) / length;
        self.intervals.chunk_by(|a, b| block(a) == block(b)).map(|intervals| self.part(intervals)).collect()
    }

    /// The estimator is built from every thread, so that a thread's figure is the same in any view.
    fn estimator(&self) -> &StallEstimator {
        self.cache
            .estimator
            .get_or_init(|| StallEstimator::of(self.recording, self.clone().only(None).cpu_time()))
    }

    pub fn unit(&self) -> Unit {
        self.series_info(self.series).map_or(Unit::Nanoseconds, |series| series.unit)
    }

    pub fn is_time(&self) -> bool {
        self.unit() == Unit::Nanoseconds
    }

    pub fn has_fractions(&self) -> bool {
        self.series_info(self.series).is_some_and(|series| series.decimals > 0)
    }

    pub fn is_sample_count(&self) -> bool {
        self.series_info(self.series).is_some_and(Series::is_sample_count)
    }

    /// Whether stacks are weighted by the target's CPU time, which is the default and so needs no label.
    pub fn is_cpu_time(&self) -> bool {
        self.series == SeriesId::PRIMARY && self.recording.has_cpu_time()
    }

    /// Whether some weights of `series` were scaled up for lost samples, and so are estimates.
    pub fn has_lost_samples(&self, series: SeriesId) -> bool {
        let tracks = self.intervals.iter().filter_map(|interval| interval.track(series));
        tracks.filter(|track| track.entries.has(Flags::SCALED)).any(|track| {
            let mut entries = track.entries.among(|task| self.includes(task));
            self.members.is_none() || entries.any(|entry| entry.flags.contains(Flags::SCALED))
        })
    }

    /// Whether the scope includes all of the target's threads.
    pub fn is_unfiltered(&self) -> bool {
        self.members.is_none()
    }

    pub fn includes(&self, task: TaskId) -> bool {
        self.members.as_ref().is_none_or(|members| members[task.index()])
    }

    pub fn start(&self) -> Nanos {
        self.intervals.first().map_or(Nanos::ZERO, |first| first.start)
    }

    pub fn end(&self) -> Nanos {
        self.intervals.last().map_or(Nanos::ZERO, |last| last.end)
    }

    pub fn length(&self) -> Nanos {
        self.end() - self.start()
    }

    /// Each entry of `series` with its weight, scaled up for the time that was not traced.
    pub fn entries(&self, series: SeriesId) -> impl Iterator<Item = (Entry, f64)> {
        let is_wall = self.series_info(series).is_some_and(|series| series.basis == Basis::Wall);
        let parts =
            if is_wall { [Some(SeriesId::PRIMARY), self.recording.waits()] } else { [Some(series), None] };
        let filter = self.label_filter.as_ref().filter(|_| series == self.series);
        let is_wanted = move |(entry, _): &(Entry, f64)| {
            filter.is_none_or(|filter| filter.accepts(self.recording.labels(entry.labels)))
        };
        parts.into_iter().flatten().flat_map(|series| self.own_entries(series)).filter(is_wanted)
    }

    fn own_entries(&self, series: SeriesId) -> impl Iterator<Item = (Entry, f64)> {
        let duty_cycle =
            self.series_info(series).and_then(Series::tracer).map(|tracer| self.duty_cycle(tracer));
        let basis = self.series_info(series).map_or(Basis::Samples, |series| series.basis);
        // Among all processes, the waits of those that never ran have no stack.
        let hides_stackless = self.hides_idle && self.recording.meta.is_of_all();
        let is_hidden = move |entry: &Entry| match basis {
            Basis::Waits if hides_stackless && self.recording.stacks[entry.stack].caller.is_none() => true,
            Basis::Waits => self.hides_idle && self.wait_kind(entry) == WaitKind::Idle,
            Basis::Holders | Basis::Blockers => self.hides_idle && entry.flags.contains(Flags::IDLE),
            Basis::Unfreed => entry.weight == 0,
            _ => false,
        };
        let intervals = if basis.is_level() { self.last_with(series) } else { self.intervals };
        let multiple = 10_f64.powi(self.series_info(series).map_or(0, |series| series.decimals.into()));
        let tracks = intervals.iter().filter_map(move |interval| Some((interval, interval.track(series)?)));
        tracks.flat_map(move |(interval, track)| {
            let multiple = if basis.is_level() { interval.millis() as f64 } else { multiple };
            let scale = duty_cycle.as_ref().map_or(1.0, |duty_cycle| duty_cycle.scale(interval)) / multiple;
            track
                .entries
                .among(|task| self.includes(task))
                .filter(move |entry| !is_hidden(entry))
                .map(move |entry| (entry, entry.weight as f64 * if entry.count > 0 { scale } else { 1.0 }))
        })
    }

    /// The last interval that has entries of `series`, if there is one. A level is shown as it was then.
    fn last_with(&self, series: SeriesId) -> &'a [Arc<Interval>] {
        let has_entries = |interval: &&Arc<Interval>| {
            interval.millis() > 0 && interval.track(series).is_some_and(|track| track.entries.len() > 0)
        };
        self.intervals.iter().rfind(has_entries).map_or(&[], std::slice::from_ref)
    }

    /// The entries of `series` in all intervals, with their weights as they are stored.
    pub(in crate::query) fn stored_entries(&self, series: SeriesId) -> impl Iterator<Item = Entry> {
        let tracks = self.intervals.iter().filter_map(move |interval| interval.track(series));
        tracks.flat_map(|track| track.entries.among(|task| self.includes(task)))
    }

    pub fn total(&self) -> f64 {
        self.entries(self.series).map(|entry| entry.1).sum()
    }

    /// The entries of the scope's series, with their weights and, if that is CPU time, their stalls.
    pub fn weighed(&self) -> impl Iterator<Item = (Entry, f64, Stalls)> {
        let estimator = self.is_cpu_time().then(|| self.estimator());
        self.entries(self.series).map(move |(entry, weight)| {
            (
                entry,
                weight,
                estimator.map(|estimator| estimator.weigh(self.recording, entry, weight)).unwrap_or_default(),
            )
        })
    }

    /// The entries of CPU time, whatever the scope's series. Only these can have stalls.
    fn cpu_time(&self) -> impl Iterator<Item = (Entry, f64)> {
        self.recording.has_cpu_time().then(|| self.entries(SeriesId::PRIMARY)).into_iter().flatten()
    }

    /// The entries of CPU time, each with its stalls.
    pub(in crate::query) fn stalls(&self) -> impl Iterator<Item = (Entry, Stalls)> {
        let estimator = self.estimator();
        self.cpu_time().map(|(entry, weight)| (entry, estimator.weigh(self.recording, entry, weight)))
    }

    /// The stalls of each thread that was sampled, whether or not it is in the scope.
    pub(in crate::query) fn stalls_by_task(&self) -> &FxHashMap<TaskId, Stalls> {
        self.cache.sums.stalls.get_or_init(|| {
            let all = self.clone().only(None);
            let mut sums = FxHashMap::<_, Stalls>::default();
            for (entry, stalls) in all.stalls() {
                *sums.entry(entry.task).or_default() += stalls;
            }
            sums
        })
    }

    /// The usage of each thread, indexed by task id, whether or not it is in the scope.
    pub(in crate::query) fn usages(&self) -> &[Usage] {
        self.cache.sums.usages.get_or_init(|| {
            let mut usages = vec![Usage::default(); self.recording.tasks.len()];
            for (task, activity) in self.intervals.iter().flat_map(|interval| &interval.activity) {
                usages[task.index()] += &activity.usage;
            }
            usages
        })
    }

    pub fn usage(&self) -> Usage {
        let sum = || {
            let mut usage = Usage::default();
            for (_, activity) in self.activity() {
                usage += &activity.usage;
            }
            usage
        };
        if self.members.is_some() { sum() } else { *self.cache.sums.usage.get_or_init(sum) }
    }

    pub fn cgroup(&self) -> CgroupStats {
        let mut cgroup = CgroupStats::default();
        for interval in self.intervals {
            cgroup.absorb(&interval.cgroup);
        }
        cgroup
    }

    pub fn neighbours(&self) -> Neighbours {
        let mut neighbours = Neighbours::default();
        for interval in self.intervals {
            neighbours.absorb(&interval.neighbours);
        }
        neighbours
    }

    pub fn activity_in(&self, interval: &'a Interval) -> impl Iterator<Item = &'a (TaskId, Activity)> {
        interval.activity.iter().filter(|row| self.includes(row.0))
    }

    pub fn activity(&self) -> impl Iterator<Item = &'a (TaskId, Activity)> {
        self.intervals.iter().flat_map(|interval| self.activity_in(interval))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn a_window_and_a_pool_narrow_the_entries() {
        let recording = Fixture::server();
        let scope = Scope::new(&recording, Window::Last(Nanos::millis(2000)))
            .only(Some(&Group::Pool("worker-*".into())));
        assert_eq!((scope.start(), scope.end()), (Nanos::millis(18_000), Nanos::millis(20_000)));
        assert_eq!(scope.entries(SeriesId::PRIMARY).map(|(entry, _)| entry.count).sum::<u32>(), 4 * 540);
    }

    #[test]
    fn a_range_inside_merged_time_says_what_it_covers() {
        let mut run = Fixture::new();
        for _ in 0..400 {
            run.tick();
        }
        let recording = run.finish();
        let notice = |from: u64, to: u64| {
            Scope::new(&recording, Window::Range(Nanos::millis(from), Nanos::millis(to))).range_notice()
        };
        assert!(
            notice(29_000, 33_000)
                .unwrap()
                .starts_with("this covers 16.0 to 48.0 s instead of 29.0 to 33.0 s")
        );
        assert_eq!([notice(32_000, 64_000), notice(190_200, 900_000)], [None, None]);
    }
}
