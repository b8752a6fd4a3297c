//! Symbolizes frames on threads of their own, quick sources first. A frame gets its symbol at once, and
//! its inlined calls and lines when debug data has been read or even downloaded.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustc_hash::FxHashMap;

use super::debug::{DebugFileFinder, DebugInfo, Debuginfod};
use super::kernel::{KernelFunction, KernelSymbols};
use crate::model::{EventWriter, Function, Location, Marker, Module, Origin, Resolved, Text, Unnamed};
use crate::resolve::elf::{Binary, Symbol};
use crate::runtime;

const SYMBOL_THREAD_STACK_BYTES: usize = 2 << 20;

struct Request {
    frame: Location,
    /// The address to look up, which may be that of an earlier instruction than the frame's.
    address: u64,
    /// A frame in the kernel has no binary.
    binary: Option<Arc<Binary>>,
}

enum Outcome {
    Symbol(Symbol),
    Kernel(Option<KernelFunction>),
    /// Tells the user why a name may be missing.
    Notice(Text),
}

/// A request for user code passes through the last three stages in turn, until one has all there is to know.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Kernel,
    Symbols,
    Debug,
    Download,
}

struct Reply {
    stage: Stage,
    outcomes: Vec<(Location, Outcome)>,
    /// The requests for which the next stage may know better.
    passed_on: Vec<Request>,
}

struct StageThread {
    requests: Sender<Vec<Request>>,
    unanswered_batches: usize,
}

/// A kernel function that a sample has been seen in.
struct SeenKernelFunction {
    end: u64,
    first_address_seen: u64,
}

/// Each distinct frame is requested once, so the queues are no longer than the frame table.
pub struct Symbolizer {
    unsent_kernel: Vec<Request>,
    unsent_user: Vec<Request>,
    /// The threads, in the order of [`Stage`].
    stages: Vec<StageThread>,
    replies: Receiver<Reply>,
    /// The key is the address at which a function starts.
    kernel_functions: BTreeMap<u64, SeenKernelFunction>,
}

/// Adds the outcomes of a request, and says whether the next stage may know better.
trait Worker: FnMut(&Request, &mut Vec<Outcome>) -> bool {}
impl<F: FnMut(&Request, &mut Vec<Outcome>) -> bool> Worker for F {}

fn kernel_worker() -> impl Worker {
    let symbols = LazyCell::new(KernelSymbols::read);
    move |request: &Request, outcomes: &mut Vec<Outcome>| {
        outcomes.push(Outcome::Kernel(symbols.function(request.address)));
        false
    }
}

fn symbol_worker() -> impl Worker {
    |request: &Request, outcomes: &mut Vec<Outcome>| {
        if let Some(binary) = &request.binary {
            outcomes.push(Outcome::Symbol(binary.symbol(request.address)));
        }
        true
    }
}

fn debug_worker(finder: DebugFileFinder) -> impl Worker {
    let mut loaded = FxHashMap::<*const Binary, (Weak<Binary>, DebugInfo)>::default();
    move |request: &Request, outcomes: &mut Vec<Outcome>| {
        let Some(binary) = &request.binary else { return false };
        if !loaded.contains_key(&Arc::as_ptr(binary)) {
            loaded.retain(|_, (binary, _)| binary.strong_count() > 0);
        }
        let (_, info) = loaded
            .entry(Arc::as_ptr(binary))
            .or_insert_with(|| (Arc::downgrade(binary), DebugInfo::load(binary, &finder)));
        if let Some(symbol) = info.symbol(binary, &finder, request.address) {
            outcomes.push(Outcome::Symbol(symbol));
        }
        if let Some(servers) = &finder.servers {
            outcomes.extend(servers.take_failures().into_iter().map(Outcome::Notice));
        }
        !info.has_dwarf()
    }
}

fn start_stage<W: Worker>(
    stage: Stage,
    replies: Sender<Reply>,
    make_worker: impl FnOnce() -> W + Send + 'static,
) -> io::Result<StageThread> {
    let (requests, batches) = channel::<Vec<Request>>();
    let work = move || {
        let mut worker = make_worker();
        for mut batch in batches {
            // Neighbouring addresses are in the same unit of debug data, which is then read once.
            batch.sort_by_key(|request| request.address);
            let mut reply = Reply { stage, outcomes: Vec::new(), passed_on: Vec::new() };
            for request in batch {
                let mut outcomes = Vec::new();
                let passes_on = worker(&request, &mut outcomes);
                reply.outcomes.extend(outcomes.into_iter().map(|outcome| (request.frame, outcome)));
                if passes_on {
                    reply.passed_on.push(request);
                }
            }
            if replies.send(reply).is_err() {
                break;
            }
        }
    };
    let stack_bytes = match stage {
        Stage::Kernel | Stage::Symbols => SYMBOL_THREAD_STACK_BYTES,
        Stage::Debug | Stage::Download => DebugInfo::STACK_BYTES,
    };
    thread::Builder::new().name("symbolize".into()).stack_size(stack_bytes).spawn(work)?;
    Ok(StageThread { requests, unanswered_batches: 0 })
}

