//! Reads the frames of a Python thread, which may call and return meanwhile.

use super::code::CodeObjects;
use super::layout::Layout;
use super::objects::untagged;
use crate::runtime::interpreter::{Bytecode, FrameHome, MAX_DEPTH, ReadFrame, Snapshot, StackRead, Windows};
use crate::runtime::memory::{Fields, Memory};

/// From 3.13 on, a frame of the interpreter's own lies between a constructor and its caller. It has this file name.
const CONSTRUCTOR_SHIM: &str = "__init__";
/// The stack of frames is made of chunks of whole pages. The first frame of one is at most this far into it.
const CHUNK_HEADER_BYTES: u64 = 32;
const PAGE: u64 = 4096;

/// Whether a frame at `callee` is the next on the stack after one of `code` at `caller`.
fn are_adjacent(caller: u64, code: &Bytecode, callee: u64) -> bool {
    callee == caller.wrapping_add(code.frame_bytes) || callee % PAGE <= CHUNK_HEADER_BYTES
}

/// The frames of `thread`, innermost first, without those that were stale when they were copied.
pub fn read(
    memory: &dyn Memory,
    layout: &Layout,
    code_objects: &mut CodeObjects,
    windows: &mut Windows,
    thread: u64,
) -> Option<StackRead> {
    let offsets = &layout.offsets;
    let field = thread.checked_add(offsets.current_frame)?;
    // 3.11 and 3.12 keep the pointer on the native stack, in the innermost call of the loop.
    let c_frame = matches!(layout.minor, 11 | 12).then(|| memory.at(field).pointer(0)).flatten();
    let pointer = c_frame.map_or(field, |c_frame| c_frame.wrapping_add(offsets.c_frame_current));
    let (mut snapshot, pointers) = Snapshot::take(memory, windows, [field, pointer])?;
    if c_frame.is_some_and(|c_frame| [pointers.before[0], pointers.after[0]] != [c_frame; 2]) {
        return None;
    }
    // If the thread has called or returned meanwhile, only the outer of its two frames has been there throughout.
    let mut is_top = pointers.before == pointers.after;
    let mut address = pointers.before[1].min(pointers.after[1]);

    let frame_bytes = offsets.frame_instruction.max(offsets.frame_owner).max(offsets.frame_previous) + 8;
    let mut frames = StackRead::new();
    // The last frame that was on the stack, unless native code has called it.
    let mut callee_on_stack = None;
    for _ in 0..MAX_DEPTH {
        if address == 0 {
            *windows = snapshot.next_windows();
            // A frame that has just yielded or returned has no caller, although native code has not called it.
            return frames.last().is_none_or(|outermost| outermost.is_entry).then_some(frames);
        }
        let frame = snapshot.bytes(address, frame_bytes)?;
        let this = std::mem::replace(&mut address, frame.u64(offsets.frame_previous)?);
        let owner = u64::from(frame.u8(offsets.frame_owner)?);
        if layout.minor >= 12 && owner >= offsets.first_shim_owner {
            if let Some(callee) = frames.last_mut() {
                callee.is_entry = true;
                is_top = true;
            }
            callee_on_stack = None;
            continue;
        }
        let code = code_objects.get(memory, layout, untagged(frame.u64(offsets.frame_code)?))?;
        if &*code.file == CONSTRUCTOR_SHIM {
            callee_on_stack = None;
            continue;
        }
        // Another function may have taken this frame's place during the snapshot. The frames so far are then stale.
        if code.frames == FrameHome::Stack
            && callee_on_stack.replace(this).is_some_and(|callee| !are_adjacent(this, &code, callee))
        {
            frames.clear();
            is_top = false;
        }
        let offset = match layout.minor {
            9 => frame.i32(offsets.frame_instruction)?.into(),
            10 => i64::from(frame.i32(offsets.frame_instruction)?) * 2,
            _ => frame.u64(offsets.frame_instruction)?.wrapping_sub(code.range.start).cast_signed(),
        };
        // A frame that has not begun points just before its code.
        let instruction = code
            .range
            .start
            .checked_add_signed(offset.max(0))
            .filter(|at| offset >= -2 && code.range.contains(at))?;
        let is_entry = layout.minor <= 10 || (layout.minor == 11 && owner != 0);
        frames.push(ReadFrame { address: this, code, instruction, is_entry, is_top });
        is_top = is_entry;
        callee_on_stack = callee_on_stack.filter(|_| !is_entry);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::fields::Offset;
    use super::super::objects::{LENGTH, TYPE};
    use super::super::offsets::VERSIONS;
    use super::*;
    use crate::runtime::memory::TestMemory;

    const THREAD: u64 = 0x100;
    const C_FRAME: u64 = 0x200;
    /// The frame that the interpreter's loop puts on the native stack when it is called.
    const SHIM: u64 = 0x300;
    const FIRST_FRAME: u64 = 0x1100;
    const FIRST_OBJECT: u64 = 0x2000;
    const OBJECT_BYTES: u64 = 0x100;
    /// The bits of the state of a compact ASCII string.
    const ASCII_STATE: u8 = 0x64;

    /// The memory of a Python 3.12 that has one thread.
    struct Heap {
        memory: TestMemory,
        layout: Layout,
        next_object: u64,
    }

    impl Heap {
        fn new() -> Self {
            let (minor, table) = VERSIONS.into_iter().find(|(minor, _)| *minor == 12).unwrap();
            let offsets = table.resolve(|offset| match offset {
                Offset::Fixed(value) => Some(value),
                Offset::Published(_) => None,
            });
            let offsets = offsets.unwrap();
            let layout = Layout { minor, offsets, runtime: 0, code_type: 1, string_type: 2, bytes_type: 3 };
            let mut heap = Self { memory: TestMemory(vec![0; 0x4000]), layout, next_object: FIRST_OBJECT };
            heap.memory.write_word(THREAD + offsets.current_frame, C_FRAME);
            heap.memory.write(SHIM + offsets.frame_owner, &[offsets.first_shim_owner as u8]);
            heap
        }

        /// Makes an object that has one reference.
        fn object(&mut self, class: u64, length: u64) -> u64 {
            let object = self.next_object;
            self.next_object += OBJECT_BYTES;
            self.memory.write_word(object, 1);
            self.memory.write_word(object + TYPE, class);
            self.memory.write_word(object + LENGTH, length);
            object
        }

        fn string(&mut self, text: &str) -> u64 {
            let string = self.object(self.layout.string_type, text.len() as u64);
            self.memory.write(string + self.layout.offsets.string_state, &[ASCII_STATE]);
            self.memory.write(string + self.layout.offsets.ascii_data, text.as_bytes());
            string
        }

        /// Makes the frame at `frame` the current one, and returns where the frame of its callee belongs.
        fn call(&mut self, name: &str, variables: u32, frame: u64, caller: u64) -> u64 {
            let offsets = self.layout.offsets;
            let code = self.object(self.layout.code_type, 4);
            let fields = [
                (code + offsets.code_name, self.string(name)),
                (code + offsets.code_file, self.string("a.py")),
                (code + offsets.code_lines, self.object(self.layout.bytes_type, 0)),
                (frame + offsets.frame_code, code),
                (frame + offsets.frame_instruction, code + offsets.code_bytecode),
                (frame + offsets.frame_previous, caller),
                (C_FRAME + offsets.c_frame_current, frame),
            ];
            for (address, word) in fields {
                self.memory.write_word(address, word);
            }
            self.memory.write(code + offsets.code_local_words, &variables.to_le_bytes());
            frame + offsets.frame_locals + u64::from(variables) * 8
        }

        /// The name of each frame that is read, and whether it is known to be the innermost.
        fn stack(&self) -> Option<Vec<(String, bool)>> {
            let frames =
                read(&self.memory, &self.layout, &mut CodeObjects::default(), &mut Windows::new(), THREAD)?;
            Some(
                frames
                    .iter()
                    .map(|frame| (frame.code.function.name.replace(" (a.py)", ""), frame.is_top))
                    .collect(),
            )
        }
    }

    #[test]
    fn a_frame_whose_caller_has_been_replaced_is_left_out() {
        let mut heap = Heap::new();
        let second = heap.call("main", 2, FIRST_FRAME, SHIM);
        let third = heap.call("parse", 20, second, FIRST_FRAME);
        heap.call("next_token", 1, third, second);
        let whole = vec![("next_token".into(), true), ("parse".into(), false), ("main".into(), false)];
        assert_eq!(heap.stack(), Some(whole));

        // `parse` returns and `render` is called, after the pointer to the current frame has been read.
        heap.call("render", 3, second, FIRST_FRAME);
        heap.memory.write_word(C_FRAME + heap.layout.offsets.c_frame_current, third);
        assert_eq!(heap.stack(), Some(vec![("render".into(), false), ("main".into(), false)]));
    }

    #[test]
    fn a_frame_that_has_lost_its_caller_is_not_a_whole_stack() {
        let mut heap = Heap::new();
        heap.call("produce", 2, FIRST_FRAME, SHIM);
        assert_eq!(heap.stack(), Some(vec![("produce".into(), true)]));
        heap.call("produce", 2, FIRST_FRAME, 0);
        assert_eq!(heap.stack(), None);
    }
}
