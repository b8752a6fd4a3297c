//! Follows each allocated block until it is freed, for as long as every free is seen.
//!
//! A block that outlives a pause of the tracer may have been freed unseen, so the count starts anew after each pause.

mod block;
mod bursts;

use std::mem;

use rustc_hash::FxHashMap;

pub use self::block::Block;
use self::block::{Blocks, MAX_BLOCKS};
use self::bursts::Bursts;
use super::threads::Threads;
use crate::model::{
    Basis, Entry, Flags, Id, Interval, LabelSetId, Marker, Nanos, Pid, Recorder, Series, SeriesId, StackId,
    TaskId, Unit,
};

/// After a pause, all blocks of a span count once it is this long. A shorter span is left to [`Bursts`].
const MIN_SPAN: Nanos = Nanos::SECOND;
/// A lower result is no address, but a null pointer or the status of `posix_memalign`.
const LOWEST_ADDRESS: u64 = 4096;
const TOO_MANY_BLOCKS: &str =
    "too many blocks are held to follow them all, so the unfreed bytes are a lower bound";

#[derive(Default)]
pub struct Unfreed {
    /// The span in which every free has been seen counts from this time on. It is absent while the tracer is paused.
    counts_from: Option<Nanos>,
    has_had_gap: bool,
    /// The call that each thread is in, with the stack pointer that it began with.
    requests: FxHashMap<TaskId, (u64, Block)>,
    blocks: Blocks,
    bursts: Bursts,
    is_full: bool,
}

pub fn unfreed_series(recorder: &mut Recorder) -> SeriesId {
    recorder.series(Series::new(Series::UNFREED, Unit::Bytes, Basis::Unfreed))
}

fn enter<'a>(recorder: &mut Recorder, interval: &Interval, blocks: impl Iterator<Item = &'a Block>) {
    let series = unfreed_series(recorder);
    let mut sums = FxHashMap::<_, u64>::default();
    for block in blocks {
        let sum = sums.entry((block.task, block.stack, block.flags)).or_default();
        *sum = sum.saturating_add(block.bytes);
    }
    // An entry of no weight tells an interval in which nothing is held from one in which that is not known.
    if sums.is_empty() && !recorder.recording().tasks.is_empty() {
        sums.insert((TaskId::from_index(0), recorder.marker_stack(Marker::Other), Flags::NONE), 0);
    }
    for ((task, stack, flags), bytes) in sums {
        let weight = bytes.saturating_mul(interval.millis());
        let entry = Entry { task, stack, flags, labels: LabelSetId::NONE, count: 1, weight };
        recorder.log(interval.end, series, entry);
    }
}

impl Unfreed {
    pub fn start(&mut self, time: Nanos) {
        self.counts_from = Some(if self.has_had_gap { time + MIN_SPAN } else { time });
    }

    pub fn stop(&mut self) {
        *self = Self { has_had_gap: true, ..Self::default() };
    }

    pub fn pause(&mut self) {
        if self.counts_from.is_some() {
            self.bursts.end(mem::take(&mut self.blocks));
        }
        self.end_span();
    }

    fn end_span(&mut self) {
        *self = Self { has_had_gap: true, bursts: mem::take(&mut self.bursts), ..Self::default() };
    }

    /// Some records before `time` are missing.
    pub fn restart(&mut self, time: Nanos) {
        if self.counts_from.is_some() {
            self.end_span();
            self.start(time);
        }
    }

    pub fn requested(&mut self, frame: u64, block: Block) {
        if self.counts_from.is_some() {
            self.requests.insert(block.task, (frame, block));
        }
    }

    /// One of the allocator's functions has returned, which may be an inner one.
    pub fn returned(&mut self, pid: Pid, task: TaskId, frame: u64, address: u64) {
        let Some(&(_, block)) = self.requests.get(&task).filter(|request| request.0 == frame) else { return };
        self.requests.remove(&task);
        self.bursts.vacated(pid, address);
        let blocks = self.blocks.entry(pid).or_default();
        if blocks.len() >= MAX_BLOCKS {
            self.is_full = true;
        } else if address >= LOWEST_ADDRESS {
            blocks.insert(address, block);
        }
    }

    pub fn freed(&mut self, pid: Pid, address: u64) {
        self.bursts.vacated(pid, address);
        if let Some(blocks) = self.blocks.get_mut(&pid) {
            blocks.remove(&address);
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.blocks.remove(&pid);
        self.bursts.retain(|other| other != pid);
    }

    /// Enters the blocks that are held at the end of `interval`, or were when their process ended in it.
    /// Returns a notice, if one is due.
    pub fn tick(
        &mut self,
        recorder: &mut Recorder,
        threads: &Threads,
        interval: &Interval,
    ) -> Option<&'static str> {
        // An interval after the target's end gets no entry, which would replace the blocks that it held then.
        if threads.have_all_ended() && self.blocks.is_empty() {
            return None;
        }
        if self.counts_from.is_some_and(|from| from <= interval.end) {
            self.bursts = Bursts::default();
            enter(recorder, interval, self.blocks.values().flat_map(FxHashMap::values));
        } else if self.bursts.are_enough() {
            enter(recorder, interval, self.bursts.leaked());
        }
        let is_running = |pid| threads.representative(recorder, pid).is_some();
        self.blocks.retain(|&pid, _| is_running(pid));
        self.bursts.retain(is_running);
        self.requests.retain(|&task, _| recorder.recording().tasks[task].end.is_none());
        self.is_full.then_some(TOO_MANY_BLOCKS)
    }

    fn all_blocks(&mut self) -> impl Iterator<Item = &mut Block> {
        let requested = self.requests.values_mut().map(|(_, block)| block);
        self.blocks.values_mut().flat_map(FxHashMap::values_mut).chain(requested)
    }

    /// Forgets the earlier bursts, and returns the stacks of the current span.
    pub fn held(&mut self) -> impl Iterator<Item = &mut StackId> {
        self.bursts = Bursts::default();
        self.all_blocks().map(|block| &mut block.stack)
    }

    pub fn renumber(&mut self, tasks: &[TaskId]) {
        for block in self.all_blocks() {
            block.task = tasks[block.task.index()];
        }
        self.requests = self.requests.drain().map(|(_, request)| (request.1.task, request)).collect();
    }
}
