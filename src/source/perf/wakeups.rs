//! Traces wake-ups of the target's threads. A wake-up starts a thread's wait in the run queue.
//!
//! A wake-up happens in whichever thread or interrupt causes it, so there is an event for each whole CPU, and the
//! kernel filters its records by the woken thread.

use std::ffi::CString;
use std::io;
use std::ops::RangeInclusive;

use perf_event::{Counter, SampleFlag};

use super::Ring;
use super::record::Traced;
use super::streams::{WakeupTracepoint, timestamped_event};
use crate::model::{EventKind, Observation, Switch, Tid};
use crate::source::pmu::EventCode;
use crate::source::tracefs::teardown;
use crate::sys;

/// A filter has to fit in a page.
const MAX_RANGES: usize = 120;
/// Every tracepoint's record has its flags here. These mark a hard interrupt, a soft one and an NMI, in which the
/// running thread has nothing to do with the event.
const FLAGS_OFFSET: usize = 2;
const IN_INTERRUPT: u8 = 0x08 | 0x10 | 0x40;

pub struct Wakeups {
    tracepoint: WakeupTracepoint,
    events: Vec<Counter>,
    covered: Vec<RangeInclusive<i32>>,
    /// Every thread is covered from the start, so that new threads need no new events.
    pub is_of_all: bool,
}

/// Returns at most `most` ranges that contain all of `ids`, which are sorted, and few other ids.
fn ranges(ids: &[i32], most: usize) -> Vec<RangeInclusive<i32>> {
    let mut gaps: Vec<_> = ids.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    let bridged = gaps.get(most - 1).copied().unwrap_or(1).max(1);
    ids.chunk_by(|a, b| b - a <= bridged).map(|run| run[0]..=run[run.len() - 1]).collect()
}

impl Wakeups {
    pub fn new(tracepoint: WakeupTracepoint) -> Self {
        Self { tracepoint, events: Vec::new(), covered: Vec::new(), is_of_all: false }
    }

    /// A filter cannot be changed, so a thread outside of it needs new events.
    pub(super) fn cover(&mut self, threads: impl Iterator<Item = Tid>, rings: &[Ring]) -> io::Result<()> {
        let mut ids: Vec<_> = threads.map(|tid| tid.0).collect();
        if ids.iter().all(|id| self.covered.iter().any(|range| range.contains(id))) {
            return Ok(());
        }
        ids.sort_unstable();
        self.covered = if self.is_of_all { vec![1..=i32::MAX] } else { ranges(&ids, MAX_RANGES) };
        let terms: Vec<_> = self
            .covered
            .iter()
            .map(|range| format!("(pid>={}&&pid<={})", range.start(), range.end()))
            .collect();
        let filter = CString::new(terms.join("||"))?;
        let open = |ring: &Ring| {
            let mut builder = timestamped_event(EventCode::tracepoint(self.tracepoint.id));
            let mut event = builder
                .exclude_kernel(false)
                .sample(SampleFlag::RAW)
                .sample_period(1)
                .any_pid()
                .one_cpu(ring.cpu)
                .build()?;
            sys::perf::set_filter(&event, &filter)?;
            sys::perf::redirect(&event, &ring.buffer)?;
            event.enable().map(|()| event)
        };
        self.events = rings.iter().filter(|ring| ring.switches).map(open).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// Stops tracing. A tracepoint costs time until its last event is closed, which takes the kernel
    /// too long to wait for here.
    pub fn close(&mut self) {
        self.covered.clear();
        if teardown::are_uprobes_in_use() {
            // Closing would make every uprobe pause too, and a tracepoint without enabled events costs little.
            for event in &mut self.events {
                let _ = event.disable();
            }
        } else if !self.events.is_empty() {
            teardown::close_in_background(std::mem::take(&mut self.events));
        }
    }

    pub fn parse(&self, kind: u32, bytes: &[u8]) -> Option<EventKind> {
        let record = Traced::parse(kind, bytes, false)?;
        let woken = Tid(i32::from_ne_bytes(*record.raw.get(self.tracepoint.tid_offset..)?.first_chunk()?));
        let is_interrupt = record.raw.get(FLAGS_OFFSET)? & IN_INTERRUPT != 0;
        let switch = if is_interrupt { Switch::Woken } else { Switch::WokenBy(record.tid) };
        Some(Observation::Switch { tid: woken, switch }.into())
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        if !self.events.is_empty() {
            teardown::close(std::mem::take(&mut self.events));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_smallest_gaps_are_bridged_first() {
        let ids = [3, 4, 7, 20, 90];
        assert_eq!(super::ranges(&ids, 9), [3..=4, 7..=7, 20..=20, 90..=90]);
        assert_eq!(super::ranges(&ids, 2), [3..=20, 90..=90]);
    }
}
