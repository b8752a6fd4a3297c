//! The machine view, and a target's neighbours. Each test sees only the processes of a pid namespace of its own.

use std::process::Command;

use crate::support::{Lab, Level, Terminal, needs_tools, needs_two_cpus, nth_cpu, pin, until};

/// A command that runs `prelude` and then stalltop in a new pid namespace.
pub fn in_namespace(lab: &Lab, prelude: &str, arguments: &str) -> Option<Command> {
    let options = lab.unshare("--mount --pid --fork --kill-child --mount-proc")?;
    Some(lab.after(&format!("unshare {options}"), prelude, arguments))
}

#[test]
fn a_loop_of_short_commands_puts_its_shell_first_and_enter_and_esc_go_there_and_back() {
    let lab = Lab::new(Level::Own);
    lab.shell("cp /bin/sh looper");
    lab.build("brief", &[]);
    // Nearly all the CPU time is that of the commands, and none of them lives to be listed twice.
    let prelude = "./looper -c 'while :; do ./brief 3 >/dev/null; done' & sleep 999 & :";
    let Some(command) = in_namespace(&lab, prelude, "") else { return };
    let mut terminal = Terminal::xterm(&lab, command);
    until(|| {
        let screen = terminal.screen().contents();
        let is_first = screen.lines().any(|line| line.contains('▶') && line.contains("looper"));
        if is_first && screen.contains("CPU: rows") { Ok(()) } else { Err(screen) }
    });
    terminal.shows(&["memory", "steal", "QUEUE%", "sleep"]);
    terminal.press("loop").shows(&["filter: loop", "!sleep"]);
    terminal.press("\r").shows(&["looper (", "live", "Esc back"]);
    terminal.press("\x1b").shows(&["filter: loop", "Processes"]);
    terminal.press("\x1b").shows(&["type to filter"]);
    terminal.press("stalltop\r").shows(&["stalltop itself"]);
    terminal.press("\x1b").shows(&["type to filter"]);
    terminal.press("\t").shows(&["Cgroups: 1", "CGROUP"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn a_target_that_queues_behind_itself_does_not_blame_processes_on_other_cpus() {
    if !needs_two_cpus() || !needs_tools(&["taskset"]) {
        return;
    }
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    lab.build_as("tree", "hog", &[]);
    pin(0);
    let prelude = format!("for _ in 1 2 3 4; do taskset -c {} ./hog >/dev/null & done", nth_cpu(1));
    let arguments = "record -o out.stall -d 4 -- sh -c './tree & ./tree & ./tree'";
    let Some(command) = in_namespace(&lab, &prelude, arguments) else { return };
    let profile = lab.conclude(lab.spawn(command));
    let names = Vec::from_iter(profile.report["neighbours"].as_array().unwrap().iter().map(|it| &it["name"]));
    assert!(names.iter().all(|name| *name == "stalltop"), "{names:?}");
    assert!(profile.number("/threads/0/queued_pct") > 25.0, "{}", profile.report["threads"]);
    assert!(
        !profile.report["findings"].to_string().contains("noisy-neighbour"),
        "{}",
        profile.report["findings"]
    );
}
