//! Talks to a KServe v2 server, over either protocol.

mod grpc;
mod http;

use std::{io, time::Duration};

use anyhow::{Context, anyhow};
use tidegate_protos::{
    Code, Status,
    inference::{ModelMetadataResponse, ServerMetadataResponse},
};
use tokio::net::TcpStream;

use crate::{
    options::{Protocol, RunOptions},
    workload::Request,
};

/// An unreachable or silent server fails the run after this long.
const SETUP_TIMEOUT: Duration = Duration::from_secs(5);
/// gRPC's own limit.
const LARGEST_REPLY: usize = i32::MAX as usize;

pub enum Client {
    Grpc(grpc::Client),
    Http(http::Client),
}

pub struct Model {
    pub server: ServerMetadataResponse,
    pub metadata: ModelMetadataResponse,
    /// `None` if the server offers no configuration.
    pub max_batch: Option<u32>,
}

/// Why a request failed: a short name to count by, and the full text.
pub struct Failure {
    pub cause: String,
    pub message: String,
}

impl Client {
    pub async fn connect(options: &RunOptions) -> anyhow::Result<Client> {
        let address = options.address();
        let authority: ::http::uri::Authority = address
            .parse()
            .with_context(|| format!("`{address}` is no address; write HOST:PORT"))?;
        anyhow::ensure!(authority.port().is_some(), "`{address}` has no port; write HOST:PORT");
        Ok(match options.protocol {
            Protocol::Grpc => Client::Grpc(
                grpc::Client::connect(authority, options)
                    .await
                    .map_err(|failure| anyhow!(failure.message))?,
            ),
            Protocol::Http => Client::Http(http::Client::new(authority, options)),
        })
    }

    pub async fn describe(&self, name: &str, version: &str) -> anyhow::Result<Model> {
        let described = async {
            match self {
                Client::Grpc(client) => client.describe(name, version).await,
                Client::Http(client) => client.describe(name, version).await,
            }
        };
        let status = match tokio::time::timeout(SETUP_TIMEOUT, described)
            .await
            .context("the server does not answer")?
        {
            Ok(model) => return Ok(model),
            Err(status) => status,
        };
        let listed = async {
            match self {
                Client::Grpc(client) => client.ready_models().await,
                Client::Http(client) => client.ready_models().await,
            }
        };
        Err(match tokio::time::timeout(SETUP_TIMEOUT, listed).await {
            Ok(Ok(models)) => anyhow!(
                "{status}; the server has {:?}",
                models.into_iter().collect::<std::collections::BTreeSet<_>>()
            ),
            _ if status.code == Code::UNAVAILABLE => anyhow!(
                "{status}; check -u, and that -i matches the port (gRPC is usually 8001, HTTP 8000)"
            ),
            _ => anyhow!(status),
        })
    }

    /// Returns the reply's `server-timing`, if it has one.
    pub async fn infer(
        &self,
        request: &Request<'_>,
    ) -> Result<Option<::http::HeaderValue>, Failure> {
        match self {
            Client::Grpc(client) => client.infer(request).await,
            Client::Http(client) => client.infer(request).await,
        }
    }
}

impl Failure {
    pub fn new(cause: impl Into<String>, message: impl ToString) -> Failure {
        Failure { cause: cause.into(), message: message.to_string() }
    }

    fn connection(error: impl ToString) -> Failure {
        Failure::new("connection", error)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Status::unavailable(failure.message)
    }
}

async fn connect(authority: &::http::uri::Authority) -> Result<TcpStream, Failure> {
    let connected =
        tokio::time::timeout(SETUP_TIMEOUT, TcpStream::connect(authority.as_str())).await;
    let stream = connected
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .and_then(|stream| stream.set_nodelay(true).map(|()| stream));
    stream.map_err(|error| Failure::connection(format!("cannot connect to {authority}: {error}")))
}
