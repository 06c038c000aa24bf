//! Any request in a server that crashed may be the cause. Sent on freely, it would take down
//! the pool, so a crash's victims run one at a time on one server that is otherwise empty.

use std::collections::VecDeque;

use super::{Scheduler, State, Tracked, dispatch::Way};
use crate::{Health, RequestId, ServerId, Time, Wait, lane::Lane};

/// Seconds to wait for the host's other work, which may be a stream that never ends.
const DRAIN_LIMIT: f64 = 5.0;

#[derive(Debug)]
pub struct Trial {
    /// The server that crashed.
    origin: ServerId,
    suspects: VecDeque<RequestId>,
    /// The server that is set aside, and since when.
    host: Option<(ServerId, Time)>,
    running: Option<RequestId>,
}

impl Scheduler {
    pub(super) fn quarantine(&mut self, id: RequestId, origin: ServerId) {
        self.trials.iter_mut().for_each(|trial| trial.suspects.retain(|&suspect| suspect != id));
        match self.trials.iter_mut().find(|trial| trial.origin == origin) {
            Some(trial) => trial.suspects.push_back(id),
            None => {
                self.trials.push(Trial { origin, suspects: [id].into(), host: None, running: None })
            }
        }
        self.note_waiting(id, Wait::Quarantine);
    }

    pub(super) fn run_trials(&mut self, now: Time) {
        for mut trial in std::mem::take(&mut self.trials) {
            while self.advance_trial(now, &mut trial) {}
            if trial.suspects.is_empty() && trial.running.is_none() {
                self.move_trial(now, &mut trial, None);
            } else {
                self.trials.push(trial);
            }
        }
    }

    fn advance_trial(&mut self, now: Time, trial: &mut Trial) -> bool {
        let is_running = |id| {
            let attempts = self.requests.get(id).map_or(&[][..], |tracked| &tracked.attempts);
            attempts
                .iter()
                .any(|&(permit, _)| !self.permits[permit].stuck && !self.permits[permit].answering)
        };
        if trial.running.is_some_and(is_running) {
            return false;
        }
        trial.running = None;
        trial.suspects.retain(|&id| {
            self.requests.get(id).is_some_and(|tracked| tracked.state == State::Held)
        });

        let current = trial.host.map(|(server, _)| server);
        let on_current = trial
            .suspects
            .iter()
            .position(|&id| self.hosts_for(id).any(|host| Some(host) == current));
        let Some((position, (host, since))) = on_current.zip(trial.host) else {
            let host = trial.suspects.iter().find_map(|&id| {
                let free = self.hosts_for(id).filter(|&host| !self.servers[host].hosts_trial);
                free.min_by_key(|&host| self.servers[host].requests)
            });
            self.move_trial(now, trial, host);
            self.refuse_stranded_suspects(now, trial);
            return host.is_some();
        };
        if self.servers[host].requests > 0 && now.since(since) < DRAIN_LIMIT {
            return false;
        }
        trial.running = trial.suspects.remove(position);
        trial.running.inspect(|&id| self.dispatch(now, id, host, Way::Trial)).is_some()
    }

    fn hosts_for(&self, id: RequestId) -> impl Iterator<Item = ServerId> {
        let tracked = &self.requests[id];
        let (request, allowed) = (&tracked.request, tracked.request.affinity.allowed);
        self.models.get(request.model).into_iter().flat_map(move |model| {
            let rows = model.rows_to_fit(request.rows, allowed);
            let usable = move |lane: &&Lane| {
                !lane.state.retired
                    && lane.fits(rows)
                    && allowed.contains(lane.pool)
                    && self.servers[lane.server].health == Health::Up
            };
            // A host that fails everything must not get all of a suspect's tries.
            let doubt = |lane: &Lane| (lane.ejected, tracked.tried.contains(&lane.server));
            let least = model.lanes.iter().filter(usable).map(doubt).min();
            let lanes =
                model.lanes.iter().filter(usable).filter(move |lane| Some(doubt(lane)) == least);
            lanes.map(|lane| lane.server).filter(|&server| !tracked.runs_on(server))
        })
    }

    fn refuse_stranded_suspects(&mut self, now: Time, trial: &mut Trial) {
        for id in std::mem::take(&mut trial.suspects) {
            let Some(Tracked { request, .. }) = self.requests.get(id) else { continue };
            match self
                .models
                .get(request.model)
                .is_some_and(|model| model.is_served_in(request.affinity.allowed))
            {
                true => trial.suspects.push_back(id),
                false => self.strand(now, id),
            }
        }
    }

    fn move_trial(&mut self, now: Time, trial: &mut Trial, to: Option<ServerId>) {
        let from = std::mem::replace(&mut trial.host, to.map(|server| (server, now)))
            .map(|(server, _)| server);
        for (id, hosts_trial) in [(from, false), (to, true)] {
            if let Some((id, server)) = id.and_then(|id| Some((id, self.servers.get_mut(id)?))) {
                server.hosts_trial = hosts_trial;
                self.refresh_server(now, id);
            }
        }
    }
}
