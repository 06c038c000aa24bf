//! How much work a server should hold: what executes, the next batch, and what is on the wire.

use crate::{Execution, LaneSpec, speed::Curve};

/// The share of peak throughput that batches are sized for. It leaves room below 97% for the
/// gaps between batches, which no statistic shows.
const EFFICIENCY: f64 = 0.99;
/// The same for a lane that still falls idle now and then. Everyone in a batch waits for all of
/// it, so there a little throughput is better spent on latency.
const UNSATURATED_EFFICIENCY: f64 = 0.94;
/// The same where a light tenant's requests pass others' backlog: it can reach its share only if
/// they come back soon. Keeping shares may cost up to 5% of throughput.
const SHARED_EFFICIENCY: f64 = 0.96;
/// Path delay varies, and too little on the wire costs throughput where too much costs little.
const WIRE_MARGIN: f64 = 1.25;
/// Replies show a batch's overhead only to a factor of two, and hide what is below this share of the path.
const PATH_JITTER: f64 = 0.05;
/// Batches are first assumed to be worth this many requests, and then twice what has been tried.
const FIRST_BATCH: f64 = 4.0;
/// Requests at once on a server whose parallelism is unknown.
pub const MAX_OPAQUE_REQUESTS: f64 = 256.0;
const NEARLY_FULL: f64 = 0.8;
/// Pacing spreads bursts. It must not be the limit when the speed is underestimated.
const PACING_GAIN: f64 = 1.25;

/// What is known of a lane. Sizes are in the units of [`crate::Request::size`].
pub struct Evidence {
    pub curve: Option<Curve>,
    pub shape_known: bool,
    /// The batches were inferred from replies, and not reported by the server.
    pub inferred: bool,
    /// It has not been idle for a while.
    pub saturated: bool,
    /// A tenant with no backlog has lately been served ahead of one with.
    pub shared: bool,
    pub request_size: f64,
    pub row_size: f64,
    /// The most that has been in flight over the life of one request.
    pub largest_tried: f64,
    /// Seconds of a round trip that are spent outside the server.
    pub path: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Window {
    /// A request is admitted while less than this is in flight, or fewer than `min_requests`.
    pub size: f64,
    pub min_requests: u32,
    /// The largest batch that the server would form. 0 if it forms none.
    pub batch_limit: f64,
    /// Size per second when the window is kept full. 0 if unknown.
    pub rate: f64,
    pub pacing: Option<Pacing>,
}

/// A window sent in one burst runs as one batch, and the server then idles for a round trip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pacing {
    pub seconds_per_unit: f64,
    pub burst_seconds: f64,
}

impl Window {
    /// For one of several schedulers that feed the server.
    pub fn slice(self, part: f64) -> Window {
        let min_requests = (f64::from(self.min_requests) * part).round().max(1.0) as u32;
        Window { size: self.size * part, min_requests, ..self }
    }

