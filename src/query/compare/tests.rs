use std::sync::Arc;

use super::*;
use crate::model::fixture::Fixture;
use crate::model::{Nanos, Recording};
use crate::query::Window;

/// Records `rounds` half seconds. `stacks` gives the milliseconds of each stack in each round.
fn run(rounds: u32, stacks: impl Fn(u32) -> Vec<(String, u32)>) -> Recording {
    let mut run = Fixture::new();
    let worker = run.thread(100, 101, "worker-1");
    for round in 0..rounds {
        for (stack, millis) in stacks(round).iter() {
            run.spend(worker, stack, *millis);
        }
        run.load(1000).latency.record_many(Nanos::millis(1), 1000);
        run.tick();
    }
    run.finish()
}

fn steady(rounds: u32, stacks: &[(&str, u32)]) -> Recording {
    run(rounds, |_| stacks.iter().map(|&(stack, millis)| (stack.into(), millis)).collect())
}

fn compare(a: &Recording, b: &Recording, norm: Normalisation) -> Comparison {
    Comparison::of([&Scope::whole(a), &Scope::whole(b)], norm, &mut NameMatcher::default())
}

fn marked(comparison: &Comparison, difference: fn(&FunctionChange) -> &Difference) -> Vec<String> {
    let marked = comparison.functions.iter().filter(|change| difference(change).is_significant);
    marked
        .map(|change| format!("{} {}", change.function.name, comparison.show_change(difference(change))))
        .collect()
}

#[test]
fn three_points_are_marked_whatever_the_lengths_but_not_in_few_samples() {
    let [a, b] = [50, 65].map(|millis| [("main;parse", millis), ("main;rest", 500 - millis)]);
    let long = compare(&steady(20, &a), &steady(60, &b), Normalisation::Share);
    assert_eq!(marked(&long, |change| &change.own), ["parse +3.0*", "rest -3.0*"]);
    assert!(
        marked(&compare(&steady(1, &a), &steady(1, &b), Normalisation::Share), |change| &change.own)
            .is_empty()
    );
}

#[test]
fn of_two_changes_about_as_large_the_one_that_drove_the_other_leads() {
    let first = |a: [u32; 3], b: [u32; 3]| {
        let [a, b] = [a, b].map(|[f, g, h]| steady(60, &[("f", f), ("g", g), ("h", h)]));
        compare(&a, &b, Normalisation::Share).functions[0].function.name.to_string()
    };
    // `f` grows beside a larger one, and `f` is tuned.
    assert_eq!([first([50, 150, 300], [65, 132, 303]), first([200, 250, 50], [100, 250, 50])], ["f", "f"]);
}

#[test]
fn a_function_that_comes_and_goes_needs_a_larger_change() {
    let bursts = |height| {
        run(20, move |round| {
            vec![("main;gc".into(), 1 + height * u32::from(round % 5 == 0)), ("main;rest".into(), 300)]
        })
    };
    let comparison = compare(&bursts(120), &bursts(200), Normalisation::Share);
    assert!(comparison.functions[0].own.delta() > 4.0);
    assert!(marked(&comparison, |change| &change.own).is_empty());
}

#[test]
fn the_more_functions_the_larger_a_change_must_be() {
    let beside = |others: u32, millis: u32| {
        run(20, move |_| {
            (0..others).map(|at| (format!("f{at}"), 400 / others)).chain([("parse".into(), millis)]).collect()
        })
    };
    let marks = |others| {
        marked(&compare(&beside(others, 50), &beside(others, 59), Normalisation::Share), |change| &change.own)
            .len()
    };
    assert_eq!([marks(1), marks(100)], [2, 0]);
}

#[test]
fn a_parent_of_many_small_leaves_is_marked() {
    let leaves = |rounds: u32| {
        run(20, move |round| {
            let called = (0..200)
                .filter(|leaf| (leaf + round) % 10 < rounds)
                .map(|leaf| (format!("main;parent;leaf{leaf}"), 1));
            called.chain([("main;rest".into(), 300)]).collect()
        })
    };
    let comparison = compare(&leaves(10), &leaves(7), Normalisation::Second);
    assert_eq!(marked(&comparison, |change| &change.total), ["main -12.0*", "parent -12.0*"]);
    assert!(marked(&comparison, |change| &change.own).is_empty());
}

#[test]
fn a_uniform_slowdown_shows_only_per_second_and_per_request() {
    let [a, b] = [100, 200].map(|millis| steady(20, &[("main;f", millis), ("main;g", millis / 2)]));
    let own = |norm| marked(&compare(&a, &b, norm), |change| &change.own);
    assert_eq!(
        Normalisation::ALL.map(own),
        [&[][..], &["f +20.0*", "g +10.0*"], &["f +100 µs*", "g +50.0 µs*"]]
    );
    let metrics = compare(&a, &b, Normalisation::Share).metrics;
    let verdicts = Vec::from_iter(metrics.iter().take(3).map(|it| (&*it.name, it.is_worse())));
    assert_eq!(verdicts, [("cpu_per_request", Some(true)), ("cpu_per_second", Some(true)), ("rps", None)]);
}

