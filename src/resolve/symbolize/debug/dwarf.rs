//! Inlined frames and lines. addr2line's own loader opens whatever path a file names, so this hands
//! it the bytes instead.

use std::cell::{OnceCell, RefCell};
use std::convert::Infallible;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{
    DebugInfoOffset, DwarfPackage, DwarfSections, EndianReader, LittleEndian, Reader as _, Section, SectionId,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::DebugFileFinder;
use crate::model::{SourceLine, Text};
use crate::resolve::Binary;
use crate::resolve::elf::Elf;
use crate::resolve::elf::compressed::CompressedBlocks;
use crate::resolve::elf::demangle::demangle;
use crate::resolve::elf::large_section::LargeSection;
use crate::resolve::log_once::log_once;

/// This is deeper than any real nesting of inlined calls.
const MAX_CHAIN: usize = 128;
/// addr2line recurses for each nested entry. A thread that calls it needs this much stack, nearly all of it
/// never touched, and a unit that is large enough to outgrow that is measured first.
pub const STACK_BYTES: usize = 256 << 20;
const SAFE_UNIT_BYTES: usize = STACK_BYTES / 2048;
const MAX_NESTING: isize = 4096;
/// A `.debug_info` of this size, such as libc's, is kept compressed. A larger one stays in its file.
const PACKED_BYTES: Range<u64> = 2 << 20..16 << 20;
const PACKED_BLOCK_BYTES: usize = 128 << 10;
/// A packed unit below this size is quick to read again, so few of those are kept.
const SMALL_UNIT_BYTES: usize = 64 << 10;
const MAX_SMALL_UNITS: usize = 24;
/// Once the units that are kept have this many bytes, they are dropped. A unit takes several times that when parsed.
const MAX_UNIT_BYTES: usize = 8 << 20;

/// A `.debug_info` that is read a unit at a time.
enum PackedUnits {
    InMemory(CompressedBlocks),
    InFile(LargeSection),
}

impl PackedUnits {
    fn read(&self, range: Range<usize>) -> Vec<u8> {
        match self {
            Self::InMemory(blocks) => blocks.read(range),
            Self::InFile(section) => section.read(range),
        }
    }
}

type Reader = EndianReader<LittleEndian, Arc<[u8]>>;

/// addr2line reads the head of every unit before it answers, which for libc takes 20 MB. So it is
/// given one unit at a time, wherever the file's index of addresses allows.
pub struct Dwarf {
    sections: DwarfSections<Reader>,
    /// It takes the place of the `.debug_info` in `sections` where few units will ever be read.
    packed: Option<PackedUnits>,
    supplement: Option<DwarfSections<Reader>>,
    /// Each range of addresses with the offset of its unit, sorted by address.
    index: Vec<(gimli::Range, DebugInfoOffset)>,
    /// The units that have been read, by offset. One that refers to other units has `None`.
    units: RefCell<FxHashMap<usize, Option<Unit>>>,
    whole: OnceCell<Option<Context<Reader>>>,
    is_index_complete: OnceCell<bool>,
    /// The `.dwp` file, which holds all of a binary's split units.
    package: OnceCell<Option<DwarfPackage<Reader>>>,
}

struct Unit {
    context: Context<Reader>,
    /// How much of a packed `.debug_info` it has copied.
    copied_bytes: usize,
}

impl Unit {
    fn is_small(&self) -> bool {
        (1..SMALL_UNIT_BYTES).contains(&self.copied_bytes)
    }
}

fn reader(elf: &Elf, id: SectionId, name: Option<&str>) -> Reader {
    // These sections are large, and describe only variables, types and macros.
    let is_needed = !matches!(
        id,
        SectionId::DebugLoc
            | SectionId::DebugLocLists
            | SectionId::DebugTypes
            | SectionId::DebugMacro
            | SectionId::DebugMacinfo
            | SectionId::DebugNames
    );
    let bytes = name.filter(|_| is_needed).and_then(|name| elf.section(name)).unwrap_or_default();
    Reader::new(bytes.into(), LittleEndian)
}

fn sections(elf: &Elf, name: fn(SectionId) -> Option<&'static str>) -> DwarfSections<Reader> {
    let Ok(sections) = DwarfSections::load(|id| Ok::<_, Infallible>(reader(elf, id, name(id))));
    sections
}

/// Keeps the units out of memory if that is worthwhile, and an index says which of them to read.
fn packed_units(elf: &Elf) -> Option<PackedUnits> {
    let name = elf.extent(".debug_aranges").map(|_| SectionId::DebugInfo.name())?;
    let in_file = elf.large_section(name, PACKED_BYTES.end).map(PackedUnits::InFile);
    in_file.or_else(|| compressed_in_memory(elf, name).map(PackedUnits::InMemory))
}

fn compressed_in_memory(elf: &Elf, name: &str) -> Option<CompressedBlocks> {
    let fits = |size: u64| PACKED_BYTES.contains(&size);
    match elf.compressed(name) {
        Some((size, source)) => fits(size).then(|| CompressedBlocks::lazy(source, PACKED_BLOCK_BYTES)),
        None => {
            if !fits(elf.extent(name)?.size) {
                return None;
            }
            Some(CompressedBlocks::new(elf.section(name)?, PACKED_BLOCK_BYTES))
        }
    }
}

fn index(sections: &DwarfSections<Reader>) -> Vec<(gimli::Range, DebugInfoOffset)> {
    let mut headers = sections.debug_aranges.headers();
    let mut index = Vec::new();
    while let Ok(Some(header)) = headers.next() {
        let mut entries = header.entries();
        let ranges = std::iter::from_fn(|| entries.next().ok()?).map(|entry| entry.range());
        // Code that the linker dropped is left at address 0.
        index
            .extend(ranges.filter(|range| range.begin != 0).map(|range| (range, header.debug_info_offset())));
    }
    index.sort_unstable_by_key(|(range, _)| (range.begin, range.end));
    index
}

fn is_shallow(dwarf: &gimli::Dwarf<Reader>) -> bool {
    let depth = |header: gimli::UnitHeader<Reader>| {
        let abbreviations = dwarf.abbreviations(&header).ok()?;
        let mut entries = header.entries_raw(&abbreviations, None).ok()?;
        while !entries.is_empty() && entries.next_depth() <= MAX_NESTING {
            if let Some(entry) = entries.read_abbreviation().ok()? {
                entries.skip_attributes(entry.attributes()).ok()?;
            }
        }
        Some(entries.next_depth())
    };
    let mut headers = dwarf.units();
    let large = std::iter::from_fn(|| headers.next().ok()?)
        .filter(|header| header.length_including_self() > SAFE_UNIT_BYTES);
    large.filter_map(depth).all(|depth| depth <= MAX_NESTING)
}

fn context(dwarf: gimli::Dwarf<Reader>) -> Option<Context<Reader>> {
    Context::from_dwarf(Some(dwarf).filter(is_shallow)?).ok()
}

/// Drops units that can be read again, if too many are kept.
fn make_room(units: &mut FxHashMap<usize, Option<Unit>>) {
    let kept = || units.values().flatten();
    let has_too_many_bytes = kept().map(|unit| unit.copied_bytes).sum::<usize>() >= MAX_UNIT_BYTES;
    if has_too_many_bytes {
        units.retain(|_, unit| unit.is_none());
    } else if kept().filter(|unit| unit.is_small()).count() >= MAX_SMALL_UNITS {
        units.retain(|_, unit| !unit.as_ref().is_some_and(Unit::is_small));
    }
}

fn package(elf: &Elf) -> Option<DwarfPackage<Reader>> {
    // A package's index points into every section, so none can be left out.
    let section = |id: SectionId| {
        let bytes = id.dwo_name().and_then(|name| elf.section(name)).unwrap_or_default();
        Ok::<_, gimli::Error>(Reader::new(bytes.into(), LittleEndian))
    };
    DwarfPackage::load(section, Reader::new(Arc::default(), LittleEndian)).ok()
}

impl Dwarf {
    /// `supplement` is the file into which dwz moved what several files had in common.
    pub fn load(elf: &Elf, supplement: Option<&Elf>) -> Self {
        let packed = supplement.is_none().then(|| packed_units(elf)).flatten();
        let sections = sections(
            elf,
            match packed {
                Some(_) => |id| (id != SectionId::DebugInfo).then(|| id.name()),
                None => |id| Some(id.name()),
            },
        );
        let supplement = supplement.map(|elf| self::sections(elf, |id| Some(id.name())));
        Self {
            index: index(&sections),
            sections,
            packed,
            supplement,
            units: RefCell::default(),
            whole: OnceCell::new(),
            is_index_complete: OnceCell::new(),
            package: OnceCell::new(),
        }
    }

    /// A view of the debug data that has only the units in `range`.
    fn part(&self, range: Range<usize>) -> Option<gimli::Dwarf<Reader>> {
        let mut dwarf = self.sections.borrow_with_sup(self.supplement.as_ref(), Reader::clone);
        let mut bytes = dwarf.debug_info.reader().clone();
        match &self.packed {
            Some(packed) => bytes = Reader::new(packed.read(range).into(), LittleEndian),
            None => {
                bytes.skip(range.start).and_then(|()| bytes.truncate(bytes.len().min(range.len()))).ok()?
            }
        }
        dwarf.debug_info = bytes.into();
        Some(dwarf)
    }

    /// Where the unit that begins at `start` ends, if there is one.
    fn end_of_unit(&self, start: usize) -> Option<usize> {
        let mut head = self.part(start..start.saturating_add(12))?.debug_info.reader().clone();
        let (length, format) = head.read_initial_length().ok()?;
        start.checked_add(length)?.checked_add(format.initial_length_size().into())
    }

    /// Whether the index knows every unit of a large file. An address that it lacks then has no debug data, which
    /// saves reading all units to find that out.
    fn is_index_complete(&self) -> bool {
        *self.is_index_complete.get_or_init(|| {
            let Some(PackedUnits::InFile(_)) = self.packed else { return false };
            let mut headers = self.sections.debug_aranges.headers();
            let listed =
                std::iter::from_fn(|| headers.next().ok()?).map(|header| header.debug_info_offset().0);
            let listed = FxHashSet::from_iter(listed);
            let mut start = 0;
            while let Some(end) = self.end_of_unit(start) {
                if !listed.contains(&start) {
                    return false;
                }
                start = end;
            }
            true
        })
    }

    fn unit_alone(&self, DebugInfoOffset(start): DebugInfoOffset) -> Option<Unit> {
        let end = self.end_of_unit(start)?;
        let mut dwarf = self.part(start..end)?;
        let header = dwarf.units().next().ok()??;
        let abbreviations = dwarf.abbreviations(&header).ok()?;
        let mut attributes = (1..)
            .map_while(|code| abbreviations.get(code))
            .flat_map(|abbreviation| abbreviation.attributes());
        if self.supplement.is_some()
            || attributes.any(|attribute| attribute.form() == gimli::DW_FORM_ref_addr)
        {
            return None;
        }
        dwarf.debug_aranges = Reader::new(Arc::default(), LittleEndian).into();
        Some(Unit {
            context: context(dwarf)?,
            copied_bytes: if self.packed.is_some() { end - start } else { 0 },
        })
    }

    fn split_unit(
        &self,
        binary: &Binary,
        finder: &DebugFileFinder,
        load: &SplitDwarfLoad<Reader>,
    ) -> Option<gimli::Dwarf<Reader>> {
        let package = self.package.get_or_init(|| finder.packages(binary).find_map(|elf| package(&elf)));
        if let Some(unit) =
            package.as_ref().and_then(|package| package.find_cu(load.dwo_id, &load.parent).ok()?)
        {
            return Some(unit);
        }
        let parts = [load.comp_dir.as_ref(), Some(load.path.as_ref()?)];
        let path: PathBuf = parts.into_iter().flatten().map(|part| OsStr::from_bytes(part.bytes())).collect();
        let unit = finder.split_units(binary, &path).find_map(|elf| {
            let mut unit = sections(&elf, SectionId::dwo_name).borrow(Reader::clone);
            unit.make_dwo(&load.parent);
            let header = unit.units().next().ok()??;
            (unit.unit(header).ok()?.dwo_id == Some(load.dwo_id)).then_some(unit)
        });
        if unit.is_none() {
            log_once!(
                Info,
                "{binary} lacks its split DWARF unit {}: no file has that unit's id",
                path.display()
            );
        }
        unit
    }

    pub fn has_inlined(&self, name: &str) -> bool {
        let Some(dwarf) = self.part(0..usize::MAX) else { return false };
        let mut headers = dwarf.units();
        let mut units =
            std::iter::from_fn(|| headers.next().ok()?).filter_map(|header| dwarf.unit(header).ok());
        units.any(|unit| {
            let mut entries = unit.entries();
            while let Ok(Some(entry)) = entries.next_dfs() {
                let found = entry
                    .attr_value(gimli::DW_AT_inline)
                    .and_then(|_| dwarf.attr_string(&unit, entry.attr_value(gimli::DW_AT_name)?).ok());
                // The name of a generic function goes on with its arguments.
                if found.is_some_and(|found| {
                    found.bytes().split(|&byte| byte == b'<').next() == Some(name.as_bytes())
                }) {
                    return true;
                }
            }
            false
        })
    }

    /// The function at `address` and those inlined into it there, outermost first.
    pub fn chain(
        &self,
        binary: &Binary,
        finder: &DebugFileFinder,
        address: u64,
    ) -> Vec<(Option<Text>, Option<SourceLine>)> {
        let indexed = self.index[..self.index.partition_point(|(range, _)| range.begin <= address)]
            .last()
            .filter(|(range, _)| address < range.end);
        if indexed.is_none() && self.is_index_complete() {
            return Vec::new();
        }
        let mut units = self.units.borrow_mut();
        let unit = indexed.and_then(|&(_, offset)| {
            if !units.contains_key(&offset.0) {
                make_room(&mut units);
            }
            Some(&units.entry(offset.0).or_insert_with(|| self.unit_alone(offset)).as_ref()?.context)
        });
        let whole = || context(self.part(0..usize::MAX)?);
        let Some(context) = unit.or_else(|| self.whole.get_or_init(whole).as_ref()) else {
            log_once!(Warn, "the DWARF of {binary} is damaged or nested too deeply, so it gives no lines");
            return Vec::new();
        };
        let mut lookup = context.find_frames(address);
        let frames = loop {
            lookup = match lookup {
                LookupResult::Output(frames) => break frames,
                LookupResult::Load { load, continuation } => continuation
                    .resume(self.split_unit(binary, finder, &load).filter(is_shallow).map(Arc::new)),
            };
        };
        let Ok(mut frames) = frames else { return Vec::new() };
        let step = |frame: addr2line::Frame<Reader>| {
            let name = frame.function.and_then(|function| Some(demangle(&function.raw_name().ok()?)));
            let line =
                frame.location.and_then(|at| Some(SourceLine { file: at.file?.into(), line: at.line? }));
            // With line tables only, every first closure is called `{closure#0}`.
            let name = name.map(|name| match &line {
                Some(line) if name.starts_with('{') => format!("{name} ({})", line.file_name()),
                _ => name,
            });
            (name.map(Text::from), line)
        };
        let mut chain: Vec<_> =
            std::iter::from_fn(|| frames.next().ok()?).take(MAX_CHAIN).map(step).collect();
        chain.reverse();
        chain
    }
}
