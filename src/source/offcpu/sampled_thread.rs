//! Takes one off-CPU sample of one thread, through /proc and without stopping it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::endpoints::{Descriptor, EndpointFinder};
use super::lock_words::read_word;
use super::reason::reason;
use super::syscall::BlockedSyscall;
use crate::model::{AwaitedIo, LockWord, Nanos, Pid, Registers, Text, Tid, Wait, WaitReason};
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::source::now;
use crate::sys::ptrace::read_memory;

const STACK_BYTES: usize = 64 << 10;
const DEEP_STACK_BYTES: usize = 8 << 20;
const MAX_KERNEL_STACKS: usize = 1024;
/// A thread that wakes while its stack is copied is sampled again, up to this many times in all.
const MAX_ATTEMPTS: usize = 3;

/// One of a thread's files in /proc, which is read again and again.
struct ProcFile {
    path: String,
    file: Option<File>,
}

impl ProcFile {
    fn read(&mut self, keep_open: bool) -> std::io::Result<String> {
        let file = match self.file.take() {
            Some(file) => file,
            None => File::open(&self.path)?,
        };
        let mut buffer = [0; 256];
        let length = file.read_at(&mut buffer, 0)?;
        self.file = keep_open.then_some(file);
        Ok(String::from_utf8_lossy(&buffer[..length]).trim_end().into())
    }
}

pub enum ThreadState {
    /// The thread is in the same wait as at the last sample.
    Unchanged,
    Running,
    /// `owner` is the word that would say who holds the lock, with its value.
    Blocked {
        seen: Nanos,
        wait: Box<Wait>,
        owner: Option<(LockWord, u64)>,
    },
    Gone,
}

/// Everything that determines the kernel stack of a wait. The wait channel alone does not, since many paths end in
/// one, such as `wait_woken`.
#[derive(Clone, PartialEq, Eq, Hash)]
struct KernelPath {
    call: &'static str,
    channel: String,
    /// The socket, pipe or terminal that is waited for.
    file: Option<PathBuf>,
    futex_operation: Option<u64>,
}

impl KernelPath {
    /// Returns `None` for a wait that can still be reached by several paths, such as one for the disk.
    fn of(call: &BlockedSyscall, file: Option<&Path>, channel: &str, reason: WaitReason) -> Option<Self> {
        let name = call.name?;
        let is_decided = match reason {
            WaitReason::Poll | WaitReason::Sleep | WaitReason::Child => true,
            WaitReason::Lock => name.starts_with("futex"),
            WaitReason::Network | WaitReason::Pipe => file.is_some(),
            _ => false,
        };
        is_decided.then(|| Self {
            call: name,
            channel: channel.into(),
            file: file.map(PathBuf::from),
            futex_operation: call.arguments.get(1).copied().filter(|_| name == "futex"),
        })
    }
}

/// What the samples of all threads share.
#[derive(Default)]
pub struct SampleCache {
    buffer: Vec<u8>,
    /// Kernel stacks are cached, because reading one takes ten times as long as the rest of a sample.
    kernel_stacks: FxHashMap<KernelPath, Arc<[Text]>>,
    may_not_read_kernel_stacks: bool,
    pub endpoints: EndpointFinder,
}

impl SampleCache {
    /// Returns the thread's kernel stack, which takes root, or else just its wait channel. `progress` is the thread's
    /// schedstat from before its system call was read.
    fn kernel_stack(
        &mut self,
        thread: &SampledThread,
        progress: Option<[u64; 3]>,
        path: Option<KernelPath>,
        channel: &str,
    ) -> Arc<[Text]> {
        let channel_alone = || Arc::from_iter((!matches!(channel, "" | "0")).then(|| Text::new(channel)));
        if self.may_not_read_kernel_stacks {
            return channel_alone();
        }
        if let Some(known) = path.as_ref().and_then(|path| self.kernel_stacks.get(path)) {
            return known.clone();
        }
        let text = match fs::read_to_string(proc::thread_file(thread.pid, thread.tid, "stack")) {
            Ok(text) => text,
            Err(error) => {
                if error.kind() == ErrorKind::PermissionDenied {
                    log::info!(
                        "kernel stacks in /proc cannot be read, so waits have only their wait channel"
                    );
                    self.may_not_read_kernel_stacks = true;
                }
                return channel_alone();
            }
        };
        let frames: Arc<[Text]> =
            text.lines().filter_map(|line| Some(line.split(' ').nth(1)?.split('+').next()?.into())).collect();
        // The thread may have woken meanwhile, and be in another wait by now.
        if frames.first().is_none_or(|first| **first != *channel) || thread.progress() != progress {
            return channel_alone();
        }
        if let Some(path) = path {
            if self.kernel_stacks.len() >= MAX_KERNEL_STACKS {
                self.kernel_stacks.clear();
            }
            self.kernel_stacks.insert(path, frames.clone());
        }
        frames
    }
}

/// What a thread's files said when it was last found blocked.
#[derive(PartialEq)]
struct LastWait {
    progress: Option<[u64; 3]>,
    syscall_line: String,
}

pub struct SampledThread {
    pub pid: Pid,
    tid: Tid,
    keep_open: bool,
    schedstat: Schedstat,
    syscall: ProcFile,
    wchan: ProcFile,
    blocked: Option<LastWait>,
    /// The stack has been too deep for the usual copy.
    pub is_deep: bool,
}

impl SampledThread {
    pub fn new(pid: Pid, tid: Tid, keep_open: bool) -> Self {
        let [syscall, wchan] =
            ["syscall", "wchan"].map(|name| ProcFile { path: proc::thread_file(pid, tid, name), file: None });
        Self {
            pid,
            tid,
            keep_open,
            schedstat: Schedstat::new(pid, tid, keep_open),
            syscall,
            wchan,
            blocked: None,
            is_deep: false,
        }
    }

