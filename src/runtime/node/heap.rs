//! Reads the objects on V8's heap. A pointer to one has its lowest bit set, and a small integer is in the upper half
//! of its word.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layout::Layout;
use crate::runtime::memory::{Fields, MAX_NAME_BYTES, Memory, Remote, checked_wide_name};

/// An array has its length in its second word, and then its elements.
const ARRAY_LENGTH: u64 = 8;
const ARRAY_DATA: u64 = 16;
/// The types of strings are below this one. Their bits say how a string is stored.
const FIRST_OTHER_TYPE: u16 = 128;
const STORAGE_MASK: u16 = 7;
const SEQUENTIAL: u16 = 0;
const CONCATENATED: u16 = 1;
const EXTERNAL: u16 = 2;
const SLICED: u16 = 3;
const FORWARDED: u16 = 5;
const ONE_BYTE: u16 = 8;
const STRING_LENGTH: u64 = 12;
const STRING_DATA: u64 = 16;
const MAX_STRING_PARTS: usize = 64;
const MAX_MAPS: usize = 4096;

pub fn small_integer(word: u64) -> Option<u32> {
    (word as u32 == 0).then_some((word >> 32) as u32)
}

/// A stretch of a string's characters.
pub struct Characters<'a> {
    pub start: Remote<'a>,
    pub count: u64,
    /// The number of bytes of each.
    pub width: u64,
}

pub struct Heap {
    pub memory: Arc<dyn Memory>,
    pub layout: Layout,
    /// The type that each map stands for. The maps of V8's own objects never move.
    types: std::cell::RefCell<FxHashMap<u64, u16>>,
}

impl Heap {
    pub fn new(memory: Arc<dyn Memory>, layout: Layout) -> Self {
        Self { memory, layout, types: Default::default() }
    }

    /// The object that `word` points to. A weak reference has the next bit set too.
    pub fn object(&self, word: u64) -> Option<Remote<'_>> {
        (word & 5 == 1).then(|| self.memory.at(word & !3))
    }

    pub fn field(&self, object: Remote, offset: u64) -> Option<Remote<'_>> {
        self.object(object.u64(offset)?)
    }

    pub fn element(&self, array: Remote, index: u64) -> Option<Remote<'_>> {
        self.field(array, ARRAY_DATA + index * 8)
    }

    /// The type of the objects that begin with `map`.
    pub fn type_of_map(&self, map: u64) -> Option<u16> {
        let mut types = self.types.borrow_mut();
        if types.len() > MAX_MAPS {
            types.clear();
        }
        if let Some(&known) = types.get(&map) {
            return Some(known);
        }
        let found = self.object(map)?.u16(self.layout.map_type)?;
        types.insert(map, found);
        Some(found)
    }

    pub fn is_of_type(&self, object: Remote, wanted: u16) -> bool {
        object.u64(0).and_then(|map| self.type_of_map(map)) == Some(wanted)
    }

    pub fn byte_array(&self, array: Remote) -> Option<Vec<u8>> {
        // Later versions store the length as a plain number.
        let word = array.u64(ARRAY_LENGTH)?;
        array.inner(ARRAY_DATA).copy(small_integer(word).unwrap_or(word as u32).into())
    }

    /// The parts that a string is made of, in their order.
    pub fn characters<'a>(&'a self, string: Remote<'a>) -> Option<Vec<Characters<'a>>> {
        let mut parts = Vec::new();
        let mut left = vec![string];
        for _ in 0..MAX_STRING_PARTS {
            let Some(string) = left.pop() else { return Some(parts) };
            let kind = self.type_of_map(string.u64(0)?).filter(|&kind| kind < FIRST_OTHER_TYPE)?;
            let count = u64::from(string.u32(STRING_LENGTH)?);
            let width = if kind & ONE_BYTE != 0 { 1 } else { 2 };
            match kind & STORAGE_MASK {
                CONCATENATED => {
                    left.extend([self.field(string, STRING_DATA + 8)?, self.field(string, STRING_DATA)?])
                }
                FORWARDED => left.push(self.field(string, STRING_DATA)?),
                SLICED => {
                    let whole = self.flat(self.field(string, STRING_DATA)?)?;
                    let skipped = u64::from(small_integer(string.u64(STRING_DATA + 8)?)?) * width;
                    parts.push(Characters { start: whole.inner(skipped), count, width });
                }
                _ => parts.push(Characters { start: self.flat(string)?, count, width }),
            }
        }
        None
    }

    /// The characters of a string that has them in one piece.
    fn flat<'a>(&self, string: Remote<'a>) -> Option<Remote<'a>> {
        match self.type_of_map(string.u64(0)?)? & STORAGE_MASK {
            SEQUENTIAL => Some(string.inner(STRING_DATA)),
            EXTERNAL => string.follow(STRING_DATA + 8),
            _ => None,
        }
    }

    pub fn name(&self, string: Remote) -> Option<String> {
        let parts = self
            .characters(string)
            .filter(|parts| parts.iter().map(|part| part.count).sum::<u64>() <= MAX_NAME_BYTES)?;
        parts
            .iter()
            .map(|part| checked_wide_name(&part.start.copy(part.count * part.width)?, part.width as usize))
            .collect()
    }
}
