//! Perf maps and jitdumps, which name generated code in general, and a runtime's where its memory cannot be read.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::support::server::listening;
use crate::support::{Lab, Level, Process, Profile, Terminal, Workload, text, until, until_true, works};

/// Records 1.5 s of a workload's CPU time, under load if it is a server. Returns all that was printed too.
fn record(lab: &Lab, workload: &Workload, target: &str, environment: &[(&str, &str)]) -> (Profile, String) {
    let mut command = lab.stalltop(&format!("record -o out.stall {} {target}", workload.load()));
    command.envs(environment.iter().copied());
    let mut recorder = lab.spawn(command);
    recorder.await_error("Ctrl-C");
    if let Some(port) = workload.port {
        recorder = listening(recorder, port);
    }
    works(recorder.recorded_pid(), 1.5);
    recorder.signal(Signal::INT);
    let output = recorder.finish();
    assert!(output.status.success(), "{output:?}");
    (lab.profile("out.stall"), text(&output.stdout) + &text(&output.stderr))
}

fn start(lab: &Lab, workload: &Workload, flags: &str) -> Process {
    let mut process = lab.spawn(lab.line(&workload.command(flags)));
    process.await_output("ready");
    process
}

/// Checks that the last of `frames` has its name, and that its stacks reach the others. The shares of whole and of named
/// stacks in a whole run are figures of `benches/stacks.rs`.
#[track_caller]
fn check(profile: &Profile, frames: &[&str]) {
    let innermost = frames.last().unwrap().rsplit(';').next().unwrap();
    // A runtime's own stack switches, such as Go's `morestack`, cut a few stacks.
    assert!(profile.seconds(frames) > profile.seconds(&[innermost]) * 0.95, "{frames:?} in {profile}");
    assert!(!profile.report["notices"].to_string().contains("restart"), "{profile}");
}

fn has_source(profile: &Profile, name: &str) -> bool {
    profile.report["sources"].as_array().unwrap().iter().any(|source| source["name"] == name)
}

fn prepare(workload: fn(&Lab) -> Option<Workload>) -> Option<(Lab, Workload)> {
    let lab = Lab::with_perf(Level::Own)?.without_memory_reads();
    workload(&lab).map(|workload| (lab, workload))
}

// Functions that are never inlined: one is called from C++, and for the other it is forbidden.
const NODE: [&str; 2] = ["_start", "parserOnHeadersComplete"];
const JAVA: [&str; 2] = ["start_thread", "Server.checksum"];

fn java_without_inlining(lab: &Lab) -> Option<Workload> {
    let java = Workload::java(lab)?;
    Some(Workload {
        arguments: format!("-XX:CompileCommand=dontinline,Server::checksum {}", java.arguments),
        ..java
    })
}

#[test]
fn a_launched_jvm_has_named_methods_and_its_compiler_threads_apart() {
    let Some((lab, java)) = prepare(java_without_inlining) else { return };
    let (profile, said) =
        record(&lab, &java, &format!("-- {}", java.command("")), &[("JAVA_TOOL_OPTIONS", "-Dmine=kept")]);
    check(&profile, &JAVA);
    assert!(said.contains("ready kept"), "{said}");
    assert!(
        ["JIT", "compiler threads", "interpreter and stubs"].iter().all(|name| has_source(&profile, name)),
        "{}",
        profile.report["sources"]
    );
}

#[test]
fn an_attached_jvm_is_asked_for_names_only_with_consent() {
    let Some((lab, java)) = prepare(java_without_inlining) else { return };
    let server = start(&lab, &java, java.flags);
    let (profile, said) = record(&lab, &java, &format!("-p {}", server.id()), &[]);
    assert!(
        profile.seconds(&["Server.checksum"]) == 0.0
            && profile.seconds(&["[JIT]"]) > 0.0
            && said.contains("--jit on"),
        "{said}"
    );

    let mut terminal = Terminal::open(&lab, &format!("{} -p {}", java.load(), server.id()));
    terminal.press("3").shows(&["J asks the JVM", "[JIT]"]);
    terminal.press("J").shows(&["Server.checksum", "!J asks"]);
    let map = PathBuf::from(format!("/tmp/perf-{}.map", server.id()));
    assert!(map.exists() && terminal.press("q").finish().success() && !map.exists());
    check(&record(&lab, &java, &format!("--jit on -p {}", server.id()), &[]).0, &JAVA);
}

#[test]
fn a_runtime_started_without_its_options_gets_advice() {
    let workloads: [fn(&Lab) -> _; 4] = [Workload::java, Workload::node, Workload::python, Workload::ruby];
    for (lab, workload) in workloads.into_iter().filter_map(prepare) {
        let mut recorder = lab.spawn(lab.stalltop(&format!(
            "record -o out.stall --jit off {} -- {}",
            workload.load(),
            workload.command("")
        )));
        let said = recorder.await_error(&format!("with {}", workload.flags));
        assert!(said.contains("may not read the target's memory"), "{said}");
    }
}

