//! A program or library that a target has mapped. Its tables are read on first use.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::cfi::{Cfi, Section};
use super::demangle::demangle;
use super::file::{Elf, FileRange, SymbolKind, hex};
use super::go::GoTable;
use super::stubs::{self, is_sigreturn};
use super::symbols::{SymbolTable, SymbolTableBuilder};
use crate::model::{FileOffset, Pid, SourceLine, Text};
use crate::process::{Opener, TargetFile, proc};
use crate::resolve::log_once::log_once;
use crate::runtime::{BinaryFile, GoFrame};

/// The path of a binary, and the root that the path is in. Its debug files are looked for from there.
pub struct BinaryPath {
    pub opener: Arc<Opener>,
    pub path: PathBuf,
}

pub struct Binary {
    pub(in crate::resolve) elf: Elf,
    pub(in crate::resolve) found_at: Option<BinaryPath>,
    /// The opener of the process that was last sampled in new code of this binary. Its rights apply to debug files.
    latest_opener: Mutex<Option<Arc<Opener>>>,
    eh_frame: OnceLock<Option<Cfi>>,
    /// This table may come late, from a debug file that has been downloaded.
    debug_frame: OnceLock<Cfi>,
    debug_frame_search: Once,
    go: OnceLock<Option<GoTable>>,
    symbols: OnceLock<SymbolTable>,
    variables: OnceLock<SymbolTable>,
    /// The demangled names, by address. A hot variable is asked for with every sample.
    variable_names: Mutex<FxHashMap<u64, Text>>,
}

/// What is known of the function around an address.
#[derive(Debug, PartialEq)]
pub enum Symbol {
    /// The function and those inlined into it there, outermost first, each with its line.
    Named(Vec<(Text, Option<SourceLine>)>),
    /// The address at which the function starts, according to the unwind table.
    Unnamed(Option<u64>),
}

/// A binary is shown as its path.
impl fmt::Display for Binary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.found_at {
            Some(found_at) => write!(out, "{}", found_at.path.display()),
            None => out.write_str("the vDSO"),
        }
    }
}

impl Binary {
    fn new(elf: Elf, found_at: Option<BinaryPath>) -> Self {
        Self {
            elf,
            found_at,
            latest_opener: Mutex::default(),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            debug_frame_search: Once::new(),
            go: OnceLock::new(),
            symbols: OnceLock::new(),
            variables: OnceLock::new(),
            variable_names: Mutex::default(),
        }
    }

    /// Returns `None` unless `file` is a readable, 64-bit, little-endian ELF file.
    pub fn load(file: impl Into<TargetFile>, found_at: Option<BinaryPath>) -> Option<Self> {
        Some(Self::new(Elf::load(file.into())?, found_at))
    }

    /// The kernel maps the same vDSO into every 64-bit process, so this is a copy of our own.
    pub fn vdso() -> Option<Self> {
        Some(Self::new(Elf::from_bytes(&vdso_image()?)?, None))
    }

    pub fn build_id(&self) -> Option<Text> {
        self.elf.build_id.as_ref().map(|id| hex(id).into())
    }

    pub fn address_of_mapping(&self, offset: FileOffset, length: u64) -> Option<u64> {
        self.elf.address_of_mapping(offset, length)
    }

    /// Whether the build id is the one that `pid` has in memory at `bias`, if that can be told.
    pub fn is_loaded(&self, pid: Pid, bias: u64) -> Option<bool> {
        let note = self.elf.build_id_note.filter(|note| note.address != 0 && note.size <= 4096)?;
        let mut loaded = vec![0; note.size as usize];
        self.elf.file.read_mapped_memory(pid, note.address.wrapping_add(bias), &mut loaded).ok()?;
        Some(self.elf.read(note)? == loaded)
    }

    /// Names `address` from the file's own tables, without its debug data. The first call is slow.
    pub fn symbol(&self, address: u64) -> Symbol {
        if let Some(function) = self.go().and_then(|go| go.function(address)) {
            return Symbol::Named(vec![(function.name(), function.line())]);
        }
        let symbols = self.symbols.get_or_init(|| {
            if self.elf.extent(".symtab").is_none() {
                log_once!(
                    Info,
                    "{self} is stripped: without a debug file, only its exported functions have names"
                );
            }
            let mut symbols = SymbolTableBuilder::default();
            self.elf.add_symbols(&mut symbols);
            stubs::add_plt(&self.elf, &mut symbols);
            if self.found_at.is_none() {
                stubs::add_jump_targets(&self.elf, &mut symbols);
            }
            symbols.finish()
        });
        self.symbol_in(symbols, address)
    }

