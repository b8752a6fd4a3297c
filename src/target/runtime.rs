//! Managed runtimes, and what each must be told at its start to give whole, named stacks.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::Launch;
use super::launch::act_as;
use crate::model::Pid;
use crate::sys::users::Identity;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Jit {
    /// When the launched program is java, node, python or ruby
    #[default]
    Auto,
    /// Also for whatever it starts, and fetch an attached JVM's names without asking
    On,
    /// Never
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Java,
    Node,
    Python,
    Ruby,
}

const JAVA_FRAMES: &str = "-XX:+PreserveFramePointer";
/// Names for a JVM that ends before they could be fetched. Java 17 is the first to know it.
const JAVA_MAP_AT_EXIT: &str = "-XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
const NODE_NAMES: &str = "--perf-basic-prof --interpreted-frames-native-stack";
/// Without these, which `NODE_OPTIONS` does not take, node leaves a log in the working directory.
const NODE_NO_LOG: &str = "--logfile=/dev/null --no-logfile-per-isolate";
const RUBY_NAMES: &str = "--yjit-perf";

impl Runtime {
    /// By the name of a program or library, such as `python3.12` or `libjvm.so`.
    pub fn of(file: &str) -> Option<Self> {
        let stem = file.split(|c: char| !c.is_ascii_alphabetic()).next()?;
        let is_version = |rest: &str| {
            rest.split(".so")
                .next()
                .unwrap_or_default()
                .chars()
                .all(|c| c.is_ascii_digit() || ".-t".contains(c))
        };
        match Some(stem).filter(|_| is_version(&file[stem.len()..]))? {
            "java" | "libjvm" => Some(Self::Java),
            "node" | "nodejs" | "libnode" => Some(Self::Node),
            "python" | "libpython" => Some(Self::Python),
            "ruby" | "libruby" => Some(Self::Ruby),
            _ => None,
        }
    }

    /// Whether `pid` was started with the option that makes it name its code, which it may not have done yet.
    pub fn will_write_map(self, pid: Pid) -> bool {
        let signs: &[&str] = match self {
            Self::Java => &[],
            Self::Node => &["--perf-basic-prof", "--perf-prof"],
            // An older version ignores its variable, and a newer one writes its map at once.
            Self::Python => &[],
            Self::Ruby => &[RUBY_NAMES],
        };
        let start = ["cmdline", "environ"]
            .map(|file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
            .concat();
        signs.iter().any(|sign| String::from_utf8_lossy(&start).contains(sign))
    }

    /// What to tell someone whose runtime was started without its options.
    pub fn advice(self) -> String {
        match self {
            Self::Java => format!("Java stacks are cut; restart the JVM with {JAVA_FRAMES}"),
            Self::Node => format!("JavaScript frames have no names; restart node with {NODE_NAMES}"),
            Self::Python => {
                "Python functions are not shown; restart Python 3.12 or later with -X perf".into()
            }
            Self::Ruby => format!("Ruby methods are not shown; restart Ruby 3.3 or later with {RUBY_NAMES}"),
        }
    }
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    match program.as_encoded_bytes().contains(&b'/') {
        true => Some(program.into()),
        false => env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file()),
    }
}

/// The first two numbers after `label`.
fn version(text: &str, label: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next().and_then(Result::ok).unwrap_or(0)))
}

fn java_version(program: &OsStr) -> Option<(u32, u32)> {
    let home = locate(program)?.canonicalize().ok()?.parent()?.parent()?.to_owned();
    version(&fs::read_to_string(home.join("release")).ok()?, "JAVA_VERSION=\"")
}

/// An older Ruby refuses to start with the option, so it is asked first.
fn ruby_names_its_code(program: &OsStr, as_root: bool) -> bool {
    let mut command = Command::new(program);
    act_as(&mut command, Identity::behind_sudo().filter(|_| !as_root).as_ref());
    let answer = command.args(["--yjit", "--version"]).stdin(Stdio::null()).output();
    let answer =
        answer.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    answer.contains("+YJIT") && version(&answer, "ruby ") >= Some((3, 3))
}

impl Launch {
    /// Puts our options before the user's own, so that theirs win.
    pub fn equip(&mut self, jit: Jit) {
        let name = Path::new(&self.program).file_name().unwrap_or_default().to_string_lossy();
        let runtime = Runtime::of(&name).filter(|_| jit != Jit::Off);
        let options = match runtime {
            Some(Runtime::Java) if java_version(&self.program) >= Some((17, 0)) => {
                format!("{JAVA_FRAMES} {JAVA_MAP_AT_EXIT}")
            }
            Some(Runtime::Java) => JAVA_FRAMES.into(),
            Some(Runtime::Node) => format!("{NODE_NAMES} {NODE_NO_LOG}"),
            Some(Runtime::Ruby) if ruby_names_its_code(&self.program, self.as_root) => RUBY_NAMES.into(),
            _ => String::new(),
        };
        self.arguments.splice(0..0, options.split_whitespace().map(OsString::from));
        if (jit == Jit::On || runtime == Some(Runtime::Python)) && env::var_os("PYTHONPERFSUPPORT").is_none()
        {
            self.environment.push(("PYTHONPERFSUPPORT", "1".into()));
        }
        if jit == Jit::On {
            // Which Java a wrapper will choose cannot be known.
            let java = format!("-XX:+IgnoreUnrecognizedVMOptions {JAVA_FRAMES} {JAVA_MAP_AT_EXIT}");
            let ruby = ruby_names_its_code("ruby".as_ref(), self.as_root).then_some(("RUBYOPT", RUBY_NAMES));
            for (variable, ours) in
                [("JAVA_TOOL_OPTIONS", java.as_str()), ("NODE_OPTIONS", NODE_NAMES)].into_iter().chain(ruby)
            {
                let both: Vec<OsString> = [ours.into()].into_iter().chain(env::var_os(variable)).collect();
                self.environment.push((variable, both.join(" ".as_ref())));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_known_by_its_whole_name() {
        for file in
            ["python3.13t", "libpython3.12.so.1.0", "libjvm.so", "nodejs", "libruby-3.1.so.3.1", "ruby3.3"]
        {
            assert!(Runtime::of(file).is_some(), "{file}");
        }
        for file in ["javac", "node_exporter", "python3-config", "libjava.so", "ruby-lsp", ""] {
            assert_eq!(Runtime::of(file), None, "{file}");
        }
    }
}
