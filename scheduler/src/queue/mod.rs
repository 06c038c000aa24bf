//! Requests that wait for the same servers, and whose turn it is.
//!
//! Each tenant has a line, and a virtual time: its work so far, over its weight. The least goes next.

mod backlog;
mod caller;
mod line;
#[cfg(test)]
mod line_tests;

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
pub use line::{Entry, Exit, Line, Rank};
use slotmap::SlotMap;

use crate::{Affinity, Pools, RequestId, TenantId, Time, tenant::Tenant};

/// One more request in a line of this length changes nothing about where its requests should go.
pub const LONG_LINE: usize = 256;
/// Seconds of work that a tenant may catch up on, if its line ran empty while it had work running.
const MAX_LAG: f64 = 0.25;
/// Seconds of work for other queues that count toward one turn in this one. So a tenant that is
/// over its share elsewhere is slowed here, and never stopped.
const MAX_LEAD: f64 = 1.0;
/// A capped line is looked at again this soon, in case of a refund or a new cap.
const LONGEST_PARKING: Duration = Duration::from_millis(100);

/// Requests that can use the same lanes, so that none blocks behind one that cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub affinity: Affinity,
    /// The smallest batch limit that fits them.
    pub batch_limit: u32,
    pub starts_sequence: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Below its guarantee. Such a line is also in one of the others.
    Owed,
    Regular,
    /// May use only pools that are exempt from caps.
    Capped,
    /// Has only late requests.
    Late,
    Opportunistic,
}

/// Nanoseconds of work per unit of weight.
pub type VirtualTime = i128;
/// The last number but one rotates among equals.
type Position = (Tier, VirtualTime, u64, TenantId);

fn virtual_time(work: f64, tenant: &Tenant) -> VirtualTime {
    ((work / tenant.spec.weight * 1e9) as i64).into()
}

#[derive(Debug, Default)]
struct Flow {
    line: Line,
    time: VirtualTime,
    /// The tenant's work in this queue's pools, as far as `time` covers it.
    counted: f64,
    /// Where it stands in `order`, `owed` and `parked`.
    position: Option<Position>,
    owed_from: Option<Time>,
    parked_until: Option<Time>,
}

#[derive(Debug)]
pub struct Queue {
    pub class: Class,
    flows: HashMap<TenantId, Flow>,
    order: BTreeSet<Position>,
    owed: BTreeSet<(Time, TenantId)>,
    parked: BTreeSet<(Time, TenantId)>,
    /// The virtual time that is being served, for other tenants and for opportunistic ones.
    clocks: [VirtualTime; 2],
    /// Added to virtual times, to compare them with those of the model's other queues.
    pub offset: VirtualTime,
    ticket: u64,
    len: usize,
    /// The total size of the regular lines.
    size: f64,
}

