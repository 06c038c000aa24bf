//! Keeps one tenant, or one address, from taking every connection.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use parking_lot::Mutex;
use tidegate_scheduler::TenantId;

/// A holder may have this many times the connections that are still free: four fifths, if alone.
const TIMES_FREE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    /// It has shown no identity yet.
    Source(IpAddr),
    Tenant(TenantId),
}

#[derive(Default)]
pub struct Seats(Mutex<State>);

#[derive(Default)]
struct State {
    total: usize,
    held: HashMap<Holder, usize>,
}

/// One connection's place in the count.
pub struct Seat {
    seats: Arc<Seats>,
    holder: Option<Holder>,
}

impl Seats {
    pub fn seat(self: &Arc<Self>) -> Seat {
        Seat { seats: self.clone(), holder: None }
    }

    pub fn held_by(&self, holder: Holder) -> usize {
        self.0.lock().held.get(&holder).copied().unwrap_or(0)
    }
}

impl State {
    fn leave(&mut self, holder: Option<Holder>) {
        let Some((holder, held)) =
            holder.and_then(|holder| Some((holder, self.held.get_mut(&holder)?)))
        else {
            return;
        };
        (self.total, *held) = (self.total - 1, *held - 1);
        if *held == 0 {
            self.held.remove(&holder);
        }
    }
}

impl Seat {
    /// Of `limit` connections in all, the holder may have its fair part, up to `most`.
    /// If it has that already, returns how many that is.
    pub fn give_to(
        &mut self,
        holder: Holder,
        limit: usize,
        most: Option<usize>,
    ) -> Result<(), usize> {
        if self.holder == Some(holder) {
            return Ok(());
        }
        let mut state = self.seats.0.lock();
        let held = state.held.get(&holder).copied().unwrap_or(0);
        let free = limit.saturating_sub(state.total - usize::from(self.holder.is_some()));
        if held >= free.saturating_mul(TIMES_FREE).min(most.unwrap_or(usize::MAX)) {
            return Err(held);
        }
        state.leave(self.holder.replace(holder));
        state.total += 1;
        state.held.insert(holder, held + 1);
        Ok(())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.holder.is_some() {
            self.seats.0.lock().leave(self.holder);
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
                seat.give_to(Holder::Source([192, 0, 2, host].into()), 100, None)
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
