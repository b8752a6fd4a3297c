//! The tracers that the user asked for, as the pump sees them: it reads their records, and pauses
//! each when it has used its part of the budget.

use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;

use super::Settings;
use super::fitter::{Fitter, Order, Report};
use crate::model::{Event, EventKind, FileId, Mapping, Nanos, Pid, Text, Tracer, Tracing};
use crate::source::trace::{Tap, Tracefs};
use crate::source::{Governor, Watch, now, tracing_gap};

const MAX_TIMED_FUNCTIONS: usize = 8;
/// The budget of this long may be spent at once, so that a short command is traced whole.
const HORIZON: Nanos = Nanos::millis(25_000);
/// How long a launched command has to map the code that is looked for.
const PATIENCE: Nanos = Nanos::SECOND;

/// What one record costs the target. `cargo bench --bench waits` measures these.
fn cost(tracer: &Tracer) -> Nanos {
    Nanos(match tracer {
        Tracer::Calls(_) => 6000,
        Tracer::Allocations => 5000,
        Tracer::Syscalls | Tracer::Switches => 800,
    })
}

struct Running {
    tracer: Tracer,
    tap: Tap,
    governor: Governor,
    orders: Sender<Order>,
    reports: Receiver<Report>,
    fitter: JoinHandle<()>,
    /// The start of the traced period, if this is one.
    since: Option<Nanos>,
    /// What the user has yet to be told, unless the code turns up.
    lack: Option<Text>,
    has_failed: bool,
    /// The files that the fitter has been told of.
    files: FxHashSet<FileId>,
}

pub struct Tracers {
    running: Vec<Running>,
    /// The processes that have events, of their own or inherited.
    covered: FxHashSet<Pid>,
    /// For the next drain.
    events: Vec<Event>,
    patient_until: Nanos,
    budget: f64,
    debug_folders: Vec<PathBuf>,
    sudo: Text,
}

fn tracing(tracer: &Tracer, state: Tracing, time: Nanos) -> Event {
    EventKind::Tracing { tracer: tracer.clone(), state }.at(time)
}

fn refusal(tracer: &Tracer, error: &io::Error, sudo: &Text) -> Event {
    tracing(tracer, Tracing::Off(Some(tracing_gap(error, sudo).advice().into())), now())
}

impl Running {
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    fn hear(&mut self, report: Report, sudo: &Text, out: &mut Vec<Event>) {
        match report {
            Report::Tracepoint(id, shape) => self.tap.expect(id, shape),
            Report::Opened(time) if !self.governor.is_paused => {
                self.tap.forget(None);
                (self.since, self.lack) = (Some(time), None);
                out.push(tracing(&self.tracer, Tracing::On, time));
            }
            Report::Opened(_) | Report::Ready => {}
            Report::Lacking(reason) => self.lack = Some(reason),
            Report::Notice(notice) => out.push(EventKind::Notice(notice).at(now())),
            Report::Failed(error) => {
                self.has_failed = true;
                out.push(refusal(&self.tracer, &error, sudo));
            }
        }
    }

    fn end_period(&mut self, time: Nanos, out: &mut Vec<Event>) {
        out.extend(self.since.take().map(|_| tracing(&self.tracer, Tracing::Paused, time)));
    }

    fn mapped(&mut self, pid: Pid, mapping: &Mapping) {
        if self.files.insert(mapping.file) {
            self.order(Order::Mapped(pid, mapping.clone()));
        }
    }
}

impl Tracers {
    /// With a `program`, the one root is held before it runs that, and is traced from its first instruction.
    pub fn start(settings: &Settings, roots: &[Pid], program: Option<PathBuf>) -> Self {
        let mut tracers = Self {
            running: Vec::new(),
            covered: roots.iter().copied().collect(),
            events: Vec::new(),
            patient_until: Nanos::ZERO,
            budget: settings.max_overhead,
            debug_folders: settings.debug_folders.clone(),
            sudo: settings.sudo.clone(),
        };
        let Some((&root, program)) = roots.first().zip(program) else {
            // The roots' children may run other programs, and those come with the first events.
            settings
                .tracers
                .iter()
                .for_each(|tracer| tracers.add(tracer.clone(), Order::Open(roots.to_vec())));
            return tracers;
        };
        settings
            .tracers
            .iter()
            .for_each(|tracer| tracers.add(tracer.clone(), Order::OpenOnExec(root, program.clone())));
        for running in &mut tracers.running {
            while let Some(report) =
                running.reports.recv().ok().filter(|report| !matches!(report, Report::Ready))
            {
                running.hear(report, &tracers.sudo, &mut tracers.events);
            }
        }
        Self { patient_until: now() + PATIENCE, ..tracers }
    }

