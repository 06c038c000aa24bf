//! One tenant's requests in one queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    hint::black_box,
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::caller::{Caller, Place};
use crate::{RequestId, Time};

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
/// caller's requests takes the caller's next turn, so nobody gains on others by it.
///
/// It is the callers that are kept in order, so a flood of requests does not make a turn dearer.
#[derive(Debug, Default)]
pub struct Line {
    /// Requests that are back from a server. They have had their turn, and go first.
    returned: ByArrival,
    /// The callers that wait.
    order: BTreeSet<(Place, u64)>,
    /// Those that wait, or whose next turn is ahead.
    callers: HashMap<u64, Caller>,
    /// Requests predicted to miss their deadlines. They would spoil those behind them in line.
    late: ByArrival,
    on_time: usize,
    size: f64,
    /// The turn that is being served.
    turn: u64,
    /// The turn at which the line ends, and whose requests reach that far.
    end: (u64, u64),
    /// The size at which `callers` is next cleaned.
    prune_at: usize,
}

type ByArrival = BTreeMap<u64, Entry>;

/// Why a request leaves its line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Dispatched,
    Withdrawn,
}

impl Line {
    pub fn len(&self) -> usize {
        self.on_time + self.late.len()
    }

    /// The number of requests that are not late.
    pub fn on_time(&self) -> usize {
        self.on_time
    }

    /// The total size, without late requests.
    pub fn size(&self) -> f64 {
        self.size
    }

    pub fn push(&mut self, entry: Entry, returns: bool) {
        let (id, _, arrival) = entry.rank;
        self.on_time += 1;
        self.size += entry.size;
        if returns {
            self.returned.insert(arrival, entry);
            return;
        }
        if self.callers.len() > self.prune_at {
            self.callers.retain(|_, caller| caller.end() > self.turn || caller.first().is_some());
            self.prune_at = 16 + 2 * self.callers.len();
        }
        let caller = self.callers.entry(id).or_default();
        if caller.push(entry, self.turn) {
            self.order.insert((caller.place, id));
        }
        if caller.end() >= self.end.0 {
            self.end = (caller.end(), id);
        }
    }

    pub fn remove(&mut self, rank: Rank, exit: Exit) -> Option<Entry> {
        if let Some(late) = self.late.remove(&rank.2) {
            return Some(late);
        }
        let entry = self.returned.remove(&rank.2).or_else(|| self.take_from_caller(rank, exit))?;
        self.on_time -= 1;
        self.size -= entry.size;
        if self.on_time == 0 {
            (self.size, self.end) = Default::default();
            self.callers.clear();
        }
        Some(entry)
    }

    fn take_from_caller(&mut self, rank: Rank, exit: Exit) -> Option<Entry> {
        let (id, caller) = (rank.0, self.callers.get_mut(&rank.0)?);
        let place = caller.place;
        let entry = caller.remove(rank, exit)?;
        let next = caller.first().map(|_| caller.place);
        if next != Some(place) {
            if self.order.first() != Some(&(place, id)) {
                self.order.remove(&(place, id));
            } else if self.order.pop_first().is_some() && exit == Exit::Dispatched {
                self.turn = self.turn.max(place.0);
            }
            self.order.extend(next.map(|place| (place, id)));
        }
        if self.end.1 == id {
            self.end.0 = next.map_or(0, |_| caller.end());
        }
        Some(entry)
    }

    pub fn mark_late(&mut self, rank: Rank) {
        if let Some(entry) = self.remove(rank, Exit::Withdrawn) {
            self.late.insert(rank.2, entry);
        }
    }

    /// The request whose turn it is.
    pub fn next(&self) -> Option<Entry> {
        let returned = self.returned.first_key_value().map(|(_, entry)| *entry);
        returned.or_else(|| self.callers.get(&self.order.first()?.1)?.first())
    }

    /// Reads ahead the next request, its caller's next, and the next caller.
    pub fn preload(&self, request: impl FnOnce(RequestId)) -> Option<()> {
        let mut callers = self.order.iter().map(|(_, id)| &self.callers[id]);
        let caller = callers.next()?;
        request(caller.first()?.id);
        black_box((caller.rest().next(), callers.next().map(|it| (it.first(), it.end()))));
        Some(())
    }

    /// Those that are not late, in the order of their turns. It is meant for the first few.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut order = self.order.iter().peekable();
        // The next request of each caller that has had a turn.
        let mut begun = SmallVec::<[(Place, Entry, _); 8]>::new();
        let in_turns = std::iter::from_fn(move || {
            let again = (0..begun.len()).min_by_key(|&index| begun[index].0);
            let is_sooner = |new: &&(Place, u64)| again.is_none_or(|index| new.0 < begun[index].0);
            let ((turn, _), entry, mut rest) = match order.next_if(is_sooner) {
                Some((place, id)) => {
                    let caller = &self.callers[id];
                    (*place, caller.first()?, caller.rest())
                }
                None => begun.swap_remove(again?),
            };
            if let Some(next) = rest.next() {
                begun.push(((turn + u64::from(entry.cost), next.rank.2), next, rest));
            }
            Some(entry)
        });
        self.returned.values().copied().chain(in_turns)
    }

    /// The last that is not late. Once requests have left out of turn, it may be an earlier one.
    pub fn last(&self) -> Option<Entry> {
        let ids = self.order.last().map(|&(_, id)| id).into_iter().chain([self.end.1]);
        let lasts = ids.filter_map(|id| self.callers.get(&id)?.last());
        let last = lasts.max_by_key(|&(place, _)| place).map(|(_, entry)| entry);
        last.or_else(|| self.returned.values().next_back().copied())
    }

    /// The late request with the most time left, if deadlines are alike.
    pub fn newest_late(&self) -> Option<Entry> {
        self.late.last_key_value().map(|(_, entry)| *entry)
    }

    /// The request that is next, or else the late one that has waited longest.
    pub fn first(&self) -> Option<Entry> {
        self.next().or_else(|| self.late.values().next().copied())
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        let callers = self.order.iter().map(|(_, id)| &self.callers[id]);
        let in_turns = callers.flat_map(|caller| caller.first().into_iter().chain(caller.rest()));
        let others = self.returned.values().chain(self.late.values()).copied();
        others.chain(in_turns).map(|entry| entry.id)
    }
}
