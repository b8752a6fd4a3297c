//! `stalltop watch`, and `view` on its folder.

use std::fs;

use rustix::process::Signal;

use crate::support::{Lab, Level, Process, Terminal, needs_ptrace_attach, text, until};

fn start(lab: &Lab, arguments: &str) -> Process {
    let mut watcher = lab.spawn(lab.stalltop(&format!("watch -o caught {arguments}")));
    watcher.await_error("Ctrl-C stops");
    watcher
}

/// Waits until the watcher has saved its `count`th snapshot of that kind, and returns the file.
#[track_caller]
fn saved(watcher: &mut Process, kind: &str, count: usize) -> String {
    until(|| {
        let said = watcher.await_error("");
        let files = said.lines().filter_map(|line| line.split_once(" Saved ")).map(|split| split.1);
        files
            .filter(|file| file.contains(&format!("Z-{kind}")))
            .nth(count - 1)
            .map(String::from)
            .ok_or(said.clone())
    })
}

#[test]
fn a_spike_is_caught_and_its_file_opens_on_it() {
    let Some(mut lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("nightly", &[]);
    // A spike is one only if the server gets a good part of a CPU.
    let alone = lab.exclude_others();
    let mut server = lab.start("nightly");
    let mut watcher = start(&lab, &format!("-p {}", server.id()));
    server.works(0.3);
    server.go();
    let file = saved(&mut watcher, "spike", 1);
    drop(alone);
    let said = watcher.await_error("");
    assert!(said.contains("Z spike: CPU rose from") && said.contains("nightly_compaction has"), "{said}");

    let profile = lab.profile(&file);
    assert!(
        profile.report["trigger"] == "spike" && profile.percent(&["nightly_compaction"]) > 90.0,
        "{profile}"
    );
    let whole = lab.profile(&format!("{file} --from 0"));
    assert!(
        whole.number("/duration_s") >= profile.number("/to_s") + 2.5 && whole.seconds(&["serve"]) > 0.0,
        "{whole}"
    );

    server.wait();
    assert!(watcher.finish().status.success());
    let listing = lab.output("view caught");
    let kinds = Vec::from_iter(listing.lines().map(|line| line.split_whitespace().nth(2).unwrap()));
    assert_eq!(kinds, ["exit", "spike"], "{listing}");
    let mut terminal = Terminal::open(&lab, "view caught");
    terminal.shows(&["Snapshots: 2 in caught", "nightly has ended"]);
    terminal.press("j\r").shows(&["saved on spike. CPU rose from", "▏nightly_compaction"]);
    terminal.press("\x1b").shows(&["whole run"]);
    terminal.press("\x1b").shows(&["Snapshots: 2 in caught"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn a_name_is_awaited_and_followed_across_a_restart() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let name = format!("night{}", std::process::id());
    lab.build_as("nightly", &name, &[]);
    let mut watcher = start(&lab, &format!("--name ^{name}$ --on exit --cooldown 0"));
    for round in 1..=2 {
        let mut server = lab.start(&name);
        watcher.signal(Signal::USR1);
        let pid = server.id();
        let has_server = |file: &str| {
            lab.profile(file).report["threads"].as_array().unwrap().iter().any(|it| it["pid"] == pid)
        };
        assert!(has_server(&saved(&mut watcher, "signal", round)));
        server.wait();
        assert!(has_server(&saved(&mut watcher, "exit", round)));
        watcher.await_error(&format!("Process {pid} has ended"));
    }
    watcher.signal(Signal::TERM);
    assert!(watcher.finish().status.success());
}

#[test]
fn a_deadlock_is_saved_once_and_a_launched_commands_end_gives_the_status() {
    if !needs_ptrace_attach(Level::Own) {
        return;
    }
    let lab = Lab::new(Level::Own);
    lab.build("waits", &[]);
    let mut watcher = start(&lab, "--cooldown 0 -- ./waits deadlock");
    let file = saved(&mut watcher, "deadlock", 1);
    assert_eq!(lab.profile(&file).report["findings"][0]["id"], "deadlock");
    watcher.signal(Signal::USR1);
    saved(&mut watcher, "signal", 1);
    assert_eq!(fs::read_dir(lab.path("caught")).unwrap().count(), 2);

    let output = lab.run("watch -o other -- sh -c 'exit 7'");
    assert_eq!(output.status.code(), Some(7));
    assert!(text(&output.stderr).contains("exit: sh has ended with status 7"), "{output:?}");
}

#[test]
fn a_snapshot_that_finds_the_disk_full_is_saved_once_there_is_room() {
    let lab = Lab::new(Level::Own);
    let Some(options) = lab.unshare("--mount") else { return };
    lab.build("nightly", &[]);
    let prelude = "mkdir disk; mount -t tmpfs -o size=1M none disk; head -c 1M /dev/zero >disk/filler";
    let mut watcher =
        lab.spawn(lab.after(&format!("unshare {options}"), prelude, "watch -o disk/caught -- ./nightly"));
    watcher.await_error("Ctrl-C stops");
    watcher.signal(Signal::USR1);
    watcher.await_error("no space left on device. It will be tried again");
    let disk = format!("/proc/{}/cwd/disk", watcher.id());
    fs::remove_file(format!("{disk}/filler")).unwrap();
    watcher.await_error("after all");
    lab.shell(&format!("cp {disk}/caught/*.stall out.stall"));
    assert_eq!(lab.profile("out.stall").report["trigger"], "signal");
}
