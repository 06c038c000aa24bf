//! Whether a level's figures can be trusted.

use super::recorder::{KEPT_WINDOWS, Reading};
use crate::result::{Part, Warning, WarningKind};

/// The cause of requests that loadgen had no room for.
pub const NOT_SENT: &str = "not sent";

pub fn is_stable(readings: &[Reading], tolerance: f64) -> bool {
    let agree = |value: fn(&Reading) -> f64| {
        let values = readings.iter().map(value);
        let least = values.clone().fold(f64::MAX, f64::min);
        least > 0.0 && values.fold(0.0, f64::max) <= least * (1.0 + tolerance)
    };
    readings.len() == KEPT_WINDOWS
        && agree(|reading| reading.per_second)
        && agree(|reading| reading.latency_ms)
}

/// `busy` is the part of its threads' time that loadgen used.
pub fn warnings(part: &Part, busy: f64, has_steady_rate: bool) -> Vec<Warning> {
    let (tally, mut warnings) = (&part.tally, Vec::new());
    let mut warn = |kind, message| warnings.push(Warning { kind, message });
    let lag = tally.lag_us.percentile_ms(99.0);
    if busy > 0.9 {
        let message = format!(
            "loadgen was the limit, with its threads {:.0}% busy; raise --max-threads or add agents",
            100.0 * busy.min(1.0)
        );
        warn(WarningKind::GeneratorLimited, message);
    } else if lag > (0.1 * tally.histogram_us.percentile_ms(99.0)).max(1.0) {
        let message = format!(
            "loadgen fell behind its schedule (p99 {lag:.1} ms), and the latencies include that"
        );
        warn(WarningKind::GeneratorLimited, message);
    }
    let offered = (tally.histogram_us.count() + tally.failed()) as f64;
    let is_full = tally.errors.contains_key(NOT_SENT);
    let growth = tally.timeline.steady_growth(part.from, part.seconds).filter(|_| has_steady_rate);
    if is_full || growth.is_some_and(|growth| growth as f64 > (0.02 * offered).max(10.0)) {
        let message = "the queue never stopped growing: this rate cannot be served, and latency rises with the run's length";
        warn(WarningKind::QueueGrowing, message.into());
    }
    warnings
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn stability_needs_three_windows_that_agree_in_both_figures() {
        let stable = |windows: &[(f64, f64)]| {
            let readings: Vec<_> = windows
                .iter()
                .map(|&(per_second, latency_ms)| Reading { per_second, latency_ms })
                .collect();
            is_stable(&readings, 0.1)
        };
        assert!(stable(&[(100.0, 5.0), (109.0, 5.4), (104.0, 5.1)]));
        assert!(!stable(&[(100.0, 5.0), (100.0, 5.0)]) && !stable(&[(0.0, 0.0); 3]));
        assert!(!stable(&[(100.0, 5.0), (100.0, 10.0), (100.0, 15.0)]));
    }

    #[test]
    fn a_busy_or_late_generator_says_so() {
        let mut part = Part::default();
        part.tally.histogram_us.record(Duration::from_millis(20));
        let kinds = |part: &Part, busy| {
            warnings(part, busy, true).iter().map(|w| w.kind).collect::<Vec<_>>()
        };
        assert_eq!(
            (kinds(&part, 0.5), kinds(&part, 0.95)),
            (vec![], vec![WarningKind::GeneratorLimited])
        );
        part.tally.lag_us.record(Duration::from_millis(5));
        assert_eq!(kinds(&part, 0.5), [WarningKind::GeneratorLimited]);
    }
}
