use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs},
};

use http::uri::Authority;
use reqwest::Url;

use super::{ConfigError, Origin};

/// A backend's address. Its name is resolved at each connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// An IPv6 address keeps its brackets.
    host: String,
    port: u16,
}

impl HostPort {
    /// Accepts `host:port` and `[::1]:port`, alone or as a `grpc://` or `http://` URL.
    pub fn parse(text: &str, origin: &Origin) -> Result<HostPort, ConfigError> {
        let bad = |problem: &str| {
            origin.error(format_args!("the address `{}` {problem}", text.escape_debug()))
        };
        let lower = text.trim().to_ascii_lowercase();
        let rest = match lower.split_once("://") {
            None => &lower,
            Some(("grpc" | "http", rest)) => rest,
            Some(_) => return Err(bad("has an unknown scheme").fix("write it as HOST:PORT")),
        };
        let rest = rest.trim_end_matches('/');
        let Some((host, port)) = rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) else {
            return Err(
                bad("has no port").fix("write it as HOST:PORT, such as triton.example.org:8001")
            );
        };
        let is_name = |host: &str| {
            host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => {}
            None if host.is_empty() => {
                return Err(bad("has no host")
                    .fix("write 127.0.0.1:PORT, or 0.0.0.0:PORT to listen everywhere"));
            }
            None if is_name(host) => {}
            None if rest.contains("::") => {
                return Err(
                    bad("is ambiguous").fix("put IPv6 addresses in brackets, as in [::1]:8001")
                );
            }
            _ => return Err(bad("has an invalid host").fix("write one address as HOST:PORT")),
        }
        let port = port
            .parse()
            .map_err(|_| bad("has an invalid port").fix("end it with a number up to 65535"))?;
        Ok(HostPort { host: host.into(), port })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Triton's ports are neighbours: HTTP, gRPC, metrics.
    pub fn neighbour(&self, offset: i16) -> HostPort {
        HostPort { host: self.host.clone(), port: self.port.saturating_add_signed(offset) }
    }

    pub fn authority(&self) -> Authority {
        self.to_string().parse().expect("the host and port were checked")
    }

    pub fn to_listen(&self, origin: &Origin) -> Result<SocketAddr, ConfigError> {
        // Clients of `localhost` all try IPv4, and only some try IPv6.
        let found = self
            .to_string()
            .to_socket_addrs()
            .ok()
            .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        found.ok_or_else(|| {
            origin
                .error(format_args!("cannot resolve `{self}`"))
                .fix("use an IP address of this machine")
        })
    }
}

/// Whether a host, as it stands in a URL, is this machine whatever DNS says.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

/// An `http://` or `https://` address. The scheme may be left out.
pub fn parse_url(text: &str, origin: &Origin) -> Result<Url, ConfigError> {
    let text = text.trim();
    let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| origin.error("this is no http:// or https:// URL"))
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        let host = if address.is_ipv6() {
            format!("[{}]", address.ip())
        } else {
            address.ip().to_string()
        };
        HostPort { host, port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
