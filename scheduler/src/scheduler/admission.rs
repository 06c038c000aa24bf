//! Jobs: how old each is, and whether it is held at its tenant's door.

use super::Scheduler;
use crate::{Event, JobId, RequestId, TenantId, Time, jobs::Ticket};

#[derive(Debug)]
pub struct Job {
    tenant: TenantId,
    /// Lower is older. It counts from the first request, and is lost with a missed deadline.
    seniority: Option<u64>,
    ticket: Option<Ticket>,
    has_knocked: bool,
}

impl Scheduler {
    pub fn open_job(&mut self, tenant: TenantId) -> JobId {
        self.jobs.insert(Job { tenant, seniority: None, ticket: None, has_knocked: false })
    }

    pub fn close_job(&mut self, now: Time, id: JobId) {
        self.release_job(id);
        if let Some(job) = self.jobs.remove(id)
            && let Some(tenant) = self.tenants.get_mut(job.tenant)
        {
            tenant.jobs -= usize::from(job.seniority.is_some());
            self.note_job_answer(now, id, job.tenant);
        }
    }

    /// For a start-up call. If this returns true, answer it only after [`Event::Admit`].
    pub fn hold_job(&mut self, now: Time, id: JobId, caller: u64) -> bool {
        let Some(job) = self.jobs.get_mut(id) else { return false };
        let (is_new, tenant) = (!job.has_knocked && job.seniority.is_none(), job.tenant);
        let door = self.tenants.get_mut(tenant).map(|it| &mut it.door);
        if let Some(door) = door.filter(|it| is_new && it.bound.is_some()) {
            (job.has_knocked, job.ticket) = (true, Some(door.knock(now, id, caller)));
            self.admit_jobs(now, tenant);
        }
        self.jobs[id].ticket.is_some()
    }

    /// Lets a held job in without regard to room.
    pub fn release_job(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(id)
            && let Some(ticket) = job.ticket.take()
        {
            self.tenants[job.tenant].door.withdraw(ticket);
            self.events.push_back(Event::Admit(id));
        }
    }

    /// A held job waits no longer, and its next start-up call is held anew.
    pub fn withdraw_job(&mut self, id: JobId) {
        self.release_job(id);
        self.jobs.get_mut(id).into_iter().for_each(|job| job.has_knocked = false);
    }

    pub(super) fn admit_jobs(&mut self, now: Time, id: TenantId) {
        let tenant = &mut self.tenants[id];
        while let Some(job) = tenant.door.admit(now, tenant.wait(now)) {
            self.jobs[job].ticket = None;
            self.events.push_back(Event::Admit(job));
        }
    }

    pub(super) fn note_job_request(&mut self, now: Time, id: JobId, tenant: TenantId) {
        if let Some(job) =
            self.jobs.get_mut(id).filter(|job| job.seniority.is_none() && job.tenant == tenant)
        {
            job.seniority = Some(self.arrivals);
            self.tenants[tenant].jobs += 1;
            self.tenants[tenant].door.note_request(now, id);
            self.release_job(id);
        }
    }

    pub(super) fn note_job_answer(&mut self, now: Time, job: JobId, id: TenantId) {
        let tenant = &mut self.tenants[id];
        if !tenant.door.is_idle() {
            tenant.door.note_start(job, tenant.wait(now));
            self.admit_jobs(now, id);
        }
    }

    /// It is dead, or no job. Either way it must not go on passing others.
    pub(super) fn note_missed_deadline(&mut self, id: RequestId) {
        if let Some(job) =
            self.requests.get(id).and_then(|tracked| self.jobs.get_mut(tracked.request.job))
        {
            job.seniority = job.seniority.map(|_| u64::MAX);
        }
    }

    pub(super) fn seniority(&self, id: JobId) -> u64 {
        self.jobs.get(id).and_then(|job| job.seniority).unwrap_or(u64::MAX)
    }
}
