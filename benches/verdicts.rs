//! How often `bench` is right about a difference that is known. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use serde_json::Value;
use support::{Lab, Level};

const TRIES: usize = 20;
/// About 20 ms.
const STEPS: u64 = 12_000_000;

/// The first comparison, which is the one that a gate would judge by. The number of runs is the default.
fn compare(lab: &Lab, options: &str, a: &str, b: &str) -> Value {
    let mut report = lab.json(&format!("bench --json --profile-runs 0 {options} --cmd '{a}' --cmd '{b}'"));
    report["comparisons"][0].take()
}

fn main() {
    let lab = Lab::new(Level::Own);
    lab.build("steps", &[]);
    let tries = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(TRIES);
    println!("| B beside A | found slower | found faster | ratios |\n|---|---|---|---|");
    let [same, slowed] =
        [("the same command", STEPS), ("20% more work", STEPS / 5 * 6)].map(|(title, steps)| {
            let [a, b] = [STEPS, steps].map(|steps| format!("./steps {steps}"));
            let verdicts = Vec::from_iter((0..tries).map(|_| compare(&lab, "", &a, &b)));
            let ratio = |verdict: &Value| verdict["ratio"].as_f64().unwrap();
            let found = || verdicts.iter().filter(|verdict| verdict["significant"] == true).map(ratio);
            let (slower, faster) =
                (found().filter(|&ratio| ratio > 1.0).count(), found().filter(|&ratio| ratio < 1.0).count());
            let [low, high] =
                [f64::min, f64::max].map(|pick| verdicts.iter().map(ratio).reduce(pick).unwrap());
            println!("| {title} | {slower} of {tries} | {faster} of {tries} | {low:.3} to {high:.3} |");
            (slower, faster)
        });
    let halved =
        compare(&lab, "--metric 'rate:higher=(.*) rounds/s'", "./steps 100000 0.2", "./steps 200000 0.2");
    println!("\nOf two programs that run for 0.2 s, with half the rate in the second: {}", halved["verdict"]);

    assert!(same.0 + same.1 <= tries.div_ceil(20), "equal commands were told apart too often");
    assert!(slowed.0 >= tries - tries / 20, "the slowdown was missed too often");
    assert!(halved["significant"] == true && (0.45..0.55).contains(&halved["ratio"].as_f64().unwrap()));
}
