//! Runs a recording: owns the threads and the clock, takes [`Command`]s and publishes [`Status`].
//!
//! The pump thread drains the kernel and never waits for anything else. The collector thread
//! unwinds and seals. Whoever holds the [`Session`] sees only finished, immutable recordings.
//!
//! May import everything but `cli` and `tui`.

mod fitter;
mod prober;
mod pump;
mod tracers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};

use self::pump::{Pump, Remote};

use self::tracers::Tracers;
use crate::collect::Collector;
use crate::http::{Load, LoadPlan};
use crate::model::{Ability, Event, EventKind, Meta, Nanos, Pid, Recording, Text, Tracer, Wishes};
use crate::source::{self, EventChoice, Request, SamplerChoice, Watch};
use crate::target::cgroup::Cgroup;
use crate::target::{Jit, Launch, Output, OutputLines, process, redact};

/// Batches that may wait for the collector before samples are dropped and counted.
const QUEUE_BATCHES: usize = 64;

pub enum Target {
    Attach(Vec<Pid>),
    Group(Cgroup),
    Launch(Launch),
}

/// How to record, whatever the target.
#[derive(Clone)]
pub struct Settings {
    pub sampler: SamplerChoice,
    pub frequency: Option<u32>,
    pub event: Option<EventChoice>,
    pub tracers: Vec<Tracer>,
    /// What tracing may cost the target, in percent of a core.
    pub max_overhead: f64,
    pub duration: Option<Nanos>,
    pub load: Option<LoadPlan>,
    pub jit: Jit,
    pub debug_folders: Vec<PathBuf>,
    /// Names the recording, instead of the target's program.
    pub name: Option<Text>,
    /// This very command under sudo, to suggest where root would help.
    pub sudo: Text,
    pub notices: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    UsePtrace,
    FetchJavaMaps,
    /// Starts timing a function, or stops.
    Time(Text),
    /// Ends the recording, with all the names that can still be had.
    Finish,
    /// Ends it at once.
    Stop,
}

/// Why a recording ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The launched command ended by itself, with this shell-style status.
    Exited(i32),
    /// Every attached process ended.
    Gone,
    Duration,
    Stopped,
}

#[derive(Clone, Default)]
pub struct Status {
    pub recording: Arc<Recording>,
    /// There are no stacks, and [`Command::UsePtrace`] would give some.
    pub offers_ptrace: bool,
    /// Java code has no names, and [`Command::FetchJavaMaps`] would give some.
    pub offers_java_maps: bool,
    pub end: Option<End>,
}

