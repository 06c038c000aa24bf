//! Whose turn it is: one tree of groups, tenants, callers, and each caller's line for each queue.
//!
//! A node's time is its work so far over its weight. Among siblings that wait, the least goes next.

mod leveling;
mod limits;
#[cfg(test)]
mod tests;
mod turns;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    iter::successors,
};

use foldhash::HashMap;
pub use limits::{Charge, Limits};
use slotmap::{Key, SlotMap};
pub use turns::{Turn, Wanted, mask_of};

use crate::{NodeId, QueueId, RequestId, Time, tuning::CREDIT};

/// Picoseconds of work per unit of weight.
type Virtual = i128;
/// The priority, and the order of arrival.
pub type Rank = (u64, u64);

#[derive(Debug)]
pub struct Tree {
    nodes: SlotMap<NodeId, Node>,
    pub root: NodeId,
    /// Callers and lines, which are made when needed, by their parents.
    branches: HashMap<(NodeId, u64), NodeId>,
    prune_at: usize,
    /// Nodes that go before their turn, from the time given.
    favoured: BTreeSet<(Time, NodeId)>,
    /// Nodes of which a child has been served since they were last levelled.
    uneven: Vec<NodeId>,
    /// Seconds of work that a node may catch up on.
    pub credit: f64,
    tickets: u64,
}

#[derive(Debug, Default)]
struct Node {
    parent: NodeId,
    /// Groups and tenants have them.
    limits: Option<Box<Limits>>,
    waiting: usize,
    running: u32,
    /// The second part keeps equals in the order in which they came.
    place: (Virtual, u64),
    /// How far it has rightly run ahead since it was last served in its turn.
    lead: Virtual,
    /// By how much its finished requests cost more than they were charged. Its next turn bears it.
    correction: f64,
    favoured_from: Option<Time>,
    /// Its children that wait, and the time among them that is being served.
    children: BTreeSet<((Virtual, u64), NodeId)>,
    clock: Virtual,
    is_uneven: bool,
    /// Has the bit of every queue that something below it waits in, and perhaps others.
    queues: Cell<u128>,
    /// Only a line has these.
    queue: QueueId,
    requests: BTreeMap<Rank, RequestId>,
}

impl Node {
    fn scale(&self, work: f64) -> Virtual {
        let weight = self.limits.as_ref().map_or(1.0, |limits| limits.spec.weight);
        ((work / weight * 1e12) as i64).into()
    }
}

impl Default for Tree {
    fn default() -> Tree {
        let mut nodes = SlotMap::default();
        let (root, (branches, prune_at, favoured, uneven, tickets)) =
            (nodes.insert(Node::default()), Default::default());
        Tree { nodes, root, branches, prune_at, favoured, uneven, credit: CREDIT, tickets }
    }
}

impl Tree {
    /// A group or a tenant.
    pub fn add(&mut self, limits: Limits) -> NodeId {
        let (parent, limits) = (self.root, Some(limits.into()));
        self.nodes.insert(Node { parent, limits, ..Node::default() })
    }

    /// Nothing may be waiting or running under it.
    pub fn remove(&mut self, id: NodeId) {
        self.nodes.remove(id);
    }

    pub fn limits(&self, id: NodeId) -> Option<&Limits> {
        self.nodes.get(id)?.limits.as_deref()
    }

    pub fn change_limits(&mut self, id: NodeId, change: impl FnOnce(&mut Limits)) {
        if let Some(limits) = self.nodes.get_mut(id).and_then(|node| node.limits.as_deref_mut()) {
            change(limits);
            self.review_favour(id);
        }
    }

    /// The node and those above it, without the root.
    pub fn path(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        successors(Some(id), |&id| Some(self.nodes[id].parent)).take_while(|&id| id != self.root)
    }

    pub fn limits_above(&self, id: NodeId) -> impl Iterator<Item = &Limits> {
        self.path(id).filter_map(|id| self.limits(id))
    }

    pub fn is_capped(&self, now: Time, id: NodeId) -> bool {
        self.limits_above(id).any(|limits| limits.is_capped(now))
    }

    pub fn parent(&self, id: NodeId) -> NodeId {
        self.nodes[id].parent
    }

    /// The requests that wait and run under it.
    pub fn load(&self, id: NodeId) -> (usize, u32) {
        (self.nodes[id].waiting, self.nodes[id].running)
    }

    /// Moves a tenant to a group or to the root, or has it start afresh where it is.
    pub fn move_to(&mut self, id: NodeId, parent: NodeId) {
        let Node { waiting, running, .. } = self.nodes[id];
        self.count(id, -(waiting as isize), -(running as i32));
        let clock = self.nodes[parent].clock;
        let node = &mut self.nodes[id];
        (node.parent, node.place.0, node.correction) = (parent, clock, 0.0);
        self.count(id, waiting as isize, running as i32);
        self.path(id).for_each(|id| self.nodes[id].queues.set(u128::MAX));
    }

