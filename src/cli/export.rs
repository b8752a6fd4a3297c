//! `stalltop export`: a file in another tool's format.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::selection::Selection;
use crate::analysis::CallTree;
use crate::formats::{self, Destination, Export, report, shown};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot, or - for standard input
    file: PathBuf,
    /// What to write
    #[arg(long, value_enum)]
    format: Export,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = formats::open(&args.file)?;
    let scope = args.selection.of(&recording)?;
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
