//! Turns replies and server statistics into what is known about a lane.

use crate::{Statistics, Time, average::Average, speed::Speed, window::Evidence};

/// Replies stand in for statistics once none have come for this long.
const STATISTICS_LAST: f64 = 3.0;
/// Load is settled if it has changed by less than this factor since the previous round.
const SETTLED: f64 = 1.2;
/// Seconds without a break after which a lane counts as saturated.
const SATURATED_AFTER: f64 = 1.0;
/// Seconds. It outlasts the time that a job computes between its calls.
const SHARED_FOR: f64 = 5.0;
/// With this many samples behind it, the shape is refitted only once in so many.
const REFIT_EVERY: u64 = 16;

#[derive(Debug, Default)]
pub struct Observer {
    pub round_trip: f64,
    speed: Speed,
    samples: u64,
    warmth: Warmth,
    statistics_at: Option<Time>,
    request_size: Average,
    request_rows: Average,
    largest_tried: f64,
    /// The size in flight over the life of the latest request to finish.
    last_company: f64,
    /// Requests, size and one over requests in flight, integrated over time up to `integrated_to`.
    integral: (f64, f64, f64),
    integrated_to: Time,
    busy_since: Time,
    /// When a tenant with no backlog was last served ahead of one with.
    pub shared_at: Option<Time>,
    /// When full batches were last allowed before saturation: to a tenant whose cap sets its pace,
    /// since it gains only from those, or to a plan, which weighs each batch itself.
    pub widened_at: Option<Time>,
    /// The count and summed latency of our own requests since the last statistics.
    since_reading: (f64, f64),
    outside: Average,
    error: Average,
    spread: Average,
}

/// A model's first execution can take a hundred times as long as the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Warmth {
    #[default]
    Cold,
    /// The first reply came at this time. Requests sent before it are replaced by any later one.
    Since(Time),
    Warm,
}

/// The state of the lane when a request was sent.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub sent: Time,
    last_company: f64,
    integral: (f64, f64, f64),
}

impl Observer {
    pub fn preload(&self) {
        std::hint::black_box((self.integrated_to, self.request_size, self.error, self.warmth));
        self.speed.preload();
    }

    pub fn advance(&mut self, now: Time, (requests, size): (u32, f64)) {
        let seconds = now.since(self.integrated_to).max(0.0);
        self.integral.0 += seconds * f64::from(requests);
        self.integral.1 += seconds * size;
        self.integral.2 += seconds / f64::from(requests.max(1));
        self.integrated_to = now;
    }

    pub fn start(&mut self, now: Time, in_flight: (u32, f64), rows: u32, size: f64) -> Mark {
        self.advance(now, in_flight);
        if in_flight.0 == 0 {
            self.busy_since = now;
        }
        // Until a request has been served, its size is only what the client says.
        if self.warmth == Warmth::Cold {
            (self.request_size, self.request_rows) = Default::default();
            self.add_request(now, rows, size);
        }
        Mark { sent: now, last_company: self.last_company, integral: self.integral }
    }

    pub fn add_request(&mut self, now: Time, rows: u32, size: f64) {
        self.request_size.add(now, size, 1.0);
        self.request_rows.add(now, rows.max(1).into(), 1.0);
    }

    /// Whether its curve is a lower bound. Without a shape, nothing is known of larger batches.
    pub fn bounds_time(&self) -> bool {
        self.warmth == Warmth::Warm && self.speed.overhead().is_some()
    }

    /// The requests and size that were in the server with this one, on average, itself included.
    pub fn company(&mut self, now: Time, mark: &Mark, own_size: f64) -> (f64, f64) {
        let latency = now.since(mark.sent).max(1e-9);
        let requests = (self.integral.0 - mark.integral.0) / latency;
        let size = (self.integral.1 - mark.integral.1) / latency;
        self.last_company = size;
        let inside = self.seconds_inside(latency) / latency;
        (1.0 + (requests - 1.0).max(0.0) * inside, own_size + (size - own_size).max(0.0) * inside)
    }

    /// The time that a request spent in the server, split with those that shared its instance.
    pub fn part_of_stay(&self, now: Time, mark: &Mark, instances: u32) -> f64 {
        let latency = now.since(mark.sent).max(1e-9);
        let (requests, inside) =
            ((self.integral.0 - mark.integral.0) / latency, self.seconds_inside(latency));
        // Requests on the wire share nothing.
        let company = 1.0 + (requests - 1.0).max(0.0) * inside / latency;
        // The last of a burst has the server to itself for a while, which its mean company hides.
        let unevenness = (requests * (self.integral.2 - mark.integral.2) / latency).max(1.0);
        inside / (company / unevenness / f64::from(instances)).max(1.0)
    }

