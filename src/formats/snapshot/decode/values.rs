//! Decodes the messages that refer to no row of a table.

use crate::formats::snapshot::{enums, schema};
use crate::model::{
    Ability, Access, Branch, BranchTarget, Caches, CgroupStats, Coverage, Cpu, Endpoint, EndpointKind,
    Function, Histogram, IoOperation, Limitation, Lock, LockKind, Machine, Marker, Meta, MissedEvents,
    Module, Nanos, Neighbour, Neighbours, Origin, Pid, ProcessState, ReportedMetric, Requests, ResidentSize,
    Role, Site, Span, Task, TaskKey, Text, Tid, Tracer, Trigger, WaitReason,
};

pub fn meta(stored: schema::Meta) -> Meta {
    let refusals = stored.refusals.into_iter();
    Meta {
        name: stored.name.into(),
        label: Text::default(),
        note: Text::default(),
        exit_status: stored.exit_status,
        pids: stored.pids.into_iter().map(Pid).collect(),
        command: stored.command.into_iter().map(Text::from).collect(),
        started: stored.started,
        version: stored.version.into(),
        machine: machine(stored.machine),
        settings: stored.settings.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        access: access(stored.access),
        allowed_cpus: stored.allowed_cpus,
        notices: stored.notices.into_iter().map(Text::from).collect(),
        refusals: refusals.filter_map(|it| Some((tracer(it.tracer)?, it.reason.into()))).collect(),
        trigger: stored.trigger.map(trigger),
    }
}

fn trigger(stored: schema::Trigger) -> Trigger {
    Trigger {
        name: stored.name.into(),
        time: Nanos(stored.time),
        moment: (stored.from < stored.to).then_some((Nanos(stored.from), Nanos(stored.to))),
        summary: stored.summary.into(),
        finding: stored.finding.into(),
    }
}

fn machine(stored: schema::Machine) -> Machine {
    let cpus = stored.topology.into_iter();
    Machine {
        host: stored.host.into(),
        kernel: stored.kernel.into(),
        arch: stored.arch.into(),
        cpu: stored.cpu.into(),
        cpus: stored.cpus,
        topology: cpus.map(|cpu| Cpu { number: cpu.number, core: cpu.core, node: cpu.node }).collect(),
        caches: stored.caches.map(|caches| Caches { core: caches.core, last: caches.last }),
    }
}

fn access(mut stored: schema::Access) -> Access {
    let gaps = Ability::ALL.into_iter().filter_map(|(ability, key, _)| {
        let gap = stored.gaps.remove(key)?;
        Some((ability, Limitation { reason: gap.reason.into(), remedy: gap.remedy.map(Text::from) }))
    });
    Access {
        gaps: gaps.collect(),
        sampler: enums::sampler::variant(stored.sampler, stored.cycles_per_second).unwrap_or_default(),
        perf_scope: enums::perf_scope::variant(stored.perf_scope).unwrap_or_default(),
        frequency: stored.frequency,
        lowered_from: stored.lowered_from,
        uncovered: (stored.uncovered_threads, stored.has_uncovered_thread_run),
        event: stored.event.map(Text::from),
        stall_unit: enums::stall_unit::variant(stored.stall_unit).unwrap_or_default(),
    }
}

fn tracer(stored: schema::Tracer) -> Option<Tracer> {
    enums::tracer::variant(stored.kind, stored.function.into())
}

fn origin(number: u32) -> Origin {
    enums::origin::variant(number).unwrap_or(Origin::Library)
}

pub fn module(stored: schema::Module) -> Module {
    Module {
        name: stored.name.into(),
        path: stored.path.into(),
        build_id: stored.build_id.map(Text::from),
        origin: origin(stored.origin),
    }
}

pub fn function(stored: schema::Function) -> Function {
    Function {
        name: stored.name.into(),
        module: stored.module.into(),
        origin: origin(stored.origin),
        unnamed: stored.unnamed.and_then(|why| enums::unnamed::variant(why, stored.marker.and_then(marker))),
    }
}

pub fn marker(stored: schema::Marker) -> Option<Marker> {
    let reason = enums::wait_reason::variant(stored.wait_reason).unwrap_or(WaitReason::Other);
    enums::marker::variant(stored.kind, reason)
}

pub fn site(stored: schema::Site, frame_address: u64) -> Option<Site> {
    let offset = |distance: i64| stored.routine.wrapping_sub(distance.cast_unsigned()) as u32;
    Some(Site {
        routine: frame_address.wrapping_sub(stored.routine),
        block: offset(stored.block),
        culprit: offset(stored.culprit),
        ordinary: stored.ordinary.try_into().ok()?,
        loads: stored.loads.try_into().ok()?,
        role: enums::role::variant(stored.role, enums::cause::variant(stored.cause)).unwrap_or(Role::Unclear),
        pattern: enums::code_pattern::variant(stored.pattern).unwrap_or_default(),
        target: stored.target.map(|target| BranchTarget {
            offset: offset(target.offset),
            branch: target
                .branch
                .map(|branch| Branch { offset: offset(branch.offset), block: offset(branch.block) }),
        }),
    })
}

