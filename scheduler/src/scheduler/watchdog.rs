//! The periodic look at work in flight.
//!
//! A hung server cannot be told from a long inference, so overdue work is not cancelled. A second
//! copy is sent elsewhere, and the first answer wins.

use super::{Permit, Scheduler, State};
use crate::{
    Health, PermitId, Refusal, Time,
    tuning::{OVERDUE, STALLED_AFTER, SWEEP_EVERY},
};

impl Scheduler {
    pub(super) fn sweep(&mut self, now: Time) {
        let notable = self.permits.iter().filter(|(_, permit)| {
            let is_silent = || self.fleet.servers[permit.server].health == Health::Silent;
            !permit.progress.aborted
                && (now.since(permit.load.mark.sent) > SWEEP_EVERY || is_silent())
        });
        for id in Vec::from_iter(notable.map(|(id, _)| id)) {
            self.inspect(now, id);
        }
        self.expire_sequences(now);
        self.run_trials(now);
        self.fleet.forget_retired();
        self.review_tenants(now);
        self.tree.level(now);
        if self.queues.len() > self.backlog.len() + 4 * self.fleet.models.len() {
            self.queues.retain(|_, queue| queue.all.requests > 0);
            self.queue_ids.retain(|_, id| self.queues.contains_key(*id));
        }
        self.settle_all(now);
    }

    fn inspect(&mut self, now: Time, id: PermitId) {
        let Permit { request, server, load, progress, .. } = self.permits[id];
        let (age, model) =
            (now.since(load.mark.sent.max(self.resumed_at)), self.requests[request].request.model);
        let slowest = self.fleet.models[model].slowest(now);
        let lane = &mut self.fleet.models[model].lanes[server];
        let (expected, silence) = (lane.expected(&load), now.since(lane.heard_at).min(age));
        // Until the model has answered once, nothing is known about its usual time.
        let is_overdue = slowest > 0.0
            && !lane.is_streaming()
            && age > OVERDUE.0.max(OVERDUE.1 * expected).max(OVERDUE.2 * slowest);
        if !lane.is_stalled && silence > STALLED_AFTER.0.max(STALLED_AFTER.1 * expected) {
            lane.is_stalled = true;
            self.fleet.refresh(now, model, server);
        }
        let is_silent = |server| self.fleet.servers[server].health == Health::Silent;
        let (silent, has_waited) = (is_silent(server), age > self.settings.hold.as_secs_f64());
        let stuck = silent || is_overdue;
        self.permits[id].progress.stuck |= stuck;

        let tracked = &self.requests[request];
        if tracked.state == State::Ended {
            if stuck {
                self.abort(id);
            }
        } else if tracked.request.finish_by.is_some_and(|deadline| deadline <= now) {
            self.refuse(now, request, Refusal::Deadline);
        } else if silent && tracked.request.step.is_some() {
            self.refuse(now, request, Refusal::SequenceLost);
            self.abort(id);
        } else if silent && (progress.answering || has_waited) && !tracked.request.repeatable {
            self.refuse(now, request, Refusal::ServerLost);
            self.abort(id);
        } else if stuck && tracked.request.repeatable && tracked.state == State::Running {
            let all_stuck =
                tracked.attempts.iter().all(|&(attempt, _)| self.permits[attempt].progress.stuck);
            let all_silent = tracked.attempts.iter().all(|&(_, on)| is_silent(on));
            let has_tries =
                tracked.history.runs + (tracked.attempts.len() as u32) < self.settings.tries;
            // A request that hangs servers must not be walked through the pool.
            let may_copy = has_tries && tracked.attempts.len() < 2;
            if all_silent && !may_copy && has_waited {
                self.refuse(now, request, Refusal::ServerLost);
            } else if all_stuck && may_copy && (all_silent || self.has_other_lane(request)) {
                self.requests[request].avoid(server);
                self.try_again(now, request);
            }
        }
    }
}
