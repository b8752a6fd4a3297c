//! V8's tables of source positions, which say what each instruction of optimised code was compiled from.

/// A place in a script, in the function itself or in one that has been inlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    pub offset: Option<u32>,
    /// The index of the inlined call.
    pub inlining: Option<u16>,
}

impl Position {
    /// After a flag come 30 bits of offset and 16 of index, each stored one higher.
    pub fn from_bits(bits: u64) -> Self {
        Self {
            offset: ((bits >> 1) as u32 & 0x3fff_ffff).checked_sub(1),
            inlining: ((bits >> 31) as u16).checked_sub(1),
        }
    }
}

fn unsigned(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}

fn signed(bytes: &mut &[u8]) -> Option<i64> {
    let folded = unsigned(bytes)?;
    Some((folded >> 1).cast_signed() ^ -(folded & 1).cast_signed())
}

/// The offset in the code at which each position begins. Each entry has the steps of the two.
pub fn decode(mut table: &[u8], version: u32) -> Option<Vec<(u32, Position)>> {
    let mut entries = Vec::new();
    let mut offset = 0_u32;
    let mut bits = 0_u64;
    while !table.is_empty() {
        // The step of the offset has flags for the debugger: first its sign, and from V8 14 on its two lowest bits.
        let step = unsigned(&mut table)? >> if version >= 14 { 2 } else { 1 };
        offset = offset.checked_add(step.try_into().ok()?)?;
        bits = bits.wrapping_add_signed(signed(&mut table)?);
        entries.push((offset, Position::from_bits(bits)));
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_add_up_their_steps() {
        // Offset 4 is at position 10. Offset 7 is at position 9 of the first inlined call.
        let table = [9, 44, 6, 0xfc, 0xff, 0xff, 0xff, 0x0f];
        let position = |offset, inlining| Position { offset: Some(offset), inlining };
        assert_eq!(decode(&table, 12), Some(vec![(4, position(10, None)), (7, position(9, Some(0)))]));
        assert_eq!(decode(&table[..4], 12), None);
    }

    proptest::proptest! {
        #[test]
        fn any_table_decodes_to_sorted_offsets_or_to_nothing(version in 11..15_u32, table: Vec<u8>) {
            assert!(decode(&table, version).unwrap_or_default().is_sorted_by_key(|&(offset, _)| offset));
        }
    }
}
