//! What the resolver, having unwound the samples, asks of the sources. Each kind of hint has a channel of its own.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustc_hash::FxHashMap;

use crate::model::{LockWordRequest, Nanos, Tid};

/// Where a thread's stack begins. Above it lie the environment or the thread's own data, which are often far larger.
#[derive(Clone, Copy)]
pub struct StackRoot {
    pub address: u64,
    /// The stack word at `address - 8`, to check that it is still the same stack.
    /// On x86-64 it is the return address into the entry point.
    pub last_word: Option<u64>,
}

impl StackRoot {
    /// What is worth keeping of a `copy` from `sp` up: all of it, unless it is still the same stack.
    pub fn trim(self, sp: u64, copy: &[u8]) -> &[u8] {
        let below = self.address.checked_sub(sp).and_then(|depth| copy.get(..depth as usize));
        let is_same = |below: &&[u8]| {
            below.last_chunk().is_some_and(|&word| self.last_word == Some(u64::from_ne_bytes(word)))
        };
        below.filter(is_same).unwrap_or(copy)
    }
}

/// What a sample takes from user mode. Both cost the target time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Capture {
    pub stack_bytes: usize,
    /// The kernel follows the frame pointers. Where there are none, that ends in a fault.
    pub chain: bool,
}

impl Capture {
    /// The kernel's limit, less room for the rest of the record.
    pub const MAX_STACK_BYTES: usize = 63 << 10;
}

/// The parts of a thread's stack that unwinding needs. The inside of a large frame is not among them.
#[derive(Clone, Default)]
pub struct StackRanges {
    /// In order, and with gaps between them.
    pub ranges: Vec<Range<u64>>,
    /// When any of them was last requested.
    pub requested: Nanos,
}

impl StackRanges {
    const MAX_SPAN_BYTES: u64 = 8 << 20;

    pub fn end(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.end)
    }

    pub fn take_request(&mut self, request: StackRequest) {
        self.add(request.range);
        self.requested = request.time;
    }

    /// Ranges that are too far from the new one are on another stack, and are dropped.
    fn add(&mut self, mut new: Range<u64>) {
        new.end = new.end.min(new.start.saturating_add(Self::MAX_SPAN_BYTES));
        self.ranges.retain(|old| old.end.max(new.end) - old.start.min(new.start) <= Self::MAX_SPAN_BYTES);
        let first = self.ranges.partition_point(|old| old.end < new.start);
        let end = self.ranges.partition_point(|old| old.start <= new.end);
        for old in self.ranges.drain(first..end) {
            new = old.start.min(new.start)..old.end.max(new.end);
        }
        self.ranges.insert(first, new);
    }
}

/// Asks for a part of a stack that is deeper than a sample holds.
pub struct StackRequest {
    pub tid: Tid,
    pub range: Range<u64>,
    /// On the monotonic clock.
    pub time: Nanos,
}

impl StackRequest {
    /// A thread's stack is not read any more once it has not been asked for this long.
    pub const LIFETIME: Nanos = Nanos::SECOND;
}

/// What the samples so far have needed.
#[derive(Default)]
pub struct CaptureNeeds {
    /// The most that any sample has needed, and how many samples that is based on.
    pub capture: Capture,
    pub samples: u64,
    pub roots: FxHashMap<Tid, StackRoot>,
}

/// A hint for a source that does not run is dropped.
pub struct HintSenders {
    /// For the perf sampler, after each interval.
    pub capture: Sender<CaptureNeeds>,
    /// For the stack reader or the ptrace sampler.
    pub stacks: Sender<StackRequest>,
    /// For the off-CPU sampler: a thread that was blocked with more stack than was copied.
    pub deep_waits: Sender<Tid>,
    /// Also for the off-CPU sampler.
    pub lock_words: Sender<LockWordRequest>,
}

pub struct HintReceivers {
    pub capture: Receiver<CaptureNeeds>,
    pub stacks: Receiver<StackRequest>,
    pub waits: WaitHints,
}

/// The hints for the off-CPU sampler.
pub struct WaitHints {
    pub deep_waits: Receiver<Tid>,
    pub lock_words: Receiver<LockWordRequest>,
}

pub fn hint_channels() -> (HintSenders, HintReceivers) {
    let (capture_sender, capture) = channel();
    let (stacks_sender, stacks) = channel();
    let (deep_waits_sender, deep_waits) = channel();
    let (lock_words_sender, lock_words) = channel();
    let senders = HintSenders {
        capture: capture_sender,
        stacks: stacks_sender,
        deep_waits: deep_waits_sender,
        lock_words: lock_words_sender,
    };
    (senders, HintReceivers { capture, stacks, waits: WaitHints { deep_waits, lock_words } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requested_ranges_are_joined_where_they_touch_and_dropped_on_another_stack() {
        let mut wanted = StackRanges::default();
        for range in [50..60, 10..20, 30..40, 20..35] {
            wanted.add(range);
        }
        assert_eq!(wanted.ranges, [10..40, 50..60]);
        wanted.add(1 << 30..1 << 31);
        assert_eq!((wanted.ranges.len(), wanted.end()), (1, (1 << 30) + StackRanges::MAX_SPAN_BYTES));
    }

    #[test]
    fn a_copy_ends_at_the_root_only_of_the_same_stack() {
        let copy: Vec<u8> = [5_u64, 6, 7].into_iter().flat_map(u64::to_ne_bytes).collect();
        let kept = |address, last_word| StackRoot { address, last_word }.trim(0x100, &copy).len();
        assert_eq!(kept(0x110, Some(6)), 16);
        let others = [(0x110, Some(5)), (0x110, None), (0x100, None), (0xf0, Some(6)), (0x200, Some(6))];
        assert_eq!(others.map(|(address, last_word)| kept(address, last_word)), [24; 5]);
    }
}