/// A recording in progress. Dropping it stops the recording and ends a launched command.
pub struct Session {
    remote: Remote,
    status: Arc<Mutex<Status>>,
    output: Option<Output>,
    /// JVMs have not been asked for their names, because the user has not agreed to it.
    unasked: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

fn lock(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    /// `published` is called on another thread whenever the status has changed.
    pub fn start(target: Target, settings: Settings, published: impl Fn() + Send + 'static) -> Result<Self> {
        let mut meta = describe(&target, &settings);
        let program =
            if let Target::Launch(launch) = &target { Some(PathBuf::from(&launch.program)) } else { None };
        let (roots, group, mut prepared) = match target {
            Target::Attach(pids) => (pids, None, None),
            Target::Group(group) => (group.members(), Some(group), None),
            Target::Launch(mut launch) => {
                launch.equip(settings.jit);
                launch.prepare().map(|prepared| (vec![prepared.pid()], None, Some(prepared)))?
            }
        };
        meta.pids.clone_from(&roots);
        let output = prepared.as_mut().and_then(|prepared| prepared.output.take());
        let tracers = Tracers::start(&settings, &roots, program);
        let Settings {
            sampler,
            frequency,
            event,
            max_overhead,
            duration,
            load,
            sudo,
            jit,
            debug_folders,
            ..
        } = settings;
        let wishes = Wishes::default();
        let mut first = Vec::new();
        let request = Request {
            roots,
            group,
            launched: prepared.is_some(),
            sampler,
            frequency,
            event,
            max_overhead,
            sudo,
            wishes: wishes.clone(),
        };
        let (mut watch, start) = Watch::start(request, &mut first)?;
        let fetches = jit == Jit::On || (jit == Jit::Auto && prepared.is_some());
        if fetches {
            watch.fetch_java_maps();
        }
        let unasked = Arc::new(AtomicBool::new(!fetches));
        let offers = {
            let (wishes, unasked) = (wishes.clone(), unasked.clone());
            move || unasked.load(Ordering::Relaxed) && !wishes.lock().java_maps.is_empty()
        };

        let recording = Arc::new(Recording { meta: meta.clone().into(), ..Recording::default() });
        let status = Arc::new(Mutex::new(Status {
            recording,
            offers_ptrace: watch.could_use_ptrace(),
            ..Status::default()
        }));
        let (batches, received) = mpsc::sync_channel(QUEUE_BATCHES);
        let (shared, (ready, collecting)) = (status.clone(), mpsc::channel());
        let collector = thread::Builder::new().name("collect".into()).spawn(move || {
            let _ = match Collector::new(meta, start, debug_folders, wishes) {
                Ok(collector) => {
                    ready.send(Ok(())).map(|()| collect(collector, &received, &shared, offers, published))
                }
                Err(error) => ready.send(Err(error)),
            };
        })?;
        collecting.recv()?.context("cannot start a thread")?;

        let launched = prepared.map(|prepared| prepared.release()).transpose()?;
        let load = load.map(Load::start).transpose().context("cannot start the load generator")?;
        let (pump, remote) = Pump::new(watch, tracers, launched, load, start, duration)?;
        let pump = thread::Builder::new().name("pump".into()).spawn(move || pump.run(first, &batches))?;
        Ok(Self { remote, status, output, unasked, threads: vec![pump, collector] })
    }

    pub fn status(&self) -> Status {
        lock(&self.status).clone()
    }

    /// The launched command's output, if it is being captured.
    pub fn output(&self) -> Option<OutputLines> {
        self.output.as_ref().map(Output::lines)
    }

    pub fn send(&self, command: Command) {
        self.unasked.fetch_and(command != Command::FetchJavaMaps, Ordering::Relaxed);
        self.remote.send(command);
    }

    /// Nothing more will be published. That also holds after a panic on one of its threads.
    pub fn is_over(&self) -> bool {
        self.threads.last().is_none_or(JoinHandle::is_finished) || self.status().end.is_some()
    }

    /// Stops recording and returns all of it. A launched command may still be shutting down,
    /// which dropping the session waits for.
    pub fn finish(&mut self) -> Result<(Arc<Recording>, End)> {
        self.send(Command::Finish);
        let _ = self.threads.pop().map(JoinHandle::join);
        let Status { recording, end, .. } = self.status();
        Ok((
            recording,
            end.ok_or_else(|| anyhow!("recording failed on an internal error; please report it"))?,
        ))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.send(Command::Stop);
        // Only the pump is waited for: it ends the launched command.
        let _ = self.threads.drain(..).next().map(JoinHandle::join);
    }
}

/// Events in order, and with the last of them the reason for the end.
type Batch = (Vec<Event>, Option<End>);

fn collect(
    mut collector: Collector,
    batches: &Receiver<Batch>,
    status: &Mutex<Status>,
    offers_java_maps: impl Fn() -> bool,
    published: impl Fn(),
) {
    let publish = |recording: Recording, end: Option<End>| {
        let mut status = lock(status);
        status.offers_ptrace &= recording.meta.access.gap(Ability::Stacks).is_some() && end.is_none();
        status.offers_java_maps = offers_java_maps() && end.is_none();
        (status.recording, status.end) = (recording.into(), end);
        drop(status);
        published();
    };
    for (events, end) in batches {
        let ticked = events.iter().any(|event| matches!(event.kind, EventKind::Tick { .. }));
        events.into_iter().for_each(|event| collector.ingest(event));
        collector.flush();
        if end.is_some() {
            return publish(collector.finish(), end);
        } else if ticked {
            publish(collector.recording().clone(), None);
        }
    }
}

fn describe(target: &Target, settings: &Settings) -> Meta {
    let (program, command): (Option<String>, Vec<String>) = match target {
        Target::Attach(pids) => {
            let first = pids.first().copied();
            let name = first.and_then(|pid| process::stat(pid).ok()).map(|stat| stat.comm);
            (name, first.map(process::command_line).unwrap_or_default())
        }
        Target::Group(group) => (
            Some(group.name()),
            group.members().first().map(|&pid| process::command_line(pid)).unwrap_or_default(),
        ),
        Target::Launch(launch) => {
            let words = std::iter::once(&launch.program).chain(&launch.arguments);
            let name =
                std::path::Path::new(&launch.program).file_name().map(|name| name.display().to_string());
            (name, words.map(|word| word.display().to_string()).collect())
        }
    };
    let load = settings.load.as_ref();
    let urls =
        |load: &LoadPlan| load.endpoints.iter().map(|to| to.shown.as_str()).collect::<Vec<_>>().join(" ");
    let options = [
        ("sampler", Some(format!("{:?}", settings.sampler).to_lowercase())),
        ("jit", Some(format!("{:?}", settings.jit).to_lowercase())),
        (
            "cgroup",
            if let Target::Group(group) = target { Some(group.folder.display().to_string()) } else { None },
        ),
        ("event", settings.event.as_ref().map(|event| event.name.to_string())),
        ("max-overhead", Some(settings.max_overhead.to_string())),
        ("frequency", settings.frequency.map(|hertz| hertz.to_string())),
        (
            "duration",
            settings.duration.map(|duration| humantime::format_duration(duration.into()).to_string()),
        ),
        ("load", load.map(urls)),
        ("connections", load.map(|load| load.connections.to_string())),
        ("timeout", load.map(|load| humantime::format_duration(load.timeout).to_string())),
    ];
    Meta {
        name: settings.name.clone().or(program.map(Text::from)).unwrap_or_default(),
        command: redact::command(&command).into_iter().map(Text::from).collect(),
        started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
        version: env!("CARGO_PKG_VERSION").into(),
        machine: source::machine(),
        settings: options
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect::<BTreeMap<_, _>>(),
        notices: settings.notices.clone(),
        ..Meta::default()
    }
}

#[cfg(test)]
mod tests;
