use std::process::ExitCode;

use clap::Parser;
use testbed::{chaos, decision_cost, demo};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Tidegate against emulated and simulated servers, on loopback only.
#[derive(Parser)]
#[command(name = "testbed")]
enum Command {
    /// Drive science workloads through the gateway to emulated T4 and V100 pools
    Demo {
        /// Keep serving afterwards, until Ctrl-C
        #[arg(long)]
        serve: bool,
        /// How long each workload is measured
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
        seconds: u16,
    },
    /// Serve checked requests through random faults of emulated servers
    Chaos {
        #[arg(long, default_value_t = 1_000_000)]
        requests: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Time the scheduler's decisions as the queue grows
    DecisionCost,
}

fn main() -> anyhow::Result<ExitCode> {
    // The gateway runs as a process of its own, from this one binary, so that one build is enough.
    if std::env::args_os().nth(1).is_some_and(|first| first == "tidegate") {
        return Ok(tidegate::main(std::env::args_os().skip(1)));
    }
    let (command, program) = (Command::parse(), std::env::current_exe()?);
    tokio::runtime::Runtime::new()?.block_on(async {
        match command {
            Command::Demo { serve, seconds } => demo::run(&program, seconds, serve).await?,
            Command::Chaos { requests, seed } => {
                let outcome = chaos::run(&program, requests, seed).await?;
                println!("{outcome}");
                outcome.check()?;
            }
            Command::DecisionCost => decision_cost::run(),
        }
        Ok(ExitCode::SUCCESS)
    })
}
