//! How much an imported file may hold. A small compressed file can stand for billions of rows, so each limit
//! is checked as the file is read.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, bail};

/// Of a file, and of what it unpacks to.
pub const MAX_BYTES: u64 = 4 << 30;
pub const MAX_DEPTH: usize = 16_384;
pub const MAX_EVENTS: usize = 256;
pub const MAX_SAMPLES: usize = 8_000_000;
pub const MAX_FUNCTIONS: usize = 1_000_000;
pub const MAX_PLACES: usize = 2_000_000;
/// The frames of all samples together. Reading so many takes seconds.
pub const MAX_FRAMES_READ: usize = 200_000_000;

/// A file that is itself large may take more memory: the limits hold once for each so many bytes of it.
const BYTES_PER_ALLOWANCE: usize = 200_000_000;
const MAX_ALLOWANCES: usize = 8;

/// What an import has taken in so far, of each thing that takes memory.
#[derive(Default)]
pub struct Size {
    pub samples: usize,
    /// The distinct beginnings of stacks, with inlined functions. Each is a frame of the flame.
    pub nodes: usize,
    pub functions: usize,
    /// Addresses in code, and the functions that are inlined at each.
    pub places: usize,
    pub threads: usize,
    pub name_bytes: usize,
    /// How much of the file has been read, before any unpacking.
    pub stored_bytes: Rc<Cell<usize>>,
}

impl Size {
    /// How many times the limits this file may hold.
    pub fn allowances(&self) -> usize {
        self.stored_bytes.get().div_ceil(BYTES_PER_ALLOWANCE).clamp(1, MAX_ALLOWANCES)
    }

    /// Each limit is what alone takes most of a gigabyte to report on, so their shares add up.
    pub fn check(&self) -> Result<()> {
        let parts = [
            (self.samples, MAX_SAMPLES, "samples"),
            (self.nodes, 7_000_000, "distinct beginnings of stacks"),
            (self.functions, MAX_FUNCTIONS, "functions"),
            (self.places, MAX_PLACES, "places in code"),
            (self.threads, 350_000, "threads"),
            (self.name_bytes, 200_000_000, "bytes of names"),
        ];
        let share = |&(count, limit, _): &(usize, usize, &str)| count as f64 * (1.0 / limit as f64);
        if parts.iter().map(share).sum::<f64>() <= self.allowances() as f64 {
            return Ok(());
        }
        let largest = parts.iter().filter(|part| share(part) >= 0.1);
        let named = Vec::from_iter(largest.map(|(count, _, what)| format!("{count} {what}")));
        bail!("it is too large to open, with at least {}; record less", named.join(" and "))
    }
}
