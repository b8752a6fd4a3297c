//! Bytes that are large and seldom read, kept compressed.

use std::ops::Range;

pub struct Packed {
    blocks: Vec<Box<[u8]>>,
    block_bytes: usize,
}

impl Packed {
    /// Any read unpacks at least `block_bytes`.
    pub fn new(bytes: &[u8], block_bytes: usize) -> Option<Self> {
        let mut compressor = zstd::bulk::Compressor::new(1).ok()?;
        let blocks = bytes.chunks(block_bytes).map(|block| Some(compressor.compress(block).ok()?[..].into()));
        Some(Self { blocks: blocks.collect::<Option<_>>()?, block_bytes })
    }

    /// As much of `range` as there is.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let first = range.start / self.block_bytes;
        let blocks = self.blocks.iter().take(range.end.div_ceil(self.block_bytes)).skip(first);
        let mut bytes = Vec::new();
        blocks
            .map_while(|block| zstd::bulk::decompress(block, self.block_bytes).ok())
            .for_each(|block| bytes.extend(block));
        bytes.truncate(range.end.saturating_sub(first * self.block_bytes));
        bytes.drain(..(range.start % self.block_bytes).min(bytes.len()));
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_comes_back() {
        let bytes = Vec::from_iter(0..100);
        let packed = Packed::new(&bytes, 16).unwrap();
        for (start, end) in [(0, 0), (3, 5), (15, 17), (16, 32), (90, usize::MAX), (200, 300)] {
            assert_eq!(packed.read(start..end), bytes[start.min(100)..end.min(100)]);
        }
    }
}
