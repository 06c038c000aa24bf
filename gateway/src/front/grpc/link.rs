//! The calls that only another gateway makes.

use http_body_util::BodyExt;
use prost::Message;
use tidegate_protos::{
    Status,
    grpc::{Reply, frame},
    rest::Route,
};

use super::{Reader, Writer};
use crate::{
    base::link::{Hello, tunnel},
    calls::{
        caller::Connection,
        control::Control,
        inference::{GrpcCall, unparsable},
    },
    front::{
        api::Api,
        rest::{self, Source},
    },
};

pub async fn greet(peer: &Connection, call: GrpcCall, reader: Reader, writer: Writer) {
    let hello = reader
        .only_message(&call.caller)
        .await
        .and_then(|body| Hello::decode(body.bytes).map_err(unparsable));
    writer.reply(hello.map_or_else(Reply::from, |hello| Reply::new(&peer.become_link(hello.pass))));
}

pub async fn report(control: &Control, call: GrpcCall, writer: Writer) {
    let reply = Reply::new(&control.report(&call.caller));
    writer.reply(Reply { framed: call.caller.pack("", reply.framed).await, ..reply });
}

/// The call's headers and message are the request's. Each piece of the response is a message.
pub async fn tunnel(api: &Api, mut call: GrpcCall, reader: Reader, mut writer: Writer) {
    let (caller, head) = (&*call.caller, tunnel::unwrap_request(std::mem::take(&mut call.headers)));
    let about = head.as_ref().map(|head| head.uri.to_string()).unwrap_or_default();
    let answer = async {
        let (head, body) = (head?, reader.only_message(caller).await?);
        rest::serve_route(api, caller, Route::parse(head.uri.path()), head, Source::Read(body))
            .await
    };
    let Some(answer) = writer.unless_cancelled(answer).await else { return };
    let (head, mut body) =
        answer.unwrap_or_else(|status| rest::error(caller, &status)).into_parts();
    let Some(writer) = writer.into_stream(tunnel::wrap_response(head.status, head.headers)) else {
        return;
    };
    let relay = async {
        while let Some(Ok(piece)) = body.frame().await {
            let bytes = piece.into_data().map(|data| data.into_bytes()).unwrap_or_default();
            writer.send_when_read(caller.pack(&about, frame(bytes, false)).await).await;
            if !hyper::body::Body::is_end_stream(&body) {
                caller.account.unclogged().await;
            }
        }
    };
    tokio::select! {
        biased;
        () = writer.cancelled() => {}
        () = relay => writer.finish(&Status::OK),
    }
}
