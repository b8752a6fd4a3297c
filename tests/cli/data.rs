//! Stalls by their true cause, and the data that they are on.

use serde_json::{Value, json};

use crate::support::{
    Lab, Level, Process, Profile, Terminal, needs_two_cpus, needs_x86_64, pin_thread, until,
};

/// The estimate goes by where interrupts land. That is anywhere in an emulator, and has not been checked on Arm cores.
fn lab(level: Level) -> Option<Lab> {
    let lab = if level == Level::Locked { Lab::new(level) } else { Lab::with_perf(level)? };
    needs_x86_64().then_some(lab)
}

fn cause(profile: &Profile, name: &str) -> f64 {
    profile.number(&format!("/stall/causes/{name}"))
}

fn line_of(source: &str, mark: &str) -> usize {
    source.lines().position(|line| line.contains(mark)).unwrap() + 1
}

fn message<'a>(profile: &'a Profile, id: &str) -> &'a str {
    let findings = profile.report["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding["id"] == id);
    finding
        .and_then(|finding| finding["message"].as_str())
        .unwrap_or_else(|| panic!("no {id} in {findings:?}"))
}

#[test]
fn the_same_loads_wait_for_memory_only_on_large_data() {
    let Some(lab) = lab(Level::User) else { return };
    lab.build("pairs", &["-g"]);
    let easy = lab.observe("pairs chase easy 600", "", 0.6);
    assert!(cause(&easy, "memory") <= 5.0 && easy.findings().is_empty(), "{}", easy.report["stall"]);
    let hard = lab.observe("pairs chase hard 600", "", 0.6);
    assert!(cause(&hard, "memory") >= 80.0, "{}", hard.report["stall"]);
    let data = &hard.report["data"][0];
    assert_eq!((&data["kind"], &data["functions"]), (&json!("heap"), &json!(["chase"])), "{data}");
    assert!((230.0..260.0).contains(&(hard.number("/data/0/touched_bytes") / 1_048_576.0)), "{data}");
    assert!(message(&hard, "memory-bound").contains("chase ranges over ~2"));
}

#[test]
fn a_slow_pass_through_large_data_is_no_stall() {
    let Some(lab) = lab(Level::Own) else { return };
    lab.build("pairs", &["-g"]);
    let profile = lab.observe("pairs checksum hard 600", "", 0.6);
    assert!(
        cause(&profile, "memory") <= 15.0 && profile.findings().is_empty(),
        "{}",
        profile.report["stall"]
    );
}

#[test]
fn a_random_branch_is_found_at_its_line_and_a_sorted_one_is_not() {
    let Some(lab) = lab(Level::User) else { return };
    lab.build("pairs", &["-g"]);
    let easy = lab.observe("pairs branch easy 600", "", 0.6);
    assert!(cause(&easy, "branch") <= 20.0 && easy.findings().is_empty(), "{}", easy.report["stall"]);
    let hard = lab.observe("pairs branch hard 600", "", 0.6);
    assert_eq!(hard.findings(), [("branch-misses", "branch")], "{}", hard.report["stall"]);
    let line = line_of(include_str!("../programs/pairs.c"), "// the branch");
    assert!(
        message(&hard, "branch-misses").contains(&format!("(pairs.c:{line})")),
        "{}",
        hard.report["findings"]
    );
}

#[test]
fn the_ptrace_sampler_has_the_addresses_too() {
    let Some(lab) = lab(Level::Locked) else { return };
    lab.build("pairs", &["-g"]);
    let [easy, hard] = ["easy", "hard"].map(|data| lab.record(&format!("-F 300 -- ./pairs list {data} 1.5")));
    assert_eq!(hard.report["access"]["sampler"], "ptrace");
    // The run also has the page faults that set the list up, which take from a twentieth to a third of it.
    let memory = |profile: &Profile| profile.function("list")["stall"]["causes"]["memory"].as_f64().unwrap();
    assert!(memory(&easy) <= 5.0 && memory(&hard) >= 70.0, "{} and {}", memory(&easy), memory(&hard));
    assert_eq!(hard.report["data"][0]["functions"][0], "list");
}

#[test]
fn generated_code_names_its_data() {
    let Some(lab) = lab(Level::Own) else { return };
    lab.build("generated", &[]);
    let data = &lab.observe("generated", "", 0.5).report["data"][0];
    assert!(data["name"].as_str().unwrap().starts_with("counter") && data["kind"] == "global", "{data}");
}

/// Starts a workload of `examples/stalls.rs` that has two workers, and gives each a CPU of its own. A line is shared
/// only while its threads run at the same time, and on a busy machine the scheduler may leave both on one CPU.
fn start_apart(lab: &Lab, workload: &str) -> Process {
    let target = lab.start(&format!("stalls {workload}"));
    let pid = target.id() as i32;
    let workers = until(|| {
        let threads = procfs::process::Process::new(pid).unwrap().tasks().unwrap();
        let workers = Vec::from_iter(threads.map(|thread| thread.unwrap().tid).filter(|&tid| tid != pid));
        if workers.len() == 2 { Ok(workers) } else { Err("two workers".into()) }
    });
    for (nth, worker) in workers.into_iter().enumerate() {
        pin_thread(worker, nth);
    }
    target
}

/// Records a workload until the screen lists a shared line of that `kind`, which takes a moment in which both workers
/// run. How much of their time they wait for it depends on the machine's load, so that is a figure of `benches/stalls.rs`.
fn record_until_shared(workload: &str, kind: &str) -> Option<Profile> {
    let lab = lab(Level::User).filter(|_| needs_two_cpus())?;
    lab.build_example("stalls", "-O -g");
    let target = start_apart(&lab, workload);
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&["live"]);
    target.works(0.5);
    // The key that goes to the data works only once there is a row of it.
    terminal.press("w6").shows(&["TOUCHED  DATA", "~64 B"]);
    terminal.press("l").shows(&["Shared cache lines", &format!(" {kind} ")]);
    Some(terminal.save(&lab))
}

#[test]
fn a_line_that_two_threads_retry_on_is_truly_shared() {
    let Some(profile) = record_until_shared("retry", "true") else { return };
    assert!(cause(&profile, "atomic") >= 90.0, "{}", profile.report["stall"]);
    assert_eq!(profile.report["sharing"][0]["kind"], "true");
    assert_eq!(profile.findings(), [("atomic-contention", "stalls::retry_together")]);
}

#[test]
fn false_sharing_is_named_with_its_variable_and_offsets() {
    let Some(profile) = record_until_shared("neighbours", "false") else { return };
    let sharing = &profile.report["sharing"][0];
    let fields =
        Value::from_iter(["name", "kind", "threads", "offsets", "functions"].map(|key| sharing[key].clone()));
    assert_eq!(fields, json!(["stalls::NEIGHBOURS+0x0", "false", 2, [0, 8], ["stalls::count_alone"]]));
}

#[test]
fn padded_counters_share_no_line() {
    let Some(lab) = lab(Level::User).filter(|_| needs_two_cpus()) else { return };
    lab.build_example("stalls", "-O -g");
    let profile = lab.observe_process(&start_apart(&lab, "padded"), "", 1.0);
    assert!(profile.seconds(&["stalls::count_alone"]) > 0.0, "{profile}");
    assert_eq!(profile.report["sharing"], json!([]));
    assert_eq!(profile.findings(), []);
}
