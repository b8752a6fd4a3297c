//! V8's profiles, speedscope's JSON and StackProf's dump.

use super::*;

/// The third and fourth samples are out of order.
pub const CPUPROFILE: &str = r#"{"nodes": [
 {"id": 1, "callFrame": {"functionName": "(root)", "url": "", "lineNumber": -1}, "children": [2, 5]},
 {"id": 2, "callFrame": {"functionName": "", "url": "file:///srv/app.js", "lineNumber": 0}, "children": [3]},
 {"id": 3, "callFrame": {"functionName": "heavy", "url": "https://a:LEAK@shop/app.js?key=LEAK", "lineNumber": 4}, "hitCount": 3},
 {"id": 4, "callFrame": {"functionName": "parse", "url": "/srv/node_modules/qs/x.js", "lineNumber": 1}, "parent": 2},
 {"id": 5, "callFrame": {"functionName": "(idle)", "url": "", "lineNumber": -1}, "hitCount": 1}],
 "startTime": 1000, "endTime": 1100, "samples": [3, 3, 5, 4], "timeDeltas": [10, 20, 50, -10]}"#;

pub const SPEEDSCOPE: &str = r#"{"profiles": [
 {"type": "sampled", "name": "one", "unit": "milliseconds", "samples": [[0, 1], [0], [], [0, 1]], "weights": [1, 2, 4, 0.5]},
 {"type": "evented", "name": "two", "unit": "microseconds", "events": [
  {"type": "O", "frame": 0, "at": 5}, {"type": "O", "frame": 1, "at": 6}, {"type": "C", "frame": 1, "at": 9},
  {"type": "C", "frame": 0, "at": 11}, {"type": "O", "frame": 2, "at": 20}, {"type": "C", "frame": 2, "at": 27}]},
 {"type": "sampled", "name": "heap", "unit": "bytes", "samples": [[1]], "weights": [64]}],
 "shared": {"frames": [{"name": "main"}, {"name": "work", "file": "a.py", "line": 3},
  {"name": "process 1:\"python a.py --token=LEAK\"", "file": ""}]}}"#;

/// What Ruby makes of `{mode: :cpu, metadata: {at: 1.5, by: /x/}, frames: {2**40 => {name: "main", file: f = "a.rb"},
/// 300 => {name: "work", file: f, line: 3}}, raw: [2, 2**40, 300, 3, 1, 2**40, 1]}`.
pub const DUMP: &[u8] = b"\x04\x08{\x09:\x09mode:\x08cpu:\x0dmetadata{\x07:\x07atf\x081.5:\x07byI/\
    \x06x\x00\x06:\x06EF:\x0bframes{\x07l+\x08\x00\x00\x00\x00\x00\x01{\x07:\x09nameI\x22\x09main\
    \x06;\x0aT:\x09fileI\x22\x09a.rb\x06;\x0aTi\x02,\x01{\x08;\x0cI\x22\x09work\x06;\x0aT;\x0d\
    @\x0d:\x09linei\x08:\x08raw[\x0ci\x07l+\x08\x00\x00\x00\x00\x00\x01i\x02,\x01i\x08i\x06l+\x08\x00\x00\x00\
    \x00\x00\x01i\x06";

#[test]
fn a_v8_sample_lasts_until_the_next_in_time() {
    assert_eq!(
        folded(CPUPROFILE),
        "(anonymous app.js:1);heavy (app.js) 60000\n(anonymous app.js:1);parse (x.js) 10000\n(idle) 20000\n"
    );
    let recording = import(CPUPROFILE.as_bytes()).unwrap();
    assert!(recording.functions.rows().any(|function| &*function.module == "qs"));
    assert!(!format!("{recording:?}").contains("LEAK"));
}

#[test]
fn a_v8_profile_without_samples_divides_its_time_by_hits() {
    let file = CPUPROFILE.replace("[3, 3, 5, 4]", "[]");
    assert_eq!(folded(file), "(anonymous app.js:1);heavy (app.js) 75000\n(idle) 25000\n");
}

#[test]
fn speedscopes_profiles_are_threads_and_its_units_are_events() {
    assert_eq!(
        folded(SPEEDSCOPE),
        "one;[unknown] 4000000\none;main 2000000\none;main;work 1500000\ntwo;main 3000\ntwo;main;work 3000\n\
         two;process 1:\"python a.py --token=***\" 7000\n"
    );
    assert_eq!(folded_event(SPEEDSCOPE.as_bytes(), "bytes"), "heap;work 64\n");
}

#[test]
fn a_dump_has_large_ids_and_strings_that_it_refers_back_to() {
    assert_eq!(folded(DUMP), "main 1\nmain;work 3\n");
    let recording = import(DUMP).unwrap();
    let lines = recording.frames.rows().flat_map(|frame| frame.lines.iter().flatten());
    assert_eq!(Vec::from_iter(lines.map(ToString::to_string)), ["a.rb:3"]);
}

#[test]
fn parts_that_do_not_fit_together_are_refused() {
    let many_lists = format!(r#"{{"profiles": [{{"samples": [{}"#, "[],".repeat(9_000_000));
    for (file, why) in [
        (CPUPROFILE.replace("[3, 3, 5, 4]", "[3, 3, 5, 9]").into_bytes(), "do not fit together"),
        (CPUPROFILE.replace("[3, 3, 5, 4]", "[3]").into(), "do not fit together"),
        (CPUPROFILE.replace("\"hitCount\": 3", "\"children\": [2]").into(), "frames deep"),
        (CPUPROFILE[..200].into(), "cut short"),
        (SPEEDSCOPE.replace("[[1]]", "[[7]]").into(), "do not fit together"),
        (SPEEDSCOPE.replace("\"at\": 9", "\"at\": 2").into(), "do not fit together"),
        (SPEEDSCOPE.replace("[64]", "[-64]").into(), "negative weight"),
        (many_lists.into(), TOO_LONG),
        (DUMP[..DUMP.len() - 3].into(), "cut short"),
        ([&b"\x04\x08{\x06"[..], &b"[\x06".repeat(100)].concat(), "Marshal data is damaged"),
    ] {
        assert!(refusal(&file).contains(why), "{why}: {}", refusal(&file));
    }
}
