//! One inference server: connections to it, and what it says about itself.

mod description;
mod http_pool;
mod inventory;
mod monitor;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use description::{Description, MAX_NESTING, Signature};
pub use http_pool::{HttpCall, HttpPool};
pub use inventory::Inventory;
pub use monitor::{Monitor, watch};
use tidegate_protos::{
    Rope,
    grpc::{CallError, Channel, Reply, frame},
    method,
    tls::Alpn,
};
use tidegate_scheduler::ServerId;
use tokio::sync::Mutex;

use crate::{
    base::{
        config::BackendConfig,
        net::{connect, worker_index},
    },
    control::statistics::Ledger,
};

pub struct Backend {
    pub id: ServerId,
    /// The gRPC address, by which logs and metrics know it.
    pub name: String,
    pub config: arc_swap::ArcSwap<BackendConfig>,
    /// One per thread, so that no connection's lock is shared. The last is for control calls.
    channels: Box<[Mutex<Option<Channel>>]>,
    pub http: HttpPool,
    pub monitor: Monitor,
    pub ledger: Ledger,
    /// When the last check for life began, and what it found.
    last_check: Mutex<Option<(Instant, bool)>>,
}

impl Backend {
    pub fn new(id: ServerId, config: BackendConfig, workers: usize) -> Arc<Backend> {
        Arc::new(Backend {
            id,
            name: config.grpc.to_string(),
            channels: (0..=workers).map(|_| Mutex::default()).collect(),
            http: HttpPool::new(config.http.clone(), config.pool.http_tls.clone(), workers + 1),
            monitor: Monitor::default(),
            ledger: Ledger::default(),
            last_check: Mutex::default(),
            config: Arc::new(config).into(),
        })
    }

    /// Port 0 is no server's, and marks what stands in for a pool without any.
    pub fn is_standby(&self) -> bool {
        self.config.load().grpc.port() == 0
    }

    /// Open connections stay as they are.
    pub fn reconfigure(&self, config: BackendConfig) {
        self.http.tls.store(config.pool.http_tls.clone());
        self.config.store(Arc::new(config));
    }

    /// This thread's gRPC connection.
    pub async fn channel(&self) -> Result<Channel, CallError> {
        let mut slot =
            self.channels[worker_index().unwrap_or(self.channels.len() - 1)].lock().await;
        match slot.as_ref().filter(|channel| !channel.is_closed()) {
            Some(channel) => Ok(channel.clone()),
            None => Ok(slot.insert(Box::pin(self.new_channel()).await?).clone()),
        }
    }

    async fn new_channel(&self) -> Result<Channel, CallError> {
        let config = self.config.load_full();
        let stream = connect(&config.grpc, config.pool.grpc_tls.clone(), Alpn::Http2).await?;
        Channel::open(stream, config.grpc.authority()).await
    }

    /// Whether the server is gone, as opposed to one of its connections. Callers share a check
    /// only if it began after they asked.
    pub async fn is_down(&self, timeout: Duration) -> bool {
        let asked = Instant::now();
        let mut last = self.last_check.lock().await;
        if let Some((_, down)) = last.filter(|&(began, _)| began >= asked) {
            return down;
        }
        let began = Instant::now();
        let answer = async { ping(&self.new_channel().await?).await };
        let down = matches!(tokio::time::timeout(timeout, answer).await, Ok(Err(_)));
        *last = Some((began, down));
        down
    }
}

/// Any status is a sign of life; only OK says that the server takes work.
async fn ping(channel: &Channel) -> Result<Reply, CallError> {
    channel
        .unary(method!("ServerLive"), Default::default(), frame(Rope::default(), false), 1024)
        .await
}
