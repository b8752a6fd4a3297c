//! Runs stalltop and its targets in a folder of their own, at a chosen level of access.
//!
//! A test has to hold on a busy machine. So its targets work for a fixed amount of CPU time, it takes the truth from
//! what the target measured in the same run, and it waits for events with [`until`] instead of sleeping.

mod build;
pub mod cgroup;
pub mod guest;
mod process;
mod profile;
pub mod pyroscope;
mod requirements;
mod runtime;
pub mod server;
mod shop;
mod terminal;
pub mod web;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use rustix::process::Signal;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

pub use self::process::{Process, is_running, states, works};
pub use self::profile::Profile;
pub use self::requirements::{
    example, is_root, needs, needs_hardware, needs_ptrace_attach, needs_root, needs_tools, needs_two_cpus,
    needs_x86_64, skip, tool,
};
pub use self::runtime::Workload;
pub use self::server::Server;
pub use self::shop::{Language, Shop};
pub use self::terminal::Terminal;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const NOBODY: u32 = 65534;
/// Only a test that is failing waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `condition` until it returns a value. The error that it returns meanwhile says what is still missing.
#[track_caller]
pub fn until<T>(mut condition: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match condition() {
            Ok(found) => return found,
            Err(missing) if start.elapsed() > WAIT_TIMEOUT => panic!("gave up waiting: {missing}"),
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Polls `condition` until it is true. `awaited` completes "gave up waiting: ...".
#[track_caller]
pub fn until_true(awaited: &str, mut condition: impl FnMut() -> bool) {
    until(|| if condition() { Ok(()) } else { Err(awaited.into()) });
}

#[allow(dead_code, reason = "only the benchmarks use it")]
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The number of the `nth` of the CPUs that the tests were started on, or of the last one if there are fewer.
pub fn nth_cpu(nth: usize) -> usize {
    static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap());
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| ALLOWED.is_set(cpu));
    cpus.take(nth.saturating_add(1)).last().unwrap()
}

fn only_cpu(nth: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(nth_cpu(nth));
    set
}

/// Pins the calling thread, and so whatever it starts afterwards, to the `nth` CPU.
pub fn pin(nth: usize) {
    sched_setaffinity(None, &only_cpu(nth)).unwrap();
}

/// Pins a thread of another process to the `nth` CPU.
pub fn pin_thread(tid: i32, nth: usize) {
    sched_setaffinity(Pid::from_raw(tid), &only_cpu(nth)).unwrap();
}

/// The access that stalltop and its targets get.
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

/// A temporary folder in which a test builds and runs programs, all at one level of access.
pub struct Lab {
    folder: tempfile::TempDir,
    pub created: SystemTime,
    pub level: Level,
    stalltop: PathBuf,
    /// Compiler flags for every C program. `burn.h` explains them.
    defines: &'static str,
    /// No process may read another's memory, as under Yama.
    refuses_memory_reads: bool,
}

/// Every test with a lab holds this lock for reading, and one that must run alone holds it for writing.
static MACHINE: RwLock<()> = RwLock::new(());

