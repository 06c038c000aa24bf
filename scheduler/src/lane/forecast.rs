//! What a lane's learned speed predicts.

use super::{Lane, Load};
use crate::{Time, speed::Curve};

/// About half of the requests behind those that run would be in the newcomer's batch.
const MERGED_WEIGHT: f64 = 0.5;
/// In simulations of mixed pools, weights from 0.3 to 0.5 give about the same tail, and 0 a longer one.
const IDLE_WEIGHT: f64 = 0.3;

/// Seconds. A size is only what the client says until the request has run.
const LONGEST_ESTIMATE: f64 = 60.0;

impl Lane {
    /// A request's time, where each runs alone.
    pub fn serial_curve(&self) -> Option<Curve> {
        (self.measured && self.is_serial).then_some(self.curve)
    }

    /// A request's part of the time of the batch that it runs in.
    pub(super) fn share_of_batch(&self, size: f64, batch: f64) -> f64 {
        self.curve.seconds(batch.max(size)) * size / batch.max(size)
    }

    /// The execution time that a request should take, if it were sent now.
    pub fn estimate(&self, size: f64) -> f64 {
        let (requests, in_flight) = (f64::from(self.requests + 1), self.state.size + size);
        let batches = self.batches(requests, in_flight);
        let batch = if batches < requests { in_flight / batches } else { size };
        (self.share_of_batch(size, batch) * self.state.calibration.factor()).min(LONGEST_ESTIMATE)
    }

    /// The time of a request on the idle lane, as a curve.
    pub fn alone(&self) -> Curve {
        Curve { fixed: self.curve.fixed + self.path, ..self.curve }
    }

    /// Seconds from now in which the server would finish a request, without the path.
    #[inline]
    fn busy_for(&self, now: Time, size: f64) -> f64 {
        let own = self.curve.seconds(size);
        if self.has_idle_instance() {
            return own;
        }
        self.time_left(now, self.drains_at) + own * self.own_share
    }

    /// Work that is late is expected to take as long again.
    #[inline]
    pub(super) fn time_left(&self, now: Time, ends_at: Time) -> f64 {
        let left = ends_at.since(now);
        left.max(-left - self.path - self.bias).max(0.0)
    }

    /// Seconds from now to the reply, beside `others` seconds of other models' work per GPU.
    #[inline]
    pub fn finish(&self, now: Time, size: f64, others: f64) -> f64 {
        let busy = self.busy_for(now, size);
        // Models alternate, so the others can at most double the time.
        busy + others.min(busy).max(0.0) + self.path + self.bias
    }

    /// Seconds that other requests lose if this one runs here. Those whose batch it joins wait for
    /// it; but an idle instance's time would be gone for good, so using it spares later arrivals.
    #[inline]
    pub fn cost_to_others(&self, size: f64) -> f64 {
        match self.requests.checked_sub(self.instances) {
            Some(staged) => MERGED_WEIGHT * f64::from(staged) * self.merging_cost * size,
            None => -IDLE_WEIGHT * self.curve.seconds(size),
        }
    }

    /// A time that no request can beat here, or zero while that is uncertain.
    pub fn at_least(&self) -> Curve {
        if self.is_bound { self.curve } else { Curve::default() }
    }

    /// Seconds to add to [`Lane::finish`] for a time that is rarely exceeded.
    pub fn uncertainty(&self) -> f64 {
        3.0 * self.state.observer.spread()
    }

    /// Seconds of one instance that `requests` of `size` in all will take.
    pub(super) fn execution_seconds(&self, requests: u32, size: f64) -> f64 {
        let batches = self.batches(requests.into(), size);
        self.curve.fixed * batches + self.curve.per_unit * size
    }

    /// Each instance has a batch, and what waits behind them is merged as far as it can be.
    pub(super) fn batches(&self, requests: f64, size: f64) -> f64 {
        let most_merged = size / self.state.window.batch_limit.max(f64::MIN_POSITIVE);
        requests.min(most_merged.max(f64::from(self.instances) + 1.0))
    }

    /// The time that this request was predicted to take.
    pub fn expected(&self, load: &Load) -> f64 {
        load.forecast.max(self.alone().seconds(load.size))
    }
}
