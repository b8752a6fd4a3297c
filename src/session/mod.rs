//! Runs a recording: owns the threads and the clock, takes [`Command`]s and publishes [`Status`].
//!
//! The event loop drains the sources and waits for nothing else. The [`pipeline`] resolves and aggregates its events.
//! Whoever holds the [`Session`] sees only finished, immutable recordings.
//!
//! May import everything but `cli`, `tui` and `bench`.

mod backpressure;
mod event_loop;
mod flight_recorder;
mod load;
mod metrics;
mod pipeline;
mod push;
mod setup;
mod tracing;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use self::event_loop::{CommandSender, EventLoop};
pub use self::flight_recorder::FlightRecorder;
use self::load::LoadSource;
use self::metrics::PrintedMetrics;
use self::pipeline::{Sink, Update};
pub use self::push::{PushSettings, Pusher};
pub use self::setup::Setup;
use self::tracing::Tracers;
use crate::aggregate::Aggregator;
use crate::loadgen::{LoadAdjustment, Plan};
use crate::model::{Ability, Nanos, Pid, Recording, Text, Tracer, hint_channels};
use crate::process::{Launch, Output, OutputLines, Selector};
use crate::resolve::{Resolver, ResolverSettings};
use crate::runtime::{self, Jit};
use crate::source::{
    self, CounterChoice, EventChoice, PerfScopeChoice, SamplerChoice, SourceSettings, Started, TracerBudget,
};
use crate::sys;

pub enum Target {
    Attach(Vec<Pid>),
    Follow(Selector),
    Launch(Launch),
}

/// How to record, whatever the target.
#[derive(Clone)]
pub struct Settings {
    pub sampler: SamplerChoice,
    pub perf_scope: PerfScopeChoice,
    pub frequency: Option<u32>,
    pub event: Option<EventChoice>,
    pub counters: CounterChoice,
    pub tracers: Vec<Tracer>,
    /// What tracing may cost the target, in percent of a core.
    pub max_overhead: f64,
    pub duration: Option<Nanos>,
    /// Keeps only the last so much of the recording, and all of that at full resolution.
    pub keep: Option<Nanos>,
    pub push: Option<PushSettings>,
    /// For [`Setup::warm_up`].
    pub warmup: Option<Duration>,
    pub load: Option<Plan>,
    pub jit: Jit,
    pub debug_folders: Vec<PathBuf>,
    /// Names the recording, instead of the target's program.
    pub name: Option<Text>,
    pub label: Text,
    pub note: Text,
    /// This very command under sudo, to suggest where root would help.
    pub sudo: Text,
    pub notices: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    UsePtrace,
    /// Starts timing a function, or stops.
    Time(Text),
    /// Changes the load's pace.
    AdjustLoad(LoadAdjustment),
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
    /// Java code has no names, and [`Session::allow_map_requests`] would give some.
    pub offers_perf_maps: bool,
    pub end: Option<End>,
}

/// A recording in progress. Dropping it stops the recording and ends a launched command.
pub struct Session {
    commands: CommandSender,
    status: Arc<Mutex<Status>>,
    output: Option<Output>,
    pusher: Option<Pusher>,
    /// The user has agreed that runtimes are asked to write their perf maps.
    may_request_maps: Arc<AtomicBool>,
    /// The user has asked for the end of the recording.
    is_interrupted: Arc<AtomicBool>,
    event_loop: Option<JoinHandle<()>>,
    aggregator: Option<JoinHandle<()>>,
}

