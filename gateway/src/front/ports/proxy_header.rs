//! The PROXY protocol, by which a balancer says whose connection it carries.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use tokio::io::AsyncReadExt;

/// Reads exactly the header. A balancer's own health check names no source.
pub async fn read_proxy_header(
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
