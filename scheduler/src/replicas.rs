//! How several schedulers divide caps, shares and windows. Each works its own slice out from the
//! same bulletins, so they need no leader.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Pools, Slice, TenantSpec,
    tuning::{AT_CAP, CONTENDED, GROWTH, LEAST_PART, OPPORTUNISM, SHARE_MARGIN},
};

/// One tenant at one replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Presence {
    pub gpus: f64,
    pub is_backlogged: bool,
}

#[derive(Clone)]
pub struct TenantDemand {
    pub spec: TenantSpec,
    pub pools: Pools,
    /// For each replica, this one first.
    pub replicas: Vec<Presence>,
}

impl Presence {
    fn wants(&self) -> f64 {
        if self.is_backlogged { f64::INFINITY } else { GROWTH * self.gpus }
    }
}

impl TenantDemand {
    fn of_group(spec: TenantSpec, members: &[TenantDemand]) -> TenantDemand {
        let mut replicas =
            vec![Presence::default(); members.first().map_or(1, |it| it.replicas.len())];
        for member in members {
            for (sum, own) in replicas.iter_mut().zip(&member.replicas) {
                sum.gpus += own.gpus;
                sum.is_backlogged |= own.is_backlogged;
            }
        }
        let sum =
            |value: fn(Bid) -> f64| members.iter().map(|member| value(member.bid())).sum::<f64>();
        let spec = TenantSpec {
            guarantee: spec.guarantee.max(sum(|bid| bid.least)),
            cap: Some(sum(|bid| bid.most).min(spec.cap.unwrap_or(f64::INFINITY))),
            ..spec
        };
        let pools = Pools(members.iter().fold(0, |bits, it| bits | it.pools.0));
        TenantDemand { spec, pools, replicas }
    }

    fn gpus(&self) -> f64 {
        self.replicas.iter().map(|presence| presence.gpus).sum()
    }

    fn bid(&self) -> Bid {
        let cap = self.spec.cap.unwrap_or(f64::INFINITY);
        let wants = self.replicas.iter().map(Presence::wants).sum::<f64>().min(cap);
        let weight = self.spec.weight * if self.spec.opportunistic { OPPORTUNISM } else { 1.0 };
        Bid { least: self.spec.guarantee.min(wants), most: wants, weight }
    }

    /// This replica's part of `total` GPUs. What nobody wants is spread in proportion to use.
    fn own_part(&self, total: f64) -> f64 {
        let bid = |presence: &Presence| Bid { least: 0.0, most: presence.wants(), weight: 1.0 };
        let bids: Vec<_> = self.replicas.iter().map(bid).collect();
        let level = fill(&bids, total);
        let spare = LEAST_PART * total;
        match bids.iter().map(|bid| bid.at(level)).sum::<f64>() {
            sum if sum < total * 0.999 => {
                (bids[0].at(level) + spare) / (sum + spare * bids.len() as f64)
            }
            sum => (bids[0].at(level) / sum).max(LEAST_PART),
        }
    }
}

struct Bid {
    least: f64,
    most: f64,
    weight: f64,
}

impl Bid {
    fn at(&self, level: f64) -> f64 {
        (self.weight * level).max(self.least).min(self.most)
    }
}

/// The level, per unit of weight, at which the bids add up to `total`.
fn fill(bids: &[Bid], total: f64) -> f64 {
    let (mut low, mut high) = (1e-12f64, 1e18f64);
    for _ in 0..24 {
        let level = (low * high).sqrt();
        let is_short = bids.iter().map(|bid| bid.at(level)).sum::<f64>() < total;
        (low, high) = if is_short { (level, high) } else { (low, level) };
    }
    high
}

