//! The connections of the metrics and admin ports. They have a limit of their own, so that a full
//! gateway can still be watched.

use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

const MAX_WATCHERS: usize = 64;

/// Oldest first, each with what closes it.
#[derive(Default)]
pub struct Watchers(Mutex<Vec<(IpAddr, CancellationToken)>>);

impl Watchers {
    /// The address with the most connections makes room, so nobody can keep others out.
    pub fn admit(
        &self,
        address: IpAddr,
        thread: &Handle,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        let (mut open, closed) = (self.0.lock(), CancellationToken::new());
        open.retain(|(_, closed)| !closed.is_cancelled());
        if open.len() >= MAX_WATCHERS {
            let held = |address| open.iter().filter(|(other, _)| *other == address).count();
            let oldest = (0..open.len()).rev().max_by_key(|&index| held(open[index].0));
            open.remove(oldest.unwrap_or(0)).1.cancel();
        }
        open.push((address, closed.clone()));
        thread.spawn(async move {
            closed.run_until_cancelled(serve).await;
            closed.cancel();
        });
    }
}
