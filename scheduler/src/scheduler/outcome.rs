//! What follows an attempt: the one retry rule, and what the attempt says about its server.

use super::{Permit, Scheduler, State};
use crate::{Health, Outcome, PermitId, Refusal, RequestId, ServerId, Time, Verdict};

/// Failures on servers in good standing after which the request itself is blamed.
const OPINIONS: u32 = 2;
/// Being turned away costs no GPU time, so it may happen this many times per allowed try.
const REFUSALS_PER_TRY: u32 = 4;

#[derive(Debug, Default)]
pub struct History {
    /// Attempts that may have run.
    pub runs: u32,
    refusals: u32,
    opinions: u32,
    /// Servers that failed it. They are blamed if another serves it.
    failed_on: Vec<ServerId>,
    /// It was in a server that crashed, and runs only on trial from now on.
    pub suspect_in: Option<ServerId>,
}

impl Scheduler {
    /// A streamed reply has begun, so this attempt is the request's last.
    pub fn handle_answering(&mut self, id: PermitId) {
        let Some(permit) = self.permits.get_mut(id) else { return };
        permit.answering = true;
        let request = permit.request;
        self.requests[request].request.repeatable = false;
        if self.requests[request].state != State::Ended {
            self.leave_queue(request, State::Running);
        }
        self.abort_attempts(request, Some(id));
    }

    pub fn handle_finish(&mut self, now: Time, id: PermitId, outcome: Outcome) -> Verdict {
        self.handle_finish_with_cost(now, id, outcome).0
    }

    /// Also returns the GPU-seconds that the attempt was charged.
    pub fn handle_finish_with_cost(
        &mut self,
        now: Time,
        id: PermitId,
        outcome: Outcome,
    ) -> (Verdict, f64) {
        let Some(permit) = self.permits.remove(id) else { return (Verdict::Discard, 0.0) };
        let Permit { request, model, server, .. } = permit;
        self.preload(&permit);
        let (was_failing, executed) = self.release(now, &permit, outcome);
        let cost = self.close_account(now, id, &permit, outcome, executed);
        let tracked = &mut self.requests[request];
        tracked.attempts.retain(|&mut (attempt, _)| attempt != id);
        if outcome == Outcome::Failed && !was_failing {
            tracked.history.opinions += 1;
        }

        let verdict = match tracked.state {
            State::Ended => {
                self.follow_step(request, outcome);
                Verdict::Discard
            }
            // A worker that was well until this request came alone shows the request to be at fault.
            _ if outcome == Outcome::WorkerCrashed && permit.on_trial && !was_failing => {
                Verdict::Deliver
            }
            _ if tracked.request.step.is_some() => self.judge_step(now, &permit, outcome),
            _ => self.judge(now, &permit, outcome),
        };
        if verdict == Verdict::Deliver {
            if outcome == Outcome::Served {
                self.blame_the_others(now, &permit);
            }
            self.abort_attempts(request, None);
            self.end(now, request);
        }
        self.forget_if_done(now, request);

        if outcome == Outcome::Unreachable {
            self.handle_health(now, server, Health::Down);
        }
        self.run_trials(now);
        self.pump(now, model);
        if self.servers.get(server).is_some_and(super::Server::is_starving) {
            std::mem::take(&mut self.spilling).into_iter().for_each(|model| self.pump(now, model));
        }
        self.resume_yielders(now, server);
        (verdict, cost)
    }

    /// Frees the permit's capacity. Returns whether its lane had failed its previous request,
    /// and for how long the attempt was executed.
    fn release(&mut self, now: Time, permit: &Permit, outcome: Outcome) -> (bool, f64) {
        let server = &mut self.servers[permit.server];
        server.note_crowding(now);
        server.requests -= 1;
        server.guests -= u32::from(permit.migrated);
        server.work = if server.requests == 0 { 0.0 } else { server.work - permit.load.work };

        let model = &mut self.models[permit.model];
        let Some(lane) = model.lane_mut(permit.server) else { return (false, 0.0) };
        let (was_measured, was_busy) = (lane.measured, lane.busy_instances());
        lane.overdrawn &= !permit.is_overdraft;
        let executed = lane.end(
            now,
            &permit.load,
            matches!(outcome, Outcome::Served | Outcome::Expired) && !permit.stuck,
        );
        server.busy_instances = match server.requests {
            0 => 0,
            _ => (server.busy_instances + lane.busy_instances()).saturating_sub(was_busy),
        };
        let standing = &mut lane.state.standing;
        let was_failing = standing.failing;
        match outcome {
            Outcome::Served => standing.served(now),
            Outcome::Failed => standing.failing = true,
            Outcome::WorkerCrashed => {
                standing.failing = true;
                standing.eject(now);
            }
            Outcome::Full => standing.full(now, lane.requests),
            Outcome::Declined | Outcome::Broken | Outcome::Crashed => standing.pause(now),
            Outcome::Invalid | Outcome::Unreachable | Outcome::Expired | Outcome::Dropped => {}
        }
        if lane.measured != was_measured {
            model.compare_lanes();
        }
        if outcome == Outcome::Served {
            model.record_latency(now, now.since(permit.load.mark.sent));
            model
                .traffic
                .add_reply(now.since(self.requests[permit.request].arrived), permit.load.size);
        }
        self.refresh_lane(now, permit.model, permit.server);
        (was_failing, executed)
    }

