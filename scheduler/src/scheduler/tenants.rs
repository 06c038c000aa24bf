//! Tenants: their limits, what each attempt costs them, and how they stand.

use super::{Permit, Scheduler, State, server::RightOfWay};
use crate::{
    Health, Outcome, PermitId, Refusal, RequestId, TenantId, TenantSpec, TenantStatus, Time, Wait,
    tenant::Tenant,
};

/// Seconds for which a cap is named as the reason after it last held work back. A tenant at its
/// cap is let through again and again.
const CAP_LINGERS: f64 = 0.5;

impl Scheduler {
    pub fn add_tenant(&mut self, now: Time, spec: TenantSpec) -> TenantId {
        let mut tenant = Tenant::default();
        tenant.set_spec(now, spec, self.usual_slice);
        self.tenants.insert(tenant)
    }

    pub fn set_tenant(&mut self, now: Time, id: TenantId, spec: TenantSpec) {
        if let Some(tenant) = self.tenants.get_mut(id).filter(|tenant| tenant.whole != spec) {
            tenant.set_spec(now, spec, tenant.slice);
            tenant.capped_at = None;
            self.reconsider(now, &[id], true);
        }
    }

    /// Has the queues look at tenants whose limits have changed, and perhaps forget their past.
    pub(super) fn reconsider(&mut self, now: Time, ids: &[TenantId], afresh: bool) {
        let busy: Vec<_> = ids.iter().filter(|&&id| self.tenants[id].requests > 0).collect();
        for model in self.models.keys().filter(|_| !busy.is_empty()).collect::<Vec<_>>() {
            for queue in &mut self.models[model].queues {
                busy.iter().for_each(|&&id| queue.reconsider(id, &self.tenants[id], afresh));
            }
            self.pump(now, model);
        }
    }

    /// Its waiting requests are refused. Those that run may finish.
    pub fn remove_tenant(&mut self, now: Time, id: TenantId) {
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        tenant.retired = true;
        if tenant.requests == 0 {
            self.tenants.remove(id);
            return;
        }
        let waiting = self
            .requests
            .iter()
            .filter(|(_, tracked)| tracked.request.tenant == id && tracked.attempts.is_empty());
        for request in waiting.map(|(request, _)| request).collect::<Vec<_>>() {
            self.refuse(now, request, Refusal::NoTenant);
        }
    }

    /// The GPUs of the servers that take work.
    pub fn gpus(&self) -> u32 {
        let up = self.servers.values().filter(|server| server.health == Health::Up);
        up.fold(0, |sum, server| sum.saturating_add(server.spec.gpus.max(1)))
    }

    pub fn tenant_status(&self, now: Time, id: TenantId) -> TenantStatus {
        let Some(tenant) = self.tenants.get(id) else { return TenantStatus::default() };
        let mut status = TenantStatus {
            gpus: tenant.gpus.at(now),
            pools: tenant.pools_in_use(now),
            running: tenant.running,
            ..Default::default()
        };
        let queues = self
            .models
            .values()
            .flat_map(|model| model.queues.iter().map(|queue| (model.pools, queue)));
        for (pools, queue) in queues.take_while(|_| tenant.requests > 0) {
            let Some(line) = queue.line(id).filter(|line| line.len() > 0) else { continue };
            status.pools.0 |= (pools & queue.class.affinity.allowed).0;
            status.waiting += line.len();
            if let Some(first) =
                line.first().filter(|first| now.since(first.since) >= status.queue_delay)
            {
                status.queue_delay = now.since(first.since);
                status.waiting_for = self.reason_for_wait(now, first.id);
            }
        }
        status
    }

    /// Why a request has waited. Its tenant's limits come first, since an operator can change them.
    pub(super) fn reason_for_wait(&self, now: Time, id: RequestId) -> Option<Wait> {
        let tracked = self.requests.get(id)?;
        let (why, tenant) = (tracked.waited_for?, &self.tenants[tracked.request.tenant]);
        let was_capped =
            tenant.capped_at.is_some_and(|at| at >= tracked.arrived && now.since(at) < CAP_LINGERS);
        Some(match (why, tracked.state) {
            (Wait::NoServer, _) | (_, State::Held | State::Running | State::Ended) => why,
            _ if was_capped && tenant.is_held_to_share => Wait::Share,
            _ if was_capped || tenant.spec.cap == Some(0.0) => Wait::Cap,
            (Wait::FullWindows, _) if tenant.spec.opportunistic => Wait::SpareCapacity,
            _ => why,
        })
    }

    pub(super) fn shrink_guarantees(&mut self, now: Time) {
        let wanted =
            |tenant: &Tenant| if tenant.requests > 0 { tenant.spec.guarantee } else { 0.0 };
        let total: f64 = self.tenants.values().map(wanted).sum();
        if total > 0.0 {
            let factor = (f64::from(self.gpus()) / total).min(1.0);
            self.tenants.values_mut().for_each(|tenant| tenant.shrink_guarantee(now, factor));
        }
    }

    /// Charges a new attempt its estimate.
    pub(super) fn open_account(&mut self, now: Time, id: PermitId) {
        let permit = &self.permits[id];
        let (tenant, server) = (&mut self.tenants[permit.tenant], &mut self.servers[permit.server]);
        tenant.running += 1;
        tenant.has_overdraft |= permit.is_overdraft;
        tenant.charge(now, &permit.charge, permit.charge.seconds);
        server.opportunists += u32::from(permit.is_opportunistic);

        let tenant = &self.tenants[permit.tenant];
        let takes_it = server.right_of_way.is_none_or(|holder| {
            holder.tenant == permit.tenant
                || self.tenants[holder.tenant].yields_to(tenant, now, permit.charge.pool, 0)
        });
        if takes_it && !permit.is_opportunistic {
            server.right_of_way =
                Some(RightOfWay { tenant: permit.tenant, model: permit.model, permit: id });
        }
    }

    /// Corrects the estimate by the time that the attempt was `executed` for, and returns its cost.
    pub(super) fn close_account(
        &mut self,
        now: Time,
        id: PermitId,
        permit: &Permit,
        outcome: Outcome,
        executed: f64,
    ) -> f64 {
        let (tenant, server) = (&mut self.tenants[permit.tenant], &mut self.servers[permit.server]);
        let estimate = permit.charge.seconds;
        let ran = matches!(
            outcome,
            Outcome::Served | Outcome::Expired | Outcome::Failed | Outcome::Dropped
        ) && !permit.stuck;
        let crowding = (server.note_crowding(now) - permit.crowding)
            / now.since(permit.load.mark.sent).max(1e-9);
        server.overlap.add(now, if ran { executed } else { 0.0 }, crowding, server.spec.gpus);
        let seconds = match outcome {
            Outcome::Invalid | Outcome::Full | Outcome::Declined | Outcome::Unreachable => 0.0,
            // A GPU does not stop in mid-batch.
            Outcome::Dropped if ran && !permit.answering => estimate,
            _ if ran => server.overlap.split(executed, Some(crowding)),
            _ => estimate,
        };
        tenant.running -= 1;
        tenant.has_overdraft &= !permit.is_overdraft;
        tenant.charge(now, &permit.charge, seconds - estimate);
        tenant.gpus.add(now, seconds);
        server.gpus_in_use.add(now, seconds);
        server.opportunists -= u32::from(permit.is_opportunistic);
        server.right_of_way.take_if(|holder| holder.permit == id);
        seconds
    }
}
