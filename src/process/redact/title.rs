//! Masks the title that a process gives itself, and the thread names that are cut from one.
//!
//! A title replaces the command line. Perl, Node and `setproctitle` also make its first 15 bytes the name of the
//! thread that sets it, and new threads and processes inherit that name.

use std::fs;
use std::path::Path;

use super::{IsFile, MASK, keeps_arguments, mask_command, mask_value, words};
use crate::model::{Pid, Text, Tid};
use crate::process::proc;

/// The kernel cuts a thread's name to this length, even within a character.
const NAME_BYTES: usize = 15;
/// This many bytes of a cut name are sure to be whole characters.
const INTACT_BYTES: usize = NAME_BYTES - 3;
const MAX_TITLE_CHARACTERS: usize = 100;

fn is_path_character(c: char) -> bool {
    c.is_alphanumeric() || "/._+-".contains(c)
}

/// Masks the first word of a command line. In a title such as `worker:bob`, a value follows the program's name.
pub fn mask_program(word: &str, is_file: IsFile) -> String {
    if word.contains(['=', '@']) || word.contains("://") {
        return mask_value(word, true, is_file);
    }
    let after_name = word.trim_start_matches(|c| !is_path_character(c)).trim_start_matches(is_path_character);
    let mut rest = after_name.chars();
    rest.next();
    let is_harmless =
        |part: &str| words::is_role(part) || (part.len() <= 3 && part.chars().all(|c| c.is_ascii_digit()));
    if rest.as_str().split(|c: char| !c.is_alphanumeric()).all(is_harmless) || is_file(word) {
        return word.into();
    }
    format!("{}{MASK}", &word[..word.len() - rest.as_str().len()])
}

/// The name of thread `tid` of the running process `pid`, masked if it is the start of a title.
pub fn thread_name(pid: Pid, tid: Tid, name: Text) -> Text {
    if keeps_arguments() || (name.len() < NAME_BYTES && name.chars().all(is_path_character)) {
        return name;
    }
    // The kernel's own threads have names such as `kworker/0:1-events`, and no titles.
    if proc::stat(pid).is_ok_and(|stat| proc::is_kernel_thread(&stat)) {
        return name;
    }
    mask_name(&name, tid == pid.main_thread(), &proc::command_line(pid)).into()
}

/// Masks the name that a program has given a thread in its runtime. It may be long, and some servers put the request
/// that the thread is handling into it.
pub fn runtime_thread_name(name: &str) -> Text {
    let is_plain = |c: char| c.is_alphanumeric() || " ._-#()[]$<>".contains(c);
    // Tomcat and others name a pool after its address, as in `http-nio-127.0.0.1:8080-exec-1`.
    let is_before_digit = |at: usize| {
        name[at..].strip_prefix(':').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    match name.char_indices().find(|&(at, c)| !is_plain(c) && !is_before_digit(at)) {
        Some((at, _)) if !keeps_arguments() => format!("{}{MASK}", &name[..at]).into(),
        _ => name.into(),
    }
}

/// Masks the name of a process whose command line is not at hand, from where a value in a title could begin.
pub fn name_without_title(name: &str) -> Text {
    match name.find(|c| !is_path_character(c)) {
        Some(end) if !keeps_arguments() => format!("{}{MASK}", &name[..end]).into(),
        _ => name.into(),
    }
}

/// The title that the running process `pid` has given itself, if it has. Masked words are left out.
pub fn title_of(pid: Pid) -> Option<Text> {
    let title = masked_title(&proc::command_line(pid), &fs::read_link(format!("/proc/{pid}/exe")).ok()?)?;
    Some(String::from_iter(title.chars().take(MAX_TITLE_CHARACTERS)).into())
}

/// A title has all its words in the first argument, as otherwise only the path of a `program` can.
fn masked_title(command: &[String], program: &Path) -> Option<String> {
    let [title] = command else { return None };
    if !title.contains(' ') || Path::new(title).file_name() == program.file_name() {
        return None;
    }
    if keeps_arguments() {
        return Some(title.clone());
    }
    let mut words = mask_command(command, &|_| false);
    words.retain(|word| word != MASK);
    Some(words.join(" "))
}

/// Masks the name of a thread in another tool's file, where the command line is not known.
pub fn imported_thread_name(name: &Text) -> Text {
    if keeps_arguments() || !(has_value(name) || name.contains('=')) {
        return name.clone();
    }
    mask_name(name, false, &[]).into()
}

fn has_value(name: &str) -> bool {
    name.contains(" --") || name.contains("://") || (name.contains(':') && name.contains('@'))
}

/// `command` is the process's command line as it is now, which is empty if the process has ended.
pub(super) fn mask_name(name: &str, is_main_thread: bool, command: &[String]) -> String {
    let line = Text::new(&command.join(" "));
    let title = if line.as_bytes().starts_with(&name.as_bytes()[..name.len().min(INTACT_BYTES)]) {
        &line
    } else if may_be_earlier_title(name, is_main_thread, command) {
        name
    } else {
        return name.into();
    };
    // If the title does not begin with the whole name, it says nothing about the end of that name.
    let intact = name.trim_end_matches(char::REPLACEMENT_CHARACTER);
    let title = if title.starts_with(intact) { title } else { name };
    let masked = mask_command(&[title.into()], &|_| false).join(" ");
    if masked.starts_with(&intact.split_whitespace().collect::<Vec<_>>().join(" ")) {
        return name.into();
    }
    masked.split_once(MASK).map_or_else(|| MASK.into(), |(kept, _)| format!("{kept}{MASK}"))
}

/// A name is read a moment before the command line, and a thread keeps its name when the title changes.
fn may_be_earlier_title(name: &str, is_main_thread: bool, command: &[String]) -> bool {
    let may_set_titles = command.first().is_none_or(|program| !program.chars().all(is_path_character));
    // The names of other threads often have spaces and brackets, as `GC Thread#0` does.
    let separators = if is_main_thread { ":=@ ,[(" } else { ":=" };
    has_value(name) || (may_set_titles && name.contains(|c| separators.contains(c)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_keeps_what_says_what_the_process_does() {
        let title = |words: &[&str]| {
            masked_title(&Vec::from_iter(words.iter().map(|&word| word.into())), "/opt/my shop".as_ref())
        };
        let backend = "postgres: shop orders 203.0.113.9(40000) UPDATE waiting";
        assert_eq!(title(&[backend]).unwrap(), "postgres: shop UPDATE waiting");
        assert_eq!(title(&["nginx: worker process"]).unwrap(), "nginx: worker process");
        assert_eq!(
            [title(&["/opt/my shop"]), title(&["shop", "serve"]), title(&["shop"])],
            [None, None, None]
        );
    }

    #[test]
    fn a_runtimes_name_for_a_thread_is_masked_from_where_a_request_may_begin() {
        for plain in ["http-nio-127.0.0.1:8080-exec-12", "Thread-1 (nap)", "GC Thread#0"] {
            assert_eq!(&*runtime_thread_name(plain), plain);
        }
        assert_eq!(*runtime_thread_name("qtp1-7 GET /reset?token=secret"), format!("qtp1-7 GET {MASK}"));
        assert_eq!(*runtime_thread_name("session bob@example.org"), format!("session bob{MASK}"));
    }
}
