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

use crate::upstream::{Backend, Cargo, Messages, Replies, Rpc, Streamed, next_reply};

/// How often a pipe that hears nothing checks whether anybody still waits.
const LOOK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pipes(Mutex<HashMap<ServerId, Pipe>>);

/// It lasts while it has steps out, and the scheduler bounds those.
#[derive(Default)]
struct Pipe {
    /// `None` until its stream is being opened.
    more: Option<mpsc::UnboundedSender<Step>>,
    unanswered: VecDeque<(Step, Waiter)>,
}

type Step = (Rope, Option<Cargo>);
type Waiter = oneshot::Sender<Result<Reply, CallError>>;

impl Pipes {
    /// The step has its place in the order when this returns.
    pub fn send(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        call: Rpc,
    ) -> impl Future<Output = Result<Reply, CallError>> + use<> {
        let (waiter, reply) = oneshot::channel();
        let (mut pipes, step) = (self.0.lock(), (call.framed.clone(), call.cargo.clone()));
        let pipe = pipes.entry(backend.id).or_insert_with(|| {
            tokio::spawn(self.clone().run(backend.clone(), call));
            Pipe::default()
        });
        pipe.more.iter().for_each(|more| _ = more.send(step.clone()));
        pipe.unanswered.push_back((step, waiter));
        async {
            reply.await.unwrap_or_else(|_| Err(CallError::Broken("the stream was given up".into())))
        }
    }

    /// All steps after the first, for a new stream.
    fn rewind(&self, server: ServerId) -> Messages {
        let (more, mut steps) = mpsc::unbounded_channel();
        if let Some(pipe) = self.0.lock().get_mut(&server) {
            pipe.unanswered.iter().skip(1).for_each(|(step, _)| _ = more.send(step.clone()));
            pipe.more = Some(more);
        }
        stream::poll_fn(move |cx| steps.poll_recv(cx)).boxed()
    }

    async fn run(self: Arc<Self>, backend: Arc<Backend>, first: Rpc) {
        let open = |first| backend.upstream.stream(first, Some(self.rewind(backend.id)));
        let relay = async {
            let replies = match open(first.clone()).await {
                // After GOAWAY a new connection will do. Sent again one by one, steps could swap.
                Err(CallError::Unsent(_)) => open(first).await,
                opened => opened,
            };
            self.relay(backend.id, replies?).await
        };
        let ended = tokio::select! {
            ended = relay => ended,
            () = self.abandoned(backend.id) => Ok(Some(Status::OK)),
        };
        let Some(ended) = ended.transpose() else { return };
        let pipe = self.0.lock().remove(&backend.id);
        for (_, waiter) in pipe.into_iter().flat_map(|pipe| pipe.unanswered) {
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
            if let Some((_, waiter)) = pipe.get_mut().unanswered.pop_front() {
                let _ =
                    waiter.send(Ok(Reply { framed: frame(message, false), ..Status::OK.into() }));
            }
            if pipe.get().unanswered.is_empty() {
                pipe.remove();
                return Ok(None);
            }
        }
    }

    async fn abandoned(&self, server: ServerId) {
        let is_awaited = |pipe: &Pipe| pipe.unanswered.iter().any(|(_, it)| !it.is_closed());
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if !self.0.lock().get(&server).is_some_and(is_awaited) {
                return;
            }
        }
    }
}
