//! A lane is one model on one server.

mod forecast;
mod observer;
mod outlook;
mod standing;
mod timeline;

use std::hint::black_box;

pub use observer::Mark;
use observer::Observer;
pub use standing::Standing;
pub use timeline::Batch;
use timeline::Timeline;

use crate::{
    Execution, LaneSpec, LaneStatus, Policy, Pools, ServerId, ServerSpec, Statistics, Time,
    meter::Calibration, speed::Curve, window::Window,
};

/// In windows: half of one is a batch.
const OVERDRAFT: f64 = 1.5;

/// What placement reads for every candidate. The rest is boxed to keep that scan short.
#[derive(Debug)]
pub struct Lane {
    pub server: ServerId,
    pub pool: u8,
    /// Its server is up and not set aside for a trial.
    pub available: bool,
    /// It would admit a request now.
    pub open: bool,
    pub ejected: bool,
    pub measured: bool,
    is_serial: bool,
    /// The curve is one that no request can beat.
    is_bound: bool,
    pub max_batch: u32,
    pub requests: u32,
    pub instances: u32,
    /// One of its requests is beyond its window.
    pub overdrawn: bool,
    /// Seconds of work in flight.
    pub work: f64,
    /// Size per second at full load.
    pub rate: f64,
    curve: Curve,
    /// The curve's cost per unit if the server merges requests, and else 0.
    merging_cost: f64,
    /// The share of its own time that a request adds to the wait for all instances to finish.
    own_share: f64,
    /// Seconds that a request spends outside the server.
    path: f64,
    /// Seconds that requests take beyond the forecast, as when other clients share the server.
    bias: f64,
    /// When the work in flight should be done, as seen by a request that is sent now.
    drains_at: Time,
    /// When a request was last sent here.
    pub used_at: Time,
    pub state: Box<LaneState>,
}

#[derive(Debug)]
pub struct LaneState {
    pub spec: LaneSpec,
    /// The model was unloaded here, and the lane lasts only for its work in flight.
    pub retired: bool,
    /// It stays although retired, since another scheduler's sequences may still come to it.
    pub is_kept: bool,
    pub standing: Standing,
    pub sequences: u32,
    /// The timer that will open the lane.
    pub opens_at: Option<Time>,
    fixed_window: Option<u32>,
    /// Of its window, where other schedulers feed the server too.
    pub part: f64,
    rows: u64,
    /// Of `rows`, those last sent that wait for the same batch.
    forming: u32,
    size: f64,
    window: Window,
    paced_until: Time,
    timeline: Timeline,
    observer: Observer,
    calibration: Calibration,
}

/// What one request adds to a lane.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    rows: u32,
    pub size: f64,
    pub work: f64,
    /// Seconds that it should take, before bias.
    forecast: f64,
    /// Its number on the timeline.
    batch: u32,
    pub mark: Mark,
}

impl Lane {
    pub fn new(server: ServerId, spec: LaneSpec) -> Lane {
        let state = LaneState {
            spec,
            retired: false,
            is_kept: false,
            standing: Standing::default(),
            sequences: 0,
            opens_at: None,
            fixed_window: None,
            part: 1.0,
            rows: 0,
            forming: 0,
            size: 0.0,
            window: Window::default(),
            paced_until: Time::default(),
            timeline: Timeline::default(),
            observer: Observer::default(),
            calibration: Calibration::default(),
        };
        Lane {
            server,
            pool: 0,
            available: false,
            open: false,
            ejected: false,
            measured: false,
            is_serial: false,
            is_bound: false,
            max_batch: 0,
            requests: 0,
            instances: 1,
            overdrawn: false,
            work: 0.0,
            rate: 0.0,
            curve: Curve::default(),
            merging_cost: 0.0,
            own_share: 1.0,
            path: 0.0,
            bias: 0.0,
            drains_at: Time::default(),
            used_at: Time::default(),
            state: Box::new(state),
        }
    }

    pub fn configure(&mut self, server: &ServerSpec, round_trip: f64) {
        self.pool = server.pool;
        self.max_batch = self.state.spec.max_batch;
        self.instances = self.state.spec.instances.max(1);
        self.own_share = 0.5 + 0.5 / f64::from(self.instances);
        self.state.fixed_window =
            server.fixed_window.map(|rows| (f64::from(rows) * self.state.part).ceil() as u32);
        self.state.observer.round_trip = round_trip;
        self.relearn();
    }

