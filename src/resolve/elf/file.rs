//! The layout of an ELF file, and its sections on demand.
//!
//! The file is read, never mapped: truncating a mapped file would kill us with SIGBUS.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use flate2::bufread::ZlibDecoder;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};

use super::compressed::SectionReader;
use super::large_section::LargeSection;
use super::symbols::{RawSymbol, SymbolTableBuilder, name_at};
use crate::model::FileOffset;
use crate::process::{FileMetadata, TargetFile};
use crate::resolve::log_once::log_once;

/// The limit holds for a section both as stored and decompressed.
const MAX_SECTION_BYTES: u64 = 2 << 30;
const MAX_HEADER_BYTES: usize = 64 << 20;

/// Where a section or segment is in the file, and the address that the linker gave it.
#[derive(Clone, Copy)]
pub struct FileRange {
    offset: u64,
    pub size: u64,
    pub address: u64,
}

/// A `PT_LOAD` segment.
pub struct Segment {
    pub address: u64,
    pub offsets: Range<u64>,
    pub is_code: bool,
}

struct Section {
    name: Box<[u8]>,
    extent: FileRange,
    compressed: bool,
}

pub struct Elf {
    pub file: Arc<TargetFile>,
    /// The metadata as it was when the file was loaded.
    pub metadata: FileMetadata,
    pub build_id: Option<Vec<u8>>,
    /// Where the note with the build id is loaded.
    pub build_id_note: Option<FileRange>,
    pub entry: u64,
    /// The range of addresses that the segments cover, including `.bss`.
    pub image: Range<u64>,
    code: Vec<FileRange>,
    pub segments: Vec<Segment>,
    /// The sections that have bytes in the file.
    sections: Vec<Section>,
    /// The name and the addresses of each section that has no bytes in the file.
    zeroed_sections: Vec<(Box<[u8]>, Range<u64>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SymbolKind {
    Function,
    /// An ifunc: a function that only picks the real one for this CPU, when the program is loaded.
    Ifunc,
    Variable,
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `file` is an ELF file for a 32-bit machine.
pub fn is_32_bit(file: &TargetFile) -> bool {
    let mut start = [0; 5];
    file.read_exact_at(&mut start, 0).is_ok() && start == *b"\x7fELF\x01"
}

fn decompress(decoder: impl Read) -> Option<Vec<u8>> {
    // Unlike `read_to_end`, this touches no more memory than it fills.
    let mut decoder = decoder.take(MAX_SECTION_BYTES);
    let mut content = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = decoder.read(&mut buffer).ok()? {
        content.extend(&buffer[..length]);
    }
    Some(content)
}

/// Reads a file without moving its shared position, and refuses a read of more than [`MAX_HEADER_BYTES`].
struct Cursor<'a> {
    file: &'a TargetFile,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.len() > MAX_HEADER_BYTES {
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
            SeekFrom::End(delta) => self.file.metadata()?.size.saturating_add_signed(delta),
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

impl Elf {
    /// Returns `None` unless `file` is a 64-bit little-endian ELF file.
    pub fn load(file: TargetFile) -> Option<Self> {
        let metadata = file.metadata().ok()?;
        let data = &ReadCache::new(Cursor { file: &file, position: 0 });
        let header = FileHeader64::<LE>::parse(data).ok().filter(|header| header.is_little_endian())?;
        let is_code = |segment: &&elf::ProgramHeader64<LE>| {
            segment.p_type(LE) == elf::PT_LOAD && segment.p_flags(LE).contains(elf::PF_X)
        };
        let code = header.program_headers(LE, data).ok()?.iter().filter(is_code).map(|segment| FileRange {
            offset: segment.p_offset(LE),
            size: segment.p_filesz(LE),
            address: segment.p_vaddr(LE),
        });
        let loaded = header
            .program_headers(LE, data)
            .ok()?
            .iter()
            .filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
        let image = loaded
            .clone()
            .map(|segment| segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE)))
            .reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
            .unwrap_or_default();
        let segments = loaded
            .map(|segment| Segment {
                address: segment.p_vaddr(LE),
                offsets: segment.p_offset(LE)..segment.p_offset(LE).saturating_add(segment.p_filesz(LE)),
                is_code: is_code(&segment),
            })
            .collect();
        // Sections are optional: without them the addresses are still right.
        let table = header.sections(LE, data).unwrap_or_default();
        let sections = table.iter().filter_map(|section| {
            let (offset, size) = section.file_range(LE)?;
            Some(Section {
                name: table.section_name(LE, section).ok()?.into(),
                extent: FileRange { offset, size, address: section.sh_addr(LE) },
                compressed: section.sh_flags(LE).contains(elf::SHF_COMPRESSED),
            })
        });
        let zeroed =
            table.iter().filter(|section| section.sh_type(LE) == elf::SHT_NOBITS).filter_map(|section| {
                let start = section.sh_addr(LE);
                Some((
                    table.section_name(LE, section).ok()?.into(),
                    start..start.checked_add(section.sh_size(LE))?,
                ))
            });
        let zeroed_sections = zeroed.collect();
        let code = code.collect();
        let sections = sections.collect();
        let entry = header.e_entry(LE);
        let note = table.iter().find_map(|section| {
            let mut notes = section.notes(LE, data).ok()??.map_while(Result::ok);
            let note = notes
                .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)?;
            let (offset, size) = section.file_range(LE)?;
            (2..=64)
                .contains(&note.desc().len())
                .then(|| (note.desc().to_vec(), FileRange { offset, size, address: section.sh_addr(LE) }))
        });
        let (build_id, build_id_note) = note.unzip();
        Some(Self {
            file: file.into(),
            metadata,
            build_id,
            build_id_note,
            entry,
            image,
            code,
            segments,
            sections,
            zeroed_sections,
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut file = File::from(memfd_create("elf", MemfdFlags::CLOEXEC).ok()?);
        file.write_all(bytes).ok()?;
        Self::load(file.into())
    }

    /// The linker's address for the start of an executable mapping of `length` bytes at `offset`.
    /// The mapping starts at a page boundary, which with lld lies before its segment.
    pub fn address_of_mapping(&self, FileOffset(offset): FileOffset, length: u64) -> Option<u64> {
        let overlap = |segment: &&FileRange| {
            let end = segment.offset.saturating_add(segment.size).min(offset.saturating_add(length));
            end.saturating_sub(segment.offset.max(offset))
        };
        let segment = self.code.iter().filter(|segment| overlap(segment) > 0).max_by_key(overlap)?;
        Some(segment.address.wrapping_sub(segment.offset).wrapping_add(offset))
    }

    pub fn read(&self, extent: FileRange) -> Option<Vec<u8>> {
        if extent.size > MAX_SECTION_BYTES.min(self.metadata.size) {
            self.log_unread("a section is larger than the file, or than 2 GiB");
            return None;
        }
        let mut bytes = vec![0; extent.size as usize];
        match self.file.read_exact_at(&mut bytes, extent.offset) {
            Ok(()) => return Some(bytes),
            // The opener logs a stalled mount.
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            Err(error) => self.log_unread(&error.to_string()),
        }
        None
    }

    fn log_unread(&self, reason: &str) {
        log_once!(
            Warn,
            "cannot read all of {}: {reason}",
            self.file.real_path().unwrap_or_default().display()
        );
    }

    /// The executable segment that holds `address`.
    pub fn segment(&self, address: u64) -> Option<&FileRange> {
        self.code.iter().find(|segment| address.wrapping_sub(segment.address) < segment.size)
    }

    /// Reads up to `length` bytes of instructions.
    pub fn code(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let segment = self.segment(address)?;
        let skipped = address.wrapping_sub(segment.address);
        self.read(FileRange {
            offset: segment.offset.checked_add(skipped)?,
            size: length.min(segment.size - skipped),
            address,
        })
    }

    /// Reads up to `length` bytes of whichever section is loaded at `address`.
    pub fn loaded_bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut extents =
            self.sections.iter().map(|section| section.extent).filter(|extent| extent.address != 0);
        let extent = extents.find(|extent| address.wrapping_sub(extent.address) < extent.size)?;
        let skipped = address.wrapping_sub(extent.address);
        self.read(FileRange {
            offset: extent.offset.checked_add(skipped)?,
            size: length.min(extent.size - skipped),
            address,
        })
    }

    fn find(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| *section.name == *name.as_bytes())
    }

