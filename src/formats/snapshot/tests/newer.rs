//! Files as a later release might write them.

use prost::Message;

use super::stored::{VERSION_2, version_2};
use super::*;
use crate::formats::json;
use crate::formats::snapshot::Error;
use crate::model::{
    Basis, CodePattern, DataKind, LabelSet, LabelSetId, LatencyBucket, Marker, Provenance, Role, Sampler,
    SeriesId, Unit, Unnamed, WaitReason,
};
use crate::query::Scope;

const UNKNOWN: u32 = 1000;

#[derive(Message)]
struct NewField {
    #[prost(string, tag = 1000)]
    text: String,
}

fn new_field() -> Vec<u8> {
    NewField { text: "from the future".into() }.encode_to_vec()
}

/// Adds a field to every record that is a message, and a new kind of record to every section.
fn with_new_fields(file: &[u8]) -> Vec<u8> {
    with_content(file, |_, content| {
        let mut changed = new_field();
        for mut record in split(content) {
            if let Some(Record::Label(_) | Record::Note(_)) = records::parse(record).unwrap() {
                changed.extend(record);
                continue;
            }
            let key = prost::decode_length_delimiter(&mut record).unwrap();
            let length = prost::decode_length_delimiter(&mut record).unwrap();
            prost::encode_length_delimiter(key, &mut changed).unwrap();
            prost::encode_length_delimiter(length + new_field().len(), &mut changed).unwrap();
            changed.extend([record, &new_field()].concat());
        }
        *content = changed;
    })
}

/// Adds a section after the first.
fn with_new_section(file: &[u8], flags: u32) -> Vec<u8> {
    let mut rest = file;
    Description::read(&mut rest).unwrap();
    let mut changed = file[..file.len() - rest.len()].to_vec();
    framing::write_section(&mut changed, *b"NEW!", flags, |out| out.write_all(b"from the future")).unwrap();
    [&changed, rest].concat()
}

#[test]
fn unknown_fields_and_records_are_skipped() {
    assert_eq!(opened(&with_new_fields(VERSION_2)), version_2());
}

#[test]
fn an_unknown_section_is_skipped_unless_it_is_required() {
    assert_eq!(opened(&with_new_section(VERSION_2, 0)), version_2());
    assert!(matches!(read(&mut &with_new_section(VERSION_2, REQUIRED)[..]), Err(Error::Newer)));
}

#[test]
fn a_later_version_is_refused() {
    assert!(matches!(read(&mut &b"STALLTOP\x03\0\0\0"[..]), Err(Error::Newer)));
}

#[test]
fn a_new_label_keeps_what_this_release_does_not_know() {
    let newer = |file: &[u8]| with_new_section(&with_new_fields(file), 0);
    let records_of = |file: &[u8]| {
        let mut all = Vec::new();
        with_content(file, |tag, content| match tag {
            META => all.extend(split(content).into_iter().map(<[u8]>::to_vec)),
            _ => all.push([&tag, &content[..]].concat()),
        });
        all.sort();
        all
    };
    let expected = newer(&relabelled(VERSION_2, "after", ""));
    assert_eq!(records_of(&relabelled(&newer(VERSION_2), "after", "")), records_of(&expected));
}

#[test]
fn unknown_stats_delays_abilities_and_flags_are_ignored() {
    let file = with_records(VERSION_2, |record| match record {
        Record::Meta(meta) => _ = meta.access.gaps.insert("telepathy".into(), Default::default()),
        Record::Activity(activity) => activity.usage.extend([[0; 100], [7; 100]].concat()),
        Record::Interval(interval) => _ = interval.cgroup.delays.insert(UNKNOWN, 7),
        Record::Entries(entries) => entries.flags.iter_mut().for_each(|flags| *flags |= 1 << 20),
        _ => {}
    });
    assert_eq!(opened(&file), version_2());
}

