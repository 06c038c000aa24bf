//! A server that the gateway connects to, on Triton's three ports, or another gateway on one.

mod http_pool;
mod probe;
mod shield;

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture, stream};
use http::{HeaderMap, Request, Response, header::CONTENT_LENGTH};
use http_pool::HttpPool;
use probe::Probes;
use shield::Shield;
use tidegate_protos::{
    Code, Rope,
    grpc::{Call, CallError, Channel, Reply},
    method,
    tls::Alpn,
};
use tokio::sync::Mutex;

use super::{
    Chunks, Link, Messages, Pending, Probed, Replies, Rpc, Streamed, Upstream, http_get,
    link::{Linked, Meter, Metered, open_stream},
};
use crate::base::{
    config::{BackendConfig, Config},
    link::{HELLO, Hello, Papers, TUNNEL},
    live::Live,
    net::{connect, worker_index},
};

/// A link has at least this many connections, since TCP's buffers limit one on a long path.
const LINK_CONNECTIONS: usize = 4;

pub struct Dialled {
    /// Open connections stay as they are when it changes.
    config: Live<BackendConfig>,
    settings: Live<Config>,
    /// By worker, so that no connection's lock is shared. The last is for the other threads.
    lines: Box<[Lines]>,
    http: HttpPool,
    meter: Meter,
    probes: Probes,
    shield: Shield,
}

/// One thread's gRPC connections. Only a link uses more than the first.
struct Lines {
    all: Box<[Mutex<Option<Line>>]>,
    calls: AtomicUsize,
}

#[derive(Clone)]
struct Line {
    channel: Channel,
    /// `None` until the other end has been greeted.
    is_link: Option<bool>,
}

impl Dialled {
    pub fn new(config: Live<BackendConfig>, settings: Live<Config>, workers: usize) -> Dialled {
        let lines = (0..=workers).map(|thread| {
            let count = if thread < workers { LINK_CONNECTIONS.div_ceil(workers) } else { 1 };
            Lines { all: (0..count).map(|_| Mutex::default()).collect(), calls: 0.into() }
        });
        Dialled {
            meter: Meter { config: config.clone(), link: Link::new(settings.load().id).into() },
            config,
            settings,
            lines: lines.collect(),
            http: HttpPool::new(workers + 1),
            probes: Probes::default(),
            shield: Shield::default(),
        }
    }

    /// One of this thread's gRPC connections.
    async fn line(&self) -> Result<Line, CallError> {
        let (lines, is_gateway) = (
            &self.lines[worker_index().unwrap_or(self.lines.len() - 1)],
            self.meter.link.is_gateway(),
        );
        let index =
            if is_gateway { lines.calls.fetch_add(1, Relaxed) % lines.all.len() } else { 0 };
        let mut slot = lines.all[index].lock().await;
        let line = match slot.as_mut().filter(|line| !line.channel.is_closed()) {
            Some(line) => line,
            None => {
                let channel = Box::pin(self.new_channel(Some(&self.meter))).await?;
                slot.insert(Line { channel, is_link: None })
            }
        };
        if is_gateway && line.is_link.is_none() {
            line.is_link = Box::pin(self.greet(&line.channel)).await?;
        }
        Ok(line.clone())
    }

    /// `None` if it was refused. The call that follows will be too, and say why.
    async fn greet(&self, channel: &Channel) -> Result<Option<bool>, CallError> {
        let hello = Rpc::control(HELLO, &Hello { pass: self.meter.link.pass });
        let greeting =
            channel.unary(HELLO, self.with_pool_headers(hello.headers), hello.framed, 1024);
        let code =
            greeting.await.map_err(|error| CallError::Unsent(error.to_string()))?.status.code;
        Ok([Code::OK, Code::UNIMPLEMENTED].contains(&code).then_some(code == Code::OK))
    }

    /// The pool's own replace a caller's of the same name.
    fn with_pool_headers(&self, mut headers: HeaderMap) -> HeaderMap {
        for (name, value) in &self.config.load().pool.headers {
            headers.insert(name, value.clone());
        }
        headers
    }

    fn address(&self, headers: &mut HeaderMap, is_link: bool) {
        *headers = self.with_pool_headers(std::mem::take(headers));
        let link = &self.meter.link;
        if link.is_gateway() {
            Papers::stamp(headers, link.own, is_link.then_some(link.pass));
        }
    }

