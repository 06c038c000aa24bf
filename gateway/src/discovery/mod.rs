//! Finds the servers of pools that change while the gateway runs.

mod file;
mod kubernetes;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    base::config::{BackendConfig, Config, Discovery, HostPort},
    gateway::Gateway,
};

const MAX_SERVERS: usize = 4096;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// A server's gRPC, HTTP and metrics addresses.
type Server = [HostPort; 3];
type Lookup = Result<Vec<Server>, String>;

/// By pool.
#[derive(Default)]
pub struct Discoveries(Mutex<BTreeMap<String, Follower>>);

struct Follower {
    source: Discovery,
    /// `None` until the first lookup has ended.
    found: watch::Receiver<Option<Found>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default, PartialEq)]
struct Found {
    /// The last good set.
    servers: Vec<Server>,
    failure: Option<String>,
}

fn with_usual_ports(grpc: HostPort) -> Server {
    [0, -1, 1].map(|offset| grpc.neighbour(offset))
}

impl Discoveries {
    /// Follows the current configuration's sources, and returns when each has had its first say.
    pub async fn apply(&self, gateway: &Arc<Gateway>) {
        let config = gateway.config.load_full();
        let first_lookups: Vec<_> = {
            let mut followers = self.0.lock();
            let mut before = std::mem::take(&mut *followers);
            for (name, source) in
                config.pools.iter().filter_map(|pool| Some((&pool.name, pool.discovery.as_ref()?)))
            {
                let follower = match before.remove(name) {
                    Some(kept) if kept.source == *source => kept,
                    replaced => Follower::start(gateway, name, source, replaced),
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
        let (mut backends, followers) = (config.backends.clone(), self.0.lock());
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

    /// Why the pool's last lookup failed.
    pub fn failure(&self, pool: &str) -> Option<String> {
        self.0.lock().get(pool)?.found.borrow().as_ref()?.failure.clone()
    }
}

impl Follower {
    /// The servers of the one that it has `replaced` stay until a lookup succeeds.
    fn start(
        gateway: &Arc<Gateway>,
        pool: &str,
        source: &Discovery,
        replaced: Option<Follower>,
    ) -> Follower {
        let (sender, found) = watch::channel(replaced.and_then(|old| old.found.borrow().clone()));
        let (gateway, pool, own) = (gateway.clone(), pool.to_owned(), source.clone());
        let task = tokio::spawn(async move {
            let report = |lookup: Lookup| {
                let before = sender.borrow().clone().unwrap_or_default();
                let now = match lookup {
                    Ok(servers) => Found {
                        servers: servers.into_iter().take(MAX_SERVERS).collect(),
                        failure: None,
                    },
                    Err(why) => Found {
                        failure: Some(format!("cannot find {own}: {why}")),
                        ..before.clone()
                    },
                };
                if let Some(failure) = now.failure.as_ref().filter(|_| now != before) {
                    tracing::warn!(pool, "{failure}; the last good set stays");
                }
                let (has_changed, servers) = (now.servers != before.servers, now.servers.len());
                sender.send_replace(Some(now));
                if has_changed {
                    tracing::info!(pool, servers, "the pool's servers have changed");
                    gateway.fleet.follow_discovery(&gateway);
                }
            };
            match &own {
                Discovery::Dns(name, refresh) => follow_dns(name, *refresh, report).await,
                Discovery::File(path) => file::follow(path, report).await,
                Discovery::Kubernetes(service) => kubernetes::follow(service, report).await,
            }
        });
        Follower { source: source.clone(), found, _task: AbortOnDropHandle::new(task) }
    }
}

async fn follow_dns(name: &HostPort, refresh: Duration, report: impl Fn(Lookup)) {
    loop {
        let found = timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name.to_string())).await;
        report(
            match found
                .unwrap_or_else(|elapsed| Err(elapsed.into()))
                .map(BTreeSet::<SocketAddr>::from_iter)
            {
                Ok(addresses) => {
                    // A server with both kinds of address must not count twice.
                    let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
                    let own = addresses.into_iter().filter(|address| address.is_ipv4() == has_v4);
                    Some(own.map(|address| with_usual_ports(address.into())).collect::<Vec<_>>())
                        .filter(|servers| !servers.is_empty())
                        .ok_or("it has none".into())
                }
                Err(error) => Err(error.to_string()),
            },
        );
        sleep(refresh).await;
    }
}
