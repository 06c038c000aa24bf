//! The one place that turns what servers report into the catalog and the scheduler's lanes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use tidegate_scheduler::{LaneSpec, ModelId, Pools, ServerId, ServerSpec};

use super::{Catalog, Holder, ModelVersion, election::elect};
use crate::{
    base::{
        config::{BackendConfig, Config},
        metrics::LaneMetrics,
        names::ModelKey,
    },
    gateway::Gateway,
    services::dispatch::Change,
    upstream::{Backend, Description, Inventory},
};

/// What the scheduler has been told.
#[derive(Default)]
pub struct Lanes(HashMap<(ServerId, ModelId), LaneSpec>);

/// One server's claim to hold a model.
struct Claim<'a> {
    backend: &'a Arc<Backend>,
    inventory: Arc<Inventory>,
    description: Arc<Description>,
}

impl Lanes {
    /// `servers` come with whether they have been given up. Those `leaving` may finish their work.
    pub fn rebuild(
        &mut self,
        gateway: &Gateway,
        servers: &[(&Arc<Backend>, bool)],
        leaving: Vec<Arc<Backend>>,
    ) {
        let (config, previous) = (gateway.config.load(), gateway.catalog.load_full());
        let mut catalog = Catalog { leaving, ..Catalog::default() };
        let mut claims: BTreeMap<ModelKey, Vec<Claim>> = BTreeMap::new();
        for &(backend, given_up) in servers {
            let (inventory, configured) = (backend.inventory(), backend.config.load());
            let spec = server_spec(&configured, inventory.gpus());
            gateway.dispatcher.apply(Change::Server(backend.id, spec));
            if backend.is_standby() { &mut catalog.standbys } else { &mut catalog.backends }
                .push(backend.clone());
            for (name, version) in &inventory.unready {
                catalog
                    .models
                    .entry(name.clone())
                    .or_default()
                    .unready
                    .push((version.clone(), spec.pool));
            }
            for (key, description) in &inventory.ready {
                if given_up {
                    catalog
                        .models
                        .entry(key.0.clone())
                        .or_default()
                        .lost
                        .push((key.1.clone(), spec.pool));
                } else {
                    let claim = Claim {
                        backend,
                        inventory: inventory.clone(),
                        description: description.clone(),
                    };
                    claims.entry(key.clone()).or_default().push(claim);
                }
            }
        }

        let mut lanes = HashMap::new();
        for (key, claims) in claims {
            let agreed = settle(&key, claims, &previous, &mut catalog);
            let (version, specs) = assemble(gateway, &config, &previous, key, agreed);
            lanes.extend(
                version
                    .holders
                    .iter()
                    .zip(specs)
                    .map(|(holder, spec)| ((holder.backend.id, version.id), spec)),
            );
            let version = Arc::new(version);
            gateway.dispatcher.apply(Change::Holders(&version));
            catalog.models.entry(version.name.clone()).or_default().ready.push(version);
        }
        self.publish(gateway, &previous, catalog, lanes);
    }

    /// Lanes open before the catalog leads to them, and close after it has stopped.
    fn publish(
        &mut self,
        gateway: &Gateway,
        previous: &Catalog,
        catalog: Catalog,
        lanes: HashMap<(ServerId, ModelId), LaneSpec>,
    ) {
        let set =
            |(server, model), spec| gateway.dispatcher.apply(Change::Lane(server, model, spec));
        lanes
            .iter()
            .filter(|(key, spec)| self.0.get(key) != Some(spec))
            .for_each(|(&key, &spec)| set(key, Some(spec)));
        let leaving: HashSet<_> = catalog.leaving.iter().map(|backend| backend.id).collect();
        gateway.catalog.store(Arc::new(catalog));

        let served: HashSet<_> = lanes.keys().map(|&(_, model)| model).collect();
        for &(server, model) in self.0.keys().filter(|key| !lanes.contains_key(key)) {
            match leaving.contains(&server) {
                // Its open sequences may finish.
                true => gateway.dispatcher.apply(Change::DrainLane(server, model)),
                false => set((server, model), None),
            }
        }
        for version in previous
            .models
            .values()
            .flat_map(|model| &model.ready)
            .filter(|version| !served.contains(&version.id))
        {
            tracing::info!(
                model = version.name,
                version = version.version.as_str(),
                "the model is no longer served"
            );
            gateway.dispatcher.apply(Change::RemoveModel(version.id));
        }
        self.0 = lanes;
    }
}

