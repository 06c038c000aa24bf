//! Takes a request through the scheduler to a server, and tries again as told. Every protocol
//! passes here; they differ only in their [`Exchange`].

mod attempt;
mod flight;
mod grpc;
mod http;
mod pipes;
mod refusal;
mod request;
mod route;
mod stream;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use self::{
    attempt::Exchange,
    flight::{Flight, Landing},
};
pub use self::{
    grpc::{GrpcCall, unparsable},
    http::{HttpCall, Payload},
    pipes::Pipes,
    stream::{Order, Position, StreamRequest},
};
use tidegate_protos::{Status, scan::RequestHead};
use tidegate_scheduler::{Pools, Refusal, Request};

pub use crate::services::records::SERVER_TIMING;
use crate::{
    base::{config::Config, live::Live, names::Fate},
    calls::{caller::Caller, control::no_shared_memory},
    services::{
        catalog::{Catalog, ModelVersion},
        dispatch::Dispatcher,
        records::{Job, Record, Recorder},
        replicas::Replicas,
        tenants::{Aliases, Roster},
    },
};

/// How often a request looks its model up again because the version has gone meanwhile.
const LOOKUPS: u32 = 4;

pub struct Inference {
    pub config: Live<Config>,
    pub catalog: Live<Catalog>,
    pub dispatcher: Arc<Dispatcher>,
    pub roster: Arc<Roster>,
    pub recorder: Arc<Recorder>,
    pub replicas: Option<Arc<Replicas>>,
    pub aliases: Aliases,
}

struct Handled<E: Exchange> {
    reply: Result<E::Reply, Failure>,
    record: Record,
    /// Holds the capacity of a reply that is still streaming.
    flight: Option<Flight<E>>,
}

/// The gateway's own error.
struct Failure {
    status: Status,
    /// Whether the request got as far as the queue.
    is_admitted: bool,
}

impl Failure {
    fn admitted(status: Status) -> Failure {
        Failure { status, is_admitted: true }
    }
}

impl Inference {
    async fn serve<E: Exchange>(
        self: &Arc<Self>,
        caller: &Caller,
        job: Job,
        exchange: E,
    ) -> Handled<E> {
        let mut record = Record::new(self.recorder.clone(), caller.tenant.clone(), job);
        let (exchange, mut lookups) = (Arc::new(exchange), 0);
        let (reply, flight) = loop {
            let (model, pools) = match self.admit(caller, &record.job.head) {
                Ok(admitted) => admitted,
                Err(status) => break (Err(Failure { status, is_admitted: false }), None),
            };
            record.model = Some(model.clone());
            let request = request::describe(
                caller,
                &model,
                pools,
                &record,
                &self.dispatcher,
                exchange.stream(),
            );
            // A client that takes no replies gets no more of them. Steps must not be reordered.
            let reader = request.step.is_none().then_some(&*caller.account);
            if reader.is_some_and(|account| account.is_clogged() || exchange.is_held_back())
                && let Err(why) = Box::pin(wait_for_reader(caller, &*exchange, &record)).await
            {
                break (Err(Failure::admitted(self.explain(&record, why))), None);
            }
            let (flight, landing) = match &self.replicas {
                Some(replicas) if request.step.is_some() => {
                    Box::pin(self.fly_shared_step(
                        replicas,
                        caller,
                        model,
                        request,
                        &exchange,
                        &mut record,
                    ))
                    .await
                }
                _ => {
                    let mut flight = Flight::new(self, caller, model, request, exchange.clone());
                    let landing = flight.land(&mut record, reader).await;
                    (flight, landing)
                }
            };
            let status = match landing {
                Landing::Answered(reply) => break (Ok(reply), None),
                Landing::Streaming(reply) => break (Ok(reply), Some(flight)),
                Landing::Clogged => continue,
                Landing::Refused(Refusal::NoModel) if lookups < LOOKUPS => {
                    lookups += 1;
                    continue;
                }
                Landing::Refused(why) => self.explain(&record, why),
                Landing::Failed(status) => status,
            };
            break (Err(Failure::admitted(status)), None);
        };
        match &reply {
            Ok(reply) => record.reply_bytes = E::size_of(reply),
            Err(failure) => record.refused(&failure.status),
        }
        Handled { reply, record, flight }
    }

    fn admit(
        &self,
        caller: &Caller,
        head: &RequestHead,
    ) -> Result<(Arc<ModelVersion>, Pools), Status> {
        let view = caller.view(&self.catalog);
        let model = view.resolve(&head.model, &head.version)?.clone();
        if head.uses_shared_memory { Err(no_shared_memory()) } else { Ok((model, view.pools)) }
    }

    /// A sequence's other steps may come to other replicas, which must learn where it lives.
    async fn fly_shared_step<E: Exchange>(
        self: &Arc<Self>,
        replicas: &Replicas,
        caller: &Caller,
        model: Arc<ModelVersion>,
        request: Request,
        exchange: &Arc<E>,
        record: &mut Record,
    ) -> (Flight<E>, Landing<E::Reply>) {
        let step = request.step.clone().expect("only steps come here");
        let (in_order, is_pinned) = replicas.before_step(&model, &step).await;
        let mut flight = Flight::new(self, caller, model.clone(), request, exchange.clone());
        drop(in_order);
        let landing = flight.land(record, None).await;
        if let Some((holder, _)) = &record.attempt {
            let has_state = record.fate == Fate::Ok || step.start && record.fate == Fate::Error;
            // A pin that names no server tells every replica that the state is gone.
            let is_lost = matches!(landing, Landing::Refused(Refusal::SequenceLost));
            let held_by =
                if is_lost { Some("") } else { has_state.then_some(holder.backend.name.as_str()) };
            replicas.after_step(&model, &step, held_by, is_pinned && !is_lost).await;
        }
        (flight, landing)
    }
}

/// Waits until earlier replies have made room for this one, or the request's time is up.
async fn wait_for_reader(
    caller: &Caller,
    exchange: &impl Exchange,
    record: &Record,
) -> Result<(), Refusal> {
    let room = async {
        exchange.released().await;
        caller.account.unclogged().await;
    };
    let start_by =
        record.queue_timeout().map(|timeout| (record.arrived, timeout, Refusal::QueueTimeout));
    let finish_by =
        record.job.timeout.map(|timeout| (record.job.began, timeout, Refusal::Deadline));
    let left = start_by
        .into_iter()
        .chain(finish_by)
        .map(|(since, timeout, why)| (timeout.saturating_sub(since.elapsed()), why));
    let (left, why) =
        left.min_by_key(|&(left, _)| left).unwrap_or((Duration::MAX, Refusal::Deadline));
    tokio::time::timeout(left, room).await.map_err(|_| why)
}
