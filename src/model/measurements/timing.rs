//! Durations that are measured by tracing their start and end, and how much of the time was traced.

use crate::model::{Histogram, Nanos, NanosRange, Text};

/// A kind of tracing. It costs the target time at every event, and so may have to run in short bursts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Tracer {
    /// Context switches, and wake-ups where those are available.
    Switches,
    Syscalls,
    Allocations,
    /// Calls of the function with this name.
    Calls(Text),
}

impl Tracer {
    /// What the tracer does, for a message such as `cannot time lookup`.
    pub fn task(&self) -> String {
        match self {
            Self::Switches => "trace switches".into(),
            Self::Syscalls => "trace system calls".into(),
            Self::Allocations => "trace allocations".into(),
            Self::Calls(function) => format!("time {function}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Span {
    /// From a read on an accepted socket to the next write on it.
    Service,
    /// A call of the function with this name. Of recursive calls, only the outermost counts.
    Call(Text),
    /// A runtime had stopped its threads to collect garbage.
    GcPause,
    /// From being preempted to running again.
    Runqueue,
    /// From being woken to running.
    Wakeup,
    /// From blocking to running again.
    Blocked,
    Syscall(Text),
}

impl Span {
    /// A runtime times its pauses itself, so those have no tracer.
    pub fn tracer(&self) -> Option<Tracer> {
        match self {
            Self::Runqueue | Self::Wakeup | Self::Blocked => Some(Tracer::Switches),
            Self::Service | Self::Syscall(_) => Some(Tracer::Syscalls),
            Self::Call(function) => Some(Tracer::Calls(function.clone())),
            Self::GcPause => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    /// The durations. Where the cost of probes makes them uncertain, these are their upper bounds.
    pub histogram: Histogram,
    /// The lower bounds of the durations, including those of spans that were still open when tracing paused. It is
    /// empty where durations are taken as they were measured.
    pub shortest: Histogram,
    /// The number of spans whose start was seen, but not their end.
    pub missed: u64,
    /// The number of calls made inside a call of the same function.
    pub nested: u64,
    /// The bytes that system calls read or wrote.
    pub bytes: u64,
}

impl Timing {
    pub fn record(&mut self, duration: NanosRange) {
        self.histogram.record(duration.most);
        self.shortest.record(duration.least);
    }

    /// The number of spans whose start was seen.
    pub fn count(&self) -> u64 {
        self.histogram.count().max(self.shortest.count()).saturating_add(self.missed)
    }

    pub fn merge(&mut self, other: &Self) {
        self.histogram.merge(&other.histogram);
        self.shortest.merge(&other.shortest);
        self.missed = self.missed.saturating_add(other.missed);
        self.nested = self.nested.saturating_add(other.nested);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// How many events a tracer missed while it was paused.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct MissedEvents {
    pub pause: Nanos,
    pub least: u64,
    /// This is `u64::MAX` if no upper bound is known.
    pub most: u64,
}

impl MissedEvents {
    pub fn unknown(pause: Nanos) -> Self {
        Self { pause, least: 0, most: u64::MAX }
    }

    pub fn merge(&mut self, other: &Self) {
        self.pause += other.pause;
        self.least = self.least.saturating_add(other.least);
        self.most = self.most.saturating_add(other.most);
    }
}

/// How completely one tracer covered one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Coverage {
    /// The time in which tracing was requested, and the part of it in which the tracer ran.
    pub wanted: Nanos,
    pub traced: Nanos,
    /// The number of records that were read, and the number that were dropped because the buffer was full.
    pub kept: u64,
    pub lost: u64,
    /// An estimate of the target's CPU time that went to the tracer's probes.
    pub cost: Nanos,
    /// The events missed in the pauses that were accounted for in this interval. A pause is accounted for a little
    /// after it ends.
    pub unseen: MissedEvents,
}

impl Coverage {
    pub fn merge(&mut self, other: &Self) {
        self.wanted += other.wanted;
        self.traced += other.traced;
        self.kept = self.kept.saturating_add(other.kept);
        self.lost = self.lost.saturating_add(other.lost);
        self.cost += other.cost;
        self.unseen.merge(&other.unseen);
    }
}

/// A range of call durations. Each doubling of the duration has four buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LatencyBucket(pub u16);

impl LatencyBucket {
    pub fn of(duration: Nanos) -> Self {
        let nanos = duration.0.max(4);
        let octave = duration.0.max(4).ilog2();
        Self(octave as u16 * 4 + (nanos >> (octave - 2) & 3) as u16)
    }

    /// The shortest duration in the bucket.
    pub fn least(self) -> Nanos {
        let class = self.0.clamp(8, 255);
        Nanos(u64::from(4 + class % 4) << (class / 4 - 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_duration_lies_between_its_class_and_the_next(nanos in 4..u64::MAX / 2) {
            let class = LatencyBucket::of(Nanos(nanos));
            assert!((class.least()..LatencyBucket(class.0 + 1).least()).contains(&Nanos(nanos)));
        }
    }
}
