//! Everything that reads the target's files and memory: ELF files, unwinding, disassembly and symbolization.
//! [`Resolver`] uses them to turn raw events into resolved ones, on a thread of its own.
//!
//! Each part uses only those before it: `disasm`, `elf`, `address_space`, `symbolize`, `unwind`, `probe_sites`,
//! `allocator_sites`, `live`.
//!
//! May import `runtime`, `process`, `model` and `sys`.

mod address_space;
mod allocator_sites;
pub mod disasm;
mod elf;
mod live;
mod log_once;
pub mod probe_sites;
mod symbolize;
mod unwind;

pub use address_space::{AddressSpace, Backing, Region};
pub use allocator_sites::allocator_probes;
pub use elf::demangle::demangle;
pub use elf::{Binary, BinaryPath, Symbol};
pub use live::{Resolver, ResolverSettings};
pub use symbolize::debug::{DebugFileFinder, DebugInfo};
pub use symbolize::jit;
pub use symbolize::kernel::{KernelSymbols, kernel_address, kernel_addresses_are_visible};
pub use unwind::{Position, Stack, UnwindEnd, Unwinder, Walk};
