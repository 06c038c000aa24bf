//! The server for one request, or why it waits. It changes nothing.

use crate::{
    PermitId, Policy, Pools, Request, ServerId, Time, Wait, Way,
    fleet::{Fleet, Lane, Model, Ranked, Room},
    queue::{Queue, Tier},
    tuning::{CANDIDATES, DEADLINE_MARGIN, NEGLECT, OVERDUE, RECHECK_EVERY},
};

pub struct Placement<'a> {
    pub now: Time,
    pub fleet: &'a Fleet,
    pub queue: &'a Queue,
    pub request: &'a Request,
    pub arrived: Time,
    /// Where it has been, and where it still is.
    pub tried: &'a [ServerId],
    pub attempts: &'a [(PermitId, ServerId)],
    /// All, unless its tenant is at its cap.
    pub usable: Pools,
    pub rivalry: Rivalry,
    /// Its cap sets the tenant's pace, so what helps it is the least GPU time for each request.
    pub is_thrifty: bool,
    pub may_decline: bool,
}

/// How its tenant stands to others that wait.
#[derive(Clone, Copy, PartialEq)]
pub enum Rivalry {
    None,
    /// It has had the least, and waits with this request alone.
    Light,
    /// A place that it declines would go to another tenant.
    Backlogged,
}

pub enum Choice {
    Send(ServerId, Way),
    /// It is not expected to meet its deadline on any lane.
    Late,
    /// With the time at which to ask again, if nothing else happens.
    Wait(Wait, Option<Time>),
}

#[derive(Clone, Copy)]
struct Offer {
    server: ServerId,
    /// Seconds to the reply.
    finish: f64,
    /// What is compared.
    cost: f64,
}

/// The best of some lanes.
#[derive(Clone, Copy, Default)]
struct Offers {
    open: Option<Offer>,
    full: Option<Offer>,
    /// Size per second of those that are full.
    full_rate: f64,
}

/// Which lanes a survey looks at.
#[derive(Clone, Copy, PartialEq)]
enum Among {
    Preferred,
    Others,
    /// Other pools' servers that have a GPU to spare.
    Starving,
    /// Also those that are shunned, or that the request has tried.
    All,
}

