//! `diff`, its gate, and choosing a baseline on the screen.

use std::fs;
use std::time::Instant;

use serde_json::Value;

use crate::support::{Lab, Level, Terminal, text};

/// Builds `mix` under a name of its own and records it as `NAME.stall`.
fn record(lab: &Lab, name: &str, flags: &str) {
    lab.build_as("mix", name, &[flags]);
    lab.output(&format!("record -F 3999 -o {name}.stall -- ./{name} 750"));
}

fn function<'a>(diff: &'a Value, name: &str) -> &'a Value {
    diff["functions"].as_array().unwrap().iter().find(|function| function["name"] == name).unwrap()
}

#[test]
fn the_svg_says_in_words_that_a_frames_callers_are_inferred() {
    let lab = Lab::new(Level::Own);
    fs::write(lab.path("a.folded"), "main;walk 100\n").unwrap();
    fs::write(lab.path("b.folded"), "main;walk 50\n[cut];walk 50\n").unwrap();
    lab.output("diff a.folded b.folded --svg flame.svg");
    let svg = fs::read_to_string(lab.path("flame.svg")).unwrap();
    assert!(svg.contains("<title>walk (callers inferred) (1,000,000 ppm"), "{svg}");
}

#[test]
fn a_function_that_does_double_the_work_in_a_new_build_comes_first() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    record(&lab, "old", "");
    record(&lab, "new", "-DRENDER=2 -falign-functions=256");
    let diff = lab.json("diff old.stall new.stall --json --svg flame.svg");
    assert!(
        diff["functions"][0]["name"] == "render" && diff["functions"][0]["significant"] == true,
        "{}",
        diff["functions"][0]
    );
    assert!(fs::read_to_string(lab.path("flame.svg")).unwrap().contains("<title>render (+1"));
    let words = lab.output("diff old.stall new.stall");
    assert!(words.contains("*  render  (new)") && words.contains("cannot show run-to-run noise"), "{words}");
}

#[test]
fn the_gate_goes_by_what_the_work_costs_and_never_by_shares() {
    let lab = Lab::new(Level::Own);
    for (name, [f, g]) in [
        ("base", [5000, 5000]),
        ("slow", [10_000, 10_000]),
        ("tuned", [1000, 5000]),
        ("few", [1, 1]),
        ("more", [2, 2]),
    ] {
        fs::write(lab.path(name), format!("main;f {f}\nmain;g {g}\n")).unwrap();
    }
    for (files, status, said) in [
        ("base slow", 1, "regression of over 10% in total"),
        ("base tuned", 0, ""),
        ("few more", 2, "too little data"),
        ("base slow --on rps", 2, "give --on one of total"),
        ("base slow --normalise request", 2, "A has no requests"),
        ("base slow --svg slow", 2, "it is the file being read"),
    ] {
        let output = lab.run(&format!("diff {files} --fail-on-regression 10"));
        assert!(
            output.status.code() == Some(status) && text(&output.stderr).contains(said),
            "{files}: {output:?}"
        );
    }
    assert_eq!(function(&lab.json("diff base tuned --json"), "g")["significant"], true);
}

#[test]
fn commands_are_judged_by_their_own_figure_or_else_by_their_wall_time() {
    let lab = Lab::new(Level::Own);
    let gate = || {
        let output = lab.run("diff a.stall b.stall --fail-on-regression 10");
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        text(&output.stderr)
    };
    // B sleeps for longer than all that A took, however busy the machine was.
    let start = Instant::now();
    lab.output("record -o a.stall -- sleep 0.2");
    lab.output(&format!("record -o b.stall -- sleep {}", start.elapsed().as_secs_f64() * 2.0));
    assert!(gate().contains("in wall_time"));

    let printing = |rate| {
        format!("--metric 'rate:higher=(.*) jobs' --metric 'size=(.*) kB' -- printf '1 kB\\n{rate} jobs\\n'")
    };
    lab.output(&format!("record -o a.stall {}", printing(200)));
    lab.output(&format!("record -o b.stall {}", printing(100)));
    assert!(gate().contains("in rate: 200 in A, 100 in B"));
}

#[test]
fn two_times_of_one_file_are_compared() {
    let lab = Lab::new(Level::Own);
    let sample = |millis: u32| {
        format!(
            "app 7 {}.{:03}: 1000000 cpu-clock:\n\t10 {} (/app)\n\n",
            millis / 1000,
            millis % 1000,
            if millis < 2000 { "load" } else { "serve" }
        )
    };
    fs::write(lab.path("in"), String::from_iter((0..4000).map(sample))).unwrap();
    let diff = lab.json("diff in in --a-range ..1.5 --b-range 2.5s.. --normalise second --json");
    assert_eq!(
        [&function(&diff, "serve")["delta_pct"], &function(&diff, "load")["delta_pct"]],
        [100.0, -100.0]
    );
}

#[test]
fn the_list_has_labels_and_notes_and_changes_them() {
    let lab = Lab::new(Level::Own);
    for (file, options) in [("a", "--label v1 --note 'no cache'"), ("b", ""), ("c", "")] {
        lab.output(&format!("record -o {file}.stall {options} -- true"));
    }
    let mut terminal = Terminal::open(&lab, "view c.stall");
    terminal.shows(&["q quit"]);
    terminal.press("c").shows(&["Compare with", "a.stall", "v1", "no cache", "b.stall"]);
    terminal.press("av2: with one\r").shows(&["with one", "a labels"]);
    terminal.press("\r").shows(&["A is v2"]);
    assert_eq!(lab.json("report --json b.stall")["note"], "with one");
}
