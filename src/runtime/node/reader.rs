//! Steps over V8's frames on x86-64, all of which have a frame pointer.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::code::{CodeSpace, JsCode};
use super::functions::Functions;
use super::heap::Heap;
use super::layout::Layout;
use super::positions::Position;
use crate::model::{Registers, Tier};
use crate::runtime::expiring::ExpiringCache;
use crate::runtime::map_entry::{COMPILED, STUBS};
use crate::runtime::partial_frame::{self, EPILOGUE_BYTES, FrameShape, caller_by_fp};
use crate::runtime::{
    AttachError, Code, Image, ManagedFrame, NativeFrame, Process, Reader, StackWords, Step,
};

/// How far below its frame pointer a JavaScript frame has its context, its function and, unless it is optimised, its
/// bytecode. Any other frame has an even number instead of a context.
const CONTEXT_SLOT: u64 = 8;
const FUNCTION_SLOT: u64 = 16;
const BYTECODE_SLOT: u64 = 32;
/// All the code of an isolate is in a range of this size.
const CODE_RANGE_BYTES: u64 = 512 << 20;
const MAX_CACHED: usize = 50_000;

pub struct V8Reader {
    image: Image,
    heap: Heap,
    functions: Functions,
    code: CodeSpace,
    /// An address in compiled code.
    last_code: u64,
    builtin_copy: Arc<ManagedFrame>,
    /// The frames of functions that are not optimised, by their bytecode. The collector seldom moves that, and often
    /// moves their function objects. Each is checked by its `SharedFunctionInfo`.
    unoptimised: ExpiringCache<(u64, Tier), u64, Arc<ManagedFrame>>,
    /// These two go by the generation of the code.
    optimised: FxHashMap<(u32, Option<Position>), Arc<ManagedFrame>>,
    epilogues: FxHashMap<(u32, u64), Option<FrameShape>>,
}

impl V8Reader {
    pub fn attach(process: &Process) -> Result<Self, AttachError> {
        Ok(Self {
            image: process.image.clone(),
            heap: Heap::new(process.memory.clone(), Layout::of(&process.image)?),
            functions: Functions::default(),
            code: CodeSpace::default(),
            last_code: 0,
            builtin_copy: ManagedFrame::new([STUBS.code("builtin", None)], None),
            unoptimised: ExpiringCache::default(),
            optimised: FxHashMap::default(),
            epilogues: FxHashMap::default(),
        })
    }

    /// The function of the frame that the frame pointer points to, if that has bytecode.
    fn unoptimised_frame(
        &mut self,
        frame: &NativeFrame,
        stack: StackWords,
        tier: Tier,
    ) -> Option<Arc<ManagedFrame>> {
        let Self { heap, functions, .. } = self;
        let slot = |below: u64| {
            heap.object(stack(frame.fp().checked_sub(below).filter(|&slot| slot >= frame.sp())?)?)
        };
        slot(CONTEXT_SLOT)?;
        let function = slot(FUNCTION_SLOT)?;
        let bytecode = slot(BYTECODE_SLOT)?;
        let read_shared = || {
            heap.is_of_type(bytecode, heap.layout.types.bytecode).then_some(())?;
            Some(heap.field(function, heap.layout.function_shared_info)?.address)
        };
        self.unoptimised.get((bytecode.address, tier), read_shared, |&shared| {
            Some(ManagedFrame::new([functions.get(heap, heap.memory.at(shared))?.at(None)], Some(tier)))
        })
    }

    /// The shape of the frame of `code` at `pc`, if it has no frame pointer of its own there.
    fn partial_frame(&mut self, code: &JsCode, pc: u64) -> Option<FrameShape> {
        match code.frame_setup {
            Some(push) if pc <= push => Some(FrameShape::EMPTY),
            Some(push) if pc == push + 1 => Some(FrameShape { bytes: 8, has_saved_fp: true }),
            _ => *self.epilogues.entry((code.code.generation, pc)).or_insert_with(|| {
                partial_frame::in_epilogue(&self.heap.memory.at(pc).copy(EPILOGUE_BYTES)?)
            }),
        }
    }

