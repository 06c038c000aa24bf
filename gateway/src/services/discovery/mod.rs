//! Finds the servers of pools that change while the gateway runs.

mod file;
mod kubernetes;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

pub use file::parse as parse_hosts;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::base::{
    config::{BackendConfig, Config, Discovery, HostPort},
    net::{LOOKUP_TIMEOUT, look_up},
    tasks::{Supervisor, Task},
    warnings::{Concern, Warnings},
};

const MAX_SERVERS: usize = 4096;

/// A server's gRPC, HTTP and metrics addresses.
type Server = [HostPort; 3];
type Lookup = Result<Vec<Server>, String>;

pub struct Discoveries {
    /// By pool.
    followers: Mutex<BTreeMap<String, Follower>>,
    change: Arc<Notify>,
    supervisor: Supervisor,
    warnings: Warnings,
}

struct Follower {
    source: Discovery,
    /// `None` until the first lookup has ended.
    found: watch::Receiver<Option<Found>>,
    _task: Task,
}

#[derive(Clone, Default)]
struct Found {
    /// The last good set.
    servers: Vec<Server>,
    is_failing: bool,
}

fn with_usual_ports(grpc: HostPort) -> Server {
    [0, -1, 1].map(|offset| grpc.neighbour(offset))
}

impl Discoveries {
    pub fn new(supervisor: Supervisor, warnings: Warnings) -> Discoveries {
        Discoveries { followers: Mutex::default(), change: Arc::default(), supervisor, warnings }
    }

    /// Resolves when some pool's servers have changed.
    pub async fn changed(&self) {
        self.change.notified().await;
    }

    /// Follows the configuration's sources, and returns when each has had its first say.
    pub async fn apply(&self, config: &Config) {
        let first_lookups: Vec<_> = {
            let mut followers = self.followers.lock();
            let mut before = std::mem::take(&mut *followers);
            for (name, source) in
                config.pools.iter().filter_map(|pool| Some((&pool.name, pool.discovery.as_ref()?)))
            {
                let follower = match before.remove(name) {
                    Some(kept) if kept.source == *source => kept,
                    replaced => self.follow(name, source, replaced),
                };
                followers.insert(name.clone(), follower);
            }
            followers.values().map(|follower| follower.found.clone()).collect()
        };
        let waits = first_lookups
            .into_iter()
            .map(async |mut found| drop(found.wait_for(Option::is_some).await));
        let _ = timeout(LOOKUP_TIMEOUT, join_all(waits)).await;
    }

    /// The configured servers, and then those that were found.
    pub fn backends(&self, config: &Config) -> Vec<BackendConfig> {
        let (mut backends, followers) = (config.backends.clone(), self.followers.lock());
        let mut names: HashSet<_> =
            backends.iter().map(|backend| backend.grpc.to_string()).collect();
        for pool in &config.pools {
            let found =
                followers.get(&pool.name).and_then(|follower| follower.found.borrow().clone());
            let new = found
                .unwrap_or_default()
                .servers
                .into_iter()
                .filter(|server| names.insert(server[0].to_string()));
            backends.extend(new.map(|[grpc, http, metrics]| BackendConfig {
                pool: pool.clone(),
                grpc,
                http,
                metrics,
                gpus: pool.gpus,
            }));
        }
        backends
    }

    /// Whether the pool's last lookup failed.
    pub fn is_failing(&self, pool: &str) -> bool {
        let is_failing = |follower: &Follower| {
            follower.found.borrow().as_ref().is_some_and(|found| found.is_failing)
        };
        self.followers.lock().get(pool).is_some_and(is_failing)
    }

    /// The servers of the follower that it has `replaced` stay until a lookup succeeds.
    fn follow(&self, pool: &str, source: &Discovery, replaced: Option<Follower>) -> Follower {
        let (sender, found) = watch::channel(replaced.and_then(|old| old.found.borrow().clone()));
        let (change, warning) = (self.change.clone(), self.warnings.slot(Concern::Discovery));
        let (name, pool, own) =
            (format!("the discovery of pool {pool}"), pool.to_owned(), source.clone());
        let task = self.supervisor.start(name, async move {
            let on_lookup = |lookup: Lookup| {
                let before = sender.borrow().clone().unwrap_or_default().servers;
                let failure = lookup.as_ref().err();
                warning.set(failure.map(|why| {
                    format!("pool {pool}: cannot find {own}: {why}; the last good set stays")
                }));
                let (is_failing, mut servers) =
                    (failure.is_some(), lookup.unwrap_or_else(|_| before.clone()));
                servers.truncate(MAX_SERVERS);
                if servers != before {
                    tracing::info!(
                        pool,
                        servers = servers.len(),
                        "the pool's servers have changed"
                    );
                    change.notify_one();
                }
                sender.send_replace(Some(Found { servers, is_failing }));
            };
            match &own {
                Discovery::Dns(name, refresh) => follow_dns(name, *refresh, on_lookup).await,
                Discovery::File(path) => file::follow(path, on_lookup).await,
                Discovery::Kubernetes(service) => kubernetes::follow(service, on_lookup).await,
            }
        });
        Follower { source: source.clone(), found, _task: task }
    }
}

async fn follow_dns(name: &HostPort, refresh: Duration, on_lookup: impl Fn(Lookup)) {
    loop {
        let found = look_up(name).await;
        on_lookup(found.map(|all| all.into_iter().map(|it| with_usual_ports(it.into())).collect()));
        sleep(refresh).await;
    }
}
