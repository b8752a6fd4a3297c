//! For libFuzzer, which `.ci/fuzz` runs: the readers of profiles and of a target's files.
//! Whatever profile opens must go through the report, a diff and an export.

#![no_main]
#![allow(unused, clippy::unwrap_used)]

#[path = "../src"]
mod product {
    pub mod aggregate;
    pub mod formats;
    pub mod model;
    pub mod process;
    pub mod query;
    pub mod resolve;
    pub mod runtime;
    pub mod sys;
}

use std::fs::File;
use std::io::{Write, sink};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use clap::ValueEnum;
use model::{FileOffset, ModuleId, Registers};
use product::{aggregate, formats, model, process, query, resolve, runtime, sys};
use query::{Comparison, NameMatcher, Normalisation, Scope};

/// A stored snapshot of each version of the format.
const SNAPSHOTS: [&[u8]; 2] =
    [include_bytes!("snapshots/0.2.0/fixture.stall"), include_bytes!("snapshots/0.1.0/fixture.stall")];

/// A stored snapshot with bytes changed inside its sections, under correct checksums. Each change takes four bytes of
/// `changes`, and the bytes that are left over choose the snapshot.
fn forge(changes: &[u8]) -> Vec<u8> {
    let (header, sections) = SNAPSHOTS[changes.len() % SNAPSHOTS.len()].split_at(12);
    let mut forged = header.to_vec();
    let mut rest = model::Fields(sections);
    for section in 0..5 {
        let head = rest.bytes(8).unwrap();
        let length = rest.u64().unwrap();
        let mut content = zstd::decode_all(&rest.bytes(length + 4).unwrap()[..length as usize]).unwrap();
        for &[place, offset, byte, count] in
            changes.as_chunks().0.iter().filter(|change| change[0] % 4 == section)
        {
            let at = (usize::from(place / 4) << 8 | usize::from(offset)) % content.len();
            content.splice(at..=at, vec![byte; 1 + usize::from(count % 10)]);
        }
        let body = zstd::bulk::compress(&content, 1).unwrap();
        let section = [head, &(body.len() as u64).to_le_bytes(), &body].concat();
        forged.extend([&section[..], &crc32fast::hash(&section).to_le_bytes()].concat());
    }
    forged
}

fn in_memory(bytes: &[u8]) -> File {
    let mut file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

fn profile(bytes: &[u8]) {
    let file = in_memory(bytes);
    let Ok(recording) = formats::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()) else { return };
    let (scope, exports) = (Scope::whole(&recording), formats::Export::value_variants());
    formats::json::write(&scope, &mut sink()).unwrap();
    formats::report::write(&scope, &mut sink()).unwrap();
    let comparison =
        Comparison::of([&scope; 2], Normalisation::ALL[bytes.len() % 3], &mut NameMatcher::default());
    formats::diff::text(&comparison, &Default::default(), &mut sink()).unwrap();
    exports[bytes.len() % exports.len()]
        .of(&scope, None)
        .into_iter()
        .for_each(|write| write(&mut sink()).unwrap());
}

/// What is read of a target's program: its symbols, debug data, unwind tables and instructions.
fn program(bytes: &[u8]) {
    let Some(binary) = resolve::Binary::load(in_memory(bytes), None).map(Arc::new) else { return };
    let finder = resolve::DebugFileFinder::default();
    let mut space = resolve::AddressSpace::default();
    let mut unwinder = resolve::Unwinder::default();
    let info = resolve::DebugInfo::load(&binary, &finder);
    let backing = resolve::Backing::File { bias: 0, binary: Ok(binary.clone()) };
    space.map(resolve::Region { range: 0..u64::MAX, module: ModuleId(0), backing });
    let start = binary.address_of_mapping(FileOffset(0), u64::MAX).unwrap_or(0);
    let addresses = || (0..0x2000).step_by(97).map(|offset| start.wrapping_add(offset));
    let stack = Vec::from_iter(addresses().flat_map(u64::to_le_bytes));
    let _ = (info.has_inlined("main"), binary.needed(), binary.variable(start));
    for address in addresses().filter(|&address| binary.segment_start(address).is_some()) {
        let _ = (binary.symbol(address), info.symbol(&binary, &finder, address));
        let registers: Registers =
            [(Registers::PC, address), (Registers::SP, 0x8000), (Registers::FP, 0x8020)]
                .into_iter()
                .collect();
        let at = resolve::Position { registers: registers.clone(), interrupted: true };
        let stack = resolve::Stack { address: 0x8000, bytes: &stack };
        unwinder.unwind(&mut resolve::Walk::new(&space, None), at, stack);
        unwinder.unwind_blocked(&mut resolve::Walk::new(&space, None), registers, stack);
    }
}

/// A perf map or a jitdump, and the same bytes as generated code.
fn generated(bytes: &[u8]) {
    for name in resolve::jit::JitFile::new(in_memory(bytes)).read().into_iter().filter_map(|load| load.name) {
        let _ = ["", "java"].map(|program| runtime::name_code(runtime::detect(program), &name));
    }
    for arch in ["x86_64", "aarch64"].into_iter().filter_map(resolve::disasm::Arch::named) {
        let code = &bytes[..bytes.len().min(256)];
        let _ = (
            resolve::disasm::Routine::decode(arch, 0x1000, code).site(0x1008),
            arch.disassemble(0x1000, code),
        );
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [b'F', b'O', b'R', b'G', b'E', changes @ ..] => profile(&forge(changes)),
    [b'J', b'I', b'T', rest @ ..] => generated(rest),
    [0x7f, b'E', b'L', b'F', ..] => program(bytes),
    _ => profile(bytes),
});
