//! `stalltop export`: a file in another tool's format.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::options::scope_of;
use crate::analysis::CallTree;
use crate::formats::{self, Destination, Export, report, shown};
use crate::model::{Series, SeriesId};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    /// Time on a CPU
    Cpu,
    /// Page faults, if they were sampled
    Faults,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot, or - for standard input
    file: PathBuf,
    /// What to write
    #[arg(long, value_enum)]
    format: Export,
    /// What the stacks weigh [default: the event that was recorded with -e, or cpu]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// The same by the name of an event
    #[arg(short, long, value_name = "NAME", conflicts_with = "mode")]
    event: Option<String>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = formats::open(&args.file)?;
    let scope = match args.mode {
        Some(Mode::Cpu) => scope_of(&recording, None)?.showing(SeriesId::PRIMARY),
        Some(Mode::Faults) => scope_of(&recording, Some(Series::PAGE_FAULTS))?,
        None => scope_of(&recording, args.event.as_deref())?,
    };
    if CallTree::of(&scope).total() == 0.0 {
        let message = format!("{} has {}", shown(&args.file), report::sampling(&scope));
        match args.format {
            Export::Folded => super::tell(&message),
            Export::Svg => bail!("{message}; record a busier target to get a flame"),
        }
    }
    match args.output.as_deref().filter(|path| path.as_os_str() != "-") {
        Some(path)
            if path
                .canonicalize()
                .is_ok_and(|path| args.file.canonicalize().is_ok_and(|file| file == path)) =>
        {
            bail!("cannot write {}: it is the snapshot being read; choose another path with -o", shown(path))
        }
        Some(path) => Destination::check(path)?.write(&|out| args.format.write(&scope, out)),
        None => super::print(|out| args.format.write(&scope, out)),
    }
}
