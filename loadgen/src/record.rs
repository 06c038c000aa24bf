//! What one load level measured.

use std::{collections::BTreeMap, time::Duration};

use hdrhistogram::Histogram;

use crate::{client::Failure, options::Load};

/// A server chooses the names of pools and errors, so their number is bounded.
const MAX_NAMES: usize = 64;

/// Microseconds, to three significant digits.
#[derive(Clone)]
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Latencies(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        // The histogram grows as needed, so any time that a clock can show fits.
        let _ = self.0.record(latency.as_micros() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn percentile_ms(&self, percentile: f64) -> f64 {
        self.0.value_at_percentile(percentile) as f64 / 1e3
    }
}

#[derive(Clone)]
pub struct Level {
    pub load: Load,
    /// Of the successful requests that were due within the measured time, from when they were due.
    pub latencies: Latencies,
    /// The same, by the pool that a gateway named, with the rows served.
    pub pools: BTreeMap<String, (Latencies, u64)>,
    /// By cause: the count, and one message.
    pub errors: BTreeMap<String, (u64, String)>,
    /// How late requests left, in an open loop.
    pub lag: Latencies,
    /// Successful requests and their rows that finished within the measured time.
    pub finished: (u64, u64),
    pub seconds: f64,
}

fn slot<'a, T: Default>(map: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    let name = if map.len() < MAX_NAMES || map.contains_key(name) { name } else { "other" };
    map.entry(name.into()).or_default()
}

impl Level {
    pub fn new(load: Load) -> Level {
        let (latencies, pools, errors, lag, finished, seconds) = Default::default();
        Level { load, latencies, pools, errors, lag, finished, seconds }
    }

    pub fn record_success(&mut self, latency: Duration, rows: u32, server_timing: Option<&str>) {
        self.latencies.record(latency);
        if let Some(pool) =
            server_timing.and_then(|timing| timing.rsplit_once("pool;desc=\"")?.1.split('"').next())
        {
            let (latencies, served) = slot(&mut self.pools, pool);
            latencies.record(latency);
            *served += u64::from(rows);
        }
    }

    pub fn record_failures(&mut self, failure: Failure, count: u64) {
        let (total, message) = slot(&mut self.errors, &failure.cause);
        (*total, *message) = (*total + count, failure.message);
    }

    pub fn per_second(&self, count: u64) -> f64 {
        if self.seconds > 0.0 { count as f64 / self.seconds } else { 0.0 }
    }
}
