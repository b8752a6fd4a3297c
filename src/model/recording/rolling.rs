//! Keeps only the newest part of a recording, at its full resolution.

use std::sync::Arc;

use crate::model::{Activity, Interval, Nanos, Recording};

/// The intervals may take about this much memory. Beyond it, less time is kept than was asked for.
const MAX_BYTES: usize = 128 << 20;
const MIN_INTERVALS: usize = 8;

fn approximate_bytes(interval: &Interval) -> usize {
    const ENTRY_BYTES: usize = 16;
    /// A thread that has run has a few histograms.
    const HISTOGRAM_BYTES: usize = 1536;
    let entries: usize = interval.tracks.iter().map(|track| track.entries.len()).sum();
    entries * ENTRY_BYTES
        + size_of_val(&interval.order[..])
        + interval.activity.len() * (size_of::<Activity>() + HISTOGRAM_BYTES)
}

/// Drops the intervals that ended more than `keep` ago.
pub fn drop_old(recording: &mut Recording, keep: Nanos) {
    let oldest_kept = recording.duration() - keep;
    let mut bytes: usize = recording.intervals.iter().map(|interval| approximate_bytes(interval)).sum();
    let mut count = 0;
    for interval in &recording.intervals[..recording.intervals.len().saturating_sub(MIN_INTERVALS)] {
        if interval.end > oldest_kept && bytes <= MAX_BYTES {
            break;
        }
        bytes -= approximate_bytes(interval);
        count += 1;
    }
    drop_first(recording, count);
}

/// Drops the first `count` intervals, which must leave one. A process's state holds until it changes, so the states
/// of living processes move into the first interval that is left.
pub fn drop_first(recording: &mut Recording, count: usize) {
    let dropped = Vec::from_iter(recording.intervals.drain(..count));
    let Some(first) = recording.intervals.first_mut().filter(|_| count > 0) else { return };
    let first = Arc::make_mut(first);
    let mut activity = Vec::new();
    for (task, old) in dropped.iter().flat_map(|interval| &interval.activity) {
        if old.process.is_some() && recording.tasks[*task].end.is_none_or(|end| end > first.start) {
            activity.push((*task, Activity { process: old.process.clone(), ..Activity::default() }));
        }
    }
    // Of two states of one process, the later in this list stays.
    activity.append(&mut first.activity);
    first.activity = activity;
    first.fold();
}
