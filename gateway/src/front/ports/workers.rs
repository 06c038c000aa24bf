//! Each connection lives on one thread, with its requests and their backend connections, so a
//! request wakes no other thread unless it has to queue.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tidegate_protos::Status;
use tokio::{net::TcpStream, runtime::Handle, time::Instant};
use tokio_util::task::TaskTracker;

use super::{
    accept::{Arrival, Fronts, Port},
    watchers::Watchers,
};
use crate::base::{
    config::Protocol,
    memory::{Account, Budget},
    net::tune_socket,
};

/// Connections beyond the limit that are told why. Any more are just closed.
const MAX_REFUSALS: usize = 256;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const MAX_WATCHERS: usize = 64;
/// Nodes that have yet to show a credential. A whole pool does so at once after a restart.
const MAX_KNOCKERS: usize = 2048;
const KNOCK_TIME: Duration = Duration::from_secs(10);
/// While unread replies hold others up, a reader may stall for this long.
const CHOKED_PATIENCE: Duration = Duration::from_secs(1);

pub struct Workers {
    fronts: Fronts,
    budget: Arc<Budget>,
    threads: Vec<(Handle, TaskTracker)>,
    /// For the metrics and admin ports, so that no scrape holds up a client or a probe.
    watchers_thread: Handle,
    refusals: TaskTracker,
    scrapers: Watchers<MAX_WATCHERS>,
    admins: Watchers<MAX_WATCHERS>,
    knockers: Watchers<MAX_KNOCKERS>,
    readers: Mutex<SlotMap<DefaultKey, Recipient>>,
}

/// A client, as one who must take its replies.
struct Recipient {
    account: Arc<Account>,
    /// Since when the client has taken none of its replies.
    stalled_since: Option<Instant>,
}

impl Workers {
    pub fn new(
        fronts: Fronts,
        budget: Arc<Budget>,
        threads: &[Handle],
        watchers_thread: Handle,
    ) -> Workers {
        let threads = threads.iter().map(|thread| (thread.clone(), TaskTracker::new())).collect();
        let (refusals, scrapers, admins, knockers, readers) = Default::default();
        Workers {
            fronts,
            budget,
            threads,
            watchers_thread,
            refusals,
            scrapers,
            admins,
            knockers,
            readers,
        }
    }

    pub(super) fn adopt(self: &Arc<Self>, stream: TcpStream, from: SocketAddr, port: &Arc<Port>) {
        tune_socket(&stream);
        let Ok(stream) = stream.into_std() else { return };
        let refusal = port.is_for_clients().then(|| self.refusal()).flatten();
        let (account, is_refused) = (self.budget.open_account(), refusal.is_some());
        let (arrival, workers) =
            (Arrival { port: port.clone(), from, account: account.clone(), refusal }, self.clone());
        // A socket belongs to the thread that takes it up.
        let serve = async move {
            if let Ok(stream) = TcpStream::from_std(stream) {
                workers.fronts.serve(arrival, stream).await;
            }
        };
        match port.protocol {
            Protocol::Admin => self.admins.admit(from.ip(), &self.watchers_thread, serve),
            Protocol::Metrics => self.scrapers.admit(from.ip(), &self.watchers_thread, serve),
            Protocol::Join => {
                let (thread, _) = &self.threads[rand::random_range(0..self.threads.len())];
                let knock = async { _ = tokio::time::timeout(KNOCK_TIME, serve).await };
                self.knockers.admit(from.ip(), thread, knock)
            }
            _ if !is_refused => self.hand_over(account, Box::pin(serve)),
            _ if self.refusals.len() < MAX_REFUSALS => {
                drop(self.refusals.spawn(tokio::time::timeout(REFUSAL_TIME, serve)))
            }
            _ => {}
        }
    }

    fn refusal(&self) -> Option<Status> {
        let (gate, open) =
            (&self.fronts.gate, self.threads.iter().map(|(_, connections)| connections.len()));
        let limit = gate.config.load().limits.connections;
        if self.fronts.api.stopping.is_cancelled() {
            return Some(Status::unavailable("Server exiting"));
        }
        (open.sum::<usize>() >= limit).then(|| {
            gate.metrics.connections_refused.inc();
            Status::unavailable(format!(
                "the gateway has reached its limit of {limit} connections (limits.connections)"
            ))
        })
    }

    fn hand_over(
        self: &Arc<Self>,
        account: Arc<Account>,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        let least_loaded = self.threads.iter().min_by_key(|(_, connections)| connections.len());
        let (Some((thread, connections)), workers) = (least_loaded, self.clone()) else { return };
        let connection = async move {
            let open = &workers.fronts.gate.metrics.connections;
            let key = workers
                .readers
                .lock()
                .insert(Recipient { account: account.clone(), stalled_since: None });
            open.inc();
            account.evicted.run_until_cancelled(serve).await;
            open.dec();
            workers.readers.lock().remove(key);
        };
        connections.spawn_on(connection, thread);
    }

    /// Resolves when every admitted connection has ended.
    pub async fn idle(&self) {
        for (_, connections) in &self.threads {
            connections.close();
            connections.wait().await;
        }
    }

    /// A client may leave its replies unread for as long as nobody else needs the memory.
    /// Runs until it is dropped.
    pub async fn evict_stalled_readers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHOKED_PATIENCE / 2).await;
            let budget = &self.budget;
            budget.review();
            let slow_peer = self.fronts.gate.config.load().limits.slow_peer;
            let patience = budget
                .is_choked()
                .then_some(CHOKED_PATIENCE)
                .or(budget.is_tight().then_some(slow_peer));
            for Recipient { account, stalled_since } in self.readers.lock().values_mut() {
                *stalled_since =
                    account.check_stalled().then(|| stalled_since.unwrap_or_else(Instant::now));
                if stalled_since
                    .zip(patience)
                    .is_some_and(|(since, patience)| since.elapsed() >= patience)
                {
                    self.fronts.gate.metrics.readers_evicted.inc();
                    account.evicted.cancel();
                }
            }
        }
    }
}
