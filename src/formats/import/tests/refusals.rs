//! Files that are not profiles, or are past a limit.

use super::*;

#[test]
fn what_is_unknown_cut_or_too_large_is_refused() {
    let pprof = export(&Fixture::server(), Export::Pprof);
    let pipe = perf_data(&[[1, 1]]);
    for (file, why) in [
        ("Dear reader,\nthis is no profile.\n".into(), "it is no snapshot"),
        (r#"{"name": []}"#.into(), "it is no snapshot"),
        (b"\x01\x02\x01\x01\0\0\0\0\0".to_vec(), "it is no snapshot"),
        ("# nothing\n".into(), "only blank lines"),
        ("a 1\rb 2\r".into(), "carriage return alone"),
        (r#"{"mode": "cpu", "frames": {}, "samples": 3}"#.into(), "raw: true"),
        (STACKPROF[..60].into(), "cut short"),
        (r#"{"gc_samples": 0, "raw": ["1"]}"#.into(), "JSON is damaged (invalid type"),
        (pprof[..pprof.len() - 9].into(), "cut short"),
        (pipe[..pipe.len() - 9].into(), "cut short"),
        (b"STALLTOP\x03\0\0\0".to_vec(), "newer stalltop"),
        (b"2ELIFREP".to_vec(), "big-endian"),
        (
            format!("{} 1", "f;".repeat(limits::MAX_DEPTH + 1)).into(),
            "line 1: a stack is more than 16384 frames deep",
        ),
        (format!("a 1\n{}", "f".repeat(17 << 20)).into(), "line 2 is longer than 16 MiB"),
    ] {
        assert!(refusal(&file).contains(why), "{why}: {}", refusal(&file));
    }
    assert_eq!(
        LimitedReader { inner: io::repeat(0), bytes_left: 9 }.read_exact(&mut [0; 10]).unwrap_err().kind(),
        ErrorKind::FileTooLarge
    );
}

#[test]
fn another_tools_file_is_refused_by_name_with_a_remedy() {
    for (file, name, remedy) in [
        (
            "# callgrind format\nversion: 1\nevents: Ir\nfn=(1) main\n16 20\n+1 3\n",
            "callgrind",
            "callgrind_annotate",
        ),
        (
            "version: 1\ncreator: xdebug 3\nevents: Time_(10ns) Memory_(bytes)\n3 10 0\n",
            "callgrind",
            "KCachegrind",
        ),
        ("desc: (none)\ncmd: ./a\ntime_unit: i\n", "massif", "ms_print"),
        (
            "goroutine profile: total 4\n3 @ 0x43a 0x44b\n#\t0x43a\tmain.f+0x1\t/a.go:3\n",
            "debug=1",
            "without",
        ),
        ("heap profile: 1: 8 [2: 16] @ heap/1048576\n1: 8 [2: 16] @ 0x43a\n", "debug=1", "without"),
        ("--- mutex:\ncycles/second=1000\n", "debug=1", "without"),
        ("goroutine 1 [running]:\nmain.main()\n", "debug=2", "without"),
        ("heap profile:    1:  8 [ 2: 16] @ heapprofile\n", "legacy text", "pprof -proto"),
        ("@calls[nginx]: 12\n@calls[sh]: 3\n", "bpftrace", "ustack"),
        ("Attaching 1 probe...\n@us: \n[1]  3 |@@@|\n", "bpftrace", "ustack"),
        ("\t80 bytes in 5 allocations from stack\n\t\tmain+0x6d [a]\n", "memleak", "--alloc"),
        ("\n        two`f+0xc\n        two`main+0x1e\n         25\n", "DTrace", "stackcollapse.pl"),
        ("# austin: 3.7.0\n# mode: full\n\nP1;T1;a.py:f:3 750,0,0\n", "Austin", "--full"),
        (
            "# austin: 4.0.0\n# mode: memory\nP1;T1;a.py:f:3 4096\nP1;T1;a.py:g:5 -4096\n",
            "Austin",
            "--memory",
        ),
        ("# Samples: 1K of event 'cycles'\n 75.0% two [.] f\n75 main;f\n", "perf report", "perf.data"),
        ("# tracer: nop\n  sh-7 [001] d... 1.000001: sched_switch: pid=3\n", "ftrace", "perf record"),
        (r#"{"head":{"callFrame":{},"selfSize":0}}"#, "V8 heap profile", "npx speedscope"),
        (r#"[{"name": "f", "ph": "X"}]"#, "Chrome trace", "npx speedscope"),
        ("<?xml version=\"1.0\"?>\n<svg>\n", "picture", "drawn from"),
        ("FLR\0\0\0\0\x09", "JDK 7 or 8", "flamegraph-output.sh"),
        ("PK\x03\x04\0", "zip", "unzip"),
        ("\x7fELF\x02\x01\x01\0", "not a profile", "stalltop record"),
    ] {
        let windows = if file.contains('\0') { file.into() } else { file.replace('\n', "\r\n") };
        for said in [refusal(file), refusal(gzip(windows.as_bytes()))] {
            assert!(said.contains(name) && said.contains(remedy), "{file}: {said}");
        }
    }
    assert!(refusal(b"\xfb\x29\x03\xda\x01~").contains("cProfile"));
}

#[test]
fn text_is_taken_for_folded_stacks_only_when_it_is_that() {
    for file in [
        "fn=main\n16 20\n+1 3\n+2 5\n",
        "1 2 3\n4 5 6\n",
        "v 1.0 2.0 3.0\nv 4.0 5.0 6.0\n",
        "v 1.0 2.0 3.0\nvn 4.0 5.0 6.0\n",
        "vt 0.5 0.5\nvt 0.1 0.2\n",
        "alice 30 170\nbob 25 180\n",
        "INFO request done; user bob; status 200\n",
        "Chapter 1\nIt was a dark night.\nPage 2\n",
        "the total for this month is 12\n",
        "name      calls\nmain          3\n",
        "processor : 0\ncores : 2\n",
        "   PID  RSS\n     1  300\n     2  400\n",
        "127.0.0.1 - - [06/May/2024:08:26:29 +0000] \"GET /a;b HTTP/1.1\" 200 612\n",
        "May 6 08:26:29 host app: done; took 5\n",
        "int a;\nint b;\nint c; // line 3\n",
        "x = 1; y = 2\na = 3; b = 4\n",
        "INFO request done; status 200\n",
        "2024-01-02;tea;EUR 3.50\n",
        "requests_total{code=\"200\"} 1027\n",
        "Symbol table '.dynsym' contains 9 entries:\n",
        "2024-05-06 app 12 3.5: started\n",
        "    17: 00000000000011a8    99 FUNC    GLOBAL DEFAULT   15 heavy\n",
        "bash               12\nsleep              13\n",
        "Dirty:               188 kB\nSlab:             123456 kB\n",
    ] {
        assert_eq!(refusal(file), UNKNOWN_FORMAT, "{file}");
    }
    for file in [
        "main 3\nwork (app.py:12) 1\n",
        "C2 Compiler Thread 0 2\nC2 Compiler Thread 0;run 1\n",
        "P41;T0:41;a.py:<module>:9 750\n",
        "app.js:10:12;f 3\n",
        "main;worker 1 75\nmain;worker 2 25\n",
        "worker 1 75\nworker 2 25\n",
        "0x4010 1\nstd::map<int, int>::at const 2\n",
    ] {
        assert_eq!(folded(file), file);
    }
    assert_eq!(folded("two;main;-;do_fault_[k] 75\n"), "two;main;do_fault 75\n");
    assert_eq!(folded("my app; main; heavy 75\nmy app; main 25\n"), "my app;main 25\nmy app;main;heavy 75\n");
    assert_eq!(
        folded("C2 Compiler Thread 0; run; f(int, int) 2\n"),
        "C2 Compiler Thread 0;run;f(int, int) 2\n"
    );
}

/// A field of a protocol buffer that holds bytes.
fn field(number: u32, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &bytes.to_vec(), &mut encoded);
    encoded
}

#[test]
fn a_small_file_that_stands_for_too_much_is_refused() {
    let kind = field(1, &[0x08, 1, 0x10, 1]);
    let strings = [field(6, b""), field(6, b"f")].concat();
    let function = field(5, &[0x08, 1, 0x10, 1]);
    // A location with 8000 inlined functions, and stacks that have it below many different roots.
    let location = |id: u16, lines: usize| {
        field(
            4,
            &[&[0x08, id as u8 | 0x80, (id >> 7) as u8][..], &field(4, &[0x08, 1]).repeat(lines)].concat(),
        )
    };
    let sample =
        |id: u16| field(2, &[field(1, &[1, id as u8 | 0x80, (id >> 7) as u8]), field(2, &[1])].concat());
    let roots = Vec::from_iter((2..1000).flat_map(|id| [location(id, 1), sample(id)].concat()));
    let profile = |records: &[u8]| gzip(&[&kind, records, &function, &strings].concat());
    for (file, why) in [
        (profile(&[location(1, 8000), roots].concat()), "distinct beginnings of stacks"),
        (profile(&field(2, &[]).repeat(limits::MAX_SAMPLES + 1)), "more than 8000000 samples"),
        (profile(&location(1, 300_000)), "records takes more than 1 MiB"),
        (profile(&kind.repeat(300)), "more than 256 events"),
        (b"a;b 18446744073709551615\na;c 18446744073709551615\n".to_vec(), "more than 64 bits"),
        (format!("a;b 1\n{}", "b\n".repeat(20_000)).into(), UNKNOWN_FORMAT),
        (
            [gzip(b"a;b 1\n"), gzip(format!("#{}\n", "a".repeat(1 << 20)).as_bytes()).repeat(5000)].concat(),
            "hold no sample",
        ),
    ] {
        assert!(refusal(&file).contains(why), "{why}: {}", refusal(&file));
    }
}

#[test]
fn the_shares_of_the_limits_add_up() {
    let size = |samples, stack_nodes| {
        limits::Footprint { samples, stack_nodes, ..limits::Footprint::default() }.check()
    };
    assert!(size(7_900_000, 0).is_ok() && size(0, 6_900_000).is_ok());
    let said = size(4_000_000, 4_000_000).unwrap_err().to_string();
    assert!(said.contains("4000000 samples and 4000000 distinct beginnings"), "{said}");
}

#[test]
fn a_file_that_is_itself_large_may_hold_more() {
    let opens = |samples, megabytes: usize| {
        let size = limits::Footprint { samples, ..limits::Footprint::default() };
        size.stored_bytes.set(megabytes * 1_000_000);
        size.check().is_ok()
    };
    assert!(!opens(9_000_000, 100) && opens(9_000_000, 300));
    assert!(opens(50_000_000, 4000) && !opens(70_000_000, 4000));
}
