//! The peer: `perf record --call-graph dwarf`.

use std::collections::BTreeSet;

use crate::support::{Lab, Process, Profile, is_running, tool, until};

/// Starts recording `target` to `perf.data`. `None` if perf is missing or refuses.
pub fn start(lab: &Lab, target: &str) -> Option<Process> {
    let _ = std::fs::remove_file(lab.path("perf.data"));
    let arguments = format!("record -N -e cpu-clock -F 999 --call-graph dwarf -o perf.data {target}");
    let perf = lab.spawn(lab.command(tool("perf")?, &arguments));
    let has_begun = || lab.path("perf.data").metadata().is_ok_and(|file| file.len() > 0);
    until(|| (has_begun() || !is_running(perf.id())).then_some(()).ok_or("perf's start".into()));
    has_begun().then_some(perf)
}

/// Every process in a profile, since perf does not look for children.
pub fn pids(profile: &Profile) -> String {
    let threads = profile.report["threads"].as_array().unwrap();
    let pids: BTreeSet<_> = threads.iter().map(|thread| thread["pid"].to_string()).collect();
    Vec::from_iter(pids).join(",")
}
