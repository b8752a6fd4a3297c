//! Finds the compiled code around an address, and what has been inlined there.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::functions::{Functions, JsFunction};
use super::heap::Heap;
use super::positions::{self, Position};
use crate::model::Tier;
use crate::runtime::CompiledCode;
use crate::runtime::map_entry::NamedCode;
use crate::runtime::memory::{Fields, Remote};

const PAGE: u64 = 4096;
/// The object that holds the instructions begins at a multiple of 16, in the same chunk of the heap unless it is huge.
const CHUNK: u64 = 256 << 10;
const ALIGNMENT: usize = 16;
/// That object begins with its map and a pointer to its `Code`.
const HEADER_WORDS: u64 = 2;
const KIND_MASK: u32 = 15;
/// An inlined call has its position and the index of its function.
const INLINING_BYTES: usize = 16;
const MAX_INLINED: usize = 64;
/// `push rbp; mov rbp, rsp` comes within this many bytes, after a check for deoptimisation.
const FRAME_SETUP: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const PROLOGUE_BYTES: u64 = 96;
const MAX_CACHED: usize = 20_000;

struct Inlining {
    call: Position,
    function: Arc<JsFunction>,
}

/// What optimised code says about its functions.
pub struct Optimised {
    function: Arc<JsFunction>,
    positions: Vec<(u32, Position)>,
    inlinings: Vec<Inlining>,
}

impl Optimised {
    /// The position of the instruction at `offset`.
    pub fn position(&self, offset: u64) -> Option<Position> {
        Some(
            self.positions[..self.positions.partition_point(|&(start, _)| u64::from(start) <= offset)]
                .last()?
                .1,
        )
    }

    /// The function, and those that are inlined at `position`.
    pub fn chain(&self, position: Option<Position>) -> Option<Vec<NamedCode>> {
        let mut chain = Vec::new();
        let mut position = position.unwrap_or(Position { offset: None, inlining: None });
        while let Some(index) = position.inlining {
            let inlining = self.inlinings.get(usize::from(index)).filter(|_| chain.len() < MAX_INLINED)?;
            chain.push(inlining.function.at(position.offset));
            position = inlining.call;
        }
        chain.push(self.function.at(position.offset));
        chain.reverse();
        Some(chain)
    }
}

pub struct JsCode {
    pub code: CompiledCode,
    /// A stub or a regular expression has no tier.
    pub tier: Option<Tier>,
    pub optimised: Option<Optimised>,
    /// The address of the `push rbp` that begins its frame.
    pub frame_setup: Option<u64>,
}

struct KnownCode {
    code: Arc<JsCode>,
    /// The object that holds the instructions, and its first words, which differ in the next one there.
    object: u64,
    header: Vec<u64>,
    is_checked: bool,
}

#[derive(Default)]
pub struct CodeSpace {
    /// The key is the address of the first instruction.
    known: BTreeMap<u64, KnownCode>,
    /// The pages before which their chunk has no such object: copies of V8's builtins, and WebAssembly.
    other_pages: FxHashSet<u64>,
    /// The addresses whose code could not be read in this epoch.
    failed: FxHashSet<u64>,
    /// The map of the objects that hold instructions.
    instructions_map: Option<u64>,
}

fn optimised(heap: &Heap, functions: &mut Functions, code: Remote) -> Option<Optimised> {
    let layout = &heap.layout;
    let mut function = |shared: Remote| {
        let is_wrapper =
            layout.types.shared_info_wrapper.is_some_and(|wrapper| heap.is_of_type(shared, wrapper));
        functions.get(heap, if is_wrapper { heap.field(shared, 8)? } else { shared })
    };
    let data = heap.field(code, layout.code_deoptimisation)?;
    let outermost = function(heap.element(data, layout.shared_info_index)?)?;
    let literals = heap.element(data, layout.literals_index)?;
    let mut inlinings = Vec::new();
    for entry in heap.byte_array(heap.element(data, layout.inlinings_index)?)?.chunks(INLINING_BYTES) {
        // A function that is inlined into itself has no index.
        let function = match u64::try_from(entry.i32(8)?) {
            Ok(index) => function(heap.element(literals, index)?)?,
            Err(_) => outermost.clone(),
        };
        inlinings.push(Inlining { call: Position::from_bits(entry.u64(0)?), function });
    }
    let table = heap.field(code, layout.code_positions).and_then(|table| heap.byte_array(table));
    let positions = table.and_then(|table| positions::decode(&table, layout.version)).unwrap_or_default();
    Some(Optimised { function: outermost, positions, inlinings })
}

