//! Go. Its code is native and has tables of its own, so only its goroutines and its collector's pauses are read
//! from its memory.

mod goroutines;
mod layout;
mod traceback;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use self::goroutines::GoroutineList;
use super::launch::Launcher;
use super::map_entry::NamedCode;
use super::memory::Memory;
use super::{AttachError, Evidence, Facts, Goroutines, Process, Reader, Runtime};
use crate::model::{Nanos, Pid};

/// Go's linker puts the variables that have no pointers in this section, the smallest first.
pub const SECTION: &str = ".noptrbss";
const SEARCHED_BYTES: u64 = 512 << 10;
/// The statistics are searched for again after this many looks, until there has been a collection.
const LOOKS_PER_SEARCH: u32 = 5;
/// They keep this many pauses.
const RING: usize = 256;
/// The end of the last collection, the sum of all pauses, a ring of their lengths, a ring of their ends, and their number.
const WORDS: usize = 2 + 2 * RING + 1;

const FACTS: Facts = Facts {
    language: "Go",
    marker_symbol: SECTION,
    has_own_frames: false,
    has_distinct_entries: false,
    ..Facts::DEFAULT
};

pub struct Go;

impl Runtime for Go {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
        let section = process.image.symbols.get(SECTION).ok_or(AttachError::NotReady)?;
        let start = section.start.wrapping_add(process.image.bias);
        let searched = start..start.saturating_add((section.end - section.start).min(SEARCHED_BYTES));
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let goroutines = GoroutineList::new(process);
        Ok(Box::new(GoReader {
            memory: process.memory.clone(),
            goroutines,
            searched,
            looks: 0,
            address: None,
            since,
        }))
    }

    fn name_code(&self, _: &str) -> Option<NamedCode> {
        None
    }

    fn add_options(&self, _: &mut Launcher) {}

    fn lacks_options(&self, _: Pid, _: &Evidence) -> bool {
        false
    }

    fn advice(&self) -> String {
        String::new()
    }
}

/// Whether `words` are the part of `runtime.memstats` that has their pauses.
///
/// That part has had one layout since Go 1.8, but has moved, and a stripped binary has no symbol for it.
fn are_statistics(words: &[u64]) -> bool {
    const YEAR_2001: u64 = 1_000_000_000 * Nanos::SECOND.0;
    let Some(last) = words.get(WORDS - 1).and_then(|&count| (count as u32).checked_sub(1)) else {
        return false;
    };
    let slot = last as usize % RING;
    words[0] > YEAR_2001 && words[0] == words[2 + RING + slot] && (1..=words[1]).contains(&words[2 + slot])
}

/// The pauses of the collections that have ended after `since`, as far as the ring still has them.
fn pauses_since(words: &[u64], since: u64) -> Vec<Nanos> {
    (0..RING).filter(|slot| words[2 + RING + slot] > since).map(|slot| Nanos(words[2 + slot])).collect()
}

struct GoReader {
    memory: Arc<dyn Memory>,
    goroutines: GoroutineList,
    searched: Range<u64>,
    looks: u32,
    address: Option<u64>,
    /// The collections up to this time have been reported, or are from before the recording. It counts from 1970.
    since: u64,
}

impl GoReader {
    fn search(&self) -> Option<u64> {
        let words =
            self.memory.at(self.searched.start).copy_words((self.searched.end - self.searched.start) / 8)?;
        Some(self.searched.start + words.windows(WORDS).position(are_statistics)? as u64 * 8)
    }
}

impl Reader for GoReader {
    /// A collection stops the world twice, and Go gives the sum of the two.
    fn pauses(&mut self) -> Vec<Nanos> {
        if self.address.is_none() && self.looks.is_multiple_of(LOOKS_PER_SEARCH) {
            self.address = self.search();
        }
        self.looks = self.looks.wrapping_add(1);
        let words = self
            .address
            .and_then(|address| self.memory.at(address).copy_words(WORDS as u64))
            .unwrap_or_default();
        if !are_statistics(&words) || words[0] <= self.since {
            return Vec::new();
        }
        pauses_since(&words, std::mem::replace(&mut self.since, words[0]))
    }

    fn goroutines(&mut self) -> Result<Option<Vec<Goroutines>>, &'static str> {
        self.goroutines.read()
    }

    fn expire(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_statistics_are_known_by_their_last_collection_and_give_each_pause_once() {
        let mut words = [0; WORDS];
        let now = 1_800_000_000 * Nanos::SECOND.0;
        for (index, word) in [(0, now), (1, 900), (2 + 255, 40), (2, 50), (2 + RING, now), (WORDS - 1, 257)] {
            words[index] = word;
        }
        words[2 + RING + 255] = now - 10;
        assert!(are_statistics(&words));
        assert_eq!(pauses_since(&words, now - 11), [Nanos(50), Nanos(40)]);
        assert_eq!(pauses_since(&words, now - 10), [Nanos(50)]);
        words[0] += 1;
        assert!(!are_statistics(&words));
    }
}
