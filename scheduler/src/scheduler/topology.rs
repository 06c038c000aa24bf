//! Which servers there are, and what they hold.

use std::time::Duration;

use super::{Scheduler, Server, State};
use crate::{
    Health, LaneSpec, ModelId, Refusal, RequestId, ServerId, ServerSpec, Settings, Statistics,
    Time, lane::Lane, model::Model,
};

impl Scheduler {
    pub fn set_settings(&mut self, now: Time, settings: Settings) {
        self.settings = settings;
        for server in self.servers.keys().collect::<Vec<_>>() {
            self.refresh_server(now, server);
        }
    }

    /// A new server is down until [`Scheduler::handle_health`] says otherwise.
    pub fn add_server(&mut self, spec: ServerSpec) -> ServerId {
        self.servers.insert(Server {
            spec,
            health: Health::Down,
            round_trip: 0.0,
            per_gpu: 1.0 / f64::from(spec.gpus.max(1)),
            work: 0.0,
            requests: 0,
            guests: 0,
            opportunists: 0,
            busy_instances: 0,
            right_of_way: None,
            overlap: Default::default(),
            gpus_in_use: Default::default(),
            mixed_at: None,
            hosts_trial: false,
            retired: false,
        })
    }

    pub fn set_server(&mut self, now: Time, id: ServerId, spec: ServerSpec) {
        if let Some(server) = self.servers.get_mut(id).filter(|server| server.spec != spec) {
            (server.spec, server.per_gpu) = (spec, 1.0 / f64::from(spec.gpus.max(1)));
            self.refresh_server(now, id);
            for model in self.models.keys().collect::<Vec<_>>() {
                self.models[model].review_lanes();
                self.refuse_unserved(now, model);
            }
        }
    }

    /// Work in flight may still finish.
    pub fn remove_server(&mut self, now: Time, id: ServerId) {
        for model in self.models.keys().collect::<Vec<_>>() {
            self.set_lane(now, id, model, None);
        }
        self.handle_health(now, id, Health::Down);
        if let Some(server) = self.servers.get_mut(id) {
            server.retired = true;
        }
        self.forget_retired();
    }

    pub fn handle_health(&mut self, now: Time, id: ServerId, health: Health) {
        let Some(server) = self.servers.get_mut(id).filter(|server| server.health != health) else {
            return;
        };
        if std::mem::replace(&mut server.health, health) == Health::Down {
            // A restart is a new chance.
            let lanes = self.models.values_mut().filter_map(|model| model.lane_mut(id));
            lanes.for_each(|lane| lane.state.standing = Default::default());
        }
        if matches!(health, Health::Down | Health::Silent) {
            self.lose_sequences(now, |_, server| server == id);
        }
        self.refresh_server(now, id);
        if health == Health::Silent {
            self.sweep(now);
        }
        self.run_trials(now);
    }

    /// The least time that an empty call has taken of late.
    pub fn handle_round_trip(&mut self, now: Time, id: ServerId, round_trip: Duration) {
        let seconds = round_trip.as_secs_f64();
        if let Some(server) = self.servers.get_mut(id).filter(|server| server.round_trip != seconds)
        {
            server.round_trip = seconds;
            self.refresh_server(now, id);
        }
    }

    pub fn handle_statistics(
        &mut self,
        now: Time,
        server: ServerId,
        model: ModelId,
        statistics: &Statistics,
    ) {
        if let Some(lane) = self.models.get_mut(model).and_then(|model| model.lane_mut(server)) {
            lane.handle_statistics(now, statistics);
            self.refresh_lane(now, model, server);
            self.pump(now, model);
        }
    }

    pub fn add_model(&mut self) -> ModelId {
        self.models.insert(Model::default())
    }

    pub fn remove_model(&mut self, now: Time, id: ModelId) {
        let Some(model) = self.models.get_mut(id) else { return };
        model.retired = true;
        for server in model.lanes.iter().map(|lane| lane.server).collect::<Vec<_>>() {
            self.set_lane(now, server, id, None);
        }
        self.forget_retired();
    }

    /// Says how a server runs a model, or that it no longer does. Requests wait for a model
    /// as long as it has a lane, even on a server that is down.
    pub fn set_lane(&mut self, now: Time, server: ServerId, id: ModelId, spec: Option<LaneSpec>) {
        let (Some(model), Some(host)) = (self.models.get_mut(id), self.servers.get(server)) else {
            return;
        };
        if let (Some(spec), None) = (spec, model.position(server)) {
            model.add_lane(Lane::new(server, spec));
        }
        let Some(lane) = model.lane_mut(server) else { return };
        (lane.state.retired, lane.state.is_kept) = (spec.is_none(), false);
        lane.state.spec = spec.unwrap_or(lane.state.spec);
        lane.configure(&host.spec, host.round_trip);
        model.review_lanes();
        if spec.is_none() {
            self.lose_sequences(now, |model, on| (model, on) == (id, server));
        }
        self.refresh_lane(now, id, server);
        self.models[id].compare_lanes();
        if spec.is_none() {
            self.refuse_unserved(now, id);
        }
        self.run_trials(now);
        self.pump(now, id);
    }

    /// Gives the lane no new work. Its sequences go on until they end or the server is removed.
    pub fn drain_lane(&mut self, now: Time, server: ServerId, id: ModelId) {
        let Some(model) = self.models.get_mut(id) else { return };
        if let Some(lane) = model.lane_mut(server) {
            (lane.state.retired, lane.state.is_kept) = (true, true);
            model.review_lanes();
            self.refresh_lane(now, id, server);
            self.refuse_unserved(now, id);
        }
    }

    fn refuse_unserved(&mut self, now: Time, id: ModelId) {
        let model = &self.models[id];
        let stranded =
            model.queues.iter().filter(|queue| !model.is_served_in(queue.class.affinity.allowed));
        for request in stranded.flat_map(|queue| queue.ids()).collect::<Vec<_>>() {
            self.strand(now, request);
        }
    }

    /// No lane is left for a waiting request. An attempt that is already out may still answer.
    pub(super) fn strand(&mut self, now: Time, id: RequestId) {
        let Some(tracked) = self.requests.get(id) else { return };
        match tracked
            .attempts
            .iter()
            .any(|&(_, server)| self.servers[server].health != Health::Silent)
        {
            true => self.leave_queue(id, State::Running),
            false => self.refuse(now, id, Refusal::NoModel),
        }
    }

    pub(super) fn refresh_server(&mut self, now: Time, id: ServerId) {
        for model in self.models.keys().collect::<Vec<_>>() {
            if let (Some(lane), Some(host)) =
                (self.models[model].lane_mut(id), self.servers.get(id))
            {
                lane.configure(&host.spec, host.round_trip);
                self.refresh_lane(now, model, id);
                self.pump(now, model);
            }
        }
    }

    pub(super) fn forget_retired(&mut self) {
        let is_gone = |server: &Server| server.retired && server.requests == 0;
        for (id, _) in self.servers.iter().filter(|(_, server)| is_gone(server)) {
            // A lane outlasts its last request if that was a sequence's first step.
            let holders = self.models.values_mut().filter(|model| model.position(id).is_some());
            holders.for_each(|model| model.remove_lane(id));
        }
        self.servers.retain(|_, server| !is_gone(server));
        self.tenants.retain(|_, tenant| !tenant.retired || tenant.requests > 0);
        self.models.retain(|_, model| !model.retired || !model.lanes.is_empty());
    }
}
