//! Classifies frames: by the origin of their code, as a wait, or as a runtime's background work.

use crate::model::{Function, Origin};

/// Background work that a managed runtime does on its own threads, whichever module it runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuntimeWork {
    Gc,
    Compiler,
}

/// Recognises one kind of work by the prefixes of the names of its threads, or of the functions that they run.
struct Prefixes {
    kind: RuntimeWork,
    threads: &'static [&'static str],
    functions: &'static [&'static str],
}

const PREFIXES: [Prefixes; 2] = [
    Prefixes {
        kind: RuntimeWork::Gc,
        threads: &[
            "GC Thread#",
            "GC task thread",
            "G1 ",
            "Gang worker#",
            "ZDriver",
            "ZWorker",
            "ZDirector",
            "Shenandoah",
            "ParGC ",
        ],
        functions: &[
            "runtime.gcBgMarkWorker",
            "runtime.bgsweep",
            "runtime.bgscavenge",
            "v8::internal::ConcurrentMarking::",
            "v8::internal::ScavengerCollector::JobTask",
            "v8::internal::Sweeper::SweeperJob",
            "v8::internal::Sweeper::MajorSweeperJob",
        ],
    },
    Prefixes {
        kind: RuntimeWork::Compiler,
        threads: &["C1 CompilerThre", "C2 CompilerThre", "JVMCI"],
        functions: &[
            "v8::internal::OptimizingCompileDispatcher::CompileTask",
            "v8::internal::OptimizingCompileTaskExecutor::CompileTask",
            "v8::internal::maglev::MaglevConcurrentDispatcher::JobTask",
        ],
    },
];

impl RuntimeWork {
    pub const ALL: [Self; 2] = [Self::Gc, Self::Compiler];

    pub(super) fn of_thread(name: &str) -> Option<Self> {
        PREFIXES
            .iter()
            .find(|row| row.threads.iter().any(|start| name.starts_with(start)))
            .map(|row| row.kind)
    }

    pub(super) fn of_function(name: &str) -> Option<Self> {
        PREFIXES
            .iter()
            .find(|row| row.functions.iter().any(|start| name.starts_with(start)))
            .map(|row| row.kind)
    }
}

/// The kind of code that a frame or a source belongs to. It decides the frame's colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrameClass {
    Code(Origin),
    RuntimeWork(RuntimeWork),
    Wait,
}

impl FrameClass {
    pub fn of(function: &Function) -> Self {
        match function.origin {
            _ if function.wait_reason().is_some() => Self::Wait,
            // An interpreter and the functions that it runs count as one source.
            Origin::Interpreted => Self::Code(Origin::Interpreter),
            origin => Self::Code(origin),
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Code(Origin::Application) => "application",
            Self::Code(Origin::Library) => "library",
            Self::Code(Origin::Kernel) => "kernel",
            Self::Code(Origin::Jit) => "JIT",
            Self::Code(Origin::Interpreter | Origin::Interpreted) => "interpreter",
            Self::Code(Origin::ManagedProgram) => "program",
            Self::Code(Origin::ManagedPackage) => "package",
            Self::Code(Origin::ManagedRuntime) => "runtime",
            Self::Code(Origin::Marker) => "unknown",
            Self::RuntimeWork(RuntimeWork::Gc) => "GC",
            Self::RuntimeWork(RuntimeWork::Compiler) => "compiler",
            Self::Wait => "wait",
        }
    }
}
