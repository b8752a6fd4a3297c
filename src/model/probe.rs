//! A breakpoint that the kernel keeps in a file's code.

use super::FileOffset;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub offset: FileOffset,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// The first instruction of a function, which its own code may jump to.
    Entry { is_jumped_to: bool },
    /// One of its `ret` instructions.
    Return,
    /// The instruction after a call of it.
    Returned,
    /// The first instruction of an allocator's function. One that `wraps` may go on to another.
    Allocation { size: [Factor; 2], wraps: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    One,
    /// Counted from 0.
    Argument(usize),
}
