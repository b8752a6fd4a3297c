use super::*;
use crate::model::Switch;

/// No process has this id.
const PID: Pid = Pid(i32::MAX - 1);
const FIRST: Tid = Tid(PID.0);
const SECOND: Tid = Tid(i32::MAX);

/// The changes that `records` make to a process of two threads. The time of each is its place.
fn changes(records: Vec<EventKind>) -> Vec<String> {
    let mut table = ProcessTable::new(&[], None);
    table.has_records = true;
    for tid in [FIRST, SECOND] {
        table.apply(&EventKind::Fork { parent_pid: PID, parent_tid: FIRST, pid: PID, tid }.at(Nanos::ZERO));
    }
    table.changes.clear();
    let records = Vec::from_iter((1..).zip(records).map(|(time, record)| record.at(Nanos(time))));
    table.preview(&records);
    for record in &records {
        table.apply(record);
    }
    let name = |tid| if tid == FIRST { "first" } else { "second" };
    let describe = |change| match change {
        Change::ThreadAdded { tid, arrival, .. } => Some(format!("{} {arrival:?}", name(tid))),
        Change::ThreadEnded { tid, time, is_readable } => {
            Some(format!("{} ends at {}{}", name(tid), time.0, if is_readable { "" } else { ", unread" }))
        }
        Change::ProcessEnded { time, .. } => Some(format!("process ends at {}", time.0)),
        _ => None,
    };
    table.changes.into_iter().filter_map(describe).collect()
}

#[test]
fn a_process_ends_with_its_last_thread() {
    let exits = [SECOND, FIRST].map(|tid| EventKind::Exit { tid });
    assert_eq!(changes(exits.into()), ["second ends at 1", "first ends at 2", "process ends at 2"]);
}

#[test]
fn a_main_thread_that_ends_before_its_sibling_is_read_a_last_time() {
    let exits = [FIRST, SECOND].map(|tid| EventKind::Exit { tid });
    assert_eq!(changes(exits.into()), ["first ends at 1", "second ends at 2", "process ends at 2"]);
}

#[test]
fn a_thread_that_execs_changes_its_id_at_its_first_record_and_is_no_newborn() {
    let switch = Observation::Switch { tid: FIRST, switch: Switch::Preempted };
    let records = vec![EventKind::Exit { tid: FIRST }, switch.into(), EventKind::Exec { pid: PID }];
    assert_eq!(changes(records), ["first ends at 1, unread", "second ends at 2", "first Renamed"]);
}

#[test]
fn the_record_of_an_exec_alone_does_the_same() {
    let records = vec![EventKind::Exit { tid: FIRST }, EventKind::Exec { pid: PID }];
    assert_eq!(changes(records), ["first ends at 1, unread", "second ends at 2", "first Renamed"]);
}

#[test]
fn a_living_process_outlives_its_last_known_thread() {
    let pid = proc::own_pid();
    let mut table = ProcessTable::new(&[pid], None);
    table.apply(&EventKind::Fork { parent_pid: pid, parent_tid: FIRST, pid, tid: SECOND }.at(Nanos::ZERO));
    table.end(SECOND, Nanos(1));
    assert_eq!(Vec::from_iter(table.living().map(|(tid, _)| tid)), [pid.main_thread()]);
    assert!(matches!(table.changes.back(), Some(Change::ThreadAdded { arrival: Arrival::Renamed, .. })));
}

#[test]
fn of_shared_events_only_the_records_of_the_target_and_its_descendants_pass() {
    let mut table = ProcessTable::new(&[], None);
    table.has_records = true;
    let fork = |parent_pid: Pid, pid: Pid| EventKind::Fork {
        parent_pid,
        parent_tid: parent_pid.main_thread(),
        pid,
        tid: pid.main_thread(),
    };
    table.apply(&fork(PID, PID).at(Nanos::ZERO));
    table.sees_other_processes = true;
    let [child, stranger, strangers_child] = [2, 3, 4].map(|below| Pid(i32::MAX - below));
    let records = |pid: Pid| {
        let tid = pid.main_thread();
        [
            EventKind::Exec { pid },
            EventKind::Named { pid, tid, name: "cc".into() },
            Observation::Switch { tid, switch: Switch::In }.into(),
        ]
    };
    let mut passes = |record: EventKind| table.apply(&record.at(Nanos(1)));
    assert!(passes(fork(PID, child)) && !passes(fork(stranger, strangers_child)));
    assert_eq!(records(child).map(&mut passes), [true; 3]);
    assert_eq!(records(stranger).map(&mut passes), [false; 3]);
    assert_eq!(records(strangers_child).map(&mut passes), [false; 3]);
    assert_eq!(table.processes(), [child, PID]);
}
