//! Turns arguments into validated settings and runs a subcommand, each in a file of its own.
//!
//! May import every other module.

mod arguments;
mod bench;
mod demo;
mod diff;
mod doctor;
mod export;
mod headless;
mod input;
mod interruption;
mod live;
mod load;
mod log;
mod manual;
mod mock;
mod options;
mod output;
mod push;
mod record;
mod report;
mod selection;
mod view;
mod watch;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use itertools::Itertools;

use self::output::{print_message, print_result};
use crate::bench::ProcessFailure;

/// The exit status for an error of stalltop's own, as opposed to the failure of a launched command.
const FAILURE: u8 = 2;

/// The variables that belong to no option. clap lists the others beside their options.
const ENVIRONMENT_HELP: &str = "\
Environment:
  STALLTOP_LOG=FILE  Append a line to FILE for each decision, and for each error that is not shown";

/// A live profiler for Linux: threads, stalls, latency and a flame graph in the terminal.
///
/// With no target, shows the whole machine and its processes, to pick one from.
#[derive(Parser)]
#[command(name = "stalltop", version, args_conflicts_with_subcommands = true, max_term_width = 100)]
#[command(after_help = ENVIRONMENT_HELP)]
struct Cli {
    #[command(subcommand)]
    subcommand: Option<Action>,
    #[command(flatten)]
    live: live::Args,
}

#[derive(Subcommand)]
enum Action {
    /// Show the live screen on a built-in server under built-in load
    Demo(demo::Args),
    /// Record to a snapshot, with no screen
    Record(record::Args),
    /// Record without end, and save a snapshot around each spike or other trigger
    Watch(watch::Args),
    /// Show the screen on a snapshot or another profile, compare two, or list a folder of snapshots
    View(view::Args),
    /// Summarise a snapshot or another profile
    Report(report::Args),
    /// Convert a snapshot or another profile for other tools
    Export(export::Args),
    /// Compare two snapshots or other profiles
    Diff(diff::Args),
    /// Send HTTP or gRPC load, and report throughput and latency
    Load(load::Args),
    /// Serve a fixed response after a fixed delay, as a backend for benchmarks
    Mock(mock::Args),
    /// Compare commands, or the variants of a scenario, over repeated runs
    Bench(bench::Args),
    /// Show what profiling this machine allows, and how to enable the rest
    Doctor(doctor::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, for man -l
    Man,
    /// Run the server that `demo` launches, which accepts connections on its standard input
    #[command(hide = true, name = demo::SERVER_SUBCOMMAND)]
    DemoServer,
}

fn command() -> clap::Command {
    arguments::with_keep_option(Cli::command())
}

fn parse_arguments() -> Result<Cli, clap::Error> {
    let matches = without_empty_variables(command()).try_get_matches()?;
    arguments::apply_keep_option(&matches);
    Cli::from_arg_matches(&matches)
}

pub fn main() -> ExitCode {
    let result = match parse_arguments() {
        Ok(cli) => log::start().and_then(|()| run(cli)),
        Err(help) if matches!(help.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) => {
            let _ = help.print();
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => Err(anyhow!(describe_usage_error(&error))),
    };
    crate::runtime::remove_requested_maps();
    result.unwrap_or_else(|error| {
        print_message(&format!("{error:#}"));
        if let Some(failure) = error.downcast_ref::<ProcessFailure>() {
            for line in &failure.log {
                let _ = writeln!(io::stderr(), "  | {line}");
            }
        }
        ExitCode::from(FAILURE)
    })
}

/// Makes clap treat a variable that is set to the empty string as unset.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty =
        |argument: &clap::Arg| argument.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
    command
        .mut_args(|argument| if is_empty(&argument) { argument.env(None) } else { argument })
        .mut_subcommands(without_empty_variables)
}

fn run(cli: Cli) -> Result<ExitCode> {
    match cli.subcommand {
        None => live::run(cli.live)?,
        Some(Action::Record(args)) => return record::run(args),
        Some(Action::Watch(args)) => return watch::run(args),
        Some(Action::Demo(args)) => demo::run(args)?,
        Some(Action::DemoServer) => demo::serve()?,
        Some(Action::View(args)) => view::run(&args)?,
        Some(Action::Report(args)) => report::run(&args)?,
        Some(Action::Export(args)) => export::run(&args)?,
        Some(Action::Diff(args)) => return diff::run(&args),
        Some(Action::Load(args)) => load::run(&args)?,
        Some(Action::Mock(args)) => mock::run(args)?,
        Some(Action::Bench(args)) => return bench::run(args),
        Some(Action::Completions { shell }) => {
            print_result(|out| manual::write_completions(command(), shell, out))?
        }
        Some(Action::Man) => print_result(|out| manual::write_page(command(), out))?,
        Some(Action::Doctor(args)) => doctor::run(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Puts clap's message and tips on one line, without the usage text that it would print around them.
fn describe_usage_error(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let mut parts = Vec::new();
    for paragraph in text.trim_start_matches("error: ").split("\n\n") {
        if !paragraph.starts_with("Usage") && !paragraph.starts_with("For more") {
            parts.push(paragraph.split_whitespace().join(" "));
        }
    }
    // clap names only the option, even if the bad value came from a variable.
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("STALLTOP_")
            && !value.is_empty()
            && text.contains(&format!("'{}'", value.display()))
        {
            parts.push(format!("{name} has that value"));
        }
    }
    if matches!(error.kind(), ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument) {
        parts.push("a command to launch goes after --".into());
    }
    parts.push("see stalltop --help".into());
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANUAL: &str = include_str!("../../docs/commands.md");

    #[test]
    fn the_manual_names_every_subcommand_option_and_variable() {
        let cli = command();
        for command in cli.get_subcommands().filter(|command| !command.is_hide_set()).chain([&cli]) {
            assert!(MANUAL.contains(command.get_name()), "{}", command.get_name());
            for argument in command.get_arguments() {
                let flag = argument.get_long().map(|long| format!("--{long}"));
                let variable = argument.get_env().map(|name| name.display().to_string());
                for spelling in [flag, variable].into_iter().flatten() {
                    assert!(MANUAL.contains(&spelling), "{spelling}");
                }
            }
        }
    }

    #[test]
    fn the_help_and_both_manuals_name_the_log_variable() {
        let mut page = Vec::new();
        manual::write_page(command(), &mut page).unwrap();
        for text in [&command().render_help().to_string(), &String::from_utf8(page).unwrap(), MANUAL] {
            assert!(text.contains("STALLTOP_LOG=FILE"), "{text}");
        }
    }
}
