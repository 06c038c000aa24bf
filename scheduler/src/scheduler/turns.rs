//! Whose request goes next.

use super::{Scheduler, State, Timer, Tracked, dispatch::Way};
use crate::{
    ModelId, Policy, Pools, Request, RequestId, ServerId, TenantId, Time, Wait,
    model::Model,
    placement::{Choice, Placement},
    queue::{LONG_LINE, Line, Queue, Tier},
    shortlist::Declined,
};

/// How many regular tenants are tried, when those before them have reasons of their own to wait.
const TURNS: usize = 3;

/// What came of offering a tenant its turn.
#[derive(PartialEq)]
enum Turn {
    /// The queue has changed.
    Taken,
    /// The next tenant may fare better.
    Passed,
    Blocked,
}

impl Scheduler {
    /// Dispatches all that can be dispatched of one model.
    pub(super) fn pump(&mut self, now: Time, id: ModelId) {
        let is_declined = |model: &Model| model.declined.still_holds(model);
        let has_news = self.models.get(id).is_some_and(|model| !is_declined(model));
        while let Some(model) = self.models.get_mut(id).filter(|model| !model.open.is_empty()) {
            // A lane has opened and been filled, which changes nothing for the others.
            if has_news && is_declined(model) {
                break;
            }
            model.yielders.clear();
            for queue in &mut model.queues {
                queue.refresh(now, &self.tenants, model.pools & queue.class.affinity.allowed);
            }
            if model.queues.len() > 1 {
                model.queues.sort_by_key(|queue| queue.urgency(now));
            }
            if !(0..model.queues.len()).any(|queue| self.advance_queue(now, id, queue)) {
                self.models[id].declined = Declined::all_open(&self.models[id]);
                break;
            }
        }
        let queues = self.models.get(id).filter(|it| !it.open.is_empty()).map(|it| &it.queues);
        if let Some(at) = queues.into_iter().flatten().filter_map(Queue::unparks_at).min() {
            self.wake_at(now, id, Some(at));
        }
    }

    pub(super) fn is_behind_many(&self, id: RequestId) -> bool {
        self.line_of(id).is_some_and(|(_, line)| line.on_time() > LONG_LINE)
    }

    fn line_of(&self, id: RequestId) -> Option<(&Queue, &Line)> {
        let Tracked { request, state: State::Queued(class), .. } = self.requests.get(id)? else {
            return None;
        };
        let queue = self.models[request.model].queues.iter().find(|queue| queue.class == *class)?;
        Some((queue, queue.line(request.tenant)?))
    }

    /// Returns whether the queue has changed.
    fn advance_queue(&mut self, now: Time, id: ModelId, index: usize) -> bool {
        let (model, exempt) = (&self.models[id], self.settings.exempt);
        let queue = &model.queues[index];
        if queue.len() == 0 {
            return false;
        }
        let owed = queue.first_owed(now);
        let has_exempt_pool = model.is_served_in(exempt & queue.class.affinity.allowed);
        let mut capped = has_exempt_pool.then(|| queue.turns(Tier::Capped).next()).flatten();
        if owed.is_some_and(|tenant| {
            self.offer(now, id, index, tenant, Tier::Owed, false) == Turn::Taken
        }) {
            return true;
        }
        for turn in 0..TURNS {
            let next = self.models[id].queues[index].turns(Tier::Regular).nth(turn);
            if let Some((_, tenant)) =
                capped.take_if(|first| next.is_none_or(|next| first.0 < next.0))
                && self.offer(now, id, index, tenant, Tier::Capped, false) == Turn::Taken
            {
                return true;
            }
            let Some((_, tenant)) = next else { break };
            match self.offer(now, id, index, tenant, Tier::Regular, turn + 1 == TURNS) {
                Turn::Taken => return true,
                Turn::Blocked => return false,
                Turn::Passed => {}
            }
        }
        [Tier::Late, Tier::Opportunistic].into_iter().any(|tier| {
            let first = self.models[id].queues[index].turns(tier).next();
            first.is_some_and(|(_, tenant)| {
                self.offer(now, id, index, tenant, tier, true) == Turn::Taken
            })
        })
    }

