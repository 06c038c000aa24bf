//! What a lane's work costs in GPU time, which is not how long its batches last.
//!
//! There are two upper bounds: what the meter gives the lane, and what its server reports.

use super::{
    Curve,
    meter::{Company, Gap, Meter},
};
use crate::{
    Statistics, Time,
    average::Average,
    tuning::{HEADROOM, JITTER, MOST_CORRECTION, OFF_GPU, SHORTEST_GAP, SOLO_BATCHES, SOLO_LASTS},
};

/// A unit of work is one of size. A batch has `overhead` more of them.
#[derive(Debug, Default)]
pub struct Calibration {
    overhead: f64,
    usual_batch: f64,
    /// Of our requests since the last reading.
    rows: f64,
    units: f64,
    metered: f64,
    /// Seconds for a unit.
    by_meter: Average,
    by_server: Average,
    /// The same with the server to itself, and straight after another model.
    alone: Average,
    after_handover: Average,
    /// By an even split with those that it ran beside.
    beside: Average,
    /// Of the batch that is coming back.
    company: Company,
    since_batch: f64,
    seen_at: Option<Time>,
    /// How many have run alone of late.
    solos: u32,
    /// Its last company did not take turns with it.
    runs_beside: bool,
}

/// One request that was served.
pub struct Served {
    pub rows: u32,
    pub size: f64,
    /// The size of the batch that it ran in.
    pub batch: f64,
    /// By the curve.
    pub per_unit: f64,
    /// Its server's statistics will cover it.
    pub is_reported: bool,
}

impl Calibration {
    /// Follows a new shape of the curve, and keeps the cost of the `usual` batch.
    pub fn reshape(&mut self, curve: Curve, usual: f64) {
        let overhead = curve.fixed / curve.per_unit;
        let growth = (usual + overhead) / (usual + std::mem::replace(&mut self.overhead, overhead));
        let Calibration { by_meter, by_server, alone, after_handover, beside, .. } = self;
        for seconds in [by_meter, by_server, alone, after_handover, beside] {
            seconds.divide(growth);
        }
        (self.units, self.usual_batch) = (self.units * growth, usual);
    }

    pub fn units(&self, size: f64, batch: f64) -> f64 {
        size * (1.0 + self.overhead / batch.max(size))
    }

    /// Returns its GPU-seconds.
    pub fn add(&mut self, now: Time, request: &Served, gap: Gap, meter: &mut Meter) -> f64 {
        let units = self.units(request.size, request.batch);
        // A batch's first reply gets its whole gap, and the others follow at once.
        let so_far = if self.units > 0.0 { self.metered / self.units } else { 0.0 };
        let least = self.per_unit().unwrap_or(request.per_unit.max(so_far)) * units * SHORTEST_GAP;
        self.since_batch += gap.seconds;
        if self.since_batch > least {
            (self.company, self.since_batch, self.seen_at) = (gap.company, 0.0, Some(now));
            if gap.company != Company::None {
                self.runs_beside = gap.company == Company::Beside;
            }
            let is_fresh = self.alone.since(now.plus(-SOLO_LASTS / 2.0)).is_some();
            self.solos = if is_fresh { self.solos } else { 0 }
                .saturating_add((gap.company == Company::None).into());
            if !request.is_reported {
                self.close(now, self.metered, None);
            }
        }
        let mut metered = gap.seconds;
        if self.seen_at.is_none() {
            return metered.max(0.0);
        }
        match self.company {
            Company::None => self.alone.add(now, metered / units, units),
            Company::Handover => self.after_handover.add(now, metered / units, units),
            Company::Turns => {}
            Company::Beside => {
                self.beside.add(now, metered / units, units);
                // What it had beyond its own cost, it spent waiting for the others.
                let alone = self.alone.since(now.plus(-SOLO_LASTS));
                if let Some(seconds) = alone.filter(|&seconds| seconds < self.beside.or(0.0)) {
                    metered = seconds * units;
                    meter.pass_on(gap.seconds - metered);
                }
            }
        }
        (self.rows, self.units, self.metered) =
            (self.rows + f64::from(request.rows), self.units + units, self.metered + metered);
        self.per_unit().map_or(metered.max(0.0), |seconds| seconds * units)
    }

