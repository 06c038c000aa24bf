//! What happens to each message on its way to a link, or to a pool with a bandwidth.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use tidegate_protos::Rope;

use crate::{
    base::{
        config::BackendConfig,
        link::{Direction, Passage},
        live::Live,
    },
    upstream::{Cargo, Link, Messages},
};

#[derive(Clone)]
pub struct Meter {
    pub config: Live<BackendConfig>,
    pub link: Arc<Link>,
}

impl Meter {
    pub async fn await_turn(&self, cargo: Option<&Cargo>, bytes: usize) {
        let Some(cargo) = cargo else { return };
        let wire = self.config.load().pool.wire.clone();
        if let Some(wire) = wire {
            (cargo.has_passed)(Box::pin(wire.take_turn(bytes)).await);
        }
    }

    /// Compresses a message if it is given a `kind`, and waits for its turn.
    pub async fn prepare(&self, kind: Option<usize>, cargo: Option<&Cargo>, framed: Rope) -> Rope {
        self.link.count_plain(Direction::Sent, framed.len());
        let framed = match kind {
            Some(kind) => self.link.packer.pack(kind, framed).await,
            None => framed,
        };
        self.await_turn(cargo, framed.len()).await;
        framed
    }

    pub fn pace(&self, kind: Option<usize>, messages: Messages) -> BoxStream<'static, Rope> {
        let meter = self.clone();
        let prepare = move |(framed, cargo): (_, Option<_>)| {
            let meter = meter.clone();
            async move { meter.prepare(kind, cargo.as_ref(), framed).await }
        };
        messages.then(prepare).boxed()
    }

    /// `bytes` is all of the reply so far, as it was on the wire.
    pub fn count_reply(&self, cargo: Option<&Cargo>, bytes: usize) {
        let Some(cargo) = cargo else { return };
        if let Some(wire) = &self.config.load().pool.wire {
            (cargo.has_passed)(Passage { seconds: wire.seconds_for(bytes), has_waited: false });
        }
    }
}
