use std::{
    io::IoSlice,
    sync::{Arc, atomic::Ordering},
};

use bytes::Buf;
use tidegate_protos::Rope;

use super::{Account, Lease};

/// What a queued frame costs besides its bytes.
const OVERHEAD: usize = 512;

/// Bytes on their way to a client. They stay charged until the socket has taken them.
pub struct Outgoing {
    bytes: Rope,
    account: Arc<Account>,
    _lease: Lease,
}

impl Outgoing {
    pub fn new(bytes: Rope, account: &Arc<Account>) -> Outgoing {
        Outgoing {
            _lease: account.for_sending(bytes.len() + OVERHEAD),
            account: account.clone(),
            bytes,
        }
    }

    pub fn into_bytes(self) -> Rope {
        self.bytes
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
