//! The findings about a runtime's locks, its collector and its event loop.

use super::{check, found};
use crate::model::fixture::Fixture;
use crate::model::{LabelSet, LabelSetId, Lock, LockKind, Nanos, Pid, Span, WaitReason};

fn runtime_lock(run: &mut Fixture, name: &str, kind: LockKind) -> LabelSetId {
    let id = run.recorder.recording().locks.iter().next().map(|(id, _)| id);
    let id = id.unwrap_or_else(|| {
        run.recorder.add_lock(Lock { pid: Pid(100), address: 8, name: Some(name.into()), kind })
    });
    run.recorder.label_set(LabelSet::of_lock(id))
}

#[test]
fn waits_for_the_gil_are_blamed_on_the_function_that_holds_it() {
    let message = check("gil-contention", Some("score"), |run, [holder, waiter], has_problem| {
        let gil = runtime_lock(run, "GIL", LockKind::Interpreter);
        run.spend(holder, "script`score;python`_PyEval_EvalFrameDefault", 400);
        run.wait(
            waiter,
            "script`reply;libc`pthread_cond_timedwait",
            WaitReason::Lock,
            gil,
            if has_problem { 400 } else { 20 },
        );
    });
    assert!(message.contains("~0.8 on average wait for the GIL"), "{message}");
}

#[test]
fn a_monitor_is_contended_although_its_waiters_park() {
    check("lock-contention", Some("post"), |run, [holder, waiter], has_problem| {
        let monitor = runtime_lock(run, "Ledger@10", LockKind::Monitor);
        run.spend(holder, "script`post", 100);
        run.wait(
            waiter,
            "script`post;libc`pthread_cond_wait",
            WaitReason::Lock,
            monitor,
            if has_problem { 400 } else { 20 },
        );
    });
}

#[test]
fn pauses_are_found_by_their_sum_or_by_the_longest() {
    for (millis, count) in [(5, 30), (250, 1)] {
        check("gc-pauses", Some("fill"), |run, [thread, _], has_problem| {
            let length = Nanos::millis(if has_problem { millis } else { 1 });
            run.recorder.activity(thread).timing(Span::GcPause).histogram.record_many(length, count);
            run.spend(thread, "script`fill", 100);
            run.wait(thread, "script`fill;libjvm`VMThread::execute", WaitReason::Gc, LabelSetId::NONE, 30);
        });
    }
}

#[test]
fn an_event_loop_may_wait_for_events_but_not_in_a_callback() {
    check("event-loop-blocked", Some("load"), |run, [thread, _], has_problem| {
        let stack = if has_problem { "stdlib`Handle._run (events.py);script`load" } else { "script`load" };
        run.spend(thread, "stdlib`Handle._run (events.py)", 10).wait(
            thread,
            stack,
            WaitReason::Sleep,
            LabelSetId::NONE,
            200,
        );
    });
}

#[test]
fn a_blocked_event_loop_is_not_blamed_on_its_starter_where_the_callback_is_missing() {
    let findings = found(|run, [thread, _]| {
        for (callback, millis) in [("[missing]", 200), ("script`load", 20)] {
            let stack = format!("script`start;stdlib`Handle._run (events.py);{callback};libc`nanosleep");
            run.wait(thread, &stack, WaitReason::Sleep, LabelSetId::NONE, millis);
        }
    });
    assert_eq!(&*findings[0].function.as_ref().unwrap().name, "load");
}
