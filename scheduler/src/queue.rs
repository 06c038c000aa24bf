//! Requests that wait for the same servers.

use std::collections::BTreeMap;

use crate::{Affinity, RequestId, Time};

/// Requests that can use the same lanes, so that none blocks behind one that cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub affinity: Affinity,
    /// The smallest batch limit that fits them.
    pub batch_limit: u32,
    pub starts_sequence: bool,
}

/// A place in line: when it was taken, and a number that breaks ties.
pub type Place = (Time, u64);
/// The caller, the priority, and the order of arrival.
pub type Rank = (u64, u64, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub id: RequestId,
    pub rank: Rank,
    pub size: f64,
}

/// Places are served in order. Priority decides only which of a caller's requests takes the
/// caller's next place, so nobody gains on others by it.
#[derive(Debug)]
pub struct Queue {
    pub class: Class,
    line: BTreeMap<Place, Entry>,
    places: BTreeMap<Rank, Place>,
    /// Requests predicted to miss their deadlines. They would spoil those behind them in line.
    /// Keyed by order of arrival.
    late: BTreeMap<u64, Entry>,
    size: f64,
}

impl Queue {
    pub fn new(class: Class) -> Queue {
        let (line, places, late) = Default::default();
        Queue { class, line, places, late, size: 0.0 }
    }

    pub fn len(&self) -> usize {
        self.line.len() + self.late.len()
    }

    /// The total size of the line.
    pub fn size(&self) -> f64 {
        self.size
    }

    pub fn push(&mut self, place: Place, entry: Entry) {
        // A request that returns may find its old place taken by a less urgent one.
        let place = (place.1..)
            .map(|tie| (place.0, tie))
            .find(|p| !self.line.contains_key(p))
            .unwrap_or(place);
        self.line.insert(place, entry);
        self.places.insert(entry.rank, place);
        self.size += entry.size;
    }

    pub fn remove(&mut self, rank: Rank) -> Option<Entry> {
        let Some(place) = self.places.remove(&rank) else { return self.late.remove(&rank.2) };
        let entry = self.line.remove(&place)?;
        self.size = if self.line.is_empty() { 0.0 } else { self.size - entry.size };
        Some(entry)
    }

    pub fn mark_late(&mut self, rank: Rank) {
        if let Some(entry) = self.remove(rank) {
            self.late.insert(rank.2, entry);
        }
    }

    /// Gives the first place to the most urgent request of the caller that holds it.
    pub fn promote(&mut self) {
        let Some((&first, &holder)) = self.line.first_key_value() else { return };
        let Some((&rank, &place)) = self.places.range((holder.rank.0, 0, 0)..).next() else {
            return;
        };
        if rank != holder.rank
            && let Some(urgent) = self.line.insert(place, holder)
        {
            self.line.insert(first, urgent);
            self.places.insert(rank, first);
            self.places.insert(holder.rank, place);
        }
    }

    pub fn oldest(&self) -> Option<Place> {
        self.line.first_key_value().map(|(place, _)| *place)
    }

    pub fn line(&self) -> impl DoubleEndedIterator<Item = (Time, Entry)> + Clone {
        self.line.iter().map(|(place, entry)| (place.0, *entry))
    }

    /// The late request with the most time left, if deadlines are alike.
    pub fn newest_late(&self) -> Option<Entry> {
        self.late.last_key_value().map(|(_, entry)| *entry)
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.line.values().chain(self.late.values()).map(|entry| entry.id)
    }
}
