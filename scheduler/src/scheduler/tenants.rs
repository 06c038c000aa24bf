//! Tenants and groups: their places in the tree, and their limits.

use std::collections::BTreeSet;

use super::Scheduler;
use crate::{
    Membership, NodeId, Pools, Refusal, RequestId, Slice, TenantId, TenantSpec, Time,
    average::Rate,
    fairness::Limits,
    fleet::Model,
    jobs::Door,
    queue::Tier,
    tuning::{CREDIT, CREDIT_GPUS},
};

#[derive(Debug, Default)]
pub struct Tenant {
    pub node: NodeId,
    pub cpu_node: NodeId,
    pub is_opportunistic: bool,
    /// Requests known to the scheduler in any state, and those of them that are queued.
    pub requests: u32,
    pub waiting: usize,
    /// Those that are running out of time, by the seniority of their jobs and then by arrival.
    pub urgent: BTreeSet<(u64, u64, RequestId)>,
    pub door: Door,
    /// Those that have sent a request.
    pub jobs: usize,
    /// When the last request to be sent had arrived.
    front_since: Time,
    /// GPUs in use, by pool index.
    pools: Vec<Rate>,
    /// Removed by the caller, and kept only for its work in flight.
    pub retired: bool,
}

impl Tenant {
    pub fn node_for(&self, model: &Model) -> NodeId {
        if model.is_on_cpu { self.cpu_node } else { self.node }
    }

    pub fn note_arrival(&mut self, now: Time) {
        if self.waiting == 0 {
            self.front_since = now;
        }
        self.waiting += 1;
    }

    pub fn note_dispatch(&mut self, now: Time, waited: f64) {
        self.front_since = now.plus(-waited);
    }

    /// About how long the requests at the front of its lines have waited.
    pub fn wait(&self, now: Time) -> f64 {
        if self.waiting > 0 { now.since(self.front_since) } else { 0.0 }
    }

    pub fn note_use(&mut self, now: Time, pool: u8, seconds: f64) {
        self.pools.resize(self.pools.len().max(usize::from(pool) + 1), Rate::default());
        self.pools[usize::from(pool)].add(now, seconds);
    }

    /// Without those that have only a trace of its work.
    pub fn pools_in_use(&self, now: Time) -> Pools {
        let all: f64 = self.pools.iter().map(|used| used.at(now)).sum();
        let used =
            self.pools.iter().zip(0..).filter(|(used, _)| used.at(now) > 0.01 * all.max(0.1));
        Pools::of(used.map(|(_, pool)| pool))
    }
}

/// Time that is no GPU time is shared out apart, under no cap but one that pauses all work.
fn with_cpu(spec: TenantSpec) -> [TenantSpec; 2] {
    [spec, TenantSpec { guarantee: 0.0, cap: spec.cap.filter(|&cap| cap == 0.0), ..spec }]
}

impl Scheduler {
    fn add_nodes(&mut self, now: Time, spec: TenantSpec) -> [NodeId; 2] {
        let [gpu, cpu] = with_cpu(spec);
        [(gpu, self.usual_slice), (cpu, Slice::default())]
            .map(|(spec, slice)| self.tree.add(Limits::new(now, spec, slice)))
    }

    fn set_limits(&mut self, now: Time, nodes: [NodeId; 2], spec: TenantSpec) {
        for (id, spec) in nodes.into_iter().zip(with_cpu(spec)) {
            if self.tree.limits(id).is_some_and(|limits| limits.whole != spec) {
                self.tree.change_limits(id, |limits| limits.set(now, spec, limits.slice));
                self.tree.move_to(id, self.tree.parent(id));
                if self.tree.load(id).0 > 0 {
                    self.settle_all(now);
                }
            }
        }
    }

    pub fn add_tenant(&mut self, now: Time, spec: TenantSpec) -> TenantId {
        let [node, cpu_node] = self.add_nodes(now, spec);
        let is_opportunistic = spec.opportunistic;
        self.tenants.insert(Tenant { node, cpu_node, is_opportunistic, ..Tenant::default() })
    }

    pub fn set_tenant(&mut self, now: Time, id: TenantId, spec: TenantSpec) {
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        let changes_tier = std::mem::replace(&mut tenant.is_opportunistic, spec.opportunistic)
            != spec.opportunistic;
        let (node, cpu_node) = (tenant.node, tenant.cpu_node);
        if changes_tier && tenant.waiting > 0 {
            for id in self.select(|it| it.request.tenant == id && it.queue().is_some()) {
                self.change_queue(now, id, Tier::Regular);
            }
        }
        self.set_limits(now, [node, cpu_node], spec);
    }

