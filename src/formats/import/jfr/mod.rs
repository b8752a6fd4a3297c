//! Java Flight Recorder files, from the JDK or from async-profiler. Each kind of event that has a stack becomes a
//! series.

mod chunk;
mod metadata;
mod stream;

use std::io::Read;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use self::chunk::{Chunk, Value};
use super::events::Import;
use super::{limits, names};
use crate::model::{
    FrameKey, Function, Marker, Nanos, Origin, Pid, Series, SourceLine, StackKey, SummedSamples, TaskId, Tid,
    Unit,
};
use crate::runtime::{JavaAuthorship, java_class_name};

const EXECUTION_SAMPLES: &str = "execution samples";
/// Before Java 16, and under async-profiler, these are the only allocation events. Where a file has the newer ones
/// too, both count the same bytes.
const TLAB_ALLOCATIONS: &str = "allocated by TLAB";
/// This many steps through a chunk take about as long as reading one frame.
const STEPS_PER_FRAME: usize = 8;

/// What an event weighs.
#[derive(Clone, Copy)]
enum Weight {
    One,
    /// The value of this field.
    Samples(&'static str),
    Bytes(&'static str),
    Ticks(&'static str),
}

/// The series of a type of event, and what each such event weighs.
fn series_of(event: &str) -> Option<(&'static str, Weight)> {
    Some(match event {
        "jdk.ExecutionSample" => (EXECUTION_SAMPLES, Weight::One),
        "jdk.NativeMethodSample" => ("native samples", Weight::One),
        "jdk.CPUTimeSample" => ("cpu-time", Weight::Ticks("samplingPeriod")),
        "profiler.WallClockSample" => ("wall samples", Weight::Samples("samples")),
        "jdk.ObjectAllocationSample" => (Series::ALLOCATED, Weight::Bytes("weight")),
        "jdk.ObjectAllocationInNewTLAB" => (TLAB_ALLOCATIONS, Weight::Bytes("tlabSize")),
        "jdk.ObjectAllocationOutsideTLAB" => (TLAB_ALLOCATIONS, Weight::Bytes("allocationSize")),
        "jdk.JavaMonitorEnter" => ("monitor-enter", Weight::Ticks("duration")),
        "jdk.JavaMonitorWait" => ("monitor-wait", Weight::Ticks("duration")),
        "jdk.ThreadPark" => ("park", Weight::Ticks("duration")),
        _ => return None,
    })
}

/// What is known of the JVM that was recorded.
#[derive(Default)]
struct Jvm {
    pid: i32,
    authorship: JavaAuthorship,
}

impl Jvm {
    fn of(chunk: &Chunk) -> Option<Self> {
        let event = chunk.events().find(|event| event.class_name() == "jdk.JVMInformation")?;
        let authorship = JavaAuthorship::of_command(&event.text("javaArguments").unwrap_or_default());
        Some(Self { pid: event.number("pid").unwrap_or(0) as i32, authorship })
    }

    fn function(&self, frame: Value, line: u32) -> Option<(Function, Option<SourceLine>)> {
        let method = frame.field("method")?;
        let name = method.text("name")?;
        let class = method.field("type").and_then(|class| class.text("name")).unwrap_or_default();
        // async-profiler has native frames too, whose class is their library. The JDK's are methods that are native.
        let kind = frame.field("type").and_then(|kind| kind.text("description")).unwrap_or_default();
        if kind == "Kernel" {
            let function = names::function(&name, None);
            return Some((Function { module: "kernel".into(), origin: Origin::Kernel, ..function }, None));
        }
        if kind == "C++" || class.is_empty() || class.ends_with(".so") || class.contains(".so.") {
            return Some((names::function(&name, Some(&names::module(&class))), None));
        }
        let class = java_class_name(&class);
        // JFR does not record source files, so a line is given with the name of the outermost class.
        let file = class.rsplit('.').next().and_then(|class| class.split('$').next())?;
        let source = (line > 0).then(|| SourceLine { file: file.into(), line });
        Some((self.authorship.function(&class, &name), source))
    }
}

/// Imports the events of one chunk. Its tables are keyed by [`Value::id`].
struct ChunkReader<'a> {
    chunk: &'a Chunk<'a>,
    jvm: &'a Jvm,
    tasks: FxHashMap<usize, TaskId>,
    stacks: FxHashMap<usize, StackKey>,
    /// By method and line.
    frames: FxHashMap<(Option<usize>, u32), FrameKey>,
}

impl ChunkReader<'_> {
    fn task(&mut self, event: Value, import: &mut Import) -> TaskId {
        let pid = Pid(self.jvm.pid);
        let Some(thread) = event.field("sampledThread").or_else(|| event.field("eventThread")) else {
            return import.task(pid, Tid(0), "[unknown]".into());
        };
        *self.tasks.entry(thread.id()).or_insert_with(|| {
            // A server starts a virtual thread for each request.
            if thread.number("virtual") == Some(1) {
                return import.task(pid, Tid(0), "virtual threads".into());
            }
            let name = thread.text("javaName").or_else(|| thread.text("osName")).unwrap_or_default();
            import.task(pid, Tid(thread.number("osThreadId").unwrap_or(0) as i32), name.as_ref().into())
        })
    }

    fn frame(&mut self, frame: Value, import: &mut Import) -> Result<FrameKey> {
        // A native method's line is -1.
        let line = frame.number("lineNumber").map_or(0, |line| (line as i32).max(0).cast_unsigned());
        let key = (frame.field("method").map(|method| method.id()), line);
        if let Some(&known) = self.frames.get(&key) {
            return Ok(known);
        }
        let defined = match self.jvm.function(frame, line) {
            Some((function, source)) => import.frame_at_line(function, source)?,
            None => return Ok(import.unknown_frame()),
        };
        self.frames.insert(key, defined);
        Ok(defined)
    }

    fn stack(&mut self, event: Value, import: &mut Import) -> Result<StackKey> {
        let Some(trace) = event.field("stackTrace") else { return import.stack([]) };
        if let Some(&known) = self.stacks.get(&trace.id()) {
            return Ok(known);
        }
        let mut frames = Vec::new();
        for frame in self.chunk.check(trace.items("frames"))? {
            frames.push(self.frame(frame, import)?);
            limits::check_depth(frames.len())?;
        }
        // The JDK keeps only the innermost 64 frames, unless it is told otherwise.
        if trace.number("truncated") == Some(1) {
            frames.push(import.named_frame(Marker::Cut.function()));
        }
        let stack = import.stack(frames.into_iter().rev())?;
        self.stacks.insert(trace.id(), stack);
        Ok(stack)
    }

    fn read(&mut self, import: &mut Import) -> Result<()> {
        let chunk = self.chunk;
        for event in chunk.events() {
            let Some((series, weight)) = series_of(event.class_name()) else { continue };
            let field = |name| chunk.check(event.number(name)).map(|value| value.cast_signed().max(0));
            let (unit, count, weight) = match weight {
                Weight::One => (Unit::Count, 1, 1.0),
                Weight::Samples(name) => (Unit::Count, field(name)? as u32, field(name)? as f64),
                Weight::Bytes(name) => (Unit::Bytes, 1, field(name)? as f64),
                Weight::Ticks(name) => (Unit::Nanoseconds, 1, chunk.nanos_in(field(name)?).round()),
            };
            // A wait counts at its end, because it may have begun long before the recording.
            let start = chunk.check(event.number("startTime"))?;
            let time = Some(chunk.time_at(start.wrapping_add(event.number("duration").unwrap_or(0))));
            let column = import.columns.named(series, unit)?;
            let task = self.task(event, import);
            let stack = self.stack(event, import)?;
            import.add(SummedSamples { time, column, task, stack, count, weight })?;
        }
        chunk.check(Some(()))
    }
}

pub fn matches(head: &[u8]) -> bool {
    head.starts_with(chunk::MAGIC)
}

pub fn read(input: &mut dyn Read, import: &mut Import) -> Result<()> {
    // The first series that has samples is the one that is shown.
    import.columns.named(EXECUTION_SAMPLES, Unit::Count)?;
    let mut jvm = Jvm::default();
    while let Some(bytes) = chunk::read_next(input)? {
        let chunk = Chunk::new(&bytes)?;
        if import.summary.started == 0 {
            import.summary.started = chunk.start().0 / Nanos::SECOND.0;
        }
        import.summary.length += chunk.duration();
        jvm = Jvm::of(&chunk).unwrap_or(jvm);
        let mut reader = ChunkReader {
            chunk: &chunk,
            jvm: &jvm,
            tasks: FxHashMap::default(),
            stacks: FxHashMap::default(),
            frames: FxHashMap::default(),
        };
        reader.read(import)?;
        import.count_frames_read((chunk.steps() + bytes.len() / 4) / STEPS_PER_FRAME)?;
    }
    ensure!(
        import.footprint.samples > 0,
        "it has no samples, allocations or waits; record for longer, with settings=profile"
    );
    import.columns.rename_if_free(TLAB_ALLOCATIONS, Series::ALLOCATED);
    Ok(())
}
