//! The peer: `perf record --call-graph dwarf`.

use crate::support::{Lab, Process, is_running, tool, until};

/// Starts recording `target` to `perf.data`. `None` if perf is missing or refuses.
pub fn start(lab: &Lab, target: &str) -> Option<Process> {
    let _ = std::fs::remove_file(lab.path("perf.data"));
    let arguments = format!("record -N -e cpu-clock -F 999 --call-graph dwarf -o perf.data {target}");
    let perf = lab.spawn(lab.command(tool("perf")?, &arguments));
    let has_begun = || lab.path("perf.data").metadata().is_ok_and(|file| file.len() > 0);
    until(|| (has_begun() || !is_running(perf.id())).then_some(()).ok_or("perf's start".into()));
    has_begun().then_some(perf)
}

/// A process and its children, since perf does not look for those.
pub fn family(process: &Process) -> String {
    let all = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    let family = all.filter(|stat| [stat.pid, stat.ppid].contains(&(process.id() as i32)));
    family.map(|stat| stat.pid.to_string()).collect::<Vec<_>>().join(",")
}
