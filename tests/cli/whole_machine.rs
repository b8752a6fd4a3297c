//! What takes a whole machine, and so runs only in the emulated one: `--all`, the sum of the machine view,
//! a target's share of a CPU, and many CPUs.

use crate::support::guest::Guest;

/// Starts one process of `alpha`, two of `beta` and three of `gamma`. `used` prints the CPU time of each so far.
const THREE_PROGRAMS: &str = "for program in alpha beta gamma; do cp /bin/tree $program; done
    for program in alpha beta beta gamma gamma gamma; do ./$program >/dev/null & pids=\"$pids $!\"; done
    used() { for pid in $pids; do cut -d' ' -f1 /proc/$pid/schedstat; done; }";

#[test]
fn all_gives_three_programs_their_shares_and_reads_no_binary_that_has_no_samples() {
    let script = format!(
        "cp /bin/waits idler; ./idler deadlock >/dev/null & {THREE_PROGRAMS}
        sleep 1; show before used; STALLTOP_LOG=log stalltop record --all -d 8 -o a.stall; show after used
        kill $pids; profile a.stall; show log cat log"
    );
    let Some(guest) = Guest::run(2, &script) else { return };
    let profile = guest.profile();
    assert_eq!(
        (&profile.report["access"]["perf_scope"], &profile.report["access"]["frequency_hz"]),
        (&"cpus".into(), &99.into())
    );
    let [before, after] =
        ["before", "after"].map(|name| guest.shown(name).lines().map(|line| line.parse::<f64>().unwrap()));
    let used = Vec::from_iter(after.zip(before).map(|(after, before)| after - before));
    for (name, own) in [("alpha", 0..1), ("beta", 1..3), ("gamma", 3..6)] {
        let truth = used[own].iter().sum::<f64>() / used.iter().sum::<f64>() * 100.0;
        let shown = profile.percent(&[&format!("{name};_start"), "main"]);
        assert!((shown - truth).abs() <= 5.0, "{name} has {shown}% for {truth}% in {profile}");
        assert!((profile.function(name)["total_pct"].as_f64().unwrap() - truth).abs() <= 5.0, "{profile}");
    }
    let threads = profile.report["threads"].to_string();
    assert!(
        threads.contains("idler") && threads.contains("kworker/0:") && !threads.contains("***"),
        "{threads}"
    );
    assert!(
        guest.shown("log").contains("module alpha") && !guest.shown("log").contains("module idler"),
        "{}",
        guest.console
    );
}

#[test]
fn without_the_permission_all_takes_the_users_own_processes_and_says_so() {
    let script = "echo 2 >/proc/sys/kernel/perf_event_paranoid; cp /bin/tree foreign; ./foreign >/dev/null & foreign=$!
        su user -c 'tree >/dev/null & stalltop record --all -d 2 -o a.stall; kill $!'; kill $foreign; profile a.stall";
    let Some(guest) = Guest::run(4, script) else { return };
    let profile = guest.profile();
    assert!(profile.report["notices"].to_string().contains("only this user's processes"), "{profile}");
    assert!(
        profile.percent(&["tree", "main"]) > 80.0
            && !profile.report["threads"].to_string().contains("foreign"),
        "{profile}"
    );
}

#[test]
fn the_rows_of_the_machine_view_add_up_to_the_machine_with_a_loop_of_short_commands_first() {
    let script =
        "mkdir loop; ln -s /bin/busybox loop/ash; loop/ash -c 'while :; do /bin/true; done' & loop=$!
        show screen su user -c 'TERM=xterm exec timeout -s KILL 7 stalltop'; kill $loop";
    let Some(guest) = Guest::run(3, script) else { return };
    let mut terminal = vt100::Parser::new(24.try_into().unwrap(), 80.try_into().unwrap(), 0);
    // The shell reports the end of stalltop on the same screen.
    terminal.process(guest.shown("screen").split("Killed").next().unwrap().as_bytes());
    let screen = terminal.screen().contents();
    let sums = regex_lite::Regex::new(r"CPU: rows (\d+)%, machine (\d+)%").unwrap().captures(&screen);
    let [rows, machine] =
        sums.unwrap_or_else(|| panic!("{screen}")).extract().1.map(|sum| sum.parse::<f64>().unwrap());
    assert!(machine >= 95.0 && (rows / machine - 1.0).abs() <= 0.1, "{screen}");
    assert!(screen.lines().any(|line| line.starts_with("|>") && line.contains(" ash")), "{screen}");
}

#[test]
fn the_processes_that_have_a_queued_targets_cpu_are_named() {
    let script = "cp /bin/tree hog; for _ in 1 2 3; do ./hog >/dev/null & hogs=\"$hogs $!\"; done
        stalltop record -d 4 -o a.stall -- tree; kill $hogs; profile a.stall";
    let Some(guest) = Guest::run(2, script) else { return };
    let profile = guest.profile();
    let neighbours = profile.report["neighbours"].as_array().unwrap();
    let count = |name| neighbours.iter().filter(|neighbour| neighbour["name"] == name).count();
    assert_eq!((count("hog"), count("tree")), (3, 0), "{neighbours:?}");
    let first = &profile.report["findings"][0];
    assert!(
        first["id"] == "noisy-neighbour" && first["message"].as_str().unwrap().contains("hog (pid "),
        "{first}"
    );
}

#[test]
fn on_many_cpus_a_users_events_are_closed_at_times_to_keep_the_budget() {
    let script = "echo 2 >/proc/sys/kernel/perf_event_paranoid; echo 'brief 600 >printed; tree 60' >job
        su user -c 'stalltop record --max-overhead 0.05 -o a.stall -- sh job'; profile a.stall; show printed cat printed
        su user -c 'stalltop record --max-overhead 0.05 -o b.stall -- tree 5'; show steady stalltop report --json b.stall";
    let Some(guest) = Guest::with_cpus(8, 2, script) else { return };
    let profile = guest.profile();
    assert!(profile.report["notices"].to_string().contains("sampling pauses at times"), "{profile}");
    let truth: f64 = guest.shown("printed").trim().parse().unwrap();
    // The time of the pause is in the flame, and the program that follows it has stacks again.
    assert!(profile.seconds(&[]) >= truth + 6.0, "{truth} s in {profile}");
    assert!(profile.seconds(&["tree", "main;left_leaf"]) > 0.0, "{profile}");
    assert!(!guest.json("steady")["notices"].to_string().contains("sampling pauses"), "{}", guest.console);
}
