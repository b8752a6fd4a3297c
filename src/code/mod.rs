//! Machine code: ELF files, unwinding, instructions, and names from symbols, debug data and JIT maps.
//!
//! May import `target`, `model` and `sys`.

mod binary;
mod cfi;
mod debug;
mod demangle;
mod elf;
mod go;
pub mod instructions;
pub mod jit;
mod kernel;
pub mod moved;
mod packed;
pub mod probes;
mod space;
mod stubs;
mod symbols;
mod tableless;
mod unwind;

pub use binary::{Binary, Home, Symbol};
pub use debug::{DebugInfo, Debuginfod, Finder};
pub use demangle::demangle;
pub use elf::is_32_bit;
pub use kernel::{KernelFunction, KernelSymbols, kernel_address, kernel_addresses_are_visible};
pub use space::{AddressSpace, Backing, Region};
pub use unwind::{Position, Reach, Stack, Unwinder};
