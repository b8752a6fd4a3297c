//! HotSpot's compressed streams of integers, in the UNSIGNED5 encoding of Pack200.

/// A byte below this is the last one of its number.
const LAST_BYTE_LIMIT: u32 = 192;
const MAX_BYTES: u32 = 5;

pub struct Stream<'a> {
    bytes: &'a [u8],
    /// From Java 20 on, a number has no zero bytes, and each of its bytes is stored one higher.
    excluded: u32,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], java_version: u32) -> Self {
        Self { bytes, excluded: u32::from(java_version >= 20) }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for index in 0..MAX_BYTES {
            let byte = u32::from(self.byte()?);
            sum = sum.wrapping_add(byte.checked_sub(self.excluded)? << (6 * index));
            if byte < LAST_BYTE_LIMIT {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        let folded = self.unsigned()?;
        Some((folded >> 1).cast_signed() ^ -(folded & 1).cast_signed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_one_lower_from_java_20_on() {
        let numbers = |version| {
            let mut stream = Stream::new(&[5, 200, 3, 4], version);
            (stream.unsigned(), stream.unsigned(), stream.signed(), stream.unsigned())
        };
        assert_eq!(numbers(17), (Some(5), Some(392), Some(2), None));
        assert_eq!(numbers(21), (Some(4), Some(327), Some(-2), None));
    }
}
