//! The threads behind the event loop: one resolves raw events, and one aggregates the resolved ones.
//!
//! The resolver may wait for the target's files. The aggregator waits for nothing but its events.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, JoinHandle};

use super::End;
use crate::aggregate::Aggregator;
use crate::model::{Event, EventKind, Nanos, Recording, ResolvedEvent};
use crate::resolve::Resolver;
use crate::sys;

/// How many batches may wait for the resolver before samples are dropped and counted.
const QUEUED_BATCHES: usize = 64;
/// The aggregator is woken within an interval only for this many events.
const EVENTS_TO_WAKE: usize = 4096;
/// Merged intervals and saved snapshots leave holes in the heap, which are given back this often.
const TRIM_PERIOD: Nanos = Nanos::millis(10_000);

/// Raw events, in the order of their times.
pub struct Batch {
    pub events: Vec<Event>,
    pub last: Option<LastBatch>,
}

pub struct LastBatch {
    pub end: End,
    /// The resolver drops this once it no longer needs the target to be alive.
    pub target_in_use: Sender<()>,
}

/// What a [`Sink`] is given.
pub struct Update {
    pub recording: Recording,
    /// Some code has no name, and its runtime would give one if the user agreed to ask it.
    pub could_request_maps: bool,
    /// Present in the last update.
    pub end: Option<End>,
}

/// Gets the recording after each interval, on the aggregator's thread.
pub type Sink = Box<dyn FnMut(Update) + Send>;

/// Where the resolver's events go.
pub trait Downstream {
    fn send(&mut self, events: Vec<ResolvedEvent>);

    /// Sends `events`, and returns the recording with them. Absent if nothing aggregates any more.
    fn exchange(&mut self, events: Vec<ResolvedEvent>) -> Option<Recording>;

    /// Sends `events`, and has the recording with them shown.
    fn publish(&mut self, events: Vec<ResolvedEvent>, could_request_maps: bool, end: Option<End>);
}

pub fn resolve(resolver: &mut Resolver, events: Vec<Event>, downstream: &mut impl Downstream) {
    for event in events {
        let is_tick = matches!(event.kind, EventKind::Tick { .. });
        resolver.resolve(event);
        if is_tick {
            if let Some(recording) = downstream.exchange(resolver.take()) {
                resolver.after_interval(&recording);
            }
            downstream.publish(resolver.take(), resolver.could_request_maps(), None);
        }
    }
    resolver.flush();
    if resolver.pending() >= EVENTS_TO_WAKE {
        downstream.send(resolver.take());
    }
}

pub fn finish(resolver: &mut Resolver, last: LastBatch, downstream: &mut impl Downstream) {
    resolver.request_last_maps();
    drop(last.target_in_use);
    resolver.wait_for_last_symbols();
    if let Some(recording) = downstream.exchange(resolver.take()) {
        resolver.capture_last_code(&recording);
    }
    downstream.publish(resolver.take(), false, Some(last.end));
}

/// What the aggregator's thread does after it has taken in a message's events.
enum Then {
    Nothing,
    Reply,
    Publish { could_request_maps: bool, end: Option<End> },
}

struct AggregatorLink {
    messages: SyncSender<(Vec<ResolvedEvent>, Then)>,
    replies: Receiver<Recording>,
}

/// A failure to send means that the aggregator has panicked, which the session notices.
impl Downstream for AggregatorLink {
    fn send(&mut self, events: Vec<ResolvedEvent>) {
        let _ = self.messages.send((events, Then::Nothing));
    }

    fn exchange(&mut self, events: Vec<ResolvedEvent>) -> Option<Recording> {
        self.messages.send((events, Then::Reply)).ok()?;
        self.replies.recv().ok()
    }

    fn publish(&mut self, events: Vec<ResolvedEvent>, could_request_maps: bool, end: Option<End>) {
        let _ = self.messages.send((events, Then::Publish { could_request_maps, end }));
    }
}

fn aggregate(
    mut aggregator: Aggregator,
    messages: Receiver<(Vec<ResolvedEvent>, Then)>,
    replies: &Sender<Recording>,
    mut sink: Sink,
) {
    let mut next_trim = TRIM_PERIOD;
    for (events, then) in messages {
        for event in events {
            aggregator.ingest(event);
        }
        match then {
            Then::Nothing => {}
            Then::Reply => _ = replies.send(aggregator.recording().clone()),
            Then::Publish { could_request_maps, end } => {
                let mut recording = aggregator.recording().clone();
                if let Some(End::Exited(status)) = end {
                    Arc::make_mut(&mut recording.meta).exit_status = Some(status);
                }
                sink(Update { recording, could_request_maps, end });
                if end.is_some() {
                    return;
                }
            }
        }
        let duration = aggregator.recording().duration();
        if duration >= next_trim {
            next_trim = duration + TRIM_PERIOD;
            sys::memory::return_free_pages();
        }
    }
}

/// Returns where to send raw events, and the aggregator's thread, which ends after its last update.
pub fn start(
    mut resolver: Resolver,
    aggregator: Aggregator,
    sink: Sink,
) -> io::Result<(SyncSender<Batch>, JoinHandle<()>)> {
    let (batch_sender, batches) = mpsc::sync_channel::<Batch>(QUEUED_BATCHES);
    let (message_sender, messages) = mpsc::sync_channel(2);
    let (reply_sender, replies) = mpsc::channel();
    let mut link = AggregatorLink { messages: message_sender, replies };
    let aggregator = thread::Builder::new()
        .name("aggregate".into())
        .spawn(move || aggregate(aggregator, messages, &reply_sender, sink))?;
    thread::Builder::new().name("resolve".into()).spawn(move || {
        for batch in batches {
            resolve(&mut resolver, batch.events, &mut link);
            if let Some(last) = batch.last {
                return finish(&mut resolver, last, &mut link);
            }
        }
    })?;
    Ok((batch_sender, aggregator))
}
