//! Whole screens, driven by keys, on synthetic recordings.

mod flames;
mod machine;
mod sharing;
pub(super) mod ui;

use crossterm::event::{KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier};

use self::sharing::imported;
use self::ui::{PLAIN, Ui, has, key};
use super::canvas::Canvas;
use super::data::Baseline;
use super::effect::Effect;
use super::keymap::BINDINGS;
use super::machine::MachineView;
use super::theme::{Colors, Theme};
use super::update;
use crate::loadgen::LoadAdjustment;
use crate::model::fixture::Fixture;
use crate::model::{Ability, Cause, Excerpt, Limitation, Recording, Role, Sampler, StallUnit, Stat};
use crate::process::OutputLines;
use crate::session::{Command, End};

#[test]
fn every_view_is_complete_at_80_by_24() {
    let mut ui = Ui::new(Fixture::server());
    let baseline = Fixture::of(&[("run;handle;Index::lookup", 100), ("run;handle;to_json;libc`memcpy", 300)]);
    update::opened(&mut ui.state, Ok(Baseline::file("before.stall".into(), baseline)));
    insta::assert_snapshot!(["1", "2", "3", "4", "5", "7", "?"].map(|key| ui.press(key)).join("\n"));
}

/// A loop that waits for memory, and one that does not.
fn stalling() -> Recording {
    let mut run = Fixture::new();
    let worker = run.thread(100, 101, "worker-1");
    let block =
        [(Role::Ordinary, 10), (Role::After(Cause::Memory), 250), (Role::Ordinary, 10), (Role::Ordinary, 20)];
    run.spend_in_block(worker, "run;Index::lookup", &block).spend_in_block(
        worker,
        "run;checksum",
        &[(Role::Ordinary, 60)],
    );
    run.spend(worker, "run;libc`memcpy", 140).recorder.meta_mut().machine.arch = "x86_64".into();
    let lines = [
        "fn lookup(&self) {",
        "    for key in keys {",
        "        node = node.next;",
        "        sum += 1;",
        "    }",
        "}",
    ];
    let lines = (9..).zip(lines.map(Into::into)).collect();
    run.recorder
        .listings_mut()
        .sources
        .insert("/src/shop.rs".into(), Excerpt { lines, is_newer: false }.into());
    run.tick().finish()
}

#[test]
fn stalls_show_in_every_view() {
    let mut ui = Ui::new(stalling());
    insta::assert_snapshot!(["1", "2x", "3", "4", "6"].map(|keys| ui.press(keys)).join("\n"));
}

#[test]
fn the_data_pane_ranks_objects_and_leads_to_the_code_that_waits() {
    let mut ui = Ui::new(Fixture::stalled_on_data());
    insta::assert_snapshot!(["6", "l", "j"].map(|keys| ui.press(keys)).join("\n"));
    has(&ui.press("\n"), &["Source: bump", "!Waiting for"]);
    // The cursor of the hottest code has followed to `bump`, which is just below `checksum`.
    has(&ui.press("hhk"), &["Source: checksum", "cached"]);
}

#[test]
fn waits_show_in_every_view() {
    let mut ui = Ui::new(Fixture::waiting());
    insta::assert_snapshot!(
        ["2mm\n", "z", "3mmm\n", "5", "\n", "8", "9j"].map(|keys| ui.press(keys)).join("\n")
    );
}

#[test]
fn holders_files_peers_and_memory_show_in_every_view() {
    let mut ui = Ui::new(Fixture::held_up());
    insta::assert_snapshot!(["1", "4", "8", "l", "\x1b8j"].map(|keys| ui.press(keys)).join("\n"));
    has(&ui.press("\n"), &["waits for 10.0.0.7:443", "charge", "!transfer"]);
    has(&ui.press("z3"), &["waits for work are"]);
}

#[test]
fn a_range_narrows_every_view_and_moves_by_keys_and_clicks() {
    let mut ui = Ui::new(Fixture::waiting());
    has(&ui.press("9j2"), &["5.0 to 6.0 s", "reload"]);
    has(&ui.press("]]"), &["6.0 to 7.0 s", "!reload"]);
    has(&ui.press("{[5"), &["5.5 to 6.0 s", "101"]);
    has(&ui.press("}}\x1b"), &["last 10 s"]);
    ui.press("9");
    has(&ui.click("2 s", MouseButton::Left), &["Time: 2.0 to 2.5 s"]);
}

