//! `infer`, `generate` and `generate_stream`.

use std::{ops::Range, sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use tidegate_protos::{
    Rope, Status,
    grpc::CallError,
    rest::{JSON_LENGTH, ModelAction},
    scan::{RequestHead, ScanError, scan_json},
};
use tidegate_scheduler::Outcome;

use super::{Response, error, read, relay, status_of, strip_hop_headers, to_forward};
use crate::{
    backend::HttpCall,
    catalog::leading_integer,
    dispatch::{self, Ending, Exchange, Flight, Job, Leg, Report, Served, Transport},
    gateway::Client,
    memory::{Body, Outgoing},
};

/// A request as it arrived. Generation, unlike a batch, stops when its client goes.
struct Outbound<const GENERATES: bool> {
    action: ModelAction,
    headers: HeaderMap,
    body: Body,
    timeout_at: Option<Range<usize>>,
}

enum Answer {
    Whole(http::Response<Rope>),
    /// The first events, and the call that brings the others.
    Events(Bytes, HttpCall),
}

impl<const GENERATES: bool> Exchange for Outbound<GENERATES> {
    type Reply = Answer;
    const CANCELS: bool = GENERATES;

    async fn send(&self, leg: &Leg) -> Result<(Answer, Ending), CallError> {
        let mut body = self.body.bytes.clone();
        if let Some((at, micros)) = self.timeout_at.clone().zip(leg.queue_timeout) {
            // What remains has no more digits, so padding keeps every offset as it was.
            body.replace(at.clone(), format!("{micros:width$}", width = at.len()).into());
        }
        let path = self.action.path(&leg.model.name, leg.model.version.as_str());
        let mut call =
            leg.holder.backend.http.send(Method::POST, &path, self.headers.clone(), body).await?;
        if self.action == ModelAction::GenerateStream && call.head.status.is_success() {
            let first = call.chunk().await?.unwrap_or_default();
            return Ok((Answer::Events(first, call), Ending::Streaming));
        }
        let response = call.collect(leg.reply_limit).await?;
        let ending = Ending::Status(status_of(&response));
        Ok((Answer::Whole(response), ending))
    }
}

pub async fn serve(
    client: &Arc<Client>,
    (model, version): (String, String),
    action: ModelAction,
    headers: HeaderMap,
    body: &mut Incoming,
) -> Result<Response, Status> {
    let began = Instant::now();
    let body = read(client, &headers, body).await?;
    let mut headers = to_forward(headers);
    let mut head = scan(client, action, &mut headers, &body.bytes)?;
    let timeout_at = head.timeout_at.take();
    let job = Job {
        head: RequestHead { model, version, ..head },
        transport: Transport::Http,
        began,
        timeout: None,
    };
    Ok(match action {
        ModelAction::Infer => {
            exchange(client, job, Outbound::<false> { action, headers, body, timeout_at }).await
        }
        _ => {
            Box::pin(exchange(client, job, Outbound::<true> { action, headers, body, timeout_at }))
                .await
        }
    })
}

fn scan(
    client: &Client,
    action: ModelAction,
    headers: &mut HeaderMap,
    body: &Rope,
) -> Result<RequestHead, Status> {
    let mut json_len = body.len();
    if let Some(value) = headers.get(JSON_LENGTH).filter(|_| action == ModelAction::Infer) {
        let given = value.to_str().ok().and_then(leading_integer).unwrap_or(0);
        let out_of_range = || {
            Status::invalid(format!(
                "inference header size should be in range (0, {}), got: {given}",
                body.len()
            ))
        };
        json_len = usize::try_from(given)
            .ok()
            .filter(|&len| len <= body.len())
            .ok_or_else(out_of_range)?;
        // The server must split the body exactly where we did.
        headers.insert(JSON_LENGTH, json_len.into());
    }
    if json_len == 0 {
        // One raw tensor. Most have four-byte elements.
        return Ok(RequestHead { elements: body.len() as u64 / 4, ..RequestHead::default() });
    }
    match scan_json(body, json_len, client.gateway.config.load().limits.json_depth) {
        Ok(head) => Ok(head),
        // The scanner accepts all that Triton does, so Triton will refuse this, in its own words.
        Err(ScanError::Malformed { .. }) => Ok(RequestHead::default()),
        Err(error @ ScanError::TooDeep(_)) => {
            Err(Status::invalid(format!("{error} (limits.json_depth)")))
        }
        Err(error @ ScanError::TextTooLong) => Err(Status::invalid(error.to_string())),
    }
}

async fn exchange<const GENERATES: bool>(
    client: &Arc<Client>,
    job: Job,
    outbound: Outbound<GENERATES>,
) -> Response {
    let Served { reply, report, flight } = dispatch::serve(client, job, outbound).await;
    let mut response = match reply {
        Ok(Answer::Whole(response)) => relay(client, response),
        Ok(Answer::Events(first, call)) => {
            return Events { client: client.clone(), call, flight, report }.respond(first);
        }
        Err(failure) => error(client, &failure.status),
    };
    report.add_server_timing(response.headers_mut());
    response
}

/// Relays events as they come. Once the status is 200, a failure can only be one more event.
struct Events<E: Exchange> {
    client: Arc<Client>,
    call: HttpCall,
    /// `None` after the end.
    flight: Option<Flight<E>>,
    report: Report,
}

impl<E: Exchange> Events<E> {
    fn respond(self, first: Bytes) -> Response {
        let mut head = self.call.head.clone();
        strip_hop_headers(&mut head.headers);
        self.report.add_server_timing(&mut head.headers);
        let account = self.client.account.clone();
        let rest =
            stream::unfold(self, |mut events| async { Some((events.next().await?, events)) });
        let frames = stream::iter([first])
            .chain(rest)
            .map(move |chunk| Ok(Frame::data(Outgoing::new(chunk.into(), &account))));
        Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
    }

    async fn next(&mut self) -> Option<Bytes> {
        let flight = self.flight.as_mut()?;
        let next = tokio::select! {
            chunk = self.call.chunk() => chunk.map_err(|error| Status::unavailable(format!("the server was lost in mid-reply: {error}"))),
            why = flight.interrupted() => Err(self.report.explain(why)),
        };
        let (outcome, last) = match next {
            Ok(Some(chunk)) => return Some(chunk),
            Ok(None) => (Outcome::Served, None),
            Err(status) => {
                self.report.refused(&status);
                (Outcome::Failed, Some([b"data: ", &status.to_json()[..], b"\n\n"].concat().into()))
            }
        };
        self.flight.take()?.complete(outcome);
        last
    }
}
