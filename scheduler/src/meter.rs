//! Turns a lane's model of its own speed into GPU time that adds up to what servers report.

use crate::{
    Statistics, Time,
    average::{Average, Rate},
};

/// How one lane's modelled times compare with its server's statistics.
#[derive(Debug, Default)]
pub struct Calibration {
    /// The seconds and rows of our requests since the last statistics.
    since_reading: (f64, f64),
    factor: Average,
}

impl Calibration {
    pub fn add(&mut self, seconds: f64, rows: u32) {
        self.since_reading =
            (self.since_reading.0 + seconds, self.since_reading.1 + f64::from(rows));
    }

    /// Without statistics, the time for which the lane was busy stands in.
    pub fn add_stay(&mut self, now: Time, modelled: f64, stayed: f64) {
        if modelled > 0.0 {
            self.factor.add(now, (stayed / modelled).clamp(0.01, 100.0), modelled);
        }
    }

    /// Compares by the row, so that other clients' traffic is not charged to ours.
    pub fn handle_statistics(&mut self, now: Time, statistics: &Statistics) {
        let batches = statistics.batches.iter();
        let seconds: f64 = batches.clone().map(|batches| batches.seconds).sum();
        let rows: f64 = batches.map(|batches| batches.rows as f64 * batches.count as f64).sum();
        if seconds > 0.0 && rows > 0.0 && self.since_reading.0 > 0.0 {
            let (modelled, our_rows) = std::mem::take(&mut self.since_reading);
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
    /// Busy instances per GPU beyond the first, integrated over time. It counts requests on the
    /// wire too, so it only says who bears the excess, and not how much there is.
    crowding: (Time, f64),
    /// Weighted by the time that executions were charged.
    usual_crowding: Average,
}

impl Overlap {
    /// An execution takes this many times as long as a GPU could spend on it, before that counts.
    /// Replies come in bunches, so the sums never agree exactly.
    const NOISE: f64 = 0.05;

    pub fn wake(&mut self, now: Time) {
        self.counted_to = now;
    }

    pub fn advance(&mut self, now: Time, instances_per_gpu: f64) -> f64 {
        let (since, integral) = self.crowding;
        self.crowding = (now, integral + now.since(since) * (instances_per_gpu - 1.0).max(0.0));
        self.crowding.1
    }

    pub fn add(&mut self, now: Time, seconds: f64, crowding: f64, gpus: u32) {
        let busy = now.since(std::mem::replace(&mut self.counted_to, now));
        self.available.add(now, busy * f64::from(gpus.max(1)));
        self.executed.add(now, seconds);
        let excess = self.executed.at(now) / self.available.at(now).max(1e-9) - 1.0;
        self.excess = if excess > Self::NOISE { excess } else { 0.0 };
        if self.excess > 0.0 && seconds > 0.0 {
            self.usual_crowding.add(now, crowding, self.split(seconds, Some(crowding)));
        }
    }

    /// `crowding` is the mean over the request's stay, once that is known.
    pub fn split(&self, seconds: f64, crowding: Option<f64>) -> f64 {
        let usual = self.usual_crowding.get().filter(|&usual| usual > Self::NOISE);
        seconds / (1.0 + self.excess * crowding.zip(usual).map_or(1.0, |(own, usual)| own / usual))
    }
}
