//! Which piece of generated code was at an address, and when.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::code::jit::Load;
use crate::model::{Nanos, Text, Unnamed};

/// Samples are never this late, so code that was replaced longer ago is forgotten.
const MEMORY: Nanos = Nanos::millis(5000);

/// A number that no other load of any process has.
pub fn generation() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[derive(Clone, Debug)]
pub struct Code {
    range: Range<u64>,
    pub name: Text,
    pub generation: u32,
    /// When it is known to have been there.
    during: Range<Nanos>,
}

#[derive(Clone, Default)]
pub struct Loads {
    /// By start. A fork shares it until one of the two changes.
    current: Arc<BTreeMap<u64, Code>>,
    replaced: Vec<Code>,
}

impl Loads {
    /// `loads` were written at some time in `window`, unless they say when.
    pub fn add(&mut self, loads: Vec<Load>, window: Range<Nanos>) {
        self.replaced.retain(|code| code.during.end + MEMORY > window.end);
        for Load { range, name, moved_from, time } in loads {
            let (current, window) =
                (Arc::make_mut(&mut self.current), time.map_or(window.clone(), |time| time..time));
            let Some(name) = name.or_else(|| Some(current.get(&moved_from)?.name.clone())) else { continue };
            if current.get(&range.start).is_some_and(|code| code.range == range && code.name == name) {
                continue;
            }
            // Code that replaces none takes all earlier samples, since its entry may have come late.
            let mut since = Nanos::ZERO;
            while let Some((&start, _)) =
                current.range(..range.end).next_back().filter(|(_, code)| code.range.end > range.start)
            {
                let old =
                    current.remove(&start).map(|old| Code { during: old.during.start..window.start, ..old });
                self.replaced.extend(old.filter(|old| !old.during.is_empty()));
                since = window.end;
            }
            current.insert(
                range.start,
                Code { range, name, generation: generation(), during: since..Nanos(u64::MAX) },
            );
        }
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// The newest code at `address`.
    pub fn current(&self, address: u64) -> Option<&Code> {
        Some(self.current.range(..=address).next_back()?.1).filter(|code| code.range.contains(&address))
    }

    pub fn find(&self, address: u64, time: Nanos) -> Result<&Code, Unnamed> {
        let current = self.current(address);
        let mut all = current.into_iter().chain(self.replaced.iter().rev());
        let found = all.find(|code| code.range.contains(&address) && code.during.contains(&time));
        found.ok_or(if current.is_some() { Unnamed::Reused } else { Unnamed::NotInJitMap })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(range: Range<u64>, name: &str, time: Option<u64>) -> Vec<Load> {
        vec![Load { range, name: Some(name.into()), moved_from: 0, time: time.map(Nanos) }]
    }

    #[test]
    fn a_reused_address_has_each_name_only_while_that_is_certain() {
        let mut loads = Loads::default();
        loads.add(load(10..30, "first", None), Nanos(50)..Nanos(60));
        loads.add(load(20..40, "second", None), Nanos(70)..Nanos(80));
        loads.add(load(20..40, "second", None), Nanos(80)..Nanos(90));
        loads.add(load(25..26, "third", Some(95)), Nanos(90)..Nanos(100));
        let name = |address, time| loads.find(address, Nanos(time)).map(|code| &*code.name);
        assert_eq!(
            [1, 69, 75, 85, 94, 95].map(|time| name(25, time)),
            [Ok("first"), Ok("first"), Err(Unnamed::Reused), Ok("second"), Ok("second"), Ok("third")]
        );
        assert_eq!(name(15, 85), Err(Unnamed::NotInJitMap));
    }
}
