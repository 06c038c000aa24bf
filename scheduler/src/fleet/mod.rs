//! The servers, the models on them, and who has room.
//!
//! A server has one budget. Each lane holds the part of it that its work in flight is of what would
//! keep the server full of that model alone.

mod blame;
mod lane;
mod model;
mod server;
mod standing;

use std::collections::BTreeSet;

use foldhash::HashMap;
pub use lane::{Lane, Load};
pub use model::{Model, Ranked};
pub use server::{Room, Run, Server};
use slotmap::{SecondaryMap, SlotMap};
pub use standing::Standing;

use crate::{
    Health, LaneSpec, ModelId, Policy, Request, ServerId, Time,
    estimate::Setting,
    tuning::{MOST_UNSENT, REVIEW_PER_LANE, SATURATED_AFTER},
};

#[derive(Debug, Default)]
pub struct Fleet {
    pub policy: Policy,
    pub servers: SlotMap<ServerId, Server>,
    pub models: SlotMap<ModelId, Model>,
    /// Apart from the servers, so that a thousand of them are a short read.
    rooms: SecondaryMap<ServerId, Room>,
    /// Those with `Room::Some`, and those with `Room::IdleGpu`.
    pub with_room: [BTreeSet<ServerId>; 2],
    /// Lanes that only time keeps shut.
    pub openings: BTreeSet<(Time, ModelId, ServerId)>,
    /// By pool: until when a light tenant is expected back, and when a request last waited for bandwidth.
    pub shared_until: HashMap<u8, Time>,
    pub throttled_at: HashMap<u8, Time>,
}

impl Fleet {
    pub fn lane(&self, model: ModelId, server: ServerId) -> Option<&Lane> {
        self.models.get(model)?.lanes.get(server).map(|lane| &**lane)
    }

    pub fn lane_mut(&mut self, model: ModelId, server: ServerId) -> Option<&mut Lane> {
        self.models.get_mut(model)?.lanes.get_mut(server).map(|lane| &mut **lane)
    }

    pub fn room(&self, server: ServerId) -> Room {
        self.rooms.get(server).copied().unwrap_or_default()
    }

    pub fn is_open(&self, lane: &Ranked) -> bool {
        let least = if lane.is_budgeted { Room::Some } else { Room::Full };
        lane.admits && self.room(lane.server) >= least
    }

    /// `None` unless the lane takes work.
    pub fn ranked(&self, model: ModelId, server: ServerId) -> Option<&Ranked> {
        self.models[model].ranked.get(self.lane(model, server)?.rank?)
    }

    pub fn is_shunned(&self, lane: &Lane, server: ServerId) -> bool {
        lane.standing.is_shunned() || self.servers[server].standing.is_shunned()
    }

    pub fn is_doubted(&self, lane: &Lane, server: ServerId) -> bool {
        lane.standing.is_doubted() || self.servers[server].standing.is_doubted()
    }

    pub fn review(&mut self, now: Time, model: ModelId) {
        self.models[model].review(now, &self.servers, self.policy);
    }

    pub fn retire_lane(&mut self, now: Time, id: ModelId, server: ServerId, is_kept: bool) {
        self.lane_mut(id, server).into_iter().for_each(|lane| lane.is_kept = is_kept);
        self.set_lane(now, id, server, None);
    }

    /// `None` retires it.
    pub fn set_lane(&mut self, now: Time, id: ModelId, server: ServerId, spec: Option<LaneSpec>) {
        let spec = spec.map(|spec| LaneSpec { instances: spec.instances.max(1), ..spec });
        let Some(model) = self.models.get_mut(id) else { return };
        let Some(host) = self.servers.get_mut(server) else { return };
        if let Some(spec) = spec.filter(|_| !model.lanes.contains_key(server)) {
            model.lanes.insert(server, Lane::new(spec).into());
            host.models.push(id);
        }
        let Some(lane) = model.lanes.get_mut(server) else { return };
        host.busy_instances -=
            lane.requests.min(lane.gpu_instances(host.gpus())).min(host.busy_instances);
        (lane.spec, lane.retired) = (spec.unwrap_or(lane.spec), spec.is_none());
        host.busy_instances += lane.requests.min(lane.gpu_instances(host.gpus()));
        self.relearn(now, id, server);
        self.models[id].list_lanes();
    }

    pub fn remove_lane(&mut self, id: ModelId, server: ServerId) {
        self.models[id].remove_lane(server);
        self.servers[server].models.retain(|&model| model != id);
    }

    /// `None` if there is no such lane.
    pub fn start(&mut self, now: Time, request: &Request, server: ServerId) -> Option<Load> {
        let model = self.models.get_mut(request.model)?;
        let (lane, host) = (model.lanes.get_mut(server)?, &mut self.servers[server]);
        let (before, instances) = (lane.seconds_in_flight(), lane.gpu_instances(host.gpus()));
        let load = lane.start(now, request, host);
        if host.requests == 0 {
            host.busy_since = now;
        }
        host.requests += 1;
        host.busy_instances += u32::from(lane.requests <= instances);
        host.backlog.add(now, lane.seconds_in_flight() - before, host.gpus());
        if lane.is_metered() {
            host.meter.send(now.plus(lane.path), request.model, instances);
        }
        model.dispatches += 1;
        lane.used_on = model.dispatches;
        match lane.measured {
            true => self.refresh(now, request.model, server),
            false => self.relearn(now, request.model, server),
        }
        Some(load)
    }

