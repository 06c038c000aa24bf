//! `tidegate join`: the life of a node. docs/joining.md explains it.

mod activity;
mod allocation;
mod child;
mod dial;
mod proxy;
mod triton;

use std::{
    ffi::OsString,
    future::pending,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use allocation::Allocation;
use anyhow::ensure;
use dial::Dialler;
use tidegate_protos::tls::{Authorities, Connector, Credentials};
use tokio::time::{sleep, timeout};
use triton::{Keeping, Triton};

use super::stop::Stop;
use crate::base::{
    config::{ConfigError, HostPort, Origin, read_token},
    link::joining::About,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("credential").required(true).multiple(true))]
#[command(group = clap::ArgGroup::new("server").required(true).multiple(true))]
pub struct Options {
    /// A gateway's join port; repeat it for each replica. A name stands for all its addresses
    #[arg(long, value_name = "HOST:PORT", required = true)]
    gateway: Vec<String>,
    #[arg(long, value_name = "NAME")]
    pool: String,
    /// Holds the pool's token
    #[arg(long, value_name = "FILE", group = "credential")]
    token_file: Option<PathBuf>,
    /// A client certificate that the pool admits
    #[arg(long, value_name = "FILE", group = "credential", requires = "key")]
    certificate: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// The CAs of the gateway's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Send the token and all tensors in the clear
    #[arg(long, conflicts_with_all = ["ca", "certificate"])]
    no_tls: bool,
    /// Triton's gRPC address, with HTTP one port below and metrics one above [default with a
    /// command: free ports]
    #[arg(long, value_name = "HOST:PORT", group = "server")]
    triton: Option<String>,
    /// Be gone by then: a time from now such as 4h, or 2030-01-31T18:00:00Z, or Unix seconds
    #[arg(long, value_name = "TIME", value_parser = allocation::parse_end)]
    until: Option<SystemTime>,
    /// Leave after this long without work, such as 10m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    idle: Option<Duration>,
    /// How long work in progress may take to finish when the node leaves
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    drain_time: Duration,
    /// How often the command is started again
    #[arg(long, value_name = "N", default_value_t = 3)]
    restarts: u32,
    /// Triton counts as stuck when it has work and answers none for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    stuck_after: Duration,
    /// Starts Triton. The flags for its addresses and ports are appended
    #[arg(last = true, value_name = "COMMAND", group = "server")]
    command: Vec<OsString>,
}

impl Options {
    fn connector(&self) -> anyhow::Result<Option<Connector>> {
        if self.no_tls {
            return Ok(None);
        }
        let authorities = self.ca.as_deref().map(Authorities::read).transpose()?;
        let own = self.certificate.as_ref().zip(self.key.as_ref());
        let own = own.map(|(certificate, key)| Credentials::read(certificate, key)).transpose()?;
        Ok(Some(Connector::new(&authorities.unwrap_or_else(Authorities::of_system), own)?))
    }

    /// Read for each connection, so that the file can be renewed.
    fn token(&self) -> Result<String, ConfigError> {
        let origin = Origin("--token-file".into());
        self.token_file.as_ref().map_or(Ok(String::new()), |path| read_token(path, &origin))
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(join(options.into()));
    runtime.shutdown_background();
    result
}

async fn join(options: Arc<Options>) -> anyhow::Result<()> {
    let mut stop = Stop::listen()?;
    options.token()?;
    let address = match &options.triton {
        Some(text) => HostPort::parse(text, &Origin("--triton".into()))?,
        None => child::free_ports()?,
    };
    let Allocation { batch_system, job, end } = Allocation::find();
    let end = end.into_iter().chain(options.until).min();
    let about = About {
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        port: address.port().into(),
        gpu: allocation::gpu_type(),
        batch_system: batch_system.into(),
        job,
        seconds_left: None,
    };
    let triton = Arc::new(Triton::new(address)?);
    let dialler = Dialler::new(options.clone(), about, end, triton.clone())?;
    let mut keeping = Keeping::new(&triton, &options)?;

    let dialling = dialler.clone().run();
    let life = async {
        let reason = tokio::select! {
            () = stop.asked() => "it was asked to",
            () = near(end, options.drain_time) => "its time is nearly up",
            () = triton.idle_for(options.idle) => "it has had no work",
        };
        tracing::info!("the node leaves, since {reason}");
        triton.leaving.cancel();
        let patience = time_to(end).map_or(options.drain_time, |it| it.min(options.drain_time));
        tokio::select! {
            () = sleep(patience) => tracing::warn!("work was cut off (--drain-time)"),
            () = stop.asked() => tracing::warn!("work was cut off by a signal"),
        }
    };
    let result = tokio::select! {
        () = life => Ok(()),
        left = dialling => left,
        failure = keeping.run() => Err(failure),
    };
    triton.leaving.cancel();
    // Cutting a call off can crash Triton, which may be somebody else's.
    let _ = timeout(Duration::from_secs(5), triton.activity.settled()).await;
    keeping.stop().await;
    ensure!(result.is_err() || dialler.has_joined(), "the node has reached no gateway");
    result
}

fn time_to(end: Option<SystemTime>) -> Option<Duration> {
    Some(end?.duration_since(SystemTime::now()).unwrap_or_default())
}

/// A short allocation still works for half of its time.
async fn near(end: Option<SystemTime>, drain_time: Duration) {
    match time_to(end) {
        Some(left) => sleep(left - drain_time.min(left / 2)).await,
        None => pending().await,
    }
}
