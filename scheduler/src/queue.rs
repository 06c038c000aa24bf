//! Requests that can use the same lanes, so that none waits behind one that needs others.
//! Their order is the fair tree's.

use foldhash::HashMap;

use crate::{Affinity, ModelId, TenantId, Time, fleet::Ranked};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Class {
    pub model: ModelId,
    pub tier: Tier,
    pub affinity: Affinity,
    /// The least batch limit that fits them.
    pub batch_limit: u32,
    pub starts_sequence: bool,
}

/// Each gets only the room that those before it cannot use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Tier {
    /// Back from a server. They have had their turn.
    Retry,
    #[default]
    Regular,
    /// Predicted to miss their deadlines. In line, they would make those behind them late too.
    Late,
    Opportunistic,
}

#[derive(Debug, Default)]
pub struct Queue {
    pub class: Class,
    pub all: Amount,
    pub by_tenant: HashMap<TenantId, Amount>,
    /// Its first request found no server, and nothing has joined it since.
    pub is_asleep: bool,
    /// When a request last left it for a server.
    pub moved_at: Time,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    pub requests: usize,
    pub size: f64,
}

impl Class {
    pub fn reaches(&self, lane: &Ranked) -> bool {
        self.affinity.allowed.contains(lane.pool) && lane.batch_limit >= self.batch_limit
    }
}

impl Queue {
    pub fn add(&mut self, tenant: TenantId, size: f64) {
        for amount in [&mut self.all, self.by_tenant.entry(tenant).or_default()] {
            *amount = Amount { requests: amount.requests + 1, size: amount.size + size };
        }
        self.is_asleep = false;
    }

    pub fn remove(&mut self, tenant: TenantId, size: f64) {
        let own = self.by_tenant.entry(tenant).or_default();
        for amount in [&mut self.all, &mut *own] {
            let size = if amount.requests > 1 { amount.size - size } else { 0.0 };
            *amount = Amount { requests: amount.requests - 1, size };
        }
        if own.requests == 0 {
            self.by_tenant.remove(&tenant);
        }
    }
}
