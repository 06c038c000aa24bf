//! The callers that a relay speaks for. A guest has a name of its own, for usage and sequences. All
//! else is the relay's: its rules, its memory and its place in the scheduler.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Tenant;
use crate::services::dispatch::{Dispatcher, OpenJob};

/// Stands for the names beyond a relay's limit.
const OTHERS: &str = "(other)";
/// A relay does not say when a job ends, so it is forgotten after one or two of these without a call.
const JOB_MEMORY: Duration = Duration::from_secs(1800);
const MOST_RECENT_JOBS: usize = 16_384;

/// The relay's pass, and its number for the job.
type JobKey = (u64, u64);

#[derive(Default)]
pub struct Guests {
    by_name: HashMap<String, Arc<Tenant>>,
    recent_jobs: HashMap<JobKey, Arc<OpenJob>>,
    older_jobs: HashMap<JobKey, Arc<OpenJob>>,
    recent_since: Option<Instant>,
}

impl Guests {
    pub fn forget_names(&mut self) {
        self.by_name.clear();
    }
}

impl Tenant {
    /// Itself, if it is no relay or the name is empty.
    pub fn guest(self: &Arc<Self>, name: &str) -> Arc<Tenant> {
        let Some(most) = self.rules.load().max_guests.filter(|_| !name.is_empty()) else {
            return self.clone();
        };
        let known = &mut self.guests.lock().by_name;
        if let Some(guest) = known.get(name) {
            return guest.clone();
        }
        let name = if known.len() < most { name } else { OTHERS };
        let guest = known.entry(name.into()).or_insert_with(|| {
            Arc::new(Tenant {
                name: format!("{}/{name}", self.name),
                id: self.id,
                rules: self.rules.clone(),
                memory: self.memory.clone(),
                usage: Default::default(),
                guests: Default::default(),
                last_seen: Instant::now().into(),
            })
        });
        guest.clone()
    }

    pub fn relayed_job(&self, dispatcher: &Arc<Dispatcher>, key: JobKey) -> Arc<OpenJob> {
        let Guests { recent_jobs, older_jobs, recent_since, .. } = &mut *self.guests.lock();
        let is_old = recent_since.is_none_or(|since| since.elapsed() > JOB_MEMORY);
        if is_old || recent_jobs.len() >= MOST_RECENT_JOBS {
            (*older_jobs, *recent_since) = (std::mem::take(recent_jobs), Some(Instant::now()));
        }
        let open =
            || older_jobs.remove(&key).unwrap_or_else(|| dispatcher.open_job(self.id).into());
        recent_jobs.entry(key).or_insert_with(open).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::config::TenantRules;

    fn tenant(max_guests: Option<usize>) -> Arc<Tenant> {
        let mut rules = TenantRules::unconfined("site");
        rules.max_guests = max_guests;
        Tenant::new("site".into(), Default::default(), rules.into(), true)
    }

    #[test]
    fn only_a_relay_has_guests_and_only_so_many() {
        assert_eq!(tenant(None).guest("cms").name, "site");
        let relay = tenant(Some(2));
        let names =
            ["cms", "", "dune", "ligo", "atlas", "cms"].map(|name| relay.guest(name).name.clone());
        assert_eq!(
            names,
            ["site/cms", "site", "site/dune", "site/(other)", "site/(other)", "site/cms"]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_job_keeps_its_age_while_it_calls() {
        let (relay, dispatcher) = (tenant(Some(1)), Arc::new(Dispatcher::new(Default::default())));
        let job = |number| relay.relayed_job(&dispatcher, (0, number)).id;
        let (busy, silent) = (job(1), job(2));
        for _ in 0..3 {
            tokio::time::advance(JOB_MEMORY.mul_f32(1.1)).await;
            assert_eq!(job(1), busy);
        }
        assert_ne!(job(2), silent);
    }
}
