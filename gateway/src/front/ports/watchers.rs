//! The connections of the metrics and admin ports, and of nodes that are not let in yet. They have
//! limits of their own, so that a full gateway can still be watched and joined.

use std::{collections::HashMap, net::IpAddr};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// Oldest first, each with what closes it.
#[derive(Default)]
pub struct Watchers<const MOST: usize>(Mutex<Vec<(IpAddr, CancellationToken)>>);

impl<const MOST: usize> Watchers<MOST> {
    /// The address with the most connections makes room, so nobody can keep others out.
    pub fn admit(
        &self,
        address: IpAddr,
        thread: &Handle,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        let (mut open, closed) = (self.0.lock(), CancellationToken::new());
        open.retain(|(_, closed)| !closed.is_cancelled());
        if open.len() >= MOST {
            let mut held = HashMap::<_, usize>::new();
            open.iter().for_each(|&(address, _)| *held.entry(address).or_default() += 1);
            let oldest = (0..open.len()).rev().max_by_key(|&index| held[&open[index].0]);
            open.remove(oldest.unwrap_or(0)).1.cancel();
        }
        open.push((address, closed.clone()));
        thread.spawn(async move {
            closed.run_until_cancelled(serve).await;
            closed.cancel();
        });
    }
}
