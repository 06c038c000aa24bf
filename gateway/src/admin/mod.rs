//! What an operator can see and change while the gateway serves.

mod api;
mod page;
mod state;
pub mod status;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use api::answer;
use arc_swap::ArcSwap;
use state::{State, StateFile};
use store::Store;
use tidegate_scheduler::Health;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    base::{
        config::Config,
        secrets::{ADMIN_TOKEN_VARIABLE, READ_TOKEN_VARIABLE, digest, token_from_environment},
    },
    catalog::Remembered,
    gateway::Gateway,
    services::dispatch::Change,
    tenants::UsageRow,
};

const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// A replica's usage shows at the others only once it is saved.
const SHARED_SAVE_INTERVAL: Duration = Duration::from_secs(9);

pub struct Admin {
    token: Option<[u8; 32]>,
    read_token: Option<[u8; 32]>,
    /// Its lock keeps changes in order.
    store: Mutex<Store>,
    drained: ArcSwap<BTreeSet<String>>,
    /// The stored models that the fleet has been told, and those that still have to be stored.
    pools: parking_lot::Mutex<[BTreeMap<String, Remembered>; 2]>,
}

impl Admin {
    pub fn open(config: &Config) -> anyhow::Result<Admin> {
        let [token, read_token] = [ADMIN_TOKEN_VARIABLE, READ_TOKEN_VARIABLE]
            .map(|name| token_from_environment(name).map(|token| digest(token.as_bytes())));
        let (path, is_named) = &config.state_file;
        let is_needed = token.is_some()
            || *is_named
            || path.exists()
            || config.pools.iter().any(|pool| pool.scales_from_zero);
        let opened =
            (is_needed && config.replicas.is_none()).then(|| StateFile::open(path)).transpose()?;
        let store = opened.map(|(file, state)| Store::in_file(file, state)).unwrap_or_default();
        Ok(Admin {
            token,
            read_token,
            store: store.into(),
            drained: ArcSwap::default(),
            pools: Default::default(),
        })
    }

    pub fn is_drained(&self, backend: &str) -> bool {
        self.drained.load().contains(backend)
    }
}

/// Puts the stored state into effect, at the start.
pub async fn restore(gateway: &Gateway) {
    let state = &gateway.admin.store.lock().await.state;
    gateway.usage.restore(state.usage.clone());
    enact(gateway, state);
}

/// `revision` is what Valkey has just shown. A change that is under way will see to it by itself.
pub async fn follow_shared_state(gateway: &Gateway, revision: u64) -> anyhow::Result<()> {
    let store = gateway.admin.store.try_lock().ok().filter(|store| store.revision() != revision);
    if let Some((mut store, replicas)) = store.zip(gateway.replicas.as_ref()) {
        store.catch_up(&replicas.valkey, &replicas.id).await?;
        enact(gateway, &store.state);
    }
    Ok(())
}

fn enact(gateway: &Gateway, state: &State) {
    if gateway.roster.overrides() != state.tenants {
        gateway.roster.set_overrides(state.tenants.clone());
    }
    let before = gateway.admin.drained.swap(Arc::new(state.drained.clone()));
    for backend in gateway.catalog.load().backends.iter().filter(|backend| backend.is_up()) {
        let is_drained = state.drained.contains(&backend.name);
        if is_drained != before.contains(&backend.name) {
            let health = if is_drained { Health::Draining } else { Health::Up };
            gateway.dispatcher.apply(Change::Health(backend.id, health));
        }
    }
    let [told, _] = &mut *gateway.admin.pools.lock();
    if *told != state.pools {
        told.clone_from(&state.pools);
        gateway.fleet.remember(gateway, told);
    }
}

/// Stores the edited state with the latest usage, and only then acts on it. Run it to its end.
async fn change(gateway: &Gateway, edit: impl Fn(&mut State)) -> anyhow::Result<()> {
    let mut store = gateway.admin.store.lock().await;
    let changed = match &gateway.replicas {
        Some(replicas) => store.change_shared(replicas, gateway.usage.rows(), edit).await,
        None => {
            // A reload may have brought the first pool that needs one.
            let config = gateway.config.load_full();
            if store.file.is_none() && config.pools.iter().any(|pool| pool.scales_from_zero) {
                store.file = Some(StateFile::open(&config.state_file.0)?.0);
            }
            store.change_file(gateway.usage.rows(), edit).await
        }
    };
    enact(gateway, &store.state);
    changed
}

/// Of all replicas, with the time since which it has been counted.
async fn usage(gateway: &Gateway) -> (Vec<UsageRow>, String) {
    let (store, own) = (gateway.admin.store.lock().await, gateway.usage.rows());
    let rows = if gateway.replicas.is_some() { store.shared_usage(&own) } else { own };
    (rows, store.state.usage_since.clone())
}

/// Saves usage, and the models of pools that scale from zero.
pub async fn save(gateway: &Gateway) {
    let (config, changed) = (gateway.config.load_full(), gateway.fleet.take_unsaved());
    let mut unsaved = std::mem::take(&mut gateway.admin.pools.lock()[1]);
    unsaved.extend(changed);
    let edit = |state: &mut State| {
        state.pools.extend(unsaved.clone());
        if !unsaved.is_empty() {
            state.pools.retain(|name, _| config.pools.iter().any(|pool| pool.name == *name));
        }
    };
    if let Err(error) = change(gateway, edit).await {
        tracing::error!("usage is not saved: {error:#}");
        gateway.admin.pools.lock()[1] = unsaved;
    }
}

/// Saves now and then, and logs warnings as they come up. Runs until it is dropped.
pub async fn keep_house(gateway: Arc<Gateway>) {
    let (mut saved, mut warned) = (Instant::now(), None);
    let interval = if gateway.replicas.is_some() { SHARED_SAVE_INTERVAL } else { SAVE_INTERVAL };
    loop {
        let warning = status::guarantee_warning(&gateway);
        if let Some(warning) = warning.as_ref().filter(|_| warning != warned) {
            tracing::warn!("{warning}");
        }
        warned = warning;
        gateway.fleet.follow_standbys(&gateway);
        let departed = gateway.fleet.take_departed();
        if !departed.is_empty()
            && let Err(error) =
                change(&gateway, |state| state.drained.retain(|name| !departed.contains(name)))
                    .await
        {
            tracing::error!(?departed, "these addresses stay drained: {error:#}");
        }
        let changed = gateway.fleet.take_unsaved();
        if saved.elapsed() >= interval || !changed.is_empty() {
            gateway.admin.pools.lock()[1].extend(changed);
            save(&gateway).await;
            saved = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
