//! The process: start-up, reloads and shutdown.

mod accept;
mod listeners;
mod watchers;
mod workers;

use std::{sync::Arc, time::Duration};

use listeners::Listeners;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use workers::Workers;

use crate::{
    admin::{self, Admin},
    base::{
        config::{Config, ConfigError, Source, Watched},
        warnings::{Concern, Slot},
    },
    cli::ServeOptions,
    dispatch::Tracer,
    gateway::Gateway,
    identity::Keyring,
    services::dispatch::Change,
};

/// A changed file is read once it has looked the same twice, so never in mid-write.
const FILE_POLL: Duration = Duration::from_millis(250);

/// Probes, timers, accepting and reloads run on the main thread, apart from client traffic.
pub fn until_signalled(options: ServeOptions) -> anyhow::Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = options.workers.map_or(cores, usize::from);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(&options.source, workers));
    // A name lookup in progress must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn serve(source: &Source, workers: usize) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let mut hangup = signal(SignalKind::hangup())?;
    let mut watched = Watched::default();

    let config = Arc::new(Config::load(source, None, &watched)?);
    raise_file_limit(config.limits.connections);
    let gateway = Gateway::new(config.clone(), workers, Admin::open(&config)?);
    admin::restore(&gateway).await;
    let workers = Workers::start(&gateway)?;
    let mut applied = Applied {
        listeners: Listeners::new(workers.clone()),
        refusal: gateway.warnings.slot(Concern::Reload),
    };
    let dispatcher = gateway.dispatcher.clone();
    tokio::spawn(async move { dispatcher.run_clock().await });
    if let Some(replicas) = &gateway.replicas {
        crate::tenants::share_aliases(&replicas.valkey.config);
        // The admin's changes must hold from the first request.
        let (mut course, gateway) = (Default::default(), gateway.clone());
        replicas.exchange(&gateway, &mut course).await;
        tokio::spawn(async move {
            if let Some(replicas) = &gateway.replicas {
                replicas.follow(&gateway, course).await;
            }
        });
    }
    apply(&gateway, &mut applied, config, &watched).await?;
    tokio::spawn(admin::keep_house(gateway.clone()));
    let exporter = gateway.clone();
    tokio::spawn(async move { exporter.telemetry.export(&exporter).await });

    loop {
        tokio::select! {
            () = stop() => break,
            _ = hangup.recv() => {}
            () = changed(&watched) => {}
        }
        watched = Watched::default();
        reload(&gateway, &mut applied, source, &watched).await;
    }

    tracing::info!("shutting down: finishing accepted requests");
    gateway.draining.cancel();
    applied.listeners.close_grpc();
    tokio::select! {
        () = workers.idle() => tracing::info!("stopped"),
        () = tokio::time::sleep(gateway.config.load().limits.shutdown) => tracing::warn!("requests were cut off (limits.shutdown)"),
        () = stop() => tracing::warn!("requests were cut off by a second signal"),
    }
    gateway.tracer.write_to(None);
    tokio::join!(admin::save(&gateway), gateway.telemetry.flush(&gateway));
    Ok(())
}

/// What runs for the current configuration.
struct Applied {
    listeners: Listeners,
    refusal: Slot,
}

/// Everything that can fail comes before the first change.
async fn apply(
    gateway: &Arc<Gateway>,
    applied: &mut Applied,
    config: Arc<Config>,
    watched: &Watched,
) -> Result<(), ConfigError> {
    let bound = applied.listeners.bind(&config)?;
    let trace = config.trace_file.as_ref().map(|(path, origin)| {
        Tracer::open(path)
            .map_err(|error| origin.error(format_args!("cannot open {}: {error}", path.display())))
    });
    gateway.tracer.write_to(trace.transpose()?);
    gateway.budget.set_limits(&config.limits);
    gateway.dispatcher.apply(Change::Settings(config.scheduling));
    gateway.roster.apply(&config);
    gateway.config.store(config.clone());
    // New servers may take seconds to answer, and a withdrawn credential must not wait for them.
    read_credentials(gateway, applied, watched).await;
    gateway.fleet.apply(gateway).await;
    for model in
        config.models.keys().filter(|&model| !gateway.catalog.load().models.contains_key(model))
    {
        tracing::warn!(
            model,
            "there are settings for a model that no server has; check its spelling"
        );
    }
    applied.listeners.switch(&config, bound);
    applied.listeners.update_endpoints(&config, &gateway.identities.keyring());
    Ok(())
}

async fn reload(gateway: &Arc<Gateway>, applied: &mut Applied, source: &Source, watched: &Watched) {
    let before = gateway.identities.keyring();
    let loaded = Config::load(source, Some(&gateway.config.load()), watched);
    let result = async { apply(gateway, applied, Arc::new(loaded?), watched).await }.await;
    match &result {
        Ok(()) => tracing::info!("the configuration is reloaded"),
        Err(error) => {
            tracing::error!("the configuration is unchanged: {error}");
            read_credentials(gateway, applied, watched).await;
        }
    }
    applied.refusal.set_unlogged(
        result.as_ref().err().map(|error| format!("the configuration is unchanged: {error}")),
    );
    let is_whole = result.is_ok() && !gateway.identities.keyring().has_new_troubles(&before);
    gateway.metrics.reloads.with_label_values(&[if is_whole { "ok" } else { "failed" }]).inc();
}

async fn changed(watched: &Watched) {
    let mut before = None;
    loop {
        tokio::time::sleep(FILE_POLL).await;
        let now = watched.changes();
        if now.is_some() && now == before {
            return;
        }
        before = now;
    }
}

async fn read_credentials(gateway: &Gateway, applied: &Applied, watched: &Watched) {
    let (config, before) = (gateway.config.load_full(), gateway.identities.keyring());
    let mut keyring = Keyring::read(&config, &before, watched);
    if keyring.has_new_troubles(&before) {
        tokio::time::sleep(FILE_POLL).await;
        keyring = Keyring::read(&config, &before, watched);
    }
    applied.listeners.update_endpoints(&config, &keyring);
    gateway.identities.apply(config, Arc::new(keyring));
}

fn raise_file_limit(connections: usize) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    if let Some(files) =
        getrlimit(Resource::Nofile).current.filter(|&files| files < connections as u64)
    {
        tracing::warn!(
            files,
            connections,
            "the limit on open files is below limits.connections; raise it with ulimit -n"
        );
    }
}