#[test]
fn each_flame_has_the_code_that_only_the_other_ran() {
    let a = steady(20, &[("main;kept::{closure#0}", 200), ("main;gone", 200)]);
    let comparison = compare(
        &a,
        &steady(20, &[("main;new`kept::{closure#1}", 300), ("main;new", 100)]),
        Normalisation::Share,
    );
    let widths = |side| {
        let tree = comparison.flame(side);
        let leaves = tree
            .children(1)
            .map(|node| format!("{} {:.0}", tree.function(node).unwrap().name, tree.nodes[node].total));
        Vec::from_iter(leaves)
    };
    assert_eq!(
        [widths(0), widths(1)],
        [["gone 50", "kept::{closure} 50", "new 25"], ["gone 50", "kept::{closure} 75", "new 25"]]
    );
    let changes = comparison.flame(1).children(1).map(|node| comparison.show_change(&comparison.frame(node)));
    assert_eq!(Vec::from_iter(changes), ["-50.0*", "+25.0*", "+25.0*"]);
}

#[test]
fn another_machine_another_load_and_an_overlap_are_warned_of() {
    let [a, b] = [("one", ":4001/", "16"), ("two", ":4002/", "64")].map(|(host, url, connections)| {
        let mut recording = steady(4, &[("main", 100)]);
        let meta = Arc::make_mut(&mut recording.meta);
        meta.machine.host = host.into();
        meta.settings.extend([("load".into(), url.into()), ("connections".into(), connections.into())]);
        recording
    });
    assert_eq!(
        compare(&a, &b, Normalisation::Share).warnings,
        ["the machines differ: one in A, two in B", "the loads differ in connections: 16 in A, 64 in B"]
    );
    let warnings = |from| {
        let scopes = [Window::Range(Nanos::ZERO, Nanos::SECOND), Window::Range(from, a.duration())]
            .map(|window| Scope::new(&a, window));
        Comparison::of(scopes.each_ref(), Normalisation::Share, &mut NameMatcher::default()).warnings.len()
    };
    assert_eq!([warnings(Nanos::SECOND), warnings(Nanos::millis(500))], [0, 1]);
}

#[test]
fn waits_are_compared_by_what_they_are_for_and_memory_never_decides_the_gate() {
    let [a, b] = [Fixture::waiting(), Fixture::held_up()];
    let scopes = [Scope::whole(&a), Scope::whole(&b)];
    let comparison = Comparison::of(scopes.each_ref(), Normalisation::Share, &mut NameMatcher::default());
    let waits = comparison.waits.iter().map(|it| (it.name.as_str(), it.per_second.map(|nanos| nanos / 1e9)));
    let expected =
        [("10.0.0.7:443", [0.0, 1.0]), ("/var/lib/shop/wal/0001", [0.0, 0.9]), ("accounts", [0.8, 1.0])];
    assert_eq!(Vec::from_iter(waits), expected);
    let memory = comparison.metrics.iter().find(|metric| &*metric.name == "rss").unwrap();
    assert_eq!((memory.values[1].value(), memory.is_absolute), (Some(136.0), false));
}

/// Each frame of B's flame as its path, with its change and a `~` if its callers are inferred.
fn frames(comparison: &Comparison) -> Vec<String> {
    let tree = comparison.flame(1);
    let describe = |node| {
        let path = Vec::from_iter(tree.path(node).into_iter().map(|function| function.name.to_string()));
        let mark = if tree.inferred_share(node).is_some() { "~" } else { "" };
        format!("{}{mark} {}", path.join(";"), comparison.show_change(&comparison.frame(node)).trim_end())
    };
    let mut frames = Vec::from_iter((1..tree.nodes.len()).map(describe));
    frames.sort();
    frames
}

#[test]
fn stacks_that_are_cut_or_stitched_on_one_side_are_no_change_in_the_flame() {
    let a = steady(20, &[("main;walk", 400), ("main;rest", 100)]);
    let b = steady(
        20,
        &[("main;walk", 200), ("main;[stitched];walk", 100), ("[cut];walk", 100), ("main;rest", 100)],
    );
    let comparison = compare(&a, &b, Normalisation::Share);
    assert_eq!(frames(&comparison), ["main 0.0", "main;rest 0.0", "main;walk~ 0.0"]);
    assert!(marked(&comparison, |change| &change.total).contains(&"[cut] +20.0*".into()));
}

#[test]
fn a_cut_stack_is_not_placed_by_the_other_sides_callers() {
    let a = steady(20, &[("main;old;walk", 400), ("main;rest", 100)]);
    let b = steady(20, &[("[cut];walk", 400), ("main;rest", 100)]);
    let frames = frames(&compare(&a, &b, Normalisation::Share));
    assert!(
        frames.contains(&"[cut];walk +80.0*".into()) && frames.contains(&"main;old -80.0*".into()),
        "{frames:?}"
    );
}
