//! Moves requests into the queues and on to the lanes, and keeps the timers of those that wait.

use super::{Permit, Scheduler, State, Timer, Tracked};
use crate::{
    Dispatch, Event, Health, ModelId, Refusal, Request, RequestId, ServerId, Time, Wait,
    lane::Batch,
    queue::{Class, Entry},
    tenant::Charge,
};

/// A request is failed early only if it has less than this share of the fastest time left.
const HOPE: f64 = 0.8;

/// What is special about a dispatch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Plain,
    Planned,
    Migration,
    Trial,
    Overdraft,
}

/// Seconds, before any speed is known. Without it a capped tenant would fill every window for free.
const FIRST_ESTIMATE: f64 = 0.05;

/// The last moment at which an error still reaches the client before its own timer fires.
fn last_notice(tracked: &Tracked) -> Option<Time> {
    let lead = |at: Time| (0.05 * at.since(tracked.arrived)).clamp(0.02, 5.0);
    tracked.request.finish_by.map(|at| at.plus(-lead(at)))
}

impl Scheduler {
    pub(super) fn enqueue(&mut self, now: Time, id: RequestId) {
        let tracked = &mut self.requests[id];
        let request = &tracked.request;
        let model = self
            .models
            .get_mut(request.model)
            .filter(|model| model.is_served_in(request.affinity.allowed));
        let Some(model) = model else { return self.strand(now, id) };
        let class = Class {
            affinity: request.affinity,
            batch_limit: model.smallest_limit_for(request.rows),
            starts_sequence: request.step.as_ref().is_some_and(|step| step.start),
        };
        let (size, pools) = (request.size, model.pools & request.affinity.allowed);
        let entry = Entry {
            id,
            rank: tracked.rank,
            size,
            since: tracked.arrived,
            cost: model.cost_of(size),
        };
        let (tenant, returns) = (&self.tenants[request.tenant], !tracked.tried.is_empty());
        model.queue_to_join(class).push(request.tenant, tenant, pools, entry, returns);
        tracked.state = State::Queued(class);
    }

    /// Puts a request back at the front of its line.
    pub(super) fn requeue(&mut self, now: Time, id: RequestId) {
        self.enqueue(now, id);
        self.note_waiting(id, Wait::Retry);
    }

    pub(super) fn leave_queue(&mut self, id: RequestId, next: State) {
        let tracked = &mut self.requests[id];
        if let State::Queued(class) = std::mem::replace(&mut tracked.state, next)
            && let Some(model) = self.models.get_mut(tracked.request.model)
        {
            let tenant = tracked.request.tenant;
            model.queue_mut(class).withdraw(tenant, &self.tenants[tenant], tracked.rank);
        }
        if let Some(at) = tracked.expires.take() {
            self.timers.remove(&(at, Timer::Expire(id)));
        }
    }

    /// If the request is still waiting, records why and starts the timer of its deadline.
    pub(super) fn note_waiting(&mut self, id: RequestId, why: Wait) {
        let Some(tracked) =
            self.requests.get(id).filter(|t| matches!(t.state, State::Queued(_) | State::Held))
        else {
            return;
        };
        let notice = last_notice(tracked).filter(|_| !tracked.is_nearly_due);
        let expires = self.expiry(tracked).map(|(at, _)| at.min(notice.unwrap_or(at)));
        let tracked = &mut self.requests[id];
        if why != Wait::FullWindows || tracked.waited_for.is_none() {
            tracked.waited_for = Some(why);
        }
        if let (None, Some(at)) = (tracked.expires, expires) {
            tracked.expires = Some(at);
            self.timers.insert((at, Timer::Expire(id)));
        }
    }

    fn expiry(&self, tracked: &Tracked) -> Option<(Time, Refusal)> {
        let request = &tracked.request;
        if !tracked.attempts.is_empty() {
            return None;
        }
        let fastest =
            self.models.get(request.model).map_or(0.0, |model| model.fastest.seconds(request.size));
        let why = if fastest > 0.0 { Refusal::Hopeless } else { Refusal::Deadline };
        let finish = request.finish_by.map(|at| (at.plus(-HOPE * fastest), why));
        let start = request.start_by.map(|at| (at, Refusal::QueueTimeout));
        start.into_iter().chain(finish).min_by_key(|&(at, _)| at)
    }

