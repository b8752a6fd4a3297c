//! `record`, and the commands that read what it saves.

use rustix::process::Signal;

use crate::support::{Lab, Level, is_running, text};

#[test]
fn however_the_command_ends_the_recording_is_saved_and_its_status_returned() {
    for lab in [Level::Own, Level::Locked].map(Lab::new) {
        for (script, status) in
            [("exit 7", 7), ("ulimit -c 0; kill -ABRT $$", 134), ("kill -TERM $$", 143), ("sleep 0.005", 0)]
        {
            let output = lab.run(&format!("record -F 1 -o out.stall -- sh -c '{script}'"));
            assert_eq!(output.status.code(), Some(status), "{output:?}");
            let samples = lab.profile("out.stall").number("/samples/total");
            for said in [text(&output.stderr), lab.output("report out.stall")] {
                assert_eq!(said.contains("no samples"), samples == 0.0, "{said}");
            }
            std::fs::remove_file(lab.path("out.stall")).unwrap();
        }
    }
}

#[test]
fn a_frequency_above_the_limit_is_clamped_with_a_notice() {
    let limit =
        std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate").unwrap_or("100000".into());
    let wanted = limit.trim().parse::<f64>().unwrap() * 10.0;
    let lab = Lab::new(Level::Own);
    let output = lab.run(&format!("record -F {wanted} -o out.stall -- true"));
    assert!(
        output.status.success() && text(&output.stderr).contains(&format!("instead of {wanted}")),
        "{output:?}"
    );
    assert!(lab.profile("out.stall").number("/access/frequency_hz") <= wanted / 10.0);
}

#[test]
fn in_the_background_without_a_terminal_sigint_leaves_a_valid_file() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    // A shell starts a background job with SIGINT ignored.
    let script =
        format!("-c 'trap \"\" INT; exec {} record -o out.stall -- ./tree'", env!("CARGO_BIN_EXE_stalltop"));
    let mut recorder = lab.spawn(lab.command("sh", &script));
    let child = recorder.await_output("\n").trim().rsplit(' ').next().unwrap().parse().unwrap();
    recorder.signal(Signal::INT);
    let output = recorder.finish();
    assert!(output.status.success() && !output.stderr.contains(&0x1b), "{output:?}");
    assert_eq!(text(&output.stdout), format!("growing as {child}\n"));
    assert_eq!(lab.profile("out.stall").report["name"], "tree");
    assert!(!is_running(child));
}

#[test]
fn the_end_of_a_run_ends_the_whole_group_even_if_it_ignores_term() {
    let lab = Lab::new(Level::Own);
    let mut recorder =
        lab.spawn(lab.stalltop("record -o out.stall -- sh -c 'trap \"\" TERM; sleep 600 & echo $!; wait'"));
    let grandchild = recorder.await_output("\n").trim().parse().unwrap();
    recorder.signal(Signal::TERM);
    assert!(recorder.finish().status.success());
    assert!(!is_running(grandchild));
}

#[test]
fn a_process_is_found_by_name_and_left_running() {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let name = format!("tree-{}", std::process::id());
    std::fs::rename(lab.path("tree"), lab.path(&name)).unwrap();
    let target = lab.start(&name);
    let profile = lab.record(&format!("-d 0.3 --name ^{name}$"));
    assert_eq!(profile.number("/threads/0/pid"), f64::from(target.id()));
    assert!(is_running(target.id()));
}

#[test]
fn a_snapshot_describes_its_run_without_secrets() {
    let lab = Lab::new(Level::Own);
    let mut command = lab.stalltop("record -- true --password hunter2 postgres://app:hunter2@db/shop");
    command.env("STALLTOP_FREQUENCY", "97");
    assert!(lab.spawn(command).finish().status.success());
    let [file] = &lab.snapshots()[..] else { panic!("{:?}", lab.snapshots()) };
    let report = lab.profile(file).report;
    assert!(file.starts_with("true-") && !report.to_string().contains("hunter2"), "{file}: {report}");
    assert_eq!(
        (&report["command"][1], &report["settings"]["frequency"]),
        (&"--password".into(), &"97".into())
    );
    assert_eq!(
        report["machine"]["kernel"],
        std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim()
    );
}

#[test]
fn the_targets_text_stays_text_in_every_output() {
    let lab = Lab::new(Level::Own);
    lab.build("hostile", &[]);
    lab.record("-- ./hostile");
    for command in ["report", "report --json", "export --format folded", "export --format svg"] {
        let output = lab.output(&format!("{command} out.stall"));
        assert!(output.contains("evil") && output.contains("OWNED"), "{command}: {output}");
        assert!(
            !output.contains(|c: char| c.is_control() && !c.is_ascii_whitespace()),
            "{command}: {output:?}"
        );
    }
    lab.output("export out.stall --format svg -o out.svg");
    assert!(std::fs::read_to_string(lab.path("out.svg")).unwrap().contains("[5m&lt;script&gt;"));
}

#[test]
fn a_snapshot_is_read_from_standard_input() {
    let lab = Lab::new(Level::Own);
    lab.record("-- true");
    let mut command = lab.stalltop("report -");
    command.stdin(std::fs::File::open(lab.path("out.stall")).unwrap());
    assert_eq!(text(&lab.spawn(command).finish().stdout), lab.output("report out.stall"));
}
