//! One tenant's requests in one queue.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use crate::{RequestId, Time};

/// A place in line: the caller's turn, and a number that breaks ties.
type Place = (u64, u64);
/// The caller, the priority, and the order of arrival.
pub type Rank = (u64, u64, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub id: RequestId,
    pub rank: Rank,
    pub size: f64,
    pub since: Time,
    /// How far it moves its caller's turn: its time, in units of size.
    pub cost: u32,
}

/// Callers take turns by cost, as in start-time fair queueing. Priority decides only which of a
/// caller's requests takes the caller's next place, so nobody gains on others by it.
#[derive(Debug, Default)]
pub struct Line {
    entries: BTreeMap<Place, Entry>,
    /// Requests predicted to miss their deadlines. They would spoil those behind them in line.
    /// Keyed by order of arrival.
    late: BTreeMap<u64, Entry>,
    size: f64,
    /// The turn that is being served.
    turn: u64,
    /// Those that wait, or whose next turn is ahead.
    callers: HashMap<u64, Caller>,
    /// The size at which `callers` is next cleaned.
    prune_at: usize,
}

#[derive(Debug, Default)]
struct Caller {
    /// By priority and order of arrival.
    places: BTreeMap<(u64, u64), Place>,
    next: u64,
    /// Turns that withdrawn requests left, with their costs. The caller's next requests take them,
    /// or a caller whose requests time out would never reach the front.
    vacant: VecDeque<(u64, u32)>,
}

/// Why a request leaves its line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Dispatched,
    Withdrawn,
}

impl Line {
    pub fn len(&self) -> usize {
        self.entries.len() + self.late.len()
    }

    pub fn has_only_late(&self) -> bool {
        self.entries.is_empty()
    }

    /// The total size, without late requests.
    pub fn size(&self) -> f64 {
        self.size
    }

    /// A request that `returns` from a server has had its turn, and goes to the front.
    pub fn push(&mut self, entry: Entry, returns: bool) {
        if self.callers.len() > self.prune_at {
            self.callers.retain(|_, caller| caller.next > self.turn || !caller.places.is_empty());
            self.prune_at = 16 + 2 * self.callers.len();
        }
        let (caller, priority, arrival) = entry.rank;
        let caller = self.callers.entry(caller).or_default();
        let mut place = (0, arrival);
        if !returns {
            caller.next = self.turn.max(caller.next);
            let (own, paid) = caller.vacant.pop_front().unwrap_or((caller.next, 0));
            place.0 = self.turn.max(own);
            caller.next = (caller.next + u64::from(entry.cost)).saturating_sub(paid.into());
        }
        // Swaps leave requests in places that were made for others.
        while self.entries.entry(place).or_insert(entry).rank != entry.rank {
            place.1 += 1;
        }
        caller.places.insert((priority, arrival), place);
        self.size += entry.size;
    }

    pub fn remove(&mut self, (caller, priority, arrival): Rank, exit: Exit) -> Option<Entry> {
        let caller = self.callers.get_mut(&caller);
        let found = caller.and_then(|it| Some((it.places.remove(&(priority, arrival))?, it)));
        let Some((place, caller)) = found else { return self.late.remove(&arrival) };
        let first = self.entries.first_entry().filter(|first| *first.key() == place);
        let is_first = first.is_some();
        let entry = match first {
            Some(first) => first.remove(),
            None => self.entries.remove(&place)?,
        };
        self.size = if self.entries.is_empty() { 0.0 } else { self.size - entry.size };
        match exit {
            Exit::Dispatched if is_first => self.turn = self.turn.max(place.0),
            Exit::Withdrawn if place.0 >= self.turn => {
                caller.vacant.push_back((place.0, entry.cost))
            }
            _ => {}
        }
        if self.entries.is_empty() {
            self.callers.clear();
        }
        Some(entry)
    }

    pub fn mark_late(&mut self, rank: Rank) {
        if let Some(entry) = self.remove(rank, Exit::Withdrawn) {
            self.late.insert(rank.2, entry);
        }
    }

    /// Gives the first place to the most urgent request of the caller that holds it.
    pub fn promote(&mut self) {
        let Some((&first, &holder)) = self.entries.first_key_value() else { return };
        let Some(caller) = self.callers.get_mut(&holder.rank.0) else { return };
        let Some((&most_urgent, &place)) = caller.places.first_key_value() else { return };
        if place != first
            && let Some(urgent) = self.entries.insert(place, holder)
        {
            self.entries.insert(first, urgent);
            caller.places.insert(most_urgent, first);
            caller.places.insert((holder.rank.1, holder.rank.2), place);
        }
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry> + ExactSizeIterator + Clone {
        self.entries.values().copied()
    }

    /// The late request with the most time left, if deadlines are alike.
    pub fn newest_late(&self) -> Option<Entry> {
        self.late.last_key_value().map(|(_, entry)| *entry)
    }

    /// The request that is next, or else the late one that has waited longest.
    pub fn first(&self) -> Option<Entry> {
        let Some(holder) = self.entries().next() else { return self.late.values().next().copied() };
        let (_, place) = self.callers.get(&holder.rank.0)?.places.first_key_value()?;
        self.entries.get(place).copied()
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.entries.values().chain(self.late.values()).map(|entry| entry.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_request_takes_a_place_that_is_held() {
        let entry = |priority, arrival| Entry {
            id: RequestId::default(),
            rank: (0, priority, arrival),
            size: 1.0,
            since: Time(0),
            cost: 1,
        };
        let (mut line, urgent) = (Line::default(), entry(1, 2));
        line.push(entry(9, 1), true);
        line.push(urgent, true);
        line.promote();
        line.remove(urgent.rank, Exit::Dispatched);
        line.push(urgent, true);
        line.push(entry(9, 3), false);
        assert_eq!(line.entries().map(|entry| entry.rank.2).collect::<Vec<_>>(), [1, 2, 3]);
    }
}
