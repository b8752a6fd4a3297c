//! Takes little-endian fields off the front of some bytes, as perf's records and files have them.

/// Each method gives `None` if too few bytes are left.
#[derive(Clone, Copy, Default)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.bytes(2)?.first_chunk().copied().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.first_chunk().copied().map(u32::from_le_bytes)
    }

    /// Of a process or a thread.
    pub fn id(&mut self) -> Option<i32> {
        self.u32().map(u32::cast_signed)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.bytes(8)?.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// A count, and so many words.
    pub fn chain(&mut self) -> Option<Self> {
        let depth = self.u64()?;
        self.bytes(depth.checked_mul(8)?).map(Self)
    }

    pub fn words(mut self) -> impl Iterator<Item = u64> {
        std::iter::from_fn(move || self.u64())
    }

    /// Up to the first NUL. It takes nothing off.
    pub fn string(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}
