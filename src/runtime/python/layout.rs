//! Where CPython has the fields that are read, in the version that a process runs.

use super::fields::{Offset, Offsets};
use super::offsets::VERSIONS;
use crate::runtime::memory::Fields;
use crate::runtime::{AttachError, Process};

/// From 3.13 on, `_PyRuntime` begins with this, the version, a flag for builds without a GIL, and many offsets.
const COOKIE: &[u8; 8] = b"xdebugpy";
const FREE_THREADED_FLAG: u64 = 16;
const PUBLISHED_BYTES: u64 = 1024;
const MAX_OFFSET: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Layout {
    /// The 11 of 3.11.
    pub minor: u8,
    pub offsets: Offsets,
    /// The addresses of `_PyRuntime`, and of the types of code, strings and bytes.
    pub runtime: u64,
    pub code_type: u64,
    pub string_type: u64,
    pub bytes_type: u64,
}

fn minor_version(process: &Process) -> Option<u8> {
    let has = |symbol| process.image.symbols.contains_key(symbol);
    match process.image.constant("Py_Version") {
        Some(version) => version.u8(2),
        // Older versions have no such constant, but each has added to the API.
        None if has("PyAIter_Check") => Some(10),
        None if has("PyFrame_GetBack") => Some(9),
        None => None,
    }
}

impl Layout {
    pub fn of(process: &Process) -> Result<Self, AttachError> {
        let unsupported = |version: &str| AttachError::Unsupported(format!("Python {version}"));
        let minor = minor_version(process).ok_or_else(|| unsupported("before 3.9"))?;
        let version = format!("3.{minor}");
        let &(_, table) =
            VERSIONS.iter().find(|(known, _)| *known == minor).ok_or_else(|| unsupported(&version))?;
        let variable = |name| process.image.variable(name).ok_or_else(|| unsupported(&version));
        let runtime = variable("_PyRuntime")?;
        let published = process
            .memory
            .at(runtime)
            .copy(if minor >= 13 { PUBLISHED_BYTES } else { 0 })
            .ok_or(AttachError::NotReady)?;
        if minor >= 13 && !published.starts_with(COOKIE) {
            return Err(AttachError::NotReady);
        }
        if published.pointer(FREE_THREADED_FLAG).is_some() {
            return Err(unsupported(&format!("{version} without a GIL")));
        }
        let offsets = table.resolve(|offset| match offset {
            Offset::Fixed(value) => Some(value),
            Offset::Published(place) => published.u64(place).filter(|&value| value < MAX_OFFSET),
        });
        Ok(Self {
            minor,
            offsets: offsets.ok_or_else(|| unsupported(&version))?,
            runtime,
            code_type: variable("PyCode_Type")?,
            string_type: variable("PyUnicode_Type")?,
            bytes_type: variable("PyBytes_Type")?,
        })
    }
}
