//! `stalltop [TARGET]`: the live screen.

use anyhow::Result;

use super::arguments::under_sudo;
use super::options::{
    RecordingLoadOptions, SamplingOptions, TargetOptions, all_target, cgroup_target, set_up,
};
use super::output::report_outcome;
use super::push::PushOptions;
use crate::process::cgroup::Cgroup;
use crate::process::{Selector, check_attachable};
use crate::session::{Settings, Setup, Target};
use crate::tui::{self, Choice, Screen, ScreenOptions};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: RecordingLoadOptions,
    #[command(flatten)]
    push: PushOptions,
    #[command(flatten)]
    screen: ScreenOptions,
}

pub fn run(args: Args) -> Result<()> {
    let mut settings = args.sampling.settings(args.load.plan()?);
    settings.push = args.push.settings()?;
    if args.target.is_given() {
        let target = args.target.resolve(true, &mut settings)?;
        return show(target, settings, &args.screen);
    }
    let screen = Screen::open(&args.screen)?;
    report_outcome(&tui::browse_machine(screen, |choice| prepare(choice, settings.clone()))?);
    Ok(())
}

/// Finds what the user has chosen in the machine view.
fn prepare(choice: Choice, mut settings: Settings) -> Result<Setup> {
    let target = match choice {
        Choice::Process(pid) => {
            settings.sudo = under_sudo(&["-p".into(), pid.to_string()]);
            Target::Attach(vec![check_attachable(pid)?])
        }
        Choice::Cgroup(path) => {
            settings.sudo = under_sudo(&["--cgroup".into(), path.to_string()]);
            cgroup_target(Selector::Cgroup(Cgroup::at((*path).as_ref())?))?
        }
        Choice::All => {
            settings.sudo = under_sudo(&["--all".into()]);
            all_target(&mut settings)?
        }
    };
    Setup::new(target, settings)
}

/// Runs the warm-up, if there is one, and then shows the live screen.
pub fn show(target: Target, settings: Settings, screen: &ScreenOptions) -> Result<()> {
    let setup = set_up(target, settings)?;
    report_outcome(&tui::live(Screen::open(screen)?, setup)?);
    Ok(())
}
