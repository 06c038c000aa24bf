//! An agent: runs its coordinator's plan, within what its own operator allows.

use std::{
    pin::pin,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail, ensure};
use tidegate_protos::tls::{Alpn, Connector, Stream};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::{
    Answer, Hello, LINK_VERSION, Order,
    link::{self, Link},
};
use crate::{
    engine::{Leftovers, Ready, Session},
    output::{export::Export, text::note},
    plan::{
        Plan, Protocol,
        token::Token,
        values::{Address, Header},
    },
    result::Machine,
};

const LOST: &str = "the coordinator is lost, so the load has stopped";
const LATEST_START: Duration = Duration::from_secs(3600);

pub struct Agent {
    pub coordinator: Address,
    /// `None` leaves the link unencrypted.
    pub link_tls: Option<Connector>,
    pub token: String,
    pub site: String,
    pub patience: Duration,
    pub allowed: Vec<Allowed>,
    pub headers: Vec<Header>,
    pub bearer: Option<Token>,
    pub grpc_tls: Option<Connector>,
    pub http_tls: Option<Connector>,
    pub export: Option<Arc<Export>>,
    pub leftovers: Leftovers,
}

/// `TARGET[=ROUTE]`: an address that a plan may name, and the one by which this site reaches it.
#[derive(Clone)]
pub struct Allowed(Address, Address);

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (target, route) = text.split_once('=').unwrap_or((text, text));
        Ok(Allowed(target.parse()?, route.parse()?))
    }
}

impl Agent {
    pub async fn run(&self, stop: &CancellationToken) -> anyhow::Result<()> {
        let mut stream = stop.run_until_cancelled(self.dial()).await.context("stopped")??;
        let hello = Hello {
            link_version: LINK_VERSION,
            token: self.token.clone(),
            site: self.site.clone(),
            machine: Machine::here(),
        };
        link::write(&mut stream, &link::encode(&hello)?).await?;
        let mut link = Link::new(stream);
        let served = self.serve(&mut link, stop).await;
        if let Err(error) = &served {
            link.offerer()(Answer::Failed(format!("{error:#}")));
        }
        link.close().await;
        served
    }

    /// The coordinator may start later than its agents.
    async fn dial(&self) -> anyhow::Result<Stream> {
        let (authority, began) = (&self.coordinator.authority, Instant::now());
        let stream = loop {
            let connected =
                tokio::time::timeout(link::SILENCE, TcpStream::connect(authority.as_str())).await;
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => break stream,
                Err(error) if began.elapsed() >= self.patience => {
                    bail!("cannot connect to {authority}: {error}")
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        };
        stream.set_nodelay(true)?;
        let Some(tls) = &self.link_tls else {
            let is_local = stream.peer_addr()?.ip().to_canonical().is_loopback();
            ensure!(
                is_local,
                "--no-tls is only for a coordinator on loopback, as at the end of an SSH tunnel"
            );
            return Ok(Stream::Left(stream));
        };
        let handshake =
            tokio::time::timeout(link::SILENCE, tls.connect(stream, authority.host(), Alpn::None));
        handshake
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .with_context(|| format!("the coordinator at {authority}"))
    }

    async fn serve(&self, link: &mut Link<Order>, stop: &CancellationToken) -> anyhow::Result<()> {
        let (clock, mut session, mut ready) = (Instant::now(), None, None::<Ready>);
        loop {
            let answer = match stop
                .run_until_cancelled(link.receive())
                .await
                .context("its operator stopped it")?
                .context(LOST)?
            {
                Order::Refused(why) => bail!("the coordinator refused this agent: {why}"),
                Order::Open(plan, mut site) => {
                    site.name.clone_from(&self.site);
                    let (export, leftovers) = (self.export.clone(), self.leftovers.clone());
                    let opening = Session::open(self.confine(*plan)?, &site, export, leftovers);
                    let Some(opened) = unless_called_off(link, stop, opening).await? else {
                        return Ok(());
                    };
                    session = Some(opened);
                    Answer::Ready
                }
                Order::Prepare(level) => {
                    let session = session.as_ref().context("no plan has come")?;
                    let preparing = async {
                        let ready = session.prepare(level).await?;
                        ready.warm_up(stop).await;
                        Ok(ready)
                    };
                    ready = unless_called_off(link, stop, preparing).await?;
                    if ready.is_none() {
                        return Ok(());
                    }
                    Answer::Ready
                }
                Order::TellTime => Answer::Time(clock.elapsed().as_micros() as u64),
                Order::Start(micros) => {
                    let at =
                        clock + Duration::from_micros(micros).min(clock.elapsed() + LATEST_START);
                    run_level(link, ready.take().context("no level is prepared")?, at, stop).await?
                }
                Order::Stop => continue,
                Order::Finish => return Ok(()),
            };
            link.send(&answer).await?;
        }
    }

    /// Holds every address in the plan to the allowed ones, and adds this site's credentials.
    fn confine(&self, mut plan: Plan) -> anyhow::Result<Plan> {
        let route = |url: &mut Address| {
            let allowed = self.allowed.iter().find(|allowed| allowed.0.is_same_place(url));
            let Allowed(target, route) =
                allowed.ok_or_else(|| anyhow!("the plan names {url}, which no --allow does"))?;
            *url = Address {
                is_secure: url.is_secure || target.is_secure || route.is_secure,
                ..route.clone()
            };
            anyhow::Ok(())
        };
        plan.gpu_metrics.iter_mut().try_for_each(|metrics| route(&mut metrics.url))?;
        for workload in plan.workloads.iter_mut().filter(|workload| workload.runs_at(&self.site)) {
            let target = &mut workload.target;
            route(&mut target.url)?;
            // A proxy at the allowed address would take it for the name of another server.
            ensure!(
                target.headers.iter().all(|header| header.0 != "host"),
                "a plan cannot set the header `host`"
            );
            target.headers.retain(|given| self.headers.iter().all(|own| own.0 != given.0));
            target.headers.extend(self.headers.iter().cloned());
            target.token.clone_from(&self.bearer);
            target.connector = if target.protocol == Protocol::Grpc {
                self.grpc_tls.clone()
            } else {
                self.http_tls.clone()
            };
            target.tls |= target.connector.is_some();
        }
        Ok(plan)
    }
}

async fn unless_called_off<T>(
    link: &mut Link<Order>,
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<Option<T>> {
    tokio::select! {
        done = work => done.map(Some),
        order = link.receive() => order.map(|_| None).context(LOST),
        () = stop.cancelled() => bail!("its operator stopped it"),
    }
}

async fn run_level(
    link: &mut Link<Order>,
    ready: Ready,
    at: Instant,
    stop: &CancellationToken,
) -> anyhow::Result<Answer> {
    note(&format!("Running at {}.", ready.load));
    let (stop, offer) = (stop.child_token(), link.offerer());
    let mut running = pin!(ready.run(at, &stop, |parts| offer(Answer::Progress(parts))));
    loop {
        tokio::select! {
            parts = &mut running => return Ok(Answer::Done(parts)),
            order = link.receive() => order.map(|_| stop.cancel()).context(LOST)?,
        }
    }
}
