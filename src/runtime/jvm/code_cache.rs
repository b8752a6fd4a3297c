//! Finds the blob of generated code around an address: a compiled method, the interpreter or a stub.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::compiled::{CompiledLayout, CompiledMethod};
use super::vm_structs::{Integer, VmStructs};
use crate::runtime::memory::{Fields, Memory};
use crate::runtime::{CompiledCode, Image, Process};

/// A segment map has this byte for a segment that is free.
const FREE_SEGMENT: u8 = 0xff;
/// A block that has been merged many times has a long chain of hops to its start.
const MAX_HOPS: usize = 512;
const MAX_HEAPS: u32 = 16;
const MAX_BLOBS: usize = 20_000;
const MAX_FRAME_WORDS: i64 = 1 << 16;

pub enum BlobKind {
    Interpreter,
    Method(CompiledMethod),
    /// A stub, with its name.
    Stub(Arc<str>),
}

pub struct Blob {
    pub code: CompiledCode,
    /// The size of its frame with the return address. It is zero where that varies.
    pub frame_bytes: u64,
    /// The address from which on the frame has been built, if that is known.
    pub frame_complete: Option<u64>,
    pub kind: BlobKind,
}

struct KnownBlob {
    blob: Arc<Blob>,
    address: u64,
    /// The blob's name, size and compilation. No other blob at its address has the same.
    identity: [u64; 3],
    is_checked: bool,
}

/// A range of memory that is divided into segments, with a map that has a byte for each.
struct Heap {
    range: Range<u64>,
    map: u64,
    segment_bits: u32,
}

/// Where a blob's instructions are.
enum CodeBounds {
    Addresses { start: u64, end: u64 },
    Offsets { start: Integer, end: Integer },
}

struct Layout {
    block_header_bytes: u64,
    block_is_used: u64,
    /// The size of the largest kind of blob's header.
    header_bytes: u64,
    name: u64,
    size: Integer,
    frame_words: Integer,
    frame_complete: Integer,
    bounds: CodeBounds,
    compiled: CompiledLayout,
}

pub struct CodeCache {
    memory: Arc<dyn Memory>,
    image: Image,
    layout: Layout,
    heaps: Vec<Heap>,
    /// The key is the address of a blob's first instruction.
    blobs: BTreeMap<u64, KnownBlob>,
    names: FxHashMap<u64, Arc<str>>,
}

fn heaps(memory: &dyn Memory, structs: &VmStructs) -> Option<Vec<Heap>> {
    let addresses = match structs.variable(memory, "CodeCache::_heap") {
        Some(only) => vec![only.pointer(0)?],
        None => {
            let list = structs.variable(memory, "CodeCache::_heaps")?.follow(0)?;
            let length = list.u32(structs.offset("GrowableArrayBase::_len GenericGrowableArray::_len")?)?;
            list.follow(structs.offset("GrowableArray<int>::_data")?)?
                .copy_words(length.min(MAX_HEAPS).into())?
        }
    };
    let low = structs.offset("VirtualSpace::_low_boundary")?;
    let high = structs.offset("VirtualSpace::_high_boundary")?;
    let read_heap = |address| {
        let heap = memory.at(address);
        let space = heap.inner(structs.offset("CodeHeap::_memory")?);
        Some(Heap {
            range: space.pointer(low)?..space.pointer(high)?,
            map: heap.inner(structs.offset("CodeHeap::_segmap")?).pointer(low)?,
            segment_bits: heap
                .u32(structs.offset("CodeHeap::_log2_segment_size")?)
                .filter(|&bits| bits < 16)?,
        })
    };
    addresses.into_iter().map(read_heap).collect()
}

impl CodeCache {
    pub fn new(process: &Process, structs: &VmStructs, java_version: u32) -> Option<Self> {
        let bounds = match structs.offset("CodeBlob::_code_begin") {
            Some(start) => CodeBounds::Addresses { start, end: structs.offset("CodeBlob::_code_end")? },
            None => CodeBounds::Offsets {
                start: structs.integer("CodeBlob::_code_offset")?,
                end: structs.integer("CodeBlob::_data_offset")?,
            },
        };
        let layout = Layout {
            block_header_bytes: structs.size("HeapBlock")?,
            block_is_used: structs.offset("HeapBlock::_header")?
                + structs.offset("HeapBlock::Header::_used")?,
            header_bytes: structs.size("nmethod")?,
            name: structs.offset("CodeBlob::_name")?,
            size: structs.integer("CodeBlob::_size")?,
            frame_words: structs.integer("CodeBlob::_frame_size")?,
            frame_complete: structs.integer("CodeBlob::_frame_complete_offset")?,
            bounds,
            compiled: CompiledLayout::of(structs, java_version)?,
        };
        Some(Self {
            memory: process.memory.clone(),
            image: process.image.clone(),
            layout,
            heaps: heaps(&*process.memory, structs)?,
            blobs: BTreeMap::new(),
            names: FxHashMap::default(),
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    /// The address of the blob around `pc`. Each byte of a heap's map says how many segments to go back.
    fn blob_address(&self, pc: u64) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&pc))?;
        let mut segment = (pc - heap.range.start) >> heap.segment_bits;
        for _ in 0..MAX_HOPS {
            match self.memory.at(heap.map).u8(segment)? {
                FREE_SEGMENT => break,
                0 => {
                    return (heap.range.start + (segment << heap.segment_bits))
                        .checked_add(self.layout.block_header_bytes);
                }
                hop => segment = segment.checked_sub(hop.into())?,
            }
        }
        None
    }

