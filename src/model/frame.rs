//! Places in code, and the functions they turn out to be in.

use std::sync::Arc;

use super::{FunctionId, ModuleId, Text};

/// Whose code it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    Application,
    Library,
    Kernel,
    /// Executable memory that no file backs.
    Jit,
    /// Not code: a note in a stack.
    Marker,
}

/// One build of a program or library, the kernel, or a process's generated code.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub name: Text,
    pub path: Text,
    /// In hexadecimal.
    pub build_id: Option<Text>,
    pub origin: Origin,
}

/// A function, identified without addresses so that it matches across runs and builds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub name: Text,
    pub module: Text,
    pub origin: Origin,
    /// False when `name` only says where the code is, as in `[libc.so.6+0x2710]`.
    pub named: bool,
}

impl Function {
    pub fn named(module: &Module, name: Text) -> Self {
        Self { name, module: module.name.clone(), origin: module.origin, named: true }
    }

    /// The function of `module` that starts at `start`, or any of its code if that is unknown.
    pub fn unnamed(module: &Module, start: Option<u64>) -> Self {
        let name = match start {
            Some(start) => format!("[{}+{start:#x}]", module.name),
            None => format!("[{}]", module.name),
        };
        Self { named: false, ..Self::named(module, name.into()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Marker {
    /// The outer part of the stack is missing.
    Cut,
    /// Time in the kernel, whose frames cannot be seen.
    Kernel,
    /// Rare stacks, folded together to bound a long recording.
    Other,
}

impl Marker {
    pub fn function(self) -> Function {
        let (name, module, origin) = match self {
            Self::Cut => ("[cut]", "[unknown]", Origin::Marker),
            Self::Kernel => ("[kernel]", "kernel", Origin::Kernel),
            Self::Other => ("[other]", "[unknown]", Origin::Marker),
        };
        Function { name: name.into(), module: module.into(), origin, named: false }
    }
}

/// Where a frame is. In a caller, the address is inside the call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// `address` is the one in the module's file, wherever the module was loaded.
    Native {
        module: ModuleId,
        address: u64,
    },
    /// Generated code reuses addresses, so `generation` tells one load from the next.
    Jit {
        module: ModuleId,
        address: u64,
        generation: u32,
    },
    /// Known by name alone.
    Named(FunctionId),
    Marker(Marker),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub location: Location,
    /// The function, then those inlined into it at this place. Never empty.
    pub functions: Arc<[FunctionId]>,
}
