//! The tracers of function calls, allocations and system calls, as the event loop sees them. Each has
//! an attacher thread that finds where its uprobes go, and a controller thread that turns it on and
//! off. The event loop reads its records.

mod attacher;
mod uprobe_resolver;

use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;

use self::attacher::{AttacherReport, AttacherRequest, ProbeAttacher, TraceTarget};
use super::Settings;
use crate::model::{Event, EventKind, FileId, Mapping, Nanos, Observation, Pid, Text, Tracer, Tracing};
use crate::process::{ProcessTable, Selector};
use crate::source::tracefs::{Tracefs, teardown};
use crate::source::uprobe::{
    ControllerCommand, ControllerHandle, ControllerStatus, TracepointReader, TracerController,
};
use crate::source::{Context, Message, Source, SourceSettings, TracerBudget, now, tracing_gap};
use crate::sys::waker::Waker;

const MAX_TIMED_FUNCTIONS: usize = 8;
/// How long a launched command has to map the code that is looked for.
const MAPPING_TIMEOUT: Nanos = Nanos::SECOND;

/// Stops the controller when it is dropped, even while the attacher is busy reading debug data.
struct ControllerOwner(ControllerHandle);

impl Drop for ControllerOwner {
    fn drop(&mut self) {
        self.0.send(ControllerCommand::Stop);
    }
}

struct RunningTracer {
    tracer: Tracer,
    reader: TracepointReader,
    controller: ControllerOwner,
    status: Receiver<ControllerStatus>,
    /// The controller wakes the event loop with this when the rings should be read.
    waker: Arc<Waker>,
    /// This is `None` once the attacher has been told to end.
    requests: Option<Sender<AttacherRequest>>,
    reports: Receiver<AttacherReport>,
    controller_thread: Option<JoinHandle<()>>,
    attacher_thread: Option<JoinHandle<()>>,
    /// Why nothing is traced. The user has yet to be told, since the code may still be mapped.
    not_found: Option<Text>,
    /// The user has seen it trace, or has been told why it does not.
    is_explained: bool,
    has_failed: bool,
    /// The files that the attacher has been told of.
    files: FxHashSet<FileId>,
}

pub struct Tracers {
    running: Vec<RunningTracer>,
    /// The processes that have events, of their own or inherited.
    covered: FxHashSet<Pid>,
    /// The events to report at the next drain.
    events: Vec<Event>,
    /// Until this time, code that has not been found is not reported as missing.
    mapping_deadline: Nanos,
    budget: Arc<TracerBudget>,
    /// The target is every process, which is too much to put probes in.
    is_of_all: bool,
    debug_folders: Vec<PathBuf>,
    sudo: Text,
}

fn tracing(tracer: &Tracer, state: Tracing, time: Nanos) -> Event {
    Observation::Tracing { tracer: tracer.clone(), state }.at(time)
}

fn failure_event(tracer: &Tracer, error: &io::Error, sudo: &Text) -> Event {
    log::warn!("cannot {}: {error}", tracer.task());
    tracing(tracer, Tracing::Off(Some(tracing_gap(error, sudo).advice().into())), now())
}

impl RunningTracer {
    fn start(
        tracer: Tracer,
        target: TraceTarget,
        budget: Arc<TracerBudget>,
        folders: Vec<PathBuf>,
    ) -> io::Result<Self> {
        Tracefs::open()?;
        let (reader, tracepoint_events) = TracepointReader::new(tracer.clone())?;
        let waker = Arc::new(Waker::new()?);
        let (status_sender, status) = channel();
        let (controller, controller_thread) =
            TracerController::spawn(tracer.clone(), tracepoint_events, budget, status_sender, waker.clone())?;
        controller.send(ControllerCommand::Follow(match &target {
            TraceTarget::Running(pids) => pids.clone(),
            TraceTarget::Held(pid, _) => vec![*pid],
        }));

        let (requests, request_receiver) = channel();
        let (reporter, reports) = channel();
        let attacher = ProbeAttacher { controller: controller.clone(), reports: reporter };
        let attached = tracer.clone();
        let attacher_thread = thread::Builder::new()
            .name("probes".into())
            .spawn(move || attacher.run(attached, &target, folders, &request_receiver))?;
        Ok(Self {
            tracer,
            reader,
            controller: ControllerOwner(controller),
            status,
            waker,
            requests: Some(requests),
            reports,
            controller_thread: Some(controller_thread),
            attacher_thread: Some(attacher_thread),
            not_found: None,
            is_explained: false,
            has_failed: false,
            files: FxHashSet::default(),
        })
    }

