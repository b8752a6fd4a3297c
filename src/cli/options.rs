//! The options that every kind of recording shares.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::value_parser;

use super::arguments;
use super::interruption::Interruption;
use super::output::print_message;
use crate::bench::Progress;
use crate::loadgen::{HumanDuration, Load, LoadOptions, Plan};
use crate::model::{Pid, Text, Tracer};
use crate::process::cgroup::Cgroup;
use crate::process::metrics::MetricOption;
use crate::process::{self, Launch, NameSearch, Selector, TerminalAccess};
use crate::runtime::Jit;
use crate::session::{Settings, Setup, Target};
use crate::source::{self, CounterChoice, EventChoice, PerfScopeChoice, SamplerChoice};
use crate::sys::users;

#[derive(clap::Args)]
#[command(next_help_heading = "Target")]
pub struct TargetOptions {
    /// Attach to these processes and their children
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = value_parser!(i32).range(1..), group = "target")]
    pid: Vec<i32>,
    /// Attach to the processes whose name matches this regular expression or, if none does, whose command line does
    #[arg(long, value_name = "PATTERN", group = "target", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Follow every process in this cgroup, across restarts: a folder, or a path as in /proc/PID/cgroup
    #[arg(long, value_name = "PATH", group = "target")]
    cgroup: Option<PathBuf>,
    /// Follow every process in the running container that has this name or whose id starts with this, across restarts
    #[arg(long, value_name = "ID", group = "target", value_parser = NonEmptyStringValueParser::new())]
    container: Option<String>,
    /// Sample every process that this user may see, in one flame graph by process
    #[arg(short, long, group = "target")]
    all: bool,
    /// Launch this command. It is ended, with all its descendants, when the run ends
    #[arg(last = true, group = "target")]
    command: Vec<OsString>,
    /// Under sudo, launch the command as root instead of as the user who ran sudo
    #[arg(long, env = "STALLTOP_AS_ROOT", value_parser = BoolishValueParser::new())]
    as_root: bool,
    /// Read a metric from the command's output; NAME:higher or NAME:lower says which is better (repeatable)
    #[arg(long, value_name = "NAME=REGEX|auto", env = "STALLTOP_METRIC")]
    metric: Vec<MetricOption>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingOptions {
    /// Take this many samples for each second of CPU time, whatever they cost [default: 999 at first, then what fits --max-overhead; 99 with ptrace or --all]
    #[arg(short = 'F', long, value_name = "HZ", env = "STALLTOP_FREQUENCY", value_parser = value_parser!(u32).range(1..))]
    frequency: Option<u32>,
    /// Stop recording after this long, such as 10s, 2m or 1.5
    #[arg(short, long, value_name = "TIME", env = "STALLTOP_DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Run the target and the load for this long before recording
    #[arg(long, value_name = "TIME", env = "STALLTOP_WARMUP")]
    warmup: Option<HumanDuration>,
    /// Sample this event as well, and show its flame graph: page-faults, cache-misses, branch-misses, r01a4 and more
    #[arg(short, long, value_name = "NAME", env = "STALLTOP_EVENT")]
    event: Option<EventChoice>,
    /// Time each call of this function, and keep the stacks of the slow ones (repeatable; needs root)
    #[arg(long, value_name = "FUNCTION", env = "STALLTOP_TIME", value_parser = NonEmptyStringValueParser::new())]
    time: Vec<String>,
    /// Count and time system calls, and estimate a server's service time from them (needs root)
    #[arg(long, env = "STALLTOP_SYSCALLS", value_parser = BoolishValueParser::new())]
    syscalls: bool,
    /// Count native allocations and their bytes by stack (needs root)
    #[arg(long, env = "STALLTOP_ALLOC", value_parser = BoolishValueParser::new())]
    alloc: bool,
    /// Sample less often, and pause tracing, to slow the target by no more than this percentage; 100 sets no limit
    #[arg(long, value_name = "PCT", default_value_t = 2.0, env = "STALLTOP_MAX_OVERHEAD", value_parser = parse_overhead)]
    max_overhead: f64,
    /// When to use hardware counters, for IPC and counted stalls
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_COUNTERS")]
    counters: CounterChoice,
    /// How to sample stacks
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_SAMPLER")]
    sampler: SamplerChoice,
    /// What to open perf events on
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_PERF_SCOPE")]
    perf_scope: PerfScopeChoice,
    /// When to make Java, Node, Python and Ruby write perf maps, for where their memory cannot be read
    #[arg(long, value_enum, default_value_t, env = "STALLTOP_JIT")]
    jit: Jit,
    /// Look for debug files in this folder too, by build id and by name (repeatable)
    #[arg(long, value_name = "DIR", env = "STALLTOP_DEBUG_DIR", value_delimiter = ':', value_parser = parse_folder)]
    debug_dir: Vec<PathBuf>,
    /// A short label for the snapshot, such as a version
    #[arg(long, value_name = "TEXT", env = "STALLTOP_LABEL")]
    label: Option<String>,
    /// A note to keep with the snapshot
    #[arg(long, value_name = "TEXT", env = "STALLTOP_NOTE")]
    note: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct RecordingLoadOptions {
    /// Send requests to this URL while recording (repeatable)
    #[arg(long, value_name = "URL", env = "STALLTOP_LOAD", hide_env_values = true)]
    load: Vec<String>,
    #[command(flatten)]
    options: LoadOptions,
}

fn parse_overhead(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent.filter(|percent| (0.01..=100.0).contains(percent)).ok_or("give a percentage from 0.01 to 100")
}

pub fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse::<f64>().ok();
    percent.filter(|percent| percent.is_finite() && *percent >= 0.0).ok_or("give a percentage, such as 5")
}