    pub fn caller(&mut self, tenant: NodeId, caller: u64) -> NodeId {
        if self.branches.len() > self.prune_at {
            let nodes = &mut self.nodes;
            let is_idle = |node: &Node| node.waiting == 0 && node.running == 0;
            self.branches.retain(|_, &mut id| !is_idle(&nodes[id]) || nodes.remove(id).is_none());
            self.prune_at = 1024 + 2 * self.branches.len();
        }
        self.branch(tenant, caller)
    }

    fn branch(&mut self, parent: NodeId, key: u64) -> NodeId {
        let new = || self.nodes.insert(Node { parent, ..Node::default() });
        *self.branches.entry((parent, key)).or_insert_with(new)
    }

    /// Returns the request's line.
    pub fn push(&mut self, caller: NodeId, queue: QueueId, rank: Rank, id: RequestId) -> NodeId {
        let line = self.branch(caller, queue.data().as_ffi());
        self.nodes[line].queue = queue;
        self.nodes[line].requests.insert(rank, id);
        self.count(line, 1, 0);
        self.path(line)
            .map(|id| &self.nodes[id].queues)
            .for_each(|mask| mask.set(mask.get() | mask_of(queue)));
        line
    }

    /// The line keeps its place, or a caller whose requests time out would never reach the front.
    pub fn pull(&mut self, line: NodeId, rank: Rank) {
        self.nodes[line].requests.remove(&rank);
        self.count(line, -1, 0);
    }

    /// Changes the counts from `id` up, and so who waits.
    fn count(&mut self, mut id: NodeId, waiting: isize, running: i32) {
        loop {
            let node = &mut self.nodes[id];
            let (waited, place, parent) = (node.waiting > 0, node.place, node.parent);
            node.waiting = node.waiting.saturating_add_signed(waiting);
            node.running = node.running.saturating_add_signed(running);
            if id == self.root {
                return;
            }
            if waited != (node.waiting > 0) {
                match waited {
                    true => _ = self.nodes[parent].children.remove(&(place, id)),
                    false => self.enter(id, self.level_time(id)),
                }
                self.review_favour(id);
            }
            id = parent;
        }
    }

    /// A returning node starts level with those that wait, so idleness saves up nothing. One with
    /// work running may just be between two calls.
    fn level_time(&self, id: NodeId) -> Virtual {
        let node = &self.nodes[id];
        let credit = if node.running > 0 { node.scale(self.credit) } else { 0 };
        node.place.0.max(self.nodes[node.parent].clock - credit)
    }

    fn enter(&mut self, id: NodeId, time: Virtual) {
        self.tickets += 1;
        let node = &mut self.nodes[id];
        node.place = (time, self.tickets);
        let (place, parent) = (node.place, node.parent);
        self.nodes[parent].children.insert((place, id));
    }

    /// Charges a request that is sent, to `id` and all above it. It has been pulled.
    pub fn start(&mut self, now: Time, mut id: NodeId, charge: &Charge, is_in_turn: bool) {
        while id != self.root {
            let node = &self.nodes[id];
            let (place, parent, waits) = (node.place, node.parent, node.waiting > 0);
            let begins = if waits { place.0 } else { self.level_time(id) };
            let above = &mut self.nodes[parent];
            let first = above.children.first().map_or(begins, |(first, _)| first.0.min(begins));
            above.clock = above.clock.max(first);
            if waits {
                above.children.remove(&(place, id));
            }
            if !std::mem::replace(&mut above.is_uneven, true) {
                self.uneven.push(parent);
            }

            let node = &mut self.nodes[id];
            let work = charge.work + std::mem::take(&mut node.correction);
            let advance = node.scale(work).max(1);
            node.correction = work.min(0.0);
            node.lead = advance + if is_in_turn { 0 } else { node.lead };
            (node.running, node.place.0) = (node.running + 1, begins + advance);
            node.limits.iter_mut().for_each(|limits| limits.spend(now, charge, charge.seconds));
            if waits {
                self.enter(id, begins + advance);
            }
            self.review_favour(id);
            id = parent;
        }
        self.nodes[id].running += 1;
    }

    /// Replaces what was `charged` by what the request did `cost`.
    pub fn finish(&mut self, now: Time, mut id: NodeId, charged: &Charge, cost: &Charge) {
        while let Some(node) = self.nodes.get_mut(id) {
            node.running -= 1;
            node.correction += cost.work - charged.work;
            let parent = node.parent;
            if let Some(limits) = &mut node.limits {
                limits.spend(now, charged, cost.seconds - charged.seconds);
                limits.gpus.add(now, cost.seconds);
                self.review_favour(id);
            }
            id = parent;
        }
    }

    /// A node is favoured while it waits and has had less than its guarantee.
    fn review_favour(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let limits =
            node.limits.as_ref().filter(|limits| node.waiting > 0 && limits.spec.guarantee > 0.0);
        self.favour(id, limits.map(|limits| limits.owed_from()));
    }

    fn favour(&mut self, id: NodeId, from: Option<Time>) {
        let before = std::mem::replace(&mut self.nodes[id].favoured_from, from);
        if before != from {
            before.inspect(|&at| _ = self.favoured.remove(&(at, id)));
            self.favoured.extend(from.map(|at| (at, id)));
        }
    }
}
