//! TLS for both ends of a connection, from PEM files.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{
        CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, pem::PemObject,
    },
    server::WebPkiClientVerifier,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;

/// A connection, plain or encrypted.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

/// What is spoken inside.
#[derive(Clone, Copy, Debug)]
pub enum Alpn {
    Http1,
    Http2,
    /// Something that has no such name.
    None,
}

const ALPN_NAMES: [Option<&[u8]>; 3] = [Some(b"http/1.1"), Some(b"h2"), None];

const SUPPORTED: &str = "the provider has TLS 1.2 and 1.3";

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

fn problem(path: &Path, what: impl fmt::Display) -> TlsError {
    TlsError(format!("{}: {what}", path.display()))
}

fn read<T: PemObject>(path: &Path) -> Result<Vec<T>, TlsError> {
    let text = crate::text::read(path).map_err(|error| problem(path, error))?;
    // The parser's own errors quote the file, which may be a key.
    T::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| problem(path, "it is damaged PEM"))
}

/// A certificate chain and its key, each in PEM or DER.
pub struct Credentials(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>, PathBuf);

impl Credentials {
    pub fn read(certificate: &Path, key: &Path) -> Result<Credentials, TlsError> {
        // DER starts with a SEQUENCE of more than 127 bytes, or for the shortest keys with its version.
        let der = |path| {
            let is_der = |bytes: &Vec<u8>| {
                matches!(bytes[..], [0x30, 0x81 | 0x82, ..] | [0x30, _, 0x02, 0x01, ..])
            };
            std::fs::read(path).ok().filter(is_der)
        };
        let chain =
            der(certificate).map_or_else(|| read(certificate), |der| Ok(vec![der.into()]))?;
        if chain.is_empty() {
            return Err(problem(certificate, "it holds no PEM certificate"));
        }
        let secret = read(key)?
            .pop()
            .or_else(|| der(key)?.try_into().ok())
            .ok_or_else(|| problem(key, "it holds no unencrypted PEM private key"))?;
        Ok(Credentials(chain, secret, key.into()))
    }
}

fn unusable_key(path: &Path, error: rustls::Error) -> TlsError {
    match error {
        rustls::Error::InconsistentKeys(_) => problem(path, "this key is not the certificate's"),
        _ => problem(path, format_args!("this key or its certificate cannot be used: {error}")),
    }
}

pub struct Authorities {
    roots: Arc<RootCertStore>,
    revocations: Vec<CertificateRevocationListDer<'static>>,
    /// Files of a folder that could not be used.
    pub skipped: Vec<TlsError>,
}

/// None at all.
impl Default for Authorities {
    fn default() -> Self {
        Authorities {
            roots: RootCertStore::empty().into(),
            revocations: Vec::new(),
            skipped: Vec::new(),
        }
    }
}

impl Authorities {
    /// One PEM file, or a folder in which other files may lie too.
    pub fn read(path: &Path) -> Result<Authorities, TlsError> {
        let (mut roots, mut lists, mut skipped) = (RootCertStore::empty(), Vec::new(), Vec::new());
        let mut add = |file: &Path| {
            roots.add_parsable_certificates(read(file)?);
            lists.extend(
                read::<CertificateRevocationListDer>(file)?
                    .into_iter()
                    .map(|list| (file.to_owned(), list)),
            );
            Ok(())
        };
        match std::fs::read_dir(path) {
            Ok(entries) => {
                let files =
                    entries.flatten().map(|entry| entry.path()).filter(|file| file.is_file());
                skipped.extend(files.filter_map(|file| add(&file).err()));
            }
            Err(_) => add(path)?,
        }
        if roots.is_empty() {
            return Err(problem(path, "it holds no PEM certificate"));
        }
        let (roots, mut revocations) = (Arc::new(roots), Vec::new());
        for (file, list) in lists {
            match WebPkiClientVerifier::builder_with_provider(roots.clone(), provider())
                .with_crls([list.clone()])
                .build()
            {
                Ok(_) => revocations.push(list),
                Err(error) => skipped.push(problem(&file, error)),
            }
        }
        Ok(Authorities { roots, revocations, skipped })
    }

    pub fn of_system() -> Authorities {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Authorities { roots: roots.into(), revocations: Vec::new(), skipped: Vec::new() }
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        self.roots.clone()
    }
}

#[derive(Clone, Debug)]
pub struct Acceptor([Arc<ServerConfig>; 3]);

impl Acceptor {
    /// `clients` are the CAs of client certificates, and whether one is required.
    pub fn new(
        own: Credentials,
        clients: Option<(Authorities, bool)>,
    ) -> Result<Acceptor, TlsError> {
        let verifier = match clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some((authorities, is_required)) => {
                // The names of a grid's CAs would fill several packets of every handshake.
                let builder =
                    WebPkiClientVerifier::builder_with_provider(authorities.roots, provider())
                        .clear_root_hint_subjects()
                        .with_crls(authorities.revocations)
                        .allow_unknown_revocation_status();
                let builder = if is_required { builder } else { builder.allow_unauthenticated() };
                builder.build().map_err(|error| TlsError(error.to_string()))?
            }
        };
        let Credentials(chain, key, path) = own;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect(SUPPORTED)
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key);
        let config = config.map_err(|error| unusable_key(&path, error))?;
        Ok(Acceptor(ALPN_NAMES.map(|name| {
            let mut config = config.clone();
            config.alpn_protocols = name.into_iter().map(Into::into).collect();
            config.into()
        })))
    }

    /// Also returns the client's certificate, if it showed one.
    pub async fn accept(
        &self,
        stream: TcpStream,
        alpn: Alpn,
    ) -> io::Result<(Stream, Option<Vec<u8>>)> {
        let stream = TlsAcceptor::from(self.0[alpn as usize].clone()).accept(stream).await?;
        let certificate =
            stream.get_ref().1.peer_certificates().and_then(|chain| Some(chain.first()?.to_vec()));
        Ok((Either::Right(Box::new(stream.into())), certificate))
    }
}

#[derive(Clone, Debug)]
pub struct Connector {
    configs: [Arc<ClientConfig>; 3],
    /// The name to expect, in place of the host's.
    pub server_name: Option<String>,
}

impl Connector {
    pub fn new(authorities: &Authorities, own: Option<Credentials>) -> Result<Connector, TlsError> {
        Connector::finish(Connector::builder().with_root_certificates(authorities.roots()), own)
    }

    pub fn builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect(SUPPORTED)
    }

    pub fn finish(
        builder: rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert>,
        own: Option<Credentials>,
    ) -> Result<Connector, TlsError> {
        let config = match own {
            None => builder.with_no_client_auth(),
            Some(Credentials(chain, key, path)) => builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| unusable_key(&path, error))?,
        };
        let configs = ALPN_NAMES.map(|name| {
            let mut config = config.clone();
            config.alpn_protocols = name.into_iter().map(Into::into).collect();
            config.into()
        });
        Ok(Connector { configs, server_name: None })
    }

    /// For a library that makes its own connections.
    pub fn settings(&self, alpn: Alpn) -> ClientConfig {
        (*self.configs[alpn as usize]).clone()
    }

    pub async fn connect(&self, stream: TcpStream, host: &str, alpn: Alpn) -> io::Result<Stream> {
        let name = self.server_name.as_deref().unwrap_or(host.trim_matches(['[', ']']));
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let stream =
            TlsConnector::from(self.configs[alpn as usize].clone()).connect(name, stream).await;
        let stream = stream
            .map_err(|error| io::Error::other(format!("the TLS handshake failed: {error}")))?;
        Ok(Either::Right(Box::new(stream.into())))
    }
}
