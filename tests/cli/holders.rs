//! Who and what a thread waits for: the owners of locks, wakers, files, peers and pipes.

use std::fs;

use serde_json::Value;

use crate::support::server::{free_port, listening};
use crate::support::{Lab, Level, Profile, Terminal, needs, needs_hardware, needs_ptrace_attach, until};

fn built(level: Level) -> Lab {
    let lab = Lab::new(level);
    lab.build("holders", &[]);
    lab
}

#[track_caller]
fn row<'a>(profile: &'a Profile, table: &str, name: &str) -> &'a Value {
    let rows = &profile.report[table];
    rows.as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {rows}"))
}

#[test]
fn each_stuck_thread_has_its_holder_or_its_peer_and_a_chain_is_no_deadlock() {
    for level in
        [Level::Own, Level::User, Level::Locked].into_iter().filter(|&level| needs_ptrace_attach(level))
    {
        let lab = built(level);
        let target = lab.start("holders stuck");
        let port = target.output().trim().to_owned();
        let backend = format!("127.0.0.1:{port}");
        let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        terminal.resize(200, 60).shows(&["live"]);
        terminal.press("4").shows(&[
            "lock accounts ←",
            "lock audit ←",
            "lock prices ←",
            "lock inherited ←",
            "lock robust ←",
        ]);
        terminal.press("8").shows(&["keep_audit (", "poll_backend", &backend, "clients of", "cat ("]);
        terminal.save(&lab);
        let file = &lab.snapshots()[0];
        let waits = lab.profile(&format!("{file} --mode offcpu"));

        for (lock, holder) in [
            ("accounts", "keeper"),
            ("prices", "keeper"),
            ("inherited", "keeper"),
            ("robust", "keeper"),
            ("audit", "middle"),
        ] {
            let lock = row(&waits, "locks", lock);
            let holders = lock["holders"].as_array().unwrap();
            assert!(
                !holders.is_empty() && holders.iter().all(|found| found["name"] == holder),
                "{level:?}: {lock}"
            );
            assert_eq!(lock["kind"], "mutex");
        }
        assert_eq!(row(&waits, "locks", "prices")["threads"], 2);
        assert_eq!(waits.report["deadlocks"], serde_json::json!([]));
        // Whoever waits for `audit` waits, through `middle`, for the keeper's pipe.
        let blockers = lab.profile(&format!("{file} --mode blockers"));
        assert_eq!(blockers.percent(&["keeper", "keep_all", "[cat];[pipe]"]), 100.0, "{level:?}: {blockers}");

        for caller in ["call_backend", "poll_backend"] {
            assert!(waits.seconds(&[caller, &format!("[{backend}];[network]")]) > 0.0, "{level:?}: {waits}");
        }
        assert_eq!(row(&waits, "io", &format!(":{port}"))["functions"][0], "read_from");
        assert_eq!(
            waits.report["io"].as_array().unwrap().iter().filter(|it| it["kind"] == "network").count(),
            2
        );
        let busy = lab.profile(&format!("{file} --mode offcpu --hide-idle"));
        let functions = ["handle_request", "poll_backend", "await_work", "await_client"];
        assert_eq!(
            functions.map(|function| busy.seconds(&[function]) > 0.0),
            [true, true, false, false],
            "{busy}"
        );
        assert!(busy.report["notices"].to_string().contains("waits for work are left out"));
        let page = lab.output(&format!("export {file} --format html -o -"));
        assert!(page.contains("<td class=text>accounts") && page.contains(&backend), "{page}");
    }
}

#[test]
fn an_owner_in_another_pid_namespace_is_found() {
    let lab = built(Level::Own);
    let Some(options) = lab.unshare("--pid --fork --kill-child").filter(|_| needs_ptrace_attach(Level::Own))
    else {
        return;
    };
    lab.build("waits", &[]);
    // The first process of a pid namespace gets only the signals that it handles.
    let script = "trap exit TERM; ./waits deadlock & wait";
    let mut target = lab.spawn(lab.line(&format!("unshare {options} sh -c '{script}'")));
    target.await_output("stuck");
    Terminal::open(&lab, &format!("-p {}", target.id()))
        .shows(&["Deadlock: ", "holds accounts and wants journal"]);
}

