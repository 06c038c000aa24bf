//! How a node joins. It dials, sends a [`Knock`] and reads a [`Welcome`]. From then on the gateway is
//! the client of HTTP/2, and the node its server. Fields may be added, and never renumbered.

use std::io::{self, ErrorKind};

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::GatewayId;

/// The node answers this once it wants to leave.
pub const WATCH: &str = "/tidegate.Node/Watch";
pub const PULSE: &str = "/tidegate.Node/Pulse";
/// Like a link's tunnel, to Triton's metrics port.
pub const METRICS: &str = "/tidegate.Node/Metrics";

/// With the protocol's version.
const OPENING: &[u8; 16] = b"tidegate-join/1\n";
const LARGEST: u16 = 8192;

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct Knock {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub token: String,
    /// A secret that the node draws. Its name follows from it, so no other can take its place.
    #[prost(bytes, tag = "3")]
    pub key: Vec<u8>,
    /// Those that it has joined already. Two addresses may lead to one.
    #[prost(fixed64, repeated, tag = "4")]
    pub gateways: Vec<GatewayId>,
    #[prost(message, required, tag = "5")]
    pub about: About,
}

/// What a node says of itself. It is only shown.
#[derive(Clone, Message)]
pub struct About {
    #[prost(string, tag = "1")]
    pub host: String,
    /// Its Triton's, for gRPC.
    #[prost(uint32, tag = "2")]
    pub port: u32,
    #[prost(string, tag = "3")]
    pub gpu: String,
    #[prost(string, tag = "4")]
    pub batch_system: String,
    #[prost(string, tag = "5")]
    pub job: String,
    #[prost(uint32, optional, tag = "6")]
    pub seconds_left: Option<u32>,
}

#[derive(Clone, Message)]
pub struct Welcome {
    #[prost(fixed64, tag = "1")]
    pub gateway: GatewayId,
    /// The node's name there. Empty unless it is let in.
    #[prost(string, tag = "2")]
    pub name: String,
    /// Empty unless trying again is useless.
    #[prost(string, tag = "3")]
    pub refusal: String,
    /// Why not now.
    #[prost(string, tag = "4")]
    pub delay: String,
}

#[derive(Clone, Copy, Message)]
pub struct Pulse {
    /// For the node's own probe of its Triton.
    #[prost(uint32, tag = "1")]
    pub patience_ms: u32,
    /// The gateway has found that Triton's GPU can run nothing more.
    #[prost(bool, tag = "2")]
    pub is_broken: bool,
}

#[derive(Clone, Message)]
pub struct Beat {
    #[prost(enumeration = "Condition", tag = "1")]
    pub condition: i32,
    #[prost(string, tag = "2")]
    pub reason: String,
}

/// Of the node's Triton.
#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub enum Condition {
    Down = 0,
    Up = 1,
    Draining = 2,
    Busy = 3,
    Silent = 4,
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    let message = message.encode_to_vec();
    let length = u16::try_from(message.len()).ok().filter(|&length| length <= LARGEST);
    let length = length.ok_or_else(too_large)?.to_be_bytes();
    stream.write_all(&[&OPENING[..], &length, &message].concat()).await?;
    stream.flush().await
}

/// It takes no byte beyond the message. The kind of an error that will recur is `InvalidData`.
pub async fn read<M: Message + Default>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    // One at a time, since a peer that speaks something else may have less to say.
    for &expected in OPENING {
        if stream.read_u8().await? != expected {
            let problem = "it is no join port, or only one side uses TLS";
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
    }
    let length = Some(stream.read_u16().await?).filter(|&length| length <= LARGEST);
    let mut message = vec![0; length.ok_or_else(too_large)?.into()];
    stream.read_exact(&mut message).await?;
    Ok(M::decode(&message[..])?)
}

fn too_large() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the greeting is over {LARGEST} bytes"))
}

#[cfg(feature = "fuzzing")]
pub fn fuzz(data: &[u8]) {
    use futures_util::FutureExt;
    for bytes in [data, &[OPENING, data].concat()] {
        assert!(read::<Knock>(&mut &*bytes).now_or_never().is_some());
        assert!(read::<Welcome>(&mut &*bytes).now_or_never().is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_greeting_is_read_to_its_end_and_no_further() {
        let mut bytes = Vec::new();
        write(&mut bytes, &Welcome { name: "n".into(), ..Welcome::default() }).await.unwrap();
        bytes.extend(b"PRI");
        let mut rest = &bytes[..];
        assert_eq!(read::<Welcome>(&mut rest).await.unwrap().name, "n");
        assert_eq!(rest, b"PRI");
    }

    #[tokio::test]
    async fn other_protocols_and_large_greetings_are_refused_at_once() {
        for bytes in [&b"\x15"[..], b"GET", &[&OPENING[..], &[0xff, 0xff]].concat()] {
            let error = read::<Welcome>(&mut &*bytes).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }
}
