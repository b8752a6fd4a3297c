//! Holders, blockers and deadlocks, on synthetic events.

use std::collections::BTreeMap;

use crate::aggregate::Aggregator;
use crate::aggregate::tests::with;
use crate::model::{
    Basis, Endpoint, EndpointKind, EventWriter, Flags, Function, IoOperation, Lock, LockKind, LockOwner,
    Nanos, Observation, Origin, Pid, Recording, Resolved, ResolvedSample, ResolvedWait, Sampler, Stat,
    Switch, Tid, UnwoundStack, Usage, WaitReason, Weight,
};
use crate::query::{
    Attribution, CallTree, Scope, ThreadStatus, WaitKind, busiest_lines, deadlocks, findings,
};

const PID: Pid = Pid(1);
const LOCKS: [&str; 2] = ["accounts", "audit"];

/// Writes the events of threads 1 to 4, which are called `t1` and so on. Times are in milliseconds.
struct Script(EventWriter);

impl Script {
    fn new() -> Self {
        let mut out = EventWriter::default();
        out.define(Observation::Access(with(Sampler::CpuClock).into()).into());
        for tid in 1..=4 {
            out.define(Resolved::ThreadNamed { pid: PID, tid: Tid(tid), name: format!("t{tid}").into() });
        }
        Self(out)
    }

    /// `path` is written root first.
    fn stack(&mut self, path: &str) -> UnwoundStack {
        let function = |name: &str| Function {
            name: name.into(),
            module: "shop".into(),
            origin: Origin::Application,
            unnamed: None,
        };
        let frames = Vec::from_iter(path.rsplit(';').map(|name| self.0.named_frame(function(name))));
        UnwoundStack { key: self.0.stack_of(None, &frames).unwrap(), flags: Flags::NONE }
    }

    fn push(&mut self, millis: u64, event: impl Into<Resolved>) -> &mut Self {
        self.0.push(Nanos::millis(millis), event.into());
        self
    }

    fn wait_with(
        &mut self,
        millis: u64,
        tid: i32,
        path: &str,
        change: impl FnOnce(&mut ResolvedWait),
    ) -> &mut Self {
        let user_stack = self.stack(path);
        let mut wait = ResolvedWait {
            tid: Tid(tid),
            reason: WaitReason::Poll,
            lock: None,
            endpoint: None,
            joined: None,
            user_stack,
            full_stack: user_stack.key,
            period: Nanos::millis(10),
        };
        change(&mut wait);
        self.push(millis, Resolved::Waiting(wait.into()))
    }

    fn wait(&mut self, millis: u64, tid: i32, path: &str, reason: WaitReason) -> &mut Self {
        self.wait_with(millis, tid, path, |wait| wait.reason = reason)
    }

    fn want(&mut self, millis: u64, tid: i32, path: &str, lock: usize) -> &mut Self {
        self.wait_with(millis, tid, path, |wait| {
            wait.reason = WaitReason::Lock;
            wait.lock = Some(Lock {
                pid: PID,
                address: lock as u64,
                name: Some(LOCKS[lock].into()),
                kind: LockKind::Mutex,
            });
        })
    }

    /// `owners` has the thread that holds each lock, or 0.
    fn owners(&mut self, millis: u64, owners: &[i32]) -> &mut Self {
        let reading =
            |(address, &owner)| LockOwner { pid: PID, address, owner: (owner > 0).then_some(Tid(owner)) };
        self.push(millis, Resolved::LockOwners((0..).zip(owners).map(reading).collect()))
    }

    fn run(&mut self, millis: u64, tid: i32, path: &str) -> &mut Self {
        let stack = Some(self.stack(path));
        let weight = Weight::Time(Nanos::millis(1));
        let sample =
            ResolvedSample { pid: PID, tid: Tid(tid), weight, in_kernel: false, stack_pointer: None, stack };
        self.push(millis, Resolved::Sample(sample.into()))
    }

    fn switch(&mut self, millis: u64, tid: i32, switch: Switch) -> &mut Self {
        self.push(millis, Observation::Switch { tid: Tid(tid), switch })
    }

    fn tick(&mut self, millis: u64) -> &mut Self {
        self.push(millis, Resolved::Tick { cost: Nanos::ZERO })
    }

    fn finish(&mut self) -> Recording {
        self.finish_in(Aggregator::default())
    }

    fn finish_in(&mut self, mut aggregator: Aggregator) -> Recording {
        for event in self.0.take() {
            aggregator.ingest(event);
        }
        aggregator.finish()
    }
}

/// The milliseconds that are charged to each function in one series.
fn charged(recording: &Recording, basis: Basis) -> BTreeMap<String, u64> {
    let scope = recording.series_of(basis).map(|series| Scope::whole(recording).showing(series));
    let ranked = scope.iter().flat_map(|scope| Attribution::of(scope).ranked(recording));
    ranked.map(|it| (it.function.name.to_string(), (it.weight / 1e6).round() as u64)).collect()
}