/// Keeps the claims that agree, and reports the others.
fn settle<'a>(
    key: &ModelKey,
    claims: Vec<Claim<'a>>,
    previous: &Catalog,
    catalog: &mut Catalog,
) -> Vec<Claim<'a>> {
    let votes: Vec<_> = claims.iter().map(|claim| claim.description.signature()).collect();
    let in_service = previous.find(key).map(|version| version.description().signature());
    // What a pool once held must not outvote a server that is there.
    let real = claims.iter().zip(&votes).filter(|(claim, _)| !claim.backend.is_standby());
    let real: Vec<_> = real.map(|(_, vote)| vote.clone()).collect();
    let Some(elected) = elect(if real.is_empty() { &votes } else { &real }, in_service.as_ref())
    else {
        return claims;
    };
    let mut agreed = Vec::new();
    for (claim, vote) in claims.into_iter().zip(&votes) {
        if vote == elected {
            agreed.push(claim);
            continue;
        }
        if !previous
            .conflicts
            .iter()
            .any(|(known, backend)| known == key && backend.id == claim.backend.id)
        {
            tracing::warn!(
                backend = claim.backend.name,
                model = key.0,
                version = key.1.as_str(),
                found = vote.to_string(),
                expected = elected.to_string(),
                "the backend is left out for this model: its signature differs from the others'"
            );
        }
        catalog.conflicts.push((key.clone(), claim.backend.clone()));
    }
    agreed
}

fn assemble(
    gateway: &Gateway,
    config: &Config,
    previous: &Catalog,
    key: ModelKey,
    claims: Vec<Claim>,
) -> (ModelVersion, Vec<LaneSpec>) {
    let before = previous.find(&key);
    let (name, version) = key;
    let id = before.map(|before| before.id).unwrap_or_else(|| {
        tracing::info!(model = name, version = version.as_str(), "the model is served");
        gateway.dispatcher.add_model()
    });
    let specs: Vec<_> = claims
        .iter()
        .map(|claim| claim.description.lane_spec(&|step| Some(claim.inventory.part(step)?.1)))
        .collect();
    let holders = claims.into_iter().map(|Claim { backend, description, .. }| {
        let pool = backend.config.load().pool.clone();
        let metrics = match backend.is_standby() {
            true => Arc::new(LaneMetrics::new(&[])),
            false => gateway.metrics.for_lane(&pool.name, &backend.name, &name),
        };
        Arc::new(Holder { backend: backend.clone(), pool, description, metrics })
    });
    let holders: Vec<_> = holders.collect();
    let rule = config.rule(&name);
    let version = ModelVersion {
        id,
        pools: Pools(
            holders.iter().fold(0, |bits, holder| bits | 1 << holder.pool.index)
                & rule.affinity.allowed.0,
        ),
        rule,
        has_batch_dimension: specs.iter().any(|spec| spec.max_batch > 0),
        has_variable_shapes: holders.iter().any(|holder| holder.description.has_variable_shapes()),
        may_keep_state: specs.iter().any(|spec| spec.sequences.is_some())
            || holders.iter().any(|holder| holder.description.config.is_none()),
        sequence_idle: specs.iter().filter_map(|spec| Some(spec.sequences?.idle_limit)).max(),
        metrics: gateway.metrics.for_model(&name),
        holders,
        name,
        version,
    };
    (version, specs)
}

pub fn server_spec(config: &BackendConfig, reported_gpus: u32) -> ServerSpec {
    ServerSpec {
        pool: config.pool.index,
        gpus: config.gpus.unwrap_or(reported_gpus),
        fixed_window: config.pool.window,
    }
}