thread_local! {
    /// Each test has a thread of its own. It locks once for all its labs, since a second lock would queue behind a
    /// writer that waits for the first.
    static SHARE_OF_MACHINE: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Lab {
    pub fn new(level: Level) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        SHARE_OF_MACHINE.with_borrow_mut(|share| {
            share.get_or_insert_with(|| MACHINE.read().unwrap_or_else(PoisonError::into_inner));
        });
        let stalltop = env!("CARGO_BIN_EXE_stalltop").into();
        let mut lab = Self {
            folder,
            created: SystemTime::now(),
            level,
            stalltop,
            defines: "",
            refuses_memory_reads: false,
        };
        if lab.changes_user() {
            lab.stalltop = lab.copy(&lab.stalltop);
        }
        lab
    }

    /// The output of `doctor --json` at this lab's level.
    pub fn doctor(&self) -> &'static Value {
        static BY_LEVEL: [OnceLock<Value>; 4] = [const { OnceLock::new() }; 4];
        BY_LEVEL[self.level as usize].get_or_init(|| self.json("doctor --json"))
    }

    /// A lab for a test that needs perf events, or `None` if this machine refuses them at that level.
    pub fn with_perf(level: Level) -> Option<Self> {
        let lab = Self { defines: "-DSKIP_PAUSES", ..Self::new(level) };
        needs(lab.doctor()["level"] != "locked", "perf events, which are refused here").then_some(lab)
    }

    /// The same lab, in which a runtime's functions can have only the names that it writes to a perf map.
    pub fn without_memory_reads(self) -> Self {
        Self { refuses_memory_reads: true, ..self }
    }

    /// A lab for a test that needs uprobes and tracepoints, or `None` if they cannot be had.
    pub fn with_tracing() -> Option<Self> {
        if !needs_root("for uprobes and tracepoints") {
            return None;
        }
        let lab = Self::new(Level::Own);
        let is_available = lab.doctor()["abilities"]["tracing"]["available"] == true;
        needs(is_available, "a kernel that allows uprobes").then_some(lab)
    }

    /// Waits until the other running tests have ended, and lets no test start until the guard is dropped.
    pub fn exclude_others(&mut self) -> RwLockWriteGuard<'static, ()> {
        SHARE_OF_MACHINE.set(None);
        MACHINE.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn changes_user(&self) -> bool {
        self.level != Level::Own && is_root()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Copies a program into the lab. Another process writes it: a descriptor of ours could leak into another test's
    /// fork, and the kernel refuses to execute a file that is open for writing.
    pub fn copy(&self, program: &Path) -> PathBuf {
        let copy = self.folder.path().join(program.file_name().unwrap());
        assert!(Command::new("cp").arg(program).arg(&copy).status().unwrap().success());
        copy
    }

    fn try_shell(&self, script: &str) -> Output {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).env("SOURCES", SOURCES).current_dir(&self.folder).output().unwrap()
    }

    /// Runs a script that prepares files, with the tests' own user and environment. `$SOURCES` is `tests/programs`.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        let output = self.try_shell(script);
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
    }

    /// Whether `script` succeeds, which shows that `what` is installed.
    #[track_caller]
    pub fn needs_success(&self, script: &str, what: &str) -> bool {
        needs(self.try_shell(script).status.success(), what)
    }

    /// The options with which `unshare` can make `namespaces` here, if it can.
    pub fn unshare(&self, namespaces: &str) -> Option<String> {
        tool("mount")?;
        let options = format!("{} {namespaces}", if is_root() { "" } else { "--map-root-user" });
        let works =
            self.spawn(self.command(tool("unshare")?, &format!("{options} true"))).finish().status.success();
        needs(works, "namespaces, which are refused here").then_some(options)
    }

    /// A command that runs in the lab with an almost empty environment. `arguments` are split as a shell would.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(shlex::split(arguments).unwrap()).current_dir(&self.folder).process_group(0);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.folder.path());
        if !cgroup::confine() {
            command.env("STALLTOP_PERF_SCOPE", "threads");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.changes_user() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Like [`Self::command`], from one line that has the program and its arguments.
    pub fn line(&self, command: &str) -> Command {
        let (program, arguments) = command.split_once(' ').unwrap_or((command, ""));
        self.command(program, arguments)
    }

    pub fn stalltop(&self, arguments: &str) -> Command {
        self.command(&self.stalltop, arguments)
    }

    /// A command that runs stalltop after a shell has run `prelude`, such as `ulimit -n 64`. `wrapper` runs that shell.
    pub fn after(&self, wrapper: &str, prelude: &str, arguments: &str) -> Command {
        let script = format!("{prelude}; exec {} {arguments}", self.stalltop.display());
        self.line(format!("{wrapper} sh -ec {}", shlex::try_quote(&script).unwrap()).trim_start())
    }

    /// Starts a command at the lab's level. A seccomp filter passes from the thread that installs it to that thread's
    /// children, so the filtered levels start it from a thread of its own.
    pub fn spawn(&self, mut command: Command) -> Process {
        let refused: &[i64] = match self.level {
            Level::Own | Level::User if self.refuses_memory_reads => &[libc::SYS_process_vm_readv],
            Level::Own | Level::User => return Process::new(command.spawn().unwrap()),
            Level::Locked => &[libc::SYS_perf_event_open],
            Level::Sealed => &[libc::SYS_perf_event_open, libc::SYS_ptrace],
        };
        let rules: BTreeMap<_, _> = refused.iter().map(|&call| (call, Vec::new())).collect();
        let refusal = SeccompAction::Errno(libc::EPERM as u32);
        let arch = std::env::consts::ARCH.try_into().unwrap();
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

    /// Starts to record `target`, and returns once the recording is on. Pass the result to [`Self::conclude`].
    pub fn attach(&self, target: &Process, options: &str) -> Process {
        let mut recorder =
            self.spawn(self.stalltop(&format!("record -o out.stall -p {} {options}", target.id())));
        recorder.await_error("recording");
        recorder
    }

    /// Starts a program and, once it has printed a line, records `seconds` of its CPU time.
    pub fn observe(&self, program: &str, options: &str, seconds: f64) -> Profile {
        self.observe_process(&self.start(program), options, seconds)
    }

    /// Records `seconds` of a running process's CPU time.
    pub fn observe_process(&self, target: &Process, options: &str, seconds: f64) -> Profile {
        let recorder = self.attach(target, options);
        target.works(seconds);
        self.interrupt(recorder)
    }

    /// Launches a command that runs for ever, and records `seconds` of its CPU time.
    pub fn record_work(&self, arguments: &str, seconds: f64) -> Profile {
        let mut recorder = self.spawn(self.stalltop(&format!("record -o out.stall {arguments}")));
        works(recorder.recorded_pid(), seconds);
        self.interrupt(recorder)
    }

    /// Ends a recording as Ctrl-C does, and reads it.
    pub fn interrupt(&self, recorder: Process) -> Profile {
        recorder.signal(Signal::INT);
        self.conclude(recorder)
    }

    /// Waits for a recording to end, and reads it.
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

    /// Reads the part of the last recording that `options` choose.
    pub fn selection(&self, options: &str) -> Profile {
        self.profile(&format!("out.stall {options}"))
    }

    /// Records a command to its end, and gives the numbers that it printed too.
    pub fn record_with_numbers(&self, arguments: &str) -> (Profile, Vec<f64>) {
        let output = self.output(&format!("record -o out.stall {arguments}"));
        (self.profile("out.stall"), output.split_whitespace().map(|word| word.parse().unwrap()).collect())
    }

    /// The names of the snapshots in the lab.
    pub fn snapshots(&self) -> Vec<String> {
        let names =
            fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().file_name().display().to_string());
        names.filter(|name| name.contains(".stall")).collect()
    }
}
