//! Recognizes the formats that cannot be imported, so that the error names the format and says what to do.
//!
//! Many are text whose lines end in numbers, and would otherwise pass for folded stacks.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex_lite::Regex;

/// The patterns are matched against this many bytes at the start of a text.
const SEARCHED_BYTES: usize = 8 << 10;
const THROUGH_SPEEDSCOPE: &str = "convert it with npx speedscope FILE and that page's Export";
const OPEN_PERF_DATA: &str = "open the perf.data that it was made from";
const RECORD: &str = "record the program with stalltop record";
const CPROFILE: &str = "a Python cProfile file, which has no whole stacks";
const USE_PSTATS: &str = "read it with python -m pstats, or record the program with stalltop record";

/// The first bytes, what the file is, and what to do.
#[rustfmt::skip]
const BINARY: [(&[u8], &str, &str); 15] = [
    (b"FLR\0\0\0", "a Flight Recorder file of Oracle's JDK 7 or 8", "convert it with jfr-flame-graph's flamegraph-output.sh folded -f FILE"),
    (b"JAVA PROFILE 1.0", "a Java HPROF file", RECORD),
    (b"\xfb\x29\x03", CPROFILE, USE_PSTATS),
    (b"\xfb\xa9\x03", CPROFILE, USE_PSTATS),
    (b"MOJ\x03", "Austin's MOJO format", "convert it with mojo2austin"),
    (b"gmon\x01", "a gprof file, which has no whole stacks", "read it with gprof, or record the program with stalltop record"),
    (b"Nettrace", "a .NET nettrace file", "open it with PerfView, or record the program with stalltop record"),
    (b"SIMPLEPERF\x01", "a simpleperf report", "convert its perf.data with simpleperf's pprof_proto_generator.py"),
    (b"\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0", "in pprof's legacy binary CPU format", "convert it with pprof -proto"),
    (b"\0\0\0\0\x03\0\0\0\0\0\0\0", "in pprof's legacy binary CPU format", "convert it with pprof -proto"),
    (b"\x7fELF", "a program or a core dump, not a profile", "run a program with stalltop record -- PROGRAM"),
    (b"PK\x03\x04", "a zip archive", "unpack it with unzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "unpack it with zstd -d"),
    (b"\xfd7zXZ\0", "compressed with xz", "unpack it with xz -d"),
    (b"BZh91AY&SY", "compressed with bzip2", "unpack it with bunzip2"),
];

/// A pattern in which `^` is the start of any line, what the file is, and what to do. The first match wins.
#[rustfmt::skip]
const TEXT: [(&str, &str, &str); 27] = [
    (r#"\A\s*\{\s*"snapshot"\s*:\s*\{\s*"meta""#, "a V8 heap snapshot, which has objects and no stacks", "open it in Chrome's DevTools"),
    (r#"\A\s*\{[\s\S]*"head"\s*:\s*\{[\s\S]*"(callFrame|functionName)"\s*:"#, "a V8 heap profile, or a CPU profile from before 2017", THROUGH_SPEEDSCOPE),
    (r#"\A\s*[{\[][\s\S]*("traceEvents"\s*:|"ph"\s*:\s*")"#, "a Chrome trace", THROUGH_SPEEDSCOPE),
    (r#"\A\s*\{[\s\S]*"(preprocessedProfileVersion|markerSchema|stackTable)"\s*:"#, "a Firefox Profiler file", "open it in the Firefox Profiler, or record the program with stalltop record"),
    (r"\A\s*<(\?xml|svg|!DOCTYPE|!doctype|html)\b", "a picture or a web page", "open the profile that it was drawn from"),
    (r"^(# callgrind format|events: \w[^;\n]*)\r?$", "in the callgrind format, which has no whole stacks", "read it with callgrind_annotate or KCachegrind, or record the program with stalltop record"),
    (r"^time_unit: \w+\r?$", "the output of Valgrind's massif", "read it with ms_print, or record the program with stalltop record --alloc"),
    (r"\A\s*heap profile: +\d[^\n]*@ *heap/", "Go's debug=1 text of a profile", "fetch it again without debug=1, which gives pprof"),
    (r"\A\s*([\w./-]+ profile: total \d+|--- (mutex|contention):)\r?$", "Go's debug=1 text of a profile", "fetch it again without debug=1, which gives pprof"),
    (r"^goroutine \d+ [^\n]*\[[^\n]*\]:\r?$", "a dump of Go's goroutines, as debug=2 gives", "fetch the profile without debug=2, which gives pprof"),
    (r"\A\s*(heap profile: +\d|--- (heapz|contentionz|threadz) )", "in pprof's legacy text format", "convert it with pprof -proto"),
    (r"\Aheap_v2/\d", "a jemalloc heap profile", "convert it with jeprof --collapsed"),
    (r"^(Showing nodes accounting for |-{11}\+-{20}|PeriodType: )", "a report that pprof printed", "open the profile that it was made from"),
    (r"^\s*\d+ bytes in \d+ allocations from stack", "the output of BCC's memleak", "record the program with stalltop record --alloc, and report on it with --mode unfreed"),
    (r"^CPU +ID +FUNCTION:NAME|^ +\S+`\S+\r?\n +\d+\r?$", "the output of DTrace", "convert it with FlameGraph's stackcollapse.pl"),
    (r"^# mode: full\r?$", "Austin's output with three figures for each stack", "run austin without --full"),
    (r"^# mode: memory\r?$", "Austin's output of changes in memory, which may be negative", "run austin without --memory"),
    (r"^# (Samples: [^\n]* of events? '|(Overhead|Children) +\w)", "the output of perf report", OPEN_PERF_DATA),
    (r"^ *Percent *\|\s*Source code & Disassembly", "the output of perf annotate", OPEN_PERF_DATA),
    (r"^ *Performance counter stats for ", "the output of perf stat, which has no stacks", RECORD),
    (r"^# tracer: \w+\r?$", "the output of ftrace", "record the events with perf record -g, and open its perf.data"),
    (r"^Full thread dump ", "a Java thread dump", "convert it with FlameGraph's stackcollapse-jstack.pl"),
    (r"^--- (Execution profile ---|\d+ \w+ \([\d.]+%\), \d+ samples?)", "async-profiler's text report", "run async-profiler with -o collapsed"),
    (r"\A(v8-version,\d|shared-library,)", "the log of node --prof", "read it with node --prof-process, or record the program with stalltop record"),
    (r"^(Flat profile:|Call graph:|\s+\d+ function calls[^\n]* in [\d.]+ seconds)\r?$", "a report that gprof, sample or cProfile printed", RECORD),
    (r"^#0 +[^\n]*\n(.*\n)?#1 +\S", "a backtrace from gdb", "convert it with FlameGraph's stackcollapse-gdb.pl"),
    (r"^# TYPE \w+ (counter|gauge|histogram|summary|untyped)\r?$", "a page of Prometheus metrics, which has no stacks", RECORD),
];

static PATTERNS: LazyLock<[Regex; TEXT.len()]> = LazyLock::new(|| {
    TEXT.map(|(pattern, ..)| Regex::new(&format!("(?m){pattern}")).expect("the pattern is a tested constant"))
});

pub fn refuse_binary(head: &[u8]) -> Result<()> {
    if head.get(257..).is_some_and(|rest| rest.starts_with(b"ustar\0") || rest.starts_with(b"ustar  \0")) {
        bail!("it is a tar archive; unpack it with tar -xf");
    }
    match BINARY.iter().find(|(start, ..)| head.starts_with(start)) {
        Some((_, what, remedy)) => bail!("it is {what}; {remedy}"),
        None => Ok(()),
    }
}

pub fn refuse_text(head: &str) -> Result<()> {
    let head = &head[..head.floor_char_boundary(SEARCHED_BYTES)];
    match PATTERNS.iter().zip(TEXT).find(|(pattern, _)| pattern.is_match(head)) {
        Some((_, (_, what, remedy))) => bail!("it is {what}; {remedy}"),
        None => Ok(()),
    }
}
