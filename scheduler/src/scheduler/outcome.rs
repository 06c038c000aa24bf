//! What follows an attempt: the one retry rule.

use super::{Permit, Scheduler, State};
use crate::{
    Health, Outcome, PermitId, RequestId, ServerId, Time, Verdict, Way,
    tuning::{OPINIONS, REFUSALS_PER_TRY},
};

#[derive(Debug, Default)]
pub struct History {
    /// Attempts that may have run.
    pub runs: u32,
    refusals: u32,
    opinions: u32,
    /// Servers that failed it, and when it was sent there. They are blamed if another serves it.
    failed_on: Vec<(ServerId, Time)>,
    /// It may have broken this server, and runs only on trial from now on.
    pub suspect_in: Option<ServerId>,
    /// Servers that died with it, outside of trials.
    pub crashes: u32,
    /// All that is known is that a server called itself broken.
    pub was_fatal: bool,
}

impl Scheduler {
    /// A streamed reply has begun, so this attempt is the request's last.
    pub fn handle_answering(&mut self, id: PermitId) {
        let Some(permit) = self.permits.get_mut(id) else { return };
        let is_new = !std::mem::replace(&mut permit.progress.answering, true);
        let (request, model, server) = (permit.request, permit.load.model, permit.server);
        if is_new && self.fleet.begin_stream(self.seen_at, model, server) {
            self.wake_at(Some(self.seen_at));
        }
        self.requests[request].request.repeatable = false;
        if self.requests[request].state != State::Ended {
            self.leave_queue(request, State::Running);
        }
        self.abort_attempts(request, Some(id));
    }

    /// Also returns the GPU-seconds that the attempt was charged.
    pub fn handle_finish(&mut self, now: Time, id: PermitId, outcome: Outcome) -> (Verdict, f64) {
        self.note_time(now);
        let Some(permit) = self.permits.remove(id) else { return (Verdict::Discard, 0.0) };
        let Permit { request, server, .. } = permit;
        let was_well = self.was_well(&permit, outcome);
        let cost = self.release(now, &permit, outcome);
        let tracked = &mut self.requests[request];
        tracked.attempts.retain(|&mut (attempt, _)| attempt != id);
        let is_grave = matches!(outcome, Outcome::Fatal | Outcome::WorkerCrashed);

        let verdict = match tracked.state {
            State::Ended => {
                self.follow_step(request, outcome);
                Verdict::Discard
            }
            // It came alone, so it is at fault.
            _ if is_grave && was_well && permit.way == Way::Trial => Verdict::Deliver,
            _ => (self.judge_step(now, request, outcome))
                .unwrap_or_else(|| self.judge(now, &permit, outcome, was_well)),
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
        self.settle(now, Some(server));
        (verdict, cost)
    }

    /// Whether nothing was known against the attempt's server, before what it may have caused.
    fn was_well(&self, permit: &Permit, outcome: Outcome) -> bool {
        let lane = self.fleet.lane(self.requests[permit.request].request.model, permit.server);
        let streak = self.fleet.servers[permit.server].standing.streak;
        match outcome {
            Outcome::Fatal => streak.is_none_or(|streak| permit.load.mark.sent < streak.since),
            _ => streak.is_none() && lane.is_some_and(|lane| lane.standing.streak.is_none()),
        }
    }

    fn judge(&mut self, now: Time, permit: &Permit, outcome: Outcome, was_well: bool) -> Verdict {
        let (id, server, tries) = (permit.request, permit.server, self.settings.tries);
        let is_answer = matches!(outcome, Outcome::Served | Outcome::Invalid | Outcome::Expired);
        if is_answer || permit.progress.answering {
            return Verdict::Deliver;
        }
        let tracked = &mut self.requests[id];
        tracked.avoid(server);
        let history = &mut tracked.history;
        let may_retry = match outcome {
            _ if outcome.has_not_run() || outcome == Outcome::Dropped => {
                history.refusals += 1;
                history.refusals < tries.saturating_mul(REFUSALS_PER_TRY)
            }
            _ => {
                history.runs += 1;
                history.opinions += u32::from(outcome == Outcome::Failed && was_well);
                history.crashes +=
                    u32::from(outcome == Outcome::Crashed && permit.way != Way::Trial);
                if outcome.has_failed() {
                    history.failed_on.push((server, permit.load.mark.sent));
                }
                if matches!(outcome, Outcome::Crashed | Outcome::WorkerCrashed)
                    || outcome == Outcome::Fatal && was_well
                {
                    (history.suspect_in, history.was_fatal) =
                        (Some(server), outcome == Outcome::Fatal);
                }
                let has_tries = tracked.request.repeatable && history.runs < tries;
                has_tries
                    && (outcome != Outcome::Failed
                        || history.opinions < OPINIONS && self.has_other_lane(id))
            }
        };
        if outcome == Outcome::Crashed && permit.way == Way::Trial {
            self.convict(now, id);
            Verdict::Discard
        } else if !self.requests[id].attempts.is_empty() {
            // The other attempt may still answer. If it too is stuck, the watchdog sends another.
            Verdict::Discard
        } else if may_retry {
            self.try_again(now, id);
            Verdict::Retry
        } else {
            Verdict::Deliver
        }
    }

    pub(super) fn try_again(&mut self, now: Time, id: RequestId) {
        match self.requests[id].history.suspect_in {
            Some(origin) => self.hold_for_trial(now, id, origin),
            None => self.requeue(now, id),
        }
    }

    /// Whether a lane in good standing has not had the request yet.
    pub(super) fn has_other_lane(&self, id: RequestId) -> bool {
        let tracked = &self.requests[id];
        self.lanes_for(id).any(|(server, lane)| {
            !self.fleet.is_shunned(lane, server) && !tracked.tried.contains(&server)
        })
    }

    /// One server has served the request, so the fault was with those that failed it or hung.
    fn blame_the_others(&mut self, now: Time, winner: &Permit) {
        let tracked = &mut self.requests[winner.request];
        let model = tracked.request.model;
        for (server, sent) in std::mem::take(&mut tracked.history.failed_on) {
            self.fleet.blame(now, model, server, sent);
        }
        for &(id, server) in &tracked.attempts {
            // A silent server is out already, and comes back as a whole.
            let sent = self.permits[id].load.mark.sent;
            if sent < winner.load.mark.sent && self.fleet.servers[server].health == Health::Up {
                self.fleet.blame_for_hang(now, model, server, sent.max(self.resumed_at));
            }
        }
    }

    fn abort_attempts(&mut self, id: RequestId, except: Option<PermitId>) {
        let attempts = self.requests.get(id).map(|tracked| tracked.attempts.clone());
        for (permit, _) in attempts.into_iter().flatten().filter(|it| Some(it.0) != except) {
            self.abort(permit);
        }
    }
}
