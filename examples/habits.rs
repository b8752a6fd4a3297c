//! Common ways to waste CPU time, each of which has a finding, and the same work done well.
//!
//!     cargo build --release --example habits
//!     stalltop -- target/release/examples/habits slow-hasher [fixed]

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState};
use std::hint::black_box;
use std::io::{BufWriter, Read, Write};
use std::sync::Mutex;
use std::thread;

const USAGE: &str = "usage: habits copy-heavy|slow-hasher|vec-growth|formatting|allocator-heavy|small-writes|\
                     page-faults|kernel-heavy|lock-contention|switch-storm [fixed]";

/// The useful part of each workload.
#[inline(always)]
fn work(seed: u64, steps: u64) -> u64 {
    (0..steps).fold(seed, |state, step| (state ^ state >> 29 ^ step).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

#[derive(Clone, Copy)]
struct Settings([u64; 2048]);

#[inline(never)]
fn apply_settings(settings: &Settings, fixed: bool) -> u64 {
    if fixed {
        return work(black_box(settings).0[7], 50);
    }
    let copy = *settings;
    work(black_box(&copy).0[7], 50)
}

#[derive(Default)]
struct Multiply(u64);

impl Hasher for Multiply {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, value: u64) {
        self.0 = (self.0 ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[inline(never)]
fn count_keys(counts: &mut HashMap<u64, u64, impl BuildHasher>) {
    for key in 0..1000 {
        *counts.entry(key % 100).or_default() += 1;
    }
}

#[inline(never)]
fn collect_rows(fixed: bool) -> Vec<u64> {
    let mut rows = Vec::with_capacity(if fixed { 70 } else { 0 });
    for row in 0..black_box(70) {
        rows.push(work(row, 2));
    }
    rows
}

#[inline(never)]
fn check_order(order: u64, fixed: bool) -> Result<u64, String> {
    let total = black_box(Some(work(order, 50)));
    let complaint = || format!("order {order} of {:.2} has no total", order as f64 / 7.0);
    if fixed { total.ok_or_else(complaint) } else { total.ok_or(black_box(complaint())) }
}

#[inline(never)]
fn box_each(fixed: bool) {
    for item in 0..1000 {
        let value = work(item, 3);
        if fixed { _ = black_box(value) } else { drop(black_box(Box::new(value))) }
    }
}

#[inline(never)]
fn log_line(log: &mut BufWriter<File>, fixed: bool) {
    log.write_all(&work(black_box(1), 50).to_le_bytes()).expect("/dev/null takes anything");
    if !fixed {
        log.flush().expect("/dev/null takes anything");
    }
}

#[inline(never)]
fn fill_buffer(buffer: &mut Vec<u8>, fixed: bool) {
    if !fixed {
        // So large that the allocator gives it back to the kernel each time.
        *buffer = vec![0; 64 << 20];
    }
    for page in buffer.chunks_mut(4096) {
        page[0] = work(page[0].into(), 100) as u8;
    }
}

#[inline(never)]
fn pick_number(random: &mut File, fixed: bool) -> u64 {
    let mut bytes = [1; 4096];
    if !fixed {
        random.read_exact(&mut bytes).expect("/dev/urandom never ends");
    }
    work(black_box(&bytes)[0].into(), 500)
}

#[inline(never)]
fn add_to_total(total: &Mutex<u64>, fixed: bool) {
    let early = if fixed { work(black_box(1), 100_000) } else { 1 };
    let mut total = total.lock().expect("no thread panics");
    *total = work(*total ^ early, if fixed { 1 } else { 100 });
}

#[inline(never)]
fn pass_message(mut from: impl Read, mut to: impl Write, fixed: bool) {
    let mut message = [0];
    while to.write_all(&message).and_then(|()| from.read_exact(&mut message)).is_ok() {
        black_box(work(message[0].into(), if fixed { 2_000_000 } else { 1 }));
    }
}

fn forever<T>(mut step: impl FnMut() -> T) -> ! {
    loop {
        black_box(step());
    }
}

fn count_forever<S: BuildHasher + Default>() -> ! {
    let mut counts = HashMap::<_, _, S>::default();
    forever(|| count_keys(&mut counts))
}

fn main() -> std::io::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (habit, fixed) = (arguments.next().expect(USAGE), arguments.next().is_some());
    let (settings, total) = (Settings([1; 2048]), Mutex::new(0));
    let (mut log, mut random) = (BufWriter::new(File::create("/dev/null")?), File::open("/dev/urandom")?);
    let mut buffer = vec![1; 64 << 10];
    let ((first, to_first), (second, to_second)) = (std::io::pipe()?, std::io::pipe()?);
    println!("running {habit}");
    match &*habit {
        "copy-heavy" => forever(|| apply_settings(black_box(&settings), fixed)),
        "slow-hasher" if fixed => count_forever::<BuildHasherDefault<Multiply>>(),
        "slow-hasher" => count_forever::<RandomState>(),
        "vec-growth" => forever(|| collect_rows(fixed)),
        "formatting" => forever(|| check_order(black_box(12_345), fixed)),
        "allocator-heavy" => forever(|| box_each(fixed)),
        "small-writes" => forever(|| log_line(&mut log, fixed)),
        "page-faults" => forever(|| fill_buffer(&mut buffer, fixed)),
        "kernel-heavy" => forever(|| pick_number(&mut random, fixed)),
        "lock-contention" => thread::scope(|threads| {
            (0..4).for_each(|_| _ = threads.spawn(|| forever(|| add_to_total(&total, fixed))));
        }),
        "switch-storm" => {
            thread::spawn(move || pass_message(first, to_second, fixed));
            pass_message(second, to_first, fixed);
        }
        _ => panic!("{USAGE}"),
    }
    Ok(())
}
