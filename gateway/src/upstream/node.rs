//! A Triton behind `tidegate join`, reached through the connection that its node has opened.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use parking_lot::Mutex;
use tidegate_protos::{
    Rope,
    grpc::{CallError, Channel, Reply},
    text::printable,
    tls::Stream,
};
use tokio::time::Instant;

use super::{
    Chunks, Link, Messages, Pending, Probed, Replies, Rpc, Upstream, http_get,
    link::{Linked, Meter, Metered},
};
use crate::base::{
    config::{BackendConfig, Config},
    link::{
        Direction, TUNNEL,
        joining::{About, Beat, Condition, METRICS, PULSE, Pulse},
    },
    live::{Live, Publisher},
    tasks::timeout_awake,
};

/// TCP would take a quarter of an hour to give up on a node that is cut off.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const GONE: &str = "its node is not connected";

/// It outlasts its connections, so that one that comes back is the same server.
pub struct Node {
    pub config: Publisher<BackendConfig>,
    pub is_leaving: AtomicBool,
    settings: Live<Config>,
    meter: Meter,
    session: Mutex<Option<Session>>,
    /// To be told with the next probe.
    is_broken: AtomicBool,
}

struct Session {
    channel: Channel,
    about: About,
    began: Instant,
    heard_at: Instant,
}

impl Node {
    pub fn new(config: BackendConfig, settings: Live<Config>) -> Node {
        let (config, link) = (Publisher::new(config), Link::new(settings.load().id).into());
        let (is_leaving, session, is_broken) = Default::default();
        let meter = Meter { config: config.live(), link };
        Node { config, is_leaving, settings, meter, session, is_broken }
    }

    /// It replaces the connection before it.
    pub async fn connect(&self, stream: Stream, about: About) -> Result<Channel, CallError> {
        let (stream, authority) =
            (Metered::new(stream, Some(&self.meter)), self.config.load().grpc.authority());
        let (channel, now) = (Channel::open(stream, authority).await?, Instant::now());
        let session = Session { channel: channel.clone(), about, began: now, heard_at: now };
        self.session.lock().replace(session).inspect(|before| before.channel.cut());
        self.is_leaving.store(false, Relaxed);
        Ok(channel)
    }

    pub fn channel(&self) -> Option<Channel> {
        Some(self.session.lock().as_ref()?.channel.clone()).filter(|it| !it.is_closed())
    }

    pub fn about(&self) -> Option<About> {
        let session = self.session.lock();
        let Session { about, began, .. } = session.as_ref()?;
        let left = |left: u32| left.saturating_sub(began.elapsed().as_secs() as u32);
        Some(About { seconds_left: about.seconds_left.map(left), ..about.clone() })
    }

    /// The node may then restart its Triton.
    pub fn report_broken(&self) {
        self.is_broken.store(true, Relaxed);
    }

    fn linked(&self) -> Result<Linked<'_>, CallError> {
        let channel = self.channel().ok_or_else(|| CallError::Unsent(GONE.into()))?;
        Ok(Linked { channel, meter: &self.meter })
    }

    /// `None` if the node itself does not answer.
    async fn pulse(&self, patience: Duration) -> Option<Probed> {
        let Some(channel) = self.channel() else { return Some(Probed::Down(GONE.into())) };
        let pulse = Pulse {
            patience_ms: patience.mul_f32(0.75).as_millis() as u32,
            is_broken: self.is_broken.swap(false, Relaxed),
        };
        let (began, call) = (Instant::now(), Rpc::control(PULSE, &pulse));
        let beat =
            async { channel.unary(PULSE, call.headers, call.framed, 1024).await?.decode::<Beat>() };
        Some(match timeout_awake(patience, beat).await.ok()? {
            Ok(beat) => match beat.condition() {
                Condition::Up => Probed::Up(began.elapsed()),
                Condition::Draining => Probed::Draining(printable(&beat.reason)),
                Condition::Down => Probed::Down(printable(&beat.reason)),
                Condition::Busy => Probed::Busy,
                Condition::Silent => Probed::Silent,
            },
            Err(_) => Probed::Down(GONE.into()),
        })
    }
}

impl Upstream for Arc<Node> {
    fn unary(&self, rpc: Rpc) -> Pending<'_, Reply> {
        Box::pin(async move { self.linked()?.unary(rpc).await })
    }

    fn stream(&self, rpc: Rpc, more: Option<Messages>) -> Pending<'_, Replies> {
        Box::pin(async move { self.linked()?.stream(rpc, more).await })
    }

    fn http(&self, request: Request<Rope>) -> Pending<'_, Response<Chunks>> {
        let limit = self.settings.load().limits.message_size.max(Reply::CONTROL_LIMIT);
        Box::pin(async move { self.linked()?.http(TUNNEL, request, limit).await })
    }

    fn metrics(&self) -> Pending<'_, Response<Chunks>> {
        Box::pin(async move {
            self.linked()?.http(METRICS, http_get("/metrics")?, Reply::CONTROL_LIMIT).await
        })
    }

    fn probe(&self, timeout: Duration) -> BoxFuture<'_, Probed> {
        Box::pin(async move {
            let received = || self.meter.link.state().wire_bytes[Direction::Received as usize];
            let (before, probed) = (received(), self.pulse(timeout).await);
            // On a narrow path a probe waits behind large messages, which are a sign of life too.
            let probed = probed.or_else(|| (received() > before).then_some(Probed::Busy));
            match &mut *self.session.lock() {
                Some(session) if probed.is_some() => session.heard_at = Instant::now(),
                Some(session) if session.heard_at.elapsed() > LONGEST_SILENCE => {
                    session.channel.cut()
                }
                _ => {}
            }
            probed.unwrap_or(Probed::Silent)
        })
    }

    fn is_down(&self, timeout: Duration) -> BoxFuture<'_, bool> {
        Box::pin(async move { matches!(self.pulse(timeout).await, Some(Probed::Down(_))) })
    }

    fn diagnose(&self, _: bool, _: Duration) -> BoxFuture<'_, Option<String>> {
        Box::pin(ready(None))
    }

    fn link(&self) -> Option<&Link> {
        Some(&self.meter.link)
    }

    fn node(&self) -> Option<&Node> {
        Some(self)
    }
}
