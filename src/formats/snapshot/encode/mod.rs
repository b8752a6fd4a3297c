//! Turns a recording into records. Each is written as soon as it is made, so saving takes little memory.

mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use itertools::Itertools;

pub use self::timeline::timeline;
use super::enums;
use super::records::CheckedWriter;
use super::schema::{self, BATCH_ROWS, Record};
use crate::model::{
    Access, AccessedData, Endpoint, Frame, Function, LabelSet, Listings, Location, Lock, Machine, Marker,
    Meta, Module, Origin, Recording, Role, Sampler, Series, Site, StackId, StackNode, Task, Text, Tracer,
    Trigger, Unnamed,
};

pub fn description(meta: &Meta, out: &mut CheckedWriter) -> io::Result<()> {
    let stored = schema::Meta {
        name: meta.name.to_string(),
        exit_status: meta.exit_status,
        pids: meta.pids.iter().map(|pid| pid.0).collect(),
        command: meta.command.iter().map(Text::to_string).collect(),
        started: meta.started,
        version: meta.version.to_string(),
        machine: machine(&meta.machine),
        settings: meta.settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        access: access(&meta.access),
        allowed_cpus: meta.allowed_cpus.clone(),
        notices: meta.notices.iter().map(Text::to_string).collect(),
        refusals: meta.refusals.iter().map(refusal).collect(),
        trigger: meta.trigger.as_ref().map(trigger),
    };
    out.write([Record::Label(meta.label.to_string()), Record::Note(meta.note.to_string())])?;
    out.write([Record::Meta(stored.into())])
}

pub fn tables(recording: &Recording, out: &mut CheckedWriter) -> io::Result<()> {
    out.write(recording.series.iter().map(series))?;
    out.write(recording.modules.rows().map(module))?;
    out.write(recording.functions.rows().map(function))?;
    write_frames(recording, out)?;
    out.write(recording.stacks.iter().chunks(BATCH_ROWS).into_iter().map(stacks))?;
    out.write(recording.tasks.rows().map(task))?;
    out.write(recording.locks.rows().map(lock))?;
    out.write(recording.endpoints.rows().map(endpoint))?;
    out.write(recording.data.rows().map(accessed_data))?;
    out.write(recording.label_sets.iter().map(label_set))
}

pub fn code(listings: &Listings, out: &mut CheckedWriter) -> io::Result<()> {
    // Sorting makes the file the same whatever the order of the hash map.
    let routines = listings.routines.iter().sorted_by_key(|(start, _)| {
        let start = location(**start);
        (start.kind, start.module, start.address, start.generation)
    });
    for (&start, code) in routines {
        let stored = schema::Routine { start: location(start), machine_code: code.to_vec() };
        out.write([Record::Routine(stored)])?;
    }
    for (path, excerpt) in &listings.sources {
        let lines = excerpt.lines.iter().map(|(&number, text)| (number, text.to_string())).collect();
        let stored = schema::Excerpt { path: path.to_string(), is_newer: excerpt.is_newer, lines };
        out.write([Record::Excerpt(stored)])?;
    }
    Ok(())
}

fn machine(machine: &Machine) -> schema::Machine {
    let cpus = machine.topology.iter();
    schema::Machine {
        host: machine.host.to_string(),
        kernel: machine.kernel.to_string(),
        arch: machine.arch.to_string(),
        cpu: machine.cpu.to_string(),
        cpus: machine.cpus,
        topology: cpus
            .map(|cpu| schema::Cpu { number: cpu.number, core: cpu.core, node: cpu.node })
            .collect(),
        caches: machine.caches.map(|caches| schema::Caches { core: caches.core, last: caches.last }),
    }
}

