//! What all lanes of one server have in common.

use slotmap::SlotMap;

use crate::{
    Health, ModelId, PermitId, ServerSpec, TenantId, Time, average::Rate, lane::Lane,
    meter::Overlap, model::Model, tenant::Tenant,
};

/// Seconds. It outlasts the time that a job computes between its calls.
const MIXED_FOR: f64 = 5.0;

#[derive(Debug)]
pub(crate) struct Server {
    pub(super) spec: ServerSpec,
    pub(super) health: Health,
    pub(super) round_trip: f64,
    /// One over the number of GPUs.
    pub(super) per_gpu: f64,
    /// Seconds of work in flight, over all models.
    pub(super) work: f64,
    pub(super) requests: u32,
    /// Those of `requests` that migrated here.
    pub(super) guests: u32,
    /// Those of `requests` whose tenants are opportunistic.
    pub(super) opportunists: u32,
    /// Instances with work, over all models.
    pub(super) busy_instances: u32,
    pub(super) right_of_way: Option<RightOfWay>,
    pub(super) overlap: Overlap,
    pub(super) gpus_in_use: Rate,
    /// When it was last sent work beside another model's.
    pub(super) mixed_at: Option<Time>,
    pub(super) hosts_trial: bool,
    /// Removed by the caller, and kept only for its work in flight.
    pub(super) retired: bool,
}

/// Of the tenants with work on a server, the one that has had the least. Queues share out one
/// model's time, and this makes the server's other models give way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RightOfWay {
    pub tenant: TenantId,
    pub(super) model: ModelId,
    /// It ends with it.
    pub(super) permit: PermitId,
}

impl Server {
    /// Whether a tenant's request for `lane` must leave the server to other tenants for now.
    #[inline]
    pub fn is_left_to_others(
        &self,
        now: Time,
        (model_id, model): (ModelId, &Model),
        lane: &Lane,
        tenant: TenantId,
        tenants: &SlotMap<TenantId, Tenant>,
    ) -> bool {
        if tenants[tenant].spec.opportunistic {
            return self.requests - self.opportunists >= self.spec.gpus.max(1);
        }
        // Within one model, its queue has settled whose turn it is.
        self.right_of_way.is_some_and(|holder| {
            holder.tenant != tenant
                && holder.model != model_id
                && self.busy_instances.saturating_sub(lane.busy_instances())
                    >= self.spec.gpus.max(1)
                && tenants[tenant].yields_to(
                    &tenants[holder.tenant],
                    now,
                    lane.pool,
                    model.lanes.len(),
                )
        })
    }

    /// Call it before `busy_instances` changes. Returns the integral of the crowding so far.
    pub(super) fn note_crowding(&mut self, now: Time) -> f64 {
        self.overlap.advance(now, f64::from(self.busy_instances) * self.per_gpu)
    }

    /// Seconds per GPU of the work of other models.
    pub fn work_beside(&self, lane: &Lane) -> f64 {
        (self.work - lane.work) * self.per_gpu
    }

    /// Whether no other model has competed with `lane` of late.
    pub fn is_devoted_to(&self, now: Time, lane: &Lane) -> bool {
        self.requests == lane.requests && self.mixed_at.is_none_or(|at| now.since(at) > MIXED_FOR)
    }

    pub fn is_starving(&self) -> bool {
        self.requests - self.guests < self.spec.gpus.max(1)
    }
}
