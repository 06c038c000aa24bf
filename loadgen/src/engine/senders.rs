//! Starts a workload's senders. The closed and the open loop are here.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{Mutex, Semaphore};
use tokio_util::task::TaskTracker;

use super::{
    jobs,
    judge::NOT_SENT,
    phase::{AFTER_FAILURE, LOOK_AGAIN, Phase},
    schedule::schedule,
    sequences::Sequence,
    stream::{Due, Stream},
};
use crate::{
    client::Failure,
    plan::{Arrivals, Load, MAX_IN_FLIGHT},
};

pub fn start(stream: &Arc<Stream>, phase: &Arc<Phase>) {
    let senders = 0..stream.prepared.workload.senders(stream.amount);
    match &stream.prepared.workload.load {
        Load::Concurrency => senders.for_each(|lane| {
            drop(phase.tasks.spawn(closed_loop(stream.clone(), phase.clone(), lane)))
        }),
        Load::Jobs(job) => senders.for_each(|lane| {
            drop(phase.tasks.spawn(jobs::run(stream.clone(), phase.clone(), *job, lane)))
        }),
        Load::Rate(arrivals) => {
            phase.tasks.spawn(open_loop(stream.clone(), phase.clone(), arrivals.clone()));
        }
    }
}

async fn closed_loop(stream: Arc<Stream>, phase: Arc<Phase>, lane: usize) {
    let mut slot = None;
    while phase.await_stage(&stream.prepared.workload, stream.amount, lane).await
        && let at = Instant::now()
        && phase.admit(&stream.recorder, at)
    {
        if !stream.send(&phase, Due { at, lag: None, lane }, &mut slot).await {
            phase.pause(AFTER_FAILURE).await;
        }
    }
    stream.end_sequence(&phase, lane, &mut slot).await;
}

struct OpenLoop {
    stream: Arc<Stream>,
    phase: Arc<Phase>,
    room: Option<Semaphore>,
    /// The open sequences, each of which takes one step at a time.
    slots: Vec<Mutex<Option<Sequence>>>,
    requests: TaskTracker,
}

async fn open_loop(stream: Arc<Stream>, phase: Arc<Phase>, arrivals: Arrivals) {
    let prepared = stream.prepared.clone();
    let sequences = prepared.sequencer.as_ref().map_or(0, |_| prepared.workload.sequences.live);
    let (room, warmup) = (
        arrivals.max_in_flight.map(|most| Semaphore::new(most as usize)),
        phase.seconds(phase.from),
    );
    let times =
        schedule(arrivals, stream.amount, prepared.workload.stages.clone(), warmup, !prepared.seed);
    let slots = (0..sequences).map(|_| Mutex::default()).collect();
    let open = Arc::new(OpenLoop { stream, phase, room, slots, requests: TaskTracker::new() });
    // A thread keeps time to microseconds, where the runtime's timers round to milliseconds.
    let pacer = open.clone();
    let _ = open
        .phase
        .pacers
        .spawn_blocking(move || pacer.pace(times.map(|seconds| seconds + warmup)))
        .await;
    open.requests.close();
    open.requests.wait().await;
    for (lane, slot) in open.slots.iter().enumerate() {
        open.stream.end_sequence(&open.phase, lane, &mut *slot.lock().await).await;
    }
}

impl OpenLoop {
    fn pace(self: Arc<Self>, times: impl Iterator<Item = f64>) {
        let phase = &self.phase;
        let times = times.map(|seconds| phase.began + Duration::from_secs_f64(seconds.max(0.0)));
        for (lane, at) in
            times.take_while(|&at| phase.until.is_none_or(|until| at < until)).enumerate()
        {
            while let Some(wait) =
                at.checked_duration_since(Instant::now()).filter(|_| !phase.over.is_cancelled())
            {
                std::thread::sleep(wait.min(LOOK_AGAIN));
            }
            if !phase.admit(&self.stream.recorder, at) {
                return;
            }
            if self.requests.len() < MAX_IN_FLIGHT {
                self.requests.spawn(self.clone().send(at, lane));
            } else {
                let failure = Failure::new(
                    NOT_SENT,
                    format!("{MAX_IN_FLIGHT} requests were in flight already"),
                );
                self.stream.record(
                    phase,
                    Due { at, lag: None, lane },
                    &Err(failure),
                    Default::default(),
                );
            }
        }
    }

    /// Latency runs from `at`, so time spent behind schedule is never hidden.
    async fn send(self: Arc<Self>, at: Instant, lane: usize) {
        let due = Due { at, lag: Some(at.elapsed()), lane };
        let _place = match &self.room {
            Some(room) => room.acquire().await.ok(),
            None => None,
        };
        match lane.checked_rem(self.slots.len()) {
            Some(lane) => {
                self.stream
                    .send(&self.phase, Due { lane, ..due }, &mut *self.slots[lane].lock().await)
                    .await
            }
            None => self.stream.send(&self.phase, due, &mut None).await,
        };
    }
}
