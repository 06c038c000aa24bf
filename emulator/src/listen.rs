use std::{convert::Infallible, io, net::SocketAddr, pin::pin, sync::Arc};

use anyhow::Context;
use http::StatusCode;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{grpc, metrics, rest, server::Server};

const GRPC: usize = 1;
const METRICS: usize = 2;

/// The HTTP, gRPC and metrics ports.
pub struct Ports {
    pub addresses: [SocketAddr; 3],
    /// Bound and not listening: they keep the ports ours while the server is "crashed".
    _reserved: Vec<TcpSocket>,
    accepting: Vec<AbortOnDropHandle<()>>,
    /// Each value tells the open connections to end: gracefully or not.
    ending: watch::Sender<bool>,
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).map(|()| socket)
}

impl Ports {
    pub fn reserve(mut addresses: [SocketAddr; 3]) -> anyhow::Result<Ports> {
        let mut reserved = Vec::new();
        for address in &mut addresses {
            let socket = bind(*address).with_context(|| format!("cannot listen on {address}"))?;
            *address = socket.local_addr()?;
            reserved.push(socket);
        }
        Ok(Ports {
            addresses,
            _reserved: reserved,
            accepting: Vec::new(),
            ending: watch::Sender::default(),
        })
    }

    pub fn open(&mut self, server: &Arc<Server>) -> io::Result<()> {
        for port in self.accepting.len()..self.addresses.len() {
            let listener = bind(self.addresses[port])?.listen(4096)?;
            let (server, ending) = (server.clone(), self.ending.clone());
            self.accepting.push(AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    match listener.accept().await {
                        Ok((stream, _)) => drop(tokio::spawn(serve(
                            server.clone(),
                            port,
                            stream,
                            ending.subscribe(),
                        ))),
                        Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                    }
                }
            })));
        }
        Ok(())
    }

    pub fn close(&mut self) {
        self.accepting.clear();
        self.drop_connections(false);
    }

    pub fn drop_connections(&self, gracefully: bool) {
        self.ending.send_replace(gracefully);
    }
}

async fn serve(
    server: Arc<Server>,
    port: usize,
    stream: TcpStream,
    mut ending: watch::Receiver<bool>,
) {
    let _ = stream.set_nodelay(true);
    let io = TokioIo::new(stream);
    // hyper's two kinds of connection share no trait for this.
    macro_rules! run {
        ($connection:expr) => {{
            let mut connection = pin!($connection);
            while tokio::select! { _ = connection.as_mut() => false, told = ending.changed() => told.is_ok() && *ending.borrow() } {
                connection.as_mut().graceful_shutdown();
            }
        }};
    }
    if port == GRPC {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(8 << 20)
            .initial_connection_window_size(64 << 20)
            .max_frame_size(1 << 20);
        builder.max_concurrent_streams(None).max_pending_accept_reset_streams(4096);
        return run!(builder.serve_connection(io, TowerToHyperService::new(grpc::service(server))));
    }
    let server = &server;
    let service = service_fn(|request: http::Request<_>| async move {
        Ok::<_, Infallible>(match (port, request.uri().path()) {
            (METRICS, "/metrics") => {
                rest::respond(StatusCode::OK, "text/plain; charset=utf-8", metrics::render(server))
            }
            (METRICS, _) => rest::respond(StatusCode::NOT_FOUND, "text/plain", ""),
            _ => rest::answer(server, request).await,
        })
    });
    run!(http1::Builder::new().title_case_headers(true).serve_connection(io, service));
}
