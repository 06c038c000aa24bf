use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, header, response::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate_protos::{
    Rope,
    grpc::CallError,
    tls::{Alpn, Connector},
};

use crate::base::{
    config::HostPort,
    net::{connect, worker_index},
};

/// Below the five seconds after which many servers close an idle connection, which would race
/// with a request on it.
const IDLE_LIMIT: Duration = Duration::from_secs(3);

type Sender = http1::SendRequest<Full<Rope>>;
/// Connections with the time at which they fell idle, oldest first.
type Idle = Arc<Mutex<Vec<(Sender, Instant)>>>;

/// HTTP/1.1 connections to one port. There are at most as many as there were requests in flight.
pub struct HttpPool {
    address: HostPort,
    pub tls: ArcSwapOption<Connector>,
    host: HeaderValue,
    idle: Box<[Idle]>,
    /// A request has reached the port since the server last started.
    pub worked: AtomicBool,
}

/// A response whose body is still arriving. Dropping it early closes the connection.
pub struct HttpCall {
    pub head: Parts,
    body: Incoming,
    connection: Option<(Sender, Idle)>,
}

impl HttpPool {
    pub fn new(address: HostPort, tls: Option<Arc<Connector>>, threads: usize) -> HttpPool {
        let host = HeaderValue::try_from(address.to_string()).expect("addresses are ASCII");
        HttpPool {
            address,
            tls: tls.into(),
            host,
            idle: (0..threads).map(|_| Idle::default()).collect(),
            worked: false.into(),
        }
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Rope,
    ) -> Result<HttpCall, CallError> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = method;
        *request.uri_mut() =
            path.parse().map_err(|error| CallError::Unsent(format!("bad path: {error}")))?;
        *request.headers_mut() = headers;
        request.headers_mut().insert(header::HOST, self.host.clone());

        let idle = &self.idle[worker_index().unwrap_or(usize::MAX).min(self.idle.len() - 1)];
        loop {
            let reused = idle.lock().pop();
            let is_new = reused.is_none();
            let mut sender = match reused {
                Some((sender, _)) => sender,
                None => Box::pin(self.open()).await?,
            };
            if sender.ready().await.is_err() && !is_new {
                continue;
            }
            let mut failure = match sender.try_send_request(request).await {
                Ok(response) => {
                    self.worked.store(true, Relaxed);
                    let (head, body) = response.into_parts();
                    return Ok(HttpCall { head, body, connection: Some((sender, idle.clone())) });
                }
                Err(failure) => failure,
            };
            match failure.take_message() {
                Some(unsent) if !is_new => request = unsent,
                Some(_) => return Err(CallError::Unsent(failure.error().to_string())),
                None => return Err(CallError::Broken(failure.error().to_string())),
            }
        }
    }

    pub async fn get(&self, path: &str, limit: usize) -> Result<Response<Rope>, CallError> {
        self.send(Method::GET, path, HeaderMap::new(), Rope::default()).await?.collect(limit).await
    }

    async fn open(&self) -> Result<Sender, CallError> {
        let io = TokioIo::new(connect(&self.address, self.tls.load_full(), Alpn::Http1).await?);
        let handshake = http1::Builder::new().title_case_headers(true).handshake(io);
        let (sender, connection) =
            handshake.await.map_err(|error| CallError::Unsent(error.to_string()))?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Whether a new connection is served. One that is merely accepted may be closed at once.
    pub async fn serves_new_connections(&self) -> bool {
        HttpPool::new(self.address.clone(), self.tls.load_full(), 1)
            .get("/v2/health/live", 4096)
            .await
            .is_ok()
    }

    /// Closes connections that have been idle for long, or `all` idle ones.
    pub fn prune(&self, all: bool) {
        for idle in &self.idle {
            idle.lock().retain(|(_, since)| !all && since.elapsed() < IDLE_LIMIT);
        }
    }
}

impl HttpCall {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, CallError> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(chunk) =
                frame.map_err(|error| CallError::Broken(error.to_string()))?.into_data()
            {
                return Ok(Some(chunk));
            }
        }
        if let Some((sender, idle)) = self.connection.take() {
            idle.lock().push((sender, Instant::now()));
        }
        Ok(None)
    }

    pub async fn collect(mut self, limit: usize) -> Result<Response<Rope>, CallError> {
        let mut body = Rope::default();
        while let Some(chunk) = self.chunk().await? {
            body.push(chunk);
            if body.len() > limit {
                return Err(CallError::TooLarge(limit));
            }
        }
        Ok(Response::from_parts(self.head, body))
    }
}
