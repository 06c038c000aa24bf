//! Triton can die of SIGSEGV when a call is cancelled just as its reply is ready. So the calls that
//! are open when the load ends are left to end by themselves.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

/// A server that has sent no reply for this long is unlikely to have one ready at the next moment.
const QUIET: Duration = Duration::from_secs(2);
/// A backlog may take hours, and nobody wants its replies.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// The calls of one process that no longer count.
#[derive(Clone, Default)]
pub struct Leftovers {
    ended: Arc<AtomicU64>,
    callers: TaskTracker,
}

impl Leftovers {
    /// Whoever may leave a call holds this until the call is over.
    pub(super) fn register(&self) -> TaskTrackerToken {
        self.callers.token()
    }

    /// Awaits `call` for as long as the server answers any of these calls.
    pub(super) async fn let_end<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        let quiet = async {
            let mut seen = None;
            while let ended = self.ended.load(Relaxed)
                && seen.replace(ended) != Some(ended)
            {
                sleep(QUIET).await;
            }
        };
        tokio::select! {
            output = call => {
                self.ended.fetch_add(1, Relaxed);
                Some(output)
            }
            _ = timeout(LONGEST_WAIT, quiet) => None,
        }
    }

    /// Resolves when the process can exit without cancelling anything more.
    pub async fn wait(&self) {
        self.callers.close();
        self.callers.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    /// How many calls end, if the server answers them one after another at this pace.
    async fn ending(calls: u32, pace: Duration) -> usize {
        let leftovers = Leftovers::default();
        let calls = (1..=calls).map(|place| leftovers.let_end(sleep(place * pace)));
        join_all(calls).await.into_iter().flatten().count()
    }

    #[tokio::test(start_paused = true)]
    async fn calls_run_on_while_replies_come_but_not_for_ever() {
        let pace = QUIET * 3 / 10;
        assert_eq!(ending(30, pace).await, 30);
        assert_eq!(ending(30, 2 * QUIET).await, 0);
        assert_eq!(ending(1000, pace).await, LONGEST_WAIT.div_duration_f64(pace) as usize);
    }
}