    fn placement<'a>(
        &'a self,
        now: Time,
        id: ModelId,
        queue: &'a Queue,
        tenant: TenantId,
        line: &'a Line,
    ) -> Placement<'a> {
        Placement {
            now,
            policy: self.settings.policy,
            model_id: id,
            model: &self.models[id],
            queue,
            line,
            backlog: line.size(),
            tenant_id: tenant,
            tenant: &self.tenants[tenant],
            is_thrifty: self.tenants[tenant].is_bound_by_cap(now),
            usable: queue.class.affinity.allowed,
            tenants: &self.tenants,
            servers: &self.servers,
            requests: &self.requests,
        }
    }

    /// The `last` tenant to be asked answers for all that wait behind it.
    fn offer(
        &mut self,
        now: Time,
        id: ModelId,
        index: usize,
        tenant: TenantId,
        tier: Tier,
        last: bool,
    ) -> Turn {
        let queue = &mut self.models[id].queues[index];
        if let Some(until) = self.tenants[tenant].parked_until(now).filter(|_| tier != Tier::Capped)
        {
            self.tenants[tenant].capped_at = Some(now);
            queue.park(now, tenant, &self.tenants[tenant], until);
            return Turn::Taken;
        }
        let queue = &self.models[id].queues[index];
        let Some(line) = queue.line(tenant) else { return Turn::Passed };
        let mut placement = self.placement(now, id, queue, tenant, line);
        placement.usable =
            placement.usable & if tier == Tier::Capped { self.settings.exempt } else { Pools::ALL };
        if last {
            placement.backlog = placement.backlog.max(queue.size());
        }
        match placement.choose() {
            Choice::Send { entry, lane, migrated, sample } => {
                let model = &mut self.models[id];
                let server = model.lanes[lane].server;
                if sample && model.lanes[lane].ejected {
                    model.lanes[lane].state.standing.start_probation(now);
                } else if sample {
                    model.sampled_on = model.dispatches;
                }
                self.dispatch(
                    now,
                    entry.id,
                    server,
                    if migrated { Way::Migration } else { Way::Plain },
                );
                if tier == Tier::Regular && !sample && !migrated {
                    while let Some(next) = self.filler(now, id, index, tenant, server) {
                        self.dispatch(now, next, server, Way::Plain);
                    }
                }
                Turn::Taken
            }
            Choice::Planned { entry, lane } => {
                self.dispatch(now, entry.id, self.models[id].lanes[lane].server, Way::Planned);
                Turn::Taken
            }
            Choice::Late(entry) => {
                self.models[id].queues[index].mark_late(tenant, &self.tenants[tenant], entry.rank);
                self.requests[entry.id].waited_for = Some(Wait::Deadline);
                Turn::Taken
            }
            Choice::Wait { why, until } => {
                let first = line.next().map(|entry| entry.id);
                let is_retry = first.is_some_and(|first| !self.requests[first].tried.is_empty());
                if let Some(first) =
                    first.filter(|_| why != Wait::FullWindows && tier != Tier::Capped)
                {
                    self.requests[first].waited_for = Some(why);
                }
                match why {
                    Wait::PreferredPool => _ = self.spilling.insert(id),
                    Wait::Share | Wait::SpareCapacity => {
                        self.yielding.insert(id);
                        self.models[id].yielders.push(tenant);
                    }
                    _ => {}
                }
                self.wake_at(now, id, until);
                match why {
                    Wait::FullWindows | Wait::NoServer | Wait::SequenceSlot if !is_retry => {
                        Turn::Blocked
                    }
                    _ => Turn::Passed,
                }
            }
        }
    }

    /// The tenant's next request, if it fits the batch that is forming and a rival's would not.
    /// Otherwise small requests would run in the gaps between large ones, at several times the cost.
    fn filler(
        &self,
        now: Time,
        id: ModelId,
        index: usize,
        tenant: TenantId,
        server: ServerId,
    ) -> Option<RequestId> {
        let model =
            self.models.get(id).filter(|_| self.settings.policy == Policy::EarliestFinish)?;
        let room =
            Some(model.lanes[model.position(server)?].room_in_batch()).filter(|&room| room > 0)?;
        let queue = model.queues.get(index).filter(|queue| !queue.class.starts_sequence)?;
        let (_, rival) = queue.turns(Tier::Regular).find(|&(_, other)| other != tenant)?;
        let next = |tenant| queue.line(tenant)?.next();
        let (own, rivals) = (next(tenant)?.id, next(rival)?.id);
        let fits = |id: RequestId| self.requests[id].request.rows <= room;
        let may_go =
            self.requests[own].tried.is_empty() && self.tenants[tenant].capped_until(now).is_none();
        (may_go && fits(own) && !fits(rivals)).then_some(own)
    }

    /// Work has ended on `server`, so only there can a tenant's reason to yield have gone.
    pub(super) fn resume_yielders(&mut self, now: Time, server: ServerId) {
        let (Some(host), mut resumed) = (self.servers.get(server), Vec::new()) else { return };
        self.yielding.retain(|&id| {
            let Some(model) = self.models.get(id).filter(|model| !model.yielders.is_empty()) else {
                return false;
            };
            let lane = model
                .position(server)
                .map(|position| &model.lanes[position])
                .filter(|lane| lane.open);
            let may_go_on = |lane, tenant| {
                !self.tenants.contains_key(tenant)
                    || !host.is_left_to_others(now, (id, model), lane, tenant, &self.tenants)
            };
            if lane.is_some_and(|lane| model.yielders.iter().any(|&tenant| may_go_on(lane, tenant)))
            {
                resumed.push(id);
            }
            true
        });
        resumed.into_iter().for_each(|model| self.pump(now, model));
    }

    fn wake_at(&mut self, now: Time, id: ModelId, at: Option<Time>) {
        let model = &mut self.models[id];
        if let Some(at) = at.filter(|&at| model.wakes_at.is_none_or(|set| set <= now || at < set)) {
            model.wakes_at = Some(at);
            self.timers.insert((at, Timer::Wake(id)));
        }
    }

    /// A new request whose turn it is need not wait for other tenants' work to leave a window.
    pub(super) fn try_overdraft(&mut self, now: Time, id: RequestId) {
        let Some((queue, line)) = self.line_of(id).filter(|(it, _)| !it.class.starts_sequence)
        else {
            return;
        };
        let Request { model, tenant: tenant_id, .. } = self.requests[id].request;
        let (class, model_state, tenant) =
            (queue.class, &self.models[model], &self.tenants[tenant_id]);
        if line.len() > 1 || tenant.capped_until(now).is_some() || tenant.spec.opportunistic {
            return;
        }
        // Its replies come in a bunch, and a flood has refilled the window before it can ask again.
        let (pool, servers) = (
            (model_state.pools & class.affinity.allowed).0.trailing_zeros() as u8,
            model_state.lanes.len(),
        );
        let turns = || queue.turns(Tier::Regular).map(|(_, id)| id);
        let is_next = turns().next() == Some(tenant_id);
        let rival = turns().find(|&id| id != tenant_id);
        let is_far_behind =
            rival.is_some_and(|rival| self.tenants[rival].yields_to(tenant, now, pool, servers));
        if !is_far_behind && (!is_next || tenant.has_overdraft) {
            return;
        }
        let lane =
            self.placement(now, model, queue, tenant_id, line).choose_overdraft(is_far_behind);
        if let Some(server) = lane.map(|lane| self.models[model].lanes[lane].server) {
            self.dispatch(now, id, server, Way::Overdraft);
        }
    }
}
