//! Turns the records in the sampler's rings into events, without duplicates, and reports what was lost.

use std::collections::hash_map::Entry;

use super::{PerfSampler, RecordKey, Replacement};
use crate::model::{Event, EventKind, Nanos, Observation};
use crate::source::perf::losses::{self, KeptSample};
use crate::source::perf::record::{self, Layout, Origin};
use crate::source::perf::ring::read_ring;

/// Whether a record is not the duplicate of one from another event on the same thread.
fn is_original(chosen: Entry<RecordKey, u64>, event: u64, replacement: Replacement) -> bool {
    let chosen = chosen.or_insert(event);
    if *chosen < replacement.first_event && event >= replacement.first_event {
        *chosen = event;
    }
    *chosen == event
}

impl PerfSampler {
    /// Moves the records of one ring up to `cut_off` into `out`.
    fn read(&mut self, index: usize, cut_off: Nanos, out: &mut Vec<Event>) {
        let ring = &mut self.rings[index];
        let switches = ring.switches;
        let mut bytes_read = 0;
        let mut was_full = false;
        let mut reported_lost = 0;
        let mut kept = Vec::new();
        read_ring(
            &mut ring.buffer,
            &mut self.scratch,
            cut_off,
            |Origin { tid, time, event }, kind, misc, bytes| {
                let stream = self.streams_of_events.get(&event).copied().unwrap_or(0);
                let rate_divisor = if event < self.replacement.first_event {
                    self.previous_rate_divisor
                } else {
                    self.rate_divisor
                };
                let layout = self.streams[stream].layout.map(|layout| layout.with_rate_divisor(rate_divisor));
                let lost = record::lost(kind, bytes);
                self.switch_records += if switches { lost.unwrap_or(1) } else { 0 };
                let replacement = if switches { self.switch_replacement } else { self.replacement };
                bytes_read += bytes.len() + 8;
                was_full |= lost.is_some()
                    || bytes_read + 2 * self.capture_sizer.current.stack_bytes.max(bytes.len())
                        > self.ring_bytes;
                if let Some(count) = lost {
                    if switches {
                        out.push(Observation::LostSwitches(count).at(time));
                    }
                    reported_lost += count;
                } else if switches && kind == record::SAMPLE {
                    if let Some(wakeups) = &self.wakeups
                        && let Some(wakeup) = wakeups.parse(kind, bytes)
                    {
                        out.push(wakeup.at(time));
                    }
                } else if replacement.is_in_force(event, time)
                    && (event >= self.first_shared_event
                        || is_original(
                            self.chosen_events.entry(RecordKey { tid, ring: index, stream }),
                            event,
                            replacement,
                        ))
                    && let Some(layout) = layout
                {
                    self.samples += u64::from(stream == 0 && !switches && kind == record::SAMPLE);
                    layout.parse(kind, misc, bytes, self.roots.get(&tid).copied(), |kind| {
                        if let EventKind::Sample(sample) = &kind {
                            kept.push(KeptSample { stream, tid, time, weight: sample.weight });
                        }
                        out.push(kind.at(time));
                    });
                }
            },
        );
        if was_full && !switches {
            self.report_losses(index, reported_lost, &kept, cut_off, out);
        }
    }

    /// Says what the ring at `index` has lost. `reported` is the count in its own records.
    fn report_losses(
        &mut self,
        index: usize,
        reported: u64,
        kept: &[KeptSample],
        time: Nanos,
        out: &mut Vec<Event>,
    ) {
        let by_stream = match &mut self.losses {
            None => losses::by_stream(reported, kept, self.streams.len()),
            Some(counters) => Vec::from_iter(self.streams.iter_mut().map(|stream| {
                let events = stream.events.iter_mut();
                let in_ring = events.filter(|event| self.rings_of_events.get(&event.id()) == Some(&index));
                in_ring.map(|event| counters.take(event)).sum()
            })),
        };
        self.samples += by_stream[0];
        for (stream, lost) in by_stream.into_iter().enumerate().filter(|&(_, lost)| lost > 0) {
            let usual = match self.streams[stream].layout {
                Some(Layout::Fixed(weight)) => Some(weight.times(self.rate_divisor)),
                _ => None,
            };
            self.overflowed = true;
            out.extend(losses::attribute(lost, stream, usual, kept));
            out.push(Observation::LostSamples(lost).at(time));
        }
    }

    /// Reports the records up to `cut_off`, ring by ring.
    pub fn drain(&mut self, cut_off: Nanos, out: &mut Vec<Event>) {
        for index in 0..self.rings.len() {
            self.read(index, cut_off, out);
        }
    }
}
