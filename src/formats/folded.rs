//! Folded stacks: `thread;outer;inner microseconds`, one line for each distinct stack.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use crate::analysis::{Scope, Window};
use crate::model::{Recording, SeriesId};

pub fn lines(recording: &Recording) -> Vec<String> {
    let mut stacks = FxHashMap::<_, f64>::default();
    for (entry, weight) in Scope::new(recording, Window::Whole).entries(SeriesId::PRIMARY) {
        *stacks.entry((entry.task, entry.stack)).or_default() += weight;
    }
    let mut folded = BTreeMap::<String, f64>::new();
    for ((task, stack), weight) in stacks {
        let functions = recording.functions_of(stack).map(|function| &recording.functions[function].name);
        // A semicolon would split a frame, as in Rust's `[u8; 4]`.
        let mut frames: Vec<String> =
            functions.chain([&recording.tasks[task].name]).map(|name| name.replace(';', ":")).collect();
        frames.reverse();
        // Readers skip a line that starts like a comment, and trim one that starts with a space.
        if frames[0].is_empty() || frames[0].starts_with(['#', ' ']) {
            frames[0].insert(0, '_');
        }
        *folded.entry(frames.join(";")).or_default() += weight;
    }
    folded.into_iter().map(|(stack, nanos)| format!("{stack} {:.0}", (nanos / 1000.0).max(1.0))).collect()
}

pub fn write(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    lines(recording).iter().try_for_each(|line| writeln!(out, "{line}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn threads_of_one_name_share_a_line_and_names_cannot_break_one() {
        let mut run = Fixture::new();
        let threads = [run.thread(1, 1, "w;\n"), run.thread(1, 2, "w;\n"), run.thread(1, 3, "# x")];
        threads.into_iter().for_each(|thread| _ = run.spend(thread, "main;work", 2));
        assert_eq!(lines(&run.tick().finish()), ["_# x;main;work 2000", "w:\\x0a;main;work 4000"]);
    }
}
