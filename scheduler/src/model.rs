use slotmap::SecondaryMap;

use crate::{
    Pools, ServerId, TenantId, Time,
    lane::Lane,
    plan,
    queue::{Class, Queue, VirtualTime},
    shortlist,
    speed::Curve,
    traffic::Traffic,
};

/// The slowest reply counts half after this many seconds.
const SLOWEST_HALF_LIFE: f64 = 60.0;

/// One version of one model: its lanes, and the requests that wait for them.
#[derive(Debug, Default)]
pub struct Model {
    pub lanes: Vec<Lane>,
    index: SecondaryMap<ServerId, usize>,
    /// The servers whose lanes are open.
    pub open: Vec<ServerId>,
    pub declined: shortlist::Declined,
    /// Size per second of all lanes together.
    pub rate: f64,
    /// The same for the average instance.
    instance_rate: f64,
    /// The mean over lanes that run each request alone.
    serial: Curve,
    /// Where it has lanes.
    pub pools: Pools,
    pub queues: Vec<Queue>,
    /// The tenants that were last kept off an open lane for another's sake.
    pub yielders: Vec<TenantId>,
    /// The lanes' different batch limits, in order.
    batch_limits: Vec<u32>,
    /// A lower bound on any request's time. Zero while any lane's speed is uncertain.
    pub fastest: Curve,
    /// Empty in a small pool.
    pub fastest_servers: Vec<ServerId>,
    /// Of the latest request to be sent.
    pub latest_size: f64,
    pub traffic: Traffic,
    slowest: (Time, f64),
    shared_at: Option<Time>,
    /// Dispatches so far, which is round-robin's position.
    pub dispatches: usize,
    /// The dispatch at which a neglected lane was last given a request.
    pub sampled_on: usize,
    /// The timer that will look at the queues again.
    pub wakes_at: Option<Time>,
    /// Removed by the caller, and kept only for its work in flight.
    pub retired: bool,
}

impl Model {
    pub fn position(&self, server: ServerId) -> Option<usize> {
        self.index.get(server).copied()
    }

    pub fn open_positions(&self) -> impl Iterator<Item = usize> {
        self.open.iter().filter_map(|&server| self.position(server))
    }

    pub fn lane_mut(&mut self, server: ServerId) -> Option<&mut Lane> {
        self.lanes.get_mut(*self.index.get(server)?)
    }

    pub fn add_lane(&mut self, lane: Lane) {
        self.index.insert(lane.server, self.lanes.len());
        self.lanes.push(lane);
    }

    pub fn remove_lane(&mut self, server: ServerId) {
        if let Some(position) = self.index.remove(server) {
            self.lanes.swap_remove(position);
            self.open.retain(|&open| open != server);
            if let Some(moved) = self.lanes.get(position) {
                self.index.insert(moved.server, position);
            }
        }
    }

    fn serving(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().filter(|lane| !lane.state.retired)
    }

    pub fn is_served_in(&self, pools: Pools) -> bool {
        self.pools & pools != Pools::NONE
    }

    /// Call it after a lane has come, gone or moved.
    pub fn review_lanes(&mut self) {
        self.pools = Pools(self.serving().fold(0, |bits, lane| bits | 1 << lane.pool));
        self.batch_limits = self.serving().map(batch_limit).collect();
        self.batch_limits.sort_unstable();
        self.batch_limits.dedup();
    }

    pub fn smallest_limit_for(&self, rows: u32) -> u32 {
        self.batch_limits.iter().copied().find(|&limit| rows <= limit).unwrap_or(u32::MAX)
    }

    /// A request that fits nowhere goes to the largest lane, which refuses it in Triton's words.
    pub fn rows_to_fit(&self, rows: u32, pools: Pools) -> u32 {
        if self.batch_limits.first().is_none_or(|&smallest| rows <= smallest) {
            return rows;
        }
        let largest =
            self.serving().filter(|lane| pools.contains(lane.pool)).map(batch_limit).max();
        rows.min(largest.unwrap_or(rows))
    }

    pub fn queue_mut(&mut self, class: Class) -> &mut Queue {
        let position =
            self.queues.iter().position(|queue| queue.class == class).unwrap_or_else(|| {
                self.queues.push(Queue::new(class));
                self.queues.len() - 1
            });
        &mut self.queues[position]
    }

