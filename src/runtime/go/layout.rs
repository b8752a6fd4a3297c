//! Finds the list of goroutines and the fields of each by what they hold, since a stripped binary has no symbols for
//! them and their offsets differ between versions.

use crate::model::Text;
use crate::runtime::Image;
use crate::runtime::memory::{Fields, Memory};

/// A `g` begins with the bounds of its stack, and has its saved registers here in every version.
pub const STACK_END: u64 = 8;
pub const SAVED_SP: u64 = 56;
pub const SAVED_PC: u64 = 64;
/// The goroutine's id is at one of these offsets. The later one comes first: no other field there can hold a 1.
const ID_OFFSETS: [u64; 2] = [160, 152];
/// The function that the goroutine began with lies no further in.
const SEARCHED_WORDS: u64 = 48;
pub const MAX_GOROUTINES: u64 = 1 << 22;
const MAX_REASONS: usize = 64;
const MAX_REASON_BYTES: u64 = 64;
/// Of a section, only this much is searched. The linker puts the smallest variables first.
const SEARCHED_BYTES: u64 = 1 << 20;

pub struct Layout {
    /// The address of the slice `runtime.allgs`.
    pub list: u64,
    /// The offsets of these fields in a `g`.
    pub id: u64,
    pub start_function: u64,
    /// The runtime's words for each wait reason, by its number.
    pub reasons: Vec<Text>,
}

/// The address and the words of one of the sections of variables.
fn section(memory: &dyn Memory, image: &Image, name: &str) -> Option<(u64, Vec<u64>)> {
    let range = image.file.section(name)?;
    let start = range.start.wrapping_add(image.bias);
    Some((start, memory.at(start).copy_words((range.end - range.start).min(SEARCHED_BYTES) / 8)?))
}

/// The offsets of the id and of the start function, if `words` are the `g` of the main goroutine.
fn main_goroutine(image: &Image, words: &[u64]) -> Option<(u64, u64)> {
    let id = ID_OFFSETS.into_iter().find(|offset| words[*offset as usize / 8] == 1)?;
    let is_main = |offset: &u64| {
        let frame = image.file.go_frame(words[*offset as usize / 8].wrapping_sub(image.bias));
        frame.is_some_and(|frame| &*frame.function == "runtime.main")
    };
    Some((id, (id..SEARCHED_WORDS * 8).step_by(8).find(is_main)?))
}

/// Reads `runtime.waitReasonStrings`, an array of pointers and lengths that is known by its first items.
fn wait_reasons(memory: &dyn Memory, image: &Image) -> Option<Vec<Text>> {
    const FIRST: [&str; 3] = ["", "GC assist marking", "IO wait"];
    let (_, words) = section(memory, image, ".data")?;
    let text = |string: &[u64]| match *string {
        [_, 0] => Some(Text::default()),
        [address, length @ ..=MAX_REASON_BYTES] => Some(Text::from_bytes(&memory.at(address).copy(length)?)),
        _ => None,
    };
    let start = words.windows(2 * FIRST.len()).position(|window| {
        let strings = || window.chunks(2).zip(FIRST);
        strings().all(|(string, known)| string[1] == known.len() as u64)
            && strings().all(|(string, known)| text(string).as_deref() == Some(known))
    })?;
    Some(words[start..].chunks(2).take(MAX_REASONS).map_while(text).collect())
}

impl Layout {
    /// `runtime.allgs` is the one slice whose first item is the main goroutine. It is empty while the runtime starts.
    pub fn find(memory: &dyn Memory, image: &Image) -> Option<Self> {
        let (start, words) = section(memory, image, ".bss")?;
        let (index, (id, start_function)) = words.windows(3).enumerate().find_map(|(index, slice)| {
            let &[items, length, capacity] = slice else { return None };
            if !(1..=capacity).contains(&length) || capacity > MAX_GOROUTINES {
                return None;
            }
            let first = memory.at(items).follow(0)?.copy_words(SEARCHED_WORDS)?;
            Some((index, main_goroutine(image, &first)?))
        })?;
        let reasons = wait_reasons(memory, image).unwrap_or_default();
        Some(Self { list: start + index as u64 * 8, id, start_function, reasons })
    }

    /// How much of a `g` has to be read.
    pub fn header_bytes(&self) -> usize {
        self.start_function.max(self.id + 32) as usize + 8
    }

    /// The status, without the bit that the collector sets while it scans the stack.
    pub fn status(&self, header: &[u8]) -> Option<u32> {
        Some(header.u32(self.id - 8)? & 0xfff)
    }

    pub fn wait_reason(&self, header: &[u8]) -> Option<u8> {
        header.u8(self.id + 24)
    }
}