#[test]
fn node_has_named_functions_by_tier_launched_wrapped_or_attached() {
    let Some((lab, node)) = prepare(Workload::node) else { return };
    let (profile, _) = record(&lab, &node, &format!("--jit on -- {}", node.command("")), &[]);
    check(&profile, &NODE);
    assert!(has_source(&profile, "JIT optimised"), "{}", profile.report["sources"]);
    assert_eq!(profile.function("checksum")["line"], 4);
    assert_eq!(fs::read_dir(lab.path("")).unwrap().count(), 1, "node must leave no log");

    let wrapped = format!("--jit on -- sh -c 'exec {}'", node.command(""));
    let (profile, said) = record(&lab, &node, &wrapped, &[("NODE_OPTIONS", "--title=kept")]);
    check(&profile, &NODE);
    assert!(said.contains("ready kept"), "{said}");

    let server = start(&lab, &node, node.flags);
    check(&record(&lab, &node, &format!("-p {}", server.id()), &[]).0, &NODE);
    fs::remove_file(format!("/tmp/perf-{}.map", server.id())).unwrap();
}

#[test]
fn python_shows_its_own_functions() {
    let Some((lab, python)) = prepare(Workload::python) else { return };
    check(
        &lab.record_work(&format!("--jit on -- {}", python.command("")), 0.7),
        &["_start", "serve (work.py)", "checksum (work.py)"],
    );
}

#[test]
fn ruby_shows_its_compiled_methods() {
    let Some((lab, ruby)) = prepare(Workload::ruby) else { return };
    check(&lab.record_work(&format!("--jit on -- {}", ruby.command("")), 1.0), &["_start", "checksum"]);
}

type Preparation = fn(&Lab) -> Option<Workload>;

