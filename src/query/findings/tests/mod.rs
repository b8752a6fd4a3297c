//! For each rule, a recording that triggers it and a similar one that does not.

mod runtimes;
mod scheduling;
mod waits;

use super::*;
use crate::model::fixture::Fixture;
use crate::model::{
    Cause, CodePattern, Cpu, DataKind, Delay, Flags, LabelSetId, Nanos, Pid, Role, Stat, TaskId, WaitReason,
};

/// Records a second of two threads of `shop`. `half` is called to fill each half second.
fn found(half: impl Fn(&mut Fixture, [TaskId; 2])) -> Vec<Finding> {
    let mut run = Fixture::new();
    let meta = run.recorder.meta_mut();
    // Two nodes of two cores, and CPU 4 is the second thread of CPU 0's core.
    meta.machine.topology =
        (0..8).map(|number| Cpu { number, core: number % 4, node: number % 4 / 2 }).collect();
    meta.allowed_cpus = (0..8).collect();
    let threads = [run.thread(100, 101, "worker-1"), run.thread(100, 102, "worker-2")];
    for _ in 0..2 {
        half(&mut run, threads);
        run.tick();
    }
    let recording = run.finish();
    let scope = Scope::whole(&recording);
    findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope))
}

/// Checks that only the finding `id` appears when `record` is passed `true`, and none otherwise. Returns its
/// message.
#[track_caller]
fn check(id: &str, function: Option<&str>, record: impl Fn(&mut Fixture, [TaskId; 2], bool)) -> String {
    let [has_problem, healthy] =
        [true, false].map(|has_problem| found(|run, threads| record(run, threads, has_problem)));
    assert_eq!(healthy, [], "{id}");
    let named =
        |finding: &Finding| (finding.id, finding.function.as_ref().map(|function| function.name.to_string()));
    assert_eq!(has_problem.iter().map(named).collect::<Vec<_>>(), [(id, function.map(String::from))]);
    has_problem[0].message()
}

fn add(run: &mut Fixture, thread: TaskId, stats: &[(Stat, u64)]) {
    for &(stat, value) in stats {
        run.recorder.activity(thread).usage[stat] += value;
    }
}

#[test]
fn an_operation_is_attributed_to_the_nearest_function_of_the_programs_own() {
    for (id, below) in [
        ("lock-contention", "std::sync::Mutex::lock;std::sys::Mutex::lock_contended;libc`syscall"),
        ("allocator-heavy", "alloc::alloc::alloc;libc`malloc;libc`_int_malloc"),
        ("copy-heavy", "<shop::Cart as core::clone::Clone>::clone;libc`malloc"),
        ("copy-heavy", "libc`__memmove_avx_unaligned_erms"),
        (
            "slow-hasher",
            "std::collections::HashMap::get;<core::hash::sip::Hasher<S> as core::hash::Hasher>::write",
        ),
        ("vec-growth", "alloc::raw_vec::RawVec<T,A>::grow_one;libc`realloc;libc`memcpy"),
        (
            "formatting",
            "alloc::fmt::format::format_inner;<shop::Cart as core::fmt::Display>::fmt;libc`malloc",
        ),
        ("clock-reads", "std::time::Instant::elapsed;libc`clock_gettime"),
        ("gc-heavy", "libpython`gc_collect_main"),
    ] {
        check(id, Some("checkout"), |run, [thread, _], has_problem| {
            run.spend(thread, "main;checkout", 250).spend(thread, "main;gossip::write", 50);
            run.spend(thread, &format!("main;checkout;{below}"), if has_problem { 150 } else { 15 });
        });
    }
}

#[test]
fn a_stall_is_found_by_its_cause() {
    for (id, role) in [
        ("memory-bound", Role::After(Cause::Memory)),
        ("atomic-contention", Role::After(Cause::Atomic)),
        ("spinning", Role::Within(Cause::Spin)),
        ("clock-reads", Role::After(Cause::Clock)),
    ] {
        let message = check(id, Some("lookup"), |run, threads, has_problem| {
            let block =
                [(role, if has_problem { 310 } else { 10 }), (Role::Ordinary, 10), (Role::Unclear, 80)];
            for thread in threads {
                run.spend_in_block(thread, "main;lookup;core::ptr::read", &block);
            }
        });
        assert!(message.contains("~7"), "{message}");
    }
}

