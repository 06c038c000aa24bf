//! Lets a tenant's new jobs start only as fast as keeps its wait short.
//!
//! A job shows its load only some time after it is let in. So few may be starting at once, and
//! that number doubles with each round in which the wait stays well under the bound.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    JobId, Time,
    tuning::{FIRST_JOBS, FOLLOWS, SIBLINGS, START_MEMORY, START_PATIENCE},
};

#[derive(Debug, Default)]
pub struct Door {
    /// Seconds. `None` holds nobody.
    pub bound: Option<f64>,
    held: BTreeSet<Ticket>,
    /// Let in and not answered yet, each since then, and whether its next connection may still come.
    starting: BTreeMap<JobId, (Ticket, bool)>,
    /// How many more than at first may be starting.
    growth: f64,
    slowed_at: Time,
    /// Seconds from being let in to the first request, at most of late.
    slowest_start: f64,
}

/// A held job's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// Otherwise it came just after its caller was let in, and may be that job's next connection.
    is_stranger: bool,
    since: Time,
    job: JobId,
    caller: u64,
}

impl Door {
    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn is_idle(&self) -> bool {
        self.held.is_empty() && self.starting.is_empty()
    }

    pub fn knock(&mut self, now: Time, job: JobId, caller: u64) -> Ticket {
        let mut own = self.starting.values_mut().filter(|it| it.1 && it.0.caller == caller);
        let is_stranger =
            own.find(|it| now.since(it.0.since) < FOLLOWS).map(|it| it.1 = false).is_none();
        let ticket = Ticket { is_stranger, since: now, job, caller };
        self.held.insert(ticket);
        ticket
    }

    /// The job has gone, or gone in by itself.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.held.remove(&ticket);
    }

    pub fn note_request(&mut self, now: Time, job: JobId) {
        if let Some((ticket, may_go_on)) = self.starting.get_mut(&job) {
            self.slowest_start = now.since(ticket.since).max(START_MEMORY * self.slowest_start);
            *may_go_on = false;
        }
    }

    /// The job has had its first answer, or has gone. `wait` is the tenant's.
    pub fn note_start(&mut self, job: JobId, wait: f64) {
        let is_short = self.bound.is_some_and(|bound| wait < bound / 2.0);
        if self.starting.remove(&job).is_some_and(|it| it.0.is_stranger) && is_short {
            self.growth = (self.growth + 1.0).min(self.held.len() as f64);
        }
    }

    /// Stops counting jobs that send nothing, such as a tool that only looks.
    pub fn expire(&mut self, now: Time, wait: f64) {
        let patience = (START_PATIENCE * self.bound.unwrap_or(0.0)).max(2.0 * self.slowest_start);
        let silent = self.starting.iter().filter(|(_, it)| now.since(it.0.since) >= patience);
        for job in silent.map(|(&job, _)| job).collect::<Vec<_>>() {
            self.note_start(job, wait);
        }
    }

    /// The next job to let in, if there is room for one.
    pub fn admit(&mut self, now: Time, wait: f64) -> Option<JobId> {
        let first = *self.held.first()?;
        if let Some(bound) = self.bound {
            if wait > bound && now.since(self.slowed_at) > bound {
                (self.growth, self.slowed_at) = (self.growth / 2.0, now);
            }
            let alike = self.starting.values().filter(|it| it.0.is_stranger == first.is_stranger);
            let allowed =
                (FIRST_JOBS + self.growth) * if first.is_stranger { 1.0 } else { SIBLINGS };
            if wait > bound || alike.count() as f64 >= allowed {
                return None;
            }
            self.starting.insert(first.job, (Ticket { since: now, ..first }, true));
        }
        self.held.pop_first().map(|ticket| ticket.job)
    }
}

#[cfg(test)]
mod tests {
    use slotmap::KeyData;

    use super::*;

    fn job(number: u64) -> JobId {
        KeyData::from_ffi(number).into()
    }

    fn crowded() -> Door {
        let mut door = Door { bound: Some(1.0), ..Door::default() };
        (1..100).for_each(|number| _ = door.knock(Time(number), job(number), number));
        door
    }

    #[test]
    fn rounds_double_while_the_wait_is_short_and_stop_when_it_is_long() {
        let mut door = crowded();
        let rounds = [0.0, 0.0, 0.0, 0.7, 0.7, 1.5, 0.7].map(|wait| {
            let now = Time(0).plus(9.0);
            let round: Vec<_> = std::iter::from_fn(|| door.admit(now, wait)).collect();
            round.iter().for_each(|&job| door.note_start(job, wait));
            round.len()
        });
        assert_eq!(rounds, [2, 4, 8, 16, 16, 0, 9]);
    }

    #[test]
    fn a_starting_jobs_next_connection_goes_first_and_a_silent_job_stops_counting() {
        let (mut door, now) = (crowded(), Time(100));
        while door.admit(now, 0.0).is_some() {}
        door.knock(now, job(200), 1);
        assert_eq!([door.admit(now, 0.0), door.admit(now, 0.0)], [Some(job(200)), None]);
        door.expire(now.plus(START_PATIENCE + 0.1), 0.0);
        assert_eq!(door.admit(now, 0.0), Some(job(3)));
    }
}