#[test]
fn entries_that_differ_only_in_an_unknown_label_add_up() {
    let mut run = Fixture::new();
    let main = run.thread(100, 100, "shop");
    for (bucket, millis) in [(40, 100), (50, 200)] {
        let labels = run.recorder.label_set(LabelSet::of_latency(LatencyBucket(bucket)));
        run.wait(main, "main", WaitReason::Poll, labels, millis);
    }
    // To a reader, a label that it does not know is the same as none.
    let recording = opened(&with_records(&saved(&run.tick().finish()), |record| {
        if let Record::LabelSet(labels) = record {
            labels.latency = None;
        }
    }));
    let waits = recording.intervals[0].track(SeriesId(1)).unwrap().entries.iter();
    assert_eq!(
        Vec::from_iter(waits.map(|entry| (entry.labels, entry.weight))),
        [(LabelSetId::NONE, 300_000_000)]
    );
}

#[test]
fn an_unknown_wait_is_still_a_wait() {
    let recording = opened(&with_records(&saved(&Fixture::waiting()), |record| {
        if let Record::Function(function) = record
            && let Some(marker) = &mut function.marker
        {
            marker.wait_reason = UNKNOWN;
        }
    }));
    let lock = recording.functions.rows().find(|function| &*function.name == "[lock]").unwrap();
    assert_eq!(lock.unnamed, Some(Unnamed::Marker(Marker::Wait(WaitReason::Other))));
}

#[test]
fn a_frame_at_an_unknown_kind_of_location_keeps_its_functions() {
    let recording = opened(&with_records(VERSION_2, |record| match record {
        Record::Frame(frame) => frame.location.kind = UNKNOWN,
        Record::Routine(routine) => routine.start.kind = UNKNOWN,
        _ => {}
    }));
    for (frame, original) in recording.frames.rows().zip(version_2().frames.rows()) {
        assert_eq!(frame.location, Location::Named(original.functions[0]));
        assert_eq!(frame.functions, original.functions);
    }
    json::write(&Scope::whole(&recording), &mut Vec::new()).unwrap();
}

fn make_variants_unknown(record: &mut Record) {
    match record {
        Record::Meta(meta) => {
            meta.access.sampler = UNKNOWN;
            meta.refusals.iter_mut().for_each(|refusal| refusal.tracer.kind = UNKNOWN);
        }
        Record::Series(series) => {
            series.unit = UNKNOWN;
            series.basis = UNKNOWN;
            series.provenance = UNKNOWN;
        }
        Record::Function(function) => {
            function.origin = UNKNOWN;
            function.unnamed = Some(UNKNOWN);
        }
        Record::Frame(frame) => {
            if let Some(site) = &mut frame.site {
                site.role = UNKNOWN;
                site.pattern = UNKNOWN;
            }
        }
        Record::AccessedData(data) => data.kind = UNKNOWN,
        Record::Activity(activity) => {
            activity.timings.iter_mut().for_each(|timing| timing.span.kind = UNKNOWN)
        }
        Record::Interval(interval) => {
            interval.coverage.iter_mut().for_each(|coverage| coverage.tracer.kind = UNKNOWN);
            interval.metrics.iter_mut().for_each(|metric| metric.better = UNKNOWN);
        }
        Record::Spike(spike) => spike.subject = UNKNOWN,
        _ => {}
    }
}

#[test]
fn unknown_variants_fall_back_or_are_left_out_and_no_sample_is_lost() {
    let recording = opened(&with_records(VERSION_2, make_variants_unknown));
    assert_eq!(recording.meta.access.sampler, Sampler::None);
    assert!(recording.meta.refusals.is_empty() && recording.spikes.is_empty());
    for series in &recording.series {
        assert_eq!(
            (series.unit, series.basis, series.provenance),
            (Unit::Count, Basis::Samples, Provenance::Estimated)
        );
    }
    for function in recording.functions.rows() {
        assert_eq!((function.origin, function.unnamed), (Origin::Library, None));
    }
    for site in recording.frames.rows().filter_map(|frame| frame.site) {
        assert_eq!((site.role, site.pattern), (Role::Unclear, CodePattern::Plain));
    }
    assert!(recording.data.rows().all(|data| data.object.kind == DataKind::Heap));
    for (interval, original) in recording.intervals.iter().zip(version_2().intervals) {
        assert_eq!(interval.tracks, original.tracks);
        assert!(interval.coverage.is_empty() && interval.readings.is_empty());
        assert!(interval.activity.iter().all(|(_, activity)| activity.timings.is_empty()));
    }
    json::write(&Scope::whole(&recording), &mut Vec::new()).unwrap();
}
