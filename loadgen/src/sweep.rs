//! Which level of load comes next, given how the earlier ones went.

use crate::{
    plan::values::Range,
    result::{WarningKind, summary::Summary},
};

const MAX_LEVELS: usize = 1000;
/// A search ends when it knows the answer to within this factor.
const PRECISION: f64 = 1.05;
/// A search that has halved its start so often without success gives up.
const MAX_HALVINGS: usize = 8;
/// Jobs are held up once they do less than this of what they could.
const KNEE: f64 = 0.95;
const TOLERATED_ERRORS: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    pub range: Range<f64>,
    pub method: Method,
    pub goal: Option<Goal>,
    /// Levels count senders or jobs.
    pub is_whole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Every stride of the range, until the goal is missed.
    Strides,
    /// Between the ends of the range, down to its stride.
    Bisect,
    /// Doubles or halves the start, and then bisects.
    Search,
}

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    /// At this percentile, or else the mean.
    Latency(f64, Option<f64>),
    EventRate,
}

/// Each level so far, and whether it met the goal.
pub type History = [(f64, bool)];

/// The highest level that passed and the lowest that failed.
pub fn bounds(history: &History) -> (Option<f64>, Option<f64>) {
    let levels =
        |passed| history.iter().filter(move |level| level.1 == passed).map(|level| level.0);
    (levels(true).reduce(f64::max), levels(false).reduce(f64::min))
}

impl Sweep {
    pub fn next(&self, history: &History) -> Option<f64> {
        let Range { start, end, stride } = self.range;
        let end = if end == 0.0 || self.method == Method::Search && end == start {
            f64::MAX
        } else {
            end
        };
        let level = match (self.method, bounds(history)) {
            // One job alone is what the others are held to.
            (_, (None, None)) if matches!(self.goal, Some(Goal::EventRate)) => 1.0,
            (_, (None, None)) => start,
            (Method::Strides, (_, None)) => Some(start + history.len() as f64 * stride)
                .filter(|&level| level - stride * 1e-9 <= end)?,
            (Method::Bisect, (_, None)) => end,
            (Method::Bisect, (Some(low), Some(high))) if high - low > stride => low.midpoint(high),
            (Method::Search, (Some(low), None)) => (2.0 * low).max(start).min(end),
            (Method::Search, (None, Some(high))) if history.len() <= MAX_HALVINGS => high / 2.0,
            (Method::Search, (Some(low), Some(high))) if high > PRECISION * low => {
                low.midpoint(high)
            }
            _ => return None,
        };
        let level = if self.is_whole { level.floor().max(1.0) } else { level };
        (history.len() < MAX_LEVELS && history.iter().all(|known| known.0 != level))
            .then_some(level)
    }
}

impl Goal {
    pub fn is_met(self, summary: &Summary) -> bool {
        // A warm-up may still suffer from the level before it.
        let is_healthy = summary.requests > 0
            && summary.measured_error_share() <= TOLERATED_ERRORS
            && !summary.has_warning(WarningKind::QueueGrowing);
        is_healthy
            && match self {
                Goal::Latency(most_ms, percentile) => {
                    summary.histogram_us.statistic_ms(percentile) <= most_ms
                }
                Goal::EventRate => {
                    summary.events_per_second
                        >= summary.unloaded_events_per_second.map(|best| KNEE * best)
                }
            }
    }
}

impl std::fmt::Display for Goal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Goal::Latency(ms, Some(percentile)) => {
                write!(f, "p{percentile} latency within {ms} ms")
            }
            Goal::Latency(ms, None) => write!(f, "mean latency within {ms} ms"),
            Goal::EventRate => write!(f, "{:.0}% of the unloaded event rate", 100.0 * KNEE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(method: Method, range: &str, is_whole: bool, capacity: f64) -> Vec<f64> {
        let (sweep, mut history) =
            (Sweep { range: range.parse().unwrap(), method, goal: None, is_whole }, Vec::new());
        while let Some(level) = sweep.next(&history) {
            history.push((level, level <= capacity));
        }
        history.iter().map(|level| level.0).collect()
    }

    #[test]
    fn strides_include_their_end_and_stop_at_the_first_miss() {
        assert_eq!(levels(Method::Strides, "0.1:0.3:0.1", false, 9.0).len(), 3);
        assert_eq!(levels(Method::Strides, "1:0:2", true, 4.0), [1.0, 3.0, 5.0]);
    }

    #[test]
    fn bisection_tries_the_ends_first() {
        assert_eq!(levels(Method::Bisect, "1:17:2", true, 6.0), [1.0, 17.0, 9.0, 5.0, 7.0]);
        assert_eq!(levels(Method::Bisect, "1:17:2", true, 20.0), [1.0, 17.0]);
        assert_eq!(levels(Method::Bisect, "1:17:2", true, 0.0), [1.0]);
    }

    #[test]
    fn a_search_closes_in_from_either_side_and_always_ends() {
        assert_eq!(
            levels(Method::Search, "16", true, 70.0),
            [16.0, 32.0, 64.0, 128.0, 96.0, 80.0, 72.0, 68.0, 70.0]
        );
        assert_eq!(levels(Method::Search, "16", true, 5.0), [16.0, 8.0, 4.0, 6.0, 5.0]);
        assert_eq!(levels(Method::Search, "16:40", true, 70.0), [16.0, 32.0, 40.0]);
        assert_eq!(levels(Method::Search, "100", false, 0.0).len(), 1 + MAX_HALVINGS);
    }
}
