//! A child process that does not outlive its test.

use std::io::{Read, Write};
use std::process::{Child, ExitStatus, Output};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{text, until};

/// What has come through a pipe so far.
#[derive(Default)]
struct Stream {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Stream {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { bytes, reader: Some(reader) }
    }

    fn text(&self) -> String {
        text(&self.bytes.lock().unwrap())
    }

    #[track_caller]
    fn await_text(&self, wanted: &str) -> String {
        until(|| {
            Some(self.text())
                .filter(|text| text.contains(wanted))
                .ok_or_else(|| format!("{wanted:?} in {:?}", self.text()))
        })
    }

    fn all(&self) -> Vec<u8> {
        until(|| {
            self.reader
                .as_ref()
                .is_none_or(JoinHandle::is_finished)
                .then_some(())
                .ok_or("a child holds the pipe".into())
        });
        self.bytes.lock().unwrap().clone()
    }
}

pub struct Process {
    child: Child,
    output: Stream,
    error: Stream,
}

pub fn is_running(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/stat")).is_ok_and(|stat| !text(&stat).contains(") Z "))
}

/// The letter of each of its threads, as in `R` or `T`.
pub fn states(pid: u32) -> String {
    let threads = procfs::process::Process::new(pid as i32).and_then(|process| process.tasks());
    threads.into_iter().flatten().filter_map(|thread| Some(thread.ok()?.stat().ok()?.state)).collect()
}

fn cpu_time(pid: u32) -> f64 {
    let stat = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap();
    (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64
}

/// Waits until it has used so much more CPU time.
#[track_caller]
pub fn works(pid: u32, seconds: f64) {
    let end = cpu_time(pid) + seconds;
    until(|| (cpu_time(pid) >= end).then_some(()).ok_or(format!("{seconds} s of CPU time")));
}

impl Process {
    pub fn new(mut child: Child) -> Self {
        let output = child.stdout.take().map(Stream::of).unwrap_or_default();
        let error = child.stderr.take().map(Stream::of).unwrap_or_default();
        Self { child, output, error }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Of all its threads, in seconds. One that has ended keeps it until it is waited for.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn cpu_time(&self) -> f64 {
        cpu_time(self.id())
    }

    #[track_caller]
    pub fn works(&self, seconds: f64) {
        works(self.id(), seconds);
    }

    /// Answers a program's `meet`.
    pub fn go(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    pub fn output(&self) -> String {
        self.output.text()
    }

    #[track_caller]
    pub fn await_output(&mut self, wanted: &str) -> String {
        self.output.await_text(wanted)
    }

    #[track_caller]
    pub fn await_error(&mut self, wanted: &str) -> String {
        self.error.await_text(wanted)
    }

    /// Waits until `stalltop record` names its one target.
    #[track_caller]
    pub fn recorded_pid(&mut self) -> u32 {
        const AFTER: &str = "); Ctrl-C stops";
        let said = self.await_error(AFTER);
        said.split_once(AFTER).unwrap().0.rsplit_once('(').unwrap().1.parse().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        until(|| {
            self.child.try_wait().unwrap().ok_or_else(|| format!("the end, after {:?}", self.error.text()))
        })
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        Output { status: self.wait(), stdout: self.output.all(), stderr: self.error.all() }
    }
}

impl Drop for Process {
    /// TERM, so that stalltop ends what it launched.
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
