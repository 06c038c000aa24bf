//! The admin port's routes, and who may call them.

use std::sync::Arc;

use http::{Method, Request, StatusCode, header, request::Parts, uri::Authority};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use tidegate_protos::text::csv_cell;

use super::{page, state, status};
use crate::{
    base::{
        config::{HostPort, Origin, is_loopback},
        secrets::{ADMIN_TOKEN_VARIABLE, Credential, digest},
    },
    client::{Client, Connection},
    gateway::Gateway,
    metrics,
    rest::{self, Response},
    tenants::{Override, UsageRow},
};

/// Any name of a template's subject can be given one.
const MAX_OVERRIDES: usize = 100_000;
const LONGEST_NAME: usize = 1024;

type Refusal = (StatusCode, String);

pub async fn answer(peer: Arc<Connection>, request: Request<Incoming>) -> Response {
    let (mut head, mut body) = request.into_parts();
    let answered = async {
        check_host(&peer, &head)?;
        if let Some(response) = (head.method == Method::GET)
            .then(|| page::open_route(&peer.stranger, head.uri.path()))
            .flatten()
        {
            return Ok(response);
        }
        authorize(&peer, &mut head)?;
        route(&peer.stranger, &head, &mut body).await
    };
    page::guard(
        answered
            .await
            .unwrap_or_else(|(status, message)| rest::failure(&peer.stranger, status, &message)),
    )
}

fn check_host(peer: &Connection, head: &Parts) -> Result<(), Refusal> {
    let host =
        head.headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    // A web page can have its own name resolve to this machine, but cannot change `Host`.
    if peer.is_local
        && !host.is_some_and(|host| is_loopback(host.host()) && !host.as_str().contains('@'))
    {
        return Err((
            StatusCode::FORBIDDEN,
            "the Host header must be localhost or a loopback address".into(),
        ));
    }
    Ok(())
}

fn authorize(peer: &Connection, head: &mut Parts) -> Result<(), Refusal> {
    let (admin, credential) = (&peer.stranger.gateway.admin, Credential::take(&mut head.headers));
    let (is_reading, given) = (
        head.method == Method::GET,
        credential.bearer_token().map(|token| digest(token.as_bytes())),
    );
    let may_go_without = peer.is_local && is_reading;
    match (admin.token.or(admin.read_token.filter(|_| is_reading)), given) {
        (_, Some(_)) if given == admin.token || given == admin.read_token && is_reading => Ok(()),
        (Some(_), Some(_)) if given == admin.read_token => {
            Err((StatusCode::UNAUTHORIZED, "this token can only read".into()))
        }
        (Some(_), _) if credential.is_given() => {
            Err((StatusCode::UNAUTHORIZED, "the admin token is wrong".into()))
        }
        _ if may_go_without => Ok(()),
        (Some(_), _) => Err((
            StatusCode::UNAUTHORIZED,
            format!("this needs the admin token ({})", ADMIN_TOKEN_VARIABLE),
        )),
        (None, _) => Err((
            StatusCode::FORBIDDEN,
            format!(
                "this needs an admin token, and the gateway was started without {ADMIN_TOKEN_VARIABLE}"
            ),
        )),
    }
}

async fn route(client: &Client, head: &Parts, body: &mut Incoming) -> Result<Response, Refusal> {
    let gateway = &client.gateway;
    let segments = head.uri.path().split('/').skip(1).take(5);
    let segments: Vec<_> =
        segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
    let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    let respond = |content_type, body| rest::respond(client, StatusCode::OK, content_type, body);
    let json = |body| respond("application/json", body);
    Ok(match (head.method.as_str(), &segments[..]) {
        ("GET", ["v1", "status"]) => json(encode(&status::status(gateway))),
        ("GET", ["v1", "tenants"]) => json(encode(&status::shared_tenants(gateway))),
        ("GET", ["v1", "usage.csv"]) => {
            respond("text/csv; charset=utf-8", usage_csv(gateway).await.map_err(internal)?)
        }
        ("GET", ["metrics"]) => {
            respond(metrics::CONTENT_TYPE, metrics::scrape(gateway).await.into())
        }
        ("PATCH", ["v1", "tenants", name]) => {
            let body = rest::read(client, &head.headers, body).await.map_err(invalid)?;
            let changed: Override =
                serde_json::from_slice(&body.bytes.to_bytes()).map_err(invalid)?;
            changed.check().map_err(invalid)?;
            json(change_tenant(client, name, Some(changed)).await?)
        }
        ("DELETE", ["v1", "tenants", name]) => json(change_tenant(client, name, None).await?),
        ("POST", ["v1", "backends", name, action @ ("drain" | "resume")]) => {
            json(change_backend(client, name, *action == "drain").await?)
        }
        (
            _,
            ["v1", "status" | "tenants" | "usage.csv"]
            | ["metrics"]
            | ["v1", "tenants", _]
            | ["v1", "backends", _, "drain" | "resume"],
        ) => {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed".into()));
        }
        _ => return Err((StatusCode::NOT_FOUND, "Not Found".into())),
    })
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn invalid(error: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, error.to_string())
}

