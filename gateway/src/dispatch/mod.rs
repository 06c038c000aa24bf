//! Takes a scanned request through the scheduler to a server, and tries again as told.
//! Every protocol passes here; they differ only in their [`Exchange`].

mod flight;
mod outcome;
mod report;
mod trace;

use std::{hash::BuildHasher, sync::Arc, time::Duration};

pub use flight::Flight;
use flight::Landing;
pub use outcome::Ending;
pub use report::Report;
use tidegate_protos::{
    Code, Status,
    grpc::CallError,
    scan::{RequestHead, SequenceId},
};
use tidegate_scheduler::{Affinity, Pools, Refusal, Request, Step};
use tokio::time::Instant;
pub use trace::Tracer;

use crate::{
    base::{
        names::{Fate, Transport},
        secrets::digest,
    },
    catalog::{Holder, ModelVersion},
    client::Client,
    control,
    telemetry::Span,
};

/// How often a request looks its model up again because the version has gone meanwhile.
const LOOKUPS: u32 = 4;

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

    /// Whether its reply would only join too many others that cannot be sent yet.
    fn is_held_back(&self) -> bool {
        false
    }

    fn released(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// One attempt's destination, and what is left of the request's time.
pub struct Leg {
    pub model: Arc<ModelVersion>,
    pub holder: Arc<Holder>,
    pub timeout: Option<Duration>,
    /// What remains of Triton's `timeout` parameter, in microseconds.
    pub queue_timeout: Option<u64>,
    pub reply_limit: usize,
}

pub struct Job {
    pub head: RequestHead,
    pub bytes: usize,
    pub transport: Transport,
    /// When its headers came, from which `timeout` counts.
    pub began: Instant,
    pub timeout: Option<Duration>,
    /// Set if it is traced.
    pub span: Option<Box<Span>>,
}

pub struct Handled<E: Exchange> {
    pub reply: Result<E::Reply, Failure>,
    /// Accounts for the request when it is dropped.
    pub report: Report,
    /// Holds the capacity of a reply that is still streaming.
    pub flight: Option<Flight<E>>,
}

/// The gateway's own error.
pub struct Failure {
    pub status: Status,
    /// Whether the request got as far as the queue.
    pub admitted: bool,
}

pub async fn serve<E: Exchange>(client: &Client, job: Job, exchange: E) -> Handled<E> {
    let mut report = Report::new(client, job);
    let (exchange, mut lookups) = (Arc::new(exchange), 0);
    let (reply, flight) = loop {
        let model = match admit(client, &report.job.head) {
            Ok(model) => model,
            Err(status) => break (Err(Failure { status, admitted: false }), None),
        };
        let request = describe(client, &model, &report);
        // A client that takes no replies gets no more of them. Steps must not be reordered.
        let gate = request.step.is_none().then_some(&*client.account);
        report.model = Some(model.clone());
        if gate.is_some_and(|account| account.is_clogged() || exchange.is_held_back())
            && let Err(why) = Box::pin(wait_for_client(client, &*exchange, &report)).await
        {
            break (Err(Failure { status: report.explain(why), admitted: true }), None);
        }
        let shared_step = client
            .gateway
            .replicas
            .as_ref()
            .and_then(|replicas| Some((replicas, request.step.clone()?)));
        let (turn, is_pinned) = match &shared_step {
            Some((replicas, step)) => {
                Some(Box::pin(replicas.before_step(&client.gateway, &model, step)).await).unzip()
            }
            None => (None, None),
        };
        let mut flight = Flight::new(client, model, request, exchange.clone());
        drop(turn);
        let landing = flight.land(&mut report, gate).await;
        if let (Some((replicas, step)), Some(model), Some((holder, _))) =
            (&shared_step, &report.model, &report.attempt)
        {
            let has_state = report.fate == Fate::Ok || step.start && report.fate == Fate::Error;
            // A pin that names no server tells every replica that the state is gone.
            let is_lost = matches!(landing, Landing::Refused(Refusal::SequenceLost));
            let held_by =
                if is_lost { Some("") } else { has_state.then_some(holder.backend.name.as_str()) };
            Box::pin(replicas.after_step(
                model,
                step,
                held_by,
                is_pinned == Some(true) && !is_lost,
            ))
            .await;
        }
        let status = match landing {
            Landing::Answered(reply) => break (Ok(reply), None),
            Landing::Streaming(reply) => break (Ok(reply), Some(flight)),
            Landing::Clogged => continue,
            Landing::Refused(Refusal::NoModel) if lookups < LOOKUPS => {
                lookups += 1;
                continue;
            }
            Landing::Refused(why) => report.explain(why),
            Landing::Failed(status) => status,
        };
        break (Err(Failure { status, admitted: true }), None);
    };
    match &reply {
        Ok(reply) => report.reply_bytes = E::size_of(reply),
        Err(failure) => report.refused(&failure.status),
    }
    Handled { reply, report, flight }
}

/// Waits until earlier replies have made room for this one, or the request's time is up.
async fn wait_for_client(
    client: &Client,
    exchange: &impl Exchange,
    report: &Report,
) -> Result<(), Refusal> {
    let room = async {
        exchange.released().await;
        client.account.unclogged().await;
    };
    let start_by =
        report.queue_timeout().map(|timeout| (report.arrived, timeout, Refusal::QueueTimeout));
    let finish_by =
        report.job.timeout.map(|timeout| (report.job.began, timeout, Refusal::Deadline));
    let left = start_by
        .into_iter()
        .chain(finish_by)
        .map(|(since, timeout, why)| (timeout.saturating_sub(since.elapsed()), why));
    let (left, why) =
        left.min_by_key(|&(left, _)| left).unwrap_or((Duration::MAX, Refusal::Deadline));
    tokio::time::timeout(left, room).await.map_err(|_| why)
}

fn admit(client: &Client, head: &RequestHead) -> Result<Arc<ModelVersion>, Status> {
    let model = client.view().resolve(&head.model, &head.version)?.clone();
    match head.uses_shared_memory {
        true => Err(control::no_shared_memory()),
        false => Ok(model),
    }
}

fn describe(client: &Client, model: &ModelVersion, report: &Report) -> Request {
    let (head, dispatcher) = (&report.job.head, &client.gateway.dispatcher);
    let rows =
        head.rows.filter(|_| model.has_batch_dimension).unwrap_or(1).clamp(1, u32::MAX.into())
            as u32;
    let step = head.sequence_id.as_ref().filter(|_| model.may_keep_state).map(|id| {
        let (kind, id) = match id {
            SequenceId::Number(number) => ("number", number.to_string()),
            SequenceId::Text(text) => ("text", text.clone()),
        };
        // By names, so that every replica has the same key.
        let key = digest(
            format!("{:?}", (&client.tenant.name, &model.name, model.version.as_str(), kind, id))
                .as_bytes(),
        );
        Step { key: key.into(), start: head.sequence_start, end: head.sequence_end }
    });
    let priority = Some(head.priority).filter(|&priority| priority > 0);
    Request {
        model: model.id,
        rows,
        size: if model.has_variable_shapes { head.elements as f64 } else { rows.into() },
        tenant: client.tenant.id,
        caller: foldhash::quality::FixedState::default().hash_one(client.address.ip()),
        priority: priority.or(model.description().default_priority()).unwrap_or(u64::MAX),
        start_by: report.queue_timeout().map(|timeout| dispatcher.time(report.arrived) + timeout),
        finish_by: report.job.timeout.map(|timeout| dispatcher.time(report.job.began) + timeout),
        affinity: combine(
            model.rule.affinity,
            client.endpoint.load().affinity,
            client.tenant.rules.load().pools,
        ),
        repeatable: model.rule.retry_executed,
        step,
    }
}

/// All confinements hold. Preferences are joined where they agree, and else the model's wins.
fn combine(model: Affinity, endpoint: Affinity, tenant: Pools) -> Affinity {
    let allowed = (model.allowed & endpoint.allowed & tenant).0;
    let choices =
        [model.preferred.0 & endpoint.preferred.0, model.preferred.0, endpoint.preferred.0];
    let preferred = choices.into_iter().find(|pools| pools & allowed != 0).unwrap_or(allowed);
    Affinity { allowed: Pools(allowed), preferred: Pools(preferred), ..model }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Failure { status, admitted: false }
    }
}

pub fn lost_in_mid_reply(error: &CallError) -> Status {
    Status::unavailable(format!("the server was lost in mid-reply: {error}"))
}

fn deadline_exceeded(message: String) -> Status {
    Status::new(Code::DEADLINE_EXCEEDED, message)
}
