//! JSON messages, each after its length in four bytes. An empty one is a heartbeat.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::{Serialize, de::DeserializeOwned};
use tidegate_protos::tls::Stream;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A peer that sends no byte for this long is lost.
pub const SILENCE: Duration = Duration::from_secs(10);
/// A plan carries its input files.
const LARGEST_MESSAGE: u64 = 256 << 20;
const QUEUED: usize = 4;

pub struct Link<In> {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<anyhow::Result<In>>,
    reader: AbortOnDropHandle<()>,
    writer: AbortOnDropHandle<()>,
}

pub fn encode(message: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    ensure!(
        json.len() as u64 <= LARGEST_MESSAGE,
        "the link takes at most 256 MiB at once; use less input data"
    );
    Ok([&(json.len() as u32).to_be_bytes(), json.as_slice()].concat())
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), encoded: &[u8]) -> std::io::Result<()> {
    stream.write_all(encoded).await?;
    stream.flush().await
}

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: u64,
) -> anyhow::Result<T> {
    let silent = || format!("it was silent for {} s", SILENCE.as_secs());
    let mut length = 0;
    while length == 0 {
        length = timeout(SILENCE, stream.read_u32())
            .await
            .ok()
            .with_context(silent)?
            .context("the connection ended")?
            .into();
    }
    ensure!(
        length <= limit,
        "it sent something that is no message of this link; do both ends agree on TLS?"
    );
    let (mut rest, mut bytes) = (stream.take(length), Vec::new());
    while rest.limit() > 0 {
        let read = timeout(SILENCE, rest.read_buf(&mut bytes)).await.ok().with_context(silent)?;
        ensure!(read.is_ok_and(|read| read > 0), "the connection ended");
    }
    serde_json::from_slice(&bytes).context("it sent an unreadable message")
}

impl<In: DeserializeOwned + Send + 'static> Link<In> {
    pub fn new(stream: Stream) -> Link<In> {
        let (mut reading, mut writing) = tokio::io::split(stream);
        let ((outgoing, mut queued), (received, incoming)) =
            (mpsc::channel::<Vec<u8>>(QUEUED), mpsc::channel(QUEUED));
        let reader = tokio::spawn(async move {
            loop {
                let message = read(&mut reading, LARGEST_MESSAGE).await;
                let is_last = message.is_err();
                if received.send(message).await.is_err() || is_last {
                    return;
                }
            }
        });
        let writer = tokio::spawn(async move {
            while let Some(encoded) =
                timeout(HEARTBEAT, queued.recv()).await.unwrap_or(Some(vec![0; 4]))
            {
                if write(&mut writing, &encoded).await.is_err() {
                    return;
                }
            }
            let _ = writing.shutdown().await;
        });
        Link {
            outgoing,
            incoming,
            reader: AbortOnDropHandle::new(reader),
            writer: AbortOnDropHandle::new(writer),
        }
    }

    /// A broken connection shows when the next message is awaited.
    pub async fn send(&self, message: &impl Serialize) -> anyhow::Result<()> {
        let _ = self.outgoing.send(encode(message)?).await;
        Ok(())
    }

    /// For what the next message would replace anyway: dropped while another waits to be sent.
    pub fn offerer<Out: Serialize>(&self) -> impl Fn(Out) + use<In, Out> {
        let outgoing = self.outgoing.clone();
        move |message| {
            if outgoing.capacity() == QUEUED {
                encode(&message).into_iter().for_each(|encoded| drop(outgoing.try_send(encoded)));
            }
        }
    }

    pub async fn receive(&mut self) -> anyhow::Result<In> {
        self.incoming.recv().await.unwrap_or_else(|| Err(anyhow!("the connection ended")))
    }

    pub fn is_lost(&self) -> bool {
        self.reader.is_finished()
    }

    /// Waits for the peer to close too, since a reset could overtake the last message.
    pub async fn close(self) {
        let Link { outgoing, reader, writer, .. } = self;
        drop(outgoing);
        let _ = timeout(2 * HEARTBEAT, async { (writer.await, reader.await) }).await;
    }
}
