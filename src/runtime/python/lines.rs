//! Decodes the three formats in which CPython has stored the lines of a function's bytecode.

/// The offset in bytes at which each line begins, and the line. Code that has no line has 0.
pub type Lines = Vec<(u32, u32)>;

pub fn decode(minor: u8, table: &[u8], first_line: u32) -> Lines {
    let mut lines = match minor {
        ..=9 => steps_before(table, first_line),
        10 => ranges(table, first_line),
        _ => locations(table, first_line),
    };
    lines.dedup_by_key(|&mut (_, line)| line);
    lines
}

/// Each pair of bytes moves the offset and the line on.
fn steps_before(table: &[u8], mut line: u32) -> Lines {
    let mut offset = 0_u32;
    let mut lines = vec![(offset, line)];
    for &[bytes, step] in table.as_chunks().0 {
        offset = offset.saturating_add(bytes.into());
        line = line.wrapping_add_signed(step.cast_signed().into());
        lines.push((offset, line));
    }
    lines
}

/// Each pair of bytes moves the line on, and says how much code it has.
fn ranges(table: &[u8], mut line: u32) -> Lines {
    const NO_LINE: i8 = -128;
    let mut offset = 0_u32;
    let mut lines = Vec::new();
    for &[bytes, step] in table.as_chunks().0 {
        let step = Some(step.cast_signed()).filter(|&step| step != NO_LINE);
        line = line.wrapping_add_signed(step.unwrap_or(0).into());
        lines.push((offset, step.map_or(0, |_| line)));
        offset = offset.saturating_add(bytes.into());
    }
    lines
}

/// Each entry begins with the only one of its bytes that has the high bit set. That byte has its kind and its length.
fn locations(table: &[u8], mut line: u32) -> Lines {
    const NO_LINE: u8 = 15;
    let mut offset = 0_u32;
    let mut lines = Vec::new();
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let kind = entry[0] >> 3 & 15;
        line = line.wrapping_add_signed(match kind {
            10..=12 => i32::from(kind - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        });
        lines.push((offset, if kind == NO_LINE { 0 } else { line }));
        offset = offset.saturating_add(2 * (u32::from(entry[0] & 7) + 1));
    }
    lines
}

/// Each byte has six bits, the lowest first, and a seventh if another follows. The lowest bit of all is the sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(5).enumerate() {
        value |= i32::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_gives_the_start_of_each_line() {
        assert_eq!(decode(9, &[4, 1, 6, 0xff], 10), [(0, 10), (4, 11), (10, 10)]);
        assert_eq!(decode(10, &[4, 1, 2, 0x80, 6, 2], 10), [(0, 11), (4, 0), (6, 13)]);
        // The same line, the next one with its columns, no line, and 35 lines back.
        let table = [0x80, 0, 0xd9, 4, 9, 0xf8, 0xe8, 0x47, 1];
        assert_eq!(decode(11, &table, 40), [(0, 40), (2, 41), (6, 0), (8, 6)]);
    }

    proptest::proptest! {
        #[test]
        fn any_table_decodes_to_sorted_offsets(minor in 9..15_u8, table: Vec<u8>, first_line: u32) {
            assert!(decode(minor, &table, first_line).is_sorted_by_key(|&(offset, _)| offset));
        }
    }
}
