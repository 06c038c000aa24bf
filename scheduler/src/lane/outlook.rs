//! What a plan may rely on about a lane.

use super::Lane;
use crate::{Execution, Time, plan::Outlook, traffic::Traffic};

/// A lane's next batch is sent this many seconds early, since timers fire on whole milliseconds,
/// and earlier by this share of a batch's time and by one more path delay, since forecasts err.
const LEAD: f64 = 0.002;
const LEAD_SHARE: f64 = 0.1;
/// Mean latencies without a break. After that it is no burst, and only throughput helps.
const FLOOD: f64 = 32.0;

impl Lane {
    /// `None` if it is flooded, or the start of its next batch cannot be foreseen.
    pub fn outlook(&self, now: Time, traffic: &Traffic) -> Option<Outlook> {
        let (state, size) = (&*self.state, traffic.mean_size);
        let is_flooded =
            self.requests > 0 && state.observer.busy_seconds() > FLOOD * traffic.mean_latency;
        if is_flooded || !self.is_foreseeable(size) {
            return None;
        }
        let ends_at = state.timeline.ends_at(self.curve);
        let busy = if self.requests == 0 { 0.0 } else { self.time_left(now, ends_at) };
        let rests = state.opens_at.filter(|_| !self.open).map_or(0.0, |at| at.since(now));
        let lead = LEAD + self.path + LEAD_SHARE * state.timeline.last_seconds(self.curve);
        Some(Outlook {
            curve: self.curve,
            most_rows: self.most_merged_rows(),
            peak_rate: size / self.share_of_batch(size, state.window.batch_limit),
            delay: self.path + self.bias,
            free_in: busy.max(rests),
            staged: state.timeline.staged(now),
            is_open: self.open,
            due_in: if self.requests == 0 { 0.0 } else { ends_at.since(now) - lead },
        })
    }

    /// It runs one batch at a time, each as soon as it can, at a known speed, for us alone.
    fn is_foreseeable(&self, usual_size: f64) -> bool {
        let state = &*self.state;
        let is_prompt = match state.spec.execution {
            Execution::Serial => true,
            // Replies alone give too rough a curve to weigh one batch against two.
            Execution::Batched { delay, .. } => {
                delay.is_zero() && state.observer.has_had_statistics()
            }
            Execution::Opaque | Execution::Streaming => false,
        };
        let is_near = self.path < self.curve.seconds(usual_size);
        is_prompt
            && is_near
            && self.instances == 1
            && self.measured
            && !self.ejected
            && state.part >= 1.0
    }

    pub(super) fn most_merged_rows(&self) -> u32 {
        if let Execution::Batched { rows, .. } = self.state.spec.execution { rows } else { 0 }
    }
}
