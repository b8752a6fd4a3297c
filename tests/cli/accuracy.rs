//! Programs whose right profile is known.

use rustix::process::Signal;

use crate::support::{Lab, Level, Profile, example, needs, tool, until};

fn check_split(lab: &Lab, options: &str, tolerance: f64) {
    if let Some(example) = example("split") {
        lab.copy(&example);
        let profile = lab.record(&format!("{options} -- ./split 4"));
        for (function, share) in [("split::sixty", 60.0), ("split::thirty", 30.0), ("split::ten", 10.0)] {
            assert!(
                (profile.percent(&["main", function]) - share).abs() <= tolerance,
                "{function} in {profile}"
            );
        }
    }
}

#[test]
fn perf_finds_a_known_split_within_2_points() {
    Lab::with_perf(Level::Own).inspect(|lab| check_split(lab, "--sampler perf", 2.0));
}

#[test]
fn ptrace_finds_a_known_split_within_5_points() {
    check_split(&Lab::new(Level::User), "--sampler ptrace", 5.0);
}

#[test]
fn ptrace_never_interrupts_a_busy_epoll_server() {
    let lab = Lab::new(Level::User);
    lab.build("epoll", &[]);
    let profile = lab.record("--sampler ptrace -F 1000 -- ./epoll");
    assert!(profile.seconds(&["main", "epoll_wait"]) > 0.0, "{profile}");
}

/// Each of its threads takes one second of CPU time.
fn record_equals(lab: &Lab) -> Profile {
    lab.build("equals", &[]);
    let mut target = lab.start("equals");
    let recorder = lab.attach(&target, "");
    target.go();
    target.await_output("done");
    recorder.signal(Signal::INT);
    lab.conclude(recorder)
}

#[test]
fn bursty_and_steady_threads_with_equal_cpu_time_are_equally_wide() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let profile = record_equals(&lab);
    assert!((profile.seconds(&["bursty"]) / profile.seconds(&["steady"]) - 1.0).abs() < 0.15, "{profile}");
    assert!(profile.number("/latency/blocked/count") > 100.0, "{profile}");
    assert!(profile.number("/latency/blocked/p50_us") >= 1900.0, "its sleeps are 2 ms");
}

#[test]
fn without_root_kernel_time_still_counts_and_shows_as_one_frame() {
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    if !needs(lab.json("doctor --json")["level"] == "user", "a user who may not sample the kernel") {
        return;
    }
    let profile = record_equals(&lab);
    for thread in ["reader", "steady"] {
        assert!(
            (profile.thread_seconds(thread, "cpu_pct") - 1.0).abs() < 0.05,
            "{thread}: {}",
            profile.report["threads"]
        );
        assert!((profile.seconds(&[thread]) - 1.0).abs() < 0.25, "{thread} in {profile}");
    }
    assert!(profile.seconds(&["reader;[kernel]"]) > 0.8, "{profile}");
    assert!(
        profile.thread_seconds("reader", "system_pct") > 0.8
            && profile.thread_seconds("steady", "user_pct") > 0.8
    );
}

#[test]
fn thread_cpu_agrees_with_pidstat_within_3_points() {
    let Some(pidstat) = tool("pidstat") else { return };
    let lab = Lab::new(Level::Own);
    lab.build("equals", &[]);
    let mut target = lab.start("equals");
    let recorder = lab.attach(&target, "");
    let mut peer = lab.spawn(lab.command(pidstat, &format!("-h -t -p {} 1", target.id())));
    // The work lies wholly inside both tools' time, so that they need not start together.
    peer.await_output("steady");
    target.go();
    target.await_output("done");
    let reports = |output: String| output.matches("reader").count();
    let so_far = reports(peer.output());
    until(|| (reports(peer.output()) >= so_far + 2).then_some(()).ok_or("pidstat's last report".into()));
    recorder.signal(Signal::INT);
    let (profile, table) = (lab.conclude(recorder), peer.output());
    for thread in ["steady", "bursty", "reader"] {
        let rows = table.lines().filter(|line| line.ends_with(thread));
        let seconds: f64 =
            rows.map(|row| row.split_whitespace().nth_back(2).unwrap().parse::<f64>().unwrap() / 100.0).sum();
        let points =
            (profile.thread_seconds(thread, "cpu_pct") - seconds) / profile.number("/duration_s") * 100.0;
        assert!(points.abs() <= 3.0, "{thread} is off by {points} points from\n{table}");
    }
}

