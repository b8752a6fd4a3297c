//! Turns a finished walk into frames, with a runtime's functions among the native ones.

use super::frames::{ProcessFrames, SampledCode, StopCause};
use crate::model::{Flags, FrameKey, Marker, Nanos, Tid};
use crate::resolve::unwind::{UnwindEnd, Unwinder, Walk, WalkedFrame};
use crate::runtime::{InterpretedFrames, NativeFrame, StackWords, Step, ThreadStack, WaitCause};

/// The sample or the wait that a walk is of.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    /// The thread's id in its own pid namespace.
    pub own_tid: Tid,
    /// The time on the monotonic clock.
    pub time: Nanos,
    pub cpu_time: Nanos,
    pub words: StackWords<'a>,
}

impl<'a> Moment<'a> {
    fn stack(self, frames: &'a [NativeFrame]) -> ThreadStack<'a> {
        ThreadStack { tid: self.own_tid, time: self.time, cpu_time: self.cpu_time, frames, words: self.words }
    }
}

fn native_frames(walk: &Walk) -> Vec<NativeFrame> {
    let Some(guide) = &walk.guide else { return Vec::new() };
    walk.frames.iter().map(|frame| guide.native_frame(frame.location, &frame.position)).collect()
}

/// Asks the process's runtime which functions the frames of `walk` were interpreting.
pub fn interpreted_frames(
    unwinder: &mut Unwinder,
    walk: &mut Walk,
    moment: Moment,
) -> Vec<InterpretedFrames> {
    if !walk.guide.as_ref().is_some_and(|guide| guide.reader.has_own_stack()) {
        return Vec::new();
    }
    unwinder.restore_saved_registers(&mut walk.frames, moment.words);
    let frames = native_frames(walk);
    walk.guide
        .as_mut()
        .map(|guide| guide.reader.interpreted_frames(&moment.stack(&frames)))
        .unwrap_or_default()
}

/// How far `walk` got, now that its runtime has seen it.
pub fn revised_end(walk: &mut Walk, end: UnwindEnd) -> UnwindEnd {
    let Some((guide, last)) =
        walk.guide.as_mut().zip(walk.frames.last()).filter(|_| !matches!(end, UnwindEnd::Whole(_)))
    else {
        return end;
    };
    let frame = guide.native_frame(last.location, &last.position);
    if guide.reader.is_thread_start(&frame) { UnwindEnd::Whole(frame.sp()) } else { end }
}

pub fn explain_wait(walk: &mut Walk, moment: Moment, futex: u64) -> Option<WaitCause> {
    let frames = native_frames(walk);
    walk.guide.as_mut()?.reader.explain_wait(&moment.stack(&frames), futex)
}

/// Builds the list of a stack's frames, innermost first.
pub struct FrameList<'a> {
    pub frames: &'a mut Vec<FrameKey>,
    /// How the thread came to stop in the first frame of the walk. It is absent if the walk goes on from
    /// another one, which already has that frame.
    pub stop: Option<StopCause>,
    /// A marker goes outside of this many frames of the walk, since the rest were rebuilt.
    pub exact_frames: Option<usize>,
}

impl FrameList<'_> {
    /// Adds the frames of a walk. The result says if any are missing or were rebuilt.
    pub fn add(
        self,
        user: &mut ProcessFrames,
        walked: &[WalkedFrame],
        interpreted: Vec<InterpretedFrames>,
    ) -> Flags {
        let mut flags = Flags::NONE;
        let mut interpreted = interpreted.into_iter().peekable();
        for (index, frame) in walked.iter().enumerate() {
            if index > 0 || self.stop.is_some() {
                add_native(self.frames, user, frame, self.stop.filter(|_| index == 0));
            }
            // Functions go outside of the frame that interprets them, which so stays the one with the instructions.
            if let Some(group) = interpreted.next_if(|group| group.native == index) {
                self.frames.extend(group.frames.iter().map(|frame| user.managed(frame)));
                if group.has_gap {
                    self.frames.push(user.out.marker(Marker::Missing));
                    flags = Flags::CUT;
                }
            }
            if self.exact_frames == Some(index + 1) {
                self.frames.push(user.out.marker(Marker::Stitched));
            }
        }
        if flags == Flags::NONE && self.exact_frames.is_some() { Flags::STITCHED } else { flags }
    }
}

fn add_native(
    frames: &mut Vec<FrameKey>,
    user: &mut ProcessFrames,
    frame: &WalkedFrame,
    stop: Option<StopCause>,
) {
    let native = |user: &mut ProcessFrames| match stop {
        Some(stop) => user.innermost(frame.region, frame.location, stop),
        None => user.caller(frame.region, frame.location),
    };
    match frame.step.as_deref() {
        Some(Step { frame: Some(managed), is_in_helper: true, .. }) => {
            frames.push(native(user));
            frames.push(user.managed(managed));
        }
        Some(Step { frame: Some(managed), code: Some(_), .. }) if stop.is_some() => {
            frames.push(user.innermost_compiled(frame.region, &SampledCode::of(frame), managed));
        }
        Some(Step { frame: Some(managed), .. }) => frames.push(user.managed(managed)),
        _ => frames.push(native(user)),
    }
}
