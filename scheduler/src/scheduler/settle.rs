//! The one route from a queue to a server: whose turn it is, and where that request goes.

use std::cell::Cell;

use smallvec::SmallVec;

use super::Scheduler;
use crate::{
    Pools, QueueId, RequestId, ServerId, Time, Wait, Way,
    fairness::{Turn, Wanted, mask_of},
    fleet::{Room, Run},
    placement::{Choice, Placement, Rivalry},
    queue::Tier,
    tuning::{CANDIDATES, MOST_CHOOSY, RUN_DELAY},
};

type Hopes = SmallVec<[Hope; 8]>;

/// A queue that may find a server.
#[derive(Clone, Copy)]
struct Hope {
    queue: QueueId,
    tier: Tier,
    /// Otherwise only the freed server can have changed anything for it.
    is_awake: bool,
    /// Also for tenants at their caps.
    is_exempt: bool,
}

impl Scheduler {
    pub(super) fn settle_all(&mut self, now: Time) {
        self.backlog.iter().for_each(|&queue| self.queues[queue].is_asleep = false);
        self.settle(now, None);
    }

    /// Sends all that can be sent, now that queues have been woken or a server `freed`.
    pub(super) fn settle(&mut self, now: Time, freed: Option<ServerId>) {
        loop {
            self.advance_sequences(now);
            let mut hopes = self.hopes(now, freed);
            let mut is_moved = false;
            while !is_moved && let Some(turn) = self.next_turn(now, &hopes, freed) {
                is_moved = self.offer(now, turn, &mut hopes, freed);
            }
            if !is_moved && !self.sequences.has_news() {
                return hopes.iter().for_each(|hope| self.queues[hope.queue].is_asleep = true);
            }
        }
    }

    fn hopes(&mut self, now: Time, freed: Option<ServerId>) -> Hopes {
        let room = freed.map_or(Room::Shut, |server| self.fleet.room(server));
        let mut hopes = SmallVec::new();
        for &id in &self.backlog {
            let (class, is_awake) = (&self.queues[id].class, !self.queues[id].is_asleep);
            let model = &self.fleet.models[class.model];
            let may_fit = room >= Room::Some || room == Room::Full && model.has_unbudgeted;
            if is_awake || may_fit && freed.is_some_and(|server| model.lanes.contains_key(server)) {
                let is_exempt = model.is_served_in(class.affinity.allowed & self.settings.exempt);
                hopes.push(Hope { queue: id, tier: class.tier, is_awake, is_exempt });
                self.fleet.review(now, class.model);
            }
        }
        hopes
    }

    fn may_go(&self, hope: &Hope, is_capped: bool, freed: Option<ServerId>) -> bool {
        let class = &self.queues[hope.queue].class;
        let lane = || self.fleet.ranked(class.model, freed?);
        let fits = || lane().is_some_and(|lane| class.reaches(lane) && self.fleet.is_open(lane));
        (!is_capped || hope.is_exempt) && (hope.is_awake || fits())
    }

    fn next_turn(&mut self, now: Time, hopes: &[Hope], freed: Option<ServerId>) -> Option<Turn> {
        let uncapped_at = Cell::new(Time::NEVER);
        let tiers = [Tier::Retry, Tier::Regular, Tier::Late, Tier::Opportunistic];
        let turn = tiers.into_iter().find_map(|tier| {
            let own = || hopes.iter().filter(|hope| hope.tier == tier);
            let add = |mask, hope: &Hope| mask | mask_of(hope.queue);
            let masks = [own().fold(0, add), own().filter(|hope| hope.is_exempt).fold(0, add)];
            let accepts = |queue, is_capped| {
                own().any(|hope| hope.queue == queue && self.may_go(hope, is_capped, freed))
            };
            let wanted = Wanted { masks, accepts: &accepts, uncapped_at: &uncapped_at };
            let turn = (masks[0] != 0).then(|| self.tree.turn(now, &wanted))??;
            Some(self.older_job(turn, &accepts).unwrap_or(turn))
        });
        self.wake_at(Some(uncapped_at.get()).filter(|&at| at != Time::NEVER));
        turn
    }

    /// The tenant's turn goes to an older job's request, if that is running out of time.
    fn older_job(&self, turn: Turn, accepts: &dyn Fn(QueueId, bool) -> bool) -> Option<Turn> {
        let own = &self.requests[turn.request].request;
        let is_on_cpu = |queue| self.fleet.models[self.queues[queue].class.model].is_on_cpu;
        let urgent = self.tenants[own.tenant].urgent.iter().take(CANDIDATES);
        urgent.take_while(|it| it.0 < self.seniority(own.job)).find_map(|&(.., request)| {
            let queue = self.requests[request].queue().filter(|&it| accepts(it, turn.is_capped))?;
            let is_alike = is_on_cpu(queue) == is_on_cpu(turn.queue);
            is_alike.then_some(Turn { request, queue, is_favoured: true, ..turn })
        })
    }

