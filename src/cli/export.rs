//! `stalltop export`: converts a file to another tool's format.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::input::open_recording;
use super::output::{check_destination, print_message, print_result};
use super::selection::Selection;
use crate::formats::{Export, report, shown};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot or another profile, or - for standard input
    file: PathBuf,
    /// The format to write
    #[arg(long, value_enum)]
    format: Export,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For hgrm and hlog, the histogram to write, by its name in the report [default: the first]
    #[arg(long, value_name = "NAME")]
    histogram: Option<String>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = open_recording(&args.file)?;
    let scope = args.selection.of(&recording)?;
    let write = args
        .format
        .of(&scope, args.histogram.as_deref())
        .with_context(|| format!("cannot export {}", shown(&args.file)))?;
    if scope.total() == 0.0 && !args.format.is_histogram() {
        print_message(&format!("{} has {}", shown(&args.file), report::sampling(&scope)));
    }
    for notice in [scope.range_notice(), scope.bursts_notice()].into_iter().flatten() {
        print_message(&notice);
    }
    match check_destination(args.output.as_deref().unwrap_or("-".as_ref()), &[&args.file])? {
        Some(destination) => destination.write(&write),
        None if args.format == Export::Pprof && io::stdout().is_terminal() => {
            bail!("pprof's format is not text; give -o a file")
        }
        None => print_result(write),
    }
}