fn expected<const N: usize>(rows: [(&str, u64); N]) -> BTreeMap<String, u64> {
    rows.map(|(name, millis)| (name.into(), millis)).into()
}

#[test]
fn a_long_wait_is_shared_among_the_owners_that_its_lock_had_and_an_unknown_one_is_not_guessed() {
    let mut script = Script::new();
    script.want(0, 1, "transfer", 0);
    for round in 0..10 {
        let (owner, function) = match round {
            0..6 => (2, "hold_long"),
            6..8 => (3, "hold_briefly"),
            _ => (0, "elsewhere"),
        };
        script.run(round * 10 + 1, owner.max(2), function).owners(round * 10 + 1, &[owner]);
    }
    let recording = script.tick(100).finish();
    assert_eq!(charged(&recording, Basis::Holders), expected([("hold_long", 60), ("hold_briefly", 20)]));
    assert_eq!(charged(&recording, Basis::Waits)["transfer"], 100);
}

#[test]
fn a_sample_from_outside_a_brief_hold_is_not_taken_for_it() {
    let mut script = Script::new();
    script.run(1, 2, "elsewhere").switch(4, 1, Switch::Blocked).want(5, 1, "transfer", 0).owners(5, &[2]);
    script.switch(6, 1, Switch::In).run(7, 2, "elsewhere").push(15, Observation::Moved { tid: Tid(1) });
    assert_eq!(
        Vec::from_iter(charged(&script.tick(100).finish(), Basis::Holders).into_keys()),
        ["[unsampled]"]
    );
}

#[test]
fn holders_are_the_next_thread_and_blockers_the_last_of_a_chain() {
    let mut script = Script::new();
    script.want(0, 1, "first", 1).want(0, 2, "second", 0).wait(0, 3, "flush", WaitReason::Disk);
    let recording = script.owners(1, &[3, 2]).tick(100).finish();
    assert_eq!(charged(&recording, Basis::Holders), expected([("second", 100), ("flush", 100)]));
    assert_eq!(charged(&recording, Basis::Blockers), expected([("flush", 200)]));
}

#[test]
fn a_wait_that_spans_intervals_is_charged_whole_to_what_its_waker_did_all_that_time() {
    for (switch, charges) in [
        (Switch::WokenBy(Tid(2)), expected([("compute", 120), ("reply", 40)])),
        (Switch::Woken, expected([])),
    ] {
        let mut script = Script::new();
        script.switch(0, 1, Switch::Blocked).wait(0, 1, "await_reply", WaitReason::Pipe);
        for millis in 0..160 {
            if millis == 100 {
                script.tick(millis);
            }
            script.run(millis, 2, if millis < 120 { "compute" } else { "reply" });
        }
        let mut usage = Usage::default();
        usage[Stat::Cpu] = Nanos::millis(40).0;
        script
            .switch(160, 1, switch)
            .push(200, Observation::Used { tid: Tid(1), usage: usage.into(), cpu: Some(0) });
        assert_eq!(charged(&script.tick(200).finish(), Basis::Blockers), charges);
    }
}

/// Threads 1 and 2 each hold the lock that the other wants, and 3 wants one too. `between` comes before the second look.
fn two_looks(between: impl FnOnce(&mut Script)) -> Recording {
    let mut script = Script::new();
    script
        .want(0, 1, "transfer", 1)
        .want(0, 2, "report", 0)
        .want(0, 3, "bystander", 0)
        .owners(1, &[1, 2])
        .tick(500);
    between(&mut script);
    script.owners(900, &[1, 2]).tick(1000).finish()
}

#[test]
fn a_cycle_that_is_seen_twice_is_the_only_finding_and_has_no_bystander() {
    let recording = two_looks(|_| {});
    let scope = Scope::whole(&recording);
    let found = findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope));
    let evidence = "Deadlock: t1 (1) holds accounts and wants audit, in transfer; t2 (2) holds audit and wants accounts, in report.";
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| (it.id, it.evidence.as_str()))),
        [("deadlock", evidence)]
    );
    let status = |task| ThreadStatus::of(&scope, &[task]).unwrap().to_string();
    let statuses = Vec::from_iter(recording.tasks.iter().take(3).map(|(task, _)| status(task)));
    assert_eq!(statuses, ["deadlock audit ← 2", "deadlock accounts ← 1", "lock accounts ← 1"]);
}

#[test]
fn a_cycle_with_a_switch_or_a_new_wait_between_two_looks_is_no_deadlock() {
    let mut usage = Usage::default();
    usage[Stat::Switches] = 1;
    let switched = two_looks(|script| {
        _ = script.push(700, Observation::Used { tid: Tid(2), usage: usage.into(), cpu: Some(0) })
    });
    let waited_again = two_looks(|script| _ = script.want(700, 2, "report", 0));
    assert_eq!([switched, waited_again].map(|recording| deadlocks(&Scope::whole(&recording)).len()), [0, 0]);
}

