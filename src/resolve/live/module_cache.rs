//! Opens the programs and libraries that processes map, once for all of them.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustc_hash::{FxHashMap, FxHashSet};

use super::process_image::ProcessImage;
use super::runtime_link::RuntimeLink;
use crate::model::{EventWriter, FileId, Mapping, Module, ModuleId, Nanos, Origin, Resolved, Text, Unnamed};
use crate::process::{FileMetadata, Opener, TargetFile};
use crate::resolve::address_space::{Backing, Region};
use crate::resolve::elf::{Binary, BinaryPath, is_32_bit};
use crate::resolve::log_once::log_once;
use crate::runtime::{self, Image, RuntimeBinary};
use crate::sys::clock;

/// Binaries that nothing maps are kept for the next process that does, up to this many in all.
const MAX_IDLE_BINARIES: usize = 128;
/// A build server runs new programs for ever. Beyond these, all are one module without names.
const MAX_MODULES: usize = 20_000;

/// Identifies one version of a file: a program that is rebuilt in place may keep its inode.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct ModuleKey {
    file: FileId,
    changed: Option<SystemTime>,
    path: Text,
}

pub struct ModuleCache {
    modules: FxHashMap<ModuleKey, ModuleId>,
    binaries: FxHashMap<ModuleId, Arc<Binary>>,
    /// The modules that hold a runtime.
    runtimes: FxHashMap<ModuleId, RuntimeBinary>,
    /// Each binary holds a descriptor, and this is how many may.
    max_files: usize,
    /// The modules that there was no descriptor for, and the notice that counts them.
    unread: FxHashSet<ModuleId>,
    unread_notice: Option<Text>,
}

/// Whether the file's content is younger than a mapping made at `mapped`. Its inode does not tell:
/// a new file often gets the number of one that was just deleted.
fn is_younger(file: &FileMetadata, mapped: Nanos) -> bool {
    let mapped = SystemTime::now() - Duration::from(Nanos::from(clock::monotonic()) - mapped);
    file.changed > mapped && file.created.max(Some(file.modified)) > Some(mapped)
}

fn is_library(name: &str) -> bool {
    name.ends_with(".so") || name.contains(".so.")
}

/// A runtime maps its jitdump for no other reason than to say where it is.
fn is_jitdump(name: &str) -> bool {
    name.starts_with("jit-") && name.ends_with(".dump")
}

/// Opens the file behind `mapping`. `mapped` is when the mapping was made, if that was seen.
fn open(process: &mut ProcessImage, mapping: &Mapping, mapped: Option<Nanos>) -> Result<TargetFile, Unnamed> {
    let pid = process.pid;
    if mapping.file.inode == 0 {
        let is_probe = mapping.path.as_os_str().as_encoded_bytes().starts_with(b"[uprobes");
        return Err(if is_probe { Unnamed::Probed } else { Unnamed::Unreadable });
    }
    if !std::mem::replace(&mut process.has_own_opener, true) {
        match Opener::of(pid) {
            Ok(opener) => process.opener = Some(opener.into()),
            Err(error) if process.opener.is_none() && error.kind() != ErrorKind::NotFound => {
                log::warn!("cannot reach the files of process {pid}: {error}")
            }
            Err(_) => {}
        }
    }
    let opener = process.opener.as_ref().ok_or(Unnamed::Unreadable)?;
    let file = opener.open_mapped(pid, mapping).map_err(|error| {
        log_once!(Warn, "cannot open the mapped file {}: {error}", mapping.path.display());
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Unnamed::Replaced,
            _ => Unnamed::Unreadable,
        }
    })?;
    if let Some((metadata, mapped)) = file.metadata().ok().zip(mapped)
        && !is_jitdump(&mapping.file_name())
        && is_younger(&metadata, mapped)
    {
        log_once!(Warn, "{} has changed since it was mapped", mapping.path.display());
        return Err(Unnamed::Replaced);
    }
    Ok(file)
}

impl ModuleCache {
    pub fn new(max_files: usize) -> Self {
        Self {
            modules: FxHashMap::default(),
            binaries: FxHashMap::default(),
            runtimes: FxHashMap::default(),
            max_files,
            unread: FxHashSet::default(),
            unread_notice: None,
        }
    }

