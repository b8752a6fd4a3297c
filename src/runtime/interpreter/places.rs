//! Learns where an interpreter's loop keeps its frame and its instruction. That differs with each build.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::model::Registers;
use crate::runtime::memory::{Fields, Memory};
use crate::runtime::reader::{NativeFrame, StackWords, ThreadStack};

/// Slots further into a frame than this are not looked at.
const MAX_SLOTS: u64 = 128;
/// Every anchor is studied until so many have taught something, and then one in [`STUDY_STRIDE`].
const FIRST_LESSONS: u32 = 400;
const STUDY_STRIDE: u32 = 32;
/// A pair of places is not used with a lower score.
const MIN_SCORE: u32 = 8;
/// Scores are halved at this one, so that a program which changes its ways can change their order.
const MAX_SCORE: u32 = 4096;
const CANDIDATES: usize = 6;
const MAX_CALL_SITES: usize = 4096;
/// A call site has one place for each, so it needs fewer lessons than the whole loop.
const FIRST_LESSONS_OF_A_CALL: u32 = 30;

/// A register, or a stack slot counted down from the top of the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Register(u16),
    Slot(u64),
}

/// A native frame of the interpreter's loop.
#[derive(Clone, Copy)]
pub struct Anchor<'a> {
    /// Its index among the frames of its stack.
    pub index: usize,
    pub frame: &'a NativeFrame,
    /// The stack pointer of its caller.
    pub end: u64,
    pub stack: StackWords<'a>,
}

impl<'a> Anchor<'a> {
    /// Every frame of `stack` that has a caller, as if it were one.
    pub fn all(stack: &ThreadStack<'a>) -> impl Iterator<Item = Self> + use<'a> {
        let words = stack.words;
        stack.frames.windows(2).enumerate().map(move |(index, pair)| Self {
            index,
            frame: &pair[0],
            end: pair[1].sp(),
            stack: words,
        })
    }

    pub fn word(&self, place: Place) -> Option<u64> {
        match place {
            Place::Register(register) => self.frame.registers.get(register),
            Place::Slot(slot) => {
                (self.stack)(self.end.checked_sub(slot * 8).filter(|&at| at >= self.frame.sp())?)
            }
        }
    }

    /// Whether the thread's stack still has this frame as it was in `stack`, and the calls that it had made.
    pub fn is_unchanged(&self, stack: &ThreadStack, memory: &dyn Memory) -> bool {
        if self.index == 0 {
            return false;
        }
        let start = stack.frames[0].sp();
        let Some(now) = memory.at(start).copy(self.end.wrapping_sub(start)) else { return false };
        let return_addresses = stack.frames[1..=self.index].iter().map(|frame| frame.sp().wrapping_sub(8));
        let mut slots = return_addresses.chain((self.frame.sp()..self.end).step_by(8));
        slots.all(|slot| now.u64(slot.wrapping_sub(start)) == (self.stack)(slot))
    }

    /// The words of all places. The first slots have the caller's return address and registers, and so are left out.
    pub fn words(&self) -> impl Iterator<Item = (Place, u64)> {
        let saved = Registers::CALLEE_SAVED.len() as u64 + 1;
        let slots = (self.end.saturating_sub(self.frame.sp()) / 8).min(MAX_SLOTS);
        let places = (0..Registers::PC).map(Place::Register).chain((saved + 1..=slots).map(Place::Slot));
        places.filter_map(|place| Some((place, self.word(place)?)))
    }

    pub fn has_word(&self, wanted: u64) -> bool {
        self.words().any(|(_, word)| word == wanted)
    }
}

/// Where the pointer to the frame is, and the pointer into the bytecode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlacePair {
    pub frame: Place,
    pub instruction: Place,
}

#[derive(Default)]
struct Score {
    points: u32,
    last_words: [u64; 2],
}

