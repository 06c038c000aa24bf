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
    /// When it will be free: by direction for the bytes that have passed, and for the messages that
    /// have been given a turn.
    free_at: [Mutex<Instant>; 3],
}

#[derive(Clone, Copy)]
pub enum Direction {
    Sent,
    Received,
}

const TURNS: usize = 2;

/// What one message took of the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Passage {
    pub seconds: f64,
    pub has_waited: bool,
}

impl Wire {
    pub fn new(bytes_per_second: f64) -> Wire {
        Wire { bytes_per_second, free_at: [(); 3].map(|()| Instant::now().into()) }
    }

    pub fn largest_write(&self) -> usize {
        ((self.bytes_per_second * BURST.as_secs_f64()) as usize).max(1500)
    }

    /// Returns when the bytes begin and end.
    fn book(&self, clock: usize, bytes: usize) -> (Instant, Instant) {
        let (mut free_at, now) = (self.free_at[clock].lock(), Instant::now());
        let begins = (*free_at).max(now.checked_sub(BURST).unwrap_or(now));
        *free_at = begins + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        (begins, *free_at)
    }

    /// Counts bytes that have passed. Returns when more may.
    pub fn spend(&self, direction: Direction, bytes: usize) -> Instant {
        self.book(direction as usize, bytes).1
    }

    /// Waits until the messages before this one have had their time. The backlog then stays in the
    /// scheduler, and not in the connections.
    pub async fn take_turn(&self, bytes: usize) -> Passage {
        let (begins, ends) = self.book(TURNS, bytes + OVERHEAD);
        let due = begins.max(*self.free_at[Direction::Received as usize].lock());
        let has_waited = due > Instant::now();
        if has_waited {
            sleep_until(due).await;
        }
        Passage { seconds: (ends - begins).as_secs_f64(), has_waited }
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
}
