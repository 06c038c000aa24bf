//! What one tenant has used, against what it may.

use crate::{Pools, Slice, TenantSpec, Time, average::Rate};

/// Seconds of its rate that a bucket saves up.
const SAVINGS: f64 = 0.25;
/// Seconds of its cap that a tenant saves before it goes on, so that its requests form batches.
const BURST: f64 = 0.8 * SAVINGS;
/// Seconds of its cap that a tenant can come to owe for steps of sequences, which never wait.
const STEP_DEBT: f64 = 10.0;
/// A tenant gives way on a server once it uses this many times what another does, by weight.
const YIELD_RATIO: f64 = 1.05;
/// Below this many GPUs, a rate says more about chance than about shares.
const YIELD_ABOVE: f64 = 0.1;
/// Nor is a tenant worth holding back while it has less than this part of a model's servers.
const YIELD_ABOVE_PART: f64 = 0.02;

#[derive(Debug, Default)]
pub struct Tenant {
    /// Its slice of `whole`.
    pub spec: TenantSpec,
    pub whole: TenantSpec,
    pub slice: Slice,
    /// What stands in `spec` as its cap is its share.
    pub is_held_to_share: bool,
    cap: Bucket,
    guarantee: Bucket,
    /// By pool index.
    pools: Vec<PoolUse>,
    pub gpus: Rate,
    pub running: u32,
    /// Requests known to the scheduler, in any state.
    pub requests: u32,
    /// When its cap last held work back.
    pub capped_at: Option<Time>,
    /// One of its requests is beyond a window.
    pub has_overdraft: bool,
    /// Removed by the caller, and kept only for its work in flight.
    pub retired: bool,
}

/// Work is GPU time, scaled to a server of average speed.
#[derive(Clone, Copy, Debug, Default)]
struct PoolUse {
    work: f64,
    rate: Rate,
}

/// What one attempt costs.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub seconds: f64,
    /// Work per second of the server that it runs on.
    pub speed: f64,
    pub pool: u8,
    pub is_exempt: bool,
    /// It continues a sequence, so the cap had no say.
    pub is_step: bool,
    /// It was sent on the tenant's guarantee.
    pub is_owed: bool,
}

/// GPU-seconds that may be spent. It goes into debt, since a request is never split.
#[derive(Clone, Copy, Debug, Default)]
struct Bucket {
    rate: f64,
    balance: f64,
    updated: Time,
}

impl Bucket {
    fn refill(&mut self, now: Time) {
        self.balance =
            (self.balance + self.rate * now.since(self.updated)).min(self.rate * SAVINGS);
        self.updated = now;
    }

    fn set_rate(&mut self, now: Time, rate: f64) {
        self.refill(now);
        self.rate = rate;
    }

    /// Debt beyond `debt_limit` seconds of the rate is not added to.
    fn spend(&mut self, now: Time, seconds: f64, debt_limit: Option<f64>) {
        self.refill(now);
        let floor = debt_limit.map_or(f64::MIN, |limit| self.balance.min(-limit * self.rate));
        self.balance = (self.balance - seconds).max(floor);
    }

    fn ready_at(&self) -> Time {
        match self.rate > 0.0 {
            true => self.updated.plus((-self.balance / self.rate).clamp(0.0, 1e9)),
            false => Time::NEVER,
        }
    }
}

impl Tenant {
    pub fn set_spec(&mut self, now: Time, whole: TenantSpec, slice: Slice) {
        let cap = whole.cap.map(|cap| cap * slice.part);
        self.is_held_to_share = slice.share.is_some_and(|share| cap.is_none_or(|cap| share < cap));
        let spec = TenantSpec {
            weight: whole.weight * slice.part,
            guarantee: whole.guarantee * slice.part,
            cap: if self.is_held_to_share { slice.share } else { cap },
            ..whole
        };
        (self.spec, self.whole, self.slice) = (spec, whole, slice);
        match spec.cap {
            Some(cap) => self.cap.set_rate(now, cap),
            None => self.cap = Bucket::default(),
        }
        self.guarantee.set_rate(now, spec.guarantee);
    }

    pub fn shrink_guarantee(&mut self, now: Time, factor: f64) {
        self.guarantee.set_rate(now, self.spec.guarantee * factor);
    }

    /// When its cap lets it go on, if it does not now.
    pub fn capped_until(&self, now: Time) -> Option<Time> {
        self.spec.cap.map(|_| self.cap.ready_at()).filter(|&at| at > now)
    }

    /// When a tenant that has reached its cap is next offered a turn.
    pub fn parked_until(&self, now: Time) -> Option<Time> {
        self.capped_until(now)
            .map(|at| if at == Time::NEVER || self.is_held_to_share { at } else { at.plus(BURST) })
    }

    /// Whether its cap, and not the servers, sets its pace.
    pub fn is_bound_by_cap(&self, now: Time) -> bool {
        self.spec.cap.is_some()
            && !self.is_held_to_share
            && self.capped_at.is_some_and(|at| now.since(at) < 2.0 * SAVINGS)
    }

    /// From when it has had less than its guarantee.
    pub fn owed_from(&self) -> Time {
        self.guarantee.ready_at()
    }

    /// `seconds` is negative for a refund.
    pub fn charge(&mut self, now: Time, charge: &Charge, seconds: f64) {
        if self.spec.cap.is_some() && !charge.is_exempt {
            self.cap.spend(now, seconds, charge.is_step.then_some(STEP_DEBT));
        }
        if self.spec.guarantee > 0.0 {
            // What was lent to it is not held against its guarantee for long.
            self.guarantee.spend(now, seconds, (!charge.is_owed).then_some(SAVINGS));
        }
        let pool = usize::from(charge.pool);
        if self.pools.len() <= pool {
            self.pools.resize(pool + 1, PoolUse::default());
        }
        self.pools[pool].work += seconds * charge.speed;
        self.pools[pool].rate.add(now, seconds * charge.speed);
    }

    pub fn work_in(&self, pools: Pools) -> f64 {
        let used = self.pools.iter().zip(0..).filter(|&(_, pool)| pools.contains(pool));
        used.map(|(used, _)| used.work).sum()
    }

    pub fn pools_in_use(&self, now: Time) -> Pools {
        let least = 0.01 * self.gpus.at(now).max(0.1);
        let used = self.pools.iter().zip(0..).filter(|(used, _)| used.rate.at(now) > least);
        Pools(used.fold(0, |bits, (_, pool)| bits | 1u64 << pool))
    }

    fn rate_in(&self, now: Time, pool: u8) -> f64 {
        self.pools.get(usize::from(pool)).map_or(0.0, |used| used.rate.at(now))
    }

    /// Whether `other` has the right of way on the pool's GPUs just now.
    pub fn yields_to(&self, other: &Tenant, now: Time, pool: u8, servers: usize) -> bool {
        if self.owed_from() <= now {
            return false;
        }
        let rate = self.rate_in(now, pool);
        other.owed_from() <= now
            || rate > YIELD_ABOVE.max(YIELD_ABOVE_PART * servers as f64)
                && rate * other.spec.weight
                    > YIELD_RATIO * other.rate_in(now, pool) * self.spec.weight
    }
}
