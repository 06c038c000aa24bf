use std::{net::SocketAddr, sync::Arc};

use arc_swap::ArcSwap;
use tidegate_protos::Status;
use tokio_util::sync::CancellationToken;

use crate::{
    catalog::{Catalog, Fleet, View},
    config::{Config, Endpoint},
    control::statistics::Totals,
    dispatch::{Dispatcher, Tracer},
    memory::{Account, Budget},
    metrics::Metrics,
};

/// What all connections share.
pub struct Gateway {
    pub config: ArcSwap<Config>,
    pub catalog: ArcSwap<Catalog>,
    pub fleet: Fleet,
    pub dispatcher: Arc<Dispatcher>,
    pub budget: Arc<Budget>,
    pub statistics: Totals,
    pub metrics: Metrics,
    pub tracer: Tracer,
    pub workers: usize,
    /// Cancelled when shutdown begins.
    pub draining: CancellationToken,
}

impl Gateway {
    pub fn new(config: Arc<Config>, workers: usize) -> Arc<Gateway> {
        Arc::new(Gateway {
            catalog: ArcSwap::default(),
            fleet: Fleet::default(),
            dispatcher: Arc::new(Dispatcher::new(config.scheduling)),
            budget: Budget::new(&config.limits),
            statistics: Totals::default(),
            metrics: Metrics::default(),
            tracer: Tracer::default(),
            workers,
            draining: CancellationToken::new(),
            config: ArcSwap::new(config),
        })
    }
}

/// One client connection.
pub struct Client {
    pub gateway: Arc<Gateway>,
    /// Follows reloads.
    pub endpoint: Arc<ArcSwap<Endpoint>>,
    pub address: SocketAddr,
    pub account: Arc<Account>,
    /// Set if the connection was accepted only to be told this.
    pub refusal: Option<Status>,
}

impl Client {
    /// The models that this client can reach.
    pub fn view(&self) -> View {
        View {
            catalog: self.gateway.catalog.load_full(),
            pools: self.endpoint.load().affinity.allowed,
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.gateway.draining.is_cancelled() && self.view().versions().next().is_some()
    }
}
