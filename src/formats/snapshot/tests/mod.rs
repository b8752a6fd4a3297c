//! Round trips, and the helpers that take a file apart for the other tests.

mod damaged;
mod newer;
mod stored;

use std::fs;
use std::sync::Arc;

use super::framing::{self, CODE, END, META, REQUIRED, Section, TABLES, TIMELINE, Tag};
use super::schema::{BATCH_ROWS, Record};
use super::{Description, annotate, read, records, write};
use crate::model::fixture::Fixture;
use crate::model::{
    Location, Module, Nanos, Neighbour, Neighbours, Origin, PerfScope, Pid, Recording, Trigger,
};

const HEADER_BYTES: usize = 12;

fn saved(recording: &Recording) -> Vec<u8> {
    let mut file = Vec::new();
    write(recording, &mut file).unwrap();
    file
}

fn opened(file: &[u8]) -> Recording {
    read(&mut &file[..]).unwrap()
}

/// Lets `change` alter the content of each section, and gives the file with correct checksums.
fn with_content(file: &[u8], mut change: impl FnMut(Tag, &mut Vec<u8>)) -> Vec<u8> {
    let (header, mut rest) = file.split_at(HEADER_BYTES);
    let mut changed = header.to_vec();
    while !rest.is_empty() {
        let section = Section::read(&mut rest).unwrap();
        let mut content = section.unpack().unwrap();
        change(section.tag, &mut content);
        framing::write_section(&mut changed, section.tag, section.flags, |out| out.write_all(&content))
            .unwrap();
    }
    changed
}

/// The bytes of each record in a section.
fn split(mut content: &[u8]) -> Vec<&[u8]> {
    std::iter::from_fn(|| (!content.is_empty()).then(|| records::split_off(&mut content).unwrap())).collect()
}

fn with_records(file: &[u8], mut change: impl FnMut(&mut Record)) -> Vec<u8> {
    with_content(file, |_, content| {
        let mut all =
            Vec::from_iter(split(content).into_iter().map(|it| records::parse(it).unwrap().unwrap()));
        all.iter_mut().for_each(&mut change);
        content.clear();
        records::write(content, all).unwrap();
    })
}

fn relabelled(file: &[u8], label: &str, note: &str) -> Vec<u8> {
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&copy, file).unwrap();
    annotate(copy.path(), label, note).unwrap();
    fs::read(&copy).unwrap()
}

#[test]
fn a_recording_comes_back_unchanged() {
    let fixtures = [Fixture::server(), Fixture::waiting(), Fixture::paced(), Fixture::stalled_on_data()];
    for recording in fixtures.into_iter().chain([
        Fixture::interpreted(),
        Fixture::held_up(),
        stored::version_2(),
        Recording::default(),
    ]) {
        assert_eq!(opened(&saved(&recording)), recording);
    }
}

#[test]
fn long_tables_and_tracks_are_written_in_batches() {
    let mut run = Fixture::new();
    let main = run.thread(100, 100, "shop");
    for leaf in 0..BATCH_ROWS + 10 {
        run.spend(main, &format!("main;leaf{leaf}"), 1);
    }
    let recording = run.tick().finish();
    let mut batches = Vec::new();
    let file = with_records(&saved(&recording), |record| match record {
        Record::Stacks(stacks) => batches.push(stacks.frames.len()),
        Record::Entries(entries) => batches.push(entries.tasks.len()),
        _ => {}
    });
    assert_eq!(batches, [BATCH_ROWS, 11, BATCH_ROWS, 10]);
    assert_eq!(opened(&file), recording);
}

#[test]
fn kernel_addresses_are_stored_relative_to_the_lowest() {
    let mut run = Fixture::new();
    let kernel = Module { name: "kernel".into(), path: "".into(), build_id: None, origin: Origin::Kernel };
    let module = run.recorder.add_module(kernel);
    for address in [0xffff_ffff_8100_0040, 0xffff_ffff_8100_0000] {
        run.recorder.frame(Location::Native { module, address });
    }
    let recording = opened(&saved(&run.finish()));
    let addresses = Vec::from_iter(recording.frames.rows().map(|frame| frame.location.address()));
    assert_eq!(addresses, [Some(0x40), Some(0)]);
}

#[test]
fn the_description_is_read_without_the_rest_of_the_file() {
    for file in [stored::VERSION_1, stored::VERSION_2] {
        let mut rest = file;
        assert_eq!(Description::read(&mut rest).unwrap().meta().unwrap(), opened(file).meta);
        assert!(rest.starts_with(&TABLES));
    }
}

#[test]
fn a_new_label_and_note_change_nothing_else() {
    for file in [stored::VERSION_1, stored::VERSION_2] {
        let mut expected = opened(file);
        let meta = Arc::make_mut(&mut expected.meta);
        meta.label = "after".into();
        meta.note = "with the cache".into();
        let changed = relabelled(file, "after", "with the cache");
        assert_eq!(opened(&changed), expected);
        assert_eq!(changed[..HEADER_BYTES], file[..HEADER_BYTES]);

        let description = Description::read(&mut &changed[..]).unwrap();
        assert!(!String::from_utf8_lossy(&description.content).contains("a note"));
    }
}

#[test]
fn a_trigger_the_neighbours_and_the_scope_of_the_events_are_kept() {
    let mut run = Fixture::new();
    let meta = run.recorder.meta_mut();
    meta.access.perf_scope = PerfScope::Cgroup;
    meta.trigger = Some(Trigger {
        name: "cpu>80".into(),
        time: Nanos(900),
        moment: Some((Nanos(100), Nanos(900))),
        summary: "CPU is 95.0%.".into(),
        finding: "The threads are queued.".into(),
    });
    let processes = vec![Neighbour { pid: Pid(9), name: "ffmpeg".into(), cpu: Nanos(700) }];
    run.open.neighbours = Neighbours { measured: Nanos(500), processes };
    let recording = run.tick().finish();
    assert_eq!(opened(&saved(&recording)), recording);
}