/// `least` is how much of each function's 0.4 s must be found.
fn check_family(lab: &Lab, options: &str, least: f64) {
    lab.build("family", &[]);
    lab.build("plugin", &["-shared", "-fPIC"]);
    let mut target = lab.start("family");
    let recorder = lab.attach(&target, options);
    target.go();
    let profile = lab.conclude(recorder);
    let in_threads = [["old", "in_old_thread"], ["new", "in_new_thread"]];
    let in_main = ["in_old_process", "in_fork", "in_exec", "in_plugin"].map(|function| ["main", function]);
    for frames in in_threads.iter().chain(&in_main) {
        assert!((least..0.55).contains(&profile.seconds(frames)), "0.4 s of {frames:?} in {profile}");
    }
    assert!(profile.percent(&["[cut]"]) < 3.0, "{profile}");
}

#[test]
fn old_and_new_threads_forks_execs_and_libraries_are_followed() {
    Lab::with_perf(Level::Own).inspect(|lab| check_family(lab, "", 0.25));
    Lab::with_perf(Level::User).inspect(|lab| check_family(lab, "", 0.25));
}

#[test]
fn a_shell_that_forks_all_the_time_keeps_its_share() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let profile = lab.record("-- sh -c 'i=0; while [ $i -lt 2000 ]; do /bin/true; i=$((i+1)); done'");
    let own = profile.thread_seconds("sh", "cpu_pct");
    assert!(
        profile.seconds(&["sh"]) - profile.seconds(&["sh", "[unsampled]"]) > own * 0.6,
        "{own} s in {profile}"
    );
}

#[test]
fn ptrace_says_when_children_were_too_brief_to_see() {
    let lab = Lab::new(Level::Locked);
    let mut recorder = lab.spawn(lab.stalltop("record -o out.stall -- sh -c 'while :; do /bin/true; done'"));
    recorder.await_error("ended too soon to be seen");
}

#[test]
fn an_attached_process_that_ends_keeps_all_its_cpu_time() {
    let lab = Lab::new(Level::Own);
    lab.build("inlined", &[]);
    for options in ["", "--sampler ptrace"]
        .into_iter()
        .take(1 + usize::from(crate::access::may_attach_with_ptrace(Level::Own)))
    {
        let mut target = lab.start("inlined");
        let recorder = lab.attach(&target, options);
        target.go();
        target.wait();
        let profile = lab.conclude(recorder);
        let is_sampled = profile.number("/samples/total") > 0.0;
        assert!(
            !is_sampled || (profile.thread_seconds("inlined", "cpu_pct") - 0.4).abs() < 0.1,
            "{}",
            profile.report["threads"]
        );
    }
}

#[test]
fn ptrace_follows_them_too() {
    let lab = Lab::new(Level::Own);
    if crate::access::may_attach_with_ptrace(Level::Own) {
        // It starts on a new process only when it has noticed it.
        check_family(&lab, "--sampler ptrace", 0.05);
    }
}

#[test]
fn the_flame_is_the_same_with_either_linker_with_and_without_pie() {
    let lab = Lab::new(Level::Own);
    let linkers = ["-fuse-ld=bfd"].into_iter().chain(tool("ld.lld").map(|_| "-fuse-ld=lld"));
    for flags in linkers.flat_map(|linker| [[linker, "-fPIE", "-pie"], [linker, "-fno-PIE", "-no-pie"]]) {
        lab.build("tree", &flags);
        let profile = lab.record("-F 499 -- ./tree 8");
        for leaf in ["main;left_leaf", "main;branch;right_leaf"] {
            assert!((profile.percent(&["tree;_start", leaf]) - 50.0).abs() < 10.0, "{flags:?}: {profile}");
        }
    }
}