    pub fn set_membership(&mut self, now: Time, id: TenantId, membership: Membership) {
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        tenant.door.bound = membership.hold_jobs_above.map(|bound| bound.as_secs_f64());
        let group = membership.group.and_then(|id| Some([id, *self.groups.get(id)?]));
        let [parent, cpu_parent] = group.unwrap_or([self.tree.root; 2]);
        if self.tree.parent(tenant.node) != parent {
            self.tree.move_to(tenant.node, parent);
            self.tree.move_to(tenant.cpu_node, cpu_parent);
            self.wake_at(Some(now));
        }
        self.admit_jobs(now, id);
    }

    /// Its waiting requests are refused. Those that run may finish.
    pub fn remove_tenant(&mut self, now: Time, id: TenantId) {
        self.set_membership(now, id, Membership::default());
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        tenant.retired = true;
        if tenant.requests > 0 {
            for id in self.select(|it| it.request.tenant == id && it.attempts.is_empty()) {
                self.refuse(now, id, Refusal::NoTenant);
            }
        }
        self.forget_tenant_if_done(id);
    }

    fn forget_tenant_if_done(&mut self, id: TenantId) {
        if let Tenant { retired: true, requests: 0, node, cpu_node, .. } = self.tenants[id] {
            self.tenants.remove(id);
            [node, cpu_node].into_iter().for_each(|node| self.tree.remove(node));
        }
    }

    pub fn add_group(&mut self, now: Time, spec: TenantSpec) -> NodeId {
        let [node, cpu_node] = self.add_nodes(now, spec);
        self.groups.insert(node, cpu_node);
        node
    }

    pub fn set_group(&mut self, now: Time, id: NodeId, spec: TenantSpec) {
        if let Some(&cpu_node) = self.groups.get(id) {
            self.set_limits(now, [id, cpu_node], spec);
        }
    }

    /// Tenants that are still in it stand alone from now on.
    pub fn remove_group(&mut self, id: NodeId) {
        let Some(cpu_node) = self.groups.remove(id) else { return };
        for node in self.tenants.values().flat_map(|tenant| [tenant.node, tenant.cpu_node]) {
            if [id, cpu_node].contains(&self.tree.parent(node)) {
                self.tree.move_to(node, self.tree.root);
            }
        }
        [id, cpu_node].into_iter().for_each(|node| self.tree.remove(node));
    }

    /// This scheduler's part, where several share the servers. `usual` is for those added later.
    pub fn set_slices(
        &mut self,
        now: Time,
        usual: Slice,
        tenants: &[(TenantId, Slice)],
        groups: &[(NodeId, Slice)],
    ) {
        self.usual_slice = usual;
        let tenants =
            tenants.iter().filter_map(|&(id, slice)| Some((self.tenants.get(id)?.node, slice)));
        for (id, slice) in tenants.chain(groups.iter().copied()) {
            self.tree.change_limits(id, |limits| limits.set(now, limits.whole, slice));
        }
        self.settle_all(now);
    }

    /// Shrinks guarantees that the servers cannot meet, and looks after held jobs.
    pub(super) fn review_tenants(&mut self, now: Time) {
        let guarantee = |node| self.tree.limits(node).map_or(0.0, |limits| limits.spec.guarantee);
        let mut below = foldhash::HashMap::<NodeId, f64>::default();
        for tenant in self.tenants.values().filter(|tenant| tenant.requests > 0) {
            *below.entry(self.tree.parent(tenant.node)).or_default() += guarantee(tenant.node);
        }
        // A group's guarantee includes those of its tenants.
        let total: f64 = below.into_iter().map(|(parent, sum)| sum.max(guarantee(parent))).sum();
        let gpus = f64::from(self.gpus());
        self.tree.credit = CREDIT * (gpus / CREDIT_GPUS).max(1.0);
        let (tenants, factor) = (self.tenants.values().map(|it| it.node), (gpus / total).min(1.0));
        for node in tenants.chain(self.groups.keys()).filter(|_| total > 0.0) {
            self.tree.change_limits(node, |limits| limits.shrink_guarantee(now, factor));
        }
        let notable =
            self.tenants.iter().filter(|(_, tenant)| tenant.retired || !tenant.door.is_idle());
        for id in notable.map(|(id, _)| id).collect::<Vec<_>>() {
            let wait = self.tenants[id].wait(now);
            self.tenants[id].door.expire(now, wait);
            self.admit_jobs(now, id);
            self.forget_tenant_if_done(id);
        }
    }
}
