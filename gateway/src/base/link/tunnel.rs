//! The head of an HTTP request or response, as the headers of a gRPC call.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, header, request::Parts,
};
use tidegate_protos::{Status, grpc};

/// A request's method and path, or a response's status.
const LINE: HeaderName = HeaderName::from_static("tidegate-http");
/// A response's `content-type`, whose own header is gRPC's.
const TYPE: HeaderName = HeaderName::from_static("tidegate-content-type");

pub fn wrap_request(head: Parts) -> HeaderMap {
    let (mut headers, line) = (head.headers, format!("{} {}", head.method, head.uri));
    headers.remove(header::HOST);
    headers.remove(LINE);
    headers.extend(HeaderValue::try_from(line).ok().map(|line| (LINE, line)));
    headers
}

pub fn unwrap_request(mut headers: HeaderMap) -> Result<Parts, Status> {
    let line = headers.remove(LINE);
    let parsed = line.as_ref().and_then(|line| {
        let (method, path) = str::from_utf8(line.as_bytes()).ok()?.split_once(' ')?;
        Some((method.parse::<Method>().ok()?, path.parse().ok()?))
    });
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.uri) =
        parsed.ok_or_else(|| Status::invalid("the call names no HTTP method and path"))?;
    headers.remove(header::CONTENT_TYPE);
    head.headers = headers;
    Ok(head)
}

pub fn wrap_response(status: StatusCode, mut headers: HeaderMap) -> HeaderMap {
    strip_hop_headers(&mut headers);
    let content_type = headers.remove(header::CONTENT_TYPE);
    headers.extend(content_type.map(|value| (TYPE, value)));
    headers.insert(LINE, status.as_u16().into());
    headers
}

/// `None` leaves the headers as they are: the call was refused before it came to HTTP.
pub fn unwrap_response(headers: &mut HeaderMap) -> Option<StatusCode> {
    let status = StatusCode::from_bytes(headers.remove(LINE)?.as_bytes()).ok()?;
    headers.remove(grpc::ACCEPT_ENCODING);
    headers.remove(header::CONTENT_TYPE);
    let content_type = headers.remove(TYPE);
    headers.extend(content_type.map(|value| (header::CONTENT_TYPE, value)));
    Some(status)
}

/// Removes the headers that describe one hop, or a body as it was framed there.
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    let names = [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::CONTENT_LENGTH,
        header::TE,
        header::TRAILER,
        header::UPGRADE,
        HeaderName::from_static("keep-alive"),
        HeaderName::from_static("proxy-connection"),
    ];
    // Comparing a few names is cheaper than hashing all of these.
    while let Some(name) = headers.keys().find(|name| names.contains(name)).cloned() {
        headers.remove(name);
    }
}
