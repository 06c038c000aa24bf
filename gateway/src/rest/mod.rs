//! The HTTP port. Inference goes to a server's own HTTP port, so its JSON stays Triton's.

mod connection;
mod control;
mod infer;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub use connection::serve;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Incoming};
use tidegate_protos::{
    Code, Rope, Status,
    compression::Encoding,
    rest::{ModelAction, Route},
};

use crate::{
    gateway::Client,
    memory::{Body, Intake, Outgoing, Patience},
    metrics,
};

type Response = http::Response<UnsyncBoxBody<Outgoing, Infallible>>;

/// Closing on a client that is still sending would reset the connection before it reads the error.
const LINGER: Duration = Duration::from_secs(5);

pub async fn answer(client: Arc<Client>, request: Request<Incoming>) -> Response {
    let (head, mut body) = request.into_parts();
    let route = match Route::parse(head.uri.path()).filter(|route| exists(&client, route)) {
        Some(route) if route.allows(&head.method) => Ok(route),
        Some(_) => Err(failure(&client, StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed")),
        None => Err(failure(&client, StatusCode::NOT_FOUND, "Not Found")),
    };
    let answered = match (route, &client.refusal) {
        (Err(response), _) => Ok(response),
        (Ok(route), Some(refusal)) if !matches!(route, Route::Live | Route::Ready) => {
            Err(refusal.clone())
        }
        (
            Ok(Route::Model {
                name,
                version,
                action:
                    action @ (ModelAction::Infer | ModelAction::Generate | ModelAction::GenerateStream),
            }),
            _,
        ) => infer::serve(&client, (name, version), action, head.headers, &mut body).await,
        (Ok(route), _) => Box::pin(control::serve(&client, route, head, &mut body)).await,
    };
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(LINGER, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
    answered.unwrap_or_else(|status| error(&client, &status))
}

/// Triton's routes take only numbers as versions. Other servers' tags are routes while they are served.
fn exists(client: &Client, route: &Route) -> bool {
    let Route::Model { name, version, .. } = route else { return true };
    version.bytes().all(|byte| byte.is_ascii_digit())
        || client.view().versions_of(name).any(|model| model.version.as_str() == version)
}

pub async fn answer_scrape(client: Arc<Client>, request: Request<Incoming>) -> Response {
    match (request.uri().path(), request.method()) {
        ("/metrics", &Method::GET) => {
            let text = metrics::scrape(&client.gateway).await;
            respond(
                &client,
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                text.into_bytes(),
            )
        }
        ("/metrics", _) => failure(&client, StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed"),
        _ => failure(&client, StatusCode::NOT_FOUND, "Not Found"),
    }
}

async fn read(client: &Client, headers: &HeaderMap, body: &mut Incoming) -> Result<Body, Status> {
    let limits = client.gateway.config.load().limits;
    let encoding = Encoding::from_header(headers.get(header::CONTENT_ENCODING));
    let encoding = encoding.map_err(|error| Status::new(Code::UNIMPLEMENTED, error.to_string()))?;
    let declared = body.size_hint().exact().map(|len| usize::try_from(len).unwrap_or(usize::MAX));
    let mut intake =
        Intake::new(&client.account, limits.message_size, declared, encoding.is_some())?;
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
    for name in [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::CONTENT_LENGTH,
        header::TE,
        header::TRAILER,
        header::UPGRADE,
    ] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}

/// A request's headers as a server gets them. Bodies go on inflated.
fn to_forward(mut headers: HeaderMap) -> HeaderMap {
    strip_hop_headers(&mut headers);
    for name in [
        header::CONTENT_ENCODING,
        header::EXPECT,
        header::AUTHORIZATION,
        header::PROXY_AUTHORIZATION,
    ] {
        headers.remove(name);
    }
    headers
}

fn relay(client: &Client, mut response: http::Response<Rope>) -> Response {
    strip_hop_headers(response.headers_mut());
    response.map(|body| Full::new(Outgoing::new(body, &client.account)).boxed_unsync())
}

fn respond(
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

fn failure(client: &Client, status: StatusCode, message: &str) -> Response {
    respond(client, status, "application/json", Status::invalid(message).to_json())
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
