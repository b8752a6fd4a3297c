//! Where in a binary to put the probes that see allocations, the addresses that they return, and frees.

use std::collections::BTreeSet;
use std::ops::Range;

use super::disasm::Flow;
use super::elf::{Binary, Symbol, SymbolKind};
use super::probe_sites::{decode, is_return};
use crate::model::{Probe, ProbePurpose, SizeFactor};

/// An entry point and the functions that it ends in, by tail calls, are no more than this.
const MAX_TAIL_CALLS: usize = 8;

/// Entry points of allocators that take their size in the same way.
struct AllocatorEntry {
    names: &'static [&'static str],
    /// The size is the product of these.
    size: [SizeFactor; 2],
    /// The entry point may call another one.
    wraps: bool,
    /// It frees the block in its first argument.
    frees: bool,
}

const ALLOCATORS: [AllocatorEntry; 6] = [
    AllocatorEntry {
        names: &["malloc", "_rjem_malloc", "_rjem_mallocx", "mallocx", "mi_malloc", "mi_zalloc"],
        size: [SizeFactor::Argument(0), SizeFactor::One],
        wraps: false,
        frees: false,
    },
    AllocatorEntry {
        names: &["_Znwm", "_Znam", "valloc", "mi_malloc_aligned", "mi_zalloc_aligned"],
        size: [SizeFactor::Argument(0), SizeFactor::One],
        wraps: true,
        frees: false,
    },
    AllocatorEntry {
        names: &["calloc", "_rjem_calloc", "mi_calloc"],
        size: [SizeFactor::Argument(0), SizeFactor::Argument(1)],
        wraps: true,
        frees: false,
    },
    AllocatorEntry {
        names: &["realloc", "_rjem_realloc", "_rjem_rallocx", "rallocx", "mi_realloc", "mi_realloc_aligned"],
        size: [SizeFactor::Argument(1), SizeFactor::One],
        wraps: true,
        frees: true,
    },
    AllocatorEntry {
        names: &["aligned_alloc", "memalign"],
        size: [SizeFactor::Argument(1), SizeFactor::One],
        wraps: true,
        frees: false,
    },
    AllocatorEntry {
        names: &["posix_memalign"],
        size: [SizeFactor::Argument(2), SizeFactor::One],
        wraps: true,
        frees: false,
    },
];

/// These free the block in their first argument, as does every `operator delete`.
#[rustfmt::skip]
const FREES: [&str; 14] = [
    "free", "free_sized", "free_aligned_sized", "dallocx", "sdallocx", "_rjem_free", "_rjem_dallocx", "_rjem_sdallocx",
    "mi_free", "mi_free_size", "mi_free_aligned", "mi_free_size_aligned", "tc_free", "tc_free_sized",
];

fn is_free(name: &[u8]) -> bool {
    FREES.iter().any(|known| known.as_bytes() == name)
        || name.starts_with(b"_ZdlPv")
        || name.starts_with(b"_ZdaPv")
}

fn is_memset(binary: &Binary, address: u64) -> bool {
    matches!(binary.symbol(address), Symbol::Named(chain) if chain[0].0.contains("memset"))
}

/// The instructions at which a call of `function` may end. A block whose return is missed counts as no leak.
fn returns_of(binary: &Binary, function: Range<u64>) -> Vec<(u64, ProbePurpose)> {
    let mut functions = vec![function];
    let mut returns = Vec::new();
    for index in 0..MAX_TAIL_CALLS {
        let Some(function) = functions.get(index).cloned() else { break };
        for instruction in decode(binary, function.clone()).unwrap_or_default() {
            match instruction.flow {
                Flow::Jump(None) if is_return(&instruction.text) => {
                    returns.push((instruction.address, ProbePurpose::AllocationReturn))
                }
                Flow::Jump(Some(to)) if !function.contains(&to) && is_memset(binary, to) => {
                    returns.push((instruction.address, ProbePurpose::AllocationClear));
                }
                Flow::Branch(to) | Flow::Jump(Some(to))
                    if !functions.iter().any(|known| known.contains(&to)) =>
                {
                    functions.extend(binary.function_range(to));
                }
                _ => {}
            }
        }
    }
    returns
}

/// The probes for the allocator in `binary`, if it has one.
pub fn allocator_probes(binary: &Binary) -> Vec<Probe> {
    let mut places = Vec::new();
    let mut has_core = false;
    binary.elf.each_symbol(|name, kind, range| {
        if kind != SymbolKind::Function {
            return;
        }
        let has_name = |entry: &&AllocatorEntry| entry.names.iter().any(|known| known.as_bytes() == name);
        if let Some(&AllocatorEntry { size, wraps, frees, .. }) = ALLOCATORS.iter().find(has_name) {
            has_core |= !wraps;
            places.push((range.start, ProbePurpose::Allocation { size, wraps, frees }));
            places.extend(returns_of(binary, range));
        } else if is_free(name) {
            places.push((range.start, ProbePurpose::Free));
        }
    });
    // The C++ library's `new` alone is no allocator: it calls another file's `malloc`.
    if !has_core {
        return Vec::new();
    }
    let mut seen = BTreeSet::new();
    places.retain(|&(address, _)| seen.insert(address));
    let probe = |(address, purpose)| Some(Probe { offset: binary.elf.offset_of(address)?, purpose });
    places.into_iter().filter_map(probe).collect()
}
