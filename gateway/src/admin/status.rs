//! The answer to `GET /v1/status`.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};
use tidegate_scheduler::{Health, PoolStatus, TenantStatus};

use crate::{
    base::{config::TenantRules, names::wait_name},
    gateway::Gateway,
    replicas::{Replicas, Report},
    tenants::Occupant,
};

#[derive(Deserialize, Serialize)]
pub struct Status {
    pub version: String,
    pub gpus: u32,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub replicas: usize,
    #[serde(default)]
    pub pools: Vec<Pool>,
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
    #[serde(default)]
    pub gpus_in_use: f64,
    #[serde(default)]
    pub models: Vec<Lane>,
}

#[derive(Deserialize, Serialize)]
pub struct Lane {
    pub name: String,
    pub version: String,
    pub rows_per_second: Option<f64>,
    pub window_rows: f64,
}

#[derive(Deserialize, Serialize)]
pub struct Pool {
    pub name: String,
    pub servers: u32,
    pub gpus: u32,
    pub gpus_in_use: f64,
    pub gpus_demanded: f64,
    pub scale_from_zero: bool,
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
    let (catalog, others, mut lanes) =
        (gateway.catalog.load(), other_replicas(gateway), HashMap::<_, Vec<_>>::new());
    for model in catalog.models.values().flat_map(|model| &model.ready) {
        for lane in gateway.dispatcher.lanes(model.id) {
            let (name, version) = (model.name.clone(), model.version.to_string());
            lanes.entry(lane.server).or_default().push(Lane {
                name,
                version,
                rows_per_second: lane.rows_per_second,
                window_rows: lane.window_rows,
            });
        }
    }
    let mut pools = pools(gateway);
    for pool in &mut pools {
        for &(in_use, demanded) in others.iter().filter_map(|report| report.pools.get(&pool.name)) {
            pool.gpus_in_use += in_use;
            pool.gpus_demanded += part_of_demand(
                gateway,
                &pool.name,
                pool.servers,
                demanded,
                pool.gpus_demanded > 0.0,
            );
        }
    }
    let staying = catalog.backends.iter().map(|backend| (backend, false));
    let backends = staying.chain(catalog.leaving.iter().map(|backend| (backend, true))).map(
        |(backend, is_leaving)| {
            let (config, (gpus_in_use, in_flight, has_work)) =
                (backend.config.load(), load(gateway, backend));
            let state = match backend.health() {
                _ if is_leaving || gateway.admin.is_drained(&backend.name) => {
                    if has_work {
                        "draining"
                    } else {
                        "drained"
                    }
                }
                Some(Health::Up) => "up",
                Some(Health::Draining) => "draining",
                _ => "down",
            };
            Backend {
                name: backend.name.clone(),
                pool: config.pool.name.clone(),
                state: state.into(),
                gpus: config.gpus.unwrap_or_else(|| backend.inventory().gpus()),
                in_flight,
                gpus_in_use,
                models: lanes.remove(&backend.id).unwrap_or_default(),
            }
        },
    );
    let models = catalog.models.values().flat_map(|model| &model.ready).map(|model| Model {
        name: model.name.clone(),
        version: model.version.to_string(),
        servers: model.holders.iter().filter(|holder| holder.backend.is_up()).count(),
        waiting: gateway.dispatcher.waiting(model.id),
    });
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        gpus: gateway.dispatcher.gpus(),
        warnings: warnings(gateway),
        replicas: gateway.replicas.as_ref().map_or(1, Replicas::count),
        pools,
        backends: backends.collect(),
        models: models.collect(),
        tenants: shared_tenants(gateway),
    }
}

fn other_replicas(gateway: &Gateway) -> Arc<Vec<Report>> {
    gateway.replicas.as_ref().map(|replicas| replicas.others.load_full()).unwrap_or_default()
}

/// From all replicas: GPUs in use, requests in flight, and whether it has those or open sequences.
pub fn load(gateway: &Gateway, backend: &crate::upstream::Backend) -> (f64, u32, bool) {
    let own = gateway.dispatcher.server(backend.id);
    let others = other_replicas(gateway);
    let loads = others.iter().filter_map(|report| report.servers.get(&backend.name));
    loads.fold((own.gpus_in_use, own.in_flight, own.has_work), |sum, load| {
        (sum.0 + load.0, sum.1.saturating_add(load.1), sum.2 || load.2)
    })
}

