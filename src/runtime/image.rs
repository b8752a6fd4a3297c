//! The program or library that holds a runtime, as one process has loaded it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::memory::checked_name;
use crate::model::Text;

/// What a runtime needs of its ELF file. Addresses are those in the file.
pub trait BinaryFile: Send + Sync {
    /// Whether the file may define this symbol. This is much quicker than [`Self::each_symbol`].
    fn mentions(&self, symbols: &[&str]) -> bool;

    /// Calls `visit` with the raw name and the addresses of each function and variable that the file defines.
    fn each_symbol(&self, visit: &mut dyn FnMut(&[u8], Range<u64>));

    /// The addresses of the section `name`.
    fn section(&self, name: &str) -> Option<Range<u64>>;

    /// Reads up to `length` bytes of code or constants.
    fn constants(&self, address: u64, length: u64) -> Option<Vec<u8>>;

    /// The function around `address`, by the unwind table.
    fn function_range(&self, address: u64) -> Option<Range<u64>>;

    /// Whether a function begins at `address`, as opposed to a cold part that was split off one.
    fn is_entry(&self, address: u64) -> bool;

    /// What Go's own table says of the code at `address`.
    fn go_frame(&self, address: u64) -> Option<GoFrame>;
}

pub struct GoFrame {
    pub function: Text,
    /// The number of bytes between the stack pointer and the caller's frame, or on x86-64 its return address.
    pub size: Option<u32>,
    pub is_root: bool,
}

/// The symbols of a file that its runtime has asked for, by name.
pub type Symbols = BTreeMap<String, Range<u64>>;

#[derive(Clone)]
pub struct Image {
    pub file: Arc<dyn BinaryFile>,
    pub symbols: Arc<Symbols>,
    /// Adding this to an address in the file gives the one in the process.
    pub bias: u64,
}

impl Image {
    /// Where the variable `name` is in the process.
    pub fn variable(&self, name: &str) -> Option<u64> {
        Some(self.symbols.get(name)?.start.wrapping_add(self.bias))
    }

    /// The value that the file gives the constant `name`.
    pub fn constant(&self, name: &str) -> Option<Vec<u8>> {
        let range = self.symbols.get(name)?;
        self.file.constants(range.start, (range.end - range.start).min(4096))
    }

    /// The string at `address` in the process, if it is one of the file's constants.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let bytes = self.file.constants(address.wrapping_sub(self.bias), 128)?;
        checked_name(&bytes[..memchr::memchr(0, &bytes)?])
    }

    /// The addresses in the file of the functions whose names begin with one of `prefixes`.
    pub fn functions(&self, prefixes: &[&str]) -> Functions {
        let matching =
            self.symbols.iter().filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        let mut ranges = Vec::from_iter(matching.map(|(_, range)| range.clone()));
        ranges.sort_by_key(|range| range.start);
        Functions(ranges)
    }
}

/// The addresses of some functions, sorted.
#[derive(Default)]
pub struct Functions(Vec<Range<u64>>);

impl Functions {
    pub fn one(range: Range<u64>) -> Self {
        Self(vec![range])
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: u64) -> bool {
        let after = self.0.partition_point(|range| range.start <= address);
        self.0[..after].last().is_some_and(|range| range.contains(&address))
    }
}
