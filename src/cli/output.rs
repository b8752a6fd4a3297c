//! Where the subcommands write: results go to standard output or a file, and messages to standard error.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::formats::{Destination, shown};
use crate::model::Text;
use crate::sys;
use crate::tui::Outcome;

/// The exit status when `--fail-on-regression` finds one.
const REGRESSION: u8 = 1;

/// Prints one line on standard error. That may be closed, which is not an error.
pub fn print_message(message: &str) {
    let _ = writeln!(io::stderr(), "stalltop: {}", Text::new(message));
}

/// Prints a result on standard output. A reader that stops early, as `head` does, is not an error.
pub fn print_result(content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match content(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write to standard output: {}; redirect it elsewhere", sys::describe(&error))
        }
        _ => Ok(()),
    }
}

/// Checks that a result can be written to `path`, which may not be one of the `inputs`. Returns `None` for `-`,
/// which stands for standard output.
pub fn check_destination(path: &Path, inputs: &[&Path]) -> Result<Option<Destination>> {
    let is_input =
        |path: PathBuf| inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == path));
    if path.canonicalize().is_ok_and(is_input) {
        bail!("cannot write {}: it is the file being read; choose another path with -o", shown(path));
    }
    if path.as_os_str() == "-" { Ok(None) } else { Destination::check(path).map(Some) }
}

/// Prints each regression, and returns the exit status for them.
pub fn report_regressions(regressions: &[String]) -> ExitCode {
    for regression in regressions {
        print_message(regression);
    }
    if regressions.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(REGRESSION) }
}

/// Says what has come of the screen, whose own messages are gone once it has closed.
pub fn report_outcome(outcome: &Outcome) {
    for path in &outcome.saved {
        print_message(&format!("saved {}", shown(path)));
    }
    for line in &outcome.pushes {
        print_message(line);
    }
}
