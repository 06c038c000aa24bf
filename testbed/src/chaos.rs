//! Checked requests over all three transports, while emulated servers fail at random.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use serde_json::json;
use tidegate_emulator::{Emulator, Fault, Options, Profile};
use tokio::task::JoinSet;

use crate::{
    checked::{Client, connect_grpc, echo_request},
    gateway::{Gateway, eventually},
    sample,
};

const CLIENTS: usize = 96;
/// No fault lasts this long, so such a request is lost.
const LOST_AFTER: Duration = Duration::from_secs(60);
/// The allocator keeps some freed pages. A leak of 16 bytes a request would pass this in a full run.
const MEMORY_SLACK: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Fault(Fault),
    Reset,
    GoAway,
}

pub struct Outcome {
    pub served: u64,
    /// The first few, and their number.
    pub failures: (Vec<String>, u64),
    pub faults: BTreeMap<String, u32>,
    /// Resident bytes and open descriptors, at rest before and after.
    pub footprints: Option<[(u64, usize); 2]>,
}

pub async fn run(program: &Path, requests: u64, seed: u64) -> anyhow::Result<Outcome> {
    let start = |profile| {
        Emulator::start(Options { models: vec!["echo".into()], ..Options::new(profile, 2) })
    };
    let mut servers =
        [start(Profile::T4)?, start(Profile::T4)?, start(Profile::V100)?, start(Profile::V100)?];
    let gateway =
        Gateway::start(program, &[("t4", &servers[..2]), ("v100", &servers[2..])], "").await?;

    // The baseline is taken after the same load without faults, so that buffers and pools exist.
    let warm_up = drive(&gateway, (requests / 50).max(2000)).await?;
    ensure!(warm_up.1.1 == 0, "requests failed without any fault: {:?}", warm_up.1.0);
    let before = rest(&gateway, None).await?;

    let mut faults = BTreeMap::new();
    let (served, failures) = tokio::select! {
        driven = drive(&gateway, requests) => driven?,
        Err(error) = make_trouble(&mut servers, seed, &mut faults) => return Err(error),
    };
    servers.iter_mut().try_for_each(|server| server.set_fault(None))?;
    let after = rest(&gateway, before.map(|(_, descriptors)| descriptors)).await?;
    Ok(Outcome { served, failures, faults, footprints: before.zip(after).map(Into::into) })
}

async fn drive(gateway: &Gateway, requests: u64) -> anyhow::Result<(u64, (Vec<String>, u64))> {
    let (next, mut clients) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
    let mut grpc = connect_grpc(gateway.grpc).await?;
    for index in 0..CLIENTS {
        let mut client = match index % 6 {
            0 => Client::http(gateway.http).await?,
            1 => Client::stream(grpc.clone()).await?,
            2 => Client::Unary(std::mem::replace(&mut grpc, connect_grpc(gateway.grpc).await?)),
            _ => Client::Unary(grpc.clone()),
        };
        let next = next.clone();
        clients.spawn(async move {
            let (mut served, mut failures) = (0, Vec::new());
            while let Some(number) = Some(next.fetch_add(1, Relaxed))
                .filter(|&number| number < requests && failures.len() < 100)
            {
                let words = if number % 100 == 0 { 25_000 } else { 128 };
                match tokio::time::timeout(LOST_AFTER, client.check(echo_request(number, words)))
                    .await
                {
                    Ok(Ok(())) => served += 1,
                    Ok(Err(error)) => failures.push(format!("{error:#}")),
                    Err(_) => failures.push(format!("request {number} got no reply")),
                }
            }
            (served, failures)
        });
    }
    let results = clients.join_all().await;
    let served = results.iter().map(|(served, _)| served).sum();
    Ok((
        served,
        (
            results.into_iter().flat_map(|(_, failures)| failures).take(5).collect(),
            requests - served,
        ),
    ))
}

