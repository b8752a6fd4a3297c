//! Everything measured in one stretch of time. A sealed interval never changes.

use std::collections::BTreeMap;

use crate::model::{
    CgroupStats, Coverage, DataId, Entries, Id, Nanos, Neighbours, ProcessState, ReportedMetric, Requests,
    SeriesId, Slice, Span, TaskId, Timing, Tracer, Usage,
};

/// One series within one interval.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Track {
    pub entries: Entries,
}

/// What one thread did, or several together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    pub usage: Usage,
    pub timings: BTreeMap<Span, Timing>,
    /// CPU time by the CPU that the thread was on whenever that was read.
    pub placement: Vec<(u32, Nanos)>,
    /// The state of the thread's process. One thread has it for all, in the intervals in which it has changed.
    pub process: Option<Box<ProcessState>>,
}

impl Activity {
    /// `other` is the later of the two.
    pub fn merge(&mut self, other: &Self) {
        self.usage += &other.usage;
        if other.process.is_some() {
            self.process.clone_from(&other.process);
        }
        other.timings.iter().for_each(|(span, timing)| self.timing(span.clone()).merge(timing));
        other.placement.iter().for_each(|&(cpu, time)| self.place(cpu, time));
    }

    pub fn timing(&mut self, span: Span) -> &mut Timing {
        self.timings.entry(span).or_default()
    }

    pub fn place(&mut self, cpu: u32, time: Nanos) {
        match self.placement.binary_search_by_key(&cpu, |placed| placed.0) {
            Ok(at) => self.placement[at].1 += time,
            Err(at) => self.placement.insert(at, (cpu, time)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    /// Since the start of the recording.
    pub start: Nanos,
    pub end: Nanos,
    /// By series. A series that began later has no track here.
    pub tracks: Vec<Track>,
    /// What each thread did when, sorted by task and time. Most older intervals have none.
    pub order: Vec<Slice>,
    /// Sorted by task. Threads that did nothing are left out.
    pub activity: Vec<(TaskId, Activity)>,
    /// Absent when no load was running.
    pub requests: Option<Requests>,
    /// The last value of each figure that the target printed.
    pub readings: Vec<ReportedMetric>,
    pub cgroup: CgroupStats,
    pub neighbours: Neighbours,
    /// For each object that samples were stalled on, about how many of its bytes they ranged over.
    pub touched: BTreeMap<DataId, u64>,
    /// Of each tracer that was asked for.
    pub coverage: BTreeMap<Tracer, Coverage>,
    pub lost_samples: u64,
    pub lost_switches: u64,
    /// stalltop's own CPU time, without the load generator's.
    pub cost: Nanos,
}

impl Interval {
    pub fn length(&self) -> Nanos {
        self.end - self.start
    }

    /// The length in whole milliseconds. It adds up exactly when intervals merge.
    pub fn millis(&self) -> u64 {
        let millisecond = Nanos::millis(1).0;
        self.end.0 / millisecond - self.start.0 / millisecond
    }

    pub fn track(&self, series: SeriesId) -> Option<&Track> {
        self.tracks.get(series.index())
    }

    /// Sorts the activity and the slices again, after they were added to or renumbered.
    pub fn fold(&mut self) {
        self.order = Slice::arranged(std::mem::take(&mut self.order), self.start, self.end);
        self.activity.sort_by_key(|row| row.0);
        self.activity.dedup_by(|next, kept| {
            let same = next.0 == kept.0;
            if same {
                kept.1.merge(&next.1);
            }
            same
        });
        self.activity.shrink_to_fit();
        let timings = self.activity.iter_mut().flat_map(|row| row.1.timings.values_mut());
        for timing in timings {
            timing.histogram.shrink_to_fit();
            timing.shortest.shrink_to_fit();
        }
    }

    /// Takes in the interval that follows this one.
    pub fn absorb(&mut self, next: &Self) {
        self.end = next.end;
        self.order = Vec::new();
        self.tracks.resize_with(self.tracks.len().max(next.tracks.len()), Track::default);
        for (mine, theirs) in self.tracks.iter_mut().zip(&next.tracks) {
            mine.entries = mine.entries.plus(&theirs.entries);
        }
        self.activity.extend(next.activity.iter().cloned());
        if let Some(requests) = &next.requests {
            self.requests.get_or_insert_default().merge(requests);
        }
        next.readings.iter().for_each(|reading| reading.clone().update(&mut self.readings));
        self.cgroup.absorb(&next.cgroup);
        self.neighbours.absorb(&next.neighbours);
        for (&data, &bytes) in &next.touched {
            let touched = self.touched.entry(data).or_default();
            *touched = bytes.max(*touched);
        }
        for (tracer, coverage) in &next.coverage {
            self.coverage.entry(tracer.clone()).or_default().merge(coverage);
        }
        self.lost_samples += next.lost_samples;
        self.lost_switches += next.lost_switches;
        self.cost += next.cost;
        self.fold();
    }
}
