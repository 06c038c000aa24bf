//! Sockets, and the worker thread that each belongs to.

use std::{cell::Cell, collections::BTreeSet, io, net::SocketAddr, sync::Arc, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tidegate_protos::{
    grpc::CallError,
    tls::{Alpn, Connector, Stream},
};
use tokio::net::TcpStream;

use crate::base::config::HostPort;

/// Long enough for two lost SYNs. A silent server's work is rescued sooner, by its probes.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

thread_local! {
    static WORKER: Cell<Option<usize>> = const { Cell::new(None) };
}

pub fn become_worker(index: usize) {
    WORKER.set(Some(index));
}

/// `None` on the other threads.
pub fn worker_index() -> Option<usize> {
    WORKER.get()
}

pub async fn connect(
    address: &HostPort,
    tls: Option<Arc<Connector>>,
    alpn: Alpn,
) -> Result<Stream, CallError> {
    let connecting = async {
        let stream = TcpStream::connect(address.to_string()).await.inspect(tune_socket)?;
        match tls {
            Some(tls) => tls.connect(stream, address.host(), alpn).await,
            None => Ok(Stream::Left(stream)),
        }
    };
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
    connected
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| CallError::Unsent(format!("cannot connect to {address}: {error}")))
}

/// Never empty. A host with both kinds of address must not count twice, so IPv4 is preferred.
pub async fn look_up(name: &HostPort) -> Result<BTreeSet<SocketAddr>, String> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name.to_string()));
    let found = found.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let mut addresses = BTreeSet::from_iter(found.map_err(|error| error.to_string())?);
    let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
    addresses.retain(|address| address.is_ipv4() == has_v4);
    if addresses.is_empty() { Err("it has none".into()) } else { Ok(addresses) }
}

/// Jobs are silent for many minutes, so only TCP can tell a dead peer: within about a minute.
pub fn tune_socket(stream: &TcpStream) {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10))
        .with_retries(3);
    // These fail only on a connection that has already gone, which its first read will show.
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(stream).set_tcp_keepalive(&keepalive);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sockets_get_keepalive() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tune_socket(&stream);
        let socket = SockRef::from(&stream);
        assert!(socket.keepalive().unwrap());
        assert_eq!(socket.tcp_keepalive_time().unwrap(), Duration::from_secs(30));
    }
}
