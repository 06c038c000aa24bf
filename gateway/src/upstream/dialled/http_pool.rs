//! HTTP/1.1 connections that are kept per thread, and say whether a failed request may have run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate_protos::{
    Rope,
    grpc::CallError,
    tls::{Alpn, Connector},
};
use tokio::time::Instant;

use super::{Meter, Metered};
use crate::{
    base::{
        config::HostPort,
        net::{connect, worker_index},
    },
    upstream::Chunks,
};

/// Below the five seconds after which many servers close an idle connection, which would race
/// with a request on it.
const IDLE_LIMIT: Duration = Duration::from_secs(3);

type Sender = http1::SendRequest<Full<Rope>>;
/// Connections with the time at which they fell idle, oldest first.
type Idle = Arc<Mutex<Vec<(Sender, Instant)>>>;

/// To one port. There are at most as many as there were requests in flight.
pub struct HttpPool {
    idle: Box<[Idle]>,
    /// A request has reached the port since the server last started.
    pub has_worked: AtomicBool,
}

impl HttpPool {
    pub fn new(threads: usize) -> HttpPool {
        HttpPool { idle: (0..threads).map(|_| Idle::default()).collect(), has_worked: false.into() }
    }

    pub async fn send(
        &self,
        address: &HostPort,
        tls: &Option<Arc<Connector>>,
        meter: Option<&Meter>,
        request: Request<Rope>,
    ) -> Result<Response<Chunks>, CallError> {
        let mut request = request.map(Full::new);
        let host = HeaderValue::try_from(address.to_string()).expect("addresses are ASCII");
        request.headers_mut().insert(header::HOST, host);

        let idle = &self.idle[worker_index().unwrap_or(usize::MAX).min(self.idle.len() - 1)];
        loop {
            let reused = idle.lock().pop();
            let is_new = reused.is_none();
            let mut sender = match reused {
                Some((sender, _)) => sender,
                None => Box::pin(open(address, tls.clone(), meter)).await?,
            };
            if sender.ready().await.is_err() && !is_new {
                continue;
            }
            let mut failure = match sender.try_send_request(request).await {
                Ok(response) => {
                    self.has_worked.store(true, Relaxed);
                    return Ok(response.map(|body| chunks(body, sender, idle.clone())));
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

    /// Closes connections that have been idle for long, or `all` idle ones.
    pub fn prune(&self, all: bool) {
        for idle in &self.idle {
            idle.lock().retain(|(_, since)| !all && since.elapsed() < IDLE_LIMIT);
        }
    }
}

async fn open(
    address: &HostPort,
    tls: Option<Arc<Connector>>,
    meter: Option<&Meter>,
) -> Result<Sender, CallError> {
    let io = TokioIo::new(Metered::new(connect(address, tls, Alpn::Http1).await?, meter));
    let handshake = http1::Builder::new().title_case_headers(true).handshake(io);
    let (sender, connection) =
        handshake.await.map_err(|error| CallError::Unsent(error.to_string()))?;
    tokio::spawn(connection);
    Ok(sender)
}

/// The connection is used again only if the body is read to its end.
fn chunks(body: Incoming, sender: Sender, idle: Idle) -> Chunks {
    let (mut body, mut sender) = (body.into_data_stream(), Some(sender));
    let chunks = stream::poll_fn(move |cx| {
        let next = ready!(body.poll_next_unpin(cx));
        if next.is_none() {
            idle.lock().extend(sender.take().map(|sender| (sender, Instant::now())));
        }
        Poll::Ready(next.map(|chunk| chunk.map_err(|error| CallError::Broken(error.to_string()))))
    });
    chunks.boxed()
}
