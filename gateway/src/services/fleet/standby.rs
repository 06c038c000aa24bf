//! Stands in for a pool's servers while it has none, so that requests wait for its models.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde::{Deserialize, Serialize};
use tidegate_protos::inference::ModelConfigResponse;
use tidegate_scheduler::ServerId;
use tokio::time::Instant;

use crate::{
    base::{config::BackendConfig, names::Version},
    upstream::{Backend, Description, Inventory, Nobody},
};

/// A server that is never up, and holds what the pool's servers last held.
pub struct Standby {
    pub backend: Arc<Backend>,
    /// Since when the pool has had no server.
    pub since: Option<Instant>,
    pub is_given_up: bool,
    /// Its models have changed since they were stored.
    is_unsaved: bool,
}

/// A pool's models as the state file has them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Remembered {
    extensions: Vec<String>,
    models: Vec<RememberedModel>,
}

/// The server's replies to `ModelMetadata` and `ModelConfig`, in base64.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct RememberedModel {
    name: String,
    version: String,
    metadata: String,
    config: String,
}

impl Standby {
    pub fn new(id: ServerId, config: BackendConfig) -> Standby {
        let backend = Backend::new(id, config, |_| Box::new(Nobody));
        Standby { backend, since: None, is_given_up: false, is_unsaved: false }
    }

    pub fn scales_from_zero(&self) -> bool {
        self.backend.config.load().pool.scales_from_zero
    }

    /// Takes the stored models, unless it has seen newer ones.
    pub fn remember(&self, stored: &Remembered) {
        if self.since.is_some()
            && !self.is_unsaved
            && self.backend.pool().is_remembered()
            && let Ok(inventory) = stored.inventory()
        {
            self.backend.set_inventory(inventory);
        }
    }

    pub fn take_unsaved(&mut self) -> Option<Remembered> {
        let is_due = self.backend.pool().is_remembered() && std::mem::take(&mut self.is_unsaved);
        is_due.then(|| Remembered::from(&*self.backend.inventory()))
    }

    /// `held` is by each of the pool's servers that has a model.
    pub fn follow(&mut self, held: &[Arc<Inventory>]) {
        self.since = held.is_empty().then(|| self.since.unwrap_or_else(Instant::now));
        let Some(first) = held.first() else { return };
        let ready = held.iter().rev().flat_map(|inventory| inventory.ready.clone()).collect();
        let all = Inventory { ready, extensions: first.extensions.clone(), ..Inventory::default() };
        self.is_given_up = false;
        if all != *self.backend.inventory() {
            self.backend.set_inventory(all);
            self.is_unsaved = true;
        }
    }
}

impl From<&Inventory> for Remembered {
    fn from(inventory: &Inventory) -> Self {
        let models = inventory.ready.iter().map(|((name, version), description)| RememberedModel {
            name: name.clone(),
            version: version.to_string(),
            metadata: BASE64_STANDARD.encode(description.metadata.encode_to_vec()),
            config: BASE64_STANDARD.encode(&description.encoded_config),
        });
        Remembered { extensions: inventory.extensions.clone(), models: models.collect() }
    }
}

impl Remembered {
    pub fn inventory(&self) -> anyhow::Result<Inventory> {
        let models = self.models.iter().map(|model| {
            let encoded_config = bytes::Bytes::from(BASE64_STANDARD.decode(&model.config)?);
            let metadata = Message::decode(&BASE64_STANDARD.decode(&model.metadata)?[..])?;
            let config = ModelConfigResponse::decode(&encoded_config[..])?.config;
            let key = (model.name.clone(), Version::new(model.version.clone()));
            anyhow::Ok((key, Arc::new(Description { metadata, config, encoded_config })))
        });
        Ok(Inventory {
            ready: models.collect::<Result<_, _>>()?,
            extensions: self.extensions.clone(),
            ..Inventory::default()
        })
    }
}