pub fn task(stored: schema::Task) -> Task {
    Task {
        key: TaskKey { tid: Tid(stored.tid), start: Nanos(stored.start) },
        pid: Pid(stored.pid),
        name: stored.name.into(),
        end: stored.end.map(Nanos),
        last_cpu: stored.last_cpu,
    }
}

pub fn lock(stored: schema::Lock) -> Lock {
    let kind = enums::lock_kind::variant(stored.kind).unwrap_or(LockKind::Futex);
    Lock { pid: Pid(stored.pid), address: stored.address, name: stored.name.map(Text::from), kind }
}

pub fn endpoint(stored: schema::Endpoint) -> Endpoint {
    Endpoint {
        kind: enums::endpoint_kind::variant(stored.kind).unwrap_or(EndpointKind::Pipe),
        name: stored.name.into(),
        operation: enums::io_operation::variant(stored.operation).unwrap_or(IoOperation::Read),
        pid: stored.pid.map(Pid),
    }
}

pub fn process_state(stored: schema::ProcessState) -> ProcessState {
    let resident = ResidentSize { bytes: stored.resident_bytes, anonymous_bytes: stored.anonymous_bytes };
    ProcessState { resident, title: stored.title.map(Text::from) }
}

pub fn span(stored: schema::Span) -> Option<Span> {
    enums::span::variant(stored.kind, stored.name.into())
}

pub fn histogram(stored: schema::Histogram) -> Option<Histogram> {
    if stored.value_steps.len() != stored.counts.len() {
        return None;
    }
    let mut histogram = Histogram::default();
    let mut value = Nanos::ZERO;
    for (step, count) in stored.value_steps.into_iter().zip(stored.counts) {
        value += Nanos(step);
        histogram.record_many(value, count);
    }
    Some(histogram)
}

pub fn requests(stored: schema::Requests) -> Option<Requests> {
    Some(Requests {
        latency: histogram(stored.latency)?,
        service: histogram(stored.service)?,
        errors: stored.errors.into_iter().map(|(kind, count)| (kind.into(), count)).collect(),
        statuses: stored.statuses.into_iter().map(|(status, count)| (status.into(), count)).collect(),
        bytes: stored.bytes,
        due: stored.due,
        sent: stored.sent,
        late: stored.late,
        length: Nanos(stored.length),
        flight: Nanos(stored.flight),
        running: Nanos(stored.running),
        queued: Nanos(stored.queued),
        open: stored.open,
        connections: stored.connections,
        rate: stored.rate.filter(|rate| rate.is_finite()),
        backends: stored.backends.into_iter().map(|it| (Pid(it.pid), it.address.into())).collect(),
    })
}

/// A metric that cannot be judged is left out.
pub fn metric(stored: schema::ReportedMetric) -> Option<ReportedMetric> {
    Some(ReportedMetric {
        name: stored.name.into(),
        better: enums::better::variant(stored.better)?,
        unit: stored.unit.into(),
        value: Some(stored.value).filter(|value| value.is_finite())?,
    })
}

pub fn cgroup(stored: schema::CgroupStats) -> CgroupStats {
    CgroupStats {
        contained: stored.contained,
        quota: stored.quota,
        memory: stored.memory,
        memory_limit: stored.memory_limit,
        delays: std::array::from_fn(|kind| stored.delays.get(&(kind as u32)).copied().map(Nanos)),
    }
}

pub fn neighbours(measured: u64, stored: Vec<schema::Neighbour>) -> Neighbours {
    let neighbour =
        |it: schema::Neighbour| Neighbour { pid: Pid(it.pid), name: it.name.into(), cpu: Nanos(it.cpu) };
    let mut neighbours =
        Neighbours { measured: Nanos(measured), processes: stored.into_iter().map(neighbour).collect() };
    neighbours.keep_busiest();
    neighbours
}

pub fn coverage(stored: schema::Coverage) -> Option<(Tracer, Coverage)> {
    let coverage = Coverage {
        wanted: Nanos(stored.wanted),
        traced: Nanos(stored.traced),
        kept: stored.kept,
        lost: stored.lost,
        cost: Nanos(stored.cost),
        unseen: MissedEvents {
            pause: Nanos(stored.unseen_pause),
            least: stored.unseen_least,
            most: stored.unseen_most,
        },
    };
    Some((tracer(stored.tracer)?, coverage))
}