    /// Adds `mapping` to the address space of `process`. `mapped` is when it was made, if that was seen.
    pub fn map(
        &mut self,
        out: &mut EventWriter,
        process: &mut ProcessImage,
        mapping: &Mapping,
        mapped: Option<Nanos>,
    ) {
        // A 32-bit program has another vDSO than ours.
        if mapping.is_vdso() && mapping.range.start <= u32::MAX.into() {
            return;
        }
        let name = mapping.file_name();
        let file = open(process, mapping, mapped);
        if is_jitdump(&name) {
            if let Ok(file) = file {
                process.generated.follow_dump(file);
            }
            return;
        }
        if !is_library(&name) && file.as_ref().is_ok_and(is_32_bit) {
            out.notice(format!(
                "{name} is a 32-bit program, whose stacks stalltop cannot read; its CPU time is under [cut]"
            ));
        }

        let (module, binary) = self.load(out, process, mapping, file);
        let backing = match out.module(module).origin {
            Origin::Jit => Backing::Generated,
            _ => file_backing(process, mapping, binary, mapped.is_some()),
        };
        let region = Region { range: mapping.range.clone(), module, backing };
        self.link_runtime(process, &region, &name);
        if !is_library(&name) && region.binary().is_some_and(|binary| binary.is_program()) {
            process.program = name.into();
        }
        process.space.map(region);
    }

    /// Notes which runtime the process runs, if `region` is the first to tell.
    fn link_runtime(&self, process: &mut ProcessImage, region: &Region, file_name: &str) {
        let pid = process.pid;
        let mut runtime = process.runtime.or_else(|| runtime::detect(file_name));
        if process.link.is_none()
            && let Some(found) = self.runtimes.get(&region.module)
            && let Backing::File { bias, binary: Ok(binary) } = &region.backing
        {
            log::info!(
                "process {pid} runs {}, by the symbols of {file_name}",
                found.runtime.facts().language
            );
            let image = Image { file: binary.clone(), symbols: found.symbols.clone(), bias: *bias };
            process.link = Some(RuntimeLink::new(pid, found.runtime, region.module, image));
            runtime = Some(found.runtime);
        }
        process.runtime = runtime;
        process.space.has_trampolines = runtime.is_some_and(|runtime| runtime.facts().has_trampolines);
    }

    /// The module that `mapping` belongs to, and its binary or the reason that it has none.
    fn load(
        &mut self,
        out: &mut EventWriter,
        process: &ProcessImage,
        mapping: &Mapping,
        file: Result<TargetFile, Unnamed>,
    ) -> (ModuleId, Result<Arc<Binary>, Unnamed>) {
        let path = mapping.original_path();
        let metadata = file.as_ref().ok().and_then(|file| file.metadata().ok());
        let changed = metadata.map(|metadata| metadata.changed);
        let key = ModuleKey { file: mapping.file, changed, path: Text::new(&path) };
        if let Some(&module) = self.modules.get(&key)
            && let Some(binary) = self.binaries.get(&module)
        {
            return (module, Ok(binary.clone()));
        }

        if self.binaries.len() >= self.max_files {
            self.binaries.retain(|_, binary| Arc::strong_count(binary) > 1);
        }
        let is_open = file.is_ok();
        let lacks_descriptor = is_open && self.binaries.len() >= self.max_files;
        let is_surplus = self.modules.len() >= MAX_MODULES && !self.modules.contains_key(&key);
        let binary = if lacks_descriptor {
            log_once!(Warn, "{path} is not read: all {} descriptors for binaries are in use", self.max_files);
            Err(Unnamed::Unreadable)
        } else if is_surplus {
            log_once!(Warn, "no more binaries are read: {MAX_MODULES} have been seen");
            Err(Unnamed::Unreadable)
        } else if mapping.is_vdso() {
            Binary::vdso().ok_or(Unnamed::Unreadable)
        } else {
            let found_at =
                process.opener.clone().map(|opener| BinaryPath { opener, path: path.clone().into() });
            file.and_then(|file| Binary::load(file, found_at).ok_or(Unnamed::Unreadable))
        };

        let is_memory = mapping.file.inode == 0 || mapping.is_shared_memory();
        if is_memory && !mapping.is_vdso() && binary.as_ref().is_err_and(|&why| why != Unnamed::Probed) {
            let module = self.module(out, ModuleKey::default(), "JIT", Origin::Jit, None);
            return (module, Err(Unnamed::NotInJitMap));
        }
        let name = mapping.file_name();
        let build_id = binary.as_ref().ok().and_then(Binary::build_id);
        let is_new = !self.modules.contains_key(&key);
        let found = binary.as_ref().ok().filter(|_| is_new).and_then(|binary| runtime::recognise(binary));
        let module = if is_surplus {
            let key = ModuleKey { path: "other".into(), ..ModuleKey::default() };
            self.module(out, key, "other", Origin::Application, None)
        } else if mapping.file.inode == 0 {
            self.module(out, key, name.trim_matches(['[', ']']), Origin::Library, build_id)
        } else {
            let origin = match &found {
                Some(found) if found.is_all_interpreter(&name) => Origin::Interpreter,
                _ if is_library(&name) => Origin::Library,
                _ => Origin::Application,
            };
            self.module(out, key, &name, origin, build_id)
        };
        if let Some(found) = found {
            self.runtimes.insert(module, found);
        }
        if lacks_descriptor {
            self.unread.insert(module);
        }
        let binary = binary.map(Arc::new);
        match &binary {
            Ok(binary) => _ = self.binaries.insert(module, binary.clone()),
            Err(_) if is_open && !lacks_descriptor && !is_surplus => {
                log_once!(
                    Warn,
                    "the code of {path} gets no names: it cannot be read as a 64-bit little-endian ELF file"
                );
            }
            Err(_) => log_once!(Info, "the code of {path} gets no names"),
        }
        (module, binary)
    }

