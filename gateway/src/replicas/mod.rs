//! Several gateways in front of the same servers, which agree through Valkey.

mod pins;
mod report;
mod valkey;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwap;
use pins::Pins;
pub use report::Report;
use tokio::time::Instant;
pub use valkey::Valkey;

use crate::{admin, base::config::ReplicasConfig, gateway::Gateway};

const EXCHANGE_EVERY: Duration = Duration::from_millis(200);
/// Of a report, and so of the slices that follow from it.
const EXPIRY: Duration = Duration::from_millis(1500);
const MAX_REPLICAS: usize = 256;

pub struct Replicas {
    pub valkey: Valkey,
    /// Ids sort by when their replicas started.
    pub id: String,
    pub others: ArcSwap<Vec<Report>>,
    /// As last known, with this one.
    count: AtomicUsize,
    is_up: AtomicBool,
    pins: Pins,
}

/// What one exchange needs to know of the earlier ones.
#[derive(Default)]
pub struct Course {
    heard_at: Option<Instant>,
    /// After an outage the others may not be back yet, so their silence means nothing until then.
    wary_until: Option<Instant>,
    complaint: Option<String>,
}

impl Replicas {
    pub fn new(config: ReplicasConfig) -> Replicas {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Replicas {
            id: format!("{started:012}-{:016x}", rand::random::<u64>()),
            others: ArcSwap::default(),
            count: config.count.into(),
            is_up: false.into(),
            pins: Pins::default(),
            valkey: Valkey::new(config),
        }
    }

    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    /// Runs until it is dropped.
    pub async fn follow(&self, gateway: &Arc<Gateway>, mut course: Course) {
        loop {
            tokio::time::sleep(EXCHANGE_EVERY).await;
            self.exchange(gateway, &mut course).await;
        }
    }

    pub async fn exchange(&self, gateway: &Arc<Gateway>, course: &mut Course) {
        let mut own = Report::of(gateway);
        own.ended = self.pins.lately_ended();
        let text = serde_json::to_string(&own).unwrap_or_default();
        let expired = async {
            tokio::time::sleep_until(course.heard_at.map_or_else(Instant::now, |at| at + EXPIRY))
                .await;
            report::take_equal_slice(gateway, self.count());
            self.others.store(Arc::default());
            std::future::pending().await
        };
        let exchanged = tokio::select! {
            biased;
            never = expired => never,
            exchanged = self.valkey.exchange(&self.id, &text, EXPIRY) => exchanged,
        };
        let followed = match exchanged {
            Ok((revision, others)) => {
                if !self.is_up() {
                    self.restore_pins().await;
                }
                self.take_reports(gateway, &own, &others, course);
                admin::follow_shared_state(gateway, revision).await
            }
            Err(error) => {
                self.is_up.store(false, Relaxed);
                if course.heard_at.is_none_or(|at| at.elapsed() >= EXPIRY) {
                    report::take_equal_slice(gateway, self.count());
                }
                course.wary_until = Some(Instant::now() + EXCHANGE_EVERY + EXPIRY);
                Err(error)
            }
        };
        let complaint = followed.err().map(|error| format!("{error:#}"));
        let valkey = self.valkey.config.valkey.to_string();
        match &complaint {
            _ if complaint.is_some() == course.complaint.is_some() => {}
            Some(reason) => tracing::warn!(
                valkey,
                reason,
                "Valkey is lost; serving goes on with an equal slice"
            ),
            None => tracing::info!(valkey, "Valkey is back"),
        }
        course.complaint = complaint;
    }

    fn take_reports(
        &self,
        gateway: &Gateway,
        own: &Report,
        others: &[String],
        course: &mut Course,
    ) {
        let others: Vec<Report> = others
            .iter()
            .take(MAX_REPLICAS)
            .map(|text| serde_json::from_str(text).unwrap_or_default())
            .collect();
        self.is_up.store(true, Relaxed);
        course.heard_at = Some(Instant::now());
        if others.len() + 1 < self.count()
            && course.wary_until.is_some_and(|until| Instant::now() < until)
        {
            return report::take_equal_slice(gateway, self.count());
        }
        self.count.store(others.len() + 1, Relaxed);
        report::take_slice(gateway, &std::iter::once(own).chain(&others).collect::<Vec<_>>());
        pins::forget(&self.pins, gateway, others.iter().flat_map(|report| &report.ended));
        self.others.store(Arc::new(others));
    }
}
