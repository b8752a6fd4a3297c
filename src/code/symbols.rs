//! Finds the symbol that contains an address. The nearest one would often be a wrong name.

use std::borrow::Cow;

pub struct RawSymbol {
    pub address: u64,
    /// Zero when the assembler was not told.
    pub size: u32,
    /// Offset of its NUL-terminated name.
    pub name: u32,
}

#[derive(Default)]
pub struct SymbolTable {
    symbols: Vec<RawSymbol>,
    strings: Vec<u8>,
}

/// Longer than any name that is worth demangling.
const MAX_NAME_BYTES: usize = 8192;

fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    rest[..rest.len().min(MAX_NAME_BYTES)].split(|&byte| byte == 0).next().unwrap_or_default()
}

impl SymbolTable {
    pub fn new(mut symbols: Vec<RawSymbol>, strings: Vec<u8>) -> Self {
        // Of several names for one function, people know `write` better than `__libc_write`.
        let preference = |symbol: &RawSymbol| {
            let name = name_at(&strings, symbol.name);
            (symbol.size == 0, name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name)
        };
        symbols.sort_unstable_by(|a, b| {
            a.address.cmp(&b.address).then_with(|| preference(a).cmp(&preference(b)))
        });
        symbols.dedup_by_key(|symbol| symbol.address);
        symbols.shrink_to_fit();
        Self { symbols, strings }
    }

    /// A symbol without a size counts only if the function is known to `start` there.
    pub fn find(&self, address: u64, start: Option<u64>) -> Option<Cow<'_, str>> {
        let symbol =
            self.symbols[..self.symbols.partition_point(|symbol| symbol.address <= address)].last()?;
        let inside = address - symbol.address < u64::from(symbol.size) || start == Some(symbol.address);
        let name = name_at(&self.strings, symbol.name);
        (inside && !name.is_empty()).then(|| String::from_utf8_lossy(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_between_symbols_has_no_name() {
        let symbol = |address, size, name| RawSymbol { address, size, name };
        let symbols = vec![symbol(0x100, 0x10, 0), symbol(0x100, 0x10, 2), symbol(0x200, 0, 8)];
        let table = SymbolTable::new(symbols, b"__write\0stub\0".to_vec());
        assert_eq!(table.find(0x10f, None).unwrap(), "write");
        assert_eq!(table.find(0x110, Some(0x110)), None);
        assert_eq!(table.find(0x204, Some(0x200)).unwrap(), "stub");
        assert_eq!(table.find(0x204, None), None);
    }
}
