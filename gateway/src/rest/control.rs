//! The routes other than inference.

use std::sync::Arc;

use http::{Method, StatusCode, request::Parts};
use hyper::body::Incoming;
use serde_json::{Map, Value};
use tidegate_protos::{
    Code, Rope, Status,
    grpc::Reply,
    json,
    rest::{ModelAction, Route, SharedMemoryAction},
};

use super::{Response, read, relay, respond, status_of, to_forward};
use crate::{
    client::Client,
    control::{
        self,
        fan_out::{self, Subject},
        statistics,
    },
    upstream::{Backend, http_get, http_request, whole_response},
};

/// Settings and index requests are a few keys. Parsing a larger one would multiply its size.
const LARGEST_OPTIONS: usize = 64 * 1024;

pub async fn serve(
    client: &Client,
    route: Route,
    head: Parts,
    body: &mut Incoming,
) -> Result<Response, Status> {
    let body = read(client, &head.headers, body).await?;
    let (view, body) = (client.view(), &body.bytes);
    let bare = |is_well| {
        respond(
            client,
            if is_well { StatusCode::OK } else { StatusCode::BAD_REQUEST },
            "text/plain",
            Vec::new(),
        )
    };
    let changes_settings =
        || head.method == Method::POST && !options(body).is_ok_and(|settings| settings.is_empty());
    let value = match route {
        Route::Live => return Ok(bare(true)),
        Route::Ready => return Ok(bare(client.is_ready())),
        Route::ServerMetadata => json::encode(&control::server_metadata(client)),
        Route::Index => match options(body)?.get("ready") {
            None | Some(Value::Bool(_)) => json::encode_index(&control::index(client)?),
            Some(_) => {
                return Err(Status::new(
                    Code::INTERNAL,
                    "attempt to access JSON non-boolean as boolean",
                ));
            }
        },
        Route::AllStatistics => json::encode_statistics(&statistics::merged(client, "", "").await?),
        Route::Load(model) | Route::Unload(model) => {
            return forward(client, &head, body, Subject::Model(&model), true).await;
        }
        Route::Logging | Route::Trace(None) => {
            return forward(client, &head, body, Subject::Settings(""), changes_settings()).await;
        }
        Route::Trace(Some(model)) => {
            return forward(client, &head, body, Subject::Settings(&model), changes_settings())
                .await;
        }
        Route::SharedMemory { action: SharedMemoryAction::Register, .. } => {
            return Err(control::no_shared_memory());
        }
        Route::SharedMemory { action: SharedMemoryAction::Unregister, .. } => {
            return Ok(bare(true));
        }
        Route::SharedMemory { kind, region, .. } => {
            control::shared_memory_status(kind, &region).map(|()| Value::Array(Vec::new()))?
        }
        Route::Model { name, version, action } => match action {
            ModelAction::Ready if control::model_ready(&view, &name, &version)? => {
                return Ok(bare(true));
            }
            ModelAction::Ready => return Err(Status::invalid("Model version not ready")),
            ModelAction::Config => return config(client, &name, &version).await,
            ModelAction::Statistics => {
                json::encode_statistics(&statistics::merged(client, &name, &version).await?)
            }
            _ => json::encode(&control::model_metadata(&view, &name, &version)?),
        },
    };
    Ok(success(client, &value))
}

fn success(client: &Client, value: &Value) -> Response {
    respond(client, StatusCode::OK, "application/json", value.to_string().into_bytes())
}

fn options(body: &Rope) -> Result<Map<String, Value>, Status> {
    let parsed = match body.len() {
        0 => return Ok(Map::new()),
        1..=LARGEST_OPTIONS => {
            serde_json::from_slice(&body.to_bytes()).map_err(|error| error.to_string())
        }
        _ => Err(format!("it is longer than {LARGEST_OPTIONS} bytes")),
    };
    match parsed {
        Ok(Value::Object(options)) => Ok(options),
        Ok(_) => Ok(Map::new()),
        Err(cause) => Err(Status::new(
            Code::INTERNAL,
            format!("failed to parse the request JSON buffer: {cause}"),
        )),
    }
}

/// The server's own JSON, since clients compare it. While the server is away, ours stands in.
async fn config(client: &Client, name: &str, version: &str) -> Result<Response, Status> {
    let view = client.view();
    let holder = control::config_holder(&view, name, version)?;
    if holder.backend.is_up() {
        let path = ModelAction::Config.path(name, view.resolve(name, version)?.version.as_str());
        let timeout = client.gateway.config.load().health.timeout;
        if let Ok(Ok(response)) = tokio::time::timeout(timeout, async {
            whole_response(
                holder.backend.upstream.http(http_get(&path)?).await?,
                Reply::CONTROL_LIMIT,
            )
            .await
        })
        .await
            && response.status().is_success()
        {
            return Ok(relay(client, response));
        }
    }
    Ok(success(client, &holder.description.config.as_ref().map(json::encode).unwrap_or_default()))
}

async fn forward(
    client: &Client,
    head: &Parts,
    body: &Rope,
    subject: Subject<'_>,
    changes: bool,
) -> Result<Response, Status> {
    let send = |backend: Arc<Backend>| async move {
        let request = http_request(
            head.method.clone(),
            head.uri.path(),
            to_forward(head.headers.clone()),
            body.clone(),
        )?;
        let response =
            whole_response(backend.upstream.http(request).await?, Reply::CONTROL_LIMIT).await?;
        Some(status_of(&response)).filter(|status| !status.is_ok()).map_or(Ok(response), Err)
    };
    fan_out::forward(client, subject, changes, send).await.map(|response| relay(client, response))
}
