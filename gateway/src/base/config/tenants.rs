//! `[tenants]` and `[issuers]`. No error here may quote a token.

use std::{net::IpAddr, num::NonZeroU32, sync::Arc, time::Duration};

use ipnet::IpNet;
use tidegate_scheduler::{Pools, TenantSpec};
use toml::Spanned;
use wildmatch::WildMatch;

use super::{
    Control, Origin, file, is_loopback, parse_url,
    resolve::{Resolver, Result, check_name},
};
use crate::{
    base::secrets::parse_token,
    identity::{Identities, Issuer, KeySet, Remote},
};

const ANONYMOUS: &str = "anonymous";

/// One `[tenants]` table, apart from who belongs to it.
#[derive(Debug)]
pub struct TenantRules {
    pub name: String,
    /// Set for a template.
    pub max_subjects: Option<usize>,
    pub spec: TenantSpec,
    models: Option<Vec<WildMatch>>,
    pub pools: Pools,
    pub control: Control,
    pub admit_below: Option<Duration>,
    pub connections: Option<usize>,
}

impl TenantRules {
    pub fn unconfined(name: &str) -> TenantRules {
        let (max_subjects, spec, models, control, admit_below, connections) = Default::default();
        let (name, pools) = (name.into(), Pools::ALL);
        TenantRules { name, max_subjects, spec, models, pools, control, admit_below, connections }
    }

    pub fn allows_model(&self, name: &str) -> bool {
        // A server might read such a name as another model's.
        let is_plain = || !name.contains(['/', '\\', '%', '\0']);
        self.models
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(|p| p.matches(name)) && is_plain())
    }
}

#[derive(Clone, Copy)]
pub enum Amount {
    Weight,
    Guarantee,
    Cap,
}

impl Amount {
    pub fn check(self, value: f64) -> std::result::Result<f64, String> {
        let (name, least) = match self {
            Amount::Weight => ("weight", 0.001),
            Amount::Guarantee => ("guarantee", 0.0),
            Amount::Cap => ("cap", 0.0),
        };
        match (least..=1e6).contains(&value) {
            true => Ok(value.abs()),
            false => Err(format!("`{name}` must be a number from {least} to 1000000, not {value}")),
        }
    }
}

fn patterns<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<WildMatch> {
    texts.into_iter().map(|text| WildMatch::new(text.trim())).collect()
}