/// The slices of tenants, and of groups, each of which has its tenants' indices. `pools` gives the
/// GPUs of a set of pools, and how many of them all replicas use.
pub fn slices(
    tenants: &[TenantDemand],
    groups: &[(TenantSpec, Vec<usize>)],
    pools: impl Fn(Pools) -> (f64, f64),
) -> (Vec<Slice>, Vec<Slice>) {
    let pick =
        |indices: &[usize]| indices.iter().map(|&index| tenants[index].clone()).collect::<Vec<_>>();
    let grouped: BTreeSet<_> = groups.iter().flat_map(|(_, members)| members).collect();
    let alone: Vec<_> = (0..tenants.len()).filter(|index| !grouped.contains(index)).collect();
    let wholes = groups.iter().map(|(spec, members)| TenantDemand::of_group(*spec, &pick(members)));
    let top: Vec<_> = wholes.chain(pick(&alone)).collect();
    let mut of_groups = divide(&top, pools);

    let mut of_tenants = vec![Slice::default(); tenants.len()];
    let mut assign = |indices: &[usize], slices: Vec<(Slice, _)>| {
        indices.iter().zip(slices).for_each(|(&index, (slice, _))| of_tenants[index] = slice);
    };
    assign(&alone, of_groups.split_off(groups.len()));
    for (((_, members), whole), (_, limit)) in groups.iter().zip(&top).zip(&of_groups) {
        assign(members, divide(&pick(members), |_| (limit.unwrap_or(0.0), whole.gpus())));
    }
    (of_tenants, of_groups.into_iter().map(|(slice, _)| slice).collect())
}

/// Among siblings. With each slice come the GPUs that are due at all replicas, if that is a limit.
fn divide(
    tenants: &[TenantDemand],
    pools: impl Fn(Pools) -> (f64, f64),
) -> Vec<(Slice, Option<f64>)> {
    let mut levels = BTreeMap::new();
    let slice = |tenant: &TenantDemand| {
        let contest = levels.entry(tenant.pools.0).or_insert_with(|| {
            let rivals =
                || tenants.iter().filter(|other| other.pools & tenant.pools == tenant.pools);
            let (gpus, in_use) = pools(tenant.pools);
            let total = rivals().map(TenantDemand::gpus).sum::<f64>() + (gpus - in_use).max(0.0);
            let waits_elsewhere = |other: &&TenantDemand| {
                other.replicas[1..].iter().any(|presence| presence.is_backlogged)
                    && other.spec.cap.is_none_or(|cap| other.gpus() < AT_CAP * cap)
            };
            let waiting: Vec<_> = rivals().filter(waits_elsewhere).take(2).collect();
            let level = fill(&rivals().map(TenantDemand::bid).collect::<Vec<_>>(), total);
            (level, if gpus > 0.0 && in_use >= CONTENDED * gpus { waiting } else { Vec::new() })
        });
        let (level, waiting) = &*contest;
        let cap = tenant.spec.cap.unwrap_or(f64::INFINITY);
        let due = Bid { most: f64::INFINITY, ..tenant.bid() }.at(*level).max(tenant.spec.guarantee);
        let has_rival = waiting.iter().any(|other| !std::ptr::eq(*other, tenant));
        let limit = Some(due.min(cap)).filter(|limit| (1e-9..1e9).contains(limit));
        let part = tenant.own_part(limit.unwrap_or(GROWTH * tenant.gpus().max(1.0)));
        let share = has_rival.then(|| (SHARE_MARGIN * due * part).max(1e-3));
        (Slice { part, share, due: (limit.unwrap_or(1.0) * part).max(1e-6) }, limit)
    };
    tenants.iter().map(slice).collect()
}