    pub fn new(spec: &LaneSpec, seen: &Evidence) -> Window {
        let instances = f64::from(spec.instances.max(1));
        // Instances finish at random moments, so several of them need more than one batch ready.
        let groups = instances + (instances / 2.0).ceil();
        let (batch_limit, delay) = match spec.execution {
            Execution::Serial | Execution::Streaming => (0.0, 0.0),
            Execution::Batched { rows, delay } => {
                (f64::from(rows) * seen.row_size, delay.as_secs_f64())
            }
            Execution::Opaque => {
                let known = spec.most_rows.map_or(f64::MAX, |rows| f64::from(rows) * seen.row_size);
                (known.min(MAX_OPAQUE_REQUESTS / groups * seen.request_size), 0.0)
            }
        };
        let limit = batch_limit.max(seen.request_size);
        let tried = (FIRST_BATCH * seen.request_size).max(2.0 * seen.largest_tried);
        let min_requests = match spec.execution {
            Execution::Streaming => MAX_OPAQUE_REQUESTS as u32,
            _ => groups as u32,
        };
        let Some(curve) = seen.curve else {
            let size = groups * limit.min(tried);
            return Window { size, min_requests, batch_limit, rate: 0.0, pacing: None };
        };

        let peak_rate = instances * limit / curve.seconds(limit);
        let at_most =
            if seen.inferred { 2.0 * curve.fixed + PATH_JITTER * seen.path } else { curve.fixed };
        let efficiency = match (seen.saturated, seen.shared) {
            (false, _) => UNSATURATED_EFFICIENCY,
            (true, true) => SHARED_EFFICIENCY,
            (true, false) => EFFICIENCY,
        };
        let efficient = if seen.shape_known {
            efficient_batch(Curve { fixed: at_most, ..curve }, limit, efficiency)
        } else if seen.shared {
            // A flood shows only full batches, and the shape takes a second size.
            limit / 4.0
        } else {
            limit
        };
        // A batch shorter than the batching delay leaves the server waiting for the next.
        let batch = efficient.max(peak_rate * delay).min(tried).clamp(seen.request_size, limit);
        let rate = instances * batch / curve.seconds(batch);
        let mut size = groups * batch + rate * WIRE_MARGIN * (seen.path + delay);
        let needs_full_batches = batch > NEARLY_FULL * limit;
        if needs_full_batches && delay > 0.0 {
            // A remainder would sit out the delay, and then run as a short batch.
            size = (size / limit).ceil() * limit;
        }

        // The batch limit splits a burst by itself. Without a delay a burst's first request
        // runs alone, which hides a short path.
        let bunches =
            !needs_full_batches && (delay > 0.0 || seen.path > curve.seconds(seen.request_size));
        let pacing = (bunches && seen.shape_known).then(|| Pacing {
            seconds_per_unit: 1.0 / (PACING_GAIN * rate),
            // Timers fire on whole milliseconds.
            burst_seconds: curve.seconds(batch) / PACING_GAIN + 0.002,
        });
        Window { size, min_requests, batch_limit, rate, pacing }
    }
}

/// The smallest batch whose throughput is `efficiency` of that at `limit`.
fn efficient_batch(curve: Curve, limit: f64, efficiency: f64) -> f64 {
    efficiency * limit * curve.fixed / (curve.fixed + (1.0 - efficiency) * limit * curve.per_unit)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn window(execution: Execution, curve: Curve, path: f64) -> Window {
        let spec = LaneSpec {
            max_batch: 1000,
            instances: 1,
            execution,
            queue_limit: None,
            most_rows: None,
            sequences: None,
        };
        let seen = Evidence {
            curve: Some(curve),
            shape_known: true,
            inferred: false,
            shared: false,
            saturated: true,
            request_size: 1.0,
            row_size: 1.0,
            largest_tried: 1000.0,
            path,
        };
        Window::new(&spec, &seen)
    }

    const BATCHED: Execution = Execution::Batched { rows: 1000, delay: Duration::ZERO };

    #[test]
    fn an_efficient_batch_reaches_its_share_of_the_peak() {
        let curve = Curve { fixed: 0.002, per_unit: 0.002 };
        let throughput = |size: f64| size / curve.seconds(size);
        assert!(
            (throughput(efficient_batch(curve, 64.0, EFFICIENCY)) / throughput(64.0) - EFFICIENCY)
                .abs()
                < 1e-9
        );
    }

    #[test]
    fn batches_grow_only_where_they_pay() {
        assert_eq!(window(BATCHED, Curve { fixed: 0.0, per_unit: 0.001 }, 0.0).size, 2.0);
        assert!(window(BATCHED, Curve { fixed: 0.05, per_unit: 1e-6 }, 0.0).size > 1950.0);
    }

    #[test]
    fn a_far_server_also_gets_what_fits_on_the_wire() {
        let far = window(Execution::Serial, Curve { fixed: 0.0, per_unit: 0.01 }, 0.08);
        assert!((far.size - 12.0).abs() < 1e-9, "{far:?}");
    }
}
