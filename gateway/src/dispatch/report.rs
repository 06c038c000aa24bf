//! The story of one request, told to metrics, the trace and the client.

use std::{fmt::Write, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate_protos::{Code, Status};
use tidegate_scheduler::{Dispatch, Outcome, Refusal, Wait};
use tokio::time::Instant;

use super::{Job, deadline_exceeded};
use crate::{
    base::names::Fate,
    catalog::{Holder, ModelVersion},
    client::Client,
    gateway::Gateway,
    tenants::{self, Tenant, Usage},
};

const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");
const NEAR_DEADLINE: f32 = 0.8;

pub struct Report {
    gateway: Arc<Gateway>,
    pub tenant: Arc<Tenant>,
    pub job: Job,
    pub reply_bytes: usize,
    /// When it had been read whole.
    pub arrived: Instant,
    pub model: Option<Arc<ModelVersion>>,
    pub tries: u32,
    pub waited_for: Option<Wait>,
    /// The latest attempt, or the one that answered: where and when it was sent.
    pub attempt: Option<(Arc<Holder>, Instant)>,
    pub fate: Fate,
    pub error: Option<Status>,
}

impl Report {
    pub(super) fn new(client: &Client, job: Job) -> Report {
        let (model, tries, waited_for, attempt, error) = Default::default();
        let gateway = client.gateway.clone();
        Report {
            gateway,
            tenant: client.tenant.clone(),
            job,
            reply_bytes: 0,
            arrived: Instant::now(),
            model,
            tries,
            waited_for,
            attempt,
            fate: Fate::Cancelled,
            error,
        }
    }

    pub(super) fn queue_timeout(&self) -> Option<Duration> {
        (self.job.head.timeout > 0).then(|| Duration::from_micros(self.job.head.timeout))
    }

    pub(super) fn dispatched(&mut self, dispatch: &Dispatch, holder: &Arc<Holder>, now: Instant) {
        self.tries += 1;
        self.waited_for = dispatch.waited_for;
        self.attempt = Some((holder.clone(), now));
        holder.metrics.requests.inc();
        self.gateway.metrics.count_dispatch(dispatch);
    }

    pub(super) fn attempted(
        &mut self,
        holder: &Arc<Holder>,
        sent: Instant,
        outcome: Option<Outcome>,
        error: Option<Status>,
    ) {
        self.attempt = Some((holder.clone(), sent));
        self.fate = if outcome.is_none_or(|outcome| outcome == Outcome::Served) {
            Fate::Ok
        } else {
            Fate::Error
        };
        self.error = error;
    }

    pub fn refused(&mut self, status: &Status) {
        (self.fate, self.error) = (Fate::Refused, Some(status.clone()));
    }

    pub fn explain(&self, why: Refusal) -> Status {
        let (model, waited) = (&self.job.head.model, self.arrived.elapsed().as_secs_f64());
        let sequence =
            self.job.head.sequence_id.as_ref().map(ToString::to_string).unwrap_or_default();
        if let Some(status) = self.blame_limits(why, waited) {
            return status;
        }
        match why {
            Refusal::NoTenant => tenants::left(),
            Refusal::NoModel => {
                Status::unknown_model(Code::UNAVAILABLE, model, "has no available versions")
            }
            Refusal::QueueTimeout => Status::unavailable("Request timeout expired"),
            // What clients say themselves, whichever side notices first.
            Refusal::Deadline => deadline_exceeded("Deadline Exceeded".into()),
            Refusal::Hopeless => deadline_exceeded(format!(
                "Deadline Exceeded: the request to model '{model}' waited {waited:.3} s for a busy pool, \
                 and not even the fastest server could now finish it in time"
            )),
            Refusal::Poison => Status::new(
                Code::INTERNAL,
                format!(
                    "the request to model '{model}' seems to crash servers: two died with it, so it is not tried again"
                ),
            ),
            Refusal::SequenceLost => Status::unavailable(format!(
                "the server that held sequence {sequence} of model '{model}' was lost, and its state with it; start the sequence again"
            )),
            Refusal::TooManySequences => Status::unavailable(
                "the gateway has too many open sequences; end some, or try again later",
            ),
            Refusal::ServerLost => Status::unavailable(format!(
                "the server that was running the request to model '{model}' was lost, and the request cannot be repeated"
            )),
        }
    }

    /// A request that ran out of time because of its tenant's limits says so.
    fn blame_limits(&self, why: Refusal, waited: f64) -> Option<Status> {
        let (code, start) = match why {
            Refusal::Deadline | Refusal::Hopeless => (Code::DEADLINE_EXCEEDED, "Deadline Exceeded"),
            Refusal::QueueTimeout => (Code::UNAVAILABLE, "Request timeout expired"),
            _ => return None,
        };
        let (gateway, tenant) = (&self.gateway, &self.tenant);
        let limit = match self.waited_for? {
            Wait::Cap => {
                let status = gateway.dispatcher.tenant(tenant.id);
                format!(
                    "is at its cap of {} GPUs (using {:.2})",
                    gateway.roster.spec(tenant).cap?,
                    status.gpus
                )
            }
            Wait::SpareCapacity => {
                "is opportunistic, and other tenants have kept the GPUs busy".into()
            }
            _ => return None,
        };
        let (tenant, model) = (&tenant.name, &self.job.head.model);
        Some(Status::new(
            code,
            format!(
                "{start}: tenant '{tenant}' {limit}, and the request to model '{model}' waited {waited:.3} s"
            ),
        ))
    }

    /// Seconds before the answering attempt was sent, and since.
    fn split(&self, now: Instant) -> (f64, f64) {
        let sent = self.attempt.as_ref().map_or(now, |&(_, sent)| sent);
        ((sent - self.arrived).as_secs_f64(), (now - sent).as_secs_f64())
    }

    pub fn add_server_timing(&self, headers: &mut HeaderMap) {
        let Some((holder, _)) = &self.attempt else { return };
        // Whole numbers print several times faster than fractions.
        let [queue, backend] =
            <[f64; 2]>::from(self.split(Instant::now())).map(|seconds| (seconds * 1e6) as u64);
        let mut text = String::with_capacity(64 + holder.pool.name.len());
        let _ = write!(
            text,
            "queue;dur={}.{:03}, backend;dur={}.{:03}, pool;desc=\"{}\"",
            queue / 1000,
            queue % 1000,
            backend / 1000,
            backend % 1000,
            holder.pool.name
        );
        if let Ok(mut value) = HeaderValue::try_from(text) {
            // It never repeats, and would push what does out of HTTP/2's table of headers.
            value.set_sensitive(true);
            headers.append(SERVER_TIMING, value);
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let now = Instant::now();
        let metrics =
            self.model.as_ref().map_or(&self.gateway.metrics.unknown_model, |model| &model.metrics);
        let (wait_seconds, backend_seconds) = self.split(now);
        metrics.count(self.job.transport, self.fate, (wait_seconds, backend_seconds));
        let (request_bytes, reply_bytes) = (self.job.bytes as u64, self.reply_bytes as u64);
        let usage =
            Usage { requests: 1, request_bytes, reply_bytes, wait_seconds, gpu_seconds: 0.0 };
        let pool = self.attempt.as_ref().map(|(holder, _)| &*holder.pool);
        self.gateway.usage.add(&self.tenant, self.model.as_deref(), pool, usage);
        if self
            .job
            .timeout
            .is_some_and(|timeout| now - self.job.began > timeout.mul_f32(NEAR_DEADLINE))
            || self.error.as_ref().is_some_and(|status| status.code == Code::DEADLINE_EXCEEDED)
        {
            metrics.near_deadline.inc();
        }
        if let Some(span) = &self.job.span {
            self.gateway.telemetry.record(span, self, now, &self.gateway.metrics);
        }
        self.gateway.tracer.record(self, now, &self.gateway.metrics);
    }
}
