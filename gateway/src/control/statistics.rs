//! Statistics merged over servers. The totals are sums of changes, never of the servers' own
//! totals, so that they cannot fall when a server restarts or leaves.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tidegate_protos::{
    Status,
    inference::{ModelStatistics, ModelStatisticsRequest, ModelStatisticsResponse},
    method,
};
use tidegate_scheduler::Statistics;
use tokio::time::Instant;

use super::{counters, ensemble};
use crate::{
    base::names::{ModelKey, Version},
    client::Client,
    gateway::Gateway,
    services::dispatch::Change,
    upstream::Backend,
};

/// How often a server with traffic is asked, so that the scheduler follows its speed.
const POLL: Duration = Duration::from_millis(200);
/// Thousands of jobs may ask around every event, and Triton answers on one thread.
const MIN_GAP: Duration = Duration::from_millis(10);
/// Above this, the totals of models that are no longer served are forgotten.
const MAX_TOTALS: usize = 8192;

/// By model, and then by pool, since a client sees only its own pools.
#[derive(Default)]
pub struct Totals(
    Mutex<BTreeMap<ModelKey, BTreeMap<u8, ModelStatistics>>>,
    Mutex<HashMap<String, Arc<Ledger>>>,
);

/// One server's last readings. Its lock keeps them in order.
#[derive(Default)]
pub struct Ledger(tokio::sync::Mutex<Readings>);

#[derive(Default)]
struct Readings {
    last: BTreeMap<ModelKey, ModelStatistics>,
    /// When each model was last asked for; the empty name stands for all.
    asked: HashMap<String, Instant>,
}

/// Answers `ModelStatistics` with figures at least as new as the call.
pub async fn merged(
    client: &Client,
    name: &str,
    version: &str,
) -> Result<ModelStatisticsResponse, Status> {
    let (gateway, view) = (&*client.gateway, client.view());
    let models: Vec<_> = match (name, version) {
        ("", _) => view.versions().collect(),
        (_, "") => view.versions_of(name).collect(),
        _ => view
            .resolve(name, version)
            .map(|model| vec![model])
            .or_else(|_| Version::requested(version).map(|_| Vec::new()))?,
    };
    if models.is_empty() && !name.is_empty() {
        return Err(Status::invalid(match view.versions_of(name).next() {
            None => format!("requested model '{name}' is not available"),
            Some(_) => format!("requested model version is not available for model '{name}'"),
        }));
    }
    let backends: BTreeMap<_, _> = models
        .iter()
        .flat_map(|model| &model.holders)
        .map(|holder| (holder.backend.id, &holder.backend))
        .collect();
    let timeout = gateway.config.load().health.timeout;
    // On a task of its own, a reading is neither lost nor repeated if this client hangs up.
    join_all(backends.into_values().map(|backend| {
        let (gateway, backend, name) = (client.gateway.clone(), backend.clone(), name.to_owned());
        tokio::time::timeout(
            timeout,
            tokio::spawn(async move { refresh(&gateway, &backend, &name).await }),
        )
    }))
    .await;

    let totals = gateway.statistics.0.lock();
    let entries = models.iter().map(|model| {
        // Clients read the first entry unchecked, so a known model always has one.
        let mut entry = ModelStatistics {
            name: model.name.clone(),
            version: model.version.to_string(),
            ..Default::default()
        };
        counters::add(&mut entry, &ModelStatistics::default());
        let pools = totals.get(&(model.name.clone(), model.version.clone())).into_iter().flatten();
        for (_, total) in pools.filter(|&(&pool, _)| view.pools.contains(pool)) {
            counters::add(&mut entry, total);
        }
        entry
    });
    Ok(ModelStatisticsResponse { model_stats: entries.collect() })
}

