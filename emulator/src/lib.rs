//! A Triton-compatible server that runs no model, and takes as long as a given GPU would.
//! The library serves the workspace's demo and tests, and is not a stable API.

mod check;
mod device;
mod grpc;
mod listen;
mod metrics;
mod model;
mod rest;
mod server;

use std::{net::SocketAddr, sync::Arc};

use listen::Ports;
pub use model::{Profile, expected_output};
pub use server::Fault;
use server::Server;

pub struct Options {
    pub profile: Profile,
    pub gpus: u8,
    /// Empty for all.
    pub models: Vec<String>,
    /// HTTP, gRPC and metrics.
    pub addresses: [SocketAddr; 3],
}

impl Options {
    /// Every model, on free loopback ports.
    pub fn new(profile: Profile, gpus: u8) -> Options {
        Options { profile, gpus, models: Vec::new(), addresses: [([127, 0, 0, 1], 0).into(); 3] }
    }
}

/// Serves on the current runtime until it is dropped.
pub struct Emulator {
    server: Arc<Server>,
    ports: Ports,
}

impl Emulator {
    pub fn start(options: Options) -> anyhow::Result<Emulator> {
        let server = Server::start(&options)?;
        let mut ports = Ports::reserve(options.addresses)?;
        ports.open(&server)?;
        Ok(Emulator { server, ports })
    }

    /// HTTP, gRPC and metrics.
    pub fn addresses(&self) -> [SocketAddr; 3] {
        self.ports.addresses
    }

    /// Says that the server is emulated, and where each timing comes from.
    pub fn describe(&self) -> String {
        let models = self.server.models.iter().map(|model| {
            format!("  {} version {}: {}\n", model.spec.name, model.version, model.provenance())
        });
        format!(
            "This server is emulated: no model runs, and outputs are hashes of the inputs.\n{}",
            models.collect::<String>()
        )
    }

    /// Replaces the current fault, and ends a crash.
    pub fn set_fault(&mut self, fault: Option<Fault>) -> std::io::Result<()> {
        self.server.set_fault(fault);
        match fault {
            Some(Fault::Crashed) => self.ports.close(),
            _ => self.ports.open(&self.server)?,
        }
        Ok(())
    }

    /// Ends every connection while the server stays up: with GOAWAY if `gracefully`.
    pub fn drop_connections(&self, gracefully: bool) {
        self.ports.drop_connections(gracefully);
    }

    /// Requests served since the last crash.
    pub fn served(&self) -> u64 {
        let counts = self
            .server
            .models
            .iter()
            .map(|model| model.statistics().inference_stats.unwrap_or_default().success);
        counts.map(|success| success.unwrap_or_default().count).sum()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.ports.close();
        self.server.devices.stop();
    }
}
