//! One run of one variant: start its processes, wait until they are ready, warm up, measure, and stop.

mod child;
mod context;
mod outcome;
mod resolved_variant;
mod scratch;
mod supervisor;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::child::ProcessFailure;
pub use self::context::{BenchContext, Invocation};
pub use self::outcome::{Member, Outcome};
use self::supervisor::RunSupervisor;
use super::cpus;
use super::progress::Progress;
use super::scenario::{Process, Role, Variant};
use crate::formats::Folder;
use crate::loadgen::{Load, LoadPhase};
use crate::model::{Nanos, Pid, Recording, ReportedMetric, Requests, Text};
use crate::runtime::Jit;
use crate::session::{Command, Session, Settings, Setup, Target};

/// How long the load waits to connect to a server that is thought to be ready.
const LOAD_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LOAD_POLL_PERIOD: Duration = Duration::from_millis(5);
/// How long an outside generator may run beyond the duration.
const GENERATOR_GRACE: Duration = Duration::from_secs(15);
/// What recording a profiled run, with its context switches, may cost, in percent of a core.
const MAX_OVERHEAD: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// A run that gives metrics. Nothing is sampled, and no runtime is given options.
    Timed,
    /// A run that gives stacks.
    Profiled,
}

struct Run<'a> {
    bench: &'a BenchContext<'a>,
    kind: RunKind,
    // Fields are dropped in this order, so the load stops before its server.
    session: Option<Session>,
    load: Option<Arc<Load>>,
    supervisor: RunSupervisor<'a>,
    members: Vec<Member>,
}

/// Runs the scenario's `setup` command, if it has one.
pub fn run_setup(bench: &BenchContext) -> Result<()> {
    let Some(setup) = &bench.scenario.setup else { return Ok(()) };
    let resolved = bench.resolve(&bench.scenario.variants[0])?;
    let mut supervisor =
        RunSupervisor::new(bench, &resolved, &bench.folder, "before any run".into(), Jit::Off);
    bench.print_line(&format!("setting up: {}", setup.masked_command()));
    supervisor.start(setup, bench.scenario.duration(), "")?;
    while !supervisor.has_completed() {
        supervisor.wait(Duration::MAX, "")?;
    }
    Ok(())
}

/// Makes one run, whose logs go to `folder`. `label` names the run in messages.
pub fn run_variant(
    bench: &BenchContext,
    variant: &Variant,
    kind: RunKind,
    folder: &Folder,
    label: &str,
) -> Result<Outcome> {
    let resolved = bench.resolve(variant)?;
    cpus::pin(None, bench.own_cpus(variant))?;
    let jit = if kind == RunKind::Profiled { bench.scenario.profile.jit } else { Jit::Off };
    let supervisor = RunSupervisor::new(bench, &resolved, folder, label.into(), jit);
    let mut run = Run { bench, kind, session: None, load: None, supervisor, members: Vec::new() };
    run.supervisor.start_servers()?;
    run.start_load()?;
    if !bench.scenario.is_job_alone() {
        run.warm_up()?;
    }
    run.measure()
}

