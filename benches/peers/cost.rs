//! The profiler's own CPU time, memory and file.

use std::io::BufReader;
use std::process::Stdio;

use inferno::collapse::Collapse;
use inferno::collapse::perf::Folder;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::support::{Lab, Process, Terminal, is_running, median, until};
use crate::{apart, busy_redis, perf, row, screen, sleep};

/// With the start and the end, which take a fifth of a second of CPU time.
const SECONDS: u64 = 60;
const ROUNDS: usize = 3;

/// All that it has used, once it has ended.
fn spent(process: &Process) -> f64 {
    until(|| (!is_running(process.id())).then_some(()).ok_or("its end".into()));
    process.cpu_time()
}

fn record(recorder: Process) -> f64 {
    sleep(SECONDS);
    recorder.signal(Signal::INT);
    spent(&recorder)
}

/// The CPU time of `perf script`, and of inferno on its text.
fn fold(lab: &Lab) -> f64 {
    let now = || clock_gettime(ClockId::ProcessCPUTime);
    let mut command = lab.line("perf script -i perf.data");
    let mut script = command.stderr(Stdio::null()).spawn().unwrap();
    let start = now();
    Folder::default().collapse(BufReader::new(script.stdout.take().unwrap()), std::io::sink()).unwrap();
    let own = now() - start;
    spent(&Process::new(script)) + own.tv_sec as f64 + own.tv_nsec as f64 / 1e9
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
        let ours = record(lab.attach(&target, ""));
        (ours, ours / (record(perf::start(lab, &format!("-p {}", target.id())).unwrap()) + fold(lab)))
    };
    let (times, ratios) = (0..ROUNDS).map(round).unzip();
    let [ours, ratio] = [times, ratios].map(|rounds| median(rounds).unwrap());
    let samply = samply(lab, &target)
        .map_or("samply did not start".into(), |theirs| format!("{:.2} of samply's", ours / theirs));
    let mut terminal = Terminal::open(lab, &format!("-p {}", target.id()));
    screen::watch(terminal.resize(160, 48), SECONDS);
    let live = terminal.process.cpu_time();
    let percent = |seconds: f64| seconds / SECONDS as f64 * 100.0;
    let measured = format!("{:.2}% of a core; {ratio:.2} of perf's with folding; {samply}", percent(ours));
    row("CPU, recording one busy thread", measured, "1%; 0.2");
    row("the same with the screen at 160x48", format!("{:.2}% of a core", percent(live)), "2%");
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
        lab.spawn(lab.stalltop(&format!("record -o minute.stall -d {SECONDS} -p {}", redis.process.id())));
    sleep(SECONDS / 2);
    // The peak is reset here, since that of the start would hide growth.
    let start = megabytes(&recorder);
    std::fs::write(format!("/proc/{}/clear_refs", recorder.id()), "5").unwrap();
    sleep(SECONDS / 2);
    let (early, theirs) = (megabytes(&recorder), megabytes(&peer));
    peer.signal(Signal::INT);
    let _ = (peer.finish(), minute.finish());
    let [ours, perfs] = ["minute.stall", "perf.data"].map(|file| lab.path(file).metadata().unwrap().len());
    sleep(9 * SECONDS);
    let growth = (megabytes(&recorder) / early - 1.0) * 100.0;
    row(
        "peak memory on Redis, with the rings: after a minute; after ten",
        format!("{:.1} MB, {:.2} of perf's; {growth:.1}% more", early.max(start), early.max(start) / theirs),
        "40 MB; 10%",
    );
    let whole = lab.profile("minute.stall").number("/samples/whole_pct");
    row(
        "snapshot of one minute of Redis",
        format!("{} KB, 1/{} of perf.data; {whole:.1}% whole", ours / 1000, perfs / ours),
        "1/500",
    );
}