    /// Returns whether a request has left its queue. If not, the queue has lost hope.
    fn offer(&mut self, now: Time, turn: Turn, hopes: &mut Hopes, freed: Option<ServerId>) -> bool {
        self.choosy.retain(|&mut queue| queue != turn.queue);
        match self.placement(now, turn).choose() {
            Choice::Send(server, way) => {
                self.queues[turn.queue].is_asleep &= freed == Some(server);
                let instead =
                    || self.filler(now, turn, server).or_else(|| self.run_on(now, turn, server));
                let (request, way) =
                    (way == Way::Best).then(instead).flatten().unwrap_or((turn.request, way));
                self.dispatch(now, request, server, way);
            }
            Choice::Late => {
                self.change_queue(now, turn.request, Tier::Late);
                self.note_waiting(turn.request, Wait::Deadline);
            }
            Choice::Wait(why, until) => {
                self.wake_at(until);
                if turn.is_capped {
                    hopes.iter_mut().for_each(|hope| hope.is_exempt &= hope.queue != turn.queue);
                    return false;
                }
                hopes.retain(|hope| hope.queue != turn.queue);
                self.queues[turn.queue].is_asleep = true;
                self.choosy.extend((why == Wait::FasterServer).then_some(turn.queue));
                if why != Wait::FullWindows {
                    self.requests[turn.request].waited_for = Some(why);
                }
                return false;
            }
        }
        true
    }

    fn placement(&self, now: Time, turn: Turn) -> Placement<'_> {
        let tracked = &self.requests[turn.request];
        let tenant = &self.tenants[tracked.request.tenant];
        let mut limits = self.tree.limits_above(tenant.node);
        Placement {
            now,
            fleet: &self.fleet,
            queue: &self.queues[turn.queue],
            request: &tracked.request,
            arrived: tracked.arrived,
            tried: &tracked.tried,
            attempts: &tracked.attempts,
            usable: if turn.is_capped { self.settings.exempt } else { Pools::ALL },
            rivalry: match tenant.waiting {
                own if own == self.tree.load(self.tree.root).0 => Rivalry::None,
                1 if self.tree.is_behind_others(tenant.node) => Rivalry::None,
                1 => Rivalry::Light,
                _ => Rivalry::Backlogged,
            },
            may_decline: self.choosy.len() < MOST_CHOOSY,
            is_thrifty: limits.any(|limits| limits.is_bound_by_cap(now)),
        }
    }

    /// The next of the line that began a batch, if that fits it and the request in turn does not.
    /// Otherwise small requests would run in the gaps between large ones, at several times the cost.
    fn filler(&self, now: Time, turn: Turn, id: ServerId) -> Option<(RequestId, Way)> {
        let (run, own) = (self.fleet.servers[id].run, &self.requests[turn.request].request);
        let room = self.fleet.lane(own.model, id)?.room_in_batch();
        let is_too_large = run.queue == turn.queue && own.rows > room;
        let request = is_too_large.then(|| self.tree.next_in(now, run.line))??;
        let fits = self.requests[request].request.rows <= room
            && self.placement(now, Turn { request, ..turn }).suits(id);
        fits.then_some((request, Way::Fill))
    }

    /// A request with which the server can go on with its present model, a little out of turn.
    fn run_on(&self, now: Time, turn: Turn, id: ServerId) -> Option<(RequestId, Way)> {
        let (server, class) = (&self.fleet.servers[id], &self.queues[turn.queue].class);
        let Run { queue: run, out_of_turn, .. } = server.run;
        let running = self.queues.get(run).filter(|queue| queue.all.requests > 0)?.class;
        let lane = self.fleet.lane(running.model, id).filter(|lane| lane.requests > 0)?;
        let delay =
            RUN_DELAY * now.since(self.requests[turn.request].arrived) * f64::from(server.gpus());
        let may_run = !turn.is_favoured
            && running.model != class.model
            && running.tier == class.tier
            && lane.is_budgeted(self.fleet.policy)
            && out_of_turn + lane.curve.seconds(lane.observer.request_size())
                <= lane.longest_run().min(delay);
        let accepts = |queue, _| queue == run;
        let wanted =
            Wanted { masks: [mask_of(run), 0], accepts: &accepts, uncapped_at: &Cell::default() };
        let next = may_run.then(|| self.tree.turn_by_share(now, &wanted))??;
        self.placement(now, next).suits(id).then_some((next.request, Way::Run))
    }

    pub(super) fn wake_at(&mut self, at: Option<Time>) {
        self.wakes_at = self.wakes_at.into_iter().chain(at).min();
    }
}