    /// The queue for a new request. One that was empty starts level with those that it competes with.
    pub fn queue_to_join(&mut self, class: Class) -> &mut Queue {
        let rival = self.rival_clock(class);
        let queue = self.queue_mut(class);
        if let (0, Some(clock)) = (queue.len(), rival) {
            queue.offset += clock - queue.clock();
        }
        queue
    }

    fn rival_clock(&self, class: Class) -> Option<VirtualTime> {
        let rivals = self.queues.iter().filter(|other| {
            other.class != class
                && other.len() > 0
                && self.is_served_in(other.class.affinity.allowed & class.affinity.allowed)
        });
        rivals.map(Queue::clock).min()
    }

    /// A queue that has run ahead in pools of its own must not be shut out of those it shares.
    pub fn level_queues(&mut self) {
        self.queues.retain(|queue| queue.len() > 0);
        for index in 0..self.queues.len() {
            if let Some(clock) = self.rival_clock(self.queues[index].class) {
                self.queues[index].limit_lead(clock);
            }
        }
    }

    /// A request's time, in units of size.
    pub fn cost_of(&self, size: f64) -> u32 {
        let Curve { fixed, per_unit } = self.serial;
        (size + if per_unit > 0.0 { fixed / per_unit } else { 0.0 }) as u32
    }

    /// How fast a lane's instances are, beside the model's average.
    pub fn relative_speed(&self, lane: &Lane, size: f64) -> f64 {
        // Such a lane's rate says more about the sizes that it gets than about its GPU.
        if let Some(own) = lane.serial_curve().filter(|_| self.serial.seconds(size) > 0.0) {
            return (self.serial.seconds(size) / own.seconds(size)).clamp(0.01, 100.0);
        }
        match lane.rate > 0.0 && self.instance_rate > 0.0 {
            true => (lane.rate / f64::from(lane.instances) / self.instance_rate).clamp(0.01, 100.0),
            false => 1.0,
        }
    }

    /// A tenant with no backlog has been served ahead of one with. Its next request may go to any lane.
    pub fn note_sharing(&mut self, now: Time) {
        if self.shared_at.is_none_or(|at| now.since(at) > 1.0) {
            self.shared_at = Some(now);
            self.lanes.iter_mut().for_each(|lane| lane.note_sharing(now));
        }
    }

    /// Whether its lanes are few enough to plan for.
    pub fn is_small(&self) -> bool {
        (2..=plan::MOST_LANES).contains(&self.lanes.len())
    }

    pub fn waiting(&self) -> usize {
        self.queues.iter().map(Queue::len).sum()
    }

    /// Brings `fastest` up to date, and has unmeasured lanes assume it so that they get tried.
    pub fn compare_lanes(&mut self) {
        let least = |known: Option<Curve>, other: Curve| {
            let Curve { fixed, per_unit } = known.unwrap_or(other);
            Some(Curve { fixed: fixed.min(other.fixed), per_unit: per_unit.min(other.per_unit) })
        };
        let (mut best, mut fastest, mut rate, mut instances) = (None, None, 0.0, 0.0);
        let (mut serial, mut serial_lanes) = (Curve::default(), 0.0);
        for lane in self.lanes.iter().filter(|lane| lane.available) {
            rate += lane.rate;
            fastest = least(fastest, lane.at_least());
            if lane.measured {
                best = least(best, lane.alone());
                instances += f64::from(lane.instances);
            }
            if let Some(curve) = lane.serial_curve() {
                serial_lanes += 1.0;
                serial.fixed += (curve.fixed - serial.fixed) / serial_lanes;
                serial.per_unit += (curve.per_unit - serial.per_unit) / serial_lanes;
            }
        }
        (self.rate, self.instance_rate) = (rate, rate / instances.max(1.0));
        (self.serial, self.fastest) = (serial, fastest.unwrap_or_default());
        if let Some(best) = best {
            self.lanes.iter_mut().for_each(|lane| lane.assume(best));
        }
        self.fastest_servers = shortlist::fastest(&self.lanes, self.latest_size);
    }

    pub fn record_latency(&mut self, now: Time, seconds: f64) {
        if seconds > self.slowest(now) {
            self.slowest = (now, seconds);
        }
    }

    /// The slowest recent reply. 0 if there has been none.
    pub fn slowest(&self, now: Time) -> f64 {
        let (at, seconds) = self.slowest;
        seconds / (1.0 + now.since(at) / SLOWEST_HALF_LIFE)
    }
}

fn batch_limit(lane: &Lane) -> u32 {
    if lane.max_batch == 0 { u32::MAX } else { lane.max_batch }
}
