//! Reads the outer part of stacks that are too deep for a sample, without stopping their threads.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::thread;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Context, Source, now};
use crate::model::{Event, EventKind, Observation, StackRanges, StackRead, StackRequest, Tid};
use crate::sys::random::jitter;
use crate::sys::{clock, ptrace};

/// The average time between rounds. Callers that take turns faster than this cannot be told apart.
const PERIOD: Duration = Duration::from_millis(2);
/// After a round, the thread sleeps for at least this many times the CPU time that the round took.
const SLEEP_FACTOR: u32 = 20;
const QUEUED_READS: usize = 256;
const REFUSED: &str =
    "stacks deeper than a sample holds are cut, because the target's memory cannot be read; run with sudo";

/// The reader's thread sleeps while there is nothing to read, and ends when the resolver does.
pub struct StackReader {
    reads: Receiver<Event>,
    had_reads: bool,
}

impl StackReader {
    pub fn start(requests: Receiver<StackRequest>) -> io::Result<Self> {
        let (out, reads) = sync_channel(QUEUED_READS);
        thread::Builder::new().name("stack-reader".into()).spawn(move || run(&requests, &out))?;
        Ok(Self { reads, had_reads: false })
    }
}

impl Source for StackReader {
    fn is_idle(&self) -> bool {
        !self.had_reads
    }

    fn drain(&mut self, context: &mut Context) {
        let reported = context.out.len();
        context.out.extend(self.reads.try_iter());
        self.had_reads = context.out.len() > reported;
    }
}

#[derive(Default)]
struct DeepStack {
    wanted: StackRanges,
    last_read: Option<StackRead>,
}

/// Fails only if the first range cannot be read. A later one may come from a wrong guess at a frame's size.
fn read_ranges(tid: Tid, ranges: &[Range<u64>]) -> io::Result<Vec<(u64, Vec<u8>)>> {
    let mut parts = Vec::new();
    for range in ranges {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        match ptrace::read_memory(tid.0, range.start, &mut bytes) {
            Ok(length) => {
                bytes.truncate(length);
                parts.push((range.start, bytes));
            }
            Err(error) if parts.is_empty() => return Err(error),
            Err(_) => {}
        }
    }
    Ok(parts)
}

impl DeepStack {
    fn read(&mut self, tid: Tid) -> io::Result<StackRead> {
        let began = now();
        let parts = read_ranges(tid, &self.wanted.ranges)?;
        let unchanged = self.last_read.take().filter(|last| *last.parts == parts);
        let parts = unchanged.map_or_else(|| Arc::from(parts), |last| last.parts);
        Ok(self.last_read.insert(StackRead { began, parts }).clone())
    }
}

fn run(requests: &Receiver<StackRequest>, out: &SyncSender<Event>) {
    let mut stacks = FxHashMap::<Tid, DeepStack>::default();
    loop {
        if stacks.is_empty() {
            let Ok(request) = requests.recv() else { return };
            stacks.entry(request.tid).or_default().wanted.take_request(request);
        }
        let cpu = clock::thread_cpu();
        for request in requests.try_iter() {
            stacks.entry(request.tid).or_default().wanted.take_request(request);
        }
        stacks.retain(|_, stack| now() - stack.wanted.requested < StackRequest::LIFETIME);
        let mut failed = Vec::new();
        for (&tid, stack) in &mut stacks {
            let kind = match stack.read(tid) {
                Ok(read) => EventKind::StackRead { tid, read },
                Err(error) => {
                    failed.push(tid);
                    // The thread has ended, or the ranges start outside its stack. Its next samples will ask anew.
                    if error.kind() != io::ErrorKind::PermissionDenied {
                        continue;
                    }
                    Observation::Notice(REFUSED.into()).into()
                }
            };
            if let Err(TrySendError::Disconnected(_)) = out.try_send(kind.at(now())) {
                return;
            }
        }
        for tid in failed {
            stacks.remove(&tid);
        }
        thread::sleep(jitter(PERIOD).max((clock::thread_cpu() - cpu) * SLEEP_FACTOR));
    }
}
