//! What a series weighs in one interval, by thread and stack.
//!
//! These are most of what a long recording holds, so they are kept packed: most take 2 or 3 bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;

use crate::model::{LabelSetId, StackId, TaskId};

/// Facts about samples that queries need without walking their stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Flags(pub u8);

impl Flags {
    pub const NONE: Self = Self(0);
    /// The stack does not reach its thread's entry point.
    pub const CUT: Self = Self(1);
    /// It does, but only because its outer part was rebuilt.
    pub const STITCHED: Self = Self(2);
    /// The weight was raised to make up for lost samples, and so is an estimate.
    pub const SCALED: Self = Self(4);
    /// The sample waited for data that the core's own caches do not hold.
    pub const UNCACHED: Self = Self(8);
    /// It waited for data that they do hold. With neither flag, that is not known.
    pub const CACHED: Self = Self(16);
    /// The wait is part of a cycle of waits.
    pub const DEADLOCKED: Self = Self(32);
    /// The thread takes requests from clients elsewhere, so this is no wait for work.
    pub const IN_REQUEST: Self = Self(64);
    /// The stack is a blocker's, and the wait that is charged to it was one for work.
    pub const IDLE: Self = Self(128);

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub task: TaskId,
    pub stack: StackId,
    pub flags: Flags,
    pub labels: LabelSetId,
    /// Samples. Zero for weight that was measured another way.
    pub count: u32,
    /// In the unit of the series.
    pub weight: u64,
}

impl Entry {
    fn key(&self) -> (TaskId, StackId, Flags, LabelSetId) {
        (self.task, self.stack, self.flags, self.labels)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            weight: self.weight.saturating_add(other.weight),
            ..self
        }
    }

    /// Sorts them, and adds up those with the same task, stack, flags and labels.
    pub fn folded(mut entries: Vec<Self>) -> impl Iterator<Item = Self> {
        entries.sort_by_key(Self::key);
        add_up(entries.into_iter())
    }
}

fn add_up(sorted: impl Iterator<Item = Entry>) -> impl Iterator<Item = Entry> {
    sorted
        .coalesce(|kept, next| if kept.key() == next.key() { Ok(kept.plus(next)) } else { Err((kept, next)) })
}

/// Sorted by task, stack, flags and labels, of which no two have all the same.
#[derive(Clone, Default, PartialEq)]
pub struct Entries {
    /// Numbers of 7 bits a byte. An entry has how far its stack is from the last one's, with a bit for whether it
    /// is of another [`Sort`], and its count. With that bit, its flags and labels and its weight follow.
    bytes: Box<[u8]>,
    /// Each task, and where its bytes end.
    tasks: Box<[(TaskId, u32)]>,
    len: usize,
    /// Those of all entries together.
    flags: Flags,
}

/// What neighbours mostly have in common.
#[derive(Clone, Copy, Default)]
struct Sort {
    flags: Flags,
    labels: LabelSetId,
    /// The weight of one sample.
    each: u64,
}

impl Sort {
    fn new(flags: Flags, labels: LabelSetId, count: u32, weight: u64) -> Self {
        Self { flags, labels, each: weight.checked_div(count.into()).unwrap_or(0) }
    }

    fn weight(&self, count: u32) -> u64 {
        self.each.wrapping_mul(count.into())
    }
}

fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
fn take(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.split_off_first()?;
    if first < 0x80 {
        return Some(first.into());
    }
    let (mut number, mut shift) = (u64::from(first & 0x7f), 7);
    loop {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
}

impl Entries {
    fn pack(folded: impl Iterator<Item = Entry>) -> Self {
        let (mut bytes, mut tasks, mut len) = (Vec::new(), Vec::new(), 0);
        let (mut folded, mut last, mut sort) = (folded.peekable(), 0, Sort::default());
        let mut all_flags = Flags::NONE;
        while let Some(Entry { task, stack, flags, labels, count, weight }) = folded.next() {
            let is_other = (flags, labels, weight) != (sort.flags, sort.labels, sort.weight(count));
            put(&mut bytes, u64::from(stack.0 - last) << 1 | u64::from(is_other));
            put(&mut bytes, count.into());
            if is_other {
                put(&mut bytes, u64::from(labels.0) << 8 | u64::from(flags.0));
                put(&mut bytes, weight);
                sort = Sort::new(flags, labels, count, weight);
            }
            (last, len) = (stack.0, len + 1);
            all_flags = all_flags.with(flags);
            if folded.peek().is_none_or(|next| next.task != task) {
                tasks.push((task, bytes.len() as u32));
                (last, sort) = (0, Sort::default());
            }
        }
        Self { bytes: bytes[..].into(), tasks: tasks[..].into(), len, flags: all_flags }
    }

    /// Neither is unpacked whole, which would take ten times its memory.
    pub fn plus(&self, other: &Self) -> Self {
        Self::pack(add_up(self.iter().merge_by(other.iter(), |mine, theirs| mine.key() <= theirs.key())))
    }

    /// The `keep` heaviest, which must be fewer than all, and the rest moved onto the stack `other`.
    pub fn heaviest(&self, keep: usize, other: StackId) -> Self {
        let mut weights = Vec::from_iter(self.iter().map(|entry| entry.weight));
        let (heavier, &mut least, _) = weights.select_nth_unstable_by_key(keep, |&weight| Reverse(weight));
        let (mut ties, mut rest) =
            (heavier.iter().filter(|&&weight| weight == least).count(), BTreeMap::new());
        let kept = Self::pack(self.iter().filter(|&entry| {
            let is_tie = entry.weight == least && ties > 0;
            ties -= usize::from(is_tie);
            let is_kept = is_tie || entry.weight > least;
            if !is_kept {
                let moved = Entry { stack: other, ..entry };
                rest.entry(moved.key()).and_modify(|sum| *sum = moved.plus(*sum)).or_insert(moved);
            }
            is_kept
        }));
        kept.plus(&Self::pack(rest.into_values()))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether any entry has this flag.
    pub fn has(&self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry> {
        self.among(|_| true)
    }

    pub fn among(&self, is_wanted: impl Fn(TaskId) -> bool) -> impl Iterator<Item = Entry> {
        self.unpack((0..self.tasks.len()).filter(move |&at| is_wanted(self.tasks[at].0)))
    }

    pub fn of(&self, task: TaskId) -> impl Iterator<Item = Entry> {
        self.unpack(self.tasks.binary_search_by_key(&task, |run| run.0).into_iter())
    }

    /// Those of the tasks at these places. Every query goes through here, and `flat_map` is slower.
    fn unpack(&self, mut places: impl Iterator<Item = usize>) -> impl Iterator<Item = Entry> {
        let (mut bytes, mut task, mut stack, mut sort) = (&[][..], TaskId(0), 0, Sort::default());
        std::iter::from_fn(move || {
            if bytes.is_empty() {
                let at = places.next()?;
                let start = at.checked_sub(1).map_or(0, |last| self.tasks[last].1);
                bytes = &self.bytes[start as usize..self.tasks[at].1 as usize];
                (task, stack, sort) = (self.tasks[at].0, 0, Sort::default());
            }
            let (head, count) = (take(&mut bytes)?, take(&mut bytes)? as u32);
            let mut weight = sort.weight(count);
            if head & 1 == 1 {
                let marks = take(&mut bytes)?;
                weight = take(&mut bytes)?;
                sort = Sort::new(Flags(marks as u8), LabelSetId((marks >> 8) as u32), count, weight);
            }
            stack += (head >> 1) as u32;
            Some(Entry { task, stack: StackId(stack), flags: sort.flags, labels: sort.labels, count, weight })
        })
    }
}

impl FromIterator<Entry> for Entries {
    fn from_iter<T: IntoIterator<Item = Entry>>(entries: T) -> Self {
        Self::pack(Entry::folded(Vec::from_iter(entries)))
    }
}

impl fmt::Debug for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::{any, prop_oneof};

    use super::*;

    fn sampled(task: u32, stack: u32, count: u32) -> Entry {
        let weight = u64::from(count) * 1_001_001;
        Entry {
            task: TaskId(task),
            stack: StackId(stack),
            flags: Flags::NONE,
            labels: LabelSetId::NONE,
            count,
            weight,
        }
    }

    #[test]
    fn the_same_place_adds_up_and_a_sample_takes_two_bytes() {
        let entries = Entries::from_iter((0..3000).map(|at| sampled(at % 2, at % 1000, 1)));
        let odd = Vec::from_iter((1..1000).step_by(2).map(|stack| sampled(1, stack, 3)));
        assert_eq!((entries.len(), Vec::from_iter(entries.of(TaskId(1)))), (1000, odd));
        assert_eq!((entries.of(TaskId(2)).count(), entries.bytes.len()), (0, 2 * (1000 + 5)));
    }

    #[test]
    fn two_sets_add_up_in_order() {
        let mine = Entries::from_iter([sampled(0, 1, 1), sampled(0, 5, 2), sampled(2, 3, 1)]);
        let theirs = Entries::from_iter([sampled(0, 5, 4), sampled(1, 9, 1), sampled(2, 0, 1)]);
        let both = [sampled(0, 1, 1), sampled(0, 5, 6), sampled(1, 9, 1), sampled(2, 0, 1), sampled(2, 3, 1)];
        assert_eq!((Vec::from_iter(mine.plus(&theirs).iter()), theirs.plus(&mine).len()), (both.into(), 5));
    }

    #[test]
    fn all_but_the_heaviest_move_onto_one_stack_of_their_task() {
        let counts = [(0, 1, 2), (0, 2, 1), (0, 3, 7), (0, 4, 2), (1, 1, 1), (1, 2, 9)];
        let entries =
            |rows: &[(_, _, _)]| Entries::from_iter(rows.iter().map(|it| sampled(it.0, it.1, it.2)));
        let left = [(0, 1, 2), (0, 3, 7), (0, 8, 3), (1, 2, 9), (1, 8, 1)];
        assert_eq!(entries(&counts).heaviest(3, StackId(8)), entries(&left));
    }

    proptest::proptest! {
        #[test]
        fn any_entries_come_back(
            rows in btree_map(
                (0..3_u32, prop_oneof![0..9_u32, any::<u32>()], prop_oneof![0..1_u8, any::<u8>()], prop_oneof![0..1_u32, any::<u32>()]),
                (prop_oneof![0..3_u32, any::<u32>()], prop_oneof![0..5_u64, any::<u64>()]),
                0..60,
            )
        ) {
            let sorted = Vec::from_iter(rows.into_iter().map(|((task, stack, flags, labels), (count, weight))| {
                Entry { flags: Flags(flags), labels: LabelSetId(labels), weight, ..sampled(task, stack, count) }
            }));
            assert_eq!(Vec::from_iter(Entries::from_iter(sorted.iter().rev().copied()).iter()), sorted);
        }
    }
}