fn lock(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps `status` up to date, and calls `published` after each change.
fn status_sink(
    status: Arc<Mutex<Status>>,
    pusher: Option<Pusher>,
    published: impl Fn() + Send + 'static,
) -> Sink {
    Box::new(move |Update { mut recording, could_request_maps, end }| {
        for notice in pusher.iter().flat_map(|pusher| pusher.offer(&recording)).collect::<Vec<_>>() {
            Arc::make_mut(&mut recording.meta).notices.push(notice);
        }
        let mut status = lock(&status);
        status.offers_ptrace &= recording.meta.access.gap(Ability::Stacks).is_some() && end.is_none();
        status.offers_perf_maps = could_request_maps;
        status.recording = recording.into();
        status.end = end;
        drop(status);
        published();
    })
}

fn source_settings(setup: &mut Setup) -> SourceSettings {
    let settings = &setup.settings;
    SourceSettings {
        roots: setup.roots.clone(),
        selector: setup.selector.take(),
        is_held: setup.held.is_some(),
        is_launched: setup.held.is_some() || setup.launched.is_some(),
        sampler: settings.sampler,
        perf_scope: settings.perf_scope,
        frequency: settings.frequency,
        event: settings.event.clone(),
        counters: settings.counters,
        max_overhead: settings.max_overhead,
        tracer_budget: TracerBudget::new(settings.max_overhead),
        sudo: settings.sudo.clone(),
    }
}

impl Session {
    /// `published` is called on another thread whenever the status has changed.
    pub fn start(mut setup: Setup, published: impl Fn() + Send + 'static) -> Result<Self> {
        sys::memory::return_large_blocks();
        // A warm-up may have passed since the target was described.
        setup.meta.started = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        // A recording of all processes is of none in particular.
        setup.meta.pids = if setup.meta.is_of_all() { Vec::new() } else { setup.roots.clone() };
        let target = source_settings(&mut setup);
        let program = setup.held.as_ref().map(|(_, program)| program.clone());
        let tracers = Tracers::start(&setup.settings, &target, program);
        let (hint_senders, hint_receivers) = hint_channels();
        let Started { mut sources, time: start, offers_ptrace } =
            source::start(&target, hint_receivers, vec![Box::new(tracers)])?;
        // What a load did before now is no part of the recording.
        if let Some(load) = &setup.load {
            load.take();
        }

        let jit = setup.settings.jit;
        let may_request_maps =
            Arc::new(AtomicBool::new(jit == Jit::On || (jit == Jit::Auto && target.is_launched)));
        let resolver_settings = ResolverSettings {
            start,
            debug_folders: setup.settings.debug_folders.clone(),
            max_files: source::descriptors().files,
            chosen_event_traps: target.event.as_ref().is_some_and(EventChoice::traps),
            may_request_maps: may_request_maps.clone(),
            hints: hint_senders,
            memory_of: runtime::memory_of,
        };
        let recording = Arc::new(Recording { meta: setup.meta.clone().into(), ..Recording::default() });
        let status = Arc::new(Mutex::new(Status { recording, offers_ptrace, ..Status::default() }));
        let pusher =
            setup.settings.push.take().map(Pusher::start).transpose().context("cannot start a thread")?;
        let sink = status_sink(status.clone(), pusher.clone(), published);
        let mut aggregator = Aggregator::new(setup.meta.clone());
        if let Some(time) = setup.settings.keep {
            aggregator.keep_only_last(time);
        }
        let (batches, aggregator) = Resolver::new(&setup.meta, resolver_settings)
            .and_then(|resolver| pipeline::start(resolver, aggregator, sink))
            .context("cannot start a thread")?;

        setup.release()?;
        let is_interrupted = Arc::new(AtomicBool::new(false));
        if let Some(output) = &setup.output {
            sources.add(Box::new(PrintedMetrics(output.clone())));
        }
        if let Some(load) = &setup.load {
            sources.add(Box::new(LoadSource::new(load.clone(), start, is_interrupted.clone())));
        }
        let (event_loop, commands) =
            EventLoop::new(sources, setup.launched, setup.load, start, setup.settings.duration)?;
        let event_loop =
            thread::Builder::new().name("events".into()).spawn(move || event_loop.run(&batches))?;
        Ok(Self {
            commands,
            status,
            output: setup.output,
            pusher,
            may_request_maps,
            is_interrupted,
            event_loop: Some(event_loop),
            aggregator: Some(aggregator),
        })
    }

    pub fn status(&self) -> Status {
        lock(&self.status).clone()
    }

    /// The launched command's output, if it is being captured.
    pub fn output(&self) -> Option<OutputLines> {
        self.output.as_ref().map(Output::lines)
    }

    /// Whoever ends the session has to call [`Pusher::finish`] on this.
    pub fn pusher(&self) -> Option<Pusher> {
        self.pusher.clone()
    }

    /// Ends a launched command, and lets the last of its output pass through.
    pub fn close(mut self) {
        let output = self.output.take();
        drop(self);
        if let Some(output) = output {
            output.wait_for_end();
        }
    }

    /// Lets the resolver ask runtimes to write their perf maps.
    pub fn allow_map_requests(&self) {
        self.may_request_maps.store(true, Ordering::Relaxed);
    }

    pub fn send(&self, command: Command) {
        if matches!(command, Command::Finish | Command::Stop) {
            self.is_interrupted.store(true, Ordering::Relaxed);
        }
        self.commands.send(command);
    }

    /// Nothing more will be published. That also holds after a panic on one of its threads.
    pub fn is_over(&self) -> bool {
        self.aggregator.as_ref().is_none_or(JoinHandle::is_finished) || self.status().end.is_some()
    }

    /// Stops recording and returns all of it. A launched command may still be shutting down,
    /// which dropping the session waits for.
    pub fn finish(&mut self) -> Result<(Arc<Recording>, End)> {
        self.send(Command::Finish);
        if let Some(aggregator) = self.aggregator.take() {
            let _ = aggregator.join();
        }
        let Status { recording, end, .. } = self.status();
        let end = end.ok_or_else(|| anyhow!("recording failed on an internal error; please report it"))?;
        Ok((recording, end))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.send(Command::Stop);
        // Only the event loop is waited for, since it ends the launched command. The resolver may be stuck on a file.
        if let Some(event_loop) = self.event_loop.take() {
            let _ = event_loop.join();
        }
    }
}

#[cfg(test)]
mod tests;
