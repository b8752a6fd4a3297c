//! A large folded file on screen, beside flamelens. Prints the figures in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use support::{Lab, Level, Terminal, median, tool};

const LINES: usize = 500_000;
const FUNCTIONS: u64 = 20_000;
const ROUNDS: usize = 3;
/// As long as it takes to look at a first screen.
const GLANCE: Duration = Duration::from_secs(2);
/// Each changes the screen, in this order.
const KEYS: &str = "2jjj\r\x7f/call_77\rnnN\x7f\x7fij\ri3jj>l\x7f?j?419612";

/// Each stack is the start of an earlier one, with a few more frames. They are in no order.
fn generate() -> String {
    let mut state = 7_u64;
    let mut random = |below: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % below
    };
    let (mut stacks, mut text) = (vec![Vec::from_iter(0..12)], String::new());
    while stacks.len() <= LINES {
        let earlier = &stacks[random(stacks.len() as u64) as usize];
        let depth = 12 + random(17) as usize;
        let mut stack = earlier[..earlier.len().min(depth - 1)].to_vec();
        stack.truncate(stack.len() - (random(3) * random(2) * random(4)) as usize);
        let added = (depth - stack.len()).min(5);
        stack.extend((0..added).map(|_| random(FUNCTIONS) * random(FUNCTIONS) / FUNCTIONS));
        let names =
            Vec::from_iter(stack.iter().map(|id| format!("service::module_{:03}::call_{id}", id % 300)));
        text += &format!("{} {}\n", names.join(";"), 1 + random(1000) / (1 + random(100)));
        stacks.push(stack);
    }
    text
}

/// The seconds until a frame's name is on screen, and the megabytes that took.
fn open(lab: &Lab, program: &str) -> (Terminal, [f64; 2]) {
    let (command, start) = (lab.line(&format!("{program} big.folded")), Instant::now());
    let mut terminal = Terminal::xterm(lab, command);
    terminal.shows(&["::call_"]);
    let seconds = start.elapsed().as_secs_f64();
    let status = procfs::process::Process::new(terminal.process.id() as i32).unwrap().status().unwrap();
    (terminal, [seconds, status.vmhwm.unwrap() as f64 / 1024.0])
}

fn main() {
    let (lab, text, Some(_)) = (Lab::new(Level::Own), generate(), tool("flamelens")) else { return };
    std::fs::write(lab.path("big.folded"), &text).unwrap();
    let (mut starts, mut keys) = (Vec::new(), vec![Vec::new(); KEYS.len()]);
    for _ in 0..ROUNDS {
        let theirs = open(&lab, "flamelens").1;
        let (mut terminal, ours) = open(&lab, concat!(env!("CARGO_BIN_EXE_stalltop"), " view"));
        starts.push([ours[0], ours[0] / theirs[0], ours[1] / theirs[1]]);
        terminal.resize(160, 48);
        std::thread::sleep(GLANCE);
        KEYS.chars().zip(&mut keys).for_each(|(key, times)| times.push(terminal.answer(key)));
    }
    let [seconds, time, memory] =
        [0, 1, 2].map(|at| median(starts.iter().map(|start| start[at]).collect()).unwrap());
    println!(
        "{} MB are on screen after {seconds:.2} s: {time:.2} of flamelens's time, with {memory:.2} of its memory.",
        text.len() / 1_000_000
    );
    let mut keys = Vec::from_iter(keys.into_iter().map(|times| median(times).unwrap()).zip(KEYS.chars()));
    keys.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("The median key takes {:.1} ms, and the slowest {:.1?}.", keys[keys.len() / 2].0, &keys[..5]);
    assert!(time <= 0.25 && keys[0].0 <= 16.0);
}
