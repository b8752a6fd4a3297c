//! Files that other profilers write here, held against what their own tools read in them.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Lab, Language, Level, SOURCES, needs, needs_tools, text};

fn output_of(lab: &Lab, command: &str) -> String {
    let output = lab.spawn(lab.line(command)).finish();
    assert!(output.status.success(), "{command}: {output:?}");
    text(&output.stdout)
}

/// The weights of the folded lines that have `frames`.
fn weights<'a>(lines: impl Iterator<Item = &'a str>, frames: &str) -> Vec<f64> {
    let wanted = lines.filter(|line| line.contains(frames));
    wanted.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
}

#[test]
fn a_flight_recording_has_the_totals_that_its_own_jdk_reads() {
    if !needs_tools(&["javac"]) {
        return;
    }
    let lab = Lab::new(Level::Own);
    // `--release 8` would hide the recorder's classes, which Java 8 got late.
    lab.shell("javac -nowarn -source 8 -target 8 -d . $SOURCES/Flight.java");
    for java in Language::Java.versions() {
        let truth = output_of(&lab, &format!("{} -cp . Flight out.jfr", java.runtime.display()));
        let has_samples = truth.contains("jdk.ObjectAllocationSample ");
        let allocations = if has_samples { "jdk.ObjectAllocationSample " } else { "jdk.ObjectAllocation" };
        for (event, jfr_type) in [
            ("'execution samples'", "jdk.ExecutionSample "),
            ("allocated", allocations),
            ("monitor-enter", "jdk.JavaMonitorEnter "),
            ("park", "jdk.ThreadPark "),
        ] {
            let folded = lab.output(&format!("export out.jfr --format folded -e {event}"));
            for frames in ["", "Flight.main;Flight.work", "Flight.work;java.lang.String.format"] {
                let expected = weights(truth.lines().filter(|line| line.starts_with(jfr_type)), frames);
                let found: f64 =
                    weights(folded.lines().filter(|line| !line.contains(";[unknown] ")), frames).iter().sum();
                assert!(!expected.is_empty() || !frames.is_empty(), "{java:?}: no {jfr_type}");
                // Each duration is rounded to nanoseconds.
                let slack = if event.contains(['-', 'k']) { expected.len() as f64 } else { 0.0 };
                let expected: f64 = expected.iter().sum();
                assert!(
                    (found - expected).abs() <= slack,
                    "{java:?} {event} {frames}: {found} for {expected}"
                );
            }
        }
    }
}

#[test]
fn nodes_profile_has_its_samples_and_its_time() {
    let lab = Lab::new(Level::Own);
    let script =
        "function heavy() { let x = 1; for (let i = 0; i < 1e8; i++) x = x * 3 % 7; return x; } heavy();";
    fs::write(lab.path("a.js"), script).unwrap();
    for node in Language::Node.versions() {
        output_of(&lab, &format!("{} --cpu-prof --cpu-prof-name a.cpuprofile a.js", node.runtime.display()));
        let file: Value = serde_json::from_slice(&fs::read(lab.path("a.cpuprofile")).unwrap()).unwrap();
        let micros = |pointer| file.pointer(pointer).unwrap().as_f64().unwrap();
        let profile = lab.profile("a.cpuprofile");
        assert_eq!(profile.number("/samples/total"), file["samples"].as_array().unwrap().len() as f64);
        let sampled = micros("/endTime") - micros("/startTime") - micros("/timeDeltas/0");
        assert_eq!(profile.number("/events/0/total"), sampled * 1000.0);
        profile.assert_whole(&["(anonymous a.js:1)", "heavy (a.js)"]);
    }
}

#[test]
fn stackprofs_dump_has_the_stacks_that_stackprof_prints() {
    let lab = Lab::new(Level::Own);
    if !lab.needs_success("/usr/bin/ruby -rstackprof -e ''", "the package ruby-stackprof") {
        return;
    }
    let script = "def heavy = 300.times { |item| \"größe #{item}\" }
        StackProf.run(mode: :object, raw: true, out: 'a.dump', metadata: { at: Time.now }) { heavy }";
    fs::write(lab.path("a.rb"), script).unwrap();
    lab.shell(
        "/usr/bin/ruby -rstackprof a.rb; /usr/bin/ruby /usr/bin/stackprof --stackcollapse a.dump >a.folded",
    );
    let folded = lab.output("export a.dump --format folded");
    assert!(folded.contains("Object#heavy"), "{folded}");
    assert_eq!(folded, lab.output("export a.folded --format folded"));
}

#[test]
fn hdrhistograms_own_tool_reads_the_interval_log() {
    const JAR: &str = "/usr/share/java/hdrhistogram.jar";
    if !needs_tools(&["java"]) || !needs(Path::new(JAR).exists(), "the package libhdrhistogram-java") {
        return;
    }
    let lab = Lab::new(Level::Own);
    let snapshot = format!("{SOURCES}/../snapshots/0.2.0/fixture.stall");
    lab.output(&format!("export {snapshot} --format hlog -o a.hlog"));
    let table = output_of(&lab, &format!("java -cp {JAR} org.HdrHistogram.HistogramLogProcessor -i a.hlog"));
    let count =
        |table: &str| table.split("Total count").nth(1).unwrap().lines().next().unwrap().replace(' ', "");
    assert_eq!(count(&table), count(&lab.output(&format!("export {snapshot} --format hgrm"))), "{table}");
}
