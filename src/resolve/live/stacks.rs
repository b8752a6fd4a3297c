//! Unwinds the stacks of samples and of blocked threads, and completes those that are deeper than a sample holds.

use std::ops::Range;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::capture_needs::CaptureEstimator;
use super::frame_list::{self, FrameList, Moment};
use super::frames::{FrameResolver, SampledCode, StopCause};
use super::partial_stack::PartialStack;
use super::process_image::ProcessImage;
use super::processes::Processes;
use super::stitch::{DeepSample, Stitcher};
use crate::model::{
    EventWriter, Flags, FrameKey, HintSenders, Marker, Nanos, Pid, Registers, Resolved, Sample, StackKey,
    StackRead, StackRequest, Tid, UnwoundStack, Wait, Weight,
};
use crate::resolve::unwind::{Position, Stack, UnwindEnd, Unwinder};
use crate::runtime::WaitCause;

/// Reads of a stack begin this far inside the sample, since the next sample may not be quite as deep.
const READ_OVERLAP: u64 = 16 << 10;
const FIRST_READ_BYTES: u64 = 64 << 10;
const PAGE_MASK: u64 = 0xfff;
const MAX_DEEP_THREADS: usize = 256;
/// The C library takes no more frames than this from the call of a lock to its system call.
const INNERMOST_FRAMES: usize = 5;

/// What made the kernel take a sample.
#[derive(Clone, Copy, PartialEq)]
pub enum SampleKind {
    /// A timer or a counter.
    Interrupt,
    /// A counter whose samples give each function its IPC, and have no stack.
    InnermostFrameOnly,
    /// The instruction itself, as at a page fault.
    Trap,
    /// A uprobe, which copies a stack of a size of its own.
    Probe,
}

/// What the stack of a blocked thread says.
pub struct BlockedStack {
    /// The part in user mode.
    pub user: UnwoundStack,
    /// What the thread waits for, according to its runtime.
    pub cause: Option<WaitCause>,
    /// The program counters of the first few frames.
    pub innermost: Vec<u64>,
}

/// A thread whose stack is deeper than a sample holds.
struct DeepThread {
    pid: Pid,
    stitcher: Stitcher,
    /// When the rest of its stack was last asked for.
    requested: Option<Nanos>,
}

pub struct StackResolver {
    unwinder: Unwinder,
    hints: HintSenders,
    deep: FxHashMap<Tid, DeepThread>,
    capture: CaptureEstimator,
    /// The frames of the last sample, innermost first, and the code that it stopped in user mode.
    frames: Vec<FrameKey>,
    sampled: Option<SampledCode>,
}

/// Puts `frames`, which are innermost first, under an `outer` part that had to be rebuilt, or could not be.
pub fn join(out: &mut EventWriter, outer: Option<StackKey>, frames: &[FrameKey]) -> UnwoundStack {
    let (marker, flags) = match outer {
        Some(_) => (Marker::Stitched, Flags::STITCHED),
        None => (Marker::Cut, Flags::CUT),
    };
    let marker = out.marker(marker);
    let joint = out.stack(outer, marker);
    UnwoundStack { key: out.stack_of(Some(joint), frames).unwrap_or(joint), flags }
}

/// A stack that reaches its thread's entry point, unless it has no frames.
pub fn whole(out: &mut EventWriter, frames: &[FrameKey], flags: Flags) -> UnwoundStack {
    match out.stack_of(None, frames) {
        Some(key) => UnwoundStack { key, flags },
        None => join(out, None, &[]),
    }
}

fn report_late(out: &mut EventWriter, tid: Tid, sample: &DeepSample, outer: Option<StackKey>) {
    let stack = join(out, outer, &sample.frames);
    out.push(sample.time, Resolved::LateStack { tid, cpu_time: sample.cpu_time, stack });
}

/// The addresses to read for a sample whose `copy` ended at the frame `last`.
fn missing_range(copy: Stack, last: &Position) -> Range<u64> {
    // After a signal, the last frame may be on another stack than the sample.
    let inside = last.sp().checked_sub(copy.address).filter(|&inside| inside <= copy.bytes.len() as u64);
    let start = last.sp() - inside.unwrap_or(0).min(READ_OVERLAP);
    // The ptrace sampler copies up to the end of the range itself, so its copy doubles until it is enough.
    let doubled = copy.address.saturating_add(2 * copy.bytes.len() as u64);
    let end = last.sp().saturating_add(FIRST_READ_BYTES).max(doubled);
    start & !PAGE_MASK..(end | PAGE_MASK).saturating_add(1)
}

impl StackResolver {
    pub fn new(debug_folders: Vec<PathBuf>, hints: HintSenders) -> Self {
        Self {
            unwinder: Unwinder::with_debug_folders(debug_folders),
            hints,
            deep: FxHashMap::default(),
            capture: CaptureEstimator::default(),
            frames: Vec::new(),
            sampled: None,
        }
    }

