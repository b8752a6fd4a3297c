//! Synthetic recordings for the tests of every layer.

use super::*;

pub struct Fixture {
    pub recorder: Recorder,
    /// The interval that the next tick seals.
    pub open: Interval,
    /// The code pattern of the blocks that are added from here on.
    pub pattern: CodePattern,
    /// The flags and labels of the stalled samples in the blocks that are added from here on.
    pub access: (Flags, LabelSetId),
}

impl Fixture {
    /// An empty recording of `shop`, made as root on a machine without counters.
    pub fn new() -> Self {
        let no_pmu = Limitation::new("this machine has no hardware counters");
        let gaps = [(Ability::Counters, no_pmu.clone()), (Ability::StallCounters, no_pmu)].into();
        let access = Access { sampler: Sampler::CpuClock, frequency: 999, gaps, ..Access::default() };
        Self::with(Recorder::new(Meta {
            name: "shop".into(),
            pids: vec![Pid(100)],
            access,
            machine: Machine {
                caches: Some(Caches { core: Some(1 << 20), last: Some(32 << 20) }),
                ..Machine::default()
            },
            ..Meta::default()
        }))
    }

    pub fn with(mut recorder: Recorder) -> Self {
        recorder.series(Series::new("cpu-clock", Unit::Nanoseconds, Basis::Samples));
        Self {
            recorder,
            open: Interval::default(),
            pattern: CodePattern::Plain,
            access: (Flags::UNCACHED, LabelSetId::NONE),
        }
    }

