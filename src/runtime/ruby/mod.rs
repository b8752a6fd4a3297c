//! CRuby. Where its memory cannot be read, YJIT in 3.3 and later can write a perf map of the methods that it compiles.

mod fields;
mod interpreter;
mod iseq;
mod layout;
mod objects;
mod offsets;
mod reader;

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use self::reader::RubyReader;
use super::launch::{Launcher, parse_version};
use super::map_entry::{COMPILED, NamedCode, source_line};
use super::{
    AttachError, Evidence, Facts, MAP_FOLDER, Process, Reader, Runtime, advice_with_side_effect,
    start_options,
};
use crate::model::Pid;
use crate::process::{Launch, confine};

const NAME_OPTION: &str = "--yjit-perf";
const SCRIPT: &str = include_str!("yjit_perf.rb");

const FACTS: Facts = Facts {
    language: "Ruby",
    marker_symbol: "ruby_api_version",
    wanted_symbols: &[&["ruby_api_version", "ruby_version", "vm_exec_core"]],
    is_all_interpreter: true,
    file_stems: &["ruby", "libruby"],
    interpreter_symbols: &["vm_exec_core"],
    variables: &["RUBYOPT"],
    map_options: &[NAME_OPTION],
    map_marker: Some("written for stalltop"),
    ..Facts::DEFAULT
};

pub struct Ruby;

impl Runtime for Ruby {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
        Ok(Box::new(RubyReader::attach(process)?))
    }

    /// Parses `[JIT] total@/srv/cart.rb:12`.
    fn name_code(&self, entry: &str) -> Option<NamedCode> {
        let method = entry.strip_prefix("[JIT] ")?;
        let (name, source) = method.split_once('@').unwrap_or((method, ""));
        Some(COMPILED.code(name, source_line(source)))
    }

    /// A Ruby that was given the option by its user is left alone, and prints its map's path as it would anyway.
    fn add_options(&self, launcher: &mut Launcher) {
        if !launcher.may_change_speed || !launcher.can_write_map() || launcher.user_asks_for_map() {
            return;
        }
        let program = if launcher.is_command { launcher.launch.program.as_os_str() } else { "ruby".as_ref() };
        if !can_write_perf_maps(program, launcher.launch) {
            return;
        }
        match write_script() {
            Ok(script) => {
                launcher.add_to_variable(&format!("{NAME_OPTION} --yjit-disable -r{}", script.display()));
                launcher.launch.leftovers.script = Some(script.into());
            }
            Err(error) => log::warn!("Ruby gets no options: cannot write a script in {MAP_FOLDER}: {error}"),
        }
    }

    fn lacks_options(&self, pid: Pid, evidence: &Evidence) -> bool {
        evidence.is_map_missing() && !FACTS.asks_for_map(&start_options(pid))
    }

    fn advice(&self) -> String {
        advice_with_side_effect("Ruby methods are not shown", "Ruby 3.3 or later", NAME_OPTION)
    }
}

/// An older Ruby refuses to start with the option, so it is asked for its version first.
fn can_write_perf_maps(program: &OsStr, launch: &Launch) -> bool {
    let mut command = Command::new(program);
    confine(&mut command, launch.identity().as_ref());
    let Ok(output) = command.args(["--yjit", "--version"]).output() else { return false };
    let answer = String::from_utf8_lossy(&output.stdout);
    answer.contains("+YJIT") && parse_version(&answer, "ruby ") >= Some((3, 3))
}

/// Writes [`SCRIPT`] where any user can read it, under a path that has no spaces.
fn write_script() -> io::Result<PathBuf> {
    let mut file = tempfile::Builder::new().prefix("stalltop-").suffix(".rb").tempfile_in(MAP_FOLDER)?;
    file.write_all(SCRIPT.as_bytes())?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    let (_, path) = file.keep()?;
    Ok(path)
}
