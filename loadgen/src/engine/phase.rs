//! A stretch of load: when it begins and ends, and which requests belong to it.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::recorder::{CANCELLED, Recorder};
use crate::{client::Failure, plan::Workload};

/// The cause of requests that were still open when loadgen lost patience.
const UNFINISHED: &str = "unfinished";
/// How often a sender that its stages keep idle looks again, and the pacer checks for the end.
pub const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// A refused connection fails at once, and a closed loop would otherwise spin.
pub const AFTER_FAILURE: Duration = Duration::from_millis(1);

/// Shared by all workloads.
pub struct Phase {
    pub began: Instant,
    /// The end of the warm-up.
    pub from: Instant,
    pub until: Option<Instant>,
    /// Requests still to send after the warm-up, if they are counted.
    pub quota: Option<AtomicU64>,
    /// Nothing more is sent.
    pub over: CancellationToken,
    /// Nothing more is awaited.
    pub abandoned: CancellationToken,
    /// Somebody has stopped the run.
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
    pub pacers: TaskTracker,
}

impl Phase {
    pub fn seconds(&self, at: Instant) -> f64 {
        (at - self.began).as_secs_f64()
    }

    /// The end of what is still open once the phase is abandoned.
    pub fn cut_short(&self, message: &str) -> Failure {
        Failure::new(if self.stop.is_cancelled() { CANCELLED } else { UNFINISHED }, message)
    }

    /// Whether a request that is due at this time is to be sent. If so, it is in flight from now.
    pub fn admit(&self, recorder: &Mutex<Recorder>, due: Instant) -> bool {
        if self.over.is_cancelled() || self.until.is_some_and(|until| due >= until) {
            return false;
        }
        if let Some(quota) = self.quota.as_ref().filter(|_| due >= self.from) {
            match quota.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
                Ok(1) => self.over.cancel(),
                Ok(_) => {}
                Err(_) => return false,
            }
        }
        recorder.lock().admit(self.seconds(due));
        true
    }

    /// The results of a run that is stopped do not wait for `work`, which goes on without them.
    pub fn finish_despite_stop(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> impl Future {
        self.stop.run_until_cancelled(tokio::spawn(work))
    }

    /// Returns whether load goes on.
    pub async fn pause(&self, span: Duration) -> bool {
        self.over.run_until_cancelled(tokio::time::sleep(span)).await.is_some()
    }

    /// Waits until the stages call for sender number `index`. Returns whether load goes on.
    pub async fn await_stage(&self, workload: &Workload, amount: f64, index: usize) -> bool {
        let stages = &workload.stages;
        while let seconds = self.from.elapsed().as_secs_f64()
            && index as f64 + 0.5 > amount * stages.factor(seconds)
        {
            let never_comes = workload.is_finite() && !stages.repeat && seconds > stages.seconds();
            if never_comes || !self.pause(LOOK_AGAIN * (1 + amount as u32 / 500)).await {
                return false;
            }
        }
        true
    }
}