#[test]
fn memory_bound_says_how_far_the_data_ranges_and_is_silent_on_other_loads() {
    for (touched, healthy, expected) in [
        (240 << 20, Flags::CACHED, "lookup ranges over ~240 MiB of heap; the last cache holds 32 MiB."),
        (8 << 20, Flags::NONE, "lookup ranges over ~8.0 MiB of heap; the core's own cache holds 1.0 MiB."),
    ] {
        let message = check("memory-bound", Some("lookup"), |run, [thread, _], has_problem| {
            run.access = (healthy, LabelSetId::NONE);
            if has_problem {
                run.stall_on("heap", DataKind::Heap, touched, None);
            }
            run.spend_in_block(thread, "lookup", &[(Role::After(Cause::Memory), 400)]);
        });
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_little_waiting_for_memory_everywhere_is_no_finding() {
    check("memory-bound", Some("serve"), |run, [thread, _], has_problem| {
        let places = if has_problem { 10 } else { 100 };
        for _ in 0..places {
            run.spend_in_block(thread, "serve", &[(Role::After(Cause::Memory), 400 / places)]);
        }
    });
}

#[test]
fn no_finding_takes_cpu_time_of_unknown_mode_for_user_time() {
    check("memory-bound", Some("lookup"), |run, [thread, _], has_problem| {
        run.spend_in_block(thread, "lookup", &[(Role::After(Cause::Memory), 400)]);
        run.recorder.activity(thread).usage[Stat::User] *= u64::from(has_problem);
    });
}

#[test]
fn false_sharing_takes_the_place_of_memory_and_true_sharing_does_not() {
    let message = check("false-sharing", Some("bump"), |run, [first, second], has_problem| {
        let millis = if has_problem { 400 } else { 20 };
        run.share(first, 0, true, millis).share(second, 8, false, millis);
        run.spend(first, "run", 450 - millis).spend(second, "run", 450 - millis);
    });
    assert!(message.contains("the cache line at counters+0x0"), "{message}");
    assert!(
        message.contains("offset 0 is written at shop.rs:10; offset 8 is read at shop.rs:10"),
        "{message}"
    );
    let truly = found(|run, [first, second]| _ = run.share(first, 0, true, 400).share(second, 0, false, 400));
    let messages = Vec::from_iter(truly.iter().map(Finding::message));
    assert!(
        messages.len() == 1 && messages[0].contains("counters, which other threads use too"),
        "{messages:?}"
    );
}

#[test]
fn mispredictions_point_at_their_branch_unless_the_counters_deny_them() {
    let message = check("branch-misses", Some("filter"), |run, [thread, _], has_problem| {
        run.spend_around_branch(thread, "filter", 0, if has_problem { [200, 200] } else { [400, 0] });
    });
    assert!(message.contains("filter (shop.rs:11)"), "{message}");
    check("branch-misses", Some("filter"), |run, [thread, _], has_problem| {
        run.recorder.meta_mut().access.gaps.clear();
        run.spend_around_branch(thread, "filter", 0, [200, 200]);
        add(run, thread, &[(Stat::Branches, 1000), (Stat::BranchMisses, if has_problem { 30 } else { 3 })]);
    });
}

#[test]
fn counters_give_the_figure_and_can_overrule_the_estimate() {
    let message = check("memory-bound", Some("lookup"), |run, [thread, _], has_problem| {
        run.recorder.meta_mut().access.gaps.clear();
        run.spend_in_block(thread, "lookup", &[(Role::After(Cause::Memory), 400), (Role::Ordinary, 10)]);
        add(
            run,
            thread,
            &[(Stat::BackendBase, 100), (Stat::BackendStalls, if has_problem { 83 } else { 12 })],
        );
    });
    assert!(
        message.starts_with("worker-1 looks busy but ~83% of its cycles are stalled: it waits for memory"),
        "{message}"
    );
}

#[test]
fn a_runtimes_own_threads_are_found_by_their_share() {
    for (id, name) in [("gc-heavy", "GC Thread#0"), ("jit-warming", "C2 CompilerThre")] {
        check(id, None, |run, [worker, background], has_problem| {
            run.recorder.task_mut(background).name = name.into();
            run.spend(worker, "serve", 400).spend(
                background,
                "libjvm`run",
                if has_problem { 200 } else { 20 },
            );
        });
    }
}

#[test]
fn an_unoptimised_build_is_found_by_its_code() {
    check("debug-build", Some("parse"), |run, [thread, _], has_problem| {
        run.pattern = if has_problem { CodePattern::Unoptimised } else { CodePattern::Plain };
        run.spend_in_block(thread, "main;parse", &[(Role::Ordinary, 300)]);
    });
}

#[test]
fn counts_are_judged_by_their_rate_and_explain_the_kernel_time() {
    type Stats<'a> = &'a [(Stat, u64)];
    let write = "serve;libc`write;kernel`vfs_write";
    let cases: [(_, _, Stats, Stats); 4] = [
        (
            "small-writes",
            write,
            &[(Stat::Writes, 9000), (Stat::WrittenBytes, 90_000)],
            &[(Stat::Writes, 9000), (Stat::WrittenBytes, 9 << 20)],
        ),
        (
            "page-faults",
            "serve;kernel`exc_page_fault",
            &[(Stat::MinorFaults, 50_000)],
            &[(Stat::MinorFaults, 500)],
        ),
        (
            "page-faults",
            "serve;kernel`exc_page_fault",
            &[(Stat::MajorFaults, 200)],
            &[(Stat::MajorFaults, 2)],
        ),
        ("switch-storm", "serve;kernel`schedule", &[(Stat::Switches, 5100)], &[(Stat::Switches, 4900)]),
    ];
    for (id, stack, many, few) in cases {
        check(id, Some("serve"), |run, [thread, _], has_problem| {
            run.spend(thread, "serve", 200).spend(thread, stack, if has_problem { 300 } else { 150 });
            add(run, thread, if has_problem { many } else { few });
        });
    }
    check("kernel-heavy", Some("serve"), |run, [thread, _], has_problem| {
        run.spend(thread, "serve", 200).spend(thread, write, if has_problem { 300 } else { 150 });
    });
    check("branch-misses", None, |run, [thread, _], has_problem| {
        run.recorder.meta_mut().access.gaps.clear();
        add(
            run.spend(thread, "serve", 400),
            thread,
            &[(Stat::Branches, 1000), (Stat::BranchMisses, if has_problem { 51 } else { 49 })],
        );
    });
}

#[test]
fn a_target_that_hardly_uses_the_cpu_has_no_finding_about_it() {
    let ids = |millis: u32| {
        let mut run = Fixture::new();
        let thread = run.thread(100, 101, "worker-1");
        for _ in 0..40 {
            run.spend_in_block(
                thread,
                "main;lookup",
                &[(Role::After(Cause::Memory), millis), (Role::Ordinary, 1)],
            );
            add(&mut run, thread, &[(Stat::Queued, 12_000_000), (Stat::Switches, 500)]);
            run.tick();
        }
        let recording = run.finish();
        let scope = Scope::whole(&recording);
        let found = findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope));
        Vec::from_iter(found.iter().map(|finding| (finding.id, finding.evidence.contains("looks busy"))))
    };
    assert_eq!([ids(16), ids(60)], [[], []]);
    assert_eq!([ids(120), ids(400)], [[("memory-bound", false)], [("memory-bound", true)]]);
}

