//! Every call but inference.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::Bytes;
use http::Method;
use prost::{Message, Name};
use tidegate_protos::{Code, Status, inference::*, json, method, rest::ModelAction};

use super::{Client, Failure, SETUP_TIMEOUT};
use crate::{
    model::Model,
    plan::{Job, JobClient},
};

/// Of an ensemble, at any depth.
const MAX_COMPONENTS: usize = 64;

/// The same over gRPC, whatever the call.
fn named(name: &str, version: &str) -> ModelMetadataRequest {
    ModelMetadataRequest { name: name.into(), version: version.into() }
}

fn decode<M: Name + Default>(body: &[u8]) -> Result<M, Status> {
    json::decode(body).map_err(|error| {
        Status::new(Code::INTERNAL, format!("the server's reply is not KServe JSON: {error}"))
    })
}

async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let silent = |_| Err(Status::unavailable("the server does not answer"));
    tokio::time::timeout(SETUP_TIMEOUT, call).await.unwrap_or_else(silent)
}

/// A server need not have Triton's extensions.
fn if_offered<T>(result: Result<T, Status>) -> Result<Option<T>, Status> {
    match result {
        Err(status) if [Code::NOT_FOUND, Code::UNIMPLEMENTED].contains(&status.code) => Ok(None),
        result => result.map(Some),
    }
}

impl Client {
    async fn ask<R: Name + Default>(
        &self,
        rpc: &'static str,
        request: &impl Message,
        route: &str,
    ) -> Result<R, Status> {
        match self {
            Client::Grpc(client) => client.ask(rpc, request).await,
            Client::Http(client) => decode(&client.fetch(Method::GET, route, "").await?),
        }
    }

    async fn confirm(
        &self,
        rpc: &'static str,
        request: &impl Message,
        route: &str,
    ) -> Result<(), Status> {
        match self {
            Client::Grpc(client) => match client.ask(rpc, request).await? {
                ServerLiveResponse { live: true } => Ok(()),
                _ => Err(Status::unavailable("the server answered false")),
            },
            Client::Http(client) => client.fetch(Method::GET, route, "").await.map(drop),
        }
    }

    async fn metadata(&self, name: &str, version: &str) -> Result<ModelMetadataResponse, Status> {
        let route = ModelAction::Metadata.path(name, version);
        self.ask(method!("ModelMetadata"), &named(name, version), &route).await
    }

    async fn config(&self, name: &str, version: &str) -> Result<Option<ModelConfig>, Status> {
        let config = match self {
            Client::Grpc(client) => {
                let reply = client.ask(method!("ModelConfig"), &named(name, version)).await;
                reply.map(|reply: ModelConfigResponse| reply.config.unwrap_or_default())
            }
            Client::Http(client) => {
                let reply =
                    client.fetch(Method::GET, &ModelAction::Config.path(name, version), "").await;
                reply.and_then(|body| decode(&body))
            }
        };
        if_offered(config)
    }

    async fn ready_models(&self) -> Result<BTreeSet<String>, Status> {
        let index: RepositoryIndexResponse = match self {
            Client::Grpc(client) => {
                let request = RepositoryIndexRequest { ready: true, ..Default::default() };
                client.ask(method!("RepositoryIndex"), &request).await?
            }
            Client::Http(client) => {
                let entries =
                    client.fetch(Method::POST, "/v2/repository/index", r#"{"ready":true}"#).await?;
                decode(&[b"{\"models\":", &entries[..], b"}"].concat())?
            }
        };
        Ok(index.models.into_iter().map(|model| model.name).collect())
    }

    pub async fn statistics(
        &self,
        name: &str,
        version: &str,
    ) -> Result<Vec<ModelStatistics>, Status> {
        let (request, route) = (named(name, version), ModelAction::Statistics.path(name, version));
        let reply: ModelStatisticsResponse =
            in_time(self.ask(method!("ModelStatistics"), &request, &route)).await?;
        Ok(reply.model_stats)
    }

    /// The page at this HTTP client's own address.
    pub async fn page(&self) -> Result<Bytes, Status> {
        match self {
            Client::Grpc(_) => Err(Status::new(Code::UNIMPLEMENTED, "a page needs HTTP")),
            Client::Http(client) => in_time(client.fetch(Method::GET, "", "")).await,
        }
    }

    /// The quickest of a few liveness checks, which also crosses any relay on the way.
    pub async fn round_trip(&self) -> Option<Duration> {
        let mut times = Vec::new();
        for _ in 0..5 {
            let began = Instant::now();
            in_time(self.confirm(method!("ServerLive"), &(), "/v2/health/live")).await.ok()?;
            times.push(began.elapsed());
        }
        times.into_iter().min()
    }

    pub async fn describe(
        &self,
        name: &str,
        version: &str,
    ) -> anyhow::Result<(ServerMetadataResponse, Model)> {
        let server = in_time(self.ask(method!("ServerMetadata"), &(), "/v2")).await;
        let server = server.map_err(|status| match status.code {
            Code::UNAVAILABLE => anyhow!(
                "{status}; check the address, TLS (the server may want a client certificate), and that the protocol matches the port (gRPC is usually 8001, HTTP 8000)"
            ),
            _ => anyhow!(status),
        })?;
        let metadata = match in_time(self.metadata(name, version)).await {
            Ok(metadata) => metadata,
            Err(status) => {
                return Err(match in_time(self.ready_models()).await {
                    Ok(models) => anyhow!("{status}; the server has {models:?}"),
                    Err(_) => anyhow!(status),
                });
            }
        };
        let config = in_time(self.config(name, version)).await?;
        let mut model = Model::new(name, &metadata, config.as_ref());
        let mut unread = config.map(|config| model.absorb(&config)).unwrap_or_default();
        for _ in 0..MAX_COMPONENTS {
            let Some(component) = unread.pop() else { break };
            // A tenant may be confined to the ensemble itself.
            if let Ok(Some(config)) = in_time(self.config(&component.0, &component.1)).await {
                match model.absorb(&config) {
                    inner if inner.is_empty() => {
                        *model.components.entry(component).or_default() += 1
                    }
                    inner => unread.extend(inner),
                }
            }
        }
        Ok((server, model))
    }

    /// What the real client asks before its first event. Any failure would end the real job. It
    /// sets no deadline, and a gateway may hold a new job here for long.
    pub async fn start_job(&self, job: &Job, name: &str, version: &str) -> Result<(), Failure> {
        let failed = |call: &'static str| {
            move |status: Status| Failure::new(format!("start-up {call}"), status)
        };
        if job.client == JobClient::Cmssw {
            if_offered(self.ready_models().await).map_err(failed("RepositoryIndex"))?;
        }
        for _ in 0..job.threads {
            match job.client {
                JobClient::None => break,
                JobClient::Cmssw | JobClient::Larsoft => {
                    self.config(name, version).await.map_err(failed("ModelConfig"))?;
                    self.metadata(name, version).await.map_err(failed("ModelMetadata"))?;
                }
                JobClient::Atlas => {
                    let live = self.confirm(method!("ServerLive"), &(), "/v2/health/live");
                    live.await.map_err(failed("ServerLive"))?;
                    let ready = self.confirm(method!("ServerReady"), &(), "/v2/health/ready");
                    ready.await.map_err(failed("ServerReady"))?;
                    let (request, route) =
                        (named(name, version), ModelAction::Ready.path(name, version));
                    let ready = self.confirm(method!("ModelReady"), &request, &route);
                    ready.await.map_err(failed("ModelReady"))?;
                }
            }
        }
        Ok(())
    }
}