    /// An attempt's reply has begun to stream. Returns whether others may have waited for that.
    pub fn begin_stream(&mut self, now: Time, id: ModelId, server: ServerId) -> bool {
        self.models[id].lanes[server].streams += 1;
        self.servers[server].streams += 1;
        self.refresh(now, id, server);
        self.is_doubted(&self.models[id].lanes[server], server)
    }

    pub fn end_stream(&mut self, id: ModelId, server: ServerId) {
        self.models[id].lanes[server].streams -= 1;
        self.servers[server].streams -= 1;
    }

    /// Returns the time that the attempt was executed for. Call [`relearn`](Self::relearn) next.
    pub fn end(&mut self, now: Time, server: ServerId, load: &Load, served: bool) -> f64 {
        let (model, host) = (&mut self.models[load.model], &mut self.servers[server]);
        let (lane, gpus) = (&mut model.lanes[server], host.gpus());
        let (others, was_measured) =
            (host.backlog.seconds - lane.seconds_in_flight(), lane.measured);
        let executed = lane.end(now, load, served, host);
        host.requests -= 1;
        let freed = u32::from(lane.requests < lane.gpu_instances(gpus));
        host.busy_instances = host.busy_instances.saturating_sub(freed).min(host.requests);
        let rest = if host.requests == 0 { 0.0 } else { others + lane.seconds_in_flight() };
        host.backlog.shrink_to(now, rest, gpus, lane.path);
        if served && !was_measured && !lane.is_streaming() {
            let soon = now.plus(REVIEW_PER_LANE * model.ranked.len() as f64);
            model.review_at = model.review_at.min(soon);
        }
        executed
    }

    pub fn relearn(&mut self, now: Time, id: ModelId, server: ServerId) {
        let host = &self.servers[server];
        let shared_until = self.shared_until.get(&host.spec.pool);
        let setting = Setting {
            gpus: host.gpus(),
            is_saturated: host.requests > 0 && now.since(host.busy_since) > SATURATED_AFTER,
            is_shared: shared_until.is_some_and(|&until| now < until),
        };
        if let Some(lane) = self.models[id].lanes.get_mut(server) {
            lane.relearn(host, setting);
            self.refresh(now, id, server);
        }
    }

    /// Works out whether the lane and its server have room. Call it after either has changed.
    pub fn refresh(&mut self, now: Time, id: ModelId, server: ServerId) {
        let Some(model) = self.models.get_mut(id) else { return };
        let Some(lane) = model.lanes.get_mut(server) else { return };
        let Some(host) = self.servers.get_mut(server) else { return };
        let (gpus, is_budgeted) = (host.gpus(), lane.is_budgeted(self.policy));
        let reach = f64::from(lane.gpu_instances(gpus).min(gpus)) / f64::from(gpus);
        let holds = if is_budgeted && !lane.is_stalled { reach * lane.fill() } else { 0.0 };
        let others = host.taken - std::mem::replace(&mut lane.holds, holds);
        host.taken = if host.requests == 0 { 0.0 } else { others + holds };

        let admits_at = lane.admits_at(self.policy);
        if let Some(ranked) = lane.rank.and_then(|rank| model.ranked.get_mut(rank)) {
            (ranked.admits, ranked.is_budgeted) =
                (admits_at.is_some_and(|at| at <= now), is_budgeted);
        }
        let is_sooner =
            |&at: &Time| at > now && lane.opens_at.is_none_or(|set| set <= now || at < set);
        if let Some(at) = admits_at.filter(is_sooner) {
            lane.opens_at = Some(at);
            self.openings.insert((at, id, server));
        }
        if lane.retired && !lane.is_kept && lane.requests == 0 && lane.sequences == 0 {
            self.remove_lane(id, server);
        }
        self.refresh_room(server);
    }

    pub fn refresh_room(&mut self, id: ServerId) {
        let Some(server) = self.servers.get(id) else { return };
        let room = match server {
            _ if server.hosts_trial || server.health != Health::Up => Room::Shut,
            _ if server.standing.is_at_limit(server.requests, server.streams) => Room::Shut,
            _ if server.unsent >= MOST_UNSENT => Room::Shut,
            // Sums of fractions fall just short.
            _ if server.taken >= 1.0 - 1e-9 => Room::Full,
            _ if server.busy_instances >= server.gpus() => Room::Some,
            _ => Room::IdleGpu,
        };
        if self.rooms.insert(id, room) != Some(room) {
            for (servers, kind) in self.with_room.iter_mut().zip([Room::Some, Room::IdleGpu]) {
                _ = if kind == room { servers.insert(id) } else { servers.remove(&id) };
            }
        }
    }

    /// After a change of the server's settings, health or standing.
    pub fn refresh_server(&mut self, now: Time, id: ServerId) {
        for model in self.servers[id].models.clone() {
            self.relearn(now, model, id);
            self.models[model].review_at = Time::default();
        }
        self.refresh_room(id);
    }

    pub fn forget_retired(&mut self) {
        let gone = self.servers.iter().filter(|(_, server)| server.retired && server.requests == 0);
        for (id, models) in gone.map(|(id, server)| (id, server.models.clone())).collect::<Vec<_>>()
        {
            // A lane outlasts its last request if that was a sequence's first step.
            models.into_iter().for_each(|model| self.remove_lane(model, id));
            self.servers.remove(id);
        }
        self.models.retain(|_, model| !model.retired || !model.lanes.is_empty());
    }
}
