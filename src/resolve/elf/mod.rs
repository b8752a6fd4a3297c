//! ELF files: their layout, their symbols and their unwind tables.

mod binary;
pub(super) mod cfi;
pub(super) mod compressed;
pub(super) mod demangle;
mod file;
mod go;
pub(super) mod large_section;
pub mod moved;
mod stubs;
pub(super) mod symbols;

pub use binary::{Binary, BinaryPath, Symbol};
pub use file::is_32_bit;
pub(super) use file::{Elf, SymbolKind, hex};
pub(super) use stubs::is_sigreturn;
