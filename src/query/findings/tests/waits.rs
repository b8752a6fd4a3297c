//! The rules about files, peers and leaks.

use super::*;
use crate::model::{
    Basis, Coverage, EndpointKind, IoOperation, ProcessState, ResidentSize, Series, Tracer, Unit,
};

#[test]
fn a_disk_wait_names_its_file_or_else_its_folder() {
    for (files, named) in [(1, "fsync of /db/wal/0."), (5, "fsync of the files in /db/wal/.")] {
        let message = check("disk-wait", Some("commit"), |run, [thread, _], has_problem| {
            run.spend(thread, "main;plan", 40);
            for file in 0..files {
                let labels = run.awaiting(EndpointKind::File, &format!("/db/wal/{file}"), IoOperation::Sync);
                run.wait(
                    thread,
                    "main;commit;libc`fdatasync",
                    WaitReason::Disk,
                    labels,
                    if has_problem { 400 } else { 40 } / files,
                );
            }
        });
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn a_sync_on_a_fast_disk_counts_with_its_cpu_time_and_the_threads_that_queue_behind_it() {
    let message = check("disk-wait", Some("commit"), |run, [leader, follower], has_problem| {
        run.spend(leader, "main;plan", 300).spend(leader, "main;commit;libc`fdatasync", 100);
        let labels = run.awaiting(EndpointKind::File, "/db/wal/0", IoOperation::Sync);
        run.wait(leader, "main;commit;libc`fdatasync", WaitReason::Disk, labels, 25);
        let stack = if has_problem { "main;commit;acquire" } else { "main;plan;acquire" };
        run.wait(follower, stack, WaitReason::Lock, LabelSetId::NONE, 375);
        // The queue explains its own context switches.
        let switches = if has_problem { 20_000 } else { 0 };
        add(run, leader, &[(Stat::Switches, switches), (Stat::Sleeps, switches)]);
    });
    assert!(message.contains("/db/wal/0.") && message.contains("it is ~1.00 s a second"), "{message}");
}

#[test]
fn a_wait_for_a_backend_is_a_finding_and_one_for_clients_or_by_a_subscriber_is_not() {
    let message = check("network-wait", Some("call_billing"), |run, [handler, subscriber], has_problem| {
        let (kind, stack) = match has_problem {
            true => (EndpointKind::Peer, "serve;handle_request;call_billing;libc`recv"),
            false => (EndpointKind::Clients, "serve;libc`recv"),
        };
        let labels = run.awaiting(kind, "10.0.0.7:5432", IoOperation::Read);
        run.wait(handler, stack, WaitReason::Network, labels, 400);
        let broker = run.awaiting(EndpointKind::Peer, "10.0.0.8:6379", IoOperation::Read);
        run.wait(subscriber, "listen;libc`recv", WaitReason::Network, broker, 500);
    });
    assert!(message.contains("~800 ms a second for replies from 10.0.0.7:5432"), "{message}");
}

/// The findings of five seconds of one thread. `half` is called with the number of each half second.
fn found_over_time(half: impl Fn(&mut Fixture, TaskId, u64)) -> Vec<Finding> {
    let mut run = Fixture::new();
    let thread = run.thread(100, 100, "shop");
    for round in 0..10 {
        half(&mut run, thread, round);
        run.tick();
    }
    let recording = run.finish();
    let scope = Scope::whole(&recording);
    findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope))
}

fn set_size(run: &mut Fixture, thread: TaskId, anonymous_mebibytes: u64, shared_mebibytes: u64) {
    let anonymous_bytes = anonymous_mebibytes << 20;
    let resident = ResidentSize { bytes: anonymous_bytes + (shared_mebibytes << 20), anonymous_bytes };
    run.recorder.activity(thread).process = Some(ProcessState { resident, title: None }.into());
}

#[test]
fn only_steady_growth_of_private_memory_is_a_finding() {
    let ids = |sizes: fn(u64) -> (u64, u64)| {
        let found =
            found_over_time(|run, thread, round| set_size(run, thread, sizes(round).0, sizes(round).1));
        Vec::from_iter(found.into_iter().map(|finding| finding.id))
    };
    assert_eq!(ids(|round| (50 + 2 * round, 0)), ["memory-growth"]);
    let warming: fn(u64) -> _ = |round| (50 + 10 * round.min(4), 0);
    let one_step: fn(u64) -> _ = |round| (if round < 8 { 50 } else { 150 }, 0);
    let shared: fn(u64) -> _ = |round| (50, 20 * round);
    assert_eq!([warming, one_step, shared].map(|sizes| ids(sizes).len()), [0; 3]);
}

#[test]
fn a_leak_is_named_by_its_unfreed_bytes_and_otherwise_the_budget_that_those_would_take_is() {
    let finding = |is_traced_whole: bool, of_last_burst: u64| {
        found_over_time(|run, thread, round| {
            set_size(run, thread, 50 + 2 * round, 0);
            run.recorder.series(Series::new(Series::ALLOCATED, Unit::Bytes, Basis::Allocations));
            run.recorder.series(Series::new(Series::UNFREED, Unit::Bytes, Basis::Unfreed));
            let traced = Nanos::millis(if is_traced_whole { 500 } else { 50 });
            let coverage = Coverage {
                wanted: Nanos::millis(500),
                traced,
                cost: Nanos::millis(10),
                ..Coverage::default()
            };
            run.open.coverage.insert(Tracer::Allocations, coverage);
            if is_traced_whole {
                run.level(thread, Basis::Unfreed, "main;remember;libc`malloc", LabelSetId::NONE, round << 21);
                run.level(thread, Basis::Unfreed, "main;parse;libc`malloc", LabelSetId::NONE, 1 << 16);
            } else if of_last_burst > 0 {
                run.level(
                    thread,
                    Basis::Unfreed,
                    "main;remember;libc`malloc",
                    LabelSetId::NONE,
                    of_last_burst,
                );
            }
        })
        .remove(0)
    };
    assert_eq!(&*finding(true, 0).function.unwrap().name, "remember");
    assert_eq!(&*finding(false, 80_000).function.unwrap().name, "remember");
    assert_eq!(finding(false, 1000).function, None);
    let unnamed = finding(false, 0);
    assert!(unnamed.function.is_none() && unnamed.advice.contains("--max-overhead 40"), "{unnamed:?}");
}

#[test]
fn leaked_goroutines_are_told_from_a_larger_pool_that_does_not_grow() {
    let found = |leaked_per_round: u64| {
        found_over_time(|run, thread, round| {
            run.level(thread, Basis::Goroutines, "main.serve;runtime.gopark", LabelSetId::NONE, 5000);
            run.level(
                thread,
                Basis::Goroutines,
                "main.watch;runtime.gopark",
                LabelSetId::NONE,
                1 + round * leaked_per_round,
            );
        })
    };
    let [leak] = &found(50)[..] else { panic!() };
    assert_eq!((leak.id, &*leak.function.as_ref().unwrap().name), ("goroutine-growth", "main.watch"));
    assert_eq!(found(0), []);
}
