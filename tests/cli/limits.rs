//! Large targets, and machines that allow little.

use std::fs;

use rustix::process::{Resource, Signal, getrlimit};

use crate::support::{Lab, Level, Process, Profile, Terminal, text, until, works};

/// Records `target` from a shell that has run `prelude`. After a second of CPU time it calls `meanwhile`, and stops.
fn record(lab: &Lab, prelude: &str, target: &mut Process, meanwhile: fn(&mut Process)) -> Profile {
    let mut recorder = lab.spawn(lab.after("", prelude, &format!("record -o out.stall -p {}", target.id())));
    recorder.await_error("recording");
    target.works(1.0);
    meanwhile(target);
    lab.interrupt(recorder)
}

#[test]
fn with_no_locked_memory_and_other_profilers_the_rings_shrink_or_the_limit_is_named() {
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    lab.build("tree", &[]);
    let target = lab.start("tree");
    let start = |number| {
        let mut recorder =
            lab.spawn(lab.after("", "ulimit -l 0", &format!("record -o {number}.stall -p {}", target.id())));
        recorder.await_error("recording");
        recorder
    };
    let recorders = Vec::from_iter((0..5).map(start));
    target.works(0.5);
    for (number, recorder) in recorders.into_iter().enumerate() {
        recorder.signal(Signal::INT);
        let (said, profile) = (text(&recorder.finish().stderr), lab.profile(&format!("{number}.stall")));
        assert!(profile.seconds(&["main", "left_leaf"]) > 0.0 || said.contains("ulimit -l"), "{said}");
    }
}

#[test]
fn few_descriptors_are_raised_or_go_to_the_threads_that_run() {
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    lab.build("crowd", &[]);
    lab.shell("cc -shared -fPIC $SOURCES/plugin.c -o 0.so");
    for number in 1..300 {
        fs::copy(lab.path("0.so"), lab.path(&format!("{number}.so"))).unwrap();
    }
    let mut target = lab
        .start(&format!("crowd 600 {}", String::from_iter((0..300).map(|number| format!("./{number}.so ")))));
    let raised = record(&lab, "ulimit -S -n 256", &mut target, |_| ());
    let is_short = |profile: &Profile| profile.report["notices"].to_string().contains("too few descriptors");
    let is_roomy = getrlimit(Resource::Nofile).maximum.is_none_or(|most| most >= 16_384);
    assert!(raised.seconds(&["steady", "steady"]) > 0.5 && !(is_roomy && is_short(&raised)), "{raised}");

    let held = record(&lab, "ulimit -n 256", &mut target, |target| {
        target.go();
        target.works(4.0);
    });
    let notices = held.report["notices"].to_string();
    assert!(
        notices.contains("libraries have no names") && held.number("/access/threads_not_sampled") > 500.0,
        "{held}"
    );
    assert!(held.seconds(&["steady", "steady"]) > 0.5 && held.seconds(&["idle;woken"]) > 0.1, "{held}");
    // What a thread did before it had events is there too, with no stack.
    let cpu = held.number("/processes/0/cpu_pct") / 100.0 * held.number("/duration_s");
    assert!(
        held.seconds(&["[unsampled]"]) > 0.0 && (held.seconds(&[]) / cpu - 1.0).abs() < 0.15,
        "{cpu}: {held}"
    );
}

#[test]
fn cpus_may_have_gaps_in_their_numbers_and_be_offline() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some(options) = lab.unshare("--mount") else { return };
    lab.build("tree", &[]);
    lab.shell("echo $(cat /sys/devices/system/cpu/online),900,1020-1023 >online");
    let profile = lab.spawn(lab.after(
        &format!("unshare {options}"),
        "mount --bind online /sys/devices/system/cpu/online",
        "record -o out.stall -- ./tree 2",
    ));
    let profile = lab.conclude(profile);
    assert!(
        profile.report["access"]["level"] != "locked" && profile.seconds(&["main", "left_leaf"]) > 0.0,
        "{profile}"
    );
}

#[test]
fn the_rate_settles_by_a_measured_cost_unless_it_was_chosen() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("tree", &[]);
    let record = |options: &str| {
        let mut command = lab.stalltop(&format!("record -o out.stall {options} -- ./tree"));
        command.env("STALLTOP_LOG", lab.path("log"));
        lab.spawn(command)
    };
    let mut chosen = record("-F 999 --max-overhead 0.02");
    works(chosen.recorded_pid(), 1.5);
    assert!(lab.interrupt(chosen).report["access"]["lowered_from_hz"].is_null());

    // One thread's samples cost stalltop itself less than this budget.
    let recorder = record("--max-overhead 0.7");
    let nanos: f64 = until(|| {
        let log = std::fs::read_to_string(lab.path("log")).unwrap();
        let measured =
            log.split("a sample interrupts a thread for ").nth(1).and_then(|rest| rest.split_once(" ns"));
        measured.map(|(nanos, _)| nanos.parse().unwrap()).ok_or(log.clone())
    });
    let rate = lab.interrupt(recorder).number("/access/frequency_hz");
    // The unit tests have the arithmetic. On hardware, samples may be cheap enough to keep the full rate.
    assert!(nanos >= 500.0 && (rate < 999.0 || nanos * 999.0 / 1e9 < 0.02), "{rate} Hz for {nanos} ns");
}

#[test]
fn a_small_budget_lowers_the_rate_and_keeps_the_weights() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("tree", &[]);
    let profile = lab.record("--max-overhead 0.02 -- ./tree 30");
    let cpu = profile.thread_seconds("tree", "cpu_pct");
    assert!(
        profile.number("/samples/total") < cpu * 500.0 && profile.report["access"]["lowered_from_hz"] == 999,
        "{profile}"
    );
    assert!((profile.seconds(&[]) / cpu - 1.0).abs() < 0.15, "{cpu}: {profile}");
    Terminal::open(&lab, "--max-overhead 0.02 -- ./tree").shows(&[
        "live, ",
        " Hz  ",
        "within --max-overhead",
    ]);
}

#[test]
fn attaching_again_and_again_to_short_threads_neither_fails_nor_leaks() {
    let lab = Lab::new(Level::Own);
    lab.build("crowd", &[]);
    let target = lab.start("crowd churn");
    for _ in 0..20 {
        lab.output(&format!("record -o out.stall -d 0.02 -p {}", target.id()));
    }
    let recorder = lab.attach(&target, "");
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", recorder.id())).unwrap().count();
    let at_first = descriptors();
    // Thousands of threads come and go meanwhile. Once no more come, the descriptors of the ended ones must close.
    target.works(0.8);
    target.signal(Signal::STOP);
    until(|| {
        let open = descriptors();
        if open < at_first + 100 { Ok(()) } else { Err(format!("{at_first} descriptors became {open}")) }
    });
    assert!(lab.interrupt(recorder).report["threads"].as_array().unwrap().len() > 100);
}
