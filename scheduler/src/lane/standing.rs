//! Whether a lane can be trusted with work.

use crate::Time;

/// Failures in a row, of requests that others then served, which take a lane out.
const STRIKES: u32 = 3;
/// Seconds between probations of a lane that is out: the first, doubling to the last.
const EJECTION: (f64, f64) = (1.0, 8.0);
/// Seconds that a lane rests after it turns a request away, likewise.
const PAUSE: (f64, f64) = (0.01, 1.0);

/// After a full queue, one more request is tried each time so many have been served.
const REPLIES_PER_PROBE: f64 = 50.0;

#[derive(Debug, Default)]
pub struct Standing {
    pub served_at: Option<Time>,
    /// Its last answer was a failure.
    pub failing: bool,
    strikes: u32,
    /// Seconds of the current ejection; 0 if the lane is in.
    ejection: f64,
    probation_at: Time,
    pause: f64,
    paused_until: Time,
    /// Requests at which the server's queue was last full. It creeps up again.
    room: Option<f64>,
}

impl Standing {
    pub fn is_ejected(&self) -> bool {
        self.ejection > 0.0
    }

    pub fn is_due_for_probation(&self, now: Time) -> bool {
        self.probation_at <= now
    }

    pub fn ready_at(&self) -> Time {
        self.paused_until
    }

    pub fn most_requests(&self) -> u32 {
        self.room.map_or(u32::MAX, |room| room as u32)
    }

    pub fn served(&mut self, now: Time) {
        let room = self.room.map(|room| room + 1.0 / REPLIES_PER_PROBE);
        *self = Standing { served_at: Some(now), room, ..Standing::default() };
    }

    pub fn strike(&mut self, now: Time) {
        self.strikes += 1;
        if self.strikes >= STRIKES {
            self.eject(now);
        }
    }

    pub fn eject(&mut self, now: Time) {
        if !self.is_ejected() {
            self.ejection = EJECTION.0;
        }
        self.probation_at = now.plus(self.ejection);
    }

    pub fn start_probation(&mut self, now: Time) {
        self.ejection = (2.0 * self.ejection).min(EJECTION.1);
        self.probation_at = now.plus(self.ejection);
    }

    pub fn pause(&mut self, now: Time) {
        // Requests that were sent together are turned away together, and count once.
        if self.paused_until <= now {
            self.pause = (2.0 * self.pause).clamp(PAUSE.0, PAUSE.1);
            self.paused_until = now.plus(self.pause);
        }
    }

    pub fn full(&mut self, now: Time, still_in_flight: u32) {
        self.room = Some(still_in_flight.max(1).into());
        self.pause(now);
    }
}
