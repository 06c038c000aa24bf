//! `run`, `coordinate` and `agent`: the commands that send load.

use std::{
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use tidegate_protos::tls::{Acceptor, Authorities, Connector, Credentials};
use tokio_util::sync::CancellationToken;

use super::{
    Exit,
    course::Course,
    flags::{CredentialFlags, PlanFlags},
    outputs::OutputFlags,
};
use crate::{
    engine::{Leftovers, Session, Site, WRONG_OUTPUT},
    output::{export::Export, live::Live, text},
    plan::{
        Plan, Protocol,
        files::read_token,
        values::{Address, Span},
    },
    result::{Level, Machine, Part, Repeat, Results},
    sites::{
        agent::{Agent, Allowed},
        coordinator::Gate,
    },
    sweep::Sweep,
};

const TOKEN_VARIABLE: &str = "LOADGEN_TOKEN";
const UNEXPLAINED_WAIT: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct MeasureCommand {
    #[command(flatten)]
    pub plan: PlanFlags,
    #[command(flatten)]
    outputs: OutputFlags,
    /// Show no progress line
    #[arg(long)]
    no_progress: bool,
}

#[derive(Args)]
#[command(next_help_heading = "This machine")]
pub struct SenderFlags {
    /// Its site's name in the results
    #[arg(long, value_name = "NAME", default_value = "local")]
    site: String,
    /// Threads that send, up to one per core
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub max_threads: usize,
    /// Every request's times, as JSON
    #[arg(long, value_name = "FILE")]
    profile_export_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub measure: MeasureCommand,
    #[command(flatten)]
    pub sender: SenderFlags,
    /// Begin at this time, so that batch jobs overlap: Unix seconds, or 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    start_at: Option<SystemTime>,
}

#[derive(Args)]
pub struct Coordinate {
    /// Where agents connect. Off loopback, that needs --certificate
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8010")]
    listen: SocketAddr,
    /// How many agents to wait for
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    agents: u16,
    /// After this long, start with those that have come
    #[arg(long, value_name = "TIME", default_value = "10m")]
    wait: Span,
    /// The link's certificate chain
    #[arg(long, value_name = "FILE", requires = "key")]
    certificate: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// The agents' token [default: from LOADGEN_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    measure: MeasureCommand,
}

#[derive(Args)]
pub struct AgentCommand {
    #[arg(long, value_name = "HOST:PORT")]
    coordinator: Address,
    /// A server that plans may name, and perhaps the address by which this site reaches it
    #[arg(long, value_name = "HOST:PORT[=HOST:PORT]", required = true)]
    allow: Vec<Allowed>,
    /// CAs for the coordinator's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// For a coordinator on loopback that has no certificate
    #[arg(long, conflicts_with = "ca")]
    no_tls: bool,
    /// The coordinator's token [default: from LOADGEN_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// How long to keep dialling
    #[arg(long, value_name = "TIME", default_value = "10m")]
    wait: Span,
    #[command(flatten)]
    pub sender: SenderFlags,
    #[command(flatten, next_help_heading = "Credentials for the target")]
    credentials: CredentialFlags,
}

fn parse_time(text: &str) -> Result<SystemTime, String> {
    let unix = text
        .trim()
        .parse::<u32>()
        .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()));
    unix.or_else(|_| humantime::parse_rfc3339_weak(text.trim()))
        .map_err(|_| "write Unix seconds, or a time in UTC".into())
}

fn link_token(file: &Option<PathBuf>) -> anyhow::Result<String> {
    let token = match file {
        Some(file) => read_token(file)?,
        None => std::env::var(TOKEN_VARIABLE).unwrap_or_default().trim().into(),
    };
    ensure!(!token.is_empty(), "the link needs a token; set {TOKEN_VARIABLE} or give --token-file");
    Ok(token)
}

impl SenderFlags {
    fn export(&self) -> anyhow::Result<Option<Arc<Export>>> {
        self.profile_export_file
            .as_deref()
            .map(|path| Export::create(path).map(Arc::new))
            .transpose()
    }
}

impl MeasureCommand {
    fn begin(
        &self,
        has_agents: bool,
        export: Option<&PathBuf>,
    ) -> anyhow::Result<(Plan, Sweep, Results)> {
        let (plan, sweep) = self.plan.build(has_agents)?;
        let inputs: Vec<PathBuf> = self.plan.data.input_data.iter().map(Into::into).collect();
        self.outputs.check(
            inputs
                .iter()
                .chain(export)
                .chain(&self.plan.scenario)
                .chain(&self.plan.load.request_intervals),
        )?;
        let results = Results::new(plan.settings());
        if self.plan.legacy.verbose > 0 {
            text::print(&format!("{:#}\n", results.settings));
        }
        Ok((plan, sweep, results))
    }

