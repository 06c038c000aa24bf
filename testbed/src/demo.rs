use std::path::Path;

use clap::Parser;
use loadgen::RunOptions;
use tidegate_emulator::{Emulator, Options, Profile};

use crate::gateway::Gateway;

/// What each workload is, and its flags for `loadgen run`.
const WORKLOADS: [(&str, &str); 3] = [
    (
        "CMS ParticleNet: 64 jobs, 16 jets a call",
        "-m particlenet_AK4 -b 16 --concurrency-range 64 --shape pf_points:2,50 --shape pf_features:20,50 \
         --shape pf_mask:1,50 --shape sv_points:2,5 --shape sv_features:11,5 --shape sv_mask:1,5",
    ),
    (
        "CMS DeepMET: 400 calls a second, 2 events a call",
        "-m deepmet -b 2 --request-rate-range 400 --request-distribution poisson",
    ),
    (
        "ProtoDUNE track and shower CNN: 6 jobs, 256 patches a call",
        "-m cnn_emtrkmichel_1 -b 256 --concurrency-range 6",
    ),
];

pub async fn run(program: &Path, seconds: u16, serve: bool) -> anyhow::Result<()> {
    let start = |profile, gpus| Emulator::start(Options::new(profile, gpus));
    let (t4, v100) = ([start(Profile::T4, 1)?, start(Profile::T4, 1)?], [start(Profile::V100, 2)?]);
    let gateway = Gateway::start(program, &[("t4", &t4), ("v100", &v100)], "").await?;
    println!("Emulated pools: t4 (two servers, one GPU each) and v100 (one server, two GPUs).");
    println!(
        "No model runs. T4 timings for the CMS models are fitted to published figures; the rest are assumed."
    );
    println!(
        "The gateway is told nothing about speeds: gRPC {}, HTTP {}, metrics {}",
        gateway.grpc, gateway.http, gateway.metrics
    );

    for (title, flags) in WORKLOADS {
        let command = format!("run -i grpc -u {} --duration {seconds}s {flags}", gateway.grpc);
        let options = RunOptions::parse_from(command.split_whitespace());
        println!("\n{title} (emulated)");
        for level in loadgen::measure(&options, &Default::default(), drop).await? {
            anyhow::ensure!(level.errors.is_empty(), "requests failed: {:?}", level.errors);
            println!(
                "  {:<6} {:>10} {:>12} {:>8} {:>8}",
                "pool", "requests/s", "inferences/s", "p50 ms", "p99 ms"
            );
            let all = (level.latencies.clone(), level.pools.values().map(|(_, rows)| rows).sum());
            for (pool, (latencies, rows)) in level.pools.iter().chain([(&"all".into(), &all)]) {
                let (requests, rows) =
                    (level.per_second(latencies.count()), level.per_second(*rows));
                let [p50, p99] = [50.0, 99.0].map(|percentile| latencies.percentile_ms(percentile));
                println!("  {pool:<6} {requests:>10.0} {rows:>12.0} {p50:>8.1} {p99:>8.1}");
            }
            print!("{}", loadgen::histogram(&level.latencies));
        }
    }
    if serve {
        println!(
            "\nStill serving; Ctrl-C stops. Try:\n  curl -X POST {}/v2/repository/index",
            gateway.http
        );
        println!(
            "  cargo run --release -p loadgen -- run -i grpc -u {} -m deepmet -b 4",
            gateway.grpc
        );
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}
