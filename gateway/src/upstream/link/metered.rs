//! A connection whose bytes are counted, and held to its pool's bandwidth.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use smallvec::SmallVec;
use tidegate_protos::tls::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep_until},
};

use super::Meter;
use crate::base::link::Direction;

pub struct Metered {
    stream: Stream,
    /// `None` for probes, which must not wait behind requests.
    meter: Option<Meter>,
    /// By direction.
    pauses: [Option<Pin<Box<Sleep>>>; 2],
}

impl Metered {
    pub fn new(stream: Stream, meter: Option<&Meter>) -> Metered {
        Metered { stream, meter: meter.cloned(), pauses: Default::default() }
    }

    fn poll_pause(&mut self, direction: Direction, cx: &mut Context) -> Poll<()> {
        let pause = &mut self.pauses[direction as usize];
        if let Some(pause) = pause {
            ready!(pause.as_mut().poll(cx));
        }
        *pause = None;
        Poll::Ready(())
    }

    fn count(&mut self, direction: Direction, bytes: usize) {
        let Some(Meter { config, link }) = &self.meter else { return };
        link.count_wire(direction, bytes);
        let until = config.load().pool.wire.as_ref().map(|wire| wire.spend(direction, bytes));
        self.pauses[direction as usize] =
            until.filter(|&until| until > Instant::now()).map(|until| Box::pin(sleep_until(until)));
    }

    fn largest_write(&self) -> Option<usize> {
        Some(self.meter.as_ref()?.config.load().pool.wire.as_ref()?.largest_write())
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_pause(Direction::Received, cx));
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.count(Direction::Received, buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_pause(Direction::Sent, cx));
        let allowed = self.largest_write().map(|mut left| {
            let cut = slices.iter().map(|slice| {
                let len = slice.len().min(left);
                left -= len;
                IoSlice::new(&slice[..len])
            });
            cut.collect::<SmallVec<[_; 8]>>()
        });
        let slices = allowed.as_deref().unwrap_or(slices);
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices))?;
        self.count(Direction::Sent, written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
