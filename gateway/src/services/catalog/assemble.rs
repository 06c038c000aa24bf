//! Makes one catalog of what the servers say that they hold.

use std::{collections::BTreeMap, sync::Arc};

use tidegate_scheduler::{Execution, LaneSpec, ModelId, Pools, SequenceSpec, ServerId};

use super::{Catalog, Holder, ModelVersion, election::elect};
use crate::{
    base::{
        config::Config,
        link,
        metrics::{LaneMetrics, Metrics},
        names::{ModelKey, Version},
    },
    upstream::{Backend, Description, Inventory},
};

/// A server, or a stand-in, that is not leaving.
pub struct Member<'a> {
    pub backend: &'a Arc<Backend>,
    /// It has been lost for longer than requests are held.
    pub is_given_up: bool,
}

/// One server's word that it holds a model.
struct Offer<'a> {
    backend: &'a Arc<Backend>,
    inventory: Arc<Inventory>,
    description: Arc<Description>,
    /// It serves nothing, and only keeps nodes from changing the model in its absence.
    is_given_up: bool,
}

impl Offer<'_> {
    /// A node's word, or what a pool of nodes once held, counts for less than the configuration's.
    fn is_joined(&self) -> bool {
        self.backend.upstream.node().is_some()
            || self.backend.is_standby() && self.backend.pool().admission.is_some()
    }

    /// Lower is better. What a pool once held must not outvote a server that is there.
    fn rank(&self) -> (bool, bool, bool) {
        (self.is_joined(), self.is_given_up, self.backend.is_standby())
    }
}

/// Those whose word decides what a model is.
fn voters<'a, 'b>(offers: impl Iterator<Item = &'a Offer<'b>> + Clone) -> Vec<&'a Offer<'b>> {
    let best = offers.clone().map(Offer::rank).min();
    offers.filter(|offer| Some(offer.rank()) == best).collect()
}

/// The highest version gets every request that names none. So nodes may offer none above that of
/// the dialled servers or, without any, above that of most nodes.
fn hold_down_versions(
    offers: &mut BTreeMap<ModelKey, Vec<Offer>>,
    previous: &Catalog,
    catalog: &mut Catalog,
) {
    let mut highest = BTreeMap::<&String, BTreeMap<ServerId, (_, &Version)>>::new();
    for ((name, version), offers) in offers.iter() {
        let own = offers.iter().map(|offer| (offer.backend.id, (offer.rank(), version)));
        highest.entry(name).or_default().extend(own);
    }
    let ceilings = highest.into_iter().filter_map(|(name, by_server)| {
        let dialled = by_server.values().filter(|((is_joined, ..), _)| !is_joined);
        let best = by_server.values().map(|&(rank, _)| rank).min()?;
        let votes = by_server.values().filter(|it| it.0 == best).map(|it| it.1.clone());
        let mut votes: Vec<_> = votes.collect();
        votes.sort();
        let in_service = previous.models.get(name).and_then(|model| model.ready.last());
        let elected = elect(&votes, in_service.map(|model| &model.version));
        Some((name.clone(), dialled.map(|it| it.1).max().or(elected)?.clone()))
    });
    let ceilings: BTreeMap<_, _> = ceilings.collect();
    offers.retain(|key, offers| {
        let Some(ceiling) = ceilings.get(&key.0).filter(|&ceiling| key.1 > *ceiling) else {
            return true;
        };
        let why = format!("its version is above the others' {ceiling}");
        offers.iter().for_each(|offer| leave_out(key, offer, &why, previous, catalog));
        false
    });
}

fn leave_out(key: &ModelKey, offer: &Offer, why: &str, previous: &Catalog, catalog: &mut Catalog) {
    let (backend, (model, version)) = (offer.backend, key);
    if !previous.conflicts.iter().any(|(known, it)| it.id == backend.id && known == key) {
        let (backend, version) = (&backend.name, version.as_str());
        tracing::warn!(backend, model, version, "the backend is left out for this model: {why}");
    }
    catalog.conflicts.push((key.clone(), backend.clone()));
}

