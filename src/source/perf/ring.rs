//! The buffers that the kernel writes records to.

use std::io;

use super::record::{self, Origin};
use super::streams::on_our_clock;
use crate::model::Nanos;
use crate::source::pmu::Code;

/// It belongs to an event of our own, so that it outlives any thread of the target.
pub fn map_ring(cpu: usize, bytes: usize, watermark: usize) -> io::Result<perf_event::Sampler> {
    on_our_clock(Code::NOTHING).one_cpu(cpu).wakeup_watermark(watermark).build()?.sampled(bytes)
}

/// Calls `visit` with the origin, the type, the flags and the body of each record.
pub fn read_ring(
    ring: &mut perf_event::Sampler,
    scratch: &mut Vec<u8>,
    cut_off: Nanos,
    mut visit: impl FnMut(Origin, u32, u16, &[u8]),
) {
    while let Some(record) = ring.next_record() {
        let bytes = match record.data() {
            [whole] => *whole,
            parts => {
                scratch.clear();
                parts.iter().for_each(|part| scratch.extend_from_slice(part));
                &*scratch
            }
        };
        let Some(origin @ Origin { time, .. }) = record::origin(record.ty(), bytes) else { continue };
        visit(origin, record.ty(), record.misc(), bytes);
        // A target that writes faster than we read must not keep us here.
        if time > cut_off {
            break;
        }
    }
}
