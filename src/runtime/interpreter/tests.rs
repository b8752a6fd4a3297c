//! The join, on an interpreter whose stack the test sets.

use std::sync::Arc;

use super::*;
use crate::model::{Nanos, Origin, Registers, Tid};
use crate::runtime::Memory;
use crate::runtime::reader::{Code, InterpretedFrames};
use crate::sys::clock;

const THREAD: u64 = 0x10;
const STACK: u64 = 0x1000;
const FRAME_BYTES: u64 = 0x80;
/// The loop has its frame and its instruction in these registers.
const FRAME: u16 = 3;
const INSTRUCTION: u16 = 12;
/// Some samples also have the code object in this register.
const OBJECT: u16 = 13;
const NAMES: [&str; 7] = ["main", "left", "right", "leaf", "rare", "getter", ON_HEAP];
/// This function has its frames on the heap.
const ON_HEAP: &str = "generator";
/// This function runs the very same bytecode as `getter`, in a frame at this depth.
const TWIN: &str = "twin";
const TWIN_DEPTH: u64 = 5;
/// Another function has taken the frame at this depth by the time that a sample is resolved.
const REUSED_DEPTH: u64 = 6;

fn bytecode(name: &str) -> Arc<Bytecode> {
    let owner = if name == TWIN { "getter" } else { name };
    let start = (NAMES.iter().position(|known| *known == owner).unwrap() as u64 + 1) << 16;
    let function = Function {
        name: name.into(),
        module: "script".into(),
        origin: Origin::ManagedProgram,
        unnamed: None,
    };
    let lines = vec![(0, 1), (64, 2)];
    Arc::new(Bytecode {
        id: start + u64::from(name == TWIN),
        object: start,
        range: start..start + 128,
        is_shared: owner == "getter",
        function,
        with_class: None,
        file: "a.py".into(),
        lines,
        frames: if name == ON_HEAP { FrameHome::Heap } else { FrameHome::Stack },
        frame_bytes: FRAME_BYTES,
    })
}

#[derive(Default)]
struct Scripted {
    /// The functions that the next read finds, outermost first.
    names: Vec<&'static str>,
    /// Every read finds them, and not only the next one.
    is_blocked: bool,
}

impl Interpreter for Scripted {
    const HAS_FRAME_ARRAY: bool = false;

    fn anchors<'a>(&mut self, stack: &ThreadStack<'a>) -> Vec<Anchor<'a>> {
        Vec::from_iter(Anchor::all(stack).last())
    }

    fn thread_of(&mut self, _: &[Anchor], _: Option<u64>) -> Option<u64> {
        Some(THREAD)
    }

    fn running_thread(&mut self, sampled: u64) -> Option<u64> {
        Some(sampled)
    }

    fn read_stack(&mut self, _: u64) -> Option<StackRead> {
        let names = Some(self.names.clone()).filter(|names| !names.is_empty())?;
        if !self.is_blocked {
            self.names.clear();
        }
        let frame = |(depth, name): (usize, &&str)| {
            let code = bytecode(name);
            let address = STACK + depth as u64 * FRAME_BYTES;
            ReadFrame {
                address,
                instruction: code.range.start,
                code,
                is_entry: depth == 0,
                is_top: depth + 1 == names.len(),
            }
        };
        Some(names.iter().enumerate().rev().map(frame).collect())
    }

    fn bytecode(&mut self, address: u64) -> Option<Arc<Bytecode>> {
        NAMES.into_iter().map(bytecode).find(|code| code.range.contains(&address))
    }

    fn discover(&mut self, frame: u64, instruction: u64) -> Option<Arc<Bytecode>> {
        match frame.saturating_sub(STACK) / FRAME_BYTES {
            TWIN_DEPTH => Some(bytecode(TWIN)),
            REUSED_DEPTH => None,
            _ => self.bytecode(instruction),
        }
    }

    fn expire(&mut self) {}
}

/// A native stack that has this byte everywhere.
struct Filled(u8);

impl Memory for Filled {
    fn read(&self, _: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.fill(self.0);
        Some(())
    }
}

