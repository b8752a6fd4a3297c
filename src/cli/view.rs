//! `stalltop view`: the screen on a file.

use std::path::PathBuf;

use anyhow::Result;

use crate::tui::{self, Screen, ScreenOptions};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot or another profile, or - for standard input
    file: PathBuf,
    /// A second one, to compare with the first as the baseline
    #[arg(value_name = "FILE2")]
    second: Option<PathBuf>,
    #[command(flatten)]
    screen: ScreenOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let open = |path: &PathBuf| super::open(path).map(|recording| (path.clone(), recording));
    let first = open(&args.file)?;
    let (shown, baseline) = match &args.second {
        Some(second) => (open(second)?, Some(first)),
        None => (first, None),
    };
    tui::view(Screen::open(&args.screen)?, shown, baseline).map(super::live::farewell)
}
