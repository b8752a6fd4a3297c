//! The thread that drains the sources, keeps the clock and decides when a recording ends.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender, TryRecvError, TrySendError};

use super::backpressure::drop_on_backpressure;
use super::pipeline::{Batch, LastBatch};
use super::{Command, End};
use crate::loadgen::Load;
use crate::model::{Event, EventKind, Nanos, Observation};
use crate::process::Launched;
use crate::source::{self, Ending, Message, Sources, now};
use crate::sys::clock;
use crate::sys::waker::Waker;

const INTERVAL: Nanos = Nanos::millis(500);
/// Intervals also end at these times, so that the first screen comes early.
const EARLY_TICKS: [Nanos; 2] = [Nanos::millis(100), Nanos::millis(250)];
/// A short-lived process's files must be opened soon after it maps them.
const DRAIN_PERIOD: Nanos = Nanos::millis(50);
/// Waking up is most of what recording costs. So once nothing has started or been mapped for this long, the loop
/// wakes only for the end of an interval or for a ring that fills up.
const QUIET_AFTER: Nanos = Nanos::millis(2000);

/// Sends commands to the event loop and wakes it.
pub struct CommandSender {
    commands: Sender<Command>,
    waker: Arc<Waker>,
}

impl CommandSender {
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.waker.wake();
        }
    }
}

/// The fields drop in this order: the load stops and the events close before a launched command is ended.
pub struct EventLoop {
    load: Option<Arc<Load>>,
    sources: Sources,
    launched: Option<Launched>,
    commands: Receiver<Command>,
    waker: Arc<Waker>,
    start: Nanos,
    deadline: Option<Nanos>,
    /// Our CPU time at the last tick, without the load generator's.
    own_cpu_at_tick: Nanos,
    /// Nobody is waiting for the end of the recording.
    is_abandoned: bool,
}

impl EventLoop {
    pub fn new(
        sources: Sources,
        launched: Option<Launched>,
        load: Option<Arc<Load>>,
        start: Nanos,
        duration: Option<Nanos>,
    ) -> io::Result<(Self, CommandSender)> {
        let (sender, commands) = mpsc::channel();
        let waker = Arc::new(Waker::new()?);
        let mut event_loop = Self {
            load,
            sources,
            launched,
            commands,
            waker: waker.clone(),
            start,
            deadline: duration.map(|duration| start + duration),
            own_cpu_at_tick: Nanos::ZERO,
            is_abandoned: false,
        };
        event_loop.own_cpu_at_tick = event_loop.own_cpu_time();
        Ok((event_loop, CommandSender { commands: sender, waker }))
    }

    fn own_cpu_time(&self) -> Nanos {
        let load = self.load.as_ref().map_or(Nanos::ZERO, |load| load.cpu_time());
        Nanos::from(clock::process_cpu() + source::ptrace_helper_cpu()) - load
    }

    pub fn run(mut self, batches: &SyncSender<Batch>) {
        let mut next_tick = self.start + tick_after(Nanos::ZERO);
        let mut quiet_from = self.start + QUIET_AFTER;
        let mut events = self.sources.take();
        let end = loop {
            events = match batches.try_send(Batch { events, last: None }) {
                Ok(()) => Vec::new(),
                Err(TrySendError::Full(unsent)) => drop_on_backpressure(unsent.events),
                Err(TrySendError::Disconnected(_)) => return,
            };
            self.wait(next_tick, now() >= quiet_from);

            // The status is read before the clock, so that the last drain holds the command's last record.
            let exit = self.launched.as_ref().and_then(Launched::status).map(End::Exited);
            let mut end = exit.or(self.handle_commands());
            let time = now();
            if self.deadline.is_some_and(|deadline| time >= deadline) {
                end.get_or_insert(End::Duration);
            }
            self.sources.drain(time);
            let is_tick = end.is_some() || time >= next_tick || self.sources.have_roots_just_ended();
            if is_tick {
                end = self.poll(end);
                next_tick = self.start + tick_after(time - self.start);
            }
            let new_events = self.sources.take();
            if new_events.iter().any(changes_processes) {
                quiet_from = time + QUIET_AFTER;
            }
            events.extend(new_events);
            if is_tick {
                self.tick(time, end.is_some(), &mut events);
            }
            if let Some(end) = end {
                break end;
            }
        };
        log::info!("the recording has ended: {end:?}");
        if !self.is_abandoned {
            self.finish(events, end, batches);
        }
    }