    /// A recording of one thread that spends the given milliseconds in each stack.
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
                activity.timing(Span::Runqueue).histogram.record_many(Nanos(40_000 + round * 9_000), 10);
                activity.timing(Span::Blocked).histogram.record_many(Nanos(300_000 + round * 50_000), 140);
            }
            run.spend(flusher, "flush;libc`write;kernel`vfs_write", 20 + round as u32);
            let latency = &mut run.load(1000).latency;
            latency.record_many(Nanos(500_000 + round * 20_000), 980);
            latency.record_many(Nanos(8_000_000 + round * 100_000), 20);
            run.open.cost = Nanos::millis(3);
            run.tick();
        }
        run.finish()
    }

    /// Adds half a second of a closed-loop load that sent `sent` requests. The caller records their latency.
    pub fn load(&mut self, sent: u64) -> &mut Requests {
        self.open.requests.insert(Requests {
            statuses: [("200".into(), sent)].into(),
            sent,
            length: Nanos::millis(500),
            flight: Nanos::millis(4000),
            running: Nanos::millis(50),
            open: 8,
            connections: 8,
            ..Requests::default()
        })
    }

    /// A second of a server that is behind its set rate, calls a backend and prints a figure.
    pub fn paced() -> Recording {
        let mut run = Self::new();
        run.recorder.meta_mut().settings.insert("rate".into(), "200".into());
        let worker = run.thread(100, 101, "worker-1");
        for round in 1..=2 {
            let requests = run.spend(worker, "run;handle", 25).load(50);
            requests.rate = Some(200.0);
            requests.due = 100;
            requests.bytes = 550;
            requests.latency.record_many(Nanos::millis(250 * round), 50);
            requests.service.record_many(Nanos::millis(80), 50);
            requests.backends.insert((Pid(100), "127.0.0.1:5432".into()));
            run.recorder.activity(worker).usage[Stat::Switches] = 100;
            let value = 600.0 * round as f64;
            run.open.readings = vec![ReportedMetric {
                name: "orders".into(),
                better: Better::Higher,
                unit: "/s".into(),
                value,
            }];
            run.tick();
        }
        run.finish()
    }

    pub fn thread(&mut self, pid: i32, tid: i32, name: &str) -> TaskId {
        let key = TaskKey { tid: Tid(tid), start: self.recorder.recording().duration() };
        self.recorder.add_task(Task { key, pid: Pid(pid), name: name.into(), end: None, last_cpu: Some(0) })
    }

    /// Adds CPU time in `stack`, which is written root first, as in ``main;libc`write``. The module defaults to
    /// `shop`.
    pub fn spend(&mut self, task: TaskId, stack: &str, millis: u32) -> &mut Self {
        let id = self.stack(stack);
        self.charge(task, id, millis, stack.contains("kernel`"))
    }

    /// Adds time off the CPU. `labels` name the lock, if there is one.
    pub fn wait(
        &mut self,
        task: TaskId,
        stack: &str,
        reason: WaitReason,
        labels: LabelSetId,
        millis: u32,
    ) -> &mut Self {
        let series = self.recorder.series(Series::new(Series::OFF_CPU, Unit::Nanoseconds, Basis::Waits));
        self.recorder.series(Series::new(Series::WALL, Unit::Nanoseconds, Basis::Wall));
        let caller = self.stack(stack);
        let (frame, _) = self.recorder.frame(Location::Marker(Marker::Wait(reason)));
        let stack = self.recorder.stack(Some(caller), frame);
        let weight = Nanos::millis(millis.into()).0;
        self.recorder.log(
            Nanos::ZERO,
            series,
            Entry { task, stack, flags: Flags::NONE, labels, count: 1, weight },
        );
        self
    }

    /// Adds `count` timed calls of `function`, each of which spends `millis` in `stack`.
    pub fn call(&mut self, task: TaskId, function: &str, stack: &str, millis: u32, count: u32) -> &mut Self {
        let series = self.recorder.series(Series::new(function, Unit::Nanoseconds, Basis::Calls));
        let each = Nanos::millis(millis.into());
        let id = self.stack(stack);
        let half = Nanos::millis(500);
        let labels = self.recorder.label_set(LabelSet::of_latency(LatencyBucket::of(each)));
        let weight = each.0 * u64::from(count);
        self.recorder.log(
            Nanos::ZERO,
            series,
            Entry { task, stack: id, flags: Flags::NONE, labels, count, weight },
        );
        self.recorder
            .activity(task)
            .timing(Span::Call(function.into()))
            .histogram
            .record_many(each, count.into());
        let coverage = Coverage { wanted: half, traced: half, ..Coverage::default() };
        self.open.coverage.insert(Tracer::Calls(function.into()), coverage);
        self.spend(task, stack, millis * count)
    }

    /// Ten seconds of two workers that share a lock, and a third that is idle. One call of `handle` in the sixth
    /// second is slow.
    pub fn waiting() -> Recording {
        let mut run = Self::new();
        let [first, second, idle] = [1, 2, 3].map(|n| run.thread(100, 100 + n, &format!("worker-{n}")));
        let [hot, queue] = [(0x4040, Some("accounts".into())), (0x7f00_1000, None)].map(|(address, name)| {
            let lock = run.recorder.add_lock(Lock { pid: Pid(100), address, name, kind: LockKind::Futex });
            run.recorder.label_set(LabelSet::of_lock(lock))
        });
        for round in 0..20 {
            run.call(first, "handle", "run;handle;parse", 1, 100);
            if round == 11 {
                run.call(first, "handle", "run;handle;reload", 300, 1);
            }
            run.wait(
                first,
                "run;libc`epoll_wait",
                WaitReason::Poll,
                LabelSetId::NONE,
                if round == 11 { 100 } else { 400 },
            );
            run.spend(second, "run;transfer", 100).wait(
                second,
                "run;transfer;libc`pthread_mutex_lock",
                WaitReason::Lock,
                hot,
                400,
            );
            run.wait(idle, "run;libc`pthread_cond_wait", WaitReason::Lock, queue, 500).tick();
        }
        run.finish()
    }

    /// Adds CPU time in a new basic block of one-byte instructions. `block` has the role and the milliseconds of
    /// each.
    pub fn spend_in_block(&mut self, task: TaskId, stack: &str, block: &[(Role, u32)]) -> &mut Self {
        let named = self.stack(stack);
        let recording = self.recorder.recording();
        let caller = recording.stacks[named].caller;
        let function = recording.functions[recording.chain(named)[0]].clone();
        let routine = 0x1000 * recording.frames.len() as u64;
        let module = Module {
            name: "shop".into(),
            path: Text::default(),
            build_id: None,
            origin: Origin::Application,
        };
        let module = self.recorder.add_module(module);
        let count = |role| block.iter().filter(|instruction| instruction.0 == role).count() as u16;
        let ordinary = count(Role::Ordinary);
        let loads = count(Role::After(Cause::Memory));
        for (culprit, &(role, millis)) in (0..).zip(block).filter(|instruction| instruction.1.1 > 0) {
            let location = Location::Native { module, address: routine + u64::from(culprit) + 1 };
            let (frame, _) = self.recorder.frame(location);
            self.recorder.name(
                location,
                [(function.clone(), Some(SourceLine { file: "/src/shop.rs".into(), line: 10 + culprit }))],
            );
            self.recorder.set_site(
                frame,
                Some(Site {
                    routine,
                    block: 0,
                    culprit,
                    ordinary,
                    loads,
                    role,
                    pattern: self.pattern,
                    target: None,
                }),
            );
            let stack = self.recorder.stack(caller, frame);
            self.charge(task, stack, millis, false);
            if let (Role::After(_) | Role::Within(_), Some((_, entry))) =
                (role, self.recorder.open_samples().last())
            {
                let (flags, labels) = self.access;
                entry.flags = flags;
                entry.labels = labels;
            }
        }
        // `lodsb` for a load, and otherwise `nop`.
        let code = block
            .iter()
            .map(|instruction| if instruction.0 == Role::After(Cause::Memory) { 0xac } else { 0x90 });
        self.recorder
            .listings_mut()
            .routines
            .insert(Location::Native { module, address: routine }, code.collect());
        self
    }

    /// Makes the samples of later blocks stall on the object `name`, of which `touched` bytes are accessed.
    pub fn stall_on(
        &mut self,
        name: &str,
        kind: DataKind,
        touched: u64,
        word: Option<SharedWord>,
    ) -> &mut Self {
        let object = DataObject { name: name.into(), kind, program: "shop".into() };
        let data = self.recorder.add_data(AccessedData { object, word });
        self.open.touched.insert(data, touched);
        self.access = (Flags::UNCACHED, self.recorder.label_set(LabelSet::of_data(data)));
        self
    }

    /// Adds a stall on the word at `offset` of the global variable `counters`, which begins a cache line.
    pub fn share(&mut self, task: TaskId, offset: u64, is_write: bool, millis: u32) -> &mut Self {
        let word =
            SharedWord { pid: Pid(100), address: 0x4000 + offset, bytes: 8, is_write, offset: Some(offset) };
        self.stall_on("counters", DataKind::Variable, 64, Some(word));
        self.spend_in_block(task, "run;bump", &[(Role::After(Cause::Memory), millis)])
    }

    /// Adds a load in line 10, a branch in line 11, and the first instruction of each of the branch's two targets.
    /// `load` and `targets` are the milliseconds sampled at each.
    pub fn spend_around_branch(
        &mut self,
        task: TaskId,
        stack: &str,
        load: u32,
        targets: [u32; 2],
    ) -> &mut Self {
        let first = self.recorder.recording().frames.len();
        let block = [
            (Role::After(Cause::Memory), load),
            (Role::Unclear, 1),
            (Role::Unclear, targets[0]),
            (Role::Unclear, targets[1]),
        ];
        self.spend_in_block(task, stack, &block);
        for (frame, site) in Vec::from_iter(
            self.recorder.recording().frames.iter().skip(first).map(|(id, frame)| (id, frame.site)),
        ) {
            if let Some(site) = site.filter(|site| site.culprit >= 2) {
                let target =
                    BranchTarget { branch: Some(Branch { offset: 1, block: 0 }), offset: site.culprit };
                self.recorder
                    .set_site(frame, Some(Site { block: site.culprit, target: Some(target), ..site }));
            }
        }
        self
    }

    /// Half a second of a look-up in a large heap, of two threads that share a line, and of a random branch.
    pub fn stalled_on_data() -> Recording {
        let mut run = Self::new();
        let [first, second] = [1, 2].map(|n| run.thread(100, 100 + n, &format!("worker-{n}")));
        run.stall_on("heap", DataKind::Heap, 240 << 20, None);
        run.spend_in_block(first, "run;Index::lookup", &[(Role::After(Cause::Memory), 400)]);
        run.share(first, 0, true, 100).share(second, 8, true, 150);
        run.access = (Flags::CACHED, LabelSetId::NONE);
        run.spend_around_branch(second, "run;filter", 49, [50, 50]);
        run.spend_in_block(second, "run;checksum", &[(Role::After(Cause::Memory), 200)]);
        run.tick().finish()
    }

    /// `score` runs on its lines 2 and 3, the latter in two tiers. It also waits for each of a runtime's own reasons.
    pub fn interpreted() -> Recording {
        let mut run = Self::new();
        let task = run.thread(100, 101, "worker-1");
        let [score, eval] = ["script`score", "python`eval"].map(|name| {
            let stack = run.stack(name);
            run.recorder.recording().stacks[stack].frame
        });
        let recording = run.recorder.recording();
        let score = recording.functions[recording.frames[score].functions[0]].clone();
        let lines = [(2, Tier::Interpreted, 40), (3, Tier::Interpreted, 30), (3, Tier::Baseline, 30)];
        for (id, (line, tier, millis)) in (0..).zip(lines) {
            let (frame, _) = run.recorder.frame(Location::Managed(id));
            let line = SourceLine { file: "/src/shop.rb".into(), line };
            run.recorder.name(Location::Managed(id), [(score.clone(), Some(line))]);
            run.recorder.set_tier(frame, Some(tier));
            let missing = run.recorder.marker_stack(Marker::Missing);
            let caller = run.recorder.stack(Some(missing), frame);
            let stack = run.recorder.stack(Some(caller), eval);
            run.charge(task, stack, millis, false);
        }
        for (address, kind) in [(8, LockKind::Interpreter), (16, LockKind::Monitor)] {
            let lock = run.recorder.add_lock(Lock { pid: Pid(100), address, name: None, kind });
            let labels = run.recorder.label_set(LabelSet::of_lock(lock));
            run.wait(task, "stdlib`serve;package`route", WaitReason::Lock, labels, 10);
        }
        run.wait(task, "script`score", WaitReason::Gc, LabelSetId::NONE, 10);
        run.recorder.activity(task).timing(Span::GcPause).histogram.record_many(Nanos::millis(10), 1);
        run.tick().finish()
    }

    fn stack(&mut self, stack: &str) -> StackId {
        let mut id = None;
        for part in stack.split(';') {
            let (module, name) = part.split_once('`').unwrap_or(("shop", part));
            let origin = match module {
                "shop" => Origin::Application,
                "kernel" => Origin::Kernel,
                "script" => Origin::ManagedProgram,
                "package" => Origin::ManagedPackage,
                "stdlib" => Origin::ManagedRuntime,
                "python" => Origin::Interpreter,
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
        id.unwrap()
    }

    fn charge(&mut self, task: TaskId, stack: StackId, millis: u32, in_kernel: bool) -> &mut Self {
        let weight = Nanos::millis(millis.into()).0;
        let entry =
            Entry { task, stack, flags: Flags::NONE, labels: LabelSetId::NONE, count: millis, weight };
        self.recorder.log(Nanos::ZERO, SeriesId::PRIMARY, entry);
        let usage = &mut self.recorder.activity(task).usage;
        usage[Stat::Cpu] += weight;
        usage[if in_kernel { Stat::System } else { Stat::User }] += weight;
        self
    }

    /// Seals the open interval, which lasts half a second.
    pub fn tick(&mut self) -> &mut Self {
        self.open.end = self.recorder.recording().duration() + Nanos::millis(500);
        self.recorder.seal(std::mem::take(&mut self.open));
        self
    }

    pub fn finish(&self) -> Recording {
        self.recorder.recording().clone()
    }
}