#[test]
fn stalls_in_user_mode_are_not_passed_off_as_all_of_the_time() {
    let memory = |kernel: u32| {
        let all = found(|run, [thread, _]| {
            let block = [(Role::After(Cause::Memory), 150), (Role::Ordinary, 1)];
            run.spend_in_block(thread, "main;lookup", &block).spend(thread, "main;kernel`vfs_read", kernel);
            let usage = &mut run.recorder.activity(thread).usage;
            usage[Stat::User] = 151_000_000;
            usage[Stat::System] = u64::from(kernel) * 1_000_000;
        });
        let finding = all.into_iter().find(|finding| finding.id == "memory-bound");
        finding.map(|finding| finding.evidence.contains("of its time in user mode"))
    };
    assert_eq!([memory(120), memory(300)], [Some(true), None]);
}

#[test]
fn time_without_samples_is_not_taken_to_be_in_the_kernel() {
    check("kernel-heavy", Some("main"), |run, [thread, _], has_problem| {
        run.spend(thread, "main;kernel`copy_process", 40);
        run.spend(thread, if has_problem { "main;kernel`copy_process" } else { "main;work" }, 400);
        let usage = &mut run.recorder.activity(thread).usage;
        usage[Stat::User] = 0;
        usage[Stat::System] = if has_problem { 440_000_000 } else { 40_000_000 };
    });
}

