//! The part of a recording that a question is about: a stretch of time and some of the threads.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use super::stalls::{Estimate, Stalls};
use crate::model::{
    Activity, Confines, Entry, Id, Interval, Nanos, Pid, Recording, SeriesId, Task, TaskId, TaskKey, Text,
    Unit, Usage,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Last(Nanos),
    Whole,
}

/// Threads that belong together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    Thread(TaskKey),
    Process(Pid),
    /// By [`pool_name`].
    Pool(Text),
}

/// `worker-1` and `worker-2` are both `worker-*`.
pub fn pool_name(thread: &Text) -> Text {
    match thread.trim_end_matches(|c: char| c.is_ascii_digit()) {
        stem if stem.len() == thread.len() => thread.clone(),
        stem => format!("{stem}*").into(),
    }
}

impl Group {
    pub fn contains(&self, task: &Task) -> bool {
        match self {
            Self::Thread(key) => task.key == *key,
            Self::Process(pid) => task.pid == *pid,
            Self::Pool(name) => pool_name(&task.name) == *name,
        }
    }
}

/// What is worked out once for a stretch of time, whatever the threads and the series.
#[derive(Clone, Default)]
pub struct Memo(Rc<OnceCell<Estimate>>);

#[derive(Clone)]
pub struct Scope<'a> {
    pub recording: &'a Recording,
    pub intervals: &'a [Arc<Interval>],
    /// By task id. Absent when every thread counts.
    members: Option<Vec<bool>>,
    /// What stacks weigh.
    pub series: SeriesId,
    memo: Memo,
}

impl<'a> Scope<'a> {
    /// A window takes each interval that is mostly inside it, and always the last.
    pub fn new(recording: &'a Recording, window: Window) -> Self {
        let from = match window {
            Window::Last(length) => recording.duration() - length,
            Window::Whole => Nanos::ZERO,
        };
        let all = &recording.intervals;
        let first = all.partition_point(|interval| interval.start + Nanos(interval.length().0 / 2) < from);
        Self {
            recording,
            intervals: &all[first.min(all.len().saturating_sub(1))..],
            members: None,
            series: recording.default_series(),
            memo: Memo::default(),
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
        Self { series, ..self }
    }

    /// `memo` must be new, or from a scope of the same recording and window.
    pub fn remembering(self, memo: &Memo) -> Self {
        Self { memo: memo.clone(), ..self }
    }

    /// Any one interval of the recording, judged by the whole scope's estimate.
    pub fn during(&self, interval: &'a Arc<Interval>) -> Self {
        self.estimate();
        Self { intervals: std::slice::from_ref(interval), ..self.clone() }
    }

    pub(super) fn estimate(&self) -> &Estimate {
        self.memo.0.get_or_init(|| Estimate::of(self))
    }

    pub fn is_time(&self) -> bool {
        self.recording.series.get(self.series.index()).is_none_or(|series| series.unit == Unit::Nanoseconds)
    }

    /// What stacks weigh, as in `CPU time` or `page-faults`.
    pub fn measure(&self) -> &'a str {
        self.recording
            .series
            .get(self.series.index())
            .filter(|_| self.series != SeriesId::PRIMARY)
            .map_or("CPU time", |series| &series.name)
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

    /// Each entry with its weight, scaled up to make good the samples that its interval lost.
    pub fn entries(&self, series: SeriesId) -> impl Iterator<Item = (&'a Entry, f64)> {
        let tracks = self
            .intervals
            .iter()
            .filter_map(move |interval| Some((interval.length(), interval.track(series)?)));
        tracks.flat_map(move |(length, track)| {
            let scale =
                if track.observed > Nanos::ZERO { length.0 as f64 / track.observed.0 as f64 } else { 1.0 };
            let included = track.entries.iter().filter(|entry| self.includes(entry.task));
            included
                .map(move |entry| (entry, entry.weight as f64 * if entry.count > 0 { scale } else { 1.0 }))
        })
    }

    /// The entries of the scope's series, with their weights and, if that is CPU time, their stalls.
    pub fn weighed(&self) -> impl Iterator<Item = (&'a Entry, f64, Stalls)> {
        let estimate = (self.series == SeriesId::PRIMARY).then(|| self.estimate());
        self.entries(self.series).map(move |(entry, weight)| {
            (
                entry,
                weight,
                estimate.map(|estimate| estimate.weigh(self.recording, entry, weight)).unwrap_or_default(),
            )
        })
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.activity().for_each(|(_, activity)| usage += &activity.usage);
        usage
    }

    pub fn confines(&self) -> Confines {
        let mut confines = Confines::default();
        self.intervals.iter().for_each(|interval| confines.absorb(&interval.confines));
        confines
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
    fn an_interval_that_lost_samples_weighs_what_it_would_have() {
        let mut recording = Fixture::of(&[("main", 100)]);
        Arc::make_mut(&mut recording.intervals[0]).tracks[0].observed = Nanos::millis(125);
        assert_eq!(Scope::whole(&recording).entries(SeriesId::PRIMARY).next().unwrap().1, 400e6);
    }
}
