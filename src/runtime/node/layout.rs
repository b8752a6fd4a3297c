//! Where V8 has the fields that are read. It publishes most of that as constants named `v8dbg_*`.

use crate::runtime::memory::Fields;
use crate::runtime::{AttachError, Image};

/// Node 20 has V8 11, and Node 26 has V8 14.
const VERSIONS: std::ops::RangeInclusive<u32> = 11..=14;
pub const VERSION_SYMBOL: &str = "_ZN2v88internal7Version6major_E";

/// The instance types of the objects that are read.
#[derive(Clone, Copy)]
pub struct Types {
    pub shared_info: u16,
    /// From V8 13 on, optimised code refers to a function through one of these.
    pub shared_info_wrapper: Option<u16>,
    pub scope_info: u16,
    pub script: u16,
    pub bytecode: u16,
    pub code: u16,
    pub instructions: u16,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub version: u32,
    pub types: Types,
    pub map_type: u64,
    pub function_shared_info: u64,
    pub shared_info_scope: u64,
    pub shared_info_script: u64,
    pub script_name: u64,
    pub script_source: u64,
    /// The indexes of a scope's number of variables, and of the first of them.
    pub scope_variable_count: u64,
    pub scope_variables: u64,
    pub code_deoptimisation: u64,
    pub code_positions: u64,
    pub code_start: u64,
    pub code_flags: u64,
    pub code_size: u64,
    pub baseline_kind: u32,
    pub wasm_frame: Option<u64>,
    /// The indexes of the parts of the deoptimisation data.
    pub literals_index: u64,
    pub shared_info_index: u64,
    pub inlinings_index: u64,
}

impl Layout {
    pub fn of(image: &Image) -> Result<Self, AttachError> {
        let version = image.constant(VERSION_SYMBOL).and_then(|bytes| bytes.u32(0)).unwrap_or(0);
        let layout = VERSIONS.contains(&version).then(|| Self::read(image, version)).flatten();
        layout.ok_or_else(|| AttachError::Unsupported(format!("this build of V8 {version}")))
    }

    fn read(image: &Image, version: u32) -> Option<Self> {
        // A field's constant ends with the field's type, which changes often.
        let constant = |start: &str| {
            let start = format!("v8dbg_{start}");
            let (name, _) =
                image.symbols.range(start.clone()..).next().filter(|(name, _)| name.starts_with(&start))?;
            image.constant(name)?.u16(0)
        };
        let number = |start| constant(start).map(u64::from);
        // Electron and Chromium compress their pointers.
        if constant("TaggedSize")? != 8 {
            return None;
        }
        let types = Types {
            shared_info: constant("type_SharedFunctionInfo__")?,
            shared_info_wrapper: constant("type_SharedFunctionInfoWrapper__"),
            scope_info: constant("type_ScopeInfo__")?,
            script: constant("type_Script__")?,
            bytecode: constant("type_BytecodeArray__")?,
            code: constant("type_Code__")?,
            instructions: constant("type_InstructionStream__")?,
        };
        // V8 11 publishes the first fields of its code, and later versions only the last ones.
        let code_deoptimisation = number("class_Code__deoptimization_data__").unwrap_or(8);
        Some(Self {
            version,
            types,
            map_type: number("class_Map__instance_type__")?,
            function_shared_info: number("class_JSFunction__shared__")?,
            shared_info_scope: number("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_info_script: number("class_SharedFunctionInfo__script_")?,
            script_name: number("class_Script__name__")?,
            script_source: number("class_Script__source__")?,
            scope_variable_count: number("scopeinfo_idx_ncontextlocals")?,
            scope_variables: number("scopeinfo_idx_first_vars")?,
            code_deoptimisation,
            code_positions: code_deoptimisation + 8,
            code_start: number("class_Code__instruction_start__").unwrap_or(40),
            code_flags: number("class_Code__flags__").unwrap_or(48),
            code_size: number("class_Code__instruction_size__").unwrap_or(56),
            baseline_kind: constant("CodeKindBaseline")?.into(),
            wasm_frame: number("frametype_WasmFrame"),
            literals_index: number("DeoptimizationDataLiteralArrayIndex")?,
            shared_info_index: number("DeoptimizationDataSharedFunctionInfoIndex")
                .or(number("DeoptimizationDataWrappedSharedFunctionInfoIndex"))?,
            inlinings_index: number("DeoptimizationDataInliningPositionsIndex")?,
        })
    }
}
