//! What the runtimes' formats for naming generated code have in common.

use crate::model::{Function, Origin, SourceLine};

/// A function, and the line at which it begins if that is known.
pub type NamedCode = (Function, Option<SourceLine>);

/// What a map says of how a function is executed. The name is shown as the function's module.
#[derive(Clone, Copy)]
pub struct CodeKind {
    pub name: &'static str,
    pub origin: Origin,
}

pub const INTERPRETED: CodeKind = CodeKind { name: "interpreted", origin: Origin::Interpreted };
pub const STUBS: CodeKind = CodeKind { name: "stubs", origin: Origin::Interpreter };
pub const COMPILED: CodeKind = CodeKind { name: "JIT", origin: Origin::Jit };

impl CodeKind {
    pub fn code(self, name: &str, line: Option<SourceLine>) -> NamedCode {
        (Function { name: name.into(), module: self.name.into(), origin: self.origin, unnamed: None }, line)
    }
}

/// Parses `file:line` or `file:line:column`.
pub fn source_line(text: &str) -> Option<SourceLine> {
    let (before, last) = text.rsplit_once(':')?;
    let (file, line) = match before.rsplit_once(':') {
        Some((file, line)) if line.parse::<u32>().is_ok() => (file, line),
        _ => (before, last),
    };
    Some(SourceLine { file: file.into(), line: line.parse().ok()? })
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
