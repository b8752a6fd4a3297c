//! How soon the screen answers, and what it sends.

use std::time::{Duration, Instant};

use crate::support::{Lab, Terminal, median};
use crate::{apart, busy_redis, row, sized, sleep, unpinned};

const ROUNDS: usize = 5;
const KEYS: &str = "2jj\r\x7f3j4569?\x7f1";

/// Reads it for so long, and returns the bytes that came in each second.
pub fn watch(terminal: &mut Terminal, seconds: u64) -> f64 {
    terminal.screen();
    let (seen, start) = (terminal.raw.len(), Instant::now());
    while start.elapsed().as_secs() < seconds {
        std::thread::sleep(Duration::from_millis(20));
        terminal.screen();
    }
    (terminal.raw.len() - seen) as f64 / seconds as f64
}

/// The percentage of a core that it takes in the next `seconds`.
pub fn cpu_percent(terminal: &mut Terminal, seconds: u64) -> f64 {
    let before = terminal.process.cpu_time();
    watch(terminal, seconds);
    (terminal.process.cpu_time() - before) / seconds as f64 * 100.0
}

/// The seconds from starting stalltop until it shows `words`.
fn open(lab: &Lab, arguments: &str, words: &[&str]) -> (Terminal, f64) {
    let start = Instant::now();
    let mut terminal = Terminal::open(lab, arguments);
    terminal.shows(words);
    (terminal, start.elapsed().as_secs_f64())
}

pub fn pace(lab: &Lab) {
    let (redis, _load) = busy_redis(lab);
    let first = || open(lab, &format!("-p {}", redis.process.id()), &["all  total 100%", "! 0.0% named"]);
    row(
        "start to first flame, on Redis",
        format!("{:.2} s", median((0..ROUNDS).map(|_| first().1).collect()).unwrap()),
        "0.3 s",
    );

    let mut terminal = first().0;
    watch(terminal.resize(160, 48), sized(4, 10));
    let live = watch(&mut terminal, sized(6, 20));
    let mut keys = vec![Vec::new(); KEYS.len()];
    let save = |_| {
        KEYS.chars().zip(&mut keys).for_each(|(key, times)| times.push(terminal.answer(key)));
        let start = Instant::now();
        terminal.press("s").shows(&["saved"]);
        start.elapsed().as_secs_f64()
    };
    let save = median((0..ROUNDS).map(save).collect()).unwrap();
    terminal.press(" ").shows(&["paused"]);
    let paused = watch(&mut terminal, 3);
    // Nobody reads it now, so its buffer fills up.
    terminal.press(&format!(" {}", "\x0c".repeat(30)));
    sleep(5);
    watch(&mut terminal, 1);
    terminal.press("s").shows(&["saved"]);
    let lost = lab
        .snapshots()
        .iter()
        .filter(|file| file.starts_with("redis"))
        .map(|file| lab.profile(file).number("/samples/lost"))
        .sum::<f64>();
    row("`s` to a saved file", format!("{save:.2} s"), "0.1 s");
    let keys = Vec::from_iter(keys.into_iter().map(|times| median(times).unwrap()));
    let (slowest, key) = keys.iter().copied().zip(KEYS.chars()).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    row(
        "key to redraw: the median key; the slowest",
        format!("{:.1} ms; {slowest:.1} ms, for {key:?}", median(keys).unwrap()),
        "16 ms",
    );
    row("bytes to the terminal: live; paused", format!("{:.1} KB/s; {paused:.0}", live / 1e3), "20 KB/s; 0");
    row("samples lost to saving, and to a terminal that does not read for 5 s", format!("{lost}"), "0");

    lab.build_with_huge_debug_data();
    let [named, inlined] = ["▏work", "▏middle"].map(|frame| open(lab, "-- ./inlined 60", &[frame]).1);
    row("200 MB of debug data: first names; inlined frames", format!("{named:.2} s; {inlined:.2} s"), "1 s");
}

/// The demo's server and its load have both CPUs.
pub fn demo(lab: &Lab) {
    let command = lab.stalltop("demo");
    let mut terminal = unpinned(|| Terminal::xterm(lab, command));
    watch(terminal.resize(160, 48), 25);
    let screen = terminal.shows(&["own CPU"]);
    let shown = screen.split("own CPU").nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();
    row("`own CPU` in the demo's header at 160x48, after 25 s", shown.into(), "2.5%");
}

pub fn crowd(lab: &Lab) {
    let target = apart(|| lab.start("crowd 5000"));
    let (mut terminal, first) =
        open(lab, &format!("-p {}", target.id()), &["Threads: 5002", "all  total 100%"]);
    watch(terminal.resize(160, 48), sized(4, 10));
    let percent = cpu_percent(&mut terminal, sized(12, 30));
    row(
        "5,000 threads that wake every 10 s: first screen; CPU",
        format!("{first:.2} s; {percent:.1}% of a core"),
        "1 s; 5%",
    );
}
