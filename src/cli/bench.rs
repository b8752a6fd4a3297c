//! `stalltop bench`: repeated, interleaved runs, and a verdict.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::BoolishValueParser;

use super::arguments;
use super::interruption::{Interruption, spawn_signal_thread};
use super::options::parse_percent;
use super::output::{print_message, print_result, report_regressions};
use crate::bench::{self, CpuChoice, Gate, Invocation, Overrides, ProfileSettings, Scenario};
use crate::formats::{json, shown};
use crate::loadgen::{HumanDuration, LoadOptions};
use crate::process::metrics::MetricOption;
use crate::runtime::Jit;
use crate::source::SamplerChoice;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A scenario file in TOML. Flags override its settings
    #[arg(value_name = "SCENARIO", required_unless_present = "cmd", conflicts_with = "cmd")]
    scenario: Option<PathBuf>,
    /// A command to measure. The first is the baseline (repeatable)
    #[arg(long, value_name = "COMMAND")]
    cmd: Vec<String>,
    /// The number of timed runs of each variant [default: 5 for a server, 10 to 50 for a command]
    #[arg(long, value_name = "N", env = "STALLTOP_RUNS")]
    runs: Option<NonZeroU32>,
    /// How long each run measures [default: 10s, or until a command ends]
    #[arg(short, long, value_name = "TIME", env = "STALLTOP_DURATION", value_parser = HumanDuration::parse_nonzero)]
    duration: Option<HumanDuration>,
    /// How long to run before measuring [default: 2s, or one run of a command]
    #[arg(long, value_name = "TIME", env = "STALLTOP_WARMUP")]
    warmup: Option<HumanDuration>,
    /// Pin the measured processes to these CPUs, such as 2-3; auto gives each process cores of its own
    #[arg(long, value_name = "LIST|auto", env = "STALLTOP_CPUS")]
    cpus: Option<CpuChoice>,
    /// Read a metric from the output; NAME:higher or NAME:lower says which is better (repeatable)
    #[arg(long, value_name = "NAME=REGEX", env = "STALLTOP_METRIC")]
    metric: Vec<MetricOption>,
    /// Exit with 1 if a variant is significantly worse than the first, and by more than this percentage
    #[arg(long, value_name = "PCT", value_parser = parse_percent)]
    fail_on_regression: Option<f64>,
    /// The metric to judge by (repeatable)
    #[arg(long, value_name = "METRIC")]
    on: Vec<String>,
    /// A new or empty folder for the results [default: NAME-TIME.bench]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Under sudo, launch everything as root instead of as the user who ran sudo
    #[arg(long, env = "STALLTOP_AS_ROOT", value_parser = BoolishValueParser::new())]
    as_root: bool,
    /// Send requests to this URL; each --cmd is then a server (repeatable)
    #[arg(long, value_name = "URL", env = "STALLTOP_LOAD", hide_env_values = true, help_heading = "Load")]
    load: Vec<String>,
    #[command(flatten)]
    options: LoadOptions,
    #[command(flatten)]
    profile: ProfileOptions,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Profiled runs")]
struct ProfileOptions {
    /// The number of further runs of each variant, which are sampled instead of timed [default: 1, or up to 5 for a short command]
    #[arg(long, value_name = "N", env = "STALLTOP_PROFILE_RUNS")]
    profile_runs: Option<u32>,
    /// Start sampling this long after the warm-up
    #[arg(long, value_name = "TIME", env = "STALLTOP_PROFILE_DELAY")]
    profile_delay: Option<HumanDuration>,
    /// Sample for this long [default: the rest of the run]
    #[arg(long, value_name = "TIME", env = "STALLTOP_PROFILE_DURATION", value_parser = HumanDuration::parse_nonzero)]
    profile_duration: Option<HumanDuration>,
    /// Take this many samples for each second of CPU time [default: 999, or 99 with ptrace]
    #[arg(short = 'F', long, value_name = "HZ", env = "STALLTOP_FREQUENCY")]
    frequency: Option<NonZeroU32>,
    /// How to sample stacks
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_SAMPLER")]
    sampler: SamplerChoice,
    /// When to make Java, Node, Python and Ruby write perf maps, for where their memory cannot be read
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_JIT")]
    jit: Jit,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let ProfileOptions { profile_runs, profile_delay, profile_duration, frequency, sampler, jit } =
        args.profile;
    let overrides = Overrides {
        runs: args.runs,
        duration: args.duration,
        warmup: args.warmup,
        cpus: args.cpus,
        metrics: args.metric.into_iter().flat_map(|wanted| wanted.0).collect(),
        urls: args.load,
        load: args.options,
        profile: ProfileSettings {
            runs: profile_runs,
            delay: profile_delay,
            duration: profile_duration,
            frequency,
            sampler,
            jit,
        },
        as_root: args.as_root,
    };
    let scenario = match &args.scenario {
        Some(path) => Scenario::read(path, overrides)?,
        None => Scenario::from_commands(&args.cmd, overrides)?,
    };
    let gate = Gate { percent: args.fail_on_regression, metrics: args.on };
    gate.check(&scenario)?;
    let interruption = Interruption::catch()?;
    spawn_signal_thread(|| ())?;
    let masked = arguments::masked();
    let invocation =
        Invocation { output: args.output, sudo: arguments::under_sudo(&masked), arguments: masked };
    let (report, end) = bench::run(&scenario, &gate, invocation, &|| interruption.is_requested())?;
    if report.has_runs() {
        print_result(
            |out| if args.json { json::print(&report.json(), out) } else { report.write_text(out) },
        )?;
    }
    if end.is_ok() {
        print_message(&format!("the results are in {}", shown(&report.folder)));
    } else if report.has_runs() {
        print_message(&format!("the finished runs' results are in {}", shown(&report.folder)));
    }
    end?;
    Ok(report_regressions(&report.regressions(&gate)?))
}
