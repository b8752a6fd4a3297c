//! How often `diff` is right about a change that is known. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use serde_json::Value;
use support::{Lab, Level, Server};

const PAIRS: usize = 20;
const FOR_EVER: u64 = 1 << 40;

fn is_marked(function: &Value) -> bool {
    function["significant"] == true || function["total"]["significant"] == true
}

/// In how many of `pairs` the diff is as `wanted`. `record` is given the side, and the start of a command line.
fn count(
    lab: &Lab,
    title: &str,
    pairs: usize,
    record: &dyn Fn(usize, String),
    wanted: fn(&[Value]) -> bool,
) -> usize {
    let pair = |_: &usize| {
        (0..2).for_each(|side| record(side, format!("record -o {side}.stall")));
        wanted(lab.json("diff --json 0.stall 1.stall")["functions"].as_array().unwrap())
    };
    let count = (0..pairs).filter(pair).count();
    println!("| {title} | {count} of {pairs} |");
    count
}

fn main() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    lab.build("mix", &[]);
    let is_quiet = |functions: &[Value]| !functions.iter().any(is_marked);
    println!("| two recordings | pairs |\n|---|---|");
    let same = |_, start| _ = lab.output(&format!("{start} -d 3 -- ./mix {FOR_EVER}"));
    let quiet =
        count(&lab, "one program of 206 functions, 3 s each: nothing is marked", PAIRS, &same, is_quiet);
    let grown = |side: usize, start| {
        _ = lab.output(&format!("{start} -d 10 -- ./mix {FOR_EVER} {}", [100, 130][side]))
    };
    let found = count(
        &lab,
        "a function goes from 10% to 13%, 10 s each: it is marked and first",
        PAIRS / 4,
        &grown,
        |functions| functions[0]["name"] == "parse" && functions[0]["significant"] == true,
    );
    if let Some(nginx) = Server::nginx(&lab) {
        let loaded = |_, start| {
            let _load = lab.spawn(nginx.load(&lab));
            lab.output(&format!("{start} -d 2 -p {}", nginx.process.id()));
        };
        count(&lab, "nginx under wrk, 2 s each: nothing is marked", PAIRS, &loaded, is_quiet);
    }
    assert!(quiet >= PAIRS - 1, "equal recordings were told apart too often");
    assert_eq!(found, PAIRS / 4, "the change was missed");
}
