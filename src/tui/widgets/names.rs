//! Fits names into few columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The start of `text`, with a mark if that is not all of it.
pub fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 0;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain((width > 0).then_some('…')).collect()
}

/// Cuts what comes before the last `separator`. What follows that is an id, so it is either whole or left out.
pub fn cut_before(text: &str, separator: &str, width: usize) -> String {
    const MIN_START: usize = 8;
    let (start, id) = text.split_at(text.rfind(separator).unwrap_or(text.len()));
    match width.checked_sub(id.width()) {
        Some(left) if left >= MIN_START.min(start.width()) => cut(start, left) + id,
        _ => cut(start, width),
    }
}

/// Keeps the end of `text`, which in a path says most.
pub fn cut_start(text: &str, width: usize) -> String {
    let reversed = cut(&String::from_iter(text.chars().rev()), width);
    reversed.chars().rev().collect()
}

/// The index of the `>` that closes the `<` at the start of `text`.
fn closing(text: &str) -> Option<usize> {
    let mut depth = 0_usize;
    let found = text.char_indices().find(|&(at, letter)| {
        match letter {
            '<' => depth += 1,
            '>' if !text[..at].ends_with('-') => depth -= 1,
            _ => {}
        }
        depth == 0
    });
    found.map(|(at, _)| at)
}

/// `<a::Map<K> as Drop>::drop` becomes `a::Map::drop`, and `v::sort<int>` becomes `v::sort`.
fn without_generics(name: &str) -> String {
    let mut plain = String::new();
    let mut rest = name;
    while let Some(open) = rest.find('<') {
        let is_operator = rest[..open].ends_with("operator");
        let Some(close) = closing(&rest[open..]).filter(|_| !is_operator).map(|close| open + close) else {
            break;
        };
        let inside = &rest[open + 1..close];
        match (open, plain.is_empty()) {
            // Other generics go before this split, so that only the outermost ` as ` is left.
            (0, true) if !inside.starts_with("<<<<") => {
                plain.push_str(without_generics(inside).split(" as ").next().unwrap_or_default());
            }
            _ => plain.push_str(rest[..open].trim_end_matches("::")),
        }
        rest = &rest[close + 1..];
    }
    plain + rest
}

/// Fits a function's name into `width` columns. Generic arguments are dropped first, and then the outer namespaces,
/// because the end of a name says the most.
pub fn shorten(name: &str, width: usize) -> String {
    if name.width() <= width {
        return name.into();
    }
    let plain = without_generics(name);
    // Java and Go nest with dots, which elsewhere belong to a file's name.
    let separator = if plain.contains("::") || plain.contains([' ', '[']) { "::" } else { "." };
    // A closure's own name says nothing.
    let starts = plain
        .rmatch_indices(separator)
        .map(|(at, _)| &plain[at + separator.len()..])
        .filter(|end| !end.starts_with('{'));
    // Use only a few lengths, so that a name seldom changes while its frame grows and shrinks.
    let ends: Vec<&str> = starts.take(2).chain([plain.as_str()]).collect();
    cut(ends.iter().rev().find(|end| end.width() <= width).unwrap_or(&ends[0]), width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_never_cut() {
        assert_eq!(
            [20, 16, 14].map(|width| cut_before("lock accounts ← 4121", " ← ", width)),
            ["lock accounts ← 4121", "lock acc… ← 4121", "lock accounts"]
        );
    }

    #[test]
    fn the_telling_part_of_a_name_stays_longest() {
        let rust = "<hashbrown::map::HashMap<K,V,fn() -> S> as core::ops::Drop>::drop";
        let at = |width| shorten(rust, width);
        assert_eq!(
            [80, 40, 14, 6, 3].map(at),
            [rust, "hashbrown::map::HashMap::drop", "HashMap::drop", "drop", "dr…"]
        );
        assert_eq!(
            shorten("std::vector<int, std::allocator<int> >::push_back", 30),
            "std::vector::push_back"
        );
        assert_eq!(shorten("std::ostream::operator<<", 20), "ostream::operator<<");
        assert_eq!(shorten("tokio::worker::run::{{closure}}", 8), "run::{{…");
        assert_eq!(shorten("java.util.TreeMap.merge", 20), "TreeMap.merge");
        assert_eq!(shorten("[libc.so.6+0x10]", 9), "[libc.so…");
        assert_eq!(shorten("core::ptr::drop_in_place::<Big<T>>", 20), "ptr::drop_in_place");
    }

    proptest::proptest! {
        #[test]
        fn any_name_fits(name in "[<>:a{ 漢-]{0,40}", width in 0_usize..30) {
            assert!(shorten(&name, width).width() <= width);
        }
    }
}
