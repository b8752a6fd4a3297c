//! Kernel symbols, from /proc/kallsyms.

use std::fs::File;
use std::io::{BufRead, BufReader};

use super::demangle::demangle;
use super::symbols::{RawSymbol, SymbolTable};
use crate::model::Text;

/// The list has no sizes, so a function ends at the next symbol or, before a hole, after this.
const MAX_FUNCTION_BYTES: u64 = 128 << 10;

pub struct KernelSymbols(SymbolTable);

/// The address, whether it is code, and the name.
fn parse(line: &str) -> Option<(u64, bool, &str)> {
    let mut fields = line.split_ascii_whitespace();
    let address = u64::from_str_radix(fields.next()?, 16).ok().filter(|&address| address != 0)?;
    Some((address, matches!(fields.next()?, "t" | "T" | "w" | "W"), fields.next()?))
}

fn lines() -> impl Iterator<Item = String> {
    File::open("/proc/kallsyms")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok))
}

/// False when `kernel.kptr_restrict` or a container hides them.
pub fn kernel_addresses_are_visible() -> bool {
    lines().take(100).any(|line| parse(&line).is_some())
}

impl KernelSymbols {
    pub fn read() -> Self {
        Self::from_lines(lines())
    }

    fn from_lines(lines: impl Iterator<Item = String>) -> Self {
        let (mut symbols, mut strings) = (Vec::new(), Vec::new());
        for line in lines {
            // `__pfx_` marks the padding before a function.
            if let Some((address, true, name)) = parse(&line).filter(|symbol| !symbol.2.starts_with("__pfx_"))
            {
                symbols.push(RawSymbol { address, size: 0, name: strings.len() as u32 });
                strings.extend(name.bytes().chain([0]));
            }
        }
        symbols.sort_by_key(|symbol| symbol.address);
        let (mut current, mut next) = (u64::MAX, u64::MAX);
        for symbol in symbols.iter_mut().rev() {
            if symbol.address != current {
                (current, next) = (symbol.address, current);
            }
            symbol.size = (next - current).min(MAX_FUNCTION_BYTES) as u32;
        }
        Self(SymbolTable::new(symbols, strings))
    }

    pub fn name(&self, address: u64) -> Option<Text> {
        self.0.find(address, None).map(|name| demangle(&name).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_reaches_to_the_next_but_not_across_a_hole() {
        let lines = ["1000 T vfs_read", "1100 t copy.isra.0", "0000 T hidden", "900000 t probe\t[ext4]"];
        let symbols = KernelSymbols::from_lines(lines.into_iter().map(String::from));
        let names = [0x10, 0x10ff, 0x1100, 0x800000, 0x900010].map(|address| symbols.name(address));
        assert_eq!(names, [None, Some("vfs_read".into()), Some("copy".into()), None, Some("probe".into())]);
    }
}
