//! Sends one level of load.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    client::{Client, Failure},
    options::{Distribution, Load, MAX_IN_FLIGHT, RunOptions},
    record::Level,
    workload::Workload,
};

/// Once sending is over, the run ends when no reply has come for this long.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);

struct Run {
    client: Arc<Client>,
    workload: Arc<Workload>,
    timeout: Option<Duration>,
    /// The measured time: after the warm-up, and without an end when requests are counted.
    from: Instant,
    until: Option<Instant>,
    count: Option<u64>,
    state: Mutex<State>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

struct State {
    level: Level,
    /// Requests that count, sent and ended.
    sent: u64,
    ended: u64,
    last_reply: Instant,
}

pub async fn run(
    client: &Arc<Client>,
    workload: &Arc<Workload>,
    options: &RunOptions,
    load: Load,
    stop: &CancellationToken,
) -> Level {
    let began = Instant::now();
    let from = began + options.warmup();
    let run = Arc::new(Run {
        client: client.clone(),
        workload: workload.clone(),
        timeout: options.timeout,
        from,
        until: options.request_count.is_none().then(|| from + options.duration),
        count: options.request_count,
        state: Mutex::new(State { level: Level::new(load), sent: 0, ended: 0, last_reply: from }),
        tasks: TaskTracker::new(),
        stop: stop.child_token(),
    });
    match load {
        Load::Concurrency(count) => (0..count.min(MAX_IN_FLIGHT as u32))
            .for_each(|_| drop(run.tasks.spawn(run.clone().closed_loop()))),
        Load::Rate(rate) => {
            // A thread keeps time to microseconds, where the runtime's timers round to milliseconds.
            let (pacer, schedule) =
                (run.clone(), schedule(rate, options.request_distribution, options.seed));
            run.tasks
                .spawn_blocking(move || pacer.open_loop(schedule.map(|offset| began + offset)));
        }
    }
    run.tasks.close();
    run.watch(began, options.no_progress).await;
    let interrupted_at = run.stop.is_cancelled().then(Instant::now);
    run.stop.cancel();

    let mut state = run.state.lock();
    let unfinished = state.sent - state.ended;
    if unfinished > 0 {
        state.level.record_failures(
            Failure::new("unfinished", "no reply had come when the run ended"),
            unfinished,
        );
    }
    let end = run
        .until
        .map_or(state.last_reply, |until| interrupted_at.map_or(until, |at| at.min(until)));
    Level { seconds: end.saturating_duration_since(from).as_secs_f64(), ..state.level.clone() }
}

/// When each request is due, from the start.
fn schedule(rate: f64, distribution: Distribution, seed: u64) -> impl Iterator<Item = Duration> {
    // Its own stream, so that gaps are independent of the batch sizes drawn from the same seed.
    let mut random = SmallRng::seed_from_u64(!seed);
    let gap = move |previous: &f64| match distribution {
        Distribution::Constant => Some(previous + 1.0 / rate),
        Distribution::Poisson => Some(previous - (1.0 - random.random::<f64>()).ln() / rate),
    };
    std::iter::successors(Some(0.0), gap).map(Duration::from_secs_f64)
}

impl Run {
    /// Whether a request that is due at this time is to be sent.
    fn admit(&self, due: Instant) -> bool {
        let mut state = self.state.lock();
        let is_over = self.until.is_some_and(|until| due >= until)
            || self.count.is_some_and(|count| state.sent >= count);
        let is_sent = !is_over && !self.stop.is_cancelled();
        state.sent += u64::from(is_sent && due >= self.from);
        is_sent
    }

