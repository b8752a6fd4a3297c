//! Finds spikes while recording, before their intervals are merged with the quiet ones around them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::detect::{self, IntervalValue};
use crate::model::{Nanos, Recording, Spike, SpikeSubject};
use crate::query::Scope;

/// Beyond this many spikes, the smallest one of the most frequent subject is dropped.
pub const MAX_KEPT: usize = 32;
/// The intervals that the median is taken over: ten minutes.
const HISTORY: usize = 1200;
/// An interval may stand out only later, once the median has fallen. It is kept if it is no older than this,
/// because older intervals have already been merged.
const RECENT: Nanos = Nanos::millis(60_000);

#[derive(Default)]
pub struct SpikeTracker {
    history: BTreeMap<SpikeSubject, VecDeque<IntervalValue>>,
    /// The end of the last interval that was measured.
    measured: Nanos,
    /// The spikes that have ended. They are kept however the median changes later.
    finished: Vec<Spike>,
}

impl SpikeTracker {
    /// Measures the new intervals of `recording`, and returns all the spikes to keep.
    ///
    /// A spike that is still going on is returned only while it stands out, because it may turn out to be a new
    /// level.
    pub fn observe(&mut self, recording: &Recording) -> Vec<Spike> {
        let scope = Scope::whole(recording);
        for interval in scope.intervals.iter().filter(|interval| interval.start >= self.measured) {
            for subject in detect::subjects(interval) {
                self.history.entry(subject).or_default();
            }
            for (subject, measurements) in &mut self.history {
                measurements.extend(detect::measure(subject, &scope, interval));
                if measurements.len() > HISTORY {
                    measurements.pop_front();
                }
            }
        }
        self.measured = scope.end();

        let mut ongoing = Vec::new();
        for (subject, measurements) in &mut self.history {
            for spike in detect::detect(subject, measurements.make_contiguous(), &scope) {
                if spike.to == scope.end() {
                    ongoing.push(spike);
                } else if scope.end() - spike.to <= RECENT {
                    join(&mut self.finished, spike);
                }
            }
        }
        self.finished.retain(|spike| spike.to > recording.start());
        while self.finished.len() > MAX_KEPT {
            drop_least(&mut self.finished);
        }
        let mut all = self.finished.clone();
        for spike in ongoing {
            join(&mut all, spike);
        }
        all
    }
}

/// Adds `spike`, or widens the one of the same subject that it overlaps.
fn join(spikes: &mut Vec<Spike>, spike: Spike) {
    match spikes.iter_mut().find(|known| known.subject == spike.subject && known.overlaps(&spike)) {
        // Do not extend a spike backwards: against a fallen median, the whole earlier level would count as part of
        // it.
        Some(known) if spike.to <= known.to => {}
        Some(known) if spike.from >= known.from => {
            known.to = spike.to;
            known.peak = known.peak.max(spike.peak);
        }
        Some(_) => {}
        None => spikes.push(spike),
    }
}

fn drop_least(spikes: &mut Vec<Spike>) {
    let peers = |spike: &Spike| spikes.iter().filter(|other| other.subject == spike.subject).count();
    let least = (0..spikes.len()).min_by_key(|&at| (Reverse(peers(&spikes[at])), spikes[at].excess()));
    if let Some(at) = least {
        spikes.remove(at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;
    use crate::query::{Window, spikes};

    /// Records `halves` half seconds of a quiet server. `extra` gives the milliseconds of `compact` in each.
    fn record(halves: u32, extra: impl Fn(u32) -> u32) -> Recording {
        let mut run = Fixture::new();
        let mut tracker = SpikeTracker::default();
        let main = run.thread(100, 100, "shop");
        for half in 0..halves {
            run.spend(main, "main;serve", 25);
            if extra(half) > 0 {
                run.spend(main, "main;compact", extra(half));
            }
            let kept = tracker.observe(run.tick().recorder.recording());
            run.recorder.keep_spikes(kept);
        }
        run.finish()
    }

    #[test]
    fn a_spike_keeps_its_time_and_its_stacks_for_an_hour() {
        let recording = record(7200, |half| if (60..63).contains(&half) { 450 } else { 0 });
        let found = spikes(&Scope::whole(&recording));
        let [only] = &found[..] else { panic!("{} spikes", found.len()) };
        assert_eq!((only.spike.from, only.spike.to), (Nanos::millis(30_000), Nanos::millis(31_500)));
        assert_eq!(only.shown(), ["95.0%", "5.0%"]);
        assert_eq!(&*only.contributor.as_ref().unwrap().function.name, "compact");
        let around = Scope::new(&recording, Window::Range(Nanos::millis(29_000), Nanos::millis(33_000)));
        assert_eq!((around.length(), around.range_notice()), (Nanos::millis(4000), None));
        assert!(recording.intervals.len() <= 128 + 16 + 12, "{}", recording.intervals.len());
    }

    #[test]
    fn a_new_level_is_no_spike() {
        assert_eq!(record(400, |half| if half >= 20 { 400 } else { 0 }).spikes, []);
    }

    #[test]
    fn of_too_many_spikes_the_largest_stay() {
        let recording = record(4000, |half| if half % 40 == 20 { 200 + half / 20 } else { 0 });
        let first = recording.spikes.iter().map(|spike| spike.from).min();
        assert_eq!((recording.spikes.len(), first), (MAX_KEPT, Some(Nanos::millis(68 * 20_000 + 10_000))));
        assert!(recording.intervals.len() <= 128 + 16 + MAX_KEPT * 9, "{}", recording.intervals.len());
    }
}
