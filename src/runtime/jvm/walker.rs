//! Steps over the frames of HotSpot's generated code on x86-64, which need no frame pointer if they are compiled.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::code_cache::{Blob, BlobKind, CodeCache};
use super::compiled::CompiledMethod;
use super::methods::Methods;
use crate::model::{Registers, Tier};
use crate::runtime::map_entry::STUBS;
use crate::runtime::memory::Memory;
use crate::runtime::partial_frame::{self, EPILOGUE_BYTES, FrameShape, caller_by_fp};
use crate::runtime::reader::{Code, ManagedFrame, NativeFrame, StackWords, Step};

/// How far below its frame pointer an interpreted frame has its caller's stack pointer, and its method.
const CALLER_SP_SLOT: u64 = 8;
const METHOD_SLOT: u64 = 24;
/// The same for the address of its bytecode. Java 9 added a slot before it.
const BYTECODE_SLOTS: [u64; 2] = [64, 56];
/// The interpreter has the current bytecode's address in r13. On entry to a method, r13 has the caller's stack
/// pointer instead, rbx has the method, and the return address is in rax for a while.
const R13: u16 = 13;
const RBX: u16 = 3;
const RAX: u16 = 0;
/// No stub or adapter has more than this on the stack.
const MAX_STUB_BYTES: u64 = 1024;
/// A stub without a frame pointer has pushed at most this many words.
const MAX_PUSHED_WORDS: u64 = 24;
const MAX_PROLOGUE_BYTES: u64 = 256;
const MAX_CACHED: usize = 50_000;

/// What a frame's name depends on.
#[derive(PartialEq, Eq, Hash)]
enum FrameKey {
    /// The address of the bytecode, and the id of its method.
    Interpreted {
        bytecode: u64,
        method: u64,
    },
    Generated {
        generation: u32,
        start: u64,
        scope: Option<u32>,
    },
}

pub struct Walker {
    memory: Arc<dyn Memory>,
    pub code_cache: CodeCache,
    pub methods: Methods,
    /// Where Java methods return to that native code has called.
    call_stub_return: u64,
    frames: FxHashMap<FrameKey, Arc<ManagedFrame>>,
    /// The shape of the frame at each interrupted address, by the generation of its code.
    shapes: FxHashMap<(u32, u64), FrameShape>,
}

impl Walker {
    pub fn new(
        memory: Arc<dyn Memory>,
        code_cache: CodeCache,
        methods: Methods,
        call_stub_return: u64,
    ) -> Self {
        Self {
            memory,
            code_cache,
            methods,
            call_stub_return,
            frames: FxHashMap::default(),
            shapes: FxHashMap::default(),
        }
    }

    pub fn step(&mut self, frame: &NativeFrame, stack: StackWords) -> Step {
        let Some(blob) = self.code_cache.find(frame.pc()) else { return Step::default() };
        match &blob.kind {
            BlobKind::Interpreter => self.interpreted(frame, stack),
            BlobKind::Method(method) => self.compiled(&blob, method, frame, stack),
            BlobKind::Stub(name) => {
                let key = FrameKey::Generated {
                    generation: blob.code.generation,
                    start: blob.code.range.start,
                    scope: None,
                };
                let named = self.frames.entry(key).or_insert_with(|| stub(name)).clone();
                let caller = self.caller_of_stub(&blob, frame, stack);
                Step { frame: Some(named), code: Some(blob.code.clone()), caller, ..Step::default() }
            }
        }
    }

    /// Whether a Java method can return to `pc`.
    fn is_java_return(&mut self, pc: u64) -> bool {
        pc == self.call_stub_return
            || self.code_cache.find(pc).is_some_and(|blob| match &blob.kind {
                BlobKind::Interpreter => true,
                BlobKind::Method(method) => method.may_return_to(pc),
                // The deoptimisation stub lies below the frames that it builds.
                BlobKind::Stub(_) => blob.frame_bytes > 0,
            })
    }

    /// Whether the instruction before `pc` is `call REL32` or `call r10`, with which generated code calls a stub.
    fn follows_call(&self, pc: u64) -> bool {
        let before =
            self.code_cache.contains(pc).then(|| self.memory.at(pc.wrapping_sub(5)).copy(5)).flatten();
        matches!(before.as_deref(), Some([0xe8, ..] | [_, _, 0x41, 0xff, 0xd2]))
    }

    fn checked(&mut self, caller: Option<Registers>) -> Option<Registers> {
        caller.filter(|caller| caller.get(Registers::PC).is_some_and(|pc| self.is_java_return(pc)))
    }

