//! Perf events on a cgroup, instead of on each thread.

use crate::support::cgroup::TestCgroup;
use crate::support::{Lab, Level, Process, text, until_true};

#[test]
fn threads_that_end_within_a_period_get_their_stacks_and_a_stranger_in_their_cgroup_is_left_out() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some(group) = TestCgroup::for_perf() else { return };
    lab.build("brief", &[]);
    lab.build("tree", &[]);
    let stranger = lab.start("tree");
    group.add(stranger.id());
    let output = lab.spawn(lab.after("", &group.entry(), "record -o out.stall -- ./brief")).finish();
    let truth: f64 = text(&output.stdout).trim().parse().unwrap();
    let profile = lab.profile("out.stall");
    assert_eq!(profile.report["access"]["perf_scope"], "cgroup");
    assert!((profile.seconds(&["per_request"]) / truth - 1.0).abs() <= 0.1, "{truth} s in {profile}");
    assert!(profile.number("/latency/blocked/count") > 0.0, "{profile}");
    let threads = lab.output("export out.stall --format threads-csv");
    assert!(threads.lines().skip(1).all(|row| row.starts_with("brief,")), "{threads}");
    let functions = profile.report["functions"].as_array().unwrap();
    assert!(functions.iter().all(|function| function["module"] != "tree"), "{profile}");
}

#[test]
fn the_flame_adds_up_to_the_cpu_time_through_brief_threads_and_processes_and_execs() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some(group) = TestCgroup::for_perf() else { return };
    lab.build("accounts", &["-DSTEPS=5000"]);
    for mode in ["threads", "processes", "exec", "subreaper"] {
        let arguments = format!("record -o out.stall --perf-scope cgroup -- ./accounts {mode}");
        let output = lab.spawn(lab.after("", &group.entry(), &arguments)).finish();
        let truth: f64 = text(&output.stdout).split_whitespace().next().unwrap().parse().unwrap();
        let profile = lab.profile("out.stall");
        assert!((profile.seconds(&[]) / truth - 1.0).abs() <= 0.05, "{mode}: {truth} s in {profile}");
    }
}

/// Starts `program` in `group`. It works once it is told to go on.
fn start_in(lab: &Lab, group: &TestCgroup, program: &str) -> Process {
    lab.build_as("inlined", program, &[&format!("-DWORK={program}")]);
    let member = lab.start(program);
    group.add(member.id());
    member
}

/// Waits until the events have been opened `count` times.
fn await_scope(lab: &Lab, count: usize) {
    let log = || std::fs::read_to_string(lab.path("log")).unwrap_or_default();
    until_true("events on another cgroup", || log().matches("the perf events are on").count() >= count);
}

fn record(lab: &Lab, target: &str) -> Process {
    let mut command = lab.stalltop(&format!("record -o out.stall --perf-scope cgroup {target}"));
    command.env("STALLTOP_LOG", "log");
    let mut recorder = lab.spawn(command);
    recorder.await_error("recording");
    recorder
}

#[test]
fn the_events_follow_a_cgroup_that_is_removed_and_made_anew() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some(group) = TestCgroup::for_perf() else { return };
    let folder = group.0.clone();
    let mut first = start_in(&lab, &group, "before");
    let recorder = record(&lab, &format!("--cgroup {}", folder.display()));
    first.go();
    first.wait();
    drop(group);
    let group = TestCgroup::create(folder).unwrap();
    let mut second = start_in(&lab, &group, "after");
    await_scope(&lab, 2);
    second.go();
    second.wait();
    let profile = lab.interrupt(recorder);
    assert!(profile.seconds(&["main;before"]) > 0.3 && profile.seconds(&["main;after"]) > 0.3, "{profile}");
}

#[test]
fn the_events_follow_a_process_into_another_cgroup() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some((first, second)) = TestCgroup::for_perf().zip(TestCgroup::for_perf()) else { return };
    lab.build("tree", &[]);
    let target = lab.start("tree");
    first.add(target.id());
    let recorder = record(&lab, &format!("-p {}", target.id()));
    second.add(target.id());
    await_scope(&lab, 2);
    target.works(1.0);
    let profile = lab.interrupt(recorder);
    assert!(
        profile.seconds(&["main;left_leaf"]) > 0.3 && profile.report["access"]["perf_scope"] == "cgroup",
        "{profile}"
    );
}
