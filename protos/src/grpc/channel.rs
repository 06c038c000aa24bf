use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use h2::{RecvStream, SendStream, client::SendRequest};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header, uri};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::{CONTENT_TYPE, Prefix, cork::Corked, frame, take_message};
use crate::{Code, Rope, Status, compression::inflate};

/// 4 MiB carries 80 MB/s of one reply over a 50 ms path.
const STREAM_WINDOW: u32 = 4 << 20;
/// Unlimited in effect, so that a call which is not being read never stalls its neighbours.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME: u32 = 1 << 20;
const MAX_HEADERS: u32 = 1 << 20;

/// One client connection. Clones share it. It never pings: Triton drops clients that do.
#[derive(Clone)]
pub struct Channel {
    sender: SendRequest<Rope>,
    authority: uri::Authority,
    life: Arc<Life>,
}

#[derive(Default)]
struct Life {
    /// It takes no new calls.
    is_closed: AtomicBool,
    ended: CancellationToken,
}

impl Life {
    fn end(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.ended.cancel();
    }
}

/// A call that got no status from the server.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The server is known not to have started on the request.
    #[error("{0}")]
    Unsent(String),
    /// The request may have run.
    #[error("{0}")]
    Broken(String),
    #[error("the reply is larger than the limit of {0} bytes")]
    TooLarge(usize),
}

impl From<h2::Error> for CallError {
    fn from(error: h2::Error) -> Self {
        match error.reason() {
            Some(h2::Reason::REFUSED_STREAM) => CallError::Unsent(error.to_string()),
            // A graceful GOAWAY fails only the streams that the server did not accept.
            Some(h2::Reason::NO_ERROR) if error.is_go_away() && error.is_remote() => {
                CallError::Unsent(error.to_string())
            }
            _ => CallError::Broken(error.to_string()),
        }
    }
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        match error {
            CallError::TooLarge(_) => Status::new(Code::RESOURCE_EXHAUSTED, error.to_string()),
            _ => Status::unavailable(error.to_string()),
        }
    }
}

impl Channel {
    /// Starts HTTP/2 on `io`, and a task that drives it until the last clone and call are gone.
    pub async fn open<T>(io: T, authority: uri::Authority) -> Result<Channel, CallError>
    where
        T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (io, cork) = Corked::pair(io);
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(MAX_HEADERS)
            .enable_push(false)
            // Cancelling many calls at once must not look like an attack by the server.
            .max_local_error_reset_streams(None)
            .handshake(io)
            .await
            .map_err(|error| CallError::Unsent(error.to_string()))?;
        let life = Arc::<Life>::default();
        let own = life.clone();
        tokio::spawn(async move {
            // However it ends, its open calls fail.
            tokio::select! {
                biased;
                () = cork.drive(connection) => {}
                () = own.ended.cancelled() => {}
            }
            own.end();
        });
        Ok(Channel { sender, authority, life })
    }

    /// Whether new calls need a new connection.
    pub fn is_closed(&self) -> bool {
        self.life.is_closed.load(Ordering::Relaxed)
    }

    /// Ends the connection, with its calls.
    pub fn cut(&self) {
        self.life.end();
    }

    pub async fn ended(&self) {
        self.life.ended.cancelled().await;
    }

    /// Opens a call. Returns where its framed messages go, and the wait for the reply's headers.
    pub async fn start(
        &self,
        path: &'static str,
        mut headers: HeaderMap,
    ) -> Result<(SendStream<Rope>, impl Future<Output = Result<Call, CallError>> + use<>), CallError>
    {
        headers.insert(header::CONTENT_TYPE, CONTENT_TYPE);
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        let mut parts = uri::Parts::default();
        parts.scheme = Some(uri::Scheme::HTTP);
        parts.authority = Some(self.authority.clone());
        parts.path_and_query = Some(uri::PathAndQuery::from_static(path));
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() =
            Uri::from_parts(parts).expect("scheme, authority and path are all set");
        *request.headers_mut() = headers;

        let opened = self
            .sender
            .clone()
            .ready()
            .await
            .and_then(|mut sender| sender.send_request(request, false));
        let (response, body) = opened.map_err(|error| {
            self.life.is_closed.store(true, Ordering::Relaxed);
            CallError::Unsent(error.to_string())
        })?;
        Ok((body, async {
            let (head, body) = response.await?.into_parts();
            if !head.status.is_success() {
                return Err(CallError::Unsent(format!(
                    "HTTP status {} in place of a gRPC reply",
                    head.status
                )));
            }
            Ok(Call::new(head.headers, body))
        }))
    }

    /// Sends one framed message, half-closes, and waits for the reply's headers.
    /// Dropping the future or the call cancels it.
    pub async fn call(
        &self,
        path: &'static str,
        headers: HeaderMap,
        framed: Rope,
    ) -> Result<Call, CallError> {
        let (mut body, call) = self.start(path, headers).await?;
        // If this fails the stream is dead, and the response says why.
        let _ = body.send_data(framed, true);
        call.await
    }

    /// A unary call with a reply of at most `limit` bytes, which is left encoded.
    pub async fn unary(
        &self,
        path: &'static str,
        headers: HeaderMap,
        framed: Rope,
        limit: usize,
    ) -> Result<Reply, CallError> {
        let mut call = self.call(path, headers, framed).await?;
        while call.receive(limit).await? {}
        call.finish().await
    }

    /// A unary call with typed messages.
    pub async fn ask<R: Message + Default>(
        &self,
        path: &'static str,
        request: &impl Message,
    ) -> Result<R, Status> {
        let framed = frame(request.encode_to_vec().into(), false);
        self.unary(path, HeaderMap::new(), framed, Reply::CONTROL_LIMIT).await?.decode()
    }
}

