//! The Firefox Profiler's processed format.
//!
//! A recording keeps what ran in each interval but not in which order, so the samples are spread over their
//! interval.

use std::collections::BTreeMap;
use std::io::{self, Write};

use fxprof_processed_profile::{
    CategoryColor, CpuDelta, Frame, FrameFlags, FrameInfo, Profile, ReferenceTimestamp, SamplingInterval,
    Timestamp, WeightType,
};
use rustc_hash::FxHashMap;

use super::whole;
use crate::model::{Nanos, Origin, Unit};
use crate::query::{FrameClass, Scope};

fn colour(class: FrameClass) -> CategoryColor {
    match class {
        FrameClass::Code(Origin::Application | Origin::ManagedProgram) => CategoryColor::Yellow,
        FrameClass::Code(Origin::Library | Origin::ManagedPackage) => CategoryColor::LightBlue,
        FrameClass::Code(Origin::Kernel) => CategoryColor::Orange,
        FrameClass::Code(
            Origin::Jit | Origin::Interpreter | Origin::Interpreted | Origin::ManagedRuntime,
        ) => CategoryColor::Green,
        FrameClass::Wait => CategoryColor::Purple,
        FrameClass::Code(Origin::Marker) | FrameClass::RuntimeWork(_) => CategoryColor::Gray,
    }
}

/// The weight that is exported as one sample, since the format has only 32-bit integers.
fn step(scope: &Scope) -> f64 {
    let samples: f64 = scope.entries(scope.series).map(|(entry, _)| f64::from(entry.count)).sum();
    let step = match (scope.unit(), scope.recording.meta.access.frequency) {
        (Unit::Nanoseconds, hertz @ 1..) => 1e9 / f64::from(hertz),
        (Unit::Bytes, _) => 1.0,
        _ => scope.total() / samples.max(1.0),
    };
    if scope.unit() == Unit::Bytes {
        step
    } else {
        step.max(scope.total() / f64::from(i32::MAX)).max(f64::MIN_POSITIVE)
    }
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let recording = scope.recording;
    let meta = &scope.recording.meta;
    let step = step(scope);
    let started = ReferenceTimestamp::from_millis_since_unix_epoch(meta.started as f64 * 1e3);
    let period =
        SamplingInterval::from_nanos(if scope.is_time() { (step as u64).max(1) } else { Nanos::millis(1).0 });
    let mut profile = Profile::new(&format!("{}: {}", meta.name, scope.measure()), started, period);
    profile.set_symbolicated(true);
    let mut processes = FxHashMap::default();
    let mut threads = FxHashMap::default();
    let mut categories = BTreeMap::new();
    let at = |nanos: f64| Timestamp::from_nanos_since_reference(nanos as u64);
    for interval in scope.intervals {
        let mut entries = Vec::from_iter(scope.during(interval).entries(scope.series));
        entries.sort_by_key(|(entry, _)| entry.task);
        for entries in entries.chunk_by(|a, b| a.0.task == b.0.task) {
            let task = &recording.tasks[entries[0].0.task];
            // The rounding error is carried to the thread's next sample, so that totals stay right.
            let (thread, rest) = threads.entry(entries[0].0.task).or_insert_with(|| {
                let main = recording
                    .tasks
                    .rows()
                    .find(|main| main.key.tid == task.pid.main_thread())
                    .unwrap_or(task);
                let process = *processes
                    .entry(task.pid)
                    .or_insert_with(|| profile.add_process(&main.name, task.pid.0.cast_unsigned(), at(0.0)));
                let thread = profile.add_thread(
                    process,
                    task.key.tid.0.cast_unsigned(),
                    at(0.0),
                    main.key == task.key,
                );
                profile.set_thread_name(thread, &task.name);
                profile.set_thread_samples_weight_type(
                    thread,
                    if scope.unit() == Unit::Bytes { WeightType::Bytes } else { WeightType::Samples },
                );
                (thread, 0.0)
            });
            let total: f64 = entries.iter().map(|(_, weight)| weight).sum();
            let mut before = 0.0;
            let length = if recording.has_duration() {
                interval.length().0 as f64
            } else {
                total / step * period.nanos() as f64
            };
            for &(entry, weight) in entries {
                let mut frames = Vec::from_iter(scope.visible_functions(entry.stack).map(|function| {
                    let function = &recording.functions[function];
                    let class = FrameClass::of(function);
                    let category = *categories
                        .entry(class)
                        .or_insert_with(|| profile.add_category(class.label(), colour(class)));
                    FrameInfo {
                        frame: Frame::Label(profile.intern_string(&function.name)),
                        category_pair: category.into(),
                        flags: FrameFlags::empty(),
                    }
                }));
                frames.reverse();
                let stack = profile.intern_stack_frames(*thread, frames.into_iter());
                let count = whole(weight / step, rest);
                before += weight;
                let cpu = CpuDelta::from_nanos(if scope.is_cpu_time() { weight as u64 } else { 0 });
                if count > 0.0 {
                    profile.add_sample(
                        *thread,
                        at(interval.start.0 as f64 + before / total * length),
                        stack,
                        cpu,
                        count as i32,
                    );
                }
            }
        }
    }
    Ok(serde_json::to_writer(out, &profile)?)
}