    pub(super) fn fire_timers(&mut self, now: Time) {
        while let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, timer));
            let model = match timer {
                Timer::Expire(id) => {
                    let tracked = &mut self.requests[id];
                    tracked.expires = None;
                    tracked.is_nearly_due = last_notice(tracked).is_some_and(|at| at <= now);
                    let model = tracked.request.model;
                    let is_held_back = tracked.is_nearly_due
                        && matches!(
                            self.reason_for_wait(now, id),
                            Some(Wait::Cap | Wait::SpareCapacity)
                        );
                    // The estimate may have improved since the timer was set.
                    match self.expiry(&self.requests[id]) {
                        Some((at, why)) if at <= now => self.refuse(now, id, why),
                        Some(_) if is_held_back => self.refuse(now, id, Refusal::Deadline),
                        _ => self.note_waiting(id, Wait::FullWindows),
                    }
                    model
                }
                Timer::Open(model, server) => {
                    self.refresh_lane(now, model, server);
                    model
                }
                Timer::Wake(model) => model,
            };
            self.pump(now, model);
        }
    }

    /// Sends a request to a server that has a lane for it, unless its time has run out.
    pub(super) fn dispatch(&mut self, now: Time, id: RequestId, server: ServerId, way: Way) {
        let tracked = &self.requests[id];
        if tracked.request.finish_by.is_some_and(|at| at <= now) {
            return self.refuse(now, id, Refusal::Deadline);
        }
        if tracked.attempts.is_empty()
            && tracked.arrived < now
            && tracked.request.start_by.is_some_and(|at| at < now)
        {
            return self.refuse(now, id, Refusal::QueueTimeout);
        }
        let (request, state, rank) = (&tracked.request, tracked.state, tracked.rank);
        let waited = now.since(tracked.arrived);
        let Request { model: model_id, tenant, rows, size, .. } = *request;
        let found = self.models.get(model_id).and_then(|model| model.position(server));
        let Some(position) = found else { return self.refuse(now, id, Refusal::NoModel) };
        let waited_for = self.reason_for_wait(now, id);
        let (migrated, on_trial) = (way == Way::Migration, way == Way::Trial);

        let (model, host) = (&mut self.models[model_id], &mut self.servers[server]);
        let lane = &model.lanes[position];
        let (seconds, speed) = match host.overlap.split(lane.estimate(size), None) {
            // A guess says nothing about sizes, so it counts toward the cap and not toward shares.
            0.0 if self.tenants[tenant].spec.cap.is_some() => (FIRST_ESTIMATE, 0.0),
            seconds => (seconds, model.relative_speed(lane, size)),
        };
        let charge = Charge {
            seconds,
            speed,
            pool: lane.pool,
            is_exempt: self.settings.exempt.contains(lane.pool),
            is_step: request.step.as_ref().is_some_and(|step| !step.start),
            is_owed: self.tenants[tenant].owed_from() <= now,
        };
        if model.is_small() {
            model.traffic.flow.add(now, size);
        }
        let lane = &mut model.lanes[position];
        if host.requests > lane.requests {
            host.mixed_at = Some(now);
        }
        if host.requests == 0 {
            host.overlap.wake(now);
        }
        let crowding = host.note_crowding(now);
        host.busy_instances += u32::from(lane.has_idle_instance());
        let load = lane.start(now, Batch::of(rows, size, waited), host.work_beside(lane));
        if way == Way::Planned || self.tenants[tenant].is_bound_by_cap(now) {
            lane.widen(now);
        }
        lane.overdrawn |= way == Way::Overdraft;
        host.work += load.work;
        host.requests += 1;
        host.guests += u32::from(migrated);
        model.dispatches += 1;
        model.latest_size = size;
        self.refresh_lane(now, model_id, server);

        let permit = self.permits.insert(Permit {
            request: id,
            model: model_id,
            server,
            tenant,
            load,
            charge,
            crowding,
            is_opportunistic: self.tenants[tenant].spec.opportunistic,
            is_overdraft: way == Way::Overdraft,
            migrated,
            on_trial,
            stuck: false,
            answering: false,
            aborted: false,
        });
        self.open_account(now, permit);
        if let State::Queued(class) = state {
            let model = &mut self.models[model_id];
            let (pools, work) =
                (model.pools & class.affinity.allowed, charge.seconds * charge.speed);
            let queue = model.queue_mut(class);
            queue.dispatched(tenant, &self.tenants[tenant], pools, rank, work, charge.is_owed);
            if queue.len() > 0 && queue.line(tenant).is_none_or(|line| line.len() == 0) {
                model.note_sharing(now);
            }
            self.requests[id].state = State::Running;
        }
        self.leave_queue(id, State::Running);
        let tracked = &mut self.requests[id];
        let rescue = !tracked.attempts.is_empty();
        tracked.attempts.push((permit, server));
        self.events.push_back(Event::Dispatch(Dispatch {
            request: id,
            permit,
            server,
            waited_for,
            migrated,
            rescue,
            on_trial,
        }));
        self.pin_sequence(id, server);
    }

    /// Recomputes whether a lane is open. Call it after anything about the lane has changed.
    pub(super) fn refresh_lane(&mut self, now: Time, id: ModelId, server: ServerId) {
        let Some(model) = self.models.get_mut(id) else { return };
        let Some(position) = model.position(server) else { return };
        let (lane, host) = (&mut model.lanes[position], &self.servers[server]);
        if lane.state.retired
            && !lane.state.is_kept
            && lane.requests == 0
            && lane.state.sequences == 0
        {
            return model.remove_lane(server);
        }
        lane.available = host.health == Health::Up && !host.hosts_trial && !lane.state.retired;
        lane.ejected = lane.state.standing.is_ejected();
        let admits_at = lane.admits_at(self.settings.policy);
        let was_open = std::mem::replace(&mut lane.open, admits_at.is_some_and(|at| at <= now));
        match (was_open, lane.open) {
            (false, true) => model.open.push(server),
            (true, false) => model.open.retain(|&open| open != server),
            _ => {}
        }
        if let Some(at) = admits_at
            .filter(|&at| at > now && lane.state.opens_at.is_none_or(|set| set <= now || at < set))
        {
            lane.state.opens_at = Some(at);
            self.timers.insert((at, Timer::Open(id, server)));
        }
    }
}