#[test]
fn two_holders_of_one_lock_each_have_their_own_function() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("holders", &[]);
    let profile = lab.record_work("-- ./holders turns", 3.0);
    let holders = row(&profile, "locks", "accounts")["holders"].as_array().unwrap();
    let has = |thread, function| holders.iter().any(|it| it["name"] == thread && it["function"] == function);
    assert!(has("long", "hold_long") && has("brief", "hold_briefly"), "{holders:?}");
}

#[test]
fn as_root_a_condition_is_charged_to_the_thread_that_signals_it() {
    let Some(lab) = Lab::with_tracing() else { return };
    lab.build("holders", &[]);
    let profile = lab.observe("holders signalling", "", 1.0);
    let missing = &profile.report["access"]["missing"]["wakeups"];
    if needs(missing.is_null(), &format!("the wake-up tracepoint: {missing}")) {
        let blockers = lab.selection("--mode blockers");
        assert!(blockers.seconds(&["holders", "produce"]) > 0.0, "{blockers}");
        assert_eq!(lab.selection("--mode blockers --hide-idle").seconds(&["produce"]), 0.0);
    }
}

#[test]
fn a_sync_names_its_file() {
    let lab = built(Level::Own);
    let target = lab.start("holders syncing");
    if !needs_ptrace_attach(Level::Own)
        || !needs_hardware(target.output() == "waits\n", "a disk that fsync waits for")
    {
        return;
    }
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&["live"]);
    terminal.press("8").shows(&["disk fsync", "journal", "commit"]);
    let profile = terminal.save(&lab);
    let path = lab.path("journal").canonicalize().unwrap();
    assert_eq!(row(&profile, "io", path.to_str().unwrap())["kind"], "disk");
}

#[test]
fn a_postgresql_backend_that_waits_for_a_row_is_not_idle_and_has_its_title() {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folder =
        versions.map(|version| version.path().join("bin")).find(|folder| folder.join("initdb").exists());
    if !needs(folder.is_some(), "Debian's PostgreSQL") || !needs_ptrace_attach(Level::User) {
        return;
    }
    let folder = folder.unwrap();
    // PostgreSQL refuses to run as root.
    let lab = Lab::new(Level::User);
    let run = |program: &str, arguments: &str| lab.spawn(lab.command(folder.join(program), arguments));
    assert!(run("initdb", "--no-sync -A trust -U shop data").finish().status.success());
    let port = free_port();
    let server = listening(run("postgres", &format!("-D data -h 127.0.0.1 -p {port} -k '' -F")), port);
    let sql =
        |statements: &str| run("psql", &format!("-h 127.0.0.1 -p {port} -U shop postgres {statements}"));
    until(|| {
        let output = sql("-c 'create table stock as select 1 as count'").finish();
        if output.status.success() { Ok(()) } else { Err(format!("{output:?}")) }
    });
    // Whichever of the two comes second waits for the other.
    let _clients = [0, 1].map(|_| sql("-c begin -c 'update stock set count = 2' -f -"));

    let mut terminal = Terminal::open(&lab, &format!("-p {}", server.id()));
    terminal.resize(200, 60).shows(&["postgres: shop UPDATE waiting", "postgres: checkpointer"]);
    terminal.press("2").finds("ProcSleep");
    terminal.save(&lab);
    let busy = lab.profile(&format!("{} --mode offcpu --hide-idle", lab.snapshots()[0]));
    assert!(busy.seconds(&["ProcSleep", "[poll]"]) > 0.0, "{busy}");
    assert_eq!(busy.seconds(&["CheckpointerMain", "[poll]"]), 0.0, "{busy}");
    assert!(!busy.report["processes"].to_string().contains("127.0.0.1("), "{}", busy.report["processes"]);
    // This asks for an immediate shutdown, which takes the backends along.
    server.signal(rustix::process::Signal::QUIT);
    server.finish();
}
