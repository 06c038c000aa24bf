//! `ModelStreamInfer`. Each message is a request of its own, sent on a backend stream of its own,
//! so replies are Triton's byte for byte and the end of that stream marks the request's end.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Buf;
use futures_util::{
    StreamExt,
    stream::{FuturesOrdered, FuturesUnordered, unfold},
};
use prost::{Message, encoding::encode_varint};
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{self, CallError, Reply, frame, take_message},
    inference::{
        InferParameter, ModelInferResponse, ModelStreamInferResponse,
        infer_parameter::ParameterChoice,
    },
    method,
    scan::RequestHead,
};
use tidegate_scheduler::Outcome;
use tokio::sync::{Semaphore, watch};

use super::{
    Call, Reader, Writer,
    infer::{Outbound, scan},
    writer::StreamWriter,
};
use crate::{
    dispatch::{self, Ending, Exchange, Failure, Job, Leg, Served, Transport},
    memory::Lease,
};

const FINAL_FLAG: &str = "triton_final_response";
/// The key of `error_message`, which servers write first, and of `infer_response`.
const ERROR_KEY: u8 = 0x0a;
const RESPONSE_KEY: u8 = 0x12;

/// At shutdown a stream ends once it has been idle for this long, so that a sequence in
/// progress can send its next step.
const IDLE_AT_SHUTDOWN: Duration = Duration::from_secs(1);

pub async fn relay(mut call: Call, reader: Reader, writer: Writer) {
    let Some(writer) = writer.into_stream() else { return };
    // Replies of several servers join one stream, which has one encoding.
    call.headers.remove("grpc-accept-encoding");
    let order = watch::Sender::default();
    tokio::select! {
        biased;
        () = writer.cancelled() => {}
        status = Relay { call: &call, writer: &writer, order: &order }.run(reader) => writer.finish(&status),
    }
}

#[derive(Clone, Copy)]
struct Relay<'a> {
    call: &'a Call,
    writer: &'a StreamWriter,
    order: &'a watch::Sender<Order>,
}

/// The replies of ordinary models, which wait for their turn.
#[derive(Default)]
struct Order {
    written: u64,
    waiting_bytes: usize,
}

