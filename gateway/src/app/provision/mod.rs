//! `tidegate provision`: keeps as many batch jobs as a pool's demand needs. It stores nothing, since
//! the batch system's queue has its jobs.

mod batch;
mod plan;

use std::{path::Path, time::Instant};

use anyhow::{Context, bail};
use batch::Batch;
use plan::{Action, Job, Planner, Rules, State};

use super::remote::AdminPort;
use crate::{
    base::config::Provision,
    calls::overview::{BackendRow, GatewayStatus},
};

pub fn run(path: &Path) -> anyhow::Result<()> {
    let config = Provision::load(path)?;
    let (gateway, batch) =
        (AdminPort::from_file(config.admin.clone(), config.ca.clone()), Batch::new(&config)?);
    let Provision { min, max, interval, scale_down_after, start_timeout, .. } = config;
    let rules = Rules { min, max, interval, scale_down_after, start_timeout };
    let mut planner = Planner::new(rules, Instant::now());
    // At the start, trouble is most likely a mistake in the file.
    step(&config, &gateway, &batch, &mut planner)?;
    tracing::info!(pool = config.pool, jobs = config.label, "provisioning");
    let mut complaint = None;
    loop {
        std::thread::sleep(config.interval);
        let trouble =
            step(&config, &gateway, &batch, &mut planner).err().map(|it| format!("{it:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != complaint) {
            tracing::warn!("{trouble}; jobs stay as they are");
        }
        complaint = trouble;
    }
}

fn step(
    config: &Provision,
    gateway: &AdminPort,
    batch: &Batch,
    planner: &mut Planner,
) -> anyhow::Result<()> {
    let (status, mut jobs) = (gateway.status()?, batch.list()?);
    let wanted = jobs_wanted(config, &status, &mut jobs)?;
    for action in planner.plan(Instant::now(), wanted, &jobs) {
        let (done, what, job) = match &action {
            Action::Submit => {
                let job = batch.submit();
                planner.note_submission(Instant::now(), job.as_deref().ok());
                match job {
                    Ok(job) => (Ok(()), "is submitted", job),
                    Err(error) => {
                        tracing::warn!("{error:#}; the next try comes later");
                        break;
                    }
                }
            }
            Action::Drain(job) => (batch.drain(job), "is told to leave", job.clone()),
            Action::Cancel(job) => (batch.cancel(job), "is cancelled", job.clone()),
        };
        match done {
            Ok(()) => tracing::info!(job, wanted, "a job {what}"),
            Err(error) => tracing::warn!(job, "{error:#}"),
        }
    }
    Ok(())
}

/// Also marks the jobs by what their nodes do.
fn jobs_wanted(
    config: &Provision,
    status: &GatewayStatus,
    jobs: &mut [Job],
) -> anyhow::Result<u32> {
    let pool = status.pools.iter().find(|pool| pool.name == config.pool);
    let pool = pool.with_context(|| format!("the gateway has no pool `{}`", config.pool))?;
    if config.min == 0 && !pool.scale_from_zero {
        bail!("with `min = 0`, pool `{}` needs `scale_from_zero = true`", pool.name);
    }
    let mut others = 0;
    for BackendRow { node, state, gpus, in_flight, .. } in
        status.backends.iter().filter(|it| it.pool == pool.name)
    {
        let own = node.as_ref().and_then(|node| jobs.iter_mut().find(|job| job.id == node.job));
        match (own, state.as_str()) {
            (None, "up") => others = gpus.saturating_add(others),
            (Some(job), "up") if job.state != State::Ending => {
                (job.state, job.load) = (State::Serving, job.load.saturating_add(*in_flight));
            }
            (Some(job), "draining" | "drained") if job.state == State::Starting => {
                job.state = State::Ending
            }
            _ => {}
        }
    }
    Ok(((pool.gpus_demanded - f64::from(others)) / f64::from(config.gpus_per_job)).ceil() as u32)
}