/// One server at a time is in trouble, while the last one may still be recovering. Every kind of
/// trouble comes once per round.
async fn make_trouble(
    servers: &mut [Emulator],
    seed: u64,
    log: &mut BTreeMap<String, u32>,
) -> anyhow::Result<()> {
    use Fault::*;
    let mut troubles: Vec<_> = [Crashed, Frozen, HungGpu, Failing, QueueFull, Draining, Unloaded]
        .map(Trouble::Fault)
        .into();
    troubles.extend([Trouble::Reset, Trouble::GoAway]);
    let mut random = SmallRng::seed_from_u64(seed);
    loop {
        troubles.shuffle(&mut random);
        for &trouble in &troubles {
            tokio::time::sleep(Duration::from_millis(random.random_range(100..600))).await;
            let server = &mut servers[random.random_range(0..servers.len())];
            *log.entry(if let Trouble::Fault(fault) = trouble {
                format!("{fault:?}")
            } else {
                format!("{trouble:?}")
            })
            .or_default() += 1;
            match trouble {
                Trouble::Fault(fault) => {
                    server.set_fault(Some(fault))?;
                    let longest = if matches!(fault, Frozen | HungGpu) { 4000 } else { 1000 };
                    tokio::time::sleep(Duration::from_millis(random.random_range(100..longest)))
                        .await;
                    server.set_fault(None)?;
                }
                Trouble::Reset => server.drop_connections(false),
                Trouble::GoAway => server.drop_connections(true),
            }
        }
    }
}

/// Waits until the gateway holds nothing for any client, and has closed its idle HTTP connections.
async fn rest(
    gateway: &Gateway,
    descriptors: Option<usize>,
) -> anyhow::Result<Option<(u64, usize)>> {
    for gauge in [
        "tidegate_connections ",
        "tidegate_memory_used_bytes",
        "tidegate_backend_in_flight",
        "tidegate_queue_length",
    ] {
        eventually(gauge, async || Ok(gateway.metric(gauge).await? == 0.0)).await?;
    }
    let (mut last, mut steady) = (None, 0);
    eventually("the descriptors to settle", async || {
        let open = gateway.footprint().map(|(_, open)| open);
        steady = if std::mem::replace(&mut last, open) == open { steady + 1 } else { 0 };
        Ok(steady > 250 || descriptors.is_some() && open <= descriptors)
    })
    .await?;
    Ok(gateway.footprint())
}

impl Outcome {
    /// Fails if a request was lost or a descriptor leaked.
    pub fn check_exact(&self) -> anyhow::Result<()> {
        ensure!(self.failures.1 == 0, "{} requests failed: {:?}", self.failures.1, self.failures.0);
        ensure!(
            self.footprints.is_none_or(|[before, after]| after.1 <= before.1),
            "descriptors leaked: {:?}",
            self.footprints
        );
        Ok(())
    }

    pub fn print_sample(&self) {
        let mut values = json!({
            "requests": self.served + self.failures.1,
            "failed": self.failures.1,
            "faults": self.faults.values().sum::<u32>(),
        });
        for ((resident, descriptors), when) in
            self.footprints.iter().flatten().zip(["before", "after"])
        {
            values[format!("resident_{when}_mib")] = mebibytes(*resident).into();
            values[format!("descriptors_{when}")] = (*descriptors).into();
        }
        sample::print("random faults", "Tidegate", values);
    }

    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.footprints.is_none_or(|[before, after]| after.0 <= before.0 + MEMORY_SLACK),
            "resident memory grew"
        );
        self.check_exact()
    }
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Emulated servers; faults: {:?}", self.faults)?;
        write!(f, "{} requests served and checked, {} failed", self.served, self.failures.1)?;
        self.footprints.map_or(Ok(()), |[before, after]| {
            let [from, to] = [before.0, after.0].map(mebibytes);
            write!(f, "\nGateway at rest, before and after: {from:.1} and {to:.1} MiB resident, {} and {} descriptors", before.1, after.1)
        })
    }
}
