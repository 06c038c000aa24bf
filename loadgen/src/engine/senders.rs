//! The three kinds of load: a closed loop, an open loop, and jobs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::sync::{Mutex, Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    judge::NOT_SENT,
    schedule::schedule,
    sequences::Sequence,
    stream::{Due, Stream},
};
use crate::{
    client::Failure,
    plan::{Arrivals, Job, Load, MAX_IN_FLIGHT},
};

/// How often a sender that its stages keep idle looks again, and the pacer checks for the end.
const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// A refused connection fails at once, and a closed loop would otherwise spin.
const AFTER_FAILURE: Duration = Duration::from_millis(1);

/// The runtime's timers are this late even when it is idle.
const TIMER_ROUNDING: Duration = Duration::from_millis(2);

/// A stretch of load, shared by all workloads.
pub struct Phase {
    pub began: Instant,
    /// The end of the warm-up.
    pub from: Instant,
    pub until: Option<Instant>,
    /// Requests still to send after the warm-up, if they are counted.
    pub quota: Option<AtomicU64>,
    /// Nothing more is sent.
    pub over: CancellationToken,
    /// Nothing more is awaited.
    pub abandoned: CancellationToken,
    pub tasks: TaskTracker,
    pub pacers: TaskTracker,
}

impl Phase {
    pub fn seconds(&self, at: Instant) -> f64 {
        (at - self.began).as_secs_f64()
    }

    /// Whether a request that is due at this time is to be sent. If so, it is in flight from now.
    fn admit(&self, stream: &Stream, due: Instant) -> bool {
        if self.over.is_cancelled() || self.until.is_some_and(|until| due >= until) {
            return false;
        }
        if let Some(quota) = self.quota.as_ref().filter(|_| due >= self.from) {
            match quota.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
                Ok(1) => self.over.cancel(),
                Ok(_) => {}
                Err(_) => return false,
            }
        }
        stream.recorder.lock().in_flight += 1;
        true
    }

    /// Returns whether load goes on.
    async fn pause(&self, span: Duration) -> bool {
        self.over.run_until_cancelled(tokio::time::sleep(span)).await.is_some()
    }

    /// Waits until the stages call for sender number `index`. Returns whether load goes on.
    async fn await_stage(&self, stream: &Stream, index: usize) -> bool {
        let stages = &stream.prepared.workload.stages;
        while index as f64 + 0.5 > stream.amount * stages.factor(self.from.elapsed().as_secs_f64())
        {
            if !self.pause(LOOK_AGAIN * (1 + stream.amount as u32 / 500)).await {
                return false;
            }
        }
        true
    }
}

pub fn start(stream: &Arc<Stream>, phase: &Arc<Phase>) {
    let senders = 0..stream.prepared.workload.senders(stream.amount);
    match &stream.prepared.workload.load {
        Load::Concurrency => senders.for_each(|lane| {
            drop(phase.tasks.spawn(closed_loop(stream.clone(), phase.clone(), lane)))
        }),
        Load::Jobs(job) => {
            for (lane, thread) in
                senders.flat_map(|lane| (0..job.threads).map(move |thread| (lane, thread)))
            {
                phase.tasks.spawn(job_thread(stream.clone(), phase.clone(), *job, lane, thread));
            }
        }
        Load::Rate(arrivals) => {
            phase.tasks.spawn(open_loop(stream.clone(), phase.clone(), arrivals.clone()));
        }
    }
}

async fn closed_loop(stream: Arc<Stream>, phase: Arc<Phase>, lane: usize) {
    let mut slot = None;
    while phase.await_stage(&stream, lane).await
        && let at = Instant::now()
        && phase.admit(&stream, at)
    {
        if !stream.send(&phase, Due { at, lag: None, lane }, &mut slot).await {
            phase.pause(AFTER_FAILURE).await;
        }
    }
    stream.end_sequence(&phase, lane, &mut slot).await;
}

/// Makes a job's start-up calls, once. Returns whether the job runs.
pub async fn start_job(stream: &Stream, job: &Job, lane: usize) -> Result<(), (Failure, Duration)> {
    let start = async || {
        let (workload, began) = (&stream.prepared.workload, Instant::now());
        let started =
            Box::pin(stream.client(lane).start_job(job, &workload.model, &workload.version)).await;
        started.map_err(|failure| (failure, began.elapsed()))
    };
    stream.job_starts[lane].get_or_init(start).await.clone()
}

async fn job_thread(stream: Arc<Stream>, phase: Arc<Phase>, job: Job, lane: usize, thread: u32) {
    let mut random =
        SmallRng::seed_from_u64(stream.prepared.seed ^ ((lane as u64) << 32 | u64::from(thread)));
    // Real jobs do not start together, so the first event is already under way.
    let (mut slot, mut left) = (None, random.random::<f64>());
    'events: while phase.await_stage(&stream, lane).await {
        if let Err((failure, latency)) = start_job(&stream, &job, lane).await {
            if thread == 0 {
                stream.recorder.lock().record_lost_job(&failure, latency);
            }
            return;
        }
        let compute = job
            .compute
            .mul_f64(left * (1.0 + job.compute_variation * random.random_range(-1.0..=1.0)));
        left = 1.0;
        let wakes_at = Instant::now() + compute;
        if !compute.is_zero() && !phase.pause(compute).await {
            break;
        }
        let mut lag = Some(wakes_at.elapsed().saturating_sub(TIMER_ROUNDING));
        for _ in 0..job.calls_per_event {
            let at = Instant::now();
            if !phase.admit(&stream, at) {
                break 'events;
            }
            // Boxed, since most threads are computing at any time.
            if !Box::pin(stream.send(&phase, Due { at, lag: lag.take(), lane }, &mut slot)).await {
                phase.pause(AFTER_FAILURE).await;
                continue 'events;
            }
        }
        stream.recorder.lock().record_event(phase.seconds(Instant::now()));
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
            if !phase.admit(&self.stream, at) {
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
