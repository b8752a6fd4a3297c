use crossterm::event::KeyModifiers;
use ratatui::layout::Rect;

use super::*;
use crate::process::machine::{
    Consumption, CpuShares, DiskUse, MachineFigures, MemoryUse, ProcessDescription, ProcessRow,
};
use crate::tui::canvas::Canvas;
use crate::tui::tests::ui::{PLAIN, has, key, text};

fn process(pid: i32, command: &str, cgroup: &str, cpu: f64, mebibytes: u64) -> ProcessRow {
    let description = ProcessDescription {
        name: command.split(' ').next().unwrap().into(),
        user: "www".into(),
        command: command.into(),
        cgroup: cgroup.into(),
        container: cgroup.contains("docker").then(|| "shop-db".into()),
    };
    let consumption = Consumption {
        cpu: Some(cpu),
        queued: Some(cpu / 4.0),
        disk_wait: Some(if pid == 3 { 40.0 } else { 0.0 }),
        resident_bytes: mebibytes << 20,
        reads: (pid != 4).then_some(0.0),
        writes: (pid != 4).then_some(cpu * 1e5),
        threads: 1,
    };
    ProcessRow { pid: Pid(pid), description, consumption }
}

fn machine() -> MachineView {
    let mut view = MachineView::new("shop-1".into());
    view.scan.processes = vec![
        process(1, "tail java.log", "/system.slice/shop.service", 60.0, 1),
        process(2, "java", "/system.slice/shop.service", 50.0, 2048),
        process(3, "postgres", "/docker/c0de", 70.0, 300),
        process(4, "qemu", "/", 0.0, 20),
    ];
    view.scan.figures = MachineFigures {
        cpus: 2,
        cpu: Some(CpuShares { user: 70.0, system: 22.0, iowait: 1.0, steal: 6.0 }),
        load_average: Some(3.5),
        pressure: [Some(31.0), Some(0.0), Some(12.0)],
        memory: Some(MemoryUse { used: 3 << 30, total: 8 << 30, swapped: 0 }),
        disk: Some(DiskUse { reads: 0.0, writes: 18e6, busy: 45.0 }),
    };
    draw(&mut view, 80);
    view
}

fn draw(view: &mut MachineView, width: u16) -> String {
    let mut canvas = Canvas::new(Rect::new(0, 0, width, 13), PLAIN);
    view.draw(&mut canvas);
    let (buffer, drawn) = canvas.finish();
    view.drawn = drawn;
    text(&buffer)
}

fn press(view: &mut MachineView, keys: &str) -> Option<Decision> {
    keys.chars().find_map(|letter| {
        let decision = view.key(key(letter));
        draw(view, 80);
        decision
    })
}

fn chosen(pid: i32) -> Option<Decision> {
    Some(Decision::Profile(Choice::Process(Pid(pid))))
}

#[test]
fn processes_and_cgroups_are_drawn_below_the_machines_figures() {
    let mut view = machine();
    let processes = draw(&mut view, 80) + &draw(&mut view, 130);
    press(&mut view, "\t");
    insta::assert_snapshot!(processes + &draw(&mut view, 80));
}

#[test]
fn typing_filters_and_prefers_names() {
    let choose = |keys| press(&mut machine(), keys);
    let keys = ["\n", "JAVA\n", "java↓\n", "/qe\n", "x\x1b↓\n", "shop-d\n", "2\n"];
    assert_eq!(keys.map(choose), [3, 2, 1, 4, 1, 3, 2].map(chosen));
    assert_eq!(["nothing\n", "\x1b\x1b"].map(choose), [None, None]);
    assert_eq!(["q", "ja\x03"].map(choose), [Some(Decision::Quit), Some(Decision::Quit)]);
}

#[test]
fn keys_and_clicks_choose_the_column_to_sort_by() {
    let mut view = machine();
    assert_eq!(press(&mut view, ">>>\n"), chosen(2));
    has(&draw(&mut view, 80), &["▼MEM"]);
    let screen = draw(&mut view, 80);
    let heading = screen.lines().nth(5).unwrap();
    let column = heading[..heading.find("PID").unwrap()].chars().count() as u16;
    let kind = MouseEventKind::Down(MouseButton::Left);
    view.mouse(MouseEvent { kind, column, row: 5, modifiers: KeyModifiers::NONE });
    assert_eq!(press(&mut view, "\n"), chosen(4));
}

#[test]
fn a_cgroup_is_chosen_by_its_path_and_the_root_stands_for_all() {
    let choose = |keys| press(&mut machine(), keys);
    let choices = [
        Choice::Cgroup("/system.slice/shop.service".into()),
        Choice::Cgroup("/docker/c0de".into()),
        Choice::All,
        Choice::All,
    ];
    assert_eq!(
        ["\t\n", "\tshop-db\n", "\t⇲\n", "*"].map(choose),
        choices.map(|choice| Some(Decision::Profile(choice)))
    );
}