fn internal(error: impl std::fmt::Display) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
}

fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Refusal {
    let error =
        Origin("nothing was changed".into()).error(format_args!("there is no {kind} `{name}`"));
    (StatusCode::NOT_FOUND, error.suggest(name, known).to_string())
}

/// It runs to its end, and is logged, even if the caller hangs up.
async fn change(
    client: &Client,
    what: String,
    edit: impl Fn(&mut state::State) + Send + Sync + 'static,
) -> Result<(), Refusal> {
    let (gateway, by) = (client.gateway.clone(), client.address);
    let changed = tokio::spawn(async move {
        super::change(&gateway, edit)
            .await
            .inspect(|()| tracing::info!(%by, "admin change: {what}"))
            .inspect_err(|error| tracing::error!(%by, "refused admin change: {what}: {error:#}"))
    });
    changed.await.map_err(internal)?.map_err(internal)
}

/// `None` resets it.
async fn change_tenant(
    client: &Client,
    name: &str,
    changed: Option<Override>,
) -> Result<Vec<u8>, Refusal> {
    let (config, overrides) =
        (client.gateway.config.load_full(), client.gateway.roster.overrides().0);
    if config.rules_for(name).is_none() && !(changed.is_none() && overrides.contains_key(name)) {
        return Err(unknown(
            "tenant",
            name,
            config.tenants.iter().map(|rules| rules.name.as_str()),
        ));
    }
    if changed == Some(Override::default()) {
        return Err(invalid("give at least one of cap, guarantee, weight and opportunistic"));
    }
    if changed.is_some()
        && (name.len() > LONGEST_NAME
            || overrides.len() >= MAX_OVERRIDES && !overrides.contains_key(name))
    {
        return Err(invalid("the name is too long, or there are too many overrides"));
    }
    let what = match &changed {
        Some(changed) => {
            format!("tenant {name:?} set to {}", String::from_utf8_lossy(&encode(changed)))
        }
        None => format!("tenant {name:?} reset"),
    };
    let key = name.to_owned();
    change(client, what, move |state| {
        let before = state.tenants.0.remove(&key).unwrap_or_default();
        state.tenants.0.extend(changed.map(|changed| (key.clone(), changed.over(before))));
    })
    .await?;
    Ok(encode(
        &status::shared_tenants(&client.gateway).into_iter().find(|tenant| tenant.name == name),
    ))
}

async fn change_backend(client: &Client, name: &str, drain: bool) -> Result<Vec<u8>, Refusal> {
    let name = HostPort::parse(name, &Origin(String::new()))
        .map_or(name.into(), |address| address.to_string());
    let catalog = client.gateway.catalog.load_full();
    let known = catalog.backends.iter().map(|backend| backend.name.as_str());
    if known.clone().all(|known| known != name)
        && (drain || !client.gateway.admin.is_drained(&name))
    {
        return Err(unknown("backend", &name, known));
    }
    let (what, key) =
        (format!("backend {name} {}", if drain { "drained" } else { "resumed" }), name.clone());
    change(client, what, move |state| {
        _ = if drain { state.drained.insert(key.clone()) } else { state.drained.remove(&key) }
    })
    .await?;
    Ok(encode(
        &status::status(&client.gateway).backends.into_iter().find(|backend| backend.name == name),
    ))
}

async fn usage_csv(gateway: &Gateway) -> anyhow::Result<Vec<u8>> {
    let (mut csv, until) = (csv::Writer::from_writer(Vec::new()), state::timestamp());
    csv.write_record(
        "tenant,pool,model,gpu_seconds,requests,request_bytes,reply_bytes,wait_seconds,since,until"
            .split(','),
    )?;
    let (rows, since) = super::usage(gateway).await;
    for UsageRow { tenant, pool, model, usage } in rows {
        let names = [tenant, pool, model].map(|name| csv_cell(&name));
        let [gpu, wait] =
            [usage.gpu_seconds, usage.wait_seconds].map(|seconds| format!("{seconds:.6}"));
        csv.serialize((
            names,
            gpu,
            usage.requests,
            usage.request_bytes,
            usage.reply_bytes,
            wait,
            &since,
            &until,
        ))?;
    }
    Ok(csv.into_inner()?)
}