#[test]
fn one_small_reply_for_each_request_is_no_finding_and_many_are() {
    // The requests are known from the load, from the reads of a thread that polls, or from its stacks.
    for evidence in 0..3 {
        let found = |writes_each: u64| {
            let all = found(|run, [thread, _]| {
                let requests = 10_000 / writes_each;
                let writes = 10_000;
                run.spend(thread, "serve", 100).spend(thread, "serve;libc`write;kernel`vfs_write", 300);
                run.wait(thread, "serve;libc`poll", WaitReason::Poll, LabelSetId::NONE, 40);
                let counts =
                    [(Stat::Writes, writes), (Stat::WrittenBytes, writes * 20), (Stat::Switches, 6000)];
                add(run, thread, &counts);
                match evidence {
                    0 => run.load(requests).latency.record_many(Nanos::millis(1), requests),
                    1 => {
                        run.spend(thread, "serve;libc`epoll_wait;kernel`do_epoll_wait", 20);
                        add(run, thread, &[(Stat::Reads, requests), (Stat::Sleeps, requests)]);
                    }
                    _ => _ = run.spend(thread, "serve;libc`recv;kernel`tcp_recvmsg", 60 / writes_each as u32),
                }
            });
            Vec::from_iter(all.iter().map(|finding| finding.id))
        };
        assert_eq!([found(1), found(10)], [vec![], vec!["small-writes"]], "{evidence}");
    }
}

#[test]
fn bad_placement_comes_with_the_line_to_try() {
    for (id, second, line) in
        [("numa-remote", 2, "taskset -acp 0-1,4-5 100"), ("smt-shared", 4, "taskset -acp 0-3 100")]
    {
        let message = check(id, None, |run, threads, has_problem| {
            for (thread, (cpu, millis)) in
                threads.into_iter().zip([(0, 490), (if has_problem { second } else { 1 }, 480)])
            {
                run.spend(thread, "serve", millis)
                    .recorder
                    .activity(thread)
                    .place(cpu, Nanos::millis(millis.into()));
            }
        });
        assert!(message.ends_with(line), "{message}");
    }
}

#[test]
fn findings_are_ranked_and_an_idle_target_has_none() {
    let ids = |scale: u32| {
        let found = found(|run, [thread, _]| {
            _ = run.spend(thread, "a;libc`malloc", 2 * scale).spend(thread, "b;libc`memcpy", 3 * scale)
        });
        found.iter().map(|finding| finding.id).collect::<Vec<_>>()
    };
    assert_eq!((ids(90), ids(1)), (vec!["copy-heavy", "allocator-heavy"], vec![]));
}

#[test]
fn the_manual_has_every_rule() {
    let manual = include_str!("../../../../docs/findings.md");
    let mut ids = RULES.iter().map(|rule| rule.id).chain(WAIT_RULES.iter().map(|rule| rule.0));
    assert!(ids.all(|id| manual.contains(&format!("| `{id}` |"))));
}

#[test]
fn a_busy_generator_is_the_limit_only_while_the_server_has_room() {
    let message = check("load-generator-saturated", None, |run, [thread, _], has_problem| {
        run.spend(thread, "serve", if has_problem { 200 } else { 490 }).load(9000).running =
            Nanos::millis(495);
    });
    assert!(message.contains("busy 99% of the time. Try more --load-threads"), "{message}");
}

#[test]
fn a_server_that_calls_another_and_has_time_to_spare_is_held_back_by_it() {
    // What makes it healthy: no backend, no time to spare, or a rate that it holds.
    for cure in 0..3 {
        let message = check("backend-saturated", None, |run, [thread, _], has_problem| {
            let is_cured_by = |way| !has_problem && cure == way;
            let requests = run.spend(thread, "serve", if is_cured_by(1) { 400 } else { 10 }).load(100);
            requests.latency.record_many(Nanos::millis(40), 100);
            if !is_cured_by(0) {
                requests.backends.insert((Pid(100), "127.0.0.1:5432".into()));
            }
            requests.rate = is_cured_by(2).then_some(200.0);
        });
        assert!(
            message.contains(
                "takes 40.0 ms and only 100 µs of CPU time, and no thread that calls 127.0.0.1:5432"
            ),
            "{message}"
        );
    }
}

#[test]
fn time_in_probes_is_not_the_probed_functions() {
    check("allocator-heavy", Some("run"), |run, [thread, _], has_problem| {
        let inner =
            if has_problem { "libc`_int_malloc" } else { "kernel`asm_exc_int3;kernel`perf_output_sample" };
        run.spend(thread, "run", 350).spend(thread, "run;libc`malloc", 70);
        run.spend(thread, &format!("run;libc`malloc;{inner}"), 60);
    });
}

#[test]
fn a_function_without_a_name_leaves_its_finding_to_the_nearest_caller_that_has_one() {
    for (stack, named) in [("main;checkout;?;?", Some("checkout")), ("libc`__libc_start_main;?;?", None)] {
        check("allocator-heavy", named, |run, [thread, _], has_problem| {
            run.spend(thread, stack, 250);
            run.spend(thread, &format!("{stack};libc`malloc"), if has_problem { 200 } else { 10 });
        });
    }
}
