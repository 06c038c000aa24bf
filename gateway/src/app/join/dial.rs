//! Keeps a connection to each address of each gateway.

use std::{
    collections::HashSet,
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{anyhow, bail};
use hyper_util::client::{
    legacy::connect::{HttpConnector, proxy::Tunnel},
    proxy::matcher::{Intercept, Matcher},
};
use parking_lot::Mutex;
use tidegate_protos::{
    text::printable,
    tls::{Alpn, Connector, Stream},
};
use tokio::{
    net::TcpStream,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower_service::Service;

use super::{Options, proxy, time_to, triton::Triton};
use crate::base::{
    config::{HostPort, Origin},
    link::{
        GatewayId,
        joining::{self, About, Knock, Welcome},
    },
    net::{look_up, tune_socket},
};

/// Between tries: the first, doubling to the last. Each is cut by up to half, at random.
const PAUSE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(16));
const KNOCK_TIME: Duration = Duration::from_secs(10);
const LOOK_UP_EVERY: Duration = Duration::from_secs(10);
const MOST_ADDRESSES: usize = 64;
/// A GPU that no gateway can use should go back to the batch system.
const LONGEST_ALONE: Duration = Duration::from_secs(15 * 60);

pub struct Dialler {
    options: Arc<Options>,
    gateways: Vec<HostPort>,
    tls: Option<Connector>,
    proxies: Matcher,
    key: [u8; 32],
    about: About,
    end: Option<SystemTime>,
    triton: Arc<Triton>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    targets: HashSet<Target>,
    /// One for each open connection.
    joined: Vec<GatewayId>,
    has_joined: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    name: HostPort,
    /// `None` where a proxy looks the name up.
    address: Option<SocketAddr>,
}

fn as_uri(name: &HostPort) -> http::Uri {
    format!("https://{name}").parse().expect("the host and port were checked")
}

async fn through(proxy: Intercept, name: &HostPort) -> io::Result<TcpStream> {
    let tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    let mut tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    let failed = |error| io::Error::other(format!("HTTPS_PROXY: {:#}", anyhow::Error::from(error)));
    Ok(tunnel.call(as_uri(name)).await.map_err(failed)?.into_inner())
}

impl Dialler {
    pub fn new(
        options: Arc<Options>,
        about: About,
        end: Option<SystemTime>,
        triton: Arc<Triton>,
    ) -> anyhow::Result<Arc<Dialler>> {
        let origin = Origin("--gateway".into());
        let gateways = options.gateway.iter().map(|text| HostPort::parse(text, &origin));
        let (gateways, tls) = (gateways.collect::<Result<_, _>>()?, options.connector()?);
        let (proxies, key, state) = (Matcher::from_env(), rand::random(), Mutex::default());
        Ok(Dialler { options, gateways, tls, proxies, key, about, end, triton, state }.into())
    }

    pub fn has_joined(&self) -> bool {
        self.state.lock().has_joined
    }

    /// Ends well once the node is leaving, and every gateway has let it go.
    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let (mut tasks, mut dialled, mut alone_since) =
            (JoinSet::new(), HashSet::new(), Instant::now());
        let mut look_ups = tokio::time::interval(LOOK_UP_EVERY);
        look_ups.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                () = self.triton.leaving.cancelled() => break,
                Some(ended) = tasks.join_next() => drop(dialled.take(&ended??)),
                _ = look_ups.tick() => {
                    let new = self.find_targets().await.into_iter().filter(|it| dialled.insert(it.clone()));
                    new.for_each(|target| _ = tasks.spawn(self.clone().keep(target)));
                }
            }
            if !self.state.lock().joined.is_empty() {
                alone_since = Instant::now();
            } else if alone_since.elapsed() > LONGEST_ALONE {
                bail!(
                    "no gateway has been reachable for {}",
                    humantime::format_duration(LONGEST_ALONE)
                );
            }
        }
        tasks.join_all().await;
        Ok(())
    }

    /// A name that cannot be found keeps the addresses that it had.
    async fn find_targets(&self) -> HashSet<Target> {
        let mut targets = HashSet::new();
        for name in &self.gateways {
            let at = |address| Target { name: name.clone(), address };
            if self.proxies.intercept(&as_uri(name)).is_some() {
                targets.insert(at(None));
                continue;
            }
            match look_up(name).await {
                Ok(found) => {
                    targets.extend(found.into_iter().take(MOST_ADDRESSES).map(Some).map(at))
                }
                Err(error) => {
                    tracing::warn!(gateway = %name, error, "cannot find the gateway");
                    targets.extend(
                        self.state.lock().targets.iter().filter(|it| it.name == *name).cloned(),
                    );
                }
            }
        }
        self.state.lock().targets.clone_from(&targets);
        targets
    }

    /// Returns the target when it is no longer one.
    async fn keep(self: Arc<Self>, target: Target) -> anyhow::Result<Target> {
        let gateway = target.address.map_or(target.name.to_string(), |it| it.to_string());
        let (leaving, mut pause, mut complaint) = (&self.triton.leaving, PAUSE.0, None);
        while self.state.lock().targets.contains(&target) {
            let knock = leaving.run_until_cancelled(timeout(KNOCK_TIME, self.knock(&target)));
            let Some(answer) = knock.await else { break };
            let is_alone = self.state.lock().joined.is_empty();
            let trouble = match answer.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok((stream, welcome)) if !welcome.name.is_empty() => {
                    let began = Instant::now();
                    tracing::info!(gateway, name = printable(&welcome.name), "the node has joined");
                    self.serve(stream, welcome.gateway).await;
                    complaint = None;
                    pause = if began.elapsed() > PAUSE.0 { PAUSE.0 } else { pause };
                    "the connection has ended".into()
                }
                // Beside another, it may be a replica whose configuration is behind.
                Ok((_, Welcome { refusal, .. })) if is_alone && !refusal.is_empty() => {
                    bail!("{gateway} refuses the node: {}", printable(&refusal))
                }
                Ok((_, Welcome { refusal, delay, .. })) => printable(&(refusal + &delay)),
                Err(error) if is_alone && self.is_lasting(&error) => {
                    return Err(anyhow!(error).context(format!("cannot join {gateway}")));
                }
                Err(error) => error.to_string(),
            };
            if !leaving.is_cancelled()
                && complaint.replace(trouble.clone()).as_ref() != Some(&trouble)
            {
                tracing::warn!(gateway, "{trouble}; the node keeps trying");
            }
            leaving.run_until_cancelled(sleep(pause.mul_f32(rand::random_range(0.5..1.0)))).await;
            pause = (2 * pause).min(PAUSE.1);
        }
        Ok(target)
    }

    /// Later, a gateway's own faults of TLS may pass. What it says of this node's certificate will not.
    fn is_lasting(&self, error: &io::Error) -> bool {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        matches!(cause, Some(rustls::Error::AlertReceived(_)))
            || error.kind() == ErrorKind::InvalidData && !self.has_joined()
    }

    async fn knock(&self, Target { name, address }: &Target) -> io::Result<(Stream, Welcome)> {
        let stream = match (self.proxies.intercept(&as_uri(name)), address) {
            (Some(proxy), _) => through(proxy, name).await?,
            (None, address) => TcpStream::connect(address.as_slice()).await?,
        };
        tune_socket(&stream);
        let mut stream = match &self.tls {
            Some(tls) => tls.connect(stream, name.host(), Alpn::None).await?,
            None => Stream::Left(stream),
        };
        let seconds_left = time_to(self.end).map(|left| left.as_secs().min(u32::MAX.into()) as u32);
        let knock = Knock {
            pool: self.options.pool.clone(),
            token: self.options.token().map_err(io::Error::other)?,
            key: self.key.into(),
            gateways: self.state.lock().joined.clone(),
            about: About { seconds_left, ..self.about.clone() },
        };
        joining::write(&mut stream, &knock).await?;
        let welcome = joining::read(&mut stream).await?;
        Ok((stream, welcome))
    }

    async fn serve(&self, stream: Stream, gateway: GatewayId) {
        {
            let state = &mut *self.state.lock();
            state.joined.push(gateway);
            state.has_joined = true;
        }
        let _ = proxy::serve(&self.triton, stream).await;
        let joined = &mut self.state.lock().joined;
        joined.iter().position(|&it| it == gateway).map(|index| joined.swap_remove(index));
    }
}
