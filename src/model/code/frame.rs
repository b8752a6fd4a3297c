//! Places in code, and the functions they turn out to be in.

use std::sync::Arc;

use crate::model::{FunctionId, ModuleId, Site, Text, WaitReason};

/// The module of the frames that describe a wait.
const OFF_CPU: &str = "[off CPU]";

/// Whose code it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Origin {
    Application,
    Library,
    Kernel,
    /// Executable memory that no file backs.
    Jit,
    /// Not code: a note in a stack.
    Marker,
    /// A runtime's own interpreter loop and stubs.
    Interpreter,
    /// A function that a runtime interprets, according to a perf map or another tool.
    Interpreted,
    /// These three are functions in a runtime's language that were read from its memory: the program's own, those of
    /// its packages, and those that come with the runtime.
    ManagedProgram,
    ManagedPackage,
    ManagedRuntime,
}

impl Origin {
    /// Whether the code is written in the language that a runtime executes.
    pub fn is_managed(self) -> bool {
        matches!(
            self,
            Self::Jit
                | Self::Interpreted
                | Self::ManagedProgram
                | Self::ManagedPackage
                | Self::ManagedRuntime
        )
    }
}

/// How a runtime with compilers executed a function. Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Tier {
    Interpreted,
    /// HotSpot's C1, V8's Sparkplug, or YJIT.
    Baseline,
    /// V8's Maglev.
    Intermediate,
    /// HotSpot's C2, or V8's TurboFan.
    Optimised,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Interpreted, Self::Baseline, Self::Intermediate, Self::Optimised];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Interpreted => "interpreted",
            Self::Baseline => "JIT baseline",
            Self::Intermediate => "JIT mid-tier",
            Self::Optimised => "JIT optimised",
        }
    }
}

/// Why a function has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Unnamed {
    Pending,
    Stripped,
    Unreadable,
    Replaced,
    HiddenKernel,
    NotInJitMap,
    Reused,
    Probed,
    /// The tool that recorded it gave it none.
    Imported,
    Marker(Marker),
}

impl Unnamed {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Pending => "its symbols had not been read yet",
            Self::Stripped => {
                "its file has no symbol for it; install its debug package, or use --debug-dir or DEBUGINFOD_URLS"
            }
            Self::Unreadable => {
                "its file could not be read: it is gone, forbidden to this user, not 64-bit ELF, or one too many"
            }
            Self::Replaced => "its file was deleted or replaced after it was loaded; root can still read it",
            Self::HiddenKernel => "/proc/kallsyms does not show it to this user",
            Self::NotInJitMap => "it is generated code that no perf map or jitdump names",
            Self::Reused => "other generated code took its address at about the time of the sample",
            Self::Imported => {
                "the imported file has no name for it, and the same build is not on this machine"
            }
            Self::Probed => "the kernel runs the instruction under a probe here",
            Self::Marker(Marker::Cut) => "the outer part of these stacks could not be found",
            Self::Marker(Marker::Stitched) => {
                "the callers above were found apart from the sample, by frame pointers or in memory"
            }
            Self::Marker(Marker::Missing) => {
                "interpreted functions here had returned before they could be read"
            }
            Self::Marker(Marker::Kernel) => "kernel frames cannot be sampled at this level of access",
            Self::Marker(Marker::Unsampled) => "the kernel counted this CPU time, but no sample covers it",
            Self::Marker(Marker::Other) => "rare stacks of a long recording were folded together",
            Self::Marker(Marker::Wait(reason)) => reason.meaning(),
        }
    }
}

/// One build of a program or library, the kernel, or a process's generated code.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Module {
    pub name: Text,
    pub path: Text,
    /// In hexadecimal.
    pub build_id: Option<Text>,
    pub origin: Origin,
}

/// How the names of the outermost frames of a kernel stack begin, on x86-64 and aarch64.
#[rustfmt::skip]
const KERNEL_ENTRIES: [&str; 14] = [
    "entry_SYSCALL", "entry_SYSENTER", "do_syscall_64", "asm_exc_", "asm_sysvec_", "asm_common_interrupt", "ret_from_fork",
    "secondary_startup_", "common_startup_", "apic_timer_interrupt", "el0t_", "el0_sync", "__primary_switched",
    "__secondary_switched",
];

/// A function, identified without addresses so that it matches across runs and builds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Function {
    pub name: Text,
    pub module: Text,
    pub origin: Origin,
    /// Present when `name` only says where the code is, as in `[libc.so.6+0x2710]`.
    pub unnamed: Option<Unnamed>,
}

