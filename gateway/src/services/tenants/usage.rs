//! Totals per tenant, pool and model, for accounting.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_scheduler::ModelId;

use super::Tenant;
use crate::{base::config::Pool, services::catalog::ModelVersion};

const MAX_ROWS: usize = 20_000;
const MAX_CACHED: usize = 1024;

/// Spares a tenant's requests the ledger's lock and names.
pub(super) type Cache = Mutex<HashMap<(Option<ModelId>, Option<u8>), Arc<Mutex<Usage>>>>;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Usage {
    pub gpu_seconds: f64,
    pub requests: u64,
    pub request_bytes: u64,
    pub reply_bytes: u64,
    pub wait_seconds: f64,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct UsageRow {
    pub tenant: String,
    pub pool: String,
    pub model: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Default)]
pub struct Ledger(Mutex<BTreeMap<[String; 3], Arc<Mutex<Usage>>>>);

impl Usage {
    fn add(&mut self, more: Usage) {
        self.gpu_seconds += more.gpu_seconds;
        self.requests = self.requests.saturating_add(more.requests);
        self.request_bytes = self.request_bytes.saturating_add(more.request_bytes);
        self.reply_bytes = self.reply_bytes.saturating_add(more.reply_bytes);
        self.wait_seconds += more.wait_seconds;
    }
}

impl Ledger {
    pub fn add(
        &self,
        tenant: &Tenant,
        model: Option<&ModelVersion>,
        pool: Option<&Pool>,
        usage: Usage,
    ) {
        let mut cache = tenant.usage.lock();
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        let row = cache
            .entry((model.map(|model| model.id), pool.map(|pool| pool.index)))
            .or_insert_with(|| {
                let (pool, model) =
                    (pool.map_or("", |pool| &pool.name), model.map_or("", |model| &model.name));
                let (mut rows, mut key) =
                    (self.0.lock(), [&tenant.name, pool, model].map(String::from));
                // A relay chooses its guests' names, and must leave room for other tenants.
                let rules = tenant.rules.load();
                let is_guest = rules.max_guests.is_some() && tenant.name != rules.name;
                let most = if is_guest { MAX_ROWS / 2 } else { MAX_ROWS };
                if rows.len() >= most && !rows.contains_key(&key) {
                    key = [&rules.name, "", "(other)"].map(String::from);
                }
                rows.entry(key).or_default().clone()
            });
        row.lock().add(usage);
    }

    pub fn restore(&self, saved: Vec<UsageRow>) {
        let mut rows = self.0.lock();
        for UsageRow { tenant, pool, model, usage } in saved {
            rows.entry([tenant, pool, model]).or_default().lock().add(usage);
        }
    }

    pub fn rows(&self) -> Vec<UsageRow> {
        let rows = self.0.lock();
        let row = |(key, usage): (&[String; 3], &Arc<Mutex<Usage>>)| {
            let [tenant, pool, model] = key.clone();
            UsageRow { tenant, pool, model, usage: *usage.lock() }
        };
        rows.iter().map(row).collect()
    }
}

/// `total` with what has been added since `before` to make `now`.
pub fn add_growth(total: &[UsageRow], before: &[UsageRow], now: &[UsageRow]) -> Vec<UsageRow> {
    let key = |row: &UsageRow| [&row.tenant, &row.pool, &row.model].map(String::clone);
    let before: HashMap<_, _> = before.iter().map(|row| (key(row), row.usage)).collect();
    let mut sums: BTreeMap<_, _> = total.iter().map(|row| (key(row), row.usage)).collect();
    for row @ UsageRow { usage, .. } in now {
        let (mut key, old) = (key(row), before.get(&key(row)).copied().unwrap_or_default());
        if sums.len() >= MAX_ROWS && !sums.contains_key(&key) {
            key = [row.tenant.split([':', '/']).next().unwrap_or_default(), "", "(other)"]
                .map(String::from);
        }
        sums.entry(key).or_default().add(Usage {
            gpu_seconds: usage.gpu_seconds - old.gpu_seconds,
            requests: usage.requests.saturating_sub(old.requests),
            request_bytes: usage.request_bytes.saturating_sub(old.request_bytes),
            reply_bytes: usage.reply_bytes.saturating_sub(old.reply_bytes),
            wait_seconds: usage.wait_seconds - old.wait_seconds,
        });
    }
    sums.into_iter()
        .map(|([tenant, pool, model], usage)| UsageRow { tenant, pool, model, usage })
        .collect()
}
