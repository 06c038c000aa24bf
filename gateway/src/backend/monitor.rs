//! Follows one server's health and models.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tidegate_protos::{
    Code,
    grpc::{CallError, Channel},
    inference::ServerLiveResponse,
};
use tidegate_scheduler::Health;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use super::{Backend, HttpPool, Inventory, ping};
use crate::{control::statistics, gateway::Gateway};

/// Listing a repository in a bucket can be slow while the server is well.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(30);
/// A slow listing is repeated less often: after this many times as long as it took.
const INVENTORY_REST: u32 = 10;
/// However often requests ask for a look, looks are this far apart.
const MIN_GAP: Duration = Duration::from_millis(20);
/// The path's delay is the least of this many probes.
const ROUND_TRIPS: usize = 16;

#[derive(Default)]
pub struct Monitor {
    state: Mutex<State>,
    probe_now: Notify,
    list_now: Notify,
    /// When the latest finished look at all of the server began, whatever it found.
    surveyed: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct State {
    health: Option<Health>,
    lost_at: Option<Instant>,
    inventory: Arc<Inventory>,
    /// Every description is to be read again.
    doubted: bool,
}

impl Monitor {
    pub fn is_up(&self) -> bool {
        self.state.lock().health == Some(Health::Up)
    }

    pub fn health(&self) -> Option<Health> {
        self.state.lock().health
    }

    /// For how long it has not been up.
    pub fn lost_for(&self) -> Option<Duration> {
        self.state.lock().lost_at.map(|at| at.elapsed())
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.state.lock().inventory.clone()
    }

    /// For a stand-in, which is never asked.
    pub fn assume(&self, inventory: Inventory) {
        self.state.lock().inventory = Arc::new(inventory);
    }

    /// A request saw something that the next probe would.
    pub fn nudge(&self) {
        self.probe_now.notify_one();
        self.list_now.notify_one();
    }

