//! Which backends there are: those that have come, are leaving, or stand in for an empty pool.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tidegate_scheduler::ServerId;
use tokio_util::task::AbortOnDropHandle;

use super::{
    publish::{Lanes, server_spec},
    standby::{Remembered, Standby},
};
use crate::{
    base::config::{BackendConfig, HostPort, Pool},
    gateway::Gateway,
    services::dispatch::Change,
    upstream::{Backend, Dialled, Nobody},
};

#[derive(Default)]
pub struct Fleet(Mutex<State>);

#[derive(Default)]
struct State {
    members: Vec<Member>,
    /// By pool.
    standbys: BTreeMap<String, Standby>,
    lanes: Lanes,
    /// The first catalog waits for every backend, so that it does not depend on who answers first.
    started: bool,
    /// A new configuration's servers are being asked for their models, so none may leave yet.
    is_applying: bool,
    /// Drained servers that discovery no longer finds, whose addresses may go to others.
    departed: Vec<String>,
}

struct Member {
    backend: Arc<Backend>,
    /// It has been lost for longer than requests are held.
    given_up: bool,
    /// No longer wanted, and kept until its work is done.
    leaving: bool,
    _watcher: AbortOnDropHandle<()>,
}

fn new_backend(gateway: &Gateway, config: BackendConfig) -> Arc<Backend> {
    let id = gateway.dispatcher.add_server(server_spec(&config, 1));
    Backend::new(id, config, |config| match config.load().grpc.port() {
        0 => Box::new(Nobody),
        _ => Box::new(Dialled::new(config.clone(), gateway.workers)),
    })
}

impl Fleet {
    /// Makes the backends those of the current configuration, and returns when the new ones have
    /// been asked for their models. Only then do the old ones leave, so that no model has a gap.
    pub async fn apply(&self, gateway: &Arc<Gateway>) {
        self.0.lock().is_applying = true;
        gateway.discoveries.apply(gateway).await;
        let config = gateway.config.load_full();
        let wanted = gateway.discoveries.backends(&config);
        let unknown: Vec<_> = {
            let mut state = self.0.lock();
            wanted.iter().for_each(|wanted| state.admit(gateway, wanted));
            let backends = state.members.iter().map(|member| member.backend.clone());
            backends.filter(|backend| !state.started || backend.health().is_none()).collect()
        };
        let surveys =
            futures_util::future::join_all(unknown.iter().map(|backend| backend.survey()));
        let _ =
            tokio::time::timeout(2 * config.health.timeout + Duration::from_secs(1), surveys).await;
        {
            let mut state = self.0.lock();
            (state.started, state.is_applying) = (true, false);
        }
        self.follow_discovery(gateway);
    }

    /// A server that is no longer found leaves at once. If it was the last, a stand-in holds its models.
    pub fn follow_discovery(&self, gateway: &Arc<Gateway>) {
        let (wanted, mut state) =
            (gateway.discoveries.backends(&gateway.config.load()), self.0.lock());
        wanted.iter().for_each(|wanted| state.admit(gateway, wanted));
        if state.is_applying {
            return;
        }
        let position = |member: &Member| wanted.iter().position(|wanted| member.is(wanted));
        state.members.iter_mut().for_each(|member| member.leaving = position(member).is_none());
        state.members.sort_by_cached_key(position);
        state.rebuild(gateway);
    }

    pub fn rebuild(&self, gateway: &Gateway) {
        self.0.lock().rebuild(gateway);
    }

    /// Also one that is leaving.
    pub fn server_named(&self, name: &str) -> Option<ServerId> {
        self.0
            .lock()
            .members
            .iter()
            .map(|member| &member.backend)
            .find(|backend| backend.name == name)
            .map(|backend| backend.id)
    }

    /// Takes the stored models of pools that have no server to say otherwise.
    pub fn remember(&self, gateway: &Gateway, stored: &BTreeMap<String, Remembered>) {
        let mut state = self.0.lock();
        state.follow_pools(gateway);
        for (name, standby) in state
            .standbys
            .iter()
            .filter(|(_, standby)| standby.since.is_some() && !standby.is_unsaved)
        {
            let stored =
                stored.get(name).filter(|_| standby.backend.config.load().pool.scales_from_zero);
            if let Some(inventory) = stored.and_then(|stored| stored.inventory().ok()) {
                standby.backend.set_inventory(inventory);
            }
        }
        state.rebuild(gateway);
    }

    /// The models of pools that scale from zero, where they have changed since this was last asked.
    pub fn take_unsaved(&self) -> BTreeMap<String, Remembered> {
        let mut state = self.0.lock();
        let changed = state.standbys.iter_mut().filter_map(|(name, standby)| {
            let is_due = standby.backend.config.load().pool.scales_from_zero
                && std::mem::take(&mut standby.is_unsaved);
            is_due.then(|| (name.clone(), Remembered::from(&*standby.backend.inventory())))
        });
        changed.collect()
    }

