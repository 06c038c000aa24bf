//! Collects one request body, for any protocol: within the budget, inflated, and in good time.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures_util::future::poll_immediate;
use tidegate_protos::{
    Code, Rope, Status,
    compression::{Inflate, InflateError, Inflater},
};
use tokio::time::Instant;

use super::Lease;
use crate::base::{
    link::Unpacker,
    tasks::{WORTH_A_THREAD, compute, let_others_run},
};

/// What a request costs besides its bytes: its task, its headers, and the slack of read buffers.
const OVERHEAD: usize = 8 * 1024;
/// A body that has had to wait asks for this much at once, so that most need only one helping.
const HELPING: usize = 4 << 20;
/// What a decoder can take in before it gives anything out: one block of zstd.
const DECODER: usize = 128 * 1024;

/// A whole, uncompressed request.
pub struct Body {
    pub bytes: Rope,
    _lease: Lease,
}

/// Told while a body waits for memory, so that the connection's other bodies can go on.
pub trait Throttle {
    fn pause(&mut self) {}
    fn resume(&mut self) {}
}

impl Throttle for () {}

#[derive(Clone, Copy)]
pub enum Packing {
    /// Or gzip.
    Deflate,
    Zstd,
}

impl Packing {
    fn inflater(self) -> Box<dyn Inflate> {
        match self {
            Packing::Deflate => Box::<Inflater>::default(),
            Packing::Zstd => Box::<Unpacker>::default(),
        }
    }
}

pub struct Intake {
    bytes: Rope,
    lease: Lease,
    /// The declared length, or the limit if the length is not known.
    most: usize,
    inflater: Option<Box<dyn Inflate>>,
    /// Bytes inflated since others last ran. Input counts too, since it may give no output.
    work: usize,
}

impl Intake {
    /// `declared` is the length on the wire.
    pub fn new(
        lease: Lease,
        limit: usize,
        declared: Option<usize>,
        packing: Option<Packing>,
    ) -> Result<Intake, Status> {
        if declared.is_some_and(|len| len > limit) {
            return Err(too_large(limit));
        }
        Ok(Intake {
            bytes: Rope::default(),
            lease,
            most: declared.filter(|_| packing.is_none()).unwrap_or(limit),
            inflater: packing.map(Packing::inflater),
            work: 0,
        })
    }

    pub async fn push(
        &mut self,
        mut chunk: Bytes,
        throttle: &mut impl Throttle,
    ) -> Result<(), Status> {
        if self.inflater.is_none() {
            return self.keep(chunk, throttle).await;
        }
        self.fund(DECODER.min(self.most), throttle).await;
        if chunk.len() >= WORTH_A_THREAD {
            chunk = Box::pin(self.inflate_elsewhere(chunk, throttle)).await?;
        }
        let mut unread = chunk.len();
        while let Some(slice) = self
            .inflater
            .as_mut()
            .map_or(Ok(None), |it| it.next_slice(&mut chunk))
            .map_err(corrupt)?
        {
            self.work += slice.len().max(std::mem::replace(&mut unread, chunk.len()) - chunk.len());
            self.keep(slice, throttle).await?;
            if self.work >= Inflater::SLICE {
                self.work = 0;
                let_others_run().await;
            }
        }
        Ok(())
    }

    /// Has any core inflate what the lease has room for, again and again. Returns the small rest.
    async fn inflate_elsewhere(
        &mut self,
        mut chunk: Bytes,
        throttle: &mut impl Throttle,
    ) -> Result<Bytes, Status> {
        while let Some(mut inflater) = self.inflater.take_if(|_| chunk.len() >= WORTH_A_THREAD) {
            let room = self.lease.bytes().saturating_sub(self.bytes.len());
            let output;
            (output, self.inflater, chunk) = compute(chunk.len(), move || {
                (inflater.fill(room, &mut chunk), Some(inflater), chunk)
            })
            .await;
            for slice in output.map_err(corrupt)?.chunks() {
                self.keep(slice.clone(), throttle).await?;
            }
        }
        Ok(chunk)
    }

    async fn keep(&mut self, chunk: Bytes, throttle: &mut impl Throttle) -> Result<(), Status> {
        let len = self.bytes.len() + chunk.len();
        if len > self.most {
            return Err(too_large(self.most));
        }
        self.fund(len, throttle).await;
        self.bytes.push(chunk);
        Ok(())
    }

    async fn fund(&mut self, len: usize, throttle: &mut impl Throttle) {
        let held = self.lease.bytes();
        // Asking ahead saves taking the lock for each chunk.
        let up_to = |bytes: usize| bytes.min(self.most) - held;
        if len > held && !self.lease.try_grow(up_to(len + (3 * len).min(HELPING))) {
            throttle.pause();
            self.lease.grow(up_to(len + HELPING), self.most - held).await;
            throttle.resume();
        }
    }

    /// Whether memory is already set aside for more bytes.
    pub fn is_funded(&self) -> bool {
        self.lease.bytes() > self.bytes.len()
    }

    pub fn finish(mut self) -> Result<Body, Status> {
        self.inflater.iter().try_for_each(|inflater| inflater.finish()).map_err(corrupt)?;
        self.lease.settle(self.bytes.len() + OVERHEAD);
        Ok(Body { bytes: self.bytes, _lease: self.lease })
    }
}

fn too_large(limit: usize) -> Status {
    let message = format!(
        "the request is larger than the gateway's limit of {limit} bytes (limits.message_size)"
    );
    Status::new(Code::RESOURCE_EXHAUSTED, message)
}

fn corrupt(error: InflateError) -> Status {
    Status::invalid(format!("failed to decompress the request: {error}"))
}

/// How much longer a sender may keep us waiting. Only time spent waiting for it counts.
pub struct Patience {
    left: Duration,
    most: Duration,
}

impl Patience {
    /// A sender that averages less than one byte in this time runs out: 1 kB/s.
    const PER_BYTE: Duration = Duration::from_millis(1);

    pub fn new(most: Duration) -> Patience {
        Patience { left: most, most }
    }

    pub async fn wait<T>(&mut self, next: impl Future<Output = T>) -> Result<T, Status> {
        // Mostly the bytes are there already, and need no clock.
        let mut next = pin!(next);
        if let Some(ready) = poll_immediate(next.as_mut()).await {
            return Ok(ready);
        }
        let started = Instant::now();
        let result = tokio::time::timeout_at(started + self.left, next).await;
        self.left = self.left.saturating_sub(started.elapsed());
        result.map_err(|_| {
            let limit = humantime::format_duration(self.most);
            let message = format!(
                "the request stalled, or came at under 1 kB/s, for {limit} (limits.slow_peer)"
            );
            Status::new(Code::DEADLINE_EXCEEDED, message)
        })
    }

    pub fn received(&mut self, bytes: usize) {
        self.left =
            (self.left + Self::PER_BYTE * bytes.min(u32::MAX as usize) as u32).min(self.most);
    }

    pub fn limit(&self) -> Duration {
        self.most
    }

    pub fn renew(&mut self) {
        self.left = self.most;
    }
}
