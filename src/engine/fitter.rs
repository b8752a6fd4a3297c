//! The thread that puts one tracer on the target and takes it off. Reading symbols, and opening and
//! closing events, take too long for the pump.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};

use super::prober::Prober;
use crate::model::{Mapping, Nanos, Pid, Text, Tracer};
use crate::source::now;
use crate::source::trace::{Plug, Shape, Tracefs};
use crate::target::process;

pub enum Order {
    /// Trace these processes and their descendants anew.
    Open(Vec<Pid>),
    /// The same for a child that is held before it runs this program.
    OpenOnExec(Pid, PathBuf),
    Close,
    Mapped(Pid, Mapping),
    /// The timed function was called from there.
    Caller(Pid, u64),
}

pub enum Report {
    Tracepoint(u64, Shape),
    /// Every thread is traced since then.
    Opened(Nanos),
    /// The first order has been carried out, with or without anything to trace.
    Ready,
    /// Why nothing is traced so far. A file that is mapped later may change that.
    Lacking(Text),
    Notice(Text),
    Failed(io::Error),
}

pub struct Fitter {
    /// It is dropped first: a probe that has events cannot be removed.
    plug: Plug,
    prober: Option<Prober>,
    tracepoints: Vec<u64>,
    /// Absent during a pause.
    pids: Option<Vec<Pid>>,
    reports: Sender<Report>,
}

impl Fitter {
    /// Returns once `orders` has been closed, and every probe is gone.
    pub fn run(
        tracer: Tracer,
        plug: Plug,
        debug_folders: Vec<PathBuf>,
        orders: &Receiver<Order>,
        reports: Sender<Report>,
    ) {
        let mut fitter = Self { plug, prober: None, tracepoints: Vec::new(), pids: None, reports };
        if let Err(error) = fitter.serve(tracer, debug_folders, orders) {
            fitter.report(Report::Failed(error));
        }
    }

    fn report(&self, report: Report) {
        let _ = self.reports.send(report);
    }

    fn add(&mut self, id: u64, shape: Shape) {
        self.tracepoints.push(id);
        self.report(Report::Tracepoint(id, shape));
    }

    fn serve(
        &mut self,
        tracer: Tracer,
        debug_folders: Vec<PathBuf>,
        orders: &Receiver<Order>,
    ) -> io::Result<()> {
        if tracer == Tracer::Syscalls {
            let tracefs = Tracefs::open()?;
            let (enter, exit) = ("raw_syscalls/sys_enter", "raw_syscalls/sys_exit");
            self.add(tracefs.id(enter)?, Shape::SyscallEnter(tracefs.offset(enter, "id")?));
            self.add(tracefs.id(exit)?, Shape::SyscallExit(tracefs.offset(exit, "id")?));
        } else {
            self.prober = Some(Prober::new(tracer, debug_folders)?);
        }
        for (round, first) in orders.iter().enumerate() {
            let (mut open, mut on_exec) = (self.tracepoints.len(), false);
            for order in [first].into_iter().chain(orders.try_iter()) {
                on_exec |= matches!(order, Order::OpenOnExec(..));
                if self.obey(order, round == 0) {
                    self.plug.close();
                    open = 0;
                }
            }
            if let Some((id, shape)) = self.prober.as_mut().map(Prober::define).transpose()?.flatten() {
                self.add(id, shape);
            }
            if let Some(pids) = self.pids.as_ref().filter(|_| open < self.tracepoints.len()) {
                self.plug.open(&self.tracepoints[open..], pids, on_exec)?;
                if open == 0 {
                    self.report(Report::Opened(now()));
                }
            }
            if round == 0 {
                self.report(Report::Ready);
            }
            let (notices, lack) = self.prober.as_mut().map(Prober::review).unwrap_or_default();
            notices
                .into_iter()
                .map(Report::Notice)
                .chain(lack.map(Report::Lacking))
                .for_each(|report| self.report(report));
        }
        Ok(())
    }

    /// Says whether the events that are open have to be closed.
    fn obey(&mut self, order: Order, is_first: bool) -> bool {
        let mut prober = self.prober.iter_mut();
        self.pids = match order {
            Order::Open(pids) => {
                if let Some(prober) = prober.next().filter(|_| is_first) {
                    for &pid in &pids {
                        process::mappings(pid)
                            .iter()
                            .flatten()
                            .for_each(|mapping| prober.examine_mapping(pid, mapping));
                    }
                }
                Some(pids)
            }
            Order::OpenOnExec(pid, program) => {
                prober.for_each(|prober| prober.examine_command(pid, &program));
                Some(vec![pid])
            }
            Order::Close => None,
            Order::Mapped(pid, mapping) => {
                prober.for_each(|prober| prober.examine_mapping(pid, &mapping));
                return false;
            }
            Order::Caller(pid, address) => {
                prober.for_each(|prober| _ = prober.examine_caller(pid, address));
                return false;
            }
        };
        true
    }
}