impl Symbolizer {
    pub fn start(debug_folders: Vec<PathBuf>) -> io::Result<Self> {
        let (reply, replies) = channel();
        let local = DebugFileFinder { folders: debug_folders.clone(), servers: None };
        let mut stages = vec![
            start_stage(Stage::Kernel, reply.clone(), kernel_worker)?,
            start_stage(Stage::Symbols, reply.clone(), symbol_worker)?,
            start_stage(Stage::Debug, reply.clone(), || debug_worker(local))?,
        ];
        if let Some(servers) = Debuginfod::from_environment() {
            let remote = DebugFileFinder { folders: debug_folders, servers: Some(servers) };
            stages.push(start_stage(Stage::Download, reply, || debug_worker(remote))?);
        }
        Ok(Self {
            unsent_kernel: Vec::new(),
            unsent_user: Vec::new(),
            stages,
            replies,
            kernel_functions: BTreeMap::new(),
        })
    }

    fn send(&mut self, stage: usize, requests: Vec<Request>) {
        if !requests.is_empty()
            && let Some(thread) = self.stages.get_mut(stage)
            && thread.requests.send(requests).is_ok()
        {
            thread.unanswered_batches += 1;
        }
    }

    /// Starts reading the kernel's symbols, so that they are ready for the first screen.
    pub fn prepare_kernel(&mut self) {
        self.request_kernel(Location::Marker(Marker::Kernel), 0);
        self.flush();
    }

    /// The kernel's code is not shown, so one address stands for all of a function. That makes far fewer stacks.
    pub fn kernel_stand_in(&self, address: u64) -> u64 {
        match self.kernel_functions.range(..=address).next_back() {
            Some((_, function)) if address < function.end => function.first_address_seen,
            _ => address,
        }
    }

    pub fn request_kernel(&mut self, frame: Location, address: u64) {
        self.unsent_kernel.push(Request { frame, address, binary: None });
    }

    /// Names `frame` after the code at `address` of `binary`.
    pub fn request(&mut self, frame: Location, address: u64, binary: &Arc<Binary>) {
        self.unsent_user.push(Request { frame, address, binary: Some(binary.clone()) });
    }

    pub fn flush(&mut self) {
        let kernel = std::mem::take(&mut self.unsent_kernel);
        self.send(Stage::Kernel as usize, kernel);
        let user = std::mem::take(&mut self.unsent_user);
        self.send(Stage::Symbols as usize, user);
    }

    /// Writes the names that are ready, and waits up to `timeout` for those from symbol tables.
    pub fn wait_for_symbols(&mut self, out: &mut EventWriter, timeout: Duration) {
        self.collect(out, Stage::Debug as usize, timeout);
    }

    /// Waits for debug data too, and says whether every request has been answered.
    pub fn wait_for_debug_data(&mut self, out: &mut EventWriter, timeout: Duration) -> bool {
        self.collect(out, self.stages.len(), timeout)
    }

    fn collect(&mut self, out: &mut EventWriter, awaited_stages: usize, timeout: Duration) -> bool {
        self.flush();
        let deadline = Instant::now() + timeout;
        loop {
            let is_done = self.stages[..awaited_stages].iter().all(|stage| stage.unanswered_batches == 0);
            let left =
                if is_done { Duration::ZERO } else { deadline.saturating_duration_since(Instant::now()) };
            let Ok(reply) = self.replies.recv_timeout(left) else { return is_done };
            self.stages[reply.stage as usize].unanswered_batches -= 1;
            self.send(reply.stage as usize + 1, reply.passed_on);
            for (frame, outcome) in reply.outcomes {
                self.write(out, reply.stage, frame, outcome);
            }
        }
    }

    fn write(&mut self, out: &mut EventWriter, stage: Stage, frame: Location, outcome: Outcome) {
        let Location::Native { module, address } = frame else { return };
        let module = out.module(module);
        let chain = match outcome {
            Outcome::Notice(notice) => return out.notice(notice),
            Outcome::Symbol(Symbol::Named(chain)) => {
                chain.into_iter().map(|(name, line)| (native_function(module, name), line)).collect()
            }
            Outcome::Symbol(Symbol::Unnamed(start)) => {
                vec![(Function::unnamed(module, start, Unnamed::Stripped), None)]
            }
            Outcome::Kernel(None) => vec![(Function::unnamed(module, None, Unnamed::HiddenKernel), None)],
            Outcome::Kernel(Some(found)) => {
                let seen = SeenKernelFunction { end: found.addresses.end, first_address_seen: address };
                self.kernel_functions.entry(found.addresses.start).or_insert(seen);
                let mut function = Function::named(module, found.name);
                if let Some(kernel_module) = found.module {
                    function.module = format!("{kernel_module} (kernel)").into();
                }
                vec![(function, None)]
            }
        };
        if stage == Stage::Symbols {
            out.define(Resolved::ProvisionalSymbols { location: frame, chain: chain.into() });
        } else {
            out.name(frame, chain);
        }
    }
}

fn native_function(module: &Module, name: Text) -> Function {
    let origin = if runtime::is_interpreter(&name) { Origin::Interpreter } else { module.origin };
    Function { origin, ..Function::named(module, name) }
}
