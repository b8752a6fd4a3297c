//! What the collector, having seen the samples, would like the sources to do.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Nanos, Pid, Tid};

/// Where a thread's stack begins. Above it lie the environment or the thread's own data, which are often far larger.
#[derive(Clone, Copy)]
pub struct Root {
    pub address: u64,
    /// The one just below. On x86-64 it is the return address into the entry point.
    pub last_word: Option<u64>,
}

impl Root {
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
pub struct StackWish {
    /// In order, and with gaps between them.
    pub ranges: Vec<Range<u64>>,
    /// When they were last needed.
    pub asked: Nanos,
}

impl StackWish {
    const MAX_SPAN_BYTES: u64 = 8 << 20;

    pub fn end(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.end)
    }

    /// Ranges that are too far from the new one are on another stack, and are dropped.
    pub fn add(&mut self, mut new: Range<u64>) {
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

#[derive(Default)]
pub struct WishList {
    /// The most that any sample has needed, and how many samples that is based on.
    pub capture: Capture,
    pub samples: u64,
    pub roots: FxHashMap<Tid, Root>,
    /// For threads that are deeper than a sample can hold: the rest of the stack.
    pub stacks: FxHashMap<Tid, StackWish>,
    /// Threads that were blocked with more stack than was copied.
    pub deep_waits: FxHashSet<Tid>,
    /// JVMs that ran code which their map does not name.
    pub java_maps: FxHashSet<Pid>,
}

/// The only thing that goes from the collector back to the sources. Clones share one list.
#[derive(Clone, Default)]
pub struct Wishes(Arc<Mutex<WishList>>);

impl Wishes {
    pub fn lock(&self) -> MutexGuard<'_, WishList> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wished_ranges_are_joined_where_they_touch_and_dropped_on_another_stack() {
        let mut wish = StackWish::default();
        for range in [50..60, 10..20, 30..40, 20..35] {
            wish.add(range);
        }
        assert_eq!(wish.ranges, [10..40, 50..60]);
        wish.add(1 << 30..1 << 31);
        assert_eq!((wish.ranges.len(), wish.end()), (1, (1 << 30) + StackWish::MAX_SPAN_BYTES));
    }

    #[test]
    fn a_copy_ends_at_the_root_only_of_the_same_stack() {
        let copy: Vec<u8> = [5_u64, 6, 7].into_iter().flat_map(u64::to_ne_bytes).collect();
        let kept = |address, last_word| Root { address, last_word }.trim(0x100, &copy).len();
        assert_eq!(kept(0x110, Some(6)), 16);
        let others = [(0x110, Some(5)), (0x110, None), (0x100, None), (0xf0, Some(6)), (0x200, Some(6))];
        assert_eq!(others.map(|(address, last_word)| kept(address, last_word)), [24; 5]);
    }
}
