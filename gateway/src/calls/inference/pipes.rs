//! The steps that one client stream has on one server share a backend stream. Triton takes them in
//! order and answers them in order, so none need wait for the reply to the one before.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tidegate_protos::{
    Rope, Status,
    grpc::{CallError, Reply, frame},
};
use tidegate_scheduler::ServerId;
use tokio::sync::{mpsc, oneshot};

use crate::upstream::{Backend, Cargo, Replies, Rpc, Streamed, next_reply};

/// How often a pipe that hears nothing checks whether anybody still waits.
const LOOK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pipes(Mutex<HashMap<ServerId, Pipe>>);

/// It lasts while it has steps out, and the scheduler bounds those.
struct Pipe {
    steps: mpsc::UnboundedSender<(Rope, Option<Cargo>)>,
    waiters: VecDeque<oneshot::Sender<Result<Reply, CallError>>>,
}

impl Pipes {
    /// The step has its place in the order when this returns.
    pub fn send(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        call: Rpc,
    ) -> impl Future<Output = Result<Reply, CallError>> + use<> {
        let (waiter, reply) = oneshot::channel();
        match self.0.lock().entry(backend.id) {
            Entry::Occupied(mut pipe) => {
                let _ = pipe.get().steps.send((call.framed, call.cargo));
                pipe.get_mut().waiters.push_back(waiter);
            }
            Entry::Vacant(place) => {
                let (steps, more) = mpsc::unbounded_channel();
                place.insert(Pipe { steps, waiters: [waiter].into() });
                tokio::spawn(self.clone().run(backend.clone(), call, more));
            }
        }
        async {
            reply.await.unwrap_or_else(|_| Err(CallError::Broken("the stream was given up".into())))
        }
    }

    async fn run(
        self: Arc<Self>,
        backend: Arc<Backend>,
        call: Rpc,
        mut more: mpsc::UnboundedReceiver<(Rope, Option<Cargo>)>,
    ) {
        let more = stream::poll_fn(move |cx| more.poll_recv(cx)).boxed();
        let relay = async {
            self.relay(backend.id, backend.upstream.stream(call, Some(more)).await?).await
        };
        let ended = tokio::select! {
            ended = relay => ended,
            () = self.abandoned(backend.id) => Ok(Some(Status::OK)),
        };
        let Some(ended) = ended.transpose() else { return };
        for waiter in self.0.lock().remove(&backend.id).into_iter().flat_map(|pipe| pipe.waiters) {
            let _ = waiter.send(ended.clone().map(Reply::from));
        }
    }

    /// Returns the stream's status if it ends before all steps are answered.
    async fn relay(
        &self,
        server: ServerId,
        mut replies: Replies,
    ) -> Result<Option<Status>, CallError> {
        loop {
            let message = match next_reply(&mut replies).await? {
                Streamed::Message(message) => message,
                Streamed::End(end) => return Ok(Some(end.status)),
            };
            let mut pipes = self.0.lock();
            let Entry::Occupied(mut pipe) = pipes.entry(server) else { return Ok(None) };
            if let Some(waiter) = pipe.get_mut().waiters.pop_front() {
                let _ =
                    waiter.send(Ok(Reply { framed: frame(message, false), ..Status::OK.into() }));
            }
            if pipe.get().waiters.is_empty() {
                pipe.remove();
                return Ok(None);
            }
        }
    }

    async fn abandoned(&self, server: ServerId) {
        let is_awaited = |pipe: &Pipe| pipe.waiters.iter().any(|waiter| !waiter.is_closed());
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if !self.0.lock().get(&server).is_some_and(is_awaited) {
                return;
            }
        }
    }
}