    fn wait(&self, next_tick: Nanos, is_quiet: bool) {
        let wake = self.deadline.map_or(next_tick, |deadline| deadline.min(next_tick));
        let longest = if is_quiet && self.sources.are_idle() { INTERVAL } else { DRAIN_PERIOD };
        let command_end = self.launched.as_ref().map(Launched::end_descriptor);
        let descriptors = command_end.into_iter().chain([self.waker.descriptor()]);
        self.sources.wait((wake - now()).min(longest).into(), descriptors);
    }

    fn handle_commands(&mut self) -> Option<End> {
        self.waker.reset();
        loop {
            let message = match self.commands.try_recv() {
                Err(TryRecvError::Empty) => return None,
                Ok(Command::Finish) => return Some(End::Stopped),
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => {
                    self.is_abandoned = true;
                    return Some(End::Stopped);
                }
                Ok(Command::UsePtrace) => Message::StartPtrace,
                Ok(Command::Time(function)) => Message::ToggleTiming(function),
                Ok(Command::AdjustLoad(adjustment)) => Message::ChangeLoad(adjustment),
            };
            self.sources.handle(&message, now());
        }
    }

    /// Returns `end`, or the end that the poll has found.
    fn poll(&mut self, end: Option<End>) -> Option<End> {
        let ending = end.map(|end| match end {
            _ if self.is_abandoned => Ending::Abandoned,
            End::Exited(_) | End::Gone => Ending::TargetEnded,
            End::Duration => Ending::Deadline,
            End::Stopped => Ending::Stopped,
        });
        // A launched command's recording goes on until its status is known.
        let ending = self.sources.poll(ending, self.launched.is_none());
        end.or(ending.map(|_| End::Gone))
    }

    fn tick(&mut self, time: Nanos, is_last: bool, events: &mut Vec<Event>) {
        if is_last {
            events.push(Observation::Ending.at(time));
        }
        let own_cpu = self.own_cpu_time();
        events.push(EventKind::Tick { cost: own_cpu - self.own_cpu_at_tick }.at(time));
        self.own_cpu_at_tick = self.own_cpu_at_tick.max(own_cpu);
    }

    fn is_told_to_stop(&self) -> bool {
        self.commands.try_iter().any(|command| command == Command::Stop)
    }

    /// Sends the last events, and keeps a launched command alive for as long as the resolver needs it.
    fn finish(&mut self, mut events: Vec<Event>, end: End, batches: &SyncSender<Batch>) {
        self.load = None;
        self.sources.finish();
        events.extend(self.sources.take());
        let (target_in_use, target_released) = mpsc::channel();
        let mut batch = Batch { events, last: Some(LastBatch { end, target_in_use }) };
        while let Err(TrySendError::Full(unsent)) = batches.try_send(batch) {
            if self.is_told_to_stop() {
                return;
            }
            std::thread::sleep(DRAIN_PERIOD.into());
            batch = unsent;
        }
        while target_released.recv_timeout(DRAIN_PERIOD.into()) == Err(RecvTimeoutError::Timeout) {
            if self.is_told_to_stop() {
                return;
            }
        }
    }
}

fn changes_processes(event: &Event) -> bool {
    matches!(event.kind, EventKind::Fork { .. } | EventKind::Map { .. } | EventKind::Exit { .. })
}

/// The first end of an interval after `elapsed`.
fn tick_after(elapsed: Nanos) -> Nanos {
    let early = EARLY_TICKS.into_iter().find(|&tick| tick > elapsed);
    early.unwrap_or(Nanos((elapsed.0 / INTERVAL.0 + 1) * INTERVAL.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_come_early_at_first_and_then_every_half_second() {
        let ticks = [0, 100, 260, 500, 1730].map(|millis| tick_after(Nanos::millis(millis)));
        assert_eq!(ticks, [100, 250, 500, 1000, 2000].map(Nanos::millis));
    }
}
