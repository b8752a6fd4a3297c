//! The stall estimate, the Code view and other events, on loops with known answers.
//!
//! The estimate goes by where interrupts land. That is anywhere in an emulator and has not been checked on Arm cores, so
//! most of these tests need x86-64.

use serde_json::Value;

use crate::support::{Lab, Level, Profile, Terminal, needs_hardware, needs_x86_64, text};

fn observe(lab: &Lab, workload: &str) -> Profile {
    lab.observe(&format!("stalls {workload}"), "", 0.6)
}

fn built(level: Level) -> Option<Lab> {
    let lab = Lab::with_perf(level)?;
    lab.build_example("stalls", "-O -g");
    Some(lab)
}

#[test]
fn each_loop_reads_as_its_cause_and_has_its_finding() {
    let Some(lab) = built(Level::Own).filter(|_| needs_x86_64()) else { return };
    for (workload, cause, least, finding) in [
        ("chase", "memory", 80.0, Some(("memory-bound", "stalls::chase"))),
        ("atomic", "atomic", 80.0, Some(("atomic-contention", "stalls::count_together"))),
        ("spin", "spin", 70.0, Some(("spinning", "stalls::take_turns"))),
        ("divide", "divide", 50.0, None),
        ("clock", "clock", 15.0, Some(("clock-reads", "stalls::count_and_look_at_the_clock"))),
    ] {
        let profile = observe(&lab, workload);
        let stall = &profile.report["threads"][0]["stall"];
        assert!(stall["causes"][cause].as_f64() >= Some(least), "{workload}: {stall}");
        assert_eq!(profile.findings(), Vec::from_iter(finding), "{workload}");
    }
}

#[test]
fn arithmetic_and_cached_loads_are_no_stall() {
    let Some(lab) = built(Level::User).filter(|_| needs_x86_64()) else { return };
    for (workload, most) in [("arithmetic", 10.0), ("cached", 15.0)] {
        let profile = observe(&lab, workload);
        let stalled = profile.number("/threads/0/stall/estimate_pct");
        assert!(stalled <= most, "{workload}: {stalled}");
        assert_eq!(profile.findings(), [], "{workload}");
    }
}

#[test]
fn the_ptrace_sampler_gives_the_estimate_too() {
    let lab = Lab::new(Level::Locked);
    lab.build_example("stalls", "-O -g");
    let profile = lab.record_work("-F 300 -- ./stalls atomic", 2.0);
    let stall = &profile.report["stall"];
    assert_eq!((&stall["source"], &stall["unit"]), (&"estimate".into(), &"user_time".into()));
    if needs_x86_64() {
        assert!(stall["causes"]["atomic"].as_f64() >= Some(80.0), "{stall}");
    }
}

#[test]
fn the_planted_line_comes_first_and_outlives_its_files() {
    let Some(lab) = Lab::with_perf(Level::Own).filter(|_| needs_x86_64()) else { return };
    let source = include_str!("../../examples/stalls.rs");
    let line = source.lines().position(|line| line.contains("the slow line")).unwrap() + 1;
    std::fs::write(lab.path("stalls.rs"), source).unwrap();
    lab.shell("rustc --edition 2024 -O -g stalls.rs");
    let profile = observe(&lab, "planted");
    let region = &profile.report["regions"][0];
    assert_eq!((&region["function"], &region["line"]), (&"stalls::planted".into(), &line.into()), "{region}");

    lab.shell("rm stalls stalls.rs");
    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.shows(&["waits for memory", "above all in"]);
    terminal.press("f\r");
    let screen =
        terminal.shows(&["Source: stalls::planted", "Instructions", &format!("stalls.rs:{line}  stalled ~")]);
    let selected: Vec<_> = screen.lines().filter(|row| row.contains('▶')).collect();
    assert!(selected[1].contains("// the slow line") && selected[1].contains("memory"), "{screen}");
    assert!(selected[2].contains("mov ") && selected[2].contains("memory"), "{screen}");
}

#[test]
fn generated_code_has_its_stalls_and_its_instructions() {
    let Some(lab) = Lab::with_perf(Level::Own).filter(|_| needs_x86_64()) else { return };
    lab.build("generated", &[]);
    let profile = lab.observe("generated", "", 0.5);
    assert!(profile.number("/threads/0/stall/causes/atomic") >= 80.0, "{}", profile.report["threads"]);
    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.press("6");
    terminal.shows(&["Instructions: [JIT]", "lock inc"]);
}

#[test]
fn an_event_gets_its_own_flame_beside_cpu_time() {
    const PAGES: f64 = 40_000.0;
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    lab.build("faults", &["-g"]);
    let profile = lab.record(&format!("-e page-faults -- ./faults {PAGES}"));
    let event = &profile.report["events"][0];
    assert_eq!(event["name"], "page-faults");
    assert!((event["total"].as_f64().unwrap() / PAGES - 1.0).abs() < 0.1, "{event}");
    assert!(profile.percent(&["main", "touch"]) > 95.0, "{profile}");
    let line =
        include_str!("../programs/faults.c").lines().position(|line| line.contains("the fault")).unwrap() + 1;
    assert_eq!(profile.function("touch")["line"], line);

    let export = |options: &str| lab.output(&format!("export --format folded out.stall {options}"));
    assert_eq!(export("--mode faults"), export(""));
    assert!(Profile::new(Value::Null, &export("--mode cpu")).seconds(&["compute"]) > 0.15);
    let refusal = text(&lab.run("report out.stall --event cache-misses").stderr);
    assert!(refusal.contains("no stacks of cache-misses") && refusal.contains("page-faults"), "{refusal}");

    let mut terminal = Terminal::open(&lab, "view out.stall");
    terminal.press("2");
    terminal.shows(&["Flame: page-faults", "touch", "!compute"]);
    terminal.press("mm\r");
    terminal.shows(&["compute", "!Flame: page-faults"]);
}

#[test]
fn an_event_that_cannot_be_had_is_refused_before_anything_runs() {
    let lab = Lab::new(Level::Own);
    let has_counters = lab.doctor()["abilities"]["counters"]["available"] == true;
    let locked = Lab::new(Level::Locked);
    let cases = [
        (&lab, "-e misses", "cache-misses, branch-misses"),
        (&lab, "-e page-faults --sampler ptrace", "cannot sample page-faults"),
        (&locked, "-e page-faults", "cannot sample page-faults"),
        (&lab, "-e r1a4", "cannot sample r1a4"),
    ];
    for (lab, options, complaint) in &cases[..if has_counters { 3 } else { 4 }] {
        let output = lab.run(&format!("record {options} -- touch ran"));
        assert!(output.status.code() == Some(2) && text(&output.stderr).contains(complaint), "{output:?}");
        assert!(!lab.path("ran").exists() && lab.snapshots().is_empty());
    }
}

#[test]
fn counters_tell_a_stalled_function_from_a_busy_one() {
    let Some(lab) = built(Level::Own) else { return };
    if !needs_hardware(lab.doctor()["abilities"]["counters"]["available"] == true, "hardware counters") {
        return;
    }
    let [chase, arithmetic] = ["chase", "arithmetic"].map(|workload| observe(&lab, workload));
    assert!(
        chase.number("/ipc") * 2.0 < arithmetic.number("/ipc"),
        "{} {}",
        chase.report["ipc"],
        arithmetic.report["ipc"]
    );
    assert!((0.2..8.0).contains(&arithmetic.number("/threads/0/ghz")), "{}", arithmetic.report["threads"]);
}
