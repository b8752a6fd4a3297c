//! A target that is ready to be recorded: found, or forked and held, or already warmed up.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

use super::{Settings, Target};
use crate::loadgen::{Load, LoadPhase, Plan};
use crate::model::{Meta, Pid, Text};
use crate::process::{Launched, Output, Prepared, Selector, Supervisor, proc, redact};
use crate::runtime::{self, AddedOptions};
use crate::source;

const CHECK_PERIOD: Duration = Duration::from_millis(20);
/// How long a warm-up waits for a launched server to listen.
const SERVER_TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it stops the load, and then a launched command.
pub struct Setup {
    pub(super) load: Option<Arc<Load>>,
    pub(super) launched: Option<Launched>,
    /// With the program that it is going to run.
    pub(super) held: Option<(Prepared, PathBuf)>,
    supervisor: Option<Arc<Supervisor>>,
    pub(super) output: Option<Output>,
    pub(super) selector: Option<Selector>,
    /// The processes that the target starts out with.
    pub(super) roots: Vec<Pid>,
    pub(super) meta: Meta,
    pub(super) settings: Settings,
}

impl Setup {
    pub fn new(target: Target, settings: Settings) -> Result<Self> {
        let mut meta = describe(&target, &settings);
        let mut selector = None;
        let mut held = None;
        let mut added = AddedOptions::default();
        let roots = match target {
            Target::Attach(pids) => pids,
            Target::Follow(found) => selector.insert(found).members(),
            Target::Launch(mut launch) => {
                added = runtime::add_options(&mut launch, settings.jit);
                let program = PathBuf::from(&launch.program);
                vec![held.insert((launch.prepare()?, program)).0.pid()]
            }
        };
        if let Some(&first) = roots.first().filter(|_| held.is_none() && !meta.is_of_all()) {
            meta.command = redact::command_of(first).into_iter().map(Text::from).collect();
        }
        let output = held.as_mut().and_then(|held| held.0.output.take());
        let supervisor = held.as_ref().map(|held| held.0.supervisor());
        Ok(Self { load: None, launched: None, held, supervisor, output, selector, roots, meta, settings }
            .showing(&added))
    }

    /// Says in the recording that its target was launched with these options.
    pub fn showing(mut self, added: &AddedOptions) -> Self {
        self.meta
            .settings
            .extend(added.setting().map(|options| (AddedOptions::SETTING.into(), options.into())));
        self.meta.notices.extend(added.notice());
        self
    }

    /// That of a launched command. The maps that the command writes for us stay for as long as this is held.
    pub fn supervisor(&self) -> Option<Arc<Supervisor>> {
        self.supervisor.clone()
    }

    /// That of a launched command, if it is captured.
    pub fn output(&self) -> Option<Output> {
        self.output.clone()
    }

    /// Records a load that is already running, instead of starting that of the settings.
    pub fn under(self, load: Option<Arc<Load>>) -> Self {
        Self { load, ..self }
    }

    /// Lets the command and the load start, unless they have.
    pub(super) fn release(&mut self) -> Result<()> {
        if let Some((prepared, _)) = self.held.take() {
            self.launched = Some(prepared.release()?);
        }
        if let (None, Some(plan)) = (&self.load, &self.settings.load) {
            self.load = Some(Load::start(plan.clone())?.into());
        }
        Ok(())
    }