/// A model keeps the id that it had in the `previous` catalog.
pub fn assemble(
    members: &[Member],
    previous: &Catalog,
    config: &Config,
    metrics: &Metrics,
    mut new_id: impl FnMut() -> ModelId,
) -> Catalog {
    let (mut catalog, mut offers) = (Catalog::default(), BTreeMap::<ModelKey, Vec<Offer>>::new());
    for &Member { backend, is_given_up } in members {
        let (inventory, pool) = (backend.inventory(), backend.pool().index);
        let list = if backend.is_standby() { &mut catalog.standbys } else { &mut catalog.backends };
        list.push(backend.clone());
        for (name, version) in &inventory.unready {
            catalog.models.entry(name.clone()).or_default().unready.push((version.clone(), pool));
        }
        for (key, description) in &inventory.ready {
            if is_given_up {
                catalog.models.entry(key.0.clone()).or_default().lost.push((key.1.clone(), pool));
            }
            let (inventory, description) = (inventory.clone(), description.clone());
            let offer = Offer { backend, inventory, description, is_given_up };
            if !(is_given_up && offer.is_joined()) {
                offers.entry(key.clone()).or_default().push(offer);
            }
        }
    }
    hold_down_versions(&mut offers, previous, &mut catalog);
    for (key, offers) in offers {
        let agreed = settle(&key, offers, previous, &mut catalog);
        if agreed.is_empty() {
            continue;
        }
        let id = previous.find(&key).map(|before| before.id).unwrap_or_else(|| {
            tracing::info!(model = key.0, version = key.1.as_str(), "the model is served");
            new_id()
        });
        let version = model_version(id, key, &agreed, config, metrics);
        catalog.models.entry(version.name.clone()).or_default().ready.push(Arc::new(version));
    }
    catalog
}

/// Keeps the offers that agree, and logs the others.
fn settle<'a>(
    key: &ModelKey,
    offers: Vec<Offer<'a>>,
    previous: &Catalog,
    catalog: &mut Catalog,
) -> Vec<Offer<'a>> {
    let votes: Vec<_> = voters(offers.iter()).iter().map(|it| it.description.signature()).collect();
    let in_service = previous.find(key).map(|version| version.description().signature());
    let Some(elected) = elect(&votes, in_service.as_ref()) else { return offers };
    let mut agreed = Vec::new();
    for offer in offers.into_iter().filter(|offer| !offer.is_given_up) {
        match offer.description.signature() {
            own if own == *elected => agreed.push(offer),
            own => {
                let why = format!("its signature differs from the others': {own}, not {elected}");
                leave_out(key, &offer, &why, previous, catalog);
            }
        }
    }
    // The first describes the model to clients.
    agreed.sort_by_key(Offer::is_joined);
    agreed
}

/// A gateway gives one server's configuration, and has many. An old one does not say how many, so
/// what it takes at once is learned.
fn behind_gateway(of_one: LaneSpec, offer: Option<&link::Offer>) -> LaneSpec {
    let slots = offer.map_or(u32::MAX, |offer| offer.sequence_slots.max(1));
    let is_told = offer.is_some() || of_one.execution == Execution::Streaming;
    LaneSpec {
        // One more, for the batch that is being compressed and sent.
        instances: offer.map_or(of_one.instances, |offer| offer.instances + 1),
        execution: if is_told { of_one.execution } else { Execution::Opaque },
        sequences: of_one.sequences.map(|spec| SequenceSpec { slots, ..spec }),
        queue_limit: None,
        most_rows: None,
        ..of_one
    }
}

fn model_version(
    id: ModelId,
    (name, version): ModelKey,
    offers: &[Offer],
    config: &Config,
    metrics: &Metrics,
) -> ModelVersion {
    let holders = offers.iter().map(|Offer { backend, inventory, description, .. }| {
        let pool = backend.pool();
        let metrics = match backend.is_standby() {
            true => Arc::new(LaneMetrics::new(&[])),
            false => metrics.for_lane(&pool.name, &backend.name, &name),
        };
        let spec = description.lane_spec(&|part| Some(inventory.part(part)?.1));
        let spec = LaneSpec { on_cpu: inventory.is_beside_gpus(description), ..spec };
        let far =
            inventory.far.as_ref().and_then(|far| far.offers.get(&(name.clone(), version.clone())));
        let (is_gateway, path) =
            (inventory.is_gateway, far.map(|it| it.path.clone()).unwrap_or_default());
        let spec = if is_gateway { behind_gateway(spec, far) } else { spec };
        let (backend, description) = (Arc::clone(backend), description.clone());
        Arc::new(Holder { backend, pool, description, spec, is_gateway, path, metrics })
    });
    let (holders, rule): (Vec<_>, _) = (holders.collect(), config.rule(&name));
    let believed = &holders[..offers.partition_point(|it| it.is_joined() == offers[0].is_joined())];
    let any = |holds: fn(&Holder) -> bool| believed.iter().any(|holder| holds(holder));
    ModelVersion {
        id,
        pools: Pools(holders.iter().fold(0, |bits, holder| bits | 1 << holder.pool.index))
            & rule.affinity.allowed,
        rule,
        has_batch_dimension: any(|holder| holder.spec.max_batch > 0),
        has_variable_shapes: any(|holder| holder.description.has_variable_shapes()),
        may_keep_state: any(|holder| {
            holder.spec.sequences.is_some() || holder.description.config.is_none()
        }),
        sequence_idle: believed
            .iter()
            .filter_map(|holder| Some(holder.spec.sequences?.idle_limit))
            .max(),
        leaves: offers[0].inventory.leaves(&offers[0].description),
        metrics: metrics.for_model(&name),
        holders,
        name,
        version,
    }
}