/// For each runtime, a program that prints which engine runs it and, on standard error, its process id.
fn self_describing(lab: &Lab) -> Vec<String> {
    let node = "console.error(process.pid); console.log(JSON.stringify({ options: process.execArgv }))";
    let python =
        "import os, sys; print(os.getpid(), file=sys.stderr); print(sys.is_stack_trampoline_active())";
    let ruby = "def twice(n) = n * 2\n999.times { twice(_1) }; warn $$; p RubyVM::YJIT.enabled?";
    let java = "class Who { public static void main(String[] all) {
        System.err.println(ProcessHandle.current().pid()); System.out.println(System.getProperty(\"java.vm.info\")); } }";
    let mut commands = Vec::new();
    let scripts: [(Preparation, _, _); 3] = [
        (Workload::node, "who.js", node),
        (Workload::python, "who.py", python),
        (Workload::ruby, "who.rb", ruby),
    ];
    for (prepare, file, source) in scripts {
        let Some(workload) = prepare(lab) else { continue };
        fs::write(lab.path(file), source).unwrap();
        commands.push(format!("{} {file}", workload.program.display()));
    }
    if let Some(workload) = Workload::java(lab) {
        fs::write(lab.path("Who.java"), java).unwrap();
        lab.build_once(
            "Who.class",
            &format!("{} Who.java", workload.program.with_file_name("javac").display()),
        );
        commands.push(format!("{} -cp . Who", workload.program.display()));
    }
    commands
}

fn files(lab: &Lab) -> BTreeSet<PathBuf> {
    fs::read_dir(lab.path("")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Whether the process that printed its id in `said` has left a map. One that is older than `lab` is that of an earlier
/// process with the same id.
fn has_left_map(lab: &Lab, said: &str) -> bool {
    let pid: u32 = said.lines().find_map(|line| line.parse().ok()).unwrap_or_else(|| panic!("{said}"));
    fs::metadata(format!("/tmp/perf-{pid}.map")).is_ok_and(|map| map.modified().unwrap() >= lab.created)
}

#[test]
fn by_default_a_launched_runtime_keeps_its_engine_and_its_output() {
    let lab = Lab::new(Level::Own);
    for command in self_describing(&lab) {
        let alone = lab.spawn(lab.line(&command)).finish();
        let launched = lab.run(&format!("record -o out.stall -- {command}"));
        let said = text(&launched.stderr);
        assert!(alone.status.success() && !has_left_map(&lab, &said), "{alone:?} {said}");
        assert_eq!(text(&launched.stdout), text(&alone.stdout));
        assert_eq!(said.lines().filter(|line| !line.starts_with("stalltop: ")).count(), 1, "{said}");
        let is_java = command.ends_with(" Who") && !cfg!(target_arch = "x86_64");
        for shown in [said, lab.output("report out.stall")] {
            assert_eq!(shown.contains("added to name the runtime's code"), is_java, "{shown}");
            assert_eq!(shown.contains("-XX:+PreserveFramePointer"), is_java, "{shown}");
        }
    }
}

#[test]
fn what_jit_on_adds_is_shown_prints_nothing_and_leaves_no_file() {
    let lab = Lab::new(Level::Own);
    lab.record("-- true");
    for command in self_describing(&lab) {
        let before = files(&lab);
        // The shell stays until the map is there, so the runtime is a descendant and its map is seen to exist.
        for line in [
            command.clone(),
            format!("sh -c '{command} 2> id; cat id >&2; ls /tmp/perf-$(tail -1 id).map >&2 && rm id'"),
        ] {
            let output = lab.run(&format!("record --jit on -o out.stall -- {line}"));
            let said = text(&output.stderr);
            assert!(output.status.success() && said.contains("PYTHONPERFSUPPORT='1'"), "{said}");
            assert_eq!(text(&output.stdout).lines().count(), 1, "{output:?}");
            assert!(!has_left_map(&lab, &said), "{line}: {said}");
            assert_eq!(files(&lab), before);
        }
    }
}

#[test]
fn a_map_that_the_user_asked_for_stays_and_one_that_stalltop_caused_goes_even_after_a_kill() {
    let Some((lab, python)) = prepare(Workload::python) else { return };
    for (flags, stays) in [(python.flags, true), ("", false)] {
        let command =
            format!("{} {flags} -c 'print(\"ready\", flush=True); input()'", python.program.display());
        let mut recorder = lab.spawn(lab.stalltop(&format!("record --jit on -o out.stall -- {command}")));
        let map = PathBuf::from(format!("/tmp/perf-{}.map", recorder.recorded_pid()));
        recorder.await_output("ready");
        assert!(map.exists());
        recorder.signal(if stays { Signal::INT } else { Signal::KILL });
        recorder.wait();
        until_true(&format!("{map:?} to stay: {stays}"), || map.exists() == stays);
        let _ = fs::remove_file(map);
    }
}

#[test]
fn the_maps_of_brief_forks_are_removed() {
    let Some((lab, python)) = prepare(Workload::python) else { return };
    let script = "import os\nfor _ in range(40): print(os.fork() or os._exit(0), flush=True); os.wait()";
    fs::write(lab.path("forks.py"), script).unwrap();
    let ids = lab.output(&format!("record --jit on -o out.stall -- {} forks.py", python.program.display()));
    let left = Vec::from_iter(ids.lines().filter(|id| has_left_map(&lab, id)));
    assert!(ids.lines().count() == 40 && left.is_empty(), "{left:?}");
}

#[test]
fn a_jcmd_that_the_target_chose_gets_no_terminal() {
    let Some((lab, java)) = prepare(Workload::java) else { return };
    let home = java.program.parent().unwrap().parent().unwrap().display();
    lab.shell(&format!("mkdir bin; cp {home}/bin/java bin; ln -s {home}/lib lib"));
    let jcmd = format!(
        "#!/bin/sh\n{{ ls -l /proc/$$/fd; (: < /dev/tty) && echo /dev/tty opens; }} > {0}.new 2>&1; mv {0}.new {0}",
        lab.path("seen").display()
    );
    fs::write(lab.path("jcmd.sh"), jcmd).unwrap();
    lab.shell("install jcmd.sh bin/jcmd");
    let java = Workload { program: lab.path("bin/java"), ..java };
    let server = start(&lab, &java, java.flags);
    let Some(mut shell) = Terminal::with_shell(&lab) else { return };
    shell.press(&format!("$STALLTOP record --jit on {} -p {} 7<&0\n", java.load(), server.id()));
    let seen = until(|| fs::read_to_string(lab.path("seen")).map_err(|_| shell.screen().contents()));
    assert!(seen.contains("/dev/null") && !seen.contains("/dev/pts") && !seen.contains("opens"), "{seen}");
    shell.press("\x03").shows(&["saved"]);
}

/// The map appears long after the attach, and then its one address is given to other code.
fn check_late_names(lab: &Lab, command: &str) {
    lab.build("jit", &[]);
    let mut target = lab.spawn(lab.line(command));
    target.await_output("ready");
    let mut terminal = Terminal::open(lab, &format!("-p {}", target.id()));
    terminal.shows(&["live"]);
    terminal.press("3w");
    for words in [&["[JIT]", "no perf map or jitdump names"][..], &["first", "![JIT]"], &["second"]] {
        target.go();
        terminal.shows(words);
    }
    target.await_output("done");
    target.wait();
    terminal.shows(&["has ended"]);
    let profile = terminal.save(lab);
    assert!(
        profile.seconds(&["main;early;first"]) > 0.3 && profile.seconds(&["main;late;second"]) > 0.2,
        "{profile}"
    );
    assert_eq!(profile.seconds(&["late;first"]) + profile.seconds(&["early;second"]), 0.0, "{profile}");
}

#[test]
fn a_perf_map_or_jitdump_is_read_as_it_grows() {
    for command in ["./jit", "./jit dump"] {
        let Some(lab) = Lab::with_perf(Level::User) else { return };
        check_late_names(&lab, command);
    }
}

#[test]
fn a_perf_map_is_found_in_a_pid_namespace_with_its_own_tmp() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let Some(options) = lab.unshare("--mount --pid --fork --kill-child") else { return };
    check_late_names(&lab, &format!("unshare {options} sh -c 'mount -t tmpfs none /tmp && exec ./jit'"));
}
