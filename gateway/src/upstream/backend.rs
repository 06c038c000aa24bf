//! One member of a pool, with what was last learned about it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tidegate_scheduler::{Health, ServerId};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{Inventory, Upstream};
use crate::base::{
    config::{BackendConfig, Pool},
    link::GatewayId,
    live::{Live, Publisher},
};

pub struct Backend {
    pub id: ServerId,
    /// The gRPC address, by which logs and metrics know it.
    pub name: String,
    pub config: Publisher<BackendConfig>,
    pub upstream: Box<dyn Upstream>,
    pub condition: Mutex<Condition>,
    /// These end its monitor's pauses.
    pub probe_now: Notify,
    pub list_now: Notify,
    /// When the latest finished look at all of the server began, whatever it found.
    pub surveyed: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
pub struct Condition {
    /// `None` until the first probe has ended.
    pub health: Option<Health>,
    /// Since when it has not been up.
    lost_at: Option<Instant>,
    pub inventory: Arc<Inventory>,
    /// Every description is to be read again.
    pub is_doubted: bool,
}

impl Backend {
    pub fn new(
        id: ServerId,
        config: BackendConfig,
        reach: impl FnOnce(Live<BackendConfig>) -> Box<dyn Upstream>,
    ) -> Arc<Backend> {
        let (name, config) = (config.grpc.to_string(), Publisher::new(config));
        let (condition, probe_now, list_now, surveyed) = Default::default();
        let upstream = reach(config.live());
        Arc::new(Backend { id, name, config, upstream, condition, probe_now, list_now, surveyed })
    }

    /// Port 0 is no server's, and marks what stands in for a pool without any.
    pub fn is_standby(&self) -> bool {
        self.config.load().grpc.port() == 0
    }

    /// The id of the gateway that it is, if it has links.
    pub fn far_gateway(&self) -> Option<GatewayId> {
        Some(self.condition.lock().inventory.far.as_ref()?.gateway)
    }

    pub fn pool(&self) -> Arc<Pool> {
        self.config.load().pool.clone()
    }

    pub fn health(&self) -> Option<Health> {
        self.condition.lock().health
    }

    /// Returns whether that is a change.
    pub fn set_health(&self, health: Health) -> bool {
        let condition = &mut *self.condition.lock();
        let has_changed = condition.health.replace(health) != Some(health);
        condition.lost_at =
            (health != Health::Up).then(|| condition.lost_at.unwrap_or_else(Instant::now));
        condition.is_doubted |= has_changed;
        has_changed
    }

    pub fn is_up(&self) -> bool {
        self.health() == Some(Health::Up)
    }

    pub fn lost_for(&self) -> Option<Duration> {
        self.condition.lock().lost_at.map(|at| at.elapsed())
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.condition.lock().inventory.clone()
    }

    pub fn set_inventory(&self, inventory: Inventory) {
        self.condition.lock().inventory = Arc::new(inventory);
    }

    /// A request saw something that the next probe would.
    pub fn nudge(&self) {
        self.probe_now.notify_one();
        self.list_now.notify_one();
    }

    /// Returns once the catalog shows the server as it is now, or the server has failed to say.
    pub async fn survey(&self) {
        let asked = Some(Instant::now());
        self.condition.lock().is_doubted = true;
        self.nudge();
        let _ = self.surveyed.subscribe().wait_for(|&began| began >= asked).await;
    }
}
