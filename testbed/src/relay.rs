//! A plain TCP relay: the least that a hop which copies bytes can cost.

use std::{io, net::SocketAddr, str::FromStr};

use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

/// Smaller buffers cost more system calls, and larger ones leave the cache.
const BUFFER: usize = 256 * 1024;
const MAX_CONNECTIONS: usize = 16_384;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    listen: SocketAddr,
    target: SocketAddr,
}

impl FromStr for Route {
    type Err = String;

    fn from_str(text: &str) -> Result<Route, String> {
        let loopback = |address: &str| {
            let parsed =
                address.parse().ok().filter(|parsed: &SocketAddr| parsed.ip().is_loopback());
            parsed.ok_or(format!("{address} is not a loopback address with a port"))
        };
        let (listen, target) = text.split_once('=').ok_or("expected LISTEN=TARGET")?;
        Ok(Route { listen: loopback(listen)?, target: loopback(target)? })
    }
}

/// Relays on the calling thread alone, so that no request wakes another.
pub fn run(routes: &[Route]) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut listeners = JoinSet::new();
        for route in routes {
            listeners.spawn(serve(TcpListener::bind(route.listen).await?, route.target));
        }
        println!("listening");
        tokio::select! {
            Some(failed) = listeners.join_next() => failed?,
            interrupted = tokio::signal::ctrl_c() => interrupted,
        }
    })
}

async fn serve(listener: TcpListener, target: SocketAddr) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (mut near, _) = listener.accept().await?;
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            connections.spawn(async move {
                let mut far = TcpStream::connect(target).await?;
                near.set_nodelay(true).and(far.set_nodelay(true))?;
                copy_bidirectional_with_sizes(&mut near, &mut far, BUFFER, BUFFER).await
            });
        }
    }
}
