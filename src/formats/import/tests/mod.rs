mod jfr;
mod masking;
mod refusals;
mod stack_counts;
mod trees;

use std::collections::BTreeMap;
use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::stack_counts::{BCC, BPFTRACE};
use self::trees::{CPUPROFILE, DUMP, SPEEDSCOPE};
use super::*;
use crate::formats::{Export, diff, json};
use crate::model::Unit;
use crate::model::fixture::Fixture;
use crate::query::{Comparison, NameMatcher, Normalisation, Quality, Rates, Scope};

pub fn import(bytes: &[u8]) -> Result<Recording> {
    read(bytes, "test", SystemTime::UNIX_EPOCH)
}

fn export(recording: &Recording, format: Export) -> Vec<u8> {
    let mut bytes = Vec::new();
    format.of(&Scope::whole(recording), None).unwrap()(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn folded(bytes: impl AsRef<[u8]>) -> String {
    String::from_utf8(export(&import(bytes.as_ref()).unwrap(), Export::Folded)).unwrap()
}

#[track_caller]
fn refusal(bytes: impl AsRef<[u8]>) -> String {
    let error = import(bytes.as_ref()).unwrap_err();
    error.downcast_ref().map_or(error.to_string(), explain)
}

/// The folded stacks of the event with this name.
fn folded_event(file: &[u8], event: &str) -> String {
    let recording = import(file).unwrap();
    let scope = Scope::whole(&recording).showing(recording.series_named(event).unwrap());
    let mut bytes = Vec::new();
    Export::Folded.of(&scope, None).unwrap()(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

const FOLDED: &str = "main;größe 3\nmain;operator new(unsigned long) 4\n";
const SCRIPT: &str = "\
GC Thread 1 70/71 [002] 5.000100:       1000 cpu-clock:u: \n\
\tffffffff81000010 clear_page+0x7 ([kernel.kallsyms])\n\
\t    4010 copy (inlined)\n\
\t    4020 _ZN4shop3runEv+0x20 (/opt/my shop/shop (deleted))\n\
\n\
GC Thread 1 70/71 [002] 5.500100:       2000 cpu-clock:u: \n\
\t    7f00 [unknown] (/lib/libc.so.6)\n";
const STACKPROF: &str = r#"{"mode": "cpu", "frames": {"1": {"name": "main"}, "2": {"name": "Cart#total", "file": "cart.rb", "line": 3}},
 "raw": [2, 1, 2, 3, 1, 1, 1], "raw_timestamp_deltas": [1000, 1000, 1000, 1000]}"#;

#[test]
fn a_line_of_austins_is_one_sample_with_its_microseconds() {
    let recording =
        import(b"# austin: 4.0.0\n# mode: wall\nP1;T0:1;a.py:f:1 530\nP1;T0:1;a.py:f:1 170\n").unwrap();
    let scope = Scope::whole(&recording);
    assert_eq!((Quality::of(&scope).samples, scope.unit(), scope.total()), (2, Unit::Nanoseconds, 700_000.0));
}

/// A pipe of perf.data in which each sample of `cycles` reads `instructions` too.
fn perf_data(readings: &[[u64; 2]]) -> Vec<u8> {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let record =
        |kind: u64, body: &[u8]| [&words(&[kind | 2 << 32 | (body.len() as u64 + 8) << 48]), body].concat();
    // The address, the thread, the time, the counters, the call chain and the id.
    let attr = |event: u64| record(64, &words(&[64 << 32, event, 1000, 0x77, 0b1100, 0, 0, 0, 11 + event]));
    let thread = 7 << 32 | 7;
    let sample = |(time, [cycles, instructions]): (u64, &[u64; 2])| {
        record(
            9,
            &words(&[
                0x1010,
                thread,
                time * 1_000_000,
                11,
                2,
                *cycles,
                11,
                *instructions,
                12,
                3,
                -512_i64 as u64,
                0x1010,
                0x9000,
            ]),
        )
    };
    let start = [
        [&b"PERFILE2"[..], &words(&[16])].concat(),
        attr(0),
        attr(1),
        record(3, &[&words(&[thread])[..], b"shop\0\0\0\0"].concat()),
        record(1, &[&words(&[thread, 0x1000, 0x1000, 0])[..], b"/nowhere/shop\0\0\0"].concat()),
    ];
    start.into_iter().chain((1..).zip(readings).map(sample)).flatten().collect()
}

#[test]
fn a_text_reads_the_same_however_it_was_saved() {
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(order))
    };
    for clean in [FOLDED, SCRIPT, STACKPROF, CPUPROFILE, SPEEDSCOPE, BPFTRACE, BCC] {
        let windows = clean.replace('\n', "\r\n");
        let mut forms = vec![
            windows.clone().into_bytes(),
            format!("\u{feff}{clean}").into(),
            format!("\n\n{}", clean.trim_end()).into(),
        ];
        forms.extend([
            utf16(&windows, u16::to_le_bytes),
            utf16(clean, u16::to_be_bytes),
            clean.replace('\t', "    ").into(),
        ]);
        if !clean.starts_with('{') {
            forms.push(format!("# took 5\n\n{clean}\n# end\n").into());
        }
        for form in forms {
            assert_eq!([folded(&form), folded(gzip(&form))], [(); 2].map(|()| folded(clean)), "{form:?}");
            assert!(import(&form).unwrap().meta.notices.is_empty());
        }
    }
    assert_eq!(folded("main;größe\t3  \n main ; operator new(unsigned long)   4"), FOLDED);
}

#[test]
fn each_format_gives_its_stacks() {
    assert_eq!(folded(SCRIPT), "GC Thread 1;[libc.so.6] 2000\nGC Thread 1;shop::run;copy;clear_page 1000\n");
    assert_eq!(
        folded(
            "  sh 7 1.5: 3 cycles:  4010 main+0x1 (/bin/sh)\n  sh 7 1.6: 4 cycles:  4010 main (/bin/sh)\n"
        ),
        "sh;main 7\n"
    );
    assert_eq!(folded(STACKPROF), "main 1\nmain;Cart#total 3\n");
    assert_eq!(
        folded("Shop.run_[j];read_[k] 2\n 3\nwork (app.py:12) 1"),
        "Shop.run;read 2\n[unknown] 3\nwork (app.py:12) 1\n"
    );
    assert_eq!(folded("a 1 5\na;b 2 0\n"), "a 5\n");
    assert_eq!(folded("worker 1 5\na;b 2\n"), "a;b 2\nworker 1 5\n");
}

#[test]
fn samples_in_any_order_are_cut_into_intervals_and_gain_no_series() {
    let lines = [(30, 4), (0, 1), (15, 2)]
        .map(|(millis, period)| format!("sh 7 1.{millis:03}000: {period} cpu-clock:  4010 main (/bin/sh)\n"));
    let recording = import(lines.concat().as_bytes()).unwrap();
    let intervals = recording.intervals.iter().map(|interval| {
        let weight: u64 = interval.tracks[0].entries.iter().map(|entry| entry.weight).sum();
        (interval.end.0 / 1_000_000, weight, interval.activity[0].1.usage.cpu())
    });
    assert_eq!(Vec::from_iter(intervals), [(10, 1, 1), (20, 2, 2), (30, 4, 4)]);
    assert_eq!(recording.series.len(), 1);
}

#[test]
fn fractions_add_up() {
    let file = "main;memcpy@GLIBC_2.2.5 0.5\r\nmain;work 34.\r\nmain;memcpy@GLIBC_2.2.5 .25";
    assert_eq!(folded(file), "main;memcpy@GLIBC_2.2.5 0.75\nmain;work 34\n");
}

#[test]
fn counters_that_a_sample_reads_give_ipc() {
    let recording = import(&perf_data(&[[1000, 500], [3000, 1500]])).unwrap();
    assert_eq!(Rates::of(&Scope::whole(&recording)).ipc.value(), Some(0.5));
    assert_eq!(export(&recording, Export::Folded), b"shop;[unknown];[shop] 3000\n");
}

#[test]
fn a_line_that_cannot_be_read_is_named() {
    let notices = |text: &str| {
        Vec::from_iter(import(text.as_bytes()).unwrap().meta.notices.iter().map(ToString::to_string))
    };
    assert_eq!(notices("a;b 1\n\nb -2\nc 3"), ["line 3 was left out, as it does not end in a count: b -2"]);
    assert_eq!(notices(&"a;b 1\nb nan\n".repeat(7)).last().unwrap(), "2 more lines were left out: 12, 14");
    assert_eq!(
        notices(&format!("{SCRIPT}Warning: lost\n")),
        ["line 8 was left out, as it is neither a sample nor one of its frames: Warning: lost"]
    );
}

#[test]
fn perfs_events_open_on_time_or_else_on_the_one_with_most_samples() {
    let shown = |events: &[&str]| {
        let lines = events.iter().map(|event| format!("sh 7 1.5: 3 {event}:  4010 main (/bin/sh)\n"));
        import(String::from_iter(lines).as_bytes()).unwrap().series[0].name.to_string()
    };
    assert_eq!(shown(&["page-faults", "page-faults", "cpu-clock:u"]), "cpu-clock:u");
    assert_eq!(shown(&["instructions", "cycles:P"]), "cycles:P");
    assert_eq!(shown(&["page-faults", "cache-misses", "cache-misses"]), "cache-misses");
}

#[test]
fn perf_data_joins_the_kinds_of_core_and_takes_callers_from_branch_records() {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let record =
        |kind: u64, body: &[u8]| [&words(&[kind | 2 << 32 | (body.len() as u64 + 8) << 48]), body].concat();
    // The address, the thread, the call chain, the id and the branches, which are a call stack.
    let attr = |id| record(64, &words(&[80 << 32, 0, 1000, 0x863, 0, 0, 0, 0, 0, 1 << 11, id]));
    let name = |id, name: &[u8]| record(78, &[&words(&[2, id]), name].concat());
    let map = |start, path: &[u8]| record(1, &[&words(&[7 << 32 | 7, start, 0x1000, 0]), path].concat());
    let user = -512_i64 as u64;
    // Without frame pointers, the second address of the call chain is nonsense.
    let sample =
        |id| record(9, &words(&[0x1010, 7 << 32 | 7, id, 3, user, 0x1010, 0x9999, 1, 0x2020, 0x1000, 0]));
    let file = [
        [&b"PERFILE2"[..], &words(&[16])].concat(),
        attr(11),
        attr(12),
        name(11, b"cpu_atom/cycles/P\0\0\0\0\0\0\0"),
        name(12, b"cpu_core/cycles/P\0\0\0\0\0\0\0"),
        map(0x1000, b"/nowhere/callee\0"),
        map(0x2000, b"/nowhere/caller\0"),
        sample(11),
        sample(12),
        sample(12),
    ]
    .concat();
    assert_eq!(
        Vec::from_iter(import(&file).unwrap().series.iter().map(|series| &*series.name)),
        ["cycles:P"]
    );
    assert_eq!(folded(&file), ":7;[caller];[callee] 3000\n");
}

#[test]
fn the_deepest_stack_goes_through_every_writer() {
    survives(format!("{} 1", "f;".repeat(limits::MAX_DEPTH)).as_bytes());
}

/// Whatever opens can be reported, saved, compared and exported.
fn survives(file: &[u8]) {
    let Ok(recording) = import(file) else { return };
    let scope = Scope::whole(&recording);
    let mut saved = Vec::new();
    json::write(&scope, &mut io::sink()).unwrap();
    diff::json(&Comparison::of([&scope; 2], Normalisation::Second, &mut NameMatcher::default()));
    for format in <Export as clap::ValueEnum>::value_variants() {
        if let Ok(write) = format.of(&scope, None) {
            write(&mut io::sink()).unwrap();
        }
    }
    snapshot::write(&recording, &mut saved).unwrap();
    assert_eq!(export(&import(&saved).unwrap(), Export::Folded), export(&recording, Export::Folded));
}

fn stacks() -> impl Strategy<Value = Vec<(Vec<String>, u32)>> {
    prop::collection::vec(
        (prop::collection::vec("[a-c<&é][a-c :(),]{0,20}[a-c)]", 2..6), 1..1_000_000_u32),
        1..20,
    )
}

/// The folded export of `stacks`, which is sorted and has each stack once.
fn expected(stacks: &[(Vec<String>, u32)], thread: &str) -> String {
    let mut sums = BTreeMap::<_, u64>::new();
    for (frames, count) in stacks {
        *sums.entry(frames.join(";")).or_default() += u64::from(*count);
    }
    sums.into_iter().map(|(stack, count)| format!("{thread}{stack} {count}\n")).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn folded_stacks_come_back_and_so_they_do_through_pprof_and_speedscope(stacks in stacks()) {
        let file = String::from_iter(stacks.iter().map(|(frames, count)| format!("{} {count}\n", frames.join(";"))));
        prop_assert_eq!(folded(&file), expected(&stacks, ""));
        for format in [Export::Pprof, Export::Speedscope] {
            prop_assert_eq!(folded(export(&import(file.as_bytes()).unwrap(), format)), expected(&stacks, ""));
        }
    }

    #[test]
    fn perf_script_gives_the_same_stacks(stacks in stacks()) {
        let sample = |(frames, count): &(Vec<String>, u32)| {
            let frames = String::from_iter(frames.iter().rev().map(|frame| format!("\t 4010 {frame}+0x1f (/bin/app)\n")));
            format!("my app 7 1.000001: {count} cycles:\n{frames}\n")
        };
        prop_assert_eq!(folded(String::from_iter(stacks.iter().map(sample))), expected(&stacks, "my app;"));
    }

    #[test]
    fn stackprof_gives_the_same_stacks(stacks in stacks()) {
        let mut frames = serde_json::Map::new();
        let mut raw = Vec::new();
        for (names, count) in &stacks {
            raw.push(names.len());
            for name in names {
                raw.push(frames.len());
                frames.insert(frames.len().to_string(), serde_json::json!({"name": name}));
            }
            raw.push(*count as usize);
        }
        prop_assert_eq!(folded(serde_json::json!({"mode": "wall", "frames": frames, "raw": raw}).to_string()), expected(&stacks, ""));
    }

    #[test]
    fn perf_data_adds_up_to_its_last_reading(steps in prop::collection::vec(1..1_000_000_u64, 1..50)) {
        let readings = Vec::from_iter(steps.iter().scan(0, |sum, step| { *sum += step; Some([*sum, 0]) }));
        prop_assert_eq!(folded(perf_data(&readings)), format!("shop;[unknown];[shop] {}\n", steps.iter().sum::<u64>()));
    }

    #[test]
    fn no_damage_makes_a_reader_or_a_writer_panic(changes in prop::collection::vec(any::<(usize, u8)>(), 1..4), cut: Option<usize>) {
        let mut pprof = Vec::new();
        MultiGzDecoder::new(&export(&Fixture::of(&[("main;f", 3), ("main", 1)]), Export::Pprof)[..]).read_to_end(&mut pprof).unwrap();
        let texts = [FOLDED, SCRIPT, STACKPROF, CPUPROFILE, SPEEDSCOPE, BPFTRACE, BCC].map(Vec::from);
        for mut file in texts.into_iter().chain([perf_data(&[[5, 6], [7, 8]]), pprof, DUMP.into(), jfr::recording()]) {
            let length = file.len();
            for &(at, byte) in &changes {
                file[at % length] = byte;
            }
            survives(&file[..cut.map_or(length, |cut| cut % length)]);
        }
    }
}
