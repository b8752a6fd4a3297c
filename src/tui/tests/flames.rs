//! Folds, joined towers, the flame chart, and the menus and notes around them.

use crossterm::event::MouseButton;

use super::ui::{Ui, has};
use crate::model::fixture::Fixture;
use crate::model::{Nanos, Recording, Spike, SpikeSubject};

const EXECUTOR: &str = "libc`start_thread;tokio::run;tokio::task;tokio::poll";

#[test]
fn a_fold_is_one_row_for_the_cursor_and_opens_by_key_or_for_a_match() {
    let stacks = [format!("{EXECUTOR};handle;parse"), format!("{EXECUTOR};handle;reply")];
    let mut ui = Ui::new(Fixture::of(&[(&stacks[0], 300), (&stacks[1], 100)]));
    has(&ui.press("2"), &["│4 frames: start_thread → tokio::poll", "│handle", "!tokio::task"]);
    has(&ui.press("j"), &["▶4 frames", "4 frames are folded into this row"]);
    has(&ui.press("j"), &["▶handle"]);
    has(&ui.press("kF"), &["▶start_thread", "│tokio::task", "!4 frames"]);
    has(&ui.press("F/task\n"), &["▶tokio::task"]);
    has(&ui.press("jjj\n"), &["4 frames", "▶parse", "zoomed"]);
}

#[test]
fn stitched_and_cut_stacks_stand_in_their_tower_with_a_mark() {
    let stacks = [("main;walk;visit", 200), ("main;[stitched];walk;visit", 100), ("[cut];walk;visit", 100)];
    let mut ui = Ui::new(Fixture::of(&stacks));
    let screen = ui.press("2");
    has(&screen, &["~walk", "![stitched]", "![cut]"]);
    assert_eq!(screen.matches("visit").count(), 1, "{screen}");
    has(&ui.press("jj"), &["50% of these stacks were cut or stitched here"]);
    has(&ui.press("3"), &["[stitched]", "[cut]"]);
}

/// A server that compacts once, long before the end.
fn with_a_spike() -> Recording {
    let mut run = Fixture::new();
    let [worker, helper] = [(101, "worker"), (102, "helper")].map(|(tid, name)| run.thread(100, tid, name));
    let (from, to) = (Nanos::millis(5000), Nanos::millis(5500));
    for interval in 0..60 {
        if interval == 10 {
            run.in_order(helper, &[("main;compact;read", 200), ("main;compact;merge", 290)]);
        }
        run.in_order(worker, &[("main;parse", 200), ("main;reply", 150)]).tick();
        if interval == 10 {
            run.recorder.keep_spikes(vec![Spike {
                from,
                to,
                subject: SpikeSubject::Cpu,
                peak: to,
                usual: from,
            }]);
        }
    }
    run.finish()
}

#[test]
fn the_chart_shows_the_last_seconds_of_one_thread_or_those_around_a_spike() {
    let mut ui = Ui::new(with_a_spike());
    insta::assert_snapshot!(["C", "jjh\n", "\x1b\x1b9jC"].map(|keys| ui.press(keys)).join("\n"));
    has(&ui.click("merge", MouseButton::Left), &["▶merge", "a column is 4.81 ms"]);
    has(&ui.press("\x1b]]]]]]]]"), &["kept for the last 10 s and around spikes"]);
    has(&ui.press("C"), &["Flame: 9.0 to 9.5 s"]);
}

#[test]
fn m_lists_the_flames_and_changes_nothing_until_one_is_chosen() {
    let mut ui = Ui::new(Fixture::waiting());
    has(&ui.press("2m"), &["▶CPU time", "where they wait", "wall"]);
    has(&ui.press("j\x1b"), &["Flame: last 10 s"]);
    has(&ui.press("4mj\n"), &["Flame: off-CPU", "summed"]);
}

#[test]
fn help_begins_with_the_keys_of_the_current_view() {
    let mut ui = Ui::new(Fixture::server());
    has(&ui.press("9?"), &["In the Time view", "select a spike", "Move around"]);
    has(&ui.press("2?"), &["In the Flame view", "zoom into the frame", "!select a spike"]);
}

#[test]
fn a_note_has_its_row_for_a_while_and_then_stays_in_the_help() {
    let mut run = Fixture::new();
    let thread = run.thread(1, 1, "main");
    run.recorder.meta_mut().notices.push("the moon is full".into());
    let mut ui = Ui::new(run.finish());
    let mut screen = || ui.publish(run.spend(thread, "main", 100).tick().finish());
    let shown = Vec::from_iter((0..70).map(|_| screen().contains("the moon")));
    assert_eq!(shown, Vec::from_iter((0..70).map(|interval| interval < 30)));
    assert!(ui.draw().lines().nth(22).unwrap().starts_with('╰'));
    ui.area.width = 160;
    has(&ui.press("?"), &["the moon is full"]);
}
