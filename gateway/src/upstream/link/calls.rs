//! Calls to a gateway that has answered a link's greeting, or to a node. Their messages are
//! compressed, HTTP goes through the same connection, and a call that is dropped is cancelled.

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use tidegate_protos::{
    Rope, Status,
    compression::InflateError,
    grpc::{self, Call, CallError, Channel, Prefix, Reply, frame},
};

use super::Meter;
use crate::{
    base::link::{self, Direction, kind_of, tunnel, unpack},
    upstream::{Cargo, Chunks, Messages, Replies, Rpc, Streamed},
};

pub struct Linked<'a> {
    pub channel: Channel,
    pub meter: &'a Meter,
}

/// A call whose reply is arriving.
struct Incoming {
    call: Call,
    meter: Meter,
    limit: usize,
    cargo: Option<Cargo>,
    wire_bytes: usize,
}

impl Linked<'_> {
    async fn open(self, mut rpc: Rpc, more: Option<Messages>) -> Result<Incoming, CallError> {
        let meter = self.meter.clone();
        let kind = rpc.cargo.as_ref().map_or(kind_of(rpc.path), |it| it.kind);
        let kind = meter.config.load().pool.compresses.then_some(kind);
        match kind {
            Some(_) => rpc.headers.insert(grpc::ENCODING, link::ENCODING),
            None => rpc.headers.remove(grpc::ENCODING),
        };
        rpc.headers.remove(grpc::ACCEPT_ENCODING);
        rpc.framed = meter.prepare(kind, rpc.cargo.as_ref(), rpc.framed).await;
        let (limit, cargo) = (rpc.reply_limit, rpc.cargo.take());
        let more = more.map(|more| meter.pace(kind, more));
        let call = open_stream(self.channel, rpc, more).await?;
        Ok(Incoming { call, meter, limit, cargo, wire_bytes: 0 })
    }

    pub async fn unary(self, rpc: Rpc) -> Result<Reply, CallError> {
        let (mut incoming, mut framed) = (self.open(rpc, None).await?, Rope::default());
        while let Some(message) = incoming.message().await? {
            framed.append(frame(message, false));
            if framed.len() > incoming.limit.saturating_add(Prefix::LEN) {
                return Err(CallError::TooLarge(incoming.limit));
            }
        }
        Ok(Reply { framed, ..incoming.call.finish().await? })
    }

    pub async fn stream(self, rpc: Rpc, more: Option<Messages>) -> Result<Replies, CallError> {
        Ok(self.open(rpc, more).await?.into_replies())
    }

    pub async fn http(
        self,
        path: &'static str,
        request: Request<Rope>,
        reply_limit: usize,
    ) -> Result<Response<Chunks>, CallError> {
        let (mut head, body) = request.into_parts();
        let (framed, cargo) = (frame(body, false), head.extensions.remove::<Cargo>());
        let rpc = Rpc { path, headers: tunnel::wrap_request(head), framed, reply_limit, cargo };
        let mut incoming = self.open(rpc, None).await?;
        let Some(status) = tunnel::unwrap_response(&mut incoming.call.headers) else {
            return Ok(refusal(&incoming.call.finish().await?.status));
        };
        let headers = std::mem::take(&mut incoming.call.headers);
        let chunks = incoming.into_replies().try_filter_map(async |reply| match reply {
            Streamed::Message(message) => Ok(Some(message)),
            Streamed::End(end) if end.status.is_ok() => Ok(None),
            Streamed::End(end) => Err(CallError::Broken(end.status.message)),
        });
        let pieces =
            |message: Rope| stream::iter(Vec::from_iter(message.chunks().cloned().map(Ok)));
        Ok(response(status, headers, chunks.map_ok(pieces).try_flatten().boxed()))
    }
}

pub async fn open_stream(
    channel: Channel,
    rpc: Rpc,
    more: Option<BoxStream<'static, Rope>>,
) -> Result<Call, CallError> {
    let (mut body, call) = channel.start(rpc.path, rpc.headers).await?;
    // If a send fails the stream is dead, and the response says why.
    let _ = body.send_data(rpc.framed, more.is_none());
    if let Some(mut more) = more {
        tokio::spawn(async move {
            while more.next().await.is_some_and(|next| body.send_data(next, false).is_ok()) {}
            let _ = body.send_data(Rope::default(), true);
        });
    }
    call.await
}

/// The far gateway did not get as far as its HTTP API.
fn refusal(status: &Status) -> Response<Chunks> {
    let json = HeaderMap::from_iter([(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    )]);
    let body = stream::iter([Ok(Bytes::from(status.to_json()))]).boxed();
    response(
        if status.is_ok() { StatusCode::BAD_GATEWAY } else { status.code.to_http() },
        json,
        body,
    )
}

fn response(status: StatusCode, headers: HeaderMap, body: Chunks) -> Response<Chunks> {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

impl Incoming {
    async fn message(&mut self) -> Result<Option<Rope>, CallError> {
        let Some((prefix, message)) = self.call.prefixed_message(self.limit).await? else {
            return Ok(None);
        };
        self.wire_bytes += message.len();
        self.meter.count_reply(self.cargo.as_ref(), self.wire_bytes);
        let message =
            if prefix.compressed { unpack(message, self.limit).await } else { Ok(message) };
        let message = message.map_err(|error| match error {
            InflateError::TooLarge(limit) => CallError::TooLarge(limit),
            _ => CallError::Broken(format!("the reply is unreadable: {error}")),
        })?;
        self.meter.link.count_plain(Direction::Received, Prefix::LEN + message.len());
        Ok(Some(message))
    }

    fn into_replies(self) -> Replies {
        let next = |incoming: Option<Incoming>| async move {
            let Some(mut incoming) = incoming else { return Ok(None) };
            Ok(Some(match incoming.message().await? {
                Some(message) => (Streamed::Message(message), Some(incoming)),
                None => (Streamed::End(incoming.call.finish().await?), None),
            }))
        };
        stream::try_unfold(Some(self), next).boxed()
    }
}
