//! What the machine view costs beside top, among 2,000 processes in a pid namespace of their own.

use std::fs;

use crate::screen::watch;
use crate::support::{Lab, Terminal, median, needs_tools};
use crate::{row, sized};

/// The CPU time of a process in seconds, which is more exact than the clock ticks of its `stat`.
fn cpu_seconds(pid: &str) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let schedstats =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    schedstats.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
}

/// The percentage of a core that `program` takes over its first seconds, its start included. Twenty of the processes
/// wake ten times a second.
fn cost(lab: &Lab, options: &str, program: &str, first_words: &str) -> f64 {
    let script = format!(
        "(for _ in $(seq 1960); do sleep 999 & done; for _ in $(seq 20); do (while :; do sleep 0.1; done) & done; touch ready; wait) &
        until rm ready 2>/dev/null; do sleep 1; done; exec {program}"
    );
    let mut command = lab.command("unshare", options);
    command.args(["sh", "-c", &script]);
    let mut terminal = Terminal::xterm(lab, command);
    let unshare = terminal.process.id();
    terminal.shows(&[first_words]);
    let seconds = sized(15, 30);
    watch(&mut terminal, seconds);
    let processes = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    let viewer = processes.into_iter().find(|stat| stat.ppid == unshare as i32).unwrap();
    let used = cpu_seconds(&viewer.pid.to_string());
    terminal.press("q").process.wait();
    used / seconds as f64 * 100.0
}

pub fn beside_top(lab: &Lab) {
    let Some(options) = lab.unshare("--mount --pid --fork --kill-child --mount-proc") else { return };
    if !needs_tools(&["top"]) {
        return;
    }
    let stalltop = lab.stalltop("").get_program().display().to_string();
    let round =
        |_| [cost(lab, &options, &stalltop, "Processes"), cost(lab, &options, "top -d 1.5", "COMMAND")];
    let rounds = Vec::from_iter((0..sized(1, 3)).map(round));
    let own = median(rounds.iter().map(|round| round[0]).collect()).unwrap();
    let ratio = median(rounds.iter().map(|round| round[0] / round[1]).collect()).unwrap();
    row("the machine view with 2,000 processes", format!("{own:.2}% of a core; {ratio:.2} of top's"), "1");
}