    pub fn extent(&self, name: &str) -> Option<FileRange> {
        self.find(name).map(|section| section.extent)
    }

    pub fn zeroed_section(&self, name: &str) -> Option<Range<u64>> {
        Some(self.zeroed_sections.iter().find(|(known, _)| **known == *name.as_bytes())?.1.clone())
    }

    pub fn has_dwarf(&self) -> bool {
        self.find(".debug_info").or(self.find(".zdebug_info")).is_some()
    }

    /// The size that a compressed section claims to have, and a reader of no more than that.
    pub fn compressed(&self, name: &str) -> Option<(u64, SectionReader)> {
        let after = |bytes, header: usize| {
            let mut rest = io::Cursor::new(bytes);
            rest.set_position(header as u64);
            rest
        };
        let (size, decoder): (u64, SectionReader) = match self.find(name) {
            Some(section) => {
                let bytes = self.read(section.compressed.then_some(section.extent)?)?;
                let header = *object::pod::from_bytes::<elf::CompressionHeader64<LE>>(&bytes).ok()?.0;
                let packed = after(bytes, size_of_val(&header));
                match header.ch_type.get(LE) {
                    elf::ELFCOMPRESS_ZLIB => (header.ch_size.get(LE), Box::new(ZlibDecoder::new(packed))),
                    elf::ELFCOMPRESS_ZSTD => {
                        (header.ch_size.get(LE), Box::new(zstd::Decoder::with_buffer(packed).ok()?))
                    }
                    _ => return None,
                }
            }
            // The older `.zdebug_*` sections hold `ZLIB`, the size, and the stream.
            None => {
                let bytes = self.read(self.find(&format!(".z{}", name.strip_prefix('.')?))?.extent)?;
                (
                    u64::from_be_bytes(*bytes.strip_prefix(b"ZLIB")?.first_chunk()?),
                    Box::new(ZlibDecoder::new(after(bytes, 12))),
                )
            }
        };
        Some((size, Box::new(decoder.take(size))))
    }

