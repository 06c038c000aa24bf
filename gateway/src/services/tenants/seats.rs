//! Keeps one tenant, or one address, from taking every connection.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use parking_lot::Mutex;
use tidegate_scheduler::TenantId;

/// An occupant may have this many times the connections that are still free: four fifths, if alone.
const TIMES_FREE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Occupant {
    /// It has shown no identity yet.
    Source(IpAddr),
    Tenant(TenantId),
}

#[derive(Default)]
pub struct Seats(Mutex<State>);

#[derive(Default)]
struct State {
    total: usize,
    held: HashMap<Occupant, usize>,
}

/// One connection's place in the count.
pub struct Seat {
    seats: Arc<Seats>,
    occupant: Option<Occupant>,
}

impl Seats {
    pub fn seat(self: &Arc<Self>) -> Seat {
        Seat { seats: self.clone(), occupant: None }
    }

    pub fn held_by(&self, occupant: Occupant) -> usize {
        self.0.lock().held.get(&occupant).copied().unwrap_or(0)
    }
}

impl State {
    fn leave(&mut self, occupant: Option<Occupant>) {
        let Some((occupant, held)) =
            occupant.and_then(|occupant| Some((occupant, self.held.get_mut(&occupant)?)))
        else {
            return;
        };
        (self.total, *held) = (self.total - 1, *held - 1);
        if *held == 0 {
            self.held.remove(&occupant);
        }
    }
}

impl Seat {
    /// Of `limit` connections in all, the occupant may have its fair part, up to `most`.
    /// If it has that already, returns how many that is.
    pub fn give_to(
        &mut self,
        occupant: Occupant,
        limit: usize,
        most: Option<usize>,
    ) -> Result<(), usize> {
        if self.occupant == Some(occupant) {
            return Ok(());
        }
        let mut state = self.seats.0.lock();
        let held = state.held.get(&occupant).copied().unwrap_or(0);
        let free = limit.saturating_sub(state.total - usize::from(self.occupant.is_some()));
        if held >= free.saturating_mul(TIMES_FREE).min(most.unwrap_or(usize::MAX)) {
            return Err(held);
        }
        state.leave(self.occupant.replace(occupant));
        state.total += 1;
        state.held.insert(occupant, held + 1);
        Ok(())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.occupant.is_some() {
            self.seats.0.lock().leave(self.occupant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flooder_leaves_room_for_the_next() {
        let seats = Arc::<Seats>::default();
        let flood = |host: u8| {
            let take = || {
                let mut seat = seats.seat();
                seat.give_to(Occupant::Source([192, 0, 2, host].into()), 100, None)
                    .ok()
                    .map(|()| seat)
            };
            std::iter::from_fn(take).collect::<Vec<_>>()
        };
        let floods = [1, 2, 3].map(flood);
        assert_eq!(floods.each_ref().map(Vec::len), [80, 16, 4]);
        drop(floods);
        assert_eq!(flood(1).len(), 80);
    }
}
