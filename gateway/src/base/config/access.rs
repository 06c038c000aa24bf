//! How a pool is reached: its token and its bandwidth, from its table or from flags.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use http::HeaderValue;
use toml::Spanned;

use super::{
    Origin, file, is_loopback,
    resolve::{Resolver, Result},
    units::Bandwidth,
};
use crate::base::link::Wire;

/// For the pools that `--backend` makes.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(requires = "backend")]
pub struct Flags {
    /// Use TLS to each --backend
    #[arg(long)]
    backend_tls: bool,
    /// The CAs for that, in place of the system's; implies --backend-tls
    #[arg(long, value_name = "FILE")]
    backend_ca: Option<PathBuf>,
    /// Send each --backend this file's token
    #[arg(long, value_name = "FILE")]
    backend_token_file: Option<PathBuf>,
    /// The most to send to each pool of --backend, such as 40Mbit/s
    #[arg(long, value_name = "RATE")]
    bandwidth: Option<Bandwidth>,
}

impl Flags {
    pub(super) fn as_table(&self) -> file::Pool {
        // Paths in a table are taken to be beside the file.
        let here = |path: &PathBuf| std::path::absolute(path).unwrap_or(path.clone());
        let ca = self.backend_ca.as_ref().map(|path| Spanned::new(0..0, here(path)));
        file::Pool {
            tls: (self.backend_tls || ca.is_some())
                .then(|| file::ClientTls { ca, ..Default::default() }),
            token_file: self.backend_token_file.as_ref().map(here),
            bandwidth: self.bandwidth,
            ..Default::default()
        }
    }
}

impl file::Pool {
    /// Refuses a token that would cross a network in the clear. `None` is a host yet to be found.
    pub(super) fn check_token_for(&self, host: Option<&str>, origin: &Origin) -> Result<()> {
        let is_protected =
            self.token_without_tls || self.tls.as_ref().is_some_and(|tls| !tls.plain_http);
        if self.token_file.is_none() || is_protected || host.is_some_and(is_loopback) {
            return Ok(());
        }
        Err(origin.error("the pool's token would be sent in the clear").fix(
            "pass --backend-tls, or give the pool `tls = {}`; on a network that you trust, `token_without_tls = true`",
        ))
    }
}

/// No error may quote it.
pub fn read_token(path: &Path, origin: &Origin) -> Result<String> {
    let text = tidegate_protos::text::read(path)
        .map_err(|error| origin.error(format_args!("cannot read {}: {error}", path.display())))?;
    let mut lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    let only = lines.next().filter(|_| lines.next().is_none());
    let token = only.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
    token.map(String::from).ok_or_else(|| {
        origin.error(format_args!("{} must hold one token, as one word of ASCII", path.display()))
    })
}

impl Resolver<'_> {
    /// The `authorization` of a pool's calls.
    pub fn token(&self, table: &file::Pool, origin: &Origin) -> Result<Option<HeaderValue>> {
        let Some(path) = table.token_file.as_ref().map(|path| self.watch(path)) else {
            return Ok(None);
        };
        let value = HeaderValue::try_from(format!("Bearer {}", read_token(&path, origin)?));
        let mut value = value.expect("it is printable ASCII");
        value.set_sensitive(true);
        Ok(Some(value))
    }

    /// A reload that keeps the bandwidth keeps what has been used of it.
    pub fn wire(&self, pool: &str, table: &file::Pool) -> Option<Arc<Wire>> {
        let Bandwidth(rate) = table.bandwidth?;
        let before =
            self.previous.and_then(|config| config.pools.iter().find(|it| it.name == pool));
        let kept =
            before.and_then(|pool| pool.wire.clone()).filter(|wire| wire.bytes_per_second == rate);
        kept.or_else(|| Some(Wire::new(rate).into()))
    }
}
