//! `ModelStreamInfer`. Each message is a request of its own, sent on a backend stream of its own,
//! so replies are Triton's byte for byte and the end of that stream marks the request's end.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    stream::{FuturesOrdered, FuturesUnordered, unfold},
};
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{CallError, Reply, frame},
    inference::{ModelInferResponse, ModelStreamInferResponse},
    scan::RequestHead,
};
use tokio::sync::{Semaphore, watch};

use super::{
    Call, Reader, Writer,
    infer::{Outbound, scan},
    stream_message::{Decoupled, Opening, Order, Ordinary, final_flag, restored},
    writer::StreamWriter,
};
use crate::{
    base::{memory::Lease, names::Transport, secrets::Credential},
    client::Connection,
    dispatch::{self, Failure, Handled, Job},
    upstream::{Streamed, next_reply},
};

/// At shutdown a stream ends once it has been idle for this long, so that a sequence in
/// progress can send its next step.
const IDLE_AT_SHUTDOWN: Duration = Duration::from_secs(1);

pub async fn relay(
    mut call: Call,
    caller: (&Connection, &Credential),
    reader: Reader,
    writer: Writer,
) {
    let Some(writer) = writer.into_stream() else { return };
    // Replies of several servers join one stream, which has one encoding.
    call.headers.remove(tidegate_protos::grpc::ACCEPT_ENCODING);
    let order = watch::Sender::default();
    tokio::select! {
        biased;
        () = writer.cancelled() => {}
        status = Relay { call: &call, caller, writer: &writer, order: &order }.run(reader) => writer.finish(&status),
    }
}

#[derive(Clone, Copy)]
struct Relay<'a> {
    call: &'a Call,
    caller: (&'a Connection, &'a Credential),
    writer: &'a StreamWriter,
    order: &'a watch::Sender<Order>,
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
            let message = self
                .check_caller()
                .await
                .and(message)
                .and_then(|body| Ok((scan(&body)?, body, place)));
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
                            let job = self.job(head, body.bytes.len());
                            let outbound = Outbound::new(client, &job.head, self.call.headers.clone(), body);
                            match client.view().resolve(&job.head.model, &job.head.version).is_ok_and(|model| model.description().is_decoupled()) {
                                true => decoupled.push(async move { (self.decoupled(job, outbound).await, place) }),
                                false => {
                                    let (turn, allowance) = (turns, client.account.allowance());
                                    let ordinary = Ordinary { outbound, turn, allowance, order: self.order.subscribe() };
                                    ordered.push_back(async move { (self.ordinary(job, ordinary).await, place) });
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

    /// A stream may outlive its credential.
    async fn check_caller(self) -> Result<(), Status> {
        let (connection, credential) = self.caller;
        match Arc::ptr_eq(&connection.identify(credential).await?.tenant, &self.call.client.tenant)
        {
            true => Ok(()),
            false => Err(Status::new(
                Code::UNAUTHENTICATED,
                "the caller is another tenant now; open the stream again",
            )),
        }
    }

    fn job(self, head: RequestHead, bytes: usize) -> Job {
        Job {
            head,
            bytes,
            transport: Transport::Stream,
            began: self.call.began,
            timeout: self.call.timeout,
            span: crate::telemetry::begin(&self.call.client.gateway, &self.call.headers),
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

    async fn ordinary(self, job: Job, ordinary: Ordinary) -> Result<(Rope, Lease), Status> {
        let client = &*self.call.client;
        let Handled { reply, report, .. } = dispatch::serve(client, job, ordinary).await;
        let framed = reply
            .and_then(|reply| reply)
            .or_else(|failure| self.error(&report.job.head, failure))?;
        self.order.send_modify(|order| order.waiting_bytes += framed.len());
        let charge = client.account.for_reply(framed.len());
        Ok((framed, charge))
    }

    async fn decoupled(self, job: Job, outbound: Outbound) -> Option<Status> {
        let (client, alias) = (&*self.call.client, outbound.alias.clone());
        let Handled { reply, mut report, flight } =
            dispatch::serve(client, job, Decoupled(outbound)).await;
        let failure = match (reply, flight) {
            (Ok(Opening::Open(first, mut call)), Some(mut flight)) => {
                self.writer.send(first);
                let mut relayed = 0;
                let rest = async {
                    loop {
                        let message = match next_reply(&mut call).await? {
                            Streamed::Message(message) => message,
                            Streamed::End(end) => return Ok::<_, CallError>(end.status),
                        };
                        relayed += message.len();
                        self.writer.send(frame(restored(&alias, message), false));
                        client.account.unclogged().await;
                    }
                };
                let status = tokio::select! {
                    status = rest => status.unwrap_or_else(|error| dispatch::lost_in_mid_reply(&error)),
                    why = flight.interrupted() => report.explain(why),
                };
                report.reply_bytes += relayed;
                flight.complete(&status, &mut report);
                if status.is_ok() {
                    return None;
                }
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
