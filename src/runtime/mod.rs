//! Managed runtimes: how to recognise each, how to read its stacks from its memory, and how to use its perf map where
//! that cannot be done.
//!
//! Each has a folder with one implementation of [`Runtime`], and a place in [`ALL`]. Nothing outside this module
//! knows one runtime from another, except that the importers of a runtime's own profiles give functions the same names.
//!
//! May import `process`, `model` and `sys`.

mod expiring;
mod go;
mod image;
mod interpreter;
mod jvm;
mod launch;
mod leftovers;
mod map_entry;
mod map_requests;
mod memory;
mod node;
mod partial_frame;
mod python;
mod reader;
mod ruby;

use std::fs;
use std::sync::Arc;

use self::image::Symbols;
pub use self::image::{BinaryFile, GoFrame, Image};
pub use self::interpreter::Poller;
pub use self::jvm::{Authorship as JavaAuthorship, class_name as java_class_name};
use self::launch::Launcher;
pub use self::launch::{AddedOptions, Jit, add_options};
pub use self::leftovers::watch_leftovers;
pub use self::map_entry::NamedCode;
pub use self::map_requests::{MapRequests, remove_requested_maps};
pub use self::memory::{Memory, memory_of};
pub use self::node::named_function as javascript_function;
pub use self::reader::{
    AttachError, Code, CompiledCode, GoroutineState, Goroutines, InterpretedFrames, ManagedFrame,
    NativeFrame, Reader, StackWords, Step, ThreadStack, WaitCause,
};
use crate::model::Pid;
use crate::process::proc;

/// The runtimes that can name their code in a perf map. Go needs none.
const ALL: [&dyn Runtime; 4] = [&jvm::Jvm, &node::Node, &python::Python, &ruby::Ruby];

/// A `main` that only calls the runtime's own is at most this long.
const MAX_TRIVIAL_MAIN_BYTES: u64 = 32;
/// Runtimes write their perf maps here, whatever `TMPDIR` says.
const MAP_FOLDER: &str = "/tmp";

pub trait Runtime: Sync {
    fn facts(&self) -> &'static Facts;

    /// Starts reading a process that has loaded this runtime.
    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError>;

    /// The function that an entry of a perf map or a jitdump stands for, if the entry is in this runtime's format.
    fn name_code(&self, entry: &str) -> Option<NamedCode>;

    /// Adds the options that make this runtime name its code, as far as `launcher` allows.
    fn add_options(&self, launcher: &mut Launcher);

    /// Whether a process should be told to restart with other options.
    fn lacks_options(&self, pid: Pid, evidence: &Evidence) -> bool;

    /// What to tell the user if it should.
    fn advice(&self) -> String;
}

/// What a reader has of its process.
pub struct Process {
    pub memory: Arc<dyn Memory>,
    pub image: Image,
    pub poller: Poller,
}

/// What differs between runtimes, and needs no code.
pub struct Facts {
    /// The language, as in "Java methods".
    pub language: &'static str,
    /// A variable that only its binary defines, whatever that is called.
    pub marker_symbol: &'static str,
    /// How the symbols that its reader needs begin.
    wanted_symbols: &'static [&'static [&'static str]],
    /// Its functions are not native code, so that its reader has to find their frames.
    pub has_own_frames: bool,
    /// All of its binary counts as the interpreter, and not only [`Self::interpreter_symbols`].
    is_all_interpreter: bool,
    /// The names of its programs and libraries, without their versions.
    file_stems: &'static [&'static str],
    /// How the symbols of its interpreter loop and its stubs begin.
    interpreter_symbols: &'static [&'static str],
    /// The environment variables through which it takes options. stalltop adds to the first.
    variables: &'static [&'static str],
    /// The options that make it write a perf map.
    map_options: &'static [&'static str],
    /// Its entries can be told from any other's, so they are also read in a program that embeds the runtime.
    has_distinct_entries: bool,
    /// Text in the first entry of a map that stalltop's options have caused. It tells such a map once its process has ended.
    map_marker: Option<&'static str>,
    /// It writes its whole map anew when this is called, and not as it generates code. The error is a reason.
    pub request_map: Option<fn(Pid) -> Result<(), String>>,
    /// Its generated code is trampolines, which may have no frame pointer.
    pub has_trampolines: bool,
    /// The start of the name of a socket that it makes beside its map. Its process id follows.
    socket_prefix: Option<&'static str>,
    /// Gives the process that wrote a file of this name, if the runtime leaves logs in its working directory.
    log_writer: Option<fn(&str) -> Option<Pid>>,
}