    /// The name and the addresses of the global variable around `address`. The first call is slow.
    pub fn variable(&self, address: u64) -> Option<(Text, Range<u64>)> {
        let variables = self.variables.get_or_init(|| {
            let mut variables = SymbolTableBuilder::default();
            self.elf.each_symbol(|name, kind, range| {
                if kind == SymbolKind::Variable && !name.is_empty() {
                    variables.add(
                        range.start,
                        u32::try_from(range.end - range.start).unwrap_or(u32::MAX),
                        name,
                    );
                }
            });
            variables.finish()
        });
        let (name, range) = variables.around(address)?;
        let mut names = self.variable_names.lock().unwrap_or_else(PoisonError::into_inner);
        let name =
            names.entry(range.start).or_insert_with(|| demangle(&String::from_utf8_lossy(name)).into());
        Some((name.clone(), range))
    }

    /// The range of addresses that the binary's segments cover.
    pub fn image(&self) -> Range<u64> {
        self.elf.image.clone()
    }

    pub fn file_name(&self) -> Cow<'_, str> {
        self.found_at
            .as_ref()
            .and_then(|found_at| found_at.path.file_name())
            .map_or("vdso".into(), OsStr::to_string_lossy)
    }

    /// Whether the binary names a dynamic loader or is linked statically, and so is no library.
    pub fn is_program(&self) -> bool {
        self.elf.extent(".interp").is_some() || self.elf.extent(".dynamic").is_none()
    }

    pub fn is_static(&self) -> bool {
        self.needed().is_empty()
    }

    pub fn is_go(&self) -> bool {
        self.go().is_some()
    }

    pub fn file(&self) -> &TargetFile {
        &self.elf.file
    }

    pub fn modified(&self) -> SystemTime {
        self.elf.metadata.modified
    }

    pub fn needed(&self) -> Vec<PathBuf> {
        self.elf.needed()
    }

    /// The bounds of the function around `address`, from the unwind tables. It needs no symbols.
    pub fn function_range(&self, address: u64) -> Option<Range<u64>> {
        let go = self.go().and_then(|go| go.function(address)).map(|function| function.range);
        go.or_else(|| self.cfi(address)?.function_range(address))
    }

    /// Whether a function starts at `address` with nothing but a return address on the stack.
    pub(in crate::resolve) fn is_entry(&self, address: u64) -> bool {
        self.cfi(address)
            .is_some_and(|cfi| cfi.function_start(address) == Some(address) && cfi.has_no_frame(address))
    }

    pub fn segment_start(&self, address: u64) -> Option<u64> {
        self.elf.segment(address).map(|segment| segment.address)
    }

    /// Reads as much of `range` as is in one segment.
    pub fn code(&self, range: Range<u64>) -> Option<Vec<u8>> {
        self.elf.code(range.start, range.end.checked_sub(range.start)?)
    }

    /// From now on, the files that this binary names are opened through `opener`.
    pub fn set_opener(&self, opener: &Arc<Opener>) {
        *self.latest_opener.lock().unwrap_or_else(PoisonError::into_inner) = Some(opener.clone());
    }

    pub(in crate::resolve) fn opener(&self) -> Option<Arc<Opener>> {
        let found_at = self.found_at.as_ref()?;
        let latest = self.latest_opener.lock().unwrap_or_else(PoisonError::into_inner);
        Some(latest.as_ref().unwrap_or(&found_at.opener).clone())
    }

    pub(in crate::resolve) fn symbol_in(&self, symbols: &SymbolTable, address: u64) -> Symbol {
        let start = self.cfi(address).and_then(|cfi| cfi.function_start(address));
        match symbols.find(address, start) {
            Some(name) => match name.strip_suffix("@plt") {
                Some(target) => Symbol::Named(vec![(format!("{}@plt", demangle(target)).into(), None)]),
                None => Symbol::Named(vec![(demangle(&name).into(), None)]),
            },
            // The frame of sigreturn is one byte before its first instruction, and so outside of its symbol.
            None if self.elf.code(address.wrapping_add(1), 9).is_some_and(|code| is_sigreturn(&code)) => {
                Symbol::Named(vec![("sigreturn".into(), None)])
            }
            None => Symbol::Unnamed(start),
        }
    }

    /// The unwind table that covers `address`, of those that have been found.
    pub(in crate::resolve) fn cfi(&self, address: u64) -> Option<&Cfi> {
        let load = || {
            let extent = self.elf.extent(".eh_frame")?;
            Some(Cfi::from_eh_frame(Section {
                address: extent.address,
                bytes: self.elf.read(extent)?.into(),
            }))
        };
        let eh_frame = self.eh_frame.get_or_init(load).as_ref();
        [eh_frame, self.debug_frame.get()]
            .into_iter()
            .flatten()
            .find(|cfi| cfi.function_start(address).is_some())
    }

    /// The table for code whose rules are known to be in one. This saves a search where there is only one table.
    pub(in crate::resolve) fn cfi_of_known(&self, address: u64) -> Option<&Cfi> {
        if self.has_debug_frame() { self.cfi(address) } else { self.eh_frame.get()?.as_ref() }
    }

    pub(in crate::resolve) fn has_debug_frame(&self) -> bool {
        self.debug_frame.get().is_some()
    }

    /// Looks once for a `.debug_frame`, in the binary and then in the debug file that `find_debug_file` gives.
    pub(in crate::resolve) fn find_debug_frame(&self, find_debug_file: impl FnOnce() -> Option<Elf>) {
        self.debug_frame_search.call_once(|| {
            self.adopt_debug_frame(&self.elf);
            if !self.has_debug_frame()
                && !self.elf.has_dwarf()
                && let Some(debug_file) = find_debug_file()
            {
                self.adopt_debug_frame(&debug_file);
            }
            if !self.has_debug_frame() {
                let lack = match self.elf.extent(".eh_frame") {
                    Some(_) => "code that its .eh_frame does not cover",
                    None => "no .eh_frame",
                };
                log_once!(
                    Info,
                    "{self} has {lack}, and no .debug_frame: stacks through that code may be cut"
                );
            }
        });
    }

    /// Takes the `.debug_frame` of `elf`, if it has one and this binary has none yet.
    pub(in crate::resolve) fn adopt_debug_frame(&self, elf: &Elf) {
        if !self.has_debug_frame()
            && let Some(bytes) = elf.section(".debug_frame")
        {
            self.debug_frame.get_or_init(|| Cfi::from_debug_frame(bytes));
        }
    }

    pub(in crate::resolve) fn go(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::load(&self.elf)).as_ref()
    }
}