impl Relay<'_> {
    async fn run(self, reader: Reader) -> Status {
        let client = &*self.call.client;
        let room = Arc::new(Semaphore::new(client.gateway.config.load().limits.streams as usize));
        let mut messages = pin!(unfold((Some(reader), room), |(reader, room)| async move {
            let mut reader = reader?;
            let place = match room.clone().try_acquire_owned() {
                Ok(place) if !client.account.is_clogged() => place,
                _ => {
                    reader.rest(client.account.unclogged()).await;
                    reader.rest(room.clone().acquire_owned()).await.ok()?
                }
            };
            let message = reader.message(client).await.transpose()?;
            let message = message.and_then(|body| Ok((scan(&body)?, body, place)));
            // After an error the reader goes at once, or unread bytes would hold the connection's window.
            let reader = message.is_ok().then_some(reader);
            Some((message, (reader, room)))
        }));
        // Ordinary models answer in the order of the requests; decoupled ones whenever they like.
        let (mut ordered, mut decoupled) = (FuturesOrdered::new(), FuturesUnordered::new());
        let (mut ended, mut turns) = (None, 0);
        loop {
            let is_idle = ordered.is_empty() && decoupled.is_empty();
            if let Some(status) = ended.take_if(|_| is_idle) {
                return status;
            }
            let fatal = tokio::select! {
                biased;
                Some((answer, _place)) = ordered.next() => self.write(answer),
                Some((fatal, _place)) = decoupled.next() => fatal,
                message = messages.next(), if ended.is_none() => {
                    match message {
                        Some(Ok((head, body, place))) => {
                            let outbound = Outbound { headers: self.call.headers.clone(), body };
                            match client.view().resolve(&head.model, &head.version).is_ok_and(|model| model.description().is_decoupled()) {
                                true => decoupled.push(async move { (self.decoupled(head, outbound).await, place) }),
                                false => {
                                    let (turn, allowance) = (turns, client.account.allowance());
                                    let ordinary = Ordinary { outbound, turn, allowance, order: self.order.subscribe() };
                                    ordered.push_back(async move { (self.ordinary(head, ordinary).await, place) });
                                    turns += 1;
                                }
                            }
                        }
                        Some(Err(status)) => ended = Some(status),
                        None => ended = Some(Status::OK),
                    }
                    None
                }
                () = async {
                    client.gateway.draining.cancelled().await;
                    tokio::time::sleep(IDLE_AT_SHUTDOWN).await;
                }, if is_idle => Some(Status::unavailable("Server exiting")),
            };
            if let Some(status) = fatal {
                return status;
            }
        }
    }

    fn job(self, head: RequestHead) -> Job {
        Job {
            head,
            transport: Transport::Stream,
            began: self.call.began,
            timeout: self.call.timeout,
        }
    }

    /// Sends a request's replies, or returns the status with which the stream must end.
    fn write(self, answer: Result<(Rope, Lease), Status>) -> Option<Status> {
        let len = answer.as_ref().map_or(0, |(framed, _)| framed.len());
        self.order.send_modify(|order| {
            (order.written, order.waiting_bytes) = (order.written + 1, order.waiting_bytes - len)
        });
        answer.map(|(framed, _charge)| self.writer.send(framed)).err()
    }

    /// An error goes in band, unless the client asked otherwise and the request was admitted.
    fn error(
        self,
        head: &RequestHead,
        Failure { status, admitted }: Failure,
    ) -> Result<Rope, Status> {
        if admitted
            && self.call.headers.get("triton_grpc_error").is_some_and(|value| value == "true")
        {
            return Err(status);
        }
        let mut response = ModelInferResponse { id: head.id.clone(), ..Default::default() };
        if admitted {
            response = ModelInferResponse {
                model_name: head.model.clone(),
                id: response.id,
                ..final_flag()
            };
        }
        Ok(Reply::new(&ModelStreamInferResponse {
            error_message: status.message,
            infer_response: Some(response),
        })
        .framed)
    }

    async fn ordinary(
        self,
        head: RequestHead,
        ordinary: Ordinary,
    ) -> Result<(Rope, Lease), Status> {
        let client = &*self.call.client;
        let Served { reply, report, .. } = dispatch::serve(client, self.job(head), ordinary).await;
        let framed = reply
            .and_then(|reply| reply)
            .or_else(|failure| self.error(&report.job.head, failure))?;
        self.order.send_modify(|order| order.waiting_bytes += framed.len());
        let charge = client.account.for_reply(framed.len());
        Ok((framed, charge))
    }

    async fn decoupled(self, head: RequestHead, outbound: Outbound) -> Option<Status> {
        let client = &*self.call.client;
        let Served { reply, mut report, flight } =
            dispatch::serve(client, self.job(head), Decoupled(outbound)).await;
        let failure = match (reply, flight) {
            (Ok(Opening::Open(first, mut call)), Some(mut flight)) => {
                self.writer.send(first);
                let limit = client.gateway.config.load().limits.message_size;
                let rest = async {
                    while let Some(message) = call.message(limit).await? {
                        self.writer.send(frame(message, false));
                        client.account.unclogged().await;
                    }
                    Ok::<_, CallError>(call.finish().await?.status)
                };
                let status = tokio::select! {
                    status = rest => status.unwrap_or_else(|error| Status::unavailable(format!("the server was lost in mid-reply: {error}"))),
                    why = flight.interrupted() => report.explain(why),
                };
                flight.complete(if status.is_ok() { Outcome::Served } else { Outcome::Failed });
                if status.is_ok() {
                    return None;
                }
                report.refused(&status);
                Failure { status, admitted: true }
            }
            (Ok(Opening::Open(framed, _) | Opening::Closed(Ok(framed))), _) => {
                self.writer.send(framed);
                return None;
            }
            (Ok(Opening::Closed(Err(failure))) | Err(failure), _) => failure,
        };
        self.error(&report.job.head, failure).map(|framed| self.writer.send(framed)).err()
    }
}

