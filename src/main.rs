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
    if source::trace::serve_as_janitor() { std::process::ExitCode::SUCCESS } else { cli::main() }
}