impl Facts {
    const DEFAULT: Self = Self {
        language: "",
        marker_symbol: "",
        wanted_symbols: &[],
        has_own_frames: true,
        is_all_interpreter: false,
        file_stems: &[],
        interpreter_symbols: &[],
        variables: &[],
        map_options: &[],
        has_distinct_entries: true,
        map_marker: None,
        request_map: None,
        has_trampolines: false,
        socket_prefix: None,
        log_writer: None,
    };

    /// Whether `words`, of a command line or a variable, have an option that makes the runtime write a map.
    fn asks_for_map(&self, words: &[String]) -> bool {
        let line = words.join(" ");
        self.map_options.iter().any(|option| line.contains(option))
    }
}

/// What the recent samples of one process have shown.
pub struct Evidence {
    pub samples: u64,
    /// The samples whose stacks did not reach their thread's entry point.
    pub cut_stacks: u64,
    /// A perf map or a jitdump has been found.
    pub has_names: bool,
    /// The process is alive, and has not been examined before.
    pub is_first_check: bool,
}

impl Evidence {
    /// A process that has no map by now will not get one.
    fn is_map_missing(&self) -> bool {
        self.is_first_check && !self.has_names
    }
}

/// Whether the frames of runtimes can be read on this architecture.
const CAN_READ_FRAMES: bool = cfg!(target_arch = "x86_64");

/// Starts reading a process that has loaded `runtime`.
pub fn attach(runtime: &dyn Runtime, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
    if runtime.facts().has_own_frames && !CAN_READ_FRAMES {
        return Err(AttachError::Unsupported(format!(
            "{} on {}",
            runtime.facts().language,
            std::env::consts::ARCH
        )));
    }
    runtime.attach(process)
}

/// A program or library that holds a runtime.
pub struct RuntimeBinary {
    pub runtime: &'static dyn Runtime,
    pub symbols: Arc<Symbols>,
    /// The binary is a program whose `main` only calls the runtime's.
    has_no_other_code: bool,
}

impl RuntimeBinary {
    /// Whether all of its code is the interpreter's. A program that embeds the runtime has code of its own.
    pub fn is_all_interpreter(&self, file_name: &str) -> bool {
        let is_named_so = detect(file_name).is_some();
        self.runtime.facts().is_all_interpreter && (is_named_so || self.has_no_other_code)
    }
}

/// The runtime that `file` holds, by its symbols.
pub fn recognise(file: &dyn BinaryFile) -> Option<RuntimeBinary> {
    if let Some(section) = file.section(go::SECTION) {
        let symbols = Symbols::from([(go::SECTION.into(), section)]);
        return Some(RuntimeBinary { runtime: &go::Go, symbols: symbols.into(), has_no_other_code: false });
    }
    if !file.mentions(&ALL.map(|runtime| runtime.facts().marker_symbol)) {
        return None;
    }
    let mut symbols = Symbols::new();
    let mut has_no_other_code = false;
    let prefixes = Vec::from_iter(ALL.iter().flat_map(|runtime| runtime.facts().wanted_symbols.concat()));
    file.each_symbol(&mut |name, range| {
        has_no_other_code |= name == b"main" && range.end - range.start <= MAX_TRIVIAL_MAIN_BYTES;
        if prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())) {
            symbols.insert(String::from_utf8_lossy(name).into(), range);
        }
    });
    let runtime = ALL.into_iter().find(|runtime| symbols.contains_key(runtime.facts().marker_symbol))?;
    Some(RuntimeBinary { runtime, symbols: symbols.into(), has_no_other_code })
}

