//! What the target loses: its CPU time for a piece of work, under each profiler.
//!
//! A VM's speed drifts by a tenth within a second, which is less than it takes a profiler to start and settle. So
//! three twins of the target take short turns on one CPU: one alone, one under stalltop, and one under perf.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::{Lab, Process, Server, median, tool};
use crate::{apart, perf, row, sized};

const PLAIN: &str = "perf record";
const WITH_STACKS: &str = "perf record --call-graph dwarf";
const TURN: Duration = Duration::from_millis(20);
/// stalltop's rate has settled after this long, however little the twin runs.
const SETTLING_TIME: Duration = Duration::from_secs(16);
/// The turns of each twin in one round.
const TURNS: usize = 30;

struct Twin {
    target: Process,
    /// It is stopped between turns. Without one, the target works for each line of input.
    load: Option<Process>,
}

impl Twin {
    fn loaded(lab: &Lab, server: Server, mut load: Command) -> Self {
        load.stdout(Stdio::null());
        let load = lab.spawn(load);
        load.signal(Signal::STOP);
        Self { target: server.process, load: Some(load) }
    }

    fn take_turn(&mut self) {
        if let Some(load) = &self.load {
            load.signal(Signal::CONT);
            std::thread::sleep(TURN);
            load.signal(Signal::STOP);
        } else {
            let done = self.target.output();
            self.target.go();
            self.target.await_output(&format!("{done}ready\n"));
        }
    }

    /// Its CPU time so far, and its work as the bytes of its answers. Its children count too.
    fn totals(&self) -> [f64; 2] {
        perf::family(&self.target).split(',').fold([0.0; 2], |[time, work], pid| {
            let process = procfs::process::Process::new(pid.parse().unwrap()).unwrap();
            let (schedstat, io) = (process.schedstat().unwrap(), process.io().unwrap());
            [time + schedstat.sum_exec_runtime as f64, work + io.wchar as f64]
        })
    }
}

impl Drop for Twin {
    /// A stopped process would not end.
    fn drop(&mut self) {
        self.load.iter().for_each(|load| load.signal(Signal::CONT));
    }
}

/// Each follows each other equally often: in a fixed order, two twins under the same perf differ by half a percent.
fn take_turns(twins: &mut [Twin; 3], turns: usize) {
    [0, 1, 2, 0, 2, 1].into_iter().cycle().take(turns * 3).for_each(|at| twins[at].take_turn());
}

/// For each round, the CPU time for a piece of work of each twin: the first alone, the second under stalltop, the
/// third under perf. Also returns the rate that stalltop has settled at.
fn costs(lab: &Lab, twins: &mut [Twin; 3], peer: &str, rounds: usize) -> (Vec<[f64; 3]>, f64) {
    let peer = lab
        .spawn(lab.line(&format!("{peer} -N -q -F 999 -o peer.data -p {}", perf::family(&twins[2].target))));
    let recorder = lab.attach(&twins[1].target, "");
    let start = Instant::now();
    while start.elapsed() < SETTLING_TIME {
        take_turns(twins, 2);
    }
    let round = |_| {
        let before = twins.each_ref().map(Twin::totals);
        take_turns(twins, TURNS);
        let after = twins.each_ref().map(Twin::totals);
        std::array::from_fn(|at| (after[at][0] - before[at][0]) / (after[at][1] - before[at][1]))
    };
    let costs = (0..rounds).map(round).collect();
    peer.signal(Signal::INT);
    peer.finish();
    assert!(lab.path("peer.data").metadata().unwrap().len() > 0);
    (costs, lab.interrupt(recorder).number("/access/frequency_hz"))
}

fn compare(lab: &Lab, name: &str, peer: &str, start: impl Fn() -> Twin) {
    let mut twins = [start(), start(), start()];
    // No two twins are equally fast. That cancels out in a round, since each has each part in it.
    let mut products = vec![[1.0; 2]; sized(5, 25)];
    let mut rates = Vec::new();
    for _ in 0..twins.len() {
        let (costs, rate) = costs(lab, &mut twins, peer, products.len());
        for (product, [alone, ours, theirs]) in products.iter_mut().zip(costs) {
            *product = [product[0] * ours / alone, product[1] * theirs / alone];
        }
        rates.push(rate);
        twins.rotate_left(1);
    }
    let rounds = Vec::from_iter(products.into_iter().map(|product| {
        let [ours, theirs] = product.map(|product: f64| (product.cbrt() - 1.0) * 100.0);
        [ours, theirs, ours - theirs]
    }));
    let rate = median(rates).unwrap();
    let [ours, theirs, more] = [0, 1, 2].map(|at| {
        let percents = || rounds.iter().map(move |round| round[at]);
        let middle = median(percents().collect()).unwrap();
        // The standard error of a median, from the median deviation.
        let deviation = median(percents().map(|percent| (percent - middle).abs()).collect()).unwrap();
        format!("{middle:.1}% ± {:.1}", 1.86 * deviation / (rounds.len() as f64).sqrt())
    });
    row(
        &format!("slowdown of {name}, once settled"),
        format!("{ours} at {rate} Hz; under `{peer}` {theirs}; the difference {more}"),
        "2%, and perf's",
    );
}

pub fn compute(lab: &Lab) {
    compare(lab, "a compute loop", PLAIN, || Twin {
        target: apart(|| lab.start("steps -12000000")),
        load: None,
    });
}

pub fn redis(lab: &Lab) {
    let loads = [("Redis", "-c 50"), ("Redis with pipelines of 16", "-c 20 -P 16")];
    for (name, options) in loads.into_iter().take(sized(1, 2)) {
        compare(lab, name, PLAIN, || {
            let redis = apart(|| Server::redis(lab)).unwrap();
            let load =
                format!("redis-benchmark -h 127.0.0.1 -p {} -q -n 1000000000 -t set {options}", redis.port);
            Twin::loaded(lab, redis, lab.line(&load))
        });
    }
}

pub fn nginx(lab: &Lab) {
    let start = || {
        let nginx = apart(|| Server::nginx(lab)).unwrap();
        let load = format!("-t 1 -c 64 -d 600 --timeout 60 http://127.0.0.1:{}/", nginx.port);
        Twin::loaded(lab, nginx, lab.command(tool("wrk").unwrap(), &load))
    };
    for peer in [PLAIN, WITH_STACKS].into_iter().take(sized(1, 2)) {
        compare(lab, "nginx", peer, start);
    }
}
