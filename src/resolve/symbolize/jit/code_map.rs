//! Which piece of generated code was at an address, and when.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use super::file::CodeLoad;
use crate::model::{Nanos, Text, Unnamed};

/// Samples are never this late, so code that was replaced longer ago is forgotten.
const MAX_SAMPLE_DELAY: Nanos = Nanos::millis(5000);

/// A number that no other load of any process has.
pub fn generation() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[derive(Clone, Debug)]
pub struct CodeRange {
    pub range: Range<u64>,
    pub name: Text,
    pub generation: u32,
    /// Before this time, other code may have been at some of its addresses.
    since: Nanos,
}

#[derive(Clone, Default)]
pub struct CodeMap {
    /// The key is the start address.
    current: BTreeMap<u64, CodeRange>,
    /// The code that was overwritten, oldest first, each with the stretch of time within which it was overwritten.
    replaced: Vec<(CodeRange, Range<Nanos>)>,
}

impl CodeMap {
    /// `loads` were written at some time in `window`, unless they say when.
    pub fn add(&mut self, loads: Vec<CodeLoad>, window: Range<Nanos>) {
        self.replaced.retain(|(_, gone)| gone.end + MAX_SAMPLE_DELAY > window.end);
        for CodeLoad { range, name, moved_from, time } in loads {
            let current = &mut self.current;
            let window = time.map_or(window.clone(), |time| time..time);
            let Some(name) = name.or_else(|| Some(current.get(&moved_from)?.name.clone())) else { continue };
            let mut since = Nanos::ZERO;
            while let Some((_, old)) =
                current.range(..range.end).next_back().filter(|(_, code)| code.range.end > range.start)
            {
                let old = old.clone();
                let part = |range| CodeRange { range, ..old.clone() };
                // The parts of the old code outside the new one stay: YJIT overwrites the last jump of a block with the next block.
                let rests = [old.range.start..range.start, range.end..old.range.end].map(part);
                let covered = part(old.range.start.max(range.start)..old.range.end.min(range.end));
                current.remove(&old.range.start);
                current.extend(
                    rests
                        .into_iter()
                        .filter(|rest| !rest.range.is_empty())
                        .map(|rest| (rest.range.start, rest)),
                );
                since = since.max(old.since);
                if old.name != name {
                    since = since.max(window.end);
                    self.replaced.push((covered, window.clone()));
                }
            }
            current.insert(range.start, CodeRange { range, name, generation: generation(), since });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// The newest code at `address`.
    pub fn current(&self, address: u64) -> Option<&CodeRange> {
        Some(self.current.range(..=address).next_back()?.1).filter(|code| code.range.contains(&address))
    }

    /// Finds the code that was at `address` at `time`. The first code at an address takes all earlier samples too,
    /// since its entry may have come late.
    pub fn find(&self, address: u64, time: Nanos) -> Result<&CodeRange, Unnamed> {
        let current = self.current(address).ok_or(Unnamed::NotInJitMap)?;
        let mut earlier = self.replaced.iter().take_while(|_| time < current.since);
        match earlier.find(|(code, gone)| code.range.contains(&address) && time < gone.end) {
            Some((code, gone)) if time < gone.start => Ok(code),
            Some(_) => Err(Unnamed::Reused),
            None => Ok(current),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(range: Range<u64>, name: &str, time: Option<u64>) -> Vec<CodeLoad> {
        vec![CodeLoad { range, name: Some(name.into()), moved_from: 0, time: time.map(Nanos) }]
    }

    #[test]
    fn a_reused_address_has_each_name_only_while_that_is_certain() {
        let mut loads = CodeMap::default();
        loads.add(load(10..30, "first", None), Nanos(50)..Nanos(60));
        loads.add(load(20..40, "second", None), Nanos(70)..Nanos(80));
        loads.add(load(20..40, "second", None), Nanos(80)..Nanos(90));
        loads.add(load(25..26, "third", Some(95)), Nanos(90)..Nanos(100));
        let name = |address, time| loads.find(address, Nanos(time)).map(|code| &*code.name);
        assert_eq!(
            [1, 69, 75, 85, 94, 95].map(|time| name(25, time)),
            [Ok("first"), Ok("first"), Err(Unnamed::Reused), Ok("second"), Ok("second"), Ok("third")]
        );
        assert_eq!(
            [name(15, 85), name(35, 1), name(40, 85)],
            [Ok("first"), Ok("second"), Err(Unnamed::NotInJitMap)]
        );
    }
}
