//! How one message of a stream is sent to a server.

use bytes::Buf;
use prost::{Message, encoding::encode_varint};
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{CallError, Reply, frame, take_message},
    inference::{
        InferParameter, ModelInferResponse, ModelStreamInferResponse,
        infer_parameter::ParameterChoice,
    },
    method,
};
use tokio::sync::watch;

use super::infer::Outbound;
use crate::{
    dispatch::{Ending, Exchange, Failure, Leg},
    tenants::Alias,
    upstream::{Replies, Streamed, next_reply},
};

const FINAL_FLAG: &str = "triton_final_response";
/// The key of `error_message`, which servers write first, and of `infer_response`.
const ERROR_KEY: u8 = 0x0a;
const RESPONSE_KEY: u8 = 0x12;

/// The replies of ordinary models, which wait for their turn.
#[derive(Default)]
pub struct Order {
    pub written: u64,
    pub waiting_bytes: usize,
}

pub fn final_flag() -> ModelInferResponse {
    let flag = InferParameter { parameter_choice: Some(ParameterChoice::BoolParam(true)) };
    ModelInferResponse { parameters: [(FINAL_FLAG.into(), flag)].into(), ..Default::default() }
}

pub fn restored(alias: &Option<Box<Alias>>, message: Rope) -> Rope {
    match alias {
        Some(alias) => alias.restore_streamed(message),
        None => message,
    }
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

pub struct Ordinary {
    pub outbound: Outbound,
    pub turn: u64,
    /// While more bytes than this wait for their turn, only the request that they wait for may run.
    pub allowance: usize,
    pub order: watch::Receiver<Order>,
}

impl Ordinary {
    fn may_run(&self, order: &Order) -> bool {
        order.written == self.turn || order.waiting_bytes <= self.allowance
    }
}

impl Exchange for Ordinary {
    type Reply = Result<Rope, Failure>;

    fn size_of(reply: &Self::Reply) -> usize {
        reply.as_ref().map_or(0, Rope::len)
    }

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

pub struct Decoupled(pub Outbound);

pub enum Opening {
    /// The first replies, and the call that brings the others.
    Open(Rope, Replies),
    Closed(Result<Rope, Failure>),
}

impl Exchange for Decoupled {
    type Reply = Opening;
    const CANCELS: bool = true;

    fn size_of(reply: &Opening) -> usize {
        match reply {
            Opening::Open(framed, _) | Opening::Closed(Ok(framed)) => framed.len(),
            Opening::Closed(Err(_)) => 0,
        }
    }

    async fn send(&self, leg: &Leg) -> Result<(Opening, Ending), CallError> {
        let call = self.0.prepare(method!("ModelStreamInfer"), leg);
        let (mut replies, mut framed) =
            (leg.holder.backend.upstream.stream(call).await?, Rope::default());
        // Until a reply without an error has come, the request can still go elsewhere.
        let mut end = loop {
            let message = match next_reply(&mut replies).await? {
                Streamed::Message(message) => restored(&self.0.alias, message),
                Streamed::End(end) => break end,
            };
            if !framed.is_empty() || in_band_error(&message).is_none() {
                framed.append(frame(message, false));
                return Ok((Opening::Open(framed, replies), Ending::Streaming));
            }
            framed = frame(message, false);
        };
        self.0.alias.iter().for_each(|alias| alias.restore_reply(&mut end, true));
        let (reply, ending) = conclude(Reply { framed, ..end });
        Ok((Opening::Closed(reply), ending))
    }
}