    fn relearn(&mut self) {
        let state = &mut *self.state;
        let mut evidence = state.observer.evidence();
        evidence.largest_tried /= state.part;
        state.window = Window::new(&state.spec, &evidence).slice(state.part);
        self.measured = evidence.curve.is_some();
        self.is_serial = state.spec.execution == Execution::Serial;
        self.is_bound = self.measured && state.observer.bounds_time();
        self.curve = evidence.curve.unwrap_or(self.curve);
        self.merging_cost = if matches!(state.spec.execution, Execution::Batched { .. }) {
            self.curve.per_unit
        } else {
            0.0
        };
        self.path = evidence.path;
        self.rate = state.window.rate;
        self.bias = state.observer.bias();
    }

    /// Gives a lane that has served nothing a speed to be compared by.
    pub fn assume(&mut self, curve: Curve) {
        if !self.measured {
            self.curve = curve;
        }
    }

    /// Reads ahead a field from each part of its state.
    pub fn preload(&self) {
        let state = &*self.state;
        black_box((self.requests, self.work, state.size, state.window.size, state.spec.execution));
        black_box((state.standing.most_requests(), state.calibration.factor()));
        state.observer.preload();
    }

    pub fn fits(&self, rows: u32) -> bool {
        self.max_batch == 0 || rows <= self.max_batch
    }

    /// Whether such a request could run here, now or when there is room.
    #[inline]
    pub fn takes(&self, pools: Pools, rows: u32) -> bool {
        self.available && pools.contains(self.pool) && self.fits(rows)
    }

    pub fn has_idle_instance(&self) -> bool {
        self.requests < self.instances
    }

    pub fn busy_instances(&self) -> u32 {
        self.requests.min(self.instances)
    }

    /// Whether only its learned window keeps it from taking one more request, or `several`.
    pub fn may_overdraw(&self, now: Time, several: bool) -> bool {
        (!self.overdrawn || several && self.state.size < OVERDRAFT * self.state.window.size)
            && self.state.fixed_window.is_none()
            && self.state.standing.ready_at() <= now
            && !self.is_at_server_limit()
    }

    fn is_at_server_limit(&self) -> bool {
        let state = &*self.state;
        let queue_limit = state.spec.queue_limit.map(|limit| limit.saturating_add(self.instances));
        self.requests >= state.standing.most_requests().min(queue_limit.unwrap_or(u32::MAX))
    }

    /// Rows that could still join the batch that waits in the server.
    pub fn room_in_batch(&self) -> u32 {
        let merges = self.state.window.batch_limit > 0.0 && self.state.fixed_window.is_none();
        let is_forming = merges && self.state.forming > 0 && !self.is_at_server_limit();
        if is_forming { self.max_batch.saturating_sub(self.state.forming) } else { 0 }
    }

    pub fn note_sharing(&mut self, now: Time) {
        self.state.observer.shared_at = Some(now);
    }

    /// Lets its window hold full batches for a while.
    pub fn widen(&mut self, now: Time) {
        self.state.observer.widened_at = Some(now);
    }

    pub fn has_sequence_slot(&self) -> bool {
        self.state.spec.sequences.is_none_or(|spec| self.state.sequences < spec.slots)
    }

    pub fn is_streaming(&self) -> bool {
        self.state.spec.execution == Execution::Streaming
    }

    /// When the lane will admit a request if nothing finishes first. `None` means never.
    pub fn admits_at(&self, policy: Policy) -> Option<Time> {
        let state = &*self.state;
        let ready = state.standing.ready_at();
        if !self.available || self.requests == 0 {
            return self.available.then_some(ready);
        }
        if self.is_at_server_limit() {
            return None;
        }
        match (state.fixed_window, policy) {
            (Some(rows), _) => (state.rows < rows.into()).then_some(ready),
            (None, Policy::RoundRobin | Policy::LeastRequest) => Some(ready),
            _ if self.requests < state.window.min_requests => Some(ready),
            _ if state.size >= state.window.size => None,
            _ => Some(
                state
                    .window
                    .pacing
                    .map_or(ready, |p| ready.max(state.paced_until.plus(-p.burst_seconds))),
            ),
        }
    }