    fn module(
        &mut self,
        out: &mut EventWriter,
        key: ModuleKey,
        name: &str,
        origin: Origin,
        build_id: Option<Text>,
    ) -> ModuleId {
        *self.modules.entry(key).or_insert_with_key(|key| {
            log::info!(
                "new module {name} at {:?}, build id {}",
                &*key.path,
                build_id.as_deref().unwrap_or("none")
            );
            out.add_module(Module { name: name.into(), path: key.path.clone(), build_id, origin })
        })
    }

    pub fn binary(&self, module: ModuleId) -> Option<&Binary> {
        self.binaries.get(&module).map(|binary| &**binary)
    }

    /// Keeps one notice with the number of files that there was no descriptor for.
    pub fn report_unread(&mut self, out: &mut EventWriter) {
        if self.unread.is_empty() {
            return;
        }
        let notice = Text::from(format!(
            "{} programs and libraries have no names: too few descriptors; run: ulimit -n 1048576",
            self.unread.len()
        ));
        if let Some(old) = self.unread_notice.replace(notice.clone()).filter(|old| *old != notice) {
            out.define(Resolved::RetractNotice(old));
        }
        out.notice(notice);
    }

    /// How many binaries some process maps.
    pub fn mapped_binaries(&self) -> usize {
        self.binaries.values().filter(|binary| Arc::strong_count(binary) > 1).count()
    }

    /// Closes the binaries that nothing maps, once there are too many.
    pub fn release_unused(&mut self) {
        let is_idle = |binary: &Arc<Binary>| Arc::strong_count(binary) == 1;
        if self.binaries.values().filter(|binary| is_idle(binary)).count() > MAX_IDLE_BINARIES {
            self.binaries.retain(|_, binary| !is_idle(binary));
        }
    }
}

/// Works out where the file was loaded, and checks that it is the one in memory.
fn file_backing(
    process: &ProcessImage,
    mapping: &Mapping,
    binary: Result<Arc<Binary>, Unnamed>,
    was_seen_being_mapped: bool,
) -> Backing {
    let length = mapping.range.end - mapping.range.start;
    let linked = binary.as_ref().ok().and_then(|binary| binary.address_of_mapping(mapping.offset, length));
    let bias = mapping.range.start.wrapping_sub(linked.unwrap_or(mapping.offset.0));
    let binary = binary.and_then(|binary| {
        if linked.is_none() {
            log_once!(Warn, "{} has no segment at offset {:#x}", mapping.path.display(), mapping.offset.0);
            return Err(Unnamed::Unreadable);
        }
        // Where a mapping was seen being made, memory may by now show its successor.
        if !was_seen_being_mapped && binary.is_loaded(process.pid, bias) == Some(false) {
            log_once!(
                Warn,
                "{} has another build id than its copy in the target's memory",
                mapping.path.display()
            );
            return Err(Unnamed::Replaced);
        }
        Ok(binary)
    });
    Backing::File { bias, binary }
}
