//! Each connection lives on one thread, with its requests and their backend connections, so a
//! request wakes no other thread unless it has to queue.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tidegate_protos::{Code, Status};
use tokio::time::Instant;
use tokio::{
    net::TcpStream,
    runtime::{self, Handle},
};
use tokio_util::task::TaskTracker;

use super::{accept::Arrival, watchers::Watchers};
use crate::{
    base::{
        config::{Endpoint, Protocol},
        memory::Account,
        net::{become_worker, tune_socket},
    },
    client::Client,
    gateway::Gateway,
};

/// Connections beyond the limit that are told why. Any more are just closed.
const MAX_REFUSALS: usize = 256;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// While unread replies hold others up, a reader may stall for this long.
const CHOKED_PATIENCE: Duration = Duration::from_secs(1);

pub struct Workers {
    gateway: Arc<Gateway>,
    threads: Vec<(Handle, TaskTracker)>,
    refusals: TaskTracker,
    scrapers: Watchers,
    admins: Watchers,
    readers: Mutex<SlotMap<DefaultKey, Recipient>>,
}

/// A client, as one who must take its replies.
struct Recipient {
    account: Arc<Account>,
    /// Since when the client has taken none of its replies.
    stalled_since: Option<Instant>,
}

impl Workers {
    pub fn start(gateway: &Arc<Gateway>) -> io::Result<Arc<Workers>> {
        let threads = (0..gateway.workers).map(|index| {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                become_worker(index);
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok((handle, TaskTracker::new()))
        });
        let (refusals, scrapers, admins, readers) = Default::default();
        let workers = Arc::new(Workers {
            gateway: gateway.clone(),
            threads: threads.collect::<io::Result<_>>()?,
            refusals,
            scrapers,
            admins,
            readers,
        });
        tokio::spawn(workers.clone().evict_stalled_readers());
        Ok(workers)
    }

    pub fn adopt(
        self: &Arc<Self>,
        stream: TcpStream,
        address: SocketAddr,
        (protocol, is_local): (Protocol, bool),
        endpoint: &Arc<ArcSwap<Endpoint>>,
        acceptor: Option<tidegate_protos::tls::Acceptor>,
    ) {
        let gateway = self.gateway.clone();
        tune_socket(&stream);
        let is_limited = matches!(protocol, Protocol::Http | Protocol::Grpc);
        let refusal = is_limited.then(|| self.refusal()).flatten();
        let (account, tenant) = (gateway.budget.open_account(), gateway.roster.stranger.clone());
        let stranger = Client { gateway, endpoint: endpoint.clone(), address, account, tenant };
        let arrival = Arrival { stranger, protocol, is_local, refusal, acceptor };
        let watchers = if protocol == Protocol::Admin { &self.admins } else { &self.scrapers };
        match (is_limited, &arrival.refusal) {
            (false, _) => watchers.admit(address.ip(), arrival.serve(stream)),
            (true, Some(_)) if self.refusals.len() < MAX_REFUSALS => {
                self.refusals.spawn(tokio::time::timeout(REFUSAL_TIME, arrival.serve(stream)));
            }
            (true, None) => self.hand_over(arrival, stream),
            _ => {}
        }
    }

    fn refusal(&self) -> Option<Status> {
        let limit = self.gateway.config.load().limits.connections;
        if self.gateway.draining.is_cancelled() {
            return Some(Status::unavailable("Server exiting"));
        }
        (self.threads.iter().map(|(_, connections)| connections.len()).sum::<usize>() >= limit).then(|| {
            self.gateway.metrics.connections_refused.inc();
            Status::new(Code::UNAVAILABLE, format!("the gateway has reached its limit of {limit} connections (limits.connections)"))
        })
    }

    fn hand_over(self: &Arc<Self>, arrival: Arrival, stream: TcpStream) {
        let least_loaded = self.threads.iter().min_by_key(|(_, connections)| connections.len());
        let (Some((thread, connections)), Ok(stream)) = (least_loaded, stream.into_std()) else {
            return;
        };
        let workers = self.clone();
        let connection = async move {
            let Ok(stream) = TcpStream::from_std(stream) else { return };
            let (account, open) =
                (arrival.stranger.account.clone(), &workers.gateway.metrics.connections);
            let key = workers
                .readers
                .lock()
                .insert(Recipient { account: account.clone(), stalled_since: None });
            open.inc();
            account.evicted.run_until_cancelled(arrival.serve(stream)).await;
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
    async fn evict_stalled_readers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHOKED_PATIENCE / 2).await;
            let budget = &self.gateway.budget;
            budget.review();
            let slow_peer = self.gateway.config.load().limits.slow_peer;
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
                    self.gateway.metrics.readers_evicted.inc();
                    account.evicted.cancel();
                }
            }
        }
    }
}