impl Queue {
    pub fn new(class: Class) -> Queue {
        let (flows, order, owed, parked, clocks, offset, ticket, len, size) = Default::default();
        Queue { class, flows, order, owed, parked, clocks, offset, ticket, len, size }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn size(&self) -> f64 {
        self.size
    }

    pub fn clock(&self) -> VirtualTime {
        self.clocks[0] + self.offset
    }

    pub fn line(&self, id: TenantId) -> Option<&Line> {
        self.flows.get(&id).map(|flow| &flow.line)
    }

    pub fn lines(&self) -> impl Iterator<Item = (TenantId, &Line)> {
        self.order.iter().map(|&(.., id)| (id, &self.flows[&id].line))
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.lines().flat_map(|(_, line)| line.ids())
    }

    /// Changes a flow, and puts it where it then belongs.
    fn update(
        &mut self,
        id: TenantId,
        tenant: &Tenant,
        change: impl FnOnce(&mut Flow, &mut VirtualTime),
    ) {
        let flow = self.flows.entry(id).or_default();
        let is_regular = |flow: &Flow| matches!(flow.position, Some((Tier::Regular, ..)));
        let (len, size) = (flow.line.len(), if is_regular(flow) { flow.line.size() } else { 0.0 });
        let parked_until = flow.parked_until;
        change(flow, &mut self.clocks[usize::from(tenant.spec.opportunistic)]);

        let waits = flow.line.len() > 0;
        flow.parked_until = flow.parked_until.filter(|_| waits);
        let tier = match flow.parked_until {
            Some(_) => Tier::Capped,
            None if tenant.spec.opportunistic => Tier::Opportunistic,
            None if flow.line.on_time() == 0 => Tier::Late,
            None => Tier::Regular,
        };
        let place = waits.then_some((tier, flow.time));
        if flow.position.map(|(tier, time, ..)| (tier, time)) != place {
            self.ticket += 1;
            let position = place.map(|(tier, time)| (tier, time, self.ticket, id));
            replace(&mut self.order, std::mem::replace(&mut flow.position, position), position);
        }
        let owed_from =
            (is_regular(flow) && tenant.spec.guarantee > 0.0).then(|| tenant.owed_from());
        let entry = |at: Option<Time>| at.map(|at| (at, id));
        replace(
            &mut self.owed,
            entry(std::mem::replace(&mut flow.owed_from, owed_from)),
            entry(owed_from),
        );
        replace(&mut self.parked, entry(parked_until), entry(flow.parked_until));

        self.len = self.len + flow.line.len() - len;
        let grown = if is_regular(flow) { flow.line.size() } else { 0.0 } - size;
        self.size = if self.len == 0 { 0.0 } else { self.size + grown };
    }

    /// `pools` are those in which this queue's requests can run.
    pub fn push(
        &mut self,
        id: TenantId,
        tenant: &Tenant,
        pools: Pools,
        entry: Entry,
        returns: bool,
    ) {
        self.update(id, tenant, |flow, clock| {
            if flow.line.len() == 0 {
                let lag = if tenant.running > 0 { MAX_LAG } else { 0.0 };
                flow.lift(*clock - virtual_time(lag, tenant), tenant, pools);
            }
            flow.line.push(entry, returns);
        });
    }

    pub fn withdraw(&mut self, id: TenantId, tenant: &Tenant, rank: Rank) {
        self.update(id, tenant, |flow, _| {
            flow.line.remove(rank, Exit::Withdrawn);
        });
    }

    /// Takes out a request for which the tenant has just been charged `work`.
    pub fn dispatched(
        &mut self,
        id: TenantId,
        tenant: &Tenant,
        pools: Pools,
        rank: Rank,
        work: f64,
        is_owed: bool,
    ) {
        let is_first = self.order.first().is_some_and(|first| first.3 == id);
        self.update(id, tenant, |flow, clock| {
            flow.line.remove(rank, Exit::Dispatched);
            if is_first {
                *clock = flow.time.max(*clock);
            }
            // Besides this request: corrections of earlier ones, and its work in other queues.
            let total = tenant.work_in(pools);
            let advance =
                (total - std::mem::replace(&mut flow.counted, total)).clamp(0.0, work + MAX_LEAD);
            flow.time += virtual_time(advance, tenant).max(1);
            if is_owed {
                // A guarantee above its share must not run up a debt.
                flow.time = flow.time.min(*clock + virtual_time(work + MAX_LAG, tenant));
            }
        });
    }

    pub fn mark_late(&mut self, id: TenantId, tenant: &Tenant, rank: Rank) {
        self.update(id, tenant, |flow, _| flow.line.mark_late(rank));
    }

    pub fn park(&mut self, now: Time, id: TenantId, tenant: &Tenant, until: Time) {
        self.update(id, tenant, |flow, _| {
            flow.parked_until = Some(until.min(now + LONGEST_PARKING))
        });
    }

    pub fn unparks_at(&self) -> Option<Time> {
        self.parked.first().map(|&(at, _)| at)
    }

    /// Follows a change of the tenant's limits.
    pub fn reconsider(&mut self, id: TenantId, tenant: &Tenant, afresh: bool) {
        if self.flows.contains_key(&id) {
            self.update(id, tenant, |flow, clock| match afresh {
                true => (flow.time, flow.parked_until) = (*clock, None),
                // It comes back by the usual way, and is parked again if need be.
                false => flow.parked_until = flow.parked_until.map(|_| Time::default()),
            });
        }
    }

    /// Brings the lines at the front up to date with time, and with work in other queues.
    pub fn refresh(&mut self, now: Time, tenants: &SlotMap<TenantId, Tenant>, pools: Pools) {
        while let Some(&(_, id)) = self.parked.first().filter(|(at, _)| *at <= now) {
            self.update(id, &tenants[id], |flow, clock| {
                flow.parked_until = None;
                flow.lift(*clock, &tenants[id], pools);
            });
        }
        while let Some(&(_, id)) =
            self.owed.first().filter(|&&(at, id)| at <= now && tenants[id].owed_from() > now)
        {
            self.update(id, &tenants[id], |_, _| {});
        }
    }

    /// The tenants of one tier, in the order of their turns.
    pub fn turns(&self, tier: Tier) -> impl Iterator<Item = (VirtualTime, TenantId)> {
        let from = self.order.range((tier, VirtualTime::MIN, 0, TenantId::default())..);
        from.take_while(move |position| position.0 == tier).map(|&(_, time, _, id)| (time, id))
    }

    pub fn first_owed(&self, now: Time) -> Option<TenantId> {
        self.owed.first().filter(|(at, _)| *at <= now).map(|&(_, id)| id)
    }

    /// Among a model's queues, the least goes first.
    pub fn urgency(&self, now: Time) -> (bool, Option<(Tier, VirtualTime)>) {
        let first = self.order.first().map(|&(tier, time, ..)| {
            (if self.first_owed(now).is_some() { Tier::Owed } else { tier }, time + self.offset)
        });
        (first.is_none(), first)
    }

    /// How far this queue may be ahead of one that it competes with, beyond its first line's turn.
    pub fn limit_lead(&mut self, other_clock: VirtualTime) {
        self.offset -= (self.clock() - other_clock - (MAX_LEAD * 1e9) as VirtualTime).max(0);
    }

    /// Forgets tenants that have nothing in the queue, and no debt to it.
    pub fn prune(&mut self, tenants: &SlotMap<TenantId, Tenant>) {
        self.flows.retain(|&id, flow| {
            flow.line.len() > 0
                || tenants.get(id).is_some_and(|tenant| {
                    tenant.running > 0
                        || flow.time > self.clocks[usize::from(tenant.spec.opportunistic)]
                })
        });
    }
}

impl Flow {
    /// Idleness banks nothing.
    fn lift(&mut self, floor: VirtualTime, tenant: &Tenant, pools: Pools) {
        if self.time <= floor || self.counted == 0.0 {
            (self.time, self.counted) = (self.time.max(floor), tenant.work_in(pools));
        }
    }
}

fn replace<T: Ord + Copy>(set: &mut BTreeSet<T>, old: Option<T>, new: Option<T>) {
    if old != new {
        old.inspect(|old| _ = set.remove(old));
        set.extend(new);
    }
}
