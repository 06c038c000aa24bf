//! What a group or a tenant has used, against what it may.

use crate::{
    Slice, TenantSpec, Time,
    average::Rate,
    tuning::{BURST, LATE_SAVINGS, SAVINGS, STEP_DEBT},
};

#[derive(Debug, Default)]
pub struct Limits {
    /// Its slice of `whole`.
    pub spec: TenantSpec,
    pub whole: TenantSpec,
    pub slice: Slice,
    /// What stands in `spec` as its cap is its share.
    pub is_held_to_share: bool,
    cap: Bucket,
    guarantee: Bucket,
    /// When its cap lets it go on, or last did.
    pub resumes_at: Time,
    pub gpus: Rate,
    pub(super) rescued_at: Time,
}

/// What one attempt costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    /// Of a GPU, for caps and guarantees.
    pub seconds: f64,
    /// The same on a server of average speed, for shares.
    pub work: f64,
    /// Seconds that it waited, in which its node was not idle.
    pub waited: f64,
    pub is_exempt: bool,
    /// It continues a sequence, so the cap had no say.
    pub is_step: bool,
    /// It was sent on a guarantee.
    pub is_owed: bool,
}

/// GPU-seconds that may be spent. It goes into debt, since a request is never split.
#[derive(Clone, Copy, Debug, Default)]
struct Bucket {
    rate: f64,
    balance: f64,
    updated: Time,
    /// Seconds of waiting that it saves up for besides.
    backlog: f64,
}

impl Bucket {
    fn set_rate(&mut self, now: Time, rate: f64) {
        let most = self
            .balance
            .clamp(self.rate * (SAVINGS + self.backlog), self.rate * (SAVINGS + LATE_SAVINGS));
        self.balance = (self.balance + self.rate * now.since(self.updated)).min(most);
        (self.updated, self.rate) = (now, rate);
    }

    /// Debt beyond `debt_limit` seconds of the rate is not added to.
    fn spend(&mut self, now: Time, seconds: f64, debt_limit: Option<f64>) {
        self.set_rate(now, self.rate);
        let floor = debt_limit.map_or(f64::MIN, |limit| self.balance.min(-limit * self.rate));
        self.balance = (self.balance - seconds).max(floor);
    }

    /// When it will have saved for this long.
    fn ready_at(&self, savings: f64) -> Time {
        match self.rate > 0.0 {
            true => self.updated.plus((savings - self.balance / self.rate).clamp(0.0, 1e9)),
            false => Time::NEVER,
        }
    }
}

impl Limits {
    pub fn new(now: Time, whole: TenantSpec, slice: Slice) -> Limits {
        let mut limits = Limits::default();
        limits.set(now, whole, slice);
        limits
    }

    pub fn set(&mut self, now: Time, whole: TenantSpec, slice: Slice) {
        let cap = whole.cap.map(|cap| cap * slice.part);
        self.is_held_to_share = slice.share.is_some_and(|share| cap.is_none_or(|cap| share < cap));
        self.spec = TenantSpec {
            weight: whole.weight * slice.part,
            guarantee: whole.guarantee * slice.part,
            cap: if self.is_held_to_share { slice.share } else { cap },
            ..whole
        };
        if whole != self.whole || self.spec.cap.is_none() {
            self.resumes_at = Time::default();
        }
        (self.whole, self.slice) = (whole, slice);
        match self.spec.cap {
            Some(cap) => self.cap.set_rate(now, cap),
            None => self.cap = Bucket::default(),
        }
        self.guarantee.set_rate(now, self.spec.guarantee);
        self.review_cap(now);
    }

    pub fn shrink_guarantee(&mut self, now: Time, factor: f64) {
        self.guarantee.set_rate(now, self.spec.guarantee * factor);
    }

    fn review_cap(&mut self, now: Time) {
        let is_spent = self.cap.balance < 0.0 || self.is_capped(now);
        if self.spec.cap.is_some_and(|cap| cap == 0.0 || is_spent) {
            self.resumes_at = self.cap.ready_at(if self.is_held_to_share { 0.0 } else { BURST });
        }
    }

    pub fn is_capped(&self, now: Time) -> bool {
        now < self.resumes_at
    }

    /// Whether it has been held back since `time`, and lately. One at its cap is let through
    /// again and again.
    pub fn was_capped(&self, now: Time, time: Time) -> bool {
        self.resumes_at > time.max(now.plus(-2.0 * SAVINGS))
    }

    /// Whether its cap, and not the servers, sets its pace.
    pub fn is_bound_by_cap(&self, now: Time) -> bool {
        !self.is_held_to_share && self.was_capped(now, Time::default())
    }

    /// From when it has had less than its guarantee.
    pub fn owed_from(&self) -> Time {
        self.guarantee.ready_at(0.0)
    }

    /// `seconds` is negative for a refund.
    pub fn spend(&mut self, now: Time, charge: &Charge, seconds: f64) {
        if self.spec.cap.is_some() && !charge.is_exempt {
            self.cap.backlog = charge.waited.min(LATE_SAVINGS);
            self.cap.spend(now, seconds, charge.is_step.then_some(STEP_DEBT));
            self.review_cap(now);
        }
        if self.spec.guarantee > 0.0 {
            // What was lent to it is not held against its guarantee for long.
            self.guarantee.spend(now, seconds, (!charge.is_owed).then_some(SAVINGS));
        }
    }
}
