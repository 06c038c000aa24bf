use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use crate::{
    admin::Admin,
    base::{
        config::Config, memory::Budget, metrics::Metrics, tasks::Supervisor, warnings::Warnings,
    },
    catalog::{Catalog, Fleet},
    control::statistics::Totals,
    discovery::Discoveries,
    dispatch::Tracer,
    identity::Identities,
    metrics::Cache,
    replicas::Replicas,
    services::dispatch::Dispatcher,
    telemetry::Telemetry,
    tenants::{Ledger, Roster, Seats},
};

/// What all connections share.
pub struct Gateway {
    pub config: ArcSwap<Config>,
    pub catalog: ArcSwap<Catalog>,
    pub fleet: Fleet,
    pub discoveries: Discoveries,
    /// `None` for a gateway on its own.
    pub replicas: Option<Replicas>,
    pub telemetry: Telemetry,
    pub dispatcher: Arc<Dispatcher>,
    pub budget: Arc<Budget>,
    pub roster: Roster,
    pub identities: Identities,
    pub supervisor: Supervisor,
    pub warnings: Warnings,
    pub seats: Arc<Seats>,
    pub usage: Ledger,
    pub admin: Admin,
    pub statistics: Totals,
    pub metrics: Metrics,
    pub server_pages: Cache,
    pub tracer: Tracer,
    pub workers: usize,
    /// Cancelled when shutdown begins.
    pub draining: CancellationToken,
}

impl Gateway {
    pub fn new(config: Arc<Config>, workers: usize, admin: Admin) -> Arc<Gateway> {
        let dispatcher = Arc::new(Dispatcher::new(config.scheduling));
        let (supervisor, warnings) = (Supervisor::default(), Warnings::default());
        Arc::new(Gateway {
            catalog: ArcSwap::default(),
            fleet: Fleet::default(),
            discoveries: Discoveries::default(),
            replicas: config.replicas.clone().map(Replicas::new),
            telemetry: Telemetry::default(),
            roster: Roster::new(dispatcher.clone()),
            dispatcher,
            identities: Identities::new(config.clone(), supervisor.clone(), warnings.clone()),
            supervisor,
            warnings,
            seats: Arc::default(),
            usage: Ledger::default(),
            admin,
            budget: Budget::new(&config.limits),
            statistics: Totals::default(),
            metrics: Metrics::default(),
            server_pages: Cache::default(),
            tracer: Tracer::default(),
            workers,
            draining: CancellationToken::new(),
            config: ArcSwap::new(config),
        })
    }
}
