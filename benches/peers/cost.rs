//! The profiler's own CPU time, memory and file.

use std::io::BufReader;
use std::process::Stdio;

use inferno::collapse::Collapse;
use inferno::collapse::perf::Folder;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::support::{Lab, Language, Process, Terminal, is_running, median};
use crate::{apart, busy_redis, perf, row, screen, sized, sleep};

/// A recording of this length includes its start and its end.
const SECONDS: u64 = 8;
const MINUTE: u64 = 60;
const ROUNDS: usize = 3;

/// The CPU time of the children that have been waited for. The difference of two is not rounded down, as one
/// process's own total is.
fn children_cpu() -> f64 {
    let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
    (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
}

/// All that it has used, once it has ended.
fn spent(process: Process) -> f64 {
    let before = children_cpu();
    process.finish();
    children_cpu() - before
}

fn record(recorder: Process) -> f64 {
    sleep(SECONDS);
    recorder.signal(Signal::INT);
    spent(recorder)
}

/// The CPU time of `perf script`, and of inferno on its text.
fn fold(lab: &Lab) -> f64 {
    let now = || clock_gettime(ClockId::ProcessCPUTime);
    let mut command = lab.line("perf script -i perf.data");
    let mut script = command.stderr(Stdio::null()).spawn().unwrap();
    let start = now();
    Folder::default().collapse(BufReader::new(script.stdout.take().unwrap()), std::io::sink()).unwrap();
    let own = now() - start;
    spent(Process::new(script)) + own.tv_sec as f64 + own.tv_nsec as f64 / 1e9
}

/// `None` if it is missing, or will not start.
fn samply(lab: &Lab, target: &Process) -> Option<f64> {
    let arguments = format!("record -r 999 --save-only -o samply.json -p {}", target.id());
    let recorder = Process::new(lab.command("samply", &arguments).spawn().ok()?);
    sleep(1);
    is_running(recorder.id()).then(|| record(recorder))
}

pub fn cpu(lab: &Lab) {
    let target = apart(|| lab.spawn(lab.line("./mix 1000000000")));
    let round = |_| {
        let ours = record(lab.attach(&target, "-F 999"));
        (ours, ours / (record(perf::start(lab, &format!("-p {}", target.id())).unwrap()) + fold(lab)))
    };
    let (times, ratios) = (0..ROUNDS).map(round).unzip();
    let [ours, ratio] = [times, ratios].map(|rounds| median(rounds).unwrap());
    let samply = samply(lab, &target)
        .map_or("samply did not start".into(), |theirs| format!("{:.2} of samply's", ours / theirs));
    let start =
        |_| spent(lab.spawn(lab.stalltop(&format!("record -o start.stall -d .1 -p {}", target.id()))));
    let starts: f64 = (0..10).map(start).sum();
    row("CPU to start, record 0.1 s and save", format!("{:.3} s", starts / 10.0), "0.08 s");
    let measured = format!("{ours:.2} s; {ratio:.2} of perf's with folding; {samply}");
    row("CPU to record one busy thread for 8 s at 999 Hz", measured, "0.15 of perf's");

    let mut terminal = Terminal::open(lab, &format!("-p {}", target.id()));
    screen::watch(terminal.resize(160, 48), 4);
    let percent = screen::cpu_percent(&mut terminal, sized(12, 60));
    row(
        "CPU with the screen at 160x48 on one busy thread, once settled",
        format!("{percent:.2}% of a core"),
        "2%",
    );
}

/// Its peak, with all of its rings, which the kernel may leave out of that.
fn megabytes(process: &Process) -> f64 {
    let process = procfs::process::Process::new(process.id() as i32).unwrap();
    let rings = process
        .smaps()
        .unwrap()
        .into_iter()
        .filter(|map| format!("{:?}", map.pathname).contains("perf_event"));
    let uncounted: u64 = rings.map(|map| map.address.1 - map.address.0 - map.extension.map["Rss"]).sum();
    (process.status().unwrap().vmhwm.unwrap() * 1024 + uncounted) as f64 / 1e6
}

pub fn memory(lab: &Lab) {
    let (redis, _load) = busy_redis(lab);
    let recorder = lab.attach(&redis.process, "");
    let peer = perf::start(lab, &format!("-p {}", redis.process.id())).unwrap();
    let minute =
        lab.spawn(lab.stalltop(&format!("record -o minute.stall -d {MINUTE} -p {}", redis.process.id())));
    sleep(MINUTE / 2);
    // The peak is reset here, since that of the start would hide growth.
    let start = megabytes(&recorder);
    std::fs::write(format!("/proc/{}/clear_refs", recorder.id()), "5").unwrap();
    sleep(MINUTE / 2);
    let (early, theirs) = (megabytes(&recorder), megabytes(&peer));
    peer.signal(Signal::INT);
    let _ = (peer.finish(), minute.finish());
    let [ours, perfs] = ["minute.stall", "perf.data"].map(|file| lab.path(file).metadata().unwrap().len());
    let peak = early.max(start);
    let measured = format!("{peak:.1} MB, {:.2} of perf's", peak / theirs);
    row("peak memory on Redis in a minute, with the rings", measured, "40 MB");
    if sized(false, true) {
        sleep(9 * MINUTE);
        row(
            "its growth in nine more",
            format!("{:.1}%", (megabytes(&recorder) / early - 1.0) * 100.0),
            "10%",
        );
    }
    let whole = lab.profile("minute.stall").number("/samples/whole_pct");
    row(
        "snapshot of one minute of Redis",
        format!("{} KB, 1/{} of perf.data; {whole:.1}% whole", ours / 1000, perfs / ours),
        "1/500",
    );
}

/// The JVM's own code has inlined frames only if its debug data is installed, as by Debian's openjdk-17-dbg.
pub fn jvm_memory(lab: &Lab) {
    let Some(shop) = Language::Java.usual() else { return };
    let target = apart(|| shop.start(lab, "library"));
    let recorder = lab.attach(&target, "");
    sleep(sized(20, 60));
    let peak = megabytes(&recorder);
    let profile = lab.interrupt(recorder);
    let has_debug_data = profile.report["functions"]
        .as_array()
        .unwrap()
        .iter()
        .any(|function| function["module"] == "libjvm.so" && !function["line"].is_null());
    let debug_data = if has_debug_data { "with" } else { "without" };
    row(&format!("peak memory on a JVM {debug_data} its debug data"), format!("{peak:.0} MB"), "200 MB");
}
