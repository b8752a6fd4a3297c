//! The section with the spikes that were found while recording, as JSON. Times are in nanoseconds.

use serde::{Deserialize, Serialize};

use super::timeline::StoredSpan;
use crate::model::{Nanos, Recording, Spike, SpikeSubject};

#[derive(Default, Serialize, Deserialize)]
pub struct Spikes(Vec<StoredSpike>);

#[derive(Serialize, Deserialize)]
struct StoredSpike {
    from: u64,
    to: u64,
    subject: StoredSubject,
    peak: u64,
    usual: u64,
}

#[derive(Serialize, Deserialize)]
enum StoredSubject {
    Requests,
    Span(StoredSpan),
    Cpu,
    Blocked,
}

impl Spikes {
    pub fn of(recording: &Recording) -> Self {
        let store = |spike: &Spike| StoredSpike {
            from: spike.from.0,
            to: spike.to.0,
            subject: match &spike.subject {
                SpikeSubject::Requests => StoredSubject::Requests,
                SpikeSubject::Span(span) => StoredSubject::Span(StoredSpan::of(span)),
                SpikeSubject::Cpu => StoredSubject::Cpu,
                SpikeSubject::Blocked => StoredSubject::Blocked,
            },
            peak: spike.peak.0,
            usual: spike.usual.0,
        };
        Self(recording.spikes.iter().map(store).collect())
    }

    /// `None` if one of them lies outside the recording.
    pub fn restore(self, recording: &mut Recording) -> Option<()> {
        for stored in self.0 {
            if stored.from >= stored.to || Nanos(stored.to) > recording.duration() {
                return None;
            }
            recording.spikes.push(Spike {
                from: Nanos(stored.from),
                to: Nanos(stored.to),
                subject: match stored.subject {
                    StoredSubject::Requests => SpikeSubject::Requests,
                    StoredSubject::Span(span) => SpikeSubject::Span(span.restore()),
                    StoredSubject::Cpu => SpikeSubject::Cpu,
                    StoredSubject::Blocked => SpikeSubject::Blocked,
                },
                peak: Nanos(stored.peak),
                usual: Nanos(stored.usual),
            });
        }
        Some(())
    }
}
