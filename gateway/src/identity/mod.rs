//! Which tenant a caller is. docs/tenants.md gives the precedence.

mod certificate;
mod jwt;
mod remote;

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use certificate::Certificate;
use ipnet::IpNet;
pub use jwt::{Issuer, KeySet};
pub use remote::Remote;
use tidegate_protos::{Code, Status};
use wildmatch::WildMatch;

use crate::base::{
    config::TenantRules,
    secrets::{Credential, digest},
};

/// Subjects become names, and so metric labels.
const LONGEST_SUBJECT: usize = 512;

#[derive(Debug, Default)]
pub struct Identities {
    /// By digest, so that a lookup's time says nothing about any token.
    pub tokens: HashMap<[u8; 32], Arc<TenantRules>>,
    pub issuers: Vec<Arc<Issuer>>,
    /// Patterns on the subjects of one issuer, or of certificates.
    pub subjects: Vec<(Option<usize>, WildMatch, Arc<TenantRules>)>,
    pub networks: Vec<(IpNet, Arc<TenantRules>)>,
}

pub struct Identity {
    pub rules: Arc<TenantRules>,
    /// Set if `rules` is a template.
    pub subject: Option<String>,
    pub expires: Option<SystemTime>,
}

fn refusal(why: impl std::fmt::Display) -> Status {
    Status::new(Code::UNAUTHENTICATED, format!("the gateway does not accept the caller: {why}"))
}

fn unix_time(seconds: f64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(1e12) as u64)
}

impl Identity {
    pub fn named(rules: &Arc<TenantRules>) -> Identity {
        Identity { rules: rules.clone(), subject: None, expires: None }
    }
}

impl Identities {
    /// `fallback` is the endpoint's tenant.
    pub async fn identify(
        &self,
        credential: &Credential,
        certificate: Option<&Certificate>,
        address: IpAddr,
        fallback: Option<&Arc<TenantRules>>,
    ) -> Result<Identity, Status> {
        if certificate.is_some_and(|certificate| certificate.expires <= SystemTime::now()) {
            return Err(refusal("its certificate has expired"));
        }
        if credential.is_given() {
            let token = credential.bearer_token();
            return self
                .by_token(
                    token.ok_or_else(|| refusal("`authorization` must be one `Bearer` token"))?,
                )
                .await;
        }
        if let Some(certificate) = certificate {
            return self.by_subject(None, &certificate.subject, certificate.expires);
        }
        let networks = self.networks.iter().filter(|(network, _)| network.contains(&address));
        let nearest =
            networks.max_by_key(|(network, _)| network.prefix_len()).map(|(_, rules)| rules);
        nearest.or(fallback).map(Identity::named).ok_or_else(|| {
            refusal(format_args!(
                "it sent no token or certificate, and {address} is in no tenant's network"
            ))
        })
    }

    async fn by_token(&self, token: &str) -> Result<Identity, Status> {
        if let Some(rules) = self.tokens.get(&digest(token.as_bytes())) {
            return Ok(Identity::named(rules));
        }
        let named = jwt::claimed_issuer(token).ok_or_else(|| refusal("its token is not known"))?;
        let mut error = refusal("its token is from an issuer that is not known");
        for (index, issuer) in
            self.issuers.iter().enumerate().filter(|(_, issuer)| issuer.url == named)
        {
            let verified =
                issuer.verify(token).await.map_err(|why| refusal(format_args!("its token {why}")));
            match verified
                .and_then(|(subject, expires)| self.by_subject(Some(index), &subject, expires))
            {
                Ok(identity) => return Ok(identity),
                Err(status) => error = status,
            }
        }
        Err(error)
    }

    fn by_subject(
        &self,
        issuer: Option<usize>,
        subject: &str,
        expires: SystemTime,
    ) -> Result<Identity, Status> {
        if !(1..=LONGEST_SUBJECT).contains(&subject.len()) {
            return Err(refusal(format_args!(
                "its subject is empty, or longer than {LONGEST_SUBJECT} bytes"
            )));
        }
        let matching = self
            .subjects
            .iter()
            .filter(|(of, pattern, _)| *of == issuer && pattern.matches(subject));
        let first =
            matching.map(|(.., rules)| rules).min_by_key(|rules| rules.max_subjects.is_some());
        let rules =
            first.ok_or_else(|| refusal(format_args!("the subject {subject:?} is no tenant's")))?;
        let subject = rules.max_subjects.map(|_| subject.into());
        Ok(Identity { rules: rules.clone(), subject, expires: Some(expires) })
    }
}