impl<'a> Run<'a> {
    fn variant(&self) -> &'a Variant {
        self.supervisor.resolved.variant
    }

    fn processes(&self, role: Role) -> impl Iterator<Item = &'a Process> + use<'a> {
        self.variant().processes.iter().filter(move |process| process.role == role)
    }

    fn start_load(&mut self) -> Result<()> {
        let Some(plan) = self.supervisor.resolved.load_plan()? else { return Ok(()) };
        let load = Load::start(plan.awaiting_server())?;
        let start = Instant::now();
        loop {
            match load.phase() {
                LoadPhase::Running => break,
                LoadPhase::Failed(why) => {
                    return Err(self.supervisor.failure(&format!("is ready, but stalltop {why}")));
                }
                LoadPhase::Waiting(Some(why)) if start.elapsed() > LOAD_CONNECT_TIMEOUT => {
                    return Err(self.supervisor.failure(&format!("has started, but stalltop {why}")));
                }
                LoadPhase::Waiting(_) => self.supervisor.wait(LOAD_POLL_PERIOD, "before it was ready")?,
            }
        }
        self.load = Some(load.into());
        Ok(())
    }

    /// Waits until `limit` after `start`, or until the job and the generators have ended. `activity` names the
    /// phase in the progress line and in errors.
    fn wait(&mut self, start: Instant, limit: Duration, activity: &str) -> Result<()> {
        while let Some(remaining) = limit.checked_sub(start.elapsed())
            && !self.supervisor.has_completed()
        {
            self.supervisor.wait(remaining, &format!("while {activity}"))?;
            self.bench.progress.borrow_mut().show_throttled(|| {
                let requests = self.load.as_ref().map(|load| load.total());
                let figures = Progress::describe_load(start.elapsed(), requests.as_ref());
                format!("{}: {activity} {figures}", self.supervisor.label)
            });
        }
        Ok(())
    }

    fn warm_up(&mut self) -> Result<()> {
        let warmup = self.bench.scenario.warmup();
        if !warmup.is_zero() {
            for process in self.processes(Role::Generator).chain(self.processes(Role::Job)) {
                self.supervisor.start(process, warmup, ".warmup")?;
            }
            self.wait(Instant::now(), warmup, "warming up")?;
            // A slow server may have answered nothing yet, so this is checked only if there were errors.
            if let Some(requests) = self.load.as_ref().map(|load| load.total())
                && requests.error_count() > 0
            {
                self.check_some_succeeded(&requests)?;
            }
        }
        self.supervisor.end_warmup();
        Ok(())
    }

    /// A server that only fails would look fast.
    fn check_some_succeeded(&self, requests: &Requests) -> Result<()> {
        if requests.succeeded() > 0 {
            return Ok(());
        }
        let errors = requests.error_list();
        Err(self
            .supervisor
            .failure(&format!("answered no request with success ({errors}), so check the URL")))
    }

    /// Starts recording every running process, and the job if that is held and about to run.
    fn start_recording(&mut self, held_job: Option<Pid>) -> Result<()> {
        let profile = &self.bench.scenario.profile;
        let variant = self.variant();
        let running = self.supervisor.children.iter().filter(|child| !child.has_ended);
        let pids = running.flat_map(|child| child.launched.roots()).chain(held_job).collect();
        self.members = self.supervisor.members();
        if let (Some(pid), Some(job)) = (held_job, self.processes(Role::Job).next()) {
            self.members.push(Member::new(pid, job));
        }
        let settings = Settings {
            sampler: profile.sampler,
            perf_scope: Default::default(),
            frequency: profile.frequency.map(Into::into),
            event: None,
            counters: Default::default(),
            tracers: Vec::new(),
            max_overhead: MAX_OVERHEAD,
            duration: None,
            keep: None,
            push: None,
            warmup: None,
            load: self.supervisor.resolved.load_plan()?,
            // These are our own processes, so a JVM may be asked for its names.
            jit: if self.kind == RunKind::Profiled && profile.jit != Jit::Off { Jit::On } else { Jit::Off },
            debug_folders: Vec::new(),
            name: Some(format!("{} {}", self.bench.scenario.name, variant.name).into()),
            label: variant.name.as_str().into(),
            note: Default::default(),
            sudo: self.bench.invocation.sudo.clone(),
            notices: Vec::new(),
        };
        let setup = Setup::new(Target::Attach(pids), settings)?.showing(&self.supervisor.added);
        let session = Session::start(setup.under(self.load.clone()), || ())?;
        if self.kind == RunKind::Profiled && session.status().offers_ptrace {
            session.send(Command::UsePtrace);
        }
        self.session = Some(session);
        Ok(())
    }

    /// How long the measurement may take. Unless a duration is set, a job or a generator decides that itself.
    fn time_limit(&self) -> Duration {
        let scenario = self.bench.scenario;
        if !scenario.has(Role::Job) && !scenario.has(Role::Generator) {
            scenario.duration()
        } else if scenario.duration.is_none() {
            Duration::MAX
        } else if scenario.has(Role::Job) {
            scenario.duration()
        } else {
            scenario.duration() + GENERATOR_GRACE
        }
    }

    fn measure(mut self) -> Result<Outcome> {
        let scenario = self.bench.scenario;
        let is_profiled = self.kind == RunKind::Profiled;
        let delay = if is_profiled { scenario.profile.delay.unwrap_or_default().0 } else { Duration::ZERO };
        for generator in self.processes(Role::Generator) {
            self.supervisor.start(generator, scenario.duration(), "")?;
        }
        let job = match self.processes(Role::Job).next() {
            Some(job) => Some(self.supervisor.prepare(job, scenario.duration(), "")?),
            None => None,
        };
        if is_profiled && delay.is_zero() {
            self.start_recording(job.as_ref().map(|job| job.prepared.pid()))?;
        }
        let cpu_before = self.supervisor.cpu_time();
        if let Some(load) = &self.load {
            load.end_warmup();
        }
        let start = Instant::now();
        if let Some(job) = job {
            self.supervisor.release(job)?;
        }
        if !delay.is_zero() {
            self.wait(start, delay, "waiting to profile")?;
            if self.supervisor.has_completed() {
                let what = "was done before the profile's delay was over, so shorten that";
                return Err(self.supervisor.failure(what));
            }
            self.start_recording(None)?;
        }
        let limit = match scenario.profile.duration {
            Some(sampled) if is_profiled => start.elapsed() + sampled.0,
            _ => self.time_limit(),
        };
        self.wait(start, limit, if is_profiled { "profiling" } else { "measuring" })?;
        let length = start.elapsed();
        if !is_profiled && !scenario.has(Role::Job) {
            self.check_generators_ended()?;
        }
        self.finish(length, cpu_before)
    }

    fn check_generators_ended(&self) -> Result<()> {
        for child in &self.supervisor.children {
            if child.process.role == Role::Generator && !child.has_ended {
                let what = "is still running long after the duration, so give it {duration} as its own";
                return Err(child.failure(&self.supervisor.label, what));
            }
        }
        Ok(())
    }

    /// Stops the recording, the load and the processes, and collects what they measured.
    fn finish(mut self, length: Duration, cpu_before: Nanos) -> Result<Outcome> {
        let cpu_time = self.supervisor.cpu_time() - cpu_before;
        if let Some(session) = &self.session {
            session.send(Command::Finish);
        }
        if let Some(load) = &self.load {
            load.finish(self.bench.is_interrupted);
        }
        let requests = self.load.take().map(|load| load.total());
        let job = self.supervisor.children.iter().find(|child| child.process.role == Role::Job);
        let wall_time =
            job.filter(|job| job.has_ended).and_then(|job| Some(job.launched.command_end()?.wall_time));
        let mut recording = match self.session.take() {
            Some(mut session) => Some(session.finish()?.0),
            None => None,
        };
        self.members.extend(self.supervisor.members());
        self.supervisor.wait(Duration::ZERO, "while measuring")?;
        if let Some(requests) = &requests {
            self.check_some_succeeded(requests)?;
        }
        let required_metrics = match self.kind {
            RunKind::Timed => self.bench.scenario.metrics.iter().map(|metric| metric.name.clone()).collect(),
            RunKind::Profiled => Vec::new(),
        };
        let printed_metrics = self.supervisor.stop_all(&required_metrics)?;
        if let Some(recording) = &mut recording {
            self.annotate(Arc::make_mut(recording), &printed_metrics);
        }
        Ok(Outcome {
            length,
            wall_time,
            cpu_time,
            requests,
            printed_metrics,
            recording,
            members: self.members,
        })
    }

    /// The session only attached to the processes, so it knows neither their command nor their output.
    fn annotate(&self, recording: &mut Recording, printed_metrics: &[ReportedMetric]) {
        for child in &self.supervisor.children {
            child.launched.note_descendants(recording);
        }
        if let Some(measured) = self.variant().processes.iter().find(|process| process.role.is_measured()) {
            let words = measured.command.masked_words(&measured.folder);
            Arc::make_mut(&mut recording.meta).command = words.into_iter().map(Text::from).collect();
        }
        if let Some(last) = recording.intervals.last_mut() {
            Arc::make_mut(last).readings = printed_metrics.to_vec();
        }
    }
}