    /// Copies the header of the blob at `address`, unless that has been freed.
    fn header(&self, address: u64) -> Option<Vec<u8>> {
        let Layout { block_header_bytes, block_is_used, header_bytes, .. } = self.layout;
        let mut block =
            self.memory.at(address - block_header_bytes).copy(block_header_bytes + header_bytes)?;
        (block.u8(block_is_used)? == 1).then(|| block.split_off(block_header_bytes as usize))
    }

    fn name(&mut self, header: &[u8]) -> Option<Arc<str>> {
        let address = header.pointer(self.layout.name)?;
        if let Some(name) = self.names.get(&address) {
            return Some(name.clone());
        }
        // A few stubs have names that were made at run time.
        let name: Arc<str> = self.image.c_string(address).as_deref().unwrap_or("stub").into();
        self.names.insert(address, name.clone());
        Some(name)
    }

    fn identity(&mut self, header: &[u8]) -> Option<[u64; 3]> {
        let is_method = self.name(header)?.ends_with("nmethod");
        let compilation = if is_method { self.layout.compiled.compile_id.of(header)? } else { 0 };
        Some([header.u64(self.layout.name)?, self.layout.size.of(header)? as u64, compilation as u64])
    }

    fn read_blob(&mut self, address: u64) -> Option<KnownBlob> {
        let header = self.header(address)?;
        let identity = self.identity(&header)?;
        let name = self.name(&header)?;
        let layout = &self.layout;
        let range = match layout.bounds {
            CodeBounds::Addresses { start, end } => header.u64(start)?..header.u64(end)?,
            CodeBounds::Offsets { start, end } => {
                start.after(&header, address)?..end.after(&header, address)?
            }
        };
        if range.start < address || range.is_empty() || range.end > layout.size.after(&header, address)? {
            return None;
        }
        let kind = match &*name {
            "Interpreter" => BlobKind::Interpreter,
            "nmethod" | "native nmethod" => {
                let is_native = name.starts_with("native");
                BlobKind::Method(layout.compiled.read(
                    &*self.memory,
                    address,
                    &header,
                    range.start,
                    is_native,
                )?)
            }
            _ => BlobKind::Stub(name),
        };
        let frame_complete = u64::try_from(layout.frame_complete.of(&header)?).ok();
        let blob = Blob {
            frame_bytes: layout.frame_words.of(&header).filter(|&words| words < MAX_FRAME_WORDS)?.max(0)
                as u64
                * 8,
            frame_complete: frame_complete.and_then(|offset| range.start.checked_add(offset)),
            code: CompiledCode::new(range, FxBuildHasher.hash_one((identity, &header))),
            kind,
        };
        Some(KnownBlob { blob: blob.into(), address, identity, is_checked: true })
    }

    /// The blob whose instructions include `pc`.
    pub fn find(&mut self, pc: u64) -> Option<Arc<Blob>> {
        if let Some((&start, known)) =
            self.blobs.range(..=pc).next_back().filter(|(_, known)| known.blob.code.range.contains(&pc))
        {
            if known.is_checked {
                return Some(known.blob.clone());
            }
            let KnownBlob { address, identity, .. } = *known;
            let is_same = self.header(address).and_then(|header| self.identity(&header)) == Some(identity);
            if let Some(known) = self.blobs.get_mut(&start).filter(|_| is_same) {
                known.is_checked = true;
                return Some(known.blob.clone());
            }
            self.blobs.remove(&start);
        }
        let known = self.read_blob(self.blob_address(pc)?)?;
        let blob = known.blob.clone();
        let range = blob.code.range.clone();
        self.blobs.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.blobs.insert(range.start, known);
        range.contains(&pc).then_some(blob)
    }

    pub fn expire(&mut self) {
        if self.blobs.len() > MAX_BLOBS || self.names.len() > MAX_BLOBS {
            self.blobs.clear();
            self.names.clear();
        }
        for known in self.blobs.values_mut() {
            known.is_checked = false;
        }
    }
}
