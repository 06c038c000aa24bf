//! One workload during one level: its connections, and the sending of a single request.

use std::{
    borrow::Cow,
    num::Saturating,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{
    Leftovers, Prepared,
    phase::Phase,
    recorder::{Recorder, Success, Timing},
    sequences::{Sequence, SequenceStep},
};
use crate::{
    client::{Answer, Client, Failure, Request},
    output::export::{Export, Exported},
    result::tally::Finished,
};

/// The cause of replies that differ from the expected outputs.
pub const WRONG_OUTPUT: &str = "wrong output";

/// With the rows that were sent.
type Outcome = Result<(Answer, u32), Failure>;

fn was_answered(result: &Outcome) -> bool {
    result.as_ref().err().is_none_or(|failure| failure.cause == WRONG_OUTPUT)
}

fn timeout_failure() -> Failure {
    Failure::new("timeout", "no reply within the timeout")
}

pub struct Stream {
    pub prepared: Arc<Prepared>,
    /// Requests in flight, requests a second or jobs.
    pub amount: f64,
    /// One, or one for each job.
    pub clients: Vec<Client>,
    /// For each job, whether its start-up calls succeeded.
    pub job_starts: Vec<tokio::sync::OnceCell<Result<(), (Failure, Duration)>>>,
    pub recorder: Mutex<Recorder>,
    pub export: Option<Arc<Export>>,
    pub numbers: AtomicU64,
    pub leftovers: Leftovers,
    pub _registered: TaskTrackerToken,
}

/// A request that is due, and counts as in flight.
#[derive(Clone, Copy)]
pub struct Due {
    pub at: Instant,
    pub lag: Option<Duration>,
    /// Callers with the same lane share a client, and a gRPC connection.
    pub lane: usize,
}

impl Stream {
    pub fn client(&self, lane: usize) -> &Client {
        &self.clients[lane % self.clients.len()]
    }

    /// Sends a request and records how it ended. Returns whether it succeeded.
    pub async fn send(
        self: &Arc<Self>,
        phase: &Phase,
        due: Due,
        slot: &mut Option<Sequence>,
    ) -> bool {
        let timeout = self.prepared.workload.target.timeout;
        let is_late = || timeout.is_some_and(|timeout| due.at.elapsed() >= *timeout);
        let unanswered = || match is_late() {
            true => Err(timeout_failure()),
            false => Err(phase.cut_short("no reply had come when the run ended")),
        };
        // It may have waited for its turn, and would be sent only to be cancelled.
        if is_late() || phase.abandoned.is_cancelled() {
            self.record(phase, due, &unanswered(), Exported::default());
            return false;
        }
        let step = self.prepared.sequencer.as_ref().map(|sequencer| sequencer.step(slot, false));
        let exported = Exported { sequence_id: step.as_ref().map(|step| step.id) };
        let mut call = Box::pin(self.clone().call(due.lane, step));
        let timed_out = async {
            match timeout {
                Some(timeout) => tokio::time::sleep_until((due.at + *timeout).into()).await,
                None => std::future::pending().await,
            }
        };
        let result = tokio::select! {
            biased;
            result = &mut call => result,
            () = timed_out => Err(timeout_failure()),
            () = phase.abandoned.cancelled() => {
                self.record(phase, due, &unanswered(), exported);
                let rest = self.clone().leave(call, due.lane, slot.take(), phase.abandoned.clone());
                phase.finish_despite_stop(rest).await;
                return false;
            }
        };
        drop(call);
        self.free_finished_sequence(slot, &result);
        // A late thread finds the reply and the timer ready together.
        let result = if is_late() { Err(timeout_failure()) } else { result };
        self.record(phase, due, &result, exported);
        if !was_answered(&result) {
            // The server may not have seen its start, so what follows could fail too.
            self.end_sequence(phase, due.lane, slot).await;
        }
        result.is_ok()
    }

    /// Lets a call that no longer counts come to its end, and then its sequence.
    async fn leave(
        self: Arc<Self>,
        call: impl Future<Output = Outcome>,
        lane: usize,
        mut slot: Option<Sequence>,
        abandoned: CancellationToken,
    ) {
        if let Some(result) = self.leftovers.let_end(call).await {
            self.free_finished_sequence(&mut slot, &result);
        }
        if slot.is_some() {
            Box::pin(self.send_last_step(lane, slot, abandoned)).await;
        }
    }

    fn free_finished_sequence(&self, slot: &mut Option<Sequence>, result: &Outcome) {
        if let Some(sequencer) = &self.prepared.sequencer
            && was_answered(result)
        {
            sequencer.end(&mut slot.take_if(|sequence| sequence.is_all_sent()));
        }
    }

    /// Sends an open sequence's last step, unmeasured, so that the server frees its place.
    pub async fn end_sequence(
        self: &Arc<Self>,
        phase: &Phase,
        lane: usize,
        slot: &mut Option<Sequence>,
    ) {
        if slot.is_some() {
            let (slot, abandoned) = (slot.take(), phase.abandoned.clone());
            phase.finish_despite_stop(self.clone().send_last_step(lane, slot, abandoned)).await;
        }
    }

    async fn send_last_step(
        self: Arc<Self>,
        lane: usize,
        mut slot: Option<Sequence>,
        abandoned: CancellationToken,
    ) {
        let Prepared { workload, sequencer: Some(sequencer), .. } = &*self.prepared else { return };
        let mut call = pin!(self.clone().call(lane, Some(sequencer.step(&mut slot, true))));
        let timeout = workload.target.timeout.map_or(Duration::MAX, |timeout| *timeout);
        tokio::select! {
            _ = &mut call => {}
            _ = tokio::time::timeout(timeout, abandoned.cancelled()) => {
                self.leftovers.let_end(call).await;
            }
        }
        sequencer.end(&mut slot);
    }

    async fn call(self: Arc<Self>, lane: usize, step: Option<SequenceStep>) -> Outcome {
        let Prepared { workload, source, .. } = &*self.prepared;
        let mut parameters = Cow::from(&workload.parameters);
        if let Some(step) = &step {
            parameters.to_mut().extend_from_slice(&step.parameters);
        }
        let request = Request {
            model: &workload.model,
            version: &workload.version,
            id_prefix: workload.id_prefix.as_deref(),
            number: self.numbers.fetch_add(1, Relaxed),
            parameters: &parameters,
            inputs: source.next(step.as_ref().and_then(|step| step.data)),
            is_decoupled: source.model.is_decoupled,
            keeps_times: self.export.is_some(),
        };
        let answer = self.client(lane).infer(&request, lane).await?;
        source
            .check(&request.inputs, &answer.outputs)
            .map_err(|text| Failure::new(WRONG_OUTPUT, text))?;
        Ok((answer, request.inputs.rows))
    }

    pub fn record(&self, phase: &Phase, due: Due, result: &Outcome, exported: Exported) {
        let now = Instant::now();
        let outcome = result.as_ref().map(|(answer, rows)| Success {
            before_send: answer.sent - due.at,
            after_receive: now - answer.received,
            first_response: answer.response_times.first().map(|&first| first - due.at),
            server_timing: answer
                .server_timing
                .as_ref()
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default(),
            counts: Finished {
                requests: Saturating(1),
                items: Saturating((*rows).into()),
                responses: Saturating(answer.responses),
                events: Saturating(0),
                sent_bytes: Saturating(answer.request_bytes as u64),
                received_bytes: Saturating(answer.reply_bytes as u64),
            },
        });
        let mut recorder = self.recorder.lock();
        recorder.record(Timing {
            due: phase.seconds(due.at),
            latency: now - due.at,
            lag: due.lag,
            outcome,
        });
        drop(recorder);
        if let Some(export) = &self.export {
            export.add(
                &self.prepared.workload.name,
                due.at,
                now,
                result.as_ref().map(|(answer, _)| answer),
                exported,
            );
        }
    }
}
