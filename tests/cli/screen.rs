//! The live screen in a pseudo-terminal.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::support::{Lab, Level, Terminal, is_running, states, text, until, until_true};

const ESC: &str = "\x1b";

fn lab(level: Level) -> Lab {
    let lab = Lab::new(level);
    lab.build("tree", &[]);
    lab
}

/// The launched program's id, from the header.
fn launched(terminal: &mut Terminal) -> u32 {
    terminal.shows(&["live"]).split(['(', ')']).nth(1).unwrap().parse().unwrap()
}

#[test]
fn launch_zoom_search_snapshot_compare_and_quit() {
    let lab = lab(Level::Own);
    let mut terminal = Terminal::open(&lab, "-- ./tree");
    let child = launched(&mut terminal);
    terminal.shows(&["left_leaf", "right_leaf", "!growing"]);
    terminal.press("o").shows(&[&format!("growing as {child}")]);
    terminal.press("2/branch\r").shows(&["branch matches", "▶branch", "left_leaf"]);
    terminal.press("\r").shows(&["zoomed", "right_leaf", "!left_leaf"]);
    terminal.press(ESC).shows(&["left_leaf", "!zoomed"]);
    terminal.press("c").shows(&["no snapshot to compare with"]);
    terminal.press("s").shows(&["saved tree-"]);
    terminal.press("c").shows(&["A is tree-", "B/A"]);
    terminal.press("?").resize(160, 48).shows(&["Move around", "Figures", "This recording", "q quit"]);
    assert!(terminal.press("q").finish().success());
    assert!(!is_running(child));

    let [file] = &lab.snapshots()[..] else { panic!("{:?}", lab.snapshots()) };
    terminal.shows(&[&format!("saved {file}")]);
    assert!(lab.profile(file).seconds(&["main;branch;right_leaf"]) > 0.0);
    fs::remove_file(lab.path("tree")).unwrap();
    for (files, shown) in [(file.clone(), "whole run, all threads"), (format!("{file} {file}"), "B/A")] {
        let mut viewer = Terminal::open(&lab, &format!("view {files}"));
        viewer.shows(&[shown, "right_leaf"]);
        assert!(viewer.press("q").finish().success());
    }
}

#[test]
fn a_click_zooms_into_a_frame() {
    let lab = lab(Level::Own);
    let mut terminal = Terminal::open(&lab, "-- ./tree");
    terminal.shows(&["left_leaf", "right_leaf"]);
    let screen = terminal.press("2 ").shows(&["paused", "Enter zoom", "q quit"]);
    let (row, line) = screen.lines().enumerate().find(|line| line.1.contains("left_leaf")).unwrap();
    let column = line[..line.find("left_leaf").unwrap()].chars().count();
    terminal.press(&format!("\x1b[<0;{};{}M", column + 1, row + 1)).shows(&[
        "zoomed",
        "▶left_leaf",
        "!right_leaf",
    ]);
}

#[test]
fn the_demo_loads_its_three_endpoints() {
    let lab = Lab::new(Level::User);
    let mut terminal = Terminal::open(&lab, "demo");
    let server = launched(&mut terminal);
    terminal.shows(&["worker-3", "Latency: requests", "p99"]);
    for function in ["lookup", "sign_receipt", "apply_discounts"] {
        terminal.finds(function);
    }
    terminal.shows(&["!failed"]);
    assert!(terminal.press("q").finish().success() && !is_running(server));
}

