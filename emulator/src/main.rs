use std::{io::Write, net::SocketAddr};

use clap::Parser;
use tidegate_emulator::{Emulator, Options, Profile};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An emulated Triton server. It runs no model: it takes as long as a given GPU would.
#[derive(Parser)]
#[command(name = "tidegate-emulator", version)]
struct Arguments {
    /// The emulated device
    #[arg(long, default_value = "t4")]
    profile: Profile,
    /// How many of them
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    gpus: u8,
    /// A model to serve; repeat it for several [default: all]
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
    http: SocketAddr,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8001")]
    grpc: SocketAddr,
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8002")]
    metrics: SocketAddr,
}

fn main() -> anyhow::Result<()> {
    let Arguments { profile, gpus, models, http, grpc, metrics } = Arguments::parse();
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let emulator =
            Emulator::start(Options { profile, gpus, models, addresses: [http, grpc, metrics] })?;
        eprint!("{}", emulator.describe());
        let [http, grpc, metrics] = emulator.addresses();
        writeln!(std::io::stdout(), "listening http={http} grpc={grpc} metrics={metrics}")?;
        std::future::pending().await
    })
}
