//! Node, and the other programs that embed V8 with its constants for debuggers.

mod code;
mod functions;
mod heap;
mod layout;
mod positions;
mod reader;

pub use self::functions::named_function;
use self::layout::VERSION_SYMBOL;
use self::reader::V8Reader;
use super::launch::Launcher;
use super::map_entry::{COMPILED, CodeKind, INTERPRETED, NamedCode, STUBS, base_name, source_line};
use super::{AttachError, Evidence, Facts, Process, Reader, Runtime, advice_with_side_effect, start_options};
use crate::model::{Origin, Pid};

/// Plain `--perf-basic-prof` would also make Node 20 and earlier open a log in the working directory.
const NAME_OPTIONS: &str = "--perf-basic-prof-only-functions --interpreted-frames-native-stack";
/// Node 24 always opens that log, and if it cannot, prints it on standard output. These options send it to a
/// temporary file that has no name, but `NODE_OPTIONS` does not take them.
const NO_LOG_OPTIONS: &str = "--logfile=+ --no-logfile-per-isolate";

const FACTS: Facts = Facts {
    language: "JavaScript",
    marker_symbol: "v8dbg_SmiTag",
    wanted_symbols: &[&["v8dbg_", VERSION_SYMBOL]],
    file_stems: &["node", "nodejs", "libnode"],
    interpreter_symbols: &[
        "Builtins_",
        "v8::internal::Execution::",
        "v8::internal::(anonymous namespace)::Invoke",
    ],
    variables: &["NODE_OPTIONS"],
    map_options: &["--perf-basic-prof", "--perf_basic_prof"],
    log_writer: Some(log_writer),
    ..Facts::DEFAULT
};

pub struct Node;

impl Runtime for Node {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
        Ok(Box::new(V8Reader::attach(process)?))
    }

    fn name_code(&self, entry: &str) -> Option<NamedCode> {
        match entry.split_once(':')? {
            ("JS" | "LazyCompile" | "Function" | "InterpretedFunction" | "Script" | "Eval", function) => {
                Some(name_function(function))
            }
            ("Builtin" | "BytecodeHandler" | "Stub" | "Handler", _) => Some(STUBS.code(entry, None)),
            _ => None,
        }
    }

    fn add_options(&self, launcher: &mut Launcher) {
        if !launcher.may_change_speed || !launcher.can_write_map() {
            return;
        }
        if launcher.can_write(launcher.launch.folder.as_deref().unwrap_or(".".as_ref())) {
            launcher.add_to_variable(NAME_OPTIONS);
        } else if launcher.is_command {
            launcher.launch.leftovers.command_map = !launcher.user_asks_for_map();
            launcher.add_arguments(&format!("{NAME_OPTIONS} {NO_LOG_OPTIONS}"));
        }
    }

    fn lacks_options(&self, pid: Pid, evidence: &Evidence) -> bool {
        if !evidence.is_map_missing() {
            return false;
        }
        let options = start_options(pid);
        let writes_jitdump = options.iter().any(|text| text.contains("--perf-prof"));
        !writes_jitdump && !FACTS.asks_for_map(&options)
    }

    fn advice(&self) -> String {
        let options = "--perf-basic-prof --interpreted-frames-native-stack";
        advice_with_side_effect("JavaScript frames have no names", "node", options)
    }
}

/// Parses `*handle /srv/app.js:12:3`, where the first sign is the tier.
fn name_function(entry: &str) -> NamedCode {
    let compiled = |name| CodeKind { name, origin: Origin::Jit };
    let tier = match entry.chars().next() {
        Some('~') => INTERPRETED,
        Some('^') => compiled("JIT baseline"),
        Some('+') => compiled("JIT mid-tier"),
        Some('*') => compiled("JIT optimised"),
        _ => COMPILED,
    };
    let entry = entry.trim_start_matches(['~', '^', '+', '*', '\'']);
    // Both a name and a path may hold spaces.
    let (name, source) = match entry.find(" /").or(entry.rfind(' ')) {
        Some(space) => (&entry[..space], &entry[space + 1..]),
        None => (entry, ""),
    };
    let line = source_line(source);
    if !name.is_empty() {
        return tier.code(name, line);
    }
    let place = line.as_ref().map_or(base_name(source).into(), ToString::to_string);
    tier.code(&format!("(anonymous {place})"), line)
}

/// The process that wrote a log such as `isolate-0x5568fe381000-13411-v8.log`.
fn log_writer(file_name: &str) -> Option<Pid> {
    let (_, pid) = file_name.strip_prefix("isolate-")?.strip_suffix("-v8.log")?.rsplit_once('-')?;
    pid.parse().ok().map(Pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_traced_to_its_process_only_by_its_whole_name() {
        assert_eq!(log_writer("isolate-0x5568fe381000-7-v8.log"), Some(Pid(7)));
        assert_eq!(log_writer("isolate-0x5568fe381000-v8.log"), None);
    }
}
