//! Turns what a reader finds in a file into resolved events, within the limits, and streams them into the aggregator.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::columns::Columns;
use super::limits::{self, Footprint, MAX_FRAMES_READ};
use super::names;
use crate::aggregate::Aggregator;
use crate::model::{
    Access, EventWriter, FileSummary, FrameKey, Function, Id, Imported, Location, Meta, Module, ModuleId,
    Nanos, Pid, Recording, Resolved, Sampler, SourceLine, StackKey, SummedSamples, Task, TaskId, Text, Tid,
};
use crate::process::redact;

/// One file while it is being read.
pub struct Import {
    pub columns: Columns,
    pub summary: FileSummary,
    /// A reader adds its places in code, and the names that it holds itself.
    pub footprint: Footprint,
    writer: EventWriter,
    aggregator: Aggregator,
    /// For each frame key, how many functions the frame has, with the inlined ones.
    frame_depths: Vec<u32>,
    frames_at_lines: FxHashMap<(Function, Option<SourceLine>), FrameKey>,
    stack_count: usize,
    frames_read: usize,
    tasks: FxHashMap<(Tid, Text), TaskId>,
}

impl Import {
    pub fn new(name: &str) -> Self {
        let access = Access { sampler: Sampler::Imported, ..Access::default() };
        Self {
            columns: Columns::default(),
            summary: FileSummary::default(),
            footprint: Footprint::default(),
            writer: EventWriter::default(),
            aggregator: Aggregator::new(Meta { name: name.into(), access, ..Meta::default() }),
            frame_depths: Vec::new(),
            frames_at_lines: FxHashMap::default(),
            stack_count: 0,
            frames_read: 0,
            tasks: FxHashMap::default(),
        }
    }

    fn flush(&mut self) {
        if self.writer.pending() > 0 {
            for event in self.writer.drain() {
                self.aggregator.ingest(event);
            }
        }
    }

    fn emit(&mut self, event: Imported) {
        self.flush();
        self.aggregator.ingest(Resolved::Imported(event).at(Nanos::ZERO));
    }

    pub fn notice(&mut self, notice: impl Into<Text>) {
        self.writer.notice(notice);
    }

    /// A thread that took another name counts as a new one.
    pub fn task(&mut self, pid: Pid, tid: Tid, name: Text) -> TaskId {
        let key = (tid, name);
        if let Some(&task) = self.tasks.get(&key) {
            return task;
        }
        self.footprint.name_bytes += key.1.len();
        self.emit(Imported::Task { pid, tid, name: redact::imported_thread_name(&key.1) });
        let task = TaskId::from_index(self.tasks.len());
        self.tasks.insert(key, task);
        task
    }

    /// The one task of a file that does not tell threads apart.
    pub fn all_threads(&mut self) -> TaskId {
        self.task(Pid(0), Tid(0), Task::ALL.into())
    }

    pub fn add_module(&mut self, module: Module) -> ModuleId {
        self.writer.add_module(module)
    }

    pub fn module(&self, id: ModuleId) -> &Module {
        self.writer.module(id)
    }

    /// The frame of a function that is known only by its name.
    pub fn named_frame(&mut self, function: Function) -> FrameKey {
        let name_bytes = function.name.len() + function.module.len();
        let frame = self.writer.named_frame(function);
        if frame.index() == self.frame_depths.len() {
            self.frame_depths.push(1);
            self.footprint.name_bytes += name_bytes;
        }
        frame
    }

    /// The frame of a function at one of its lines, for a file that has no addresses.
    pub fn frame_at_line(&mut self, function: Function, line: Option<SourceLine>) -> Result<FrameKey> {
        let name_bytes = function.name.len() + line.as_ref().map_or(0, |line| line.file.len());
        // Looking up a long name takes as long as reading many frames.
        self.count_frames_read(1 + name_bytes / 64)?;
        let place = (function, line);
        if let Some(&frame) = self.frames_at_lines.get(&place) {
            return Ok(frame);
        }
        let location = Location::Managed(self.frames_at_lines.len() as u64);
        let frame = self.symbolized_frame(location, vec![place.clone()]);
        self.frames_at_lines.insert(place, frame);
        self.footprint.name_bytes += name_bytes;
        self.footprint.locations += 1;
        self.check_footprint()?;
        Ok(frame)
    }

    pub fn unknown_frame(&mut self) -> FrameKey {
        self.named_frame(names::function("[unknown]", None))
    }

    /// The function of a frame that [`Self::named_frame`] gave.
    pub fn function_of(&self, frame: FrameKey) -> Option<&Function> {
        self.writer.function_of(frame)
    }

    /// The frame at `location`, and whether it is new.
    pub fn frame(&mut self, location: Location) -> (FrameKey, bool) {
        let (frame, is_new) = self.writer.frame(location);
        if is_new {
            self.frame_depths.push(1);
        }
        (frame, is_new)
    }

    /// The frame at `location`, which gets this inline chain, outermost first.
    pub fn symbolized_frame(
        &mut self,
        location: Location,
        chain: Vec<(Function, Option<SourceLine>)>,
    ) -> FrameKey {
        let (frame, _) = self.frame(location);
        self.frame_depths[frame.index()] = chain.len().max(1) as u32;
        self.writer.name(location, chain);
        self.flush();
        frame
    }

    /// The stack in which `caller` calls `frame`.
    pub fn call(&mut self, caller: Option<StackKey>, frame: FrameKey) -> StackKey {
        let stack = self.writer.stack(caller, frame);
        if stack.index() == self.stack_count {
            self.stack_count += 1;
            self.footprint.stack_nodes += self.frame_depths[frame.index()] as usize;
        }
        stack
    }

    /// `frames` begin at the root. Without any, the stack is `[unknown]`.
    pub fn stack(&mut self, frames: impl IntoIterator<Item = FrameKey>) -> Result<StackKey> {
        let mut stack = None;
        let mut depth = 0;
        for frame in frames {
            depth += self.frame_depths[frame.index()] as usize;
            limits::check_depth(depth)?;
            stack = Some(self.call(stack, frame));
        }
        self.count_frames_read(depth)?;
        self.check_footprint()?;
        Ok(stack.unwrap_or_else(|| {
            let unknown = self.unknown_frame();
            self.call(None, unknown)
        }))
    }

    pub fn add(&mut self, samples: SummedSamples) -> Result<()> {
        self.columns.count(&samples)?;
        self.footprint.samples += 1;
        self.emit(Imported::Samples(samples));
        self.check_footprint()
    }

    pub fn check_footprint(&mut self) -> Result<()> {
        self.flush();
        self.footprint.functions = self.aggregator.recording().functions.len();
        self.footprint.threads = self.tasks.len();
        self.footprint.check()
    }

    pub fn count_frames_read(&mut self, count: usize) -> Result<()> {
        self.frames_read += count;
        let limit = MAX_FRAMES_READ * self.footprint.limit_factor();
        ensure!(self.frames_read <= limit, "its stacks have more than {limit} frames in all; record less");
        Ok(())
    }

    pub fn finish(mut self) -> Recording {
        for series in std::mem::take(&mut self.columns).into_series() {
            self.emit(Imported::Series(series.into()));
        }
        self.flush();
        // Cutting the samples into intervals takes the most memory, so the writer's tables are freed first.
        self.writer = EventWriter::default();
        self.frames_at_lines = FxHashMap::default();
        let summary = std::mem::take(&mut self.summary);
        self.emit(Imported::End(summary.into()));
        self.aggregator.finish()
    }
}