/// The runtime that a program or a library belongs to, by a name such as `python3.12` or `libjvm.so`.
pub fn detect(file_name: &str) -> Option<&'static dyn Runtime> {
    let stem = file_name.split(|c: char| !c.is_ascii_alphabetic()).next()?;
    let version = file_name[stem.len()..].split(".so").next()?;
    if !version.chars().all(|c| c.is_ascii_digit() || ".-t".contains(c)) {
        return None;
    }
    ALL.into_iter().find(|runtime| runtime.facts().file_stems.contains(&stem))
}

/// The function that an entry of a perf map or a jitdump stands for. `runtime` is that of its process, if known.
pub fn name_code(runtime: Option<&dyn Runtime>, entry: &str) -> NamedCode {
    let others = ALL.into_iter().filter(|other| other.facts().has_distinct_entries);
    let named = runtime.into_iter().chain(others).find_map(|runtime| runtime.name_code(entry));
    named.unwrap_or_else(|| map_entry::COMPILED.code(entry, None))
}

/// Whether a native function is the core of an interpreter, or one of a runtime's stubs.
pub fn is_interpreter(symbol: &str) -> bool {
    let mut prefixes = ALL.iter().flat_map(|runtime| runtime.facts().interpreter_symbols);
    prefixes.any(|prefix| symbol.starts_with(prefix))
}

/// Whether a notice is the [`Runtime::advice`] of some runtime.
pub fn is_advice(notice: &str) -> bool {
    ALL.iter().any(|runtime| runtime.advice() == notice)
}

/// For a runtime whose options also change how it runs its program.
fn advice_with_side_effect(lack: &str, runtime: &str, options: &str) -> String {
    format!("{lack}; launch {runtime} under --jit on, or restart it with {options}; either changes its speed")
}

fn map_path(pid: Pid) -> String {
    format!("{MAP_FOLDER}/perf-{pid}.map")
}

/// The command line and the environment that `pid` was started with, each as one text.
fn start_options(pid: Pid) -> [String; 2] {
    let tid = proc::living_thread(pid);
    ["cmdline", "environ"].map(|file| {
        let bytes = fs::read(format!("/proc/{tid}/{file}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_known_by_its_whole_name() {
        let language = |file| detect(file).map(|runtime| runtime.facts().language);
        let files =
            ["python3.13t", "libpython3.12.so.1.0", "libjvm.so", "nodejs", "libruby-3.1.so.3.1", "ruby3.3"];
        assert_eq!(files.map(language), ["Python", "Python", "Java", "JavaScript", "Ruby", "Ruby"].map(Some));
        let others = ["javac", "node_exporter", "python3-config", "libjava.so", "ruby-lsp", ""];
        assert_eq!(others.map(language), [None; 6]);
    }

    #[test]
    fn each_runtime_gives_a_plain_name_a_tier_and_a_line() {
        for (program, entry, expected) in [
            ("node", "JS:*handle /my app/a.js:12:3", "handle|JIT optimised|a.js:12"),
            ("node", "JS:~get size node:internal/x:7:1", "get size|interpreted|x:7"),
            ("deno", "JS:^ /srv/a.js:1:1", "(anonymous a.js:1)|JIT baseline|a.js:1"),
            ("node", "BytecodeHandler:Add", "BytecodeHandler:Add|stubs|"),
            ("uwsgi", "py::Cart.total:/srv/cart.py", "Cart.total (cart.py)|interpreted|"),
            ("ruby", "[JIT] total@/srv/cart.rb:12", "total|JIT|cart.rb:12"),
            ("java", "long shop.Cart.total(java.lang.String)", "shop.Cart.total|JIT|"),
            ("java", "StubRoutines (1)", "StubRoutines (1)|stubs|"),
            ("shop", "my::own(code)", "my::own(code)|JIT|"),
        ] {
            let (function, line) = name_code(detect(program), entry);
            let line = line.map(|line| line.to_string()).unwrap_or_default();
            assert_eq!(format!("{}|{}|{line}", function.name, function.module), expected);
        }
    }
}