    pub fn take_departed(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().departed)
    }

    /// Whether the pool would stay empty for good, since nobody can ask for models that are not known.
    pub fn awaits_first_server(&self, pool: &Pool) -> bool {
        let is_blank = |standby: &Standby| standby.backend.inventory().ready.is_empty();
        pool.scales_from_zero && self.0.lock().standbys.get(&pool.name).is_none_or(is_blank)
    }

    /// Ends the hold of pools that have been empty for too long. Call it now and then.
    pub fn follow_standbys(&self, gateway: &Gateway) {
        let (hold, mut state, mut has_changed) =
            (gateway.config.load().scheduling.hold, self.0.lock(), false);
        for standby in state.standbys.values_mut() {
            let is_over = standby.since.is_some_and(|since| since.elapsed() >= hold)
                && !standby.backend.config.load().pool.scales_from_zero;
            has_changed |= std::mem::replace(&mut standby.given_up, is_over) != is_over;
        }
        if has_changed {
            state.rebuild(gateway);
        }
    }

    /// Called after each probe: drops a server's models when the hold is over, restores them
    /// when it is back, and lets a server go that has left and is idle.
    pub fn follow_hold(&self, gateway: &Gateway, backend: &Backend) {
        let hold = gateway.config.load().scheduling.hold;
        let given_up = backend.lost_for().is_some_and(|lost| lost >= hold);
        let mut state = self.0.lock();
        let Some(position) =
            state.members.iter().position(|member| member.backend.id == backend.id)
        else {
            return;
        };
        let member = &mut state.members[position];
        let has_left =
            member.leaving && (given_up || !crate::admin::status::load(gateway, backend).2);
        if has_left {
            state.members.remove(position);
            if backend.config.load().pool.discovery.is_some()
                && gateway.admin.is_drained(&backend.name)
            {
                state.departed.push(backend.name.clone());
            }
            gateway.dispatcher.apply(Change::RemoveServer(backend.id));
            tracing::info!(backend = backend.name, "the backend has left");
            state.rebuild(gateway);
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
    fn admit(&mut self, gateway: &Arc<Gateway>, wanted: &BackendConfig) {
        if let Some(member) = self.members.iter().find(|member| member.is(wanted)) {
            return member.backend.config.store(wanted.clone());
        }
        let backend = new_backend(gateway, wanted.clone());
        let watcher = AbortOnDropHandle::new(tokio::spawn(super::monitor::watch(
            gateway.clone(),
            backend.clone(),
        )));
        self.members.push(Member { backend, given_up: false, leaving: false, _watcher: watcher });
    }

    /// Gives a stand-in to each pool that can be empty. Returns those of pools that have gone.
    fn follow_pools(&mut self, gateway: &Gateway) -> Vec<Standby> {
        let mut before = std::mem::take(&mut self.standbys);
        for pool in gateway
            .config
            .load()
            .pools
            .iter()
            .filter(|pool| pool.discovery.is_some() || pool.scales_from_zero)
        {
            let [grpc, http, metrics] =
                [(); 3].map(|()| HostPort::from(SocketAddr::from(([0; 4], 0))));
            let config = BackendConfig { pool: pool.clone(), grpc, http, metrics, gpus: pool.gpus };
            let mut standby = before.remove(&pool.name).unwrap_or_else(|| Standby {
                backend: new_backend(gateway, config.clone()),
                since: None,
                given_up: false,
                is_unsaved: false,
            });
            standby.backend.config.store(config);
            // Otherwise a server that was given up would have its hold twice.
            let counts =
                |member: &&Member| !(member.leaving || member.given_up && pool.scales_from_zero);
            let own = self.members.iter().filter(counts).map(|member| &member.backend);
            let own = own.filter(|backend| backend.config.load().pool.index == pool.index);
            let held = own
                .map(|backend| backend.inventory())
                .filter(|inventory| !inventory.ready.is_empty());
            standby.follow(&held.collect::<Vec<_>>());
            self.standbys.insert(pool.name.clone(), standby);
        }
        before.into_values().collect()
    }

    fn rebuild(&mut self, gateway: &Gateway) {
        if !self.started {
            return;
        }
        let gone = self.follow_pools(gateway);
        let staying = self
            .members
            .iter()
            .filter(|member| !member.leaving)
            .map(|member| (&member.backend, member.given_up));
        let standing_in = self.standbys.values().filter(|standby| standby.since.is_some());
        let servers: Vec<_> = staying
            .chain(standing_in.map(|standby| (&standby.backend, standby.given_up)))
            .collect();
        let leaving = self
            .members
            .iter()
            .filter(|member| member.leaving)
            .map(|member| member.backend.clone());
        self.lanes.rebuild(gateway, &servers, leaving.collect());
        gone.iter()
            .for_each(|standby| gateway.dispatcher.apply(Change::RemoveServer(standby.backend.id)));
    }
}
