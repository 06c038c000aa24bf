//! An endpoint's metrics port.

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;

use super::rest::{Response, error, failure, respond};
use crate::{
    base::secrets::Credential,
    calls::{
        caller::Connection,
        scrape::{METRICS_TYPE, Scraper},
    },
};

pub async fn answer(
    scraper: &Scraper,
    peer: &Connection,
    mut request: Request<Incoming>,
) -> Response {
    let (stranger, credential) = (&*peer.stranger, Credential::take(request.headers_mut()));
    match (request.uri().path(), request.method()) {
        ("/metrics", &Method::GET) => {}
        ("/metrics", _) => {
            return failure(stranger, StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed");
        }
        _ => return failure(stranger, StatusCode::NOT_FOUND, "Not Found"),
    }
    let page = async {
        if peer.is_anonymous() || peer.is_local && !credential.is_given() {
            peer.check_certificate()?;
            return Ok(scraper.page(stranger).await);
        }
        Ok(scraper.confined_page(&*peer.identify(&credential).await?).await)
    };
    match page.await {
        Ok(page) => respond(stranger, StatusCode::OK, METRICS_TYPE, page.into_bytes()),
        Err(status) => error(stranger, &status),
    }
}
