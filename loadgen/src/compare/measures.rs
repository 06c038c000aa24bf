//! The figures by which results are compared, and when one of them is worse.

use crate::result::summary::Summary;

/// Percentages by which a result may be worse than its baseline.
#[derive(Clone, Copy)]
pub struct Tolerances {
    pub throughput: f64,
    pub latency: f64,
    pub errors: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Throughput,
    P50,
    P99,
    Errors,
}

impl Measure {
    pub const ALL: [Measure; 4] = [Self::Throughput, Self::P50, Self::P99, Self::Errors];

    pub fn name(self) -> &'static str {
        match self {
            Self::Throughput => "inferences/s",
            Self::P50 => "p50 ms",
            Self::P99 => "p99 ms",
            Self::Errors => "errors %",
        }
    }

    pub fn of(self, summary: &Summary) -> Option<f64> {
        let latency = (summary.requests > 0).then_some(&summary.latency_ms);
        match self {
            Self::Throughput => Some(summary.items_per_second),
            Self::P50 => latency.map(|it| it.p50),
            Self::P99 => latency.map(|it| it.p99),
            Self::Errors => Some(100.0 * summary.error_share()),
        }
    }

    /// A change within `chance` is no evidence.
    pub fn is_worse(self, may: Tolerances, old: f64, new: f64, chance: f64) -> bool {
        let (loss, allowed) = match self {
            Self::Throughput => (old - new, old * may.throughput / 100.0),
            Self::P50 | Self::P99 => (new - old, old * may.latency / 100.0),
            Self::Errors => (new - old, may.errors),
        };
        // Rounding must not put a loss of exactly the tolerance over it.
        loss > allowed.max(chance) + 1e-9
    }
}

pub fn change_percent(old: f64, new: f64) -> Option<f64> {
    (old > 0.0).then(|| 100.0 * (new / old - 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_measure_has_its_own_direction_and_tolerance() {
        let may = Tolerances { throughput: 5.0, latency: 10.0, errors: 1.0 };
        let worse = |new, chance| Measure::ALL.map(|it| it.is_worse(may, 50.0, new, chance));
        assert_eq!(worse(47.0, 0.0), [true, false, false, false]);
        assert_eq!(worse(53.0, 0.0), [false, false, false, true]);
        assert_eq!(worse(56.0, 0.0), [false, true, true, true]);
        assert_eq!([worse(44.0, 7.0), worse(56.0, 7.0)], [[false; 4]; 2]);
    }

    #[test]
    fn a_loss_of_exactly_the_tolerance_passes() {
        let may = Tolerances { throughput: 5.0, latency: 10.0, errors: 0.1 };
        let percent = |errors: u32| 100.0 * (f64::from(errors) / 1000.0);
        for old in 0..100 {
            let is_worse = |new| Measure::Errors.is_worse(may, percent(old), percent(new), 0.0);
            assert!(!is_worse(old + 1) && is_worse(old + 2), "{old}");
        }
    }
}
