//! A sparse HDR histogram of durations.
//!
//! A recording holds one for each thread and interval, where a dense one would take tens of
//! kilobytes. Each power of two is cut into 128 buckets, so a value is off by less than 1%.

use super::Nanos;

const PRECISION_BITS: u32 = 7;
/// The rest of a bucket's word is its number.
const COUNT_BITS: u32 = 51;
const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// Sorted.
    buckets: Vec<u64>,
    max: Nanos,
}

fn bucket_of(value: Nanos) -> u64 {
    let shift = value.0.max(1).ilog2().saturating_sub(PRECISION_BITS);
    (u64::from(shift) << PRECISION_BITS) + (value.0 >> shift)
}

fn highest_in(bucket: u64) -> Nanos {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    Nanos((bucket - (shift << PRECISION_BITS)) << shift | ((1 << shift) - 1))
}

impl Histogram {
    pub fn record(&mut self, value: Nanos) {
        self.record_many(value, 1);
    }

    pub fn record_many(&mut self, value: Nanos, count: u64) {
        let bucket = bucket_of(value);
        let found = self.buckets.binary_search_by_key(&bucket, |word| word >> COUNT_BITS);
        let at = found.unwrap_or_else(|at| {
            self.buckets.insert(at, bucket << COUNT_BITS);
            at
        });
        self.buckets[at] += count.min(MAX_COUNT - (self.buckets[at] & MAX_COUNT));
        self.max = self.max.max(value);
    }

    pub fn shrink_to_fit(&mut self) {
        self.buckets.shrink_to_fit();
    }

    pub fn merge(&mut self, other: &Self) {
        for (value, count) in other.buckets() {
            self.record_many(value, count);
        }
    }

    /// The highest value of each bucket in use, with its count, in rising order. Recording these
    /// again gives the same histogram.
    pub fn buckets(&self) -> impl Iterator<Item = (Nanos, u64)> {
        self.buckets.iter().map(|word| (highest_in(word >> COUNT_BITS).min(self.max), word & MAX_COUNT))
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, word| sum + (word & MAX_COUNT))
    }

    /// The value that `percent` of all values do not exceed. 100 gives the exact maximum.
    pub fn percentile(&self, percent: f64) -> Option<Nanos> {
        self.nth(self.rank(percent))
    }

    /// The place of a percentile among the values, counted from 1.
    pub fn rank(&self, percent: f64) -> u64 {
        ((percent / 100.0 * self.count() as f64).ceil() as u64).min(self.count()).max(1)
    }

    /// The value with that rank, if there are so many.
    pub fn nth(&self, rank: u64) -> Option<Nanos> {
        let mut remaining = rank;
        let reached = self.buckets().find(|&(_, count)| {
            remaining = remaining.saturating_sub(count);
            remaining == 0
        });
        reached.map(|bucket| bucket.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    use super::*;

    fn of(values: &[u64]) -> Histogram {
        let mut histogram = Histogram::default();
        values.iter().for_each(|&value| histogram.record(Nanos(value)));
        histogram
    }

    #[test]
    fn an_empty_histogram_has_no_percentiles() {
        assert_eq!(of(&[]).percentile(50.0), None);
    }

    proptest::proptest! {
        #[test]
        fn percentiles_match_the_reference_implementation(values in vec(0..1u64 << 40, 1..200)) {
            let mut reference = hdrhistogram::Histogram::<u64>::new(2).unwrap();
            values.iter().for_each(|&value| reference.record(value).unwrap());
            let max = *values.iter().max().unwrap();
            for percent in [50.0, 90.0, 99.0, 99.9, 100.0] {
                let expected = reference.value_at_percentile(percent).min(max);
                assert_eq!(of(&values).percentile(percent), Some(Nanos(expected)));
            }
        }

        #[test]
        fn merging_equals_recording_together(a: Vec<u64>, b: Vec<u64>) {
            let mut merged = of(&a);
            merged.merge(&of(&b));
            assert_eq!(merged, of(&[a, b].concat()));
        }
    }
}
