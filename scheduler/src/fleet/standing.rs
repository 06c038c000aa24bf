//! Whether a lane, or a whole server, can be trusted with work.
//!
//! A failure may be the request's own, and its text may be the client's. So failures only raise
//! doubt, and it takes a peer that does better to eject.

use slotmap::Key;

use crate::{
    JobId, Request, TenantId, Time,
    tuning::{EJECTION, REPLIES_PER_PROBE, REST, RISKY_PROBATION_AFTER, STRIKES},
};

#[derive(Debug, Default)]
pub struct Standing {
    pub served_at: Option<Time>,
    pub failed_at: Time,
    pub streak: Option<Streak>,
    /// Seconds between probations; 0 unless it is ejected.
    ejection: f64,
    probation_at: Time,
    rest: f64,
    pub rests_until: Time,
    /// Requests at which the server's queue was last full. It creeps up again.
    room: Option<f64>,
}

/// The failures since the last success.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streak {
    pub since: Time,
    /// Requests that were out together count once.
    pub count: u32,
    pub kind: Failure,
    /// Whose request failed last.
    pub tenant: TenantId,
    /// Requests of that tenant that peers must serve before it is sent here again. Otherwise a
    /// client's own run of bad requests would all land here, and look like a fault.
    pub controls: u32,
    /// One of them must be this job's, before that job is.
    pub job: JobId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// Another server will show whose fault it was.
    #[default]
    Retried,
    /// Its request is lost, so further ones are risked one at a time.
    Final,
    /// The server says that it is broken.
    Grave,
}

impl Standing {
    pub fn is_ejected(&self) -> bool {
        self.ejection > 0.0
    }

    pub fn is_doubted(&self) -> bool {
        self.streak.is_some_and(|streak| streak.kind > Failure::Retried)
    }

    /// It gets only probations, and what can go nowhere else.
    pub fn is_shunned(&self) -> bool {
        self.is_ejected() || self.is_doubted() && self.streak.is_some_and(|it| it.count >= STRIKES)
    }

    pub fn awaits_control(&self, request: &Request) -> bool {
        let is_its_job = |it: Streak| it.job == request.job && !it.job.is_null();
        let awaits = |it: Streak| it.controls > 0 && it.tenant == request.tenant || is_its_job(it);
        self.is_doubted() && !self.is_ejected() && self.streak.is_some_and(awaits)
    }

    /// A probation may hang or fail, so its request should be able to afford another try. Where no
    /// such request comes, any will do, and the sooner the fresher the failures are.
    pub fn is_due_for_probation(&self, now: Time, can_afford_it: bool) -> bool {
        let overdue = now.since(self.probation_at);
        let failed_for = self.streak.map_or(f64::MAX, |it| self.probation_at.since(it.since));
        match (self.is_ejected(), can_afford_it) {
            (true, true) => overdue >= 0.0,
            (true, false) => overdue >= failed_for.min(RISKY_PROBATION_AFTER),
            (false, _) => can_afford_it || overdue >= 0.0,
        }
    }

    pub fn start_probation(&mut self, now: Time) {
        self.ejection = (2.0 * self.ejection).min(EJECTION.1);
        self.probation_at = now.plus(self.ejection.max(EJECTION.0));
    }

    /// In doubt, requests are risked one at a time. A stream that has begun may last for hours, and
    /// does not count.
    pub fn is_at_limit(&self, requests: u32, streams: u32) -> bool {
        match self.is_doubted() {
            true => requests > streams,
            false => self.room.is_some_and(|room| requests >= room as u32),
        }
    }

    pub fn served(&mut self, now: Time) {
        let (room, failed_at) =
            (self.room.map(|room| room + 1.0 / REPLIES_PER_PROBE), self.failed_at);
        *self = Standing { served_at: Some(now), failed_at, room, ..Standing::default() };
    }

    pub fn failed(&mut self, now: Time, sent: Time, kind: Failure, request: &Request) {
        let streak = self.streak.get_or_insert(Streak { since: now, ..Streak::default() });
        (streak.kind, streak.tenant, streak.job) =
            (streak.kind.max(kind), request.tenant, request.job);
        if streak.count == 0 || sent >= self.failed_at {
            (streak.count, self.failed_at) = (streak.count.saturating_add(1), now);
        }
        streak.controls = streak.count.min(STRIKES);
        self.probation_at = self.probation_at.max(now.plus(EJECTION.0));
    }

    /// A peer has served what failed here after being `sent`.
    pub fn blame(&mut self, now: Time, sent: Time) {
        // A grave failure needs only one other request to confirm it.
        let needed = |streak: Streak| if streak.kind == Failure::Grave { 2 } else { STRIKES };
        if self.streak.is_some_and(|it| sent >= it.since && it.count >= needed(it)) {
            self.eject(now);
        }
    }

    pub fn eject(&mut self, now: Time) {
        self.ejection = self.ejection.max(EJECTION.0);
        self.probation_at = now.plus(self.ejection);
    }

    pub fn rest(&mut self, now: Time) {
        // Requests that were sent together are turned away together, and count once.
        if self.rests_until <= now {
            self.rest = (2.0 * self.rest).clamp(REST.0, REST.1);
            self.rests_until = now.plus(self.rest);
        }
    }

    pub fn full(&mut self, now: Time, still_in_flight: u32) {
        self.room = Some(still_in_flight.max(1).into());
        self.rest(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_batch_ejects_nothing_and_a_later_request_does() {
        let (mut standing, request) = (Standing::default(), Request::new(Default::default(), 1));
        for at in 10..20 {
            standing.failed(Time(at), Time(0), Failure::Grave, &request);
            standing.blame(Time(at), Time(0));
        }
        assert!(standing.is_doubted() && !standing.is_shunned());
        standing.failed(Time(31), Time(30), Failure::Grave, &request);
        assert!(!standing.is_ejected());
        standing.blame(Time(40), Time(30));
        assert!(standing.is_ejected());
    }
}
