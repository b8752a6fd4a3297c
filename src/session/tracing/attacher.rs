//! The attacher thread, which finds where one tracer needs uprobes, defines them, and hands their tracepoints to
//! its controller. Reading symbols takes too long for the event loop and for the controller.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};

use super::uprobe_resolver::UprobeResolver;
use crate::model::{Mapping, Pid, Text, Tracer};
use crate::process::proc;
use crate::source::tracefs::Tracefs;
use crate::source::uprobe::{ControllerCommand, ControllerHandle, RecordLayout, Tracepoint};

/// What there is to trace at first.
pub enum TraceTarget {
    Running(Vec<Pid>),
    /// A child that is held before it execs this program.
    Held(Pid, PathBuf),
}

pub enum AttacherRequest {
    Mapped(Pid, Mapping),
    /// The timed function was called from this address.
    Caller(Pid, u64),
}

pub enum AttacherReport {
    Tracepoint(u64, RecordLayout),
    /// Why nothing is traced so far. A file that is mapped later may change that.
    NotFound(Text),
    Notice(Text),
    Failed(io::Error),
}

pub struct ProbeAttacher {
    pub controller: ControllerHandle,
    pub reports: Sender<AttacherReport>,
}

impl ProbeAttacher {
    /// Returns once `requests` has been closed, and every probe's definition is gone.
    pub fn run(
        self,
        tracer: Tracer,
        target: &TraceTarget,
        debug_folders: Vec<PathBuf>,
        requests: &Receiver<AttacherRequest>,
    ) {
        let mut resolver = None;
        let result = match tracer {
            Tracer::Syscalls => self.attach_syscall_tracepoints(target),
            _ => UprobeResolver::new(tracer, debug_folders)
                .and_then(|new| self.attach_uprobes(resolver.insert(new), target, requests)),
        };
        if let Err(error) = result {
            self.report(AttacherReport::Failed(error));
            // Dropping the resolver waits until the controller has closed its events.
            self.controller.send(ControllerCommand::Stop);
        }
    }

    fn report(&self, report: AttacherReport) {
        let _ = self.reports.send(report);
    }

    fn add(&self, tracepoint: Tracepoint, is_late: bool) {
        self.report(AttacherReport::Tracepoint(tracepoint.id, tracepoint.layout));
        self.controller.send(ControllerCommand::Add { tracepoint, is_late });
    }

    fn start(&self, target: &TraceTarget) {
        self.controller.send(ControllerCommand::Start { on_exec: matches!(target, TraceTarget::Held(..)) });
    }

    fn attach_syscall_tracepoints(&self, target: &TraceTarget) -> io::Result<()> {
        for tracepoint in Tracepoint::syscalls(&Tracefs::open()?)? {
            self.add(tracepoint, false);
        }
        self.start(target);
        Ok(())
    }

    fn attach_uprobes(
        &self,
        resolver: &mut UprobeResolver,
        target: &TraceTarget,
        requests: &Receiver<AttacherRequest>,
    ) -> io::Result<()> {
        match target {
            TraceTarget::Held(pid, program) => resolver.examine_command(*pid, program),
            TraceTarget::Running(pids) => {
                for &pid in pids {
                    let mappings = proc::mappings(pid).inspect_err(|error| {
                        log::warn!(
                            "cannot read the mappings of process {pid} to find its uprobe sites: {error}"
                        );
                    });
                    for mapping in mappings.unwrap_or_default() {
                        resolver.examine_mapping(pid, &mapping);
                    }
                }
            }
        }
        for tracepoint in resolver.define()? {
            self.add(tracepoint, false);
        }
        self.start(target);
        self.review(resolver);

        for first in requests {
            let batch = Vec::from_iter([first].into_iter().chain(requests.try_iter()));
            for request in &batch {
                if let AttacherRequest::Mapped(pid, mapping) = request {
                    resolver.examine_mapping(*pid, mapping);
                }
            }
            // A call whose return site has no uprobe yet is still counted, but a call in a new file is not.
            let is_late = resolver.has_found();
            for request in &batch {
                if let AttacherRequest::Caller(pid, address) = request {
                    resolver.examine_caller(*pid, *address);
                }
            }
            for tracepoint in resolver.define()? {
                self.add(tracepoint, is_late);
            }
            self.review(resolver);
        }
        Ok(())
    }

    fn review(&self, resolver: &mut UprobeResolver) {
        let (notices, not_found) = resolver.review();
        for notice in notices {
            self.report(AttacherReport::Notice(notice));
        }
        if let Some(reason) = not_found {
            self.report(AttacherReport::NotFound(reason));
        }
    }
}
