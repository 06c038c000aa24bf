//! Ramps and bursts: a factor on a workload's load that changes with time.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::values::Span;

/// Without any the factor is 1. Before the first it has its first value, and after the last its last.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stages {
    pub list: Vec<Stage>,
    pub repeat: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub duration: Span,
    pub from: f64,
    pub to: f64,
}

impl Stages {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.list.len() <= 1000, "give at most 1000 stages");
        for stage in &self.list {
            ensure!(stage.duration.as_millis() > 0, "a stage lasts at least a millisecond");
            let is_valid = [stage.from, stage.to].iter().all(|factor| (0.0..=1e6).contains(factor));
            ensure!(is_valid, "a stage's factors are 0 to 1000000");
        }
        ensure!(self.peak() > 0.0, "every stage is at zero");
        Ok(())
    }

    pub fn peak(&self) -> f64 {
        self.list.iter().map(|stage| stage.from.max(stage.to)).reduce(f64::max).unwrap_or(1.0)
    }

    pub fn seconds(&self) -> f64 {
        self.list.iter().map(|stage| stage.duration.as_secs_f64()).sum()
    }

    pub fn factor(&self, seconds: f64) -> f64 {
        let mut rest = seconds.max(0.0);
        if self.repeat {
            rest %= self.seconds();
        }
        for stage in &self.list {
            let length = stage.duration.as_secs_f64();
            if rest < length {
                return stage.from + (stage.to - stage.from) * rest / length;
            }
            rest -= length;
        }
        self.list.last().map_or(1.0, |stage| stage.to)
    }

    /// When the factor, summed over time from zero, reaches `area`. Infinite if it never does.
    pub fn time_of(&self, area: f64) -> f64 {
        if area < 0.0 {
            return area / self.factor(0.0);
        }
        let area_of = |stage: &Stage| stage.duration.as_secs_f64() * (stage.from + stage.to) / 2.0;
        let (mut time, mut rest) = (0.0, area);
        if self.repeat && !self.list.is_empty() {
            let cycle: f64 = self.list.iter().map(area_of).sum();
            (time, rest) = (area.div_euclid(cycle) * self.seconds(), area.rem_euclid(cycle));
        }
        for stage in &self.list {
            let length = stage.duration.as_secs_f64();
            if rest < area_of(stage) {
                let slope = (stage.to - stage.from) / length;
                let reached = (stage.from.powi(2) + 2.0 * slope * rest).max(0.0).sqrt();
                return time + 2.0 * rest / (stage.from + reached).max(f64::MIN_POSITIVE);
            }
            (time, rest) = (time + length, rest - area_of(stage));
        }
        match self.list.last().map_or(1.0, |stage| stage.to) {
            0.0 => f64::INFINITY,
            last => time + rest / last,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stages(repeat: bool) -> Stages {
        let stage =
            |duration: &str, from, to| Stage { duration: duration.parse().unwrap(), from, to };
        Stages {
            list: vec![stage("10s", 0.0, 2.0), stage("1s", 5.0, 5.0), stage("4s", 0.0, 0.0)],
            repeat,
        }
    }

    #[test]
    fn a_ramp_a_burst_and_a_pause() {
        let once = stages(false);
        assert_eq!(
            [-1.0, 5.0, 10.5, 12.0, 20.0].map(|at| once.factor(at)),
            [0.0, 1.0, 5.0, 0.0, 0.0]
        );
        assert_eq!(
            [0.0, 2.5, 12.5, 15.0].map(|area| once.time_of(area)),
            [0.0, 5.0, 10.5, f64::INFINITY]
        );
        assert_eq!((stages(true).factor(20.0), stages(true).time_of(17.5)), (1.0, 20.0));
        assert_eq!((Stages::default().factor(3.0), Stages::default().time_of(-2.0)), (1.0, -2.0));
    }
}