    /// Whether only some batches with the server to itself could show what they cost.
    pub fn needs_solo(&self, gpus: u32) -> bool {
        self.runs_beside && self.solos < SOLO_BATCHES * gpus
    }

    /// Compares by the row, so that other clients' traffic is not charged to ours. Returns whether
    /// the reported batches have waited for a GPU.
    pub fn compare(&mut self, now: Time, read: &Statistics, meter: &mut Meter, gpus: u32) -> bool {
        let batches = read.batches.iter();
        let seconds: f64 = batches.clone().map(|batches| batches.seconds).sum();
        let rows: f64 = batches.map(|batches| batches.rows as f64 * batches.count as f64).sum();
        let is_usable = seconds > 0.0 && rows > 0.0 && self.rows > 0.0;
        let have_waited = !is_usable || seconds / rows > HEADROOM * self.metered / self.rows;
        if is_usable {
            let per_row = self.by_meter.or(0.0) * self.units / self.rows;
            let own = meter.own_part(now, per_row * self.rows, per_row * rows, gpus);
            self.close(now, own * self.metered, Some(seconds * self.rows / rows));
        }
        have_waited
    }

    fn close(&mut self, now: Time, metered: f64, reported: Option<f64>) {
        if self.units > 0.0 {
            self.by_meter.add(now, metered / self.units, self.units);
            match reported {
                Some(seconds) => self.by_server.add(now, seconds / self.units, self.units),
                None => self.by_server = Average::default(),
            }
        }
        (self.rows, self.units, self.metered) = Default::default();
    }

    /// The seconds for which a unit keeps other work of its model off the GPU.
    fn occupies(&self) -> Option<f64> {
        let metered = self.by_meter.get().filter(|&seconds| seconds > 0.0);
        self.by_server.get().map(|reported| lesser(metered, reported)).or(metered)
    }

    /// GPU-seconds for a unit. Between its own batches a model leaves gaps that others could use.
    pub fn per_unit(&self) -> Option<f64> {
        let occupies = self.occupies()?;
        let least =
            occupies - (OFF_GPU.0 / (self.usual_batch + self.overhead)).min(OFF_GPU.1 * occupies);
        let handed_over = self.after_handover.since(self.seen_at?.plus(-SOLO_LASTS));
        Some(handed_over.map_or(occupies, |seconds| seconds.max(least).min(occupies)))
    }

    /// A curve of how long batches last, without their wait for a GPU.
    pub fn on_gpu(&self, curve: Curve) -> Curve {
        let waits = |&seconds: &f64| self.by_server.get().is_none_or(|reported| seconds < reported);
        curve.times(lesser(self.occupies().filter(waits), curve.per_unit) / curve.per_unit)
    }
}

fn lesser(metered: Option<f64>, known: f64) -> f64 {
    metered
        .filter(|&seconds| seconds < (1.0 - JITTER) * known)
        .map_or(known, |it| it.max(known / MOST_CORRECTION))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_among_the_first_batchs_replies_does_not_price_a_row_as_a_batch() {
        let (mut calibration, mut meter) = (Calibration::default(), Meter::default());
        let row = Served { rows: 1, size: 1.0, batch: 16.0, per_unit: 0.001, is_reported: false };
        let gaps = [0.032, 0.0004].into_iter().chain([0.0; 14]);
        let bill = |seconds| {
            calibration.add(Time(0), &row, Gap { seconds, company: Company::None }, &mut meter)
        };
        assert!((gaps.map(bill).sum::<f64>() - 0.0324).abs() < 1e-9);
    }
}