    /// `measure` gives `None` if it was stopped before any load.
    async fn sweep(
        &self,
        (plan, sweep): (&Plan, &Sweep),
        results: &mut Results,
        stop: &CancellationToken,
        mut measure: impl AsyncFnMut(f64, &dyn Fn(&[Vec<Part>])) -> anyhow::Result<Option<Vec<Part>>>,
    ) -> anyhow::Result<()> {
        let (mut course, live) = (Course::new(plan, sweep), Arc::new(Live::default()));
        let serving = match self.plan.measure.metrics_listen {
            Some(address) => Some(live.clone().serve(address).await?),
            None => None,
        };
        while let Some(amount) = course.next() {
            let load = plan.label(amount);
            let bar =
                if self.no_progress { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
            bar.set_message(format!("{load}: starting"));
            let show = |sites: &[Vec<Part>]| {
                bar.set_message(format!("{load}: {}", progress(sites)));
                if serving.is_some() {
                    live.update(load, sites.iter().flatten(), false);
                }
            };
            let measured = measure(amount, &show).await;
            bar.finish_and_clear();
            let Some(parts) = measured?.filter(|parts| parts.iter().any(has_findings)) else {
                let why = if stop.is_cancelled() { "interrupted" } else { "every site was lost" };
                results
                    .notes
                    .push(format!("{why} before the measured time of {load}, which is left out"));
                break;
            };
            live.update(load, parts.iter(), true);
            let level = Level { load, parts };
            text::print(&text::level(&level, self.plan.percentile()));
            if let Some(remark) = course.take(amount, level, stop.is_cancelled(), results) {
                text::print(&format!("  {}\n", tidegate_protos::text::printable(&remark)));
            }
        }
        Ok(())
    }

    /// Keeps what was measured, however the sweep `ended`.
    fn finish(
        &self,
        mut results: Results,
        ended: anyhow::Result<()>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Exit> {
        results.interrupted = stop.is_cancelled();
        // A spoiled try is all there is of a level whose repeat never came.
        for Repeat { fault, level } in std::mem::take(&mut results.repeats) {
            match results.levels.iter().any(|known| known.load == level.load) {
                true => results.repeats.push(Repeat { fault, level }),
                false => results.levels.push(level),
            }
        }
        if results.levels.is_empty() {
            return ended.and_then(|()| {
                stop.is_cancelled().then(interrupted_early).context("nothing was measured")
            });
        }
        results
            .notes
            .extend(ended.as_ref().err().map(|error| format!("the run ended early: {error:#}")));
        let percentile = self.plan.percentile();
        let exit = self.outputs.deliver(&mut results, percentile);
        text::print(&text::closing(&results, percentile));
        let exit = exit.and_then(|exit| ended.map(|()| exit))?;
        let tallies = || results.tries().flat_map(|level| &level.parts).map(|part| &part.tally);
        if stop.is_cancelled() {
            Ok(Exit::Interrupted)
        } else if tallies().any(|tally| tally.errors.contains_key(WRONG_OUTPUT)) {
            text::note("Some replies differ from the expected outputs.");
            Ok(Exit::Missed)
        } else if tallies().all(|tally| tally.histogram_us.count() == 0) {
            bail!("no request succeeded")
        } else if results.search.as_ref().is_some_and(|found| found.cut_short) {
            Ok(Exit::Incomplete)
        } else if self.plan.load.search.is_some()
            && results.search.as_ref().is_none_or(|found| found.passed.is_none())
        {
            Ok(Exit::Missed)
        } else {
            Ok(exit)
        }
    }
}

fn interrupted_early() -> Exit {
    text::note("Interrupted before the measured time began, so nothing was measured or written.");
    Exit::Interrupted
}

async fn await_last_replies(leftovers: &Leftovers) {
    if tokio::time::timeout(UNEXPLAINED_WAIT, leftovers.wait()).await.is_err() {
        text::note(
            "Waiting for the server's last replies, since cancelling them can crash Triton.",
        );
        leftovers.wait().await;
    }
}

/// A level that was stopped in its warm-up may still have seen the server fail.
fn has_findings(part: &Part) -> bool {
    part.seconds > 0.0 || part.tally.failed() > 0 || !part.stalls.is_empty()
}

fn progress(sites: &[Vec<Part>]) -> String {
    let parts = || sites.iter().flatten();
    let served: f64 = parts().map(|part| part.tally.histogram_us.count() as f64).sum();
    let failed: f64 = parts().map(|part| part.tally.failed() as f64).sum();
    match parts().map(|part| part.seconds).fold(0.0, f64::max) {
        0.0 if failed > 0.0 => format!("warming up, {failed} failed"),
        0.0 => "warming up".into(),
        seconds => format!("{served} served and {failed} failed in {seconds:.0} s"),
    }
}

impl Run {
    pub async fn run(&self, stop: &CancellationToken) -> anyhow::Result<Exit> {
        let (plan, sweep, mut results) =
            self.measure.begin(false, self.sender.profile_export_file.as_ref())?;
        let (name, export) = (self.sender.site.clone(), self.sender.export()?);
        // Batch jobs do not know of each other, so each takes a part of the sequence ids by chance.
        let is_batch_job =
            name != "local" && plan.workloads[0].sequences.ids == (1, i32::MAX as u64);
        let count = if is_batch_job { 16_384 } else { 1 };
        let site = Site {
            index: xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), plan.seed) as u16 % count,
            name,
            count,
        };
        let has_work = plan.workloads.iter().any(|workload| workload.runs_at(&site.name));
        ensure!(has_work, "no workload is for the site '{}'; name one with --site", site.name);
        results.add_machine(&site.name, Machine::here());
        let leftovers = Leftovers::default();
        let opening = Session::open(plan.clone(), &site, export.clone(), leftovers.clone());
        let Some(session) = stop.run_until_cancelled(opening).await.transpose()? else {
            return Ok(interrupted_early());
        };
        let measure = async |level, progress: &dyn Fn(&[Vec<Part>])| {
            let Some(ready) = stop.run_until_cancelled(session.prepare(level)).await.transpose()?
            else {
                return Ok(None);
            };
            ready.warm_up(stop).await;
            let wait = self
                .start_at
                .and_then(|at| at.duration_since(SystemTime::now()).ok())
                .unwrap_or_default();
            Ok(Some(ready.run(Instant::now() + wait, stop, |parts| progress(&[parts])).await))
        };
        let ended = self.measure.sweep((&plan, &sweep), &mut results, stop, measure).await;
        let exported = export.map_or(Ok(()), |export| export.finish());
        let exit = self.measure.finish(results, ended.and(exported), stop);
        await_last_replies(&leftovers).await;
        exit
    }
}

