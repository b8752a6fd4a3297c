//! For libFuzzer, which `.ci/fuzz` runs: whatever opens must go through the report, a diff and an export.

#![no_main]
#![allow(unused, clippy::unwrap_used)]

#[path = "../src"]
mod product {
    pub mod analysis;
    pub mod code;
    pub mod formats;
    pub mod model;
    pub mod sys;
    pub mod target;
}

use std::fs::File;
use std::io::{Write, sink};
use std::os::fd::AsRawFd;

use analysis::{Comparison, Matcher, Norm, Scope};
use clap::ValueEnum;
use product::{analysis, code, formats, model, sys, target};

const SNAPSHOT: &[u8] = include_bytes!("snapshots/v1.stall");

/// The kept snapshot with bytes changed inside its sections, under correct checksums.
fn forge(changes: &[u8]) -> Vec<u8> {
    let (mut forged, mut rest) = (SNAPSHOT[..12].to_vec(), model::Fields(&SNAPSHOT[12..]));
    for section in 0..5 {
        let (head, length) = (rest.bytes(8).unwrap(), rest.u64().unwrap());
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
    let comparison = Comparison::of([&scope; 2], Norm::ALL[bytes.len() % 3], &mut Matcher::default());
    formats::diff::text(&comparison, &Default::default(), &mut sink()).unwrap();
    exports[bytes.len() % exports.len()]
        .of(&scope, None)
        .into_iter()
        .for_each(|write| write(&mut sink()).unwrap());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes.strip_prefix(b"FORGE") {
    Some(changes) => profile(&forge(changes)),
    None => profile(bytes),
});
