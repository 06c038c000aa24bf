//! The sockets that the configuration asks for, kept across reloads.

use std::{
    collections::HashMap,
    io::{self, Write},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::net::{TcpListener, TcpSocket};

use super::{Workers, accept::Port};
use crate::{
    base::{
        config::{Config, ConfigError, Endpoint, Listen, Origin, Protocol},
        live::Publisher,
        tasks::{Supervisor, Task},
    },
    services::identity::Keyring,
};

/// Thousands of jobs start together. The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// A listener lasts across reloads as long as its key does. Port 0 is a different port for
/// each endpoint, so there the key includes the endpoint's name.
type Key = (Protocol, SocketAddr, Option<String>);

pub struct Listeners {
    workers: Arc<Workers>,
    supervisor: Supervisor,
    open: HashMap<Key, Listener>,
}

struct Listener {
    port: Arc<Port>,
    _accepting: Task,
}

/// Sockets that are bound, and not accepted on yet.
pub struct Bound(HashMap<Key, TcpListener>);

fn key(endpoint: &Endpoint, listen: &Listen) -> Key {
    (listen.protocol, listen.address, (listen.address.port() == 0).then(|| endpoint.name.clone()))
}

impl Listeners {
    pub fn new(workers: Arc<Workers>, supervisor: Supervisor) -> Listeners {
        Listeners { workers, supervisor, open: HashMap::new() }
    }

    /// Binds the addresses that are new.
    pub fn bind(&self, config: &Config) -> Result<Bound, ConfigError> {
        let mut bound = HashMap::new();
        for endpoint in config.all_endpoints() {
            for listen in endpoint
                .listeners
                .iter()
                .filter(|listen| !self.open.contains_key(&key(endpoint, listen)))
            {
                match bind(listen.address).map_err(|error| explain(listen, &error)) {
                    // A second gateway on one machine need not have been told of this port.
                    Err(error)
                        if listen.protocol == Protocol::Admin
                            && listen.origin.0 == Origin::DEFAULTS =>
                    {
                        tracing::warn!("there is no admin port: {error}");
                    }
                    socket => drop(bound.insert(key(endpoint, listen), socket?)),
                }
            }
        }
        Ok(Bound(bound))
    }

    /// Gives the listeners that stay, and their connections, the settings of `config`.
    pub fn update_endpoints(&self, config: &Config, keyring: &Keyring) {
        for endpoint in config.all_endpoints() {
            let staying = endpoint
                .listeners
                .iter()
                .filter_map(|listen| self.open.get(&key(endpoint, listen)));
            for listener in staying {
                listener
                    .port
                    .acceptor
                    .store(endpoint.tls.as_ref().and_then(|tls| keyring.acceptor(tls)));
                listener.port.endpoint.store(endpoint.clone());
            }
        }
    }

    /// Accepts on the addresses of `config` and no others. Open connections stay.
    pub fn switch(&mut self, config: &Config, keyring: &Keyring, Bound(mut bound): Bound) {
        let mut before = std::mem::take(&mut self.open);
        for endpoint in config.all_endpoints() {
            let (mut line, unopened) = (String::from("listening"), bound.len());
            if !endpoint.name.is_empty() {
                line += &format!(" endpoint={}", endpoint.name);
            }
            for listen in &endpoint.listeners {
                let key = key(endpoint, listen);
                let started =
                    bound.remove(&key).map(|socket| self.start(socket, listen, endpoint, keyring));
                let Some(listener) = started.or_else(|| before.remove(&key)) else { continue };
                line += &format!(" {}={}", listen.protocol.name(), listener.port.address);
                self.open.insert(key, listener);
            }
            if bound.len() < unopened {
                // Nobody may be reading any more.
                let _ = writeln!(io::stdout(), "{line}");
            }
        }
    }

    /// gRPC clients and nodes move on to another address when one refuses them. The other ports stay
    /// open during shutdown, to say that the gateway is not ready.
    pub fn close_grpc(&mut self) {
        self.open.retain(|(protocol, ..), _| !matches!(protocol, Protocol::Grpc | Protocol::Join));
    }

    fn start(
        &self,
        socket: TcpListener,
        listen: &Listen,
        endpoint: &Endpoint,
        keyring: &Keyring,
    ) -> Listener {
        let address = socket.local_addr().unwrap_or(listen.address);
        let port = Arc::new(Port {
            protocol: listen.protocol,
            address,
            endpoint: Publisher::new(endpoint.clone()),
            acceptor: Publisher::new(endpoint.tls.as_ref().and_then(|tls| keyring.acceptor(tls))),
        });
        let (workers, own) = (self.workers.clone(), port.clone());
        let accepting = self.supervisor.start(format!("the listener on {address}"), async move {
            loop {
                match socket.accept().await {
                    Ok((stream, from)) => workers.adopt(stream, from, &own),
                    Err(error) => {
                        tracing::warn!(%address, %error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
        Listener { port, _accepting: accepting }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn explain(listen: &Listen, error: &io::Error) -> ConfigError {
    let name = listen.protocol.name();
    let setting = match listen.protocol {
        Protocol::Join => "the `join.listen` key".into(),
        Protocol::Admin => "--admin or the `admin.listen` key".into(),
        _ => format!("--{name} or the `{name}` key"),
    };
    let problem = listen.origin.error(format_args!("cannot listen on {}: {error}", listen.address));
    match error.kind() {
        io::ErrorKind::AddrInUse => problem
            .fix(format_args!("stop what is using the port, or choose another with {setting}")),
        io::ErrorKind::PermissionDenied => problem.fix("choose a port above 1023"),
        _ => problem.fix("use an address of this machine, such as 127.0.0.1 or 0.0.0.0"),
    }
}