impl Resolver<'_> {
    pub fn tenants(
        &self,
        tables: file::Tables<file::Tenant>,
        issuers: file::Tables<file::Issuer>,
        control: Option<Spanned<Control>>,
    ) -> Result<(Vec<Arc<TenantRules>>, Option<Identities>)> {
        if tables.0.is_empty() {
            if let Some((name, _)) = issuers.0.first() {
                let error = self
                    .text
                    .origin(name.span())
                    .error("with no tenants, everyone would be let in");
                return Err(
                    error.fix(format_args!("add a tenant with jwt = {{ issuer = \"{name}\" }}"))
                );
            }
            let control = control.map(Spanned::into_inner).unwrap_or_default();
            return Ok((
                vec![Arc::new(TenantRules { control, ..TenantRules::unconfined(ANONYMOUS) })],
                None,
            ));
        }
        if let Some(control) =
            control.filter(|control| control.get_ref().models || control.get_ref().settings)
        {
            let error = self
                .text
                .origin(control.span())
                .error("with tenants, control is a privilege of some");
            return Err(error.fix("move it to their tables, as control = { models = true }"));
        }
        let mut identities = Identities::default();
        for (name, table) in &issuers.0 {
            identities.issuers.push(Arc::new(self.issuer(name.get_ref(), table)?));
        }
        let mut tenants = Vec::new();
        for (name, table) in &tables.0 {
            let rules = Arc::new(self.rules(name, table)?);
            self.add_tokens(&mut identities, &rules, table)?;
            self.add_subjects(&mut identities, &rules, table)?;
            for text in &table.networks {
                let network = self.network(text)?;
                if let Some((_, other)) =
                    identities.networks.iter().find(|(known, _)| *known == network)
                {
                    let problem =
                        format!("{network} is already a network of tenant `{}`", other.name);
                    return Err(self.text.origin(text.span()).error(problem));
                }
                identities.networks.push((network, rules.clone()));
            }
            tenants.push(rules);
        }
        Ok((tenants, Some(identities)))
    }

    fn rules(&self, name: &Spanned<String>, table: &file::Tenant) -> Result<TenantRules> {
        let origin = self.text.origin(name.span());
        check_name(name.get_ref(), &origin)?;
        let amount = |amount: Amount, value: &Option<Spanned<f64>>| {
            let check = |value: &Spanned<f64>| {
                amount
                    .check(*value.get_ref())
                    .map_err(|problem| self.text.origin(value.span()).error(problem))
            };
            value.as_ref().map(check).transpose()
        };
        let spec = TenantSpec {
            weight: amount(Amount::Weight, &table.weight)?.unwrap_or(1.0),
            guarantee: amount(Amount::Guarantee, &table.guarantee)?.unwrap_or(0.0),
            cap: amount(Amount::Cap, &table.cap)?,
            opportunistic: table.opportunistic,
        };
        let is_template = table.per_subject;
        let has_others =
            table.tokens.is_some() || !table.token_files.is_empty() || !table.networks.is_empty();
        let mistakes = [
            (spec.cap.is_some_and(|cap| cap < spec.guarantee), "has a `guarantee` above its `cap`"),
            (
                spec.opportunistic && spec.guarantee > 0.0,
                "is opportunistic, and so can have no `guarantee`",
            ),
            (
                is_template && table.jwt.is_some() != table.certificates.is_empty(),
                "is a template, and needs either `jwt` or `certificates`",
            ),
            (is_template && has_others, "is a template, and tokens and networks have no subjects"),
            (
                is_template && (table.control.models || table.control.settings),
                "is a template, and only named tenants can have `control`",
            ),
            (
                !is_template && table.max_subjects.is_some(),
                "has `max_subjects` without `per_subject = true`",
            ),
        ];
        if let Some((_, mistake)) = mistakes.iter().find(|(is_made, _)| *is_made) {
            return Err(origin.error(format_args!("tenant `{name}` {mistake}")));
        }
        Ok(TenantRules {
            name: name.get_ref().clone(),
            max_subjects: is_template
                .then(|| table.max_subjects.map_or(1000, NonZeroU32::get) as usize),
            spec,
            models: table.models.as_ref().map(patterns),
            pools: match &table.pools {
                None => Pools::ALL,
                Some(names) if names.is_empty() => Pools::NONE,
                Some(names) => self.pool_set(names)?,
            },
            control: table.control,
            admit_below: table.admit_below.map(|span| span.0),
            connections: table.connections.map(|count| count.get() as usize),
        })
    }

    fn add_tokens(
        &self,
        identities: &mut Identities,
        rules: &Arc<TenantRules>,
        table: &file::Tenant,
    ) -> Result<()> {
        let mut add = |token: &str, origin: &Origin| {
            let digest = parse_token(token.trim()).map_err(|problem| origin.error(problem))?;
            match identities
                .tokens
                .insert(digest, rules.clone())
                .filter(|other| other.name != rules.name)
            {
                Some(other) => {
                    Err(origin.error(format_args!("tenant `{}` has the same token", other.name)))
                }
                None => Ok(()),
            }
        };
        if let Some(tokens) = &table.tokens {
            let origin = self.text.origin(tokens.span());
            let mistyped =
                || origin.error("`tokens` must be a list of texts").fix("write tokens = [\"…\"]");
            for token in tokens.get_ref().as_array().ok_or_else(mistyped)? {
                add(token.as_str().ok_or_else(mistyped)?, &origin)?;
            }
        }
        for file in &table.token_files {
            let path = self.watch(file.get_ref());
            let unreadable = |error| {
                self.text
                    .origin(file.span())
                    .error(format_args!("cannot read {}: {error}", path.display()))
            };
            let text = tidegate_protos::text::read(&path).map_err(unreadable)?;
            if text.trim().is_empty() {
                // More likely a failed export than a wish to withdraw every token.
                let error = self
                    .text
                    .origin(file.span())
                    .error(format_args!("{} is empty", path.display()));
                return Err(error.fix("to have no tokens in it, give it a comment line"));
            }
            for (line, number) in text.lines().zip(1..) {
                if !line.trim().is_empty() && !line.trim().starts_with('#') {
                    add(line, &Origin(format!("{}:{number}", path.display())))?;
                }
            }
        }
        Ok(())
    }

    fn add_subjects(
        &self,
        identities: &mut Identities,
        rules: &Arc<TenantRules>,
        table: &file::Tenant,
    ) -> Result<()> {
        if let Some(pattern) =
            table.certificates.iter().find(|text| !text.get_ref().trim().starts_with(['/', '*']))
        {
            let error = self
                .text
                .origin(pattern.span())
                .error(format_args!("`{pattern}` can match no subject"));
            return Err(error.fix("write it from the top down, as in \"/DC=org/DC=example/CN=*\""));
        }
        // OpenSSL's escapes, in the form that subjects have here: `*` could swallow their backslash.
        let certificates = table.certificates.iter().map(|text| {
            WildMatch::new(&text.get_ref().trim().replace(r"\/", r"\x2F").replace(r"\+", r"\x2B"))
        });
        identities.subjects.extend(certificates.map(|pattern| (None, pattern, rules.clone())));
        let Some(file::Jwt { issuer: name, subjects }) = &table.jwt else { return Ok(()) };
        let Some(issuer) =
            identities.issuers.iter().position(|issuer| issuer.name == *name.get_ref())
        else {
            let error = self
                .text
                .origin(name.span())
                .error(format_args!("there is no [issuers] table `{name}`"));
            return Err(error.suggest(
                name.get_ref(),
                identities.issuers.iter().map(|issuer| issuer.name.as_str()),
            ));
        };
        let subjects = subjects.as_ref().map_or_else(|| vec![WildMatch::new("*")], patterns);
        identities
            .subjects
            .extend(subjects.into_iter().map(|pattern| (Some(issuer), pattern, rules.clone())));
        Ok(())
    }

    fn issuer(&self, name: &str, table: &file::Issuer) -> Result<Issuer> {
        let (origin, jwks) = (self.text.origin(table.jwks.span()), table.jwks.get_ref());
        let issuer = |keys, remote| Issuer::new(name, &table.issuer, &table.audience, keys, remote);
        if !jwks.contains("://") {
            let path = self.watch(jwks.as_ref());
            let text = tidegate_protos::text::read(&path).map_err(|error| error.to_string());
            let keys = text.and_then(|text| KeySet::parse(text.as_bytes()));
            let keys = keys
                .map_err(|problem| origin.error(format_args!("{}: {problem}", path.display())))?;
            return Ok(issuer(Arc::new(keys), None));
        }
        let url = parse_url(jwks, &origin)?;
        if url.scheme() != "https" && !url.host_str().is_some_and(is_loopback) {
            return Err(origin
                .error("keys that come over http:// could be anybody's")
                .fix("use https://"));
        }
        let client = self.web_client(&url, table.ca.clone(), &origin)?;
        let refresh = self.positive(table.refresh.clone(), Duration::from_secs(300))?;
        // A reload must not depend on the URL being reachable.
        let mut before = self
            .previous
            .iter()
            .flat_map(|config| &config.identities)
            .flat_map(|known| &known.issuers);
        let keys =
            before.find(|issuer| issuer.remote.as_ref().is_some_and(|remote| remote.url == url));
        Ok(issuer(
            keys.map(|issuer| issuer.keys.load_full()).unwrap_or_default(),
            Some(Remote::new(url, client, refresh)),
        ))
    }

    pub fn network(&self, text: &Spanned<String>) -> Result<IpNet> {
        let trimmed = text.get_ref().trim();
        let network = trimmed.parse().or_else(|_| trimmed.parse::<IpAddr>().map(IpNet::from));
        network.map(|network: IpNet| network.trunc()).map_err(|_| {
            let error = self.text.origin(text.span()).error(format_args!("`{text}` is no network"));
            error.fix("write an address or a prefix, such as \"192.0.2.0/24\"")
        })
    }
}
