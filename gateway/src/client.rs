//! A connection, and the tenant that a request on it comes from.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tidegate_protos::Status;

use crate::{
    base::{
        config::Endpoint,
        memory::{Account, Intake},
        secrets::Credential,
    },
    catalog::View,
    gateway::Gateway,
    identity::{Certificate, Evidence},
    tenants::{Occupant, Seat, Tenant},
};

/// Health checks are all that a stranger can send, and they are all but empty.
const STRANGERS_MESSAGE: usize = 4096;
/// How long a connection that is over its tenant's limit stays, so that it can read why.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

pub struct Connection {
    /// The caller before it is identified.
    pub stranger: Arc<Client>,
    pub certificate: Option<Certificate>,
    /// It came to a loopback address, and not through a balancer.
    pub is_local: bool,
    /// Set if it was accepted only to be told this.
    pub refusal: Option<Status>,
    /// `None` on the metrics and admin ports, which have limits of their own.
    pub seat: Option<Mutex<Seat>>,
    pub known: Mutex<Option<Known>>,
}

/// Who the last request came from. The next is nearly always the same.
pub struct Known {
    credential: Credential,
    epoch: u64,
    expires: Option<SystemTime>,
    client: Arc<Client>,
}

/// One tenant on one connection.
#[derive(Clone)]
pub struct Client {
    pub gateway: Arc<Gateway>,
    /// Follows reloads.
    pub endpoint: Arc<ArcSwap<Endpoint>>,
    pub address: SocketAddr,
    pub account: Arc<Account>,
    pub tenant: Arc<Tenant>,
}

impl Connection {
    pub async fn identify(&self, credential: &Credential) -> Result<Arc<Client>, Status> {
        let epoch = self.stranger.gateway.identities.epoch();
        let known = self.known.lock().as_ref().and_then(|known| {
            let is_current =
                known.epoch == epoch && known.expires.is_none_or(|at| SystemTime::now() < at);
            (is_current && known.credential.is_same(credential)).then(|| known.client.clone())
        });
        match known {
            Some(client) => Ok(client),
            None => Box::pin(self.identify_anew(credential, epoch)).await,
        }
    }

    async fn identify_anew(
        &self,
        credential: &Credential,
        epoch: u64,
    ) -> Result<Arc<Client>, Status> {
        let Client { gateway, endpoint, address, .. } = &*self.stranger;
        let config = gateway.config.load_full();
        let (certificate, endpoint) = (self.certificate.as_ref(), &endpoint.load_full());
        let evidence = Evidence { credential, certificate, address: address.ip(), endpoint };
        let identity = gateway.identities.identify(evidence).await.inspect_err(|status| {
            gateway.metrics.unauthenticated.inc();
            tracing::debug!(client = %address, "{status}");
        })?;
        let tenant = gateway.roster.admit(&identity)?;
        self.seat(&tenant, config.limits.connections)?;
        let client = Arc::new(Client { tenant, ..(*self.stranger).clone() });
        let (credential, expires) = (credential.clone(), identity.expires);
        *self.known.lock() = Some(Known { credential, epoch, expires, client: client.clone() });
        Ok(client)
    }

    fn seat(&self, tenant: &Tenant, limit: usize) -> Result<(), Status> {
        let Some(seat) = &self.seat else { return Ok(()) };
        let limit = if tenant.has_others() { limit } else { usize::MAX };
        let most = tenant.rules.load().connections;
        seat.lock().give_to(Occupant::Tenant(tenant.id), limit, most).map_err(|held| {
            self.stranger.gateway.metrics.connections_refused.inc();
            // A proxy's connection may be carrying another tenant's calls.
            if self.known.lock().is_none() {
                let evicted = self.stranger.account.evicted.clone();
                tokio::spawn(evicted.clone().run_until_cancelled_owned(async move {
                    tokio::time::sleep(REFUSAL_TIME).await;
                    evicted.cancel();
                }));
            }
            Status::unavailable(format!(
                "tenant '{}' has {held} connections to the gateway, which is its limit",
                tenant.name
            ))
        })
    }
}

impl Client {
    /// The models that this client can reach.
    pub fn view(&self) -> View {
        let rules = self.tenant.rules.load_full();
        View {
            catalog: self.gateway.catalog.load_full(),
            pools: self.endpoint.load().affinity.allowed & rules.pools,
            rules,
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.gateway.draining.is_cancelled() && self.view().versions().next().is_some()
    }

    /// Starts on a body whose length on the wire is `declared`.
    pub fn intake(&self, declared: Option<usize>, compressed: bool) -> Result<Intake, Status> {
        let limit = match Arc::ptr_eq(&self.tenant, &self.gateway.roster.stranger) {
            true => STRANGERS_MESSAGE,
            false => self.gateway.config.load().limits.message_size,
        };
        Intake::new(self.account.for_body(self.tenant.memory.clone()), limit, declared, compressed)
    }
}
