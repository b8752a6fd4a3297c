//! `stalltop watch`: records without end, and saves a snapshot around each trigger.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use itertools::Itertools;
use signal_hook::consts::SIGUSR1;
use signal_hook::iterator::Signals;

use super::headless::HeadlessRun;
use super::options::{RecordingLoadOptions, SamplingOptions, TargetOptions, parse_duration, parse_percent};
use super::output::print_message;
use super::push::PushOptions;
use crate::formats::shown;
use crate::formats::snapshot::CappedFolder;
use crate::loadgen::HumanDuration;
use crate::model::{Nanos, Tracer};
use crate::process::Selector;
use crate::query::{Condition, Triggers};
use crate::session::{End, FlightRecorder, Settings, Target};

/// A period that is pushed must still be there a little after its end.
const PUSH_MARGIN: Nanos = Nanos::millis(5000);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The folder for the snapshots; it is made if it is missing
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// How much time to keep in memory, and so in each snapshot, from 15s to 1h
    #[arg(long, value_name = "TIME", default_value = "5m", env = "STALLTOP_KEEP", value_parser = parse_keep)]
    keep: Duration,
    /// When to save: spike, deadlock, exit, cpu>PCT, p99>TIME, rss>SIZE or every=TIME. SIGUSR1 always saves (repeatable)
    #[arg(long, value_name = "TRIGGER", default_value = "spike,deadlock,exit", value_delimiter = ',', value_parser = parse_condition)]
    on: Vec<Condition>,
    /// After a trigger has fired, ignore that trigger for this long
    #[arg(long, value_name = "TIME", default_value = "1m", env = "STALLTOP_COOLDOWN")]
    cooldown: HumanDuration,
    /// Remove this target's oldest snapshots, to keep them all below this size
    #[arg(long, value_name = "SIZE", default_value = "1G", env = "STALLTOP_MAX_DISK", value_parser = parse_max_disk)]
    max_disk: u64,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: RecordingLoadOptions,
    #[command(flatten)]
    push: PushOptions,
}

fn parse_keep(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(15)..=Duration::from_secs(3600);
    parse_duration(text).ok().filter(|keep| allowed.contains(keep)).ok_or("give a time from 15s to 1h")
}

/// Parses a size such as `500M`, `1.5GiB` or `2gb`. Each unit is 1024 times the one before.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].trim_end_matches("ib").trim_end_matches('b');
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == unit);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(count, power)| count * 1024_f64.powi(power as i32));
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("give a size such as 500M or 2G")
}

fn parse_max_disk(text: &str) -> Result<u64, &'static str> {
    Some(parse_size(text)?)
        .filter(|&bytes| bytes >= 16 << 10)
        .ok_or("no snapshot would fit; give a size such as 500M")
}

fn parse_condition(text: &str) -> Result<Condition, &'static str> {
    let (name, value) = text.split_at(text.find(['>', '=']).map_or(text.len(), |at| at + 1));
    Ok(match name {
        "spike" => Condition::Spike,
        "deadlock" => Condition::Deadlock,
        "exit" => Condition::Exit,
        "cpu>" => Condition::Cpu(parse_percent(value)?),
        "p99>" => Condition::P99(parse_duration(value)?.into()),
        "rss>" => Condition::Rss(parse_size(value)?),
        "every=" => match Nanos::from(parse_duration(value)?) {
            period if period >= Nanos::SECOND => Condition::Every(period),
            _ => return Err("give a period of at least 1s"),
        },
        "cpu" | "p99" | "rss" => {
            return Err("give it a limit, and quote the > from the shell, as in 'cpu>80'");
        }
        _ => return Err("give spike, deadlock, exit, cpu>PCT, p99>TIME, rss>SIZE or every=TIME"),
    })
}

fn check_conditions(conditions: &[Condition], settings: &Settings) -> Result<()> {
    let has_latency =
        settings.load.is_some() || settings.tracers.iter().any(|tracer| *tracer != Tracer::Allocations);
    if !has_latency && conditions.iter().any(|condition| matches!(condition, Condition::P99(_))) {
        bail!("--on p99 has no latency to watch; add --syscalls, --time FUNCTION or --load URL");
    }
    Ok(())
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut save_requests = Signals::new([SIGUSR1])?;
    let mut settings = args.sampling.settings(args.load.plan()?);
    settings.push = args.push.settings()?;
    let push_period = settings.push.as_ref().map_or(Nanos::ZERO, |push| push.period + PUSH_MARGIN);
    settings.keep = Some(Nanos::from(args.keep).max(push_period));
    check_conditions(&args.on, &settings)?;
    let target = args.target.resolve_for_watch(&mut settings)?;
    let main_processes = match &target {
        Target::Attach(pids) => Some(pids.clone()),
        Target::Launch(_) | Target::Follow(Selector::All { .. }) => None,
        Target::Follow(selector) => Some(selector.clone().members().into_iter().take(1).collect()),
    };
    let folder = CappedFolder::open(&args.output, &target.name(), args.max_disk)?;
    let mut recorder =
        FlightRecorder::new(Triggers::new(&args.on, args.cooldown.0.into(), main_processes), folder);

    let purpose = format!("saving to {} on {} and SIGUSR1", shown(&args.output), args.on.iter().join(", "));
    let mut run = HeadlessRun::start(target, settings, Some(purpose))?;
    while let Some(status) = run.next_status() {
        if save_requests.pending().count() > 0 {
            recorder.note_signal(&status.recording);
        }
        if status.end.is_none() {
            for line in recorder.observe(&status.recording, unix_time()) {
                print_message(&line);
            }
        }
    }
    let (recording, end) = run.finish()?;
    if save_requests.pending().count() > 0 {
        recorder.note_signal(&recording);
    }
    let name = &recording.meta.name;
    let exit = match (end, recording.meta.exit_status) {
        (End::Exited(_), Some(status)) => Some(format!("{name} has ended with status {status}")),
        (End::Gone, _) => Some(format!("{name} has ended")),
        _ => None,
    };
    for line in recorder.finish(&recording, unix_time(), exit) {
        print_message(&line);
    }
    Ok(run.close(&recording))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_units_in_any_spelling() {
        assert_eq!(
            ["4096", "1.5K", "500m", "2GB", "1 GiB"].map(parse_size),
            [4096, 1536, 500 << 20, 2 << 30, 1 << 30].map(Ok)
        );
        for bad in ["", "G", "0", "-1G", "1X", "inf", "1e30"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_trigger_is_written_as_it_is_read() {
        for text in ["spike", "deadlock", "exit", "cpu>150", "p99>1s500ms", "rss>512M", "every=1h"] {
            assert_eq!(parse_condition(text).map(|condition| condition.to_string()).as_deref(), Ok(text));
        }
        for bad in ["", "signal", "cpu", "cpu>", "cpu=5", "spike>1", "every=1ms", "p99>0"] {
            assert!(parse_condition(bad).is_err(), "{bad}");
        }
    }
}
