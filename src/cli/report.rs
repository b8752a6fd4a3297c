//! `stalltop report`: a summary of a file.

use std::path::PathBuf;

use anyhow::Result;

use crate::formats::{self, json, report};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot, or - for standard input
    file: PathBuf,
    /// Print JSON, with every thread and function
    #[arg(long)]
    json: bool,
    /// The event to report on, in a file that has several
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = formats::open(&args.file)?;
    let scope = super::options::scope_of(&recording, args.event.as_deref())?;
    super::print(|out| if args.json { json::write(&scope, out) } else { report::write(&scope, out) })
}
