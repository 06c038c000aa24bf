//! `[endpoints]` and `[admin]`.

use std::sync::Arc;

use tidegate_scheduler::Affinity;
use toml::Spanned;

use super::{
    Endpoint, HostPort, Listen, Origin, Protocol, TenantRules, file,
    resolve::{Resolver, Result, check_name},
};

const MAIN_ENDPOINT: &str = "main";

/// One address, as a flag, a key or the default gives it.
struct Wanted<'a> {
    protocol: Protocol,
    flag: Option<&'a String>,
    key: Option<&'a Spanned<String>>,
    default_port: u16,
}

impl Resolver<'_> {
    pub fn endpoints(
        &self,
        mut tables: file::Tables<file::Endpoint>,
        tenants: &[Arc<TenantRules>],
    ) -> Result<Vec<Endpoint>> {
        if tables.0.is_empty() {
            tables.0.push((Spanned::new(0..0, MAIN_ENDPOINT.into()), file::Endpoint::default()));
        }
        // The flags apply to `main`, or else to the first.
        let flagged =
            tables.0.iter().position(|(name, _)| name.get_ref() == MAIN_ENDPOINT).unwrap_or(0);
        let (mut endpoints, mut taken) = (Vec::new(), Vec::new());
        for (position, (name, table)) in tables.0.iter().enumerate() {
            let origin = match name.span().is_empty() {
                true => Origin(Origin::DEFAULTS.into()),
                false => self.text.origin(name.span()),
            };
            check_name(name.get_ref(), &origin)?;
            let ports = [
                (Protocol::Http, &self.source.http, &table.http, 8000),
                (Protocol::Grpc, &self.source.grpc, &table.grpc, 8001),
                (Protocol::Metrics, &self.source.metrics, &table.metrics, 8002),
            ];
            for (protocol, flag, key, default_port) in ports {
                let flag = flag.as_ref().filter(|_| position == flagged);
                let listen = self
                    .listen(Wanted { protocol, flag, key: key.as_ref(), default_port }, &origin)?;
                check_free(
                    &listen,
                    &taken,
                    &format!("`{}` of endpoint `{name}`", protocol.name()),
                )?;
                taken.push(listen);
            }
            endpoints.push(Endpoint {
                name: name.get_ref().clone(),
                listeners: taken[taken.len() - ports.len()..].to_vec(),
                affinity: self.affinity(&table.pools, &table.prefer)?,
                tenant: table
                    .tenant
                    .as_ref()
                    .map(|name| self.endpoint_tenant(name, tenants))
                    .transpose()?,
                tls: table.tls.as_ref().map(|tls| self.server_tls(tls)).transpose()?,
                has_summed_metrics: table.summed_metrics.unwrap_or(true),
                balancers: table
                    .proxy_protocol
                    .iter()
                    .map(|text| self.network(text))
                    .collect::<Result<_>>()?,
            });
        }
        Ok(endpoints)
    }

    pub fn admin(&self, table: &file::Admin, endpoints: &[Endpoint]) -> Result<Endpoint> {
        let (flag, key) = (self.source.admin.as_ref(), table.listen.as_ref());
        let wanted = Wanted { protocol: Protocol::Admin, flag, key, default_port: 8003 };
        let listen = self.listen(wanted, &Origin(Origin::DEFAULTS.into()))?;
        if flag.is_some() || key.is_some() {
            let taken: Vec<_> =
                endpoints.iter().flat_map(|endpoint| endpoint.listeners.clone()).collect();
            check_free(&listen, &taken, "the admin port")?;
        }
        Ok(Endpoint {
            name: String::new(),
            listeners: vec![listen],
            affinity: Affinity::ANY,
            tenant: None,
            tls: table.tls.as_ref().map(|tls| self.server_tls(tls)).transpose()?,
            balancers: Vec::new(),
            has_summed_metrics: false,
        })
    }

    fn listen(&self, wanted: Wanted, table: &Origin) -> Result<Listen> {
        let (text, origin) = match (wanted.flag, wanted.key) {
            (Some(flag), _) => (flag.clone(), Origin(format!("--{}", wanted.protocol.name()))),
            (None, Some(key)) => (key.get_ref().clone(), self.text.origin(key.span())),
            (None, None) => (format!("127.0.0.1:{}", wanted.default_port), table.clone()),
        };
        let address = HostPort::parse(&text, &origin)?.to_listen(&origin)?;
        Ok(Listen { protocol: wanted.protocol, address, origin })
    }

    fn endpoint_tenant(
        &self,
        name: &Spanned<String>,
        tenants: &[Arc<TenantRules>],
    ) -> Result<String> {
        let origin = self.text.origin(name.span());
        match tenants.iter().find(|rules| rules.name == *name.get_ref()) {
            Some(rules) if rules.max_subjects.is_none() => Ok(rules.name.clone()),
            Some(_) => {
                Err(origin.error(format_args!("`{name}` is a template, and needs a subject")))
            }
            None => Err(origin
                .error(format_args!("there is no tenant `{name}`"))
                .fix(format_args!("add a [tenants.{name}] table"))
                .suggest(name.get_ref(), tenants.iter().map(|rules| rules.name.as_str()))),
        }
    }
}

pub fn check_free(listen: &Listen, taken: &[Listen], what: &str) -> Result<()> {
    let address = listen.address;
    match taken.iter().find(|other| other.address == address && address.port() != 0) {
        Some(first) => Err(listen
            .origin
            .error(format_args!("{address} is already in use at {}", first.origin.0))
            .fix(format_args!("give {what} its own address"))),
        None => Ok(()),
    }
}
