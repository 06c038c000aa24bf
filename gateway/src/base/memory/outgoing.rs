use std::{
    io::IoSlice,
    sync::{Arc, atomic::Ordering},
};

use bytes::Buf;
use tidegate_protos::Rope;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Account, Lease};

/// What a queued frame costs besides its bytes.
const OVERHEAD: usize = 512;

/// Bytes on their way to a client. They stay charged until the socket has taken them.
pub struct Outgoing {
    bytes: Rope,
    account: Arc<Account>,
    _lease: Lease,
    _place: Option<OwnedSemaphorePermit>,
}

impl Outgoing {
    pub fn new(bytes: Rope, account: &Arc<Account>) -> Outgoing {
        Outgoing {
            _lease: account.for_sending(bytes.len() + OVERHEAD),
            account: account.clone(),
            bytes,
            _place: None,
        }
    }

    pub fn into_bytes(self) -> Rope {
        self.bytes
    }
}

/// Holds one call's unsent bytes far under its connection's allowance. A link's or a proxy's
/// connection carries many clients, and one that stops reading must not hold up the rest.
pub struct Backlog {
    room: Arc<Semaphore>,
    most: u32,
}

impl Backlog {
    pub fn new(account: &Account) -> Backlog {
        let most = (account.allowance() / 64).clamp(1, 1 << 20);
        Backlog { room: Semaphore::new(most).into(), most: most as u32 }
    }

    pub async fn admit(&self, outgoing: Outgoing) -> Outgoing {
        let bytes = (outgoing.bytes.len() + OVERHEAD).min(self.most as usize) as u32;
        Outgoing { _place: self.room.clone().acquire_many_owned(bytes).await.ok(), ..outgoing }
    }
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.bytes.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.account.progressed.store(true, Ordering::Relaxed);
        self.bytes.advance(count);
    }
}