    /// A section of at least `least` bytes that can be read in parts. One that is compressed with zstd cannot.
    pub fn large_section(&self, name: &str, least: u64) -> Option<LargeSection> {
        let section = self.find(name)?;
        let FileRange { offset, size, .. } = section.extent;
        let end = offset.checked_add(size).filter(|&end| end <= self.metadata.size)?;
        let fits = |size: &u64| (least..=MAX_SECTION_BYTES).contains(size);
        if !section.compressed {
            return fits(&size).then(|| LargeSection::plain(self.file.clone(), offset..end));
        }
        let header_size = size_of::<elf::CompressionHeader64<LE>>() as u64;
        let bytes = self.read(FileRange { size: header_size.min(size), ..section.extent })?;
        let header = object::pod::from_bytes::<elf::CompressionHeader64<LE>>(&bytes).ok()?.0;
        let size = Some(header.ch_size.get(LE)).filter(fits)?;
        (header.ch_type.get(LE) == elf::ELFCOMPRESS_ZLIB)
            .then(|| LargeSection::zlib(self.file.clone(), offset + header_size..end, size as usize))
    }

    /// The section's content, decompressed if need be.
    pub fn section(&self, name: &str) -> Option<Vec<u8>> {
        match self.find(name) {
            Some(section) if !section.compressed => self.read(section.extent),
            _ => decompress(self.compressed(name)?.1),
        }
    }

