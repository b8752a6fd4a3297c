//! What `stalltop watch` does with each new state of its recording: it saves a snapshot for each trigger.

use std::collections::VecDeque;

use crate::formats::snapshot::{self, CappedFolder};
use crate::formats::{report, shown};
use crate::model::{Nanos, Recording};
use crate::query::{Condition, Firing, Triggers};

/// Snapshots that could not be written are kept in memory, up to this many and this size. The first ones stay, since
/// they are nearest to the cause.
const MAX_UNSAVED: usize = 4;
const MAX_UNSAVED_BYTES: usize = 32 << 20;
const RETRY_PERIOD: Nanos = Nanos::millis(5000);

struct EncodedSnapshot {
    bytes: Vec<u8>,
    /// The clock time and the kind of its trigger.
    time: String,
    kind: &'static str,
}

pub struct FlightRecorder {
    triggers: Triggers,
    folder: CappedFolder,
    unsaved: VecDeque<EncodedSnapshot>,
    next_retry: Nanos,
}

/// Each method takes the clock time at the end of the recording, in seconds since the Unix epoch, and returns the lines
/// to log.
impl FlightRecorder {
    pub fn new(triggers: Triggers, folder: CappedFolder) -> Self {
        Self { triggers, folder, unsaved: VecDeque::new(), next_retry: Nanos::ZERO }
    }

    pub fn note_signal(&mut self, recording: &Recording) {
        self.triggers.fire(Condition::Signal, recording, None);
    }

    pub fn observe(&mut self, recording: &Recording, clock_time: u64) -> Vec<String> {
        let mut lines = Vec::new();
        if recording.duration() >= self.next_retry {
            self.retry(recording.duration(), &mut lines);
        }
        for firing in self.triggers.observe(recording) {
            lines.push(self.save(&firing, recording, clock_time));
        }
        lines
    }

    /// Saves what is still due at the end of the recording. `exit` says how the target has ended, if it has.
    pub fn finish(mut self, recording: &Recording, clock_time: u64, exit: Option<String>) -> Vec<String> {
        if exit.is_some() {
            self.triggers.fire(Condition::Exit, recording, exit);
        }
        let mut lines = Vec::new();
        self.retry(recording.duration(), &mut lines);
        let mut due = self.triggers.observe(recording);
        due.extend(self.triggers.take_pending());
        lines.extend(due.iter().map(|firing| self.save(firing, recording, clock_time)));
        lines.extend(self.unsaved.iter().map(|lost| format!("the snapshot of {} is lost", lost.time)));
        lines
    }

    fn retry(&mut self, now: Nanos, lines: &mut Vec<String>) {
        self.next_retry = now + RETRY_PERIOD;
        while let Some(first) = self.unsaved.front()
            && let Ok(path) = self.folder.save(&first.bytes, &first.time, first.kind)
        {
            lines.push(format!("saved {} after all", shown(&path)));
            self.unsaved.pop_front();
        }
    }

    fn save(&mut self, firing: &Firing, recording: &Recording, clock_time: u64) -> String {
        let excerpt = firing.snapshot(recording, clock_time);
        let line = report::trigger(&excerpt.meta).unwrap_or_default();
        let mut bytes = Vec::new();
        let encoded = snapshot::write(&excerpt, &mut bytes).map_err(anyhow::Error::from);
        if let Err(error) = encoded.and_then(|()| self.folder.check_size(bytes.len())) {
            return format!("{line} Not saved: {error}.");
        }
        let fired = excerpt.meta.trigger.as_ref().map_or(Nanos::ZERO, |trigger| trigger.time);
        let time = excerpt.meta.clock_time(fired);
        let kind = firing.condition.kind();
        let error = match self.folder.save(&bytes, &time, kind) {
            Ok(path) => return format!("{line} Saved {}", shown(&path)),
            Err(error) => error,
        };
        let held: usize = self.unsaved.iter().map(|unsaved| unsaved.bytes.len()).sum();
        if self.unsaved.len() == MAX_UNSAVED || held + bytes.len() > MAX_UNSAVED_BYTES {
            return format!("{line} Not saved: {error}.");
        }
        self.unsaved.push_back(EncodedSnapshot { bytes, time, kind });
        format!("{line} Not saved yet: {error}. It will be tried again.")
    }
}
