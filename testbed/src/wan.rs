//! An emulated wide-area path: a TCP relay with delay, jitter and a bandwidth that its
//! connections share. It loses no packet and has no congestion window.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::BytesMut;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

const CHUNK: usize = 64 * 1024;
/// Per connection and direction: up to 64 MiB on the way, which is 10 Gbit/s over 100 ms.
const CHUNKS_ON_THE_WAY: usize = 1024;
/// What waits before the bottleneck, as in a router, before the sender is held back.
const BUFFERED: Duration = Duration::from_millis(10);
const MAX_CONNECTIONS: usize = 16_384;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Path {
    /// There and back, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub round_trip: u16,
    /// Up to this much more each way, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 0)]
    pub jitter: u16,
    /// Each way, in Mbit/s
    #[arg(long, value_name = "MBITS", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub bandwidth: u32,
}

/// Relays until it is dropped.
pub struct Wan {
    pub address: SocketAddr,
    _accepting: AbortOnDropHandle<()>,
}

struct Direction {
    path: Path,
    /// When the bottleneck has sent all that it has been given.
    state: Mutex<(Instant, SmallRng)>,
}

impl Wan {
    pub async fn start(path: Path, target: SocketAddr) -> io::Result<Wan> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, directions) =
            (listener.local_addr()?, Arc::new([1, 2].map(|seed| Direction::new(path, seed))));
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                if connections.len() < MAX_CONNECTIONS {
                    connections.spawn(relay(near, target, directions.clone()));
                }
            }
        });
        Ok(Wan { address, _accepting: AbortOnDropHandle::new(accepting) })
    }
}

async fn relay(
    mut near: TcpStream,
    target: SocketAddr,
    directions: Arc<[Direction; 2]>,
) -> io::Result<()> {
    let mut far = TcpStream::connect(target).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    tokio::try_join!(directions[0].carry(from_near, to_far), directions[1].carry(from_far, to_near))
        .map(drop)
}

impl Direction {
    fn new(path: Path, seed: u64) -> Direction {
        Direction { path, state: Mutex::new((Instant::now(), SmallRng::seed_from_u64(seed))) }
    }

    /// When bytes that come now have passed the bottleneck, and when they arrive.
    fn transit(&self, bytes: usize) -> (Instant, Instant) {
        let (free_at, random) = &mut *self.state.lock();
        let sending = Duration::from_secs_f64(8e-6 * bytes as f64 / f64::from(self.path.bandwidth));
        *free_at = (*free_at).max(Instant::now()) + sending;
        let delay_ms = f64::from(self.path.round_trip) / 2.0
            + f64::from(self.path.jitter) * random.random::<f64>();
        (*free_at, *free_at + Duration::from_secs_f64(delay_ms / 1e3))
    }

    async fn carry(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (departures, mut arrivals) = mpsc::channel(CHUNKS_ON_THE_WAY);
        let take = async move {
            let mut buffer = BytesMut::with_capacity(CHUNK);
            while from.read_buf(&mut buffer).await? > 0 {
                let (passed, arrives) = self.transit(buffer.len());
                let _ = departures.send((arrives, buffer.split())).await;
                if buffer.capacity() < CHUNK / 4 {
                    buffer = BytesMut::with_capacity(CHUNK);
                }
                wait_until(passed - BUFFERED).await;
            }
            Ok(())
        };
        // In order, as TCP would deliver them, whatever the jitter.
        let deliver = async move {
            while let Some((arrives, chunk)) = arrivals.recv().await {
                wait_until(arrives).await;
                to.write_all(&chunk).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(take, deliver).map(drop)
    }
}

/// A timer would take up to a millisecond even for a time that has passed.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn milliseconds_to_carry(direction: &Direction, bytes: usize) -> u128 {
        let (sent, began, mut received) =
            ((0..bytes).map(|i| (i / 999) as u8).collect::<Vec<_>>(), Instant::now(), Vec::new());
        direction.carry(&sent[..], &mut received).await.unwrap();
        assert!(received == sent);
        began.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn connections_share_the_bandwidth_and_each_has_the_delay() {
        let direction = Direction::new(Path { round_trip: 100, jitter: 0, bandwidth: 80 }, 1);
        assert!((50..=52).contains(&milliseconds_to_carry(&direction, 10).await));
        let both = tokio::join!(
            milliseconds_to_carry(&direction, 1_000_000),
            milliseconds_to_carry(&direction, 1_000_000)
        );
        assert!((250..=252).contains(&both.0.max(both.1)) && both.0.min(both.1) > 230, "{both:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn jitter_varies_the_delay_and_keeps_the_order() {
        let (direction, mut times) = (
            Direction::new(Path { round_trip: 20, jitter: 10, bandwidth: 100_000 }, 1),
            Vec::new(),
        );
        for _ in 0..50 {
            times.push(milliseconds_to_carry(&direction, 100_000).await);
        }
        times.sort();
        assert!(times[0] >= 10 && times[49] <= 22 && times[49] - times[0] > 4, "{times:?}");
    }
}