    fn interpreted_frame(&mut self, method_address: u64, bytecode: Option<u64>) -> Option<Arc<ManagedFrame>> {
        let method = self.methods.get(method_address)?;
        let bytecode = bytecode.unwrap_or(method.bytecode.start);
        let index = bytecode.checked_sub(method.bytecode.start)? as u32;
        let key = FrameKey::Interpreted { bytecode, method: method.id };
        Some(
            self.frames
                .entry(key)
                .or_insert_with(|| ManagedFrame::new([method.at(index)], Some(Tier::Interpreted)))
                .clone(),
        )
    }

    fn interpreted(&mut self, frame: &NativeFrame, stack: StackWords) -> Step {
        let built = self.built_interpreted(frame, stack);
        let step = built.or_else(|| frame.is_interrupted.then(|| self.entering_interpreted(frame, stack))?);
        step.unwrap_or_else(|| Step { frame: Some(stub("Interpreter")), ..Step::default() })
    }

    /// Steps over an interpreted frame that the frame pointer points to.
    fn built_interpreted(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Step> {
        let fp = frame.fp();
        let slot = |below: u64| stack(fp.checked_sub(below).filter(|&slot| slot >= frame.sp())?);
        let address = slot(METHOD_SLOT)?;
        let code = self.methods.get(address)?.bytecode.clone();
        let in_register = frame.registers.get(R13).filter(|_| frame.is_interrupted);
        let mut candidates = in_register.into_iter().chain(BYTECODE_SLOTS.into_iter().filter_map(slot));
        let bytecode = candidates.find(|address| code.contains(address));
        // A native method has no bytecode.
        if bytecode.is_none() && !code.is_empty() {
            return None;
        }
        // While a method is entered from compiled code, rbp may still point to a frame further out.
        if in_register.is_some_and(|r13| r13.wrapping_sub(frame.sp()) < fp - frame.sp())
            && self.entering_interpreted(frame, stack).is_some()
        {
            return None;
        }
        let mut caller = self.checked(caller_by_fp(fp, stack));
        if let Some(caller) = &mut caller {
            // An adapter may have made room for arguments below a compiled caller's frame.
            caller.set(Registers::SP, slot(CALLER_SP_SLOT));
        }
        Some(Step { frame: self.interpreted_frame(address, bytecode), caller, ..Step::default() })
    }

    /// Steps over a method for which the interpreter is still building a frame.
    fn entering_interpreted(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Step> {
        let caller_sp = frame.registers.get(R13).filter(|sp| sp.wrapping_sub(frame.sp()) < MAX_STUB_BYTES)?;
        let named = self.interpreted_frame(frame.registers.get(RBX)?, None)?;
        let fp = frame.fp();
        let has_entered = (frame.sp()..caller_sp).contains(&fp);
        let candidates = if has_entered {
            [stack(fp + 8).zip(stack(fp)), None]
        } else {
            [stack(frame.sp()), frame.registers.get(RAX)].map(|pc| Some((pc?, fp)))
        };
        let caller = candidates.into_iter().flatten().find(|&(pc, _)| self.is_java_return(pc));
        let caller = caller.map(|(pc, fp)| Registers::of_frame(pc, caller_sp, fp));
        Some(Step { frame: Some(named), caller, ..Step::default() })
    }

    fn compiled(
        &mut self,
        blob: &Blob,
        method: &CompiledMethod,
        frame: &NativeFrame,
        stack: StackWords,
    ) -> Step {
        let mut pc = frame.pc();
        if !frame.is_interrupted && method.deoptimisation_handlers.contains(&Some(pc)) {
            pc = stack(frame.sp().wrapping_add(method.original_pc)).unwrap_or(0);
        }
        let whole = FrameShape { bytes: blob.frame_bytes.saturating_sub(8), has_saved_fp: true };
        let shape = if frame.is_interrupted {
            self.shape_at(blob, method.verified_entry, pc).unwrap_or(whole)
        } else {
            whole
        };
        // The prologue and the epilogue belong to no inlined method.
        let scope = method.scope_at(pc.wrapping_add(frame.is_interrupted.into())).filter(|_| shape == whole);
        let key =
            FrameKey::Generated { generation: blob.code.generation, start: blob.code.range.start, scope };
        let named = self.frames.get(&key).cloned().or_else(|| {
            let chain = match scope {
                Some(scope) => {
                    let scopes = method.scopes(&*self.memory, scope)?.into_iter().rev();
                    scopes
                        .map(|scope| Some(self.methods.get(scope.method)?.at(scope.index)))
                        .collect::<Option<_>>()?
                }
                None => vec![self.methods.get(method.method)?.at(0)],
            };
            Some(self.frames.entry(key).or_insert(ManagedFrame::new(chain, method.tier)).clone())
        });
        let mut caller = self.checked(shape.caller(frame, stack));
        if caller.is_none() && frame.is_interrupted {
            // Out-of-line code runs after the frame has gone, or pushes a register or two.
            let pushed = [8, 16].map(|bytes| FrameShape { bytes: whole.bytes + bytes, ..whole });
            let mut others = [FrameShape::EMPTY].into_iter().chain(pushed);
            caller = others.find_map(|shape| self.checked(shape.caller(frame, stack)));
        }
        Step { frame: named, code: Some(blob.code.clone()), caller, ..Step::default() }
    }

    /// The frame that compiled code has at `pc`.
    fn shape_at(&mut self, blob: &Blob, entry: u64, pc: u64) -> Option<FrameShape> {
        let key = (blob.code.generation, pc);
        if let Some(&shape) = self.shapes.get(&key) {
            return Some(shape);
        }
        let shape = if pc <= entry || blob.frame_bytes == 0 {
            FrameShape::EMPTY
        } else if blob.frame_complete.is_some_and(|complete| pc < complete) && pc - entry < MAX_PROLOGUE_BYTES
        {
            partial_frame::after_prologue(&self.memory.at(entry).copy(pc - entry)?)
        } else {
            let whole = FrameShape { bytes: blob.frame_bytes - 8, has_saved_fp: true };
            partial_frame::in_epilogue(&self.memory.at(pc).copy(EPILOGUE_BYTES)?).unwrap_or(whole)
        };
        self.shapes.insert(key, shape);
        Some(shape)
    }

    fn caller_of_stub(&mut self, blob: &Blob, frame: &NativeFrame, stack: StackWords) -> Option<Registers> {
        if frame.pc() == self.call_stub_return {
            return caller_by_fp(frame.fp(), stack);
        }
        let by_size = blob
            .frame_bytes
            .checked_sub(8)
            .and_then(|bytes| FrameShape { bytes, has_saved_fp: true }.caller(frame, stack));
        if !frame.is_interrupted
            && by_size
                .as_ref()
                .and_then(|caller| caller.get(Registers::PC))
                .is_some_and(|pc| self.code_cache.contains(pc))
        {
            return by_size;
        }
        let has_own_fp = frame.fp().wrapping_sub(frame.sp()) < MAX_STUB_BYTES;
        // The frame pointer is the caller's if that is interpreted, and the stub has not changed it.
        let is_callers_fp = has_own_fp
            && frame.fp() - frame.sp() >= BYTECODE_SLOTS[1]
            && stack(frame.fp() - METHOD_SLOT).is_some_and(|method| self.methods.get(method).is_some());
        let by_fp = (has_own_fp && !is_callers_fp).then(|| caller_by_fp(frame.fp(), stack)).flatten();
        let pushed = |words: u64| FrameShape { bytes: words * 8, has_saved_fp: false }.caller(frame, stack);
        let on_top = pushed(0).filter(|_| frame.is_interrupted);
        // The first candidate is taken whose own caller is right too.
        let mut candidates = [by_fp.clone().filter(|_| frame.fp() == frame.sp()), on_top, by_size, by_fp]
            .into_iter()
            .flatten()
            .chain((1..MAX_PUSHED_WORDS).filter_map(pushed));
        candidates.find(|caller| self.is_caller_of_stub(caller, stack))
    }

    fn is_caller_of_stub(&mut self, registers: &Registers, stack: StackWords) -> bool {
        let caller =
            NativeFrame { code: Code::Generated, registers: registers.clone(), is_interrupted: false };
        let pc = caller.pc();
        let Some(blob) = self.code_cache.find(pc) else { return false };
        match &blob.kind {
            BlobKind::Interpreter => {
                self.built_interpreted(&caller, stack).is_some_and(|step| step.caller.is_some())
            }
            BlobKind::Method(method) => {
                (method.tier.is_some() && method.may_return_to(pc) || self.follows_call(pc))
                    && self.compiled(&blob, method, &caller, stack).caller.is_some()
            }
            BlobKind::Stub(_) => pc == self.call_stub_return,
        }
    }

    pub fn expire(&mut self) {
        self.code_cache.expire();
        self.methods.expire();
        if self.frames.len() + self.shapes.len() > MAX_CACHED {
            self.frames.clear();
            self.shapes.clear();
        }
    }
}

fn stub(name: &str) -> Arc<ManagedFrame> {
    ManagedFrame::new([STUBS.code(name, None)], None)
}
