//! The batches that a lane with one instance is believed to run.
//!
//! Times are those at which a request would have to be sent to meet the event in the server.

use crate::{Time, speed::Curve};

/// Requests that run together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Batch {
    pub requests: u32,
    pub rows: u32,
    pub size: f64,
    /// Seconds that its requests had waited when it was opened, in sum.
    pub waited: f64,
}

impl Batch {
    pub fn of(rows: u32, size: f64, waited: f64) -> Batch {
        Batch { requests: 1, rows, size, waited }
    }

    /// Both as one batch, if that has at most `most_rows`.
    pub fn merge(self, other: Batch, most_rows: u32) -> Option<Batch> {
        let rows = self.rows.saturating_add(other.rows);
        (self.requests > 0 && rows <= most_rows).then_some(Batch {
            requests: self.requests + other.requests,
            rows,
            size: self.size + other.size,
            waited: self.waited + other.waited,
        })
    }

    fn after(self, seconds: f64) -> Batch {
        Batch { waited: self.waited + f64::from(self.requests) * seconds, ..self }
    }
}

/// Only the last batch is kept. Each reply from the one before it sets its start right.
#[derive(Debug, Default)]
pub struct Timeline {
    number: u32,
    last: Batch,
    opened_at: Time,
    starts_at: Time,
}

impl Timeline {
    pub fn last_seconds(&self, curve: Curve) -> f64 {
        if self.last.requests > 0 { curve.seconds(self.last.size) } else { 0.0 }
    }

    pub fn ends_at(&self, curve: Curve) -> Time {
        self.starts_at.plus(self.last_seconds(curve))
    }

    /// The batch that a request would join if it were sent now. It may be empty.
    pub fn staged(&self, now: Time) -> Batch {
        if now < self.starts_at {
            self.last.after(now.since(self.opened_at))
        } else {
            Batch::default()
        }
    }

    /// Returns the number of the request's batch.
    pub fn start(&mut self, now: Time, request: Batch, curve: Curve, most_rows: u32) -> u32 {
        match self.staged(now).merge(request, most_rows) {
            Some(merged) => self.last = merged.after(self.opened_at.since(now)),
            None => {
                let (number, starts_at) =
                    (self.number.wrapping_add(1), self.ends_at(curve).max(now));
                *self = Timeline { number, last: request, opened_at: now, starts_at };
            }
        }
        self.number
    }

    /// A request of batch `number` ended `at`, and the lane may have none left.
    pub fn end(&mut self, at: Time, number: u32, is_empty: bool) {
        if is_empty || number == self.number {
            (self.last, self.starts_at) = (Batch::default(), at);
        } else if number.wrapping_add(1) == self.number {
            self.starts_at = at.max(self.opened_at);
        }
    }

    /// A request of batch `number` came back without having run, and others are still there.
    pub fn withdraw(&mut self, number: u32, rows: u32, size: f64) {
        let last = self.last;
        if number == self.number && last.requests > 0 {
            self.last = Batch {
                requests: last.requests - 1,
                rows: last.rows.saturating_sub(rows),
                size: (last.size - size).max(0.0),
                waited: last.waited - last.waited / f64::from(last.requests),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CURVE: Curve = Curve { fixed: 1.0, per_unit: 1.0 };

    fn at(seconds: f64) -> Time {
        Time(0).plus(seconds)
    }

    fn send(timeline: &mut Timeline, seconds: f64, rows: u32) -> u32 {
        timeline.start(at(seconds), Batch::of(rows, rows.into(), 0.0), CURVE, 8)
    }

    #[test]
    fn requests_behind_a_running_batch_merge_up_to_the_limit() {
        let mut timeline = Timeline::default();
        let numbers =
            [(0.0, 4), (1.0, 3), (2.0, 5)].map(|(at, rows)| send(&mut timeline, at, rows));
        assert_eq!(numbers, [1, 2, 2]);
        assert_eq!(
            timeline.staged(at(4.0)),
            Batch { requests: 2, rows: 8, size: 8.0, waited: 5.0 }
        );
        assert_eq!(timeline.ends_at(CURVE), at(5.0 + 9.0));
        assert_eq!(send(&mut timeline, 4.0, 1), 3);
        assert_eq!(timeline.ends_at(CURVE), at(14.0 + 2.0));
    }

    #[test]
    fn a_request_that_was_turned_away_leaves_the_rest_as_it_was() {
        let mut timeline = Timeline::default();
        send(&mut timeline, 0.0, 4);
        let staged = [2, 3].map(|rows| send(&mut timeline, 1.0, rows));
        timeline.withdraw(staged[0], 2, 2.0);
        assert_eq!(timeline.ends_at(CURVE), at(5.0 + 4.0));
        timeline.withdraw(staged[1], 3, 3.0);
        assert_eq!(timeline.ends_at(CURVE), at(5.0));
    }

    #[test]
    fn a_reply_corrects_the_start_of_the_next_batch() {
        for ended in [2.0, 7.0] {
            let mut timeline = Timeline::default();
            let first = send(&mut timeline, 0.0, 4);
            send(&mut timeline, 1.0, 2);
            timeline.end(at(ended), first, false);
            assert_eq!(timeline.ends_at(CURVE), at(ended + 3.0));
            assert_eq!(timeline.staged(at(ended)), Batch::default());
        }
    }
}
