//! Requests in the order of their urgency.

use std::collections::{BTreeMap, VecDeque};

use super::{Entry, Rank};

/// A ring is one cache miss from either end, where a tree is several. It is kept this short so
/// that a change in its middle stays cheap.
const RING: usize = 64;

/// The priority and the order of arrival.
type Urgency = (u64, u64);

#[derive(Debug, Default)]
pub struct Backlog {
    ring: VecDeque<Entry>,
    /// Behind all of the ring.
    overflow: BTreeMap<Urgency, Entry>,
    /// Of all that it has held. What is less urgent still goes to the back without a look.
    least_urgent: Urgency,
}

pub fn urgency(rank: Rank) -> Urgency {
    (rank.1, rank.2)
}

impl Backlog {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Entry> {
        self.ring.iter().chain(self.overflow.values()).copied()
    }

    pub fn insert(&mut self, entry: Entry) {
        let key = urgency(entry.rank);
        self.least_urgent = self.least_urgent.max(key);
        if key < self.least_urgent && self.ring.back().is_some_and(|last| key < urgency(last.rank))
        {
            self.ring.insert(self.ring.partition_point(|it| urgency(it.rank) < key), entry);
            if self.ring.len() > RING {
                self.overflow.extend(self.ring.pop_back().map(|it| (urgency(it.rank), it)));
            }
        } else if self.ring.len() < RING && self.overflow.is_empty() {
            self.ring.push_back(entry);
        } else {
            self.overflow.insert(key, entry);
        }
    }

    pub fn pop_first(&mut self) -> Option<Entry> {
        self.ring.pop_front().or_else(|| Some(self.overflow.pop_first()?.1))
    }

    pub fn remove(&mut self, rank: Rank) -> Option<Entry> {
        match self.ring.binary_search_by_key(&urgency(rank), |entry| urgency(entry.rank)) {
            Ok(index) => self.ring.remove(index),
            Err(_) => self.overflow.remove(&urgency(rank)),
        }
    }
}
