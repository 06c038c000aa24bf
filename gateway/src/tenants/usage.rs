//! Totals per tenant, pool and model, for accounting.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_scheduler::ModelId;

use super::Tenant;
use crate::{catalog::ModelVersion, config::Pool};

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
                if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
                    key = [&tenant.rules.load().name, "", "(other)"].map(String::from);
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