    /// The innermost frame of the sample that was unwound last.
    pub fn innermost_frame(&self) -> Option<(FrameKey, &SampledCode)> {
        self.frames.first().copied().zip(self.sampled.as_ref())
    }

    /// Returns no stack for a sample that has to wait for the rest of it. `time` counts from the start of the
    /// recording, and `clock_time` is the same moment on the monotonic clock.
    pub fn unwind(
        &mut self,
        out: &mut EventWriter,
        resolver: &mut FrameResolver,
        process: Option<&mut ProcessImage>,
        sample: &Sample,
        kind: SampleKind,
        (time, clock_time): (Nanos, Nanos),
    ) -> Option<UnwoundStack> {
        let frames = &mut self.frames;
        frames.clear();
        self.sampled = None;
        for (depth, &address) in sample.kernel.iter().enumerate() {
            // A caller's frame is inside its call instruction.
            frames.push(resolver.kernel_frame(out, address.wrapping_sub(u64::from(depth > 0))));
        }
        if sample.in_kernel && frames.is_empty() {
            frames.push(out.marker(Marker::Kernel));
        }
        if process.as_ref().is_some_and(|process| process.is_kernel_thread) {
            return Some(whole(out, frames, Flags::NONE));
        }
        let Some((registers, process)) = sample.registers.clone().zip(process) else {
            return Some(join(out, None, frames));
        };
        process.has_run = true;
        process.samples += u64::from(kind != SampleKind::InnermostFrameOnly);
        let own_tid = process.own_tid(sample.tid);
        let (mut user, mut walk) = resolver.of_process(out, process, clock_time);
        let space = walk.space;
        let is_trap = sample.in_kernel || matches!(kind, SampleKind::Trap | SampleKind::Probe);
        let stop = Some(if is_trap { StopCause::Trap } else { StopCause::Interrupt });
        let start = Position { registers, interrupted: true };
        let copy = Stack { address: start.sp(), bytes: &sample.stack };
        if kind == SampleKind::InnermostFrameOnly {
            if frames.is_empty() {
                self.unwinder.unwind(&mut walk, start, Stack { bytes: &[], ..copy });
                FrameList { frames, stop, exact_frames: None }.add(
                    &mut user,
                    walk.frames.get(..1)?,
                    Vec::new(),
                );
            }
            return Some(whole(out, &frames[..1], Flags::NONE));
        }

        let mut walk_end = self.unwinder.unwind(&mut walk, start, copy);
        let cpu_time = if let Weight::Time(cpu_time) = sample.weight { cpu_time } else { Nanos::ZERO };
        let moment = Moment { own_tid, time: clock_time, cpu_time, words: &|address| copy.word(address) };
        let interpreted = frame_list::interpreted_frames(&mut self.unwinder, &mut walk, moment);
        let flags = FrameList { frames, stop, exact_frames: None }.add(&mut user, &walk.frames, interpreted);
        walk_end = frame_list::revised_end(&mut walk, walk_end);
        self.sampled = walk.frames.first().map(SampledCode::of);
        // Nothing is copied while the stack pointer is in a page that has not been touched yet.
        if sample.stack.is_empty() && matches!(walk_end, UnwindEnd::Short(_)) {
            walk_end = UnwindEnd::Cut;
        }
        if kind != SampleKind::Probe {
            self.capture.learn(sample.tid, copy, &walk_end);
            if !self.capture.wants_chain {
                self.capture.wants_chain = self.unwinder.has_root(space, &sample.callers);
            }
        }
        if let UnwindEnd::Whole(_) = walk_end {
            return Some(whole(out, frames, flags));
        }
        // A chain has only return addresses, which are not enough for a runtime's frames.
        let locations = Vec::from_iter(walk.frames.iter().map(|frame| frame.location));
        if walk.guide.is_none()
            && let Some(rest) = self.unwinder.rest_of_chain(space, &locations, &sample.callers)
        {
            let rest =
                Vec::from_iter(rest.into_iter().map(|(region, location)| user.caller(region, location)));
            let outer = out.stack_of(None, &rest);
            return Some(join(out, outer, frames));
        }
        // Stitching goes by how long a thread ran, which only samples of time tell.
        if let (UnwindEnd::Short(last), Weight::Time(_)) = (walk_end, sample.weight)
            && (self.deep.len() < MAX_DEEP_THREADS || self.deep.contains_key(&sample.tid))
        {
            let range = missing_range(copy, &last);
            let deep = DeepSample { time, clock_time, cpu_time, frames: frames.clone(), last: *last };
            self.hold(sample, deep, range);
            return None;
        }
        process.cut_stacks += 1;
        Some(join(out, None, frames))
    }

