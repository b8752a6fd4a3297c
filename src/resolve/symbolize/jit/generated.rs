//! Names one process's generated code from its perf map or jitdump, whenever that appears.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use super::code_map::{self, CodeMap};
use super::file::JitFile;
use crate::model::{EventWriter, Function, Location, Nanos, Origin, Pid, SourceLine, Text, Unnamed};
use crate::process::{Opener, TargetFile, proc};
use crate::resolve::log_once::log_once;
use crate::runtime::{self, Runtime};
use crate::sys::clock;

const MAX_REMEMBERED_FRAMES: usize = 100_000;
/// How often a map that does not exist is looked for.
const SEARCH_PERIOD: Nanos = Nanos::millis(200);
/// The generation of frames whose code cannot be told.
const AMBIGUOUS: u32 = 0;

/// The process that the code is in.
#[derive(Clone, Copy)]
pub struct CodeOwner<'a> {
    pub pid: Pid,
    /// The opener to use once the process has ended.
    pub opener: Option<&'a Arc<Opener>>,
    pub runtime: Option<&'static dyn Runtime>,
    /// The runtime's functions are read from the process's memory.
    pub is_read: bool,
}

impl CodeOwner<'_> {
    fn name(&self, entry: &str) -> (Function, Option<SourceLine>) {
        let (mut function, line) = runtime::name_code(self.runtime, entry);
        // A trampoline would show a second time the function that has been read from memory.
        if self.is_read && function.origin == Origin::Interpreted {
            function.name = "trampoline".into();
            function.origin = Origin::Interpreter;
        }
        (function, line)
    }

    /// The process writes its whole map anew each time that it is asked to.
    fn rewrites_map(&self) -> bool {
        self.runtime.is_some_and(|runtime| runtime.facts().request_map.is_some())
    }
}

#[derive(Default)]
pub struct GeneratedCode {
    /// A child shares this with its parent until either adds to it. Most children exec at once.
    code_map: Arc<CodeMap>,
    /// A jitdump if there is one, since it has times; otherwise the perf map.
    file: Option<JitFile>,
    /// The process's id in its own pid namespace, which is in the map's name, and the time at which it started.
    identity: Option<(Pid, SystemTime)>,
    read_at: Nanos,
    searched_at: Nanos,
    /// The frames that the map may yet name.
    unnamed: Vec<Location>,
    /// The generation that new frames without a name get.
    unnamed_generation: Option<u32>,
    /// The frames since a map was last written anew, with their names. The next one may contradict those.
    unconfirmed: Vec<(Location, Text)>,
    /// A frame had no name since this was last asked.
    pub wants_names: bool,
}

fn address(location: Location) -> u64 {
    location.address().unwrap_or_default()
}

fn leave_unnamed(out: &mut EventWriter, location: Location, why: Unnamed) {
    if let Location::Jit { module, .. } = location {
        let function = Function::unnamed(out.module(module), None, why);
        out.name(location, [(function, None)]);
    }
}

impl GeneratedCode {
    /// A child has its parent's code, and writes a map of its own for what it adds.
    pub fn forked(&self) -> Self {
        Self { code_map: self.code_map.clone(), ..Self::default() }
    }

    pub fn follow_dump(&mut self, file: TargetFile) {
        self.file = Some(JitFile::new(file));
    }