    fn compiled(&mut self, code: &JsCode, frame: &NativeFrame, stack: StackWords) -> Step {
        self.last_code = frame.pc();
        let shape = frame.is_interrupted.then(|| self.partial_frame(code, frame.pc())).flatten();
        let caller = shape.map_or_else(|| own_caller(frame, stack), |shape| shape.caller(frame, stack));
        let named = match (&code.optimised, code.tier) {
            (Some(optimised), tier) => {
                let offset =
                    (frame.pc() - code.code.range.start).saturating_sub(u64::from(!frame.is_interrupted));
                let position = optimised.position(offset).filter(|_| shape.is_none());
                let key = (code.code.generation, position);
                self.optimised.get(&key).cloned().or_else(|| {
                    Some(
                        self.optimised
                            .entry(key)
                            .or_insert(ManagedFrame::new(optimised.chain(position)?, tier))
                            .clone(),
                    )
                })
            }
            (None, Some(Tier::Baseline)) if shape.is_none() => {
                self.unoptimised_frame(frame, stack, Tier::Baseline)
            }
            (None, Some(_)) => None,
            // With an option for profilers, each interpreted function has a copy of the interpreter's entry.
            (None, None) => self
                .unoptimised_frame(frame, stack, Tier::Interpreted)
                .filter(|_| shape.is_none())
                .or_else(|| Some(ManagedFrame::new([COMPILED.code("regular expression", None)], None))),
        };
        Step { frame: named, code: Some(code.code.clone()), caller, is_in_helper: false }
    }

    /// Steps over one of V8's builtins, which include its interpreter. Many of them run without a frame.
    fn builtin(&mut self, frame: &NativeFrame, stack: StackWords) -> Step {
        let marker = stack(frame.fp().wrapping_sub(CONTEXT_SLOT)).filter(|marker| marker & 1 == 0);
        // A copy of a builtin has no symbol. WebAssembly is left to a perf map.
        let is_copy = frame.code == Code::Generated
            && marker.is_none_or(|marker| Some(marker >> 1) != self.heap.layout.wasm_frame);
        let copy = is_copy.then(|| self.builtin_copy.clone());
        if frame.is_interrupted
            && marker.is_none()
            && let Some(caller) = FrameShape::EMPTY.caller(frame, stack)
            && let Some(pc) =
                caller.get(Registers::PC).filter(|pc| pc.abs_diff(self.last_code) < CODE_RANGE_BYTES)
            && self.code.find(&self.heap, &mut self.functions, pc).is_some()
        {
            return Step { frame: copy, caller: Some(caller), ..Step::default() };
        }
        let named = self.unoptimised_frame(frame, stack, Tier::Interpreted);
        Step {
            frame: named.or(copy),
            code: None,
            caller: own_caller(frame, stack),
            is_in_helper: frame.code != Code::Generated,
        }
    }
}

fn own_caller(frame: &NativeFrame, stack: StackWords) -> Option<Registers> {
    (frame.fp() >= frame.sp()).then(|| caller_by_fp(frame.fp(), stack))?
}

impl Reader for V8Reader {
    fn step(&mut self, frame: &NativeFrame, stack: StackWords) -> Option<Step> {
        match frame.code {
            // The builtins are the only code in the binary that has no unwind table.
            Code::Runtime(address) => {
                self.image.file.function_range(address).is_none().then(|| self.builtin(frame, stack))
            }
            // V8 may have copied its builtins next to its generated code.
            Code::Generated => Some(match self.code.find(&self.heap, &mut self.functions, frame.pc()) {
                Some(code) => self.compiled(&code, frame, stack),
                None if self.code.is_outside_heap(frame.pc()) => self.builtin(frame, stack),
                None => Step { caller: own_caller(frame, stack), ..Step::default() },
            }),
            Code::Other => None,
        }
    }

    fn expire(&mut self) {
        self.functions.expire();
        self.code.expire();
        self.unoptimised.expire();
        if self.optimised.len() + self.epilogues.len() > MAX_CACHED {
            self.optimised.clear();
            self.epilogues.clear();
        }
    }
}
