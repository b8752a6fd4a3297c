//! CPython. Where its memory cannot be read, 3.12 and later can call each function through a trampoline, which their
//! perf map names.

mod code;
mod fields;
mod frames;
mod interpreter;
mod layout;
mod lines;
mod objects;
mod offsets;
mod reader;

use self::interpreter::LOOP_FUNCTIONS;
use self::reader::PythonReader;
use super::launch::Launcher;
use super::map_entry::{INTERPRETED, NamedCode, base_name};
use super::{AttachError, Evidence, Facts, Process, Reader, Runtime, advice_with_side_effect};
use crate::model::Pid;

const VARIABLE: &str = "PYTHONPERFSUPPORT";

const FACTS: Facts = Facts {
    language: "Python",
    marker_symbol: "_PyRuntime",
    wanted_symbols: &[
        &[
            "_PyRuntime",
            "Py_Version",
            "PyCode_Type",
            "PyUnicode_Type",
            "PyBytes_Type",
            "PyAIter_Check",
            "PyFrame_GetBack",
        ],
        &LOOP_FUNCTIONS,
    ],
    is_all_interpreter: true,
    file_stems: &["python", "libpython"],
    interpreter_symbols: &["_PyEval_EvalFrame", "_TAIL_CALL_"],
    variables: &[VARIABLE],
    map_options: &["-X perf", "-Xperf"],
    map_marker: Some(" py::"),
    has_trampolines: true,
    ..Facts::DEFAULT
};

pub struct Python;

impl Runtime for Python {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn attach(&self, process: &Process) -> Result<Box<dyn Reader>, AttachError> {
        Ok(Box::new(PythonReader::attach(process)?))
    }

    /// Parses `py::Cart.total:/srv/cart.py`, a trampoline that only marks which function is interpreted.
    fn name_code(&self, entry: &str) -> Option<NamedCode> {
        let function = entry.strip_prefix("py:")?.trim_start_matches(':');
        let (name, file) = function.split_once(':').unwrap_or((function, ""));
        Some(INTERPRETED.code(&format!("{name} ({})", base_name(file)), None))
    }

    fn add_options(&self, launcher: &mut Launcher) {
        if launcher.may_change_speed && launcher.can_write_map() && launcher.variable(VARIABLE).is_none() {
            launcher.add_to_variable("1");
        }
    }

    /// Its options do not tell: an older Python ignores them, and a newer one writes its map at once.
    fn lacks_options(&self, _: Pid, evidence: &Evidence) -> bool {
        evidence.is_map_missing()
    }

    fn advice(&self) -> String {
        advice_with_side_effect("Python functions are not shown", "Python 3.12 or later", "-X perf")
    }
}
