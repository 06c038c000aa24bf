use std::path::Path;

use tidegate_emulator::{Emulator, Options, Profile};

use crate::{
    gateway::Gateway,
    loadgen::measure,
    wan::{self, Wan},
};

/// These paths are assumed, and not measured.
const SITES: [(&str, wan::Path); 3] = [
    ("cloud", wan::Path { round_trip: 0, jitter: 0, bandwidth: 10_000 }),
    ("laboratory", wan::Path { round_trip: 12, jitter: 1, bandwidth: 2000 }),
    ("university", wan::Path { round_trip: 34, jitter: 4, bandwidth: 400 }),
];

const PARTICLENET: &str = r#"
model = "particlenet_AK4"
shapes = { pf_points = [2, 50], pf_features = [20, 50], pf_mask = [1, 50], sv_points = [2, 5], sv_features = [11, 5], sv_mask = [1, 5] }
"#;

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
    show_sites(program, &gateway, seconds).await?;
    show_flood(program, &t4, seconds).await?;
    if serve {
        println!(
            "\nStill serving; Ctrl-C stops. Try:\n  curl -X POST {}/v2/repository/index",
            gateway.http
        );
        println!(
            "  {} loadgen run -i grpc -u {} --preset cms-deepmet",
            program.display(),
            gateway.grpc
        );
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

async fn show_sites(program: &Path, gateway: &Gateway, seconds: u16) -> anyhow::Result<()> {
    println!("\n1. CMS and ProtoDUNE jobs at three sites, over emulated paths:");
    let (mut sites, mut paths) = (Vec::new(), Vec::new());
    for (name, path) in SITES {
        println!("  {name}: {} ms away, at {} Mbit/s", path.round_trip, path.bandwidth);
        let wan = Wan::start(path, gateway.grpc).await?;
        sites.push((name, wan.address));
        paths.push(wan);
    }
    let (name, address) = &mut sites[SITES.len() - 1];
    let relay =
        Gateway::with_config(program, &format!("pools.far.backends = [\"{address}\"]")).await?;
    println!(
        "  The {name}'s jobs call a relay beside them, which compresses what crosses its path."
    );
    *address = relay.grpc;
    let cms = "threads = 4\ncompute = \"1s\"\nclient = \"cmssw\"";
    let scenario = format!(
        r#"duration = "{seconds}s"
        [[workload]]
        {PARTICLENET}batch = "4:9"
        jobs = 40
        {cms}
        [[workload]]
        model = "deepmet"
        batch = 2
        jobs = 8
        {cms}
        [[workload]]
        model = "cnn_emtrkmichel_1"
        batch = 256
        jobs = 4
        input_data = ["zero"]
        compute = "1s"
        client = "larsoft""#
    );
    let measured = measure(program, &gateway.grpc.to_string(), &scenario, &sites).await?;
    measured
        .text
        .lines()
        .take_while(|line| !line.starts_with("Scale:"))
        .for_each(|line| println!("{line}"));
    let sent = relay.metric("tidegate_link_bytes_total").await? / 1e6;
    let on_the_wire = relay.metric("tidegate_link_wire_bytes_total").await? / 1e6;
    println!(
        "  The relay carried {sent:.1} MB as {on_the_wire:.1} MB. The demo's patches are all zeros, and its other tensors random.\n"
    );
    Ok(())
}

async fn show_flood(program: &Path, servers: &[Emulator], seconds: u16) -> anyhow::Result<()> {
    println!("2. A scan keeps 128 requests in flight on the T4s, and an analysis 8 (emulated):");
    println!(
        "  {:<28} {:>16} {:>16} {:>16}",
        "", "scan rows/s", "analysis rows/s", "analysis p50 ms"
    );
    let workload = |name, concurrency| {
        let header = format!("headers = [\"authorization: Bearer {name}-token\"]");
        format!(
            "[[workload]]\nname = \"{name}\"\n{header}{PARTICLENET}batch = 16\nconcurrency = {concurrency}\n"
        )
    };
    let scenario =
        format!("duration = \"{seconds}s\"\n{}{}", workload("scan", 128), workload("analysis", 8));
    let tenants =
        "tenants.analysis.tokens = [\"analysis-token\"]\ntenants.scan.tokens = [\"scan-token\"]\n";
    for (title, settings) in [
        ("first come, first served", String::new()),
        ("as two tenants", tenants.into()),
        ("scan capped at half a GPU", format!("{tenants}tenants.scan.cap = 0.5")),
    ] {
        let gateway = Gateway::start(program, &[("t4", servers)], &settings).await?;
        let level = measure(program, &gateway.grpc.to_string(), &scenario, &[]).await?.level;
        let [scan, analysis, latency] =
            ["scan/items_per_second", "analysis/items_per_second", "analysis/latency_ms/p50"].map(
                |figure| {
                    level["workloads"]
                        .pointer(&format!("/{figure}"))
                        .and_then(|value| value.as_f64())
                        .unwrap_or(f64::NAN)
                },
            );
        println!("  {title:<28} {scan:>16.0} {analysis:>16.0} {latency:>16.1}");
    }
    Ok(())
}