#[test]
fn a_join_and_a_second_lock_by_its_own_holder_can_be_deadlocks() {
    let mut script = Script::new();
    script
        .wait_with(0, 1, "shut_down", |wait| (wait.reason, wait.joined) = (WaitReason::Child, Some(Tid(2))));
    script.want(0, 2, "flush", 0).want(0, 3, "again", 1);
    let recording = script.owners(1, &[1, 3]).tick(500).owners(600, &[1, 3]).tick(1000).finish();
    let described =
        deadlocks(&Scope::whole(&recording)).into_iter().flatten().map(|member| member.describe());
    assert_eq!(
        Vec::from_iter(described),
        [
            "t1 (1) holds accounts and joins the next thread, in shut_down",
            "t2 (2) wants accounts, in flush",
            "t3 (3) holds audit and wants audit, in again"
        ]
    );
}

#[test]
fn a_watch_still_has_labels_after_more_locks_peers_and_blockers_than_its_tables_hold() {
    let mut script = Script::new();
    script.want(0, 4, "forgotten", 1);
    for time in (0..200_000).step_by(10) {
        script.wait_with(time, 1, "transfer", |wait| {
            wait.reason = WaitReason::Lock;
            wait.lock = Some(Lock { pid: PID, address: time + 2, name: None, kind: LockKind::Mutex });
        });
        script.wait_with(time, 3, "fetch", |wait| {
            let name = format!("peer-{time}").into();
            wait.endpoint =
                Some(Endpoint { kind: EndpointKind::Peer, name, operation: IoOperation::Read, pid: None });
        });
        let owner = LockOwner { pid: PID, address: time + 2, owner: Some(Tid(2)) };
        script.push(time + 1, Resolved::LockOwners([owner].into()));
        if time % 500 == 490 {
            script.tick(time + 10);
        }
    }
    script
        .want(200_000, 1, "again", 0)
        .owners(200_001, &[1])
        .tick(200_500)
        .owners(200_600, &[1])
        .tick(201_000);
    let mut aggregator = Aggregator::default();
    aggregator.keep_only_last(Nanos::millis(15_000));
    let recording = script.finish_in(aggregator);

    assert_eq!(deadlocks(&Scope::whole(&recording)).len(), 1);
    assert!(recording.locks.len() <= 4096 && recording.endpoints.len() <= 4096);
    assert!(recording.label_sets.len() <= 2 * 4096 + 16_384);
    let waits = recording.waits().unwrap();
    let mut checked = [0; 3];
    for interval in recording.intervals.iter().filter(|interval| interval.end <= Nanos::millis(200_000)) {
        let is_current = |time: u64| (interval.start..=interval.end).contains(&Nanos::millis(time + 10));
        for entry in interval.track(waits).unwrap().entries.iter() {
            let labels = recording.labels(entry.labels);
            if let Some(lock) = labels.lock.map(|id| &recording.locks[id]) {
                let is_forgotten = recording.tasks[entry.task].key.tid == Tid(4);
                assert!(
                    if is_forgotten { lock.address == 1 } else { is_current(lock.address - 2) },
                    "{lock:?}"
                );
                checked[0] += 1;
            }
            if let Some(endpoint) = labels.endpoint.map(|id| &recording.endpoints[id]) {
                assert!(is_current(endpoint.name["peer-".len()..].parse().unwrap()), "{endpoint:?}");
                checked[1] += 1;
            }
            checked[2] += usize::from(labels.blocker.is_some());
        }
    }
    assert!(checked.iter().all(|&count| count >= 1400), "{checked:?}");
}

#[test]
fn a_poll_is_no_wait_for_work_beneath_a_handler_or_beneath_the_function_that_reads_from_the_client() {
    let kind = |path: &str| {
        let mut script = Script::new();
        script.wait_with(0, 1, "worker;session", |wait| {
            wait.reason = WaitReason::Network;
            wait.endpoint = Some(Endpoint {
                kind: EndpointKind::Clients,
                name: ":80".into(),
                operation: IoOperation::Read,
                pid: None,
            });
        });
        let recording = script.tick(50).wait(50, 1, path, WaitReason::Poll).tick(100).finish();
        let scope = Scope::whole(&recording);
        let last =
            recording.intervals[1].track(recording.waits().unwrap()).unwrap().entries.iter().next().unwrap();
        scope.wait_kind(&last)
    };
    let paths = [
        "worker;next_job",
        "worker;process_requests",
        "worker;session;ask_pool",
        "worker;Shop::handleRequest;ask_pool",
    ];
    assert_eq!(paths.map(kind), [WaitKind::Idle, WaitKind::Idle, WaitKind::InRequest, WaitKind::InRequest]);
}
