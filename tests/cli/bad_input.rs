//! Each mistake gets one line with its cause and remedy, and status 2.

use std::fs;

use crate::support::{Lab, Level, Terminal, needs_root, text};

#[track_caller]
pub fn refuses(lab: &Lab, arguments: &str, cause: &str, remedy: &str) {
    let output = lab.run(arguments);
    let said = text(&output.stderr);
    assert!(output.status.code() == Some(2) && output.stdout.is_empty(), "{arguments}: {output:?}");
    assert!(
        said.lines().count() == 1 && said.contains(cause) && said.contains(remedy),
        "{arguments}: {said}"
    );
}

#[test]
fn a_bad_target_or_option_is_refused() {
    let lab = Lab::new(Level::Own);
    fs::write(lab.path("notes"), "text").unwrap();
    refuses(&lab, "record -p 2147483646", "no such process", "pick one");
    refuses(&lab, "record --name ^no-such-name$", "no process matches", "pick one");
    refuses(&lab, "record --name (", "not a regular expression", "escape");
    refuses(&lab, "record", "nothing to record", "-p PID");
    refuses(&lab, "record -- no-such-command", "no such file", "PATH");
    refuses(&lab, "record -- ./notes", "permission denied", "executable");
    refuses(&lab, "record -F 0 -- true", "--frequency", "--help");
    refuses(&lab, "record -d soon -- true", "soon", "10s");
    refuses(&lab, "record --max-overhead 0 -- true", "--max-overhead", "0.01 to 100");
    refuses(&lab, "record --load ftp://127.0.0.1/ -- true", "ftp://127.0.0.1/", "http://");
    refuses(&lab, "record --cgroup /no/such/group", "no cgroup", "/proc/PID/cgroup");
    refuses(&lab, "record --container no-such-container", "no running container", "ids");
    refuses(&lab, "record --debug-dir absent -- true", "absent", "folder that exists");
    refuses(&lab, "sleep 1", "sleep", "goes after --");
    assert_eq!(lab.snapshots(), [""; 0]);
}

#[test]
fn another_users_process_is_refused() {
    if needs_root("to start processes as two users") {
        let owner = Lab::new(Level::Own);
        let target = owner.spawn(owner.command("sleep", "600"));
        refuses(
            &Lab::new(Level::User),
            &format!("record -p {}", target.id()),
            "belongs to user root",
            "sudo",
        );
    }
}

#[test]
fn a_failed_start_never_runs_the_command() {
    let lab = Lab::new(Level::Sealed);
    // `refuses` also waits for every process that holds stalltop's output.
    refuses(&lab, "record -o missing/out.stall -- touch ran", "missing/out.stall", "-o");
    refuses(&lab, "record -o . -- touch ran", "cannot write", "-o");
    refuses(&lab, "record --sampler perf -- touch ran", "seccomp", "--cap-add");
    refuses(&lab, "record --sampler ptrace -- touch ran", "ptrace", "run: ");
    refuses(&lab, "-- touch ran", "needs a terminal", "stalltop record");
    assert!(!lab.path("ran").exists());
}

#[test]
fn a_failed_start_keeps_the_file_that_was_there() {
    let lab = Lab::new(Level::Own);
    fs::write(lab.path("out.stall"), "precious").unwrap();
    refuses(&lab, "record -o out.stall -- no-such-command", "no such file", "PATH");
    assert_eq!((fs::read(lab.path("out.stall")).unwrap(), lab.snapshots().len()), (b"precious".into(), 1));
}

#[test]
fn a_damaged_snapshot_is_refused() {
    let lab = Lab::new(Level::Own);
    lab.record("-- true");
    let mut bytes = fs::read(lab.path("out.stall")).unwrap();
    fs::write(lab.path("cut"), &bytes[..bytes.len() - 1]).unwrap();
    bytes[60] ^= 1;
    fs::write(lab.path("flipped"), bytes).unwrap();
    fs::write(lab.path("empty"), "").unwrap();
    refuses(&lab, "report out.stall --from 1h", "leave nothing", "a recording of");
    refuses(&lab, "report out.stall --slow main", "did not time main", "--time main");
    for command in ["report", "view", "export --format svg"] {
        refuses(&lab, &format!("{command} cut"), "cut short", "again");
        refuses(&lab, &format!("{command} flipped"), "damaged", "again");
        refuses(&lab, &format!("{command} empty"), "it is empty", "stalltop record");
        refuses(&lab, &format!("{command} absent"), "no such file", "check the path");
    }
}

#[test]
fn an_error_on_the_screen_leaves_the_terminal_as_it_was() {
    let lab = Lab::new(Level::Own);
    let mut terminal = Terminal::open(&lab, "-- no-such-command");
    assert_eq!(terminal.finish().code(), Some(2));
    terminal.shows(&["cannot run no-such-command"]);
}

#[test]
fn a_bad_variable_is_named_and_an_empty_one_is_unset() {
    let lab = Lab::new(Level::Own);
    let [bad, empty] = ["soon", ""].map(|value| {
        let mut command = lab.stalltop("record -- true");
        command.env("STALLTOP_DURATION", value);
        lab.spawn(command).finish()
    });
    assert!(text(&bad.stderr).contains("STALLTOP_DURATION") && empty.status.success(), "{bad:?} {empty:?}");
}
