//! Gives the goroutines of a process their frames.

use super::frames::FrameResolver;
use super::locks::variable_at;
use super::process_image::ProcessImage;
use super::stacks::{join, whole};
use crate::model::{EventWriter, Flags, Function, GoroutineGroup, Lock, LockKind, Nanos};
use crate::runtime::Goroutines;

/// All goroutines of `process` at `time` on the monotonic clock, if it has any and they can be read.
pub fn resolve(
    out: &mut EventWriter,
    resolver: &mut FrameResolver,
    process: &mut ProcessImage,
    time: Nanos,
) -> Option<Vec<GoroutineGroup>> {
    let all = match process.link.as_mut()?.reader()?.goroutines() {
        Ok(all) => all?,
        Err(reason) => {
            out.notice(format!("the goroutines of {} cannot be read: {reason}", process.program));
            return None;
        }
    };
    let pid = process.pid;
    let (mut user, walk) = resolver.of_process(out, process, time);
    let mut groups = Vec::new();
    for Goroutines { state, count } in all {
        let mut frames = vec![user.out.named_frame(Function::awaited(&state.reason))];
        for (region, location) in state.callers.iter().map_while(|&pc| walk.space.locate(pc, false)) {
            frames.push(user.caller(region, location));
        }
        let stack = if state.is_whole {
            whole(user.out, &frames, Flags::NONE)
        } else {
            join(user.out, None, &frames)
        };
        let lock = state.mutex.map(|address| {
            let name =
                variable_at(walk.space, address).or_else(|| (address == 0).then(|| "sync.Mutex".into()));
            Lock { pid, address, name, kind: LockKind::Goroutine }
        });
        groups.push(GoroutineGroup { stack, lock, count });
    }
    Some(groups)
}