fn access(access: &Access) -> schema::Access {
    let gaps = access.gaps.iter().map(|(ability, gap)| {
        let remedy = gap.remedy.as_ref().map(Text::to_string);
        (ability.key().into(), schema::Limitation { reason: gap.reason.to_string(), remedy })
    });
    schema::Access {
        sampler: enums::sampler::number(&access.sampler),
        cycles_per_second: if let Sampler::Cycles { per_second } = access.sampler { per_second } else { 0 },
        frequency: access.frequency,
        lowered_from: access.lowered_from,
        uncovered_threads: access.uncovered.0,
        has_uncovered_thread_run: access.uncovered.1,
        event: access.event.as_ref().map(Text::to_string),
        stall_unit: enums::stall_unit::number(&access.stall_unit),
        gaps: gaps.collect(),
        perf_scope: enums::perf_scope::number(&access.perf_scope),
    }
}

fn trigger(trigger: &Trigger) -> schema::Trigger {
    let (from, to) = trigger.moment.unwrap_or_default();
    schema::Trigger {
        name: trigger.name.to_string(),
        time: trigger.time.0,
        from: from.0,
        to: to.0,
        summary: trigger.summary.to_string(),
        finding: trigger.finding.to_string(),
    }
}

fn refusal((refused, reason): (&Tracer, &Text)) -> schema::Refusal {
    schema::Refusal { tracer: tracer(refused), reason: reason.to_string() }
}

fn tracer(tracer: &Tracer) -> schema::Tracer {
    let function = match tracer {
        Tracer::Calls(function) => function.to_string(),
        Tracer::Switches | Tracer::Syscalls | Tracer::Allocations => String::new(),
    };
    schema::Tracer { kind: enums::tracer::number(tracer), function }
}

fn series(series: &Series) -> Record {
    Record::Series(schema::Series {
        name: series.name.to_string(),
        unit: enums::unit::number(&series.unit),
        basis: enums::basis::number(&series.basis),
        provenance: enums::provenance::number(&series.provenance),
        has_stacks: series.has_stacks,
        decimals: series.decimals.into(),
    })
}

fn module(module: &Module) -> Record {
    Record::Module(schema::Module {
        name: module.name.to_string(),
        path: module.path.to_string(),
        build_id: module.build_id.as_ref().map(Text::to_string),
        origin: enums::origin::number(&module.origin),
    })
}

fn function(function: &Function) -> Record {
    Record::Function(schema::Function {
        name: function.name.to_string(),
        module: function.module.to_string(),
        origin: enums::origin::number(&function.origin),
        unnamed: function.unnamed.as_ref().map(enums::unnamed::number),
        marker: if let Some(Unnamed::Marker(kind)) = function.unnamed { Some(marker(kind)) } else { None },
    })
}

fn marker(marker: Marker) -> schema::Marker {
    let wait_reason = if let Marker::Wait(reason) = &marker { enums::wait_reason::number(reason) } else { 0 };
    schema::Marker { kind: enums::marker::number(&marker), wait_reason }
}

/// Writes the frames, after the source files that their lines are in.
fn write_frames(recording: &Recording, out: &mut CheckedWriter) -> io::Result<()> {
    let mut paths = BTreeSet::new();
    for line in recording.frames.rows().flat_map(|frame| frame.lines.iter().flatten()) {
        paths.insert(&line.file);
    }
    let file = |path: &&Text| Record::SourceFile(schema::SourceFile { path: path.to_string() });
    out.write(paths.iter().map(file))?;
    let files: BTreeMap<&Text, u32> = paths.into_iter().zip(1..).collect();

    // A snapshot gets passed around, and must not tell where the host's kernel is loaded.
    let kernel_address = |frame: &Frame| match frame.location {
        Location::Native { module, address } if recording.modules[module].origin == Origin::Kernel => {
            Some(address)
        }
        _ => None,
    };
    let kernel_base = recording.frames.rows().filter_map(kernel_address).min().unwrap_or(0);
    let frames = recording.frames.rows().map(|frame| {
        let place = match kernel_address(frame) {
            Some(address) => frame.location.at(address - kernel_base),
            None => frame.location,
        };
        Record::Frame(schema::Frame {
            location: location(place),
            functions: frame.functions.iter().map(|function| function.0).collect(),
            files: frame.lines.iter().map(|line| line.as_ref().map_or(0, |line| files[&line.file])).collect(),
            lines: frame.lines.iter().map(|line| line.as_ref().map_or(0, |line| line.line)).collect(),
            site: frame.site.zip(frame.location.address()).map(|(found, address)| site(found, address)),
            tier: frame.tier.as_ref().map(enums::tier::number),
        })
    });
    out.write(frames)
}

