//! Reads a running Ruby: it steps over YJIT's code, and tells waits for the VM lock from others.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::interpreter::CRuby;
use super::layout::Layout;
use crate::model::{LockKind, Registers};
use crate::runtime::interpreter::Joiner;
use crate::runtime::map_entry::STUBS;
use crate::runtime::{
    AttachError, Code, CompiledCode, Image, InterpretedFrames, ManagedFrame, NativeFrame, Process, Reader,
    StackWords, Step, ThreadStack, WaitCause,
};

/// On entry, YJIT's code pushes r13, r12 and rbx in this order.
const SAVED_REGISTERS: [u16; 3] = [13, 12, 3];
/// It pushes no more than this, with a frame pointer and the registers that it saves around a call.
const MAX_PUSHED_WORDS: u64 = 16;
/// A wait is known by this many of its innermost return addresses in Ruby's binary.
const WAIT_SITE_FRAMES: usize = 3;
/// A thread that is found asleep outweighs this many that are ready, since a brief sleep has often ended by then.
const SLEEP_VOTES: i32 = 4;
const MAX_VOTES: i32 = 50;
const PAGE: u64 = 4096;
const LONGEST_INSTRUCTION: u64 = 15;
const MAX_CACHED: usize = 4096;

pub struct RubyReader {
    joiner: Joiner<CRuby>,
    image: Image,
    compiled: Arc<ManagedFrame>,
    /// This tells the code from that of a fork, which has the same addresses.
    code_identity: u64,
    /// Whether each address in the process follows an indirect call in Ruby's binary.
    return_addresses: FxHashMap<u64, bool>,
    /// For each place that threads wait at, how much more often they were ready to run there than not.
    wait_sites: FxHashMap<Vec<u64>, i32>,
}

impl RubyReader {
    pub fn attach(process: &Process) -> Result<Self, AttachError> {
        let ruby = CRuby::new(process, Layout::of(&process.image)?);
        Ok(Self {
            joiner: Joiner::new(ruby, process.memory.clone(), process.poller.clone()),
            image: process.image.clone(),
            compiled: ManagedFrame::new([STUBS.code("YJIT code", None)], None),
            code_identity: RandomState::new().hash_one(0),
            return_addresses: FxHashMap::default(),
            wait_sites: FxHashMap::default(),
        })
    }

    /// Whether Ruby's binary has `call REGISTER` just before `pc`, which is how it enters compiled code.
    fn enters_compiled_code(&mut self, pc: u64) -> bool {
        let address = pc.wrapping_sub(self.image.bias);
        if self.image.file.function_range(address).is_none() {
            return false;
        }
        let is_call = || {
            matches!(
                self.image.file.constants(address.wrapping_sub(2), 2).as_deref(),
                Some([0xff, 0xd0..=0xd7])
            )
        };
        *self.return_addresses.entry(pc).or_insert_with(is_call)
    }

    fn caller_of_compiled(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Registers> {
        let mut words = (0..MAX_PUSHED_WORDS)
            .map(|index| frame.sp().wrapping_add(index * 8))
            .map_while(|slot| Some((slot, stack(slot)?)));
        let (slot, pc) = words.find(|&(_, word)| self.enters_compiled_code(word))?;
        // With a frame pointer, that is pushed twice first.
        let has_fp = frame.fp() == slot.wrapping_sub(8);
        let fp = if has_fp { stack(frame.fp())? } else { frame.fp() };
        let mut caller = Registers::of_frame(pc, slot.checked_add(8)?, fp);
        for (register, index) in SAVED_REGISTERS.into_iter().zip(if has_fp { 3.. } else { 1.. }) {
            caller.set(
                register,
                Some(slot.wrapping_sub(index * 8)).filter(|&at| at >= frame.sp()).and_then(stack),
            );
        }
        Some(caller)
    }
}

impl Reader for RubyReader {
    /// One native frame runs any number of compiled methods, which jump to each other.
    fn step(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Step> {
        let caller = (frame.code == Code::Generated).then(|| self.caller_of_compiled(frame, stack))??;
        // Where its pieces begin and end is not known, so it is disassembled by the page.
        let page = frame.pc() / PAGE * PAGE;
        let code =
            CompiledCode::new(page..page.saturating_add(PAGE + LONGEST_INSTRUCTION), self.code_identity);
        Some(Step {
            frame: Some(self.compiled.clone()),
            code: Some(code),
            caller: Some(caller),
            is_in_helper: false,
        })
    }

    fn has_own_stack(&self) -> bool {
        true
    }

    fn interpreted_frames(&mut self, stack: &ThreadStack) -> Vec<InterpretedFrames> {
        self.joiner.interpreted_frames(stack)
    }

    fn renamed_frames(&mut self) -> Vec<ManagedFrame> {
        self.joiner.renamed_frames()
    }

    /// A fiber has its virtual machine's stack above its native one, and up to 3.2 a thread has it in one of its first
    /// frames. That is a megabyte, which no sample can hold.
    fn is_thread_start(&mut self, frame: &NativeFrame) -> bool {
        matches!(frame.code, Code::Runtime(_))
            && self.joiner.with(|ruby, _| ruby.is_below_own_stack(frame.sp()))
    }

    /// Each thread waits for the lock on a condition of its own, on which it also sleeps. Its state tells which, but
    /// is read late, so the places in Ruby's code that it waits at are judged by all their waits.
    fn explain_wait(&mut self, stack: &ThreadStack, futex: u64) -> Option<WaitCause> {
        let outside_libc = stack.frames.iter().skip_while(|frame| frame.code == Code::Other);
        let in_runtime = outside_libc
            .map_while(|frame| if let Code::Runtime(address) = frame.code { Some(address) } else { None });
        let site = Vec::from_iter(in_runtime.take(WAIT_SITE_FRAMES));
        let state = self
            .joiner
            .with(|ruby, threads| ruby.thread_state(*threads.get(&stack.tid)?))
            .filter(|state| state.owns(futex) && !site.is_empty())?;
        let votes = self.wait_sites.entry(site).or_default();
        // A thread that has left a blocking region keeps its state until it has the lock again.
        *votes = (*votes + if state.is_runnable || state.is_in_blocking_region { 1 } else { -SLEEP_VOTES })
            .clamp(-MAX_VOTES, MAX_VOTES);
        (*votes > 0).then(|| WaitCause::Lock {
            address: state.ractor,
            name: "GVL".into(),
            kind: LockKind::Interpreter,
            owner_word: None,
        })
    }

    fn expire(&mut self) {
        self.joiner.expire();
        if self.return_addresses.len() + self.wait_sites.len() > MAX_CACHED {
            self.return_addresses.clear();
            self.wait_sites.clear();
        }
    }
}
