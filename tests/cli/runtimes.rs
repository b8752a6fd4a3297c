//! Java, Python, Ruby, Node and Go, started without any option for a profiler. Shares and costs are figures of
//! `benches/runtimes.rs`.

use std::fs;

use serde_json::Value;

use crate::support::server::listening;
use crate::support::{
    Lab, Language, Level, Profile, Shop, Terminal, Workload, needs, needs_x86_64, tool, works,
};

fn lab() -> Option<Lab> {
    Lab::with_perf(Level::Own).filter(|_| needs_x86_64())
}

/// Checks that `spin` was found under each of its callers and under no other function, and its line.
#[track_caller]
fn check_split(shop: &Shop, profile: &Profile) {
    let frame = |function| shop.language.frame(function);
    let spin = frame("spin");
    let paths =
        ["sixty", "thirty", "ten"].map(|caller| format!("{};{};{spin}", frame("split"), frame(caller)));
    let whole = paths.each_ref().map(|path| profile.seconds(&[path]));
    assert!(whole.iter().all(|&seconds| seconds > 0.0), "{shop:?}: {profile}");
    let is_right = |stack: &str| {
        !stack.contains(&spin)
            || stack.contains("[missing]")
            || stack.contains("[cut]")
            || paths.iter().any(|path| stack.contains(path))
    };
    assert_eq!(profile.stacks.iter().find(|(stack, _)| !is_right(stack)), None, "{shop:?}");
    let function = profile.function(&spin);
    assert!(
        function["file"].as_str().is_some_and(|file| file.ends_with(shop.language.file())),
        "{shop:?}: {function}"
    );
    assert_eq!(profile.report["notices"].to_string().find("restart"), None, "{shop:?}: {profile}");
}

fn check_every_version(language: Language) {
    for shop in language.versions() {
        let Some(lab) = lab() else { return };
        let profile = lab.observe_process(&shop.start(&lab, "split"), "", 0.8);
        check_split(&shop, &profile);
        let source = fs::read_to_string(lab.path(language.file())).unwrap();
        let first = source.lines().position(|line| line.contains("spin(")).unwrap() as u64 + 1;
        let line = profile.function(&language.frame("spin"))["line"].as_u64().unwrap();
        assert!((first..first + 7).contains(&line), "{shop:?}: line {line}");
    }
}

#[test]
fn java_is_read_in_every_version() {
    check_every_version(Language::Java);
}

#[test]
fn python_is_read_in_every_version() {
    check_every_version(Language::Python);
}

#[test]
fn ruby_is_read_in_every_version() {
    check_every_version(Language::Ruby);
}

#[test]
fn node_is_read_in_every_version() {
    check_every_version(Language::Node);
}

#[test]
fn the_ptrace_sampler_shows_a_launched_runtimes_functions() {
    for shop in Language::ALL.into_iter().filter_map(Language::usual).filter(|_| needs_x86_64()) {
        let lab = Lab::new(Level::Own);
        let mut recorder = lab.spawn(lab.stalltop(&format!(
            "record -o out.stall --sampler ptrace -F 500 -- {}",
            shop.command(&lab, "split")
        )));
        let pid = recorder.recorded_pid();
        recorder.await_output("ready");
        works(pid, 0.5);
        let profile = lab.interrupt(recorder);
        let frames = ["split", "spin"].map(|function| shop.language.frame(function));
        assert!(profile.seconds(&[&frames[0], &frames[1]]) > 0.0, "{shop:?}: {profile}");
    }
}

#[test]
fn a_renamed_runtime_is_known_by_its_symbols_in_namespaces_of_its_own() {
    let Some(lab) = lab() else { return };
    let Some(options) = lab.unshare("--mount --pid --fork --kill-child") else { return };
    if !needs(fs::exists("/usr/bin/python3").unwrap(), "the system's Python") {
        return;
    }
    lab.shell("cp /usr/bin/python3 storefront");
    let shop = Shop { language: Language::Python, runtime: lab.path("storefront"), flags: "" };
    let mut target = lab
        .spawn(lab.line(&format!("unshare {options} env PYTHONHOME=/usr {}", shop.command(&lab, "threads"))));
    target.await_output("ready");
    let recorder = lab.attach(&target, "");
    target.children_work(1.0);
    lab.interrupt(recorder);
    let waits = lab.selection("--mode offcpu");
    assert!(waits.seconds(&[SLEEPER, "nap (shop.py)"]) > 0.0, "{waits}");
}

const SLEEPER: &str = "night-porter-of-the-east-wing";

fn locks_of_kind<'a>(profile: &'a Profile, kind: &str) -> Vec<&'a Value> {
    profile.report["locks"].as_array().unwrap().iter().filter(|lock| lock["kind"] == kind).collect()
}

/// Records the `threads` mode, and checks the sleeping thread's stack. Returns the waits.
fn waits_of(shop: &Shop, lab: &Lab) -> Profile {
    lab.observe_process(&shop.start(lab, "threads"), "", 1.0);
    let waits = lab.selection("--mode offcpu");
    let nap = shop.language.frame("nap");
    let frames: &[&str] = if shop.language == Language::Ruby { &[&nap] } else { &[SLEEPER, &nap] };
    assert!(waits.seconds(frames) > 0.0, "{shop:?}: {waits}");
    waits
}