    /// Runs the target and its load unrecorded, for the settings' warm-up. That counts from the first
    /// connection. `go_on` is told how much of it has passed.
    pub fn warm_up(&mut self, mut go_on: impl FnMut(Duration, Option<&Load>) -> bool) -> Result<()> {
        let Some(length) = self.settings.warmup else { return Ok(()) };
        self.release()?;
        let (launched_at, mut start) = (Instant::now(), Instant::now());
        while start.elapsed() < length {
            std::thread::sleep(CHECK_PERIOD.min(length));
            match self.load.as_ref().map_or(LoadPhase::Running, |load| load.phase()) {
                LoadPhase::Running => {}
                LoadPhase::Waiting(Some(why)) if launched_at.elapsed() > SERVER_TIMEOUT => bail!("{why}"),
                LoadPhase::Waiting(_) => start = Instant::now(),
                LoadPhase::Failed(why) => bail!("{why}"),
            }
            // Read first, since the Ctrl-C that stops the warm-up may end the command too.
            let status = self.launched.as_ref().and_then(Launched::status);
            if !go_on(start.elapsed(), self.load.as_deref()) {
                bail!("stopped during the warm-up, so nothing was recorded");
            }
            if let Some(status) = status {
                self.output.iter().for_each(Output::wait_for_end);
                bail!(
                    "{} ended with status {status} during the warm-up; shorten --warmup, or run it alone to see why",
                    self.meta.name
                );
            }
        }
        // The command may have become a daemon by now.
        if let Some(roots) = self.launched.as_ref().map(Launched::roots).filter(|roots| !roots.is_empty()) {
            self.roots = roots;
        }
        self.load.iter().for_each(|load| load.end_warmup());
        self.output.iter().for_each(|output| _ = output.take_metrics());
        if let Some(selector) = &mut self.selector {
            self.roots = selector.members();
        }
        Ok(())
    }
}

impl Target {
    /// The short name of the program, the cgroup or the container.
    pub fn name(&self) -> Text {
        match self {
            Self::Attach(pids) => {
                let name_of = |&pid: &Pid| {
                    Some(redact::thread_name(pid, pid.main_thread(), proc::stat(pid).ok()?.comm.into()))
                };
                pids.first().and_then(name_of).unwrap_or_default()
            }
            Self::Follow(selector) => selector.name().into(),
            Self::Launch(launch) => {
                Path::new(&launch.program).file_name().unwrap_or_default().display().to_string().into()
            }
        }
    }
}

/// The command line of a target that is already running is left to the caller.
fn describe(target: &Target, settings: &Settings) -> Meta {
    let mut command = Vec::new();
    if let Target::Launch(launch) = target {
        let words = std::iter::once(&launch.program).chain(&launch.arguments);
        command = redact::command(&words.map(|word| word.display().to_string()).collect::<Vec<_>>());
    }
    let selector = if let Target::Follow(selector) = target { Some(selector) } else { None };
    let patterns = if let Target::Launch(launch) = target { launch.metrics.as_deref() } else { None };
    let metrics = patterns.into_iter().flatten().map(|pattern| pattern.name.to_string());
    let options = [
        ("sampler", Some(format!("{:?}", settings.sampler).to_lowercase())),
        ("counters", Some(format!("{:?}", settings.counters).to_lowercase())),
        ("jit", Some(format!("{:?}", settings.jit).to_lowercase())),
        ("cgroup", selector.and_then(Selector::cgroup).map(|group| group.folder.display().to_string())),
        (Meta::ALL, selector.is_some_and(Selector::is_all).then(|| "true".into())),
        ("keep", settings.keep.map(|keep| humantime::format_duration(keep.into()).to_string())),
        ("event", settings.event.as_ref().map(|event| event.name.to_string())),
        ("metric", metrics.reduce(|all, name| format!("{all}, {name}"))),
        ("keep-arguments", redact::keeps_arguments().then(|| "true".into())),
        ("max-overhead", Some(settings.max_overhead.to_string())),
        ("frequency", settings.frequency.map(|hertz| hertz.to_string())),
        (
            "duration",
            settings.duration.map(|duration| humantime::format_duration(duration.into()).to_string()),
        ),
        ("warmup", settings.warmup.map(|warmup| humantime::format_duration(warmup).to_string())),
    ];
    let load = settings.load.iter().flat_map(Plan::settings);
    Meta {
        name: settings.name.clone().unwrap_or_else(|| target.name()),
        label: settings.label.clone(),
        note: settings.note.clone(),
        command: command.into_iter().map(Text::from).collect(),
        started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
        version: env!("CARGO_PKG_VERSION").into(),
        machine: source::machine(),
        settings: options
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .chain(load)
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        notices: settings.notices.clone(),
        ..Meta::default()
    }
}
