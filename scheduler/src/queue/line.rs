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
    places: BTreeMap<Rank, Place>,
    /// Requests predicted to miss their deadlines. They would spoil those behind them in line.
    /// Keyed by order of arrival.
    late: BTreeMap<u64, Entry>,
    size: f64,
    /// The turn that is being served, and the next of each caller that is ahead of it.
    turn: u64,
    next_turns: HashMap<u64, Turns>,
    /// The size at which `next_turns` is next cleaned.
    prune_at: usize,
}

#[derive(Debug, Default)]
struct Turns {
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
        let mut turn = if returns { 0 } else { self.turn };
        if !returns {
            let turns = self.next_turns.entry(entry.rank.0).or_default();
            turns.next = turn.max(turns.next);
            let (own, paid) = turns.vacant.pop_front().unwrap_or((turns.next, 0));
            turn = turn.max(own);
            turns.next = (turns.next + u64::from(entry.cost)).saturating_sub(paid.into());
        }
        if self.next_turns.len() > self.prune_at {
            self.next_turns.retain(|_, turns| turns.next > self.turn);
            self.prune_at = 16 + 2 * self.next_turns.len();
        }
        // It may find its old place taken by a less urgent request.
        let mut place = (turn, entry.rank.2);
        while returns && self.entries.contains_key(&place) {
            place.1 += 1;
        }
        self.entries.insert(place, entry);
        self.places.insert(entry.rank, place);
        self.size += entry.size;
    }

    pub fn remove(&mut self, rank: Rank, exit: Exit) -> Option<Entry> {
        let Some(place) = self.places.remove(&rank) else { return self.late.remove(&rank.2) };
        let is_first = self.entries.first_key_value().is_some_and(|(first, _)| *first == place);
        let entry = self.entries.remove(&place)?;
        self.size = if self.entries.is_empty() { 0.0 } else { self.size - entry.size };
        match exit {
            Exit::Dispatched if is_first => self.turn = self.turn.max(place.0),
            Exit::Dispatched => {}
            Exit::Withdrawn => {
                let turns = self.next_turns.get_mut(&rank.0).filter(|_| place.0 >= self.turn);
                turns.into_iter().for_each(|turns| turns.vacant.push_back((place.0, entry.cost)));
            }
        }
        if self.entries.is_empty() {
            self.next_turns.clear();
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
        let Some((&rank, &place)) = self.places.range((holder.rank.0, 0, 0)..).next() else {
            return;
        };
        if rank != holder.rank
            && let Some(urgent) = self.entries.insert(place, holder)
        {
            self.entries.insert(first, urgent);
            self.places.insert(rank, first);
            self.places.insert(holder.rank, place);
        }
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry> + Clone {
        self.entries.values().copied()
    }

    /// The late request with the most time left, if deadlines are alike.
    pub fn newest_late(&self) -> Option<Entry> {
        self.late.last_key_value().map(|(_, entry)| *entry)
    }

    /// The request that is next, or else the late one that has waited longest.
    pub fn first(&self) -> Option<Entry> {
        let Some(holder) = self.entries().next() else { return self.late.values().next().copied() };
        let (_, place) = self.places.range((holder.rank.0, 0, 0)..).next()?;
        self.entries.get(place).copied()
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.entries.values().chain(self.late.values()).map(|entry| entry.id)
    }
}
