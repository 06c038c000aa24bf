//! Which servers there are, and what they hold.

use std::time::Duration;

use super::Scheduler;
use crate::{
    Health, LaneSpec, ModelId, ServerId, ServerSpec, Settings, Statistics, Time,
    fleet::{Model, Server, Standing},
    queue::Class,
};

impl Scheduler {
    pub fn set_settings(&mut self, now: Time, settings: Settings) {
        (self.settings, self.fleet.policy) = (settings, settings.policy);
        for id in Vec::from_iter(self.fleet.servers.keys()) {
            self.fleet.refresh_server(now, id);
        }
        self.settle_all(now);
    }

    /// A new server is down until [`Scheduler::handle_health`] says otherwise.
    pub fn add_server(&mut self, spec: ServerSpec) -> ServerId {
        self.fleet.servers.insert(Server { spec, ..Server::default() })
    }

    pub fn set_server(&mut self, now: Time, id: ServerId, spec: ServerSpec) {
        if let Some(server) = self.fleet.servers.get_mut(id).filter(|server| server.spec != spec) {
            server.spec = spec;
            self.fleet.refresh_server(now, id);
            for &model in &self.fleet.servers[id].models {
                self.fleet.models[model].list_lanes();
            }
            self.follow_lanes(now);
        }
    }

    /// Work in flight may still finish.
    pub fn remove_server(&mut self, now: Time, id: ServerId) {
        let Some(server) = self.fleet.servers.get_mut(id) else { return };
        (server.retired, server.health) = (true, Health::Down);
        for model in server.models.clone() {
            self.fleet.retire_lane(now, model, id, false);
        }
        self.fleet.refresh_room(id);
        self.lose_sequences(now, |_, server| server == id);
        self.follow_lanes(now);
        self.fleet.forget_retired();
    }

    pub fn handle_health(&mut self, now: Time, id: ServerId, health: Health) {
        self.note_time(now);
        let server = self.fleet.servers.get_mut(id).filter(|server| server.health != health);
        let Some(server) = server else { return };
        match (std::mem::replace(&mut server.health, health), health) {
            // A restart is a new chance.
            (Health::Down, _) => {
                server.standing = Standing::default();
                let forgive = |&it| self.fleet.models[it].lanes[id].standing = Standing::default();
                server.models.iter().for_each(forgive);
            }
            (before, Health::Down) if before == Health::Up || server.requests > 0 => {
                self.note_death(now, id)
            }
            _ => {}
        }
        if matches!(health, Health::Down | Health::Silent) {
            self.lose_sequences(now, |_, server| server == id);
        }
        self.fleet.refresh_server(now, id);
        if health == Health::Silent {
            self.sweep(now);
        }
        self.run_trials(now);
        self.settle_all(now);
    }

    /// The least time that an empty call has taken of late. Lanes take it up with their next reply.
    pub fn handle_round_trip(&mut self, id: ServerId, round_trip: Duration, wait: Duration) {
        if let Some(server) = self.fleet.servers.get_mut(id) {
            (server.round_trip, server.wait) = (round_trip.as_secs_f64(), wait.as_secs_f64());
        }
    }

    pub fn handle_statistics(&mut self, now: Time, on: ServerId, id: ModelId, read: &Statistics) {
        if let Some(lane) = self.fleet.models.get_mut(id).and_then(|it| it.lanes.get_mut(on)) {
            lane.handle_statistics(now, read, &mut self.fleet.servers[on]);
            self.fleet.relearn(now, id, on);
            self.settle(now, Some(on));
        }
    }

    pub fn add_model(&mut self) -> ModelId {
        self.fleet.models.insert(Model::default())
    }

    pub fn remove_model(&mut self, now: Time, id: ModelId) {
        let Some(model) = self.fleet.models.get_mut(id) else { return };
        model.retired = true;
        let servers: Vec<_> = model.lanes.keys().collect();
        self.lose_sequences(now, |model, _| model == id);
        servers.into_iter().for_each(|server| self.fleet.retire_lane(now, id, server, false));
        self.follow_lanes(now);
        self.fleet.forget_retired();
    }

    /// Says how a server runs a model, or that it no longer does. Requests wait for a model
    /// as long as it has a lane, even on a server that is down.
    pub fn set_lane(&mut self, now: Time, server: ServerId, id: ModelId, spec: Option<LaneSpec>) {
        if spec.is_some() {
            self.fleet.set_lane(now, id, server, spec);
        } else {
            self.lose_sequences(now, |model, on| (model, on) == (id, server));
            self.fleet.retire_lane(now, id, server, false);
        }
        self.follow_lanes(now);
    }

    /// Gives the lane no new work. Its sequences go on until they end or the server is removed.
    pub fn drain_lane(&mut self, now: Time, server: ServerId, id: ModelId) {
        self.fleet.retire_lane(now, id, server, true);
        self.follow_lanes(now);
    }

    /// The part of each budget that is this scheduler's, by model and pool.
    pub fn set_window_parts(&mut self, now: Time, part: impl Fn(ModelId, u8) -> f64) {
        let mut changed = Vec::new();
        for (id, model) in &mut self.fleet.models {
            for (server, lane) in &mut model.lanes {
                let part = part(id, lane.pool);
                let before = std::mem::replace(&mut lane.part, part);
                changed.extend((before != part).then_some((id, server)));
            }
        }
        changed.into_iter().for_each(|(model, server)| self.fleet.relearn(now, model, server));
        self.settle_all(now);
    }

    /// Finds a new queue for requests that theirs can no longer serve, or ends them.
    fn follow_lanes(&mut self, now: Time) {
        let is_served = |&Class { model, affinity, batch_limit, .. }: &Class| {
            let model = self.fleet.models.get(model).filter(|it| it.is_served_in(affinity.allowed));
            model.is_some_and(|it| it.limit_for(batch_limit, affinity.allowed) >= batch_limit)
        };
        let stranded: Vec<_> =
            self.backlog.iter().copied().filter(|&id| !is_served(&self.queues[id].class)).collect();
        for queue in stranded {
            let tier = self.queues[queue].class.tier;
            for id in self.select(|tracked| tracked.queue() == Some(queue)) {
                self.change_queue(now, id, tier);
            }
        }
        self.run_trials(now);
        self.settle_all(now);
    }
}
