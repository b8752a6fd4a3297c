//! The number that a snapshot stores for each variant of the model's enums.
//!
//! Where variants are listed here, a new one does not compile until it has a number. A released number is never changed
//! or used again.

use crate::model::{
    Basis, Better, Cause, CodePattern, DataKind, EndpointKind, IoOperation, LockKind, Marker, Origin,
    PerfScope, Provenance, Role, Sampler, Span, SpikeSubject, StallUnit, Text, Tier, Tracer, Unit, Unnamed,
    WaitReason,
};

/// Defines a module with `number`, and with `variant`, which gives `None` for a number that this release does not know.
/// If some variants hold a value, `variant` takes it as a second argument, which is declared after the enum's name.
macro_rules! numbered {
    ($module:ident: $enum:ident $(($argument:ident: $type:ty))? {
        $($variant:ident $(($value:expr))? $({ $field:ident })? = $number:literal),* $(,)?
    }) => {
        pub mod $module {
            use super::*;

            pub fn number(variant: &$enum) -> u32 {
                match variant {
                    $($enum::$variant { .. } => $number,)*
                }
            }

            pub fn variant(number: u32 $(, $argument: $type)?) -> Option<$enum> {
                match number {
                    $($number => Some($enum::$variant $(($value))? $({ $field })?),)*
                    _ => None,
                }
            }
        }
    };
    // The model lists the variants of these enums in the order of their declaration, and adds only to the end.
    ($module:ident: $enum:ident in $list:expr) => {
        pub mod $module {
            use super::*;

            pub fn number(variant: &$enum) -> u32 {
                *variant as u32
            }

            pub fn variant(number: u32) -> Option<$enum> {
                $list.get(number as usize).copied()
            }
        }
    };
}

numbered!(basis: Basis {
    Samples = 0, Waits = 1, Wall = 2, Allocations = 3, Calls = 4, Holders = 5, Blockers = 6, Goroutines = 7, Unfreed = 8,
});
numbered!(better: Better { Lower = 0, Higher = 1 });
numbered!(cause: Cause in Cause::ALL);
numbered!(code_pattern: CodePattern { Plain = 0, Unoptimised = 1, SipHash = 2 });
numbered!(data_kind: DataKind in DataKind::ALL);
numbered!(endpoint_kind: EndpointKind in EndpointKind::ALL);
numbered!(io_operation: IoOperation in IoOperation::ALL);
numbered!(lock_kind: LockKind in LockKind::ALL);
numbered!(marker: Marker(reason: WaitReason) {
    Cut = 0, Kernel = 1, Other = 2, Stitched = 3, Unsampled = 4, Wait(reason) = 5, Missing = 6,
});
numbered!(origin: Origin {
    Application = 0, Library = 1, Kernel = 2, Jit = 3, Marker = 4, Interpreter = 5, Interpreted = 6,
    ManagedProgram = 7, ManagedPackage = 8, ManagedRuntime = 9,
});
numbered!(perf_scope: PerfScope { Threads = 0, Cgroup = 1, Cpus = 2 });
numbered!(provenance: Provenance { Measured = 0, Estimated = 1 });
numbered!(role: Role(cause: Option<Cause>) { Ordinary = 0, Unclear = 1, After(cause?) = 2, Within(cause?) = 3 });
numbered!(sampler: Sampler(per_second: u64) {
    None = 0, CpuClock = 1, Cycles { per_second } = 2, Ptrace = 3, Imported = 4,
});
numbered!(span: Span(name: Text) {
    Runqueue = 0, Blocked = 1, Wakeup = 2, Service = 3, Call(name) = 4, Syscall(name) = 5, GcPause = 6,
});
numbered!(spike_subject: SpikeSubject(span: Option<Span>) { Requests = 0, Span(span?) = 1, Cpu = 2, Blocked = 3 });
numbered!(stall_unit: StallUnit { Cycles = 0, Slots = 1 });
numbered!(tier: Tier in Tier::ALL);
numbered!(tracer: Tracer(function: Text) { Switches = 0, Syscalls = 1, Allocations = 2, Calls(function) = 3 });
numbered!(unit: Unit { Nanoseconds = 0, Count = 1, Bytes = 2 });
numbered!(unnamed: Unnamed(marker: Option<Marker>) {
    Pending = 1, Stripped = 2, Unreadable = 3, Replaced = 4, HiddenKernel = 5, NotInJitMap = 6, Reused = 7,
    Probed = 8, Imported = 9, Marker(marker?) = 10,
});
numbered!(wait_reason: WaitReason in WaitReason::all());
