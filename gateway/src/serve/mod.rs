//! The process: start-up, reloads and shutdown.

mod listeners;
mod workers;

use std::{path::Path, sync::Arc, time::Duration};

use listeners::Listeners;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    signal::unix::{SignalKind, signal},
};
use workers::Workers;
pub use workers::worker_index;

use crate::{
    cli::ServeOptions,
    config::{Config, ConfigError, Source},
    dispatch::Tracer,
    gateway::Gateway,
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
    let mut applied = read(source.config.as_deref());

    let config = Arc::new(Config::load(source, None)?);
    raise_file_limit(config.limits.connections);
    let gateway = Gateway::new(config.clone(), workers);
    let workers = Workers::start(&gateway)?;
    let mut listeners = Listeners::new(workers.clone());
    let dispatcher = gateway.dispatcher.clone();
    tokio::spawn(async move { dispatcher.run_clock().await });
    apply(&gateway, &mut listeners, config).await?;

    loop {
        tokio::select! {
            () = stop() => break,
            _ = hangup.recv() => {}
            () = changed(source.config.as_deref(), &applied) => {}
        }
        applied = read(source.config.as_deref());
        reload(&gateway, &mut listeners, source).await;
    }

    tracing::info!("shutting down: finishing accepted requests");
    gateway.draining.cancel();
    listeners.close_grpc();
    tokio::select! {
        () = workers.idle() => tracing::info!("stopped"),
        () = tokio::time::sleep(gateway.config.load().limits.shutdown) => tracing::warn!("requests were cut off (limits.shutdown)"),
        () = stop() => tracing::warn!("requests were cut off by a second signal"),
    }
    gateway.tracer.write_to(None);
    Ok(())
}

/// Everything that can fail comes before the first change.
async fn apply(
    gateway: &Arc<Gateway>,
    listeners: &mut Listeners,
    config: Arc<Config>,
) -> Result<(), ConfigError> {
    let bound = listeners.bind(&config)?;
    let trace = config.trace_file.as_ref().map(|(path, origin)| {
        Tracer::open(path)
            .map_err(|error| origin.error(format_args!("cannot open {}: {error}", path.display())))
    });
    gateway.tracer.write_to(trace.transpose()?);
    gateway.budget.set_limits(&config.limits);
    gateway.dispatcher.with(|scheduler, now| scheduler.set_settings(now, config.scheduling));
    gateway.config.store(config.clone());
    gateway.fleet.apply(gateway).await;
    for model in
        config.models.keys().filter(|&model| !gateway.catalog.load().models.contains_key(model))
    {
        tracing::warn!(
            model,
            "there are settings for a model that no server has; check its spelling"
        );
    }
    listeners.switch(&config, bound);
    Ok(())
}

async fn reload(gateway: &Arc<Gateway>, listeners: &mut Listeners, source: &Source) {
    let loaded = Config::load(source, Some(&gateway.config.load()));
    let result = async { apply(gateway, listeners, Arc::new(loaded?)).await }.await;
    match &result {
        Ok(()) => tracing::info!("the configuration is reloaded"),
        Err(error) => tracing::error!("the configuration is unchanged: {error}"),
    }
    gateway
        .metrics
        .reloads
        .with_label_values(&[if result.is_ok() { "ok" } else { "failed" }])
        .inc();
}

fn read(path: Option<&Path>) -> Option<Vec<u8>> {
    std::fs::read(path?).ok()
}

/// Compares contents, since editors and Kubernetes replace files in many ways.
async fn changed(path: Option<&Path>, applied: &Option<Vec<u8>>) {
    if path.is_none() {
        return std::future::pending().await;
    }
    let mut before = applied.clone();
    loop {
        tokio::time::sleep(FILE_POLL).await;
        let now = read(path);
        if now != *applied && now == before {
            return;
        }
        before = now;
    }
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

/// Jobs are silent for many minutes, so only TCP can tell a dead peer: within about a minute.
pub fn tune_socket(stream: &TcpStream) {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10))
        .with_retries(3);
    // These fail only on a connection that has already gone, which its first read will show.
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(stream).set_tcp_keepalive(&keepalive);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sockets_get_keepalive() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tune_socket(&stream);
        let socket = SockRef::from(&stream);
        assert!(socket.keepalive().unwrap());
        assert_eq!(socket.tcp_keepalive_time().unwrap(), Duration::from_secs(30));
    }
}
