//! The screen on a recording of all processes, and the way back to the list that it was opened from.

use super::ui::{Ui, has, key};
use crate::model::fixture::Fixture;
use crate::model::{Entry, Flags, LabelSetId, Marker, Meta, Nanos, Recording, WaitReason};
use crate::query::{CallTree, Scope};
use crate::tui::effect::Effect;
use crate::tui::update;

/// Two runs of a compiler beside a server, whose stacks begin alike, and a process that never runs.
pub fn all_processes() -> Recording {
    let mut run = Fixture::new();
    run.recorder.meta_mut().settings.insert(Meta::ALL.into(), "true".into());
    run.thread(100, 100, "shop");
    let worker = run.thread(100, 101, "worker-1");
    for pid in [200, 300] {
        let compiler = run.thread(pid, pid, "cc1");
        run.spend(compiler, "main;parse", 150);
    }
    run.spend(worker, "main;parse", 50).spend(worker, "main;serve", 150);
    run.wait(worker, "main;serve", WaitReason::Disk, LabelSetId::NONE, 100);
    let task = run.thread(400, 400, "cron");
    let stack = run.recorder.marker_stack(Marker::Wait(WaitReason::Other));
    let asleep =
        Entry { task, stack, flags: Flags::NONE, labels: LabelSetId::NONE, count: 0, weight: 500_000_000 };
    let waits = run.recorder.recording().waits().unwrap();
    run.recorder.log(Nanos::ZERO, waits, asleep);
    run.tick().finish()
}

#[test]
fn the_flame_of_all_processes_begins_with_their_names() {
    let tree = CallTree::of(&Scope::whole(&all_processes()));
    let leaves = (0..tree.nodes.len()).filter(|&node| tree.nodes[node].own > 0.0).map(|node| {
        let path = Vec::from_iter(tree.path(node).iter().map(|function| function.name.to_string()));
        format!("{} {}", path.join(";"), tree.nodes[node].own / 1e6)
    });
    assert_eq!(Vec::from_iter(leaves), ["cc1;main;parse 300", "shop;main;parse 50", "shop;main;serve 150"]);

    let mut ui = Ui::new(all_processes());
    has(&ui.draw(), &["Processes: 4", "│cc1", "│shop"]);
    has(&ui.press("2t"), &["│shop", "!│cc1"]);
    has(&ui.press("\x1bmm\n"), &["off-CPU", "│shop", "│cron"]);
    has(&ui.press("z"), &["│shop", "!│cron"]);
}

#[test]
fn esc_goes_back_only_once_nothing_is_left_to_undo() {
    let mut ui = Ui::new(all_processes());
    let returns = |ui: &mut Ui| matches!(update::key(&mut ui.state, key('\x1b')), Some(Effect::Return));
    assert!(!returns(&mut ui));
    ui.state.can_return = true;
    has(&ui.press("t"), &["Esc back"]);
    assert_eq!([returns(&mut ui), returns(&mut ui)], [false, true]);
}