    /// Returns once the catalog shows the server as it is now, or the server has failed to say.
    pub async fn survey(&self) {
        let asked = Some(Instant::now());
        self.state.lock().doubted = true;
        self.nudge();
        let _ = self.surveyed.subscribe().wait_for(|&began| began >= asked).await;
    }
}

/// Runs until it is dropped.
pub async fn watch(gateway: Arc<Gateway>, backend: Arc<Backend>) {
    tokio::join!(
        follow_health(&gateway, &backend),
        follow_models(&gateway, &backend),
        statistics::follow(&gateway, &backend)
    );
}

async fn follow_health(gateway: &Gateway, backend: &Backend) {
    let (mut channel, mut round_trips) = (None, VecDeque::new());
    loop {
        let checks = gateway.config.load().health;
        let probed = timeout(checks.timeout, probe(backend, &mut channel)).await;
        match probed.unwrap_or_else(|_| Err((Health::Silent, "it does not answer".into()))) {
            Ok(round_trip) => {
                round_trips.truncate(ROUND_TRIPS - 1);
                round_trips.push_front(round_trip);
                let least = round_trips.iter().copied().min().unwrap_or(round_trip);
                gateway
                    .dispatcher
                    .with(|scheduler, now| scheduler.handle_round_trip(now, backend.id, least));
                record_health(gateway, backend, Health::Up, "").await;
            }
            Err((health, reason)) => {
                channel = None;
                record_health(gateway, backend, health, &reason).await;
            }
        }
        backend.http.prune(channel.is_none());
        gateway.fleet.follow_hold(gateway, backend);
        rest_from_probing(gateway, backend, checks.interval).await;
    }
}

/// In a large fleet an idle server rests for several intervals, unless it gets work meanwhile.
async fn rest_from_probing(gateway: &Gateway, backend: &Backend, interval: Duration) {
    let is_idle = || {
        backend.monitor.is_up()
            && gateway.dispatcher.with(|scheduler, _| scheduler.in_flight(backend.id)) == 0
    };
    let (began, longest) = (Instant::now(), gateway.catalog.load().stretch(interval));
    while !pause(&backend.monitor.probe_now, interval).await
        && began.elapsed() < longest
        && is_idle()
    {}
}

/// Probes have their own connection, so that they never wait behind a large message.
async fn probe(
    backend: &Backend,
    slot: &mut Option<Channel>,
) -> Result<Duration, (Health, String)> {
    let mut started = Instant::now();
    let reused = match slot {
        Some(channel) => ping(channel).await.ok(),
        None => None,
    };
    let reply = match reused {
        Some(reply) => reply,
        None => {
            let down = |error: CallError| (Health::Down, error.to_string());
            let channel = slot.insert(backend.new_channel().await.map_err(down)?);
            started = Instant::now();
            ping(channel).await.map_err(down)?
        }
    };
    let round_trip = started.elapsed();
    match reply.decode() {
        Err(status) if status.code == Code::UNIMPLEMENTED => {
            Err((Health::Down, "it is no KServe v2 server".into()))
        }
        Err(status) => Err((Health::Draining, status.message)),
        Ok(ServerLiveResponse { live: false }) => {
            Err((Health::Draining, "it says that it is not live".into()))
        }
        // A stopping Triton first turns new HTTP connections away, and waits for ours to end.
        _ if backend.http.worked.load(Relaxed) && !backend.http.serves_new_connections().await => {
            Err((Health::Draining, "its HTTP port takes no new connections".into()))
        }
        _ => Ok(round_trip),
    }
}

async fn record_health(gateway: &Gateway, backend: &Backend, health: Health, reason: &str) {
    // Failed requests also tell the scheduler, so it is told even when nothing has changed here.
    gateway.dispatcher.with(|scheduler, now| {
        let is_drained = health == Health::Up && gateway.admin.is_drained(&backend.name);
        scheduler.handle_health(now, backend.id, if is_drained { Health::Draining } else { health })
    });
    if health == Health::Down {
        backend.http.worked.store(false, Relaxed);
    }
    let before = {
        let mut state = backend.monitor.state.lock();
        state.lost_at = (health != Health::Up).then(|| state.lost_at.unwrap_or_else(Instant::now));
        state.doubted |= state.health != Some(health);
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
        _ if answers_http(backend).await => {
            let fix = config.grpc.neighbour(1);
            tracing::warn!(
                pool,
                backend = name,
                "this is Triton's HTTP port; give its gRPC port, usually {fix}"
            );
        }
        _ => tracing::warn!(
            pool,
            backend = name,
            reason,
            "the backend is down; it joins when it answers"
        ),
    }
    backend.monitor.list_now.notify_one();
}

async fn answers_http(backend: &Backend) -> bool {
    let pool = HttpPool::new(backend.config.load().grpc.clone(), None, 1);
    let answer = timeout(Duration::from_millis(500), pool.get("/v2/health/live", 4096)).await;
    matches!(answer, Ok(Ok(response)) if response.status().is_success())
}

async fn follow_models(gateway: &Gateway, backend: &Backend) {
    let monitor = &backend.monitor;
    let mut complaint = None;
    for round in 0.. {
        let began = Instant::now();
        let (health, known, doubted) = {
            let mut state = monitor.state.lock();
            (state.health, state.inventory.clone(), std::mem::take(&mut state.doubted))
        };
        if health == Some(Health::Up) {
            let pool = backend.config.load().pool.clone();
            let read = async {
                Inventory::read(
                    &backend.channel().await?,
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
                    monitor.state.lock().inventory = Arc::new(inventory);
                    gateway.fleet.rebuild(gateway);
                }
                failed => {
                    monitor.state.lock().doubted |= doubted;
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
            monitor.surveyed.send_replace(Some(began));
        }
        let rest = if doubted {
            Duration::ZERO
        } else {
            (began.elapsed() * INVENTORY_REST).min(INVENTORY_TIMEOUT)
        };
        let interval = gateway.catalog.load().stretch(gateway.config.load().health.interval);
        pause(&monitor.list_now, interval.max(rest)).await;
    }
}

/// Returns whether it was interrupted.
async fn pause(interrupt: &Notify, duration: Duration) -> bool {
    tokio::time::sleep(MIN_GAP.min(duration)).await;
    timeout(duration.saturating_sub(MIN_GAP), interrupt.notified()).await.is_ok()
}
