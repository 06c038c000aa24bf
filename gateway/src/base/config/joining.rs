//! `[join]`, and which nodes each pool admits.

use std::{collections::HashSet, path::PathBuf};

use tidegate_scheduler::Affinity;
use wildmatch::WildMatch;

use super::{
    Endpoint, HostPort, Listen, Origin, Protocol,
    endpoints::check_free,
    file,
    resolve::{Resolver, Result},
    tenants::patterns,
};
use crate::base::secrets::Digest;

#[derive(Debug)]
pub struct Admission {
    pub tokens: HashSet<Digest>,
    pub token_files: Vec<PathBuf>,
    pub subjects: Vec<WildMatch>,
    models: Option<Vec<WildMatch>>,
    origin: Origin,
}

impl Admission {
    pub fn allows_model(&self, name: &str) -> bool {
        self.models.as_ref().is_none_or(|patterns| patterns.iter().any(|it| it.matches(name)))
    }
}

impl Resolver<'_> {
    pub fn admission(&self, pool: &file::Pool, origin: &Origin) -> Result<Option<Admission>> {
        let Some(table) = &pool.join else { return Ok(None) };
        let tokens = table.tokens.as_ref().map(|tokens| self.digests(tokens)).transpose()?;
        let models = table.models.as_ref().or(Some(&pool.models).filter(|it| !it.is_empty()));
        Ok(Some(Admission {
            tokens: tokens.into_iter().flatten().collect(),
            token_files: table.token_files.iter().map(|file| self.text.beside(file)).collect(),
            subjects: self.subject_patterns(&table.certificates)?,
            models: models.map(patterns),
            origin: origin.clone(),
        }))
    }

    pub fn join(
        &self,
        table: Option<file::Join>,
        others: &[&Endpoint],
    ) -> Result<Option<Endpoint>> {
        let mut admissions = self.pools.iter().filter_map(|pool| pool.admission.as_ref());
        let Some(table) = table else {
            return admissions.next().map_or(Ok(None), |admission| {
                let error = admission.origin.error("nodes may join this pool, and have no port");
                Err(error.fix("add a [join] table with listen = \"0.0.0.0:8004\""))
            });
        };
        let has_cas = table.tls.as_ref().is_some_and(|tls| tls.client_cas.is_some());
        if let Some(admission) = admissions.find(|it| !has_cas && !it.subjects.is_empty()) {
            let error = admission.origin.error("no node's certificate can be checked");
            return Err(error.fix("give [join] a `tls` table with `client_cas`"));
        }
        let origin = self.text.origin(table.listen.span());
        let address = HostPort::parse(table.listen.get_ref(), &origin)?.to_listen(&origin)?;
        let listen = Listen { protocol: Protocol::Join, address, origin };
        let taken: Vec<_> = others.iter().flat_map(|other| other.listeners.clone()).collect();
        check_free(&listen, &taken, "the join port")?;
        let balancers = table.proxy_protocol.iter().map(|text| self.network(text));
        Ok(Some(Endpoint {
            name: String::new(),
            listeners: vec![listen],
            affinity: Affinity::ANY,
            tenant: None,
            tls: table.tls.as_ref().map(|tls| self.server_tls(tls)).transpose()?,
            balancers: balancers.collect::<Result<_>>()?,
            has_summed_metrics: false,
        }))
    }
}
