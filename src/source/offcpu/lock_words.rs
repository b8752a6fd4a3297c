//! Reads who holds each lock that has waiters, once in each round of off-CPU samples.
//!
//! A lock changes hands while most of its waiters sleep on, so reading it once for each wait would not do.

use rustc_hash::FxHashMap;

use crate::model::{LockWord, LockWordRequest, Nanos, Tid};
use crate::process::proc;

/// A request comes long after the wait that caused it, so it also holds for the waits of this much more time.
const REQUEST_LIFETIME: Nanos = Nanos::millis(2000);
/// No more words than this are read in one round.
const MAX_WORDS: usize = 256;

pub fn read_word(word: LockWord) -> Option<u64> {
    let mut bytes = [0; 8];
    (proc::read_memory(word.pid, word.address, &mut bytes).ok()? == bytes.len())
        .then(|| u64::from_ne_bytes(bytes))
}

/// The wait that a thread is in.
struct OpenWait {
    seen: Nanos,
    word: Option<LockWord>,
}

#[derive(Default)]
pub struct LockWords {
    waits: FxHashMap<Tid, OpenWait>,
    /// The words that the resolver has asked for, each with the time at which that request ends.
    requested: FxHashMap<LockWord, Nanos>,
    /// The words that have been read in this round.
    values: FxHashMap<LockWord, u64>,
}

impl LockWords {
    /// The thread was `seen` in a new wait. `owner` is the word that its call points to, as it was then.
    pub fn wait_began(&mut self, tid: Tid, seen: Nanos, owner: Option<(LockWord, u64)>) {
        self.waits.insert(tid, OpenWait { seen, word: owner.map(|(word, _)| word) });
        self.values.extend(owner);
    }

    pub fn wait_ended(&mut self, tid: Tid) {
        self.waits.remove(&tid);
    }

    pub fn take_request(&mut self, request: LockWordRequest, time: Nanos) {
        self.requested.insert(request.word, time + REQUEST_LIFETIME);
        if let Some(wait) = self.waits.get_mut(&request.waiter).filter(|wait| wait.seen == request.seen) {
            wait.word = Some(request.word);
        }
    }

    /// Reads the words that no new wait has read, and ends the round.
    pub fn end_round(&mut self, time: Nanos, read: impl Fn(LockWord) -> Option<u64>) -> Vec<(LockWord, u64)> {
        self.requested.retain(|_, end| time < *end);
        let waited_for = self.waits.values().filter_map(|wait| wait.word);
        for word in waited_for.chain(self.requested.keys().copied()) {
            if self.values.len() < MAX_WORDS && !self.values.contains_key(&word) {
                self.values.insert(word, read(word).unwrap_or(0));
            }
        }
        self.values.drain().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pid;

    const WORD: LockWord = LockWord { pid: Pid(1), address: 8 };

    #[test]
    fn a_word_is_read_in_every_round_until_its_last_waiter_has_moved() {
        let mut words = LockWords::default();
        words.wait_began(Tid(2), Nanos(1), Some((WORD, 5)));
        assert_eq!(words.end_round(Nanos(2), |_| Some(6)), [(WORD, 5)]);
        assert_eq!(words.end_round(Nanos(3), |_| Some(6)), [(WORD, 6)]);
        words.wait_ended(Tid(2));
        assert_eq!(words.end_round(Nanos(4), |_| Some(6)), []);
    }

    #[test]
    fn a_request_outlasts_its_lifetime_only_for_the_wait_that_caused_it() {
        for (seen, reads) in [(Nanos(1), 1), (Nanos(2), 0)] {
            let mut words = LockWords::default();
            words.wait_began(Tid(2), seen, None);
            words.take_request(LockWordRequest { word: WORD, waiter: Tid(2), seen: Nanos(1) }, Nanos::ZERO);
            assert_eq!(words.end_round(Nanos::SECOND, |_| Some(6)).len(), 1);
            assert_eq!(words.end_round(REQUEST_LIFETIME, |_| Some(6)).len(), reads);
        }
    }
}