    /// The bounds of the newest code at `address`.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        self.code_map.current(address).map(|code| code.range.clone())
    }

    pub fn has_names(&self) -> bool {
        self.file.is_some() || !self.code_map.is_empty()
    }

    /// Reads the map if it may have gained the code of a sample at `time`.
    pub fn catch_up_to(&mut self, out: &mut EventWriter, owner: CodeOwner, time: Nanos) {
        if time > self.read_at {
            self.catch_up(out, owner, false);
        }
    }

    /// Gives `location` the generation of the code that was there at `time`.
    pub fn locate(&mut self, location: Location, time: Nanos) -> Location {
        let Location::Jit { module, address, .. } = location else { return location };
        let found = self.code_map.find(address, time);
        self.wants_names |= found.is_err();
        let generation = match found {
            Ok(code) => code.generation,
            Err(Unnamed::Reused) => AMBIGUOUS,
            Err(_) => *self.unnamed_generation.get_or_insert_with(code_map::generation),
        };
        Location::Jit { module, address, generation }
    }

    pub fn name_new_frame(
        &mut self,
        out: &mut EventWriter,
        owner: CodeOwner,
        location: Location,
        time: Nanos,
    ) {
        match self.code_map.find(address(location), time) {
            Ok(code) => {
                out.name(location, [owner.name(&code.name)]);
                if owner.rewrites_map() && self.unconfirmed.len() < MAX_REMEMBERED_FRAMES {
                    self.unconfirmed.push((location, code.name.clone()));
                }
            }
            Err(why) => {
                leave_unnamed(out, location, why);
                if why == Unnamed::NotInJitMap && self.unnamed.len() < MAX_REMEMBERED_FRAMES {
                    self.unnamed.push(location);
                }
            }
        }
    }

    /// Reads what the map has gained, if any frame is waiting for that.
    pub fn refresh(&mut self, out: &mut EventWriter, owner: CodeOwner) {
        if !self.unnamed.is_empty() || !self.unconfirmed.is_empty() {
            self.catch_up(out, owner, true);
        }
    }

    fn find_perf_map(&mut self, owner: CodeOwner) -> Option<TargetFile> {
        let pid = owner.pid;
        self.identity = self.identity.or_else(|| proc::namespace_pid_and_start(pid));
        let Some((own_id, started)) = self.identity else {
            log_once!(Warn, "process {pid} ended before its perf map could be looked for");
            return None;
        };
        // The process may have changed its user or its root since it started.
        let current = Opener::of(pid).ok();
        let opener = current.as_ref().or(owner.opener.map(Arc::as_ref))?;
        let path = format!("/tmp/perf-{own_id}.map");
        match opener.open_if_owned(path.as_ref()).and_then(|file| Ok((file.metadata()?, file))) {
            // Maps are never cleaned up, and process ids are reused.
            Ok((metadata, _)) if metadata.modified < started => {
                log_once!(Warn, "the perf map {path} is stale: it was written before process {pid} started");
            }
            Ok((_, file)) => {
                log::info!("the perf map {path} names the generated code of process {pid}");
                return Some(file);
            }
            Err(error) => log_once!(Warn, "cannot open the perf map {path} of process {pid}: {error}"),
        }
        None
    }

    fn catch_up(&mut self, out: &mut EventWriter, owner: CodeOwner, always_search: bool) {
        let now = || Nanos::from(clock::monotonic());
        let previous = std::mem::replace(&mut self.read_at, now());
        if self.file.is_none() && (always_search || self.read_at - self.searched_at > SEARCH_PERIOD) {
            self.file = self.find_perf_map(owner).map(JitFile::new);
            self.searched_at = self.read_at;
        }
        let Some(file) = &mut self.file else { return };
        let restarted = file.restarts(owner.rewrites_map());
        let loads = file.read();
        if restarted {
            self.code_map = Arc::default();
        } else if loads.is_empty() {
            return;
        }
        Arc::make_mut(&mut self.code_map).add(loads, previous..now());
        if restarted {
            for (location, name) in std::mem::take(&mut self.unconfirmed) {
                if self.code_map.current(address(location)).is_some_and(|code| code.name != name) {
                    leave_unnamed(out, location, Unnamed::Reused);
                }
            }
        }
        self.unnamed.retain(|&location| {
            match self.code_map.find(address(location), Nanos::ZERO) {
                Ok(code) => out.name(location, [owner.name(&code.name)]),
                Err(Unnamed::Reused) => leave_unnamed(out, location, Unnamed::Reused),
                Err(_) => return true,
            }
            // The frame now has a name, which a later sample with none must not share.
            self.unnamed_generation = None;
            false
        });
    }
}