impl Placement<'_> {
    pub fn choose(&self) -> Choice {
        let class = self.queue.class;
        let kinds = [Among::Preferred, Among::Others, Among::All].into_iter();
        let mut surveys = kinds.map(|among| (among, self.survey(among)));
        let Some((among, offers)) = surveys.find(|(_, it)| it.open.or(it.full).is_some()) else {
            return Choice::Wait(Wait::NoServer, None);
        };
        if let Some(check) = self.check(among) {
            return check;
        }
        let way = if among == Among::Others { Way::Migration } else { Way::Best };
        if let Some(open) = offers.open {
            return self.weigh(open, offers, way, Wait::FasterServer);
        }
        if let Some(full) = offers.full.filter(|&full| self.may_use_reserve(full)) {
            return Choice::Send(full.server, way);
        }
        let has_others =
            self.model().is_served_in(class.affinity.allowed & !class.affinity.preferred);
        if among == Among::Preferred && has_others {
            let due = self.arrived + class.affinity.migrate_after;
            return match (due <= self.now).then(|| self.survey(Among::Starving).open).flatten() {
                Some(away) => self.weigh(away, offers, Way::Migration, Wait::PreferredPool),
                None => Choice::Wait(Wait::PreferredPool, (due > self.now).then_some(due)),
            };
        }
        let why = if class.starts_sequence { Wait::SequenceSlot } else { Wait::FullWindows };
        Choice::Wait(why, None)
    }

    /// Whether the request could go to this very server now, in time.
    pub fn suits(&self, server: ServerId) -> bool {
        self.fleet.ranked(self.request.model, server).is_some_and(|ranked| {
            self.is_among(ranked, Among::Preferred)
                && self.fleet.is_open(ranked)
                && self.offer(ranked, Among::Preferred).is_some_and(|(offer, has_place)| {
                    has_place && self.is_in_time(offer, DEADLINE_MARGIN)
                })
        })
    }

    fn may_use_reserve(&self, offer: Offer) -> bool {
        let (lane, server) = (&self.model().lanes[offer.server], &self.fleet.servers[offer.server]);
        self.rivalry == Rivalry::Light
            && self.goes_by_time()
            && self.queue.class.tier == Tier::Regular
            && self.fleet.room(offer.server) != Room::Shut
            && lane.is_budgeted(self.fleet.policy)
            && lane.has_reserve(self.now, server)
            && self.is_in_time(offer, DEADLINE_MARGIN)
    }

    fn model(&self) -> &Model {
        &self.fleet.models[self.request.model]
    }

    /// Whether speeds decide. Sequences are spread by their slots.
    fn goes_by_time(&self) -> bool {
        self.fleet.policy == Policy::EarliestFinish && !self.queue.class.starts_sequence
    }

    /// Takes the open lane, unless even the last in the queue would do better to wait for a full one.
    fn weigh(&self, open: Offer, offers: Offers, way: Way, otherwise: Wait) -> Choice {
        let send = Choice::Send(open.server, way);
        if !self.goes_by_time() {
            return send;
        }
        let is_idle = self.fleet.room(open.server) == Room::IdleGpu;
        if self.queue.class.tier == Tier::Late {
            let is_worth_it = is_idle || self.is_in_time(open, 1.0);
            return if is_worth_it { send } else { Choice::Wait(Wait::Deadline, None) };
        }
        let better = offers.full.filter(|full| {
            full.cost < open.cost
                && self.may_decline
                && !self.is_thrifty
                && self.rivalry != Rivalry::Backlogged
        });
        let has_nothing_to_lose = is_idle && self.queue.all.requests == 1 && better.is_none();
        if self.queue.class.tier != Tier::Opportunistic
            && !has_nothing_to_lose
            && !self.is_in_time(better.unwrap_or(open), DEADLINE_MARGIN)
        {
            return Choice::Late;
        }
        let Some(better) = better else { return send };
        let behind =
            (self.queue.all.size - self.request.size) / offers.full_rate.max(f64::MIN_POSITIVE);
        // Other queues may keep taking the better lane, so it waits only as long as it hopes to save.
        let waited = self.now.since(self.arrived.max(self.queue.moved_at));
        match open.finish <= better.finish + behind + waited
            && self.is_in_time(open, DEADLINE_MARGIN)
        {
            true => send,
            false => Choice::Wait(otherwise, None),
        }
    }

    /// A lane that is owed a request, to show whether it has recovered or sped up.
    fn check(&self, among: Among) -> Option<Choice> {
        let (model, request) = (self.model(), self.request);
        let has_time =
            request.finish_by.is_none_or(|at| at.since(self.now) > DEADLINE_MARGIN * OVERDUE.0);
        let can_afford_it = request.repeatable && has_time;
        let may_recheck =
            self.goes_by_time() && model.dispatches - model.rechecked_on >= RECHECK_EVERY;
        model.unproven.iter().filter(|_| self.tried.is_empty()).find_map(|&server| {
            let (ranked, lane) = (self.fleet.ranked(request.model, server)?, &*model.lanes[server]);
            let is_free =
                lane.requests == 0 && self.fleet.is_open(ranked) && self.is_among(ranked, among);
            let (offer, _) = is_free
                .then(|| self.offer(ranked, Among::All))?
                .filter(|&(_, has_place)| has_place)?;
            if self.fleet.is_shunned(lane, server) || self.fleet.is_doubted(lane, server) {
                let standings = [&lane.standing, &self.fleet.servers[server].standing];
                let is_due =
                    standings.iter().all(|it| it.is_due_for_probation(self.now, can_afford_it));
                let is_due = is_due && !lane.standing.awaits_control(request);
                return is_due.then_some(Choice::Send(server, Way::Probation));
            }
            let is_neglected = may_recheck && self.now.since(lane.used_at) > NEGLECT;
            (is_neglected && self.is_in_time(offer, DEADLINE_MARGIN))
                .then_some(Choice::Send(server, Way::Recheck))
        })
    }

    /// Goes down the ranking, and forecasts for a bounded number of lanes.
    fn survey(&self, among: Among) -> Offers {
        let (model, mut offers) = (self.model(), Offers::default());
        // The policies that stand for other proxies must see all that those would.
        let most = if self.goes_by_time() { CANDIDATES } else { usize::MAX };
        let (mut idle, mut busy, mut full) = (most, most, most);
        // The ranking need not be searched for a kind of which there are only a few.
        let kinds = [&mut busy, &mut idle].into_iter().zip(&self.fleet.with_room);
        for (wanted, servers) in kinds.filter(|it| it.1.len() <= most && !model.has_unbudgeted) {
            let lanes = servers.iter().filter_map(|&it| self.fleet.ranked(self.request.model, it));
            lanes.filter(|it| it.admits).for_each(|it| _ = self.consider(it, among, &mut offers));
            *wanted = 0;
        }
        let has_many_idle = idle > 0;
        for ranked in &model.ranked {
            let wanted = match self.fleet.room(ranked.server) {
                _ if !self.fleet.is_open(ranked) => &mut full,
                Room::IdleGpu => &mut idle,
                _ => &mut busy,
            };
            if *wanted > 0 {
                *wanted -= usize::from(self.consider(ranked, among, &mut offers));
                if idle == 0 && (has_many_idle || busy == 0 && full == 0) {
                    break;
                }
            }
        }
        // Among many busy servers of one speed, the first few would get all the work.
        let (count, are_many) = (model.ranked.len(), self.fleet.with_room[0].len() > most);
        for step in (0..CANDIDATES).filter(|_| are_many && !has_many_idle && count > 0) {
            let ranked = &model.ranked[(model.dispatches + step * count / CANDIDATES) % count];
            if self.fleet.is_open(ranked) {
                self.consider(ranked, among, &mut offers);
            }
        }
        offers
    }

    /// Returns whether the lane counts as one of its kind.
    fn consider(&self, ranked: &Ranked, among: Among, offers: &mut Offers) -> bool {
        let offer = self.is_among(ranked, among).then(|| self.offer(ranked, among));
        let (Some((offer, has_place)), is_open) = (offer.flatten(), self.fleet.is_open(ranked))
        else {
            return false;
        };
        offers.full_rate += if is_open { 0.0 } else { ranked.rate.into() };
        let best = if is_open && has_place { &mut offers.open } else { &mut offers.full };
        if best.is_none_or(|best| offer.cost < best.cost) {
            *best = Some(offer);
        }
        has_place || !is_open
    }

    fn is_among(&self, lane: &Ranked, among: Among) -> bool {
        let class = &self.queue.class;
        class.reaches(lane)
            && self.usable.contains(lane.pool)
            && (among == Among::All
                || class.affinity.preferred.contains(lane.pool) == (among == Among::Preferred))
    }

    /// Also says whether the lane has a place for this kind of request, given that it is open.
    fn offer(&self, ranked: &Ranked, among: Among) -> Option<(Offer, bool)> {
        let (id, class) = (ranked.server, &self.queue.class);
        let (lane, server) = (&*self.model().lanes[id], &self.fleet.servers[id]);
        let is_retry = !self.tried.is_empty();
        let is_avoided = self.fleet.is_shunned(lane, id)
            || lane.standing.awaits_control(self.request)
            || is_retry && (self.tried.contains(&id) || self.fleet.is_doubted(lane, id));
        if is_avoided && (among != Among::All || self.attempts.iter().any(|&(_, on)| on == id)) {
            return None;
        }
        let has_gpu_beside = |own: u32| server.requests - own < server.gpus();
        let has_place = (!class.starts_sequence || lane.has_sequence_slot())
            && (class.tier != Tier::Opportunistic || has_gpu_beside(server.opportunists))
            && (among != Among::Starving || has_gpu_beside(server.guests));
        let finish = lane.finish(self.now, self.request.size, server);
        let cost = self.cost(lane, finish + lane.cost_to_others(self.request.size, server));
        Some((Offer { server: id, finish, cost: cost + self.tiebreak(lane) }, has_place))
    }

    fn cost(&self, lane: &Lane, seconds: f64) -> f64 {
        match self.fleet.policy {
            _ if self.queue.class.starts_sequence => {
                f64::from(lane.sequences + 1)
                    / f64::from(lane.spec.sequences.map_or(1, |it| it.slots.max(1)))
            }
            Policy::RoundRobin => 0.0,
            Policy::LeastRequest => lane.requests.into(),
            Policy::EarliestFinish if self.is_thrifty => lane.estimate(self.request.size),
            // The last term spreads requests while nothing has been measured.
            Policy::EarliestFinish => seconds + 1e-9 * f64::from(lane.requests),
        }
    }

    /// The lane that has been passed over longest wins, which is all there is to round-robin.
    fn tiebreak(&self, lane: &Lane) -> f64 {
        let passed_over = self.model().dispatches - lane.used_on;
        if self.goes_by_time() { 0.0 } else { 1e-6 / (2 + passed_over) as f64 }
    }

    fn is_in_time(&self, offer: Offer, margin: f64) -> bool {
        self.request.finish_by.is_none_or(|deadline| {
            let uncertainty = self.model().lanes[offer.server].observer.uncertainty();
            margin * (offer.finish + uncertainty) <= deadline.since(self.now)
        })
    }
}
