//! Time off the CPU: where it goes, that it adds up, and the locks and moments that it leads to.

use serde_json::Value;

use crate::access::may_attach_with_ptrace;
use crate::support::{Lab, Level, Terminal, is_root, needs};

fn built(level: Level) -> Lab {
    let lab = Lab::new(level);
    lab.build("waits", &[]);
    lab
}

#[test]
fn two_sleeps_show_their_shares_at_every_level() {
    for level in [Level::Own, Level::User, Level::Locked] {
        let lab = built(level);
        let (_, printed) = lab.record_with_numbers("-- ./waits naps");
        let profile = lab.selection("--mode offcpu");
        for (function, share) in [("long_nap", printed[0]), ("short_nap", 100.0 - printed[0])] {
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
    let has_two = needs(std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= 2), "two CPUs");
    for level in
        [Level::Own, Level::User].into_iter().filter(|&level| has_two && may_attach_with_ptrace(level))
    {
        let Some(lab) = Lab::with_perf(level) else { continue };
        lab.build("waits", &[]);
        let profile = lab.observe("waits crowd", "", 5.0);
        let (wall, length) = (lab.selection("--mode wall"), profile.number("/duration_s"));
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
        [Level::Own, Level::User, Level::Locked].into_iter().filter(|&level| may_attach_with_ptrace(level))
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
        let deep = ["sleep_deep"; 41].join(";");
        let profile = crate::support::until(|| {
            lab.record(&format!("-d 0.6 -p {}", target.id()));
            let profile = lab.selection("--mode offcpu");
            let has_all = stacks.iter().all(|stack| profile.seconds(stack) > 0.5)
                && profile.seconds(&["[stitched]", "[sleep]"]) + profile.seconds(&[&deep]) > 0.2;
            if has_all { Ok(profile) } else { Err(format!("{level:?}: {profile}")) }
        });
        let deep_stacks =
            profile.stacks.iter().filter(|stack| stack.0.starts_with(";deep;") && !stack.0.contains("[cut]"));
        assert!(
            deep_stacks.map(|stack| stack.0.matches(";sleep_deep").count()).all(|frames| frames == 41),
            "{profile}"
        );
        let has_kernel_stacks = level == Level::Own && is_root() && std::fs::read("/proc/self/stack").is_ok();
        assert_eq!(
            profile.stacks.iter().any(|stack| stack.0.contains("sys_read")),
            has_kernel_stacks,
            "{profile}"
        );
        let busy = lab.selection("--mode offcpu --hide-idle");
        assert_eq!(
            stacks.map(|stack| busy.seconds(stack) > 0.0),
            [true, true, false, false, true, false],
            "{busy}"
        );
    }
}

#[test]
fn a_deadlock_is_on_the_first_screen_with_both_stacks() {
    for level in [Level::Own, Level::User].into_iter().filter(|&level| may_attach_with_ptrace(level)) {
        let lab = built(level);
        let target = lab.start("waits deadlock");
        let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        terminal.shows(&["Flame: off-CPU", "▏deposit", "▏audit", "take_both", "look for a deadlock"]);
        terminal.press("8").shows(&["accounts", "journal", "mutex", "Waiters"]);
        assert!(terminal.press("q").finish().success());
    }
}

#[test]
fn the_hot_lock_ranks_first_with_its_waiters() {
    let lab = built(Level::User);
    let profile = lab.record("-- ./waits locks");
    let (locks, first) = (profile.report["locks"].as_array().unwrap(), &profile.report["locks"][0]);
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
fn a_spike_ranks_first_and_its_range_holds_its_stacks() {
    let lab = built(Level::User);
    let profile = lab.record("-- ./waits spike");
    let spike = &profile.report["spikes"][0];
    assert_eq!(
        (&spike["of"], &spike["function"]),
        (&"CPU".into(), &"rebuild_index".into()),
        "{}",
        profile.report["spikes"]
    );
    let share = |from: &Value, to: &Value| {
        lab.selection(&format!("--from {from} --to {to}")).percent(&["rebuild_index"])
    };
    assert!(share(&spike["from_s"], &spike["to_s"]) > 80.0 && share(&0.into(), &1.into()) == 0.0);

    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.press("9").shows(&["Heat map", "rebuild_index"]);
    terminal.press("j\r").shows(&["Flame: wall less idle", " s, all threads", "rebuild_index"]);
    terminal.press("\x1b").shows(&["whole run"]);
    terminal.press("]").shows(&["0.0 to 0.1 s", "!rebuild_index"]);
}

#[test]
fn wake_ups_are_timed_as_root_and_no_mount_is_added() {
    let Some(lab) = Lab::with_tracing() else { return };
    lab.build("waits", &[]);
    let mounts = || std::fs::read_to_string("/proc/self/mounts").unwrap().matches("tracefs").count();
    let before = mounts();
    let target = lab.start("waits crowd");
    let recorder = lab.attach(&target, "--syscalls --alloc");
    assert_eq!(mounts(), before);
    drop((recorder, target));
    let profile = lab.record("-- ./waits locks");
    match profile.report["access"]["missing"]["wakeups"]["reason"].as_str() {
        Some(reason) => assert!(!needs(false, reason) && profile.report["latency"]["wakeup"].is_null()),
        None => {
            let [woken, blocked] =
                ["wakeup", "blocked"].map(|kind| profile.number(&format!("/latency/{kind}/count")));
            assert!(woken > blocked * 0.5 && woken <= blocked, "{}", profile.report["latency"]);
        }
    }
}

#[test]
fn two_reads_that_sleep_in_one_kernel_function_keep_their_own_kernel_stacks() {
    if !needs(
        is_root() && std::fs::read("/proc/self/stack").is_ok(),
        "root, and a kernel that shows its stacks",
    ) {
        return;
    }
    let lab = Lab::new(Level::Own);
    lab.build("readers", &[]);
    lab.record("-- ./readers");
    let profile = lab.selection("--mode offcpu");
    let has = |thread: &str, part: &str| {
        profile
            .stacks
            .iter()
            .any(|(stack, _)| stack.starts_with(&format!(";{thread};")) && stack.contains(part))
    };
    assert!(has("terminal", "tty_read") && has("socket", "tcp_recvmsg"), "{profile}");
    assert!(!has("socket", "tty_read") && !has("terminal", "tcp_recvmsg"), "{profile}");
}
