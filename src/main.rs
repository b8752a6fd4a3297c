//! stalltop: a live profiler for Linux terminals. `docs/architecture.md` explains the layers.

mod analysis;
mod bench;
mod cli;
mod code;
mod collect;
mod engine;
mod formats;
mod http;
mod model;
mod source;
mod sys;
mod target;
mod tui;

fn main() -> std::process::ExitCode {
    sys::users::use_built_in_lookups();
    if target::serve_as_supervisor() || source::trace::serve_as_janitor() || source::serve_as_ptrace_helper()
    {
        return std::process::ExitCode::SUCCESS;
    }
    cli::main()
}
