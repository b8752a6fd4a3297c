//! Kernel symbols, from /proc/kallsyms.

use std::fs::File;
use std::io::{BufRead, BufReader};

use super::demangle::demangle;
use super::packed::Packed;
use super::symbols::{name_at, obscurity};
use crate::model::Text;

/// The list has no sizes, so a function ends at the next symbol or, before a hole, after this.
const MAX_FUNCTION_BYTES: u64 = 128 << 10;

/// Far longer than any name with its module.
const MAX_NAME_BYTES: usize = 600;
const BLOCK_BYTES: usize = 8 << 10;

/// There are a hundred thousand, of which a run needs a few hundred.
pub struct KernelSymbols {
    /// Sorted: an address, and where its name is. Of several at one address, the plainest is the last.
    starts: Vec<(u64, u32)>,
    names: Packed,
}

/// The address, whether it is code, and the name, which a tab and a module in brackets may follow.
fn parse(line: &str) -> Option<(u64, bool, &str)> {
    let mut fields = line.splitn(3, ' ');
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

pub fn kernel_address(symbol: &str) -> Option<u64> {
    lines().find_map(|line| parse(&line).filter(|found| found.2 == symbol).map(|found| found.0))
}

impl KernelSymbols {
    pub fn read() -> Self {
        Self::from_lines(lines())
    }

    fn from_lines(lines: impl Iterator<Item = String>) -> Self {
        let (mut starts, mut names) = (Vec::new(), Vec::new());
        for line in lines {
            // `__pfx_` marks the padding before a function.
            if let Some((address, true, name)) = parse(&line).filter(|symbol| !symbol.2.starts_with("__pfx_"))
            {
                starts.push((address, names.len() as u32));
                names.extend(name.bytes().chain([0]));
            }
        }
        starts.sort_unstable_by(|a, b| {
            a.0.cmp(&b.0).then_with(|| obscurity(name_at(&names, b.1)).cmp(&obscurity(name_at(&names, a.1))))
        });
        Self { starts, names: Packed::new(names, BLOCK_BYTES) }
    }

    /// The function, and its module unless it is built in.
    pub fn name(&self, address: u64) -> Option<(Text, Option<Text>)> {
        let before = &self.starts[..self.starts.partition_point(|start| start.0 <= address)];
        let offset = before.last().filter(|start| address - start.0 < MAX_FUNCTION_BYTES)?.1 as usize;
        let bytes = self.names.read(offset..offset + MAX_NAME_BYTES);
        let entry = String::from_utf8_lossy(name_at(&bytes, 0));
        let (name, module) =
            entry.split_once('\t').map_or((&*entry, None), |(name, module)| (name, Some(module)));
        Some((demangle(name).into(), module.map(|module| module.trim_matches(['[', ']']).into())))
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
        let named = |name: &str, module: Option<&str>| Some((name.into(), module.map(Text::from)));
        assert_eq!(
            names,
            [None, named("vfs_read", None), named("copy", None), None, named("probe", Some("ext4"))]
        );
    }
}
