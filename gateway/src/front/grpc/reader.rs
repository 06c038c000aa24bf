use std::sync::Arc;

use bytes::{Buf, Bytes};
use h2::RecvStream;
use http::HeaderMap;
use tidegate_protos::{
    Code, Status,
    compression::Encoding,
    grpc::{self, Prefix},
};

use super::flow::{Activity, Flow};
use crate::{
    base::{
        link,
        memory::{Body, Packing, Patience, Throttle},
    },
    calls::caller::Caller,
};

/// Reads the messages of one call.
pub struct Reader {
    body: RecvStream,
    /// Taken from the connection and not yet part of a message. It still occupies the window.
    unread: Bytes,
    packing: Option<Packing>,
    presence: Presence,
}

/// Keeps the connection's flow control told of what the reader does.
struct Presence {
    flow: Arc<Flow>,
    activity: Activity,
}

impl Presence {
    fn set(&mut self, activity: Activity) {
        if activity != self.activity {
            self.flow.change(std::mem::replace(&mut self.activity, activity), activity);
        }
    }
}

impl Throttle for Presence {
    fn pause(&mut self) {
        self.set(Activity::Paused);
    }

    fn resume(&mut self) {
        self.set(Activity::Funded);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.set(Activity::Closed);
    }
}

impl Reader {
    pub fn new(body: RecvStream, flow: Arc<Flow>, headers: &HeaderMap) -> Result<Reader, Status> {
        let packing = match headers.get(grpc::ENCODING) {
            Some(name) if name == link::ENCODING => Ok(Some(Packing::Zstd)),
            name => Encoding::from_header(name).map(|it| it.and(Some(Packing::Deflate))),
        };
        let packing = packing.map_err(|error| {
            Status::new(Code::UNIMPLEMENTED, format!("{error}: use gzip or deflate"))
        })?;
        let mut presence = Presence { flow, activity: Activity::Closed };
        presence.set(Activity::Open);
        Ok(Reader { body, unread: Bytes::new(), packing, presence })
    }

    /// The one message of a unary call.
    pub async fn only_message(mut self, caller: &Caller) -> Result<Body, Status> {
        self.read(caller, false)
            .await?
            .ok_or_else(|| Status::new(Code::INTERNAL, "the call has no request message"))
    }

    /// The next message of a stream, which may be silent between messages for any time.
    pub async fn message(&mut self, caller: &Caller) -> Result<Option<Body>, Status> {
        self.read(caller, true).await
    }

    /// Waits for `room` without reading, and without stalling the connection's other calls.
    pub async fn rest<T>(&mut self, room: impl Future<Output = T>) -> T {
        self.presence.set(Activity::Resting);
        let room = room.await;
        self.presence.set(Activity::Open);
        room
    }

    async fn read(&mut self, caller: &Caller, may_idle: bool) -> Result<Option<Body>, Status> {
        let mut patience = Patience::new(caller.limits().slow_peer);
        let (mut prefix, mut filled) = ([0; Prefix::LEN], 0);
        while filled < Prefix::LEN {
            if !self.fill((filled > 0 || !may_idle).then_some(&mut patience)).await? {
                return if filled == 0 { Ok(None) } else { Err(truncated()) };
            }
            let count = self.unread.len().min(Prefix::LEN - filled);
            self.unread.copy_to_slice(&mut prefix[filled..filled + count]);
            filled += count;
        }
        let Prefix { compressed, len: mut remaining } = Prefix::parse(prefix);
        if compressed && self.packing.is_none() {
            return Err(Status::new(
                Code::INTERNAL,
                "the message is compressed, but the call has no grpc-encoding",
            ));
        }

        let mut intake = caller.intake(Some(remaining), self.packing.filter(|_| compressed))?;
        let mut taken = Prefix::LEN;
        loop {
            let chunk = self.unread.split_to(self.unread.len().min(remaining));
            (remaining, taken) = (remaining - chunk.len(), taken + chunk.len());
            intake.push(chunk, &mut self.presence).await?;
            self.presence.flow.received(taken, remaining);
            let _ = self.body.flow_control().release_capacity(std::mem::take(&mut taken));
            self.presence.set(if remaining > 0 && intake.is_funded() {
                Activity::Funded
            } else {
                Activity::Open
            });
            if remaining == 0 {
                return intake.finish().map(Some);
            }
            if !self.fill(Some(&mut patience)).await? {
                return Err(truncated());
            }
        }
    }

    /// Makes `unread` non-empty. Returns false at the end of the call's messages.
    async fn fill(&mut self, mut patience: Option<&mut Patience>) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let next = match &mut patience {
                None => self.body.data().await,
                Some(patience) => match patience.wait(self.body.data()).await {
                    Ok(next) => next,
                    // A paused neighbour may be holding the window, which is our doing.
                    Err(_) if self.presence.flow.was_throttled_within(patience.limit()) => {
                        patience.renew();
                        continue;
                    }
                    Err(status) => return Err(status),
                },
            };
            let Some(chunk) = next else { return Ok(false) };
            self.unread = chunk.map_err(|error| Status::new(Code::CANCELLED, error.to_string()))?;
            patience.iter_mut().for_each(|patience| patience.received(self.unread.len()));
        }
        Ok(true)
    }
}

fn truncated() -> Status {
    Status::new(Code::INTERNAL, "the call ended in the middle of a message")
}