impl Function {
    pub fn named(module: &Module, name: Text) -> Self {
        Self { name, module: module.name.clone(), origin: module.origin, unnamed: None }
    }

    /// The name with a line after it, as in `total (cart.rs:88)`. A script's function has its file there already.
    pub fn name_at(&self, line: Option<&SourceLine>) -> String {
        let Some(line) = line else { return self.name.to_string() };
        let name = self.name.strip_suffix(&format!(" ({})", line.file_name())).unwrap_or(&self.name);
        format!("{name} ({line})")
    }

    /// A frame that is no code, but names what was waited for, as in `[127.0.0.1:5432]`.
    pub fn awaited(name: &str) -> Self {
        Self {
            name: format!("[{name}]").into(),
            module: OFF_CPU.into(),
            origin: Origin::Marker,
            unnamed: None,
        }
    }

    /// A frame that is no code, but stands for the processes of this name in a flame of the whole machine.
    pub fn process(name: Text) -> Self {
        Self { name, module: "[process]".into(), origin: Origin::Marker, unnamed: None }
    }

    /// Whether its name is that of a function at which the kernel is entered. Many files do not say which frames are the
    /// kernel's.
    pub fn is_kernel_entry(&self) -> bool {
        KERNEL_ENTRIES.iter().any(|start| self.name.starts_with(start))
    }

    pub fn wait_reason(&self) -> Option<WaitReason> {
        if let Some(Unnamed::Marker(Marker::Wait(reason))) = self.unnamed { Some(reason) } else { None }
    }

    /// The function of `module` that starts at `start`, or any of its code if that is unknown.
    pub fn unnamed(module: &Module, start: Option<u64>, why: Unnamed) -> Self {
        let name = match start {
            Some(start) => format!("[{}+{start:#x}]", module.name),
            None => format!("[{}]", module.name),
        };
        Self { unnamed: Some(why), ..Self::named(module, name.into()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Marker {
    /// The frames above this one were rebuilt.
    Stitched,
    /// The outer part of the stack is missing.
    Cut,
    /// Some of the functions that a runtime interprets are missing here.
    Missing,
    /// Time in the kernel, whose frames cannot be seen.
    Kernel,
    /// Rare stacks, folded together to bound a long recording.
    Other,
    /// CPU time that the kernel counted and that no sample covers, whatever the cause.
    Unsampled,
    /// Ends a stack that is off the CPU.
    Wait(WaitReason),
}

impl Marker {
    pub fn function(self) -> Function {
        let (name, module, origin) = match self {
            Self::Cut => ("cut", "[unknown]", Origin::Marker),
            Self::Stitched => ("stitched", "[unknown]", Origin::Marker),
            Self::Missing => ("missing", "[unknown]", Origin::Marker),
            Self::Kernel => ("kernel", "kernel", Origin::Kernel),
            Self::Unsampled => ("unsampled", "[unknown]", Origin::Marker),
            Self::Other => ("other", "[unknown]", Origin::Marker),
            Self::Wait(reason) => (reason.name(), OFF_CPU, Origin::Marker),
        };
        let name = format!("[{name}]");
        Function { name: name.into(), module: module.into(), origin, unnamed: Some(Unnamed::Marker(self)) }
    }
}

/// Where a frame is. In a caller, the address is inside the call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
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
    /// A line of a function in a runtime's language. The number only tells it from other lines.
    Managed(u64),
    /// Known by name alone.
    Named(FunctionId),
    Marker(Marker),
}

impl Location {
    pub fn address(self) -> Option<u64> {
        match self {
            Self::Native { address, .. } | Self::Jit { address, .. } => Some(address),
            Self::Managed(_) | Self::Named(_) | Self::Marker(_) => None,
        }
    }

    /// Another place in the same code.
    pub fn at(mut self, other: u64) -> Self {
        if let Self::Native { address, .. } | Self::Jit { address, .. } = &mut self {
            *address = other;
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub location: Location,
    /// The function, then those inlined into it at this place. Never empty.
    pub functions: Arc<[FunctionId]>,
    /// Where in each of those it is. Empty if that is known for none.
    pub lines: Arc<[Option<SourceLine>]>,
    /// Present where a thread was interrupted in code that could be read. The functions and lines
    /// are then those of the site's culprit.
    pub site: Option<Site>,
    /// Present in a function of a runtime that has several ways to execute it.
    pub tier: Option<Tier>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct SourceLine {
    pub file: Text,
    pub line: u32,
}

impl SourceLine {
    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

/// As in `index.rs:88`.
impl std::fmt::Display for SourceLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file_name(), self.line)
    }
}
