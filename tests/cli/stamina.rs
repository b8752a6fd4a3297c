//! What may befall a long run.

use std::fs;
use std::time::Instant;

use rustix::process::Signal;

use crate::support::{
    Lab, Level, Terminal, is_running, needs, needs_ptrace_attach, needs_root, needs_tools, states, text,
    until_true,
};

#[test]
fn a_recording_that_is_killed_leaves_its_last_checkpoint() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let target = lab.start("tree");
    let recorder = lab.attach(&target, "");
    target.works(0.2);
    target.signal(Signal::STOP);
    until_true("a checkpoint", || lab.path("out.stall").exists());
    recorder.signal(Signal::KILL);
    assert!(lab.profile("out.stall").number("/duration_s") >= 8.0);
}

#[test]
fn what_is_lost_while_stalltop_is_stopped_shows_and_is_made_good() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("tree", &[]);
    let target = lab.start("tree");
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&["left_leaf"]);
    terminal.process.signal(Signal::STOP);
    target.works(2.0);
    terminal.process.signal(Signal::CONT);
    target.works(1.0);
    terminal.shows(&["  lost "]);
    let profile = terminal.save(&lab);
    assert!(profile.number("/samples/lost") > 500.0, "{profile}");
    assert!(
        (profile.seconds(&[]) / profile.thread_seconds("tree", "cpu_pct") - 1.0).abs() < 0.25,
        "{profile}"
    );
}

#[test]
fn killed_at_any_moment_of_attaching_it_leaves_the_target_running() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let target = lab.start("tree");
    for sampler in ["auto", "ptrace -F 1000"] {
        if sampler != "auto" && !needs_ptrace_attach(Level::Own) {
            continue;
        }
        // The moments are spread over the time that attaching takes on this machine, and a little beyond it.
        let start = Instant::now();
        let recorder = lab.attach(&target, &format!("--sampler {sampler}"));
        let attaching = start.elapsed();
        drop(recorder);
        for step in 0..40 {
            let record = format!("record -o out.stall --sampler {sampler} -p {}", target.id());
            let recorder = lab.spawn(lab.stalltop(&record));
            std::thread::sleep(attaching * step / 25);
            recorder.signal(Signal::KILL);
            recorder.finish();
            until_true(&format!("the target to run, after {sampler}"), || states(target.id()) == "R");
        }
    }
    target.works(0.05);
}

#[test]
fn ctrl_c_again_and_again_still_gives_a_whole_file() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let target = lab.start("tree");
    let recorder = lab.attach(&target, "");
    target.works(0.2);
    while is_running(recorder.id()) {
        recorder.signal(Signal::INT);
        std::thread::yield_now();
    }
    assert!(lab.conclude(recorder).number("/duration_s") > 0.1 && lab.snapshots() == ["out.stall"]);
}

#[test]
fn a_full_disk_keeps_the_earlier_file_and_the_screen() {
    let lab = Lab::new(Level::Own);
    let Some(options) = lab.unshare("--mount") else { return };
    let wrapper = format!("unshare {options}");
    let prelude = "mkdir -p full; mount -t tmpfs -o size=4k none full; cd full; echo precious >old";
    let script =
        format!("{prelude}; {} record -o old -- true || cat old; ls -A", env!("CARGO_BIN_EXE_stalltop"));
    let output = lab.spawn(lab.after(&wrapper, &script, "--version")).finish();
    assert!(text(&output.stdout).starts_with("precious\nold\nstalltop"), "{output:?}");
    assert!(text(&output.stderr).contains("no space left on device; free some space"), "{output:?}");

    let command = lab.after(&wrapper, &format!("{prelude}; export HOME=$PWD TMPDIR=$PWD"), "-- sleep 600");
    let mut terminal = Terminal::xterm(&lab, command);
    terminal.shows(&["live"]);
    terminal.press("s").shows(&["no space left"]);
    terminal.press("4").shows(&["live", "!no space left"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn a_process_that_takes_over_an_id_is_not_taken_for_the_old_one() {
    let lab = Lab::new(Level::Own);
    if !needs_root("to choose a process's id") {
        return;
    }
    lab.build("heir", &[]);
    for sampler in ["auto", "ptrace"] {
        let [old, other] = [(); 2].map(|()| lab.spawn(lab.line("sleep 600")));
        let mut recorder = lab.spawn(lab.stalltop(&format!(
            "record -o out.stall --sampler {sampler} -p {},{}",
            old.id(),
            other.id()
        )));
        recorder.await_error("recording");
        let id = old.id();
        let mut heir = lab.start(&format!("heir {id}"));
        drop(old);
        if !needs(!heir.await_output("taken").contains("nobody"), "the right to choose a process's id") {
            return;
        }
        let ran = || {
            fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
        };
        until_true("the heir's work", || ran() > Some(1_200_000_000));
        let profile = lab.interrupt(recorder);
        assert!(
            !profile.report["threads"].to_string().contains("heir") && profile.seconds(&[]) < 0.1,
            "{sampler}: {profile}"
        );
    }
}

#[test]
fn completions_and_the_manual_page_know_the_subcommands() {
    if !needs_tools(&["bash"]) {
        return;
    }
    let lab = Lab::new(Level::Own);
    fs::write(lab.path("completions"), lab.output("completions bash")).unwrap();
    lab.shell(r#"bash -c '. ./completions; COMP_WORDS=(stalltop diff --norm) COMP_CWORD=2; _stalltop stalltop --norm diff; [ "$COMPREPLY" = --normalise ]'"#);
    let page = lab.output("man");
    assert!(
        page.contains(".SH \"STALLTOP RECORD\"")
            && page.contains(r"max\-overhead")
            && !page.contains("KEEPER"),
        "{page}"
    );
}
