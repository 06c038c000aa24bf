//! Joins a connection's small writes. h2 makes a system call for each message otherwise.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Above this, a copy costs more than the system call that it saves.
const SMALL_WRITE: usize = 8 * 1024;
const MAX_HELD: usize = 64 * 1024;

/// What is written here leaves only while [`Corked::drive`] runs.
pub struct Corked<T>(Arc<Mutex<Inner<T>>>);

struct Inner<T> {
    io: T,
    held: Vec<u8>,
}

impl<T: AsyncWrite + Unpin> Corked<T> {
    /// One handle for the connection, and one to drive it with.
    pub fn pair(io: T) -> (Corked<T>, Corked<T>) {
        let shared = Arc::new(Mutex::new(Inner { io, held: Vec::new() }));
        (Corked(shared.clone()), Corked(shared))
    }

    /// Runs the connection until it ends or fails, and sends what it wrote whenever it waits.
    pub async fn drive(self, connection: impl Future) {
        let mut connection = pin!(connection);
        poll_fn(|cx| {
            if connection.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            let inner = &mut *self.0.lock();
            let sent = ready!(inner.poll_release(cx));
            match sent.is_err() || ready!(Pin::new(&mut inner.io).poll_flush(cx)).is_err() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await
    }
}

impl<T: AsyncWrite + Unpin> Inner<T> {
    fn poll_release(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.held))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(self.held.drain(..count)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Corked<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Corked<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let (inner, len) = (&mut *self.0.lock(), slices.iter().map(|slice| slice.len()).sum());
        if len > SMALL_WRITE || inner.held.len() + len > MAX_HELD {
            ready!(inner.poll_release(cx))?;
            return Pin::new(&mut inner.io).poll_write_vectored(cx, slices);
        }
        slices.iter().for_each(|slice| inner.held.extend_from_slice(slice));
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// `drive` flushes.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let inner = &mut *self.0.lock();
        ready!(inner.poll_release(cx))?;
        Pin::new(&mut inner.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_through_a_narrow_pipe() {
        let (near, mut far) = duplex(1000);
        let (mut io, cork) = Corked::pair(near);
        let sizes = [1, SMALL_WRITE, SMALL_WRITE + 1, 3, 100_000].into_iter().chain([5000; 20]);
        let writes: Vec<_> = sizes.zip(0..).map(|(size, byte)| vec![byte; size]).collect();
        let expected = writes.concat();
        // It neither flushes nor ends, like a connection that waits for replies.
        tokio::spawn(cork.drive(async move {
            for bytes in writes {
                io.write_all(&bytes).await.unwrap();
            }
            std::future::pending::<()>().await
        }));
        let mut received = vec![0; expected.len()];
        far.read_exact(&mut received).await.unwrap();
        assert!(received == expected);
    }

    #[tokio::test]
    async fn a_held_write_that_fails_ends_the_connection() {
        let (mut io, cork) = Corked::pair(duplex(1000).0);
        io.write_all(b"held").await.unwrap();
        let mut driven = pin!(cork.drive(std::future::pending::<()>()));
        assert!(poll_fn(|cx| Poll::Ready(driven.as_mut().poll(cx).is_ready())).await);
    }
}
