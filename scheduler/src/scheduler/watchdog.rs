//! The periodic look at work in flight.
//!
//! A hung server cannot be told from a long inference, so overdue work is not cancelled. A second
//! copy is sent elsewhere, and the first answer wins.

use std::time::Duration;

use super::{Permit, Scheduler, State};
use crate::{Health, PermitId, Refusal, Time};

pub const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// No attempt is overdue before this many seconds: pauses shorter than that are common.
pub const MIN_OVERDUE: f64 = 2.0;
const OVERDUE_TIMES_PREDICTED: f64 = 8.0;
const OVERDUE_TIMES_SLOWEST: f64 = 2.0;

impl Scheduler {
    pub(super) fn sweep(&mut self, now: Time) {
        let young = now.plus(-SWEEP_INTERVAL.as_secs_f64());
        let notable = |permit: &Permit| {
            !permit.aborted
                && (permit.load.mark.sent < young
                    || self.servers[permit.server].health == Health::Silent)
        };
        for id in self
            .permits
            .iter()
            .filter(|(_, permit)| notable(permit))
            .map(|(id, _)| id)
            .collect::<Vec<_>>()
        {
            self.inspect(now, id);
        }
        self.expire_sequences(now);
        self.run_trials(now);
        self.forget_retired();
        self.shrink_guarantees(now);
        for id in self.models.keys().collect::<Vec<_>>() {
            let model = &mut self.models[id];
            model.level_queues();
            model.queues.iter_mut().for_each(|queue| queue.prune(&self.tenants));
            model.compare_lanes();
            self.pump(now, id);
        }
    }

    fn inspect(&mut self, now: Time, id: PermitId) {
        let permit = &self.permits[id];
        let (request, server, age) =
            (permit.request, permit.server, now.since(permit.load.mark.sent));
        let silent = self.servers[server].health == Health::Silent;
        let stuck = silent || self.is_overdue(now, permit);
        let answering = permit.answering;
        self.permits[id].stuck |= stuck;

        let tracked = &mut self.requests[request];
        if tracked.state == State::Ended {
            if stuck {
                self.abort(id);
            }
        } else if tracked.request.finish_by.is_some_and(|deadline| deadline <= now) {
            self.refuse(now, request, Refusal::Deadline);
        } else if silent && tracked.request.step.is_some() {
            self.refuse(now, request, Refusal::SequenceLost);
            self.abort(id);
        } else if silent
            && (answering || age > self.settings.hold.as_secs_f64())
            && !tracked.request.repeatable
        {
            self.refuse(now, request, Refusal::ServerLost);
            self.abort(id);
        } else if stuck && tracked.request.repeatable && tracked.state == State::Running {
            let all_stuck =
                tracked.attempts.iter().all(|&(attempt, _)| self.permits[attempt].stuck);
            let all_silent =
                tracked.attempts.iter().all(|&(_, on)| self.servers[on].health == Health::Silent);
            let has_tries =
                tracked.history.runs + (tracked.attempts.len() as u32) < self.settings.tries;
            // A request that hangs servers must not be walked through the pool.
            let may_copy = has_tries && tracked.attempts.len() < 2;
            if all_silent && !may_copy && age > self.settings.hold.as_secs_f64() {
                self.refuse(now, request, Refusal::ServerLost);
            } else if all_stuck && may_copy && (all_silent || self.has_other_lane(request)) {
                let tracked = &mut self.requests[request];
                for &(_, on) in &tracked.attempts {
                    if !tracked.tried.contains(&on) {
                        tracked.tried.push(on);
                    }
                }
                match tracked.history.suspect_in {
                    Some(origin) => {
                        tracked.state = State::Held;
                        self.quarantine(request, origin);
                    }
                    None => self.requeue(now, request),
                }
            }
        }
    }

    fn is_overdue(&self, now: Time, permit: &Permit) -> bool {
        let age = now.since(permit.load.mark.sent);
        let model = &self.models[permit.model];
        let slowest = model.slowest(now);
        // Until the model has answered once, nothing is known about its usual time.
        age > MIN_OVERDUE.max(OVERDUE_TIMES_SLOWEST * slowest)
            && slowest > 0.0
            && model.position(permit.server).map(|position| &model.lanes[position]).is_some_and(
                |lane| {
                    !lane.is_streaming()
                        && age > OVERDUE_TIMES_PREDICTED * lane.expected(&permit.load)
                },
            )
    }
}
