//! Machine code: ELF files, unwinding and symbols.
//!
//! May import `target`, `model` and `sys`.

mod binary;
mod cfi;
mod demangle;
mod kernel;
mod space;
mod symbols;
mod unwind;

pub use binary::{Binary, Symbol};
pub use kernel::{KernelSymbols, kernel_addresses_are_visible};
pub use space::{AddressSpace, Backing, Region};
pub use unwind::{Reach, Unwinder};