    async fn new_channel(&self, meter: Option<&Meter>) -> Result<Channel, CallError> {
        let config = self.config.load_full();
        let stream = connect(&config.grpc, config.pool.grpc_tls.clone(), Alpn::Http2).await?;
        Channel::open(Metered::new(stream, meter), config.grpc.authority()).await
    }
}

impl Upstream for Dialled {
    fn unary(&self, mut rpc: Rpc) -> Pending<'_, Reply> {
        Box::pin(async move {
            let Line { channel, is_link } = self.line().await?;
            self.address(&mut rpc.headers, is_link == Some(true));
            if is_link == Some(true) {
                return Box::pin(Linked { channel, meter: &self.meter }.unary(rpc)).await;
            }
            let Rpc { path, headers, framed, reply_limit, cargo } = rpc;
            self.meter.await_turn(cargo.as_ref(), framed.len()).await;
            let call = async move { channel.unary(path, headers, framed, reply_limit).await };
            let reply = match path {
                method!("ModelInfer") | method!("ModelStreamInfer") => {
                    self.shield.around(call).await
                }
                _ => call.await,
            };
            reply.inspect(|reply| self.meter.count_reply(cargo.as_ref(), reply.framed.len()))
        })
    }

    fn stream(&self, mut rpc: Rpc, more: Option<Messages>) -> Pending<'_, Replies> {
        Box::pin(async move {
            let Line { channel, is_link } = self.line().await?;
            self.address(&mut rpc.headers, is_link == Some(true));
            if is_link == Some(true) {
                return Linked { channel, meter: &self.meter }.stream(rpc, more).await;
            }
            self.meter.await_turn(rpc.cargo.as_ref(), rpc.framed.len()).await;
            let more = more.map(|more| self.meter.pace(None, more));
            let (shield, limit) = (self.shield.clone(), rpc.reply_limit);
            let opening = async move {
                Ok(shield.around_replies(replies(open_stream(channel, rpc, more).await?, limit)))
            };
            self.shield.around(opening).await
        })
    }

    fn http(&self, mut request: Request<Rope>) -> Pending<'_, Response<Chunks>> {
        Box::pin(async move {
            if self.meter.link.is_gateway()
                && let Line { channel, is_link: None | Some(true) } = Box::pin(self.line()).await?
            {
                self.address(request.headers_mut(), true);
                let limit = self.settings.load().limits.message_size.max(Reply::CONTROL_LIMIT);
                return Box::pin(
                    Linked { channel, meter: &self.meter }.http(TUNNEL, request, limit),
                )
                .await;
            }
            self.address(request.headers_mut(), false);
            let (config, cargo) = (self.config.load_full(), request.extensions_mut().remove());
            self.meter.await_turn(cargo.as_ref(), request.body().len()).await;
            let (address, tls) = (&config.http, &config.pool.http_tls);
            let response = self.http.send(address, tls, Some(&self.meter), request).await?;
            let length = cargo
                .as_ref()
                .and_then(|_| response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok());
            self.meter.count_reply(cargo.as_ref(), length.unwrap_or(0));
            Ok(response)
        })
    }

    fn metrics(&self) -> Pending<'_, Response<Chunks>> {
        Box::pin(async move {
            let config = self.config.load_full();
            HttpPool::new(1)
                .send(
                    &config.metrics,
                    &config.pool.http_tls,
                    Some(&self.meter),
                    http_get("/metrics")?,
                )
                .await
        })
    }

    fn probe(&self, timeout: Duration) -> BoxFuture<'_, Probed> {
        Box::pin(probe::probe(self, timeout))
    }

    fn is_down(&self, timeout: Duration) -> BoxFuture<'_, bool> {
        Box::pin(probe::is_down(self, timeout))
    }

    fn diagnose(&self, answers_probes: bool, timeout: Duration) -> BoxFuture<'_, Option<String>> {
        Box::pin(probe::diagnose(self, answers_probes, timeout))
    }

    fn link(&self) -> Option<&Link> {
        Some(&self.meter.link)
    }
}

fn replies(call: Call, limit: usize) -> Replies {
    let next = move |call: Option<Call>| async move {
        let Some(mut call) = call else { return Ok(None) };
        Ok(Some(match call.message(limit).await? {
            Some(message) => (Streamed::Message(message), Some(call)),
            None => (Streamed::End(call.finish().await?), None),
        }))
    };
    stream::try_unfold(Some(call), next).boxed()
}
