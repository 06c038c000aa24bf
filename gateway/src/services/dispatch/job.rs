//! A client connection, as the scheduler knows it.

use std::{sync::Arc, time::Duration};

use tidegate_scheduler::{JobId, TenantId};
use tokio::time::timeout;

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
            Some(state.held_jobs.entry(self.id).filter(|_| is_held)?.or_default().clone())
        });
        if let Some(admitted) = held
            && timeout(patience, admitted.cancelled()).await.is_err()
        {
            self.dispatcher.update(|state, _| state.scheduler.release_job(self.id));
        }
    }
}

impl Drop for OpenJob {
    fn drop(&mut self) {
        self.dispatcher.update(|state, now| state.scheduler.close_job(now, self.id));
    }
}
