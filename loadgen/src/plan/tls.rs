//! TLS to a target, from this machine's files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::bail;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use serde::Deserialize;
use tidegate_protos::tls::{Authorities, Connector, Credentials, provider};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    #[serde(skip)]
    pub accepts: Accepts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Accepts {
    #[default]
    Verified,
    AnyName,
    Anything,
}

impl TlsFiles {
    pub fn under(&self, folder: &Path) -> TlsFiles {
        let [ca, certificate, key] = [&self.ca, &self.certificate, &self.key]
            .map(|path| path.as_ref().map(|path| folder.join(path)));
        TlsFiles { ca, certificate, key, accepts: self.accepts }
    }

    /// `None` if the system's defaults will do.
    pub fn connector(&self) -> anyhow::Result<Option<Connector>> {
        if *self == TlsFiles::default() {
            return Ok(None);
        }
        let authorities = self.ca.as_deref().map(Authorities::read).transpose()?;
        let authorities = authorities.unwrap_or_else(Authorities::of_system);
        let own = match (&self.certificate, &self.key) {
            (Some(certificate), key) => {
                Some(Credentials::read(certificate, key.as_ref().unwrap_or(certificate))?)
            }
            (None, Some(key)) => bail!("the key {} needs its certificate", key.display()),
            (None, None) => None,
        };
        Ok(Some(match self.accepts {
            Accepts::Verified => Connector::new(&authorities, own)?,
            accepts => {
                let strict =
                    WebPkiServerVerifier::builder_with_provider(authorities.roots(), provider());
                let verifier = Arc::new(Lenient(strict.build()?, accepts));
                Connector::finish(
                    Connector::builder().dangerous().with_custom_certificate_verifier(verifier),
                    own,
                )?
            }
        }))
    }
}

/// For `--ssl-https-verify-peer 0` and `--ssl-https-verify-host 0`.
#[derive(Debug)]
struct Lenient(Arc<WebPkiServerVerifier>, Accepts);

impl ServerCertVerifier for Lenient {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.0.verify_server_cert(leaf, chain, name, ocsp, now) {
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            Err(_) if self.1 == Accepts::Anything => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
