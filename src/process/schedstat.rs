//! Reads a thread's `schedstat`, which is by far the cheapest way to learn whether it has run.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::model::{Pid, Tid};
use crate::process::proc;

pub struct Schedstat {
    path: String,
    /// The file is kept open where descriptors allow. That is four times as fast, and never reads a new thread that
    /// has the old one's id.
    file: Option<File>,
}

impl Schedstat {
    pub fn new(pid: Pid, tid: Tid, keep_open: bool) -> Self {
        let path = proc::thread_file(pid, tid, "schedstat");
        Self { file: keep_open.then(|| File::open(&path).ok()).flatten(), path }
    }

    /// Returns the nanoseconds on a CPU, the nanoseconds in a run queue, and the number of timeslices. A timeslice
    /// begins with each context switch to the thread.
    pub fn read(&self) -> Option<[u64; 3]> {
        let mut buffer = [0; 80];
        let length = match &self.file {
            Some(file) => file.read_at(&mut buffer, 0),
            None => File::open(&self.path).and_then(|file| file.read_at(&mut buffer, 0)),
        };
        let mut fields = std::str::from_utf8(&buffer[..length.ok()?]).ok()?.split_ascii_whitespace();
        let mut next = || fields.next()?.parse().ok();
        Some([next()?, next()?, next()?])
    }
}
