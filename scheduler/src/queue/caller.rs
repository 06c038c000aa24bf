//! One caller's requests in a line.

use super::{
    Entry, Exit, Rank,
    backlog::{Backlog, urgency},
};

/// A turn, and an arrival that breaks ties.
pub type Place = (u64, u64);

#[derive(Debug, Default)]
pub struct Caller {
    /// Of its first request.
    pub place: Place,
    /// The most urgent. Most callers have no more than this one, and so need no allocation.
    first: Option<Entry>,
    rest: Backlog,
    /// The turn that follows all of its requests.
    end: u64,
    /// The cost of those that went before their turn. Its next arrival bears it, since the ones
    /// that they passed could otherwise be put off for good.
    owed: u32,
}

impl Caller {
    pub fn first(&self) -> Option<Entry> {
        self.first
    }

    pub fn rest(&self) -> impl Iterator<Item = Entry> {
        self.rest.iter()
    }

    pub fn last(&self) -> Option<(Place, Entry)> {
        let last = self.rest.iter().next_back().or(self.first)?;
        Some(((self.end - u64::from(self.owed) - u64::from(last.cost), last.rank.2), last))
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// `turn` is being served. Returns whether the caller has joined the line.
    pub fn push(&mut self, mut entry: Entry, turn: u64) -> bool {
        let Some(first) = &mut self.first else {
            self.place = (self.end.max(turn), entry.rank.2);
            (self.first, self.owed) = (Some(entry), 0);
            self.end = self.place.0 + u64::from(entry.cost);
            return true;
        };
        let own = entry.cost.min(u32::MAX - self.owed);
        self.end += u64::from(own);
        entry.cost = own + std::mem::take(&mut self.owed);
        if urgency(entry.rank) < urgency(first.rank) {
            std::mem::swap(first, &mut entry);
        }
        self.rest.insert(entry);
        false
    }

    /// A withdrawal leaves its place as it is, or a caller whose requests time out would never
    /// reach the front.
    pub fn remove(&mut self, rank: Rank, exit: Exit) -> Option<Entry> {
        let is_first = self.first?.rank == rank;
        let entry = match is_first {
            true => std::mem::replace(&mut self.first, self.rest.pop_first()),
            false => self.rest.remove(rank),
        }?;
        match exit {
            Exit::Withdrawn => self.end -= u64::from(entry.cost),
            Exit::Dispatched if is_first => {
                let arrival = self.first.unwrap_or(entry).rank.2;
                self.place = (self.place.0 + u64::from(entry.cost), arrival);
            }
            Exit::Dispatched => self.owed = self.owed.saturating_add(entry.cost),
        }
        Some(entry)
    }
}
