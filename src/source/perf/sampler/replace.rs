//! Replaces open events by new ones, since an event's capture, period and scope cannot be changed.

use std::io;

use perf_event::Counter;
use rustc_hash::FxHashSet;

use super::{PerfSampler, Replacement, Subject};
use crate::model::{Capture, Tid};
use crate::source::now;
use crate::source::perf::shared_scope::SharedScope;

const REPLACE_PASSES: usize = 6;

impl PerfSampler {
    /// Replaces all sampling events. Unless those are shared, `threads` is called until it lists no new thread. If
    /// any event is refused, the old ones stay, the capture never changes again, and the result is false.
    pub fn replace(
        &mut self,
        capture: Option<Capture>,
        rate_divisor: u32,
        threads: impl FnMut() -> Vec<Tid>,
    ) -> bool {
        self.configure(capture.unwrap_or(self.capture_sizer.current), rate_divisor);
        for stream in self.streams.iter_mut().filter(|stream| stream.layout.is_some()) {
            stream.builder.enable_on_exec(false).enabled(true);
        }
        let sampling =
            Vec::from_iter((0..self.streams.len()).filter(|&index| self.streams[index].layout.is_some()));
        let result = self.exchange(&sampling, |sampler| match sampler.scope {
            Some(_) => sampler.open_streams(Subject::Scope, &sampling),
            None => sampler.open_on_threads(&sampling, threads),
        });
        if let Err(error) = result {
            log::warn!("cannot open new perf events: {error}");
            self.capture_sizer.give_up();
            self.configure(self.capture_sizer.current, self.rate_divisor);
            return false;
        }
        self.rate_divisor = rate_divisor;
        if let Some(capture) = capture {
            self.capture_sizer.adopt(capture);
        }
        true
    }

    /// Replaces all events by shared ones on `scope`. If that fails, the old ones stay.
    pub fn move_to(&mut self, scope: SharedScope) -> io::Result<()> {
        let place = scope.cgroup().map_or("the CPUs".into(), |group| group.folder.display().to_string());
        let previous = self.scope.replace(scope);
        let all = Vec::from_iter(0..self.streams.len());
        // The old events are about to give their descriptors back.
        let borrowed = self.events_per_thread();
        self.spare_descriptors += borrowed;
        let result = self.exchange(&all, |sampler| sampler.open_streams(Subject::Scope, &all));
        self.spare_descriptors -= borrowed;
        if let Err(error) = result {
            log::warn!("cannot open perf events on {place}: {error}");
            self.scope = previous;
            return Err(error);
        }
        log::info!("the perf events are on {place} from now on");
        self.switch_replacement = self.replacement;
        self.first_shared_event = self.first_shared_event.min(self.replacement.first_event);
        self.swap_blockers.clear();
        Ok(())
    }

    /// Lets `open` add events to `streams`, and then closes their old events, or else the new ones if it has failed.
    fn exchange(
        &mut self,
        streams: &[usize],
        open: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let old_counts = Vec::from_iter(self.streams.iter().map(|stream| stream.events.len()));
        let first_event = open(self).and_then(|()| {
            self.streams[0].events.get(old_counts[0]).map(Counter::id).ok_or(io::ErrorKind::NotFound.into())
        });
        if let Ok(first_event) = first_event {
            self.replacement = Replacement { first_event, time: now() };
            self.previous_rate_divisor = self.rate_divisor;
        }
        for &index in streams {
            let stream = &mut self.streams[index];
            if first_event.is_err() {
                stream.events.truncate(old_counts[index]);
                continue;
            }
            stream.events.drain(..old_counts[index]);
            // A pinned event that found no counter beside the one that it replaces stays off until it is enabled.
            for event in stream.events.iter_mut().filter(|_| stream.is_pinned) {
                let _ = event.enable();
            }
        }
        let open: FxHashSet<u64> =
            self.streams.iter().flat_map(|stream| &stream.events).map(Counter::id).collect();
        self.rings_of_events.retain(|event, _| open.contains(event));
        first_event.map(drop)
    }

    fn open_streams(&mut self, subject: Subject, streams: &[usize]) -> io::Result<()> {
        for &index in streams {
            if let Err(error) = self.open(subject, index)
                && error.raw_os_error() != Some(libc::ESRCH)
                && !self.streams[index].is_optional
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn open_on_threads(
        &mut self,
        streams: &[usize],
        mut threads: impl FnMut() -> Vec<Tid>,
    ) -> io::Result<()> {
        let mut covered = FxHashSet::default();
        for _ in 0..REPLACE_PASSES {
            let fresh: Vec<_> = threads().into_iter().filter(|&tid| covered.insert(tid)).collect();
            if fresh.is_empty() {
                return Ok(());
            }
            for tid in fresh {
                self.open_streams(Subject::Thread(tid), streams)?;
            }
        }
        Err(io::Error::other("threads are started faster than they get events"))
    }
}
