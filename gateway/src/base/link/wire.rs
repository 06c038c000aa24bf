//! A pool's `bandwidth`, which all connections to it share.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// What may be caught up on after a late timer, and the most that is written at once.
const BURST: Duration = Duration::from_millis(10);
/// About what a call's headers and frames take.
const OVERHEAD: usize = 100;

#[derive(Debug)]
pub struct Wire {
    /// Each way.
    pub bytes_per_second: f64,
    /// By direction: when the bytes that have passed will have had their time.
    free_at: [Mutex<Instant>; 2],
    /// The same for the messages that have had a turn. The others wait for this lock, in order.
    next_turn: tokio::sync::Mutex<Instant>,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Sent,
    Received,
}

/// What one message took of the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Passage {
    pub seconds: f64,
    pub has_waited: bool,
}

impl Wire {
    pub fn new(bytes_per_second: f64) -> Wire {
        let now = Instant::now();
        Wire { bytes_per_second, free_at: [now.into(), now.into()], next_turn: now.into() }
    }

    pub fn largest_write(&self) -> usize {
        ((self.bytes_per_second * BURST.as_secs_f64()) as usize).max(1500)
    }

    pub fn seconds_for(&self, bytes: usize) -> f64 {
        bytes as f64 / self.bytes_per_second
    }

    fn book(&self, free_at: &mut Instant, bytes: usize) -> Instant {
        let now = Instant::now();
        let begins = (*free_at).max(now.checked_sub(BURST).unwrap_or(now));
        *free_at = begins + Duration::from_secs_f64(self.seconds_for(bytes));
        *free_at
    }

    /// Counts bytes that have passed. Returns when more may.
    pub fn spend(&self, direction: Direction, bytes: usize) -> Instant {
        self.book(&mut self.free_at[direction as usize].lock(), bytes)
    }

    /// Waits until the messages before this one have had their time. The backlog then stays in the
    /// scheduler, and not in the connections. One that is given up while it waits takes no time.
    pub async fn take_turn(&self, bytes: usize) -> Passage {
        let asked = Instant::now();
        let mut next_turn = self.next_turn.lock().await;
        let due = (*next_turn).max(*self.free_at[Direction::Received as usize].lock());
        if due > Instant::now() {
            sleep_until(due).await;
        }
        self.book(&mut next_turn, bytes + OVERHEAD);
        Passage { seconds: self.seconds_for(bytes + OVERHEAD), has_waited: due > asked }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn turns_follow_the_rate_and_idleness_saves_up_nothing() {
        let wire = Wire::new(1e6);
        tokio::time::sleep(Duration::from_secs(60)).await;
        let (began, mut waits) = (Instant::now(), Vec::new());
        for _ in 0..11 {
            waits.push(wire.take_turn(100_000 - OVERHEAD).await.has_waited);
        }
        assert_eq!(began.elapsed(), Duration::from_secs(1) - BURST);
        assert!(!waits[0] && waits[1..].iter().all(|&has_waited| has_waited));
    }

    #[tokio::test(start_paused = true)]
    async fn messages_that_are_given_up_leave_no_gap() {
        let (wire, began) = (Wire::new(1e6), Instant::now());
        wire.take_turn(1_000_000 - OVERHEAD).await;
        for _ in 0..5 {
            assert!(tokio::time::timeout(BURST, wire.take_turn(50_000_000)).await.is_err());
        }
        wire.take_turn(1).await;
        assert_eq!(began.elapsed(), Duration::from_secs(1));
    }
}
