//! stalltop on aarch64, on a real kernel under QEMU. With `-icount shift=N`, each instruction takes
//! 2^N cycles of the emulated counters, so the true IPC is known.

use crate::support::Terminal;
use crate::support::guest::Guest;

const WHOLE: [&str; 3] = ["_start", "main", "left_leaf"];

#[test]
fn ipc_is_the_true_one_and_stall_counters_at_zero_are_not_believed() {
    for (shift, ipc) in [(1, 0.5), (2, 0.25)] {
        let script =
            "stalltop record -o a.stall -- tree 4; profile a.stall; show text stalltop report a.stall";
        let Some(guest) = Guest::run(shift, script) else { return };
        let profile = guest.profile();
        for pointer in ["/ipc", "/threads/0/ipc", "/processes/0/ipc"] {
            assert!(
                (profile.number(pointer) / ipc - 1.0).abs() <= 0.02,
                "{pointer}: {}",
                profile.number(pointer)
            );
        }
        assert!((0.98..1.02).contains(&profile.number("/threads/0/ghz")), "{}", profile.report["threads"]);
        assert!(profile.number("/samples/whole_pct") >= 98.0 && profile.percent(&WHOLE) > 40.0, "{profile}");
        assert_eq!(profile.report["access"]["sampler"], "cpu-clock");
        let stall = &profile.report["threads"][0]["stall"];
        assert!(
            stall["source"] == "estimate"
                && stall["frontend_pct"].is_null()
                && stall["backend_pct"].is_null(),
            "{stall}"
        );
        for words in ["front end n/a, back end n/a", "stall counters stay at zero"] {
            assert!(guest.shown("text").contains(words), "{}", guest.shown("text"));
        }
    }
}

#[test]
fn a_compare_and_swap_loop_is_atomic_and_names_its_variable() {
    let script = "stalltop record -o a.stall -- swapping 0.4; profile a.stall";
    let Some(guest) = Guest::run(2, script) else { return };
    let profile = guest.profile();
    assert!(profile.number("/stall/causes/atomic") >= 90.0, "{}", profile.report["stall"]);
    let data = &profile.report["data"][0];
    assert!(data["name"] == "ledger" && data["functions"][0] == "add", "{}", profile.report["data"]);
}

#[test]
fn a_user_at_paranoid_3_gets_a_flame_from_ptrace() {
    let script = "show doctor su user -c 'stalltop doctor --json'; su user -c 'stalltop record -o a.stall -- tree 20'; profile a.stall";
    let Some(guest) = Guest::run(2, script) else { return };
    let (doctor, profile) = (guest.json("doctor"), guest.profile());
    assert_eq!(
        (&doctor["perf_event_paranoid"], &profile.report["access"]["sampler"]),
        (&3.into(), &"ptrace".into())
    );
    assert!(profile.number("/samples/whole_pct") >= 95.0 && profile.percent(&WHOLE) > 30.0, "{profile}");
}

#[test]
fn a_user_who_may_not_sample_the_kernel_gets_the_cpu_clock() {
    let script = "echo 2 >/proc/sys/kernel/perf_event_paranoid
        su user -c 'stalltop record -o a.stall -- tree 4'; profile a.stall";
    let Some(guest) = Guest::run(2, script) else { return };
    let profile = guest.profile();
    assert_eq!(profile.report["access"]["sampler"], "cpu-clock");
    assert!(profile.number("/samples/whole_pct") >= 98.0 && profile.percent(&WHOLE) > 40.0, "{profile}");
}

#[test]
fn no_system_call_returns_short_or_fails_under_ptrace() {
    let script = "mkdir /dev/pts; mount -t devpts pts /dev/pts; ip link set lo up
        show calls su user -c 'stalltop record -F 1000 -o a.stall -- transfers 0.1'; profile a.stall";
    let Some(guest) = Guest::run(0, script) else { return };
    assert!(
        guest.shown("calls").contains("all right") && !guest.shown("calls").contains("wrong"),
        "{}",
        guest.console
    );
    let profile = guest.profile();
    assert!(
        profile.report["access"]["sampler"] == "ptrace" && profile.seconds(&["main", "[kernel]"]) > 0.0,
        "{profile}"
    );
}

#[test]
fn an_ignored_signal_during_a_pause_interrupts_no_other_thread() {
    // The program runs until a signal has come during a pause and woken its waiter, or until it fails.
    let script = "run() {
            while su user -c \"stalltop record -F 1000 -o a.stall -- bystander stranger $1\" >printed; do
                grep woken printed && return
            done
        }
        for call in recv epoll; do show $call run $call; done; profile a.stall";
    let Some(guest) = Guest::run(0, script) else { return };
    for call in ["recv", "epoll"] {
        assert!(guest.shown(call).contains("woken"), "{}", guest.console);
    }
    let profile = guest.profile();
    assert!(profile.seconds(&["main;work"]) > profile.seconds(&["[cut]"]), "{profile}");
}

#[test]
fn a_set_user_id_program_that_starts_during_a_pause_has_its_privileges() {
    let script = "cp /bin/privileged copy; chmod 4755 copy
        show failures su user -c 'stalltop record -F 1000 -o a.stall -- privileged ./copy 2>/dev/null'";
    let Some(guest) = Guest::run(0, script) else { return };
    assert_eq!(guest.shown("failures").trim(), "0", "{}", guest.console);
}

#[test]
fn yamas_scope_1_allows_only_a_launched_command_and_says_so() {
    let script = "su user -c 'tree >/dev/null & echo $! >pid'
        for scope in 0 1; do
            echo $scope >/proc/sys/kernel/yama/ptrace_scope
            show attached$scope su user -c \"stalltop record --sampler ptrace -d 1 -o $scope.stall -p $(cat pid) 2>&1\"
        done
        profile 0.stall; kill $(cat pid)
        su user -c 'stalltop record -o a.stall -- tree 5'; show launched stalltop report --json a.stall";
    let Some(guest) = Guest::run(2, script) else { return };
    assert!(guest.profile().percent(&WHOLE) > 10.0, "{}", guest.console);
    assert!(guest.shown("attached1").contains("Yama's ptrace_scope is 1; run: sudo"), "{}", guest.console);
    assert!(guest.json("launched")["samples"]["whole_pct"].as_f64() > Some(90.0), "{}", guest.console);
}

#[test]
fn a_counters_flame_and_its_instructions_open_on_another_architecture() {
    let script = "stalltop record -e instructions -o a.stall -- tree 6; show file base64 a.stall; show refusal sh -c 'stalltop record -e cache-misses -- true 2>&1'";
    let Some(guest) = Guest::run(2, script) else { return };
    assert!(
        guest.shown("refusal").contains("cannot sample cache-misses: this CPU does not have it"),
        "{}",
        guest.console
    );
    std::fs::write(guest.lab.path("encoded"), guest.shown("file")).unwrap();
    guest.lab.shell("base64 -d encoded >a.stall");
    let profile = guest.lab.profile("a.stall");
    assert!(
        profile.report["events"][0]["name"] == "instructions" && profile.percent(&WHOLE) > 40.0,
        "{profile}"
    );
    let ipc = profile.function("left_leaf")["ipc"].as_f64();
    assert!(ipc.is_some_and(|ipc| (0.2..0.3).contains(&ipc)), "{}", profile.function("left_leaf"));
    // Any instruction of the loop may be the hottest, so all of them have to fit on the screen.
    Terminal::open(&guest.lab, "view a.stall").resize(160, 48).press("6").shows(&["Instructions", "ldr w"]);
}