#[test]
fn the_limit_of_the_slow_calls_moves_and_only_native_frames_are_timed() {
    let mut ui = Ui::new(Fixture::waiting());
    has(&ui.press("5\n"), &["1 from 1.84 ms, against 2000", "!│parse"]);
    has(&ui.press("h"), &["2001 from 918 µs, against 0", "│parse"]);
    has(&ui.press("l"), &["1 from 268 ms"]);
    has(&ui.press("2mm\n⇲d"), &["only native code"]);
    ui.press("k");
    assert!(matches!(update::key(&mut ui.state, key('d')), Some(Effect::Send(Command::Time(_)))));
}

#[test]
fn a_finding_leads_to_its_line_and_the_cursors_follow_each_other() {
    let mut ui = Ui::new(stalling());
    let pointed =
        |screen: String| screen.lines().filter(|row| row.contains('▶')).collect::<Vec<_>>().join("\n");
    has(&pointed(ui.press("f\n")), &["Index::lookup", "node = node.next", "lodsb"]);
    has(&pointed(ui.press(">")), &["13", "!node.next", "nop"]);
    has(&pointed(ui.press("lkk")), &["node = node.next", "lodsb"]);
    has(&ui.press("lj"), &["Source: checksum"]);
    has(&ui.press("3j6"), &["Instructions: memcpy", "None were kept"]);
    has(&ui.press("\x1b"), &["Source: Index::lookup"]);
    has(&pointed(ui.press("1\x1bff")), &["copying"]);
}

#[test]
fn counters_bring_their_columns_and_their_unit() {
    let mut run = Fixture::new();
    let access = &mut run.recorder.meta_mut().access;
    access.gaps = Default::default();
    access.stall_unit = StallUnit::Slots;
    let worker = run.thread(100, 101, "worker-1");
    let usage = &mut run.spend(worker, "run", 400).recorder.activity(worker).usage;
    for (stat, count) in [
        (Stat::Cycles, 1200),
        (Stat::Instructions, 456),
        (Stat::Countable, 400),
        (Stat::Counted, 200),
        (Stat::BackendStalls, 61),
        (Stat::BackendBase, 100),
        (Stat::FrontendStalls, 13),
        (Stat::FrontendBase, 100),
        (Stat::BranchMisses, 2),
        (Stat::Branches, 100),
    ] {
        usage[stat] = count * 1_000_000;
    }
    let mut ui = Ui::new(run.tick().finish());
    let screen = ui.press("4").split_whitespace().collect::<Vec<_>>().join(" ");
    let figures = [
        "stalled 74.0%",
        "IPC 0.38",
        "back slots 61.0%",
        "GHz ~3.00",
        "branch misses 2.0%",
        "cache misses n/a",
        "counted 50.0%",
    ];
    has(&screen, &figures);
    has(&screen, &["stalls in slots", "!$MISS"]);
}

#[test]
fn zoom_and_cursor_stay_on_their_function_while_the_tree_changes() {
    let mut ui = Ui::new(Fixture::of(&[("main;parse;lex", 60), ("main;write", 40)]));
    has(&ui.press("2jj\n"), &["zoomed", "▶parse", "total 60.0%", "!write"]);
    let later = Fixture::of(&[("main;alloc", 160), ("main;parse;lex", 20), ("main;parse;check", 20)]);
    has(&ui.publish(later), &["▶parse", "│check", "total 20.0%", "!alloc"]);
    has(&ui.press("\x1bh"), &["!zoomed", "▶alloc"]);
}

#[test]
fn frames_keep_their_order_and_colour_when_their_weights_swap() {
    let mut ui = Ui::new(Fixture::of(&[("main;beta", 70), ("main;alpha", 30)]));
    ui.theme.colors = Colors::True;
    ui.press("2");
    let look = |ui: &Ui| {
        (ui.place("alpha") < ui.place("beta"), ["alpha", "beta"].map(|name| ui.buffer[ui.place(name)].bg))
    };
    let before = look(&ui);
    assert_eq!(ui.place("beta").0 - ui.place("alpha").0, 23, "30% of 78 columns");
    ui.publish(Fixture::of(&[("main;alpha", 70), ("main;beta", 30)]));
    assert_eq!(look(&ui), before);
}

#[test]
fn a_search_shows_its_share_and_reaches_frames_too_narrow_to_see() {
    let mut ui =
        Ui::new(Fixture::of(&[("main;big", 997), ("main;rare;needle", 2), ("main;other;needle", 1)]));
    has(&ui.press("2/NEEDLE"), &["matches 0.3%", "!rare"]);
    has(&ui.press("\n"), &["▶needle", "│rare", "total 0.2%"]);
    has(&ui.press("n"), &["▶needle", "│other", "total 0.1%"]);
    has(&ui.press("/qs\n"), &["nothing here matches qs"]);
    assert!(matches!(update::key(&mut ui.state, key('q')), Some(Effect::Quit)));
}