fn final_flag() -> ModelInferResponse {
    let flag = InferParameter { parameter_choice: Some(ParameterChoice::BoolParam(true)) };
    ModelInferResponse { parameters: [(FINAL_FLAG.into(), flag)].into(), ..Default::default() }
}

/// The error inside a stream reply. It has no code, but only errors of requests that ran carry
/// the final flag.
fn in_band_error(message: &Rope) -> Option<Status> {
    let reply = ModelStreamInferResponse::decode(
        (message.chunk().first() == Some(&ERROR_KEY)).then(|| message.clone())?,
    )
    .ok()?;
    let ran =
        reply.infer_response.is_some_and(|response| response.parameters.contains_key(FINAL_FLAG));
    Some(Status::new(
        if ran { Code::INTERNAL } else { Code::INVALID_ARGUMENT },
        reply.error_message,
    ))
}

/// The messages of a backend stream that has ended, and how its request fared.
fn conclude(reply: Reply) -> (Result<Rope, Failure>, Ending) {
    if !reply.status.is_ok() {
        return (
            Err(Failure { status: reply.status.clone(), admitted: true }),
            Ending::Status(reply.status),
        );
    }
    let error =
        take_message(&mut reply.framed.clone()).and_then(|(_, message)| in_band_error(&message));
    (Ok(reply.framed), Ending::Status(error.unwrap_or(Status::OK)))
}

struct Ordinary {
    outbound: Outbound,
    turn: u64,
    /// While more bytes than this wait for their turn, only the request that they wait for may run.
    allowance: usize,
    order: watch::Receiver<Order>,
}

impl Ordinary {
    fn may_run(&self, order: &Order) -> bool {
        order.written == self.turn || order.waiting_bytes <= self.allowance
    }
}

impl Exchange for Ordinary {
    type Reply = Result<Rope, Failure>;

    fn is_held_back(&self) -> bool {
        !self.may_run(&self.order.borrow())
    }

    async fn released(&self) {
        let _ = self.order.clone().wait_for(|order| self.may_run(order)).await;
    }

    async fn send(&self, leg: &Leg) -> Result<(Self::Reply, Ending), CallError> {
        if leg.holder.description.config.is_some() {
            let reply = self.outbound.call(method!("ModelStreamInfer"), leg).await?;
            // A stopping Triton may close a new stream without reading it.
            if reply.status.is_ok() && reply.framed.is_empty() {
                return Err(CallError::Broken(
                    "the server closed the stream without a reply".into(),
                ));
            }
            return Ok(conclude(reply));
        }
        // A plain KServe server has no such streams, so its unary reply is wrapped as Triton would.
        let reply = match self
            .outbound
            .call(method!("ModelInfer"), leg)
            .await?
            .into_message(leg.reply_limit)
        {
            Ok(mut response) => {
                response.push(final_flag().encode_to_vec().into());
                let mut field = vec![RESPONSE_KEY];
                encode_varint(response.len() as u64, &mut field);
                response.push_front(field.into());
                Reply { framed: frame(response, false), ..Status::OK.into() }
            }
            Err(status) => status.into(),
        };
        Ok(conclude(reply))
    }
}

struct Decoupled(Outbound);

enum Opening {
    /// The first replies, and the call that brings the others.
    Open(Rope, Box<grpc::Call>),
    Closed(Result<Rope, Failure>),
}

impl Exchange for Decoupled {
    type Reply = Opening;
    const CANCELS: bool = true;

    async fn send(&self, leg: &Leg) -> Result<(Opening, Ending), CallError> {
        let channel = leg.holder.backend.channel().await?;
        let (headers, framed) = self.0.prepare(leg);
        let mut call = channel.call(method!("ModelStreamInfer"), headers, framed).await?;
        let mut framed = Rope::default();
        // Until a reply without an error has come, the request can still go elsewhere.
        while let Some(message) = call.message(leg.reply_limit).await? {
            if !framed.is_empty() || in_band_error(&message).is_none() {
                framed.append(frame(message, false));
                return Ok((Opening::Open(framed, Box::new(call)), Ending::Streaming));
            }
            framed = frame(message, false);
        }
        let (reply, ending) = conclude(Reply { framed, ..call.finish().await? });
        Ok((Opening::Closed(reply), ending))
    }
}
