//! Turns replies and server statistics into what is known about a lane.

use super::speed::{Curve, Speed};
use crate::{
    Batches, Execution, Statistics, Time,
    average::Average,
    tuning::{HEADROOM, JITTER, REFIT_EVERY, SETTLED, SPREADS, STATISTICS_LAST, UNMERGED_ROUNDS},
};

/// What is known of a lane. Sizes are in the units of [`crate::Request::size`].
pub struct Evidence {
    /// How long its batches last, with any wait for a GPU.
    pub curve: Option<Curve>,
    pub shape_known: bool,
    /// The batches were inferred from replies, and not reported by the server.
    pub inferred: bool,
    pub request_size: f64,
    pub row_size: f64,
    /// The most that has been in flight over the life of one request.
    pub largest_tried: f64,
    /// The largest batch that the server can be expected to form, whatever its limit.
    pub merges_up_to: f64,
    /// Seconds of a round trip that are spent outside the server.
    pub path: f64,
}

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
    merges_up_to: Option<f64>,
    last_row_size: Option<f64>,
    /// When the server last reported on the lane, even if that says nothing about its curve.
    reported_at: Option<Time>,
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
    pub fn advance(&mut self, now: Time, (requests, size): (u32, f64)) {
        let seconds = now.since(self.integrated_to).max(0.0);
        self.integral.0 += seconds * f64::from(requests);
        self.integral.1 += seconds * size;
        self.integral.2 += seconds / f64::from(requests.max(1));
        self.integrated_to = now;
    }

    pub fn start(&mut self, now: Time, in_flight: (u32, f64), rows: u32, size: f64) -> Mark {
        self.advance(now, in_flight);
        // Triton merges only equal shapes, unless its batches show otherwise.
        let row_size = size / f64::from(rows.max(1));
        if self.last_row_size.replace(row_size).is_some_and(|last| last != row_size) {
            self.merges_up_to.get_or_insert(HEADROOM * self.request_size.or(size));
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
        self.is_warm() && self.speed.overhead().is_some()
    }

    pub fn is_warm(&self) -> bool {
        self.warmth == Warmth::Warm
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
        (latency - self.path()).max(JITTER * latency)
    }

    pub fn judge_forecast(&mut self, now: Time, mark: &Mark, forecast: f64, hindsight: f64) {
        let latency = now.since(mark.sent);
        self.error.add(now, latency - forecast.max(hindsight), 1.0);
        self.spread.add(now, (latency - forecast - self.bias()).max(0.0), 1.0);
    }

    /// Records a reply whose request stayed in the server for `rounds` batches of about `batch`.
    pub fn served(&mut self, now: Time, mark: &Mark, batch: f64, rounds: f64) {
        let latency = now.since(mark.sent);
        self.since_reading = (self.since_reading.0 + 1.0, self.since_reading.1 + latency);
        let has_statistics = is_recent(self.statistics_at, now, mark);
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
            Warmth::Since(_) | Warmth::Warm => {}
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

    /// Whether the server's statistics can be expected to cover this request.
    pub fn is_reported(&self, now: Time, mark: &Mark) -> bool {
        is_recent(self.reported_at, now, mark)
    }

    /// Batches that have `waited` for a GPU would distort the shape of the curve.
    pub fn report(&mut self, now: Time, statistics: &Statistics, of: Execution, waited: bool) {
        let (count, latency) = std::mem::take(&mut self.since_reading);
        // Other clients' requests say nothing about the size of our rows, or about our path.
        let Some(row_size) = self.row_size().filter(|_| !statistics.batches.is_empty()) else {
            return;
        };
        self.reported_at = Some(now);
        match of {
            Execution::Batched { delay, .. } => {
                self.learn_merging(statistics, row_size, delay.as_secs_f64())
            }
            Execution::Serial => {}
            // Their batches are not the server's.
            Execution::Opaque | Execution::Streaming => return,
        }
        if self.statistics_at.replace(now).is_none() {
            self.speed.restart();
        }
        for batches in &statistics.batches {
            let (count, size) = (batches.count as f64, batches.rows as f64 * row_size);
            match waited {
                true => _ = self.speed.observe_level(now, size, batches.seconds / count, count),
                false => self.speed.observe(now, size, batches.seconds / count, count),
            }
        }
        self.speed.refit(now);
        if count > 0.0 && statistics.requests > 0 {
            let inside = statistics.request_seconds / statistics.requests as f64;
            self.outside.add(now, latency / count - inside, count);
        }
    }

    /// If requests stay for many batches, more of them would only wait in the server.
    fn learn_merging(&mut self, statistics: &Statistics, row_size: f64, delay: f64) {
        let all = || statistics.batches.iter();
        let sum =
            |value: fn(&Batches) -> f64| all().map(|it| it.rows as f64 * value(it)).sum::<f64>();
        // Of the batch that the average row was in.
        let all_rows = sum(|batches| batches.count as f64);
        let rows = sum(|batches| batches.rows as f64 * batches.count as f64) / all_rows;
        let seconds = sum(|batches| batches.seconds) / all_rows;
        let stay = statistics.request_seconds / statistics.requests.max(1) as f64 - delay;
        self.merges_up_to = match stay > UNMERGED_ROUNDS * seconds {
            true => Some(HEADROOM * rows * row_size),
            false => self.merges_up_to.map(|size| 2.0 * size),
        };
    }

    pub fn request_size(&self) -> f64 {
        self.request_size.or(1.0)
    }

    pub fn usual_batch(&self) -> f64 {
        self.speed.usual_size()
    }

    fn row_size(&self) -> Option<f64> {
        Some(self.request_size.get()? / self.request_rows.get()?)
    }

    /// A probe's round trip leaves out the transfer of tensors, which statistics reveal.
    fn path(&self) -> f64 {
        self.outside.or(0.0).max(self.round_trip)
    }

    pub fn bias(&self) -> f64 {
        self.error.or(0.0).max(0.0)
    }

    /// Seconds to add to a forecast for a time that is rarely exceeded.
    pub fn uncertainty(&self) -> f64 {
        SPREADS * self.spread.or(0.0)
    }

    pub fn evidence(&self) -> Evidence {
        Evidence {
            curve: self.speed.curve(),
            shape_known: self.speed.overhead().is_some(),
            merges_up_to: self.merges_up_to.unwrap_or(f64::INFINITY),
            inferred: self.statistics_at.is_none(),
            request_size: self.request_size(),
            row_size: self.row_size().unwrap_or(1.0),
            largest_tried: self.largest_tried,
            path: self.path(),
        }
    }
}

fn is_recent(reading: Option<Time>, now: Time, mark: &Mark) -> bool {
    reading.is_some_and(|at| now.since(at) < STATISTICS_LAST.max(4.0 * now.since(mark.sent)))
}
