//! One `ModelStreamInfer` call, shared by many requests whose replies are matched by id.

use std::{collections::HashMap, sync::Arc, time::Instant};

use http::HeaderMap;
use parking_lot::Mutex;
use prost::Message;
use tidegate_protos::{
    Rope,
    grpc::{Call, CallError, Channel},
    inference::{ModelStreamInferResponse, infer_parameter::ParameterChoice},
    method,
};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{Answer, Failure, LARGEST_REPLY, Request, grpc::add_outputs};
use crate::plan::MAX_IN_FLIGHT;

/// Of one request, for the profile export.
const MAX_RESPONSE_TIMES: usize = 65_536;

pub struct InferStream {
    state: Arc<Mutex<State>>,
    _reader: AbortOnDropHandle<()>,
}

struct State {
    sender: h2::SendStream<Rope>,
    /// A request that has timed out stays until its reply, so this also bounds what waits unsent.
    pending: HashMap<String, Pending>,
    ended: Option<Failure>,
}

struct Pending {
    answer: Answer,
    is_decoupled: bool,
    is_checked: bool,
    most_times: usize,
    done: oneshot::Sender<Result<Answer, Failure>>,
}

impl InferStream {
    pub async fn open(channel: &Channel, headers: HeaderMap) -> Result<InferStream, Failure> {
        let started = channel.start(method!("ModelStreamInfer"), headers).await;
        let (sender, call) = started.map_err(Failure::connection)?;
        let state = Arc::new(Mutex::new(State { sender, pending: HashMap::new(), ended: None }));
        let shared = state.clone();
        let reader = tokio::spawn(async move {
            let failure = read(call, &shared).await.unwrap_or_else(Failure::connection);
            let mut state = shared.lock();
            state
                .pending
                .drain()
                .for_each(|(_, pending)| drop(pending.done.send(Err(failure.clone()))));
            state.ended = Some(failure);
        });
        Ok(InferStream { state, _reader: AbortOnDropHandle::new(reader) })
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().ended.is_some()
    }

    pub async fn call(&self, request: &Request<'_>, framed: Rope) -> Result<Answer, Failure> {
        let (done, answered) = oneshot::channel();
        let pending = Pending {
            answer: Answer { responses: 0, ..Answer::new(Instant::now(), framed.len(), 0) },
            is_decoupled: request.is_decoupled,
            is_checked: request.inputs.checked_from.is_some(),
            most_times: if request.keeps_times { MAX_RESPONSE_TIMES } else { 1 },
            done,
        };
        {
            let mut state = self.state.lock();
            if let Some(failure) = &state.ended {
                return Err(failure.clone());
            }
            if state.pending.len() >= MAX_IN_FLIGHT {
                return Err(Failure::new(
                    "timeout",
                    format!("{MAX_IN_FLIGHT} messages have no reply"),
                ));
            }
            // If this fails the stream is dead, and the reader says why.
            let _ = state.sender.send_data(framed, false);
            state.pending.insert(request.id(), pending);
        }
        answered.await.unwrap_or_else(|_| Err(Failure::connection("the stream has ended")))
    }
}

/// Returns why the stream ended.
async fn read(
    call: impl Future<Output = Result<Call, CallError>>,
    state: &Mutex<State>,
) -> Result<Failure, CallError> {
    let mut call = call.await?;
    while let Some(message) = call.message(LARGEST_REPLY).await? {
        let bytes = message.len();
        match ModelStreamInferResponse::decode(message) {
            Ok(reply) => state.lock().deliver(reply, bytes),
            Err(error) => return Ok(Failure::bad_reply(error)),
        }
    }
    let status = call.finish().await?.status;
    Ok(if status.is_ok() {
        Failure::connection("the server ended the stream")
    } else {
        status.into()
    })
}

impl State {
    fn deliver(&mut self, reply: ModelStreamInferResponse, bytes: usize) {
        let (now, mut response) = (Instant::now(), reply.infer_response.unwrap_or_default());
        let mut id = std::mem::take(&mut response.id);
        if id.is_empty() {
            // Some errors, and some servers' replies, come without the id.
            let oldest = self.pending.iter().min_by_key(|(_, pending)| pending.answer.sent);
            id = oldest.map(|(id, _)| id.clone()).unwrap_or_default();
        }
        let Some(mut pending) = self.pending.remove(&id) else { return };
        if !reply.error_message.is_empty() {
            return drop(pending.done.send(Err(Failure::new("stream error", reply.error_message))));
        }
        let is_final = response
            .parameters
            .get("triton_final_response")
            .is_some_and(|flag| flag.parameter_choice == Some(ParameterChoice::BoolParam(true)));
        let answer = &mut pending.answer;
        answer.reply_bytes += bytes;
        // The end of a decoupled reply may be a message of its own, which is no response.
        if !response.outputs.is_empty() || answer.responses == 0 {
            answer.received = now;
            answer.responses += u64::from(!response.outputs.is_empty());
            if pending.is_decoupled && answer.response_times.len() < pending.most_times {
                answer.response_times.push(now);
            }
        }
        if pending.is_checked && answer.reply_bytes <= LARGEST_REPLY {
            add_outputs(response, &mut answer.outputs);
        }
        if is_final || !pending.is_decoupled {
            drop(pending.done.send(Ok(pending.answer)));
        } else {
            self.pending.insert(id, pending);
        }
    }
}
