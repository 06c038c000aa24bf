//! The settings, from flags and a TOML file, checked and with defaults filled in.

mod address;
mod error;
mod file;
mod resolve;
#[cfg(test)]
mod tests;
mod text;
mod units;

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

pub use address::HostPort;
pub use error::{ConfigError, Origin};
pub use file::Control;
use tidegate_scheduler::{Affinity, Settings};

/// Where the settings come from. Flags win over the file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Source {
    /// A TOML file, reloaded when it changes and on SIGHUP
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A Triton server's gRPC address; repeat it for each server
    #[arg(long, value_name = "[POOL=]HOST:PORT")]
    backend: Vec<String>,
    /// Where to serve HTTP [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
    /// Where to serve gRPC [default: 127.0.0.1:8001]
    #[arg(long, value_name = "ADDRESS")]
    grpc: Option<String>,
    /// Where to serve Prometheus metrics [default: 127.0.0.1:8002]
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// How requests are placed [default: earliest-finish]
    #[arg(long)]
    policy: Option<file::PolicyName>,
}

#[derive(Debug)]
pub struct Config {
    pub endpoints: Vec<Endpoint>,
    pools: Vec<Arc<Pool>>,
    /// In the order in which they were written.
    pub backends: Vec<BackendConfig>,
    pub models: BTreeMap<String, ModelRule>,
    default_rule: ModelRule,
    pub scheduling: Settings,
    pub health: HealthChecks,
    pub limits: Limits,
    pub control: Control,
    pub trace_file: Option<(PathBuf, Origin)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Http,
    Grpc,
    Metrics,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub name: String,
    /// HTTP, gRPC and metrics.
    pub listeners: [Listen; 3],
    pub affinity: Affinity,
}

#[derive(Clone, Debug)]
pub struct Listen {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub origin: Origin,
}

#[derive(Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    /// Its bit in sets of pools. A reload keeps it, since waiting requests hold such sets.
    pub index: u8,
    pub window: Option<u32>,
    /// Models to ask for by name, on servers that have no repository index.
    pub models: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackendConfig {
    pub pool: Arc<Pool>,
    pub grpc: HostPort,
    pub http: HostPort,
    pub metrics: HostPort,
    pub gpus: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct ModelRule {
    pub retry_executed: bool,
    pub affinity: Affinity,
}

#[derive(Clone, Copy, Debug)]
pub struct HealthChecks {
    pub interval: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub message_size: usize,
    pub memory: usize,
    pub connections: usize,
    pub streams: u32,
    pub json_depth: usize,
    pub slow_peer: Duration,
    pub shutdown: Duration,
}

impl Config {
    pub fn load(source: &Source, previous: Option<&Config>) -> Result<Config, ConfigError> {
        let text = source.config.as_deref().map(text::Text::read).transpose()?.unwrap_or_default();
        resolve::resolve(&text, source, previous)
    }

    pub fn rule(&self, model: &str) -> ModelRule {
        self.models.get(model).copied().unwrap_or(self.default_rule)
    }
}

#[cfg(feature = "fuzzing")]
pub fn fuzz(data: &[u8]) {
    if let Ok(address) = HostPort::parse(&String::from_utf8_lossy(data), &Origin(String::new())) {
        assert_eq!(address.authority().port_u16(), Some(address.port()));
    }
    // An endpoint's host would be looked up.
    let text = text::Text::new("fuzz.toml".as_ref(), data);
    if !text.parse::<file::File>().is_ok_and(|file| !file.endpoints.0.is_empty()) {
        let _ = resolve::resolve(&text, &Source::default(), None);
    }
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Protocol::Http => "http",
            Protocol::Grpc => "grpc",
            Protocol::Metrics => "metrics",
        }
    }
}
