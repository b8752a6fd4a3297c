//! Time off the CPU: where it goes, that it adds up, and the locks and moments that it leads to.

use std::fs;

use serde_json::Value;

use crate::support::{
    Lab, Level, Terminal, is_root, needs, needs_ptrace_attach, needs_root, needs_two_cpus, text,
};

fn built(level: Level) -> Lab {
    let lab = Lab::new(level);
    lab.build("waits", &[]);
    lab
}

#[test]
fn two_sleeps_show_their_shares_at_every_level() {
    // The programs only sleep, so all three run at once.
    let runs = [Level::Own, Level::User, Level::Locked].map(|level| {
        let lab = built(level);
        let recorder = lab.spawn(lab.stalltop("record -o out.stall -- ./waits naps"));
        (level, lab, recorder)
    });
    for (level, lab, recorder) in runs {
        let output = recorder.finish();
        assert!(output.status.success(), "{output:?}");
        let long_share: f64 = text(&output.stdout).trim().parse().unwrap();
        let profile = lab.selection("--mode offcpu");
        for (function, share) in [("long_nap", long_share), ("short_nap", 100.0 - long_share)] {
            assert!(
                (profile.percent(&["main", function]) - share).abs() <= 5.0,
                "{level:?}, {share}: {profile}"
            );
        }
        let explained = profile.percent(&["[sleep]"]) + profile.percent(&["[waiting for a CPU]"]);
        assert!(explained > 95.0, "{level:?}: {profile}");
    }
}

#[test]
fn spinners_run_and_queue_while_others_block_and_each_adds_up_to_its_wall_time() {
    if !needs_two_cpus() {
        return;
    }
    for level in [Level::Own, Level::User].into_iter().filter(|&level| needs_ptrace_attach(level)) {
        let Some(lab) = Lab::with_perf(level) else { continue };
        lab.build("waits", &[]);
        let profile = lab.observe("waits crowd", "", 4.0);
        let wall = lab.selection("--mode wall");
        let length = profile.number("/duration_s");
        for (thread, count) in [("spinner", 4.0), ("sleeper", 1.0), ("waiter", 1.0), ("waits", 1.0)] {
            assert!(
                (wall.seconds(&[thread]) / count / length - 1.0).abs() <= 0.03,
                "{thread} in {length} s: {wall}"
            );
        }
        assert!(wall.seconds(&["sleep_long", "[sleep]"]) > length * 0.97, "{wall}");
        assert!(wall.seconds(&["want_lock", "[lock]"]) > length * 0.97, "{wall}");
        // Other tests take their part of the two CPUs, so half is the most that a spinner gets.
        let queued = wall.seconds(&["spin", "[waiting for a CPU]"]) / 4.0 / length;
        assert!(queued > 0.45 && (wall.seconds(&["spin"]) / 4.0 / length) > 0.95, "{wall}");
        for thread in profile.report["threads"].as_array().unwrap() {
            let [cpu, queued, blocked] =
                ["cpu_pct", "queued_pct", "blocked_pct"].map(|field| thread[field].as_f64().unwrap());
            let is_right = if thread["name"] == "spinner" {
                cpu < 55.0 && queued > 40.0 && cpu + queued > 90.0
            } else {
                blocked > 99.0
            };
            assert!(is_right, "{thread}");
        }
    }
}

#[test]
fn threads_that_never_wake_have_their_stack_and_their_reason() {
    for level in
        [Level::Own, Level::User, Level::Locked].into_iter().filter(|&level| needs_ptrace_attach(level))
    {
        let lab = built(level);
        let target = lab.start("waits reasons");
        let stacks: [&[&str]; 6] = [
            &["read_pipe", "[pipe]"],
            &["read_socket", "[network]"],
            &["poll_nothing", "[poll]"],
            &["await_work", "[lock]"],
            &["sleep_long", "[sleep]"],
            &["waits", "main", "[child]"],
        ];
        // The screen is tall enough for the deep stack, whose outermost frame is there only once it is whole.
        let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        terminal.resize(240, 80).shows(&["live"]);
        terminal.press("2").shows(&["read_pipe", "read_socket", "poll_nothing", "await_work", "sleep_long"]);
        terminal.shows(&["go_deep", "[child]"]);
        terminal.save(&lab);
        let file = &lab.snapshots()[0];
        let profile = lab.profile(&format!("{file} --mode offcpu"));
        for stack in stacks {
            assert!(profile.seconds(stack) > 0.0, "{level:?}, {stack:?}: {profile}");
        }
        assert!(profile.seconds(&["go_deep", "[sleep]"]) > 0.0, "{level:?}: {profile}");
        for (stack, _) in profile.stacks.iter().filter(|(stack, _)| stack.contains(";go_deep;")) {
            assert_eq!(stack.matches(";sleep_deep").count(), 41, "{level:?}: {stack}");
        }
        let has_kernel_stacks = level == Level::Own && is_root() && fs::read("/proc/self/stack").is_ok();
        assert_eq!(
            profile.stacks.iter().any(|stack| stack.0.contains("sys_read")),
            has_kernel_stacks,
            "{profile}"
        );
        let busy = lab.profile(&format!("{file} --mode offcpu --hide-idle"));
        assert_eq!(
            stacks.map(|stack| busy.seconds(stack) > 0.0),
            [true, true, false, false, true, false],
            "{busy}"
        );
    }
}

