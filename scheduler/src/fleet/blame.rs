//! What an attempt's outcome says about its lane and server, judged against their peers.

use super::{Fleet, Lane, Standing, standing::Failure};
use crate::{JobId, ModelId, Outcome, Request, ServerId, Time};

impl Fleet {
    pub fn record(&mut self, now: Time, request: &Request, on: ServerId, sent: Time, how: Outcome) {
        // A sequence's later steps cannot choose their server, and may all fail for one reason.
        let is_evidence = !request.continues_sequence();
        let id = request.model;
        let Some(lane) = self.lane(id, on) else { return };
        let Standing { served_at, failed_at, .. } = lane.standing;
        let (requests, on_gpu) = (lane.requests, !lane.spec.on_cpu);
        let kind = match how {
            Outcome::WorkerCrashed => Failure::Grave,
            _ if request.repeatable => Failure::Retried,
            _ => Failure::Final,
        };
        self.restand(now, id, on, |lane, host| match how {
            Outcome::Served => {
                lane.served(now);
                // What was in it before it broke proves nothing.
                if on_gpu && host.streak.is_none_or(|streak| sent >= streak.since) {
                    host.served(now);
                }
            }
            Outcome::Failed | Outcome::Fatal | Outcome::WorkerCrashed => {
                if (is_evidence || kind == Failure::Grave) && !lane.awaits_control(request) {
                    lane.failed(now, sent, kind, request);
                }
                // After one such error, the next may be in any words.
                if on_gpu && (how == Outcome::Fatal || host.is_doubted()) {
                    host.failed(now, sent, Failure::Grave, request);
                }
            }
            Outcome::Full => lane.full(now, requests),
            Outcome::Declined | Outcome::Broken | Outcome::Crashed => lane.rest(now),
            Outcome::Invalid | Outcome::Unreachable | Outcome::Expired | Outcome::Dropped => {}
        });

        // Where nothing is retried, the same tenant's other requests show whose fault it was.
        for accused in std::mem::take(&mut self.models[id].accused) {
            self.restand(now, id, accused, |lane, host| {
                let is_control = accused != on && is_evidence && lane.awaits_control(request);
                let Some(streak) = lane.streak.as_mut().filter(|_| is_control) else { return };
                match how {
                    Outcome::Served => streak.controls = streak.controls.saturating_sub(1),
                    // A peer that works fails some of this tenant's requests too.
                    _ if how.has_failed() && served_at > Some(streak.since) => {
                        return lane.streak = None;
                    }
                    _ => return,
                }
                streak.job = if streak.job == request.job { JobId::default() } else { streak.job };
                let since = streak.since;
                if failed_at < since && lane.is_shunned() {
                    [lane, host].into_iter().for_each(|it| it.blame(now, since));
                }
            });
            self.accuse(id, accused);
        }
        self.accuse(id, on);
    }

    fn accuse(&mut self, id: ModelId, server: ServerId) {
        let is_open_case = |lane: &Lane| lane.standing.is_doubted() && !lane.standing.is_ejected();
        let is_new = !self.models[id].accused.contains(&server);
        if is_new && self.lane(id, server).is_some_and(is_open_case) {
            self.models[id].accused.push(server);
        }
    }

    /// A peer has served a request that was `sent` here and failed.
    pub fn blame(&mut self, now: Time, model: ModelId, server: ServerId, sent: Time) {
        self.restand(now, model, server, |lane, host| {
            lane.blame(now, sent);
            host.blame(now, sent);
        });
    }

    /// A peer has served a request that was `sent` here and hangs.
    pub fn blame_for_hang(&mut self, now: Time, model: ModelId, server: ServerId, sent: Time) {
        self.restand(now, model, server, |lane, _| {
            if lane.served_at.is_none_or(|at| at.since(sent) < now.since(at)) {
                lane.eject(now);
            }
        });
    }

    pub fn start_probation(&mut self, now: Time, model: ModelId, server: ServerId) {
        self.restand(now, model, server, |lane, host| {
            [lane, host].into_iter().for_each(|it| it.start_probation(now))
        });
    }

    /// Changes the standings of a lane and its server, and what follows from them.
    fn restand<F>(&mut self, now: Time, id: ModelId, server: ServerId, change: F)
    where
        F: FnOnce(&mut Standing, &mut Standing),
    {
        let model = &mut self.models[id];
        let Some(lane) = model.lanes.get_mut(server) else { return };
        let host = &mut self.servers[server].standing;
        let state = |standing: &Standing| (standing.is_doubted(), standing.is_ejected());
        let before = [state(&lane.standing), state(host)];
        change(&mut lane.standing, host);
        if state(&lane.standing) != before[0] {
            model.review_at = now;
        }
        if state(host) != before[1] {
            self.servers[server].models.iter().for_each(|&it| self.models[it].review_at = now);
        }
        self.refresh_room(server);
    }
}
