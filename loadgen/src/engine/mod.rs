//! Runs a plan from this machine, one level at a time.

mod jobs;
mod judge;
mod leftovers;
mod level;
mod observer;
mod phase;
mod recorder;
mod schedule;
mod senders;
mod sequences;
mod stalls;
mod stream;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use parking_lot::Mutex;
use tidegate_protos::text::printable;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::{leftovers::Leftovers, level::Ready, stream::WRONG_OUTPUT};
use self::{sequences::Sequencer, stream::Stream};
use crate::{
    client::{CONNECTING_AT_ONCE, Client, Endpoint, SETUP_TIMEOUT},
    data::Source,
    output::export::Export,
    plan::{Format, Job, Load, Plan, Protocol, Target, Workload},
    result::Part,
};

const RECONNECT: Duration = Duration::from_millis(250);

/// One site's place among all that run a plan.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Site {
    pub name: String,
    pub index: u16,
    pub count: u16,
}

pub struct Session {
    plan: Arc<Plan>,
    workloads: Vec<Arc<Prepared>>,
    gpu_metrics: Option<Arc<Client>>,
    export: Option<Arc<Export>>,
    leftovers: Leftovers,
}

/// A workload whose model is known and whose data is made.
pub struct Prepared {
    workload: Workload,
    endpoint: Arc<Endpoint>,
    source: Source,
    sequencer: Option<Sequencer>,
    /// A connection of its own, so that statistics do not queue behind tensors.
    control: Client,
    /// The models whose statistics are read.
    observed: Vec<(String, String)>,
    seed: u64,
    yardstick: Mutex<judge::Yardstick>,
    /// Its results, but for the measurements.
    blank: Part,
}