/// This replica's part of a window. Each replica, this one first, has a number of requests in the
/// servers, and as its weight the GPUs due to the tenants whose work waits for them.
pub fn window_part(replicas: &[(f64, f64)]) -> f64 {
    let sum = |value: fn(&(f64, f64)) -> f64| replicas.iter().map(value).sum::<f64>();
    let (running, weight, (own_running, own_weight)) =
        (sum(|replica| replica.0), sum(|replica| replica.1), replicas[0]);
    // Those without a backlog keep what they use, and the others divide the rest.
    let settled = sum(|replica| if replica.1 > 0.0 { 0.0 } else { replica.0 }) / running.max(1.0);
    let part = match (own_weight > 0.0, weight > 0.0) {
        (true, _) => (1.0 - settled).max(1.0 / replicas.len() as f64) * own_weight / weight,
        (false, true) => GROWTH * (own_running + 1.0) / (running + 1.0),
        (false, false) => 1.0,
    };
    part.clamp(LEAST_PART, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITS: f64 = -1.0;

    /// Each replica's use, which is negative where there is a backlog.
    fn tenant(weight: f64, cap: Option<f64>, gpus: &[f64]) -> TenantDemand {
        let presence = |&gpus: &f64| Presence { gpus: gpus.abs(), is_backlogged: gpus < 0.0 };
        let spec = TenantSpec { weight, cap, ..TenantSpec::default() };
        TenantDemand { spec, pools: Pools(1), replicas: gpus.iter().map(presence).collect() }
    }

    fn rounded(value: f64) -> f64 {
        (value * 100.0).round() / 100.0
    }

    #[test]
    fn a_cap_goes_where_the_work_is() {
        let part = |gpus: [f64; 3]| {
            rounded(slices(&[tenant(1.0, Some(3.0), &gpus)], &[], |_| (10.0, 3.0)).0[0].part)
        };
        assert_eq!([[WAITS, 0.0, 0.0], [0.0, WAITS, 0.0], [WAITS; 3]].map(part), [1.0, 0.02, 0.33]);
        assert_eq!([[WAITS, 0.5, 0.0], [0.5, WAITS, 0.0], [0.0; 3]].map(part), [0.8, 0.2, 0.33]);
    }

    #[test]
    fn a_share_is_enforced_only_for_a_rival_elsewhere_in_a_full_pool() {
        let share = |rival: TenantDemand, gpus| {
            slices(&[tenant(1.0, None, &[-2.0, 0.0]), rival], &[], |_| (gpus, 4.0)).0[0]
                .share
                .map(rounded)
        };
        assert_eq!(share(tenant(3.0, None, &[0.0, -2.0]), 4.0), Some(1.02));
        assert_eq!(share(tenant(3.0, None, &[0.0, -2.0]), 8.0), None);
        assert_eq!(share(tenant(3.0, None, &[-2.0, 0.0]), 4.0), None);
        assert_eq!(share(tenant(3.0, Some(2.0), &[0.0, -2.0]), 4.0), None);
        let elsewhere = TenantDemand { pools: Pools(2), ..tenant(3.0, None, &[0.0, -2.0]) };
        assert_eq!(share(elsewhere, 4.0), None);
    }

    #[test]
    fn a_group_is_one_rival_however_many_tenants_it_has_and_wherever_they_call() {
        let tenants = [[WAITS, 0.0], [0.0, WAITS], [0.0, WAITS], [WAITS, 0.0]]
            .map(|it| tenant(1.0, None, &it));
        let (tenants, groups) =
            slices(&tenants, &[(TenantSpec::default(), vec![1, 2, 3])], |_| (4.0, 4.0));
        assert_eq!([tenants[0], groups[0], tenants[3]].map(|it| rounded(it.due)), [2.0, 1.0, 1.0]);
    }

    #[test]
    fn windows_follow_the_weight_that_waits() {
        assert_eq!(window_part(&[(8.0, 1.0), (0.0, 0.0), (0.0, 0.0)]), 1.0);
        assert_eq!(window_part(&[(4.0, 1.0), (4.0, 3.0)]), 0.25);
        assert_eq!(window_part(&[(6.0, 1.0), (2.0, 0.0)]), 0.75);
        assert_eq!(rounded(window_part(&[(2.0, 0.0), (6.0, 1.0)])), 0.4);
    }
}