    fn tell_attacher(&self, request: AttacherRequest) {
        if let Some(requests) = &self.requests {
            let _ = requests.send(request);
        }
    }

    fn fail(&mut self, error: &io::Error, sudo: &Text, out: &mut Vec<Event>) {
        self.has_failed = true;
        self.not_found = None;
        out.push(failure_event(&self.tracer, error, sudo));
    }

    fn read_attacher_reports(&mut self, sudo: &Text, out: &mut Vec<Event>) {
        while let Ok(report) = self.reports.try_recv() {
            match report {
                AttacherReport::Tracepoint(id, layout) => {
                    self.reader.add_tracepoint(id, layout);
                    self.not_found = None;
                }
                AttacherReport::NotFound(reason) => self.not_found = Some(reason),
                AttacherReport::Notice(notice) => out.push(Observation::Notice(notice).at(now())),
                AttacherReport::Failed(error) => self.fail(&error, sudo, out),
            }
        }
    }

    fn handle_status(&mut self, status: ControllerStatus, sudo: &Text, out: &mut Vec<Event>) {
        match status {
            ControllerStatus::Ready => {}
            ControllerStatus::Opened(time) => {
                self.is_explained = true;
                self.reader.begin_period(time);
                out.push(tracing(&self.tracer, Tracing::On, time));
            }
            ControllerStatus::Paused(time) => {
                self.reader.end_period(time);
                out.push(tracing(&self.tracer, Tracing::Paused, time));
            }
            ControllerStatus::HitCosts(time, prices) => out.push(Observation::HitCosts(prices).at(time)),
            ControllerStatus::MissedEvents(time, unseen) => {
                let unseen = self.reader.records_to_events(unseen);
                out.push(Observation::MissedEvents { tracer: self.tracer.clone(), unseen }.at(time));
            }
            ControllerStatus::Partial => {
                let task = self.tracer.task();
                let notice = format!(
                    "cannot {task} on so many threads and CPUs at once, so only the busiest threads are traced"
                );
                out.push(Observation::Notice(notice.into()).at(now()));
            }
            ControllerStatus::Failed(error) => self.fail(&error, sudo, out),
        }
    }

    fn drain(&mut self, time: Nanos, sudo: &Text, out: &mut Vec<Event>) {
        self.waker.reset();
        while let Ok(status) = self.status.try_recv() {
            self.handle_status(status, sudo, out);
        }
        self.read_attacher_reports(sudo, out);
        self.reader.drain(time, out);
        for (pid, address) in self.reader.new_callers() {
            self.tell_attacher(AttacherRequest::Caller(pid, address));
        }
    }

    fn mapped(&mut self, pid: Pid, mapping: &Mapping) {
        if self.files.insert(mapping.file) {
            self.tell_attacher(AttacherRequest::Mapped(pid, mapping.clone()));
        }
    }

    /// Waits for the controller, which has been told to stop, and ends the attacher.
    /// If nothing was traced, this reports why.
    fn finish(mut self, sudo: &Text, out: &mut Vec<Event>) {
        let _ = self.controller_thread.take().map(JoinHandle::join);
        // The uprobes' definitions end with the attacher, and the controller may have needed them until now.
        self.requests = None;
        let _ = self.attacher_thread.take().map(JoinHandle::join);
        self.read_attacher_reports(sudo, out);
        while let Ok(status) = self.status.try_recv() {
            if let ControllerStatus::Failed(error) = status {
                self.fail(&error, sudo, out);
            }
        }
        if !self.is_explained && !self.has_failed {
            let reason = self.not_found.unwrap_or_else(|| "the run was over before tracing had begun".into());
            out.push(tracing(&self.tracer, Tracing::Off(Some(reason)), now()));
        }
    }
}

impl Tracers {
    /// With a `program`, the only root is held before it execs that, and is traced from its first instruction.
    pub fn start(settings: &Settings, target: &SourceSettings, program: Option<PathBuf>) -> Self {
        let roots = &target.roots;
        let mut tracers = Self {
            running: Vec::new(),
            covered: roots.iter().copied().collect(),
            events: Vec::new(),
            mapping_deadline: Nanos::ZERO,
            budget: target.tracer_budget.clone(),
            is_of_all: target.selector.as_ref().is_some_and(Selector::is_all),
            debug_folders: settings.debug_folders.clone(),
            sudo: settings.sudo.clone(),
        };
        let Some((&root, program)) = roots.first().zip(program) else {
            // The roots' children may run other programs, and those come with the first events.
            for tracer in &settings.tracers {
                tracers.add(tracer.clone(), TraceTarget::Running(roots.to_vec()));
            }
            return tracers;
        };
        for tracer in &settings.tracers {
            tracers.add(tracer.clone(), TraceTarget::Held(root, program.clone()));
        }
        for running in &mut tracers.running {
            while let Some(status) =
                running.status.recv().ok().filter(|status| !matches!(status, ControllerStatus::Ready))
            {
                running.handle_status(status, &tracers.sudo, &mut tracers.events);
            }
        }
        tracers.mapping_deadline = now() + MAPPING_TIMEOUT;
        tracers
    }