async fn connect(endpoint: &Arc<Endpoint>, connections: usize) -> anyhow::Result<Client> {
    Client::connect(endpoint, connections)
        .await
        .map_err(|failure| Unreachable(failure.message).into())
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unreachable(String);

impl Session {
    pub async fn open(
        plan: Plan,
        site: &Site,
        export: Option<Arc<Export>>,
        leftovers: Leftovers,
    ) -> anyhow::Result<Session> {
        plan.check()?;
        ensure!(site.index < site.count, "the site's number is out of range");
        let own =
            plan.workloads.iter().zip(0..).filter(|(workload, _)| workload.runs_at(&site.name));
        let each = own.map(async |(workload, index)| {
            let count = plan.workloads.len() as u64;
            let place = (u64::from(site.index) * count + index, u64::from(site.count) * count);
            // Sites that share a seed must not send the same data at the same moments.
            let seed = xxh3_64_with_seed(
                &[place.0.to_le_bytes().as_slice(), site.name.as_bytes()].concat(),
                plan.seed,
            );
            let prepared = Prepared::new(workload.clone(), site, place, seed).await.map(Arc::new);
            if count > 1 {
                prepared.with_context(|| format!("workload '{}'", workload.name))
            } else {
                prepared
            }
        });
        let workloads = try_join_all(each).await?;
        let gpu_metrics = match &plan.gpu_metrics {
            Some(metrics) => {
                let base = plan.workloads[0].target.clone();
                // Credentials go only to the host that they were given for.
                let is_same_host = base.url.authority.host() == metrics.url.authority.host();
                let headers = if is_same_host { base.headers.clone() } else { Vec::new() };
                let target = Target {
                    url: metrics.url.clone(),
                    protocol: Protocol::Http,
                    tls: false,
                    headers,
                    token: base.token.clone().filter(|token| {
                        is_same_host && (!token.is_discovered || metrics.url.is_secure)
                    }),
                    ..base
                };
                Some(Arc::new(connect(&Endpoint::new(target)?, 0).await?))
            }
            None => None,
        };
        Ok(Session { plan: Arc::new(plan), workloads, gpu_metrics, export, leftovers })
    }

    /// Connects and starts the jobs, so that the schedule waits for neither.
    pub async fn prepare(&self, level: f64) -> anyhow::Result<Ready> {
        self.plan.check_level(level)?;
        let (began, mut was_unreachable) = (Instant::now(), false);
        let streams = loop {
            match try_join_all(self.workloads.iter().map(|it| self.connect(it, level))).await {
                // An outage between two levels must not end a sweep.
                Err(error) if error.is::<Unreachable>() && began.elapsed() < SETUP_TIMEOUT => {
                    was_unreachable = true;
                    tokio::time::sleep(RECONNECT).await;
                }
                streams => break streams?,
            }
        };
        Ok(Ready {
            was_unreachable,
            plan: self.plan.clone(),
            load: self.plan.label(level),
            streams,
            gpu_metrics: self.gpu_metrics.clone(),
            export: self.export.clone(),
        })
    }

    async fn connect(&self, prepared: &Arc<Prepared>, level: f64) -> anyhow::Result<Arc<Stream>> {
        let (workload, endpoint) = (&prepared.workload, &prepared.endpoint);
        let amount = workload.amount_at(level);
        let (senders, given) =
            (workload.senders(amount), workload.target.connections.map(|count| count as usize));
        let (clients, connections, jobs) = match (&workload.load, workload.target.protocol) {
            (Load::Jobs(_), _) => (given.unwrap_or(senders).min(senders), 1, senders),
            (Load::Concurrency, Protocol::Http) => (1, senders, 0),
            (Load::Rate(_), Protocol::Http) => (1, given.unwrap_or(4), 0),
            (_, Protocol::Grpc) => (1, given.unwrap_or(1), 0),
        };
        if let Some(sequencer) = &prepared.sequencer {
            let is_open = matches!(workload.load, Load::Rate(_));
            sequencer.make_room(if is_open {
                workload.sequences.live as usize
            } else {
                workload.peak_at(level) as usize
            })?;
        }
        let opening =
            futures_util::stream::iter(0..clients).map(|_| connect(endpoint, connections));
        let stream = Stream {
            prepared: prepared.clone(),
            amount,
            clients: opening.buffer_unordered(CONNECTING_AT_ONCE).try_collect().await?,
            job_starts: (0..jobs).map(|_| Default::default()).collect(),
            recorder: Mutex::default(),
            export: self.export.clone(),
            numbers: 0.into(),
            leftovers: self.leftovers.clone(),
            _registered: self.leftovers.register(),
        };
        // For a job with a number of events, starting is part of the run.
        if let Load::Jobs(job @ Job { events: None, .. }) = &workload.load {
            let at_first = futures_util::stream::iter(
                0..jobs.min((amount * workload.stages.factor(0.0)).round() as usize),
            );
            let start = async |lane| {
                tokio::time::timeout(SETUP_TIMEOUT, jobs::start_up(&stream, job, lane))
                    .await
                    .map(drop)
            };
            // A gateway may hold jobs until others have been served. Those start in the run.
            let _ = at_first.map(Ok).try_for_each_concurrent(CONNECTING_AT_ONCE, start).await;
        }
        Ok(Arc::new(stream))
    }
}

impl Prepared {
    async fn new(
        mut workload: Workload,
        site: &Site,
        place: (u64, u64),
        seed: u64,
    ) -> anyhow::Result<Prepared> {
        let control = connect(&Endpoint::new(workload.target.clone())?, 1).await?;
        let (server, model) = control
            .describe(&workload.model, &workload.version)
            .await
            .with_context(|| workload.target.url.to_string())?;
        let offers = |extension: &str| server.extensions.iter().any(|offered| offered == extension);
        let target = &mut workload.target;
        ensure!(
            !model.is_decoupled || target.protocol == Protocol::Grpc,
            "model '{}' is decoupled, which needs gRPC",
            model.name
        );
        target.streaming |= model.is_decoupled;
        if !offers("binary_tensor_data") {
            (target.input_format, target.output_format) = (Format::Json, Format::Json);
        }
        let own = (workload.model.clone(), workload.version.clone());
        let observed = std::iter::once(own)
            .chain(model.components.keys().cloned())
            .filter(|_| offers("statistics"))
            .collect();
        let blank = Part {
            site: site.name.clone(),
            workload: workload.name.clone(),
            model: workload.model.clone(),
            server: printable(format!("{} {}", server.name, server.version).trim()),
            is_emulated: model.is_emulated,
            is_decoupled: model.is_decoupled,
            has_cache: model.has_cache,
            is_fixed: workload.fixed,
            round_trip_ms: control.round_trip().await.map(|time| 1e3 * time.as_secs_f64()),
            ..Part::default()
        };
        let source = Source::new(&workload, model, seed)?;
        let sequencer = source.model.has_sequences.then(|| {
            Sequencer::new(
                workload.sequences,
                place,
                source.model.has_text_sequence_ids,
                source.streams(),
                seed,
            )
        });
        let endpoint = Endpoint::new(workload.target.clone())?;
        Ok(Prepared {
            workload,
            endpoint,
            source,
            sequencer,
            control,
            observed,
            seed,
            yardstick: Mutex::default(),
            blank,
        })
    }
}
