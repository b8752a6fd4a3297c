//! Recordings written by hand, for the tests of every layer.

use super::*;

pub struct Fixture {
    pub recorder: Recorder,
    /// Goes into the interval that the next tick seals.
    pub open: Interval,
}

impl Fixture {
    /// An empty recording of `shop`, made as root on a machine without counters.
    pub fn new() -> Self {
        let no_pmu = Gap::new("this machine has no hardware counters");
        let gaps = [(Ability::Counters, no_pmu.clone()), (Ability::StallCounters, no_pmu)].into();
        let access = Access { sampler: Sampler::CpuClock, frequency: 999, gaps };
        Self::with(Recorder::new(Meta {
            name: "shop".into(),
            pids: vec![Pid(100)],
            access,
            ..Meta::default()
        }))
    }

    pub fn with(mut recorder: Recorder) -> Self {
        let series =
            Series { name: "cpu-clock".into(), unit: Unit::Nanoseconds, provenance: Provenance::Measured };
        recorder.series_mut().push(series);
        Self { recorder, open: Interval::default() }
    }

    /// One thread that spends the given milliseconds in each stack.
    pub fn of(stacks: &[(&str, u32)]) -> Recording {
        let mut run = Self::new();
        let main = run.thread(100, 100, "shop");
        for &(stack, millis) in stacks {
            run.spend(main, stack, millis);
        }
        run.tick().finish()
    }

    /// Twenty seconds of a small server under load.
    pub fn server() -> Recording {
        let mut run = Self::new();
        run.thread(100, 100, "shop");
        let workers = [run.thread(100, 101, "worker-1"), run.thread(100, 102, "worker-2")];
        let flusher = run.thread(200, 200, "flusher");
        for round in 0..40 {
            for (worker, scale) in workers.into_iter().zip([2, 1]) {
                run.spend(worker, "run;handle;Index::lookup", 100 * scale);
                run.spend(worker, "run;handle;to_json;libc`memcpy", 50 * scale);
                run.spend(worker, "run;libc`writev;kernel`tcp_sendmsg", 30 * scale);
                let activity = run.recorder.activity(worker);
                activity.usage[Stat::Queued] = 20_000_000;
                activity.usage[Stat::Switches] = 150;
                activity.runqueue.record_many(Nanos(40_000 + round * 9_000), 10);
                activity.blocked.record_many(Nanos(300_000 + round * 50_000), 140);
            }
            run.spend(flusher, "flush;libc`write;kernel`vfs_write", 20 + round as u32);
            let latency = &mut run.open.requests.get_or_insert_default().latency;
            latency.record_many(Nanos(500_000 + round * 20_000), 980);
            latency.record_many(Nanos(8_000_000 + round * 100_000), 20);
            run.open.cost = Nanos::millis(3);
            run.tick();
        }
        run.finish()
    }

    pub fn thread(&mut self, pid: i32, tid: i32, name: &str) -> TaskId {
        let key = TaskKey { tid: Tid(tid), start: self.recorder.recording().duration() };
        self.recorder.add_task(Task { key, pid: Pid(pid), name: name.into(), end: None, last_cpu: Some(0) })
    }

    /// `stack` is root first, as in ``main;libc`write``; the module defaults to `shop`.
    pub fn spend(&mut self, task: TaskId, stack: &str, millis: u32) -> &mut Self {
        let mut id = None;
        for part in stack.split(';') {
            let (module, name) = part.split_once('`').unwrap_or(("shop", part));
            let origin = match module {
                "shop" => Origin::Application,
                "kernel" => Origin::Kernel,
                _ => Origin::Library,
            };
            let function = self.recorder.function(Function {
                name: name.into(),
                module: module.into(),
                origin,
                unnamed: None,
            });
            let (frame, _) = self.recorder.frame(Location::Named(function));
            id = Some(self.recorder.stack(id, frame));
        }
        let weight = Nanos::millis(millis.into()).0;
        let entry = Entry { task, stack: id.unwrap(), labels: Labels::NONE, count: millis, weight };
        self.recorder.log(Nanos::ZERO, SeriesId::PRIMARY, entry);
        let usage = &mut self.recorder.activity(task).usage;
        usage[Stat::Cpu] += weight;
        usage[if stack.contains("kernel`") { Stat::System } else { Stat::User }] += weight;
        self
    }

    /// Seals half a second.
    pub fn tick(&mut self) -> &mut Self {
        self.open.end = self.recorder.recording().duration() + Nanos::millis(500);
        self.recorder.seal(std::mem::take(&mut self.open), 1.0);
        self
    }

    pub fn finish(&self) -> Recording {
        self.recorder.recording().clone()
    }
}