    fn add(&mut self, tracer: Tracer, target: TraceTarget) {
        match RunningTracer::start(tracer.clone(), target, self.budget.clone(), self.debug_folders.clone()) {
            Ok(running) => self.running.push(running),
            Err(error) => self.events.push(failure_event(&tracer, &error, &self.sudo)),
        }
    }

    /// Starts timing `function`, or stops if it is being timed.
    fn toggle(&mut self, function: Text, table: &ProcessTable) {
        let tracer = Tracer::Calls(function);
        let timed = self.running.iter().filter(|running| matches!(running.tracer, Tracer::Calls(_))).count();
        if let Some(at) = self.running.iter().position(|running| running.tracer == tracer) {
            self.running.remove(at);
            self.events.push(tracing(&tracer, Tracing::Off(None), now()));
        } else if self.is_of_all {
            let reason = "the target is every process; attach to the one that has this function";
            self.events.push(tracing(&tracer, Tracing::Off(Some(reason.into())), now()));
        } else if timed >= MAX_TIMED_FUNCTIONS {
            let reason = format!("{timed} functions are being timed already; stop one");
            self.events.push(tracing(&tracer, Tracing::Off(Some(reason.into())), now()));
        } else {
            self.add(tracer, TraceTarget::Running(table.processes()));
        }
    }
}

impl Source for Tracers {
    fn descriptors(&self, descriptors: &mut Vec<RawFd>) {
        descriptors.extend(self.running.iter().map(|running| running.waker.descriptor()));
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    fn drain(&mut self, context: &mut Context) {
        let time = context.time;
        context.out.append(&mut self.events);
        for running in &mut self.running {
            running.drain(time, &self.sudo, &mut context.out);
            if let Some(reason) = running.not_found.take_if(|_| time >= self.mapping_deadline) {
                running.is_explained = true;
                context.out.push(tracing(&running.tracer, Tracing::Off(Some(reason)), time));
            }
        }
        self.running.retain(|running| !running.has_failed);
    }

    fn handle(&mut self, message: &Message, context: &mut Context) {
        if let Message::ToggleTiming(function) = message {
            self.toggle(function.clone(), &context.table);
        }
    }

    /// Follows the target's new files and processes.
    fn observe(&mut self, events: &[Event], table: &ProcessTable) {
        if self.is_of_all {
            return;
        }
        let mut has_changed = false;
        let mut has_uncovered = false;
        for event in events {
            match &event.kind {
                EventKind::Fork { pid, .. } => has_changed |= self.covered.insert(*pid),
                EventKind::Exit { tid } => {
                    has_changed |= self.covered.remove(&Pid(tid.0));
                    for running in &mut self.running {
                        running.reader.forget(*tid);
                    }
                }
                EventKind::Map { pid, mapping } => {
                    for running in &mut self.running {
                        running.mapped(*pid, mapping);
                    }
                }
                EventKind::Maps { pid, mappings } => {
                    let is_new = self.covered.insert(*pid);
                    has_changed |= is_new;
                    // A process that joins the target from outside has inherited no events.
                    has_uncovered |= is_new && table.has_selector();
                    for running in &mut self.running {
                        for mapping in mappings {
                            running.mapped(*pid, mapping);
                        }
                    }
                }
                _ => {}
            }
        }
        if !has_changed {
            return;
        }
        for running in &self.running {
            running.controller.0.send(ControllerCommand::Follow(table.processes()));
            if has_uncovered {
                running.controller.0.send(ControllerCommand::Reopen);
            }
        }
    }

    /// Removes every uprobe, and reports the functions that were never found.
    fn finish(&mut self, context: &mut Context) {
        let out = &mut context.out;
        out.append(&mut self.events);
        for running in &self.running {
            running.controller.0.send(ControllerCommand::Stop);
        }
        for running in self.running.drain(..) {
            running.finish(&self.sudo, out);
        }
        teardown::await_background();
    }
}
