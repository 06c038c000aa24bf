//! How many GPUs each pool could put to use.

use std::collections::BTreeMap;

use super::Scheduler;
use crate::{Health, ModelId, PoolStatus, Pools, ServerId, Time, model::Model};

/// Seconds in which waiting work should be cleared.
const HORIZON: f64 = 1.0;
/// Seconds of waiting after which pools that are not preferred are asked for too.
const PATIENCE: f64 = 10.0;

fn members(pools: Pools) -> impl Iterator<Item = u8> {
    (0..Pools::MAX_COUNT as u8).filter(move |&pool| pools.contains(pool))
}

impl Scheduler {
    pub fn gpus_in_use(&self, now: Time, server: ServerId) -> f64 {
        self.servers.get(server).map_or(0.0, |server| server.gpus_in_use.at(now))
    }

    /// For each pool of a model, the requests in it, and the GPUs due to the tenants that wait for it.
    pub fn model_activity(&self, now: Time, id: ModelId) -> BTreeMap<u8, (f64, f64)> {
        let (mut pools, Some(model)) = (BTreeMap::<_, (f64, f64)>::new(), self.models.get(id))
        else {
            return BTreeMap::new();
        };
        for lane in model.lanes.iter().filter(|lane| lane.requests > 0) {
            pools.entry(lane.pool).or_default().0 += f64::from(lane.requests);
        }
        for queue in model.queues.iter().filter(|queue| queue.len() > 0) {
            let tenants = queue.lines().map(|(tenant, _)| &self.tenants[tenant]);
            let eager = tenants.filter(|tenant| {
                !tenant.spec.opportunistic
                    && !tenant.is_bound_by_cap(now)
                    && tenant.spec.cap != Some(0.0)
            });
            let weight: f64 = eager.map(|tenant| tenant.slice.due).sum();
            members(model.pools & queue.class.affinity.allowed)
                .for_each(|pool| pools.entry(pool).or_default().1 += weight);
        }
        pools
    }

    /// By pool index.
    pub fn pools(&self, now: Time) -> [PoolStatus; Pools::MAX_COUNT] {
        let mut pools = [PoolStatus::default(); Pools::MAX_COUNT];
        for server in self.servers.values() {
            let Some(pool) = pools.get_mut(usize::from(server.spec.pool)) else { continue };
            pool.gpus_in_use += server.gpus_in_use.at(now);
            if server.health == Health::Up {
                (pool.servers, pool.gpus) =
                    (pool.servers + 1, pool.gpus.saturating_add(server.spec.gpus.max(1)));
            }
        }
        pools.iter_mut().for_each(|pool| pool.gpus_demanded = pool.gpus_in_use);
        let (mut room, mut awaited) = (BTreeMap::new(), 0);
        for model in self.models.values().filter(|model| model.waiting() > 0) {
            let seconds_per_unit = self.gpu_seconds_per_unit(model);
            for (queue, (id, line)) in
                model.queues.iter().flat_map(|queue| queue.lines().map(move |line| (queue, line)))
            {
                let (tenant, Some(first)) = (&self.tenants[id], line.first()) else { continue };
                let allowed = model.pools & queue.class.affinity.allowed;
                let preferred = allowed & queue.class.affinity.preferred;
                let asked = if preferred == Pools::NONE || now.since(first.since) > PATIENCE {
                    allowed
                } else {
                    preferred
                };
                let cap = tenant.whole.cap.map_or(f64::MAX, |cap| cap * tenant.slice.part);
                let is_served = members(allowed).any(|pool| pools[usize::from(pool)].servers > 0);
                let room = room.entry(id).or_insert(
                    match tenant.spec.opportunistic || is_served && tenant.is_bound_by_cap(now) {
                        true => 0.0,
                        false => (cap - tenant.gpus.at(now)).max(0.0),
                    },
                );
                // No request can use more than one GPU.
                let wanted = (line.size() * seconds_per_unit / HORIZON).min(line.len() as f64)
                    / f64::from(asked.0.count_ones());
                for pool in members(asked) {
                    let is_exempt =
                        self.settings.exempt.contains(pool) && !tenant.spec.opportunistic;
                    let granted = if is_exempt { wanted } else { wanted.min(*room) };
                    *room -= if is_exempt { 0.0 } else { granted };
                    pools[usize::from(pool)].gpus_demanded += granted;
                    awaited |=
                        u64::from(granted > 0.0 || !is_served && (is_exempt || cap > 0.0)) << pool;
                }
            }
        }
        for pool in members(Pools(awaited)).map(usize::from) {
            if pools[pool].servers == 0 {
                pools[pool].gpus_demanded = pools[pool].gpus_demanded.max(1.0);
            }
        }
        // A decaying rate never reaches zero, and an autoscaler would round it up to a server.
        pools
            .iter_mut()
            .for_each(|pool| pool.gpus_demanded = (pool.gpus_demanded * 1e3).round() / 1e3);
        pools
    }

    /// Zero while no server has shown its speed.
    fn gpu_seconds_per_unit(&self, model: &Model) -> f64 {
        let measured = model.lanes.iter().filter(|lane| lane.available && lane.measured);
        let gpus: f64 =
            measured.map(|lane| f64::from(self.servers[lane.server].spec.gpus.max(1))).sum();
        if model.rate > 0.0 { gpus / model.rate } else { 0.0 }
    }
}
