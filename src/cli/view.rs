//! `stalltop view`: the screen on a file, or a list of the snapshots in a folder.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

use super::input::open_recording;
use super::output::{print_result, report_outcome};
use crate::formats::{report, shown, snapshot};
use crate::sys;
use crate::tui::{self, Screen, ScreenOptions};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A snapshot or another profile, a folder of snapshots, or - for standard input
    file: PathBuf,
    /// A second file, to compare with the first, which is the baseline
    #[arg(value_name = "FILE2")]
    second: Option<PathBuf>,
    #[command(flatten)]
    screen: ScreenOptions,
}

/// Without a terminal, the list is printed.
fn list(folder: &Path, screen: &ScreenOptions) -> Result<()> {
    let snapshots = snapshot::list_folder(folder).map_err(|error| {
        anyhow!("cannot list {}: {}; check its permissions", shown(folder), sys::describe(&error))
    })?;
    if snapshots.is_empty() {
        bail!("{} has no snapshot; stalltop watch saves one at each trigger, and at SIGUSR1", shown(folder));
    }
    if !io::stdout().is_terminal() {
        return print_result(|out| report::write_listing(&snapshots, out));
    }
    report_outcome(&tui::browse_folder(Screen::open(screen)?, folder, snapshots)?);
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    if args.second.is_none() && args.file.is_dir() {
        return list(&args.file, &args.screen);
    }
    let open = |path: &PathBuf| open_recording(path).map(|recording| (path.clone(), recording));
    let first = open(&args.file)?;
    let (shown, baseline) = match &args.second {
        Some(second) => (open(second)?, Some(first)),
        None => (first, None),
    };
    report_outcome(&tui::view(Screen::open(&args.screen)?, shown, baseline)?);
    Ok(())
}