    /// Calls `visit` with each symbol table and its names.
    fn symbol_tables(&self, mut visit: impl FnMut(&[elf::Sym64<LE>], &[u8])) {
        for (table, names) in [(".symtab", ".strtab"), (".dynsym", ".dynstr")] {
            if let Some((table, names)) =
                self.section(table).and_then(|table| Some((table, self.section(names)?)))
            {
                visit(object::pod::slice_from_all_bytes(&table).unwrap_or_default(), &names);
            }
        }
    }

    /// Adds the functions of both symbol tables.
    pub fn add_symbols(&self, symbols: &mut SymbolTableBuilder) {
        // Assembly often leaves the type out. Without a size, that is only a label.
        let is_function = |entry: &&elf::Sym64<LE>| match entry.st_type() {
            _ if entry.is_undefined(LE) => false,
            elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
            kind => kind == elf::STT_NOTYPE && entry.st_size(LE) > 0,
        };
        self.symbol_tables(|entries, names| {
            let functions = entries.iter().filter(is_function).map(|entry| RawSymbol {
                address: entry.st_value(LE),
                size: u32::try_from(entry.st_size(LE)).unwrap_or(0),
                name: entry.st_name(LE),
            });
            symbols.add_table(functions, names);
        });
    }

    /// Calls `visit` with the raw name, the kind and the addresses of all that the file defines.
    pub fn each_symbol(&self, mut visit: impl FnMut(&[u8], SymbolKind, Range<u64>)) {
        self.symbol_tables(|entries, names| {
            for entry in entries.iter().filter(|entry| !entry.is_undefined(LE)) {
                let kind = match entry.st_type() {
                    elf::STT_FUNC => SymbolKind::Function,
                    elf::STT_GNU_IFUNC => SymbolKind::Ifunc,
                    elf::STT_OBJECT => SymbolKind::Variable,
                    _ => continue,
                };
                let start = entry.st_value(LE);
                visit(
                    name_at(names, entry.st_name(LE)),
                    kind,
                    start..start.saturating_add(entry.st_size(LE)),
                );
            }
        });
    }

    /// The pointer at `address`, if the file leaves it to the loader to fill in.
    pub fn relocated(&self, address: u64) -> Option<u64> {
        let bytes = self.section(".rela.dyn").or_else(|| self.section(".rela"))?;
        let relocations = object::pod::slice_from_all_bytes::<elf::Rela64<LE>>(&bytes).ok()?;
        let found = relocations.iter().find(|relocation| relocation.r_offset.get(LE) == address)?;
        (found.r_sym(LE, false) == 0).then(|| found.r_addend.get(LE).cast_unsigned())
    }

    /// The libraries that the file names in `DT_NEEDED`.
    pub fn needed(&self) -> Vec<PathBuf> {
        let [entries, names] = [".dynamic", ".dynstr"].map(|name| self.section(name).unwrap_or_default());
        let entries = object::pod::slice_from_all_bytes::<elf::Dyn64<LE>>(&entries).unwrap_or_default();
        let needed = entries.iter().filter(|entry| entry.d_tag.get(LE) == elf::DT_NEEDED);
        needed.map(|entry| OsStr::from_bytes(name_at(&names, entry.d_val.get(LE) as u32)).into()).collect()
    }

    /// Where the instruction at `address` is in the file.
    pub fn offset_of(&self, address: u64) -> Option<FileOffset> {
        let segment = self.segment(address)?;
        segment.offset.checked_add(address.wrapping_sub(segment.address)).map(FileOffset)
    }

    /// The checksum by which a debug link names this file.
    pub fn crc(&self) -> Option<u32> {
        let mut hasher = crc32fast::Hasher::new();
        let mut buffer = vec![0; 1 << 16];
        let mut cursor = Cursor { file: &self.file, position: 0 };
        while let length @ 1.. = cursor.read(&mut buffer).ok()? {
            hasher.update(&buffer[..length]);
        }
        Some(hasher.finalize())
    }
}
