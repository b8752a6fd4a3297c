//! Inlined frames and lines. addr2line's own loader opens whatever path a file names, so this hands
//! it the bytes instead.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DwarfPackage, EndianReader, LittleEndian, SectionId};

use super::Finder;
use crate::code::Binary;
use crate::code::demangle::demangle;
use crate::code::elf::Elf;
use crate::model::{SourceLine, Text};

/// Deeper than any real nesting of inlined calls.
const MAX_CHAIN: usize = 128;

type Reader = EndianReader<LittleEndian, Arc<[u8]>>;

pub struct Dwarf {
    context: Context<Reader>,
    /// The `.dwp` file, which holds all of a binary's split units.
    package: OnceCell<Option<DwarfPackage<Reader>>>,
}

fn reader(elf: &Elf, id: SectionId, name: Option<&str>) -> Reader {
    // Large, and about variables, types and macros.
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

fn sections(elf: &Elf, name: fn(SectionId) -> Option<&'static str>) -> gimli::Dwarf<Reader> {
    let Ok(dwarf) = gimli::Dwarf::load(|id| Ok::<_, Infallible>(reader(elf, id, name(id))));
    dwarf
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
    pub fn load(elf: &Elf, supplement: Option<&Elf>) -> Option<Self> {
        let mut dwarf = sections(elf, |id| Some(id.name()));
        if let Some(supplement) = supplement {
            dwarf.set_sup(sections(supplement, |id| Some(id.name())));
        }
        Some(Self { context: Context::from_dwarf(dwarf).ok()?, package: OnceCell::new() })
    }

    fn split_unit(
        &self,
        binary: &Binary,
        finder: &Finder,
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
        finder.split_units(binary, &path).find_map(|elf| {
            let mut unit = sections(&elf, SectionId::dwo_name);
            unit.make_dwo(&load.parent);
            let header = unit.units().next().ok()??;
            (unit.unit(header).ok()?.dwo_id == Some(load.dwo_id)).then_some(unit)
        })
    }

    /// The function at `address` and those inlined into it there, outermost first.
    pub fn chain(
        &self,
        binary: &Binary,
        finder: &Finder,
        address: u64,
    ) -> Vec<(Option<Text>, Option<SourceLine>)> {
        let mut lookup = self.context.find_frames(address);
        let frames = loop {
            lookup = match lookup {
                LookupResult::Output(frames) => break frames,
                LookupResult::Load { load, continuation } => {
                    continuation.resume(self.split_unit(binary, finder, &load).map(Arc::new))
                }
            };
        };
        let Ok(mut frames) = frames else { return Vec::new() };
        let step = |frame: addr2line::Frame<Reader>| {
            let name = frame.function.and_then(|function| Some(demangle(&function.raw_name().ok()?).into()));
            (name, frame.location.and_then(|at| Some(SourceLine { file: at.file?.into(), line: at.line? })))
        };
        let mut chain: Vec<_> =
            std::iter::from_fn(|| frames.next().ok()?).take(MAX_CHAIN).map(step).collect();
        chain.reverse();
        chain
    }
}
