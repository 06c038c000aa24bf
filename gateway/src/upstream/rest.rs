//! Requests to a server's HTTP API, and its responses.

use futures_util::TryStreamExt;
use http::{HeaderMap, Method, Request, Response, header};
use tidegate_protos::{Rope, Status, grpc::CallError};

use super::Chunks;

pub fn http_request(
    method: Method,
    path: &str,
    headers: HeaderMap,
    body: Rope,
) -> Result<Request<Rope>, CallError> {
    let mut request = Request::new(body);
    *request.uri_mut() =
        path.parse().map_err(|error| CallError::Unsent(format!("bad path: {error}")))?;
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    Ok(request)
}

pub fn http_get(path: &str) -> Result<Request<Rope>, CallError> {
    http_request(Method::GET, path, HeaderMap::new(), Rope::default())
}

pub async fn whole_response(
    response: Response<Chunks>,
    limit: usize,
) -> Result<Response<Rope>, CallError> {
    let ((head, mut chunks), mut body) = (response.into_parts(), Rope::default());
    while let Some(chunk) = chunks.try_next().await? {
        body.push(chunk);
        if body.len() > limit {
            return Err(CallError::TooLarge(limit));
        }
    }
    Ok(Response::from_parts(head, body))
}

/// How a server's response ended.
pub fn status_of(response: &Response<Rope>) -> Status {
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