#[test]
fn a_long_trunk_scrolls_away_but_can_be_reached() {
    let trunk: String = (0..40).map(|depth| format!("f{depth};")).collect();
    let mut ui = Ui::new(Fixture::of(&[(&format!("{trunk}left"), 50), (&format!("{trunk}right"), 50)]));
    has(&ui.press("2"), &["│left", "│right", "↑25", "!│all"]);
    has(&ui.press("⇞⇞"), &["▶all", "↓25", "!left"]);
    has(&ui.press("⇲l"), &["▶right"]);
}

#[test]
fn inverting_puts_the_running_function_first() {
    let mut ui = Ui::new(Fixture::server());
    ui.press("2i");
    assert_eq!(ui.place("Index::lookup").1, ui.place("│all").1 + 1);
    assert!(ui.place("handle").1 > ui.place("Index::lookup").1);
}

#[test]
fn a_thread_or_pool_narrows_every_view() {
    let mut ui = Ui::new(Fixture::server());
    has(&ui.press("⇲k\n"), &["thread flusher (200)", "● flusher", "vfs_write", "!lookup"]);
    has(&ui.press("3"), &["vfs_write", "!lookup"]);
    has(&ui.press("\x1b"), &["all threads", "lookup"]);
    has(&ui.press("4g"), &["Pools: 3", "2  worker-*", "108"]);
    has(&ui.press("\n"), &["pool worker-*", "!flush"]);
    has(&ui.press("4g"), &["Processes: 2"]);
    has(&ui.press("g2\x1bt"), &["thread worker-1"]);
    has(&ui.press("T"), &["all threads"]);
}

#[test]
fn threads_sort_by_any_column() {
    let mut ui = Ui::new(Fixture::server());
    let flusher_is_first = |ui: &Ui| ui.place("flusher").1 < ui.place("worker-2").1;
    ui.press("4");
    assert!(!flusher_is_first(&ui));
    has(&ui.press("<"), &["▲NAME"]);
    assert!(flusher_is_first(&ui));
    has(&ui.click("NAME", MouseButton::Left), &["▼NAME"]);
    assert!(!flusher_is_first(&ui));
}

#[test]
fn hot_walks_to_a_caller_and_into_the_flame() {
    let mut ui = Ui::new(Fixture::server());
    ui.press("3l\n");
    assert_eq!(ui.state.hot.cursor.as_ref().map(|function| &*function.name), Some("handle"));
    has(&ui.press("\x1b\n"), &["Flame", "▶handle"]);
}

#[test]
fn the_mouse_switches_views_and_zooms() {
    let mut ui = Ui::new(Fixture::server());
    ui.click("2 Flame", MouseButton::Left);
    has(&ui.click("to_json", MouseButton::Left), &["zoomed", "▶to_json", "!lookup"]);
    has(&ui.click("to_json", MouseButton::Right), &["!zoomed", "lookup"]);
}

#[test]
fn a_pause_holds_the_screen_and_the_window_chooses_the_time() {
    let mut run = Fixture::new();
    let main = run.thread(100, 100, "shop");
    let early = run.spend(main, "early", 400).tick().finish();
    for _ in 0..30 {
        run.spend(main, "late", 100).tick();
    }
    let mut ui = Ui::new(early);
    ui.press("2 ");
    has(&ui.publish(run.finish()), &["paused", "early", "!late"]);
    ui.press(" ");
    has(&ui.publish(run.finish()), &["live", "last 10 s", "late", "!early"]);
    has(&ui.press("w"), &["whole run", "late", "early"]);
}

#[test]
fn output_follows_its_end_until_it_is_scrolled() {
    let mut ui = Ui::new(Fixture::server());
    let lines = |range: std::ops::Range<usize>| {
        Some(OutputLines {
            dropped: range.start,
            lines: range.map(|n| format!("line {n}.").into()).collect(),
        })
    };
    ui.state.output = lines(0..100);
    has(&ui.press("o"), &["line 99.", "!line 70."]);
    has(&ui.press("⇞"), &["line 70.", "!line 99."]);
    ui.state.output = lines(50..150);
    has(&ui.draw(), &["line 70.", "the last 100 of 150"]);
    has(&ui.press("/line 111\n"), &["line 111."]);
    has(&ui.press("⇲"), &["line 149."]);
}

