//! Reads a running JVM.

use std::sync::Arc;

use super::authorship::Authorship;
use super::code_cache::CodeCache;
use super::counters::{Collectors, Counters};
use super::methods::Methods;
use super::threads::Threads;
use super::vm_structs::VmStructs;
use super::walker::Walker;
use crate::model::{LockKind, Nanos, Tid};
use crate::runtime::image::Functions;
use crate::runtime::memory::{Fields, Memory};
use crate::runtime::{
    AttachError, Code, NativeFrame, Process, Reader, StackWords, Step, ThreadStack, WaitCause,
};

pub const VERSIONS: std::ops::RangeInclusive<u32> = 8..=25;
/// A thread is in one of these functions while it is blocked on a monitor.
pub const MONITOR_FUNCTIONS: [&str; 4] = [
    "_ZN13ObjectMonitor5enterE",
    "_ZN13ObjectMonitor6EnterIE",
    "_ZN13ObjectMonitor14enter_internalE",
    "_ZN13ObjectMonitor26enter_with_contention_markE",
];
/// A thread is in one of these while it is stopped at a safepoint, or waits for the collection that it has asked for.
pub const SAFEPOINT_FUNCTIONS: [&str; 4] = [
    "_ZN20SafepointSynchronize5blockE",
    "_ZN16LinuxWaitBarrier4waitE",
    "_ZN8VMThread7executeE",
    "_ZN8VMThread19wait_until_executedE",
];
/// `Thread.sleep` waits for a futex in this function, or in one whose name begins so.
pub const SLEEP_FUNCTIONS: [&str; 1] = ["JVM_Sleep"];
/// The frames of a blocked thread's calls into the JVM take no more stack than this.
const MAX_SEARCHED_BYTES: u64 = 2048;

pub struct JvmReader {
    memory: Arc<dyn Memory>,
    walker: Walker,
    threads: Threads,
    collectors: Collectors,
    monitor_functions: Functions,
    safepoint_functions: Functions,
    sleep_functions: Functions,
    /// The tables are kept until the counters have been read.
    starting: Option<VmStructs>,
}

impl JvmReader {
    pub fn attach(process: &Process) -> Result<Self, AttachError> {
        let memory = &*process.memory;
        let structs = VmStructs::read(process).ok_or(AttachError::NotReady)?;
        // The JVM has its code cache and its heap by the time that it lists its first thread.
        let threads = structs.variable(memory, "Threads::_number_of_threads").and_then(|count| count.u32(0));
        if threads == Some(0) {
            return Err(AttachError::NotReady);
        }
        let version = structs.java_version(memory).unwrap_or(0);
        let reader = VERSIONS.contains(&version).then(|| Self::new(process, structs, version)).flatten();
        reader.ok_or_else(|| AttachError::Unsupported(format!("Java {version}")))
    }

    fn new(process: &Process, structs: VmStructs, version: u32) -> Option<Self> {
        let memory = &*process.memory;
        let methods = Methods::new(process.memory.clone(), &structs, version)?;
        let code_cache = CodeCache::new(process, &structs, version)?;
        let call_stub_return = structs.variable(memory, "StubRoutines::_call_stub_return_address")?.u64(0)?;
        Some(Self {
            memory: process.memory.clone(),
            walker: Walker::new(process.memory.clone(), code_cache, methods, call_stub_return),
            threads: Threads::new(memory, &structs)?,
            collectors: Collectors::default(),
            monitor_functions: process.image.functions(&MONITOR_FUNCTIONS),
            safepoint_functions: process.image.functions(&SAFEPOINT_FUNCTIONS),
            sleep_functions: process.image.functions(&SLEEP_FUNCTIONS),
            starting: Some(structs),
        })
    }

    /// Reads the counters once the JVM has made them all, which is before it runs any of the program's code.
    fn read_counters(&mut self) {
        let memory = &*self.memory;
        let Some(structs) = self.starting.take_if(|structs| !Counters::are_pending(memory, structs)) else {
            return;
        };
        let counters = Counters::read(memory, &structs);
        self.walker.methods.authorship =
            Authorship::of_command(&counters.command(memory).unwrap_or_default());
        self.collectors = Collectors::of(memory, &counters);
    }
}

impl Reader for JvmReader {
    fn step(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Step> {
        self.read_counters();
        self.walker.code_cache.contains(frame.pc()).then(|| self.walker.step(frame, stack))
    }

    fn explain_wait(&mut self, stack: &ThreadStack, _futex: u64) -> Option<WaitCause> {
        let native = || stack.frames.iter().take_while(|frame| frame.code != Code::Generated);
        let is_among = |frame: &NativeFrame, functions: &Functions| matches!(frame.code, Code::Runtime(address) if functions.contains(address));
        if native().any(|frame| is_among(frame, &self.safepoint_functions)) {
            return Some(WaitCause::Collection);
        }
        if native().any(|frame| is_among(frame, &self.sleep_functions)) {
            return Some(WaitCause::Sleep);
        }
        let outermost =
            native().enumerate().filter(|(_, frame)| is_among(frame, &self.monitor_functions)).last()?.0;
        self.threads.note_pending_monitor(&*self.memory, stack.tid);
        // The monitor is `this` in those frames, so their callees have saved it on the stack.
        let start = stack.frames.first()?.sp();
        let end = stack.frames.get(outermost + 1)?.sp().min(start.saturating_add(MAX_SEARCHED_BYTES));
        let mut words = (start..end).step_by(8).filter_map(stack.words);
        words.find_map(|address| {
            Some(WaitCause::Lock {
                address,
                name: self.threads.monitor_name(address)?.clone(),
                kind: LockKind::Monitor,
                owner_word: self.threads.owner_word(address),
            })
        })
    }

    fn lock_owner(&mut self, monitor: u64, owner: u64) -> Option<Tid> {
        self.threads.owner(&*self.memory, monitor, owner)
    }

    fn thread_name(&mut self, tid: Tid) -> Option<String> {
        self.threads.name(&*self.memory, tid)
    }

    fn pauses(&mut self) -> Vec<Nanos> {
        self.collectors.pauses(&*self.memory)
    }

    fn expire(&mut self) {
        self.walker.expire();
        self.threads.expire();
    }
}
