//! A compiled method, and the debug data that says which methods have been inlined where.

use super::stream::Stream;
use super::vm_structs::{Integer, VmStructs};
use crate::model::Tier;
use crate::runtime::memory::{Fields, Memory};

/// C1 has the levels below this one.
const C2_LEVEL: i64 = 4;
const MAX_INLINED: usize = 128;
/// A scope begins with three numbers of up to five bytes. Its variables follow those.
const SCOPE_BYTES: u64 = 15;

/// A field that is an address in some versions, and an offset from the start of the blob in others.
#[derive(Clone, Copy)]
enum Place {
    Address(u64),
    Offset(Integer),
}

impl Place {
    fn of(structs: &VmStructs, address: &str, offset: &str) -> Option<Self> {
        structs.offset(address).map(Self::Address).or_else(|| structs.integer(offset).map(Self::Offset))
    }

    fn read(self, header: &[u8], base: u64) -> Option<u64> {
        match self {
            Self::Address(offset) => header.u64(offset),
            Self::Offset(offset) => offset.after(header, base),
        }
    }
}

/// Where the table of the methods that scopes refer to is.
#[derive(Clone, Copy)]
enum Metadata {
    InBlob(Integer),
    /// Java 23 and 24 count from the start of the blob's data.
    InData {
        data: Integer,
        offset: Integer,
    },
    /// From Java 25 on it is outside of the blob, after the relocations.
    Apart {
        start: u64,
        relocations: Integer,
    },
}

pub struct CompiledLayout {
    pub compile_id: Integer,
    method: u64,
    level: Integer,
    verified_entry: Place,
    deoptimisation_handlers: [Option<Place>; 2],
    original_pc: Integer,
    /// From Java 23 on, the offsets of the debug data count from the address in this field.
    immutable_data: Option<u64>,
    scopes: Place,
    descriptions: Integer,
    descriptions_end: Integer,
    metadata: Metadata,
    /// These three are of a `PcDesc`.
    description_bytes: u64,
    pc_offset: u64,
    scope_offset: u64,
    java_version: u32,
}

/// Ties an instruction to the scope that it belongs to.
#[derive(Clone, Copy)]
struct PcDescription {
    /// The offset of the end of the instruction from the start of the code.
    offset: u32,
    scope: u32,
}

pub struct CompiledMethod {
    /// The address of the outermost `Method`.
    pub method: u64,
    /// A wrapper around a native method has no tier, and no debug data.
    pub tier: Option<Tier>,
    /// Where the prologue begins.
    pub verified_entry: u64,
    /// A frame that is being deoptimised returns to one of these, and keeps its real return address at this offset.
    pub deoptimisation_handlers: [Option<u64>; 2],
    pub original_pc: u64,
    code_start: u64,
    descriptions: Vec<PcDescription>,
    scopes: u64,
    metadata: u64,
    java_version: u32,
}

/// A method, and the index of a bytecode in it.
pub struct Scope {
    pub method: u64,
    pub index: u32,
}

impl CompiledLayout {
    pub fn of(structs: &VmStructs, java_version: u32) -> Option<Self> {
        let immutable_data = structs.offset("nmethod::_immutable_data");
        let metadata = match structs.offset("CodeBlob::_mutable_data") {
            Some(start) => {
                Metadata::Apart { start, relocations: structs.integer("CodeBlob::_relocation_size")? }
            }
            None if immutable_data.is_some() => Metadata::InData {
                data: structs.integer("CodeBlob::_data_offset")?,
                offset: structs.integer("nmethod::_metadata_offset")?,
            },
            None => Metadata::InBlob(structs.integer("nmethod::_metadata_offset")?),
        };
        let handler = |address, offset| Place::of(structs, address, offset);
        Some(Self {
            compile_id: structs.integer("nmethod::_compile_id")?,
            method: structs.offset("nmethod::_method CompiledMethod::_method")?,
            level: structs.integer("nmethod::_comp_level")?,
            verified_entry: Place::of(
                structs,
                "nmethod::_verified_entry_point",
                "nmethod::_verified_entry_offset",
            )?,
            deoptimisation_handlers: [
                Some(handler(
                    "CompiledMethod::_deopt_handler_begin",
                    "nmethod::_deopt_handler_offset nmethod::_deoptimize_offset",
                )?),
                handler(
                    "CompiledMethod::_deopt_mh_handler_begin",
                    "nmethod::_deopt_mh_handler_offset nmethod::_deoptimize_mh_offset",
                ),
            ],
            original_pc: structs.integer("nmethod::_orig_pc_offset")?,
            immutable_data,
            scopes: Place::of(structs, "CompiledMethod::_scopes_data_begin", "nmethod::_scopes_data_offset")?,
            descriptions: structs.integer("nmethod::_scopes_pcs_offset")?,
            descriptions_end: structs
                .integer("nmethod::_dependencies_offset nmethod::_scopes_data_offset")?,
            metadata,
            description_bytes: structs.size("PcDesc")?,
            pc_offset: structs.offset("PcDesc::_pc_offset")?,
            scope_offset: structs.offset("PcDesc::_scope_decode_offset")?,
            java_version,
        })
    }

