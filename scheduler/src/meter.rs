//! Turns a lane's model of its own speed into GPU time that adds up to what servers report.

use crate::{
    Statistics, Time,
    average::{Average, Rate},
};

/// How one lane's modelled times compare with its server's statistics.
#[derive(Debug, Default)]
pub struct Calibration {
    /// The seconds and rows of our requests since the last statistics.
    unreported: (f64, f64),
    factor: Average,
}

impl Calibration {
    pub fn add(&mut self, seconds: f64, rows: u32) {
        self.unreported = (self.unreported.0 + seconds, self.unreported.1 + f64::from(rows));
    }

    /// Compares by the row, so that other clients' traffic is not charged to ours.
    pub fn handle_statistics(&mut self, now: Time, statistics: &Statistics) {
        let batches = statistics.batches.iter();
        let seconds: f64 = batches.clone().map(|batches| batches.seconds).sum();
        let rows: f64 = batches.map(|batches| batches.rows as f64 * batches.count as f64).sum();
        if seconds > 0.0 && rows > 0.0 && self.unreported.0 > 0.0 {
            let (modelled, our_rows) = std::mem::take(&mut self.unreported);
            self.factor.add(
                now,
                (seconds / rows * our_rows / modelled).clamp(0.01, 100.0),
                modelled,
            );
        }
    }

    pub fn factor(&self) -> f64 {
        self.factor.or(1.0)
    }
}

/// Executions that overlap on one GPU each report all of their time, and must split it.
#[derive(Debug, Default)]
pub struct Overlap {
    executed: Rate,
    /// GPU-seconds during which the server had our work.
    available: Rate,
    counted_to: Time,
    /// How many executions share a GPU, less one.
    excess: f64,
}

impl Overlap {
    /// An execution takes this many times as long as a GPU could spend on it, before that counts.
    /// Replies come in bunches, so the sums never agree exactly.
    const NOISE: f64 = 0.05;

    pub fn wake(&mut self, now: Time) {
        self.counted_to = now;
    }

    pub fn add(&mut self, now: Time, seconds: f64, gpus: u32) {
        let busy = now.since(std::mem::replace(&mut self.counted_to, now));
        self.available.add(now, busy * f64::from(gpus.max(1)));
        self.executed.add(now, seconds);
        let excess = self.executed.at(now) / self.available.at(now).max(1e-9) - 1.0;
        self.excess = if excess > Self::NOISE { excess } else { 0.0 };
    }

    pub fn split(&self, seconds: f64) -> f64 {
        seconds / (1.0 + self.excess)
    }
}