    /// Keeps a sample until `range` of its thread's stack has been read.
    fn hold(&mut self, sample: &Sample, deep: DeepSample, range: Range<u64>) {
        let is_first = !self.deep.contains_key(&sample.tid);
        let new = || DeepThread { pid: sample.pid, stitcher: Stitcher::default(), requested: None };
        let thread = self.deep.entry(sample.tid).or_insert_with(new);
        // One deep sample alone may be a wrong guess in code without an unwind table.
        if !is_first {
            thread.requested = Some(deep.clock_time);
            let _ = self.hints.stacks.send(StackRequest { tid: sample.tid, range, time: deep.clock_time });
        }
        thread.stitcher.hold(deep);
    }

    /// `time` is on the monotonic clock.
    pub fn unwind_blocked(
        &mut self,
        out: &mut EventWriter,
        resolver: &mut FrameResolver,
        process: Option<&mut ProcessImage>,
        wait: &Wait,
        time: Nanos,
    ) -> BlockedStack {
        let Some((registers, process)) = wait.registers.clone().zip(process) else {
            return BlockedStack { user: join(out, None, &[]), cause: None, innermost: Vec::new() };
        };
        process.has_run = true;
        let own_tid = process.own_tid(wait.tid);
        let (mut user, mut walk) = resolver.of_process(out, process, time);
        let copy = Stack { address: registers.get(Registers::SP).unwrap_or(0), bytes: &wait.stack };
        let (walk_end, exact_frames) = self.unwinder.unwind_blocked(&mut walk, registers, copy);
        let moment = Moment { own_tid, time, cpu_time: Nanos::ZERO, words: &|address| copy.word(address) };
        let interpreted = frame_list::interpreted_frames(&mut self.unwinder, &mut walk, moment);
        let walk_end = frame_list::revised_end(&mut walk, walk_end);
        let cause = wait.futex.and_then(|futex| frame_list::explain_wait(&mut walk, moment, futex));
        let mut frames = Vec::new();
        let list = FrameList { frames: &mut frames, stop: Some(StopCause::Trap), exact_frames };
        let flags = list.add(&mut user, &walk.frames, interpreted);
        let innermost = walk.frames.iter().take(INNERMOST_FRAMES).map(|frame| frame.position.pc()).collect();
        if let UnwindEnd::Whole(_) = walk_end {
            return BlockedStack { user: whole(out, &frames, flags), cause, innermost };
        }
        if matches!(walk_end, UnwindEnd::Short(_)) && !wait.stack.is_empty() {
            let _ = self.hints.deep_waits.send(wait.tid);
        }
        BlockedStack { user: join(out, None, &frames), cause, innermost }
    }

    /// Completes the samples of `tid` that have waited for `read`, which ended at `time` on the monotonic clock.
    pub fn stitch(
        &mut self,
        out: &mut EventWriter,
        resolver: &mut FrameResolver,
        processes: &mut Processes,
        tid: Tid,
        read: StackRead,
        time: Nanos,
    ) {
        let Some(thread) = self.deep.get_mut(&tid) else { return };
        let Some(process) = processes.get_mut(thread.pid) else { return };
        let own_tid = process.own_tid(tid);
        let (mut user, mut walk) = resolver.of_process(out, process, time);
        let settled = thread.stitcher.take_read(read, time, |from, read| {
            let stack = PartialStack::new(&read.parts);
            // The frame must still be there: on x86-64, its return address lies just below it.
            let is_return = cfg!(target_arch = "x86_64") && !from.interrupted;
            if is_return && stack.word(from.sp().wrapping_sub(8)).is_some_and(|word| word != from.pc()) {
                return None;
            }
            walk.frames.clear();
            let walk_end =
                self.unwinder.unwind_sparse(&mut walk, from.clone(), |address| stack.word(address));
            if stack.has_met_gap() || matches!(walk_end, UnwindEnd::Short(_)) {
                if let Some(range) = stack.range_to_add() {
                    thread.requested = Some(time);
                    let _ = self.hints.stacks.send(StackRequest { tid, range, time });
                }
                return None;
            }
            let UnwindEnd::Whole(_) = walk_end else { return None };
            let moment =
                Moment { own_tid, time, cpu_time: Nanos::ZERO, words: &|address| stack.word(address) };
            let interpreted = frame_list::interpreted_frames(&mut self.unwinder, &mut walk, moment);
            let mut callers = Vec::new();
            FrameList { frames: &mut callers, stop: None, exact_frames: None }.add(
                &mut user,
                &walk.frames,
                interpreted,
            );
            user.out.stack_of(None, &callers)
        });
        for (sample, outer) in settled {
            report_late(out, tid, &sample, outer);
        }
    }

    /// Cuts the stacks that are still incomplete, so that the interval can end. `time` is on the monotonic clock.
    pub fn tick(&mut self, out: &mut EventWriter, time: Nanos) {
        let _ = self.hints.capture.send(self.capture.needs());
        self.deep.retain(|&tid, thread| {
            for sample in thread.stitcher.give_up() {
                report_late(out, tid, &sample, None);
            }
            thread.requested.is_some_and(|requested| time - requested < StackRequest::LIFETIME)
        });
    }
}
