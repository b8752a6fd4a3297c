//! The readers of runtimes, on real processes whose memory comes back damaged.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::record_live;
use crate::aggregate::Aggregator;
use crate::model::{Meta, Nanos, Pid};
use crate::runtime::{self, Memory};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
/// So many reads are left alone at first, so that a reader can attach. One in [`DAMAGE_ODDS`] of the rest is damaged.
const INTACT_READS: u64 = 300;
const DAMAGE_ODDS: u32 = 12;

static DAMAGED_READS: AtomicU64 = AtomicU64::new(0);

struct DamagedMemory {
    real: Arc<dyn Memory>,
    reads: AtomicU64,
    random: Mutex<TestRng>,
}

impl Memory for DamagedMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.real.read(address, buffer)?;
        let mut random = self.random.lock().unwrap();
        if self.reads.fetch_add(1, Ordering::Relaxed) < INTACT_READS
            || buffer.is_empty()
            || !random.random_ratio(1, DAMAGE_ODDS)
        {
            return Some(());
        }
        DAMAGED_READS.fetch_add(1, Ordering::Relaxed);
        // A pointer back to the object itself makes a cycle of a list.
        let words = [
            0,
            1,
            u64::MAX,
            u64::MAX - 7,
            i64::MAX as u64,
            u32::MAX.into(),
            address,
            address | 1,
            random.random(),
        ];
        let word = words[random.random_range(0..words.len())].to_le_bytes();
        let start = random.random_range(0..buffer.len()) & !7;
        for (byte, new) in buffer[start..].iter_mut().zip(word) {
            *byte = new;
        }
        Some(())
    }
}

fn damaged_memory(pid: Pid) -> Arc<dyn Memory> {
    let random = Mutex::new(TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    Arc::new(DamagedMemory { real: runtime::memory_of(pid), reads: AtomicU64::new(0), random })
}

/// `GARBAGE_SECONDS` makes a longer fuzzing run of this.
#[test]
fn garbage_in_a_runtimes_memory_neither_crashes_nor_hangs_its_reader() {
    let seconds = std::env::var("GARBAGE_SECONDS").map_or(1, |seconds| seconds.parse().unwrap());
    for (program, file) in
        [("java", "Shop.java"), ("node", "shop.js"), ("python3", "shop.py"), ("ruby", "shop.rb")]
    {
        let mut command = Command::new(program);
        command.arg(format!("{PROGRAMS}/{file}")).arg("library").stdout(Stdio::piped());
        let Some(mut target) = command.spawn().ok().filter(|_| cfg!(target_arch = "x86_64")) else {
            assert!(
                std::env::var_os("REQUIRE_TEST_TOOLS").is_none() || !cfg!(target_arch = "x86_64"),
                "{program} is missing"
            );
            println!("SKIPPED: {program} on x86-64");
            continue;
        };
        target.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let meta = Meta { pids: vec![Pid(target.id().cast_signed())], ..Meta::default() };
        let mut aggregator = Aggregator::new(meta.clone());
        let before = DAMAGED_READS.load(Ordering::Relaxed);
        let recorded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            record_live(&meta, Nanos::millis(seconds * 1000), damaged_memory, &mut aggregator);
        }));
        target.kill().unwrap();
        target.wait().unwrap();
        assert!(recorded.is_ok(), "{program}");
        let has_stacks = aggregator.recording().meta.access.sampler.is_perf();
        assert!(
            DAMAGED_READS.load(Ordering::Relaxed) > before || !has_stacks,
            "nothing of {program} was read"
        );
    }
}
