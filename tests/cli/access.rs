//! What is left where perf events or ptrace are refused.

use rustix::process::Signal;

use crate::support::{Lab, Level, Terminal, is_root, is_running, needs, text};

/// Yama lets an ordinary user trace only their descendants.
pub fn may_attach_with_ptrace(level: Level) -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or("0".into());
    needs(
        scope.trim() == "0" || (level == Level::Own && is_root()),
        "ptrace on a process that is not a child",
    )
}

#[test]
fn doctor_names_the_level_and_what_raises_it() {
    let locked = Lab::new(Level::Locked);
    assert_eq!(locked.json("doctor --json")["level"], "locked");
    let advice = locked.output("doctor");
    assert!(advice.contains("seccomp") && advice.contains("--cap-add"), "{advice}");
    let user = Lab::new(Level::User);
    assert!(
        user.json("doctor --json")["level"] == "full" || user.output("doctor").contains("To raise the level")
    );
}

#[test]
fn counters_are_measured_or_absent_with_a_reason() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let profile = lab.record("-- ./tree 8");
    match profile.report["access"]["missing"]["counters"]["reason"].as_str() {
        Some(reason) => {
            assert!(profile.report["ipc"].is_null() && profile.report["stall"]["source"] != "counters");
            assert!(lab.output("report out.stall").contains(reason));
            needs(false, "hardware counters to check IPC; it checked their absence");
        }
        None => assert!((0.05..10.0).contains(&profile.number("/ipc")), "{}", profile.report["ipc"]),
    }
}

#[test]
fn the_demo_shows_a_flame_without_perf_events() {
    let lab = Lab::new(Level::Locked);
    let mut terminal = Terminal::open(&lab, "demo");
    terminal.shows(&["ptrace", "worker-1", "all  total 100%", "req/s", "p50"]);
    terminal.finds("lookup");
    terminal.press("5j").shows(&["mean wait", "no switch records"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn an_attached_process_is_traced_only_when_the_user_says_so() {
    if !may_attach_with_ptrace(Level::Locked) {
        return;
    }
    let lab = Lab::new(Level::Locked);
    lab.build("tree", &[]);
    let target = lab.start("tree");
    let unasked = lab.run(&format!("record -o out.stall -d 0.5 -p {}", target.id()));
    assert!(text(&unasked.stderr).contains("--sampler ptrace"), "{unasked:?}");
    assert_eq!(lab.profile("out.stall").report["access"]["sampler"], "none");

    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&["Press p", "00:01", "!left_leaf"]);
    terminal.press("p").shows(&["left_leaf", "ptrace", "!Press p"]);
    assert!(terminal.press("q").finish().success());
    let status = std::fs::read_to_string(format!("/proc/{}/status", target.id())).unwrap();
    assert!(status.contains("TracerPid:\t0") && status.contains("State:\tR"), "{status}");
}

#[test]
fn without_any_sampler_the_threads_are_still_measured() {
    let lab = Lab::new(Level::Sealed);
    lab.build("equals", &[]);
    let mut target = lab.start("equals");
    let recorder = lab.attach(&target, "");
    target.go();
    target.await_output("done");
    recorder.signal(Signal::TERM);
    let profile = lab.conclude(recorder);
    assert!((profile.thread_seconds("steady", "cpu_pct") - 1.0).abs() < 0.05, "{}", profile.report);
    assert!(
        profile.report["samples"]["whole_pct"].is_null() && profile.report["latency"]["runqueue"].is_null()
    );
    assert!(is_running(target.id()));

    let mut terminal = Terminal::open(&lab, "-- sleep 600");
    terminal.shows(&["No stacks", "--cap-add", "sleep", "!Press p"]);
    assert!(terminal.press("q").finish().success());
}
