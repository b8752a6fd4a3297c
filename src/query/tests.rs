//! Waits, locks, slow calls and spikes, on a synthetic recording.

use super::*;
use crate::model::fixture::Fixture;
use crate::model::{Coverage, Figure, Nanos, Series, Tracer, WaitReason};

#[test]
fn wall_time_is_cpu_time_and_waits_and_idle_ones_can_be_hidden() {
    let recording = Fixture::waiting();
    let wall = Scope::whole(&recording).showing(recording.series_named(Series::WALL).unwrap());
    assert_eq!(wall.total(), 30e9);
    assert_eq!(wall.hiding_idle(true).total(), 12.3e9);
}

#[test]
fn a_mutex_ranks_above_a_condition_that_is_waited_on_for_longer() {
    let recording = Fixture::waiting();
    let scope = Scope::whole(&recording);
    let ranked: Vec<_> =
        awaited(&scope).iter().map(|it| (it.awaited.to_string(), it.kind(), it.waited)).collect();
    assert_eq!(ranked, [("accounts".into(), "mutex", 8e9), ("0x7f001000".into(), "condition", 10e9)]);
    let found = findings(&scope, &CallTree::of(&scope), &busiest_lines(&scope));
    assert_eq!(
        found[0].evidence,
        "A thread waits for the lock accounts ~80% of the time, above all in transfer."
    );
}

#[test]
fn the_slow_calls_and_their_spike_lead_to_the_same_function() {
    let recording = Fixture::waiting();
    let scope = Scope::whole(&recording);
    let contrast = SlowCalls::of(&scope, "handle", None).unwrap();
    assert_eq!((contrast.slow, contrast.ordinary), (1, 2000));
    assert_eq!((&*contrast.contributors[0].function.name, contrast.contributors[0].weight), ("reload", 3e8));
    let found = spikes(&scope);
    assert_eq!((found.len(), found[0].spike.to), (1, Nanos::millis(6000)));
    assert_eq!(&*found[0].contributor.as_ref().unwrap().function.name, "reload");
}

#[test]
fn a_range_takes_the_intervals_that_are_mostly_in_it_and_at_least_one() {
    let recording = Fixture::waiting();
    let ends = |from, to| {
        let scope = Scope::new(&recording, Window::Range(Nanos::millis(from), Nanos::millis(to)));
        (scope.start().seconds(), scope.end().seconds())
    };
    assert_eq!(
        [ends(900, 2100), ends(1300, 1400), ends(20_000, 30_000)],
        [(1.0, 2.0), (1.0, 1.5), (9.5, 10.0)]
    );
    let tasks: Vec<_> = recording.tasks.iter().map(|task| task.0).collect();
    let states = ThreadStates::of(&Scope::whole(&recording), &recording.intervals[..1], &tasks[1..]);
    assert_eq!(
        [states.running, states.waiting(WaitReason::Lock), states.held_up(WaitReason::Lock)],
        [1e8, 9e8, 4e8]
    );
}

#[test]
fn a_count_is_a_bound_where_nothing_is_known_of_the_pauses() {
    let mut run = Fixture::new();
    let tracer = Tracer::Calls("handle".into());
    let main = run.thread(100, 100, "shop");
    let count = |run: &Fixture| {
        spans(&Scope::whole(&run.finish()), tracer.clone()).into_values().next().unwrap().count
    };
    assert_eq!(count(run.call(main, "handle", "handle", 1, 100).tick()), Figure::Measured(100.0));
    let traced = |millis, lost| Coverage {
        wanted: Nanos::millis(500),
        traced: Nanos::millis(millis),
        kept: 20,
        lost,
        ..Coverage::default()
    };
    run.call(main, "handle", "handle", 1, 10).open.coverage.insert(tracer.clone(), traced(100, 20));
    run.tick().open.coverage.insert(tracer.clone(), traced(0, 0));
    assert_eq!(count(run.tick()), Figure::AtLeast(110.0));
}
