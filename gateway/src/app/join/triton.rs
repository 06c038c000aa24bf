//! The node's Triton: how it is, and keeping it running.

use std::{
    future::pending,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::anyhow;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Options,
    activity::Activity,
    child::{Child, free_ports},
};
use crate::{
    base::{
        config::{BackendConfig, Config, HostPort},
        link::{
            Packer,
            joining::{Beat, Condition, Pulse},
        },
        live::Publisher,
    },
    upstream::{Dialled, Probed, Upstream},
};

const LOOK_EVERY: Duration = Duration::from_millis(200);
const PROBE_TIME: Duration = Duration::from_secs(2);
/// Models may have to be fetched and compiled.
const LONGEST_START: Duration = Duration::from_secs(3600);
/// A replica may report a fault this late, and mean the Triton before this one.
const OLD_NEWS: Duration = Duration::from_secs(3);

pub struct Triton {
    pub server: Dialled,
    pub activity: Activity,
    pub packer: Packer,
    pub leaving: CancellationToken,
    backend: Publisher<BackendConfig>,
    /// It has answered since it was last started.
    is_ready: AtomicBool,
    is_broken: AtomicBool,
}

impl Triton {
    pub fn new(address: HostPort) -> anyhow::Result<Triton> {
        let config = Config::for_node(&address)?;
        let backend = Publisher::new(config.backends[0].clone());
        let server = Dialled::new(backend.live(), Publisher::new(config).live(), 0);
        let (activity, packer, leaving, is_ready, is_broken) = Default::default();
        Ok(Triton { server, activity, packer, leaving, backend, is_ready, is_broken })
    }

    pub async fn beat(&self, Pulse { patience_ms, is_broken }: Pulse) -> Beat {
        self.is_broken.fetch_or(is_broken, Relaxed);
        let patience = Duration::from_millis(patience_ms.into());
        // Several gateways' probes take turns, and none may wait for longer than it has.
        let probed = match self.is_ready.load(Relaxed) {
            true => timeout(patience, self.server.probe(patience)).await.unwrap_or(Probed::Silent),
            false => Probed::Down("its Triton is not ready yet".into()),
        };
        let (condition, reason) = match probed {
            Probed::Up(_) => (Condition::Up, String::new()),
            Probed::Busy => (Condition::Busy, String::new()),
            Probed::Silent => (Condition::Silent, String::new()),
            Probed::Draining(reason) => (Condition::Draining, reason),
            Probed::Down(reason) => (Condition::Down, reason),
        };
        Beat { condition: condition.into(), reason: reason.chars().take(200).collect() }
    }

    /// Loading models is not idleness.
    pub async fn idle_for(&self, limit: Option<Duration>) {
        let Some(limit) = limit else { return pending().await };
        while !self.is_ready.load(Relaxed) || self.activity.idle_for() < limit {
            sleep(LOOK_EVERY).await;
        }
    }
}

pub struct Keeping<'a> {
    triton: &'a Triton,
    options: &'a Options,
    /// `None` if somebody else runs Triton.
    child: Option<Child>,
}

impl<'a> Keeping<'a> {
    pub fn new(triton: &'a Triton, options: &'a Options) -> anyhow::Result<Keeping<'a>> {
        let start =
            |(program, arguments)| Child::start(program, arguments, &triton.backend.load().grpc);
        let child = options.command.split_first().map(start).transpose()?;
        Ok(Keeping { triton, options, child })
    }

    /// Ends only when Triton is given up.
    pub async fn run(&mut self) -> anyhow::Error {
        for restarts in 0.. {
            let trouble = self.watch().await;
            self.triton.is_ready.store(false, Relaxed);
            // A batch system may signal every process of the job, and Triton be the quicker.
            if timeout(LOOK_EVERY, self.triton.leaving.cancelled()).await.is_ok() {
                break;
            }
            if restarts == self.options.restarts {
                return anyhow!("Triton {trouble}, and has been restarted {restarts} times");
            }
            tracing::warn!("Triton {trouble}, so it is restarted");
            if let Err(error) = self.restart().await {
                return error;
            }
        }
        pending().await
    }

    async fn restart(&mut self) -> anyhow::Result<()> {
        self.stop().await;
        // Another node may have taken the same ports.
        if self.options.triton.is_none() {
            self.triton.backend.store(Config::for_node(&free_ports()?)?.backends.remove(0));
        }
        *self = Keeping::new(self.triton, self.options)?;
        Ok(())
    }

    /// Returns what has become of the child.
    async fn watch(&mut self) -> String {
        let Triton { server, activity, is_ready, is_broken, .. } = self.triton;
        let began = Instant::now();
        while !matches!(server.probe(PROBE_TIME).await, Probed::Up(_)) {
            if let Some(Ok(Some(exit))) = self.child.as_mut().map(Child::exit) {
                return format!("has ended before it was ready ({exit})");
            } else if self.child.is_some() && began.elapsed() > LONGEST_START {
                return "is not ready after an hour".into();
            }
            sleep(LOOK_EVERY).await;
        }
        tracing::info!(address = %self.triton.backend.load().grpc, "Triton is ready");
        activity.reset();
        is_ready.store(true, Relaxed);
        let (Some(child), ready_at) = (&mut self.child, Instant::now()) else {
            return pending().await;
        };
        let mut heard_at = ready_at;
        loop {
            sleep(LOOK_EVERY).await;
            if heard_at.elapsed() > PROBE_TIME
                && matches!(server.probe(PROBE_TIME).await, Probed::Up(_) | Probed::Busy)
            {
                heard_at = Instant::now();
            }
            let silence = heard_at.elapsed().saturating_sub(PROBE_TIME);
            if let Ok(Some(exit)) = child.exit() {
                return format!("has ended ({exit})");
            } else if ready_at.elapsed() < OLD_NEWS {
                is_broken.store(false, Relaxed);
            } else if is_broken.load(Relaxed) {
                return "has a broken GPU, says the gateway".into();
            } else if activity.stuck_for().max(silence) > self.options.stuck_after {
                return "answers nothing (--stuck-after)".into();
            }
        }
    }

    pub async fn stop(&mut self) {
        let Some(child) = self.child.take() else { return };
        // Triton waits for idle connections, and a probe that finds it stopping closes ours.
        let probes = async {
            loop {
                self.triton.server.probe(PROBE_TIME).await;
                sleep(LOOK_EVERY).await;
            }
        };
        tokio::select! {
            () = child.stop() => {}
            never = probes => never,
        }
    }
}
