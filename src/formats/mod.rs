//! Recordings as files and text: snapshots, reports and exports, a file for each format.
//!
//! May import `analysis`, `model` and `sys`.

mod destination;
mod folded;
pub mod json;
pub mod report;
pub mod snapshot;
mod svg;

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, anyhow};

pub use self::destination::Destination;
use crate::analysis::Scope;
use crate::model::{Recording, Text};
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Export {
    /// One line for each stack, for flame graph scripts
    Folded,
    /// An interactive flame graph for a browser
    Svg,
}

impl Export {
    pub fn write(self, scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Folded => folded::write(scope, out),
            Self::Svg => svg::write(scope, out),
        }
    }
}

/// A path as it may be printed.
pub fn shown(path: &Path) -> Text {
    Text::from_bytes(path.as_os_str().as_encoded_bytes())
}

/// Reads a recording from a file, or from standard input for `-`.
pub fn open(path: &Path) -> Result<Recording> {
    let fail = |why: String| anyhow!("cannot read {}: {why}", shown(path));
    let mut input: Box<dyn Read> = match path.as_os_str() == "-" {
        true => Box::new(io::stdin().lock()),
        false => Box::new(io::BufReader::new(
            std::fs::File::open(path)
                .map_err(|error| fail(format!("{}; check the path", sys::describe(&error))))?,
        )),
    };
    snapshot::read(&mut input).map_err(|error| fail(error.to_string()))
}
