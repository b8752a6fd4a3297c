//! Masks the values in command lines, URLs and headers before they are shown or saved.
//!
//! Nothing can tell which value is a secret, so the rule lists what is kept: the program, a first argument that is
//! a plain word, option names, existing file names, plain numbers unless their option's name suggests a secret, and
//! of a URL its scheme, host, port, query keys and plain path words. Every other value is masked.

mod script;
mod title;
mod url;
mod words;

use std::fs;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::title::{imported_thread_name, name_without_title, runtime_thread_name, thread_name, title_of};
use self::words::{is_plain_number, is_plain_word, option_name, suggests_secret};
use super::{Opener, proc};
use crate::model::Pid;

pub const MASK: &str = "***";

static KEEPS_ARGUMENTS: AtomicBool = AtomicBool::new(false);

/// From now on nothing is masked. This is `--keep-arguments`.
pub fn keep_arguments() {
    KEEPS_ARGUMENTS.store(true, Ordering::Relaxed);
}

pub fn keeps_arguments() -> bool {
    KEEPS_ARGUMENTS.load(Ordering::Relaxed)
}

/// Says whether a word names an existing file.
type IsFile<'a> = &'a dyn Fn(&str) -> bool;

/// Looks names up for a command that runs in `folder`. A name on a stalled mount counts as no file.
fn files_in(folder: &Path) -> impl Fn(&str) -> bool {
    let opener = Opener::own().ok();
    move |name| {
        let path = path::absolute(folder.join(name));
        opener.as_ref().zip(path.ok()).is_some_and(|(opener, path)| opener.exists(&path))
    }
}

/// The working directory of `pid`, as a path inside its own root.
fn working_directory(pid: Pid) -> Option<PathBuf> {
    let thread = proc::living_thread(pid);
    let link = |name| fs::read_link(proc::thread_file(pid, thread, name)).ok();
    Some(link("cwd")?.strip_prefix(link("root")?).ok()?.into())
}

/// Masks a URL, whose scheme may be missing.
pub fn text(url: &str) -> String {
    if keeps_arguments() {
        return url.into();
    }
    url::masked(url).or_else(|| url::masked_without_scheme(url)).unwrap_or(MASK.into())
}

/// Masks a line such as `Authorization: Bearer abc`, of which only the name is kept.
pub fn header(line: &str) -> String {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    match line.split_once(':') {
        _ if keeps_arguments() => line.into(),
        Some((name, _)) if is_name(name.trim()) => format!("{name}: {MASK}"),
        _ => MASK.into(),
    }
}

/// Masks the value of the variable or option `name`, for a command that runs in `folder`.
pub fn value(name: &str, value: &str, folder: &Path) -> String {
    if keeps_arguments() { value.into() } else { mask_value(value, suggests_secret(name), &files_in(folder)) }
}

/// Masks a program and its arguments, run in our own folder.
pub fn command(words: &[String]) -> Vec<String> {
    command_in(words, Path::new(""))
}

/// Masks a program and its arguments, run in `folder`.
pub fn command_in(words: &[String], folder: &Path) -> Vec<String> {
    if keeps_arguments() { words.into() } else { mask_command(words, &files_in(folder)) }
}

/// Masks a line for a shell, run in `folder`. Each command in it is masked by itself.
pub fn script(line: &str, folder: &Path) -> String {
    if keeps_arguments() { line.into() } else { script::masked(line, &files_in(folder)) }
}

/// Masks the command line of a running process, whose file names are looked up in its own root and folder.
pub fn command_of(pid: Pid) -> Vec<String> {
    let words = proc::command_line(pid);
    if keeps_arguments() {
        return words;
    }
    let opener = Opener::of(pid).ok();
    let folder = working_directory(pid);
    let is_file = |name: &str| {
        let path =
            if name.starts_with('/') { Some(name.into()) } else { folder.as_ref().map(|it| it.join(name)) };
        opener.as_ref().zip(path).is_some_and(|(opener, path)| opener.exists(&path))
    };
    mask_command(&words, &is_file)
}

/// Masks a command line for the list of processes, which is never saved. The list cannot wait for every process's
/// file systems, so whatever has the form of a path counts as a file.
pub fn command_for_list(words: &[String]) -> Vec<String> {
    let has_form_of_path = |name: &str| {
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
        is_plain
            && (name.starts_with(['/', '.']) || (name.contains('.') && name.split('/').all(is_plain_word)))
    };
    if keeps_arguments() { words.into() } else { mask_command(words, &has_form_of_path) }
}

fn mask_value(value: &str, is_secret: bool, is_file: IsFile) -> String {
    // `@FILE` is how curl, java and stalltop itself take a value from a file.
    let file = value.strip_prefix('@').filter(|name| !name.is_empty()).unwrap_or(value);
    if value.is_empty() || (is_plain_number(value) && !is_secret) {
        return value.into();
    }
    url::masked(value).unwrap_or_else(|| if is_file(file) { value.into() } else { MASK.into() })
}

fn mask_command(words: &[String], is_file: IsFile) -> Vec<String> {
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    // A server that rewrites its title puts all its words into the first, as does a shell's `exec -a`.
    if program.contains(char::is_whitespace) && !is_file(program) {
        let title = program.split_whitespace().map(String::from);
        return mask_command(&title.chain(arguments.iter().cloned()).collect::<Vec<_>>(), is_file);
    }
    let mut masked = vec![title::mask_program(program, is_file)];
    for at in 1..words.len() {
        masked.push(mask_argument(&words[at], &words[..at], is_file));
    }
    masked
}

/// `before` has the program and the arguments in front of `word`.
fn mask_argument(word: &str, before: &[String], is_file: IsFile) -> String {
    let previous = before[1..].last().map_or("", String::as_str);
    // `--token=x` has its value already, and so says nothing about the next word.
    let may_be_value = previous.starts_with('-') && previous != "--" && !previous.contains('=');
    let is_secret = (!previous.contains('=') && suggests_secret(previous))
        || (previous.len() == 2 && words::takes_password(before, previous));
    if is_plain_number(word) {
        return mask_value(word, is_secret || words::may_be_password(word, before), is_file);
    }
    if word.starts_with('-') {
        let could_be_secret = is_secret
            && may_be_value
            && !previous.starts_with("--no-")
            && word.len() > 2
            && !words::is_common_option(word);
        let Some(name) = option_name(word).filter(|_| !could_be_secret) else { return MASK.into() };
        let value = &word[name.len()..];
        if words::takes_password(before, word) && word.len() > 2 {
            return format!("{}{MASK}", &word[..2]);
        }
        let is_secret = suggests_secret(name) || words::is_password_letter(name);
        return format!("{name}{}", mask_value(value, is_secret, is_file));
    }
    // A title such as `nginx: worker process` says what the process does.
    let is_role = before[0].ends_with(':') && !may_be_value && !is_secret && words::is_role(word);
    if is_role || (before.len() == 1 && is_plain_word(word)) {
        return word.into();
    }
    // `NAME=VALUE` is how env, make and dd take their options. After an option, all of it is that one's value.
    match words::assignment(word).filter(|_| !may_be_value && !is_secret) {
        Some((name, value)) => format!("{name}={}", mask_value(value, suggests_secret(name), is_file)),
        None => mask_value(word, is_secret, is_file),
    }
}

#[cfg(test)]
mod tests;