    /// Makes the next sample report the wait in full, even if it is unchanged.
    pub fn forget(&mut self) {
        self.blocked = None;
    }

    /// A kernel without schedstat may still have the file, with zeros.
    fn progress(&self) -> Option<[u64; 3]> {
        self.schedstat.read().filter(|fields| fields[2] > 0)
    }

    /// `is_thread` says whether a number is the id of one of the target's threads.
    pub fn sample(
        &mut self,
        cache: &mut SampleCache,
        period: Nanos,
        is_thread: impl Fn(Tid) -> bool,
    ) -> ThreadState {
        for _ in 1..MAX_ATTEMPTS {
            match self.try_sample(cache, period, &is_thread) {
                ThreadState::Blocked { wait, .. } if wait.registers.is_some() && wait.stack.is_empty() => {
                    self.forget()
                }
                state => return state,
            }
        }
        self.try_sample(cache, period, &is_thread)
    }

    fn try_sample(
        &mut self,
        cache: &mut SampleCache,
        period: Nanos,
        is_thread: impl Fn(Tid) -> bool,
    ) -> ThreadState {
        let progress = self.progress();
        let before = self.blocked.take();
        if progress.is_some() && before.as_ref().is_some_and(|before| before.progress == progress) {
            self.blocked = before;
            return ThreadState::Unchanged;
        }
        let line = match self.syscall.read(self.keep_open) {
            Ok(line) if line == "running" => return ThreadState::Running,
            Ok(line) => line,
            Err(error) if !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {
                return ThreadState::Gone;
            }
            Err(_) => match proc::thread_stat(self.pid, self.tid) {
                Ok(stat) if stat.state == 'R' => return ThreadState::Running,
                Ok(stat) if !proc::is_ending(&stat) => String::new(),
                _ => return ThreadState::Gone,
            },
        };
        let channel = self.wchan.read(self.keep_open).unwrap_or_default();
        let call = BlockedSyscall::parse(&line);
        // The ptrace sampler's pauses are not the target's waits, and a thread that is ending has no stack.
        if channel == "ptrace_stop" || call.as_ref().is_some_and(|call| call.sp == 0) {
            return ThreadState::Running;
        }
        self.blocked = Some(LastWait { progress, syscall_line: line });
        if self.blocked == before {
            return ThreadState::Unchanged;
        }
        self.describe(cache, call.as_ref(), &channel, progress, period, is_thread)
    }

    /// Describes a new wait. `progress` is the thread's schedstat from before its system call was read.
    fn describe(
        &self,
        cache: &mut SampleCache,
        call: Option<&BlockedSyscall>,
        channel: &str,
        progress: Option<[u64; 3]>,
        period: Nanos,
        is_thread: impl Fn(Tid) -> bool,
    ) -> ThreadState {
        let Self { pid, tid, .. } = *self;
        // A wake-up from before this time must have ended an earlier wait.
        let seen = now();
        let joined = call.and_then(BlockedSyscall::possible_join).filter(|&other| is_thread(other));
        let futex = call.and_then(BlockedSyscall::futex).filter(|_| joined.is_none());
        let futex_pattern = call.and_then(BlockedSyscall::futex_pattern);
        // A lock may be held for microseconds, so its owner is read first.
        let owner = futex.zip(futex_pattern).and_then(|(futex, pattern)| {
            let word = LockWord { pid, address: pattern.owner_word(futex) };
            Some((word, read_word(word)?))
        });
        let read_descriptor = |descriptor| Descriptor::read(pid, tid, descriptor);
        let transfer = call.and_then(BlockedSyscall::descriptor).and_then(read_descriptor);
        let polled = call.map(|call| call.polled(tid)).unwrap_or_default();
        let polled = Vec::from_iter(polled.into_iter().filter_map(read_descriptor));
        let mut stack = call.map(|call| self.copy_stack(cache, call.sp)).unwrap_or_default();
        let has_moved = self.progress() != progress;
        if has_moved {
            stack.clear();
        }

        let file = transfer.as_ref().map(|descriptor| descriptor.file.as_path());
        let reason = match joined {
            Some(_) => WaitReason::Child,
            None => reason(call.and_then(|call| call.name), file, channel),
        };
        let path = call.and_then(|call| KernelPath::of(call, file, channel, reason));
        let kernel = cache.kernel_stack(self, progress, path, channel);
        let io = match &transfer {
            // The descriptor may have been closed, and its number used again.
            _ if has_moved => AwaitedIo::Unknown,
            Some(descriptor) => cache.endpoints.of_transfer(descriptor, reason),
            None => cache.endpoints.of_poll(&polled),
        };
        let registers =
            call.map(|call| [(Registers::SP, call.sp), (Registers::PC, call.pc)].into_iter().collect());
        let wait =
            Wait { pid, tid, reason, futex, futex_pattern, joined, io, registers, stack, kernel, period };
        ThreadState::Blocked { seen, wait: wait.into(), owner }
    }

    /// Copies the stack from `sp` upwards. Most stacks end at a guard page or an unmapped page well before the limit.
    fn copy_stack(&self, cache: &mut SampleCache, sp: u64) -> Vec<u8> {
        let most = if self.is_deep { DEEP_STACK_BYTES } else { STACK_BYTES };
        cache.buffer.resize(cache.buffer.len().max(most), 0);
        let length = read_memory(self.tid.0, sp, &mut cache.buffer[..most]).unwrap_or(0);
        cache.buffer[..length].to_vec()
    }
}
