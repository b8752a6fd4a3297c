//! Tells the code that a program's authors wrote from that of its language and its libraries.

use crate::model::{Function, Origin, SourceLine};

const LIBRARY_NAMES: [&str; 28] = [
    "core::",
    "std::",
    "alloc::",
    "hashbrown::",
    "compiler_builtins::",
    "__",
    "operator ",
    "runtime.",
    "runtime/",
    "internal/",
    "sync.",
    "sync/",
    "syscall.",
    "fmt.",
    "os.",
    "time.",
    "strconv.",
    "bufio.",
    "io.",
    "net.",
    "net/",
    "crypto/",
    "database/sql",
    "java.",
    "jdk.",
    "sun.",
    "Builtin",
    "v8::",
];
const LIBRARY_FOLDERS: [&str; 6] =
    ["/rustc/", "/rust/deps/", "/.cargo/registry/", "/usr/include/", "/pkg/mod/", "/include/c++/"];

/// The functions that a thread begins in. A program may have its own whose names begin like these.
#[rustfmt::skip]
const THREAD_ENTRIES: [&str; 12] = [
    "_start", "_start_c", "start_thread", "thread_start", "clone3", "__clone", "__clone3", "__GI___clone", "__GI___clone3",
    "runtime.goexit", "runtime.goexit.abi0", "runtime.main",
];

/// How the names of the frames begin that lead from the kernel's entry points to its work.
#[rustfmt::skip]
const KERNEL_DISPATCH: [&str; 18] = [
    "do_syscall_", "x64_sys_call", "__x64_sys_", "__se_sys_", "__do_sys_", "ksys_", "exc_page_fault", "do_user_addr_fault",
    "sysvec_", "__sysvec_", "common_interrupt", "irq_exit_rcu", "__irq_exit_rcu",
    "el0_", "do_el0_", "invoke_syscall", "__arm64_sys_", "do_mem_abort",
];

/// Whether `function` only leads into the kernel, or into a thread.
pub fn is_entry(function: &Function) -> bool {
    let name = &*function.name;
    THREAD_ENTRIES.contains(&name)
        || name.starts_with("__libc_start_")
        || function.is_kernel_entry()
        || KERNEL_DISPATCH.iter().any(|start| name.starts_with(start))
}

/// Whether `function` is the program's own code. `line` may be any of its lines. It is needed because inlined
/// functions have no path in their name if the binary has only line tables.
pub fn is_own(function: &Function, line: Option<&SourceLine>) -> bool {
    if matches!(function.origin, Origin::ManagedProgram | Origin::ManagedPackage | Origin::ManagedRuntime) {
        return function.origin == Origin::ManagedProgram;
    }
    let name = function.name.trim_start_matches(['<', '&', '*']);
    // A trait method of a built-in type, such as `<usize as core::iter::Step>::forward`.
    let is_builtin_type = name.split_once(" as ").is_some_and(|(of, _)| !of.contains("::"));
    let is_library = is_builtin_type
        || THREAD_ENTRIES.contains(&name)
        || name.ends_with("@plt")
        // A closure with no path says less than the function around it.
        || name.starts_with('{')
        || LIBRARY_NAMES.iter().any(|start| name.starts_with(start))
        || line.is_some_and(|line| LIBRARY_FOLDERS.iter().any(|folder| line.file.contains(folder)));
    !is_library && (function.origin == Origin::Application || is_managed(function))
}

/// Whether `function` is written in the language that a runtime executes. Such a function says more than the
/// runtime's own.
pub fn is_managed(function: &Function) -> bool {
    function.unnamed.is_none() && function.origin.is_managed()
}
