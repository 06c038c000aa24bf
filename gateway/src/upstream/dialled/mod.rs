//! A server that the gateway connects to, on Triton's three ports.

mod http_pool;
mod probe;
mod shield;

use std::time::Duration;

use futures_util::{StreamExt, future::BoxFuture, stream};
use http::{HeaderMap, Request, Response};
use http_pool::HttpPool;
use probe::Probes;
use shield::Shield;
use tidegate_protos::{
    Rope,
    grpc::{Call, CallError, Channel, Reply},
    method,
    tls::Alpn,
};
use tokio::sync::Mutex;

use super::{Chunks, Messages, Pending, Probed, Replies, Rpc, Streamed, Upstream, http_get};
use crate::base::{
    config::BackendConfig,
    live::Live,
    net::{connect, worker_index},
};

pub struct Dialled {
    /// Open connections stay as they are when it changes.
    config: Live<BackendConfig>,
    /// One per worker, so that no connection's lock is shared. The last is for the other threads.
    channels: Box<[Mutex<Option<Channel>>]>,
    http: HttpPool,
    probes: Probes,
    shield: Shield,
}

impl Dialled {
    pub fn new(config: Live<BackendConfig>, workers: usize) -> Dialled {
        let channels = (0..=workers).map(|_| Mutex::default()).collect();
        Dialled {
            config,
            channels,
            http: HttpPool::new(workers + 1),
            probes: Probes::default(),
            shield: Shield::default(),
        }
    }

    /// This thread's gRPC connection.
    async fn channel(&self) -> Result<Channel, CallError> {
        let mut slot =
            self.channels[worker_index().unwrap_or(self.channels.len() - 1)].lock().await;
        match slot.as_ref().filter(|channel| !channel.is_closed()) {
            Some(channel) => Ok(channel.clone()),
            None => Ok(slot.insert(Box::pin(self.new_channel()).await?).clone()),
        }
    }

    /// The pool's own replace a caller's of the same name.
    fn with_pool_headers(&self, mut headers: HeaderMap) -> HeaderMap {
        for (name, value) in &self.config.load().pool.headers {
            headers.insert(name, value.clone());
        }
        headers
    }

    async fn new_channel(&self) -> Result<Channel, CallError> {
        let config = self.config.load_full();
        let stream = connect(&config.grpc, config.pool.grpc_tls.clone(), Alpn::Http2).await?;
        Channel::open(stream, config.grpc.authority()).await
    }
}

impl Upstream for Dialled {
    fn unary(&self, Rpc { path, headers, framed, reply_limit }: Rpc) -> Pending<'_, Reply> {
        Box::pin(async move {
            let (channel, headers) = (self.channel().await?, self.with_pool_headers(headers));
            let call = async move { channel.unary(path, headers, framed, reply_limit).await };
            match path {
                method!("ModelInfer") | method!("ModelStreamInfer") => {
                    self.shield.around(call).await
                }
                _ => call.await,
            }
        })
    }

    fn stream(
        &self,
        Rpc { path, headers, framed, reply_limit }: Rpc,
        more: Option<Messages>,
    ) -> Pending<'_, Replies> {
        Box::pin(async move {
            let (channel, headers) = (self.channel().await?, self.with_pool_headers(headers));
            let shield = self.shield.clone();
            let opening = async move {
                let (mut body, call) = channel.start(path, headers).await?;
                // If a send fails the stream is dead, and the response says why.
                let _ = body.send_data(framed, more.is_none());
                if let Some(mut more) = more {
                    tokio::spawn(async move {
                        while more
                            .next()
                            .await
                            .is_some_and(|next| body.send_data(next, false).is_ok())
                        {
                        }
                        let _ = body.send_data(Rope::default(), true);
                    });
                }
                Ok(shield.around_replies(replies(call.await?, reply_limit)))
            };
            self.shield.around(opening).await
        })
    }

    fn http(&self, mut request: Request<Rope>) -> Pending<'_, Response<Chunks>> {
        Box::pin(async move {
            let config = self.config.load_full();
            *request.headers_mut() = self.with_pool_headers(std::mem::take(request.headers_mut()));
            self.http.send(&config.http, &config.pool.http_tls, request).await
        })
    }

    fn metrics(&self) -> Pending<'_, Response<Chunks>> {
        Box::pin(async move {
            let config = self.config.load_full();
            HttpPool::new(1)
                .send(&config.metrics, &config.pool.http_tls, http_get("/metrics")?)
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
