//! The flame adds up to the CPU time, also where samples cannot see all of it.

use rustix::process::Signal;

use crate::support::{Lab, Level, needs_hardware, pin, text};

#[test]
fn threads_and_processes_that_end_within_a_period_are_in_the_flame_at_every_level() {
    for level in [Level::Own, Level::User, Level::Locked] {
        let lab = Lab::new(level);
        lab.build("accounts", &["-DSTEPS=5000"]);
        for mode in ["threads", "processes"] {
            let (profile, printed) =
                lab.record_with_numbers(&format!("--perf-scope threads -- ./accounts {mode}"));
            let error = profile.seconds(&[]) / printed[0] - 1.0;
            assert!(error.abs() <= 0.05, "{level:?}, {mode}: {} s in {profile}", printed[0]);
            assert!(profile.percent(&["[unsampled]"]) > 20.0, "{level:?}, {mode}: {profile}");
            assert!(profile.report["notices"].to_string().contains("ended"), "{level:?}, {mode}: {profile}");
            // At most two threads are alive at a time.
            let processes = profile.report["processes"].as_array().unwrap().iter();
            let blocked: f64 = processes.filter_map(|process| process["blocked_pct"].as_f64()).sum();
            assert!(blocked <= 200.0, "{level:?}, {mode}: {blocked}% in {profile}");
        }
    }
}

#[test]
fn time_counts_once_when_another_thread_execs_or_an_orphan_is_reaped() {
    for level in [Level::Own, Level::Locked] {
        let lab = Lab::new(level);
        lab.build("accounts", &[]);
        for mode in ["exec", "subreaper"] {
            let (profile, printed) = lab.record_with_numbers(&format!("-- ./accounts {mode}"));
            let error = profile.seconds(&[]) / printed[0] - 1.0;
            assert!(error.abs() <= 0.05, "{level:?}, {mode}: {} s in {profile}", printed[0]);
        }
    }
}

#[test]
fn a_notice_says_when_the_kernel_keeps_no_total_of_brief_children() {
    let lab = Lab::new(Level::Locked);
    lab.build("accounts", &["-DSTEPS=5000"]);
    let (profile, _) = lab.record_with_numbers("-- ./accounts processes unheeded");
    assert!(profile.report["notices"].to_string().contains("ignores SIGCHLD"), "{profile}");
}

/// The phases, in microseconds, that put the clock ticks in the user part of the work and in its kernel part.
const PHASES: [u32; 2] = [800, 500];

#[track_caller]
fn assert_user_share_within_10_points(lab: &Lab, options: &str, phase: u32, rounds: u32) {
    lab.build("accounts", &[]);
    let (profile, printed) =
        lab.record_with_numbers(&format!("{options} -- ./accounts in-step {phase} {rounds}"));
    let user = profile.number("/threads/0/user_pct") / profile.number("/threads/0/cpu_pct") * 100.0;
    let truth = printed[0] / (printed[0] + printed[1]) * 100.0;
    assert!((user - truth).abs() <= 10.0, "{:?}, phase {phase}: {user} for {truth} in {profile}", lab.level);
}

#[test]
fn work_in_step_with_the_clock_ticks_is_divided_into_user_and_system_within_10_points() {
    for level in [Level::Own, Level::User] {
        let Some(lab) = Lab::with_perf(level) else { continue };
        for phase in PHASES {
            assert_user_share_within_10_points(&lab, "", phase, 2000);
        }
    }
}

/// On a busy machine each run has about 650 samples, which leave a standard deviation of about 2 points. The runs
/// sleep most of the time, and so go side by side.
#[test]
fn the_ptrace_sampler_divides_work_that_is_in_step_within_10_points() {
    if needs_hardware(std::thread::available_parallelism().unwrap().get() > 1, "a CPU for the tracer") {
        std::thread::scope(|scope| {
            for phase in PHASES {
                scope.spawn(move || {
                    assert_user_share_within_10_points(
                        &Lab::new(Level::Locked),
                        "--sampler ptrace -F 1000",
                        phase,
                        14_000,
                    )
                });
            }
        });
    }
}

#[test]
fn on_one_cpu_the_ptrace_sampler_gives_no_user_time_for_work_that_is_in_step() {
    let tick = rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse);
    if !needs_hardware(tick.tv_nsec % 1_000_000 == 0, "clock ticks of whole milliseconds") {
        return;
    }
    let mut lab = Lab::new(Level::Locked);
    lab.build("accounts", &[]);
    let _alone = lab.exclude_others();
    pin(0);
    let (profile, _) = lab.record_with_numbers("--sampler ptrace -- ./accounts in-step 800 4000");
    assert_eq!(profile.report.pointer("/threads/0/user_pct"), Some(&serde_json::Value::Null), "{profile}");
    assert!(profile.report["notices"].to_string().contains("in step"), "{profile}");
}

#[test]
fn lost_page_faults_are_made_up_for_and_marked_and_leave_other_threads_alone() {
    if !needs_hardware(rustix::param::page_size() == 4096, "pages of 4 KiB, for faults enough to fill a ring")
    {
        return;
    }
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("accounts", &[]);
    let mut target = lab.start("accounts overflow");
    let recorder = lab.attach(&target, "");
    recorder.signal(Signal::STOP);
    target.go();
    target.await_output("touched");
    recorder.signal(Signal::CONT);
    target.go();
    let printed = text(&target.finish().stdout);
    let truth: f64 = printed.lines().last().unwrap().parse().unwrap();
    let profile = lab.conclude(recorder);
    assert!(profile.number("/samples/lost") > 0.0, "{profile}");
    let computed = profile.thread_seconds("computer", "cpu_pct");
    assert!((profile.seconds(&["computer"]) / computed - 1.0).abs() < 0.03, "{computed} s in {profile}");
    let faults = &lab.selection("--mode faults").report["events"][0];
    assert!((faults["total"].as_f64().unwrap() / truth - 1.0).abs() < 0.03, "{truth}: {faults}");
    assert_eq!(faults["estimated"], true);
    assert!(lab.output("report out.stall --mode faults").contains("page-faults, ~"));
}
