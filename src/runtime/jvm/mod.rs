//! HotSpot. It describes its own structures, so its frames can be read without a table for each version.
//!
//! Where its memory cannot be read, it has to keep frame pointers, and to be asked for a perf map.

mod authorship;
mod code_cache;
mod compiled;
mod counters;
mod heap;
mod jcmd;
mod methods;
mod owners;
mod reader;
mod stream;
mod threads;
mod vm_structs;
mod walker;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::{env, fs};

pub use self::authorship::Authorship;
pub use self::methods::class_name;
use self::reader::{JvmReader, MONITOR_FUNCTIONS, SAFEPOINT_FUNCTIONS, SLEEP_FUNCTIONS, VERSIONS};
use super::launch::{Launcher, parse_version};
use super::map_entry::{COMPILED, NamedCode, STUBS};
use super::{AttachError, CAN_READ_FRAMES, Evidence, Facts, Process, Reader, Runtime, start_options};
use crate::model::Pid;
use crate::process::proc;

/// The same compilers run, and keep a frame pointer as a C compiler does with `-fno-omit-frame-pointer`.
const FRAME_OPTION: &str = "-XX:+PreserveFramePointer";
/// These do not touch the running program. With the listener up, jcmd need not signal the JVM, and the map at
/// exit names the code of a JVM that ends before jcmd has asked. Java 17 is the first to have that map.
const NAME_OPTIONS: &str = "-XX:+StartAttachListener -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";

const FACTS: Facts = Facts {
    language: "Java",
    marker_symbol: "gHotSpotVMStructs",
    wanted_symbols: &[&["gHotSpotVM"], &MONITOR_FUNCTIONS, &SAFEPOINT_FUNCTIONS, &SLEEP_FUNCTIONS],
    interpreter_symbols: &["JavaCalls::call", "jni_invoke_"],
    file_stems: &["java", "libjvm"],
    variables: &["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"],
    map_options: &["+DumpPerfMapAtExit"],
    has_distinct_entries: false,
    request_map: Some(jcmd::write_map),
    socket_prefix: Some(".java_pid"),
    ..Facts::DEFAULT
};

pub struct Jvm;

impl Runtime for Jvm {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
        Ok(Box::new(JvmReader::attach(process)?))
    }

    /// A method reads `long shop.Cart.total(int)`. Any other entry is the interpreter or a stub.
    fn name_code(&self, entry: &str) -> Option<NamedCode> {
        let signature = entry.split_once('(').map(|(head, _)| head).filter(|head| head.contains('.'));
        Some(match signature.and_then(|signature| signature.rsplit_once(' ')) {
            Some((_, method)) => COMPILED.code(method, None),
            None => STUBS.code(entry, None),
        })
    }

    /// A JVM that cannot write its map says so on standard output, so it is asked for one only if it can.
    fn add_options(&self, launcher: &mut Launcher) {
        if launcher.may_change_speed {
            // Which version of Java a wrapper will choose cannot be known.
            let names = if launcher.can_write_map() { NAME_OPTIONS } else { "" };
            let options = format!("-XX:+IgnoreUnrecognizedVMOptions {FRAME_OPTION} {names}");
            launcher.add_to_variable(options.trim_end());
        } else if launcher.is_command && !can_be_read(&launcher.launch.program) {
            launcher.add_arguments(FRAME_OPTION);
            let has_maps = version(&launcher.launch.program) >= Some((17, 0));
            if has_maps && !launcher.user_asks_for_map() && launcher.can_write_map() {
                launcher.add_arguments(NAME_OPTIONS);
                launcher.launch.leftovers.command_map = true;
            }
        }
    }

    fn lacks_options(&self, pid: Pid, evidence: &Evidence) -> bool {
        evidence.cut_stacks * 10 > evidence.samples
            && !start_options(pid).iter().any(|text| text.contains(FRAME_OPTION))
    }

    fn advice(&self) -> String {
        format!("Java stacks are cut; launch the JVM under --jit on, or restart it with {FRAME_OPTION}")
    }
}

/// A JVM that does not say which version it is gets the benefit of the doubt. A sandbox may forbid all reading.
fn can_be_read(program: &OsStr) -> bool {
    let may_read = proc::read_memory(proc::own_pid(), FRAME_OPTION.as_ptr() as u64, &mut [0]).is_ok();
    CAN_READ_FRAMES && may_read && version(program).is_none_or(|(major, _)| major <= *VERSIONS.end())
}

fn find_program(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn version(program: &OsStr) -> Option<(u32, u32)> {
    let home = find_program(program)?.canonicalize().ok()?.parent()?.parent()?.to_owned();
    parse_version(&fs::read_to_string(home.join("release")).ok()?, "JAVA_VERSION=\"")
}