#[test]
fn a_deadlock_is_on_the_first_screen_with_both_stacks() {
    for level in [Level::Own, Level::User].into_iter().filter(|&level| needs_ptrace_attach(level)) {
        let lab = built(level);
        let target = lab.start("waits deadlock");
        let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        terminal.shows(&[
            "Flame: off-CPU",
            "▏deposit",
            "▏audit",
            "take_both",
            "Deadlock: depositor",
            "auditor",
        ]);
        terminal.press("8").shows(&["accounts", "journal", "mutex", "Waiters", "Holders"]);
        assert!(terminal.press("q").finish().success());
    }
}

#[test]
fn the_hot_lock_ranks_first_with_its_waiters() {
    let lab = built(Level::User);
    let profile = lab.record("-- ./waits locks");
    let locks = profile.report["locks"].as_array().unwrap();
    let first = &locks[0];
    assert!(first["name"] == "accounts" && first["kind"] == "mutex" && first["threads"] == 4, "{locks:?}");
    assert!(
        locks.last().unwrap()["kind"] == "condition"
            && lab.selection("--mode offcpu").seconds(&["transfer", "[lock]"]) > 1.0,
        "{locks:?}"
    );
    assert!(
        profile.findings().iter().any(|finding| finding.0 == "lock-contention"),
        "{:?}",
        profile.findings()
    );

    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.press("8").shows(&["Waiters: accounts", "transfer", "condition"]);
    terminal.press("z").shows(&["hidden", "!condition"]);
    terminal.press("\r").shows(&["Flame: waits for accounts", "transfer", "!write_journal"]);
}

#[test]
fn a_spike_is_found_and_its_range_holds_its_stacks() {
    let lab = built(Level::User);
    let profile = lab.record("-- ./waits spike");
    // A busy machine adds spikes of waiting, which may rank higher.
    let spikes = profile.report["spikes"].as_array().unwrap();
    let rank = spikes.iter().position(|spike| spike["of"] == "CPU").unwrap_or_else(|| panic!("{spikes:?}"));
    let spike = &spikes[rank];
    assert_eq!(spike["function"], "rebuild_index", "{spikes:?}");
    let share = |from: &Value, to: &Value| {
        lab.selection(&format!("--from {from} --to {to}")).percent(&["rebuild_index"])
    };
    assert!(share(&spike["from_s"], &spike["to_s"]) > 80.0 && share(&0.into(), &1.into()) == 0.0);

    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.press("9").shows(&["Heat map", "rebuild_index"]);
    terminal.press(&"j".repeat(rank + 1)).press("\r").shows(&[
        "Flame: wall less idle",
        " s, all threads",
        "rebuild_index",
    ]);
    terminal.press("\x1b").shows(&["whole run"]);
    terminal.press("]").shows(&["0.0 to 0.1 s", "!rebuild_index"]);
}

#[test]
fn wake_ups_are_timed_as_root_and_no_mount_is_added() {
    let Some(lab) = Lab::with_tracing() else { return };
    lab.build("waits", &[]);
    let mounts = || fs::read_to_string("/proc/self/mounts").unwrap().matches("tracefs").count();
    let before = mounts();
    let target = lab.start("waits crowd");
    let recorder = lab.attach(&target, "--syscalls --alloc");
    assert_eq!(mounts(), before);
    drop((recorder, target));
    let profile = lab.record("-- ./waits locks");
    let missing = &profile.report["access"]["missing"]["wakeups"];
    if needs(missing.is_null(), &format!("the wake-up tracepoint: {missing}")) {
        let [woken, blocked] =
            ["wakeup", "blocked"].map(|kind| profile.number(&format!("/latency/{kind}/count")));
        assert!(woken > blocked * 0.5 && woken <= blocked, "{}", profile.report["latency"]);
    }
}

#[test]
fn two_reads_that_sleep_in_one_kernel_function_keep_their_own_kernel_stacks() {
    if !needs_root("for kernel stacks") || !needs(fs::read("/proc/self/stack").is_ok(), "/proc/PID/stack") {
        return;
    }
    let lab = Lab::new(Level::Own);
    lab.build("readers", &[]);
    let target = lab.start("readers");
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.resize(160, 60).shows(&["live"]);
    terminal.press("2").shows(&["tty_read", "tcp_recvmsg"]);
    terminal.save(&lab);
    let profile = lab.profile(&format!("{} --mode offcpu", lab.snapshots()[0]));
    let has = |thread: &str, part: &str| {
        profile
            .stacks
            .iter()
            .any(|(stack, _)| stack.starts_with(&format!(";{thread};")) && stack.contains(part))
    };
    assert!(has("terminal", "tty_read") && has("socket", "tcp_recvmsg"), "{profile}");
    assert!(!has("socket", "tty_read") && !has("terminal", "tcp_recvmsg"), "{profile}");
}
