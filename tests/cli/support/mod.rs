//! Runs stalltop and its targets in a folder of their own, at a chosen level of access.

mod process;
mod profile;
mod runtime;
pub mod server;
mod terminal;
pub mod web;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

pub use self::process::{Process, is_running, states, works};
pub use self::profile::Profile;
pub use self::runtime::Workload;
pub use self::server::Server;
pub use self::terminal::Terminal;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const NOBODY: u32 = 65534;
/// Only a test that is failing waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` gives something. Its error says what is still missing.
#[track_caller]
pub fn until<T>(mut condition: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match condition() {
            Ok(found) => return found,
            Err(missing) if start.elapsed() > PATIENCE => panic!("gave up waiting: {missing}"),
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Says that the current test is skipped unless `condition` holds, and returns it.
pub fn needs(condition: bool, what: &str) -> bool {
    if !condition {
        // Straight to the descriptor, because the harness hides what a passing test prints.
        let test = thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "\nSKIPPED {test}: it needs {what}");
    }
    condition
}

/// The path of an installed program. In CI, a missing one is a failure instead of a skip.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
    let found = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|path| path.is_file());
    assert!(found.is_some() || std::env::var_os("REQUIRE_TEST_TOOLS").is_none(), "{name} is not installed");
    needs(found.is_some(), name);
    found
}

/// One of the programs in `examples/`.
pub fn example(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_BIN_EXE_stalltop")).with_file_name("examples").join(name);
    needs(path.exists(), "the examples, which cargo build --examples builds").then_some(path)
}

#[allow(dead_code, reason = "only the benchmarks use it")]
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Whatever this thread starts from now on runs on that one of the CPUs that we began with, or on the last.
pub fn pin(nth: usize) {
    static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap());
    let (cpus, mut set) = ((0..CpuSet::MAX_CPU).filter(|&cpu| ALLOWED.is_set(cpu)), CpuSet::new());
    set.set(cpus.take(nth.saturating_add(1)).last().unwrap());
    sched_setaffinity(None, &set).unwrap();
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    /// Whatever the tests were started with.
    Own,
    /// Without root.
    User,
    /// Without root or perf events, as in Docker.
    Locked,
    /// Without ptrace as well.
    Sealed,
}

pub struct Lab {
    folder: tempfile::TempDir,
    level: Level,
    stalltop: PathBuf,
    /// For every C program. See `burn.h`.
    defines: &'static str,
    share_of_machine: Option<RwLockReadGuard<'static, ()>>,
}