/// A call whose messages are arriving.
pub struct Call {
    pub headers: HeaderMap,
    body: RecvStream,
    received: Rope,
}

impl Call {
    pub fn new(headers: HeaderMap, body: RecvStream) -> Call {
        Call { headers, body, received: Rope::default() }
    }

    async fn receive(&mut self, limit: usize) -> Result<bool, CallError> {
        let Some(chunk) = self.body.data().await.transpose()? else { return Ok(false) };
        self.body.flow_control().release_capacity(chunk.len())?;
        self.received.push(chunk);
        match self.received.len() > limit.saturating_add(Prefix::LEN) {
            true => Err(CallError::TooLarge(limit)),
            false => Ok(true),
        }
    }

    /// The next message of a streamed reply, without its prefix.
    pub async fn message(&mut self, limit: usize) -> Result<Option<Rope>, CallError> {
        Ok(self.prefixed_message(limit).await?.map(|(_, message)| message))
    }

    pub async fn prefixed_message(
        &mut self,
        limit: usize,
    ) -> Result<Option<(Prefix, Rope)>, CallError> {
        loop {
            if let Some(message) = take_message(&mut self.received) {
                return Ok(Some(message));
            }
            // One frame may hold the end of this message and the start of the next.
            if !self.receive(limit.saturating_add(MAX_FRAME as usize)).await? {
                return Ok(None);
            }
        }
    }

    /// Reads the status, once the messages have ended.
    pub async fn finish(mut self) -> Result<Reply, CallError> {
        // A call that fails before any message has its status in the headers.
        let trailers = match self.body.trailers().await? {
            Some(trailers) => trailers,
            None => std::mem::take(&mut self.headers),
        };
        let status = Status::from_trailers(&trailers)
            .ok_or_else(|| CallError::Broken("the reply ended without a gRPC status".into()))?;
        Ok(Reply { headers: self.headers, framed: self.received, trailers, status })
    }
}

/// A whole reply, as the server sent it.
#[derive(Debug)]
pub struct Reply {
    pub headers: HeaderMap,
    pub framed: Rope,
    pub trailers: HeaderMap,
    pub status: Status,
}

impl Reply {
    /// Ample for the configuration or statistics of thousands of models.
    pub const CONTROL_LIMIT: usize = 64 << 20;

    pub fn new(message: &impl Message) -> Reply {
        Reply { framed: frame(message.encode_to_vec().into(), false), ..Status::OK.into() }
    }

    /// The one message of a successful reply, inflated if need be.
    pub fn into_message(mut self, limit: usize) -> Result<Rope, Status> {
        if !self.status.is_ok() {
            return Err(self.status);
        }
        let (prefix, message) =
            take_message(&mut self.framed).ok_or_else(|| unreadable("it has no message"))?;
        if prefix.compressed { inflate(&message, limit).map_err(unreadable) } else { Ok(message) }
    }

    pub fn decode<M: Message + Default>(self) -> Result<M, Status> {
        M::decode(self.into_message(Self::CONTROL_LIMIT)?).map_err(unreadable)
    }
}

impl From<Status> for Reply {
    fn from(status: Status) -> Self {
        Reply {
            headers: HeaderMap::new(),
            framed: Rope::default(),
            trailers: status.to_trailers(),
            status,
        }
    }
}

fn unreadable(reason: impl std::fmt::Display) -> Status {
    Status::new(Code::INTERNAL, format!("the server's reply is unreadable: {reason}"))
}
