//! What an operator can see and change while the gateway serves.

mod api;
mod state;
pub mod status;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use api::answer;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use state::{State, StateFile};
use tidegate_scheduler::Health;

use crate::{config::Config, gateway::Gateway, identity::digest};

const TOKEN_VARIABLE: &str = "TIDEGATE_ADMIN_TOKEN";
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Admin {
    token: Option<[u8; 32]>,
    /// Its lock keeps changes in order. `None` where nothing is stored.
    store: Mutex<Option<(StateFile, State)>>,
    drained: ArcSwap<BTreeSet<String>>,
    usage_since: String,
}

pub fn token() -> Option<String> {
    std::env::var(TOKEN_VARIABLE)
        .ok()
        .map(|token| token.trim().to_owned())
        .filter(|token| !token.is_empty())
}

impl Admin {
    pub fn open(config: &Config) -> anyhow::Result<Admin> {
        let (token, (path, is_named)) =
            (token().map(|token| digest(token.as_bytes())), &config.state_file);
        let store = (token.is_some() || *is_named || path.exists())
            .then(|| StateFile::open(path))
            .transpose()?;
        let usage_since =
            store.as_ref().map_or_else(state::timestamp, |(_, state)| state.usage_since.clone());
        Ok(Admin { token, store: store.into(), drained: ArcSwap::default(), usage_since })
    }

    pub fn is_drained(&self, backend: &str) -> bool {
        self.drained.load().contains(backend)
    }
}

/// Puts the stored state into effect, at the start.
pub fn restore(gateway: &Gateway) {
    if let Some((_, state)) = &*gateway.admin.store.lock() {
        gateway.usage.restore(state.usage.clone());
        enact(gateway, state);
    }
}

fn enact(gateway: &Gateway, state: &State) {
    gateway.roster.set_overrides(state.tenants.clone());
    let before = gateway.admin.drained.swap(Arc::new(state.drained.clone()));
    for backend in gateway.catalog.load().backends.iter().filter(|backend| backend.monitor.is_up())
    {
        let is_drained = state.drained.contains(&backend.name);
        if is_drained != before.contains(&backend.name) {
            let health = if is_drained { Health::Draining } else { Health::Up };
            gateway
                .dispatcher
                .with(|scheduler, now| scheduler.handle_health(now, backend.id, health));
        }
    }
}

/// Stores the edited state with the latest usage, and only then acts on it. It blocks.
fn change(gateway: &Gateway, edit: impl FnOnce(&mut State)) -> anyhow::Result<()> {
    let mut store = gateway.admin.store.lock();
    let Some((file, state)) = &mut *store else { return Ok(()) };
    let mut next = state.clone();
    next.usage = gateway.usage.rows();
    edit(&mut next);
    if next != *state {
        file.write(&next)?;
        if (&next.tenants, &next.drained) != (&state.tenants, &state.drained) {
            enact(gateway, &next);
        }
        *state = next;
    }
    Ok(())
}

pub async fn save_usage(gateway: &Arc<Gateway>) {
    let gateway = gateway.clone();
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || change(&gateway, |_| {})).await {
        tracing::error!("usage is not saved: {error:#}");
    }
}

/// Saves usage now and then, and logs warnings as they come up. Runs until it is dropped.
pub async fn keep_house(gateway: Arc<Gateway>) {
    let (mut saved, mut warned) = (tokio::time::Instant::now(), None);
    loop {
        let warning = status::guarantee_warning(&gateway);
        if let Some(warning) = warning.as_ref().filter(|_| warning != warned) {
            tracing::warn!("{warning}");
        }
        warned = warning;
        if saved.elapsed() >= SAVE_INTERVAL {
            save_usage(&gateway).await;
            saved = tokio::time::Instant::now();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