#[test]
fn without_stacks_the_screen_says_why_and_what_to_do() {
    let mut run = Fixture::new();
    let gap =
        Limitation { reason: "perf_event_paranoid is 3".into(), remedy: Some("sudo stalltop -p 100".into()) };
    let access = &mut run.recorder.meta_mut().access;
    access.gaps.extend([Ability::Stacks, Ability::Switches].map(|ability| (ability, gap.clone())));
    access.sampler = Sampler::None;
    run.thread(100, 100, "shop");
    let mut ui = Ui::new(run.tick().finish());
    assert!(update::key(&mut ui.state, key('p')).is_none());
    ui.state.status.offers_ptrace = true;
    has(&ui.draw(), &["paranoid is 3", "sudo stalltop -p 100", "Press p", "!complete"]);
    assert!(matches!(update::key(&mut ui.state, key('p')), Some(Effect::Send(Command::UsePtrace))));
    ui.state.status.end = Some(End::Exited(7));
    has(&ui.draw(), &["ended with status 7"]);
}

#[test]
fn each_palette_keeps_to_its_colours_and_shows_the_cursor() {
    for colors in [Colors::None, Colors::Basic, Colors::Indexed] {
        let mut ui = Ui::new(Fixture::server());
        ui.theme = Theme { colors, ascii: true };
        for keys in ["1", "3", "4", "5", "?", "2j"] {
            let screen = ui.press(keys);
            assert!(screen.is_ascii() && screen.matches('?').count() <= 2, "{screen}");
            for color in ui.buffer.content.iter().flat_map(|cell| [cell.fg, cell.bg]) {
                let needs = match color {
                    Color::Reset => colors,
                    Color::Rgb(..) => Colors::True,
                    Color::Indexed(_) => Colors::Indexed,
                    _ => Colors::Basic,
                };
                assert_eq!(needs, colors);
            }
        }
        assert!(ui.buffer[ui.place(">run")].modifier.contains(Modifier::REVERSED));
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_keys_at_any_size_leave_a_way_out(
        size in (0_u16..170, 0_u16..50),
        presses in proptest::collection::vec(proptest::num::usize::ANY, 0..40),
        which in 0..7,
    ) {
        let keys: Vec<_> = BINDINGS.iter().flat_map(|binding| binding.keys).map(|bound| bound.0).collect();
        let mut ui = Ui::new([Recording::default, Fixture::server, stalling, Fixture::waiting, imported, Fixture::stalled_on_data, machine::all_processes][which as usize]());
        update::opened(&mut ui.state, Ok(Baseline::file("a".into(), Fixture::paced())));
        ui.state.output = Some(OutputLines { dropped: 3, lines: ["漢字".repeat(99).into()].into() });
        ui.area = Rect::new(0, 0, size.0, size.1);
        for press in presses {
let column = (press >> 8) as u16 % 170;
let row = (press >> 24) as u16 % 50;
            let click = MouseEvent { kind: MouseEventKind::Down(MouseButton::Left), column, row, modifiers: KeyModifiers::NONE };
            update::mouse(&mut ui.state, click);
            ui.draw();
            update::key(&mut ui.state, keys[press % keys.len()]);
            ui.draw();
        }
        MachineView::default().draw(&mut Canvas::new(ui.area, PLAIN));
        let screen = ui.press("\x1b");
        assert!(size.0 < 40 || size.1 < 12 || screen.contains("q quit"), "{screen}");
    }
}

#[test]
fn a_load_has_its_cost_its_warning_and_its_keys() {
    let mut ui = Ui::new(Fixture::paced());
    let figures = ["CPU/req 500 µs", "CS/req 2 ", "!ins/req", "rate 200 ", "conns 8 ", "orders 1.20k/s"];
    has(&ui.draw(), &figures);
    has(&ui.draw(), &["A backend may be the limit", "The generator fell behind: it sent 100 of 200"]);
    has(
        &ui.press("5"),
        &["in flight 8", "answers 100 x 200", "service time", "due until answered", "+- load"],
    );
    let effect = update::key(&mut ui.state, key('+'));
    assert!(matches!(effect, Some(Effect::Send(Command::AdjustLoad(LoadAdjustment::Increase)))));

    let mut idle = Ui::new(Fixture::waiting());
    assert!(update::key(&mut idle.state, key('+')).is_none());
    has(&idle.draw(), &["no load is running", "!CPU/req"]);
}