impl CodeSpace {
    /// Whether an earlier search has shown that the code at `pc` is no object on V8's heap.
    pub fn is_outside_heap(&self, pc: u64) -> bool {
        self.other_pages.contains(&(pc / PAGE))
    }

    /// The nearest object before `pc` that holds instructions.
    fn object_before(&mut self, heap: &Heap, pc: u64) -> Option<u64> {
        let mut end = pc & !7;
        while end > pc / CHUNK * CHUNK && !self.is_outside_heap(end - 1) {
            let start = (end - 1) / PAGE * PAGE;
            let words = heap.memory.at(start).copy_words((end - start) / 8)?;
            for (index, &word) in words.iter().enumerate().step_by(ALIGNMENT / 8).rev() {
                let could_be_map = self.instructions_map.map_or(word >> 47 == 0, |map| map == word);
                if could_be_map && heap.type_of_map(word) == Some(heap.layout.types.instructions) {
                    return Some(start + index as u64 * 8);
                }
            }
            end = start;
        }
        self.other_pages.extend(end / PAGE..=pc / PAGE);
        None
    }

    fn read(&mut self, heap: &Heap, functions: &mut Functions, pc: u64) -> Option<KnownCode> {
        let layout = &heap.layout;
        let object = self.object_before(heap, pc)?;
        let header = heap.memory.at(object).copy_words(HEADER_WORDS)?;
        let code = heap.object(header[1]).filter(|&code| heap.is_of_type(code, layout.types.code))?;
        let start = code.u64(layout.code_start).filter(|start| start.wrapping_sub(object) < PAGE)?;
        let range = start..start.checked_add(code.u32(layout.code_size)?.into())?;
        range.contains(&pc).then_some(())?;
        self.instructions_map = Some(header[0]);
        let tiers = [Tier::Baseline, Tier::Intermediate, Tier::Optimised];
        let tier = (code.u32(layout.code_flags)? & KIND_MASK)
            .checked_sub(layout.baseline_kind)
            .and_then(|index| tiers.get(index as usize).copied());
        let prologue = heap.memory.at(start).copy(PROLOGUE_BYTES.min(range.end - start))?;
        let code = JsCode {
            optimised: tier
                .filter(|&tier| tier != Tier::Baseline)
                .and_then(|_| optimised(heap, functions, code)),
            frame_setup: memchr::memmem::find(&prologue, &FRAME_SETUP).map(|offset| start + offset as u64),
            code: CompiledCode::new(range.clone(), FxBuildHasher.hash_one((&header, range))),
            tier,
        };
        Some(KnownCode { code: code.into(), object, header, is_checked: true })
    }

    pub fn find(&mut self, heap: &Heap, functions: &mut Functions, pc: u64) -> Option<Arc<JsCode>> {
        if let Some((&start, known)) =
            self.known.range_mut(..=pc).next_back().filter(|(_, known)| known.code.code.range.contains(&pc))
        {
            known.is_checked = known.is_checked
                || heap.memory.at(known.object).copy_words(HEADER_WORDS).as_ref() == Some(&known.header);
            if known.is_checked {
                return Some(known.code.clone());
            }
            self.known.remove(&start);
        }
        if self.is_outside_heap(pc) || self.failed.contains(&pc) {
            return None;
        }
        let Some(known) = self.read(heap, functions, pc) else {
            self.failed.insert(pc);
            return None;
        };
        let code = known.code.clone();
        self.known.extract_if(code.code.range.clone(), |_, _| true).for_each(drop);
        self.known.insert(code.code.range.start, known);
        Some(code)
    }

    pub fn expire(&mut self) {
        self.failed.clear();
        if self.known.len() + self.other_pages.len() > MAX_CACHED {
            self.other_pages.clear();
            self.known.clear();
        }
        for known in self.known.values_mut() {
            known.is_checked = false;
        }
    }
}