    pub(super) fn judge(&mut self, now: Time, permit: &Permit, outcome: Outcome) -> Verdict {
        let (id, tries) = (permit.request, self.settings.tries);
        let tracked = &mut self.requests[id];
        if !tracked.tried.contains(&permit.server) {
            tracked.tried.push(permit.server);
        }
        let history = &mut tracked.history;
        let may_retry = match outcome {
            Outcome::Served | Outcome::Invalid | Outcome::Expired => return Verdict::Deliver,
            _ if permit.answering => return Verdict::Deliver,
            Outcome::Full | Outcome::Declined | Outcome::Unreachable | Outcome::Dropped => {
                history.refusals += 1;
                history.refusals < tries.saturating_mul(REFUSALS_PER_TRY)
            }
            Outcome::Crashed if permit.on_trial => {
                self.refuse(now, id, Refusal::Poison);
                return Verdict::Discard;
            }
            Outcome::Failed | Outcome::Broken | Outcome::Crashed | Outcome::WorkerCrashed => {
                history.runs += 1;
                match outcome {
                    Outcome::Failed => history.failed_on.push(permit.server),
                    Outcome::Crashed | Outcome::WorkerCrashed => {
                        history.suspect_in = Some(permit.server)
                    }
                    _ => {}
                }
                let has_tries = tracked.request.repeatable && history.runs < tries;
                has_tries
                    && (outcome != Outcome::Failed
                        || history.opinions < OPINIONS && self.has_other_lane(id))
            }
        };
        let tracked = &self.requests[id];
        if !tracked.attempts.is_empty() {
            // The other attempt may still answer. If it too is stuck, the watchdog sends another.
            Verdict::Discard
        } else if !may_retry {
            Verdict::Deliver
        } else {
            self.leave_queue(id, State::Held);
            match self.requests[id].history.suspect_in {
                Some(origin) => self.quarantine(id, origin),
                None => self.requeue(now, id),
            }
            Verdict::Retry
        }
    }

    /// Whether a lane in good standing has not had the request yet.
    pub(super) fn has_other_lane(&self, id: RequestId) -> bool {
        let tracked = &self.requests[id];
        let (request, model) = (&tracked.request, &self.models[tracked.request.model]);
        model.lanes.iter().any(|lane| {
            lane.takes(request.affinity.allowed, request.rows)
                && !tracked.runs_on(lane.server)
                && !lane.ejected
                && !tracked.tried.contains(&lane.server)
        })
    }

    /// One server has served the request, so the fault was with those that failed it or hung.
    fn blame_the_others(&mut self, now: Time, winner: &Permit) {
        let tracked = &mut self.requests[winner.request];
        let failed =
            std::mem::take(&mut tracked.history.failed_on).into_iter().map(|server| (server, None));
        let earlier =
            tracked.attempts.iter().map(|&(id, server)| (server, self.permits[id].load.mark.sent));
        let hung = earlier
            .filter(|&(_, sent)| sent < winner.load.mark.sent)
            .map(|(server, sent)| (server, Some(sent)));
        for (server, hung_since) in failed.chain(hung).collect::<Vec<_>>() {
            let Some(lane) = self.models[winner.model].lane_mut(server) else { continue };
            let standing = &mut lane.state.standing;
            match hung_since {
                // A silent server is out already, and comes back as a whole.
                Some(_) if self.servers[server].health != Health::Up => {}
                Some(sent)
                    if standing
                        .served_at
                        .is_none_or(|at| at.since(sent) < 0.5 * now.since(sent)) =>
                {
                    standing.eject(now);
                }
                _ => standing.strike(now),
            }
            self.refresh_lane(now, winner.model, server);
        }
    }

    pub(super) fn abort_attempts(&mut self, id: RequestId, except: Option<PermitId>) {
        let attempts =
            self.requests.get(id).map(|tracked| tracked.attempts.clone()).unwrap_or_default();
        attempts
            .into_iter()
            .filter(|&(permit, _)| Some(permit) != except)
            .for_each(|(permit, _)| self.abort(permit));
    }
}
