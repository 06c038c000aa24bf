//! Follows the keys that an issuer publishes at a URL.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tidegate_protos::tls::Connector;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{Issuer, KeySet};
use crate::{backend::HttpPool, base::config::Url};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Anybody can send a token with an unknown key id.
const MIN_GAP: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
const LARGEST_SET: usize = 1 << 20;

#[derive(Debug)]
pub struct Remote {
    pub url: Url,
    tls: Option<Arc<Connector>>,
    refresh: Duration,
    wanted: Notify,
    /// When the latest finished reading began, whatever it found.
    read_at: watch::Sender<Option<Instant>>,
}

impl Remote {
    pub fn new(url: Url, tls: Option<Arc<Connector>>, refresh: Duration) -> Remote {
        Remote { url, tls, refresh, wanted: Notify::new(), read_at: watch::Sender::default() }
    }

    /// Returns once the keys are at least as new as this call, or cannot be had.
    pub(super) async fn read_again(&self) {
        let (asked, mut read_at) = (Some(Instant::now()), self.read_at.subscribe());
        self.wanted.notify_one();
        let _ = timeout(READ_TIMEOUT + MIN_GAP, read_at.wait_for(|&began| began >= asked)).await;
    }

    async fn read(&self) -> Result<KeySet, String> {
        let pool = HttpPool::new(self.url.address.clone(), self.tls.clone(), 1);
        let response = timeout(READ_TIMEOUT, pool.get(&self.url.path, LARGEST_SET)).await;
        match response.map_err(|_| "it does not answer")?.map_err(|error| error.to_string())? {
            response if response.status().is_success() => {
                KeySet::parse(&response.body().to_bytes())
            }
            response => Err(format!("it answers {}", response.status())),
        }
    }
}

impl Issuer {
    /// Runs until it is dropped.
    pub async fn follow_keys(&self, on_change: impl Fn()) {
        let Some(remote) = &self.remote else { return };
        let mut complaint = None;
        loop {
            let began = Instant::now();
            match remote.read().await {
                Ok(keys) => {
                    if keys != **self.keys.load() {
                        self.keys.store(Arc::new(keys));
                        on_change();
                        tracing::info!(issuer = self.name, "the issuer has new keys");
                    }
                    complaint = None;
                }
                Err(reason) if complaint.as_ref() == Some(&reason) => {}
                Err(reason) => {
                    tracing::warn!(
                        issuer = self.name,
                        reason,
                        "cannot read the issuer's keys; the last ones stay"
                    );
                    complaint = Some(reason);
                }
            }
            remote.read_at.send_replace(Some(began));
            let pause =
                if complaint.is_some() { remote.refresh.min(RETRY) } else { remote.refresh };
            sleep(pause.min(MIN_GAP)).await;
            let _ = timeout(pause.saturating_sub(MIN_GAP), remote.wanted.notified()).await;
        }
    }
}
