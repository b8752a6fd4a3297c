//! The same resolved events give the same report, to the byte.
//!
//! `events.jsonl.zst` is a real recording. To replace it, start a program in a neutral folder, and run
//! `STORE_EVENTS_OF=PID cargo test a_live_recording` and then `INSTA_UPDATE=always cargo test stored_events`.

use std::process::{Command, Stdio};
use std::{env, fs};

use super::*;
use crate::formats::report;
use crate::model::{Caches, Machine, Resolved};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/session/tests/events.jsonl.zst");

/// Aggregates events, and keeps each as a line of JSON.
struct Tee {
    aggregator: Aggregator,
    lines: String,
}

impl Downstream for Tee {
    fn send(&mut self, events: Vec<ResolvedEvent>) {
        for event in &events {
            self.lines += &(serde_json::to_string(event).unwrap() + "\n");
        }
        self.aggregator.send(events);
    }

    fn exchange(&mut self, events: Vec<ResolvedEvent>) -> Option<Recording> {
        self.send(events);
        Some(self.aggregator.recording().clone())
    }

    fn publish(&mut self, events: Vec<ResolvedEvent>, _: bool, _: Option<End>) {
        self.send(events);
    }
}

fn meta() -> Meta {
    let caches = Some(Caches { core: Some(512 << 10), last: Some(32 << 20) });
    let machine = Machine { host: "shop".into(), cpus: 2, caches, ..Machine::default() };
    Meta { name: "shop".into(), machine, ..Meta::default() }
}

fn record_live(pid: Pid, duration: Nanos) -> Tee {
    let mut tee = Tee { aggregator: Aggregator::new(meta()), lines: String::new() };
    super::record_live(&Meta { pids: vec![pid], ..meta() }, duration, runtime::memory_of, &mut tee);
    tee
}

fn parse(lines: &str) -> Vec<ResolvedEvent> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn replay(events: Vec<ResolvedEvent>) -> Recording {
    let mut aggregator = Aggregator::new(meta());
    aggregator.send(events);
    aggregator.recording().clone()
}

/// The report for people, and the one for scripts.
fn reports(recording: &Recording) -> [String; 2] {
    let scope = Scope::whole(recording);
    let mut for_people = Vec::new();
    report::write(&scope, &mut for_people).unwrap();
    let mut for_scripts = Vec::new();
    json::write(&scope, &mut for_scripts).unwrap();
    [for_people, for_scripts].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn a_live_recording_is_a_function_of_its_resolved_events() {
    if let Ok(pid) = env::var("STORE_EVENTS_OF") {
        let tee = record_live(Pid(pid.parse().unwrap()), Nanos::millis(1500));
        fs::write(STORED, zstd::encode_all(tee.lines.as_bytes(), 19).unwrap()).unwrap();
    }
    // The loop ends by itself once its input is closed.
    let script = "(while kill -0 $$; do cat /dev/null; done) 2>/dev/null & read line";
    let mut shell = Command::new("sh").args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
    let tee = record_live(Pid(shell.id().cast_signed()), Nanos::millis(600));
    shell.wait().unwrap();
    let live = tee.aggregator.recording();
    assert!(!live.tasks.is_empty() && live.duration() >= Nanos::millis(600));
    let replayed = replay(parse(&tee.lines));
    assert_eq!(reports(&replayed), reports(live));
    assert!(replayed == *live);
}

#[test]
fn stored_events_give_the_stored_report() {
    let lines = zstd::decode_all(&fs::read(STORED).unwrap()[..]).unwrap();
    let events = parse(&String::from_utf8(lines).unwrap());
    let count = |is_kind: fn(&Resolved) -> bool| events.iter().filter(|event| is_kind(&event.kind)).count();
    assert!(count(|kind| matches!(kind, Resolved::Sample(_))) > 500);
    assert!(count(|kind| matches!(kind, Resolved::Waiting(_))) > 0);
    assert!(count(|kind| matches!(kind, Resolved::DataAccess { .. })) > 0);
    assert!(count(|kind| matches!(kind, Resolved::ThreadEnded { .. })) > 0);
    let [for_people, for_scripts] = reports(&replay(events));
    insta::assert_snapshot!("report", for_people);
    insta::assert_snapshot!("json", for_scripts);
}
