//! The records of the intervals and the spikes.

use std::io;

use itertools::Itertools;

use super::tracer;
use crate::formats::snapshot::enums;
use crate::formats::snapshot::records::CheckedWriter;
use crate::formats::snapshot::schema::{self, BATCH_ROWS, Record};
use crate::model::{
    Activity, CgroupStats, Coverage, Entry, Histogram, Interval, Nanos, Neighbour, Recording, ReportedMetric,
    Requests, Slice, Span, Spike, SpikeSubject, TaskId, Text, Timing, Tracer,
};

pub fn timeline(recording: &Recording, out: &mut CheckedWriter) -> io::Result<()> {
    for sealed in &recording.intervals {
        for (series, track) in (0..).zip(&sealed.tracks) {
            let batches = track.entries.iter().chunks(BATCH_ROWS);
            out.write(batches.into_iter().map(|batch| entries(series, batch)))?;
        }
        out.write(sealed.activity.iter().map(activity))?;
        out.write([interval(sealed)])?;
    }
    out.write(recording.spikes.iter().map(spike))
}

fn entries(series: u32, batch: impl Iterator<Item = Entry>) -> Record {
    let mut columns = schema::Entries { series, ..Default::default() };
    let mut previous_stack = 0;
    for entry in batch {
        columns.tasks.push(entry.task.0);
        columns.stack_steps.push(entry.stack.0.wrapping_sub(previous_stack).cast_signed());
        columns.flags.push(entry.flags.0.into());
        columns.label_sets.push(entry.labels.0);
        columns.counts.push(entry.count);
        columns.weights.push(entry.weight);
        previous_stack = entry.stack.0;
    }
    Record::Entries(columns)
}

fn activity((task, activity): &(TaskId, Activity)) -> Record {
    Record::Activity(schema::Activity {
        task: task.0,
        usage: activity.usage.0.into(),
        timings: activity.timings.iter().map(timing).collect(),
        placement: activity.placement.iter().map(|&(cpu, time)| (cpu, time.0)).collect(),
        process: activity.process.as_ref().map(|state| schema::ProcessState {
            resident_bytes: state.resident.bytes,
            anonymous_bytes: state.resident.anonymous_bytes,
            title: state.title.as_ref().map(Text::to_string),
        }),
    })
}

fn timing((timed, timing): (&Span, &Timing)) -> schema::Timing {
    schema::Timing {
        span: span(timed),
        histogram: histogram(&timing.histogram),
        shortest: histogram(&timing.shortest),
        missed: timing.missed,
        nested: timing.nested,
        bytes: timing.bytes,
    }
}

fn span(span: &Span) -> schema::Span {
    let name = match span {
        Span::Call(name) | Span::Syscall(name) => name.to_string(),
        Span::Service | Span::GcPause | Span::Runqueue | Span::Wakeup | Span::Blocked => String::new(),
    };
    schema::Span { kind: enums::span::number(span), name }
}

fn histogram(histogram: &Histogram) -> schema::Histogram {
    let mut columns = schema::Histogram::default();
    let mut previous_value = 0;
    for (value, count) in histogram.buckets() {
        columns.value_steps.push(value.0 - previous_value);
        columns.counts.push(count);
        previous_value = value.0;
    }
    columns
}

fn interval(interval: &Interval) -> Record {
    Record::Interval(Box::new(schema::Interval {
        length: interval.length().0,
        tracks: interval.tracks.len() as u32,
        requests: interval.requests.as_ref().map(requests),
        metrics: interval.readings.iter().map(metric).collect(),
        cgroup: cgroup(&interval.cgroup),
        touched: interval.touched.iter().map(|(data, &bytes)| (data.0, bytes)).collect(),
        coverage: interval.coverage.iter().map(coverage).collect(),
        lost_samples: interval.lost_samples,
        lost_switches: interval.lost_switches,
        cost: interval.cost.0,
        neighbours_measured: interval.neighbours.measured.0,
        neighbours: interval.neighbours.processes.iter().map(neighbour).collect(),
        order: (!interval.order.is_empty()).then(|| order(interval)),
    }))
}

fn order(interval: &Interval) -> schema::Order {
    let micros = |time: Nanos| (time - interval.start).0 / Slice::TIME_UNIT;
    let mut columns = schema::Order::default();
    let mut previous_end = 0;
    for slice in &interval.order {
        columns.tasks.push(slice.task.0);
        columns.stacks.push(slice.stack.0);
        columns.gaps.push(micros(slice.start).wrapping_sub(previous_end).cast_signed());
        columns.lengths.push(micros(slice.end) - micros(slice.start));
        previous_end = micros(slice.end);
    }
    columns
}

fn neighbour(neighbour: &Neighbour) -> schema::Neighbour {
    schema::Neighbour { pid: neighbour.pid.0, name: neighbour.name.to_string(), cpu: neighbour.cpu.0 }
}

fn requests(requests: &Requests) -> schema::Requests {
    let backends = requests.backends.iter();
    let backends =
        backends.map(|(pid, address)| schema::Backend { pid: pid.0, address: address.to_string() });
    schema::Requests {
        latency: histogram(&requests.latency),
        service: histogram(&requests.service),
        errors: requests.errors.iter().map(|(kind, &count)| (kind.to_string(), count)).collect(),
        statuses: requests.statuses.iter().map(|(status, &count)| (status.to_string(), count)).collect(),
        bytes: requests.bytes,
        due: requests.due,
        sent: requests.sent,
        late: requests.late,
        length: requests.length.0,
        flight: requests.flight.0,
        running: requests.running.0,
        queued: requests.queued.0,
        open: requests.open,
        connections: requests.connections,
        rate: requests.rate,
        backends: backends.collect(),
    }
}

fn metric(metric: &ReportedMetric) -> schema::ReportedMetric {
    schema::ReportedMetric {
        name: metric.name.to_string(),
        better: enums::better::number(&metric.better),
        unit: metric.unit.to_string(),
        value: metric.value,
    }
}

fn cgroup(cgroup: &CgroupStats) -> schema::CgroupStats {
    schema::CgroupStats {
        contained: cgroup.contained,
        quota: cgroup.quota,
        memory: cgroup.memory,
        memory_limit: cgroup.memory_limit,
        delays: (0..).zip(cgroup.delays).filter_map(|(kind, delay)| Some((kind, delay?.0))).collect(),
    }
}

fn coverage((covered, coverage): (&Tracer, &Coverage)) -> schema::Coverage {
    schema::Coverage {
        tracer: tracer(covered),
        wanted: coverage.wanted.0,
        traced: coverage.traced.0,
        kept: coverage.kept,
        lost: coverage.lost,
        cost: coverage.cost.0,
        unseen_pause: coverage.unseen.pause.0,
        unseen_least: coverage.unseen.least,
        unseen_most: coverage.unseen.most,
    }
}

fn spike(spike: &Spike) -> Record {
    Record::Spike(schema::Spike {
        from: spike.from.0,
        to: spike.to.0,
        subject: enums::spike_subject::number(&spike.subject),
        span: if let SpikeSubject::Span(timed) = &spike.subject { Some(span(timed)) } else { None },
        peak: spike.peak.0,
        usual: spike.usual.0,
    })
}