fn parse_folder(text: &str) -> Result<PathBuf, &'static str> {
    Path::new(text).canonicalize().ok().filter(|path| path.is_dir()).ok_or("give a folder that exists")
}

/// Parses a duration above zero. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    HumanDuration::parse_nonzero(text).map(|duration| duration.0)
}

impl TargetOptions {
    pub fn is_given(&self) -> bool {
        !self.pid.is_empty()
            || self.name.is_some()
            || self.cgroup.is_some()
            || self.container.is_some()
            || self.all
            || !self.command.is_empty()
    }

    pub fn is_launch(&self) -> bool {
        !self.command.is_empty()
    }

    /// The names of the metrics that `--metric` asks for.
    pub fn metric_names(&self) -> Vec<Text> {
        self.metric.iter().flat_map(|wanted| &wanted.0).map(|pattern| pattern.name.clone()).collect()
    }

    /// Finds the target. `capture` gives a launched command a terminal of its own, because the screen needs ours.
    pub fn resolve(self, capture: bool, settings: &mut Settings) -> Result<Target> {
        if self.is_launch() {
            return Ok(Target::Launch(self.into_launch(capture, settings)?));
        }
        if !self.metric.is_empty() {
            bail!("--metric reads the output of a command that stalltop launches; give one after --");
        }
        if self.all {
            return all_target(settings);
        }
        if let Some(path) = &self.cgroup {
            return cgroup_target(Selector::Cgroup(Cgroup::at(path)?));
        }
        if let Some(name) = self.container {
            let group = Cgroup::of_container(&name)?;
            return cgroup_target(Selector::Container { name, group });
        }
        if let Some(pattern) = self.name {
            let (pids, skipped) = NameSearch::new(&pattern)?.find()?;
            note_skipped(skipped, settings);
            return Ok(Target::Attach(pids));
        }
        let mut pids = Vec::new();
        for pid in self.pid {
            let pid = process::check_attachable(Pid(pid))?;
            if !pids.contains(&pid) {
                pids.push(pid);
            }
        }
        if pids.is_empty() {
            bail!("nothing to record; add -p PID, --name PATTERN, --all or -- COMMAND");
        }
        Ok(Target::Attach(pids))
    }

    /// Like [`Self::resolve`], but a name is followed across restarts, and need not match anything yet.
    pub fn resolve_for_watch(self, settings: &mut Settings) -> Result<Target> {
        let Some(pattern) = self.name.as_ref().filter(|_| self.metric.is_empty()) else {
            return self.resolve(false, settings);
        };
        let mut search = NameSearch::new(pattern)?;
        let (allowed, mut refusals) = search.attachable_matches();
        if let Some(error) = refusals.pop_if(|_| allowed.is_empty()) {
            return Err(error);
        }
        note_skipped(refusals.len(), settings);
        if allowed.is_empty() {
            print_message(&format!("no process matches {pattern} yet; waiting for one"));
        }
        Ok(Target::Follow(Selector::Name(search)))
    }