/// Polls the models to which requests have been sent. Runs until it is dropped.
pub async fn follow(gateway: &Gateway, backend: &Backend) {
    let mut sent: HashMap<String, u64> = HashMap::new();
    loop {
        let pause = gateway.catalog.load().stretch(POLL);
        tokio::time::sleep(pause).await;
        let (catalog, inventory) = (gateway.catalog.load_full(), backend.inventory());
        let mut now_sent = HashMap::new();
        for (name, _) in inventory.ready.keys() {
            let holders = catalog
                .models
                .get(name)
                .into_iter()
                .flat_map(|model| &model.ready)
                .flat_map(|model| &model.holders);
            now_sent.extend(
                holders
                    .filter(|holder| holder.backend.id == backend.id)
                    .take(1)
                    .map(|holder| (name.clone(), holder.metrics.requests.get())),
            );
        }
        let mut used: Vec<_> = now_sent
            .keys()
            .map(String::as_str)
            .filter(|&name| sent.get(name).unwrap_or(&0) != &now_sent[name])
            .collect();
        // An ensemble's time shows under its steps, which must be read at the same moment.
        if inventory
            .ready
            .iter()
            .any(|((name, _), model)| !model.steps().is_empty() && used.contains(&name.as_str()))
        {
            used = vec![""];
        }
        for name in used {
            refresh(gateway, backend, name).await;
        }
        sent = now_sent;
    }
}

async fn refresh(gateway: &Gateway, backend: &Backend, name: &str) {
    let wanted = Instant::now();
    let ledger = {
        let mut ledgers = gateway.statistics.1.lock();
        if ledgers.len() >= MAX_TOTALS {
            let catalog = gateway.catalog.load();
            ledgers.retain(|name, _| catalog.backends.iter().any(|backend| backend.name == *name));
        }
        ledgers.entry(backend.name.clone()).or_default().clone()
    };
    let mut readings = ledger.0.lock().await;
    let (asked, inventory) = (readings.asked.get(name).copied(), backend.inventory());
    if asked.is_some_and(|asked| asked >= wanted)
        || !backend.is_up()
        || !inventory.has_extension("statistics")
    {
        return;
    }
    if let Some(asked) = asked.filter(|asked| asked.elapsed() < MIN_GAP) {
        tokio::time::sleep_until(asked + MIN_GAP).await;
    }
    readings.asked.retain(|_, asked| asked.elapsed() < Duration::from_secs(60));
    readings.asked.insert(name.into(), Instant::now());
    let request = ModelStatisticsRequest { name: name.into(), version: String::new() };
    let ask = backend.upstream.ask::<ModelStatisticsResponse>(method!("ModelStatistics"), &request);
    let Ok(Ok(response)) = tokio::time::timeout(gateway.config.load().health.timeout, ask).await
    else {
        return;
    };

    // An unload resets a model's counters. One that is merely unlisted for a moment keeps them.
    let has_room = readings.last.len() < MAX_TOTALS;
    readings.last.retain(|key, _| {
        inventory.ready.contains_key(key) || has_room && !inventory.unready.contains(key)
    });
    let mut changes = BTreeMap::new();
    for reading in response.model_stats {
        let key = (reading.name.clone(), Version::new(reading.version.clone()));
        if inventory.ready.contains_key(&key) {
            let change = record(gateway, backend, &key, readings.last.get(&key), &reading);
            changes.extend(change.map(|change| (key.clone(), change)));
            readings.last.insert(key, reading);
        }
    }
    let catalog = gateway.catalog.load();
    for (key, model) in changes.keys().filter_map(|key| Some((key, catalog.find(key)?))) {
        if let Some(statistics) = ensemble::executed(&inventory, &changes, key) {
            gateway.dispatcher.apply(Change::Reading(backend.id, model.id, &statistics));
        }
    }
}

/// Adds a reading to the totals, and returns what it says about speed.
fn record(
    gateway: &Gateway,
    backend: &Backend,
    key: &ModelKey,
    before: Option<&ModelStatistics>,
    reading: &ModelStatistics,
) -> Option<Statistics> {
    let catalog = gateway.catalog.load();
    let change = before.and_then(|before| counters::since(before, reading));
    let mut totals = gateway.statistics.0.lock();
    if totals.len() >= MAX_TOTALS {
        totals.retain(|key, _| catalog.find(key).is_some());
    }
    let total = totals.entry(key.clone()).or_default().entry(backend.config.load().pool.index);
    counters::add(total.or_default(), change.as_ref().unwrap_or(reading));
    drop(totals);

    // A model's first execution is its warm-up, and says nothing about its speed.
    let is_warm = before.is_some_and(|before| before.execution_count > 0);
    change.filter(|_| is_warm).map(|change| counters::for_scheduler(&change))
}