#[test]
fn the_gil_and_rubys_lock_are_one_lock_each_which_a_sleeping_thread_does_not_wait_for() {
    for (language, name) in [(Language::Python, "GIL"), (Language::Ruby, "GVL")] {
        for shop in language.versions().iter().filter(|shop| shop.flags.is_empty()) {
            let Some(lab) = lab() else { return };
            let waits = waits_of(shop, &lab);
            let [lock] = locks_of_kind(&waits, "interpreter")[..] else {
                panic!("{shop:?}: {}", waits.report["locks"])
            };
            assert!(lock["name"] == name && lock["threads"].as_u64() >= Some(3), "{shop:?}: {lock}");
            assert!(!lock["waiters"].to_string().contains("nap"), "{shop:?}: {lock}");
            // Ruby's lock has no owner that can be read.
            let has_holder = lock["holders"].to_string().contains("spin (shop.py)");
            assert!(has_holder || language == Language::Ruby, "{shop:?}: {lock}");
            assert!(waits.findings().iter().any(|&(id, _)| id == "gil-contention"), "{shop:?}: {waits}");
        }
    }
}

#[test]
fn a_monitor_is_one_lock_and_a_collection_is_no_lock() {
    for shop in Language::Java.versions() {
        let Some(lab) = lab() else { return };
        let waits = waits_of(&shop, &lab);
        let is_ledger = |lock: &&&Value| {
            lock["name"].as_str().is_some_and(|name| name.starts_with("java.lang.StringBuilder@"))
        };
        let monitors = locks_of_kind(&waits, "monitor");
        let [ledger] = Vec::from_iter(monitors.iter().filter(is_ledger))[..] else {
            panic!("{shop:?}: {monitors:?}")
        };
        assert!(ledger["holders"].to_string().contains("Shop.nap"), "{shop:?}: {ledger}");
        assert!(waits.seconds(&["Shop.nap", "[sleep]"]) > 0.0, "{shop:?}: {waits}");
        assert!(
            waits.number("/latency/gc_pause/count") > 0.0
                && waits.seconds(&["Shop.fill", "[GC pause]"]) > 0.0,
            "{shop:?}: {waits}"
        );
    }
}

#[test]
fn a_coroutine_that_blocks_its_loop_is_named() {
    let Some((lab, shop)) = lab().zip(Language::Python.usual()) else { return };
    let profile = lab.observe_process(&shop.start(&lab, "loop"), "", 0.5);
    let waits = lab.selection("--mode offcpu");
    assert!(waits.seconds(&["refresh (shop.py);read_config (shop.py)", "[sleep]"]) > 0.0, "{waits}");
    let findings = profile.findings();
    assert!(findings.contains(&("event-loop-blocked", "read_config (shop.py)")), "{findings:?} in {waits}");
}

#[test]
fn the_screen_folds_the_interpreter_and_shows_source_lines() {
    let Some((lab, shop)) = lab().zip(Language::Python.usual()) else { return };
    let target = shop.start(&lab, "split");
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&["spin (shop.py)"]);
    terminal.press(" 6").shows(&["total += step * step % 7"]);
    terminal.press("3I").shows(&["_PyEval_EvalFrameDefault"]);
}

#[test]
fn a_perf_map_does_not_show_a_function_twice() {
    let Some((lab, python)) = lab().and_then(|lab| Workload::python(&lab).map(|python| (lab, python))) else {
        return;
    };
    let shop = Shop { language: Language::Python, runtime: python.program, flags: python.flags };
    let target = shop.start(&lab, "split");
    let profile = lab.observe_process(&target, "", 0.8);
    fs::remove_file(format!("/tmp/perf-{}.map", target.id())).unwrap();
    check_split(&shop, &profile);
}

#[test]
fn a_stripped_go_server_has_names_lines_and_pauses() {
    let Some(lab) = Lab::with_perf(Level::Own).filter(|_| tool("go").is_some()) else { return };
    let go = Workload::go(&lab).unwrap();
    let server = listening(lab.spawn(lab.line(&go.command(""))), go.port.unwrap());
    let profile = lab.observe_process(&server, &go.load(), 1.5);
    // The runtime's own stack switches, such as `morestack`, cut a few stacks.
    assert!(
        profile.seconds(&["runtime.goexit", "main.handle;main.checksum"])
            > profile.seconds(&["main.checksum"]) * 0.95,
        "{profile}"
    );
    let handle = profile.function("main.handle");
    assert!(handle["file"].as_str().unwrap().ends_with("server.go"), "{handle}");
    assert!((22..=24).contains(&handle["line"].as_u64().unwrap()), "{handle}");
    assert!(
        profile.report["sources"].to_string().contains("GC threads")
            && profile.number("/latency/gc_pause/count") > 0.0,
        "{profile}"
    );
}
