//! When each request of an open loop is due.

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::plan::{Arrivals, Distribution, stages::Stages};

/// Seconds from the start of the stages, which `warmup` seconds at their first value precede.
pub fn schedule(
    arrivals: Arrivals,
    rate: f64,
    stages: Stages,
    warmup: f64,
    seed: u64,
) -> impl Iterator<Item = f64> {
    let mut random = SmallRng::seed_from_u64(seed);
    let Arrivals { distribution, intervals, burst, .. } = arrivals;
    let mean_interval =
        intervals.iter().map(|&gap| gap as f64).sum::<f64>() / intervals.len() as f64;
    let mut intervals = intervals.into_iter().cycle();
    // In units of the mean gap.
    let mut gap = move || match (intervals.next(), distribution) {
        (Some(gap), _) => gap as f64 / mean_interval,
        (None, Distribution::Constant) => 1.0,
        (None, Distribution::Poisson) => -(1.0 - random.random::<f64>()).ln(),
    };
    let (start, mean_gap) = (-warmup * stages.factor(0.0), f64::from(burst) / rate);
    std::iter::successors(Some(0.0), move |sum| Some(sum + gap()))
        .map(move |gaps| stages.time_of(start + gaps * mean_gap))
        .take_while(|seconds| *seconds < 1e9)
        .flat_map(move |seconds| std::iter::repeat_n(seconds, burst as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONSTANT: Arrivals = Arrivals {
        distribution: Distribution::Constant,
        intervals: Vec::new(),
        burst: 1,
        max_in_flight: None,
    };

    fn times(arrivals: Arrivals, rate: f64, warmup: f64, count: usize) -> Vec<f64> {
        schedule(arrivals, rate, Stages::default(), warmup, 1).take(count).collect()
    }

    #[test]
    fn both_distributions_keep_their_rate_and_only_poisson_varies() {
        for (distribution, spread) in [(Distribution::Constant, 0.0), (Distribution::Poisson, 1.0)]
        {
            let times = times(Arrivals { distribution, ..CONSTANT }, 200.0, 0.0, 20_001);
            let deviations =
                times.windows(2).map(|pair| ((pair[1] - pair[0]) * 200.0 - 1.0).powi(2));
            let variance = deviations.sum::<f64>() / 20_000.0;
            assert!(
                (times[20_000] - 100.0).abs() < 2.0 && (variance - spread).abs() < 0.06,
                "{variance}"
            );
        }
    }

    #[test]
    fn bursts_and_given_intervals_keep_the_rate() {
        assert_eq!(
            times(Arrivals { burst: 2, ..CONSTANT }, 2.0, 1.0, 5),
            [-1.0, -1.0, 0.0, 0.0, 1.0]
        );
        assert_eq!(
            times(Arrivals { intervals: vec![1, 3], ..CONSTANT }, 1.0, 0.0, 4),
            [0.0, 0.5, 2.0, 2.5]
        );
    }
}