    async fn closed_loop(self: Arc<Self>) {
        while let Some(now) = Some(Instant::now()).filter(|&now| self.admit(now)) {
            if !self.send(now).await {
                // A refused connection fails at once, and would otherwise spin.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }

    fn open_loop(self: Arc<Self>, schedule: impl Iterator<Item = Instant>) {
        for due in schedule.take_while(|&due| self.until.is_none_or(|until| due < until)) {
            while let Some(wait) =
                due.checked_duration_since(Instant::now()).filter(|_| !self.stop.is_cancelled())
            {
                std::thread::sleep(wait.min(TICK));
            }
            if !self.admit(due) {
                return;
            }
            let run = self.clone();
            if self.tasks.len() > MAX_IN_FLIGHT {
                let failure = Failure::new(
                    "not sent",
                    format!("{MAX_IN_FLIGHT} requests were in flight already"),
                );
                run.record(due, Duration::ZERO, 0, Err(failure));
            } else {
                self.tasks.spawn(async move { run.send(due).await });
            }
        }
    }

    /// Latency runs from `due`, so time spent behind schedule is never hidden.
    async fn send(&self, due: Instant) -> bool {
        let (lag, request) = (due.elapsed(), self.workload.next());
        let reply = self.client.infer(&request);
        let result = match self.timeout {
            Some(timeout) => tokio::time::timeout_at((due + timeout).into(), reply)
                .await
                .unwrap_or_else(|_| Err(Failure::new("timeout", "no reply within --timeout"))),
            None => reply.await,
        };
        let is_ok = result.is_ok();
        self.record(due, lag, request.rows, result);
        is_ok
    }

    fn record(
        &self,
        due: Instant,
        lag: Duration,
        rows: u32,
        result: Result<Option<http::HeaderValue>, Failure>,
    ) {
        let (now, state) = (Instant::now(), &mut *self.state.lock());
        let counts = due >= self.from;
        state.last_reply = state.last_reply.max(now);
        if result.is_ok() && self.until.map_or(counts, |until| (self.from..until).contains(&now)) {
            state.level.finished =
                (state.level.finished.0 + 1, state.level.finished.1 + u64::from(rows));
        }
        if counts {
            state.ended += 1;
            state.level.lag.record(lag);
            match result {
                Ok(timing) => state.level.record_success(
                    now - due,
                    rows,
                    timing.as_ref().and_then(|value| value.to_str().ok()),
                ),
                Err(failure) => state.level.record_failures(failure, 1),
            }
        }
    }

    /// Shows progress until every request has ended, or none has for too long.
    async fn watch(&self, began: Instant, hidden: bool) {
        let length =
            self.until.map_or(self.count.unwrap_or(0), |until| (until - began).as_millis() as u64);
        let style = ProgressStyle::with_template("{bar:40} {percent:>3}%  {msg}")
            .expect("the template is valid");
        let bar =
            if hidden { ProgressBar::hidden() } else { ProgressBar::new(length).with_style(style) };
        let patience = self.timeout.unwrap_or_default() + DRAIN_PATIENCE;
        while !self.stop.is_cancelled()
            && tokio::time::timeout(TICK, self.tasks.wait()).await.is_err()
        {
            let state = self.state.lock();
            bar.set_position(
                self.until.map_or(state.ended, |_| began.elapsed().as_millis() as u64),
            );
            let served = state.level.latencies.count();
            bar.set_message(if Instant::now() < self.from {
                "warming up".into()
            } else {
                format!("{served} served, {} failed", state.ended - served)
            });
            if state.sent > state.ended
                && self
                    .until
                    .map_or(state.last_reply, |until| until.max(state.last_reply))
                    .elapsed()
                    > patience
            {
                break;
            }
        }
        bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_schedules_keep_their_rate_and_only_poisson_varies() {
        for (distribution, spread) in [(Distribution::Constant, 0.0), (Distribution::Poisson, 1.0)]
        {
            let times: Vec<f64> = schedule(200.0, distribution, 1)
                .take(20_001)
                .map(|at| at.as_secs_f64() * 200.0)
                .collect();
            let variance =
                times.windows(2).map(|pair| (pair[1] - pair[0] - 1.0).powi(2)).sum::<f64>()
                    / 20_000.0;
            assert!(
                (times[20_000] / 20_000.0 - 1.0).abs() < 0.02 && (variance - spread).abs() < 0.06,
                "{distribution:?}: {variance}"
            );
        }
    }
}