    /// Reads the method whose blob is at `blob`, and has this `header`.
    pub fn read(
        &self,
        memory: &dyn Memory,
        blob: u64,
        header: &[u8],
        code_start: u64,
        is_native: bool,
    ) -> Option<CompiledMethod> {
        let data = self.immutable_data.map_or(Some(blob), |offset| header.u64(offset))?;
        let mut descriptions = Vec::new();
        if !is_native {
            let start = self.descriptions.after(header, data)?;
            let table =
                memory.at(start).copy(self.descriptions_end.after(header, data)?.checked_sub(start)?)?;
            for entry in table.chunks_exact(self.description_bytes as usize) {
                let description = PcDescription {
                    offset: entry.u32(self.pc_offset)?,
                    scope: entry.u32(self.scope_offset)?,
                };
                // The table has a sentinel without a scope at each end.
                if description.scope != 0 {
                    descriptions.push(description);
                }
            }
        }
        let tier = if self.level.of(header)? < C2_LEVEL { Tier::Baseline } else { Tier::Optimised };
        Some(CompiledMethod {
            method: header.pointer(self.method)?,
            tier: (!is_native).then_some(tier),
            verified_entry: self.verified_entry.read(header, code_start)?,
            deoptimisation_handlers: self.deoptimisation_handlers.map(|place| place?.read(header, blob)),
            original_pc: self.original_pc.of(header)?.max(0) as u64,
            code_start,
            descriptions,
            scopes: self.scopes.read(header, data)?,
            metadata: match self.metadata {
                Metadata::InBlob(offset) => offset.after(header, blob)?,
                Metadata::InData { data, offset } => offset.after(header, data.after(header, blob)?)?,
                Metadata::Apart { start, relocations } => relocations.after(header, header.u64(start)?)?,
            },
            java_version: self.java_version,
        })
    }
}

impl CompiledMethod {
    /// The first description of an instruction that ends at `end` or later.
    fn description_from(&self, end: u64) -> Option<PcDescription> {
        let offset = end.checked_sub(self.code_start)?;
        self.descriptions.get(self.descriptions.partition_point(|it| u64::from(it.offset) < offset)).copied()
    }

    /// Whether a call of another Java method may return to `pc`. Each such call has a description.
    pub fn may_return_to(&self, pc: u64) -> bool {
        let is_described =
            self.description_from(pc).is_some_and(|it| self.code_start.wrapping_add(it.offset.into()) == pc);
        is_described || self.tier.is_none() || self.deoptimisation_handlers.contains(&Some(pc))
    }

    /// Identifies the scope of the instruction that ends at `end`. Only calls and safepoints have one, so any other
    /// instruction gets that of the next of those.
    pub fn scope_at(&self, end: u64) -> Option<u32> {
        Some(self.description_from(end)?.scope)
    }

    /// The scope and those that it has been inlined into, innermost first.
    pub fn scopes(&self, memory: &dyn Memory, innermost: u32) -> Option<Vec<Scope>> {
        let mut scopes = Vec::new();
        let mut offset = innermost;
        while offset != 0 && scopes.len() < MAX_INLINED {
            let bytes = memory.at(self.scopes).inner(offset.into()).copy(SCOPE_BYTES)?;
            let mut stream = Stream::new(&bytes, self.java_version);
            offset = stream.unsigned()?;
            // Both numbers are stored one higher. An index of -1 stands for the method's entry.
            let method =
                memory.at(self.metadata).pointer(u64::from(stream.unsigned()?.checked_sub(1)?) * 8)?;
            scopes.push(Scope { method, index: stream.unsigned()?.saturating_sub(1) });
        }
        (offset == 0 && scopes.last()?.method == self.method).then_some(scopes)
    }
}
