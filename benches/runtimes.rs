//! Java, Python, Ruby and Node, attached to without any flags. Prints the table in `docs/figures.md`.
//!
//! It takes every version that `tests/cli/support/shop.rs` finds, and py-spy and rbspy from the path. Arguments narrow
//! it to the runtimes whose paths contain them, or to the `slowdown`, which is measured for the runtimes on the path.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use support::{Lab, Language, Level, Process, Profile, Shop, median, pin, text, tool};

const SECONDS: u64 = 10;
const WARM_UP_SECONDS: f64 = 1.0;
const JVM_WARM_UP_SECONDS: f64 = 5.0;
const SLOWDOWN_ROUNDS: usize = 15;
const SLOWDOWN_TIME: Duration = Duration::from_secs(1);

/// The total share of each function in percent, by a name that stalltop and its peer both have.
type Shares = BTreeMap<String, f64>;

fn shares(stacks: impl Iterator<Item = (Vec<String>, f64)>) -> Shares {
    let mut shares = Shares::new();
    let mut total = 0.0;
    for (functions, weight) in stacks.filter(|(functions, _)| !functions.is_empty()) {
        total += weight;
        for function in BTreeSet::from_iter(functions) {
            *shares.entry(function).or_default() += weight;
        }
    }
    shares.into_iter().map(|(function, weight)| (function, weight / total * 100.0)).collect()
}

fn folded(path: &std::path::Path) -> Vec<(String, f64)> {
    let line =
        |line: &str| line.rsplit_once(' ').map(|(stack, count)| (stack.into(), count.parse().unwrap()));
    fs::read_to_string(path).unwrap().lines().filter_map(line).collect()
}

fn by_name(stacks: &[(String, f64)], name: impl Fn(&str) -> Option<String>) -> Shares {
    shares(stacks.iter().map(|(stack, weight)| (stack.split(';').filter_map(&name).collect(), *weight)))
}

/// `Cart.total (shop/cart.py)` becomes `total (cart.py)`.
fn python_name(frame: &str) -> Option<String> {
    let (name, file) = frame.strip_suffix(".py)")?.rsplit_once(" (")?;
    Some(format!("{} ({})", name.rsplit('.').next()?, file.rsplit('/').next()?))
}

/// A block counts as its method, since rbspy has no classes for blocks. Methods written in C are left out.
fn ruby_name(frame: &str) -> Option<String> {
    let label = frame.split(" - ").next().filter(|_| !frame.contains("[c function]"))?;
    Some(
        label
            .rsplit([' ', '#', '.'])
            .next()
            .filter(|name| name.chars().all(|c| c.is_alphanumeric() || "_?!".contains(c)))?
            .into(),
    )
}

/// The recorder hides the frames of lambdas' classes, and sees no thread that is in native code.
fn java_name(frame: &str) -> Option<String> {
    (frame.contains('.')
        && !frame.contains("$$Lambda")
        && !frame.contains("LambdaForm")
        && !frame.starts_with('['))
    .then(|| frame.into())
}

fn run(lab: &Lab, command: &str) -> Option<String> {
    let output = lab.spawn(lab.line(command)).finish();
    output.status.success().then(|| text(&output.stdout))
}

/// The shares by a profiler that pauses the target, or by the JDK's own recorder, and stalltop's under the same names.
fn peer_and_ours(lab: &Lab, shop: &Shop, target: &Process, ours: &Profile) -> Option<[Shares; 2]> {
    let pid = target.id();
    match shop.language {
        Language::Python => {
            run(
                lab,
                &format!(
                    "{} record -p {pid} -d {SECONDS} -r 500 -f raw --nolineno -o peer",
                    tool("py-spy")?.display()
                ),
            )?;
            Some([&folded(&lab.path("peer")), &ours.stacks].map(|stacks| by_name(stacks, python_name)))
        }
        Language::Ruby => {
            let options = "--rate 500 --format collapsed --file peer --raw-file raw --silent";
            run(lab, &format!("{} record -p {pid} -d {SECONDS} {options}", tool("rbspy")?.display()))?;
            let peer = by_name(&folded(&lab.path("peer")), ruby_name);
            let mut ours = by_name(&ours.stacks, |frame| {
                ruby_name(frame).filter(|_| frame.contains(['#', '.']) && !frame.contains("::h"))
            });
            ours.retain(|name, _| peer.contains_key(name));
            Some([peer, ours])
        }
        Language::Java => {
            let [jcmd, jfr] =
                ["jcmd", "jfr"].map(|program| shop.runtime.with_file_name(program).display().to_string());
            let file = lab.path("peer.jfr").display().to_string();
            run(lab, &format!("{jcmd} {pid} JFR.start settings=profile name=peer"))?;
            // The recorder pauses nothing for long, so both can see the same compiled code.
            let ours = lab.conclude(lab.attach(target, &format!("-d {}s", 2 * SECONDS)));
            run(lab, &format!("{jcmd} {pid} JFR.stop name=peer filename={file}"))?;
            let events =
                run(lab, &format!("{jfr} print --events jdk.ExecutionSample --stack-depth 64 {file}"))?;
            let stack = |event: &str| {
                Vec::from_iter(
                    event
                        .lines()
                        .filter(|line| line.contains("line:"))
                        .filter_map(|line| java_name(line.trim().split('(').next()?)),
                )
            };
            let peer = shares(
                events
                    .split("jdk.ExecutionSample")
                    .map(|event| (stack(event), 1.0))
                    .filter(|(stack, _)| stack.iter().any(|name| name == "Shop.library")),
            );
            let in_java = ours.stacks.iter().filter(|(stack, _)| {
                stack.contains("Shop.library") && stack.rsplit(';').nth(1).and_then(java_name).is_some()
            });
            Some([peer, by_name(&Vec::from_iter(in_java.cloned()), java_name)])
        }
        Language::Node => None,
    }
}