    fn into_launch(self, capture: bool, settings: &mut Settings) -> Result<Launch> {
        if let Some(load) = &mut settings.load {
            load.await_server = true;
        }
        let terminal = if capture {
            TerminalAccess::Own
        } else if settings.load.is_some() {
            TerminalAccess::OnDemand
        } else {
            TerminalAccess::Shared
        };
        // The screen reads its keys from /dev/tty, so input from a pipe or a file can all go to the command.
        let has_input = capture && !io::stdin().is_terminal();
        let mut words = self.command.into_iter();
        Ok(Launch {
            program: words.next().unwrap_or_default(),
            arguments: words.collect(),
            as_root: self.as_root,
            terminal,
            capture,
            input: has_input.then(|| io::stdin().as_fd().try_clone_to_owned()).transpose()?,
            metrics: (!self.metric.is_empty())
                .then(|| self.metric.into_iter().flat_map(|wanted| wanted.0).collect()),
            ..Launch::default()
        })
    }
}

fn note_skipped(count: usize, settings: &mut Settings) {
    if count > 0 {
        let notice = format!("{count} more matching processes are other users'; run: {}", settings.sudo);
        settings.notices.push(notice.into());
    }
}

/// Every process or, without the permission to sample whole CPUs, the user's own.
pub fn all_target(settings: &mut Settings) -> Result<Target> {
    if !settings.tracers.is_empty() {
        bail!(
            "--time, --syscalls and --alloc cannot trace every process; give -p PID, --name or --cgroup instead of --all"
        );
    }
    // Counters of its own for each thread would slow down every context switch on the machine.
    if settings.counters == CounterChoice::Auto {
        settings.counters = CounterChoice::Off;
    }
    if users::is_root() || source::may_share_events() {
        return Ok(Target::Follow(Selector::All { user: None }));
    }
    let notice =
        format!("these are only this user's processes; for the whole machine, run: {}", settings.sudo);
    settings.notices.push(notice.into());
    Ok(Target::Follow(Selector::All { user: Some(rustix::process::geteuid().as_raw()) }))
}

/// Fails if the cgroup has members and none of them may be profiled. The error is that for one of them.
pub fn cgroup_target(mut selector: Selector) -> Result<Target> {
    if let Some(Err(error)) = selector.members().into_iter().map(process::check_attachable).reduce(Result::or)
    {
        return Err(error);
    }
    Ok(Target::Follow(selector))
}

impl SamplingOptions {
    pub fn settings(self, load: Option<Plan>) -> Settings {
        let Self {
            frequency,
            duration,
            warmup,
            event,
            counters,
            time,
            syscalls,
            alloc,
            max_overhead,
            sampler,
            perf_scope,
            jit,
            debug_dir,
            label,
            note,
        } = self;
        let mut tracers: BTreeSet<_> =
            time.into_iter().map(|function| Tracer::Calls(function.into())).collect();
        if syscalls {
            tracers.insert(Tracer::Syscalls);
        }
        if alloc {
            tracers.insert(Tracer::Allocations);
        }
        let sudo = arguments::under_sudo(&arguments::masked());
        Settings {
            sampler,
            perf_scope,
            frequency,
            event,
            counters,
            tracers: tracers.into_iter().collect(),
            max_overhead,
            duration: duration.map(Into::into),
            keep: None,
            push: None,
            warmup: warmup.map(|warmup| warmup.0).filter(|warmup| !warmup.is_zero()),
            load,
            jit,
            debug_folders: debug_dir,
            name: None,
            label: label.unwrap_or_default().into(),
            note: note.unwrap_or_default().into(),
            sudo,
            notices: Vec::new(),
        }
    }
}

impl RecordingLoadOptions {
    pub fn plan(self) -> Result<Option<Plan>> {
        if self.load.is_empty() && self.options.is_given() {
            print_message("the load options do nothing without --load URL");
        }
        self.options.plan(&self.load)
    }
}

/// Prepares the target, and runs its warm-up with a progress line if it has one.
pub fn set_up(target: Target, settings: Settings) -> Result<Setup> {
    let interruption = settings.warmup.map(|_| Interruption::catch()).transpose()?;
    let mut setup = Setup::new(target, settings)?;
    let mut progress = Progress::default();
    setup.warm_up(|elapsed, load| {
        progress.show_throttled(|| {
            format!("warming up, {}", Progress::describe_load(elapsed, load.map(Load::take).as_ref()))
        });
        !interruption.as_ref().is_some_and(Interruption::is_requested)
    })?;
    Ok(setup)
}
