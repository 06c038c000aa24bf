//! The answer to `GET /v1/status`.

use serde::{Deserialize, Serialize};
use tidegate_scheduler::{Health, TenantStatus};

use crate::{config::TenantRules, dispatch::wait_name, gateway::Gateway, tenants::Holder};

#[derive(Deserialize, Serialize)]
pub struct Status {
    pub version: String,
    pub gpus: u32,
    pub warnings: Vec<String>,
    pub backends: Vec<Backend>,
    pub models: Vec<Model>,
    pub tenants: Vec<Tenant>,
}

#[derive(Deserialize, Serialize)]
pub struct Backend {
    pub name: String,
    pub pool: String,
    pub state: String,
    pub gpus: u32,
    pub in_flight: u32,
}

#[derive(Deserialize, Serialize)]
pub struct Model {
    pub name: String,
    pub version: String,
    /// Those that are up.
    pub servers: usize,
    pub waiting: usize,
}

#[derive(Deserialize, Serialize)]
pub struct Tenant {
    pub name: String,
    pub weight: f64,
    pub guarantee: f64,
    pub cap: Option<f64>,
    pub opportunistic: bool,
    pub template: bool,
    pub overridden: Vec<String>,
    pub gpus: f64,
    pub running: u32,
    pub waiting: usize,
    pub queue_delay_seconds: f64,
    pub waiting_for: Option<String>,
    pub connections: usize,
}

pub fn status(gateway: &Gateway) -> Status {
    let catalog = gateway.catalog.load();
    let backends = catalog.backends.iter().map(|backend| {
        let config = backend.config.load();
        let state = match backend.monitor.health() {
            _ if gateway.admin.is_drained(&backend.name) => {
                let has_work =
                    gateway.dispatcher.with(|scheduler, _| scheduler.has_work_on(backend.id));
                if has_work { "draining" } else { "drained" }
            }
            Some(Health::Up) => "up",
            Some(Health::Draining) => "draining",
            _ => "down",
        };
        Backend {
            name: backend.name.clone(),
            pool: config.pool.name.clone(),
            state: state.into(),
            gpus: config.gpus.unwrap_or_else(|| backend.monitor.inventory().gpus()),
            in_flight: gateway.dispatcher.with(|scheduler, _| scheduler.in_flight(backend.id)),
        }
    });
    let models = catalog.models.values().flat_map(|model| &model.ready).map(|model| Model {
        name: model.name.clone(),
        version: model.version.to_string(),
        servers: model.holders.iter().filter(|holder| holder.backend.monitor.is_up()).count(),
        waiting: gateway.dispatcher.with(|scheduler, _| scheduler.waiting(model.id)),
    });
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        gpus: gateway.dispatcher.with(|scheduler, _| scheduler.gpus()),
        warnings: guarantee_warning(gateway).into_iter().collect(),
        backends: backends.collect(),
        models: models.collect(),
        tenants: tenants(gateway),
    }
}

pub fn guarantee_warning(gateway: &Gateway) -> Option<String> {
    let (guaranteed, gpus) = (
        gateway.roster.guaranteed_gpus(),
        gateway.dispatcher.with(|scheduler, _| scheduler.gpus()),
    );
    (guaranteed > f64::from(gpus) + 1e-9)
        .then(|| format!("guarantees add up to {guaranteed:.2} GPUs and {gpus} are up, so they shrink in proportion"))
}

/// By name: the tenants, the templates, and the subjects that so far have only an override.
pub fn tenants(gateway: &Gateway) -> Vec<Tenant> {
    let (config, overrides) = (gateway.config.load(), gateway.roster.overrides());
    let describe = |name: &str, rules: &TenantRules, status: TenantStatus, connections| {
        let spec = overrides.spec(name, rules);
        Tenant {
            name: name.into(),
            weight: spec.weight,
            guarantee: spec.guarantee,
            cap: spec.cap,
            opportunistic: spec.opportunistic,
            template: rules.max_subjects.is_some() && name == rules.name,
            overridden: overrides.of(name, rules).keys(),
            gpus: status.gpus,
            running: status.running,
            waiting: status.waiting,
            queue_delay_seconds: status.queue_delay,
            waiting_for: status.waiting_for.map(|wait| wait_name(wait).into()),
            connections,
        }
    };
    let live = gateway.roster.tenants().into_iter().map(|tenant| {
        let status =
            gateway.dispatcher.with(|scheduler, now| scheduler.tenant_status(now, tenant.id));
        describe(
            &tenant.name,
            &tenant.rules.load(),
            status,
            gateway.seats.held_by(Holder::Tenant(tenant.id)),
        )
    });
    let names = config.tenants.iter().map(|rules| &rules.name).chain(overrides.0.keys());
    let absent = names.filter_map(|name| {
        Some(describe(name, config.rules_for(name)?, TenantStatus::default(), 0))
    });
    let mut tenants: Vec<_> = live.chain(absent).collect();
    tenants.sort_by(|a, b| a.name.cmp(&b.name));
    tenants.dedup_by(|a, b| a.name == b.name);
    tenants
}