    fn add(&mut self, tracer: Tracer, first: Order) {
        let start = || {
            Tracefs::open()?;
            let ((tap, plug), (orders, ordered), (reporter, reports)) =
                (Tap::new(tracer.clone())?, channel(), channel());
            let (own, folders) = (tracer.clone(), self.debug_folders.clone());
            let fitter = thread::Builder::new()
                .name("probes".into())
                .spawn(move || Fitter::run(own, plug, folders, &ordered, reporter))?;
            let governor = Governor::new(self.budget, cost(&tracer), HORIZON, now());
            let (since, lack, has_failed, files) = Default::default();
            Ok(Running {
                tracer: tracer.clone(),
                tap,
                governor,
                orders,
                reports,
                fitter,
                since,
                lack,
                has_failed,
                files,
            })
        };
        match start() {
            Ok(running) => {
                running.order(first);
                self.running.push(running);
            }
            Err(error) => self.events.push(refusal(&tracer, &error, &self.sudo)),
        }
    }

    /// Starts timing `function`, or stops.
    pub fn toggle(&mut self, function: Text, watch: &Watch) {
        let tracer = Tracer::Calls(function);
        let timed = self.running.iter().filter(|running| matches!(running.tracer, Tracer::Calls(_))).count();
        if let Some(at) = self.running.iter().position(|running| running.tracer == tracer) {
            self.running.remove(at);
            self.events.push(tracing(&tracer, Tracing::Off(None), now()));
        } else if timed >= MAX_TIMED_FUNCTIONS {
            let reason = format!("{timed} functions are being timed already; stop one");
            self.events.push(tracing(&tracer, Tracing::Off(Some(reason.into())), now()));
        } else {
            self.add(tracer, Order::Open(watch.processes()));
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.running.iter().flat_map(|running| running.tap.descriptors())
    }

    /// Everything up to `time`, of the tracers and of `watch`.
    pub fn drain(&mut self, watch: &mut Watch, time: Nanos, out: &mut Vec<Event>) {
        let mut events = std::mem::take(&mut self.events);
        let governors = self.running.iter().map(|running| &running.governor).chain([&watch.governor]);
        let sharers = governors.filter(|governor| governor.is_short()).count();
        for running in &mut self.running {
            while let Ok(report) = running.reports.try_recv() {
                running.hear(report, &self.sudo, &mut events);
            }
            let records = running.tap.drain(running.since, time, &mut events);
            running
                .tap
                .new_callers()
                .into_iter()
                .for_each(|(pid, address)| running.order(Order::Caller(pid, address)));
            if running.governor.charge(records, sharers, time) {
                running.end_period(time, &mut events);
                running.order(if running.governor.is_paused {
                    Order::Close
                } else {
                    Order::Open(watch.processes())
                });
            }
            let lack = running.lack.take_if(|_| time >= self.patient_until);
            events.extend(lack.map(|reason| tracing(&running.tracer, Tracing::Off(Some(reason)), time)));
        }
        self.running.retain(|running| !running.has_failed);
        watch.drain(time, events, out);
        watch.govern(sharers, time, &mut self.events);
    }

    /// Follows the target's new files and processes.
    pub fn observe(&mut self, events: &[Event], watch: &Watch) {
        let mut has_strangers = false;
        for event in events {
            match &event.kind {
                EventKind::Fork { pid, .. } => _ = self.covered.insert(*pid),
                EventKind::Exit { tid } => {
                    self.covered.remove(&Pid(tid.0));
                    self.running.iter_mut().for_each(|running| running.tap.forget(Some(*tid)));
                }
                EventKind::Map { pid, mapping } => {
                    self.running.iter_mut().for_each(|running| running.mapped(*pid, mapping))
                }
                EventKind::Maps { pid, mappings } => {
                    has_strangers |= self.covered.insert(*pid) && watch.follows_group();
                    for running in &mut self.running {
                        mappings.iter().for_each(|mapping| running.mapped(*pid, mapping));
                    }
                }
                _ => {}
            }
        }
        // What enters a cgroup from outside has inherited nothing.
        for running in self.running.iter_mut().filter(|running| has_strangers && !running.governor.is_paused)
        {
            running.end_period(now(), &mut self.events);
            running.order(Order::Open(watch.processes()));
        }
    }

    /// Removes every probe, and says what was never found.
    pub fn finish(&mut self, out: &mut Vec<Event>) {
        out.append(&mut self.events);
        let ending: Vec<_> = self
            .running
            .drain(..)
            .map(|running| (running.tracer, running.reports, running.fitter, running.lack))
            .collect();
        for (tracer, reports, fitter, mut lack) in ending {
            let _ = fitter.join();
            for report in reports.try_iter() {
                match report {
                    Report::Lacking(reason) => lack = Some(reason),
                    Report::Opened(_) => {
                        lack = Some("the run was over before its code had been found".into())
                            .filter(|_| lack.is_some())
                    }
                    Report::Notice(notice) => out.push(EventKind::Notice(notice).at(now())),
                    Report::Failed(error) => out.push(refusal(&tracer, &error, &self.sudo)),
                    Report::Tracepoint(..) | Report::Ready => {}
                }
            }
            out.extend(lack.map(|reason| tracing(&tracer, Tracing::Off(Some(reason)), now())));
        }
    }
}
