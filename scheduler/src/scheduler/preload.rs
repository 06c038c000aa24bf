//! Reads ahead what a finish and the next dispatch will need.
//!
//! With a long queue, a decision's time goes to cache misses. Reads that stand close together wait
//! for memory at the same time, and not one after the other.

use std::hint::black_box;

use super::{Permit, Scheduler, Tracked};

impl Scheduler {
    pub(super) fn preload(&self, permit: &Permit) -> Option<()> {
        let model = &self.models[permit.model];
        let line = model.queues.first().and_then(|queue| queue.lines().next());
        model.lanes[model.position(permit.server)?].preload();
        self.requests[permit.request].preload();
        line?.1.preload(|id| self.requests[id].preload())
    }
}

impl Tracked {
    fn preload(&self) {
        black_box((self.arrived, self.state, self.request.rows, self.request.finish_by));
        black_box((
            self.request.step.is_some(),
            self.tried.len(),
            self.attempts.len(),
            self.history.runs,
        ));
    }
}
