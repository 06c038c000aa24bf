//! The gRPC port. It is built on `h2` itself, which lets messages pass uncopied and windows
//! follow the memory budget.

mod control;
mod flow;
mod infer;
mod reader;
mod reflection;
mod stream;
mod stream_message;
mod writer;

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use flow::Flow;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, Request, header};
use reader::Reader;
use tidegate_protos::{
    Code, Status,
    grpc::{self, parse_timeout},
    method,
    tls::Stream,
};
use tokio::time::Instant;
use writer::Writer;

use crate::{
    base::{memory::Outgoing, secrets::Credential},
    client::{Client, Connection},
};

/// Frames are buffered whole before the budget sees them, so this is also a cost per connection.
const MAX_FRAME: u32 = 256 * 1024;
const MAX_HEADERS: u32 = 64 * 1024;
/// Lets thousands of tiny stream messages wait while their call is not being read.
const SMALL_FRAME_BUDGET: usize = 4 << 20;
/// An idle client may never acknowledge GOAWAY, so shutdown waits only this long for it.
const GOAWAY_WAIT: Duration = Duration::from_secs(1);

/// One call, as it begins.
struct Call {
    client: Arc<Client>,
    /// Those to pass on to a server.
    headers: HeaderMap,
    began: Instant,
    timeout: Option<Duration>,
}

pub async fn serve(peer: Arc<Connection>, stream: Stream) {
    let client = &peer.stranger;
    let limits = client.gateway.config.load().limits;
    let handshake = h2::server::Builder::new()
        .initial_window_size(flow::WIDE_STREAM)
        .max_frame_size(MAX_FRAME)
        .max_header_list_size(MAX_HEADERS)
        .max_concurrent_streams(limits.streams)
        // A client may cancel all that it has open. More than that at once is a flood.
        .max_pending_accept_reset_streams(limits.streams as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .handshake::<_, Outgoing>(stream);
    let handshake = client
        .gateway
        .draining
        .run_until_cancelled(tokio::time::timeout(limits.slow_peer, handshake));
    let Some(Ok(Ok(mut connection))) = handshake.await else { return };

    let flow = Flow::new(&client.account);
    let mut draining = pin!(client.gateway.draining.cancelled());
    let mut is_closing = false;
    loop {
        let accept = poll_fn(|cx| {
            let is_applied = flow.apply(&mut connection, cx);
            let accepted = connection.poll_accept(cx);
            // That poll may have read the acknowledgement that was missing.
            if !is_applied && flow.apply(&mut connection, cx) {
                cx.waker().wake_by_ref();
            }
            accepted
        });
        tokio::select! {
            biased;
            accepted = accept => match accepted {
                Some(Ok((request, respond))) => drop(tokio::spawn(answer(peer.clone(), flow.clone(), request, respond))),
                Some(Err(error)) => return tracing::debug!(client = %client.address, %error, "a gRPC connection failed"),
                None => return,
            },
            () = &mut draining, if !is_closing => {
                is_closing = true;
                connection.graceful_shutdown();
            }
            () = async { tokio::time::sleep(GOAWAY_WAIT).await }, if is_closing => if !connection.has_streams() {
                return;
            },
        }
    }
}

async fn answer(
    peer: Arc<Connection>,
    flow: Arc<Flow>,
    request: Request<RecvStream>,
    respond: SendResponse<Outgoing>,
) {
    let (head, body) = request.into_parts();
    let mut headers = head.headers;
    let (writer, credential) =
        (Writer::new(respond, &peer.stranger.account), Credential::take(&mut headers));
    let admitted = match (&peer.refusal, head.uri.path()) {
        (Some(refusal), _) => Err(refusal.clone()),
        (None, method!("ServerLive") | method!("ServerReady") | control::HEALTH_CHECK) => {
            Ok(peer.stranger.clone())
        }
        (None, _) => {
            peer.identify(&credential).await.inspect(|client| flow.charge_to(&client.tenant.memory))
        }
    };
    let (client, reader) =
        match admitted.and_then(|client| Ok((client, Reader::new(body, flow, &headers)?))) {
            Ok(admitted) => admitted,
            Err(status) => return writer.reply(status.into()),
        };
    let timeout = headers.remove(grpc::TIMEOUT).and_then(|value| parse_timeout(value.as_bytes()));
    // Messages go on inflated and perhaps longer.
    headers.remove(grpc::ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    let call = Call { client, headers, began: Instant::now(), timeout };
    match head.uri.path() {
        method!("ModelInfer") => infer::unary(call, reader, writer).await,
        method!("ModelStreamInfer") => {
            Box::pin(stream::relay(call, (&peer, &credential), reader, writer)).await
        }
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
        | "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => {
            Box::pin(reflection::serve(call, reader, writer)).await
        }
        path => Box::pin(control::serve(call, path, reader, writer)).await,
    }
}

/// The words of Triton's gRPC library.
fn unparsable(cause: impl std::fmt::Display) -> Status {
    tracing::debug!(%cause, "a malformed gRPC message");
    Status::new(Code::INTERNAL, "Unable to parse request")
}