#[derive(Default)]
struct Places {
    scores: FxHashMap<PlacePair, Score>,
    /// The pairs with the highest scores, best first.
    best: Vec<PlacePair>,
    anchors: u32,
    lessons: u32,
}

impl Places {
    /// Whether to look at every place of the next anchor, and to call [`Self::learn`].
    fn wants_lesson(&mut self, first_lessons: u32) -> bool {
        self.anchors = self.anchors.wrapping_add(1);
        (self.lessons < first_lessons && self.anchors < first_lessons * 8)
            || self.anchors.is_multiple_of(STUDY_STRIDE)
    }

    /// Takes the pairs of one anchor whose words were a frame, and an instruction of a function seen in that frame.
    ///
    /// A slot that was written long ago often has such words too, but they change less than the live ones.
    fn learn(&mut self, pairs: impl IntoIterator<Item = (PlacePair, [u64; 2])>) {
        let mut is_full = false;
        let mut has_learnt = false;
        for (pair, words) in pairs {
            let score = self.scores.entry(pair).or_default();
            let changes = words.iter().zip(score.last_words).filter(|&(&now, before)| now != before).count();
            score.points += 1 + 2 * changes as u32;
            score.last_words = words;
            is_full |= score.points >= MAX_SCORE;
            has_learnt = true;
        }
        if !has_learnt {
            return;
        }
        self.lessons = self.lessons.saturating_add(1);
        if is_full {
            self.scores.retain(|_, score| {
                score.points /= 2;
                score.points > 0
            });
        }
        let mut ranked = Vec::from_iter(self.scores.iter().filter(|(_, score)| score.points >= MIN_SCORE));
        ranked.sort_unstable_by_key(|&(&pair, score)| (Reverse(score.points), pair));
        self.best = ranked.into_iter().take(CANDIDATES).map(|(&pair, _)| pair).collect();
    }
}

/// The places in all parts of the loop.
#[derive(Default)]
pub struct LoopPlaces {
    /// These are for a sample in the loop itself.
    running: Places,
    /// These are for a sample in a function that the loop has called. Around a call, the compiler may have moved a
    /// register to any free slot, so each call site also has its own, by its return address.
    calling: Places,
    call_sites: FxHashMap<u64, Places>,
}

impl LoopPlaces {
    /// The pairs to try for `frame`, best first. `study` gives its plausible pairs, if there is more to learn.
    pub fn candidates(
        &mut self,
        frame: &NativeFrame,
        study: impl FnOnce() -> Vec<(PlacePair, [u64; 2])>,
    ) -> [Option<PlacePair>; CANDIDATES + 1] {
        if frame.is_interrupted {
            if self.running.wants_lesson(FIRST_LESSONS) {
                self.running.learn(study());
            }
            return std::array::from_fn(|rank| self.running.best.get(rank).copied());
        }
        if self.call_sites.len() > MAX_CALL_SITES {
            self.call_sites.clear();
        }
        let site = self.call_sites.entry(frame.pc()).or_default();
        if site.wants_lesson(FIRST_LESSONS_OF_A_CALL) {
            let pairs = study();
            self.calling.learn(pairs.iter().copied());
            site.learn(pairs);
        }
        let mut best = site.best.iter().take(1).chain(&self.calling.best).copied();
        std::array::from_fn(|_| best.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_register_that_is_sometimes_overwritten_beats_a_slot_that_is_always_plausible() {
        let live = PlacePair { frame: Place::Register(3), instruction: Place::Register(12) };
        let stale = PlacePair { frame: Place::Slot(9), instruction: Place::Slot(10) };
        let mut places = Places::default();
        for sample in 0..50 {
            let is_overwritten = sample % 5 == 0;
            let live = (!is_overwritten).then_some((live, [0x100, 0x2000 + sample]));
            places.learn([(stale, [0x100, 0x2000])].into_iter().chain(live));
        }
        assert_eq!(places.best, [live, stale]);
    }
}
