//! Which server holds which model: a snapshot that requests read without a lock.

mod assemble;
mod election;
#[cfg(test)]
mod tests;
mod view;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use assemble::{Member, assemble};
use tidegate_protos::scan::RequestHead;
use tidegate_scheduler::{LaneSpec, ModelId, Pools};
pub use view::View;

use crate::{
    base::{
        config::{ModelRule, Pool},
        link::{GatewayId, Via},
        metrics::{LaneMetrics, ModelMetrics},
        names::{ModelKey, Version},
    },
    upstream::{Backend, Description},
};

#[derive(Default)]
pub struct Catalog {
    pub models: BTreeMap<String, Model>,
    /// In the order of the configuration.
    pub backends: Vec<Arc<Backend>>,
    /// No longer wanted, and finishing their work.
    pub leaving: Vec<Arc<Backend>>,
    /// Stand-ins for the pools that have no server.
    pub standbys: Vec<Arc<Backend>>,
    /// Servers that are left out for a model, because of their signature or version.
    pub conflicts: Vec<(ModelKey, Arc<Backend>)>,
}

#[derive(Default)]
pub struct Model {
    /// The versions that can be served or waited for, lowest first.
    pub ready: Vec<Arc<ModelVersion>>,
    /// Versions that a server knows and does not serve, with that server's pool.
    pub unready: Vec<(Version, u8)>,
    /// Likewise for servers that have been gone for longer than requests are held.
    pub lost: Vec<(Version, u8)>,
}

pub struct ModelVersion {
    pub id: ModelId,
    pub name: String,
    pub version: Version,
    /// In the order of the configuration. Never empty.
    pub holders: Vec<Arc<Holder>>,
    /// Where it is held and allowed to run.
    pub pools: Pools,
    pub rule: ModelRule,
    pub has_batch_dimension: bool,
    pub has_variable_shapes: bool,
    /// Whether a sequence id means anything to it.
    pub may_keep_state: bool,
    /// How long its servers keep an idle sequence, if they say.
    pub sequence_idle: Option<Duration>,
    /// The models whose queues its requests pass, on its first server.
    leaves: Vec<Arc<Description>>,
    pub metrics: Arc<ModelMetrics>,
}

pub struct Holder {
    pub backend: Arc<Backend>,
    pub pool: Arc<Pool>,
    pub description: Arc<Description>,
    pub spec: LaneSpec,
    pub is_gateway: bool,
    /// Over a link: the gateways on the way to a server. Otherwise empty.
    pub path: Vec<GatewayId>,
    pub metrics: Arc<LaneMetrics>,
}

impl Holder {
    pub fn is_link(&self) -> bool {
        !self.path.is_empty()
    }
}

impl Catalog {
    /// Those that lead only to gateways which a call has passed.
    pub fn pools_behind(&self, via: &Via) -> Pools {
        let pools = |are_behind| {
            let is_behind = |backend: &Backend| backend.far_gateway().is_some_and(|id| via.has(id));
            let backends = self.backends.iter().filter(|backend| is_behind(backend) == are_behind);
            Pools::of(backends.map(|backend| backend.pool().index))
        };
        if via.0.is_empty() { Pools::NONE } else { pools(true) & !pools(false) }
    }

    /// The pause between polls of one server. In a large fleet they would rival the requests.
    pub fn stretch(&self, pause: Duration) -> Duration {
        const SERVERS_PER_PAUSE: usize = 32;
        const MOST_PAUSES: usize = 5;
        pause * self.backends.len().div_ceil(SERVERS_PER_PAUSE).clamp(1, MOST_PAUSES) as u32
    }

    pub fn versions(&self) -> impl Iterator<Item = &Arc<ModelVersion>> {
        self.models.values().flat_map(|model| &model.ready)
    }

    pub fn find(&self, (name, version): &ModelKey) -> Option<&Arc<ModelVersion>> {
        self.models.get(name)?.ready.iter().find(|found| found.version == *version)
    }
}

impl ModelVersion {
    /// How long the request may wait, if Triton would hold it to its `timeout` parameter.
    pub fn queue_timeout(&self, head: &RequestHead) -> Option<Duration> {
        let is_honoured = match self.sequence_idle {
            _ if head.timeout == 0 => false,
            // The scheduler lets it expire only for want of a slot.
            Some(_) => head.sequence_start,
            None => {
                self.leaves.iter().any(|leaf| leaf.honours_timeout(head.timeout, head.priority))
            }
        };
        is_honoured.then(|| Duration::from_micros(head.timeout))
    }

    pub fn description(&self) -> &Description {
        &self.holders[0].description
    }
}