/// The largest difference in points, and its function.
fn largest_difference([peer, ours]: [Shares; 2]) -> String {
    let difference = |name: &String| (peer.get(name).unwrap_or(&0.0) - ours.get(name).unwrap_or(&0.0)).abs();
    let worst =
        peer.keys().chain(ours.keys()).max_by(|a, b| difference(a).total_cmp(&difference(b))).unwrap();
    eprintln!("{worst}: {:?} by the peer, {:?} by stalltop", peer.get(worst), ours.get(worst));
    format!("{:.1}", difference(worst))
}

fn start(lab: &Lab, shop: &Shop, mode: &str) -> Process {
    let target = shop.start(lab, mode);
    target.works(if shop.language == Language::Java { JVM_WARM_UP_SECONDS } else { WARM_UP_SECONDS });
    target
}

fn record(lab: &Lab, target: &Process) -> Profile {
    lab.conclude(lab.attach(target, &format!("-d {SECONDS}s")))
}

/// How many points slower the target is than under a stalltop that may not read its memory.
fn slowdown(labs: [&Lab; 2], target: &Process) -> f64 {
    let speed = |lab: &Lab| {
        let recorder = lab.attach(target, "");
        thread::sleep(Duration::from_millis(500));
        // The time runs from one dot to another.
        let next_dot = || {
            let dots = target.output().len();
            support::until(|| {
                Some(target.output().len())
                    .filter(|&now| now > dots)
                    .map(|now| (now, Instant::now()))
                    .ok_or("a dot".into())
            })
        };
        let (first, start) = next_dot();
        thread::sleep(SLOWDOWN_TIME);
        let (last, end) = next_dot();
        lab.interrupt(recorder);
        (last - first) as f64 / (end - start).as_secs_f64()
    };
    median(
        (0..SLOWDOWN_ROUNDS)
            .map(|_| labs.map(speed))
            .map(|[reading, native]| (native / reading - 1.0) * 100.0)
            .collect(),
    )
    .unwrap()
}

fn version(shop: &Shop) -> String {
    let option = if shop.language == Language::Java { "-version" } else { "--version" };
    let output = Command::new(&shop.runtime).arg(option).output().unwrap();
    let said = text(&output.stdout) + &text(&output.stderr);
    let number =
        said.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| word.contains('.')).unwrap();
    let system = if shop.runtime.starts_with("/usr") { ", the system's" } else { "" };
    format!("{:?} {number}{system} {}", shop.language, shop.flags).trim_end().into()
}

fn main() {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    println!("| runtime | error of the split | whole, % | from the peer | cost, % |\n|---|---|---|---|---|");
    let is_wanted = |text: &str| wanted.is_empty() || wanted.iter().any(|word| text.contains(word));
    let shops = Language::ALL.into_iter().flat_map(Language::versions);
    for shop in shops.filter(|shop| is_wanted(&shop.runtime.to_string_lossy())) {
        let lab = Lab::new(Level::Own);
        let split = record(&lab, &start(&lab, &shop, "split"));
        let share = |caller| {
            split.seconds(&[&shop.language.frame(caller)]) / split.seconds(&[&shop.language.frame("split")])
                * 100.0
        };
        let error = [("sixty", 60.0), ("thirty", 30.0), ("ten", 10.0)]
            .map(|(caller, truth)| (share(caller) - truth).abs())
            .into_iter()
            .fold(0.0, f64::max);

        let target = start(&lab, &shop, "library");
        let library = record(&lab, &target);
        let steady = lab.selection(&format!("--from {}s", SECONDS / 2));
        let difference =
            peer_and_ours(&lab, &shop, &target, &library).map_or("no peer".into(), largest_difference);
        let whole = library.number("/samples/whole_pct");
        println!(
            "| {} | {error:.1} | {whole:.1} | {difference} | {:.1} |",
            version(&shop),
            steady.number("/cost_pct")
        );
    }
    println!("\n| runtime | slowdown, points |\n|---|---|");
    for shop in Language::ALL.into_iter().filter_map(Language::usual).filter(|_| is_wanted("slowdown")) {
        let lab = Lab::new(Level::Own);
        // The target and stalltop get a CPU each.
        pin(1);
        let target = start(&lab, &shop, "library");
        pin(0);
        let slowdown = slowdown([&lab, &Lab::new(Level::Own).without_memory_reads()], &target);
        println!("| {} | {slowdown:.1} |", version(&shop));
    }
}
