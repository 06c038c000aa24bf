//! The HTTP port.

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidegate_protos::{
    Code, Status, compression,
    inference::{
        ModelInferRequest,
        model_infer_request::{InferInputTensor, InferRequestedOutputTensor},
    },
    json,
    rest::{JSON_LENGTH, ModelAction, Route},
    tensor::element_count,
};

use crate::server::Server;

const MAX_BODY: usize = 256 << 20;

pub type Response = http::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

pub async fn answer(server: &Server, request: Request<Incoming>) -> Response {
    route(server, request).await.unwrap_or_else(|status| {
        respond(status.code.to_http(), "application/json", status.to_json())
    })
}

async fn route(server: &Server, request: Request<Incoming>) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY)
        .collect()
        .await
        .map_err(|error| Status::invalid(error.to_string()))?
        .to_bytes();
    server.enter().await?;
    let route =
        Route::parse(head.uri.path()).ok_or_else(|| Status::new(Code::NOT_FOUND, "Not Found"))?;
    let value = match route {
        _ if !route.allows(&head.method) => {
            return Ok(respond(
                StatusCode::METHOD_NOT_ALLOWED,
                "application/json",
                Status::invalid("Method Not Allowed").to_json(),
            ));
        }
        Route::Live | Route::Ready => return Ok(respond(StatusCode::OK, "text/plain", "")),
        Route::ServerMetadata => json::encode(&server.metadata()),
        Route::Index => json::encode_index(&server.index()),
        Route::AllStatistics => json::encode_statistics(&server.statistics("", "")?),
        Route::Model { name, version, action: ModelAction::Ready } => {
            server.find(&name, &version).map_err(|_| Status::invalid("Model version not ready"))?;
            return Ok(respond(StatusCode::OK, "text/plain", ""));
        }
        Route::Model { name, version, action: ModelAction::Metadata } => {
            json::encode(&server.model_metadata(&name, &version)?)
        }
        Route::Model { name, version, action: ModelAction::Config } => {
            json::encode(&server.find(&name, &version)?.config(server.gpus))
        }
        Route::Model { name, version, action: ModelAction::Statistics } => {
            json::encode_statistics(&server.statistics(&name, &version)?)
        }
        Route::Model { name, version, action: ModelAction::Infer } => {
            return infer(server, name, version, &head.headers, body).await;
        }
        _ => {
            return Err(Status::new(Code::UNIMPLEMENTED, "the emulator does not offer this route"));
        }
    };
    Ok(respond(StatusCode::OK, "application/json", value.to_string()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonRequest {
    id: String,
    parameters: Map<String, Value>,
    inputs: Vec<JsonTensor>,
    outputs: Vec<JsonTensor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonTensor {
    name: String,
    datatype: String,
    shape: Vec<i64>,
    parameters: Map<String, Value>,
    data: Value,
}

async fn infer(
    server: &Server,
    model_name: String,
    model_version: String,
    headers: &http::HeaderMap,
    mut body: Bytes,
) -> Result<Response, Status> {
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        body = compression::inflate(&body.into(), MAX_BODY)
            .map_err(|error| Status::invalid(error.to_string()))?
            .to_bytes();
    }
    let model = server.find(&model_name, &model_version)?;
    let json_len = headers
        .get(JSON_LENGTH)
        .map_or(Some(body.len()), |value| value.to_str().ok()?.parse().ok());
    let parsed = match json_len.filter(|&len| len <= body.len()) {
        None => {
            return Err(Status::invalid(format!(
                "inference header size should be in range (0, {})",
                body.len()
            )));
        }
        Some(0) => raw_request(&model.spec.inputs[0], body.len()),
        Some(len) => serde_json::from_slice(&body.split_to(len)).map_err(|error| {
            Status::new(Code::INTERNAL, format!("failed to parse the request JSON buffer: {error}"))
        })?,
    };

    let mut request =
        ModelInferRequest { model_name, model_version, id: parsed.id, ..Default::default() };
    for JsonTensor { name, datatype, shape, parameters, data } in parsed.inputs {
        request.raw_input_contents.push(
            match parameters.get("binary_data_size").and_then(Value::as_u64) {
                Some(len) => body.split_to(body.len().min(len as usize)),
                None => flatten(&data).into_iter().flat_map(f32::to_le_bytes).collect(),
            },
        );
        request.inputs.push(InferInputTensor { name, datatype, shape, ..Default::default() });
    }
    request.outputs = parsed
        .outputs
        .iter()
        .map(|output| InferRequestedOutputTensor {
            name: output.name.clone(),
            ..Default::default()
        })
        .collect();
    let reply = server.infer(request).await?;

    let mut binary = Vec::new();
    let outputs = reply.outputs.iter().zip(&reply.raw_output_contents).map(|(output, data)| {
        let own = parsed
            .outputs
            .iter()
            .find(|wanted| wanted.name == output.name)
            .and_then(|wanted| wanted.parameters.get("binary_data"));
        let mut tensor =
            json!({ "name": output.name, "datatype": output.datatype, "shape": output.shape });
        if own.or(parsed.parameters.get("binary_data_output")) == Some(&Value::Bool(true)) {
            binary.extend_from_slice(data);
            tensor["parameters"] = json!({ "binary_data_size": data.len() });
        } else {
            tensor["data"] =
                data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        }
        tensor
    });
    let mut header = json!({ "model_name": reply.model_name, "model_version": reply.model_version, "outputs": outputs.collect::<Value>() });
    if !reply.id.is_empty() {
        header["id"] = reply.id.into();
    }
    let header = header.to_string();
    if binary.is_empty() {
        return Ok(respond(StatusCode::OK, "application/json", header));
    }
    let mut response =
        respond(StatusCode::OK, "application/octet-stream", [header.as_bytes(), &binary].concat());
    response.headers_mut().insert(JSON_LENGTH, header.len().into());
    Ok(response)
}

/// A body without JSON is one row of the first input, whose length gives its variable dimension.
fn raw_request((name, dims): &(String, Vec<i64>), len: usize) -> JsonRequest {
    let fixed = element_count(&dims.iter().map(|dim| dim.abs()).collect::<Vec<_>>());
    let shape = std::iter::once(1)
        .chain(dims.iter().map(|&dim| if dim < 0 { (len as u64 / 4 / fixed) as i64 } else { dim }));
    let parameter = |key: &str, value: Value| Map::from_iter([(key.to_owned(), value)]);
    let input = JsonTensor {
        name: name.clone(),
        datatype: "FP32".into(),
        shape: shape.collect(),
        parameters: parameter("binary_data_size", len.into()),
        data: Value::Null,
    };
    JsonRequest {
        inputs: vec![input],
        parameters: parameter("binary_data_output", true.into()),
        ..JsonRequest::default()
    }
}

fn flatten(data: &Value) -> Vec<f32> {
    match data {
        Value::Array(items) => items.iter().flat_map(flatten).collect(),
        other => other.as_f64().map(|number| number as f32).into_iter().collect(),
    }
}