fn read(joiner: &Joiner<Scripted>, names: &[&'static str]) {
    joiner.with(|scripted, _| scripted.names = names.into());
    joiner.read_now(THREAD);
}

/// The functions of a sample that is taken now, `offset` into `name` at this depth, outermost first.
fn sample(joiner: &Joiner<Scripted>, depth: u64, name: &str, offset: u64) -> String {
    sample_with(joiner, depth, &[(INSTRUCTION, bytecode(name).range.start + offset)])
}

fn sample_with(joiner: &Joiner<Scripted>, depth: u64, other_registers: &[(u16, u64)]) -> String {
    let mut registers = Registers::of_frame(0, 0x8000, 0);
    registers.set(FRAME, Some(STACK + depth * FRAME_BYTES));
    for &(register, value) in other_registers {
        registers.set(register, Some(value));
    }
    let frames = [registers, Registers::of_frame(0, 0x8008, 0)].map(|registers| NativeFrame {
        code: Code::Other,
        registers,
        is_interrupted: true,
    });
    let stack = ThreadStack {
        tid: Tid(1),
        time: clock::monotonic().into(),
        cpu_time: Nanos::ZERO,
        frames: &frames,
        words: &|_| None,
    };
    describe(&joiner.interpreted_frames(&stack)[0])
}

fn describe(group: &InterpretedFrames) -> String {
    let named = group.frames.iter().rev().map(|frame| {
        let (function, line) = &frame.chain[0];
        format!("{}:{}", function.name, line.as_ref().unwrap().line)
    });
    Vec::from_iter(group.has_gap.then(|| "?".into()).into_iter().chain(named)).join(" ")
}

/// An interpreter whose places have been learnt.
fn trained() -> Joiner<Scripted> {
    let joiner = Joiner::new(Scripted::default(), Arc::new(Filled(0)), Poller::default());
    read(&joiner, &["main", "left", "leaf"]);
    for offset in 1..10 {
        sample(&joiner, 2, "leaf", offset);
    }
    joiner
}

#[test]
fn the_sample_names_the_running_function_and_its_line_whatever_was_read_last() {
    let joiner = trained();
    read(&joiner, &["main", "right"]);
    assert_eq!(sample(&joiner, 2, "leaf", 100), "main:1 left:1 leaf:2");
    assert_eq!(sample(&joiner, 1, "left", 100), "main:1 left:2");
}

#[test]
fn a_first_read_that_finds_only_the_outermost_function_does_not_name_the_samples_of_others() {
    let joiner = Joiner::new(Scripted::default(), Arc::new(Filled(0)), Poller::default());
    read(&joiner, &["main"]);
    let registers = [(INSTRUCTION, bytecode("leaf").range.start + 100), (OBJECT, STACK)];
    assert_eq!(sample_with(&joiner, 2, &registers), "? leaf:2");
}

#[test]
fn the_callers_come_from_the_nearest_read_with_the_same_function_in_the_same_frame() {
    let joiner = trained();
    read(&joiner, &["main", "right", "leaf"]);
    read(&joiner, &["main", "leaf"]);
    assert_eq!(sample(&joiner, 2, "leaf", 1), "main:1 right:1 leaf:1");
}

#[test]
fn a_frame_that_no_read_has_shown_is_rebuilt_only_from_calls_that_have_been_seen() {
    let joiner = trained();
    read(&joiner, &["main", "right", "left"]);
    assert_eq!(sample(&joiner, 3, "leaf", 1), "main:1 right:1 left:1 leaf:1");
    assert_eq!(sample(&joiner, 9, "leaf", 1), "? leaf:1");
    assert_eq!(sample(&joiner, 2, "rare", 1), "? rare:1");
}

#[test]
fn functions_that_share_their_bytecode_are_told_apart_by_their_frames() {
    let joiner = trained();
    read(&joiner, &["main", "getter"]);
    assert_eq!(sample(&joiner, 1, "getter", 1), "main:1 getter:1");
    assert_eq!(sample(&joiner, TWIN_DEPTH, TWIN, 1), "? twin:1");
}

#[test]
fn shared_bytecode_in_a_frame_that_has_been_reused_is_named_only_with_a_pointer_to_its_object() {
    let joiner = trained();
    read(&joiner, &["main", "getter"]);
    let getter = bytecode("getter");
    let instruction = (INSTRUCTION, getter.range.start + 1);
    assert_eq!(sample_with(&joiner, REUSED_DEPTH, &[instruction]), "?");
    assert_eq!(sample_with(&joiner, REUSED_DEPTH, &[instruction, (OBJECT, getter.object)]), "? getter:1");
}

#[test]
fn the_address_of_a_frame_on_the_heap_does_not_tell_its_function() {
    let joiner = trained();
    read(&joiner, &["main", "left", "right", ON_HEAP]);
    assert_eq!(sample_with(&joiner, 3, &[]), "?");
    let with_object = sample_with(&joiner, 3, &[(OBJECT, bytecode(ON_HEAP).object)]);
    assert_eq!(with_object, "main:1 left:1 right:1 generator:1");
}

#[test]
fn a_blocked_thread_without_registers_is_read_only_if_its_native_stack_has_not_changed() {
    let functions_if_stack_has = |byte| {
        let blocked = Scripted { names: vec!["main", "right"], is_blocked: true };
        let joiner = Joiner::new(blocked, Arc::new(Filled(byte)), Poller::default());
        let frames = [0x8000, 0x8010, 0x8040].map(|sp| NativeFrame {
            code: Code::Other,
            registers: Registers::of_frame(0, sp, 0),
            is_interrupted: false,
        });
        let stack = ThreadStack {
            tid: Tid(1),
            time: Nanos::ZERO,
            cpu_time: Nanos::ZERO,
            frames: &frames,
            words: &|_| Some(0),
        };
        describe(&joiner.interpreted_frames(&stack)[0])
    };
    assert_eq!(functions_if_stack_has(0), "main:1 right:1");
    assert_eq!(functions_if_stack_has(1), "?");
}

#[test]
fn a_frame_that_was_named_without_its_class_is_renamed_once_the_class_is_read() {
    let without_class = |id| {
        let code = Arc::into_inner(bytecode("leaf")).unwrap();
        Arc::new(Bytecode { id, with_class: Some(OnceLock::new()), ..code })
    };
    let [code, namesake] = [1, 2].map(without_class);
    let mut cache = frame_cache::FrameCache::default();
    let [early, of_namesake] = [&code, &namesake].map(|code| cache.frame(code, code.range.start, None));
    assert_ne!(early.id, of_namesake.id);
    assert_eq!(cache.take_renamed(), []);

    let function = Function { name: "Tree#leaf".into(), ..code.function.clone() };
    code.with_class.as_ref().unwrap().set(function.clone()).unwrap();
    let renamed = cache.take_renamed();
    let names = Vec::from_iter(renamed.iter().map(|frame| (frame.id, &frame.chain[0].0)));
    assert_eq!(names, [(early.id, &function)]);
    assert_eq!(cache.take_renamed(), []);
    assert_eq!(cache.frame(&code, code.range.start, None).chain, renamed[0].chain);
}
