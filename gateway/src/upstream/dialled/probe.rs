//! Whether a dialled server lives, and takes work.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use tidegate_protos::{
    Code, Rope,
    grpc::{CallError, Channel, Reply, frame},
    inference::ServerLiveResponse,
    method,
    tls::Connector,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use super::{Dialled, HttpPool, Line};
use crate::{
    base::{config::HostPort, tasks::timeout_awake},
    upstream::{Probed, http_get, whole_response},
};

#[derive(Default)]
pub struct Probes {
    /// A connection of their own, so that they never wait behind a large message.
    channel: Mutex<Option<Channel>>,
    /// When the last check for life began, and whether it found the server down.
    last_check: Mutex<Option<(Instant, bool)>>,
}

/// Any status is a sign of life; only OK says that the server takes work.
async fn ping(server: &Dialled, channel: &Channel) -> Result<Reply, CallError> {
    channel
        .unary(
            method!("ServerLive"),
            server.with_pool_headers(Default::default()),
            frame(Rope::default(), false),
            1024,
        )
        .await
}

/// Triton answers all control calls on one thread, which a slow listing holds for seconds. A stream
/// without a message is ended from another.
async fn knock(server: &Dialled, usual: Option<Channel>) -> Result<Reply, CallError> {
    let channel = match usual {
        Some(channel) => channel,
        None => server.new_channel(None).await?,
    };
    channel
        .unary(
            method!("ModelStreamInfer"),
            server.with_pool_headers(Default::default()),
            Rope::default(),
            1024,
        )
        .await
}

/// On a new connection. One that is merely accepted may be closed at once.
async fn ping_http(
    address: &HostPort,
    tls: &Option<Arc<Connector>>,
) -> Result<StatusCode, CallError> {
    let response = HttpPool::new(1).send(address, tls, None, http_get("/v2/health/live")?).await?;
    Ok(whole_response(response, 4096).await?.status())
}

pub async fn probe(server: &Dialled, patience: Duration) -> Probed {
    let mut channel = server.probes.channel.lock().await;
    let (usual, mut is_alive) = (channel.clone(), false);
    let second_opinion = async {
        sleep(patience / 2).await;
        is_alive = knock(server, usual).await.is_ok();
        pending().await
    };
    let answer = tokio::select! {
        answer = timeout_awake(patience, ask(server, &mut channel)) => answer,
        never = second_opinion => never,
    };
    let probed = match answer {
        Ok(answer) => answer.unwrap_or_else(|error| Probed::Down(error.to_string())),
        Err(_) if is_alive => Probed::Busy,
        Err(_) => Probed::Silent,
    };
    if !matches!(probed, Probed::Up(_) | Probed::Busy) {
        *channel = None;
    }
    if matches!(probed, Probed::Down(_)) {
        server.http.has_worked.store(false, Relaxed);
    }
    server.http.prune(channel.is_none());
    probed
}

async fn ask(server: &Dialled, slot: &mut Option<Channel>) -> Result<Probed, CallError> {
    let mut started = Instant::now();
    let reused = match slot {
        Some(channel) => ping(server, channel).await.ok(),
        None => None,
    };
    let reply = match reused {
        Some(reply) => reply,
        None => {
            let channel = slot.insert(server.new_channel(None).await?);
            started = Instant::now();
            ping(server, channel).await?
        }
    };
    let (round_trip, config) = (started.elapsed(), server.config.load_full());
    Ok(match reply.decode() {
        Err(status) if status.code == Code::UNIMPLEMENTED => {
            Probed::Down("it is no KServe v2 server".into())
        }
        Err(status) => Probed::Draining(status.message),
        Ok(ServerLiveResponse { live: false }) => {
            Probed::Draining("it says that it is not live".into())
        }
        // A stopping Triton first turns new HTTP connections away, and waits for ours to end.
        _ if server.http.has_worked.load(Relaxed)
            && ping_http(&config.http, &config.pool.http_tls).await.is_err() =>
        {
            Probed::Draining("its HTTP port takes no new connections".into())
        }
        _ => Probed::Up(round_trip),
    })
}

/// Callers share a check only if it began after they asked.
pub async fn is_down(server: &Dialled, patience: Duration) -> bool {
    let asked = Instant::now();
    let mut last = server.probes.last_check.lock().await;
    if let Some((_, is_down)) = last.filter(|&(began, _)| began >= asked) {
        return is_down;
    }
    let began = Instant::now();
    let answer = async { ping(server, &server.new_channel(None).await?).await };
    last.insert((began, matches!(timeout(patience, answer).await, Ok(Err(_))))).1
}

pub async fn diagnose(
    server: &Dialled,
    answers_probes: bool,
    patience: Duration,
) -> Option<String> {
    let config = server.config.load_full();
    if answers_probes {
        // A link needs no other port.
        if server.meter.link.is_gateway()
            && !matches!(
                timeout(patience, server.line()).await,
                Ok(Ok(Line { is_link: Some(false), .. }))
            )
        {
            return None;
        }
        let answer = timeout(patience, ping_http(&config.http, &config.pool.http_tls)).await;
        let reason = answer
            .map_or(Some("it does not answer".into()), |answer| Some(answer.err()?.to_string()))?;
        return Some(format!("its HTTP port cannot be reached, so it serves only gRPC ({reason})"));
    }
    let status = timeout(patience, ping_http(&config.grpc, &None)).await.ok()?.ok()?;
    let fix = config.grpc.neighbour(1);
    status
        .is_success()
        .then(|| format!("this is Triton's HTTP port; give its gRPC port, usually {fix}"))
}
