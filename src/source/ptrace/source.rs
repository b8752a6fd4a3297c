//! Starts the ptrace sampler, at once or when the user agrees to it, and tells it which threads there are.

use std::io;
use std::sync::mpsc::Receiver;

use super::refusal::{first_if_all, refusal};
use super::sampler::{PtraceSampler, TargetThread};
use crate::model::{Ability, Pid, Sampler, StackRequest};
use crate::process::Change;
use crate::source::overhead::clamp_frequency;
use crate::source::{Context, Message, Source};

const DEFAULT_FREQUENCY: u32 = 99;
/// Each sample pauses the thread for up to 0.1 ms, so more would cost it over a tenth of its time.
const MAX_FREQUENCY: u32 = 1000;

pub struct PtraceSource {
    roots: Vec<Pid>,
    frequency: Option<u32>,
    /// The resolver's requests for deeper stacks. The sampler takes this when it starts.
    requests: Option<Receiver<StackRequest>>,
    sampler: Option<PtraceSampler>,
    /// Threads have come or gone since the sampler was last told.
    is_outdated: bool,
}

impl PtraceSource {
    pub fn new(roots: Vec<Pid>, frequency: Option<u32>, requests: Receiver<StackRequest>) -> Self {
        Self { roots, frequency, requests: Some(requests), sampler: None, is_outdated: true }
    }

    /// Why the target cannot be traced, if no part of it can.
    pub fn refusal(&self) -> Option<String> {
        first_if_all(&self.roots, refusal)
    }

    /// Starts the sampler, unless it has been started before.
    pub fn start(&mut self, context: &mut Context) -> io::Result<()> {
        let Some(requests) = self.requests.take() else { return Ok(()) };
        let wanted = self.frequency.unwrap_or(DEFAULT_FREQUENCY);
        let frequency = clamp_frequency(wanted, MAX_FREQUENCY, "the ptrace sampler's limit", context);
        let has_schedstat = context.access.gap(Ability::QueueTime).is_none();
        self.sampler = Some(PtraceSampler::start(frequency, &self.roots, has_schedstat, requests)?);
        log::info!("started the ptrace sampler at {frequency} Hz");
        context.access.gaps.remove(&Ability::Stacks);
        context.access.sampler = Sampler::Ptrace;
        context.access.frequency = frequency;
        context.report_access();
        Ok(())
    }
}

impl Source for PtraceSource {
    fn drain(&mut self, context: &mut Context) {
        if let Some(sampler) = &self.sampler {
            sampler.drain(context.time, &mut context.out);
        }
    }

    /// A thread is sampled only once it has been found, so the search does not wait for a poll.
    fn after_drain(&mut self, context: &mut Context) {
        let Some(sampler) = &self.sampler else { return };
        context.table.search();
        if std::mem::take(&mut self.is_outdated) || context.table.has_changes() {
            sampler.follow(context.table.living().filter_map(|(tid, thread)| {
                Some(TargetThread { pid: thread.pid, tid, start_time: thread.born? })
            }));
        }
    }

    fn on_change(&mut self, change: &Change, _: &mut Context) {
        self.is_outdated |= matches!(change, Change::ThreadAdded { .. } | Change::ThreadEnded { .. });
    }

    fn handle(&mut self, message: &Message, context: &mut Context) {
        if let Message::StartPtrace = message
            && self.refusal().is_none()
            && let Err(error) = self.start(context)
        {
            context.notice(format!("cannot start the ptrace sampler: {error}"));
        }
    }
}
