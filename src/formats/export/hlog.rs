//! HdrHistogram's interval log: one compressed histogram for each interval of the recording, in nanoseconds.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;

use crate::query::{Durations, Latency, Scope};

/// The column of maxima is in milliseconds, as HdrHistogram's own tools expect.
const NANOS_PER_MILLI: f64 = 1e6;

/// `whole` is the durations of `latency` over all of `scope`.
pub fn write(scope: &Scope, latency: &Latency, whole: &Durations, mut out: &mut dyn Write) -> io::Result<()> {
    let mut header = IntervalLogWriterBuilder::new();
    header.add_comment(&format!("[{}, {}, in nanoseconds]", latency.label(), latency.meaning()));
    for remark in whole.remarks() {
        header.add_comment(&format!("[{remark}]"));
    }
    if let Some(started) =
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(scope.recording.meta.started))
    {
        header.with_start_time(started).with_base_time(started);
    }
    let mut serializer = V2DeflateSerializer::new();
    let mut log = header.with_max_value_divisor(NANOS_PER_MILLI).begin_log_with(&mut out, &mut serializer)?;
    for interval in scope.intervals {
        let histogram = latency.within(scope, interval).to_hdr();
        let start = Duration::from_nanos(interval.start.0);
        let length = Duration::from_nanos(interval.length().0);
        log.write_histogram(&histogram, start, length, None).map_err(io::Error::other)?;
    }
    Ok(())
}
