//! One ELF file. Headers are read at once, unwind tables and symbols on first use.
//!
//! The file is read, never mapped: truncating a mapped file would kill us with SIGBUS.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};

use super::cfi::{Cfi, Section};
use super::demangle::demangle;
use super::symbols::{RawSymbol, SymbolTable};
use crate::model::{FileOffset, Text};
use crate::target::process;

/// No table of a real program comes near this.
const MAX_SECTION_BYTES: u64 = 512 << 20;

/// Where a section or segment is in the file, and the address that the linker gave it.
#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    size: u64,
    address: u64,
}

pub struct Binary {
    file: File,
    pub build_id: Option<Text>,
    pub(super) entry: u64,
    code: Vec<Extent>,
    eh_frame: Option<Extent>,
    /// Each symbol table with its strings.
    symbol_tables: Vec<(Extent, Extent)>,
    cfi: OnceLock<Option<Cfi>>,
    symbols: OnceLock<SymbolTable>,
}

/// What is known of the function around an address.
#[derive(Debug, PartialEq)]
pub enum Symbol {
    Named(Text),
    /// Where it starts, according to the unwind table.
    Unnamed(Option<u64>),
}

/// Reads a file without moving its shared position, and only so much of it.
struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.len() as u64 > MAX_SECTION_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let length = self.file.read_at(buffer, self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(delta) => self.file.metadata()?.len().saturating_add_signed(delta),
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

impl Binary {
    /// `None` unless it is a 64-bit little-endian ELF file.
    pub fn load(file: File) -> Option<Self> {
        let data = &ReadCache::new(Cursor { file: &file, position: 0 });
        let header = FileHeader64::<LE>::parse(data).ok().filter(|header| header.is_little_endian())?;
        let segments = header.program_headers(LE, data).ok()?;
        let code = segments
            .iter()
            .filter(|segment| segment.p_type(LE) == elf::PT_LOAD && segment.p_flags(LE).contains(elf::PF_X))
            .map(|segment| Extent {
                offset: segment.p_offset(LE),
                size: segment.p_filesz(LE),
                address: segment.p_vaddr(LE),
            })
            .collect();
        let build_id =
            segments.iter().filter_map(|segment| segment.notes(LE, data).ok()?).find_map(|notes| {
                let mut notes = notes.map_while(Result::ok);
                let note = notes.find(|note| {
                    note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
                })?;
                Some(note.desc().iter().take(64).map(|byte| format!("{byte:02x}")).collect::<String>().into())
            });

        // Sections are optional: without them the addresses are still right.
        let sections = header.sections(LE, data).unwrap_or_default();
        let extent = |section: &elf::SectionHeader64<LE>| {
            let (offset, size) = section.file_range(LE)?;
            Some(Extent { offset, size, address: section.sh_addr(LE) })
        };
        let named = |name: &str| extent(sections.section_by_name(LE, name.as_bytes())?.1);
        let symbol_tables = [elf::SHT_SYMTAB, elf::SHT_DYNSYM]
            .into_iter()
            .filter_map(|kind| sections.iter().find(|section| section.sh_type(LE) == kind))
            .filter_map(|table| Some((extent(table)?, extent(sections.section(table.link(LE)).ok()?)?)))
            .collect();
        let (entry, eh_frame) = (header.e_entry(LE), named(".eh_frame"));
        let (cfi, symbols) = Default::default();
        Some(Self { file, build_id, entry, code, eh_frame, symbol_tables, cfi, symbols })
    }

    /// The kernel maps the same vDSO into every 64-bit process, so this is a copy of our own.
    pub fn vdso() -> Option<Self> {
        let mappings = process::mappings(process::own_pid()).ok()?;
        let Range { start, end } =
            mappings.into_iter().find(|mapping| mapping.path.as_os_str() == "[vdso]")?.range;
        let mut image = vec![0; (end - start) as usize];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, start).ok()?;
        let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
        file.write_all(&image).ok()?;
        Self::load(file)
    }

    /// The linker's address for the start of an executable mapping of `length` bytes at `offset`.
    /// The mapping starts at a page boundary, which with lld lies before its segment.
    pub fn address_of_mapping(&self, FileOffset(offset): FileOffset, length: u64) -> Option<u64> {
        let overlap = |segment: &&Extent| {
            let end = segment.offset.saturating_add(segment.size).min(offset.saturating_add(length));
            end.saturating_sub(segment.offset.max(offset))
        };
        let segment = self.code.iter().filter(|segment| overlap(segment) > 0).max_by_key(overlap)?;
        Some(segment.address.wrapping_sub(segment.offset).wrapping_add(offset))
    }

    /// Slow on first use.
    pub fn symbol(&self, address: u64) -> Symbol {
        let start = self.cfi().and_then(|cfi| cfi.function_start(address));
        match self.symbols.get_or_init(|| self.read_symbols()).find(address, start) {
            Some(name) => Symbol::Named(demangle(&name).into()),
            None => Symbol::Unnamed(start),
        }
    }

    pub(super) fn cfi(&self) -> Option<&Cfi> {
        let load = |extent: Extent| {
            Some(Cfi::new(Section { address: extent.address, bytes: self.read(extent)?.into() }))
        };
        self.cfi.get_or_init(|| self.eh_frame.and_then(load)).as_ref()
    }

    fn read(&self, extent: Extent) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (extent.size <= MAX_SECTION_BYTES).then_some(extent.size)? as usize];
        self.file.read_exact_at(&mut bytes, extent.offset).ok()?;
        Some(bytes)
    }

    fn read_symbols(&self) -> SymbolTable {
        let (mut symbols, mut strings) = (Vec::new(), Vec::new());
        for &(table, names) in &self.symbol_tables {
            let (Some(table), Some(names)) = (self.read(table), self.read(names)) else { continue };
            let entries = object::pod::slice_from_all_bytes::<elf::Sym64<LE>>(&table).unwrap_or_default();
            let functions =
                entries.iter().filter(|entry| entry.st_type() == elf::STT_FUNC && !entry.is_undefined(LE));
            symbols.extend(functions.map(|entry| RawSymbol {
                address: entry.st_value(LE),
                size: u32::try_from(entry.st_size(LE)).unwrap_or(0),
                name: entry.st_name(LE).saturating_add(strings.len() as u32),
            }));
            strings.extend(names);
        }
        SymbolTable::new(symbols, strings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(never)]
    fn landmark() -> u64 {
        landmark as fn() -> u64 as usize as u64
    }

    #[test]
    fn names_a_function_of_this_very_program() {
        let mappings = process::mappings(process::own_pid()).unwrap();
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&landmark())).unwrap();
        let binary = Binary::load(File::open(&mapping.path).unwrap()).unwrap();
        let base =
            binary.address_of_mapping(mapping.offset, mapping.range.end - mapping.range.start).unwrap();
        let symbol = binary.symbol(base + landmark() - mapping.range.start + 1);
        assert_eq!(symbol, Symbol::Named("stalltop::code::binary::tests::landmark".into()));
    }

    proptest::proptest! {
        #[test]
        fn a_damaged_file_loads_or_is_refused(damage: Vec<(u16, u8)>) {
            let vdso = Binary::vdso().unwrap();
            let length = vdso.file.metadata().unwrap().len();
            for (at, byte) in damage {
                vdso.file.write_at(&[byte], u64::from(at) % length).unwrap();
            }
            if let Some(binary) = Binary::load(vdso.file) {
                for address in (0..length).step_by(64) {
                    if let Symbol::Unnamed(Some(start)) = binary.symbol(address) {
                        assert!(start <= address);
                    }
                }
            }
        }
    }
}
