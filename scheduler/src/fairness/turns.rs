//! The walk down the tree, to the first request that a server could take.

use std::cell::Cell;

use slotmap::Key;

use super::Tree;
use crate::{NodeId, QueueId, RequestId, Time};

#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub request: RequestId,
    pub queue: QueueId,
    /// It may go only to pools that are exempt from caps.
    pub is_capped: bool,
    /// It goes on a guarantee, or to keep its line from starving.
    pub is_favoured: bool,
}

/// The queues that may find a server.
pub struct Wanted<'a> {
    /// Their bits: for those within their caps, and for those at theirs.
    pub masks: [u128; 2],
    /// Queues share bits, so this has the last word. It is told whether the line is capped.
    pub accepts: &'a dyn Fn(QueueId, bool) -> bool,
    /// Lowered to the time at which a node that was passed over is within its cap again.
    pub uncapped_at: &'a Cell<Time>,
}

pub fn mask_of(queue: QueueId) -> u128 {
    1 << (queue.data().as_ffi() % 128)
}

impl Tree {
    pub fn turn(&self, now: Time, wanted: &Wanted) -> Option<Turn> {
        let mut favoured = self.favoured.iter().take_while(|(from, _)| *from <= now);
        let turn =
            favoured.find_map(|&(_, id)| self.walk(now, id, wanted, self.is_capped(now, id)));
        turn.map(|it| Turn { is_favoured: true, ..it }).or_else(|| self.turn_by_share(now, wanted))
    }

    pub fn turn_by_share(&self, now: Time, wanted: &Wanted) -> Option<Turn> {
        self.nodes[self.root].children.iter().find_map(|&(_, id)| self.walk(now, id, wanted, false))
    }

    fn walk(&self, now: Time, id: NodeId, wanted: &Wanted, mut is_capped: bool) -> Option<Turn> {
        let node = &self.nodes[id];
        let is_wanted = |is_capped| node.queues.get() & wanted.masks[usize::from(is_capped)] != 0;
        if let Some(limits) =
            node.limits.as_ref().filter(|it| is_wanted(false) && it.is_capped(now))
        {
            wanted.uncapped_at.set(wanted.uncapped_at.get().min(limits.resumes_at));
            is_capped = true;
        }
        if !is_wanted(is_capped) {
            return None;
        }
        if let Some((_, &request)) = node.requests.first_key_value() {
            let turn = Turn { request, queue: node.queue, is_capped, is_favoured: false };
            return (wanted.accepts)(node.queue, is_capped).then_some(turn);
        }
        let mut queues = 0;
        for &(_, child) in &node.children {
            if let Some(turn) = self.walk(now, child, wanted, is_capped) {
                return Some(turn);
            }
            queues |= self.nodes[child].queues.get();
        }
        node.queues.set(queues);
        None
    }

    /// `None` also for a line that has been forgotten.
    pub fn next_in(&self, now: Time, line: NodeId) -> Option<RequestId> {
        let (_, &request) = self.nodes.get(line)?.requests.first_key_value()?;
        (!self.is_capped(now, line)).then_some(request)
    }

    /// The first request of each line under the node, in the order of their turns.
    pub fn heads(&self, id: NodeId) -> Box<dyn Iterator<Item = RequestId> + '_> {
        let node = &self.nodes[id];
        let below = node.children.iter().flat_map(|&(_, child)| self.heads(child));
        Box::new(node.requests.values().take(1).copied().chain(below))
    }

    /// Whether another tenant or group that waits has had less.
    pub fn is_behind_others(&self, id: NodeId) -> bool {
        self.path(id).any(|id| {
            let first = self.nodes[self.parent(id)].children.first();
            first.is_some_and(|(place, _)| place.0 < self.nodes[id].place.0)
        })
    }
}