    fn seconds_inside(&self, latency: f64) -> f64 {
        (latency - self.path()).max(0.05 * latency)
    }

    /// Records a reply whose request stayed in the server for `rounds` batches of about `batch`.
    pub fn served(
        &mut self,
        now: Time,
        mark: &Mark,
        forecasts: Option<(f64, f64)>,
        batch: f64,
        rounds: f64,
    ) {
        let latency = now.since(mark.sent);
        self.since_reading = (self.since_reading.0 + 1.0, self.since_reading.1 + latency);
        let has_statistics =
            self.statistics_at.is_some_and(|at| now.since(at) < STATISTICS_LAST.max(4.0 * latency));
        // While the load changes, a reply's wait and its company belong to different batches.
        let is_settled =
            (1.0 / SETTLED..SETTLED).contains(&(self.last_company / mark.last_company));
        if is_settled || has_statistics {
            self.largest_tried = self.largest_tried.max(self.last_company);
        }
        match self.warmth {
            Warmth::Cold => self.warmth = Warmth::Since(now),
            Warmth::Since(first) if mark.sent >= first => {
                self.warmth = Warmth::Warm;
                if !has_statistics {
                    self.speed.restart();
                }
            }
            Warmth::Since(_) => {}
            Warmth::Warm => {
                if let Some((forecast, hindsight)) = forecasts {
                    self.error.add(now, latency - forecast.max(hindsight), 1.0);
                    self.spread.add(now, (latency - forecast - self.bias()).max(0.0), 1.0);
                }
            }
        }
        let seconds = self.seconds_inside(latency) / rounds;
        if !has_statistics && !is_settled {
            self.speed.observe_level(now, batch, seconds, 1.0);
        } else if !has_statistics {
            self.speed.observe(now, batch, seconds, 1.0);
            self.samples += 1;
            if self.samples < REFIT_EVERY || self.samples.is_multiple_of(REFIT_EVERY) {
                self.speed.refit(now);
            }
        }
    }

    pub fn handle_statistics(&mut self, now: Time, statistics: &Statistics) {
        let (count, latency) = std::mem::take(&mut self.since_reading);
        // Other clients' requests say nothing about the size of our rows, or about our path.
        let Some(row_size) = self.row_size().filter(|_| !statistics.batches.is_empty()) else {
            return;
        };
        if self.statistics_at.replace(now).is_none() {
            self.speed.restart();
        }
        for batches in &statistics.batches {
            let executions = batches.count as f64;
            self.speed.observe(
                now,
                batches.rows as f64 * row_size,
                batches.seconds / executions,
                executions,
            );
        }
        self.speed.refit(now);
        if count > 0.0 && statistics.requests > 0 {
            self.outside.add(
                now,
                latency / count - statistics.request_seconds / statistics.requests as f64,
                count,
            );
        }
    }

    fn row_size(&self) -> Option<f64> {
        Some(self.request_size.get()? / self.request_rows.get()?)
    }

    /// A probe's round trip leaves out the transfer of tensors, which statistics reveal.
    fn path(&self) -> f64 {
        self.outside.or(0.0).max(self.round_trip)
    }

    pub fn has_had_statistics(&self) -> bool {
        self.statistics_at.is_some()
    }

    /// How long its latest run of work has lasted without a break.
    pub fn busy_seconds(&self) -> f64 {
        self.integrated_to.since(self.busy_since)
    }

    pub fn bias(&self) -> f64 {
        self.error.or(0.0).max(0.0)
    }

    /// By how much replies are later than predicted, on average.
    pub fn spread(&self) -> f64 {
        self.spread.or(0.0)
    }

    pub fn evidence(&self) -> Evidence {
        Evidence {
            curve: self.speed.curve(),
            shape_known: self.speed.overhead().is_some(),
            saturated: self.busy_seconds() > SATURATED_AFTER
                || self.widened_at.is_some_and(|at| self.integrated_to.since(at) < SATURATED_AFTER),
            shared: self.shared_at.is_some_and(|at| self.integrated_to.since(at) < SHARED_FOR),
            inferred: self.statistics_at.is_none(),
            request_size: self.request_size.or(1.0),
            row_size: self.row_size().unwrap_or(1.0),
            largest_tried: self.largest_tried,
            path: self.path(),
        }
    }
}