/// Replicas that each ask for an empty pool's first server mean the same one.
fn part_of_demand(
    gateway: &Gateway,
    pool: &str,
    servers: u32,
    demanded: f64,
    asks_here: bool,
) -> f64 {
    let asks = |report: &&Report| report.pools.get(pool).is_some_and(|own| own.1 > 0.0);
    let askers = other_replicas(gateway).iter().filter(asks).count() + usize::from(asks_here);
    if servers == 0 { demanded / askers.max(1) as f64 } else { demanded }
}

/// This replica's own use and demand.
pub fn pools(gateway: &Gateway) -> Vec<Pool> {
    let all = gateway.dispatcher.pools();
    // So that the replicas' demands add up to one server.
    let first_server = 1.0 / gateway.replicas.as_ref().map_or(1, Replicas::count) as f64;
    let describe = |pool: &Arc<crate::base::config::Pool>| {
        let PoolStatus { servers, gpus, gpus_in_use, gpus_demanded } = all[usize::from(pool.index)];
        let gpus_demanded = if gateway.fleet.awaits_first_server(pool) {
            first_server
        } else {
            part_of_demand(gateway, &pool.name, servers, gpus_demanded, true)
        };
        Pool {
            name: pool.name.clone(),
            servers,
            gpus,
            gpus_in_use,
            gpus_demanded,
            scale_from_zero: pool.scales_from_zero,
        }
    };
    gateway.config.load().pools.iter().map(describe).collect()
}

fn warnings(gateway: &Gateway) -> Vec<String> {
    let config = gateway.config.load();
    let lookups = config.pools.iter().filter_map(|pool| {
        Some(format!(
            "pool {}: {}; the last good set stays",
            pool.name,
            gateway.discoveries.failure(&pool.name)?
        ))
    });
    let valkey = gateway.replicas.as_ref().filter(|replicas| !replicas.is_up()).map(|replicas| {
        format!("Valkey is unreachable, so this replica takes 1/{} of every cap, and nothing can be changed", replicas.count())
    });
    guarantee_warning(gateway)
        .into_iter()
        .chain(lookups)
        .chain(valkey)
        .chain(gateway.warnings.current().into_iter().map(|(_, text)| text))
        .collect()
}

/// With their use at all replicas.
pub fn shared_tenants(gateway: &Gateway) -> Vec<Tenant> {
    let (mut tenants, others) = (tenants(gateway), other_replicas(gateway));
    for tenant in &mut tenants {
        for other in others.iter().filter_map(|report| report.tenants.get(&tenant.name)) {
            tenant.gpus += other.gpus;
            tenant.running = tenant.running.saturating_add(other.running);
            tenant.waiting = tenant.waiting.saturating_add(other.waiting);
            if other.queue_delay > tenant.queue_delay_seconds {
                (tenant.queue_delay_seconds, tenant.waiting_for) =
                    (other.queue_delay, other.waiting_for.clone());
            }
        }
    }
    tenants
}

pub fn guarantee_warning(gateway: &Gateway) -> Option<String> {
    let (guaranteed, gpus) = (gateway.roster.guaranteed_gpus(), gateway.dispatcher.gpus());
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
        let status = gateway.dispatcher.tenant(tenant.id);
        describe(
            &tenant.name,
            &tenant.rules.load(),
            status,
            gateway.seats.held_by(Occupant::Tenant(tenant.id)),
        )
    });
    let others = other_replicas(gateway);
    let elsewhere = others.iter().flat_map(|report| report.tenants.keys());
    let names =
        config.tenants.iter().map(|rules| &rules.name).chain(overrides.0.keys()).chain(elsewhere);
    let absent = names.filter_map(|name| {
        Some(describe(name, config.rules_for(name)?, TenantStatus::default(), 0))
    });
    let mut tenants: Vec<_> = live.chain(absent).collect();
    tenants.sort_by(|a, b| a.name.cmp(&b.name));
    tenants.dedup_by(|a, b| a.name == b.name);
    tenants
}