#[test]
fn the_end_of_an_attached_process_is_shown() {
    let lab = lab(Level::Own);
    let target = lab.start("tree");
    let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
    terminal.shows(&[&format!("tree ({})", target.id()), "live"]);
    drop(target);
    terminal.shows(&["tree has ended"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn every_way_out_restores_the_terminal_and_ends_the_command() {
    let lab = Lab::new(Level::Own);
    let ways: [fn(&mut Terminal); 5] = [
        |terminal| _ = terminal.press("q"),
        |terminal| _ = terminal.press("/\x03"),
        |terminal| terminal.process.signal(Signal::TERM),
        |terminal| terminal.process.signal(Signal::INT),
        |terminal| terminal.process.signal(Signal::HUP),
    ];
    for leave in ways {
        // Tests that run under nohup ignore SIGHUP, and stalltop would rightly go on ignoring it.
        let command = lab.after("env --default-signal", ":", "-- sleep 600");
        let mut terminal = Terminal::xterm(&lab, command);
        let child = launched(&mut terminal);
        leave(&mut terminal);
        assert!(terminal.finish().success() && !is_running(child));
    }
}

#[test]
fn the_screen_outlives_its_target_so_that_the_run_can_be_saved() {
    let lab = Lab::new(Level::Own);
    let mut terminal = Terminal::open(&lab, "-- sh -c 'echo oops >&2; exit 7'");
    terminal.shows(&["ended with status 7"]);
    terminal.press("os").shows(&["oops", "saved sh-"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn a_closed_terminal_saves_the_run_and_ends_stalltop_and_its_command() {
    let lab = Lab::new(Level::Own);
    let mut terminal = Terminal::open(&lab, "-- sleep 600");
    let child = launched(&mut terminal);
    assert!(terminal.hang_up().wait().success() && !is_running(child));
    assert_eq!(lab.profile(&lab.snapshots()[0]).report["name"], "sleep");
}

#[test]
fn ctrl_z_gives_the_terminal_back_and_leaves_the_target_running() {
    let lab = lab(Level::Locked);
    let mut terminal = Terminal::open(&lab, "-F 1000 -- ./tree");
    let child = launched(&mut terminal);
    let own = terminal.process.id();
    for _ in 0..10 {
        terminal.shows(&["left_leaf", "q quit"]);
        terminal.press("\x1a");
        until(|| {
            (states(own).chars().all(|state| state == 'T') && terminal.is_as_found())
                .then_some(())
                .ok_or(states(own))
        });
        assert!(!states(child).contains(['t', 'T']));
        terminal.process.signal(Signal::CONT);
        until_true("the screen", || !terminal.is_as_found());
    }
    terminal.shows(&["left_leaf", "q quit"]);
    assert!(terminal.press("q").finish().success());
}

#[test]
fn with_a_read_only_working_directory_the_snapshot_goes_elsewhere() {
    let lab = Lab::new(Level::User);
    fs::create_dir(lab.path("sealed")).unwrap();
    fs::set_permissions(lab.path("sealed"), fs::Permissions::from_mode(0o555)).unwrap();
    let mut command = lab.stalltop("-- sleep 600");
    command.current_dir(lab.path("sealed"));
    let mut terminal = Terminal::run(&lab, command);
    terminal.shows(&["live"]);
    terminal.press("s").shows(&[&lab.path("sleep-").display().to_string()]);
    terminal.press("c").shows(&["A is sleep-"]);
    assert_eq!(lab.profile(&lab.snapshots()[0]).report["name"], "sleep");
}

#[test]
fn poor_terminals_get_only_what_they_can_show_and_keep_the_cursor() {
    let lab = lab(Level::Own);
    lab.record("-- ./tree 4");
    // The environment, whether the screen is ASCII, and how many colours it may use.
    for (environment, ascii, colours) in [
        ("TERM=linux LANG=C.UTF-8", true, 16),
        ("TERM=tmux-256color LANG=C.UTF-8", false, 256),
        ("TERM=screen LANG=C", true, 16),
        ("TERM=xterm-256color COLORTERM=truecolor LANG=C.UTF-8 NO_COLOR=1", false, 0),
    ] {
        let mut command = lab.stalltop("view out.stall");
        command.envs(environment.split(' ').filter_map(|pair| pair.split_once('=')));
        let mut terminal = Terminal::run(&lab, command);
        terminal.shows(&["left_leaf"]);
        terminal.press("2/left\r").shows(&[if ascii { ">left_leaf" } else { "▶left_leaf" }, "Enter zoom"]);
        let screen = terminal.screen().clone();
        let cells = || {
            (0..24)
                .flat_map(|row| (0..80).map(move |column| (row, column)))
                .filter_map(|(row, column)| screen.cell(row, column))
        };
        // In ASCII, the arrow in a fold's label is a `>` too, but a space follows it.
        let is_cursor = |(cell, next): &(&vt100::Cell, &vt100::Cell)| {
            [">", "▶"].contains(&cell.contents()) && next.contents() == "l"
        };
        let (cursor, _) = cells().zip(cells().skip(1)).find(is_cursor).unwrap();
        assert!(cursor.inverse() && cursor.fgcolor() == vt100::Color::Default, "{environment}");
        let used = cells().flat_map(|cell| [cell.fgcolor(), cell.bgcolor()]).map(|colour| match colour {
            vt100::Color::Default => 0,
            vt100::Color::Idx(..16) => 16,
            vt100::Color::Idx(_) => 256,
            vt100::Color::Rgb(..) => 1 << 24,
        });
        assert_eq!((terminal.raw.is_ascii(), used.max()), (ascii, Some(colours)), "{environment}");
    }
}

#[test]
fn the_targets_control_codes_never_reach_the_terminal() {
    let lab = Lab::new(Level::Own);
    lab.build("hostile", &[]);
    let mut terminal = Terminal::open(&lab, "-- ./hostile");
    terminal.shows(&["ended", "evil\\x1b[5m", "a\\x1b]0;"]);
    terminal.press("o").shows(&["plain words"]);
    let raw = text(&terminal.raw);
    assert!(!["\x1b]", "\x07", "\x1b[5m", "\u{9b}"].iter().any(|code| raw.contains(code)), "{raw:?}");
}