    pub fn start(&mut self, now: Time, request: Batch, others: f64) -> Load {
        let Batch { rows, size, .. } = request;
        let forecast = self.finish(now, size, others) - self.bias;
        let before = self.execution_seconds(self.requests, self.state.size);
        let joined = self.state.forming.saturating_add(rows);
        self.state.forming = match joined {
            _ if self.has_idle_instance() => 0,
            joined if joined > self.max_batch => rows,
            joined => joined,
        };
        let (most_rows, state) = (self.most_merged_rows(), &mut *self.state);
        let batch = state.timeline.start(now, request, self.curve, most_rows);
        let mark = state.observer.start(now, (self.requests, state.size), rows, size);
        state.rows += u64::from(rows);
        state.size += size;
        if let Some(pacing) = state.window.pacing {
            state.paced_until = state.paced_until.max(now).plus(size * pacing.seconds_per_unit);
        }
        self.requests += 1;
        self.used_at = now;
        let work = self.execution_seconds(self.requests, self.state.size) - before;
        self.work += work;
        self.drains_at = self.drains_at.max(now).plus(work / f64::from(self.instances));
        if !self.measured {
            self.relearn();
        }
        Load { rows, size, work, forecast, batch, mark }
    }

    /// Only a request that was `served` says anything about speed: failing fast is not being fast.
    /// Returns the time that it was executed for, as far as that shows.
    pub fn end(&mut self, now: Time, load: &Load, served: bool) -> f64 {
        self.state.observer.advance(now, (self.requests, self.state.size));
        let mut executed = self.state.observer.part_of_stay(now, &load.mark, self.instances);
        if served && !self.is_streaming() {
            self.state.observer.add_request(now, load.rows, load.size);
            let (requests, size) = self.state.observer.company(now, &load.mark, load.size);
            let batches = self.batches(requests, size);
            let rounds = (batches / f64::from(self.instances)).max(1.0);
            let batch = if batches < requests { size / batches } else { load.size };
            // Requests that joined its batch later explain some lateness, which is no fault of the server.
            let hindsight = self.path + rounds * self.curve.seconds(batch);
            let forecasts = self.measured.then_some((load.forecast, hindsight));
            self.state.observer.served(now, &load.mark, forecasts, batch, rounds);
            self.relearn();
            let modelled = self.share_of_batch(load.size, batch);
            self.state.calibration.add(modelled, load.rows);
            if !self.state.observer.has_had_statistics() {
                self.state.calibration.add_stay(now, modelled, executed);
            }
            executed = (modelled * self.state.calibration.factor()).min(now.since(load.mark.sent));
        }
        self.requests -= 1;
        match served || self.requests == 0 {
            true => self.state.timeline.end(now.plus(-self.path), load.batch, self.requests == 0),
            false => self.state.timeline.withdraw(load.batch, load.rows, load.size),
        }
        self.state.rows -= u64::from(load.rows);
        // Sums of floats must not drift over a lane's life.
        let left = |sum: f64| if self.requests == 0 { 0.0 } else { sum.max(0.0) };
        (self.state.size, self.work) =
            (left(self.state.size - load.size), left(self.work - load.work));

        // The server has been at the rest for up to a round trip.
        let rest =
            self.execution_seconds(self.requests, self.state.size) / f64::from(self.instances);
        self.drains_at = self.drains_at.clamp(now.plus(rest - self.path), now.plus(rest));
        self.state.paced_until = self.state.paced_until.min(now.plus(rest));
        executed
    }

    pub fn handle_statistics(&mut self, now: Time, statistics: &Statistics) {
        self.state.calibration.handle_statistics(now, statistics);
        if matches!(self.state.spec.execution, Execution::Serial | Execution::Batched { .. }) {
            self.state.observer.handle_statistics(now, statistics);
            self.relearn();
        }
    }

    pub fn status(&self) -> LaneStatus {
        let row_size = self.state.observer.evidence().row_size;
        LaneStatus {
            server: self.server,
            in_flight: self.requests,
            window_rows: self
                .state
                .fixed_window
                .map_or(self.state.window.size / row_size, f64::from),
            rows_per_second: self.measured.then_some(self.rate / row_size),
            ejected: self.ejected,
        }
    }
}
