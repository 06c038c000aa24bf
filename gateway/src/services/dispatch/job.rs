//! A client connection, as the scheduler knows it.

use std::{sync::Arc, time::Duration};

use tidegate_scheduler::{JobId, TenantId};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Dispatcher;

/// The job ends when this is dropped.
pub struct OpenJob {
    pub id: JobId,
    dispatcher: Arc<Dispatcher>,
}

impl Dispatcher {
    pub fn open_job(self: &Arc<Self>, tenant: TenantId) -> OpenJob {
        OpenJob {
            id: self.update(|state, _| state.scheduler.open_job(tenant)),
            dispatcher: self.clone(),
        }
    }
}

impl OpenJob {
    /// Returns when the job may start, or else lets it start after `patience`.
    pub async fn admitted(&self, caller: u64, patience: Duration) {
        let held = self.dispatcher.update(|state, now| {
            let is_held = state.scheduler.hold_job(now, self.id, caller);
            let hold = state.held_jobs.entry(self.id).filter(|_| is_held)?.or_default();
            hold.calls += 1;
            Some(HeldCall { job: self, admitted: hold.admitted.clone() })
        });
        if let Some(call) = held
            && timeout(patience, call.admitted.cancelled()).await.is_err()
        {
            self.dispatcher.update(|state, _| state.scheduler.release_job(self.id));
        }
    }
}

/// A job's calls that wait for it to be let in.
#[derive(Default)]
pub struct Hold {
    calls: usize,
    pub admitted: CancellationToken,
}

struct HeldCall<'a> {
    job: &'a OpenJob,
    admitted: CancellationToken,
}

impl Drop for HeldCall<'_> {
    /// A job whose calls were all cancelled gives up its place.
    fn drop(&mut self) {
        self.job.dispatcher.update(|state, _| {
            let Some(hold) = state.held_jobs.get_mut(self.job.id) else { return };
            hold.calls -= 1;
            if hold.calls == 0 {
                state.scheduler.withdraw_job(self.job.id);
            }
        });
    }
}

impl Drop for OpenJob {
    fn drop(&mut self) {
        self.dispatcher.update(|state, now| state.scheduler.close_job(now, self.id));
    }
}
