//! The HTTP port. Inference goes to a server's own HTTP port, so its JSON stays Triton's.

mod connection;
mod control;
mod infer;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub use connection::serve;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, header, request::Parts,
};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Incoming};
use tidegate_protos::{
    Code, Rope, Status,
    compression::Encoding,
    rest::{ModelAction, Route},
};

use crate::{
    base::{
        memory::{Body, Outgoing, Patience},
        secrets::Credential,
    },
    client::{Client, Connection},
    metrics,
};

pub type Response = http::Response<UnsyncBoxBody<Outgoing, Infallible>>;

/// Closing on a client that is still sending would reset the connection before it reads the error.
const LINGER: Duration = Duration::from_secs(5);

pub async fn answer(peer: Arc<Connection>, request: Request<Incoming>) -> Response {
    let (head, mut body) = request.into_parts();
    let answered = route(&peer, head, &mut body).await;
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(LINGER, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
    answered.unwrap_or_else(|status| error(&peer.stranger, &status))
}

async fn route(
    peer: &Connection,
    mut head: Parts,
    body: &mut Incoming,
) -> Result<Response, Status> {
    let (route, credential) = (Route::parse(head.uri.path()), Credential::take(&mut head.headers));
    let client = match (&route, &peer.refusal) {
        (Some(Route::Live | Route::Ready), _) => peer.stranger.clone(),
        (_, Some(refusal)) => return Err(refusal.clone()),
        _ => peer.identify(&credential).await?,
    };
    match route.filter(|route| exists(&client, route)) {
        None => Ok(failure(&client, StatusCode::NOT_FOUND, "Not Found")),
        Some(route) if !route.allows(&head.method) => {
            Ok(failure(&client, StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed"))
        }
        Some(Route::Model {
            name,
            version,
            action:
                action @ (ModelAction::Infer | ModelAction::Generate | ModelAction::GenerateStream),
        }) => infer::serve(&client, (name, version), action, head.headers, body).await,
        Some(route) => Box::pin(control::serve(&client, route, head, body)).await,
    }
}

/// Triton's routes take only numbers as versions. Other servers' tags are routes while they are served.
fn exists(client: &Client, route: &Route) -> bool {
    let Route::Model { name, version, .. } = route else { return true };
    version.bytes().all(|byte| byte.is_ascii_digit())
        || client.view().versions_of(name).any(|model| model.version.as_str() == version)
}

pub async fn answer_scrape(peer: Arc<Connection>, mut request: Request<Incoming>) -> Response {
    let (stranger, credential) = (&*peer.stranger, Credential::take(request.headers_mut()));
    match (request.uri().path(), request.method()) {
        ("/metrics", &Method::GET) => {}
        ("/metrics", _) => {
            return failure(stranger, StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed");
        }
        _ => return failure(stranger, StatusCode::NOT_FOUND, "Not Found"),
    }
    let sees_all =
        stranger.gateway.config.load().grants.is_none() || peer.is_local && !credential.is_given();
    let page = match sees_all {
        true => metrics::scrape(&stranger.gateway).await,
        false => match peer.identify(&credential).await {
            Ok(client) => metrics::visible_to(&client, &metrics::scrape(&client.gateway).await),
            Err(status) => return error(stranger, &status),
        },
    };
    respond(stranger, StatusCode::OK, metrics::CONTENT_TYPE, page.into_bytes())
}

pub async fn read(
    client: &Client,
    headers: &HeaderMap,
    body: &mut Incoming,
) -> Result<Body, Status> {
    let limits = client.gateway.config.load().limits;
    let encoding = Encoding::from_header(headers.get(header::CONTENT_ENCODING));
    let encoding = encoding.map_err(|error| Status::new(Code::UNIMPLEMENTED, error.to_string()))?;
    let declared = body.size_hint().exact().map(|len| usize::try_from(len).unwrap_or(usize::MAX));
    let mut intake = client.intake(declared, encoding.is_some())?;
    let mut patience = Patience::new(limits.slow_peer);
    while let Some(frame) = patience.wait(body.frame()).await? {
        if let Ok(chunk) = frame
            .map_err(|error| Status::invalid(format!("failed to read the request: {error}")))?
            .into_data()
        {
            patience.received(chunk.len());
            intake.push(chunk, &mut ()).await?;
        }
    }
    intake.finish()
}

/// Removes the headers that describe one hop, or a body as it was framed there.
fn strip_hop_headers(headers: &mut HeaderMap) {
    let names = [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::CONTENT_LENGTH,
        header::TE,
        header::TRAILER,
        header::UPGRADE,
        HeaderName::from_static("keep-alive"),
    ];
    // Comparing a few names is cheaper than hashing all of these.
    while let Some(name) = headers.keys().find(|name| names.contains(name)).cloned() {
        headers.remove(name);
    }
}

/// A request's headers as a server gets them. Bodies go on inflated.
fn to_forward(mut headers: HeaderMap) -> HeaderMap {
    strip_hop_headers(&mut headers);
    for name in [header::CONTENT_ENCODING, header::EXPECT] {
        headers.remove(name);
    }
    headers
}

fn relay(client: &Client, mut response: http::Response<Rope>) -> Response {
    strip_hop_headers(response.headers_mut());
    response.map(|body| Full::new(Outgoing::new(body, &client.account)).boxed_unsync())
}

pub fn respond(
    client: &Client,
    status: StatusCode,
    content_type: &'static str,
    body: Vec<u8>,
) -> Response {
    let mut response = http::Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    relay(client, response)
}

pub fn failure(client: &Client, status: StatusCode, message: &str) -> Response {
    let mut response =
        respond(client, status, "application/json", Status::invalid(message).to_json());
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn error(client: &Client, status: &Status) -> Response {
    failure(client, status.code.to_http(), &status.message)
}

/// How a server's response ended.
fn status_of(response: &http::Response<Rope>) -> Status {
    /// More than any error message needs.
    const LONGEST: usize = 1 << 20;
    if response.status().is_success() {
        return Status::OK;
    }
    let body = response.body().clone().split_to(LONGEST);
    let inflated = response
        .headers()
        .get(header::CONTENT_ENCODING)
        .and_then(|_| tidegate_protos::compression::inflate(&body, LONGEST).ok());
    let body = inflated.unwrap_or(body).to_bytes();
    // `generate_stream` words its errors as events.
    Status::from_http(response.status(), body.strip_prefix(b"data: ").unwrap_or(&body))
}
