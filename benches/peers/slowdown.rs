//! What the target loses: its CPU time for a fixed amount of work, under each profiler.

use rustix::process::Signal;

use crate::support::{Lab, Process, Server, median, tool};
use crate::{apart, perf, row};

const ROUNDS: usize = 41;

/// Of a process and its children, in nanoseconds.
fn cpu_time(target: &Process) -> f64 {
    let of = |pid: &str| {
        procfs::process::Process::new(pid.parse().unwrap()).unwrap().schedstat().unwrap().sum_exec_runtime
            as f64
    };
    perf::family(target).split(',').map(of).sum()
}

/// `work` has `target` do its piece.
fn compare(lab: &Lab, name: &str, target: &mut Process, work: &dyn Fn(&mut Process)) {
    let mut ratios = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        let mut times = [0.0; 3];
        for at in (0..3).map(|at| (at + round) % 3) {
            let profiler = match at {
                0 => None,
                1 => Some(lab.attach(target, "")),
                _ => Some(lab.spawn(
                    lab.line(&format!("perf record -N -q -F 999 -o plain.data -p {}", perf::family(target))),
                )),
            };
            // Once unmeasured, so that each has settled.
            work(target);
            let before = cpu_time(target);
            work(target);
            times[at] = cpu_time(target) - before;
            profiler.into_iter().for_each(|profiler| {
                profiler.signal(Signal::INT);
                profiler.finish();
            });
        }
        (0..2).for_each(|at| ratios[at].push((times[at + 1] / times[0] - 1.0) * 100.0));
    }
    let [ours, theirs] = ratios.map(|ratios| {
        let middle = median(ratios.clone()).unwrap();
        // The standard error of a median, from the median deviation.
        let error = 1.86 * median(ratios.iter().map(|ratio| (ratio - middle).abs()).collect()).unwrap()
            / (ROUNDS as f64).sqrt();
        format!("{middle:.1}% ± {error:.1}")
    });
    row(
        &format!("slowdown of {name}"),
        format!("{ours}; under plain `perf record` {theirs}"),
        "2%, or perf's",
    );
}

pub fn all(lab: &Lab) {
    let mut steps = apart(|| lab.start("steps -500000000"));
    compare(lab, "a compute loop", &mut steps, &|steps| {
        let done = steps.output();
        steps.go();
        steps.await_output(&format!("{done}ready\n"));
    });
    let run = |command: String| {
        move |_: &mut Process| assert!(lab.spawn(lab.line(&command)).finish().status.success())
    };
    let mut redis = apart(|| Server::redis(lab)).unwrap();
    let load = format!("redis-benchmark -h 127.0.0.1 -p {} -q -c 20 -P 16 -n 250000 -t set,get", redis.port);
    compare(lab, "Redis", &mut redis.process, &run(load));
    let mut nginx = apart(|| Server::nginx(lab)).unwrap();
    let load =
        format!("{} --h1 -c 20 -n 50000 http://127.0.0.1:{}/", tool("h2load").unwrap().display(), nginx.port);
    compare(lab, "nginx", &mut nginx.process, &run(load));
}