impl Coordinate {
    pub async fn run(&self, stop: &CancellationToken) -> anyhow::Result<Exit> {
        let (plan, sweep, mut results) = self.measure.begin(true, None)?;
        let files = self.certificate.as_ref().zip(self.key.as_ref());
        let tls = files
            .map(|(certificate, key)| Acceptor::new(Credentials::read(certificate, key)?))
            .transpose()?;
        ensure!(
            tls.is_some() || self.listen.ip().is_loopback(),
            "off loopback the link needs TLS; give --certificate and --key"
        );
        let (token, listener) =
            (link_token(&self.token_file)?, tokio::net::TcpListener::bind(self.listen).await);
        let listener = listener.with_context(|| format!("cannot listen on {}", self.listen))?;
        text::print(&format!("listening coordinator={}\n", listener.local_addr()?));
        let _ = std::io::stdout().flush();
        let gathering = Gate { listener, tls, token }.gather(self.agents.into(), *self.wait);
        let Some(mut fleet) = stop.run_until_cancelled(gathering).await.transpose()? else {
            return Ok(interrupted_early());
        };
        fleet.machines().for_each(|(site, machine)| results.add_machine(site, machine));

        let mut ended = stop.run_until_cancelled(fleet.open(&plan)).await.unwrap_or(Ok(()));
        if ended.is_ok() {
            let measure = async |level, progress: &dyn Fn(&[Vec<Part>])| match stop
                .run_until_cancelled(fleet.prepare(level))
                .await
            {
                Some(prepared) if !stop.is_cancelled() => {
                    prepared?;
                    Ok(Some(fleet.run(stop, progress).await))
                }
                _ => Ok(None),
            };
            ended = self.measure.sweep((&plan, &sweep), &mut results, stop, measure).await;
        }
        let is_whole = fleet.troubles.is_empty();
        results.notes.splice(..0, std::mem::take(&mut fleet.troubles));
        let exit = self.measure.finish(results, ended, stop);
        fleet.finish().await;
        exit.map(|exit| if exit == Exit::Passed && !is_whole { Exit::Incomplete } else { exit })
    }
}

impl AgentCommand {
    pub async fn run(&self, stop: &CancellationToken) -> anyhow::Result<Exit> {
        let authorities = self.ca.as_deref().map(Authorities::read).transpose()?;
        let link_tls = (!self.no_tls)
            .then(|| Connector::new(&authorities.unwrap_or_else(Authorities::of_system), None));
        let system_tls = self
            .credentials
            .ssl_grpc_use_ssl
            .then(|| Connector::new(&Authorities::of_system(), None));
        let agent = Agent {
            coordinator: self.coordinator.clone(),
            link_tls: link_tls.transpose()?,
            token: link_token(&self.token_file)?,
            site: self.sender.site.clone(),
            patience: *self.wait,
            allowed: self.allow.clone(),
            headers: self.credentials.headers.clone(),
            bearer: self.credentials.token()?,
            grpc_tls: self.credentials.connector(Protocol::Grpc)?.or(system_tls.transpose()?),
            http_tls: self.credentials.connector(Protocol::Http)?,
            export: self.sender.export()?,
            leftovers: Leftovers::default(),
        };
        let served = agent.run(stop).await;
        let exported = agent.export.map_or(Ok(()), |export| export.finish());
        await_last_replies(&agent.leftovers).await;
        exported?;
        if stop.is_cancelled() { Ok(Exit::Interrupted) } else { served.map(|()| Exit::Passed) }
    }
}
