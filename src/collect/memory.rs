//! Each process's address space, and the binaries mapped into them.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{AddressSpace, Backing, Binary, Region};
use crate::model::{FileId, Mapping, Module, ModuleId, Origin, Pid, Recorder, Text};
use crate::target::Opener;

/// Binaries that nothing maps are kept for the next process that does, up to this many in all.
const MAX_IDLE_BINARIES: usize = 128;

#[derive(Clone, Default)]
struct Process {
    space: AddressSpace,
    /// Inherited, so that the files of a process that has already ended can still be read.
    opener: Option<Rc<Opener>>,
    /// The opener is known to be this program's own.
    settled: bool,
}

/// A file and the time it last changed: a program that is rebuilt in place may keep its inode.
type Version = (FileId, Option<(i64, i64)>);

pub struct Memory {
    pub kernel: ModuleId,
    processes: FxHashMap<Pid, Process>,
    modules: FxHashMap<(Version, Text), ModuleId>,
    binaries: FxHashMap<ModuleId, Option<Arc<Binary>>>,
    generation: u32,
}

impl Memory {
    pub fn new(recorder: &mut Recorder) -> Self {
        let kernel =
            Module { name: "kernel".into(), path: Text::default(), build_id: None, origin: Origin::Kernel };
        let (processes, modules, binaries) = Default::default();
        Self { kernel: recorder.add_module(kernel), processes, modules, binaries, generation: 0 }
    }

    pub fn space(&self, pid: Pid) -> Option<&AddressSpace> {
        self.processes.get(&pid).map(|process| &process.space)
    }

    pub fn fork(&mut self, parent: Pid, child: Pid) {
        let copy = self.processes.get(&parent).cloned().unwrap_or_default();
        self.processes.insert(child, copy);
    }

    pub fn exec(&mut self, pid: Pid) {
        let process = self.processes.entry(pid).or_default();
        *process = Process { opener: process.opener.take(), ..Process::default() };
    }

    pub fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    pub fn map(&mut self, recorder: &mut Recorder, pid: Pid, mapping: &Mapping) {
        let path = mapping.path.to_string_lossy();
        let path = path.strip_suffix(" (deleted)").unwrap_or(&path);
        let is_vdso = path == "[vdso]";
        let file = (mapping.file.inode != 0).then(|| self.open(pid, mapping)).flatten();
        let changed = file
            .as_ref()
            .and_then(|file| file.metadata().ok())
            .map(|about| (about.ctime(), about.ctime_nsec()));
        let is_generated = mapping.file.inode == 0 && !is_vdso;
        let path = Text::new(if is_generated { "" } else { path });

        let key = ((mapping.file, changed), path.clone());
        let known = self.modules.get(&key).copied();
        let binary = match known.and_then(|module| self.binaries.get(&module)) {
            Some(loaded) => loaded.clone(),
            None if is_vdso => Binary::vdso().map(Arc::new),
            None => file.and_then(Binary::load).map(Arc::new),
        };
        let module = known.unwrap_or_else(|| {
            let (name, origin) = match path.rsplit('/').next().unwrap_or_default() {
                _ if is_generated => ("jit", Origin::Jit),
                "[vdso]" => ("vdso", Origin::Library),
                name if name.ends_with(".so") || name.contains(".so.") => (name, Origin::Library),
                name => (name, Origin::Application),
            };
            let build_id = binary.as_ref().and_then(|binary| binary.build_id.clone());
            recorder.add_module(Module { name: name.into(), path: path.clone(), build_id, origin })
        });
        self.modules.insert(key, module);
        self.binaries.insert(module, binary.clone());

        let range = mapping.range.clone();
        let backing = if is_generated {
            self.generation = self.generation.wrapping_add(1);
            Backing::Generated { generation: self.generation }
        } else {
            let linked = binary
                .as_ref()
                .and_then(|binary| binary.address_of_mapping(mapping.offset, range.end - range.start));
            let bias = range.start.wrapping_sub(linked.unwrap_or(mapping.offset.0));
            Backing::File { bias, binary: binary.filter(|_| linked.is_some()) }
        };
        self.processes.entry(pid).or_default().space.map(Region { range, module, backing });
    }

    fn open(&mut self, pid: Pid, mapping: &Mapping) -> Option<File> {
        let process = self.processes.entry(pid).or_default();
        if !std::mem::replace(&mut process.settled, true) {
            process.opener = Opener::of(pid).ok().map(Rc::new).or(process.opener.take());
        }
        process.opener.as_ref()?.open_mapped(pid, mapping).ok()
    }

    /// Closes binaries that are no longer mapped, once there are too many.
    pub fn release_unused(&mut self) {
        let is_idle = |binary: &Option<Arc<Binary>>| {
            binary.as_ref().is_some_and(|binary| Arc::strong_count(binary) == 1)
        };
        if self.binaries.values().filter(|binary| is_idle(binary)).count() > MAX_IDLE_BINARIES {
            self.binaries.retain(|_, binary| !is_idle(binary));
        }
    }
}
