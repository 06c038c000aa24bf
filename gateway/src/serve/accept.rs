//! From a socket to a connection: the PROXY header, a seat, and TLS.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tidegate_protos::{
    Status,
    tls::{Acceptor, Alpn, Stream},
};
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::{
    admin,
    base::config::Protocol,
    client::{Client, Connection},
    grpc,
    identity::Certificate,
    rest,
    tenants::Occupant,
};

pub struct Arrival {
    pub stranger: Client,
    pub protocol: Protocol,
    /// The listener's address is loopback.
    pub is_local: bool,
    pub refusal: Option<Status>,
    pub acceptor: Option<Acceptor>,
}

impl Arrival {
    pub async fn serve(self, stream: TcpStream) {
        let (gateway, protocol, address) =
            (self.stranger.gateway.clone(), self.protocol, self.stranger.address);
        let patience = gateway.config.load().limits.slow_peer;
        let opening = tokio::time::timeout(patience, Box::pin(self.open(stream)));
        // One that came during shutdown gets its answer, and its own time limit.
        let is_late = gateway.draining.is_cancelled();
        let opened = tokio::select! {
            biased;
            opened = opening => opened.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())),
            () = gateway.draining.cancelled(), if !is_late => return,
        };
        let (peer, stream) = match opened {
            Ok((peer, stream)) => (Arc::new(peer), stream),
            Err(error) => {
                return tracing::debug!(client = %address, %error, "a connection failed to open");
            }
        };
        // Boxed, so that a connection pays for the state of one protocol only.
        match protocol {
            Protocol::Grpc => Box::pin(grpc::serve(peer, stream)).await,
            Protocol::Http => Box::pin(rest::serve(peer, stream, rest::answer)).await,
            Protocol::Metrics => Box::pin(rest::serve(peer, stream, rest::answer_scrape)).await,
            Protocol::Admin => Box::pin(rest::serve(peer, stream, admin::answer)).await,
        }
    }

    async fn open(self, mut stream: TcpStream) -> io::Result<(Connection, Stream)> {
        let Arrival { mut stranger, protocol, mut is_local, refusal, acceptor } = self;
        let (endpoint, gateway) = (stranger.endpoint.load_full(), stranger.gateway.clone());
        if endpoint
            .balancers
            .iter()
            .any(|network| network.contains(&stranger.address.ip().to_canonical()))
        {
            stranger.address = read_proxy_header(&mut stream).await?.unwrap_or(stranger.address);
            is_local = false;
        }
        stranger.address.set_ip(stranger.address.ip().to_canonical());

        let config = gateway.config.load_full();
        let mut seat = (matches!(protocol, Protocol::Grpc | Protocol::Http) && refusal.is_none())
            .then(|| gateway.seats.seat());
        if let Some(seat) = seat.as_mut().filter(|_| config.grants.is_some()) {
            seat.give_to(Occupant::Source(stranger.address.ip()), config.limits.connections, None)
                .map_err(|held| {
                    gateway.metrics.connections_refused.inc();
                    io::Error::other(format!(
                        "its address has {held} connections that have shown no identity"
                    ))
                })?;
        }
        let (stream, certificate) = match &endpoint.tls {
            Some(_) => {
                acceptor
                    .ok_or(io::ErrorKind::PermissionDenied)?
                    .accept(
                        stream,
                        if protocol == Protocol::Grpc { Alpn::Http2 } else { Alpn::Http1 },
                    )
                    .await?
            }
            None => (Stream::Left(stream), None),
        };
        let certificate = certificate
            .map(|chain| Certificate::parse(chain).ok_or(io::ErrorKind::InvalidData))
            .transpose()?;
        let (stranger, seat, known) = (Arc::new(stranger), seat.map(Into::into), None.into());
        Ok((Connection { stranger, certificate, is_local, refusal, seat, known }, stream))
    }
}

/// Reads exactly the header. A balancer's own health check names no source.
async fn read_proxy_header(
    stream: &mut (impl AsyncReadExt + Unpin),
) -> io::Result<Option<SocketAddr>> {
    use ppp::{v1, v2};
    const LONGEST_V1: usize = 107;
    let invalid = || io::Error::other("a listed balancer sent no valid PROXY header");
    let source = |address: IpAddr, port| Some(SocketAddr::new(address, port));

    let mut header = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        let (kind, len) = (stream.read_u16().await?, stream.read_u16().await?);
        header.extend([kind, len].into_iter().flat_map(u16::to_be_bytes));
        stream.take(len.into()).read_to_end(&mut header).await?;
        let header = v2::Header::try_from(&header[..]).map_err(|_| invalid())?;
        return Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(ends) => source(ends.source_address.into(), ends.source_port),
            v2::Addresses::IPv6(ends) => source(ends.source_address.into(), ends.source_port),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < LONGEST_V1 {
        header.push(stream.read_u8().await?);
    }
    let text = str::from_utf8(&header).ok().filter(|text| text.is_ascii()).ok_or_else(invalid)?;
    Ok(match v1::Header::try_from(text).map_err(|_| invalid())?.addresses {
        v1::Addresses::Tcp4(ends) => source(ends.source_address.into(), ends.source_port),
        v1::Addresses::Tcp6(ends) => source(ends.source_address.into(), ends.source_port),
        v1::Addresses::Unknown => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_proxy_header_is_read_to_its_end_and_damage_never_panics() {
        let v1 = b"PROXY TCP4 192.0.2.7 192.0.2.1 99 8001\r\nrest".to_vec();
        let v2 = [
            ppp::v2::PROTOCOL_PREFIX,
            &[0x21, 0x11, 0, 12, 192, 0, 2, 7, 192, 0, 2, 1, 0, 99, 31, 65],
            b"rest",
        ]
        .concat();
        for bytes in [v1, v2] {
            let mut stream = &bytes[..];
            assert_eq!(read_proxy_header(&mut stream).await.unwrap(), "192.0.2.7:99".parse().ok());
            assert_eq!(stream, b"rest");
            for (at, byte) in (0..bytes.len())
                .flat_map(|at| [0, b'\r', b'\n', b' ', 0xc3, 0xff].map(|byte| (at, byte)))
            {
                let damaged = [&bytes[..at], &[byte], &bytes[at + 1..]].concat();
                let read = read_proxy_header(&mut &damaged[..]).await;
                assert!(read.is_err() || at >= 6 || damaged == bytes);
            }
        }
    }
}
