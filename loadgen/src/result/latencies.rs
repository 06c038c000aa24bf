//! Histograms of microseconds, to three significant digits. They merge without loss.

use std::time::Duration;

use hdrhistogram::Histogram;
use prost::encoding::{decode_varint, encode_varint};
use serde::{Deserialize, Serialize};

/// About a year. It bounds the memory that a value from a file or an agent can take.
const LONGEST: u64 = 1 << 45;
/// Far more than any run sends, and far from overflowing when results are added up.
const MOST_IN_A_BUCKET: u64 = 1 << 44;

type Pairs = Vec<(u64, u64)>;

/// Stored as `[microseconds, count]` pairs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Pairs", into = "Pairs")]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Latencies(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.extend([(latency.as_micros() as u64, 1)]);
    }

    pub fn pairs(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter_recorded().map(|value| (value.value_iterated_to(), value.count_at_value()))
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn mean_ms(&self) -> f64 {
        self.0.mean() / 1e3
    }

    pub fn percentile_ms(&self, percentile: f64) -> f64 {
        self.0.value_at_percentile(percentile) as f64 / 1e3
    }

    /// The percentile, or else the mean.
    pub fn statistic_ms(&self, percentile: Option<f64>) -> f64 {
        percentile.map_or_else(|| self.mean_ms(), |percentile| self.percentile_ms(percentile))
    }

    pub fn as_hdr(&self) -> &Histogram<u64> {
        &self.0
    }
}

impl Extend<(u64, u64)> for Latencies {
    fn extend<I: IntoIterator<Item = (u64, u64)>>(&mut self, pairs: I) {
        for (micros, count) in pairs {
            let micros = micros.min(LONGEST - 1);
            let room = MOST_IN_A_BUCKET.saturating_sub(if micros > self.0.high() {
                0
            } else {
                self.0.count_at(micros)
            });
            // The histogram grows as needed, so this cannot fail.
            let _ = self.0.record_n(micros, count.min(room));
        }
    }
}

impl From<Pairs> for Latencies {
    fn from(pairs: Pairs) -> Self {
        let mut latencies = Latencies::default();
        latencies.extend(pairs.into_iter().filter(|&(_, count)| count > 0));
        latencies
    }
}

impl From<Latencies> for Pairs {
    fn from(latencies: Latencies) -> Self {
        latencies.pairs().collect()
    }
}

/// The same in a tenth of the memory, for the many that a timeline keeps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Latencies", into = "Latencies")]
pub struct Packed(Box<[u8]>);

impl Packed {
    pub fn pairs(&self) -> impl Iterator<Item = (u64, u64)> {
        let (mut bytes, mut micros) = (&self.0[..], 0);
        std::iter::from_fn(move || {
            micros += decode_varint(&mut bytes).ok()?;
            Some((micros, decode_varint(&mut bytes).ok()?))
        })
    }

    pub fn add(&mut self, other: &Packed) {
        let mut pairs: Pairs = self.pairs().chain(other.pairs()).collect();
        pairs.sort();
        let sum = |same: &[(u64, u64)]| {
            (same[0].0, same.iter().fold(0, |sum, pair| pair.1.saturating_add(sum)))
        };
        *self = Packed::of(pairs.chunk_by(|a, b| a.0 == b.0).map(sum));
    }

    fn of(ascending: impl Iterator<Item = (u64, u64)>) -> Packed {
        let (mut bytes, mut previous) = (Vec::new(), 0);
        for (micros, count) in ascending {
            encode_varint(micros - std::mem::replace(&mut previous, micros), &mut bytes);
            encode_varint(count, &mut bytes);
        }
        Packed(bytes.into())
    }
}

impl From<Latencies> for Packed {
    fn from(latencies: Latencies) -> Self {
        Packed::of(latencies.pairs())
    }
}

impl From<Packed> for Latencies {
    fn from(packed: Packed) -> Self {
        packed.pairs().collect::<Pairs>().into()
    }
}
