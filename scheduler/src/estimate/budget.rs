//! The work that keeps a server full of one model: what runs, the next batch, and what is on the wire.

use super::{Curve, observer::Evidence};
use crate::{
    Execution, LaneSpec,
    tuning::{
        FIRST_BATCH, FULL_EFFICIENCY, HEADROOM, JITTER, MOST_OPEN_REQUESTS, NEARLY_FULL,
        PROMPT_EFFICIENCY, TIMER_SLACK,
    },
};

/// What a lane's budget depends on beyond the lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setting {
    pub gpus: u32,
    pub is_saturated: bool,
    /// A tenant with no backlog has lately been served ahead of one with.
    pub is_shared: bool,
}

/// Its seconds are held as the size that takes so long, in the units of [`crate::Request::size`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    pub size: f64,
    /// However large they are, fewer requests than this leave a GPU idle between batches.
    pub least_requests: u32,
    /// The largest batch that the server would form. 0 if it forms none.
    pub batch_limit: f64,
    /// The size that is worth running at once.
    pub batch: f64,
    /// Size per second when the server is kept full. 0 if unknown.
    pub rate: f64,
    /// Sent in one burst, the budget would run as one batch, and the server then idle for a round
    /// trip. So requests are spread, in bursts of this many seconds.
    pub pacing: Option<f64>,
}

impl Budget {
    /// `parallel` batches run at once, each in the time of the evidence's curve.
    pub fn new(spec: &LaneSpec, seen: &Evidence, setting: Setting, parallel: f64) -> Budget {
        let instances = f64::from(spec.instances);
        // Instances finish at random moments, so several of them need more than one batch ready.
        let batches = instances + (instances / 2.0).ceil();
        let (batch_limit, delay) = match spec.execution {
            Execution::Serial | Execution::Streaming => (0.0, 0.0),
            Execution::Batched { rows, delay } => {
                ((f64::from(rows) * seen.row_size).min(seen.merges_up_to), delay.as_secs_f64())
            }
            Execution::Opaque => {
                let known = spec.most_rows.map_or(f64::MAX, |rows| f64::from(rows) * seen.row_size);
                (known.min(f64::from(MOST_OPEN_REQUESTS) / batches * seen.request_size), 0.0)
            }
        };
        let limit = batch_limit.max(seen.request_size);
        let tried = (FIRST_BATCH * seen.request_size).max(2.0 * seen.largest_tried);
        let is_streaming = spec.execution == Execution::Streaming;
        let least_requests = if is_streaming { MOST_OPEN_REQUESTS } else { batches as u32 };
        let Some(curve) = seen.curve else {
            let batch = limit.min(tried);
            let size = batches * batch;
            return Budget { size, least_requests, batch_limit, batch, ..Budget::default() };
        };

        // A batch shorter than the batching delay leaves the server waiting for the next.
        let fills_delay = parallel * limit / curve.seconds(limit) * delay;
        let batch = worthwhile(curve, limit, seen, setting).max(fills_delay);
        let batch = batch.min(tried).clamp(seen.request_size, limit);
        let rate = parallel * batch / curve.seconds(batch);
        let mut size = batches * batch + rate * HEADROOM * (seen.path + delay);
        let is_full = batch > NEARLY_FULL * limit;
        if is_full && delay > 0.0 {
            // A remainder would sit out the delay, and then run as a short batch.
            size = (size / limit).ceil() * limit;
        }
        // Without a delay a burst's first request runs alone, which hides a short path.
        let bunches = !is_full && (delay > 0.0 || seen.path > curve.seconds(seen.request_size));
        let pacing =
            (bunches && seen.shape_known).then(|| curve.seconds(batch) / HEADROOM + TIMER_SLACK);
        Budget { size, least_requests, batch_limit, batch, rate, pacing }
    }

    /// For one of several schedulers that feed the server.
    pub fn slice(self, part: f64) -> Budget {
        let least_requests = (f64::from(self.least_requests) * part).round().max(1.0) as u32;
        Budget { size: self.size * part, least_requests, ..self }
    }

    /// The part of it that this much work takes.
    pub fn taken_by(&self, requests: u32, size: f64) -> f64 {
        (f64::from(requests) / f64::from(self.least_requests.max(1))).min(size / self.size)
    }
}

/// The smallest batch whose throughput is nearly that at `limit`.
fn worthwhile(curve: Curve, limit: f64, seen: &Evidence, setting: Setting) -> f64 {
    if !seen.shape_known {
        // A flood shows only full batches, and the shape takes a second size.
        return if setting.is_shared { limit / FIRST_BATCH } else { limit };
    }
    // Replies show a batch's overhead only to a factor of two.
    let fixed = if seen.inferred { 2.0 * curve.fixed + JITTER * seen.path } else { curve.fixed };
    let is_flood = setting.is_saturated && !setting.is_shared;
    let share = if is_flood { FULL_EFFICIENCY } else { PROMPT_EFFICIENCY };
    share * limit * fixed / (fixed + (1.0 - share) * limit * curve.per_unit)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{super::Observer, *};

    const BATCHED: Execution = Execution::Batched { rows: 1000, delay: Duration::ZERO };

    fn budget(execution: Execution, curve: Curve, path: f64, merges_up_to: f64) -> Budget {
        let new = Observer::default().evidence();
        let known = Evidence { curve: Some(curve), shape_known: true, inferred: false, ..new };
        let seen = Evidence { largest_tried: 1000.0, merges_up_to, path, ..known };
        let setting = Setting { gpus: 1, is_saturated: true, is_shared: false };
        Budget::new(&LaneSpec::new(1000, execution), &seen, setting, 1.0)
    }

    #[test]
    fn a_worthwhile_batch_reaches_its_share_of_the_peak() {
        let curve = Curve { fixed: 0.002, per_unit: 0.002 };
        let throughput = |size: f64| size / curve.seconds(size);
        let share = throughput(budget(BATCHED, curve, 0.0, f64::MAX).batch) / throughput(1000.0);
        assert!((share - FULL_EFFICIENCY).abs() < 1e-9);
    }

    #[test]
    fn batches_grow_only_where_they_pay_and_the_server_forms_them() {
        let (cheap, dear) =
            (Curve { fixed: 0.0, per_unit: 0.001 }, Curve { fixed: 0.05, per_unit: 1e-6 });
        assert_eq!(budget(BATCHED, cheap, 0.0, f64::MAX).size, 2.0);
        assert!(budget(BATCHED, dear, 0.0, f64::MAX).size > 1950.0);
        assert!(budget(BATCHED, dear, 0.0, 2.0).size <= 4.0);
    }

    #[test]
    fn a_far_server_also_gets_what_fits_on_the_wire() {
        let far = budget(Execution::Serial, Curve { fixed: 0.0, per_unit: 0.01 }, 0.08, f64::MAX);
        assert!((far.size - 12.0).abs() < 1e-9, "{far:?}");
    }
}
