//! The sparse form in which a recording stores a histogram of durations.
//!
//! A recording holds one histogram for each thread and interval, and a dense one would take tens of
//! kilobytes. The buckets are those of an HdrHistogram with two significant digits: each power of two is
//! cut into 128, so a value is off by less than 1%. Converting between the two forms loses nothing.

use itertools::Itertools;

use crate::model::Nanos;

const PRECISION_BITS: u32 = 7;
/// The precision at which the `hdrhistogram` crate has the same buckets.
const SIGNIFICANT_DIGITS: u8 = 2;
/// A bucket is one word. These low bits hold its count, and the bits above them hold its index.
const COUNT_BITS: u32 = 51;
const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;

#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Histogram {
    /// The buckets in use, sorted by index.
    buckets: Vec<u64>,
    max: Nanos,
}

fn bucket_index(value: Nanos) -> u64 {
    let shift = value.0.max(1).ilog2().saturating_sub(PRECISION_BITS);
    (u64::from(shift) << PRECISION_BITS) + (value.0 >> shift)
}

fn highest_value_in(index: u64) -> Nanos {
    let shift = (index >> PRECISION_BITS).saturating_sub(1);
    Nanos((index - (shift << PRECISION_BITS)) << shift | ((1 << shift) - 1))
}

impl Histogram {
    pub fn record(&mut self, value: Nanos) {
        self.record_many(value, 1);
    }

    pub fn record_many(&mut self, value: Nanos, count: u64) {
        let index = bucket_index(value);
        let found = self.buckets.binary_search_by_key(&index, |word| word >> COUNT_BITS);
        let at = found.unwrap_or_else(|at| {
            self.buckets.insert(at, index << COUNT_BITS);
            at
        });
        self.buckets[at] += count.min(MAX_COUNT - (self.buckets[at] & MAX_COUNT));
        self.max = self.max.max(value);
    }

    pub fn shrink_to_fit(&mut self) {
        self.buckets.shrink_to_fit();
    }

    pub fn merge(&mut self, other: &Self) {
        if other.buckets.is_empty() {
            return;
        }
        let index = |word: &u64| word >> COUNT_BITS;
        let mut merged = Vec::with_capacity(self.buckets.len().max(other.buckets.len()));
        for both in self.buckets.iter().merge_join_by(&other.buckets, |a, b| index(a).cmp(&index(b))) {
            let sum =
                |mine: u64, theirs: u64| mine + (theirs & MAX_COUNT).min(MAX_COUNT - (mine & MAX_COUNT));
            merged.push(both.map_any(|&word| word, |&word| word).reduce(sum));
        }
        self.buckets = merged;
        self.max = self.max.max(other.max);
    }

    /// The highest value of each bucket in use, with its count, in rising order. Recording these
    /// again gives the same histogram.
    pub fn buckets(&self) -> impl Iterator<Item = (Nanos, u64)> {
        self.buckets.iter().map(|word| (highest_value_in(word >> COUNT_BITS).min(self.max), word & MAX_COUNT))
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|word| word & MAX_COUNT).sum()
    }

    /// The value that `percent` of all values do not exceed. 100 gives the exact maximum.
    pub fn percentile(&self, percent: f64) -> Option<Nanos> {
        self.nth(self.rank(percent))
    }

    /// The position of a percentile among the sorted values, counted from 1.
    pub fn rank(&self, percent: f64) -> u64 {
        let count = self.count();
        ((percent / 100.0 * count as f64).ceil() as u64).min(count).max(1)
    }

    /// The value at position `rank`, or `None` if there are fewer values than that.
    pub fn nth(&self, rank: u64) -> Option<Nanos> {
        let mut remaining = rank;
        for (value, count) in self.buckets() {
            if count >= remaining {
                return Some(value);
            }
            remaining -= count;
        }
        None
    }

    /// The same counts in the dense form, in nanoseconds. It grows to fit whatever is recorded in it later.
    pub fn to_hdr(&self) -> hdrhistogram::Histogram<u64> {
        let mut hdr = hdrhistogram::Histogram::new(SIGNIFICANT_DIGITS).expect("the precision is valid");
        for (value, count) in self.buckets() {
            hdr.record_n(value.0, count).expect("the histogram grows to fit any value");
        }
        hdr
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    use super::*;

    fn histogram_of(values: &[u64]) -> Histogram {
        let mut histogram = Histogram::default();
        for &value in values {
            histogram.record(Nanos(value));
        }
        histogram
    }

    fn hdr_of(values: &[u64]) -> hdrhistogram::Histogram<u64> {
        let mut hdr = hdrhistogram::Histogram::new(SIGNIFICANT_DIGITS).unwrap();
        for &value in values {
            hdr.record(value).unwrap();
        }
        hdr
    }

    #[test]
    fn an_empty_histogram_has_no_percentiles() {
        assert_eq!(histogram_of(&[]).percentile(50.0), None);
    }

    proptest::proptest! {
        #[test]
        fn percentiles_and_buckets_match_hdrhistogram(values in vec(0..1u64 << 40, 1..200)) {
            let sparse = histogram_of(&values);
            let hdr = hdr_of(&values);
            let max = *values.iter().max().unwrap();
            for percent in [50.0, 90.0, 99.0, 99.9, 100.0] {
                assert_eq!(sparse.percentile(percent), Some(Nanos(hdr.value_at_percentile(percent).min(max))));
            }
            assert_eq!(sparse.to_hdr(), hdr);
        }

        #[test]
        fn merging_equals_recording_together(a: Vec<u64>, b: Vec<u64>) {
            let mut merged = histogram_of(&a);
            merged.merge(&histogram_of(&b));
            assert_eq!(merged, histogram_of(&[a, b].concat()));
        }
    }
}
