//! While the target is queued, measures the other processes that run on its CPUs.
//!
//! That reads files of processes which have nothing to do with the target, so it has a thread of its own.

use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::{io, thread};

use rustc_hash::FxHashSet;

use super::{Context, Source, now};
use crate::model::{Event, EventKind, Nanos, Neighbour, Neighbours, Observation, Pid, Stat};
use crate::process::machine::{Account, Ledger, ProcFs};
use crate::process::{ProcessTable, proc, redact};
use crate::sys::clock;

/// The target counts as queued if it has waited for this long since the last poll, and for a fifth of the time in
/// which it could run.
const LEAST_QUEUED: Nanos = Nanos::millis(20);
/// A scan is followed by a pause of this many times its CPU time.
const PAUSE_FACTOR: u64 = 200;
/// A process with less than this part of a core is left out.
const NEGLIGIBLE: f64 = 0.02;

struct ScanRequest {
    /// The target's processes, and the supervisors that wait for them.
    target: FxHashSet<Pid>,
    cpus: Vec<u32>,
    /// The target has been queued at every poll since the last request.
    is_continued: bool,
}

#[derive(Default)]
pub struct NeighbourScanner {
    scanner: Option<(SyncSender<ScanRequest>, Receiver<Neighbours>)>,
    /// The target's times since the last poll, and the CPUs that it may use.
    ran: u64,
    queued: u64,
    cpus: Vec<u32>,
    was_queued: bool,
}

impl NeighbourScanner {
    fn request(&mut self, request: ScanRequest) -> io::Result<()> {
        if self.scanner.is_none() {
            let (requests, received) = sync_channel(1);
            let (out, results) = channel();
            thread::Builder::new().name("neighbours".into()).spawn(move || serve(&received, &out))?;
            self.scanner = Some((requests, results));
        }
        if let Some((requests, _)) = &self.scanner {
            self.was_queued |= requests.try_send(request).is_ok();
        }
        Ok(())
    }
}

impl Source for NeighbourScanner {
    fn observe(&mut self, events: &[Event], _: &ProcessTable) {
        for event in events {
            match &event.kind {
                EventKind::Observed(Observation::Used { usage, .. }) => {
                    self.ran += usage.cpu();
                    self.queued += usage[Stat::Queued];
                }
                EventKind::Observed(Observation::Allowed(cpus)) => self.cpus.clone_from(cpus),
                _ => {}
            }
        }
    }

    fn poll(&mut self, context: &mut Context) {
        for neighbours in self.scanner.iter().flat_map(|(_, results)| results.try_iter()) {
            context.report(Observation::Neighbours(neighbours.into()));
        }
        let ran = std::mem::take(&mut self.ran);
        let queued = std::mem::take(&mut self.queued);
        if queued < LEAST_QUEUED.0 || queued * 4 < ran || context.ending.is_some() {
            self.was_queued = false;
            return;
        }
        let mut target = FxHashSet::from_iter(context.table.processes());
        target.extend(context.table.scanner().supervisors());
        let request = ScanRequest { target, cpus: self.cpus.clone(), is_continued: self.was_queued };
        if let Err(error) = self.request(request) {
            log::warn!("cannot look for the target's neighbours: {error}");
        }
    }
}

fn serve(requests: &Receiver<ScanRequest>, out: &Sender<Neighbours>) {
    let mut ledger = Ledger::default();
    let mut scanned_at = None;
    let mut next_scan = Nanos::ZERO;
    for request in requests {
        if !request.is_continued {
            scanned_at = None;
        }
        let time = now();
        if time < next_scan {
            continue;
        }
        let cpu = clock::thread_cpu();
        ledger.scan(&ProcFs { reads_disk_bytes: false });
        if let Some(earlier) = scanned_at.replace(time) {
            let _ = out.send(neighbours(&ledger, &request, time - earlier));
            next_scan = time + Nanos(Nanos::from(clock::thread_cpu() - cpu).0 * PAUSE_FACTOR);
        }
    }
}

fn neighbours(ledger: &Ledger, request: &ScanRequest, measured: Nanos) -> Neighbours {
    let mut processes = Vec::new();
    for (pid, account) in ledger.accounts() {
        let is_notable = account.cpu().seconds() >= measured.seconds() * NEGLIGIBLE;
        if !is_notable || ledger.lineage(pid).any(|ancestor| request.target.contains(&ancestor)) {
            continue;
        }
        let part = part_on_cpus(pid, account, &request.cpus);
        if part > 0.0 {
            let name = redact::thread_name(pid, pid.main_thread(), account.facts.name.as_str().into());
            processes.push(Neighbour { pid, name, cpu: Nanos((account.cpu().0 as f64 * part) as u64) });
        }
    }
    let mut neighbours = Neighbours { measured, processes };
    neighbours.keep_busiest();
    neighbours
}

/// About what part of a process's CPU time was on `cpus`. The kernel tells only where each thread ran last.
fn part_on_cpus(pid: Pid, account: &Account, cpus: &[u32]) -> f64 {
    let mut places = Vec::new();
    if account.facts.threads > 1 {
        let running = proc::threads(pid)
            .filter_map(|tid| proc::thread_stat(pid, tid).ok())
            .filter(|stat| stat.state == 'R');
        places.extend(running.filter_map(|stat| stat.processor).map(|cpu| cpu as u32));
    }
    if places.is_empty() {
        places.extend(account.facts.last_cpu);
    }
    places.iter().filter(|cpu| cpus.contains(cpu)).count() as f64 / places.len().max(1) as f64
}
