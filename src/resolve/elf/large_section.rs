//! A section that is too large to hold in memory, whose parts are read from its file when they are needed.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};

use crate::process::TargetFile;

/// A zlib stream can be read only from its start. So the decoder's state, which takes 43 KB, is saved this often.
const CHECKPOINT_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;

/// A place in a zlib stream from which decoding can go on.
#[derive(Clone)]
struct Checkpoint {
    state: Box<InflateState>,
    file_offset: u64,
    bytes_decoded: usize,
}

pub struct LargeSection {
    file: Arc<TargetFile>,
    stored: Range<u64>,
    /// The number of bytes once it is decompressed.
    size: usize,
    /// There are none if the section is not compressed.
    checkpoints: RefCell<Vec<Checkpoint>>,
}

impl LargeSection {
    pub fn plain(file: Arc<TargetFile>, stored: Range<u64>) -> Self {
        Self { file, size: (stored.end - stored.start) as usize, stored, checkpoints: RefCell::default() }
    }

    pub fn zlib(file: Arc<TargetFile>, stored: Range<u64>, size: usize) -> Self {
        let state = InflateState::new_boxed(DataFormat::Zlib);
        let first = Checkpoint { state, file_offset: stored.start, bytes_decoded: 0 };
        Self { file, stored, size, checkpoints: RefCell::new(vec![first]) }
    }

    fn read_stored(&self, offset: u64, most: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.stored.end.checked_sub(offset)? as usize)];
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }

    fn decode(&self, range: &Range<usize>, bytes: &mut Vec<u8>) -> Option<()> {
        let mut checkpoints = self.checkpoints.borrow_mut();
        let mut at = checkpoints.iter().rfind(|it| it.bytes_decoded <= range.start)?.clone();
        let mut output = vec![0; BUFFER_BYTES];
        while at.bytes_decoded < range.end {
            let input = self.read_stored(at.file_offset, BUFFER_BYTES / 2)?;
            let result = inflate(&mut at.state, &input, &mut output, MZFlush::None);
            if result.bytes_consumed == 0 && result.bytes_written == 0 {
                return None;
            }
            let within =
                |position: usize| position.saturating_sub(at.bytes_decoded).min(result.bytes_written);
            bytes.extend(&output[within(range.start)..within(range.end)]);
            at.file_offset += result.bytes_consumed as u64;
            at.bytes_decoded += result.bytes_written;
            if at.bytes_decoded >= checkpoints.last()?.bytes_decoded + CHECKPOINT_BYTES {
                checkpoints.push(at.clone());
            }
        }
        Some(())
    }

    /// Reads as much of `range` as there is.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let range = range.start.min(self.size)..range.end.min(self.size);
        if self.checkpoints.borrow().is_empty() {
            return self.read_stored(self.stored.start + range.start as u64, range.len()).unwrap_or_default();
        }
        let mut bytes = Vec::new();
        if !range.is_empty() && self.decode(&range, &mut bytes).is_none() {
            log::warn!("a compressed section of debug data is damaged, or cannot be read any more");
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn any_range_comes_back_in_any_order() {
        let bytes =
            Vec::from_iter((0..900_000_u32).flat_map(|number| number.wrapping_mul(number).to_le_bytes()));
        let packed = miniz_oxide::deflate::compress_to_vec_zlib(&bytes, 1);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[&bytes[..], &packed].concat()).unwrap();
        let file = Arc::new(TargetFile::from(file));
        let [middle, end] = [bytes.len(), bytes.len() + packed.len()].map(|offset| offset as u64);
        let sections = [
            LargeSection::plain(file.clone(), 0..middle),
            LargeSection::zlib(file.clone(), middle..end, bytes.len()),
        ];
        for (start, end) in [
            (3_000_000, 3_000_012),
            (5, 9),
            (1_000_000, 2_200_000),
            (3_599_990, usize::MAX),
            (1 << 30, 1 << 31),
        ] {
            for section in &sections {
                assert!(section.read(start..end) == bytes[start.min(bytes.len())..end.min(bytes.len())]);
            }
        }
        assert_eq!(sections[1].checkpoints.borrow().len(), 4);
        let cut = LargeSection::zlib(file, middle..end - 1000, bytes.len()).read(0..usize::MAX);
        assert!(cut.len() < bytes.len() && bytes.starts_with(&cut));
    }
}
