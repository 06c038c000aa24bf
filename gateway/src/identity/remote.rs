//! Follows the keys that an issuer publishes at a URL.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use reqwest::Url;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{Issuer, KeySet};
use crate::base::{config::WEB_TIMEOUT, web};

/// Anybody can send a token with an unknown key id.
const MIN_GAP: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
const LARGEST_SET: usize = 1 << 20;

#[derive(Debug)]
pub struct Remote {
    pub url: Url,
    client: reqwest::Client,
    refresh: Duration,
    wanted: Notify,
    /// When the latest finished reading began, whatever it found.
    read_at: watch::Sender<Option<Instant>>,
}

impl Remote {
    pub fn new(url: Url, client: reqwest::Client, refresh: Duration) -> Remote {
        Remote { url, client, refresh, wanted: Notify::new(), read_at: watch::Sender::default() }
    }

    /// Returns once the keys are at least as new as this call, or cannot be had.
    pub(super) async fn read_again(&self) {
        let (asked, mut read_at) = (Some(Instant::now()), self.read_at.subscribe());
        self.wanted.notify_one();
        let _ = timeout(WEB_TIMEOUT + MIN_GAP, read_at.wait_for(|&began| began >= asked)).await;
    }

    async fn read(&self) -> Result<KeySet, String> {
        let fetched = web::fetch(self.client.get(self.url.clone()), LARGEST_SET).await;
        match fetched.map_err(|error| error.to_string())? {
            (status, body) if status.is_success() => KeySet::parse(&body),
            (status, _) => Err(format!("it answers {status}")),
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
