use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_scheduler::{LaneSpec, ModelId, Pools, ServerId, ServerSpec};
use tokio_util::task::AbortOnDropHandle;

use super::{Catalog, Holder, ModelKey, ModelVersion, election::elect};
use crate::{
    backend::{self, Backend, Description, Inventory},
    config::{BackendConfig, Config, Pool},
    gateway::Gateway,
};

/// The backends, and the one place that turns what they report into the catalog and the lanes.
#[derive(Default)]
pub struct Fleet(Mutex<State>);

#[derive(Default)]
struct State {
    members: Vec<Member>,
    /// What the scheduler has been told.
    lanes: HashMap<(ServerId, ModelId), LaneSpec>,
    /// The first catalog waits for every backend, so that it does not depend on who answers first.
    started: bool,
}

struct Member {
    backend: Arc<Backend>,
    /// It has been lost for longer than requests are held.
    given_up: bool,
    /// No longer configured, and kept until its work is done.
    leaving: bool,
    _watcher: AbortOnDropHandle<()>,
}

/// One server's claim to hold a model.
struct Claim<'a> {
    backend: &'a Arc<Backend>,
    inventory: Arc<Inventory>,
    description: Arc<Description>,
}

impl Fleet {
    /// Makes the backends those of the current configuration, and returns when the new ones have
    /// been asked for their models. Only then do the old ones leave, so that no model has a gap.
    pub async fn apply(&self, gateway: &Arc<Gateway>) {
        let config = gateway.config.load_full();
        let joined: Vec<_> =
            config.backends.iter().filter_map(|wanted| self.admit(gateway, wanted)).collect();
        let surveys =
            futures_util::future::join_all(joined.iter().map(|backend| backend.monitor.survey()));
        let _ =
            tokio::time::timeout(2 * config.health.timeout + Duration::from_secs(1), surveys).await;

        let mut state = self.0.lock();
        let position =
            |member: &Member| config.backends.iter().position(|wanted| member.is(wanted));
        state.members.iter_mut().for_each(|member| member.leaving = position(member).is_none());
        state.members.sort_by_cached_key(position);
        state.started = true;
        state.rebuild(gateway);
    }

    /// Returns the backend if it is new.
    fn admit(&self, gateway: &Arc<Gateway>, wanted: &BackendConfig) -> Option<Arc<Backend>> {
        let mut state = self.0.lock();
        if let Some(member) = state.members.iter().find(|member| member.is(wanted)) {
            member.backend.reconfigure(wanted.clone());
            return None;
        }
        let id =
            gateway.dispatcher.with(|scheduler, _| scheduler.add_server(server_spec(wanted, 1)));
        let backend = Backend::new(id, wanted.clone(), gateway.workers);
        let watcher =
            AbortOnDropHandle::new(tokio::spawn(backend::watch(gateway.clone(), backend.clone())));
        state.members.push(Member {
            backend: backend.clone(),
            given_up: false,
            leaving: false,
            _watcher: watcher,
        });
        Some(backend)
    }

    pub fn rebuild(&self, gateway: &Gateway) {
        self.0.lock().rebuild(gateway);
    }

    /// Called after each probe: drops a server's models when the hold is over, restores them
    /// when it is back, and lets a server go that has left and is idle.
    pub fn follow_hold(&self, gateway: &Gateway, backend: &Backend) {
        let hold = gateway.config.load().scheduling.hold;
        let given_up = backend.monitor.lost_for().is_some_and(|lost| lost >= hold);
        let mut state = self.0.lock();
        let Some(position) =
            state.members.iter().position(|member| member.backend.id == backend.id)
        else {
            return;
        };
        let member = &mut state.members[position];
        let has_left = member.leaving
            && (given_up || !gateway.dispatcher.with(|scheduler, _| scheduler.is_busy(backend.id)));
        if has_left {
            state.members.remove(position);
            gateway.dispatcher.remove_server(backend.id);
            tracing::info!(backend = backend.name, "the backend has left");
        } else if std::mem::replace(&mut member.given_up, given_up) != given_up {
            state.rebuild(gateway);
        }
    }
}

impl Member {
    fn is(&self, wanted: &BackendConfig) -> bool {
        let config = self.backend.config.load();
        let encrypts = |pool: &Pool| (pool.grpc_tls.is_some(), pool.http_tls.is_some());
        (&config.grpc, &config.http) == (&wanted.grpc, &wanted.http)
            && encrypts(&config.pool) == encrypts(&wanted.pool)
    }
}

impl State {
    fn rebuild(&mut self, gateway: &Gateway) {
        if !self.started {
            return;
        }
        let (config, previous) = (gateway.config.load(), gateway.catalog.load_full());
        let mut catalog = Catalog::default();
        let mut claims: BTreeMap<ModelKey, Vec<Claim>> = BTreeMap::new();
        for Member { backend, given_up, .. } in self.members.iter().filter(|member| !member.leaving)
        {
            let (inventory, configured) = (backend.monitor.inventory(), backend.config.load());
            let spec = server_spec(&configured, inventory.gpus());
            gateway.dispatcher.with(|scheduler, now| scheduler.set_server(now, backend.id, spec));
            catalog.backends.push(backend.clone());
            for (name, version) in &inventory.unready {
                catalog
                    .models
                    .entry(name.clone())
                    .or_default()
                    .unready
                    .push((version.clone(), spec.pool));
            }
            for (key, description) in &inventory.ready {
                if *given_up {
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
            gateway.dispatcher.set_holders(&version);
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
        let set = |(server, model), spec| {
            gateway.dispatcher.with(|scheduler, now| scheduler.set_lane(now, server, model, spec))
        };
        lanes
            .iter()
            .filter(|(key, spec)| self.lanes.get(key) != Some(spec))
            .for_each(|(&key, &spec)| set(key, Some(spec)));
        gateway.catalog.store(Arc::new(catalog));

        let leaving: HashSet<_> = self
            .members
            .iter()
            .filter(|member| member.leaving)
            .map(|member| member.backend.id)
            .collect();
        let served: HashSet<_> = lanes.keys().map(|&(_, model)| model).collect();
        for &(server, model) in self.lanes.keys().filter(|key| !lanes.contains_key(key)) {
            match leaving.contains(&server) {
                // Its open sequences may finish.
                true => gateway
                    .dispatcher
                    .with(|scheduler, now| scheduler.drain_lane(now, server, model)),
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
            gateway.dispatcher.remove_model(version.id);
        }
        self.lanes = lanes;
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
    let Some(elected) = elect(&votes, in_service.as_ref()) else { return claims };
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
        gateway.dispatcher.with(|scheduler, _| scheduler.add_model())
    });
    let specs: Vec<_> = claims
        .iter()
        .map(|claim| claim.description.lane_spec(&|step| Some(claim.inventory.part(step)?.1)))
        .collect();
    let holders = claims.into_iter().map(|Claim { backend, description, .. }| {
        let pool = backend.config.load().pool.clone();
        let metrics = gateway.metrics.for_lane(&pool.name, &backend.name, &name);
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
        metrics: gateway.metrics.for_model(&name),
        holders,
        name,
        version,
    };
    (version, specs)
}

fn server_spec(config: &BackendConfig, reported_gpus: u32) -> ServerSpec {
    ServerSpec {
        pool: config.pool.index,
        gpus: config.gpus.unwrap_or(reported_gpus),
        fixed_window: config.pool.window,
    }
}