impl BinaryFile for Binary {
    fn mentions(&self, symbols: &[&str]) -> bool {
        // Only a static program has no dynamic symbols.
        let table = self
            .elf
            .section(".dynstr")
            .filter(|names| names.len() > 1)
            .or_else(|| self.elf.section(".strtab"));
        table.is_some_and(|names| {
            symbols
                .iter()
                .any(|symbol| memchr::memmem::find(&names, format!("{symbol}\0").as_bytes()).is_some())
        })
    }

    fn each_symbol(&self, visit: &mut dyn FnMut(&[u8], Range<u64>)) {
        self.elf.each_symbol(|name, _, range| visit(name, range));
    }

    fn section(&self, name: &str) -> Option<Range<u64>> {
        let stored = |extent: FileRange| Some(extent.address..extent.address.checked_add(extent.size)?);
        self.elf.zeroed_section(name).or_else(|| stored(self.elf.extent(name)?))
    }

    fn constants(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.elf.loaded_bytes(address, length)
    }

    fn function_range(&self, address: u64) -> Option<Range<u64>> {
        self.function_range(address)
    }

    fn is_entry(&self, address: u64) -> bool {
        self.is_entry(address)
    }

    fn go_frame(&self, address: u64) -> Option<GoFrame> {
        let function = self.go()?.function(address)?;
        Some(GoFrame { function: function.name(), size: function.frame_size(), is_root: function.is_root() })
    }
}

fn vdso_image() -> Option<Vec<u8>> {
    let mappings = proc::mappings(proc::own_pid()).ok()?;
    let range = mappings.into_iter().find(|mapping| mapping.path.as_os_str() == "[vdso]")?.range;
    let mut image = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, range.start).ok()?;
    Some(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(never)]
    fn landmark() -> u64 {
        landmark as fn() -> u64 as usize as u64
    }

    #[test]
    fn names_a_function_of_this_very_program_and_knows_it_is_loaded() {
        let mappings = proc::mappings(proc::own_pid()).unwrap();
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&landmark())).unwrap();
        let binary = Binary::load(File::open(&mapping.path).unwrap(), None).unwrap();
        let base =
            binary.address_of_mapping(mapping.offset, mapping.range.end - mapping.range.start).unwrap();
        let bias = mapping.range.start - base;
        let symbol = binary.symbol(landmark() - bias + 1);
        assert_eq!(
            symbol,
            Symbol::Named(vec![("stalltop::resolve::elf::binary::tests::landmark".into(), None)])
        );
        let loaded = [bias, bias + 64].map(|bias| binary.is_loaded(proc::own_pid(), bias));
        assert_eq!(loaded, [true, false].map(|answer| binary.build_id().map(|_| answer)));
    }

    proptest::proptest! {
        #[test]
        fn a_damaged_file_loads_or_is_refused(damage: Vec<(u16, u8)>) {
            let mut image = vdso_image().unwrap();
            let length = image.len();
            for (at, byte) in damage {
                image[usize::from(at) % length] = byte;
            }
            if let Some(binary) = Elf::from_bytes(&image).map(|elf| Binary::new(elf, None)) {
                for address in (0..length as u64).step_by(64) {
                    if let Symbol::Unnamed(Some(start)) = binary.symbol(address) {
                        assert!(start <= address);
                    }
                }
            }
        }
    }
}
