//! Makes one attempt, and names its result in the scheduler's terms.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tidegate_protos::{Code, Status, grpc::CallError};
use tidegate_scheduler::{Health, Outcome, PermitId};
use tokio::time::Instant;

use super::route::Route;
use crate::{
    base::link::LOOP,
    services::{
        catalog::{Holder, ModelVersion},
        dispatch::{Change, Dispatcher},
    },
};

/// Triton puts this, a name and `', ` before the error of an ensemble's part.
const IN_ENSEMBLE: &str = "in ensemble '";

pub const POISON: &str = "seems to crash servers: two died with it, so it is not tried again";

/// After these a process can make no further use of CUDA, says NVIDIA's reference of `cudaError`.
const STICKY_ERRORS: [&str; 14] = [
    "device-side assert triggered",
    "an illegal memory access was encountered",
    "an illegal instruction was encountered",
    "misaligned address",
    "hardware stack error",
    "invalid program counter",
    "operation not supported on global/shared address space",
    "unspecified launch failure",
    "the launch timed out and was terminated",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "CUDA_ERROR_ILLEGAL_",
    "CUDA_ERROR_LAUNCH_FAILED",
    "CUDA_ERROR_ASSERT",
];

/// How one protocol sends a request to a server.
pub trait Exchange: Send + Sync + 'static {
    type Reply: Send + 'static;
    /// Whether the server should stop as soon as the client has gone. Other work runs on and
    /// keeps its capacity, since a GPU does not stop in mid-batch.
    const CANCELS: bool = false;

    /// In bytes, for accounting.
    fn size_of(reply: &Self::Reply) -> usize;

    fn send(
        &self,
        leg: &Leg,
    ) -> impl Future<Output = Result<(Self::Reply, Ending), CallError>> + Send;

    /// The same for requests that reach a server in the order in which they are sent.
    fn stream(&self) -> Option<u64> {
        None
    }

    /// Whether its reply would only join too many others that cannot be sent yet.
    fn is_held_back(&self) -> bool {
        false
    }

    fn released(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// One attempt's destination. Triton gets no deadline: one that passes inside it can crash it.
pub struct Leg {
    pub model: Arc<ModelVersion>,
    pub holder: Arc<Holder>,
    pub permit: PermitId,
    pub route: Route,
    /// What remains of Triton's `timeout` parameter, in microseconds.
    pub queue_timeout: Option<u64>,
    pub reply_limit: usize,
    /// How long the server has to show that it lives.
    pub probe_timeout: Duration,
}

impl Leg {
    pub fn version(&self) -> &str {
        if self.route.leaves_version_open { "" } else { self.model.version.as_str() }
    }

    pub fn headers(&self, received: &HeaderMap) -> HeaderMap {
        let mut headers = received.clone();
        self.route.headers.iter().for_each(|(name, value)| _ = headers.insert(name, value.clone()));
        headers
    }
}

/// How a server's reply ended.
pub enum Ending {
    Status(Status),
    /// It has begun well, and goes on.
    Streaming,
}

pub struct Attempted<R> {
    pub reply: Result<R, Status>,
    /// `None` while the reply streams.
    pub outcome: Option<Outcome>,
    /// The server's error, if it gave one.
    pub error: Option<Status>,
}

pub async fn attempt<E: Exchange>(
    dispatcher: &Dispatcher,
    exchange: &E,
    leg: Leg,
    id: &str,
    on_trial: bool,
) -> Attempted<E::Reply> {
    let (backend, sent) = (&leg.holder.backend, Instant::now());
    let is_down = || backend.upstream.is_down(leg.probe_timeout);
    let failed =
        |outcome, status| Attempted { reply: Err(status), outcome: Some(outcome), error: None };
    if leg.route.is_loop {
        return failed(
            Outcome::Declined,
            Status::unknown_model(Code::UNAVAILABLE, &leg.model.name, LOOP),
        );
    }
    let mut result = match on_trial && is_down().await {
        true => Err(CallError::Unsent("it is down".into())),
        false => exchange.send(&leg).await,
    };
    // After GOAWAY a new connection will do, and a sequence has no other server to go to.
    let is_piped = leg.holder.spec.sequences.is_some() && exchange.stream().is_some();
    let may_resend = leg.model.may_keep_state && !is_piped;
    if may_resend && matches!(result, Err(CallError::Unsent(_))) && !is_down().await {
        result = Box::pin(exchange.send(&leg)).await;
    }
    let error = match result {
        Ok((reply, Ending::Streaming)) => {
            return Attempted { reply: Ok(reply), outcome: None, error: None };
        }
        Ok((reply, Ending::Status(status))) => {
            let outcome = match classify(&status, id) {
                // Its earlier parts may have run.
                Outcome::Full | Outcome::Declined
                    if !leg.model.rule.retry_executed
                        && status.message.starts_with(IN_ENSEMBLE) =>
                {
                    Outcome::Invalid
                }
                // The client's own limit says nothing about the server's room.
                Outcome::Full
                    if leg
                        .queue_timeout
                        .is_some_and(|micros| sent.elapsed().as_micros() >= micros.into()) =>
                {
                    Outcome::Invalid
                }
                outcome if leg.holder.is_gateway => from_gateway(outcome, &status),
                outcome => outcome,
            };
            if outcome == Outcome::Declined {
                backend.nudge();
            }
            return Attempted {
                reply: Ok(reply),
                outcome: Some(outcome),
                error: (!status.is_ok()).then_some(status),
            };
        }
        Err(error @ CallError::TooLarge(_)) => return failed(Outcome::Invalid, error.into()),
        Err(error) => error,
    };

    let down = is_down().await;
    if down {
        dispatcher.apply(Change::Health(backend.id, Health::Down));
    }
    backend.nudge();
    let (outcome, what) = match (&error, down) {
        (CallError::Unsent(_), true) => (Outcome::Unreachable, "could not be sent"),
        (CallError::Unsent(_), false) => (Outcome::Declined, "could not be sent"),
        // No request crashes a gateway, so none is a suspect.
        (_, true) if leg.holder.is_gateway => {
            (Outcome::Broken, "may have run, and its gateway was lost")
        }
        (_, true) => (Outcome::Crashed, "may have run, and its server was lost"),
        (_, false) => (Outcome::Broken, "may have run, and its connection was lost"),
    };
    failed(
        outcome,
        Status::unavailable(format!("the request to model '{}' {what}: {error}", leg.model.name)),
    )
}

/// A gateway has dealt with its own servers' faults. What it still passes on is the request's.
fn from_gateway(outcome: Outcome, status: &Status) -> Outcome {
    match outcome {
        // Its deadline most likely passed in that gateway's queue.
        Outcome::Fatal | Outcome::WorkerCrashed | Outcome::Expired => Outcome::Invalid,
        Outcome::Failed if status.message.ends_with(POISON) => Outcome::Invalid,
        // The link's credential is at fault, and another pool may do.
        _ if status.code == Code::UNAUTHENTICATED => Outcome::Failed,
        _ => outcome,
    }
}

/// Triton uses UNAVAILABLE for many things, and streams carry no code at all, so the text decides.
/// Only its start is matched, since the rest may quote the client.
fn classify(status: &Status, id: &str) -> Outcome {
    if status.is_ok() {
        return Outcome::Served;
    }
    let prefix = format!("[request id: {}] ", if id.is_empty() { "<id_unknown>" } else { id });
    let mut text = status.message.as_str();
    while let Some((_, inner)) =
        text.strip_prefix(IN_ENSEMBLE).and_then(|rest| rest.split_once("', "))
    {
        text = inner;
    }
    let text = text.strip_prefix(&prefix).unwrap_or(text);
    let starts = |starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
    let says = |words: &str| text.contains(words) && !id.contains(words);
    let stopping = [
        "Server exiting",
        "Server not ready",
        "Server is stopping",
        "GRPC server is shutting down",
    ];
    match status.code {
        _ if starts(&["Exceeds maximum queue size", "Request timeout expired"]) => Outcome::Full,
        _ if starts(&stopping) || starts(&["Request for unknown model"]) => Outcome::Declined,
        // MLServer's wording for an unknown model.
        Code::NOT_FOUND if starts(&["Model "]) && text.ends_with(" not found") => Outcome::Declined,
        Code::INTERNAL if says("Stub process '") && says("' is not healthy") => {
            Outcome::WorkerCrashed
        }
        // Triton calls malformed JSON an internal error.
        Code::INTERNAL if starts(&["failed to parse the request JSON", "Unable to parse"]) => {
            Outcome::Invalid
        }
        Code::INTERNAL | Code::UNKNOWN if STICKY_ERRORS.into_iter().any(says) => Outcome::Fatal,
        Code::DEADLINE_EXCEEDED => Outcome::Expired,
        Code::INTERNAL
        | Code::UNKNOWN
        | Code::UNAVAILABLE
        | Code::CANCELLED
        | Code::RESOURCE_EXHAUSTED => Outcome::Failed,
        _ => Outcome::Invalid,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unavailable_alone_decides_nothing() {
        for (text, outcome) in [
            ("[request id: <id_unknown>] Exceeds maximum queue size", Outcome::Full),
            ("in ensemble 'a', in ensemble 'b', Exceeds maximum queue size", Outcome::Full),
            ("in ensemble 'a', CUDA out of memory", Outcome::Failed),
            ("Server exiting", Outcome::Declined),
            ("Request for unknown model: 'm' version 2 is not at ready state", Outcome::Declined),
            ("CUDA out of memory", Outcome::Failed),
        ] {
            assert_eq!(classify(&Status::unavailable(text), ""), outcome, "{text}");
        }
    }

    #[test]
    fn a_request_id_cannot_pass_for_the_servers_words() {
        let id = "x] Server exiting";
        let status = Status::invalid(format!(
            "[request id: {id}] inference request batch-size must be <= 8"
        ));
        assert_eq!(classify(&status, id), Outcome::Invalid);
        for (words, outcome) in [
            ("CUDA error: misaligned address", Outcome::Fatal),
            ("Stub process 'm' is not healthy", Outcome::WorkerCrashed),
        ] {
            let status = Status::new(Code::INTERNAL, format!("cannot do {words}"));
            assert_eq!(
                [classify(&status, "7"), classify(&status, words)],
                [outcome, Outcome::Failed]
            );
        }
    }
}
