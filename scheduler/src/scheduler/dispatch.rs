//! Moves requests from the queues to the lanes, and keeps the timers of those that wait.

use super::{Permit, Scheduler, State, Timer, Tracked};
use crate::{
    Dispatch, Event, Health, ModelId, Refusal, RequestId, ServerId, Time, Wait,
    placement::{Choice, Placement},
    queue::{Class, Entry},
};

/// A request is failed early only if it has less than this share of the fastest time left.
const HOPE: f64 = 0.8;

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
        let entry = Entry { id, rank: tracked.rank, size: request.size };
        model.queue_mut(class).push((tracked.arrived, tracked.rank.2), entry);
        tracked.state = State::Queued(class);
    }

    /// Puts a request back at its old place in line.
    pub(super) fn requeue(&mut self, now: Time, id: RequestId) {
        self.enqueue(now, id);
        self.note_waiting(id, Wait::Retry);
    }

    pub(super) fn leave_queue(&mut self, id: RequestId, next: State) {
        let tracked = &mut self.requests[id];
        if let State::Queued(class) = std::mem::replace(&mut tracked.state, next)
            && let Some(model) = self.models.get_mut(tracked.request.model)
        {
            model.queue_mut(class).remove(tracked.rank);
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
        let expires = self.expiry(tracked).map(|(at, _)| at);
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
                    self.requests[id].expires = None;
                    let model = self.requests[id].request.model;
                    // The estimate may have improved since the timer was set.
                    match self.expiry(&self.requests[id]) {
                        Some((at, why)) if at <= now => self.refuse(now, id, why),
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

    /// Dispatches all that can be dispatched of one model.
    pub(super) fn pump(&mut self, now: Time, id: ModelId) {
        while self.models.get(id).is_some_and(|model| !model.open.is_empty()) {
            let queues = &mut self.models[id].queues;
            if queues.len() > 1 {
                queues.sort_by_key(|queue| (queue.oldest().is_none(), queue.oldest()));
            }
            if !(0..queues.len()).any(|queue| self.advance_queue(now, id, queue)) {
                break;
            }
        }
    }

    /// Takes one request out of the line, if it can.
    fn advance_queue(&mut self, now: Time, id: ModelId, index: usize) -> bool {
        let queue = &mut self.models[id].queues[index];
        if queue.len() == 0 {
            return false;
        }
        queue.promote();
        let model = &self.models[id];
        let queue = &model.queues[index];
        let (policy, servers, requests) = (self.settings.policy, &self.servers, &self.requests);
        match (Placement { now, policy, model, queue, servers, requests }).choose() {
            Choice::Send { entry, lane, migrated, sample } => {
                let model = &mut self.models[id];
                let server = model.lanes[lane].server;
                if sample && model.lanes[lane].ejected {
                    model.lanes[lane].state.standing.start_trial(now);
                } else if sample {
                    model.sampled_on = model.turn;
                }
                self.dispatch(now, entry.id, server, migrated, false);
                true
            }
            Choice::Late(entry) => {
                self.models[id].queues[index].mark_late(entry.rank);
                self.requests[entry.id].waited_for = Some(Wait::Deadline);
                true
            }
            Choice::Wait { why, until } => {
                let first = queue.line().next();
                if let Some((_, entry)) = first.filter(|_| why != Wait::FullWindows) {
                    self.requests[entry.id].waited_for = Some(why);
                }
                if why == Wait::PreferredPool {
                    self.spilling.insert(id);
                }
                let model = &mut self.models[id];
                if let Some(at) =
                    until.filter(|&at| model.wakes_at.is_none_or(|set| set <= now || at < set))
                {
                    model.wakes_at = Some(at);
                    self.timers.insert((at, Timer::Wake(id)));
                }
                false
            }
        }
    }

    /// Sends a request to a server that has a lane for it, unless its time has run out.
    pub(super) fn dispatch(
        &mut self,
        now: Time,
        id: RequestId,
        server: ServerId,
        migrated: bool,
        on_trial: bool,
    ) {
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
        let (model, rows, size) =
            (tracked.request.model, tracked.request.rows, tracked.request.size);
        let Some(lane) = self.models.get_mut(model).and_then(|model| model.lane_mut(server)) else {
            return self.refuse(now, id, Refusal::NoModel);
        };
        let host = &mut self.servers[server];
        let load = lane.start(now, rows, size, host.work_beside(lane));
        host.work += load.work;
        host.requests += 1;
        host.guests += u32::from(migrated);
        self.models[model].turn += 1;
        self.refresh_lane(now, model, server);
        self.leave_queue(id, State::Running);

        let permit = Permit {
            request: id,
            model,
            server,
            load,
            migrated,
            on_trial,
            stuck: false,
            answering: false,
            aborted: false,
        };
        let permit = self.permits.insert(permit);
        let tracked = &mut self.requests[id];
        let rescue = !tracked.attempts.is_empty();
        tracked.attempts.push((permit, server));
        let waited_for = tracked.waited_for;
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
        if lane.state.retired && lane.requests == 0 && lane.state.sequences == 0 {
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
