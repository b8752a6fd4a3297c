//! Finds the instructions that a tracer has to probe in the files of a target, and defines those uprobes.

use std::collections::hash_map::Entry;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{env, io, mem};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{FileOffset, Mapping, Pid, Probe, Text, Tracer};
use crate::process::{Opener, TargetFile, proc};
use crate::resolve::{Binary, BinaryPath, DebugFileFinder, allocator_probes, probe_sites};
use crate::runtime;
use crate::source::uprobe::{Tracepoint, UprobeDefinitions};

/// Each definition costs one more perf event on every thread and CPU.
const MAX_DEFINITIONS: usize = 24;
const MAX_LIBRARIES: usize = 256;
/// At most this many programs are searched for an inlined function.
const MAX_PROGRAMS: usize = 8;
const LIBRARY_FOLDERS: [&str; 7] = [
    "/usr/local/lib",
    "/lib/x86_64-linux-gnu",
    "/lib/aarch64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];
const MANAGED_HEAP: &str =
    "allocations are those of the native allocator; objects on the runtime's own heap are not among them";

pub struct UprobeResolver {
    tracer: Tracer,
    definitions: UprobeDefinitions,
    finder: DebugFileFinder,
    /// The opener of the last process that lived long enough to give one.
    opener: Option<Arc<Opener>>,
    /// Each file by its device and inode.
    examined: FxHashSet<(u64, u64)>,
    /// The probes that have been found, but not yet defined.
    found: Vec<(Arc<Binary>, Probe)>,
    defined: usize,
    /// The timed function may end in another one, by a tail call.
    jumps_out: bool,
    /// The return addresses that have been examined, each by its file's inode and its offset.
    return_sites: FxHashSet<(u64, u64)>,
    /// The binaries that may have the function inlined.
    programs: Vec<Arc<Binary>>,
    is_inlined: bool,
    /// Why the function cannot be timed, although it was found.
    refusal: Option<String>,
    /// A mapped file that could not be read, and so may hold what is looked for.
    unreadable: Option<PathBuf>,
    notices: Vec<Text>,
}

/// The paths in an environment variable such as `PATH`.
fn path_list(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map_or(Vec::new(), |list| env::split_paths(&list).collect())
}

/// Opens `name` in the first of `folders` that has it, and returns its real path too.
fn open_in(opener: &Opener, folders: &[PathBuf], name: &Path) -> Option<(TargetFile, PathBuf)> {
    folders.iter().find_map(|folder| {
        let file = opener.open(&path::absolute(folder.join(name)).ok()?).ok()?;
        let path = file.real_path().ok()?;
        Some((file, path))
    })
}

/// The real path of the file that `exec` would run for `program`.
fn find_program(opener: &Opener, program: &Path) -> Option<PathBuf> {
    let mut folders = path_list("PATH");
    if folders.is_empty() || program.components().count() > 1 {
        folders = vec![PathBuf::new()];
    }
    open_in(opener, &folders, program).map(|(_, path)| path)
}

impl UprobeResolver {
    pub fn new(tracer: Tracer, debug_folders: Vec<PathBuf>) -> io::Result<Self> {
        Ok(Self {
            tracer,
            definitions: UprobeDefinitions::new()?,
            finder: DebugFileFinder { folders: debug_folders, servers: None },
            opener: None,
            examined: FxHashSet::default(),
            found: Vec::new(),
            defined: 0,
            jumps_out: false,
            return_sites: FxHashSet::default(),
            programs: Vec::new(),
            is_inlined: false,
            refusal: None,
            unreadable: None,
            notices: Vec::new(),
        })
    }

    fn opener(&mut self, pid: Pid) -> Option<Arc<Opener>> {
        if let Ok(opener) = Opener::of(pid) {
            self.opener = Some(opener.into());
        }
        self.opener.clone()
    }

    /// Looks for the probes in a file. Returns its binary, unless it has been examined before.
    fn examine(&mut self, opener: Arc<Opener>, file: TargetFile, path: &Path) -> Option<Arc<Binary>> {
        let metadata = file.metadata().ok()?;
        if !self.examined.insert((metadata.device, metadata.inode)) {
            return None;
        }
        let binary = Arc::new(Binary::load(file, Some(BinaryPath { opener, path: path.into() }))?);
        let module = path.file_name()?.to_string_lossy();
        let probes = if let Tracer::Calls(function) = &self.tracer {
            let plan = probe_sites::function(&binary, &module, &self.finder, function);
            let plan = plan.map_err(|refusal| self.refusal = Some(refusal)).unwrap_or_default();
            self.jumps_out |= plan.jumps_out;
            if (!plan.probes.is_empty() || !module.contains(".so")) && self.programs.len() < MAX_PROGRAMS {
                self.programs.push(binary.clone());
            }
            plan.probes
        } else {
            if binary.is_go() || runtime::detect(&module).is_some() {
                self.notices.push(MANAGED_HEAP.into());
            }
            allocator_probes(&binary)
        };
        log::info!("{} has {} instructions to probe", path.display(), probes.len());
        self.found.extend(probes.into_iter().map(|probe| (binary.clone(), probe)));
        Some(binary)
    }

    pub fn examine_mapping(&mut self, pid: Pid, mapping: &Mapping) {
        if mapping.file.inode == 0 {
            return;
        }
        if let Some(opener) = self.opener(pid)
            && let Ok(file) = opener.open_mapped(pid, mapping)
        {
            self.examine(opener, file, &mapping.path);
        } else {
            self.unreadable = Some(mapping.path.to_path_buf());
        }
    }

    /// Whether something has been found that has no uprobe yet.
    pub fn has_found(&self) -> bool {
        !self.found.is_empty()
    }

    /// Examines a command that `pid` is about to run, and the libraries that it is likely to get. Any that this
    /// misses are examined once they are mapped, a little after their first calls.
    pub fn examine_command(&mut self, pid: Pid, program: &Path) {
        let Some(opener) = self.opener(pid) else { return };
        let program = find_program(&opener, program);
        let mut folders = path_list("LD_LIBRARY_PATH");
        if let Some(folder) = program.as_deref().and_then(Path::parent) {
            folders.push(folder.into());
        }
        folders.extend(LIBRARY_FOLDERS.map(PathBuf::from));
        let mut wanted =
            [vec!["libc.so.6".into()], path_list("LD_PRELOAD"), Vec::from_iter(program)].concat();
        while let Some(name) = wanted.pop().filter(|_| self.examined.len() < MAX_LIBRARIES) {
            if let Some((file, path)) = open_in(&opener, &folders, &name)
                && let Some(binary) = self.examine(opener.clone(), file, &path)
            {
                wanted.extend(binary.needed());
            }
        }
    }

    /// A call that ends in another function is seen to end at the `address` that it returns to.
    pub fn examine_caller(&mut self, pid: Pid, address: u64) -> Option<()> {
        if !self.jumps_out {
            return None;
        }
        let opener = self.opener(pid)?;
        let mapping =
            proc::mappings(pid).ok()?.into_iter().find(|mapping| mapping.range.contains(&address))?;
        let offset = address - mapping.range.start + mapping.offset.0;
        if !self.return_sites.insert((mapping.file.inode, offset)) {
            return None;
        }
        let binary = Binary::load(opener.open_mapped(pid, &mapping).ok()?, None)?;
        let probe = probe_sites::return_site(&binary, FileOffset(offset))?;
        self.found.push((binary.into(), probe));
        Some(())
    }

    /// Makes tracepoints of what has been found since the last call. The probes that copy the stack get one of their
    /// own, which comes last, so that no allocation is seen before frees are.
    pub fn define(&mut self) -> io::Result<Vec<Tracepoint>> {
        let found = mem::take(&mut self.found);
        if found.is_empty() {
            return Ok(Vec::new());
        }
        if self.defined >= MAX_DEFINITIONS {
            let task = self.tracer.task();
            let notice =
                format!("cannot {task} in all places: it has {MAX_DEFINITIONS} sets of probes already");
            self.notices.push(notice.into());
            return Ok(Vec::new());
        }
        self.defined += 1;
        let mut files = FxHashMap::default();
        for (binary, _) in &found {
            if let Entry::Vacant(entry) = files.entry(Arc::as_ptr(binary)) {
                entry.insert(binary.file().descriptor_for_uprobe()?);
            }
        }
        let probes = found.iter().map(|(binary, probe)| (&files[&Arc::as_ptr(binary)], *probe));
        let (with_stack, plain): (Vec<_>, Vec<_>) =
            probes.partition(|(_, probe)| probe.purpose.needs_stack());
        let sets = [plain, with_stack].into_iter().filter(|probes| !probes.is_empty());
        sets.map(|probes| self.definitions.define(&probes)).collect()
    }

    /// Reads debug data, which may take seconds. Returns what the user should know and, if nothing
    /// is probed, why.
    pub fn review(&mut self) -> (Vec<Text>, Option<Text>) {
        if let Tracer::Calls(function) = &self.tracer
            && self.programs.drain(..).any(|binary| probe_sites::was_inlined(&binary, &self.finder, function))
        {
            self.is_inlined = true;
            if self.defined > 0 {
                let notice = format!(
                    "debug data shows a function named like {function} inlined in some places; inlined calls are not timed"
                );
                self.notices.push(notice.into());
            }
        }
        let reason = (self.defined == 0).then(|| self.why_nothing_is_probed());
        (mem::take(&mut self.notices), reason)
    }

    fn why_nothing_is_probed(&self) -> Text {
        if let Some(refusal) = &self.refusal {
            refusal.as_str().into()
        } else if self.is_inlined {
            "it was inlined away; time its caller, or build it as never inlined".into()
        } else if let Some(path) = &self.unreadable {
            format!("it is in none of the files that could be read, and {} could not", path.display()).into()
        } else if let Tracer::Calls(_) = self.tracer {
            "no native code has a symbol of that name; it may be inlined, stripped or misspelt".into()
        } else {
            "the target has no native allocator with symbols".into()
        }
    }
}
