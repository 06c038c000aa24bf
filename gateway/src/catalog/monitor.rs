//! Follows one server's health and models.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tidegate_scheduler::Health;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::{
    control::statistics,
    gateway::Gateway,
    services::dispatch::Change,
    upstream::{Backend, Inventory, Probed},
};

/// Listing a repository in a bucket can be slow while the server is well.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(30);
/// A slow listing is repeated less often: after this many times as long as it took.
const INVENTORY_REST: u32 = 10;
/// However often requests ask for a look, looks are this far apart.
const MIN_GAP: Duration = Duration::from_millis(20);
/// The path's delay is the least of this many probes.
const ROUND_TRIPS: usize = 16;

/// Runs until it is dropped.
pub async fn watch(gateway: Arc<Gateway>, backend: Arc<Backend>) {
    tokio::join!(
        follow_health(&gateway, &backend),
        follow_models(&gateway, &backend),
        statistics::follow(&gateway, &backend)
    );
}

async fn follow_health(gateway: &Gateway, backend: &Backend) {
    let mut round_trips = VecDeque::new();
    loop {
        let checks = gateway.config.load().health;
        match backend.upstream.probe(checks.timeout).await {
            Probed::Up(round_trip) => {
                round_trips.truncate(ROUND_TRIPS - 1);
                round_trips.push_front(round_trip);
                let least = round_trips.iter().copied().min().unwrap_or(round_trip);
                gateway.dispatcher.apply(Change::RoundTrip(backend.id, least));
                record_health(gateway, backend, Health::Up, "").await;
            }
            Probed::Draining(reason) => {
                record_health(gateway, backend, Health::Draining, &reason).await
            }
            Probed::Down(reason) => record_health(gateway, backend, Health::Down, &reason).await,
            Probed::Silent => {
                record_health(gateway, backend, Health::Silent, "it does not answer").await
            }
        }
        gateway.fleet.follow_hold(gateway, backend);
        rest_from_probing(gateway, backend, checks.interval).await;
    }
}

/// In a large fleet an idle server rests for several intervals, unless it gets work meanwhile.
async fn rest_from_probing(gateway: &Gateway, backend: &Backend, interval: Duration) {
    let is_idle = || backend.is_up() && gateway.dispatcher.server(backend.id).in_flight == 0;
    let (began, longest) = (Instant::now(), gateway.catalog.load().stretch(interval));
    while !pause(&backend.probe_now, interval).await && began.elapsed() < longest && is_idle() {}
}

async fn record_health(gateway: &Gateway, backend: &Backend, health: Health, reason: &str) {
    // Failed requests also tell the scheduler, so it is told even when nothing has changed here.
    gateway.dispatcher.apply(Change::Health(
        backend.id,
        if health == Health::Up && gateway.admin.is_drained(&backend.name) {
            Health::Draining
        } else {
            health
        },
    ));
    let before = {
        let mut state = backend.condition.lock();
        state.lost_at = (health != Health::Up).then(|| state.lost_at.unwrap_or_else(Instant::now));
        state.is_doubted |= state.health != Some(health);
        state.health.replace(health)
    };
    if before == Some(health) {
        return;
    }
    let config = backend.config.load_full();
    let (pool, name) = (&config.pool.name, &backend.name);
    match health {
        Health::Up => tracing::info!(pool, backend = name, "the backend is up"),
        Health::Draining => {
            tracing::warn!(pool, backend = name, reason, "the backend takes no new work")
        }
        _ if let Some(mistake) =
            backend.upstream.diagnose(false, Duration::from_millis(500)).await =>
        {
            tracing::warn!(pool, backend = name, "{mistake}");
        }
        _ => tracing::warn!(
            pool,
            backend = name,
            reason,
            "the backend is down; it joins when it answers"
        ),
    }
    backend.list_now.notify_one();
}

async fn follow_models(gateway: &Gateway, backend: &Backend) {
    let mut complaint = None;
    for round in 0.. {
        let began = Instant::now();
        let (health, known, doubted) = {
            let mut state = backend.condition.lock();
            (state.health, state.inventory.clone(), std::mem::take(&mut state.is_doubted))
        };
        if health == Some(Health::Up) {
            let pool = backend.config.load().pool.clone();
            let read = async {
                Inventory::read(
                    &*backend.upstream,
                    &pool.models,
                    &known,
                    (!doubted).then_some(round),
                )
                .await
            };
            match timeout(INVENTORY_TIMEOUT, read)
                .await
                .map(|read| read.map_err(|status| status.message))
            {
                Ok(Ok(inventory)) if inventory == *known => {}
                Ok(Ok(inventory)) => {
                    backend.condition.lock().inventory = Arc::new(inventory);
                    gateway.fleet.rebuild(gateway);
                }
                failed => {
                    backend.condition.lock().is_doubted |= doubted;
                    let reason =
                        failed.map_or_else(|_| Some("it does not answer".into()), Result::err);
                    if reason != complaint {
                        tracing::warn!(
                            backend = backend.name,
                            reason,
                            "cannot list the backend's models"
                        );
                        complaint = reason;
                    }
                }
            }
        }
        if health.is_some() && doubted {
            backend.surveyed.send_replace(Some(began));
        }
        let rest = if doubted {
            Duration::ZERO
        } else {
            (began.elapsed() * INVENTORY_REST).min(INVENTORY_TIMEOUT)
        };
        let interval = gateway.catalog.load().stretch(gateway.config.load().health.interval);
        pause(&backend.list_now, interval.max(rest)).await;
    }
}

/// Returns whether it was interrupted.
async fn pause(interrupt: &Notify, duration: Duration) -> bool {
    tokio::time::sleep(MIN_GAP.min(duration)).await;
    timeout(duration.saturating_sub(MIN_GAP), interrupt.notified()).await.is_ok()
}
