//! Copies the frames of a running thread in one system call, so that they have the least time to change.

use std::borrow::Cow;
use std::ops::Range;

use crate::runtime::memory::Memory;

const PAGE: u64 = 4096;
/// This much is copied on each side of the frames that the last read has found.
const MARGIN: u64 = 768;
const MAX_WINDOWS: usize = 8;
const MAX_WINDOW_BYTES: u64 = 64 << 10;

/// Where a thread's frames were at its last read.
pub type Windows = Vec<Range<u64>>;

pub struct Snapshot<'a> {
    memory: &'a dyn Memory,
    copies: Vec<(u64, Vec<u8>)>,
    used: Windows,
}

/// The values of some pointers just before and just after a snapshot.
pub struct Pointers<const COUNT: usize> {
    pub before: [u64; COUNT],
    pub after: [u64; COUNT],
}

impl<'a> Snapshot<'a> {
    /// Copies `windows`, between two reads of the pointers at these addresses. The windows are dropped if one is gone.
    pub fn take<const COUNT: usize>(
        memory: &'a dyn Memory,
        windows: &mut Windows,
        pointers: [u64; COUNT],
    ) -> Option<(Self, Pointers<COUNT>)> {
        let mut copies = Vec::from_iter(
            windows.iter().map(|window| (window.start, vec![0; (window.end - window.start) as usize])),
        );
        let mut before = [[0; 8]; COUNT];
        let mut after = [[0; 8]; COUNT];
        let mut parts = Vec::from_iter(pointers.into_iter().zip(before.iter_mut().map(|word| &mut word[..])));
        parts.extend(copies.iter_mut().map(|(address, bytes)| (*address, &mut bytes[..])));
        parts.extend(pointers.into_iter().zip(after.iter_mut().map(|word| &mut word[..])));
        if memory.read_parts(&mut parts).is_none() {
            windows.clear();
            return None;
        }
        let pointers =
            Pointers { before: before.map(u64::from_le_bytes), after: after.map(u64::from_le_bytes) };
        Some((Self { memory, copies, used: Vec::new() }, pointers))
    }

    /// The bytes at `address`, from the snapshot if it has them.
    pub fn bytes(&mut self, address: u64, length: u64) -> Option<Cow<'_, [u8]>> {
        self.used.push(address..address.checked_add(length)?.checked_add(PAGE)? - PAGE);
        self.copied(address, length as usize)
            .map(Cow::Borrowed)
            .or_else(|| self.memory.at(address).copy(length).map(Cow::Owned))
    }

    fn copied(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.copies.iter().find_map(|(start, bytes)| {
            bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..)?.get(..length)
        })
    }

    /// The windows for the next snapshot. They stay within the pages that have been read, which are sure to exist.
    pub fn next_windows(mut self) -> Windows {
        self.used.sort_unstable_by_key(|range| range.start);
        let mut windows = Windows::new();
        for range in self.used {
            let start = range.start.saturating_sub(MARGIN).max(range.start / PAGE * PAGE);
            let end = (range.end + MARGIN).min(range.end.next_multiple_of(PAGE));
            match windows.last_mut() {
                Some(last) if start <= last.end && end - last.start <= MAX_WINDOW_BYTES => {
                    last.end = last.end.max(end)
                }
                _ => windows.push(start..end),
            }
        }
        // The largest have the most frames.
        windows.sort_by_key(|window| window.start.wrapping_sub(window.end));
        windows.retain(|window| window.end - window.start <= MAX_WINDOW_BYTES);
        windows.truncate(MAX_WINDOWS);
        windows
    }
}

/// The process as it was at the snapshot, as far as that has copied it.
impl Memory for Snapshot<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        match self.copied(address, buffer.len()) {
            Some(bytes) => buffer.copy_from_slice(bytes),
            None => self.memory.read(address, buffer)?,
        }
        Some(())
    }
}
