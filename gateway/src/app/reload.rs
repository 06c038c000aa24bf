//! Puts a configuration into effect, at the start and whenever its files change. Files are read
//! off this thread, so that a slow disk holds up no probe.

use std::{sync::Arc, time::Duration};

use tokio::{signal::unix::Signal, time::sleep};

use super::parts::Parts;
use crate::{
    base::{
        config::{Config, ConfigError, Source, Watched},
        tasks::blocking,
        warnings::{Concern, Slot, Warnings},
    },
    front::ports::Listeners,
    services::{identity::Keyring, records::TraceFile},
};

/// A changed file is read once it has looked the same twice, so never in mid-write.
const FILE_POLL: Duration = Duration::from_millis(250);

pub struct Reloader {
    source: Source,
    pub listeners: Listeners,
    watched: Watched,
    refusal: Slot,
}

impl Reloader {
    /// `watched` has the files that the first configuration was read from.
    pub fn new(source: Source, listeners: Listeners, watched: Watched, refusal: Slot) -> Reloader {
        Reloader { source, listeners, watched, refusal }
    }

    /// Everything that can fail comes before the first change.
    pub async fn apply(&mut self, parts: &Parts, config: Arc<Config>) -> Result<(), ConfigError> {
        let bound = self.listeners.bind(&config)?;
        let trace = open_trace(&config, &parts.warnings).await?;
        let keyring = self.read_keyring(parts, &config).await;

        parts.recorder.tracer.write_to(trace);
        // New servers may take seconds to answer, and a withdrawn credential must not wait for them.
        self.listeners.update_endpoints(&config, &keyring);
        parts.configure(config.clone(), keyring.clone());
        parts.fleet.apply().await;
        self.listeners.switch(&config, &keyring, bound);
        Ok(())
    }

    /// A file that has just gone may be in the middle of being replaced, so it gets a second look.
    async fn read_keyring(&self, parts: &Parts, config: &Arc<Config>) -> Arc<Keyring> {
        let before = parts.identities.keyring();
        let read = || {
            let (config, before, watched) = (config.clone(), before.clone(), self.watched.clone());
            blocking(move || Arc::new(Keyring::read(&config, &before, &watched)))
        };
        let keyring = read().await;
        if !keyring.has_new_troubles(&before) {
            return keyring;
        }
        sleep(FILE_POLL).await;
        read().await
    }

    /// Runs until it is dropped.
    pub async fn run(&mut self, parts: &Parts, mut hangup: Signal) {
        loop {
            tokio::select! {
                _ = hangup.recv() => {}
                () = changed(&self.watched) => {}
            }
            self.reload(parts).await;
        }
    }

    async fn reload(&mut self, parts: &Parts) {
        self.watched = Watched::default();
        let (previous, before) = (parts.config.load_full(), parts.identities.keyring());
        let (source, watched, known) =
            (self.source.clone(), self.watched.clone(), previous.clone());
        let loaded = blocking(move || Config::load(&source, Some(&known), &watched)).await;
        let applied = async { self.apply(parts, Arc::new(loaded?)).await }.await;
        let refusal = applied.err().map(|error| format!("the configuration is unchanged: {error}"));
        match &refusal {
            None => tracing::info!("the configuration is reloaded"),
            Some(refusal) => {
                tracing::error!("{refusal}");
                let keyring = self.read_keyring(parts, &previous).await;
                self.listeners.update_endpoints(&previous, &keyring);
                parts.identities.apply(previous, keyring);
            }
        }
        let is_whole = refusal.is_none() && !parts.identities.keyring().has_new_troubles(&before);
        self.refusal.set_unlogged(refusal);
        parts
            .recorder
            .metrics
            .reloads
            .with_label_values(&[if is_whole { "ok" } else { "failed" }])
            .inc();
    }
}

async fn open_trace(
    config: &Config,
    warnings: &Warnings,
) -> Result<Option<TraceFile>, ConfigError> {
    let Some((path, origin)) = config.trace_file.clone() else { return Ok(None) };
    let warning = warnings.slot(Concern::Trace);
    let open = move || {
        TraceFile::open(&path, warning)
            .map_err(|error| origin.error(format_args!("cannot open {}: {error}", path.display())))
    };
    blocking(open).await.map(Some)
}

async fn changed(watched: &Watched) {
    let mut before = None;
    loop {
        sleep(FILE_POLL).await;
        let watched = watched.clone();
        let now = blocking(move || watched.changes()).await;
        if now.is_some() && now == before {
            return;
        }
        before = now;
    }
}
