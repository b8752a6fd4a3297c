//! Folded stacks: `thread;outer;inner weight`, one line for each distinct stack. Time is in microseconds,
//! but an imported file keeps its own unit. In a recording of all processes, a line begins with the process instead.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use crate::model::{Basis, Id};
use crate::query::{Scope, program_names};

/// A semicolon would split a frame, as in Rust's `[u8; 4]`.
pub fn frame(name: &str) -> String {
    name.replace(';', ":")
}

/// Readers skip a line that starts like a comment, and trim one that starts with a space.
pub fn stack(mut frames: Vec<String>) -> String {
    if frames[0].is_empty() || frames[0].starts_with(['#', ' ']) {
        frames[0].insert(0, '_');
    }
    frames.join(";")
}

pub fn stacks(scope: &Scope) -> BTreeMap<String, f64> {
    let recording = scope.recording;
    let has_threads = scope.recording.has_threads();
    let blockers = recording.tasks.iter().filter(|_| scope.basis() == Basis::Blockers);
    let blockers = FxHashMap::from_iter(blockers.map(|(id, task)| (task.key, id)));
    let mut stacks = FxHashMap::<_, f64>::default();
    for (entry, weight) in scope.entries(scope.series) {
        // A stack of the blockers flame is that of the thread which was waited for.
        let blocker = recording.labels(entry.labels).blocker.and_then(|key| blockers.get(&key));
        *stacks.entry((blocker.copied().unwrap_or(entry.task), entry.stack)).or_default() += weight;
    }
    let roots = if recording.meta.is_of_all() {
        program_names(recording)
    } else {
        recording.tasks.rows().map(|task| task.name.clone()).collect()
    };
    let mut folded = BTreeMap::<String, f64>::new();
    for ((task, id), weight) in stacks {
        let functions = scope.visible_functions(id).map(|function| &recording.functions[function].name);
        let mut frames = Vec::from_iter(
            functions.chain(has_threads.then(|| &roots[task.index()])).map(|name| frame(name)),
        );
        frames.reverse();
        *folded.entry(stack(frames)).or_default() += weight;
    }
    folded
}

fn lines(scope: &Scope) -> Vec<String> {
    let unit = if scope.is_time() && scope.recording.has_cpu_time() { 1000.0 } else { 1.0 };
    let line = |(stack, weight): (String, f64)| {
        if scope.has_fractions() {
            format!("{stack} {}", format!("{weight:.9}").trim_end_matches('0').trim_end_matches('.'))
        } else {
            format!("{stack} {:.0}", (weight / unit).max(1.0))
        }
    };
    stacks(scope).into_iter().map(line).collect()
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    for line in lines(scope) {
        writeln!(out, "{line}")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn threads_of_one_name_share_a_line_and_names_cannot_break_one() {
        let mut run = Fixture::new();
        let threads = [run.thread(1, 1, "w;\n"), run.thread(1, 2, "w;\n"), run.thread(1, 3, "# x")];
        for thread in threads {
            run.spend(thread, "main;work", 2);
        }
        assert_eq!(
            lines(&Scope::whole(&run.tick().finish())),
            ["_# x;main;work 2000", "w:\\x0a;main;work 4000"]
        );
    }
}
