//! The profiler's own CPU time, memory and file.

use std::io::BufReader;
use std::process::Stdio;

use inferno::collapse::Collapse;
use inferno::collapse::perf::Folder;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::support::{Lab, Process, Terminal, is_running, median, tool, until};
use crate::{apart, busy_redis, perf, row, screen, sleep};

const ROUNDS: usize = 3;
const SECONDS: u64 = 30;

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
    let recorder = lab.spawn(
        lab.command(tool("samply")?, &format!("record -r 999 --save-only -o samply.json -p {}", target.id())),
    );
    sleep(1);
    is_running(recorder.id()).then(|| record(recorder))
}

pub fn cpu(lab: &Lab) {
    let target = apart(|| lab.spawn(lab.line("./mix 1000000000")));
    let round = |_| {
        let ours = record(lab.attach(&target, ""));
        let theirs = record(perf::start(lab, &format!("-p {}", target.id())).unwrap()) + fold(lab);
        let mut terminal = Terminal::open(lab, &format!("-p {}", target.id()));
        screen::watch(terminal.resize(160, 48), SECONDS);
        [
            ours,
            ours / theirs,
            terminal.process.cpu_time(),
            samply(lab, &target).map_or(f64::NAN, |theirs| ours / theirs),
        ]
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let [ours, ratio, live, samply] =
        [0, 1, 2, 3].map(|at| median(rounds.iter().map(|round| round[at]).collect()).unwrap());
    let percent = |seconds: f64| seconds / SECONDS as f64 * 100.0;
    let samply =
        if samply.is_nan() { "samply did not start".into() } else { format!("{samply:.2} of samply's") };
    let measured = format!("{:.2}% of a core; {ratio:.2} of perf's with folding; {samply}", percent(ours));
    row("CPU, recording one busy thread", measured, "1%; 0.2");
    row("the same with the screen at 160x48", format!("{:.2}% of a core", percent(live)), "2%");
}

/// Resident, with the rings.
fn megabytes(process: &Process) -> f64 {
    procfs::process::Process::new(process.id() as i32).unwrap().status().unwrap().vmhwm.unwrap() as f64
        * 1024.0
        / 1e6
}

pub fn memory(lab: &Lab) {
    let (redis, _load) = busy_redis(lab);
    let (recorder, id) = (lab.attach(&redis.process, ""), redis.process.id());
    let peer = perf::start(lab, &format!("-p {id}")).unwrap();
    let minute = lab.spawn(lab.stalltop(&format!("record -o minute.stall -d 60 -p {id}")));
    sleep(SECONDS);
    let (early, theirs) = (megabytes(&recorder), megabytes(&peer));
    sleep(60 - SECONDS);
    peer.signal(Signal::INT);
    let _ = (peer.finish(), minute.finish());
    let [ours, perfs] = ["minute.stall", "perf.data"].map(|file| lab.path(file).metadata().unwrap().len());
    sleep(10 * SECONDS - 60);
    let growth = (megabytes(&recorder) / early - 1.0) * 100.0;
    row(
        "peak memory on Redis, after 30 s and after 300 s",
        format!("{early:.1} MB, {:.2} of perf's; {growth:.0}% more", early / theirs),
        "40 MB; 10%",
    );
    let whole = lab.profile("minute.stall").number("/samples/whole_pct");
    row(
        "snapshot of one minute of Redis",
        format!("{} KB, 1/{} of perf.data; {whole:.1}% whole", ours / 1000, perfs / ours),
        "1/500",
    );
}
