//! The tenants that exist now, with the limits that hold for them.

mod alias;
mod overrides;
mod seats;
mod usage;

use std::{collections::BTreeMap, sync::Arc};

pub use alias::{Alias, Aliases};
use arc_swap::ArcSwap;
pub use overrides::{Override, Overrides};
use parking_lot::Mutex;
pub use seats::{Occupant, Seat, Seats};
use tidegate_protos::Status;
use tidegate_scheduler::{TenantId, TenantSpec};
use tokio::time::Instant;
pub use usage::{Ledger, Usage, UsageRow, add_growth};

use crate::{
    base::{
        config::{Config, TenantRules},
        memory::Share,
        warnings::Slot,
    },
    services::{
        dispatch::{Change, Dispatcher},
        identity::Identity,
    },
};

pub struct Tenant {
    /// `TEMPLATE:SUBJECT` for a template's.
    pub name: String,
    pub id: TenantId,
    /// Follows reloads.
    pub rules: ArcSwap<TenantRules>,
    /// `None` for the anonymous tenant, which has nobody to be kept apart from.
    pub memory: Option<Arc<Share>>,
    usage: usage::Cache,
    last_seen: Mutex<Instant>,
}

impl Tenant {
    fn follow_cap(&self, cap: Option<f64>) {
        if let Some(share) = &self.memory {
            share.is_paused.store(cap == Some(0.0), std::sync::atomic::Ordering::Relaxed);
        }
    }

    fn new(name: String, id: TenantId, rules: Arc<TenantRules>, has_others: bool) -> Arc<Tenant> {
        let (memory, last_seen) = (has_others.then(Arc::default), Instant::now().into());
        Arc::new(Tenant {
            name,
            id,
            rules: rules.into(),
            memory,
            usage: Default::default(),
            last_seen,
        })
    }

    pub fn has_others(&self) -> bool {
        self.memory.is_some()
    }

    pub fn is_stranger(&self) -> bool {
        self.name.is_empty()
    }

    fn is_from_template(&self) -> bool {
        self.name.contains(':')
    }
}

pub struct Roster {
    dispatcher: Arc<Dispatcher>,
    state: Mutex<State>,
    /// Stands for callers whom nobody has asked who they are. It never has work.
    pub stranger: Arc<Tenant>,
    overcommitted: Slot,
}

#[derive(Default)]
struct State {
    tenants: BTreeMap<String, Arc<Tenant>>,
    overrides: Overrides,
}

impl Roster {
    pub fn new(dispatcher: Arc<Dispatcher>, overcommitted: Slot) -> Roster {
        let stranger = Tenant::new(
            String::new(),
            TenantId::default(),
            TenantRules::unconfined("").into(),
            true,
        );
        Roster { dispatcher, state: Mutex::default(), stranger, overcommitted }
    }

    pub fn apply(&self, config: &Config) {
        let (state, has_others) = (&mut *self.state.lock(), config.grants.is_some());
        let by_name: BTreeMap<_, _> =
            config.tenants.iter().map(|rules| (&rules.name, rules)).collect();
        state.tenants.retain(|_, tenant| {
            let rules = by_name.get(&tenant.rules.load().name).filter(|rules| {
                rules.max_subjects.is_some() == tenant.is_from_template()
                    && has_others == tenant.has_others()
            });
            match rules {
                Some(&rules) => tenant.rules.store(rules.clone()),
                None => self.dispatcher.apply(Change::RemoveTenant(tenant.id)),
            }
            // A pool's index may have gone to another.
            tenant.usage.lock().clear();
            rules.is_some()
        });
        for rules in config.tenants.iter().filter(|rules| rules.max_subjects.is_none()) {
            if !state.tenants.contains_key(&rules.name) {
                self.add(state, rules.name.clone(), rules, has_others);
            }
        }
        self.publish(state);
    }

    pub fn set_overrides(&self, overrides: Overrides) {
        let state = &mut *self.state.lock();
        state.overrides = overrides;
        self.publish(state);
    }

    fn publish(&self, state: &State) {
        for tenant in state.tenants.values() {
            let spec = state.overrides.spec(&tenant.name, &tenant.rules.load());
            self.dispatcher.apply(Change::Tenant(tenant.id, spec));
            tenant.follow_cap(spec.cap);
        }
    }

    fn add(
        &self,
        state: &mut State,
        name: String,
        rules: &Arc<TenantRules>,
        has_others: bool,
    ) -> Arc<Tenant> {
        let spec = state.overrides.spec(&name, rules);
        let id = self.dispatcher.add_tenant(spec);
        let tenant = Tenant::new(name.clone(), id, rules.clone(), has_others);
        tenant.follow_cap(spec.cap);
        state.tenants.insert(name, tenant.clone());
        tenant
    }

    /// The tenant that an identity means, made from its template if need be.
    pub fn admit(&self, identity: &Identity) -> Result<Arc<Tenant>, Status> {
        let (state, rules) = (&mut *self.state.lock(), &identity.rules);
        let name = identity
            .subject
            .as_ref()
            .map_or_else(|| rules.name.clone(), |subject| format!("{}:{subject}", rules.name));
        if let Some(tenant) = state.tenants.get(&name) {
            *tenant.last_seen.lock() = Instant::now();
            return Ok(tenant.clone());
        }
        let limit = rules.max_subjects.ok_or_else(tenant_removed)?;
        let siblings = state.tenants.range(format!("{}:", rules.name)..format!("{};", rules.name));
        let siblings = siblings.map(|(_, tenant)| tenant);
        if siblings.clone().count() >= limit {
            let unused = siblings.filter(|tenant| Arc::strong_count(tenant) == 1);
            let oldest =
                unused.min_by_key(|tenant| *tenant.last_seen.lock()).cloned().ok_or_else(|| {
                    Status::unavailable(format!(
                        "the template '{}' has {limit} tenants in use, its limit (max_subjects)",
                        rules.name
                    ))
                })?;
            state.tenants.remove(&oldest.name);
            self.dispatcher.apply(Change::RemoveTenant(oldest.id));
        }
        Ok(self.add(state, name, rules, true))
    }

    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.state.lock().tenants.values().cloned().collect()
    }

    pub fn overrides(&self) -> Overrides {
        self.state.lock().overrides.clone()
    }

    pub fn spec(&self, tenant: &Tenant) -> TenantSpec {
        self.state.lock().overrides.spec(&tenant.name, &tenant.rules.load())
    }

    /// Warns while the guarantees are more than the servers can give.
    pub fn review_guarantees(&self) {
        let (guaranteed, gpus) = (self.guaranteed_gpus(), self.dispatcher.gpus());
        self.overcommitted.set((guaranteed > f64::from(gpus) + 1e-9).then(|| {
            format!("guarantees add up to {guaranteed:.2} GPUs and {gpus} are up, so they shrink in proportion")
        }));
    }

    fn guaranteed_gpus(&self) -> f64 {
        let state = self.state.lock();
        state
            .tenants
            .values()
            .map(|tenant| state.overrides.spec(&tenant.name, &tenant.rules.load()).guarantee)
            .sum()
    }
}

pub fn tenant_removed() -> Status {
    Status::new(
        tidegate_protos::Code::UNAUTHENTICATED,
        "the caller's tenant has been removed from the gateway",
    )
}
