//! What all lanes of one server have in common.

use super::Standing;
use crate::{Health, ModelId, NodeId, QueueId, ServerSpec, Time, average::Rate, estimate::Meter};

#[derive(Debug, Default)]
pub struct Server {
    pub spec: ServerSpec,
    pub health: Health,
    pub round_trip: f64,
    /// What a far gateway says that our requests wait there.
    pub wait: f64,
    pub unsent: u32,
    pub standing: Standing,
    pub models: Vec<ModelId>,
    /// The part of its budget that its lanes hold.
    pub taken: f64,
    pub backlog: Backlog,
    pub meter: Meter,
    pub requests: u32,
    /// Those of `requests` whose replies stream, that migrated here, and of opportunistic tenants.
    pub streams: u32,
    pub guests: u32,
    pub opportunists: u32,
    /// Instances with work, over all models.
    pub busy_instances: u32,
    pub busy_since: Time,
    pub run: Run,
    pub gpus_in_use: Rate,
    pub hosts_trial: bool,
    /// Removed by the caller, and kept only for its work in flight.
    pub retired: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// Not up, set aside for a trial, or doubted and busy.
    #[default]
    Shut,
    /// Only lanes outside the budget may send.
    Full,
    Some,
    IdleGpu,
}

/// What a server was last sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    pub queue: QueueId,
    pub line: NodeId,
    /// GPU-seconds that it has taken out of turn since it began with that queue.
    pub out_of_turn: f64,
}

impl Server {
    pub fn gpus(&self) -> u32 {
        self.spec.gpus.max(1)
    }

    pub fn takes_work(&self) -> bool {
        self.health == Health::Up && !self.standing.is_ejected()
    }
}

/// Work in flight that `width` workers share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub seconds: f64,
    /// When it should be done, as seen by a request that is sent now.
    drains_at: Time,
}

impl Backlog {
    pub fn add(&mut self, now: Time, seconds: f64, width: u32) {
        self.seconds += seconds;
        self.drains_at = self.drains_at.max(now).plus(seconds / f64::from(width));
    }

    /// After a reply. The server has been at the rest for up to a round trip.
    pub fn shrink_to(&mut self, now: Time, seconds: f64, width: u32, path: f64) {
        self.seconds = seconds.max(0.0);
        let rest = self.seconds / f64::from(width);
        self.drains_at = self.drains_at.clamp(now.plus(rest - path), now.plus(rest));
    }

    /// Work that is late by more than `usual` is expected to take as long again.
    pub fn time_left(&self, now: Time, usual: f64) -> f64 {
        let left = self.drains_at.since(now);
        left.max(-left - usual).max(0.0)
    }
}