/// Every lab holds this for reading, and one that needs the machine to itself for writing.
static MACHINE: RwLock<()> = RwLock::new(());

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Lab {
    pub fn new(level: Level) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let share_of_machine = Some(MACHINE.read().unwrap_or_else(PoisonError::into_inner));
        let stalltop = env!("CARGO_BIN_EXE_stalltop").into();
        let mut lab = Self { folder, level, stalltop, defines: "", share_of_machine };
        if lab.changes_user() {
            lab.stalltop = lab.copy(&lab.stalltop);
        }
        lab
    }

    /// `None` if this machine refuses perf events at that level.
    pub fn with_perf(level: Level) -> Option<Self> {
        let lab = Self { defines: "-DSKIP_PAUSES", ..Self::new(level) };
        needs(lab.json("doctor --json")["level"] != "locked", "perf events, which are refused here")
            .then_some(lab)
    }

    /// `None` unless probes and tracepoints can be had.
    pub fn with_tracing() -> Option<Self> {
        let lab = Self::new(Level::Own);
        needs(
            lab.json("doctor --json")["abilities"]["tracing"]["available"] == true,
            "root, and a kernel with uprobes",
        )
        .then_some(lab)
    }

    /// Waits until no other test has a lab, and keeps it so until the guard is dropped.
    pub fn exclude_others(&mut self) -> RwLockWriteGuard<'static, ()> {
        self.share_of_machine = None;
        // A writer that queued would block a test which opens its second lab, and so wait for ever.
        loop {
            match MACHINE.try_write() {
                Ok(guard) => return guard,
                Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_millis(5)),
            }
        }
    }

    fn changes_user(&self) -> bool {
        self.level != Level::Own && is_root()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// By another process: a descriptor of ours could leak into a fork and keep the copy busy.
    pub fn copy(&self, program: &Path) -> PathBuf {
        let copy = self.folder.path().join(program.file_name().unwrap());
        assert!(Command::new("cp").arg(program).arg(&copy).status().unwrap().success());
        copy
    }

    /// Builds `tests/programs/NAME.c` as `./NAME`, optimised and without frame pointers.
    pub fn build(&self, name: &str, flags: &[&str]) {
        self.shell(&format!(
            "cc -O2 -fomit-frame-pointer -pthread $SOURCES/{name}.c -ldl -o {name} {} {}",
            self.defines,
            flags.join(" ")
        ));
    }

    /// Builds one of the `examples` that need only the standard library, as `./NAME`.
    pub fn build_example(&self, name: &str, flags: &str) {
        self.shell(&format!("rustc --edition 2024 {flags} $SOURCES/../../examples/{name}.rs"));
    }

    /// Builds `./inlined` with 200 MB of debug data, nearly all of it padding.
    pub fn build_with_huge_debug_data(&self) {
        self.build("inlined", &["-g"]);
        self.shell("objcopy --dump-section .debug_str=strings inlined; truncate -s 200M strings");
        self.shell("objcopy --update-section .debug_str=strings inlined; rm strings");
    }

    /// Prepares files, as ourselves and with our own environment. `$SOURCES` is `tests/programs`.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        let output =
            shell.args(["-ec", script]).env("SOURCES", SOURCES).current_dir(&self.folder).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
    }

    /// The options with which `unshare` can make `namespaces` here, if it can.
    pub fn unshare(&self, namespaces: &str) -> Option<String> {
        let options = format!("{} {namespaces}", if is_root() { "" } else { "--map-root-user" });
        let works =
            self.spawn(self.command(tool("unshare")?, &format!("{options} true"))).finish().status.success();
        needs(works, "namespaces, which are refused here").then_some(options)
    }

    /// `arguments` are split as a shell would.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(shlex::split(arguments).unwrap()).current_dir(&self.folder).process_group(0);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.folder.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.changes_user() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// A program and its arguments.
    pub fn line(&self, command: &str) -> Command {
        let (program, arguments) = command.split_once(' ').unwrap_or((command, ""));
        self.command(program, arguments)
    }

    pub fn stalltop(&self, arguments: &str) -> Command {
        self.command(&self.stalltop, arguments)
    }

    /// stalltop after a shell has run `prelude`, such as `ulimit -n 64`. `wrapper` runs that shell.
    pub fn after(&self, wrapper: &str, prelude: &str, arguments: &str) -> Command {
        let script = format!("{prelude}; exec {} {arguments}", self.stalltop.display());
        self.line(format!("{wrapper} sh -ec {}", shlex::try_quote(&script).unwrap()).trim_start())
    }

    /// A seccomp filter passes from the thread that installs it to that thread's children.
    pub fn spawn(&self, mut command: Command) -> Process {
        let refused: &[i64] = match self.level {
            Level::Own | Level::User => return Process::new(command.spawn().unwrap()),
            Level::Locked => &[libc::SYS_perf_event_open],
            Level::Sealed => &[libc::SYS_perf_event_open, libc::SYS_ptrace],
        };
        let rules: BTreeMap<_, _> = refused.iter().map(|&call| (call, Vec::new())).collect();
        let (refusal, arch) =
            (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
        let filter: BpfProgram =
            SeccompFilter::new(rules, SeccompAction::Allow, refusal, arch).unwrap().try_into().unwrap();
        let spawn = move || {
            seccompiler::apply_filter(&filter).unwrap();
            command.spawn().unwrap()
        };
        Process::new(thread::spawn(spawn).join().unwrap())
    }

    /// Starts a program, with any arguments after it, and waits for its first line.
    pub fn start(&self, program: &str) -> Process {
        let (program, arguments) = program.split_once(' ').unwrap_or((program, ""));
        let mut process = self.spawn(self.command(self.path(program), arguments));
        process.await_output("\n");
        process
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.spawn(self.stalltop(arguments)).finish()
    }

    pub fn output(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(output.status.success(), "stalltop {arguments}: {output:?}");
        text(&output.stdout)
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.output(arguments)).unwrap()
    }

    /// Records a command to its end.
    pub fn record(&self, arguments: &str) -> Profile {
        self.output(&format!("record -o out.stall {arguments}"));
        self.profile("out.stall")
    }

    /// Returns once the recording is on. [`Self::conclude`] takes it from there.
    pub fn attach(&self, target: &Process, options: &str) -> Process {
        let mut recorder =
            self.spawn(self.stalltop(&format!("record -o out.stall -p {} {options}", target.id())));
        recorder.await_error("recording");
        recorder
    }

    /// Starts a program and, once it has printed a line, records `seconds` of its CPU time.
    pub fn observe(&self, program: &str, options: &str, seconds: f64) -> Profile {
        let target = self.start(program);
        let recorder = self.attach(&target, options);
        target.works(seconds);
        recorder.signal(rustix::process::Signal::INT);
        self.conclude(recorder)
    }

    pub fn conclude(&self, recorder: Process) -> Profile {
        let output = recorder.finish();
        assert!(output.status.success(), "{output:?}");
        self.profile("out.stall")
    }

    pub fn profile(&self, file: &str) -> Profile {
        Profile::new(
            self.json(&format!("report --json {file}")),
            &self.output(&format!("export --format folded {file}")),
        )
    }

    /// The last recording, with the options that choose a part of it.
    pub fn selection(&self, options: &str) -> Profile {
        self.profile(&format!("out.stall {options}"))
    }

    /// Records a command to its end, and gives the numbers that it printed too.
    pub fn record_with_numbers(&self, arguments: &str) -> (Profile, Vec<f64>) {
        let output = self.output(&format!("record -o out.stall {arguments}"));
        (self.profile("out.stall"), output.split_whitespace().map(|word| word.parse().unwrap()).collect())
    }

    pub fn snapshots(&self) -> Vec<String> {
        let names =
            fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().file_name().display().to_string());
        names.filter(|name| name.contains(".stall")).collect()
    }
}