fn location(location: Location) -> schema::Location {
    let empty = schema::Location::default();
    match location {
        Location::Native { module, address } => {
            schema::Location { kind: schema::Location::NATIVE, module: module.0, address, ..empty }
        }
        Location::Jit { module, address, generation } => {
            schema::Location { kind: schema::Location::JIT, module: module.0, address, generation, ..empty }
        }
        Location::Managed(id) => schema::Location { kind: schema::Location::MANAGED, address: id, ..empty },
        Location::Named(id) => schema::Location { kind: schema::Location::NAMED, function: id.0, ..empty },
        Location::Marker(kind) => {
            schema::Location { kind: schema::Location::MARKER, marker: Some(marker(kind)), ..empty }
        }
    }
}

fn site(site: Site, frame_address: u64) -> schema::Site {
    let routine = frame_address.wrapping_sub(site.routine);
    let distance = |offset: u32| routine.wrapping_sub(offset.into()).cast_signed();
    schema::Site {
        routine,
        block: distance(site.block),
        culprit: distance(site.culprit),
        ordinary: site.ordinary.into(),
        loads: site.loads.into(),
        role: enums::role::number(&site.role),
        cause: match &site.role {
            Role::After(cause) | Role::Within(cause) => enums::cause::number(cause),
            Role::Ordinary | Role::Unclear => 0,
        },
        pattern: enums::code_pattern::number(&site.pattern),
        target: site.target.map(|target| schema::BranchTarget {
            offset: distance(target.offset),
            branch: target.branch.map(|branch| schema::Branch {
                offset: distance(branch.offset),
                block: distance(branch.block),
            }),
        }),
    }
}

fn stacks<'a>(batch: impl Iterator<Item = (StackId, &'a StackNode)>) -> Record {
    let mut columns = schema::Stacks::default();
    for (id, node) in batch {
        columns.caller_distances.push(node.caller.map_or(0, |caller| id.0 - caller.0));
        columns.frames.push(node.frame.0);
    }
    Record::Stacks(columns)
}

fn task(task: &Task) -> Record {
    Record::Task(schema::Task {
        pid: task.pid.0,
        tid: task.key.tid.0,
        name: task.name.to_string(),
        start: task.key.start.0,
        end: task.end.map(|end| end.0),
        last_cpu: task.last_cpu,
    })
}

fn lock(lock: &Lock) -> Record {
    let name = lock.name.as_ref().map(Text::to_string);
    Record::Lock(schema::Lock {
        pid: lock.pid.0,
        address: lock.address,
        name,
        kind: enums::lock_kind::number(&lock.kind),
    })
}

fn endpoint(endpoint: &Endpoint) -> Record {
    Record::Endpoint(schema::Endpoint {
        kind: enums::endpoint_kind::number(&endpoint.kind),
        name: endpoint.name.to_string(),
        operation: enums::io_operation::number(&endpoint.operation),
        pid: endpoint.pid.map(|pid| pid.0),
    })
}

fn accessed_data(data: &AccessedData) -> Record {
    Record::AccessedData(schema::AccessedData {
        name: data.object.name.to_string(),
        kind: enums::data_kind::number(&data.object.kind),
        program: data.object.program.to_string(),
        word: data.word.map(|word| schema::SharedWord {
            pid: word.pid.0,
            address: word.address,
            bytes: word.bytes.into(),
            is_write: word.is_write,
            offset: word.offset,
        }),
    })
}

fn label_set(labels: &LabelSet) -> Record {
    Record::LabelSet(schema::LabelSet {
        lock: labels.lock.map(|lock| lock.0),
        data: labels.data.map(|data| data.0),
        latency: labels.latency.map(|bucket| bucket.0.into()),
        endpoint: labels.endpoint.map(|endpoint| endpoint.0),
        blocker: labels.blocker.map(|key| schema::TaskKey { tid: key.tid.0, start: key.start.0 }),
    })
}
